"""Each device's fast routes against their plain twins.

Without a GPU, the Triton kernels run in Triton's interpreter.
"""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tp_attention as tpa
from tests import replay
from tests.attention import formulas
from tests.models import close, left_padded, model_pair, tiny_config
from tests.targets import Slow, cases
from tp_attention.attention.batch import Batch
from tp_attention.attention.core import attend as core
from tp_attention.attention.core import routes
from tp_attention.attention.core.masks import Mask
from tp_attention.attention.core.parts import ScoreSettings
from tp_attention.attention.core.trials import SpansRoute
from tp_attention.kernels import cpu
from tp_attention.kernels.chip import chip_of
from tp_attention.kernels.sdpa import sdpa
from tp_attention.positions.rope import base_frequencies
from tp_attention.positions.rotation import RotaryRoute, Rotation

FP8 = torch.float8_e4m3fn


@torch.no_grad()
def against_twin(mesh, target, family, heads, dtype, stored, head_dim, tolerance):
    model = model_pair(mesh, family, heads, head_dim=head_dim)[0].to(mesh.device, dtype)
    length = 300 if family == "llama" else 8  # several blocks and splits, or a window that wraps
    batch = target.put(left_padded(length + 2, (0, length - 2)))
    twin = tpa.ShardedCache(model, length + 5, 2, stored)
    ids = batch["input_ids"]
    padding = batch["attention_mask"]
    model(ids[:, :length], attention_mask=padding[:, :length], past_key_values=twin)
    fused = copy.deepcopy(twin)
    twin.store.why_no_kernels = lambda: "it is the twin"
    assert fused.store.why_no_kernels() is None or not target.replays
    for end in (length + 1, length + 2):
        step = {"input_ids": ids[:, end - 1 : end], "attention_mask": padding[:, :end]}
        by_kernel = model(**step, past_key_values=fused).logits
        by_twin = model(**step, past_key_values=twin).logits
        close(by_kernel, by_twin, tolerance)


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


@cases(
    "ranks family heads dtype stored head_dim tolerance",
    interpreted=ONE_RANK + SEVERAL,
    gpu_float32=ONE_RANK,
)
def test_decoding_with_kernels_matches_the_twin(
    target, ranks, family, heads, dtype, stored, head_dim, tolerance
):
    target.run(ranks, against_twin, family, heads, dtype, stored, head_dim, tolerance)


@torch.no_grad()
def ragged(mesh, target, window):
    attention = tpa.GroupedQueryAttention(tiny_config(heads=(4, 1)), mesh=mesh)
    weights = tpa.full_state_dict(attention)
    attention.window = window
    store = tpa.ShardedCache(target.put(attention), 16, 4).store
    x = torch.randn(3, 14, 32)
    lengths = [0, 0, 0]
    outs = [[], [], []]
    for rows, new in [(1, 6), (2, 3), (3, 1), (3, 2), (3, 1), (1, 1)]:
        positions = torch.tensor(lengths[:rows])[:, None] + torch.arange(new)
        with store.extend(rows, new) as placement:
            batch = Batch(target.put(positions), placement=placement)
            new_x = x[torch.arange(rows)[:, None], positions]
            out = attention.run(target.put(new_x), batch, None, 0)
        for row in range(rows):
            lengths[row] += new
            outs[row].append(out[row])
    assert store.lengths.tolist() == [[14, 7, 4, 0]]

    def formula(dtype):
        tensors = formulas.leaves(weights | {"x": x}, dtype)
        mask = formulas.causal(14, window)
        whole = formulas.grouped_query(tensors, tensors["x"], torch.arange(14)[None], mask, 8)
        return torch.cat([row[:length] for row, length in zip(whole, lengths, strict=True)])

    target.check(torch.cat([piece for row in outs for piece in row]), formula)


@cases("ranks window", [(3, None), (2, 4)], interpreted=[(2, None), (1, 4)], gpu=[(1, 4)])
def test_each_sequence_of_a_store_has_its_own_length(target, ranks, window):
    target.run(ranks, ragged, window)


def rotating(mesh, target, size, width):
    if target.interpreted:
        replay.install(also=[RotaryRoute])
    positions = torch.randint(50, (2, 5))
    tensors = {"x": torch.randn(2, 5, 11 * size + 8).double()}
    frequencies = base_frequencies(width, 1e4, torch.float64, "cpu")
    rotation = Rotation.at(positions, frequencies, torch.float64)

    def heads(leaves):
        return leaves["x"][..., 8:].unflatten(2, (11, size)).transpose(1, 2)

    def ours(leaves):
        out = Rotation(*map(target.put, rotation))(heads(leaves))
        assert not target.replays or "_Rotate" in out.grad_fn.name()
        return out

    def formula(leaves):
        return formulas.rotate(heads(leaves), positions, width=width)

    target.check(
        formulas.with_gradients(ours, target.put(tensors)),
        partial(formulas.with_gradients, formula, tensors),
    )


@cases("size width", gpu=[(128, 128), (80, 20)], interpreted=[(12, 6)])
def test_the_rotary_kernel_matches_the_formula_with_gradients(target, size, width):
    target._replace(dtype=target.dtype or torch.float32).run(1, rotating, size, width)


def span_masks(length):
    """By name: how many keys come before the queries, the mask, and the softcap."""
    keys = torch.arange(length)
    part = length // 10
    padding = torch.stack([(keys > 3 * part) & (keys % 7 > 0), keys < 6 * part])[:, None, None]
    documents = [[part, 1, length - part - 1], [7 * part, length - 7 * part]]
    additive = torch.randn(1, 1, 1, length).masked_fill(~padding[:1], -torch.inf)
    return {
        "window": (part, Mask(part, 5 * part), None),
        "everything": (2 * part + 1, Mask(), None),
        "early": (0, Mask(-3 * part), None),
        "padded": (0, Mask(0, given=padding), None),
        "additive": (0, Mask(given=additive), None),
        "packed": (0, Mask(0, documents=documents), None),
        "all": (0, Mask(0, 4 * part, padding, documents=documents[:1]), 1.5),
    }


