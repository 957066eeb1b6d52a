"""State dicts that refuse to be saved, since the file would look whole but hold one rank's part."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from torch import Tensor

from ...torch_private import ignoring_subclasses

_MAY_WRITE_SHARDS: ContextVar[bool] = ContextVar("tp_attention_may_write_shards", default=False)

# The methods by which writers of files get at a tensor's bytes.
_EXPORTS = {"untyped_storage", "storage", "data_ptr", "numpy", "__array__"}


def refuse_shards() -> NoReturn:
    raise ValueError(
        "a sharded model's state_dict() holds only this rank's shards, and so does its "
        "optimizer's. To save it, call `state = tpa.full_state_dict(model)` on every rank and "
        "write that on one, or use model.save_pretrained or "
        "tpa.save_checkpoint(folder, model, optimizer)"
    )


@contextmanager
def writing_shards() -> Iterator[None]:
    """Let state dicts hold plain tensors meanwhile, for a checkpoint with a file for each rank."""
    token = _MAY_WRITE_SHARDS.set(True)
    try:
        yield
    finally:
        _MAY_WRITE_SHARDS.reset(token)


def may_write_shards() -> bool:
    return _MAY_WRITE_SHARDS.get()


def as_plain(x: Tensor) -> Tensor:
    """Return a view of `x` that is a plain tensor."""
    with ignoring_subclasses():
        return x.as_subclass(Tensor)


class UnsavableShard(Tensor):
    """A shard in a state dict. It and its copies serve for anything but being written to a file."""

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        if function.__name__ in _EXPORTS:
            refuse_shards()
        with ignoring_subclasses():
            result = function(*args, **(kwargs or {}))
            if type(result) is not Tensor or any(result is arg for arg in args):
                return result
            # A new tensor in the shard's shape counts as a copy of it. Its norm, say, does not.
            is_copy = any(isinstance(arg, cls) and arg.shape == result.shape for arg in args)
            return result.as_subclass(cls) if is_copy else result

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"this rank's shard: {as_plain(self)}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse_shards()

    def __create_write_items__(self, *_: object) -> NoReturn:
        """Refuse `torch.distributed.checkpoint`, which calls this before it opens a file."""
        refuse_shards()


class UnsavableState(dict):
    """The "state" in the state dict of an optimizer of shards, which refuses to be pickled.

    Its tensors stay plain, because an optimizer that loads it may adopt them as they are.
    """

    def __deepcopy__(self, memo: dict) -> "UnsavableState":
        return UnsavableState(copy.deepcopy(dict(self), memo))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse_shards()


def holds_shards(value: object, depth: int = 4) -> bool:
    """Return whether a state dict with shards stands in the first `depth` levels of `value`."""
    if isinstance(value, UnsavableShard | UnsavableState):
        return True
    if depth <= 0 or not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(holds_shards(item, depth - 1) for item in items)
