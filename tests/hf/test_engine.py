"""`Engine` against transformers on each prompt alone."""

import copy
from collections import Counter
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import tp_attention as tpa
from tests import replay
from tests.models import FAMILIES, VOCABULARY, cast, close, model_pair, tiny_model, tokens
from tests.ranks import run_ranks, traced
from tests.targets import Exhaustive, Slow, cases
from tp_attention.cache.layer import Layer
from tp_attention.inference import scheduler
from tp_attention.inference.executor import Executor
from tp_attention.inference.requests import Sampling
from tp_attention.inference.sampling import Vocabulary
from tp_attention.parallel.communication.group import Group


def text(length, seed=1):
    return tokens(1, length, seed)[0].tolist()


def related(length=13):
    """Prompts with prefixes of several depths: one inside another, two equal, one of one token."""
    document = text(length)
    return [
        [*document, 1, 2, 3],
        text(7, 2),
        [*document, 1, 4],
        document[:6],
        [*document, 5],
        text(7, 2),
        [9],
    ]


def head_dim_for(target):
    return 64 if target.device == "cuda" else 8


def token_ids(completions):
    return [completion.token_ids for completion in completions]


@torch.no_grad()
def assert_exact(target, reference, prompts, completions, is_greedy=True):
    @cache
    def logprobs(dtype):
        model = cast(reference, dtype)
        logits = []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = torch.tensor([prompt + completion.token_ids[:-1]])
            logits.append(model(ids).logits[0, len(prompt) - 1 :])
        return torch.cat(logits).double().log_softmax(-1)

    chosen = torch.tensor([token for each in completions for token in each.token_ids])
    found = torch.tensor([logprob for each in completions for logprob in each.logprobs])
    target.check(found, lambda dtype: logprobs(dtype).gather(1, chosen[:, None])[:, 0].float())
    if is_greedy and not target.is_narrow:
        assert torch.equal(chosen, logprobs(None).argmax(1))


def families(mesh, target, names, heads):
    prompts = related()
    lengths = [3, 2, 4, 1, 3, 3, 4]
    for family in names:
        model, reference = model_pair(mesh, family, heads, head_dim=head_dim_for(target))
        engine = tpa.Engine(target.put(model), 200)
        engine.chunk_size = 9
        with replay.counted() as counts:
            completions = engine.generate(prompts, lengths)
        assert [len(each.token_ids) for each in completions] == lengths
        assert {each.finish_reason for each in completions} == {"length"}
        assert engine.prefilled_tokens == 16 + 7 + 1 + 1 + 1
        assert not target.replays or counts["replays"] == 3
        later = [prompts[2] + completions[2].token_ids + [7], prompts[0]]
        # Together: a few numbers would not show what error the reference makes in 16 bits.
        assert_exact(target, reference, prompts + later, completions + engine.generate(later, 2))
        # The last token of the answer was never fed; nor are logits kept.
        assert engine.prefilled_tokens == 26 + 2 + 1
    return engine.nbytes


@cases(
    "ranks names heads",
    [
        Slow((1, ["llama", "phi3"], (6, 2))),
        (2, ["gemma2", "olmo2"], (6, 2)),
        (3, list(FAMILIES), (10, 2)),
    ],
    interpreted=[Slow((2, ["gemma2"], (6, 1)))],
    gpu=[(1, ["llama", "gemma2"], (8, 2))],
    gpu_float32=[Exhaustive((3, ["qwen3"], (10, 2)))],
    gpu_bfloat16=[
        (2, ["mistral"], (8, 1)),
        (1, ["phi3", "olmo2", "granite", "gemma3_text"], (4, 4)),
    ],
)
def test_each_prompt_gets_what_transformers_gives_it_alone_and_a_prefix_is_computed_once(
    target, ranks, names, heads
):
    sizes = target.run(ranks, families, names, heads)
    itemsize = 2 if target.is_narrow else 4
    assert sum(sizes) == 2 * 2 * heads[1] * 200 * head_dim_for(target) * itemsize


