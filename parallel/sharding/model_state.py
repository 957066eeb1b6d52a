"""The one place where we keep what we know of a model whose class is not ours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..communication.mesh import Mesh
from .shards import Sharded

_ATTRIBUTE = "tp_attention"  # it stands on the model itself, so that it follows copies and pickles


class Access:
    """Reads and writes a TP rank's shard of a tensor, which data parallelism may have partitioned.

    This class knows FSDP2. An engine that keeps the parameters elsewhere puts a subclass in the
    model's state.
    """

    def read(self, tensor: Tensor) -> Tensor:
        """Return the TP rank's whole shard. The other replicas may have to call it too."""
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            return tensor.full_tensor()
        return tensor

    def stored(self, tensor: Tensor) -> Tensor:
        """Return the elements that this process has at hand, without communication."""
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            return tensor.to_local()
        return tensor

    def is_partitioned(self, tensor: Tensor) -> bool:
        """Whether a forward pass has to gather the tensor from the other replicas."""
        return isinstance(tensor, DTensor)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Return the gradient of the TP rank's whole shard, if it has one."""
        if parameter.grad is None:
            return None
        return self.read(parameter.grad)

    def write(self, tensor: Tensor, value: Tensor) -> None:
        """Overwrite the TP rank's shard. Every replica passes the same `value`."""
        if isinstance(tensor, DTensor):
            value = distribute_tensor(
                value, tensor.device_mesh, tensor.placements, src_data_rank=None
            )
        tensor.detach().copy_(value)

    def finish_writing(self) -> None:
        """Callers call this once after a series of writes."""


class StructureCheck(Protocol):
    """Follows or refuses what the user has changed in a sharded transformers model."""

    is_edited: bool  # whether any rank has a hook or a patch on a layer or a block

    @property
    def attentions(self) -> Sequence[nn.Module]:
        """The attention modules in the order of their layers, as of the last call."""

    @property
    def recurrences(self) -> Sequence[nn.Module]:
        """The layers with a recurrent state."""

    def __call__(self) -> None:
        """Look at the model. Every rank of a replica must call it."""


@dataclass(eq=False)
class ModelState:
    """What sharding, and whatever came after it, has done to one model."""

    mesh: Mesh
    sequence_parallel: bool = False
    engine_access: Access | None = None  # set once DeepSpeed holds the parameters
    is_fully_sharded: bool = False  # whether `data_parallel` has applied FSDP2
    has_trained: bool = False
    warned: set[str] = field(default_factory=set)  # the warnings that are given only once

    # Of a transformers model:
    structure: StructureCheck | None = None
    refills_cache: bool = False  # as in its `Family`
    text_model: str | None = None  # in a multimodal model, the name of the decoder in its base
    original_modules: list[str] = field(default_factory=list)  # their paths before sharding
    sharded_adapters: set[str] = field(default_factory=set)
    # The names in a loaded adapter's file, which may include weights of the base model.
    stored_with_adapter: set[str] = field(default_factory=set)


def name_in_text_model(state: ModelState, name: str) -> str | None:
    """Return a weight's name in a multimodal model's text model alone. A tower's has none."""
    if state.text_model is None or "lm_head." in name:
        return name
    if f".{state.text_model}." in f".{name}":
        return f".{name}".replace(f".{state.text_model}.", ".", 1)[1:]
    return None


def own_state(module: nn.Module) -> ModelState | None:
    """Return the state that is attached to this very module."""
    return vars(module).get(_ATTRIBUTE)


def attach_state(module: nn.Module, state: ModelState) -> None:
    vars(module)[_ATTRIBUTE] = state


def state_of(model: nn.Module) -> ModelState:
    """Return the state of `model`, or of the model that it wraps. One that has none gets one."""
    state = own_state(model) or _first_state_in(model)
    if state is None:
        state = ModelState(mesh_of(model))
        attach_state(model, state)
    return state


def mesh_of(model: nn.Module) -> Mesh:
    """Return the mesh that `model` is sharded or replicated over, or else one of a single rank."""
    single_rank = Sharded.mesh
    for module in model.modules():
        holder = own_state(module) or module
        if isinstance(holder, ModelState | Sharded) and holder.mesh is not single_rank:
            return holder.mesh
    return single_rank


def access_to(model: nn.Module) -> Access:
    """Return the means to read and write the model's parameters, wherever they are kept."""
    state = _first_state_in(model)
    if state is None or state.engine_access is None:
        return Access()
    return state.engine_access


def _first_state_in(model: nn.Module) -> ModelState | None:
    for module in model.modules():
        state = own_state(module)
        if state is not None:
            return state
    return None
