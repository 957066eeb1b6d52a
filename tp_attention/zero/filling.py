"""Fill in a DeepSpeed config from the settings of a run, and refuse a setting with two values.

`tp-attention train` and `tpa.Trainer` each describe their run as a `Run`, and share all the rest.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

from .config import AUTO, Config, auto_paths, check_config, put, setting

_RATE = "optimizer.params.lr"
_BETAS = "optimizer.params.betas"
_EPSILON = "optimizer.params.eps"
_WEIGHT_DECAY = "optimizer.params.weight_decay"
_PEAK_RATE = "scheduler.params.warmup_max_lr"
_CYCLE_PEAK_RATE = "scheduler.params.cycle_max_lr"
_MIN_RATE = "scheduler.params.warmup_min_lr"
_MIN_RATE_RATIO = "scheduler.params.cos_min_ratio"
_STEPS = "scheduler.params.total_num_steps"
_WARMUP_STEPS = "scheduler.params.warmup_num_steps"
_RATES = (_RATE, _PEAK_RATE, _CYCLE_PEAK_RATE)
_BETA_NAMES = ("adam_beta1", "adam_beta2")

# Where a setting of the run stands in the config's optimizer, and in each of its schedulers.
_OPTIMIZER_PATHS = {
    "learning_rate": _RATE,
    "weight_decay": _WEIGHT_DECAY,
    "adam_beta1": _BETAS,
    "adam_beta2": _BETAS,
    "adam_epsilon": _EPSILON,
}
_SCHEDULER_PATHS = {
    "WarmupLR": {"warmup_steps": _WARMUP_STEPS, "learning_rate": _PEAK_RATE},
    "WarmupDecayLR": {
        "warmup_steps": _WARMUP_STEPS,
        "learning_rate": _PEAK_RATE,
        "steps": _STEPS,
        "min_learning_rate": _MIN_RATE,
    },
    "WarmupCosineLR": {
        "warmup_steps": _WARMUP_STEPS,
        "steps": _STEPS,
        "min_learning_rate": _MIN_RATE_RATIO,
    },
    "OneCycle": {"learning_rate": _CYCLE_PEAK_RATE},
}

# What each scheduler does after its warm-up.
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


@dataclass(frozen=True)
class Run:
    """The settings of a training run that a DeepSpeed config may repeat."""

    micro_batch_size: int  # rows in one forward pass of one replica
    accumulation_steps: int
    replicas: int
    max_grad_norm: float
    precision: str  # "float32", "bfloat16" or "float16"
    optimizer: str  # in lower case, such as "adamw" or "lion_32bit"
    learning_rate: float
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    schedule: str  # after the warm-up, such as "constant", "linear" or "cosine"
    steps: int
    warmup_steps: int
    min_learning_rate: float
    hidden_size: int | None

    # The fields that the user has set, each with how an error quotes it: "warmup_ratio is 0.2".
    # The config must agree with them, and gets those that it leaves out.
    given: dict[str, str]

    # Likewise for the fields that are at their defaults, if the caller cannot tell whether the user
    # has typed them. The config must agree with them too, but may leave them out.
    maybe_given: dict[str, str] = field(default_factory=dict)


def fill_config(config: Config, run: Run, source: str) -> Config:
    """Return a copy of `config` with each "auto" and each given setting of the run filled in.

    Args:
        config: The user's DeepSpeed config.
        run: The settings that the user has given elsewhere, or left at their defaults.
        source: What errors call the config, such as the path of its file.

    Raises:
        ValueError: If the two give a setting different values, or the config is unfit for shards.
    """
    config = copy.deepcopy(config)
    if "bfloat16" in config and "bf16" not in config:  # its older name, which "bf16" would overrule
        config["bf16"] = config.pop("bfloat16")

    values = _auto_values(config, run)
    _check_numbers(config, list(values), source)
    _check_kinds(config, run, source)
    _join_optimizer_and_scheduler(config, run, values, source)
    _join_step_settings(config, run, source)
    for path in auto_paths(config):
        if path in values:
            put(config, path, values[path])
        elif not _has_deepspeed_default(path):
            raise ValueError(f'{source} has "auto" for {path}, which needs a value')
    check_config(config)
    config.setdefault("zero_force_ds_cpu_optimizer", False)  # torch's may be offloaded too
    return config


def learning_rate_in(config: Config) -> float | None:
    """Return the learning rate that the config's optimizer or scheduler gives, if any."""
    for path in _RATES:
        rate = setting(config, path)
        if isinstance(rate, int | float):
            return rate
    return None


def _has_value(config: Config, path: str) -> bool:
    return setting(config, path) not in (None, AUTO)


def _has_deepspeed_default(path: str) -> bool:
    """Whether DeepSpeed itself reads "auto" at this path as its default."""
    return path.startswith("zero_optimization.") and path != "zero_optimization.stage"


