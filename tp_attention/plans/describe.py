"""`describe`: a table of what each rank holds."""

import math
import re
from dataclasses import dataclass, field

from torch import nn

from ..parallel.sharding.inventory import Entry, entries
from ..parallel.sharding.model_state import mesh_of
from ..tables import readable, table

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


@dataclass
class _Row:
    """Tensors whose names differ only in a layer's number, and that are sharded alike."""

    first: Entry
    names: list[str] = field(default_factory=list)


def describe(model: nn.Module) -> str:
    """Return a table of what each TP rank holds of a model, and what stays whole.

    Any rank may call it alone, and all get the same text. Repeated layers share a row. The sizes
    are those before FSDP2 or ZeRO partitions a rank's share further.

    Args:
        model: A model, sharded or not. It may be wrapped by `data_parallel`, PEFT or DeepSpeed.

    Returns:
        A row for each weight, with its whole shape, each rank's shape and bytes, and the totals.
    """
    ranks = range(mesh_of(model).tp_size)
    weights = entries(model, ties=False)
    lines = [["weight", "count", "whole shape", *(f"rank {rank}" for rank in ranks)]]
    for row in _rows(weights):
        name = row.names[0] if len(row.names) == 1 else _pattern(row.names)
        shares = [_share(row, rank) for rank in ranks]
        lines.append([name, str(len(row.names)), _shape(row.first.shape), *shares])

    cut = [entry for entry in weights if _is_cut(entry)]
    whole = [entry for entry in weights if not _is_cut(entry)]
    for title, part in (("sharded", cut), ("whole on each rank", whole), ("total", weights)):
        size = sum(math.prod(entry.shape) * entry.tensor.itemsize for entry in part)
        by_rank = [readable(sum(entry.nbytes_on(rank) for entry in part)) for rank in ranks]
        lines.append([title, str(len(part)), readable(size), *by_rank])
    return table(lines)


def _rows(weights: list[Entry]) -> list[_Row]:
    rows: dict[object, _Row] = {}
    for entry in weights:
        kind = (_LAYER_NUMBER.sub("*", entry.name), entry.shape, entry.shard, entry.tensor.dtype)
        rows.setdefault(kind, _Row(entry)).names.append(entry.name)
    return list(rows.values())


def _pattern(names: list[str]) -> str:
    """Return the names as one, with `*` for each part in which they differ."""
    steps = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(step[0] if len(set(step)) == 1 else "*" for step in steps)


def _share(row: _Row, rank: int) -> str:
    size = readable(row.first.nbytes_on(rank) * len(row.names))
    if row.first.shard is None or row.first.shard.is_whole:
        return f"whole, {size}"
    return f"{_shape(row.first.shard.shape_of(rank))}, {size}"


def _is_cut(entry: Entry) -> bool:
    return entry.shard is not None and not entry.shard.is_whole


def _shape(shape: tuple[int, ...]) -> str:
    return "×".join(str(size) for size in shape) or "scalar"
