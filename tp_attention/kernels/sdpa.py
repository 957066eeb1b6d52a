"""PyTorch's fused attention kernels: the layouts that reach them, and the private ops that take the log-sum-exp.

q is (B, H, Q, D), k is (B, KV, K, D), and v may be narrower. `causal` aligns the first query with the first key. A
mask is (B or 1, H or 1, Q or 1, K), boolean or additive, and never comes with `causal`. A query that sees no key gives
zeros.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import cpu
from .backends import Backend, choose_backend
from .chip import chip_of

aten = torch.ops.aten
_ALL_BUT_CUDNN = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


@dataclass
class KernelCall:
    """The same attention as the caller's, in the layout and the dtype that the backend takes."""

    backend: Backend
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    """Through PyTorch's public function, with its own backward. The caller has done autocast's casts."""
    shape = (*q.shape[:3], v.shape[3])
    fully_masked = None
    if mask is not None and not q.is_cpu:  # not every backend gives zeros there
        fully_masked = _fully_masked(mask)[..., None]
        mask = mask.masked_fill(fully_masked, 0 if mask.is_floating_point() else True)
    call = arrange(q, k, v, mask, causal, dropout > 0)
    if (
        shape[2] == 1
        and mask is None
        and not (causal or dropout)
        and cpu.suits_blocks(call.q, call.k)
    ):
        out = cpu.attend_by_blocks(call.q * scale, call.k, call.v)
    elif q.is_cuda:
        with (
            _without_cudnn(),
            torch.autocast("cuda", enabled=False),
        ):  # autocast would undo a widening
            out = _public(call, causal, scale, dropout).to(q.dtype)
    else:
        out = _public(call, causal, scale, dropout)
    out = _restore(out, shape)
    return out if fully_masked is None else out.masked_fill(fully_masked, 0)


def sdpa_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, tuple]:
    """The output, the log-sum-exp (B, H, Q), and the little that `sdpa_backward` needs besides. K must not be 0."""
    call = _arrange_for_private_op(q, k, v, mask, causal)
    tensors = call.q, call.k, call.v
    if call.backend.name == "cpu":
        out, lse, *rest = torch._scaled_dot_product_flash_attention_for_cpu(
            *tensors, 0.0, causal, attn_mask=call.mask, scale=scale
        )
    elif call.backend.name == "flash":
        out, lse, *rest, _ = aten._scaled_dot_product_flash_attention(
            *tensors, 0.0, causal, scale=scale
        )
    else:
        out, lse, *rest = aten._scaled_dot_product_efficient_attention(
            *tensors, call.mask, True, 0.0, causal, scale=scale
        )
    carried = (lse.shape[2], *rest)
    if lse.shape[2] != call.q.shape[2]:  # the efficient kernel pads it
        lse = lse[:, :, : call.q.shape[2]]
    lse = lse.reshape(q.shape[:3])
    out = _restore(_cast(out, q.dtype), (*q.shape[:3], v.shape[3]))
    if mask is not None:  # the ops report a log-sum-exp of 0 for those
        fully_masked = _fully_masked(mask)
        out = out.masked_fill(fully_masked[..., None], 0)
        lse = lse.masked_fill(fully_masked, -torch.inf)
    return out, lse, carried


def sdpa_backward(
    gradient: Tensor, out: Tensor, lse: Tensor, carried: tuple,
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q, k and v. With `out` and `lse` merged over more keys, they are these keys' exact part."""
    lse_length, *rest = carried
    call = _arrange_for_private_op(q, k, v, mask, causal)

    def like_queries(x: Tensor) -> Tensor:
        """The efficient kernel ignores the stride between the tokens of `out`, and takes them for (B, Q, H, D)."""
        x = _widen(_cast(x, call.q.dtype), call.q.shape[3]).reshape(call.q.shape)
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    tensors = like_queries(gradient), call.q, call.k, call.v
    out = like_queries(out)
    lse = lse.masked_fill(lse.isneginf(), 0).reshape(call.q.shape[:3])
    lse = F.pad(lse, (0, lse_length - lse.shape[2]), value=torch.inf).contiguous()
    if call.backend.name == "cpu":
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, out, lse, 0.0, causal, attn_mask=call.mask, scale=scale
        )
    elif call.backend.name == "flash":
        found = aten._scaled_dot_product_flash_attention_backward(
            *tensors, out, lse, *rest[:4], 0.0, causal, *rest[4:], scale=scale
        )
    else:
        found = aten._scaled_dot_product_efficient_attention_backward(
            *tensors,
            call.mask,
            out,
            lse,
            *rest,
            0.0,
            [True, True, True, False],
            causal,
            scale=scale,
        )
    for_q, *for_kv = found[:3]
    if call.k.shape[:2] != k.shape[:2]:  # each query head had its own view of K and V
        for_kv = [x.sum(1, keepdim=True) for x in for_kv]
    return tuple(map(_restore, (for_q, *for_kv), (q.shape, k.shape, v.shape)))


