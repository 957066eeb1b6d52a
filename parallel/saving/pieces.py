"""Describe uneven slices to `torch.distributed.checkpoint`, which takes plain tensors for replicas and keeps one."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from ..communication.group import Group
from ..communication.mesh import Mesh
from ..sharding.inventory import Entry, local_part


class TensorBox(NamedTuple):
    """A box within a whole tensor, or one in each of its equal `sections` along `dim`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    whole: tuple[int, ...]
    dim: int = 0
    sections: int = 1

    @classmethod
    def all_of(cls, tensor: Tensor) -> "TensorBox":
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def boxes(self) -> dict[torch.Size, Tensor]:
        """Views, by their offsets."""
        if self.sections == 1:
            return {torch.Size(self.offsets): self.tensor}
        boxes, offsets = {}, list(self.offsets)
        for box in self.tensor.chunk(self.sections, self.dim):
            boxes[torch.Size(offsets)] = box
            offsets[self.dim] += self.whole[self.dim] // self.sections
        return boxes

    @property
    def chunks(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, box.shape) for offsets, box in self.boxes.items()]


def piece_of(entry: Entry, mesh: Mesh, tensor: Tensor) -> TensorBox:
    """Where `tensor`, which is cut like `entry`, lies in the whole."""
    offsets = [0] * len(entry.shape)
    if entry.shard:
        offsets[entry.shard.dim] = entry.shard.own.start
    if is_partitioned(entry):
        offsets[0] += mesh.dp_cp.rank * -(-entry.tensor.shape[0] // mesh.dp_cp.size)
    dim, sections = (entry.shard.dim, entry.shard.sections) if entry.shard else (0, 1)
    return TensorBox(local_part(tensor), tuple(offsets), entry.shape, dim, sections)


def is_partitioned(entry: Entry) -> bool:
    """Whether FSDP2 has cut the TP rank's share again, into equal runs of rows."""
    return isinstance(entry.tensor, DTensor)


def share_shape(entry: Entry) -> tuple[int, ...]:
    return tuple(getattr(entry.tensor, "ds_shape", None) or local_part(entry.tensor).shape)


def write_pieces(pieces: dict[str, TensorBox], folder: Path, group: Group) -> None:
    """Each rank writes its own file. Of a piece that several hold, one writes it."""
    with _as_os_error(f"cannot write {folder}"):
        dcp.save(
            {},
            storage_writer=dcp.FileSystemWriter(
                folder, per_thread_copy_ahead=0
            ),  # or it pins a copy of every tensor
            planner=_Saver(pieces),
            process_group=group.process_group(torch.device("cpu")),
            no_dist=group.is_local,
        )


def read_pieces(pieces: dict[str, TensorBox], folder: Path) -> None:
    """Fill `pieces` from whichever saved ones overlap them. No communication."""
    with _as_os_error(f"{folder} is damaged"):
        dcp.load({}, storage_reader=_Reader(folder), planner=_Loader(pieces), no_dist=True)


def read_index(folder: Path) -> Metadata:
    """What a folder holds. torch stores that as a pickle, of which we accept its own few classes and nothing else."""
    with (folder / ".metadata").open("rb") as file:
        try:
            return _IndexUnpickler(file).load()
        except Exception as error:  # a bad pickle can raise anything
            raise ValueError(f"{file.name} is no checkpoint index: {error}") from None


def tensors_in(index: Metadata) -> dict[str, TensorStorageMetadata]:
    return {
        key: each
        for key, each in index.state_dict_metadata.items()
        if isinstance(each, TensorStorageMetadata)
    }


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return Path
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if name in _INDEX_CLASSES.get(module, "").split():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


_INDEX_CLASSES = {
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata TensorProperties "
        "_MEM_FORMAT_ENCODING"
    ),
}


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return read_index(Path(self.path))


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, pieces: dict[str, TensorBox]) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = pieces

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, piece in self.pieces.items():
            for chunk in (
                piece.chunks if piece.tensor.numel() or 0 in piece.whole else ()
            ):  # FSDP2 leaves some nothing
                data = TensorWriteData(
                    chunk, TensorProperties(piece.tensor.dtype), torch.Size(piece.whole)
                )
                items.append(
                    WriteItem(
                        MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data
                    )
                )
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return _box(self.pieces, write_item.index)


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: dict[str, TensorBox]) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = pieces

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        stored = tensors_in(self.metadata)
        wanted = [(key, piece) for key, piece in self.pieces.items() if piece.tensor.numel()]
        return LoadPlan(
            [
                i
                for key, p in wanted
                for i in create_read_items_for_chunk_list(key, stored[key], p.chunks)
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return _box(self.pieces, index)


def _box(pieces: dict[str, TensorBox], index: MetadataIndex) -> Tensor:
    return pieces[index.fqn].boxes[torch.Size(index.offset or ())]


@contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # no `Exception`, and a page of every rank's traceback
        rank, (cause, _) = min(error.failures.items())
        cause = (
            cause.__context__ or cause
        )  # torch.save hides a full disk behind an error of its own
        raise OSError(f"{what}: {type(cause).__name__}: {cause} (on rank {rank})") from None
