"""`LLM`: in this process, on a launcher's ranks, and on ranks of its own."""

import os
import signal
import sys
import textwrap
import threading
from datetime import date

import numpy as np
import psutil
import pytest
import tokenizers
import torch
import transformers

import tp_attention as tpa
from tests.launch.commands import finish, is_gone, start, wait_for
from tests.models import close
from tests.ranks import run_ranks
from tests.targets import Exhaustive, cases
from tp_attention.inference.requests import Request, Sampling
from tp_attention.launch.offline import replica
from tp_attention.launch.offline.texts import Prompter
from tp_attention.parallel import CollectiveError

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sky?"}]
PROMPTS = ["Café crème?", CHAT, [5, 6, 7], "Café au lait?", "Why"]
SEEDED = {"n": 2, "temperature": 1.0, "seed": 3}
CONTEXT = "Count with me: "
TEXTS = ["one two", "one three", "one two", "", "x" * 600]
LONE_TEXTS = ["one three", "x" * 600]


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


class Reference:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids(self, prompt, raw=False):
        if isinstance(prompt, str):
            if raw:
                return self.tokenizer(prompt)["input_ids"]
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt[0], dict):
            return prompt
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def greedy(self, prompt, count=5, raw=False):
        ids = torch.tensor([self.ids(prompt, raw)])
        out = self.model.generate(ids, attention_mask=ids >= 0, max_new_tokens=count)
        return out[0, -count:].tolist()

    @torch.no_grad()
    def logprobs(self, ids):
        """Of each token but the first."""
        logits = self.model(torch.tensor([ids])).logits[0]
        return logits.log_softmax(1)[range(len(ids) - 1), ids[1:]]

    def assert_greedy(self, completions):
        ids = [each.token_ids for each in completions]
        assert ids == [self.greedy(prompt) for prompt in PROMPTS]
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        assert [each.text for each in completions] == texts

    def assert_scores(self, after_context, alone):
        for text, scores in zip(TEXTS, after_context, strict=True):
            expected = self.logprobs(self.ids(CONTEXT + text, raw=True))[len(CONTEXT) - 1 :]
            close(torch.tensor(scores), expected, 1e-4)
        for text, scores in zip(LONE_TEXTS, alone, strict=True):
            close(torch.tensor(scores), self.logprobs(self.ids(text, raw=True)), 1e-4)

    def check(self, answers):
        """Compare what `ask` gave with transformers, and return the samples."""
        self.assert_greedy(answers["greedy"])
        self.assert_scores(answers["after context"], answers["alone"])
        return answers["samples"]


def ask(llm):
    return {
        "greedy": llm.generate(PROMPTS, 5),
        "after context": llm.score(TEXTS, CONTEXT),
        "alone": llm.score(LONE_TEXTS),
        "samples": [each.token_ids for each in llm.generate(PROMPTS, 4, **SEEDED)],
    }


def joined(mesh, target, folder, tp):
    replica._EXCHANGE_SECONDS = 0.01
    with tpa.LLM(folder, tp, max_tokens=700, dtype="float32") as llm:
        return ask(llm), llm.generate("Hi", 9, temperature=2.0)[0].token_ids


@cases("ranks tp", [(4, 2)], gpu_float32=[Exhaustive((2, 1))])
def test_under_a_launcher_every_rank_gets_all_results_and_they_are_one_processs(
    target, ranks, tp, offline_folder
):
    ((alone, _),) = target.run(1, joined, offline_folder, 1)
    by_rank = target.run(ranks, joined, offline_folder, tp)
    assert by_rank == [by_rank[0]] * ranks
    shared, _ = by_rank[0]
    reference = Reference(offline_folder)
    assert reference.check(shared) == reference.check(alone)


@pytest.mark.slow
def test_ranks_of_its_own_share_a_pool_by_context_parallelism(offline_folder):
    with tpa.LLM(offline_folder, dp=2, cp=2, max_tokens=700) as llm:
        Reference(offline_folder).check(ask(llm))


