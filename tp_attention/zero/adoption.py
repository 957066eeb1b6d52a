"""Check and correct every engine that is built on a marked model, by us or by the user."""

from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

from ..optional import require_names
from ..parallel.sharding.model_state import access_to, mesh_of
from ..parallel.training.guards.weights import check_weights
from .access import ZeroAccess
from .checkpoint import load, save, save_whole_weights
from .compat import config_as_dict, disable_recovery_scripts
from .config import check_config
from .corrections import correct
from .optimizers import checked_argument

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


@cache
def adopt_engines(engine_class: type["DeepSpeedEngine"]) -> None:
    """Wrap the constructor of DeepSpeed's engines, once. Other models' engines stay as they are."""
    build = engine_class.__init__

    @wraps(build)
    def build_and_adopt(engine: "DeepSpeedEngine", *args: Any, **kwargs: Any) -> None:
        model = kwargs.get("model")  # `deepspeed.initialize` passes all arguments by name
        access = None if model is None else access_to(model)
        if not isinstance(access, ZeroAccess):
            build(engine, *args, **kwargs)
            return

        check_config(config_as_dict(kwargs["config_class"]))
        if kwargs.get("optimizer") is not None:
            kwargs["optimizer"] = checked_argument(kwargs["optimizer"])
        check_weights(kwargs["model"].modules())  # ZeRO-3 would hide them from the first pass
        build(engine, *args, **kwargs)

        correct(engine)
        access.master_weights = _master_weights(engine)
        _replace_saving(engine)

    engine_class.__init__ = build_and_adopt


def _master_weights(engine: "DeepSpeedEngine") -> Any:
    """Return DeepSpeed's wrapper of the optimizer, or None if there is no copy of the weights."""
    is_wrapped = engine.basic_optimizer not in (None, engine.optimizer)
    if is_wrapped:
        require_names(engine.optimizer, "refresh_fp32_params")
    # An engine without an optimizer may have such a wrapper too.
    return engine.optimizer if hasattr(engine.optimizer, "refresh_fp32_params") else None


def _replace_saving(engine: "DeepSpeedEngine") -> None:
    mesh = mesh_of(engine)
    engine.save_checkpoint = partial(save, engine, mesh)
    engine.load_checkpoint = partial(load, engine, mesh)
    engine.save_16bit_model = partial(save_whole_weights, engine, mesh)
    disable_recovery_scripts(engine)  # `save` copies them, where all ranks hear of a failure
