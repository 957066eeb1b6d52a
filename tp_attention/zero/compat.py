"""The releases of DeepSpeed that we support, and every private part of it that we touch."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..optional import require, require_names

if TYPE_CHECKING:
    from deepspeed import DeepSpeedConfig, DeepSpeedEngine
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer

OLDEST_RELEASE = (0, 20, 4)


def import_deepspeed() -> ModuleType:
    """Import DeepSpeed, and refuse a release that would silently compute a wrong gradient norm."""
    deepspeed = require("deepspeed")
    release = (
        deepspeed.__version_major__,
        deepspeed.__version_minor__,
        deepspeed.__version_patch__,
    )
    if release < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise ImportError(
            f"tp-attention needs deepspeed {oldest} or later, and this is {deepspeed.__version__}"
        )
    return deepspeed


def skip_shared_memory_op() -> None:
    """Spare the minute that DeepSpeed takes to compile an all-reduce which only inference uses."""
    ops = require("deepspeed").ops
    require_names(ops, "__compatible_ops__")
    ops.__compatible_ops__["deepspeed_shm_comm"] = False


def config_as_dict(config: "DeepSpeedConfig") -> dict[str, Any]:
    """Return the settings from which DeepSpeed has built `config`."""
    require_names(config, "_param_dict")
    return config._param_dict


def disable_recovery_scripts(engine: "DeepSpeedEngine") -> None:
    """Keep the engine from putting `zero_to_fp32.py` and its like beside each checkpoint."""
    require_names(engine, "_copy_recovery_script")
    engine._copy_recovery_script = lambda _: None


def copy_recovery_scripts(engine: "DeepSpeedEngine", folder: Path) -> None:
    """Put those scripts into `folder`, even after `disable_recovery_scripts`."""
    type(engine)._copy_recovery_script(engine, str(folder))


def update_scale_on_overflow_only(optimizer: "DeepSpeedOptimizer") -> Callable[[], None]:
    """Keep `optimizer.step` from updating the loss scale, unless the gradients have overflowed.

    Returns:
        A function that makes the update for a step without an overflow.
    """
    require_names(optimizer, "_update_scale")
    update_scale = optimizer._update_scale

    def update_on_overflow(has_overflow: bool) -> None:
        if has_overflow:
            update_scale(True)

    optimizer._update_scale = update_on_overflow
    return lambda: update_scale(False)


def divide_reported_norm(optimizer: "DeepSpeedOptimizer", divisor: float) -> None:
    """Change the gradient norm that the engine reports for the last step."""
    require_names(optimizer, "_global_grad_norm")
    optimizer._global_grad_norm /= divisor
