"""Describe a run's settings to the code that fills in its DeepSpeed file."""

from ...zero.config import Config, read_config
from ...zero.filling import Run, fill_config
from .settings import Settings

# The keys from which a setting of `Run` is worked out, if it is not given itself.
_STAND_INS = {"epochs": "steps", "warmup_ratio": "warmup_steps"}


def deepspeed_config(settings: Settings, dp_size: int, hidden_size: int) -> Config:
    """Return the run's DeepSpeed file, with each "auto" and each setting of the run filled in."""
    given = {key: f"{key} is {getattr(settings, key)}" for key in settings.given}
    for key, name in _STAND_INS.items():
        if key in given:
            given.setdefault(name, given[key])
    run = Run(
        micro_batch_size=settings.micro_batch_size,
        accumulation_steps=settings.batch_size // (settings.micro_batch_size * dp_size),
        replicas=dp_size,
        max_grad_norm=settings.max_grad_norm,
        precision=settings.precision,
        optimizer=settings.optimizer,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_epsilon=settings.adam_epsilon,
        schedule=settings.schedule,
        steps=settings.steps,
        warmup_steps=settings.warmup_steps,
        min_learning_rate=settings.min_learning_rate,
        hidden_size=hidden_size,
        given=given,
    )
    return fill_config(read_config(settings.deepspeed), run, str(settings.deepspeed))
