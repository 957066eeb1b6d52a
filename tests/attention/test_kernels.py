"""The Triton kernels against their plain twin: on a GPU if there is one, and else in Triton's interpreter."""

import copy
import inspect
import itertools
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from numpy.lib import NumpyVersion

import tp_attention as tpa
from tests.models import close, left_padded, model_pair
from tests.ranks import run_ranks

# Not imported here: it picks its interpreter or its compiler on import.
pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
FP8 = torch.float8_e4m3fn
GPU = torch.cuda.is_available()


def interpreted(rank):
    return {"TRITON_INTERPRET": "1"}


@torch.no_grad()
def against_twin(mesh, family, heads, dtype, stored, head_dim, tolerance):
    model = model_pair(mesh, family, heads, head_dim=head_dim)[0].to(mesh.device, dtype)
    length = 300 if family == "llama" else 8  # several blocks and splits, or a window that wraps
    batch = {name: x.to(mesh.device) for name, x in left_padded(length + 2, (0, length - 2)).items()}
    twin = tpa.ShardedCache(model, length + 5, 2, stored)
    model(batch["input_ids"][:, :length], attention_mask=batch["attention_mask"][:, :length], past_key_values=twin)
    fused = copy.deepcopy(twin)
    twin.uses_kernels, fused.uses_kernels = False, True
    for end in (length + 1, length + 2):
        step = {"input_ids": batch["input_ids"][:, end - 1 : end], "attention_mask": batch["attention_mask"][:, :end]}
        close(model(**step, past_key_values=fused).logits, model(**step, past_key_values=twin).logits, tolerance)


@pytest.mark.parametrize(
    ("ranks", "family", "heads", "dtype", "stored", "head_dim", "tolerance"),
    [
        (1, "llama", (6, 2), torch.float32, None, 24, None),
        (1, "llama", (4, 1), torch.float16, None, 16, 2e-2),
        (3, "llama", (5, 1), torch.float32, None, 8, None),
        (1, "gemma2", (4, 2), torch.float32, None, 8, None),
        (2, "phi3", (2, 1), torch.float32, None, 8, None),
        (2, "llama", (2, 1), torch.float32, FP8, 16, None),
    ],
)
def test_decoding_with_kernels_matches_the_twin(ranks, family, heads, dtype, stored, head_dim, tolerance):
    if not (GPU and ranks == 1) and version("triton").startswith("3.6.") and NumpyVersion(version("numpy")) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs numpy below 2.4")
    options = {"device": "cuda"} if GPU and ranks == 1 else {"env": interpreted}
    run_ranks(ranks, against_twin, family, heads, dtype, stored, head_dim, tolerance, **options)


def compile_for_hopper(mesh, dtype, stored):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from tp_attention.kernels.append import append_kernel
    from tp_attention.kernels.split_kv import merge_kernel, split_kernel

    fp8 = stored != dtype
    constants = {"H": 32, "KV": 8, "GROUP": 4, "D": 128, "ROTATED": 128, "STRIDE": 1 + fp8, "SOFTCAP": 50.0 * fp8}
    constants |= {"BLOCK_D": 128, "BLOCK_G": 16, "BLOCK_K": 64, "BLOCK_S": 32, "FP8": fp8, "PADDED": fp8}
    pointers = [(dtype, "q k v out cos sin"), (stored, "keys values"), ("fp32", "outs lses lse"), ("i32", "cursor")]
    types = {name: f"*{kind}" for kind, names in pointers for name in names.split()}
    types |= {"exponents": "*i8", "padding": "*u8", "scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    for kernel in (append_kernel, split_kernel, merge_kernel):
        names = list(inspect.signature(kernel.fn).parameters)
        signature = dict(zip(names, map(types.get, names, itertools.repeat("i32")), strict=True))
        source = ASTSource(kernel, signature, {name: constants[name] for name in names if name in constants})
        binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4, "num_stages": 3})
        assert binary.asm["cubin"] and binary.metadata.shared < 99 * 1024


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", "bf16"), ("bf16", "fp8e4nv")])
def test_the_kernels_compile_for_sm_90(dtype, stored):
    run_ranks(1, compile_for_hopper, dtype, stored)
