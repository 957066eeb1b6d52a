"""Each device's fast routes against their plain twins. Without a GPU, Triton's run in its interpreter."""

import copy
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

import tp_attention as tpa
from tests.attention import formulas
from tests.models import close, left_padded, model_pair, tiny_config
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tp_attention import kernels
from tp_attention.attention import core
from tp_attention.attention.batch import Batch
from tp_attention.attention.core import Scoring
from tp_attention.attention.masks import Mask
from tp_attention.kernels import cpu
from tp_attention.kernels.sdpa import sdpa
from tp_attention.positions.rope import Rotation, base_frequencies

FP8 = torch.float8_e4m3fn


@torch.no_grad()
def against_twin(mesh, target, family, heads, dtype, stored, head_dim, tolerance):
    model = model_pair(mesh, family, heads, head_dim=head_dim)[0].to(mesh.device, dtype)
    length = 300 if family == "llama" else 8  # several blocks and splits, or a window that wraps
    batch = target.put(left_padded(length + 2, (0, length - 2)))
    twin = tpa.ShardedCache(model, length + 5, 2, stored)
    model(batch["input_ids"][:, :length], attention_mask=batch["attention_mask"][:, :length], past_key_values=twin)
    fused = copy.deepcopy(twin)
    twin.store.why_no_kernels = "it is the twin"
    assert fused.store.why_no_kernels is None or not target.replays
    for end in (length + 1, length + 2):
        step = {"input_ids": batch["input_ids"][:, end - 1 : end], "attention_mask": batch["attention_mask"][:, :end]}
        close(model(**step, past_key_values=fused).logits, model(**step, past_key_values=twin).logits, tolerance)


ONE_RANK = [
    (1, "llama", (6, 2), torch.float32, None, 24, None),
    (1, "llama", (4, 1), torch.float16, None, 16, 2e-2),
    (1, "gemma2", (4, 2), torch.float32, None, 8, None),
]
SEVERAL = [
    (3, "llama", (5, 1), torch.float32, None, 8, None),
    (2, "phi3", (2, 1), torch.float32, None, 8, None),
    (2, "llama", (2, 1), torch.float32, FP8, 16, None),
]


@cases("ranks family heads dtype stored head_dim tolerance", interpreted=ONE_RANK + SEVERAL, gpu_float32=ONE_RANK)
def test_decoding_with_kernels_matches_the_twin(target, ranks, family, heads, dtype, stored, head_dim, tolerance):
    target.run(ranks, against_twin, family, heads, dtype, stored, head_dim, tolerance)


@torch.no_grad()
def ragged(mesh, target, window):
    attention = tpa.GroupedQueryAttention(tiny_config(heads=(4, 1)), mesh=mesh)
    weights, attention.window = tpa.full_state_dict(attention), window
    store, x = tpa.ShardedCache(target.put(attention), 16, 4).store, torch.randn(3, 14, 32)
    lengths, outs = [0, 0, 0], [[], [], []]
    for rows, new in [(1, 6), (2, 3), (3, 1), (3, 2), (3, 1), (1, 1)]:
        positions = torch.tensor(lengths[:rows])[:, None] + torch.arange(new)
        with store.extend(rows, new) as placement:
            batch = Batch(target.put(positions), placement=placement)
            out = attention.run(target.put(x[torch.arange(rows)[:, None], positions]), batch, None, 0)
        for row in range(rows):
            lengths[row] += new
            outs[row].append(out[row])
    assert store.lengths.tolist() == [[14, 7, 4, 0]]

    def formula(dtype):
        tensors = formulas.leaves(weights | {"x": x}, dtype)
        whole = formulas.grouped_query(tensors, tensors["x"], torch.arange(14)[None], formulas.causal(14, window), 8)
        return torch.cat([row[:length] for row, length in zip(whole, lengths, strict=True)])

    target.check(torch.cat([piece for row in outs for piece in row]), formula)


