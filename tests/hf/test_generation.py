import copy

import pytest
import torch
import transformers

import tp_attention as tpa
from tests.models import SMOL, close, left_padded, model_pair, tiny_model, tokens
from tests.ranks import run_ranks, traced

LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def modes(mesh, family):
    model, reference = model_pair(mesh, family, (14, 2))
    batch = left_padded()
    for options, rows in [({}, 2), ({"do_sample": True, "top_p": 0.9}, 2), ({"num_beams": 3}, 6)]:
        torch.manual_seed(0)
        expected = reference.generate(**batch, max_new_tokens=7, **options)
        for cache in (
            {},
            {"cache_implementation": "static"},
            {"cache_implementation": "static", "prefill_chunk_size": 4},
            {"past_key_values": tpa.ShardedCache(model, 15, rows)},
            {"past_key_values": tpa.ShardedCache(model, 15, rows), "prefill_chunk_size": 4},
            {"use_cache": False},
        ):
            torch.manual_seed(mesh.rank)
            assert torch.equal(
                model.generate(**batch, max_new_tokens=7, **options, **cache), expected
            ), (
                options,
                cache,
            )
    embeds = {"inputs_embeds": torch.ones(1, 3, 42).cumsum(2).sin(), "max_new_tokens": 4}
    assert torch.equal(
        model.generate(**embeds, past_key_values=tpa.ShardedCache(model, 9)),
        reference.generate(**embeds),
    )


@pytest.mark.parametrize(("ranks", "family"), [(2, "llama"), (4, "qwen2")])
def test_greedy_sampling_and_beams_match_transformers_with_every_cache(ranks, family):
    run_ranks(ranks, modes, family)


class Collect:
    def __init__(self):
        self.pieces = []

    def put(self, value):
        self.pieces += value.flatten().tolist()

    def end(self):
        pass


def stopping(mesh):
    model, reference = model_pair(mesh)
    ids, streamer = tokens(1, 4), Collect()
    expected = reference.generate(ids, max_new_tokens=9)[0].tolist()
    out = model.generate(
        ids, max_new_tokens=9, eos_token_id=expected[6], streamer=None if mesh.rank else streamer
    )
    assert out[0].tolist() == expected[: expected.index(expected[6], 4) + 1]
    assert mesh.rank or streamer.pieces == out[0].tolist()
    assert model.generate(ids, max_new_tokens=9, max_time=1e-9 if mesh.rank else 99).shape[1] == 5
    at_seven = [lambda ids, scores: torch.tensor([ids.shape[1] >= 7])] if mesh.rank else []
    assert model.generate(ids, max_new_tokens=9, stopping_criteria=at_seven).shape[1] == 7
    looked_up = model.generate(
        ids,
        max_new_tokens=9,
        prompt_lookup_num_tokens=2,
        past_key_values=tpa.ShardedCache(model, 20),
    )
    assert looked_up[0].tolist() == expected
    for options, difference in [
        ({"inputs": ids + mesh.rank, "max_new_tokens": 2}, "input_ids"),
        ({"inputs": ids[:, mesh.rank :], "max_new_tokens": 2}, "input_ids"),
        ({"inputs": ids, "max_new_tokens": 2 + mesh.rank}, "max_new_tokens"),
    ]:
        with pytest.raises(ValueError, match=f"ranks disagree on {difference} in generate"):
            model.generate(**options)


def test_ranks_stop_together_and_name_any_difference_in_their_calls():
    run_ranks(2, stopping)


def set_up(mesh, folder):
    with pytest.raises(ValueError, match=r"disagree on config\.rms_norm_eps"):
        model_pair(mesh, rms_norm_eps=1e-5 * (1 + mesh.rank))
    reference = model_pair(mesh)[1]
    reference.lm_head.weight.data += mesh.rank
    reference.save_pretrained(folder / str(mesh.rank), is_main_process=True)
    if mesh.rank:  # transformers leaves saving to rank 0
        from safetensors.torch import save_model

        reference.config.save_pretrained(folder / "1")
        save_model(reference, folder / "1" / "model.safetensors")
    with pytest.raises(ValueError, match=r"disagree on lm_head\.weight"):
        tpa.from_pretrained(folder / str(mesh.rank), mesh)
    with pytest.raises(ValueError, match=r"disagree on (config\.)?dtype"):
        tpa.from_pretrained(folder / "0", mesh, [torch.float32, torch.bfloat16][mesh.rank])
    with pytest.raises(OSError, match="nowhere"):
        tpa.from_pretrained(folder / ["0", "nowhere"][mesh.rank], mesh)
    model = tpa.from_pretrained(folder / "0", mesh).train()
    with pytest.raises(ValueError, match="disagree on labels"):
        model(tokens(1, 4), labels=tokens(1, 4, mesh.rank))


def test_ranks_that_differ_in_config_weights_dtype_or_first_batch_are_told_so(tmp_path):
    run_ranks(2, set_up, tmp_path)


def steady_step(mesh, heads):
    model = model_pair(mesh, heads=heads)[0]
    traces = []
    for count in (2, 3):
        with traced() as calls:
            model.generate(
                tokens(1, 4), max_new_tokens=count, past_key_values=tpa.ShardedCache(model, 9)
            )
        traces.append(calls)
    return [(name, size) for name, _, size in traces[1][len(traces[0]) :]]


