"""Refuse a forward pass for which the ranks of a replica have different inputs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...communication.agreement import agree
from ...communication.group import Group
from ...communication.mesh import Mesh
from ...torch_private import assert_on_device

_SAME_BATCH = "All ranks of a replica need the same batch, so pick data and seeds by mesh.dp_rank"

# How many values of a tensor are compared. Another batch changes all floats, but perhaps only a
# single id.
_SAMPLED_FLOATS = 1 << 10
_SAMPLED_IDS = 1 << 20

# As a share of a sample's norm. Two GPUs need not compute the same bits from the same batch.
_FLOAT_TOLERANCE = 1e-2
_ID_TOLERANCE = 1e-10


@dataclass
class InputWatch:
    """Decides when a layer in a model of the user's own compares its inputs.

    We cannot see where such a model's `forward` begins. But the first layer to be called a second
    time begins a new pass, and the inputs of the later layers follow from that one's.

    Attributes:
        last_pass: The mesh's count of passes when the layer was last called.
        begins_passes: Whether the layer has turned out to be the first of a pass.
        has_trained: Whether it has been called in training.
    """

    last_pass: int | None = None
    begins_passes: bool = False
    has_trained: bool = False

    def is_due(self, mesh: Mesh) -> bool:
        """Count one call of the layer, and return whether that call must compare its inputs."""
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
    """Raise on every rank of `group` unless all have the same `inputs`. Every rank must call it.

    As a rule the ranks exchange one checksum, and look closer only if that differs. With
    `mesh.check` they compare every value. A GPU's decode step must not wait for the host, and a
    graph cannot, so there the device itself stops the run.
    """
    tensors = [x for x in inputs.values() if isinstance(x, Tensor)]
    if group.is_local or any(x.is_meta for x in tensors):
        return
    stays_on_device = torch.compiler.is_compiling() or (
        len(tensors) > 0 and not mesh.check and must_not_wait(tensors[0])
    )
    if stays_on_device:
        _compare_on_device(group, tensors, f"ranks disagree on {occasion}. {advice}")
    elif mesh.check:
        agree(group, occasion, inputs, advice)
    elif not group.is_same_everywhere(_checksum(inputs)):
        _refuse_unless_rounding(group, occasion, inputs, advice)


def is_decode_step(x: object) -> bool:
    """Return whether `x`, ids or hidden states, has one token a row and no gradient is wanted."""
    return isinstance(x, Tensor) and x.ndim > 1 and x.shape[1] == 1 and not torch.is_grad_enabled()


def must_not_wait(x: Tensor) -> bool:
    """Return whether the pass whose input is `x` may read nothing back to the host."""
    return x.is_cuda and (is_decode_step(x) or torch.cuda.is_current_stream_capturing())


def _sample(x: Tensor) -> Tensor:
    """Return evenly spaced values of `x`, or all of a small one, as a vector."""
    wanted = _SAMPLED_FLOATS if x.is_floating_point() else _SAMPLED_IDS
    values = x.detach().reshape(-1)
    if x.numel() <= wanted:
        return values
    # An odd step meets all columns of a width that is a power of two.
    odd_step = x.numel() // wanted // 2 * 2 + 1
    return values[::odd_step]


def _description(value: object) -> object:
    """Return a tensor's dtype and shape, or any other value as it is."""
    return (value.dtype, *value.shape) if isinstance(value, Tensor) else value


def _checksum(inputs: Mapping[str, object]) -> int:
    descriptions = [_description(value) for value in inputs.values()]
    checksum = zlib.crc32(repr(descriptions).encode())
    distinct_tensors = {id(x): x for x in inputs.values() if isinstance(x, Tensor)}
    for x in distinct_tensors.values():
        sample = _sample(x)
        if sample.dtype == torch.bfloat16:  # numpy lacks it.
            sample = sample.float()
        checksum = zlib.crc32(sample.numpy(force=True).tobytes(), checksum)
    return checksum


def _sketch(x: Tensor) -> Tensor:
    """Return two numbers: a weighted sum of the values, and by how much rounding may change it."""
    values = _sample(x).double().nan_to_num(nan=0, posinf=1, neginf=-1)
    weights = torch.arange(1, len(values) + 1, device=x.device, dtype=torch.float64).sin()
    tolerance = _FLOAT_TOLERANCE if x.is_floating_point() else _ID_TOLERANCE
    return torch.stack([(values * weights).sum(), tolerance * values.norm()])


def _are_close(sketches: Tensor) -> Tensor:
    """Return whether the ranks' `sketches`, (ranks, ..., 2), differ by no more than rounding."""
    sums, tolerances = sketches.unbind(-1)
    return ((sums - sums[0]).abs() <= tolerances[0]).all()


def _compare_on_device(group: Group, tensors: list[Tensor], message: str) -> None:
    if tensors:
        sketches = torch.stack([_sketch(x) for x in tensors if x.device == tensors[0].device])
        assert_on_device(_are_close(group.all_gather(sketches)), message)


def _refuse_unless_rounding(
    group: Group, occasion: str, inputs: Mapping[str, object], advice: str
) -> None:
    """After the checksums differed, name the input that did, unless floats only round apart."""
    floats = {
        name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()
    }
    must_be_equal = dict(inputs) | {name: _description(x) for name, x in floats.items()}
    agree(group, occasion, must_be_equal, advice)
    for name, x in floats.items():
        if not _are_close(group.all_gather(_sketch(x).cpu())):
            agree(group, occasion, {name: x}, advice)