def crowded(mesh, target, family, scale, seed):
    model, reference = model_pair(mesh, family, (4, 1), head_dim=head_dim_for(target))
    engine = tpa.Engine(target.put(model), 41 * scale)
    engine.chunk_size = 16 * scale
    random = np.random.default_rng(seed)
    stop_ids = range(20, 20 + 9 // scale)
    calls, prompts_per_call, longest = (1, 5, 4) if target.interpreted else (3, 12, 9 * scale)
    earlier = [[]]
    for _ in range(calls):
        prompts = []
        for _ in range(prompts_per_call):
            start = earlier[random.integers(len(earlier))][: random.integers(20 * scale)]
            prompts.append(start + random.integers(1, 4, random.integers(1, 12 * scale)).tolist())
            earlier.append(prompts[-1])
        counts = random.integers(1, min(longest, 80), len(prompts)).tolist()
        completions = engine.generate(
            prompts, counts, n=2, temperature=1.0, stop_token_ids=stop_ids
        )
        each_twice = [prompt for prompt in prompts for _ in range(2)]
        assert_exact(target, reference, each_twice, completions, is_greedy=False)
        for completion, count in zip(completions, np.repeat(counts, 2), strict=True):
            *before, last = completion.token_ids
            assert not any(token in stop_ids for token in before)
            if last in stop_ids:
                assert completion.finish_reason == "stop"
            else:
                assert (completion.finish_reason, len(completion.token_ids)) == ("length", count)
        for prompt, completion in zip(prompts, completions[::2], strict=True):
            earlier.append(prompt + completion.token_ids)


@cases(
    "ranks family scale seed",
    [(1, "llama", 1, 0), (1, "qwen2", 1, 1), (3, "qwen2", 1, 2), Slow((1, "qwen2", 9, 3))],
    interpreted=[Slow((1, "qwen2", 16, 0))],
    gpu=[(1, "qwen2", 9, 0), Exhaustive((1, "llama", 64, 1))],
    gpu_bfloat16=[(2, "qwen2", 9, 2)],
)
def test_a_pool_too_small_for_all_still_finishes_all(target, ranks, family, scale, seed):
    target.run(ranks, crowded, family, scale, seed)


def in_fp8(mesh, target):
    model, reference = model_pair(mesh, "qwen2", (8, 1), head_dim=64)
    engine = tpa.Engine(target.put(model), 90, torch.float8_e4m3fn)
    prompts = related()
    assert engine.nbytes == 2 * 2 * 90 // mesh.tp_size * 65
    errors = []
    for prompt, each in zip(prompts, engine.generate(prompts, 3), strict=True):
        logits = reference(torch.tensor([prompt + each.token_ids[:-1]])).logits
        exact = logits[0, -3:].log_softmax(-1)
        errors.append(exact[range(3), each.token_ids] - torch.tensor(each.logprobs))
    assert 0 < torch.cat(errors).abs().mean() < 0.1


@cases("ranks", [1, 2], interpreted=[1], gpu=[1])
def test_an_fp8_pool_stays_close(target, ranks):
    target.run(ranks, in_fp8)


def pair_with_scaled_rope(mesh, family, kind):
    """Its RoPE turns texts of more than 12 tokens otherwise."""
    scaling = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    options = {"max_position_embeddings": 12, "head_dim": 8, "hidden_size": 32}
    if kind == "longrope":
        scaling |= {
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "original_max_position_embeddings": 12,
        }
        options |= {
            "max_position_embeddings": 48,
            "original_max_position_embeddings": 12,
            "partial_rotary_factor": 1.0,
        }
    return model_pair(mesh, family, (4, 2), rope_parameters=scaling, **options)


def assert_as_alone(reference, prompts, completions, count):
    options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    # Phi-3 starts over, which is the same as keeping nothing.
    options["use_cache"] = reference.config.model_type != "phi3"
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt])
        out = copy.deepcopy(reference).generate(ids, attention_mask=ids >= 0, **options)
        assert completion.token_ids == out.sequences[0, -count:].tolist()
        expected = torch.cat(out.logits).log_softmax(1).amax(1)
        close(torch.tensor(completion.logprobs), expected, 1e-4)