def arrange(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: bool = False
) -> KernelCall:
    """Choose the backend, and lay the call out for it without repeating K or V."""
    batch, heads, queries, head_size = q.shape
    _, kv_heads, keys, _ = k.shape
    chip = chip_of(q.device)
    uneven_causal = causal and queries != keys
    backend = choose_backend(
        chip,
        q.dtype,
        head_size,
        masked=mask is not None,
        uneven_causal=uneven_causal,
        dropout=dropout,
    )
    if backend.dtype != q.dtype:
        q, k, v = (x.to(backend.dtype) for x in (q, k, v))
        mask = mask.to(backend.dtype) if mask is not None and mask.is_floating_point() else mask
    size = head_size if chip.kind == "cpu" else -(-head_size // 8) * 8
    if size != head_size or size != v.shape[3]:
        q, k, v = (_widen(x, size) for x in (q, k, v))
    if mask is not None and chip.kind != "cpu":
        # With a mask, and K and V of stride 0 over heads, the efficient kernel gets the last of 65, 129, ... queries
        # wrong (pytorch#191937).
        k, v = (
            x.clone(memory_format=torch.contiguous_format) if x.stride(1) == 0 else x
            for x in (k, v)
        )

    group = heads // kv_heads
    takes_groups = chip.kind == "cpu" or backend.name == "flash"
    if group == 1 or (takes_groups and (queries > 1 or causal)):
        return KernelCall(backend, q, k, v, mask)
    if (
        causal
    ):  # there is no mask, so KV heads can move into the batch, where a stride of 0 shares them
        k, v = (x.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for x in (k, v))
        return KernelCall(backend, q.reshape(batch * kv_heads, group, queries, size), k, v, None)
    # The heads of a group become more queries of their KV head, which is then read once.
    folded = q.reshape(batch, kv_heads, group * queries, size)
    return KernelCall(
        backend, folded, k, v, None if mask is None else _fold_mask(mask, group, queries)
    )


def _fold_mask(mask: Tensor, group: int, queries: int) -> Tensor:
    """(B or 1, H or 1, Q or 1, K) -> (B or 1, KV or 1, group × Q or 1, K)."""
    rows, heads, _, keys = mask.shape
    if mask.shape[1:3] == (1, 1):
        return mask
    heads = max(heads, group)
    return mask.expand(rows, heads, queries, keys).reshape(
        rows, heads // group, group * queries, keys
    )


def _arrange_for_private_op(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> KernelCall:
    if mask is not None and not mask.is_floating_point():  # they take additive masks only
        mask = q.new_zeros(()).where(mask, -torch.inf)
    call = arrange(q, k, v, mask, causal)
    if (
        call.backend.name == "efficient" and call.mask is not None
    ):  # its rows must start at aligned addresses
        keys = k.shape[2]
        aligned = F.pad(call.mask, (0, 16 - keys % 16)).contiguous()[..., :keys]
        call.mask = aligned.expand(*call.q.shape[:3], keys)
    return call


def _public(call: KernelCall, causal: bool, scale: float, dropout: float) -> Tensor:
    is_grouped = bool(call.q.shape[1] != call.k.shape[1])
    return F.scaled_dot_product_attention(
        call.q, call.k, call.v, call.mask, dropout, causal, scale=scale, enable_gqa=is_grouped
    )


def _without_cudnn() -> AbstractContextManager:
    """On recent GPUs PyTorch prefers cuDNN. The user's own choice of backends holds, also if it is cuDNN alone."""
    if torch.compiler.is_compiling():  # it cannot trace the questions below
        return sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        )
    allowed = [backend for backend, is_enabled in _ALL_BUT_CUDNN.items() if is_enabled()]
    return sdpa_kernel(allowed) if allowed else nullcontext()


def _fully_masked(mask: Tensor) -> Tensor:
    return mask.isneginf().all(-1) if mask.is_floating_point() else ~mask.any(-1)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _widen(x: Tensor, size: int) -> Tensor:
    return x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3]))


def _restore(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (x if x.shape[3] == shape[3] else x[..., : shape[3]]).reshape(shape)
