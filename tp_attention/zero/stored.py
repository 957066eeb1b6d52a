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
    """The checkpoint in the folder of one tag. Its files are mapped into memory, not loaded."""

    def __init__(self, folder: Path) -> None:
        require("deepspeed")  # the pickles name its classes
        saved = read_layout(folder)
        self.folder = folder
        self.checksums = saved.get("checksums", {})  # format 1 has none
        # The layout reads "TP 2 x DP 4 under ZeRO-3".
        self.tp_size, self.dp_size, self.stage = map(int, re.findall(r"\d+", saved["layout"]))
        self._opened: dict[str, dict[str, Any]] = {}

    def state(self, tp_rank: int = 0) -> dict[str, Any]:
        """Return what `load_checkpoint` reads on a TP rank, with the client's state among it."""
        prefix = "zero_pp_rank_0_" if self.stage == 3 else ""
        return self._open(f"{prefix}mp_rank_{tp_rank:02d}_model_states.pt")

    def are_tied(self, name: str, first_name: str) -> bool:
        """Whether `name` was another name of the parameter `first_name`."""
        state = self.state()
        if self.stage == 3:
            return name in state["shared_params"]
        weights = state["module"]
        return name in weights and weights[name].equal(weights[first_name])

    def whole(self, entry: Entry) -> Tensor:
        """Join a trained parameter. `entry` is of a model that is sharded over `tp_size` ranks."""
        if entry.shard is None:
            return self._shard(entry.name, tp_rank=0)
        return entry.shard.join([self._shard(entry.name, rank) for rank in range(self.tp_size)])

    def _shard(self, name: str, tp_rank: int) -> Tensor:
        if self.stage < 3:
            return self.state(tp_rank)["module"][name]

        # Under ZeRO-3 each replica lays its equal, padded partitions of all parameters end to end.
        start = 0
        for shapes in self.state(tp_rank)["param_shapes"]:  # one dict for each parameter group
            for stored_name, shape in shapes.items():
                elements = math.prod(shape)
                partition_size = (elements + self.dp_size - 1) // self.dp_size
                if stored_name == name:
                    padded = self._join_partitions(tp_rank, start, partition_size)
                    return padded[:elements].view(shape)
                start += partition_size
        raise KeyError(name)

    def _join_partitions(self, tp_rank: int, start: int, size: int) -> Tensor:
        partitions = [
            _span(self._master_weights(tp_rank, dp_rank), start, size)
            for dp_rank in range(self.dp_size)
        ]
        return torch.cat(partitions)

    def _master_weights(self, tp_rank: int, dp_rank: int) -> list[Tensor]:
        """Return one rank's float32 weights, as flat tensors."""
        name = f"zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt"
        if (self.folder / f"bf16_{name}").exists():
            name = f"bf16_{name}"
        weights = self._open(name)["optimizer_state_dict"]["fp32_flat_groups"]
        if (self.folder / "offloaded_tensors").exists():
            raise ValueError(
                f"{self.folder} was offloaded to NVMe; "
                "load it at its layout and call save_pretrained"
            )
        return weights

    def _open(self, name: str) -> dict[str, Any]:
        if name in self._opened:
            return self._opened[name]
        if name in self.checksums:
            check_files(self.folder, {name: self.checksums[name]})
        path = self.folder / name
        try:
            self._opened[name] = torch.load(path, "cpu", weights_only=False, mmap=True)
        except RuntimeError as error:  # only here does damage show if there is no checksum
            raise ValueError(f"{path} is damaged: {error}") from None
        return self._opened[name]


def _span(tensors: Sequence[Tensor], start: int, size: int) -> Tensor:
    """Return `size` elements from `start` on, as if the flat `tensors` were one."""
    parts = []
    for tensor in tensors:
        parts.append(tensor.detach()[max(0, start) : max(0, start + size)])
        start -= len(tensor)
    return torch.cat(parts)
