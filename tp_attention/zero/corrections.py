"""Correct a DeepSpeed engine where its step would differ from one device's."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..optional import require

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


def correct(engine: "DeepSpeedEngine") -> None:
    """Apply the corrections that the engine's stage and precision need."""
    _record_the_norm(engine)
    if type(engine.optimizer).__name__ in ("FP16_Optimizer", "FP16_UnfusedOptimizer"):
        _undo_warm_up_step(engine)
        if engine.fp16_enabled():
            _scale_the_loss(engine)
    if engine.fp16_enabled() and hasattr(engine.optimizer, "_update_scale"):
        _raise_the_scale_last(engine.optimizer)


def _undo_warm_up_step(engine: "DeepSpeedEngine") -> None:
    """ZeRO-0's 16-bit wrappers allocate the state by a step on zero gradients, which decays the weights and puts
    Adam's bias correction one step ahead.
    """
    for state in engine.basic_optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor | int | float):
                state[key] = value.zero_() if isinstance(value, Tensor) else 0
    for group in engine.basic_optimizer.param_groups:
        if "step" in group:
            group["step"] = 0
    engine.optimizer.refresh_fp32_params()


def _scale_the_loss(engine: "DeepSpeedEngine") -> None:
    """ZeRO-0 divides the gradients by the loss scale, but never multiplies the loss by it."""
    backward = engine.backward

    def scaled_backward(
        loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        steps = engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        seed = engine.optimizer.loss_scale_config.cur_scale / steps
        loss = loss.to(torch.float32, copy=True)
        # Setting the gradient keeps the logged loss true, and stays right if the engine also scales.
        loss.register_hook(lambda grad: torch.full_like(grad, seed))
        return backward(loss, retain_graph, scale_wrt_gas)

    engine.backward = scaled_backward


def _raise_the_scale_last(optimizer: "DeepSpeedOptimizer") -> None:
    """Every stage raises the loss scale before it divides by it, which halves that step's gradients."""
    step, update_scale = optimizer.step, optimizer._update_scale

    def step_then_raise(closure: object = None) -> object:
        result = step(closure)
        if not optimizer.overflow:
            if (
                type(optimizer).__name__ == "FP16_UnfusedOptimizer"
            ):  # it alone leaves the scale in the norm
                optimizer._global_grad_norm /= optimizer.loss_scale_config.cur_scale
            update_scale(False)
        return result

    optimizer.step, optimizer._update_scale = (
        step_then_raise,
        lambda skip: skip and update_scale(True),
    )


def _record_the_norm(engine: "DeepSpeedEngine") -> None:
    """Before 0.20.4, ZeRO-0 in float32 drops the norm that it computed. Later versions keep what is returned."""

    def clip_and_record() -> Tensor:
        clip = require("deepspeed").runtime.utils.clip_grad_norm_
        engine._global_grad_norm = clip(
            engine.module.parameters(), engine.gradient_clipping(), mpu=engine.mpu
        )
        return engine._global_grad_norm

    engine.clip_fp32_gradients = clip_and_record
