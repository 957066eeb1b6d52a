"""Write and read the ranks' uneven shares of tensors with `torch.distributed.checkpoint`.

Left to itself, that would take plain tensors for replicas and keep one rank's. So our own planners
tell it where each share lies in its whole tensor.
"""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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

from ..communication.collectives import ceil_div
from ..communication.group import Group
from ..communication.mesh import Mesh
from ..sharding.inventory import Entry, local_part

INDEX = ".metadata"  # The file in which torch lists what a folder of shards holds.
StoredTensors = dict[str, TensorStorageMetadata]  # Each stored tensor's shape and dtype, by key.

# All that the index may ask for, beside paths, `torch.Size` and dtypes. The names are in users'
# files, and so stay whatever torch calls them later.
_INDEX_CLASSES = {
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True, eq=False)
class TensorBox:
    """A tensor, and the boxes that it fills within a whole tensor.

    Attributes:
        tensor: The values.
        whole_shape: The shape of the whole.
        views: The tensor's part in each box, by where that box begins in the whole.
    """

    tensor: Tensor
    whole_shape: tuple[int, ...]
    views: dict[torch.Size, Tensor]

    @classmethod
    def all_of(cls, tensor: Tensor) -> "TensorBox":
        """Return the box of a tensor that is whole."""
        return cls(tensor, tuple(tensor.shape), {torch.Size([0] * tensor.ndim): tensor})

    @property
    def chunks(self) -> list[ChunkStorageMetadata]:
        """The places of the `views`, in torch's terms."""
        return [ChunkStorageMetadata(offsets, view.shape) for offsets, view in self.views.items()]


def box_of(entry: Entry, mesh: Mesh, tensor: Tensor) -> TensorBox:
    """Return the boxes of `tensor`, which is sharded and partitioned like `entry`."""
    tensor = local_part(tensor)
    offsets = [0] * len(entry.shape)  # of `tensor` within the TP rank's share
    if is_partitioned(entry):
        rows_per_replica = ceil_div(entry.tensor.shape[0], mesh.dp_cp.size)
        offsets[0] = mesh.dp_cp.rank * rows_per_replica
    if entry.shard is None:
        return TensorBox(tensor, entry.shape, {torch.Size(offsets): tensor})

    dim = entry.shard.dim
    views = {}
    start = -offsets[dim]  # where the next range begins in `tensor`, which may lack some of it
    for own in entry.shard.ranges:
        first = max(start, 0)
        stop = min(start + len(own), tensor.shape[dim])
        if first < stop:
            offsets[dim] = own.start + first - start
            views[torch.Size(offsets)] = tensor.narrow(dim, first, stop - first)
        start += len(own)
    return TensorBox(tensor, entry.shape, views)


def is_partitioned(entry: Entry) -> bool:
    """Return whether FSDP2 has partitioned the TP rank's share, into equal runs of rows."""
    return isinstance(entry.tensor, DTensor)


def share_shape(entry: Entry) -> tuple[int, ...]:
    """Return the shape of what this process writes and reads of an entry."""
    zero3_shape = getattr(entry.tensor, "ds_shape", None)  # ZeRO-3 empties the tensor itself.
    return tuple(zero3_shape or local_part(entry.tensor).shape)


def write_boxes(boxes: dict[str, TensorBox], folder: Path, group: Group) -> None:
    """Write each rank's `boxes` into a file of its own. Every rank must call it.

    If several ranks hold the same box, only one writes it.
    """
    with _as_os_error(f"cannot write {folder}"):
        dcp.save(
            {},
            # Copying ahead would pin a host copy of every tensor.
            storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
            planner=_Saver(boxes),
            process_group=group.process_group(torch.device("cpu")),
            no_dist=group.is_local,
        )


def read_boxes(boxes: dict[str, TensorBox], folder: Path) -> None:
    """Fill `boxes` from whichever stored boxes overlap them. It needs no other rank."""
    with _as_os_error(f"{folder} is damaged"):
        dcp.load({}, storage_reader=_Reader(folder), planner=_Loader(boxes), no_dist=True)


def read_index(folder: Path) -> Metadata:
    """Read what a folder of shards holds.

    torch stores that as a pickle, of which we accept its own few classes and nothing else.
    """
    with (folder / INDEX).open("rb") as file:
        try:
            return _IndexUnpickler(file).load()
        except Exception as error:  # A bad pickle can raise anything.
            raise ValueError(f"{file.name} is no checkpoint index: {error}") from None


def tensors_in(index: Metadata) -> StoredTensors:
    return {
        key: item
        for key, item in index.state_dict_metadata.items()
        if isinstance(item, TensorStorageMetadata)
    }


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return Path
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if name in _INDEX_CLASSES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return read_index(Path(self.path))


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, boxes: dict[str, TensorBox]) -> None:
        super().__init__(flatten_state_dict=False)
        self.boxes = boxes

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, box in self.boxes.items():
            # FSDP2 leaves some ranks nothing of a tensor. One that is empty as a whole is written.
            if box.tensor.numel() == 0 and 0 not in box.whole_shape:
                continue
            for chunk in box.chunks:
                properties = TensorProperties(box.tensor.dtype)
                data = TensorWriteData(chunk, properties, torch.Size(box.whole_shape))
                index = MetadataIndex(key, chunk.offsets)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return _view_at(self.boxes, write_item.index)


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, boxes: dict[str, TensorBox]) -> None:
        super().__init__(flatten_state_dict=False)
        self.boxes = boxes

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        stored = tensors_in(self.metadata)
        items = []
        for key, box in self.boxes.items():
            if box.tensor.numel() > 0:
                items += create_read_items_for_chunk_list(key, stored[key], box.chunks)
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return _view_at(self.boxes, index)


def _view_at(boxes: dict[str, TensorBox], index: MetadataIndex) -> Tensor:
    return boxes[index.fqn].views[torch.Size(index.offset or ())]


@contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    """Turn torch's error into a short OSError that begins with `what`.

    torch's is no `Exception`, and its message is a page with every rank's traceback.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        rank = min(error.failures)
        failure, _ = error.failures[rank]
        cause = failure.__context__ or failure  # torch.save hides a full disk behind its own error.
        raise OSError(f"{what}: {type(cause).__name__}: {cause} (on rank {rank})") from None