def ropes(mesh, target, family, kind):
    model, reference = pair_with_scaled_rope(mesh, family, kind)
    engine = tpa.Engine(target.put(model), 150)
    engine.chunk_size = 5
    document = text(19)
    prompts = [document[:length] for length in (5, 11, 12, 13, 19)] + [[*document[:18], 1]]
    for _ in range(1 if target.interpreted else 2):
        completions = engine.generate(prompts, 4)
        assert_as_alone(reference, prompts, completions, 4)
        prompts = [
            prompt + each.token_ids for prompt, each in zip(prompts, completions, strict=True)
        ]


@cases(
    "family kind",
    [("llama", "dynamic"), ("llama", "longrope"), ("phi3", "longrope")],
    interpreted=[Slow(("phi3", "longrope"))],
    gpu_float32=[("llama", "dynamic"), ("phi3", "longrope")],
)
@pytest.mark.filterwarnings("ignore:decoding without a CUDA graph")
def test_rope_that_depends_on_the_length_is_each_prompts_own(target, family, kind):
    target.run(1, ropes, family, kind)


def test_a_text_whose_keys_are_made_anew_in_mid_answer_goes_on_one_token_at_a_time():
    model, reference = pair_with_scaled_rope(tpa.Mesh(), "phi3", "longrope")
    prompts = [text(10)]
    assert_as_alone(reference, prompts, tpa.Engine(model, 50).generate(prompts, 9), 9)


def test_a_step_reads_a_shared_prefix_once_and_computes_no_padding():
    model = tpa.parallelize(tiny_model(num_hidden_layers=1), tpa.Mesh())
    engine = tpa.Engine(model, 200 + 8 * 6)
    fed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    read_by_pass = Counter()
    read = Layer.read

    def counting_read(layer, rows, slots, dtype):
        read_by_pass[len(fed)] += slots.stop - slots.start
        return read(layer, rows, slots, dtype)

    with mock.patch.object(Layer, "read", counting_read):
        engine.generate([[*text(200), first] for first in range(1, 5)], [3, 3, 3, 2], n=2)
    assert fed == [204, 8, 6]
    assert read_by_pass[2] == 204 + 8


def sampled(mesh, target, others):
    engine = tpa.Engine(target.put(tpa.parallelize(tiny_model(heads=(10, 2)), mesh)), 300)
    count = 6
    if target.interpreted:
        others = min(others, 1)
        count = 2
    prompts = [*related()[:others], text(5, 3), text(5, 3)]
    found = []
    for options in ({"seed": 1}, {"seed": 2}, {"seed": 1, "top_k": 9, "top_p": 0.8}, {}):
        completions = engine.generate(prompts, count, n=2, temperature=1.3, **options)
        found.append(token_ids(completions[-4:]))
    with traced() as calls:
        engine.generate([[1]], 2)
    # The ranks gather the sampler's four numbers, or queries, and never the logits.
    gathered_bytes = {size for name, _, size in calls if name == "all_gather"}
    assert gathered_bytes <= {4 * 4, 4 * 8 * 3, 4 * 8 * 5}
    return found


@cases("ranks", [3], gpu_float32=[Exhaustive([2])])
def test_samples_depend_on_the_seed_and_the_prompt_alone(target, ranks):
    (alone,) = target.run(1, sampled, 0)
    crowded = target.run(ranks, sampled, 7)
    assert crowded.count(crowded[0]) == ranks and crowded[0][:3] == alone[:3]
    for first, second, third, fourth in alone[:3]:
        assert first == third != second == fourth
    assert alone[0] != alone[1] and len(set(map(tuple, alone[3]))) == 4


