"""PyTorch's fused attention kernels: the layouts that reach them, and the private ops that take the log-sum-exp.

q is (B, H, Q, D), k is (B, KV, K, D), and v may be narrower. `causal` aligns the first query with the first key. A
mask is (B or 1, H or 1, Q or 1, K), boolean or additive. A query that sees no key gives zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cpu

aten = torch.ops.aten


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    """Through the backend that PyTorch picks, with its own backward."""
    shape, blind = (*q.shape[:3], v.shape[3]), None
    if mask is not None and not q.is_cpu:  # not every backend gives zeros there
        blind = _blind(mask)[..., None]
        mask = mask.masked_fill(blind, 0 if mask.is_floating_point() else True)
    q, k, v, mask = arrange(q, k, v, mask, _needs_equal_heads(q, mask))
    grouped = bool(q.shape[1] != k.shape[1])
    if shape[2] == 1 and mask is None and not (causal or dropout) and cpu.suits_blocks(q, k):
        out = cpu.attend_by_blocks(q * scale, k, v)
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)
    out = _restore(out, shape)
    return out if blind is None else out.masked_fill(blind, 0)


def has_lse_kernel(q: Tensor) -> bool:
    return q.is_cpu or (q.device.type in ("cuda", "meta") and q.dtype != torch.float64)


def sdpa_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, tuple]:
    """The output, the log-sum-exp (B, H, Q), and the little that `sdpa_backward` needs besides. K must not be 0."""
    shape, blind = (*q.shape[:3], v.shape[3]), None if mask is None else _blind(mask)
    kernel, q, k, v, mask = _choose(q, k, v, mask, causal)
    if kernel == "cpu":
        out, lse, *rest = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=mask, scale=scale
        )
    elif kernel == "flash":
        out, lse, *rest, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    else:
        out, lse, *rest = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, causal, scale=scale)
    carried = (lse.shape[2], *rest)
    out, lse = _restore(out, shape), (lse if lse.shape[2] == q.shape[2] else lse[:, :, : q.shape[2]]).reshape(shape[:3])
    if blind is not None:  # the ops report a log-sum-exp of 0 for those
        out, lse = out.masked_fill(blind[..., None], 0), lse.masked_fill(blind, -torch.inf)
    return out, lse, carried


def sdpa_backward(
    gradient: Tensor, out: Tensor, lse: Tensor, carried: tuple,
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q, k and v. With `out` and `lse` merged over more keys, they are these keys' exact part."""
    shapes, (lse_length, *rest) = (q.shape, k.shape, v.shape), carried
    kernel, q, k, v, mask = _choose(q, k, v, mask, causal)
    # The efficient kernel ignores the stride between the tokens of `out`, and takes them for (B, Q, H, D).
    gradient, out = (
        _widen(x, q.shape[3]).reshape(q.shape).transpose(1, 2).contiguous().transpose(1, 2) for x in (gradient, out)
    )
    lse = lse.masked_fill(lse.isneginf(), 0).reshape(q.shape[:3])
    lse = F.pad(lse, (0, lse_length - q.shape[2]), value=torch.inf).contiguous()
    if kernel == "cpu":
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale
        )
    elif kernel == "flash":
        found = aten._scaled_dot_product_flash_attention_backward(
            gradient, q, k, v, out, lse, *rest[:4], 0.0, causal, *rest[4:], scale=scale
        )
    else:
        found = aten._scaled_dot_product_efficient_attention_backward(
            gradient, q, k, v, mask, out, lse, *rest, 0.0, [True, True, True, False], causal, scale=scale
        )
    for_q, *for_kv = found[:3]
    if k.shape[:2] != shapes[1][:2]:  # each query head had its own view of K and V
        for_kv = [x.sum(1, keepdim=True) for x in for_kv]
    return tuple(map(_restore, (for_q, *for_kv), shapes))


def arrange(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, equal_heads: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The same attention in the layout that suits the kernels."""
    size = q.shape[3] if q.is_cpu else -(-q.shape[3] // 8) * 8
    if size != q.shape[3] or size != v.shape[3]:
        q, k, v = _widen(q, size), _widen(k, size), _widen(v, size)
    (batch, heads, queries, _), kv_heads = q.shape, k.shape[1]
    group = heads // kv_heads
    if group > 1 and queries == 1:  # a group becomes the queries of its KV head, which is then read once
        if mask is not None and mask.shape[1] > 1:
            mask = mask.reshape(mask.shape[0], kv_heads, group, -1)
        return q.reshape(batch, kv_heads, group, size), k, v, mask
    if group > 1 and equal_heads:  # KV heads move into the batch, where a stride of zero shares them
        k, v = (x.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for x in (k, v))
        if mask is not None and mask.shape[1] > 1:
            mask = mask.expand(batch, -1, -1, -1).reshape(batch * kv_heads, group, *mask.shape[2:])
        elif mask is not None and mask.shape[0] > 1:
            mask = mask.repeat_interleave(kv_heads, 0)
        return q.reshape(batch * kv_heads, group, queries, size), k, v, mask
    return q, k, v, mask


def _choose(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> tuple[str, Tensor, Tensor, Tensor, Tensor | None]:
    """A private op, and its arguments."""
    if mask is not None and not mask.is_floating_point():  # they take additive masks only
        mask = q.new_zeros(()).where(mask, -torch.inf)
    # The flash op aligns causality to the last key, the others to the first.
    efficient = not q.is_cpu and (_needs_equal_heads(q, mask) or (causal and q.shape[2] != k.shape[2]))
    q, k, v, mask = arrange(q, k, v, mask, efficient)
    if efficient and mask is not None:  # its rows must start at aligned addresses
        mask = F.pad(mask, (0, 16 - k.shape[2] % 16)).contiguous()[..., : k.shape[2]].expand(*q.shape[:3], -1)
    return "cpu" if q.is_cpu else "efficient" if efficient else "flash", q, k, v, mask


def _needs_equal_heads(q: Tensor, mask: Tensor | None) -> bool:
    """On CUDA only the flash kernel takes groups. Where it does not apply, SDPA would fall to quadratic maths."""
    if q.is_cpu:
        return False
    old = q.is_cuda and torch.cuda.get_device_properties(q.device).major < 8
    return mask is not None or q.itemsize > 2 or q.shape[3] > 256 or old


def _blind(mask: Tensor) -> Tensor:
    return mask.isneginf().all(-1) if mask.is_floating_point() else ~mask.any(-1)


def _widen(x: Tensor, size: int) -> Tensor:
    return x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3]))


def _restore(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (x if x.shape[3] == shape[3] else x[..., : shape[3]]).reshape(shape)
