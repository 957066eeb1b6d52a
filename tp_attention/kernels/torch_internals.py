"""All the private names of PyTorch that this package uses. Look here first after an upgrade.

The fused attention ops are private, but only they return the log-sum-exp and take it in backward.
"""

from contextlib import suppress

import torch
from torch import Tensor

from .sdpa_layout import KernelCall

aten = torch.ops.aten

# Whether `torch.vmap`, `torch.func.grad` or the like is following the call.
are_functorch_transforms_active = torch._C._are_functorch_transforms_active


def pause_gpu(cycles: int) -> None:
    """Queue a kernel that does nothing for that many clock cycles."""
    torch.cuda._sleep(cycles)


def stop_allocating_to_pool(device_index: int, pool: tuple[int, int]) -> None:
    """Tell the allocator that a graph's capture has ended, unless it knows that already."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with oneDNN. The further arguments ask for no activation after it."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def attention_forward(call: KernelCall, causal: bool, scale: float) -> tuple[Tensor, Tensor, list]:
    """Run the fused op of the call's backend. A mask must be additive.

    Returns:
        The output, the log-sum-exp, and the op's further results that its backward takes.
    """
    if call.backend.name == "cpu":
        out, lse, *op_state = torch._scaled_dot_product_flash_attention_for_cpu(
            query=call.q,
            key=call.k,
            value=call.v,
            is_causal=causal,
            attn_mask=call.mask,
            scale=scale,
        )
    elif call.backend.name == "flash":
        out, lse, *op_state, _debug_mask = aten._scaled_dot_product_flash_attention(
            query=call.q,
            key=call.k,
            value=call.v,
            is_causal=causal,
            scale=scale,
        )
    else:
        out, lse, *op_state = aten._scaled_dot_product_efficient_attention(
            query=call.q,
            key=call.k,
            value=call.v,
            attn_bias=call.mask,
            compute_log_sumexp=True,
            is_causal=causal,
            scale=scale,
        )
    return out, lse, op_state


def attention_backward(
    call: KernelCall,
    *,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    op_state: list,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the backward of `attention_forward`, for the gradients of the call's q, k and v."""
    if call.backend.name == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad_out,
            query=call.q,
            key=call.k,
            value=call.v,
            out=out,
            logsumexp=lse,
            dropout_p=0.0,
            is_causal=causal,
            attn_mask=call.mask,
            scale=scale,
        )
    if call.backend.name == "flash":
        cum_seq_q, cum_seq_k, max_q, max_k, philox_seed, philox_offset = op_state
        return aten._scaled_dot_product_flash_attention_backward(
            grad_out,
            query=call.q,
            key=call.k,
            value=call.v,
            out=out,
            logsumexp=lse,
            cum_seq_q=cum_seq_q,
            cum_seq_k=cum_seq_k,
            max_q=max_q,
            max_k=max_k,
            dropout_p=0.0,
            is_causal=causal,
            philox_seed=philox_seed,
            philox_offset=philox_offset,
            scale=scale,
        )
    philox_seed, philox_offset = op_state
    grad_q, grad_k, grad_v, _grad_mask = aten._scaled_dot_product_efficient_attention_backward(
        grad_out,
        query=call.q,
        key=call.k,
        value=call.v,
        attn_bias=call.mask,
        out=out,
        logsumexp=lse,
        philox_seed=philox_seed,
        philox_offset=philox_offset,
        dropout_p=0.0,
        grad_input_mask=[True, True, True, False],  # q, k and v, but not the mask
        is_causal=causal,
        scale=scale,
    )
    return grad_q, grad_k, grad_v
