"""Join a DeepSpeed file with the run's own settings, so that neither silently overrules the other."""

import math
from collections.abc import Callable
from typing import Any

from ...zero.config import automatic, check_config, put, read_config, setting
from .settings import Settings


def deepspeed_config(
    settings: Settings, dp_size: int, hidden_size: int, warn: Callable[[str], object] = str
) -> dict[str, Any]:
    """The user's file with each "auto" filled in. Where the loop relies on a value, the two must agree."""
    config, rate = read_config(settings.deepspeed), learning_rate(settings)
    binding: dict[str, object] = {
        "train_batch_size": settings.batch_size,
        "train_micro_batch_size_per_gpu": settings.micro_batch_size,
        "gradient_accumulation_steps": settings.batch_size // (settings.micro_batch_size * dp_size),
        "gradient_clipping": settings.max_grad_norm,
        "bf16.enabled": settings.precision == "bfloat16",
        "fp16.enabled": settings.precision == "float16",
    }
    is_flat = setting(config, "scheduler.type") == "WarmupLR" and not settings.warmup_steps
    values = {
        "optimizer.params.lr": rate,
        "optimizer.params.betas": [settings.adam_beta1, settings.adam_beta2],
        "optimizer.params.eps": settings.adam_epsilon,
        "optimizer.params.weight_decay": settings.weight_decay,
        "scheduler.params.warmup_min_lr": rate if is_flat else 0,
        "scheduler.params.warmup_max_lr": rate,
        "scheduler.params.warmup_num_steps": max(1, settings.warmup_steps),  # DeepSpeed refuses 0
        "scheduler.params.total_num_steps": settings.steps,
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": hidden_size**2,
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }
    keys = {"learning_rate": "lr", "weight_decay": "weight_decay"} if "optimizer" in config else {}
    if "adam" in str(setting(config, "optimizer.type")).lower():
        keys |= {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
    chosen = {f"optimizer.params.{name}": key for key, name in keys.items() if key in settings.given}
    if "learning_rate" in settings.given and setting(config, "scheduler.params.warmup_max_lr") is not None:
        chosen["scheduler.params.warmup_max_lr"] = "learning_rate"
    for path, key in chosen.items():
        if (given := setting(config, path)) is None:
            put(config, path, values[path])
        elif given not in ("auto", values[path]):
            is_ours = "scheduler" not in config or setting(config, "scheduler.params.warmup_max_lr") == "auto"
            used = rate if path.endswith(".lr") and is_ours else given
            warn(f"warning: {key} is {values[path]}, but {settings.deepspeed} sets {path} to {given}; using {used}")

    for path, value in binding.items():
        if (given := setting(config, path)) not in (None, "auto", value):
            raise ValueError(f'{settings.deepspeed} sets {path} to {given}, and this run needs {value}; make it "auto"')
        put(config, path, value)
    for path in list(automatic(config)):
        if path not in values:
            raise ValueError(f'{settings.deepspeed} has "auto" for {path}, which needs a value')
        put(config, path, values[path])
    for path in values:  # torch would fail on these without naming them
        if ".params." in path and (given := setting(config, path)) is not None:
            _check_numbers(settings, path, given)
    check_config(config)
    return {"zero_force_ds_cpu_optimizer": False} | config


def learning_rate(settings: Settings) -> float:
    """The run's, or else the file's, or else our default."""
    rate = setting(read_config(settings.deepspeed), "optimizer.params.lr")
    if "learning_rate" in settings.given or rate in (None, "auto"):
        return settings.learning_rate
    _check_numbers(settings, "optimizer.params.lr", rate)
    return rate


def _check_numbers(settings: Settings, path: str, value: object) -> None:
    if not all(isinstance(x, int | float) and 0 <= x < math.inf for x in (value if type(value) is list else [value])):
        raise ValueError(f"{settings.deepspeed} sets {path} to {value!r}, which is no number from 0 up")