@cases(
    "temperature top_k top_p min_p",
    [(1.0, 0, 1.0, 0), (0.5, 9, 1.0, 0), (2.0, 0, 0.7, 0), (1.5, 12, 0.9, 0), (1.5, 0, 0.9, 0.3)],
    gpu_float32=[(1.5, 12, 0.9, 0.1)],
)
def test_samples_follow_the_distribution_that_transformers_draws_from(
    target, temperature, top_k, top_p, min_p
):
    logits = torch.randn(1, 40)
    count = 40_000
    warped = transformers.TopKLogitsWarper(top_k or 40)(None, logits / temperature)
    warped = transformers.TopPLogitsWarper(top_p)(None, warped)
    expected = transformers.MinPLogitsWarper(min_p)(None, warped).softmax(1)[0] * count
    steps = target.put(torch.arange(count))
    rows = target.put(logits).expand(count, -1)
    sampling = Sampling(temperature, top_p, top_k, min_p)
    vocabulary = Vocabulary(Group(), (range(40),))
    allowed = expected > 0
    for keys, positions in ((steps * 0 + 5, steps), (steps << 20, steps * 0)):
        chosen, logprobs = vocabulary.choose(rows, sampling, keys, positions, rows).cpu()
        found = chosen.long().bincount(minlength=40)
        assert not found[~allowed].any()
        assert ((found - expected) ** 2 / expected)[allowed].sum() < 80
        repeats = (chosen[1:] == chosen[:-1]).float().mean()
        assert abs(repeats - (expected / count).square().sum()) < 0.01
        close(logprobs, logits[0].log_softmax(0)[chosen.long()])


def interrupted_at_sample(number):
    """Raise a KeyboardInterrupt when tokens are to be chosen for that time, counted from 1."""
    interrupt = mock.Mock(side_effect=[None] * (number - 1) + [KeyboardInterrupt])
    sample = Executor._sample
    return mock.patch.object(Executor, "_sample", lambda *args: interrupt() or sample(*args))


def changed(mesh, target):
    import peft

    model, reference = model_pair(mesh, "qwen2", (4, 2), sequence_parallel=True)
    settings = peft.LoraConfig(r=2, target_modules=["k_proj", "o_proj"], init_lora_weights=False)
    model = tpa.get_peft_model(target.put(model), settings).eval()
    reference = peft.get_peft_model(reference, settings)
    tpa.load_full_state_dict(model, reference.state_dict())
    engine = tpa.Engine(model, 99)
    prompts = related()[:2]

    def check(computed):
        before = engine.prefilled_tokens
        assert_exact(target, reference, prompts, engine.generate(prompts, 2))
        assert engine.prefilled_tokens - before == computed

    check(23)
    check(2)
    with model.disable_adapter(), reference.disable_adapter():
        check(23)
    check(23)
    for each in (model, reference):
        each.base_model.model.model.layers[0].input_layernorm.weight.data[3] += 0.5
    check(23)
    for number in (1, 2):  # in the prefill, and in a step
        with interrupted_at_sample(number), pytest.raises(KeyboardInterrupt):
            engine.generate([text(90, 5)], 9)
        check(23)


@cases("ranks", [2], gpu_float32=[1])
def test_other_weights_or_adapters_and_an_interrupted_call_void_what_was_kept(target, ranks):
    target.run(ranks, changed)


def test_the_models_end_tokens_stop_unless_others_are_given_and_the_pool_grows(monkeypatch):
    monkeypatch.setattr("tp_attention.inference.engine._DEFAULT_POOL_TOKENS", {"cpu": 10})
    model = tpa.parallelize(tiny_model(), tpa.Mesh())
    engine = tpa.Engine(model)
    free = engine.generate(tokens(1, 30), 5)[0].token_ids
    model.generation_config.eos_token_id = free[2]
    end = free.index(free[2]) + 1
    stopped, none = engine.generate([text(30)] * 2, [5, 0])
    assert (stopped.token_ids, stopped.finish_reason, none.token_ids) == (free[:end], "stop", [])
    assert engine.generate([text(30)], 5, stop_token_ids=[])[0].token_ids == free
    assert engine.generate([]) == []
    assert engine.max_tokens >= 35


def test_prompts_with_a_long_prefix_meet_in_a_pool_that_holds_one_document():
    engine = tpa.Engine(tpa.parallelize(tiny_model(), tpa.Mesh()), 150)
    documents = [text(140, 1), text(140, 2)]
    engine.generate([[*document, question] for question in (1, 2, 3) for document in documents], 3)
    assert engine.prefilled_tokens == 2 * 143


