"""One pass of a model on an example, with a sample of what each of its modules gave."""

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...parallel.communication.agreement import agree
from ...parallel.communication.group import Group
from ...parallel.torch_private import tree_leaves, tree_map_only

_SAMPLED = 1 << 12  # values of each tensor


@dataclass
class Example:
    """The arguments of a forward pass.

    Attributes:
        args: The positional ones.
        kwargs: The keywords.
        call: What runs the model on them, if that is more than calling it.
    """

    args: tuple = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    call: Callable[..., object] = operator.call


def first_ranks_example(given: object, group: Group) -> Example:
    """Return a user's example, with the first rank's values. Every rank must call it."""
    if isinstance(given, Mapping):
        example = Example(kwargs=dict(given))
    else:
        example = Example(args=given if isinstance(given, tuple) else (given,))
    tensors = [x for x in tree_leaves((example.args, example.kwargs)) if isinstance(x, Tensor)]
    agree(group, "parallelize", {"the example": [(x.dtype, *x.shape) for x in tensors]})

    def from_first_rank(x: Tensor) -> Tensor:
        values = x.detach().to("cpu", copy=True).contiguous()
        group.broadcast(values.reshape(-1).view(torch.uint8))  # gloo lacks some dtypes
        return values.to(x.device).requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(Tensor, from_first_rank, (example.args, example.kwargs))
    return Example(args, kwargs)


class Output(NamedTuple):
    """Names one tensor that a module gave."""

    path: str
    call: int  # how often the module had been called before
    number: int  # among the tensors of that call


@dataclass
class Sample:
    shape: tuple[int, ...]
    values: Tensor


class Trace:
    """Runs the forward pass at once, and backward on demand.

    Attributes:
        samples: What the modules gave, in the order in which they finished. The results of the
            whole example come last, under the path "".
        calls: How often each module was called, by its path.
        inputs: The example's tensors that take gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        dtype: torch.dtype | None,
        skipped: Collection[str],
    ) -> None:
        """Run copies of the example's tensors, cast to `dtype`. It samples no `skipped` module."""
        self.samples: dict[Output, Sample] = {}
        self.calls: Counter[str] = Counter()
        self.inputs: list[Tensor] = []
        self._skipped = skipped
        prepare = partial(self._copy_of_input, dtype)
        args, kwargs = tree_map_only(Tensor, prepare, (example.args, dict(example.kwargs)))

        with ExitStack() as hooks:
            for path, module in model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(self._keep, path)))
            result = example.call(model, *args, **kwargs)
        self._keep("", model, args, result)
        self._results = list(floats_in(result))
        if not self._results:
            raise ValueError("it returns no floating-point tensor to compare")

    def backward(self) -> None:
        """Send the same uneven gradient into each result, whatever model has made it."""
        results = [result for result in self._results if result.requires_grad]
        gradients = []
        for result in results:
            pattern = torch.arange(result.numel(), device=result.device).remainder(1009).cos()
            gradients.append(pattern.view(result.shape).to(result.dtype) * result.isfinite())
        self._results = []
        if results:
            torch.autograd.backward(results, gradients)

    def _copy_of_input(self, dtype: torch.dtype | None, x: Tensor) -> Tensor:
        copy = x.detach().clone()
        if x.is_floating_point() and dtype is not None:
            copy = copy.to(dtype)
        if not x.requires_grad:
            return copy
        self.inputs.append(copy.requires_grad_())
        return copy.clone()  # the model may change it in place

    def _keep(self, path: str, module: nn.Module, args: tuple, result: object) -> None:
        if path not in self._skipped:
            for number, tensor in enumerate(floats_in(result)):
                sample = Sample(tuple(tensor.shape), _sample(tensor))
                self.samples[Output(path, self.calls[path], number)] = sample
        self.calls[path] += 1


def floats_in(value: Any) -> Iterator[Tensor]:
    """Yield the dense floating-point tensors in tuples, lists, dicts and dataclasses."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.layout == torch.strided and not value.is_nested:
            yield value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, tuple | list):
        items = value
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, each.name) for each in dataclasses.fields(value)]
    for item in items:
        yield from floats_in(item)


def _sample(x: Tensor) -> Tensor:
    # An odd step meets all columns of a width that is a power of two.
    values = x.detach().reshape(-1)[:: (x.numel() // _SAMPLED) | 1]
    values = values.to("cpu", torch.float64, copy=True)
    # A mask's huge values would hide all the others. NaN counts only where one model has it.
    return values.masked_fill(values.abs() > 1e30, 0.0).nan_to_num(1e6)
