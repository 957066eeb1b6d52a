"""Each device's fast routes against their plain twins. Without a GPU, Triton's run in its interpreter."""

import copy
import inspect
import itertools
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

import tp_attention as tpa
from tests.attention import formulas
from tests.models import close, left_padded, model_pair, tiny_config
from tests.ranks import run_ranks
from tests.targets import cases
from tp_attention.attention.batch import Batch
from tp_attention.kernels import cpu
from tp_attention.kernels.sdpa import sdpa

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


def compile_for_hopper(mesh, dtype, stored, size):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from tp_attention.kernels.decode import merge_kernel, split_kernel
    from tp_attention.kernels.rotary import rotary_kernel

    fp8, block = stored != dtype, triton.next_power_of_2(size)
    constants = {"H": 32, "KV": 8, "GROUP": 4, "D": size, "ROTATED": size, "STRIDE": 1 + fp8, "SOFTCAP": 50.0 * fp8}
    constants |= {"BLOCK_D": block, "BLOCK_G": 16, "BLOCK_K": 8192 // block, "BLOCK_S": 32, "FP8": fp8, "PADDED": fp8}
    pointers = [(dtype, "q k v out q_out k_out cos sin"), (stored, "keys values"), ("fp32", "outs lses lse")]
    pointers += [("i32", "lengths"), ("i8", "key_exponents value_exponents"), ("u8", "padding")]
    types = {name: f"*{kind}" for kind, names in pointers for name in names.split()}
    types |= {"scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    for kernel in (rotary_kernel, split_kernel, merge_kernel):
        names = list(inspect.signature(kernel.fn).parameters)
        signature = dict(zip(names, map(types.get, names, itertools.repeat("i32")), strict=True))
        source = ASTSource(kernel, signature, {name: constants[name] for name in names if name in constants})
        binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4, "num_stages": 3})
        assert binary.asm["cubin"] and binary.metadata.shared < 99 * 1024


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("dtype", "stored", "size"), [("bf16", "bf16", 80), ("bf16", "fp8e4nv", 128)])
def test_the_kernels_compile_for_sm_90(dtype, stored, size):
    run_ranks(1, compile_for_hopper, dtype, stored, size)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("uses_numpy", [False, True])
@pytest.mark.parametrize("rows", [(), (1, 1), (2, 3), (2, 0)])
@torch.no_grad()
def test_the_ways_around_mkl_give_the_same_product(rows, uses_numpy, monkeypatch):
    monkeypatch.setattr(cpu, "AVOIDS_MKL", True)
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
