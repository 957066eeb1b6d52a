"""PyTorch's fused attention kernels: the layouts that reach them, and the private ops that return the log-sum-exp."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .parallel.matmul import USES_NUMPY, is_plain_inference
from .sight import hide

_BLOCK = 64  # keys
# OpenBLAS's kernels for small matrices need AVX-512; without them `_by_blocks` is no faster than SDPA.
_USES_BLOCKS = USES_NUMPY and torch.backends.cpu.get_cpu_capability() == "AVX512"


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    shape = q.shape
    q, k, v, mask = arrange(q, k, v, mask, _needs_equal_heads(q, mask))
    plain = _USES_BLOCKS and is_plain_inference(q) and mask is None and not (causal or dropout)
    if plain and shape[2] == 1 and q.shape[2] <= 8 and k.shape[2] >= 8 * _BLOCK:
        return _by_blocks(q * scale, k, v).reshape(shape)
    grouped = bool(q.shape[1] != k.shape[1])
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)
    return out.reshape(shape)


def _by_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A few queries on many keys. OpenBLAS multiplies small matrices in place, where MKL would first repack K and V."""
    queries, keys, values = q.numpy(), k.numpy(), v.numpy()
    whole = keys.shape[2] // _BLOCK * _BLOCK

    def blocks(x: np.ndarray) -> np.ndarray:
        """(B, H, keys, n) -> a view of (B, H, blocks, _BLOCK, n)."""
        return x[:, :, :whole].reshape(*x.shape[:2], whole // _BLOCK, _BLOCK, x.shape[3])

    scores = np.empty((*q.shape[:3], keys.shape[2]), np.float32)
    np.matmul(queries[:, :, None], blocks(keys).mT, out=blocks(scores.mT).mT)
    np.matmul(queries, keys[:, :, whole:].mT, out=scores[..., whole:])
    weights = torch.from_numpy(scores).softmax(-1).numpy()
    out = (blocks(weights.mT).mT @ blocks(values)).sum(2) + weights[..., whole:] @ values[:, :, whole:]
    return torch.from_numpy(out)


def has_lse_kernel(q: Tensor) -> bool:
    return q.is_cpu or (q.is_cuda and q.dtype != torch.float64 and q.shape[3] % 8 == 0)


def sdpa_with_lse(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    shape, aten = q.shape, torch.ops.aten
    if mask is not None:
        mask = hide(q.new_zeros(()), mask)  # these ops take additive masks only
    blind = None if mask is None else mask.isneginf().all(-1)
    # The flash op aligns causality to the last key, the others to the first.
    equal_heads = _needs_equal_heads(q, mask) or (q.is_cuda and causal and q.shape[2] != k.shape[2])
    q, k, v, mask = arrange(q, k, v, mask, equal_heads)
    if q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    elif not equal_heads:
        out, lse = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    else:
        if mask is not None:  # its rows must start at aligned addresses
            mask = F.pad(mask, (0, 16 - k.shape[2] % 16))[..., : k.shape[2]].expand(*q.shape[:3], -1)
        out, lse = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, causal, scale=scale)[:2]
    out, lse = out.reshape(shape), lse[:, :, : q.shape[2]].reshape(shape[:3])
    if blind is None:
        return out, lse
    return out.masked_fill(blind[..., None], 0), lse.masked_fill(blind, -torch.inf)  # the ops report 0 for those


def _needs_equal_heads(q: Tensor, mask: Tensor | None) -> bool:
    """On CUDA only the flash kernel takes groups. Where it does not apply, SDPA would fall to quadratic maths."""
    if not q.is_cuda:
        return False
    return (
        mask is not None or q.itemsize > 2 or q.shape[3] > 256 or torch.cuda.get_device_properties(q.device).major < 8
    )


def arrange(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, equal_heads: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The same attention in the layout that suits the kernels; the result reshapes to the original `q`."""
    (batch, heads, queries, size), kv_heads = q.shape, k.shape[1]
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
