"""Dependencies that come with an extra."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str | None = None) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        extra = extra or module
        raise ImportError(
            f"{error}; install tp-attention's {extra} extra: pip install '.[{extra}]'"
        ) from None
