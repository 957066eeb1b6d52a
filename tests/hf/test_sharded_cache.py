"""`ShardedCache`: what it stores, keeps, takes back and refuses."""

import copy
from unittest import mock

import pytest
import torch

import tp_attention as tpa
from tests.models import assert_generates, cast, close, left_padded, model_pair, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import CPU, cases
from tp_attention.cache.layer import Layer, from_stored, to_fp8
from tp_attention.hf.modules.vocabulary import Head

FP8 = torch.float8_e4m3fn


def feed(model, cache, batch, sizes):
    logits = []
    for size in sizes:
        start = cache.get_seq_length()
        ids = batch["input_ids"][:, start : start + size]
        mask = batch["attention_mask"][:, : start + size]
        logits.append(model(ids, mask, past_key_values=cache).logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def spread(mesh, family, heads):
    model, reference = model_pair(mesh, family, heads)
    batch = left_padded(41, (0, 7, 41))
    batch["attention_mask"][0, 20] = 0
    real = batch["attention_mask"].bool()
    cache = tpa.ShardedCache(model, 81, 3)
    logits = feed(model, cache, batch, [1, 1, 3, 9, 1, 1, 1, 2, 21, 1])
    assert logits.isfinite().all()
    close(logits[real], reference(**batch).logits[real])
    return cache.nbytes


@pytest.mark.parametrize(
    ("family", "heads"),
    [("llama", (8, 1)), ("llama", (14, 2)), ("llama", (9, 3)), ("gemma2", (6, 1))],
)
def test_any_mix_of_chunks_and_steps_matches_one_pass_and_no_token_is_stored_twice(family, heads):
    sizes = tuple(run_ranks(4, spread, family, heads, shared_memory=heads != (14, 2)))
    per_token = 2 * 3 * heads[1] * 8 * 4
    if family == "llama":
        assert sum(sizes) <= 1.05 * 2 * 81 * per_token
    else:
        # A window's 5 tokens, and a quarter of the others.
        assert sizes == ((5 + 21) * per_token,) * 4


# A patch watches the head, since a hook would turn reuse off.
@mock.patch.object(Head, "forward", autospec=True, side_effect=Head.forward)
def questions(mesh, head):
    model, reference = model_pair(mesh, heads=(4, 1))
    cache = tpa.ShardedCache(model, 24)
    cache.chunk_size = 4
    document = tokens(1, 13)
    pieces = []
    cache.on_prefill = pieces.append
    for seed, crop in ((2, 13), (3, -7), (4, 13)):
        ids = torch.cat([document, tokens(1, 3, seed)], 1)
        expected = reference.generate(ids, max_new_tokens=5)
        for each in (copy.deepcopy(cache), cache):
            found = model.generate(ids, max_new_tokens=5, past_key_values=each)
            assert torch.equal(found, expected)
        cache.crop(crop)
    assert pieces == [4, 4, 4, 4, 3, 3]
    assert [call.args[1].shape[1] for call in head.call_args_list] == [1] * 30
    before = cache.layers[0].keys.clone().nan_to_num()
    with pytest.raises(ValueError, match="max_tokens=24"):
        model.generate(tokens(1, 25, 9), max_new_tokens=1, past_key_values=cache)
    assert cache.get_seq_length() == 13 and torch.equal(cache.layers[0].keys.nan_to_num(), before)
    cache.reset()
    with pytest.raises(ValueError, match=r"24 \+ 1 tokens exceed max_tokens=24"):
        model.generate(document, max_new_tokens=20, past_key_values=cache)


def test_one_document_answers_many_questions_and_a_full_cache_writes_nothing():
    run_ranks(3, questions)


@torch.no_grad()
def test_a_window_refuses_a_crop_past_it():
    model, reference = model_pair(tpa.Mesh(), "qwen2")
    cache = tpa.ShardedCache(model, 20)
    batch = left_padded(12, (0,))
    feed(model, cache, batch, [12])
    with pytest.raises(ValueError, match="sliding window of 5"):
        cache.crop(10)
    cache.crop(-1)
    with pytest.raises(ValueError, match="sliding window of 5"):
        cache.crop(-1)
    close(feed(model, cache, batch, [1]), reference(**batch).logits[:, -1:])


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("past", [0, 9])
@pytest.mark.parametrize("new", [1, 23])
@pytest.mark.parametrize("where", ["model.layers.1", "lm_head"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_an_interrupted_pass_changes_nothing(family, where, new, past):
    model, reference = model_pair(tpa.Mesh(), family)
    cache = tpa.ShardedCache(model, 40)
    ids = tokens(1, 32)
    if past:
        model(ids[:, :past], past_key_values=cache)
    with (
        model.get_submodule(where).register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model(tokens(1, new, 7), past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [past, past]
    assert_generates(CPU, model, reference, {"input_ids": ids}, 5, cache)


@pytest.mark.parametrize(
    ("family", "past", "left"), [("llama", 9, 9), ("mistral", 0, 0), ("mistral", 9, 29)]
)
@torch.no_grad()
def test_an_interrupted_prompt_takes_back_its_finished_chunks_unless_a_window_has_moved_on(
    family, past, left
):
    model, reference = model_pair(tpa.Mesh(), family)
    cache = tpa.ShardedCache(model, 40)
    ids = tokens(1, 32)
    cache.chunk_size = 4
    if past:
        model(ids[:, :past], past_key_values=cache)
    with mock.patch.object(Head, "forward", interrupt), pytest.raises(KeyboardInterrupt):
        model.generate(ids, max_new_tokens=1, past_key_values=cache)
    assert cache.get_seq_length() == left
    assert_generates(CPU, model, reference, {"input_ids": ids}, 5, cache)


@torch.no_grad()
def test_windows_that_an_interruption_left_half_written_are_finished_by_the_next_call():
    model, reference = model_pair(tpa.Mesh(), "mistral")
    cache = tpa.ShardedCache(model, 40)
    ids = tokens(1, 32)
    write = Layer.write
    model(ids[:, :9], past_key_values=cache)

    def first_layer_only(layer, *args):
        return write(layer, *args) if layer is cache.store.layers[0] else interrupt()

    with mock.patch.object(Layer, "write", first_layer_only), pytest.raises(KeyboardInterrupt):
        model(ids[:, 9:20], past_key_values=cache)
    assert_generates(CPU, model, reference, {"input_ids": ids}, 5, cache)


def test_a_model_refuses_layers_that_single_calls_left_at_different_lengths():
    model = tpa.parallelize(tiny_model(), tpa.Mesh())
    cache = tpa.ShardedCache(model, 9)
    with cache.extend(1, 3, layer_idx=0):
        pass
    with pytest.raises(ValueError, match="layers hold 0 to 3 tokens"):
        model(tokens(1, 1), past_key_values=cache)


def other_prompts(mesh, path):
    model, reference = model_pair(mesh, heads=(4, 1))
    cache = tpa.ShardedCache(model, 40, 8)
    first = tokens(1, 8)
    read = []
    cache.on_prefill = read.append
    longer = torch.cat([first[:, :5], tokens(1, 12, 2)], 1)
    masked = {"input_ids": longer, "attention_mask": (torch.arange(17) != 3).long()[None]}
    eight = {"input_ids": tokens(8, 6, 3)}
    five = {"input_ids": torch.cat([eight["input_ids"][:5, :4], tokens(5, 9, 4)], 1)}
    for batch in ({"input_ids": first}, {"input_ids": longer}, masked, eight, five, eight):
        assert_generates(CPU, model, reference, batch, 3, cache)
    assert read == [8, 12, 14, 6, 9, 6]
    assert_generates(CPU, model, reference, eight, 3, cache)
    assert len(read) == 6  # the same again is a single step
    cache.save(path)
    loaded = tpa.ShardedCache(model, 40, 9)
    loaded.load(path)
    assert_generates(CPU, model, reference, {"input_ids": tokens(8, 15, 5)}, 3, loaded)
    with pytest.raises(ValueError, match=r"got 5 rows.*holds 8"):
        model(tokens(5, 1), past_key_values=cache)
    cache.reset()
    close(model(**five, past_key_values=cache).logits, reference(**five).logits)


def test_a_cache_keeps_only_what_the_next_prompt_starts_with_for_any_number_of_rows(tmp_path):
    run_ranks(2, other_prompts, tmp_path / "cache")


def test_a_prompt_that_differs_behind_a_window_is_refused():
    model, reference = model_pair(tpa.Mesh(), "mistral")
    cache = tpa.ShardedCache(model, 40)
    first = tokens(1, 9)
    unrelated = tokens(1, 14, 2)
    model.generate(first, max_new_tokens=3, past_key_values=cache)
    starts_alike = torch.cat([first[:, :2], unrelated], 1)
    message = r"only the first 2 of the 11 tokens.*sliding window of 5.*reset"
    with pytest.raises(ValueError, match=message):
        model.generate(starts_alike, max_new_tokens=3, past_key_values=cache)
    assert_generates(CPU, model, reference, {"input_ids": unrelated}, 3, cache)


@torch.no_grad()
def test_a_prefix_is_computed_again_after_new_weights_or_where_rope_depends_on_the_length():
    model, reference = model_pair(
        tpa.Mesh(),
        max_position_embeddings=16,
        rope_parameters={"rope_type": "dynamic", "factor": 8.0},
    )
    cache = tpa.ShardedCache(model, 40)
    ids = tokens(1, 30)
    model.generate(ids, max_new_tokens=1, past_key_values=cache)
    assert_generates(CPU, model, reference, {"input_ids": ids[:, :9]}, 3, cache)
    for each in (model, reference):
        each.model.layers[0].self_attn.v_proj.weight.neg_()
    assert_generates(CPU, model, reference, {"input_ids": ids[:, :9]}, 3, cache)


def test_chunks_and_steps_run_under_autocast_where_a_norm_widens_q_and_k():
    model, reference = model_pair(tpa.Mesh(), "qwen3")
    cache = tpa.ShardedCache(model, 12, 2)
    batch = left_padded(12, (0, 0))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        logits = feed(model, cache, batch, [6, 5, 1])
        theirs = reference(**batch).logits
    exact = reference(**batch).logits
    assert (logits - exact).norm() < 3 * (theirs - exact).norm()


def test_misuse_is_refused():
    model, reference = model_pair(tpa.Mesh())
    with pytest.raises(ValueError, match="batch_size=1"):
        model.generate(
            tokens(1, 3), max_new_tokens=2, num_beams=2, past_key_values=tpa.ShardedCache(model, 9)
        )
    with pytest.raises(RuntimeError, match="gradients do not flow"):
        model(tokens(1, 3), past_key_values=tpa.ShardedCache(model, 9)).logits.sum().backward()
    with pytest.raises(TypeError, match="cannot return them"):
        reference(tokens(1, 3), past_key_values=tpa.ShardedCache(model, 9))


def test_fp8_keeps_three_bits_of_mantissa_at_any_magnitude():
    x = torch.randn(7, 64) * torch.tensor([0, 1e-20, 1e-3, 1, 447, 1e5, 1e20])[:, None]
    error = (from_stored(*to_fp8(x), torch.float32) - x).abs()
    assert (error <= x.abs() / 16 + x.abs().amax(1, keepdim=True) * 2**-17).all()


@torch.no_grad()
def stored(mesh, target, path, dtype, saving):
    model = target.put(tpa.parallelize(tiny_model("qwen2", head_dim=64), mesh))
    cache = tpa.ShardedCache(model, 21 if saving else 20, 2, dtype)
    batch = target.put(left_padded(16))
    if saving:
        feed(model, cache, batch, [9, 4])
        cache.save(path, {"title": "é"})
    else:
        assert cache.load(path) == {"title": "é"}
        for _ in range(2):
            cache.reorder_cache(torch.tensor([1, 0]))
    return feed(model, cache, batch, [2, 1]).cpu(), cache.nbytes


@cases("dtype sizes", [(None, (3, 4, 1)), (FP8, (3, 4, 1))], gpu=[(None, (1, 1)), (FP8, (1, 1))])
def test_a_saved_cache_goes_on_at_another_size(target, dtype, sizes, tmp_path):
    unbroken, _ = target.run(sizes[0], stored, tmp_path / "cache", dtype, True)[0]
    for ranks in sizes[1:]:
        resumed, nbytes = target.run(ranks, stored, tmp_path / "cache", dtype, False)[0]
        close(resumed, unbroken)

    def one_pass(dtype):
        return cast(tiny_model("qwen2", head_dim=64), dtype)(**left_padded(16)).logits[:, 13:]

    if dtype == FP8:
        exact = one_pass(None)
        assert 0 < (unbroken - exact).norm() < 0.1 * exact.norm()
        assert nbytes == 2 * 2 * 2 * (5 + 20) * 65
    else:
        target.check(unbroken, one_pass)


@torch.no_grad()
def test_a_cache_from_another_model_or_a_broken_file_is_refused(tmp_path):
    model = tpa.parallelize(tiny_model(), tpa.Mesh())
    path = tmp_path / "cache"
    cache = tpa.ShardedCache(model, 9)
    model(tokens(1, 6), past_key_values=cache)
    cache.save(path)
    with pytest.raises(ValueError, match="max_tokens=5"):
        tpa.ShardedCache(model, 5).load(path)
    with pytest.raises(ValueError, match="RoPE settings differ"):
        tpa.ShardedCache(model_pair(tpa.Mesh(), rope_theta=99.0)[0], 9).load(path)
    model.model.layers[1].self_attn.k_proj.weight[3, 3] += 1
    with pytest.raises(ValueError, match="weights differ"):
        cache.load(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="truncated"):
        cache.load(path)
    assert cache.get_seq_length() == 6