def written_out(mask, queries, keys):
    """The mask as one tensor, for the formula."""
    if mask.given is not None and mask.given.is_floating_point():
        return mask.given
    seen = torch.ones(queries, keys, dtype=torch.bool)
    if mask.offset is not None:
        distance = torch.arange(queries)[:, None] + mask.offset - torch.arange(keys)
        seen = (distance >= 0) & (distance < (mask.window or 9999))
    if mask.documents:
        rows = [torch.repeat_interleave(torch.tensor(lengths)) for lengths in mask.documents]
        numbers = torch.stack(rows)
        seen = seen & (numbers[:, None, :, None] == numbers[:, None, None, :])
    if mask.given is not None:
        seen = seen & mask.given
    return seen


def by_spans(mesh, target, names, size, narrow, capability):
    length = 650 if target.device == "cuda" else 50
    if target.interpreted:
        from tp_attention.kernels.jit import flash, flash_tiles

        replay.install(also=[SpansRoute], capability=capability)
        core.BLOCK = 4
        routes._fits_spans = lambda *_: True  # in float32 too, where the interpreter is exact
        flash.tile_for = lambda *_: flash_tiles.Tile(16, 8, 1)
    for past, mask, softcap in map(span_masks(length).get, names.split("+")):
        shapes = {
            "q": (4, length, size),
            "k": (2, past + length, size),
            "v": (2, past + length, narrow),
        }
        tensors = {name: torch.randn(2, *shape).double() for name, shape in shapes.items()}
        whole = written_out(mask, length, past + length)

        def ours(x, mask=mask, softcap=softcap):
            mask = mask._replace(given=target.put(mask.given))
            scoring = ScoreSettings(size**-0.5, softcap)
            out, lse = core.attend(*x.values(), mask, scoring, return_lse=True)
            if target.interpreted or chip_of(out.device).runs_triton:
                assert "_Attend" in lse.grad_fn.name()
            # As if merged with one more key, whose value is zero.
            return out * (lse - 4).sigmoid()[..., None]

        def formula(x, whole=whole, softcap=softcap):
            return formulas.attention(*x.values(), whole, size**-0.5, softcap, extra_score=4)

        target.check(
            formulas.with_gradients(ours, target.put(tensors)),
            partial(formulas.with_gradients, formula, tensors),
        )


# By its capability, the interpreter stands for chips that read by pointer, or by descriptor.
@cases(
    "names size narrow capability",
    interpreted=[
        ("window+everything+early", 16, 16, (8, 0)),
        Slow(("padded+additive+packed+all", 24, 8, (9, 0))),
        Slow(("all", 24, 8, (12, 0))),
    ],
    gpu_bfloat16=[
        ("window+everything+early+packed", 128, 128, None),
        ("padded+additive", 80, 64, None),
        ("all", 256, 256, None),
        ("all", 64, 64, None),
    ],
)
def test_attention_by_spans_matches_the_formula_with_gradients_of_both_results(
    target, names, size, narrow, capability
):
    target = target._replace(dtype=target.dtype or torch.float32)
    target.run(1, by_spans, names, size, narrow, capability)


def adding(mesh, target):
    from tp_attention.kernels.jit import chain

    if target.interpreted:  # it cannot wait for another kernel
        chain._CHAINED = {"CHAINED": False}
    x, y = target.put(torch.randn(2, 3, 500))
    add = chain._chained_add if target.interpreted else chain.add
    assert torch.equal(add(x, y), x + y)


@cases("", interpreted=[()], gpu_float32=[()])
def test_the_sum_that_keeps_the_chain_is_exact(target):
    target.run(1, adding)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("uses_numpy", [False, True])
@pytest.mark.parametrize("rows", [(), (1, 1), (2, 3), (2, 0)])
@torch.no_grad()
def test_the_ways_around_mkl_give_the_same_product(rows, uses_numpy, monkeypatch):
    monkeypatch.setattr(cpu, "AVOIDS_MKL", True)
    monkeypatch.setattr(cpu, "USES_ONEDNN", True)
    monkeypatch.setattr(cpu, "USES_NUMPY", uses_numpy)
    layer = torch.nn.Linear(200, 201)
    x = torch.randn(*rows, 400)[..., ::2]
    for bias in (None, layer.bias):
        close(cpu.linear(x, layer.weight, bias), F.linear(x, layer.weight, bias))
    with torch.autocast("cpu", torch.bfloat16):
        assert cpu.linear(x, layer.weight, None).dtype == torch.bfloat16


@pytest.mark.parametrize("heads", [2, 6, 16])
@pytest.mark.parametrize("keys", [1024, 1100])
@pytest.mark.parametrize("in_turns", [1, 4])
@torch.no_grad()
def test_decoding_by_blocks_matches_the_formula(heads, keys, in_turns, monkeypatch):
    monkeypatch.setattr("tp_attention.kernels.arrays.attention._MAX_QUERIES_IN_TURNS", in_turns)
    monkeypatch.setattr(cpu, "USES_NUMPY", True)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    q = torch.randn(3, heads, 1, 8)
    k, v = torch.randn(2, 3, 2, 2000, 8)[:, :, :, :keys]
    out = sdpa(q, k, v, mask=None, causal=False, scale=0.3, dropout=0.0)
    close(out, formulas.attention(q, k, v, None, 0.3))
