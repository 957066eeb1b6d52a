"""`Engine` against transformers' best: on a GPU at Llama-3-8B's shape, or else on two CPU ranks of one thread each.

There transformers gets the same two cores, as one process. All contenders have the same random weights.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks, peak_memory
from tp_attention.inference.engine import limits_of, serve
from tp_attention.inference.requests import Sampling
from tp_attention.launch.measuring.timing import time_decode, timed
from tp_attention.launch.shapes import SHAPES

QUESTIONS, QUESTION, ANSWER = 16, 16, 24
PATIENCE = 6  # times our own time, after which a peer that can be stopped is


class Contest:
    def __init__(self, mesh: tpa.Mesh) -> None:
        self.mesh, self.on_gpu, self.random = (
            mesh,
            mesh.device.type == "cuda",
            np.random.default_rng(0),
        )
        small = SHAPES["smollm2-135m"] | {
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "num_hidden_layers": 10,
        }
        config = transformers.LlamaConfig(
            **SHAPES["llama-3-8b"] if self.on_gpu else small, eos_token_id=None
        )
        torch.manual_seed(0)
        with mesh.device:
            dtype = torch.bfloat16 if self.on_gpu else torch.float32
            self.theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.ours = tpa.parallelize(copy.deepcopy(self.theirs), mesh)

    def text(self, length: int) -> list[int]:
        return self.random.integers(1, self.theirs.config.vocab_size, length).tolist()

    def uneven(self, count: int, longest: int) -> tuple[list[list[int]], list[int]]:
        """Lengths that are even on a logarithmic scale, and answers of 8 to 128 tokens."""
        lengths, answers = (
            np.geomspace(20, longest, 40).round().astype(int),
            np.linspace(8, 128, 40).astype(int),
        )
        shuffled = [
            np.concatenate([self.random.permutation(x) for _ in range(count // 40)])
            for x in (lengths, answers)
        ]
        return list(map(self.text, shuffled[0])), shuffled[1].tolist()

    def peer(self, work: Callable[[], float]) -> float:
        """On the first rank, with the others' cores."""
        seconds, threads = 0.0, torch.get_num_threads()
        if self.mesh.rank == 0:
            torch.set_num_threads(threads * self.mesh.size)
            seconds = work()
            torch.set_num_threads(threads)
        if self.mesh.size > 1:
            dist.barrier()  # sleeps
        return self.mesh.world.gather_objects(seconds)[0]

    def check(self, prompt: list[int], completion: Any) -> None:
        ids, count = (
            torch.tensor([prompt + completion.token_ids], device=self.mesh.device),
            len(completion.token_ids),
        )
        logits = self.theirs(ids[:, :-1], logits_to_keep=count).logits[0].float()
        expected = logits.log_softmax(1).gather(1, ids[0, -count:, None])[:, 0].cpu()
        check("Engine", torch.tensor(completion.logprobs), expected, 0.05 if self.on_gpu else 1e-3)


def step_seconds(engine: tpa.Engine, prompts: list[list[int]], count: int = ANSWER) -> float:
    """The median of the last passes of a call, which are decode steps."""
    requests = limits_of(engine).requests(prompts, count, 1, 0, 0)
    times = [time.perf_counter() for _ in serve(engine, requests, Sampling())][-count + 4 :]
    return statistics.median(after - before for before, after in pairwise(times))


def uneven(contest: Contest) -> Iterator[str]:
    (prompts, answers), theirs, device = (
        contest.uneven(40, 3500),
        contest.theirs,
        contest.mesh.device,
    )
    engine, completions = tpa.Engine(contest.ours, 1 << 15), []
    if contest.on_gpu:  # compiles and captures, on other tokens
        engine.generate([contest.text(len(prompt)) for prompt in prompts], answers)
    seconds = timed(lambda: completions.extend(engine.generate(prompts, answers)), contest.mesh)
    contest.check(prompts[0], completions[0])
    fed, needed = [], sum(map(len, prompts)) + sum(answers) - len(prompts)
    with contest.ours.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: fed.append(args[0].numel())
    ):
        if not contest.on_gpu:  # a hook would turn the graphs off
            engine.generate(prompts, answers)
            yield f"40 prompts: {sum(fed) / needed:.3f}x the {needed} tokens needed"
    yield f"40 prompts: {seconds:.2f} s"

    def in_batches(size: int) -> None:
        rows = sorted(zip(prompts, answers, strict=True), key=lambda row: len(row[0]))
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            ids = torch.tensor(
                [[0] * (len(batch[-1][0]) - len(each)) + each for each, _ in batch], device=device
            )
            theirs.generate(
                ids, attention_mask=ids > 0, max_new_tokens=max(n for _, n in batch), pad_token_id=0
            )

    def continuously() -> float:
        settings = transformers.ContinuousBatchingConfig(
            num_blocks=256, max_batch_tokens=4096 if contest.on_gpu else 512
        )
        options = transformers.GenerationConfig(
            do_sample=False, eos_token_id=-1, max_new_tokens=128
        )
        manager = theirs.init_continuous_batching(options, continuous_batching_config=settings)
        manager.warmup()
        manager.start()
        try:
            start = time.perf_counter()
            for prompt, answer in zip(prompts, answers, strict=True):
                manager.add_request(prompt, max_new_tokens=answer)
            counts = []
            while (
                len(counts) < len(prompts)
                and (left := start + PATIENCE * seconds - time.perf_counter()) > 0
            ):
                counts += [
                    len(each.generated_tokens)
                    for each in [manager.get_result(timeout=left)]
                    if each
                ]
            took = time.perf_counter() - start
        finally:
            manager.stop(hard_stop=True)
        if sorted(counts) != sorted(answers) and took < PATIENCE * seconds:
            raise ValueError("transformers' continuous batching failed")
        return took

    for size in (20, 10) if contest.on_gpu else (2, 4, 8):
        peer = contest.peer(
            lambda size=size: timed(lambda: in_batches(size), tpa.Mesh(device=device))
        )
        yield f"40 prompts: sorted batches of {size} take {peer / seconds:.2f}x as long"
    ratio = contest.peer(continuously) / seconds
    yield f"40 prompts: generate_batch's continuous batching takes {'over ' * (ratio >= PATIENCE)}{ratio:.2f}x as long"


