"""Read the settings of `tp-attention train` from YAML and the command line, and check them."""

import difflib
import math
from dataclasses import MISSING, Field, dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from ... import configs
from ..data_sets.places import locate
from .config_file import MAX_BYTES, parse
from .values import convert

SHIPPED = Path(configs.__file__).parent
MAX_TOKENS_IN_A_STEP = 2**28
TRACKERS = ("tensorboard", "wandb", "mlflow")


def _number(default: object, at_least: float, below: float = math.inf) -> Any:
    """Declare a field whose value, if the user gives one, must lie in a range."""
    return field(default=default, metadata={"range": (at_least, below)})


@dataclass
class Settings:
    """The settings of a training run. docs/training.md describes each."""

    model: str
    data: list[str]
    output: str
    steps: int = _number(0, at_least=1, below=10**12)
    epochs: float | None = _number(None, at_least=1e-9, below=10**6)
    eval_data: list[str] | None = None
    tokenizer: str | None = None
    control_tokens: bool = False
    from_scratch: bool = False
    model_config: dict | None = None
    lora: dict | None = None
    sequence_length: int = _number(1024, at_least=2, below=2**25)
    batch_size: int = _number(8, at_least=1, below=2**20)
    micro_batch_size: int = _number(1, at_least=1)
    seed: int = _number(0, at_least=0, below=2**32)
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = _number(2e-5, at_least=0)
    warmup_steps: int = _number(0, at_least=0, below=10**12)
    warmup_ratio: float | None = _number(None, at_least=0, below=1)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    min_learning_rate: float = _number(0.0, at_least=0)
    weight_decay: float = _number(0.0, at_least=0)
    adam_beta1: float = _number(0.9, at_least=0, below=1)
    adam_beta2: float = _number(0.95, at_least=0, below=1)
    adam_epsilon: float = _number(1e-8, at_least=0)
    max_grad_norm: float = _number(1.0, at_least=0)
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    tp: int | None = _number(None, at_least=1)
    cp: int | None = _number(None, at_least=1)
    dp: int | None = _number(None, at_least=1)
    fsdp: bool = False
    deepspeed: str | None = None
    sequence_parallel: bool = False
    activation_checkpointing: bool = False
    offload_activations: bool = False
    eval_every: int = _number(100, at_least=0)
    save_every: int = _number(100, at_least=0)
    keep_checkpoints: int = _number(1, at_least=1)
    report_to: list[str] | None = None

    def __post_init__(self) -> None:
        self.given: list[str] = []  # the keys that the user has set

    @property
    def trackers(self) -> list[str]:
        """The names in `report_to`, each once."""
        return sorted(set(self.report_to or ()) - {"none"})

    def fit_to(self, rows: int) -> None:
        """Work out the steps for `rows` of data from `epochs` and `warmup_ratio`, where given."""
        # By way of their text, so that 0.1 of 30 steps is 3, and not a little more.
        if self.epochs is not None:
            self.steps = math.ceil(Fraction(str(self.epochs)) * rows / self.batch_size)
        if self.warmup_ratio is not None:
            self.warmup_steps = math.ceil(Fraction(str(self.warmup_ratio)) * self.steps)

    def learning_rate_at(self, step: int) -> float:
        """Return the learning rate of a step, which is counted from 0."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        if self.schedule == "cosine":
            remaining = (1 + math.cos(math.pi * progress)) / 2
        elif self.schedule == "linear":
            remaining = 1 - progress
        else:
            remaining = 1
        return self.min_learning_rate + remaining * (self.learning_rate - self.min_learning_rate)


def read_settings(
    name: str | None, overrides: list[str], needs_steps: bool = True, needs_data: bool = True
) -> Settings:
    """Read and check the settings of a run.

    Args:
        name: The YAML file. Without one, the settings are of no run and serve only to plan one.
        overrides: Pairs such as "steps=10" or "lora.r=8", which overrule the file.
        needs_steps: Whether `steps` or `epochs` must be given.
        needs_data: Whether to look for the data. If not, the result names none.
    """
    values: dict[str, Any]
    if name is None:
        path = Path()
        given = {}
        values = {"model": "", "data": [], "output": ""}
    else:
        path = _find_file(name, "the config", SHIPPED)
        given = _read_file(path)
        values = {}
    for override in overrides:
        _apply_override(given, override)
    _check_keys(given)

    for each in fields(Settings):
        if each.name in given:
            values[each.name] = _value_of(each, given[each.name])
        elif each.default is MISSING and each.name not in values:
            raise ValueError(f"{path} lacks the key {each.name!r}")
    settings = Settings(**values)
    settings.given = sorted(values)

    if needs_steps and not (settings.steps or settings.epochs):
        raise ValueError(f"{path} lacks the key 'steps' or 'epochs'")
    if not needs_data:
        settings.data = []
        settings.eval_data = None
    _check_values(settings)
    _find_inputs(settings, path.parent)
    _add_implied(settings)
    _check_deepspeed(settings)
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        given = parse(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(given, dict):
        raise ValueError(f"{path} must hold `key: value` lines")
    return given


def _apply_override(given: dict[str, Any], override: str) -> None:
    key, equals_sign, text = override.partition("=")
    if not equals_sign:
        raise ValueError(f"{override!r} is not key=value")
    value = parse(text, key) if text.startswith(("[", "{")) else text
    outer, _, inner = key.partition(".")
    if not inner:
        given[outer] = value
    elif isinstance(given.get(outer), dict):
        given[outer][inner] = value
    else:
        given[outer] = {inner: value}


def _check_keys(given: dict[str, Any]) -> None:
    known = [each.name for each in fields(Settings)]
    for key in given:
        if key in known:
            continue
        if key in TRACKERS:
            advice = f"write `report_to: {key}`"
        elif similar := difflib.get_close_matches(key, known, 1):
            advice = f"did you mean {similar[0]!r}?"
        else:
            advice = "see docs/training.md"
        raise ValueError(f"unknown key {key!r}; {advice}")


def _value_of(setting: Field, given: object) -> object:
    if setting.name == "report_to" and given == []:  # the one list that may be empty
        return None
    value = convert(setting.name, given, setting.type)
    if value is not None and "range" in setting.metadata:
        at_least, below = setting.metadata["range"]
        if not at_least <= value < below:
            limits = f"at least {at_least}"
            if below < math.inf:
                limits += f" and below {below}"
            raise ValueError(f"{setting.name} must be {limits}, got {given}")
    return value


def _check_values(settings: Settings) -> None:
    for tracker in settings.trackers:
        if tracker not in TRACKERS:
            raise ValueError(f"report_to must be among {', '.join(TRACKERS)}, got {tracker!r}")
    if settings.batch_size * settings.sequence_length > MAX_TOKENS_IN_A_STEP:
        raise ValueError(
            f"batch_size × sequence_length must be at most {MAX_TOKENS_IN_A_STEP} tokens"
        )


def _find_inputs(settings: Settings, config_folder: Path) -> None:
    """Look for each file from the current folder, then beside the config, then among ours."""
    folders = (config_folder, SHIPPED)
    settings.data = _find_sources(settings.data, "data", folders)
    settings.eval_data = _find_sources(settings.eval_data or [], "eval_data", folders) or None
    if settings.deepspeed:
        settings.deepspeed = str(_find_file(settings.deepspeed, "deepspeed", *folders))
    settings.output = str(Path(settings.output).expanduser())
    if not Path(settings.model).exists() and (config_folder / settings.model).exists():
        settings.model = str(config_folder / settings.model)


def _find_sources(names: list[str], key: str, folders: tuple[Path, ...]) -> list[str]:
    return [source for name in names for source in locate(name, key, *folders)]


def _find_file(name: str, key: str, *folders: Path) -> Path:
    for folder in (Path(), *folders):
        path = folder / Path(name).expanduser()
        if path.is_file():
            return path.resolve()
    raise FileNotFoundError(f"{key} names {name}, which is no file")


def _add_implied(settings: Settings) -> None:
    """Turn on the settings that follow from others."""
    if settings.model.endswith(".json"):  # a config has no weights
        settings.from_scratch = True
    if settings.offload_activations and not settings.activation_checkpointing:
        if "activation_checkpointing" in settings.given:
            raise ValueError(
                "offload_activations moves what activation_checkpointing keeps; set that to true"
            )
        settings.activation_checkpointing = True


def _check_deepspeed(settings: Settings) -> None:
    """Refuse the settings that exclude DeepSpeed, or that need it."""
    if settings.fsdp and settings.deepspeed:
        raise ValueError("fsdp and deepspeed both shard the optimizer; set one of them")
    if settings.optimizer == "muon" and settings.deepspeed:
        raise ValueError(
            "optimizer: muon needs whole matrices, which deepspeed flattens; "
            "use fsdp: true in its place"
        )
    if settings.precision == "float16" and not settings.deepspeed:
        raise ValueError("precision: float16 needs deepspeed for its loss scaling; use bfloat16")
