"""Check and correct every engine that is built on a marked model, whether we call DeepSpeed or the user does."""

from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

from ..parallel.sharding.model_state import access_to, mesh_of
from ..parallel.training.guards.weights import check_weights
from .checkpoint import load, save, save_whole_weights
from .config import check_config
from .corrections import correct
from .optimizers import checked_argument

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


@cache
def adopt_engines(kind: Any) -> None:
    """`kind` is DeepSpeed's class of engines. `deepspeed.initialize` gives it all arguments by name."""
    build = kind.__init__

    @wraps(build)
    def build_and_adopt(engine: "DeepSpeedEngine", *args: Any, **kwargs: Any) -> None:
        access: Any = kwargs.get("model") is not None and access_to(kwargs["model"])
        if not hasattr(access, "optimizer"):  # no model of ours
            build(engine, *args, **kwargs)
            return
        check_config(kwargs["config_class"]._param_dict)
        if kwargs.get("optimizer") is not None:
            kwargs["optimizer"] = checked_argument(kwargs["optimizer"])
        check_weights(kwargs["model"].modules())  # ZeRO-3 would hide them from the first pass
        build(engine, *args, **kwargs)

        correct(engine)
        access.optimizer = engine.optimizer
        mesh = mesh_of(engine)
        engine.save_checkpoint = partial(save, engine, mesh)
        engine.load_checkpoint = partial(load, engine, mesh)
        engine.save_16bit_model = partial(save_whole_weights, engine, mesh)
        engine._copy_recovery_script = lambda _: (
            None
        )  # `save` does it, where all ranks hear of a failure

    kind.__init__ = build_and_adopt
