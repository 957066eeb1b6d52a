"""Lay an attention call out so that one of PyTorch's fused kernels takes it.

K and V are never repeated for the query heads of their group. `sdpa.py` describes the arguments.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import Backend, choose_backend
from .chip import chip_of

_GPU_HEAD_MULTIPLE = 8


@dataclass
class KernelCall:
    """The same attention as the caller's, in the layout and the dtype that the backend takes."""

    backend: Backend
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None


def arrange(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, dropout: bool = False
) -> KernelCall:
    """Choose the backend, and lay the call out for it. `restore` undoes that for the results."""
    _, heads, q_len, head_size = q.shape
    _, kv_heads, k_len, _ = k.shape
    chip = chip_of(q.device)
    is_cpu = chip.kind == "cpu"
    backend = choose_backend(
        chip,
        q.dtype,
        head_size,
        masked=mask is not None,
        uneven_causal=causal and q_len != k_len,
        dropout=dropout,
    )

    if backend.dtype != q.dtype:
        q = q.to(backend.dtype)
        k = k.to(backend.dtype)
        v = v.to(backend.dtype)
        if mask is not None and mask.is_floating_point():
            mask = mask.to(backend.dtype)

    width = head_size
    if not is_cpu:
        width += -head_size % _GPU_HEAD_MULTIPLE
    if width != head_size or width != v.shape[3]:
        q = pad_channels(q, width)
        k = pad_channels(k, width)
        v = pad_channels(v, width)

    if mask is not None and not is_cpu:
        # With a mask, and K and V of stride 0 over heads, the efficient kernel gets the last of
        # 65, 129, ... queries wrong (pytorch#191937).
        k = _copy_if_heads_are_shared(k)
        v = _copy_if_heads_are_shared(v)

    call = KernelCall(backend=backend, q=q, k=k, v=v, mask=mask)
    group = heads // kv_heads
    takes_groups = is_cpu or backend.name == "flash"
    if group == 1 or (takes_groups and (q_len > 1 or causal)):
        return call
    if causal:
        _move_kv_heads_into_batch(call, group)
    else:
        _fold_group_into_queries(call, group)
    return call


def pad_channels(x: Tensor, width: int) -> Tensor:
    """Append zeros to each head of `x`, up to `width` channels."""
    if x.shape[3] == width:
        return x
    return F.pad(x, (0, width - x.shape[3]))


def restore(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Bring a result from the backend's layout back to the caller's `shape`."""
    if x.shape[3] != shape[3]:
        x = x[..., : shape[3]]
    return x.reshape(shape)


def _copy_if_heads_are_shared(x: Tensor) -> Tensor:
    if x.stride(1) == 0:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _move_kv_heads_into_batch(call: KernelCall, group: int) -> None:
    """Make each KV head a row of the batch, whose query heads share it by a stride of 0.

    This is for causal calls, which have no mask.
    """
    batch, heads, q_len, width = call.q.shape
    call.q = call.q.reshape(batch * heads // group, group, q_len, width)
    call.k = call.k.flatten(0, 1)[:, None].expand(-1, group, -1, -1)  # (B × KV, group, K, D)
    call.v = call.v.flatten(0, 1)[:, None].expand(-1, group, -1, -1)
    call.mask = None


def _fold_group_into_queries(call: KernelCall, group: int) -> None:
    """Make the heads of a group more queries of their KV head, which is then read once."""
    batch, heads, q_len, width = call.q.shape
    call.q = call.q.reshape(batch, heads // group, group * q_len, width)
    if call.mask is not None:
        call.mask = _fold_mask(call.mask, group, q_len)


def _fold_mask(mask: Tensor, group: int, q_len: int) -> Tensor:
    """Turn (B or 1, H or 1, Q or 1, K) into (B or 1, KV or 1, group × Q or 1, K)."""
    rows, heads, _, k_len = mask.shape
    if mask.shape[1:3] == (1, 1):
        return mask
    heads = max(heads, group)
    mask = mask.expand(rows, heads, q_len, k_len)
    return mask.reshape(rows, heads // group, group * q_len, k_len)
