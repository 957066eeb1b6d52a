"""Every Triton kernel compiles for every chip and fits it. That needs no GPU."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import torch

from tests.ranks import run_ranks
from tp_attention.kernels import chip, trial
from tp_attention.kernels.read_tables import ReadTables
from tp_attention.kernels.verdicts import Verdict

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32
# The shared memory of one block, by compute capability.
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
SPARE_BYTES = 2048  # so that another release of Triton still fits
TENSOR_MEMORY_COLUMNS = 512  # on sm_100
SPILLED_BYTES = 16  # for each thread: four registers


@dataclass
class Usage:
    """What one compiled kernel needs of its chip."""

    kernel: str
    case: tuple
    shared_bytes: int
    tensor_memory_columns: int
    spilled_bytes: int


def decode(size, dtype, stored, pooled=False, latent=None):
    """Launch with as many splits as there can be. A pool and a cache share out all the features."""
    from tp_attention.kernels.jit.decode import append_and_attend

    rows = 16 if pooled else 1
    heads = 16 if latent else 4
    q = torch.empty(rows, heads, 1, size, dtype=dtype)
    k = torch.empty(rows, 1, 1, size, dtype=dtype)
    states = torch.empty(1 if latent else 2, 1, 1, 1 << 16, size, dtype=stored)
    exponents = None
    if stored == FP8:
        exponents = torch.empty(states.shape[:-1], dtype=torch.int8)
    if pooled:
        reads = ReadTables(
            rows=rows,
            reads=17,
            pairs=32,
            is_wide=True,
            kv_heads=1,
            group=heads,
            head_bytes=size * dtype.itemsize,
            window=9,
            device=q.device,
        )
        lengths = torch.ones(rows, dtype=torch.int64)
        features = {"stride": 2, "padding": None, "softcap": 50.0, "reads": reads}
    else:
        lengths = torch.ones(rows, dtype=torch.int32)
        padding = torch.ones(rows, 1, dtype=torch.bool)
        features = {"stride": 1, "padding": padding, "softcap": None}
    append_and_attend(
        q,
        k,
        k[..., :latent],
        tables=None if latent else (k, k),
        states=states,
        exponents=exponents,
        lengths=lengths,
        turn=0,
        scale=0.1,
        **features,
    )


def flash(size, dtype):
    from tp_attention.kernels.jit.flash import attend_spans

    q = torch.empty(2, 4, 32, size, dtype=dtype, requires_grad=True)
    k = torch.empty(2, 1, 32, size, dtype=dtype)
    spans = torch.ones(2, 32, dtype=torch.int32)
    features = {"bias": None, "softcap": None}
    if size > 64:
        features = {"bias": spans, "softcap": 50.0}
    out, _ = attend_spans(
        q, k, k, starts=spans, stops=spans, scale=0.1, with_graph=None, **features
    )
    out.sum().backward()


def small_kernels():
    from tp_attention.kernels.jit.between import add_and_norm, gate
    from tp_attention.kernels.jit.chain import add
    from tp_attention.kernels.jit.matvec import Projection
    from tp_attention.kernels.jit.rotary import rotate
    from tp_attention.kernels.jit.routed import multiply_routed

    x = torch.empty(1, 1, 4096, dtype=BF16)
    weight = torch.empty(64, 4096, dtype=BF16)
    Projection(weight, bias=x[0, 0], norm=x[0, 0], gated=True, residual=x).by_kernel(x)
    add(x, x)
    heads = x.view(1, 32, 1, 128)
    rotate(heads, heads[:, :1], heads[:, :1])
    add_and_norm(x, x, x[0, 0], 1e-5)
    gate(x)
    chosen = torch.zeros(1, 8, dtype=torch.long)
    multiply_routed(x[0], weight.view(1, 64, 4096), None, chosen, is_crowded=False)
    transposed = weight.view(1, 4096, 64).float().mT
    multiply_routed(x[0].float(), transposed, transposed[..., 0], chosen, is_crowded=True)


def spilled_bytes(binary):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_for(mesh, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from tp_attention.kernels.jit import decode as decode_module

    class Driver:
        """A driver under which a launch compiles, and stops there."""

        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    binaries = []
    run = triton.JITFunction.run

    def compile_only(*args, **options):
        binaries.append(run(*args, **options | {"warmup": True}))

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    chip.CPU = chip.Chip("cpu", divmod(capability, 10))
    decode_module.multiprocessors = lambda _: 148
    trial._judge = lambda *_: Verdict()

    found = []

    def note(launch, *args):
        launch(*args)
        for binary in binaries:
            usage = Usage(
                kernel=binary.name.removesuffix("_kernel"),
                case=args,
                shared_bytes=binary.metadata.shared,
                tensor_memory_columns=binary.metadata.tmem_size or 0,
                spilled_bytes=spilled_bytes(binary),
            )
            found.append(usage)
        binaries.clear()

    for size in (64, 128, 256):  # SmolLM2, Llama and Gemma
        note(flash, size, BF16)
        note(decode, size, BF16, BF16, True)
    note(decode, 80, FP16, FP16)  # Phi-2, whose head ends inside a tile as Phi-3's does
    note(decode, 128, BF16, FP32)  # a float32 model under autocast
    note(decode, 256, BF16, FP32, True)
    note(decode, 128, FP32, FP32)
    note(decode, 576, BF16, BF16, False, 512)  # DeepSeek's latent
    note(decode, 576, BF16, BF16, True, 512)
    if capability >= 89:
        note(decode, 128, BF16, FP8, True)
    note(small_kernels)
    return found


@pytest.mark.parametrize(
    "capability",
    # The least shared memory, and the two chips that have instructions of their own.
    [89, 90, 100, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (80, 86, 120))],
)
def test_every_kernel_compiles_and_fits_the_chip(capability):
    (found,) = run_ranks(1, compile_for, capability, limit=900)
    kernels = {"split", "merge", "forward", "grad_q", "grad_kv", "matvec", "rotary"}
    kernels |= {"norm", "gate", "routed"}
    if capability >= 90:
        kernels.add("add")
    assert {usage.kernel for usage in found} == kernels
    print(*found, sep="\n")  # shown if it fails
    for usage in found:
        assert usage.shared_bytes + SPARE_BYTES <= SHARED_BYTES[capability], usage
        assert usage.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, usage
        assert usage.spilled_bytes <= SPILLED_BYTES, usage