def document(contest: Contest) -> Iterator[str]:
    length, config = 1 << (17 if contest.on_gpu else 13), contest.theirs.config
    text, engine = (
        contest.text(length),
        tpa.Engine(contest.ours, length + QUESTIONS * (QUESTION + ANSWER)),
    )
    questions = [text + contest.text(QUESTION) for _ in range(QUESTIONS)]
    together, alone = step_seconds(engine, questions), step_seconds(engine, questions[:1])
    copy_bytes = (
        2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * length
    )
    stored = (
        sum(contest.mesh.tp.gather_objects(engine.nbytes))
        / copy_bytes
        / contest.ours.dtype.itemsize
    )
    yield f"{QUESTIONS} questions: {stored:.3f}x one copy stored, {engine.prefilled_tokens / length:.3f}x computed"
    yield f"{QUESTIONS} questions: a step takes {together * 1e3:.2f} ms, {together / alone:.2f}x a single question's"
    yield f"{QUESTIONS} questions: one at a time takes {QUESTIONS * alone / together:.2f}x as long"
    del engine

    def repeated(rows: int) -> float:
        cache, like = (
            transformers.DynamicCache(),
            {"device": contest.mesh.device, "dtype": contest.ours.dtype},
        )
        states = torch.randn(rows, config.num_key_value_heads, length, config.head_dim, **like)
        for index in range(config.num_hidden_layers):
            cache.update(states, states, index)
        ids = torch.ones(rows, length + 1, dtype=torch.long, device=contest.mesh.device)
        return statistics.median(time_decode(contest.theirs, ids, cache)) * QUESTIONS / rows

    for rows in (2,) if contest.on_gpu else (4, QUESTIONS):  # no GPU holds 16 copies
        peer = contest.peer(lambda rows=rows: repeated(rows))
        yield f"{QUESTIONS} questions: a DynamicCache repeated {rows} times takes {peer / together:.2f}x as long"


def tenfold(contest: Contest) -> Iterator[str]:
    """The pool is full either way."""
    engine, found = tpa.Engine(contest.ours, 1 << (15 if contest.on_gpu else 12)), []
    engine.generate(*contest.uneven(120 if contest.on_gpu else 40, 300))
    for count in (120, 1200) if contest.on_gpu else (40, 400):
        work, seconds = contest.uneven(count, 300), []

        def run(work: tuple = work, seconds: list = seconds) -> None:
            seconds.append(timed(lambda: engine.generate(*work), contest.mesh))

        if contest.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
        beyond = torch.cuda.max_memory_allocated() - before if contest.on_gpu else peak_memory(run)
        found.append((seconds[0] / count, beyond + engine.nbytes))
    yield "ten times the prompts: {:.2f}x the time a prompt, {:.2f}x the pool and peak".format(
        *np.divide(*found[::-1])
    )


PARTS = {"document": document, "tenfold": tenfold, "uneven": uneven}


@torch.no_grad()
def compare(mesh: tpa.Mesh, parts: list[str]) -> None:
    contest = Contest(mesh)
    for part in parts:
        for line in PARTS[part](contest):
            if mesh.rank == 0:
                print(line, flush=True)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=["document", "uneven", "tenfold"]
    )
    parts = parser.parse_args(argv).only
    if not torch.cuda.is_available():
        return on_cpu_ranks(2, 1, compare, parts)
    compare(tpa.init(), parts)
    return 0