def test_stop_strings_raw_text_and_a_context_that_is_read_once(folder):
    reference = Reference(folder)
    with tpa.LLM(folder) as llm:
        (free,) = llm.generate("Hello", 8, raw=True)
        assert free.token_ids == reference.greedy("Hello", 8, raw=True)
        head = reference.tokenizer.decode(free.token_ids[:3])
        stop = free.text[len(head) - 1 : len(head) + 1]  # across two tokens
        (stopped,) = llm.generate(["Hello"], 8, raw=True, stop=["never", stop])
        assert (stopped.text, stopped.finish_reason) == (free.text.partition(stop)[0], "stop")
        assert stop in reference.tokenizer.decode(stopped.token_ids) and len(stopped.token_ids) <= 4

        before = llm._ranks._engine.prefilled_tokens
        context = list(range(9, 309))
        assert list(map(len, llm.score([[1, 2, 3], [4, 5], [6]], context))) == [3, 2, 1]
        assert llm._ranks._engine.prefilled_tokens - before == 300 + 2 + 1
        (reply,) = llm.score("Blue.", CHAT)
        expected = reference.logprobs(reference.ids(CHAT) + reference.ids("Blue.", raw=True))
        close(torch.tensor(reply), expected[-2:], 1e-4)
        for bad, message in (
            ([" "], "prompt 0: the prompt is empty"),
            (["a", [{"role": "x"}]], "prompt 1: unknown"),
        ):
            with pytest.raises(ValueError, match=message):
                llm.generate(bad)
    with pytest.raises(ValueError, match="closed"):
        llm.generate("Hello")


def test_an_empty_text_with_nothing_before_it_has_no_scores(offline_folder):
    with tpa.LLM(offline_folder, max_tokens=9) as llm:
        assert [len(scores) for scores in llm.score(["", "abc"])] == [0, 2]


def test_a_continuation_gains_no_space_from_a_tokenizer_that_opens_with_one():
    names = ["▁", "a", "b", "▁a", "▁b"]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    prompter = Prompter(tokenizer, date.today(), raw=True)
    assert (prompter.continuation("b", "a"), prompter.continuation(" b", "a")) == ([2], [4])


def test_replicas_get_equal_work_and_a_document_goes_to_as_few_as_that_allows():
    def documents_by_replica(documents, replicas):
        requests = [Request(n, np.array([each] * 200 + [n]), 1) for n, each in enumerate(documents)]
        shares = replica.Call(requests, Sampling(), []).shares(replicas)
        return [[documents[request.number] for request in share.requests] for share in shares]

    assert documents_by_replica([1, 2, 1, 2, 1, 2], 2) == [[1, 1, 1], [2, 2, 2]]
    assert documents_by_replica([1] * 6, 3) == [[1, 1]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 7}, "exceed the 6 query heads"),
        ({"dp": 0}, "dp must be"),
        ({"dtype": "fp99"}, "dtype must be"),
    ],
)
def test_bad_arguments_are_refused_before_a_rank_starts(offline_folder, options, message):
    with pytest.raises(ValueError, match=message):
        tpa.LLM(offline_folder, **options)


def with_its_own_ranks(mesh, folder):
    """In a process of its own, which has no launcher."""
    mesh.close()
    del os.environ["WORLD_SIZE"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules[tpa.LLM.__module__]._TIMEOUT = 8
    made = []
    # The ranks must outlive the thread that starts them.
    maker = threading.Thread(target=lambda: made.append(tpa.LLM(folder, 2, 2)))
    maker.start()
    maker.join()
    (llm,) = made
    reference = Reference(folder)
    ranks = psutil.Process().children()
    assert len(ranks) == 4
    samples = reference.check(ask(llm))
    with pytest.raises(ValueError, match="can never fit"):
        llm.generate(["a"], 10**12)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], 30_000)
    threading.Event().wait(9)  # idle for longer than a collective may wait
    assert reference.check(ask(llm)) == samples
    threading.Timer(0.5, ranks[1].kill).start()
    with pytest.raises(CollectiveError, match="rank 1: killed by SIGKILL"):
        llm.generate(["a", "b"], 30_000)
    assert all(map(is_gone, ranks))
    with pytest.raises(ValueError, match="one of its ranks has failed"):
        llm.generate("a")


@pytest.mark.slow
def test_its_own_ranks_outlast_a_refusal_an_interrupt_and_idleness_and_all_end_with_one(
    offline_folder,
):
    run_ranks(1, with_its_own_ranks, offline_folder)


@pytest.mark.slow
def test_a_script_needs_no_guard_gets_a_ranks_error_and_leaves_no_process(offline_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(offline_folder)
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(offline_folder).save_pretrained(tmp_path)
    code = f"""
        import time, tp_attention as tpa
        try:
            tpa.LLM({str(tmp_path)!r}, tp=2).generate("Hi")
        except ValueError as error:
            assert "NaN" in str(error) and "scheduler.py" in str(error.__cause__)
            llm = tpa.LLM({str(offline_folder)!r}, tp=2)
            print(llm.generate("Hi", 5)[0].token_ids, flush=True)
            time.sleep(600)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    process = start(sys.executable, tmp_path / "script.py", PYTHONPATH=os.getcwd())
    try:
        expected = f"{Reference(offline_folder).greedy('Hi')}\n"
        assert process.stdout.readline() == expected, finish(process).err
        ranks = psutil.Process(process.pid).children()
    finally:
        process.kill()
    assert len(ranks) == 2 and wait_for(lambda: all(map(is_gone, ranks)), 10)
