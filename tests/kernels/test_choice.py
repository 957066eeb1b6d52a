"""Which route and which of PyTorch's kernels a call gets, on chips that are not here."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from tests.attention import formulas
from tests.attention.test_core import draws
from tests.models import close
from tests.targets import cases
from tp_attention.attention.core import attend as core
from tp_attention.attention.core.masks import Mask
from tp_attention.attention.core.parts import ScoreSettings
from tp_attention.attention.core.routes import Call, choose_routes
from tp_attention.kernels import chip, sdpa
from tp_attention.kernels.backends import choose_backend
from tp_attention.kernels.chip import Chip

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32
FP64 = torch.float64
CAPABILITIES = {
    "T4": (7, 5),
    "A100": (8, 0),
    "A10": (8, 6),
    "L4": (8, 9),
    "4090": (8, 9),
    "5090": (12, 0),
    "H100": (9, 0),
    "B200": (10, 0),
}
CHIPS = {name: Chip("cuda", capability) for name, capability in CAPABILITIES.items()}


def refusal(name, capability, dtype, size, masked, uneven_causal, dropout):
    """Why PyTorch would refuse that kernel a call with gradients.

    The names are those of its checks, in aten/src/ATen/native/transformers/cuda.
    """
    if name == "efficient":
        dtypes = (FP16, FP32, BF16) if capability >= (8, 0) else (FP16, FP32)
        return None if dtype in dtypes else "can_use_mem_efficient_attention: dtype"
    is_consumer = capability in ((8, 6), (8, 9), (12, 0))
    backward_is_too_large = 192 < size <= 224 or (size > 224 and dropout)
    refusals = {
        "check_flash_attention_hardware_support": capability < (8, 0),
        "check_dtypes_low_precision": dtype not in (FP16, BF16),
        "check_for_attn_mask": masked,
        "check_head_dim_size_flash": size > 256,
        "check_flash_causal_non_square_seqlens": uneven_causal,
        "check_requires_grad_and_head_dim_gt192": is_consumer and backward_is_too_large,
    }
    return next((check for check, refuses in refusals.items() if refuses), None)


@pytest.mark.parametrize("name", CHIPS)
def test_every_call_gets_a_kernel_that_pytorch_has_for_it_and_flash_wherever_that_would_do(name):
    flags = [(False, True)] * 3
    sizes = (64, 80, 128, 192, 200, 224, 232, 256, 512, 576)
    for dtype, size, masked, uneven, dropout in product((FP16, BF16, FP32), sizes, *flags):
        backend = choose_backend(
            CHIPS[name], dtype, size, masked=masked, uneven_causal=uneven, dropout=dropout
        )
        call = size, masked, uneven, dropout
        assert backend.name in ("flash", "efficient") and backend.dtype in (dtype, FP32)
        assert refusal(backend.name, CAPABILITIES[name], backend.dtype, *call) is None
        flash_would_do = refusal("flash", CAPABILITIES[name], dtype, *call) is None
        assert (backend.name == "flash") == flash_would_do
        assert (backend.dtype != dtype) == ((name, dtype) == ("T4", BF16))


PADDING = torch.ones(2, 1, 1, 2048, dtype=torch.bool)
OWN_MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool).expand(1, 1, 2048, 2048)
# For each work: what differs from a causal prompt of 2,048 tokens in bfloat16; its mask; its routes
# on a T4; and its routes on the other chips.
TABLE = {
    "a prompt": ({}, Mask(0), "whole", "whole"),
    "a decode step": ({"queries": 1}, Mask(), "whole", "whole"),
    "a step over shared tokens": (
        {"queries": 1, "with_lse": True},
        Mask(),
        "tiles blocks",
        "tiles blocks",
    ),
    "a short padded batch": (
        {"queries": 65, "keys": 65},
        Mask(0, given=PADDING[..., :65]),
        "whole",
        "whole",
    ),
    "a long padded batch": ({}, Mask(0, given=PADDING), "tiles blocks", "spans tiles blocks"),
    "a second turn": ({"with_lse": True}, Mask(), "tiles blocks", "spans tiles blocks"),
    "a window": ({"dtype": FP16}, Mask(0, 1024), "tiles blocks", "spans tiles blocks"),
    "a softcap": ({"softcap": True}, Mask(0), "blocks", "spans blocks"),
    "documents": ({}, Mask(0, documents=[[48, 2000]]), "documents", "spans documents"),
    "documents with dropout": (
        {"dropout": True},
        Mask(0, documents=[[48, 2000]]),
        "documents",
        "documents",
    ),
    "padding with dropout": ({"dropout": True}, Mask(0, given=PADDING), "blocks", "blocks"),
    "a window in float32": ({"dtype": FP32}, Mask(0, 1024), "tiles blocks", "tiles blocks"),
    "float64, which has no kernel": ({"dtype": FP64}, Mask(0), "blocks", "blocks"),
    "a latent": (
        {"head_size": 576, "value_size": 512, "with_lse": True},
        Mask(),
        "tiles blocks",
        "tiles blocks",
    ),
    "an odd head": (
        {"head_size": 100, "value_size": 100},
        Mask(0, 1024),
        "tiles blocks",
        "tiles blocks",
    ),
    "a mask that a group would repeat": ({}, Mask(given=OWN_MASK), "tiles blocks", "tiles blocks"),
    "the same without groups": ({"group": 1}, Mask(given=OWN_MASK), "whole", "whole"),
    "a bias": ({}, Mask(0, bias=lambda *_: None), "blocks", "blocks"),
}


@pytest.mark.parametrize("work", TABLE)
def test_each_work_has_its_routes_on_each_chip(work):
    changes, mask, on_t4, on_others = TABLE[work]
    call = Call(
        BF16, batch=2, queries=2048, keys=2048, head_size=128, value_size=128, group=4
    )._replace(**changes)
    found = {
        name: " ".join(choose_routes(each, call, mask, core.BLOCK)) for name, each in CHIPS.items()
    }
    assert found == dict.fromkeys(CHIPS, on_others) | {"T4": on_t4}


def cast_if_additive(mask, dtype):
    if mask is not None and mask.is_floating_point():
        return mask.to(dtype)
    return mask


@pytest.mark.parametrize(
    ("name", "dtype"), [("T4", BF16), ("T4", FP16), ("A100", FP32), ("H100", BF16)], ids=str
)
def test_a_gpus_layout_gives_the_same_result_and_never_has_a_mask_with_a_stride_of_zero(
    name, dtype, monkeypatch
):
    monkeypatch.setattr(chip, "CPU", CHIPS[name])
    for index, (q, k, _, mask, _, _) in enumerate(draws(80)):
        q = q.to(dtype)
        k = k.to(dtype)
        given = cast_if_additive(mask.given, dtype)
        is_causal = given is None and index % 2 == 0
        is_shared = index % 5 == 0  # by the caller
        if is_shared:
            k = k[:, :1].expand_as(k)
        call = sdpa.arrange(q, k, k, given, causal=is_causal)

        assert call.q.dtype == call.k.dtype == call.v.dtype == call.backend.dtype
        assert call.backend.name == "flash" or call.q.shape[1] == call.k.shape[1]
        assert call.mask is None or (call.k.stride(1) and call.v.stride(1))
        if not is_shared:  # nothing is repeated
            assert call.k.untyped_storage().nbytes() == k.numel() * call.k.itemsize
        out = F.scaled_dot_product_attention(
            call.q.double(),
            call.k.double(),
            call.v.double(),
            cast_if_additive(call.mask, FP64),
            is_causal=is_causal,
            scale=0.3,
            enable_gqa=True,
        )
        seen = cast_if_additive(given, FP64)
        if is_causal:
            seen = torch.ones(q.shape[2], k.shape[2]).tril().bool()
        expected = formulas.attention(q.double(), k.double(), k.double(), seen, 0.3)
        close(out.reshape(q.shape), expected)


@pytest.mark.parametrize("name", ["T4", "A100"])
def test_the_private_ops_get_their_layouts_forward_and_backward(name, monkeypatch):
    """The CPU's op stands in for them, so that the way there and back is checked with values."""
    monkeypatch.setattr(chip, "CPU", CHIPS[name])

    def on_the_cpu(*args, **kwargs):
        call = arrange(*args, **kwargs)
        call.backend = call.backend._replace(name="cpu")
        return call

    arrange = sdpa.arrange
    monkeypatch.setattr(sdpa, "arrange", on_the_cpu)
    for q, k, v, mask, scoring, whole in draws(60, 12):
        tensors = {"q": q.float(), "k": k.float(), "v": v.float()}
        scoring = scoring._replace(softcap=None)

        def by_tiles(x, mask=mask, scoring=scoring):
            return core._by_tiles(*x.values(), mask, scoring, False)[0]

        def formula(x, whole=whole, scale=scoring.scale):
            return formulas.attention(*x.values(), whole, scale)

        ours = formulas.with_gradients(by_tiles, tensors)
        exact = formulas.with_gradients(formula, tensors)
        close(ours, {name: x.float() for name, x in exact.items()})