@pytest.mark.parametrize(
    ("heads", "dealing"), [((4, 2), []), ((4, 1), [("all_gather", 64), ("all_to_all", 144)])]
)
def test_a_decode_step_makes_the_fewest_collectives(heads, dealing):
    hidden = ("all_reduce", 32 * 4)
    assert run_ranks(2, steady_step, heads)[0] == [
        hidden,
        *[*dealing, hidden, hidden] * 2,
        ("all_gather", 51 * 4),
    ]


LONG = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [9.0] * 2}


@pytest.mark.parametrize("length", [10, 20])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_length_dependent_rope_is_right_across_its_limit_and_in_chunks(family, length):
    if family == "llama":
        changes = {
            "max_position_embeddings": 12,
            "rope_parameters": {"rope_type": "dynamic", "factor": 8.0},
        }
    else:
        changes = {
            "original_max_position_embeddings": 12,
            "rope_parameters": LONG,
            "hidden_size": 48,
        }
    model, reference = model_pair(tpa.Mesh(), family, **changes)
    ids = tokens(1, length)
    expected = reference.generate(ids, max_new_tokens=6, use_cache=family == "llama", **LOGITS)
    sharded = tpa.ShardedCache(model, 30)
    for options in ({}, {"past_key_values": sharded}):
        out = model.generate(ids, max_new_tokens=6, prefill_chunk_size=4, **options, **LOGITS)
        close(torch.cat(out.logits), torch.cat(expected.logits))
    assert sharded.get_seq_length() == length + 5


def test_a_static_cache_gets_neither_a_compiled_model_nor_a_built_mask():
    model, reference = model_pair(tpa.Mesh())
    compiled, masks = [], []

    def note(graph, _inputs, **_):
        compiled.append(graph)
        return graph

    for each in (model, reference):
        config = transformers.CompileConfig(backend=note, mode=None)
        config._compile_all_devices = True
        with each.register_forward_pre_hook(
            lambda _, args, kw: masks.append(kw["attention_mask"].ndim), with_kwargs=True
        ):
            each.generate(
                **left_padded(),
                max_new_tokens=2,
                cache_implementation="static",
                compile_config=config,
            )
        assert (bool(compiled), masks.pop()) == ((False, 2) if each is model else (True, 4))


def guessed(mesh, family):
    model, reference = model_pair(mesh, family)
    ids = torch.cat([tokens(1, 4)] * 3, 1)
    similar = copy.deepcopy(reference)
    similar.lm_head.weight.data += (
        torch.randn_like(similar.lm_head.weight) * 0.05
    )  # right only sometimes
    ways = [{"prompt_lookup_num_tokens": 3}, {"prompt_lookup_num_tokens": 9}]
    for assistant in (tpa.parallelize(similar, mesh), tiny_model()):
        assistant.generation_config.update(
            num_assistant_tokens=7, assistant_confidence_threshold=0.0
        )
        ways.append({"assistant_model": assistant})
    for count in (2, 21):
        expected, passes = reference.generate(ids, max_new_tokens=count), []
        for options in ways:
            exact_fit, after_a_document = (tpa.ShardedCache(model, 11 + count) for _ in range(2))
            exact_fit.on_prefill, exact_fit.chunk_size = passes.append, 5
            model(ids[:, :7], past_key_values=after_a_document)
            for cache in (None, exact_fit, after_a_document):
                out = model.generate(ids, max_new_tokens=count, past_key_values=cache, **options)
                assert torch.equal(out, expected), (count, options, cache)
    assert len(passes) > 16  # there were guesses to check


@pytest.mark.parametrize(
    ("ranks", "family"),
    [(1, "mistral"), pytest.param(3, "qwen2", marks=pytest.mark.slow), (2, "llama")],
)
def test_guesses_give_greedys_tokens_past_a_window_and_up_to_a_full_cache(ranks, family):
    run_ranks(ranks, guessed, family)


def real_model(mesh, ids):
    model = tpa.from_pretrained(SMOL, mesh, torch.float32)
    cache = tpa.ShardedCache(model, 72)
    with torch.no_grad():
        logits = model(ids).logits
    out = model.generate(ids, max_new_tokens=32, past_key_values=cache)
    return logits, out, sum(p.nbytes for p in model.parameters()), cache.nbytes


@pytest.fixture(scope="module")
def smol():
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    with torch.no_grad():
        return (
            ids,
            reference(ids).logits,
            reference.generate(ids, max_new_tokens=32),
            4 * reference.num_parameters(),
        )


@pytest.mark.parametrize(
    "ranks", [*(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (1, 2, 3)), 4]
)
def test_smollm2_matches_transformers_and_is_really_split(ranks, smol):
    ids, expected_logits, expected, weight_bytes = smol
    for logits, out, weights, cache in run_ranks(ranks, real_model, ids):
        assert (logits - expected_logits).abs().max() < 1e-3 and torch.equal(out, expected)
        if ranks == 3:
            assert weights <= 0.35 * weight_bytes and 3 * cache == 30 * 2 * 3 * 72 * 64 * 4
