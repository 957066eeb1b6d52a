"""The settings of `tp-attention train`: read from YAML and the command line, and checked before ranks start."""

import difflib
import math
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from ... import configs
from ..data_sets.places import locate
from .config_file import MOST_BYTES, parse

SHIPPED = Path(configs.__file__).parent
MOST_TOKENS_A_STEP = 2**28
TRACKERS = ("tensorboard", "wandb", "mlflow")
_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_NOTHING = ("", "~", "null", "None")


def _from(low: float, default: object, below: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, below)})


@dataclass
class Settings:
    """docs/training.md describes each."""

    model: str
    data: list[str]
    output: str
    steps: int = _from(1, 0, 10**12)
    epochs: float | None = _from(1e-9, None, 10**6)
    eval_data: list[str] | None = None
    tokenizer: str | None = None
    control_tokens: bool = False
    from_scratch: bool = False
    model_config: dict | None = None
    lora: dict | None = None
    sequence_length: int = _from(2, 1024, 2**25)
    batch_size: int = _from(1, 8, 2**20)
    micro_batch_size: int = _from(1, 1)
    seed: int = _from(0, 0, 2**32)
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = _from(0, 2e-5)
    warmup_steps: int = _from(0, 0, 10**12)
    warmup_ratio: float | None = _from(0, None, 1)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    min_learning_rate: float = _from(0, 0.0)
    weight_decay: float = _from(0, 0.0)
    adam_beta1: float = _from(0, 0.9, 1)
    adam_beta2: float = _from(0, 0.95, 1)
    adam_epsilon: float = _from(0, 1e-8)
    max_grad_norm: float = _from(0, 1.0)
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    tp: int | None = _from(1, None)
    cp: int | None = _from(1, None)
    dp: int | None = _from(1, None)
    fsdp: bool = False
    deepspeed: str | None = None
    sequence_parallel: bool = False
    activation_checkpointing: bool = False
    offload_activations: bool = False
    eval_every: int = _from(0, 100)
    save_every: int = _from(0, 100)
    keep_checkpoints: int = _from(1, 1)
    tensorboard: bool = False
    report_to: list[str] | None = None

    def __post_init__(self) -> None:
        self.given: list[str] = []  # the keys that the user has set

    @property
    def trackers(self) -> list[str]:
        return sorted({*(self.report_to or ()), *["tensorboard"] * self.tensorboard} - {"none"})

    def fit_to(self, rows: int) -> None:
        """Work out the steps from `epochs` and `warmup_ratio`, where those are given."""
        if self.epochs is not None:
            self.steps = math.ceil(Fraction(str(self.epochs)) * rows / self.batch_size)
        if self.warmup_ratio is not None:
            self.warmup_steps = math.ceil(Fraction(str(self.warmup_ratio)) * self.steps)

    def learning_rate_at(self, step: int) -> float:
        """For steps counted from 0."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        left = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1,
        }[self.schedule]
        return self.min_learning_rate + left * (self.learning_rate - self.min_learning_rate)


def read_settings(
    name: str | None, overrides: list[str], needs_steps: bool = True, needs_data: bool = True
) -> Settings:
    """Without the `name` of a file, they are of no run and serve only to plan one."""
    path = Path() if name is None else _locate(name, "the config", SHIPPED)
    given: Any = {}
    if name is not None:
        with path.open("rb") as file:
            given = parse(file.read(MOST_BYTES + 1), str(path))
    if not isinstance(given, dict):
        raise ValueError(f"{path} must hold `key: value` lines")
    for override in overrides:
        key, is_pair, text = override.partition("=")
        if not is_pair:
            raise ValueError(f"{override!r} is not key=value")
        value = parse(text, key) if text.startswith(("[", "{")) else text
        section, _, inner = key.partition(".")
        given[section] = (
            (given[section] if isinstance(given.get(section), dict) else {}) | {inner: value}
            if inner
            else value
        )

    known = {each.name: each for each in fields(Settings)}
    for key in given.keys() - known.keys():
        close = difflib.get_close_matches(key, known, 1)
        raise ValueError(
            f"unknown key {key!r}; "
            + (f"did you mean {close[0]!r}?" if close else "see docs/training.md")
        )
    values: dict[str, Any] = {"model": "", "data": [], "output": ""} if name is None else {}
    for key, each in known.items():
        if key in given:
            values[key] = value = _convert(key, given[key], each.type)
            low, below = each.metadata.get("range", (None, None))
            if low is not None and value is not None and not low <= value < below:
                limit = f"at least {low}" + (f" and below {below}" if below < math.inf else "")
                raise ValueError(f"{key} must be {limit}, got {given[key]}")
        elif each.default is MISSING and key not in values:
            raise ValueError(f"{path} lacks the key {key!r}")
    settings = Settings(**values)
    settings.given = sorted(values)
    if needs_steps and not (settings.steps or settings.epochs):
        raise ValueError(f"{path} lacks the key 'steps' or 'epochs'")
    for tracker in set(settings.trackers) - set(TRACKERS):
        raise ValueError(f"report_to must be among {', '.join(TRACKERS)}, got {tracker!r}")
    if settings.batch_size * settings.sequence_length > MOST_TOKENS_A_STEP:
        raise ValueError(
            f"batch_size × sequence_length must be at most {MOST_TOKENS_A_STEP} tokens"
        )

    places = (path.parent, SHIPPED)
    if not needs_data:
        settings.data, settings.eval_data = [], None
    settings.data = [source for name in settings.data for source in locate(name, "data", *places)]
    settings.eval_data = [
        each for name in settings.eval_data or () for each in locate(name, "eval_data", *places)
    ] or None
    settings.deepspeed = settings.deepspeed and str(
        _locate(settings.deepspeed, "deepspeed", *places)
    )
    settings.output = str(Path(settings.output).expanduser())
    if not Path(settings.model).exists() and (path.parent / settings.model).exists():
        settings.model = str(path.parent / settings.model)
    settings.from_scratch |= settings.model.endswith(".json")
    if settings.offload_activations and not settings.activation_checkpointing:
        if "activation_checkpointing" in given:
            raise ValueError(
                "offload_activations moves what activation_checkpointing keeps; set that to true"
            )
        settings.activation_checkpointing = True
    if settings.fsdp and settings.deepspeed:
        raise ValueError("fsdp and deepspeed both shard the optimizer; set one of them")
    if settings.optimizer == "muon" and settings.deepspeed:
        raise ValueError(
            "optimizer: muon needs whole matrices, which deepspeed flattens; use fsdp: true in its place"
        )
    if settings.precision == "float16" and not settings.deepspeed:
        raise ValueError("precision: float16 needs deepspeed for its loss scaling; use bfloat16")
    return settings


def _convert(key: str, value: Any, kind: Any) -> Any:
    if isinstance(kind, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
        if value in _NOTHING:
            return None
    if kind == list[str]:
        if value == [] and key == "report_to":
            return None
        return [
            _convert(key, item, str)
            for item in (value if isinstance(value, list) and value else [value])
        ]
    if kind is dict and isinstance(value, dict):
        return _guess(value)
    if isinstance(value, str) and value:
        if kind is str or (get_origin(kind) is Literal and value in get_args(kind)):
            return value
        if kind is bool and value.lower() in _WORDS:
            return _WORDS[value.lower()]
        number = _guess(value)
        if (
            kind in (int, float)
            and type(number) in (int, float)
            and abs(number) < 1e300
            and kind(number) == number
        ):
            return kind(number)
    names = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        dict: "a section",
    }
    raise ValueError(
        f"{key} must be {names.get(kind) or 'one of ' + ', '.join(get_args(kind))}, got {value!r}"
    )


def _guess(value: Any) -> Any:
    """For values whose type only transformers or PEFT knows."""
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [
            item if isinstance(item, str) and item.isalpha() else _guess(item) for item in value
        ]  # names
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return (
        None if value in _NOTHING or value.lower() == "null" else _WORDS.get(value.lower(), value)
    )


def _locate(name: str, key: str, *folders: Path) -> Path:
    for folder in (Path(), *folders):
        if (path := folder / Path(name).expanduser()).is_file():
            return path.resolve()
    raise FileNotFoundError(f"{key} names {name}, which is no file")
