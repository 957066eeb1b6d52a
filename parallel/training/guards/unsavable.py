"""State dicts that refuse to be saved, since the file would look whole and lack the other ranks' shards."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

_MAY_WRITE_SHARDS: ContextVar[bool] = ContextVar("tp_attention_may_write_shards", default=False)
_EXPORTS = {
    "untyped_storage",
    "storage",
    "data_ptr",
    "numpy",
    "__array__",
}  # how files get at a tensor's bytes


def refuse_shards() -> NoReturn:
    raise ValueError(
        "a sharded model's state_dict() holds only this rank's shards, and so does its optimizer's. To save it, call "
        "`state = tpa.full_state_dict(model)` on every rank and write that on one, or use model.save_pretrained or "
        "tpa.save_checkpoint(folder, model, optimizer)"
    )


@contextmanager
def writing_shards() -> Iterator[None]:
    """For a checkpoint in which every rank has a file of its own. State dicts made meanwhile hold plain tensors."""
    token = _MAY_WRITE_SHARDS.set(True)
    try:
        yield
    finally:
        _MAY_WRITE_SHARDS.reset(token)


def may_write_shards() -> bool:
    return _MAY_WRITE_SHARDS.get()


def plain(x: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return x.as_subclass(Tensor)


class UnsavableShard(Tensor):
    """A shard in a state dict. It and its copies serve for anything but being written to a file."""

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        if function.__name__ in _EXPORTS:
            refuse_shards()
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if type(result) is not Tensor or any(result is each for each in args):
                return result
            is_copy = any(isinstance(each, cls) and each.shape == result.shape for each in args)
            return result.as_subclass(cls) if is_copy else result

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"this rank's shard: {plain(self)}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse_shards()

    def __create_write_items__(self, *_: object) -> NoReturn:
        """`torch.distributed.checkpoint` asks this while it plans, before it opens a file."""
        refuse_shards()


class UnsavableState(dict):
    """The same for the "state" in an optimizer's state dict, whose tensors an optimizer may adopt as they are."""

    def __deepcopy__(self, memo: dict) -> "UnsavableState":
        return UnsavableState(copy.deepcopy(dict(self), memo))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse_shards()


def holds_shards(value: Any, depth: int = 4) -> bool:
    """Whether a state dict with shards stands in the first few levels of `value`."""
    if isinstance(value, UnsavableShard | UnsavableState):
        return True
    items = value.values() if isinstance(value, dict) else value
    return (
        depth > 0
        and isinstance(value, dict | list | tuple)
        and any(holds_shards(x, depth - 1) for x in items)
    )
