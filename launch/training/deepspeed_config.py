"""Join a DeepSpeed file with the run's own settings. A setting that both give must have one value."""

import math
from typing import Any

from ...zero.config import SCHEDULES, automatic, check_config, put, read_config, setting
from .settings import Settings

_RATES = ("optimizer.params.lr", "scheduler.params.warmup_max_lr", "scheduler.params.cycle_max_lr")
_BETAS = "optimizer.params.betas"
_EPSILON = "optimizer.params.eps"
_STEPS = "scheduler.params.total_num_steps"
_WARMUP = "scheduler.params.warmup_num_steps"
_FLOOR = "scheduler.params.warmup_min_lr"
_FLOOR_RATIO = "scheduler.params.cos_min_ratio"


def deepspeed_config(settings: Settings, dp_size: int, hidden_size: int) -> dict[str, Any]:
    """The user's file, with each "auto" and each setting of the run filled in."""
    config = read_config(settings.deepspeed)
    values = _values(settings, config, hidden_size)
    for path in values:  # torch would fail on these without naming them
        if ".params." in path and setting(config, path) not in (None, "auto"):
            _check_numbers(settings, path, setting(config, path))
    _check_kinds(settings, config)
    for key, path in _shared_settings(settings, config):
        _join(settings, config, key, path, values[path])

    binding: dict[str, object] = {
        "train_batch_size": settings.batch_size,
        "train_micro_batch_size_per_gpu": settings.micro_batch_size,
        "gradient_accumulation_steps": settings.batch_size // (settings.micro_batch_size * dp_size),
        "gradient_clipping": settings.max_grad_norm,
        "bf16.enabled": settings.precision == "bfloat16",
        "fp16.enabled": settings.precision == "float16",
    }
    for path, value in binding.items():
        if (given := setting(config, path)) not in (None, "auto", value):
            raise ValueError(
                f'{settings.deepspeed} sets {path} to {given}, and this run needs {value}; make it "auto"'
            )
        put(config, path, value)
    for path in list(automatic(config)):
        if path not in values:
            raise ValueError(f'{settings.deepspeed} has "auto" for {path}, which needs a value')
        put(config, path, values[path])
    check_config(config)
    return {"zero_force_ds_cpu_optimizer": False} | config


def learning_rate(settings: Settings) -> float:
    """The run's, or else the file's, or else our default."""
    config = read_config(settings.deepspeed)
    path = next((path for path in _RATES if setting(config, path) not in (None, "auto")), None)
    if "learning_rate" in settings.given or path is None:
        return settings.learning_rate
    _check_numbers(settings, path, setting(config, path))
    return setting(config, path)


def _values(settings: Settings, config: dict[str, Any], hidden_size: int) -> dict[str, Any]:
    """What the run makes of each of DeepSpeed's settings."""
    rate, scheduler = learning_rate(settings), setting(config, "scheduler.type")
    floor = 0.0  # where the warm-up starts, and where WarmupDecayLR ends
    if scheduler == "WarmupDecayLR":
        floor = settings.min_learning_rate
    elif (
        scheduler == "WarmupLR"
        and not settings.warmup_steps
        and setting(config, _WARMUP) in (None, "auto")
    ):
        floor = rate
    return dict.fromkeys(_RATES, rate) | {
        _BETAS: [settings.adam_beta1, settings.adam_beta2],
        _EPSILON: settings.adam_epsilon,
        "optimizer.params.weight_decay": settings.weight_decay,
        _FLOOR: floor,
        _FLOOR_RATIO: settings.min_learning_rate / rate if rate else 0.0,
        _WARMUP: max(1, settings.warmup_steps),  # DeepSpeed refuses 0
        _STEPS: settings.steps,
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": hidden_size**2,
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }


def _check_kinds(settings: Settings, config: dict[str, Any]) -> None:
    """Refuse a setting of the run's for which the file's optimizer or scheduler has no place."""
    optimizer, scheduler = setting(config, "optimizer.type"), setting(config, "scheduler.type")
    unheard: dict[str, str] = {}
    if optimizer and "adam" not in str(optimizer).lower():
        keys = ["optimizer", "adam_epsilon"] + (
            [] if str(optimizer).lower() == "lion" else ["adam_beta1", "adam_beta2"]
        )
        unheard |= dict.fromkeys(keys, f"the optimizer {optimizer}")
    if scheduler and SCHEDULES.get(scheduler) != settings.schedule:
        unheard["schedule"] = f"the scheduler {scheduler}"
    if scheduler and scheduler not in SCHEDULES:
        keys = ["warmup_steps", "warmup_ratio", "min_learning_rate"] + (
            [] if scheduler == "OneCycle" else ["learning_rate"]
        )
        unheard |= dict.fromkeys(keys, f"the scheduler {scheduler}")
    for key in sorted(unheard.keys() & set(settings.given)):
        raise ValueError(
            f"{key} is {getattr(settings, key)}, but {settings.deepspeed} has {unheard[key]}; remove one"
        )


def _shared_settings(settings: Settings, config: dict[str, Any]) -> list[tuple[str, str]]:
    """Each key that the user has given the run, with where it stands in the file's optimizer or scheduler."""
    scheduler = setting(config, "scheduler.type")
    pairs = []
    if "optimizer" in config:
        pairs += [("learning_rate", _RATES[0]), ("weight_decay", "optimizer.params.weight_decay")]
        pairs += [("adam_beta1", _BETAS), ("adam_beta2", _BETAS), ("adam_epsilon", _EPSILON)]
    if scheduler in SCHEDULES:
        pairs += [("warmup_steps", _WARMUP), ("warmup_ratio", _WARMUP)]
    if scheduler in ("WarmupLR", "WarmupDecayLR"):
        pairs += [("learning_rate", _RATES[1])]
    if scheduler in ("WarmupDecayLR", "WarmupCosineLR"):
        pairs += [("steps", _STEPS), ("epochs", _STEPS)]
        pairs += [("min_learning_rate", _FLOOR if scheduler == "WarmupDecayLR" else _FLOOR_RATIO)]
    if scheduler == "OneCycle":
        pairs += [("learning_rate", _RATES[2])]
    given = set(settings.given)
    if any(
        setting(config, path) not in (None, "auto") for path in _RATES
    ):  # the file may give two by itself
        given.add("learning_rate")
    return [(key, path) for key, path in pairs if key in given]


def _join(settings: Settings, config: dict[str, Any], key: str, path: str, value: Any) -> None:
    theirs = setting(config, path)
    if theirs in (None, "auto"):
        put(config, path, "auto")
        return
    if path == _BETAS:
        index = int(key[-1]) - 1
        theirs, value = (
            (theirs[index] if isinstance(theirs, list) and len(theirs) == 2 else math.nan),
            value[index],
        )
    if isinstance(theirs, list) or not math.isclose(theirs, value, rel_tol=1e-9):
        ours = value if key == "learning_rate" else getattr(settings, key)
        raise ValueError(
            f'{key} is {ours}, but {settings.deepspeed} sets {path} to {theirs}; make that "auto"'
        )


def _check_numbers(settings: Settings, path: str, value: object) -> None:
    if not all(
        isinstance(x, int | float) and 0 <= x < math.inf
        for x in (value if type(value) is list else [value])
    ):
        raise ValueError(
            f"{settings.deepspeed} sets {path} to {value!r}, which is no number from 0 up"
        )
