"""The one place where we keep what we know of a model that is not ours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..communication.mesh import Mesh
from .shards import Sharded

_ATTRIBUTE = "tp_attention"  # on the model itself, so that it follows copies and pickles


class Access:
    """Reads and writes a TP rank's share of a tensor, which data parallelism may have cut again.

    This one knows FSDP2. An engine that keeps parameters elsewhere puts its own in the model's state.
    """

    def read(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def stored(self, tensor: Tensor) -> Tensor:
        """The elements that this process has at hand, without communication."""
        tensor = tensor.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def is_partitioned(self, tensor: Tensor) -> bool:
        """Whether a forward pass has to gather it from the other replicas."""
        return isinstance(tensor, DTensor)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return None if parameter.grad is None else self.read(parameter.grad)

    def write(self, tensor: Tensor, value: Tensor) -> None:
        if isinstance(tensor, DTensor):
            value = distribute_tensor(
                value, tensor.device_mesh, tensor.placements, src_data_rank=None
            )
        tensor.detach().copy_(value)

    def finish_writing(self) -> None:
        """Called once after a series of writes."""


class StructureCheck(Protocol):
    """Calling it follows or refuses what the user has changed in the model. Every rank of a replica must."""

    is_edited: bool  # whether any rank has a hook or a patch on a layer or a block

    @property
    def attentions(self) -> Sequence[nn.Module]: ...

    def __call__(self) -> None: ...


@dataclass(eq=False)
class ModelState:
    mesh: Mesh
    engine_access: Access | None = None  # set once DeepSpeed holds the parameters
    sequence_parallel: bool = False
    is_fully_sharded: bool = False  # by `data_parallel`
    refills_cache: bool = False  # as in its `Family`
    has_trained: bool = False
    structure: StructureCheck | None = None  # of a transformers model
    sharded_adapters: set[str] = field(default_factory=set)
    stored_with_adapter: set[str] = field(
        default_factory=set
    )  # the names in the adapter's file, which may be the base's
    original_modules: list[str] = field(
        default_factory=list
    )  # of a transformers model: their paths, in their order
    warned: set[str] = field(default_factory=set)  # what is said once


def own_state(module: nn.Module) -> ModelState | None:
    return vars(module).get(_ATTRIBUTE)


def attach_state(module: nn.Module, state: ModelState) -> None:
    vars(module)[_ATTRIBUTE] = state


def state_of(model: nn.Module) -> ModelState:
    """That of `model` or of the model that it wraps. One that has none yet gets one."""
    if (state := own_state(model) or _find(model)) is None:
        attach_state(model, state := ModelState(mesh_of(model)))
    return state


def mesh_of(model: nn.Module) -> Mesh:
    """The mesh that `model` is sharded or replicated over, or else one of a single rank."""
    for module in model.modules():
        holder = own_state(module) or module
        if isinstance(holder, ModelState | Sharded) and holder.mesh is not Sharded.mesh:
            return holder.mesh
    return Sharded.mesh


def access_to(model: nn.Module) -> Access:
    state = _find(model)
    return (state and state.engine_access) or Access()


def _find(model: nn.Module) -> ModelState | None:
    return next(filter(None, map(own_state, model.modules())), None)