def refusals(mesh):
    model = tpa.parallelize(tiny_model(), mesh)
    engine = tpa.Engine(model, 20)
    for prompts, options, message in (
        (
            [[1], text(17)],
            {},
            "prompt 1 can never fit: its 17 tokens and 4 new ones exceed max_tokens=20",
        ),
        ([[1], []], {}, "prompt 1 is empty"),
        ([1, 2], {}, "prompt 0 must be a list of token ids"),
        (["Hello"], {}, "prompt 0 must be a list of token ids"),
        ([[1.5]], {}, "prompt 0 must be a list of token ids"),
        ([[VOCABULARY * mesh.rank]], {}, f"token id {VOCABULARY}"),
        ([[mesh.rank]], {}, "ranks disagree on the prompts"),
        ([[1]], {"temperature": 1.0 + mesh.rank}, "ranks disagree on temperature"),
        ([[1]], {"max_new_tokens": [1, 2]}, "2 entries for 1 prompts"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens must be"),
        ([[1]], {"n": 0}, "n must be"),
        ([[1]], {"temperature": -1}, "temperature must be"),
        ([[1]], {"top_p": 0}, "top_p must be"),
        ([[1]], {"top_k": 0.5}, "top_k must be"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.generate(prompts, **{"max_new_tokens": 4} | options)
    assert engine.prefilled_tokens == 0 and len(engine.generate([text(16)], 4)[0].token_ids) == 4
    model.lm_head.weight.data[0, 0] = torch.nan if mesh.rank else 0
    with pytest.raises(ValueError, match="NaN"):
        engine.generate([[1]], 2)
    with pytest.raises(ValueError, match="needs a causal language model"):
        tpa.Engine(model.model)


def test_bad_requests_are_refused_on_every_rank_before_any_work():
    run_ranks(2, refusals)


def partitioned(mesh):
    model = tpa.data_parallel(tpa.parallelize(tiny_model(), mesh), mesh, shard=True)
    with pytest.raises(ValueError, match="FSDP2"):
        tpa.Engine(model)


def test_a_model_that_is_partitioned_over_replicas_is_refused():
    run_ranks(2, partitioned, tp=1)


def test_more_samples_than_slots_share_their_prompt(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING", 4)
    engine = tpa.Engine(tpa.parallelize(tiny_model(), tpa.Mesh()), 99)
    completions = engine.generate([text(30)], 3, n=10, temperature=0.5)
    assert [len(each.token_ids) for each in completions] == [3] * 10
    assert engine.prefilled_tokens == 30 + 2


def as_shipped(mesh, target):
    model, reference = model_pair(mesh)
    engine = tpa.Engine(target.put(model), 200)
    prompts = [text(30), text(9, 2)]

    def generate(**options):
        return token_ids(engine.generate(prompts, 8, **options))

    def assert_same(**options):
        found = generate(**options)
        expected = [
            reference.generate(torch.tensor([each]), max_new_tokens=8, **options)
            for each in prompts
        ]
        assert found == [each[0, -8:].tolist() for each in expected]
        return found

    plain = assert_same()
    for each in (model, reference):
        each.generation_config.update(repetition_penalty=3.0)
    assert assert_same() != plain == assert_same(repetition_penalty=1.0)
    for each in (model, reference):
        each.generation_config.update(suppress_tokens=plain[0])
    greedy = assert_same()

    model.generation_config.update(do_sample=True, temperature=5.0, top_k=1, typical_p=0.5)
    assert generate() == greedy
    with pytest.raises(ValueError, match=r"generation_config has typical_p=0\.5"):
        generate(temperature=5.0)
    model.generation_config.typical_p = None
    assert generate(temperature=5.0) == greedy
    assert generate(temperature=5.0, top_k=0) != greedy
    refused = {"no_repeat_ngram_size": 2, "forced_eos_token_id": 0, "bad_words_ids": [[3]]}
    for name, value in refused.items():
        with (
            mock.patch.object(model.generation_config, name, value),
            pytest.raises(ValueError, match=name),
        ):
            generate()


@cases("ranks", [2, 3], gpu_float32=[Exhaustive([1])])
def test_the_generation_config_is_applied_or_refused_by_name_and_arguments_override_it(
    target, ranks
):
    target.run(ranks, as_shipped)
