"""Import the dependencies that come with an extra, and check that they have the names we use."""

import sys
from importlib import import_module
from types import ModuleType


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import `module`, or raise an ImportError that says which extra installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        extra = extra or module
        raise ImportError(
            f"{error}; install tp-attention's {extra} extra: pip install '.[{extra}]'"
        ) from None


def require_names(owner: object, *names: str) -> None:
    """Check that a library's module, class or instance has each of `names`.

    Call it wherever we override, replace or set a private name. Python would let us do that to a
    name that has gone, and the library would then silently run without our change.

    Raises:
        ImportError: If a name is missing. The message gives the library, its version and the name.
    """
    for name in names:
        if not hasattr(owner, name):
            library, owner_name = _origin(owner)
            version = getattr(sys.modules.get(library), "__version__", "(of unknown version)")
            raise ImportError(
                f"{library} {version} has no {owner_name}.{name}, which tp-attention relies on; "
                f"upgrade tp-attention, or install a release of {library} that it supports"
            )


def _origin(owner: object) -> tuple[str, str]:
    """Return the library that `owner` comes from, and the name that `owner` has there."""
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0], owner.__name__
    own_class = owner if isinstance(owner, type) else type(owner)
    # Skip our subclasses of the library's class, and those in the user's script.
    for base in own_class.__mro__:
        library = base.__module__.partition(".")[0]
        if library != "tp_attention" and hasattr(sys.modules.get(library), "__version__"):
            return library, base.__name__
    return own_class.__module__.partition(".")[0], own_class.__name__
