"""Run an example through a whole copy of a model and through a sharded one, and compare."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ..apply import each_role
from ..in_place.blocks import paths_on_shares
from ..parts import find, joined
from ..roles import BlockRole, Role
from .causes import Causes
from .copies import light_copy, telling_copy
from .measures import TOLERANCE, GradientErrors, isolated, relative_error, reseed
from .trace import Example, Trace

# Rounding tips a few inputs of a ReLU over zero, which moves a gradient by up to a few thousandths.
# A term that is missing from one moves it by tens of percent.
GRADIENT_TOLERANCE = 1e-2
_JITTERS = (0.0, 1e-3)  # rounding can also tip a router's choice, but not for other weights again
_ROUNDINGS = 16  # that a model which runs only in 16 bits may be off by

ShardModel = Callable[[nn.Module, Mesh], object]  # shards a copy of the model in place


class ExampleError(ValueError):
    """The example does not run on the whole model, or does not reach all that the plan shards."""


@dataclass
class _Failure:
    reason: str
    kind: type[ValueError] = ValueError
    may_be_rounding: bool = False


def prove(
    model: nn.Module, roles: Mapping[str, Role], example: Example, shard: ShardModel, mesh: Mesh
) -> None:
    """Raise a ValueError on every rank unless sharding keeps the model's results.

    It changes nothing. Every rank must call it.

    Args:
        model: A whole model.
        roles: Its resolved plan, which has passed its checks.
        example: The input.
        shard: Applies that plan to a copy of the model.
        mesh: The ranks to shard over.
    """
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("an example cannot run on the meta device; give the model weights first")
    device = next(model.parameters()).device
    for jitter in _JITTERS:
        with isolated(0, device), _full_precision():
            failure = _Attempt(model, roles, example, shard, mesh).run(jitter)
        if failure is None:
            return
        if not failure.may_be_rounding:
            break
    assert failure is not None
    raise failure.kind(failure.reason)


class _Attempt:
    def __init__(
        self,
        model: nn.Module,
        roles: Mapping[str, Role],
        example: Example,
        shard: ShardModel,
        mesh: Mesh,
    ) -> None:
        self.model = model
        self.example = example
        self.shard = shard
        self.mesh = mesh
        self.device = next(model.parameters()).device
        self.causes = Causes(model, roles)
        self.dtype: torch.dtype | None = torch.float32
        self.projections: list[str] = []
        self.on_shares: set[str] = set()
        for path, role in each_role(roles):
            if isinstance(role, BlockRole):
                names = paths_on_shares(find(model, path), role)
                self.on_shares.update(joined(path, name) for name in names)
                self.projections += [joined(path, name) for name in role.projections]

    def run(self, jitter: float) -> _Failure | None:
        """Return the first way in which the sharded copy fails. All ranks return the same."""
        failure = None
        try:
            unused, whole, expected = self._run_whole(jitter)
        except ExampleError as error:
            failure = _Failure(str(error), ExampleError)
        else:
            failure = self._rehearse(unused)
        failure = self._first_of_any_rank(failure)
        if failure is not None or self.mesh.cp_tp.is_local:
            return failure

        sharded = unused
        self.shard(sharded, self.mesh)
        for path, module in sharded.named_modules():
            if isinstance(module, Block):  # one of ours, whose parts give shares and terms
                self.on_shares.update(joined(path, name) for name, _ in module.named_modules())
                self.on_shares.discard(path)
        actual = self._trace(sharded)
        actual.backward()
        failure = self._first_of_any_rank(self._compare_outputs(actual, expected))
        if failure is not None:
            return failure
        return self._first_of_any_rank(self._compare_gradients(sharded, actual, whole, expected))

    def _run_whole(self, jitter: float) -> tuple[nn.Module, nn.Module, Trace]:
        """Run forward in float32, or else in the model's own dtypes, which some kernels need.

        Returns:
            A copy that has not run, since a pass may change a model; one that has; and its trace.
        """
        for dtype in (torch.float32, None):
            self.dtype = dtype
            try:
                unused = telling_copy(self.model, dtype, jitter)
                whole = light_copy(unused)
                trace = self._trace(whole)
                break
            except Exception as error:  # the model's code can raise anything
                if dtype is None:
                    raise ExampleError(
                        f"the example does not run on a copy of the whole model: {error!r}"
                    ) from error
        for path in self.projections:
            if not trace.calls[path]:
                raise ExampleError(
                    f"the example never calls {path}, so it cannot show that sharding it is right"
                )
        return unused, whole, trace

    def _rehearse(self, whole: nn.Module) -> _Failure | None:
        """Run a rank's share without communication, so that an error leaves no rank waiting."""
        mesh = self.mesh
        silent_mesh = Mesh(mesh.tp_size, rank=mesh.cp_tp.rank, cp_size=mesh.cp_size)
        sharded = light_copy(whole)
        try:
            self.shard(sharded, silent_mesh)
        except ValueError as error:
            return _Failure(str(error))
        try:
            self._trace(sharded).backward()
        except Exception as error:
            return _Failure(self.causes.of_error(error, sharded))
        return None

    def _trace(self, model: nn.Module) -> Trace:
        reseed(0, self.device)  # its `forward` may draw random numbers
        return Trace(model, self.example, self.dtype, skipped=self.on_shares)

    def _compare_outputs(self, actual: Trace, expected: Trace) -> _Failure | None:
        for output, sample in expected.samples.items():
            found = actual.samples.get(output)
            if found is None or found.shape != sample.shape:
                if output.path:  # a module may hand on a share, as T5 does with its bias
                    continue
                shape = None if found is None else found.shape
                return _Failure(self.causes.of_shape(shape, sample.shape))
            error = relative_error(found.values, sample.values)
            if not error <= self._tolerance(TOLERANCE):  # which holds for NaN too
                return _Failure(self.causes.of_output(output.path, error), may_be_rounding=True)
        return None

    def _compare_gradients(
        self, sharded: nn.Module, actual: Trace, whole: nn.Module, expected: Trace
    ) -> _Failure | None:
        """Run the whole copy's backward, which holds only one gradient at a time."""
        gradients = GradientErrors(sharded)

        def take(name: str, parameter: torch.Tensor) -> None:
            assert parameter.grad is not None
            gradients.add(name, parameter.grad)
            parameter.grad = None

        for name, parameter in whole.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(take, name))
        expected.backward()

        errors = gradients.by_name(least_share=1e-3 if self.dtype else 0.1)
        for x, reference in zip(actual.inputs, expected.inputs, strict=True):
            if reference.grad is not None:
                name = f"the input of shape {tuple(x.shape)}"
                errors[name] = max(errors.get(name, 0.0), relative_error(x.grad, reference.grad))
        for name, error in errors.items():
            if not error <= self._tolerance(GRADIENT_TOLERANCE):
                return _Failure(self.causes.of_gradient(name, error), may_be_rounding=True)
        return None

    def _tolerance(self, in_float32: float) -> float:
        if self.dtype is not None:
            return in_float32
        dtypes = {each.dtype for each in self.model.parameters() if each.is_floating_point()}
        return max(in_float32, *(_ROUNDINGS * torch.finfo(dtype).eps for dtype in dtypes))

    def _first_of_any_rank(self, failure: _Failure | None) -> _Failure | None:
        return next(filter(None, self.mesh.cp_tp.gather_objects(failure)), None)


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 would round more than the tolerance allows."""
    before = torch.backends.cuda.matmul.fp32_precision
    before_in_convolutions = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
        torch.backends.cudnn.conv.fp32_precision = before_in_convolutions  # type: ignore[attr-defined]
