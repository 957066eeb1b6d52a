"""Find the parts that a role names, and tell what they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..parallel.layers.watchers import has_own_forward


def find(module: nn.Module, name: str) -> Any:
    """Return the module, the tensor or the attribute at a dotted path, or None if there is none."""
    found: Any = module
    for step in filter(None, name.split(".")):
        found = getattr(found, step, None)
    return found


def joined(*names: str) -> str:
    """Join paths, of which some may be the empty path of the root."""
    return ".".join(filter(None, names))


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer`, or leads to something inside it."""
    return not outer or f"{path}.".startswith(f"{outer}.")


def is_projection(part: object) -> bool:
    """Whether it is a linear layer with plain weights, and nothing else in it."""
    if not isinstance(part, nn.Module) or isinstance(part, nn.Embedding) or part._modules:
        return False
    weights = dict(part.named_parameters())
    if "weight" not in weights or weights.keys() - {"weight", "bias"}:
        return False
    weight = weights["weight"]
    return type(weight) is nn.Parameter and weight.ndim == 2 and weight.is_floating_point()


def is_transposed(projection: nn.Module) -> bool:
    """Whether the weight is (in, out), as in GPT-2's `Conv1D`, whose `nf` counts its outputs."""
    return hasattr(projection, "nf")


def features_in(projection: Any) -> int:
    return projection.weight.shape[0 if is_transposed(projection) else 1]


def features_out(projection: Any) -> int:
    return projection.weight.shape[1 if is_transposed(projection) else 0]


def check_projections(path: str, module: nn.Module, names: Sequence[str]) -> None:
    """Raise a ValueError unless each of these parts is a linear layer that can be sharded."""
    for name in names:
        part = find(module, name)
        if not isinstance(part, nn.Module):
            children = ", ".join(child for child, _ in module.named_children())
            raise ValueError(f"{path or 'the model'} has no `{name}`; it has {children or 'none'}")
        if not is_projection(part):
            raise not_plain(joined(path, name), part)
        if has_own_forward(part):
            raise ValueError(
                f"{joined(path, name)} has a patched `forward`, which would see only a rank's "
                "share; use a hook"
            )
        if names.count(name) > 1:
            raise ValueError(f"the role of {path} names `{name}` twice")


def not_plain(path: str, part: nn.Module) -> ValueError:
    """Return the error for a part that should be a linear layer."""
    return ValueError(
        f"{path} is a {type(part).__module__}.{type(part).__name__}; only plain nn.Linear can be "
        "sharded, so load unquantised weights and add adapters afterwards with tpa.get_peft_model"
    )


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_elementwise(activation: Any) -> bool:
    """Whether it gives the same for some features, with and without the others beside them."""
    if isinstance(activation, nn.Dropout):
        return True
    function = activation.forward if isinstance(activation, nn.Module) else activation
    x = torch.linspace(-3, 3, 16, device="cpu").view(1, 2, 8)
    try:
        with torch.random.fork_rng([]):
            beside_others: Tensor = function(x.clone())[..., :4]
            alone: Tensor = function(x[..., :4].clone())
        return torch.allclose(beside_others, alone)
    except RuntimeError:  # it needs the whole width
        return False