def _auto_values(config: Config, run: Run) -> dict[str, Any]:
    """Return what "auto" stands for in the optimizer, the scheduler and ZeRO's sizes, by path."""
    rate = learning_rate_in(config)
    if rate is None or "learning_rate" in run.given | run.maybe_given:
        rate = run.learning_rate
    values: dict[str, Any] = dict.fromkeys(_RATES, rate)
    values |= {
        _BETAS: [run.adam_beta1, run.adam_beta2],
        _EPSILON: run.adam_epsilon,
        _WEIGHT_DECAY: run.weight_decay,
        _MIN_RATE: _first_rate(config, run, rate),
        _MIN_RATE_RATIO: run.min_learning_rate / rate if rate else 0.0,
        _WARMUP_STEPS: max(1, run.warmup_steps),  # DeepSpeed refuses 0
        _STEPS: run.steps,
    }
    if run.hidden_size is not None:  # the sizes that transformers chooses
        values |= {
            "zero_optimization.reduce_bucket_size": run.hidden_size**2,
            "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * run.hidden_size**2),
            "zero_optimization.stage3_param_persistence_threshold": 10 * run.hidden_size,
        }
    return values


def _first_rate(config: Config, run: Run, peak_rate: float) -> float:
    """Return the learning rate at which the warm-up starts."""
    scheduler = setting(config, "scheduler.type")
    if scheduler == "WarmupDecayLR":  # which also ends there
        return run.min_learning_rate
    wants_warmup = run.warmup_steps > 0 or _has_value(config, _WARMUP_STEPS)
    if scheduler == "WarmupLR" and not wants_warmup:  # DeepSpeed warms up for two steps at least
        return peak_rate
    return 0.0


def _check_numbers(config: Config, paths: list[str], source: str) -> None:
    """Refuse the optimizer's and scheduler's values on which torch fails without naming them."""
    for path in paths:
        if ".params." not in path or not _has_value(config, path):
            continue
        value = setting(config, path)
        numbers = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(x, int | float) and 0 <= x < math.inf for x in numbers):
            raise ValueError(f"{source} sets {path} to {value!r}, which is no number from 0 up")


def _check_kinds(config: Config, run: Run, source: str) -> None:
    """Refuse a given setting for which the config's optimizer or scheduler has no place."""
    overruled: dict[str, str] = {}
    if optimizer := setting(config, "optimizer.type"):
        for name in _overruled_by_optimizer(str(optimizer).lower(), run):
            overruled[name] = f"the optimizer {optimizer}"
    if scheduler := setting(config, "scheduler.type"):
        for name in _overruled_by_scheduler(str(scheduler), run):
            overruled[name] = f"the scheduler {scheduler}"
    for name in sorted(overruled):
        if name in run.given:
            raise ValueError(f"{run.given[name]}, but {source} has {overruled[name]}; remove one")


def _overruled_by_optimizer(optimizer: str, run: Run) -> list[str]:
    family = "adam" if "adam" in optimizer else optimizer
    names = []
    if family not in run.optimizer:
        names.append("optimizer")
    if family != "adam":
        names.append("adam_epsilon")
    if family not in ("adam", "lion"):
        names += _BETA_NAMES
    return names


def _overruled_by_scheduler(scheduler: str, run: Run) -> list[str]:
    names = []
    if _SCHEDULES.get(scheduler) != run.schedule:
        names.append("schedule")
    if scheduler not in _SCHEDULES:
        names += ["warmup_steps", "min_learning_rate"]
    if scheduler not in _SCHEDULER_PATHS:
        names.append("learning_rate")
    return names


def _join_optimizer_and_scheduler(
    config: Config, run: Run, values: dict[str, Any], source: str
) -> None:
    """Add the given settings that these two sections leave out, and refuse those that differ."""
    given = dict(run.given)
    # The config may give two rates by itself, or give one and leave out the other.
    if any(_has_value(config, path) for path in _RATES):
        given.setdefault("learning_rate", f"learning_rate is {values[_RATE]}")
    quotes = run.maybe_given | given

    places: list[tuple[str, str]] = []
    if "optimizer" in config:
        places += _OPTIMIZER_PATHS.items()
    places += _SCHEDULER_PATHS.get(str(setting(config, "scheduler.type")), {}).items()

    for name, path in places:
        if not _has_value(config, path):
            if name in given:
                put(config, path, values[path])
            continue
        found = setting(config, path)
        wanted = values[path]
        if path == _BETAS:
            found = _beta(name, found)
            wanted = _beta(name, wanted)
        agrees = isinstance(found, int | float) and math.isclose(found, wanted, rel_tol=1e-9)
        if name in quotes and not agrees:
            raise ValueError(
                f'{quotes[name]}, but {source} sets {path} to {found}; make that "auto"'
            )


def _beta(name: str, betas: object) -> float:
    """Return the one of Adam's two betas that `name` means, or NaN if `betas` is no pair."""
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        return math.nan
    return betas[_BETA_NAMES.index(name)]


def _join_step_settings(config: Config, run: Run, source: str) -> None:
    """Set the batch sizes, clipping and precision, which must be the run's even by default."""
    required = {
        "train_batch_size": run.micro_batch_size * run.accumulation_steps * run.replicas,
        "train_micro_batch_size_per_gpu": run.micro_batch_size,
        "gradient_accumulation_steps": run.accumulation_steps,
        "gradient_clipping": run.max_grad_norm,
        "bf16.enabled": run.precision == "bfloat16",
        "fp16.enabled": run.precision == "float16",
    }
    for path, value in required.items():
        found = setting(config, path)
        if found not in (None, AUTO, value):
            raise ValueError(
                f'{source} sets {path} to {found}, and this run needs {value}; make it "auto"'
            )
        put(config, path, value)