@cases("queries", [65], gpu=[65, 129, 193])
@torch.no_grad()
def test_the_last_query_of_a_padded_batch_is_right_one_beyond_a_tile(target, queries):
    q = torch.randn(2, 8, queries, 64)
    k = torch.randn(2, 2, queries, 64)
    padding = (torch.arange(queries) >= torch.tensor([[0], [20]]))[:, None, None]
    with target.kernels():
        out = core.attend(
            *map(target.put, (q, k, k)), Mask(0, given=target.put(padding)), ScoreSettings(0.125)
        )

    def formula(dtype):
        x = [each.to(dtype or q.dtype) for each in (q, k, k)]
        return formulas.attention(*x, formulas.causal(queries) & padding, 0.125)[:, :, -1]

    target.check(out[:, :, -1], formula)


def test_cudnn_is_left_out_unless_the_user_has_chosen_it_alone():
    backends = torch.nn.attention.SDPBackend
    cuda = torch.backends.cuda

    def enabled():
        with sdpa._without_cudnn():
            return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.math_sdp_enabled()

    assert enabled() == (False, True, True) and cuda.cudnn_sdp_enabled()
    with torch.nn.attention.sdpa_kernel([backends.CUDNN_ATTENTION, backends.MATH]):
        assert enabled() == (False, False, True)
    with torch.nn.attention.sdpa_kernel(backends.CUDNN_ATTENTION):
        assert enabled() == (True, False, False)

    @torch.compile(fullgraph=True, backend="eager")
    def compiled(x):
        with sdpa._without_cudnn():
            return x + 1

    assert compiled(torch.zeros(())) == 1


@cases("", gpu_bfloat16=[()])
def test_no_call_reaches_cudnn(target):
    q = target.put(torch.randn(1, 4, 64, 64)).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        core.attend(q, q, q, Mask(0), ScoreSettings(0.1)).sum().backward()
    names = {event.name for event in profile.events()}
    assert any("_flash_attention" in name for name in names)
    assert not any("cudnn" in name for name in names)
