import copy

import pytest
import torch

import tp_attention as tpa
from tests.models import close, left_padded, model_pair, tokens
from tests.ranks import assert_no_deadlock, run_ranks, traced
from tp_attention.cache.layer import decode, to_fp8

FP8 = torch.float8_e4m3fn


def feed(model, cache, batch, sizes):
    logits = []
    for size in sizes:
        start = cache.get_seq_length()
        step = batch["input_ids"][:, start : start + size], batch["attention_mask"][:, : start + size]
        logits.append(model(*step, past_key_values=cache).logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def dealt(mesh, family, heads):
    model, reference = model_pair(mesh, family, heads)
    batch = left_padded(41, (0, 7, 41))
    batch["attention_mask"][0, 20] = 0
    real, cache = batch["attention_mask"].bool(), tpa.ShardedCache(model, 81, 3)
    with traced() as calls:
        logits = feed(model, cache, batch, [1, 1, 3, 9, 1, 1, 1, 2, 21, 1])
    assert logits.isfinite().all()
    close(logits[real], reference(**batch).logits[real])
    return calls, cache.nbytes


@pytest.mark.parametrize(
    ("family", "heads"), [("llama", (8, 1)), ("llama", (14, 2)), ("llama", (9, 3)), ("gemma2", (6, 1))]
)
def test_any_mix_of_chunks_and_steps_matches_one_pass_and_no_token_is_stored_twice(family, heads):
    traces, sizes = zip(*run_ranks(4, dealt, family, heads, shared_memory=heads != (14, 2)), strict=True)
    assert_no_deadlock(traces)
    per_token = 2 * 3 * heads[1] * 8 * 4
    if family == "llama":
        assert sum(sizes) <= 1.05 * 2 * 81 * per_token
    else:
        assert sizes == ((5 + 21) * per_token,) * 4  # a window's 5 tokens, and a quarter of the others


def questions(mesh):
    model, reference = model_pair(mesh, heads=(4, 1))
    cache, document = tpa.ShardedCache(model, 24), tokens(1, 13)
    cache.chunk_size, pieces, widths = 4, [], []
    cache.on_prefill = pieces.append
    model.lm_head.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
    for seed, crop in ((2, 13), (3, -7), (4, 13)):
        ids = torch.cat([document, tokens(1, 3, seed)], 1)
        expected = reference.generate(ids, max_new_tokens=5)
        assert torch.equal(model.generate(ids, max_new_tokens=5, past_key_values=copy.deepcopy(cache)), expected)
        assert torch.equal(model.generate(ids, max_new_tokens=5, past_key_values=cache), expected)
        cache.crop(crop)
    assert pieces == [4, 4, 4, 4, 3, 3] and widths == [1] * 30
    with pytest.raises(ValueError, match="holds 13 tokens and the input 13"):
        model.generate(document, max_new_tokens=1, past_key_values=cache)
    before = cache.layers[0].states.clone().nan_to_num()
    with pytest.raises(ValueError, match="max_tokens=24"):
        model.generate(tokens(1, 25), max_new_tokens=1, past_key_values=cache)
    assert cache.get_seq_length() == 13 and torch.equal(cache.layers[0].states.nan_to_num(), before)
    cache.reset()
    with pytest.raises(ValueError, match=r"24 \+ 1 tokens exceed max_tokens=24"):
        model.generate(document, max_new_tokens=20, past_key_values=cache)


def test_one_document_answers_many_questions_and_a_full_cache_writes_nothing():
    run_ranks(3, questions)


@torch.no_grad()
def test_a_window_refuses_a_crop_past_it():
    model, reference = model_pair(tpa.Mesh(), "qwen2")
    cache, batch = tpa.ShardedCache(model, 20), left_padded(12, (0,))
    feed(model, cache, batch, [12])
    with pytest.raises(ValueError, match="sliding window of 5"):
        cache.crop(10)
    cache.crop(-1)
    with pytest.raises(ValueError, match="sliding window of 5"):
        cache.crop(-1)
    close(feed(model, cache, batch, [1]), reference(**batch).logits[:, -1:])


def test_misuse_is_refused():
    model, reference = model_pair(tpa.Mesh())
    with pytest.raises(ValueError, match="batch_size=1"):
        model.generate(tokens(1, 3), max_new_tokens=2, num_beams=2, past_key_values=tpa.ShardedCache(model, 9))
    with pytest.raises(RuntimeError, match="gradients do not flow"):
        model(tokens(1, 3), past_key_values=tpa.ShardedCache(model, 9)).logits.sum().backward()
    with pytest.raises(TypeError, match="cannot return them"):
        reference(tokens(1, 3), past_key_values=tpa.ShardedCache(model, 9))


def test_fp8_keeps_three_bits_of_mantissa_at_any_magnitude():
    x = torch.randn(7, 64) * torch.tensor([0, 1e-20, 1e-3, 1, 447, 1e5, 1e20])[:, None]
    error = (decode(*to_fp8(x), torch.float32) - x).abs()
    assert (error <= x.abs() / 16 + x.abs().amax(1, keepdim=True) * 2**-17).all()


@torch.no_grad()
def stored(mesh, path, dtype, saving):
    model, reference = model_pair(mesh, "qwen2", head_dim=64)
    cache, batch = tpa.ShardedCache(model, 20 + saving, 2, dtype), left_padded(16)
    if saving:
        feed(model, cache, batch, [9, 4])
        cache.save(path, {"title": "é"})
    else:
        assert cache.load(path) == {"title": "é"}
    return feed(model, cache, batch, [2, 1]), reference(**batch).logits[:, 13:], cache.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, FP8], ids=str)
def test_a_saved_cache_goes_on_at_another_size(dtype, tmp_path):
    unbroken, exact, _ = run_ranks(3, stored, tmp_path / "cache", dtype, True)[0]
    for ranks in (4, 1):
        resumed, _, nbytes = run_ranks(ranks, stored, tmp_path / "cache", dtype, False)[0]
        close(resumed, unbroken)
    if dtype == FP8:
        assert 0 < (unbroken - exact).norm() < 0.1 * exact.norm() and nbytes == 2 * 2 * 2 * (5 + 20) * 65
    else:
        close(unbroken, exact)


@torch.no_grad()
def test_a_cache_from_another_model_or_a_broken_file_is_refused(tmp_path):
    model, path = model_pair(tpa.Mesh())[0], tmp_path / "cache"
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
