"""Correct a DeepSpeed engine where its step would differ from one device's."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .compat import divide_reported_norm, update_scale_on_overflow_only

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


def correct(engine: "DeepSpeedEngine") -> None:
    """Apply the corrections that the engine's stage and precision need."""
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

    if engine.basic_optimizer is None:  # it only runs forward passes
        return
    # ZeRO-0 wraps the optimizer in one of these two, in bfloat16 as well as in float16.
    is_unfused = isinstance(engine.optimizer, FP16_UnfusedOptimizer)
    is_stage_0_in_16_bits = is_unfused or isinstance(engine.optimizer, FP16_Optimizer)
    if is_stage_0_in_16_bits:
        _undo_first_step(engine)
    if engine.fp16_enabled():
        if is_stage_0_in_16_bits:
            _scale_the_loss(engine)
        _raise_the_scale_last(engine.optimizer, reports_scaled_norm=is_unfused)


def _undo_first_step(engine: "DeepSpeedEngine") -> None:
    """Undo the step on zero gradients by which ZeRO-0 allocates the optimizer's state.

    That step decays the weights, and puts Adam's bias correction one step ahead.
    """
    for state in engine.basic_optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor):
                value.zero_()
            elif isinstance(value, int | float):
                state[key] = 0
    for group in engine.basic_optimizer.param_groups:
        if "step" in group:
            group["step"] = 0
    engine.optimizer.refresh_fp32_params()


def _scale_the_loss(engine: "DeepSpeedEngine") -> None:
    """Multiply the loss by the loss scale. ZeRO-0 divides the gradients by it, but omits this."""
    backward = engine.backward

    def scaled_backward(
        loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        gradient = engine.optimizer.loss_scale_config.cur_scale
        if scale_wrt_gas:
            gradient /= engine.gradient_accumulation_steps()
        loss = loss.to(torch.float32, copy=True)
        # Setting the gradient keeps the logged loss true, and stays right if the engine scales too.
        loss.register_hook(lambda grad: torch.full_like(grad, gradient))
        return backward(loss, retain_graph, scale_wrt_gas)

    engine.backward = scaled_backward


def _raise_the_scale_last(optimizer: "DeepSpeedOptimizer", reports_scaled_norm: bool) -> None:
    """Raise the loss scale after the step, and take it out of a norm that still includes it.

    Every stage raises the scale before it divides by it, which halves that step's gradients.
    """
    step = optimizer.step
    update_scale = update_scale_on_overflow_only(optimizer)

    def step_then_raise(closure: object = None) -> object:
        result = step(closure)
        if not optimizer.overflow:
            if reports_scaled_norm:
                divide_reported_norm(optimizer, optimizer.loss_scale_config.cur_scale)
            update_scale()
        return result

    optimizer.step = step_then_raise
