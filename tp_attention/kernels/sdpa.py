"""Attention by PyTorch's fused kernels (SDPA), with or without the log-sum-exp.

All functions here take the same arguments:

    q        (B, H, Q, D)
    k        (B, KV, K, D)
    v        (B, KV, K, D or fewer)
    mask     (B or 1, H or 1, Q or 1, K), boolean or additive; it never comes with `causal`
    causal   whether each query sees the keys up to its own, counting both from the first

A query that sees no key is fully masked, and gives zeros.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import cpu
from .arrays.attention import attend_to_all
from .sdpa_layout import KernelCall, arrange, pad_channels, restore
from .torch_internals import attention_backward, attention_forward

# For each backend but cuDNN's, the function that says whether the user has left it enabled.
_ALL_BUT_CUDNN = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
_MASK_ALIGNMENT = 16  # elements


class ForwardState(NamedTuple):
    """The little that `sdpa_backward` needs from `sdpa_forward`, besides the results."""

    lse_length: int  # as the op returned it: the efficient kernel pads it
    op_state: list


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    """Attend through PyTorch's public function, which has its own backward.

    The caller has done autocast's casts. The result is (B, H, Q, v's width).
    """
    out_shape = (*q.shape[:3], v.shape[3])
    fully_masked = None
    if mask is not None and not q.is_cpu:
        # Not every backend gives zeros for such queries, so they see all keys and are zeroed below.
        fully_masked = _fully_masked(mask)[..., None]
        visible = 0 if mask.is_floating_point() else True
        mask = mask.masked_fill(fully_masked, visible)

    call = arrange(q, k, v, mask, causal=causal, dropout=dropout > 0)
    is_plain_decode = out_shape[2] == 1 and mask is None and not causal and not dropout
    if is_plain_decode and cpu.suits_numpy_attention(call.q, call.k):
        out = attend_to_all(call.q * scale, call.k, call.v)
    elif q.is_cuda:
        # Autocast would undo a cast to a wider dtype that the backend needs.
        with _without_cudnn(), torch.autocast("cuda", enabled=False):
            out = _public_sdpa(call, causal, scale, dropout).to(q.dtype)
    else:
        out = _public_sdpa(call, causal, scale, dropout)

    out = restore(out, out_shape)
    if fully_masked is not None:
        out = out.masked_fill(fully_masked, 0)
    return out


def sdpa_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, ForwardState]:
    """Attend through a private op, which also gives the log-sum-exp. There must be a key.

    Returns:
        The output, (B, H, Q, v's width); the log-sum-exp, (B, H, Q); and what `sdpa_backward` takes
        as `carried`.
    """
    call = _arrange_for_private_op(q, k, v, mask, causal=causal)
    out, lse, op_state = attention_forward(call, causal, scale)
    carried = ForwardState(lse_length=lse.shape[2], op_state=op_state)

    arranged_queries = call.q.shape[2]
    if carried.lse_length != arranged_queries:
        lse = lse[:, :, :arranged_queries]
    lse = lse.reshape(q.shape[:3])
    if out.dtype != q.dtype:
        out = out.to(q.dtype)
    out = restore(out, (*q.shape[:3], v.shape[3]))

    if mask is not None:  # the ops report a log-sum-exp of 0 for fully masked queries
        fully_masked = _fully_masked(mask)
        out = out.masked_fill(fully_masked[..., None], 0)
        lse = lse.masked_fill(fully_masked, -torch.inf)
    return out, lse, carried


def sdpa_backward(
    gradient: Tensor,
    out: Tensor,
    lse: Tensor,
    carried: tuple,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """Compute the gradients of q, k and v for one call of `sdpa_forward`.

    Args:
        gradient: That of the output.
        out: The output. It may have been merged with that over other keys.
        lse: The log-sum-exp, merged likewise.
        carried: The third result of `sdpa_forward`.
        q: As in that call, and so are all further arguments.

    Returns:
        The three gradients. With a merged `out` and `lse`, they are these keys' exact part.
    """
    lse_length, op_state = carried
    call = _arrange_for_private_op(q, k, v, mask, causal=causal)
    lse = lse.masked_fill(lse.isneginf(), 0).reshape(call.q.shape[:3])
    lse = F.pad(lse, (0, lse_length - lse.shape[2]), value=torch.inf).contiguous()
    grad_q, grad_k, grad_v = attention_backward(
        call,
        grad_out=_arrange_like_queries(gradient, call),
        out=_arrange_like_queries(out, call),
        lse=lse,
        op_state=op_state,
        causal=causal,
        scale=scale,
    )
    if call.k.shape[:2] != k.shape[:2]:  # each query head had its own view of K and V
        grad_k = grad_k.sum(1, keepdim=True)
        grad_v = grad_v.sum(1, keepdim=True)
    return restore(grad_q, q.shape), restore(grad_k, k.shape), restore(grad_v, v.shape)


def _arrange_for_private_op(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool
) -> KernelCall:
    """`arrange` the call, and prepare its mask as the public function would."""
    if mask is not None and not mask.is_floating_point():  # the ops take additive masks only
        mask = q.new_zeros(()).where(mask, -torch.inf)
    call = arrange(q, k, v, mask, causal=causal)
    if call.backend.name == "efficient" and call.mask is not None:
        # The mask's rows must start at aligned addresses.
        k_len = k.shape[2]
        padded = F.pad(call.mask, (0, _MASK_ALIGNMENT - k_len % _MASK_ALIGNMENT)).contiguous()
        call.mask = padded[..., :k_len].expand(*call.q.shape[:3], k_len)
    return call


def _arrange_like_queries(x: Tensor, call: KernelCall) -> Tensor:
    """Give the output or its gradient the dtype and the shape of the call's queries."""
    if x.dtype != call.q.dtype:
        x = x.to(call.q.dtype)
    x = pad_channels(x, call.q.shape[3]).reshape(call.q.shape)
    # The efficient kernel ignores the stride between the tokens, and takes them for (B, Q, H, D).
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _public_sdpa(call: KernelCall, causal: bool, scale: float, dropout: float) -> Tensor:
    is_grouped = bool(call.q.shape[1] != call.k.shape[1])
    return F.scaled_dot_product_attention(
        call.q,
        call.k,
        call.v,
        attn_mask=call.mask,
        dropout_p=dropout,
        is_causal=causal,
        scale=scale,
        enable_gqa=is_grouped,
    )


def _without_cudnn() -> AbstractContextManager:
    """Keep PyTorch from cuDNN's kernel, which it prefers on recent GPUs (see `backends.py`).

    The user's own choice of backends holds, also if it is cuDNN alone.
    """
    if torch.compiler.is_compiling():  # it cannot trace the questions below
        return sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        )
    allowed = [backend for backend, is_enabled in _ALL_BUT_CUDNN.items() if is_enabled()]
    if not allowed:
        return nullcontext()
    return sdpa_kernel(allowed)


def _fully_masked(mask: Tensor) -> Tensor:
    """Find the queries that see no key. The result has the mask's shape without K."""
    if mask.is_floating_point():
        return mask.isneginf().all(-1)
    return ~mask.any(-1)