@cases("ranks window", [(3, None), (2, 4)], interpreted=[(2, None), (1, 4)], gpu=[(1, 4)])
def test_each_sequence_of_a_store_has_its_own_length(target, ranks, window):
    target.run(ranks, ragged, window)


def rotating(mesh, target, size, width):
    if target.interpreted:
        kernels.suits_triton = lambda _: True
    positions, tensors = torch.randint(50, (2, 5)), {"x": torch.randn(2, 5, 11 * size + 8).double()}
    rotation = Rotation.at(positions, base_frequencies(width, 1e4, torch.float64, "cpu"), torch.float64)

    def heads(leaves):
        return leaves["x"][..., 8:].unflatten(2, (11, size)).transpose(1, 2)

    def ours(leaves):
        out = Rotation(*map(target.put, rotation))(heads(leaves))
        assert not target.replays or "_Rotate" in out.grad_fn.name()
        return out

    formula = partial(formulas.with_gradients, lambda x: formulas.rotate(heads(x), positions, width=width), tensors)
    target.check(formulas.with_gradients(ours, target.put(tensors)), formula)


@cases("size width", gpu=[(128, 128), (80, 20)], interpreted=[(12, 6)])
def test_the_rotary_kernel_matches_the_formula_with_gradients(target, size, width):
    target._replace(dtype=target.dtype or torch.float32).run(1, rotating, size, width)


def span_masks(length):
    """Keys before the queries, the mask, and the softcap."""
    keys, part = torch.arange(length), length // 10
    padding = torch.stack([(keys > 3 * part) & (keys % 7 > 0), keys < 6 * part])[:, None, None]
    documents = [[part, 1, length - part - 1], [7 * part, length - 7 * part]]
    return {
        "window": (part, Mask(part, 5 * part), None),
        "everything": (2 * part + 1, Mask(), None),
        "early": (0, Mask(-3 * part), None),
        "padded": (0, Mask(0, given=padding), None),
        "additive": (0, Mask(given=torch.randn(1, 1, 1, length).masked_fill(~padding[:1], -torch.inf)), None),
        "packed": (0, Mask(0, documents=documents), None),
        "all": (0, Mask(0, 4 * part, padding, documents=documents[:1]), 1.5),
    }


def by_spans(mesh, target, names, size, narrow):
    length = 650 if target.device == "cuda" else 50
    if target.interpreted:
        from tp_attention.kernels import flash

        core.BLOCK, kernels.suits_flash = 4, lambda *_: True
        flash.TILES = {name: {128: (16, 8, 4, 1)} for name in flash.TILES}
    for past, mask, softcap in map(span_masks(length).get, names.split("+")):
        shapes = {"q": (4, length, size), "k": (2, past + length, size), "v": (2, past + length, narrow)}
        tensors = {name: torch.randn(2, *shape).double() for name, shape in shapes.items()}
        distance = torch.arange(length)[:, None] + (mask.offset or 0) - torch.arange(past + length)
        seen = ((distance >= 0) & (distance < (mask.window or 9999))) | (mask.offset is None)
        if mask.documents:
            numbers = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in mask.documents])
            seen = seen & (numbers[:, None, :, None] == numbers[:, None, None, :])
        whole = seen if mask.given is None else mask.given if mask.given.is_floating_point() else seen & mask.given

        def ours(x, mask=mask, softcap=softcap):
            given, scoring = target.put(mask.given), Scoring(size**-0.5, softcap)
            out, lse = core.attend(*x.values(), mask._replace(given=given), scoring, return_lse=True)
            assert "_Attend" in lse.grad_fn.name() or not (target.interpreted or kernels.suits_flash(out, out.dtype))
            return out * (lse - 4).sigmoid()[..., None]  # as if merged with one more key, whose value is zero

        def formula(x, whole=whole, softcap=softcap):
            return formulas.attention(*x.values(), whole, size**-0.5, softcap, extra_score=4)

        target.check(
            formulas.with_gradients(ours, target.put(tensors)), partial(formulas.with_gradients, formula, tensors)
        )


