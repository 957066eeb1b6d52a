"""Refuse a forward pass for which the ranks of a replica have different inputs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...communication.agreement import agree
from ...communication.group import Group
from ...communication.mesh import Mesh

_SAME_BATCH = "All ranks of a replica need the same batch, so pick data and seeds by mesh.dp_rank"
_SAMPLED_FLOATS = 1 << 10  # of a tensor. Another batch changes them all
_SAMPLED_IDS = 1 << 20  # here a single one may differ
_ROUNDING = 1e-2  # of a sample's norm: two GPUs need not compute the same bits from the same batch


@dataclass
class InputWatch:
    """Decides when a layer in a model of the user's own compares its inputs.

    We cannot see where such a model's `forward` begins. But the first layer to be called a second time begins a new
    pass, and the inputs of the later layers follow from that one's.
    """

    last_pass: int | None = None
    begins_passes: bool = False
    has_trained: bool = False

    def is_due(self, mesh: Mesh) -> bool:
        """Call it once for each call of the layer."""
        is_first_call = self.last_pass is None
        if self.last_pass == mesh.passes:
            self.begins_passes = True
        if self.begins_passes:
            mesh.passes += 1
        self.last_pass = mesh.passes
        return is_first_call or self.begins_passes or mesh.check


def compare_inputs(
    mesh: Mesh, group: Group, occasion: str, inputs: Mapping[str, object], advice: str = _SAME_BATCH
) -> None:
    """Raise on every rank of `group` unless all have the same `inputs`. Every one of them must call it.

    A GPU's decode step must not wait for the host, and a graph cannot. There the device itself stops the run.
    """
    tensors = [x for x in inputs.values() if isinstance(x, Tensor)]
    if group.is_local or any(x.is_meta for x in tensors):
        return
    if torch.compiler.is_compiling() or (tensors and not mesh.check and must_not_wait(tensors[0])):
        _compare_on_device(group, tensors, f"ranks disagree on {occasion}. {advice}")
    elif mesh.check:
        agree(group, occasion, inputs, advice)
    elif not group.is_same_everywhere(_checksum(inputs)):
        _refuse_unless_rounding(group, occasion, inputs, advice)


def is_decode_step(x: object) -> bool:
    """Whether `x`, ids or hidden states, has one token a row and no gradient is wanted."""
    return isinstance(x, Tensor) and x.ndim > 1 and x.shape[1] == 1 and not torch.is_grad_enabled()


def must_not_wait(x: Tensor) -> bool:
    """Whether the pass whose input is `x` may read nothing back to the host."""
    return x.is_cuda and (is_decode_step(x) or torch.cuda.is_current_stream_capturing())


def _sample(x: Tensor) -> Tensor:
    most = _SAMPLED_FLOATS if x.is_floating_point() else _SAMPLED_IDS
    values = x.detach().reshape(-1)
    if x.numel() <= most:
        return values
    return values[
        :: x.numel() // most // 2 * 2 + 1
    ]  # an odd step meets all columns of a width that is a power of two


def _description(value: object) -> object:
    return (value.dtype, *value.shape) if isinstance(value, Tensor) else value


def _checksum(inputs: Mapping[str, object]) -> int:
    checksum = zlib.crc32(repr([_description(value) for value in inputs.values()]).encode())
    for x in {id(x): x for x in inputs.values() if isinstance(x, Tensor)}.values():
        sample = _sample(x)
        sample = sample.float() if sample.dtype == torch.bfloat16 else sample  # which numpy lacks
        checksum = zlib.crc32(sample.numpy(force=True).tobytes(), checksum)
    return checksum


def _projection(x: Tensor) -> Tensor:
    """(2,): a weighted sum of the values, and by how much rounding may change it."""
    values = _sample(x).double().nan_to_num(0, 1, -1)
    weights = torch.arange(1, len(values) + 1, device=x.device, dtype=torch.float64).sin()
    tolerance = _ROUNDING if x.is_floating_point() else 1e-10
    return torch.stack([(values * weights).sum(), tolerance * values.norm()])


def _are_close(projections: Tensor) -> Tensor:
    """Whether the ranks' `projections`, (ranks, ..., 2), differ by no more than rounding."""
    sums, allowed = projections.unbind(-1)
    return ((sums - sums[0]).abs() <= allowed[0]).all()


def _compare_on_device(group: Group, tensors: list[Tensor], message: str) -> None:
    if tensors:
        own = torch.stack([_projection(x) for x in tensors if x.device == tensors[0].device])
        torch._assert_async(_are_close(group.all_gather(own)), message)


def _refuse_unless_rounding(
    group: Group, occasion: str, inputs: Mapping[str, object], advice: str
) -> None:
    floats = {
        name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()
    }
    agree(
        group, occasion, {**inputs, **{name: _description(x) for name, x in floats.items()}}, advice
    )
    for name, x in floats.items():
        if not _are_close(group.all_gather(_projection(x).cpu())):
            agree(group, occasion, {name: x}, advice)
