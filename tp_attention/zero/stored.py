"""Read a DeepSpeed checkpoint without an engine, and without its ranks."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..optional import require
from ..parallel.saving.checksums import check_files
from ..parallel.sharding.inventory import Entry
from .checkpoint import read_layout


class StoredEngine:
    """The folder of one tag. Its files are mapped, not loaded."""

    def __init__(self, folder: Path) -> None:
        require("deepspeed")  # the pickles name its classes
        saved = read_layout(folder)
        self.folder, self.checksums = folder, saved.get("checksums", {})
        self.tp_size, self.dp_size, self.stage = map(int, re.findall(r"\d+", saved["layout"]))
        self._opened: dict[str, dict[str, Any]] = {}

    def state(self, tp_rank: int = 0) -> dict[str, Any]:
        """What `load_checkpoint` would read, with the client's state among it."""
        return self._open(
            "zero_pp_rank_0_" * (self.stage == 3) + f"mp_rank_{tp_rank:02d}_model_states.pt"
        )

    def are_tied(self, name: str, first_name: str) -> bool:
        state = self.state()
        if self.stage == 3:
            return name in state["shared_params"]
        return name in state["module"] and state["module"][name].equal(state["module"][first_name])

    def whole(self, entry: Entry) -> Tensor:
        """A parameter that trains, of a model that is cut for `tp_size` ranks."""
        if entry.shard is None:
            return self._share(entry.name, 0)
        slices = entry.shard.slices
        owners = [rank for rank, own in enumerate(slices) if slices.index(own) == rank]
        return entry.shard.join([self._share(entry.name, rank) for rank in owners])

    def _share(self, name: str, tp_rank: int) -> Tensor:
        if self.stage < 3:
            return self.state(tp_rank)["module"][name]
        start = 0  # each replica lays its equal, padded parts of all parameters end to end
        for key, shape in (
            item for group in self.state(tp_rank)["param_shapes"] for item in group.items()
        ):
            size = -(-math.prod(shape) // self.dp_size)
            if key == name:
                parts = [
                    _span(self._masters(tp_rank, replica), start, size)
                    for replica in range(self.dp_size)
                ]
                return torch.cat(parts)[: math.prod(shape)].view(shape)
            start += size
        raise KeyError(name)

    def _masters(self, tp_rank: int, dp_rank: int) -> list[Tensor]:
        name = f"zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt"
        state = self._open(f"bf16_{name}" if (self.folder / f"bf16_{name}").exists() else name)
        masters = state["optimizer_state_dict"]["fp32_flat_groups"]
        if (self.folder / "offloaded_tensors").exists():
            raise ValueError(
                f"{self.folder} was offloaded to NVMe; load it at its layout and call save_pretrained"
            )
        return masters

    def _open(self, name: str) -> dict[str, Any]:
        if name not in self._opened:
            check_files(self.folder, {name: self.checksums[name]} if name in self.checksums else {})
            try:
                self._opened[name] = torch.load(
                    self.folder / name, "cpu", weights_only=False, mmap=True
                )
            except RuntimeError as error:  # format 1 has no checksums
                raise ValueError(f"{self.folder / name} is damaged: {error}") from None
        return self._opened[name]


def _span(tensors: Sequence[Tensor], start: int, size: int) -> Tensor:
    """`size` elements from `start` on, as if `tensors` were one."""
    parts = []
    for tensor in tensors:
        parts.append(tensor.detach()[max(0, start) : max(0, start + size)])
        start -= len(tensor)
    return torch.cat(parts)