@cases(
    "names size narrow",
    interpreted=[("window+everything+early", 16, 16), Slow(("padded+additive+packed+all", 12, 6))],
    gpu_bfloat16=[
        ("window+everything+early+packed", 128, 128),
        ("padded+additive", 80, 64),
        ("all", 256, 256),
        ("all", 64, 64),
    ],
)
def test_attention_by_spans_matches_the_formula_with_gradients_of_both_results(target, names, size, narrow):
    target._replace(dtype=target.dtype or torch.float32).run(1, by_spans, names, size, narrow)


def compile_for(mesh, capability, shared_kib, stored, size):
    import triton
    from triton.backends.compiler import GPUTarget

    from tp_attention.kernels import chain, decode, flash, matvec, rotary
    from tp_attention.kernels.read_tables import ReadTables

    class Driver:
        """A driver under which a launch compiles, and stops there."""

        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    binaries, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = lambda *args, **options: binaries.append(run(*args, **options | {"warmup": True}))
    chain.is_hopper = lambda _: capability == 90
    q, k = (torch.ones(1, heads, 1, size, dtype=torch.bfloat16) for heads in (4, 1))
    states, one = torch.empty(2, 1, 1, 512, size, dtype=stored), torch.ones(1, 1, dtype=torch.int32)
    exponents, padding, softcap = (states[..., 0].char(), one.bool(), 50.0) if stored == FP8 else (None, None, None)
    decode.append_and_attend(q, k, k, (k, k), states, exponents, one, 0, 1, padding, 0.1, softcap)
    reads, rows = (
        ReadTables(8, 9, 16, True, 1, 4, 2 * size, softcap and 9, q.device),
        [x.expand(8, -1, -1, -1) for x in (q, k, k)],
    )
    decode.append_and_attend(*rows, (k, k), states, exponents, one.long(), 0, 2, None, 0.1, softcap, reads)
    rotary.rotate(q, k, k)
    matvec.add(k, matvec.matvec(k[0], q[0, :, 0], None, norm=k, gated=stored == FP8))
    if softcap:
        flash.attend_spans(q.requires_grad_(), k, k, one, one, one, 0.1, softcap)[0].sum().backward()
    assert len(binaries) == (11 if softcap else 8) and all(binary.asm["cubin"] for binary in binaries)
    assert max(binary.metadata.shared for binary in binaries) <= shared_kib * 1024


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    "case", [(86, 99, torch.bfloat16, 80), (86, 99, torch.bfloat16, 256), (90, 227, FP8, 128)], ids=str
)
def test_the_kernels_compile_and_fit_the_shared_memory(case):
    run_ranks(1, compile_for, *case)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("uses_numpy", [False, True])
@pytest.mark.parametrize("rows", [(), (1, 1), (2, 3), (2, 0)])
@torch.no_grad()
def test_the_ways_around_mkl_give_the_same_product(rows, uses_numpy, monkeypatch):
    monkeypatch.setattr(cpu, "AVOIDS_MKL", True)
    monkeypatch.setattr(cpu, "USES_ONEDNN", True)
    monkeypatch.setattr(cpu, "USES_NUMPY", uses_numpy)
    layer, x = torch.nn.Linear(200, 201), torch.randn(*rows, 400)[..., ::2]
    for bias in (None, layer.bias):
        close(cpu.linear(x, layer.weight, bias), F.linear(x, layer.weight, bias))
    with torch.autocast("cpu", torch.bfloat16):
        assert cpu.linear(x, layer.weight, None).dtype == torch.bfloat16


@pytest.mark.parametrize("heads", [2, 6, 16])
@pytest.mark.parametrize("keys", [1024, 1100])
@torch.no_grad()
def test_decoding_by_blocks_matches_the_formula(heads, keys, monkeypatch):
    monkeypatch.setattr(cpu, "USES_BLOCKS", True)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    q, (k, v) = torch.randn(3, heads, 1, 8), torch.randn(2, 3, 2, 2000, 8)[:, :, :, :keys]
    close(sdpa(q, k, v, None, False, 0.3, 0.0), formulas.attention(q, k, v, None, 0.3))
