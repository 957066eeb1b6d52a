"""Add our behaviour to a module whose class is the model's own."""

from functools import cache
from typing import TypeVar, cast

from torch import nn

Mixin = TypeVar("Mixin", bound=nn.Module)


def mix_in(module: nn.Module, mixin: type[Mixin], beneath: bool = False) -> Mixin:
    """Make `module` an instance of `mixin` too, in place.

    The mixin's methods run first and may call those of the module's class. With `beneath` it is
    the other way round.
    """
    kind = type(module)
    if issubclass(mixin, kind):
        module.__class__ = mixin
    elif not isinstance(module, mixin):
        module.__class__ = _combined(kind, mixin, beneath)  # type: ignore[arg-type]
    return cast(Mixin, module)


@cache
def _combined(kind: type, mixin: type, beneath: bool) -> type:
    # The name stays, since transformers, PEFT and FSDP's policies find modules by it.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    bases = (kind, mixin) if beneath else (mixin, kind)
    return type(kind.__name__, bases, names)
