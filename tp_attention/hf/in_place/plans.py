"""The plan of a transformers model that is sharded in place, with paths from the model itself."""

from contextlib import suppress
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from ...plans.in_place.torch_modules import MultiheadParallel, torch_role
from ...plans.parts import features_in, features_out, find, is_projection, not_plain
from ...plans.roles import AttentionParallel, BlockRole, Role, VocabParallel
from ..architectures.checks import check_config, check_has_no_recurrence, unsupported
from .layouts import ATTENTION_LAYOUTS, HEAD_COUNTS, MLP_LAYOUTS

_MOST_LEFT_OUT = 0.5  # of the layers' matrices. With more, sharding would gain too little.


def block_roles(model: PreTrainedModel) -> dict[str, Role]:
    """Return the role of each attention and MLP, or raise a ValueError that says why it cannot."""
    check_config(model.config)
    try:
        check_has_no_recurrence(model)
        roles = _matching_roles(model)
        _check_covers_the_layers(model, roles)
    except ValueError as error:
        raise unsupported(model.config, error) from None
    return roles


def vocabulary_roles(model: PreTrainedModel) -> dict[str, Role]:
    """Return the roles of the token embeddings and of the heads that score tokens."""
    layers = set()
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            for getter in (part.get_input_embeddings, part.get_output_embeddings):
                with suppress(NotImplementedError, AttributeError):  # it takes no tokens
                    layer = getter()
                    is_input = getter == part.get_input_embeddings
                    if isinstance(layer, nn.Embedding if is_input else nn.Linear):
                        layers.add(layer)
    return {path: VocabParallel() for path, module in model.named_modules() if module in layers}


def _matching_roles(model: PreTrainedModel) -> dict[str, Role]:
    """Give each module the role of its layout, unless one around it has its projections already."""
    roles = {}
    taken = set()
    for path, module in model.named_modules():
        role = _role_of(path, module)
        output = find(module, role.output) if isinstance(role, BlockRole) else module
        if role is not None and output not in taken:
            roles[path] = role
            taken.add(output)
    return roles


def _role_of(path: str, module: nn.Module) -> Role | None:
    for attention in ATTENTION_LAYOUTS:
        if _has_projections(path, module, attention) and _names_all_matrices(module, attention):
            return _with_heads(attention, module)
    for mlp in MLP_LAYOUTS:
        if _has_projections(path, module, mlp):
            width = features_in(find(module, mlp.down))
            widths = {features_out(find(module, name)) for name in mlp.inputs}
            if widths <= {width, 2 * width}:
                return mlp
    return torch_role(module)


def _has_projections(path: str, module: nn.Module, layout: BlockRole) -> bool:
    parts = {name: find(module, name) for name in layout.projections}
    if not all(isinstance(part, nn.Module) for part in parts.values()):
        return False
    for name, part in parts.items():
        is_adapted = hasattr(part, "base_layer")
        if is_adapted or (isinstance(part, nn.Linear) and not is_projection(part)):
            raise not_plain(f"{path}.{name}", part)
    return all(is_projection(part) for part in parts.values())


def _names_all_matrices(module: nn.Module, layout: AttentionParallel) -> bool:
    """Another matrix may serve inputs that the probe lacks, as those for global attention do."""
    prefixes = tuple(f"{name}." for name in layout.parts)
    matrices = [name for name, weight in module.named_parameters() if weight.ndim > 1]
    return all(f"{name}.".startswith(prefixes) for name in matrices)


def _with_heads(layout: AttentionParallel, module: nn.Module) -> AttentionParallel | None:
    """Return the layout with the module's numbers of heads, or None if those do not fit it."""
    first = layout.inputs[0]
    owner = find(module, first.rpartition(".")[0])
    counts = [getattr(owner, name, None) for name in HEAD_COUNTS]
    counts += [find(owner, f"config.{name}") for name in HEAD_COUNTS]
    heads = next((count for count in counts if isinstance(count, int) and count > 0), None)
    if heads is None:
        return None

    q_width = features_in(find(module, layout.out))
    if layout.qkv is not None:
        kv_width = (features_out(find(module, layout.qkv)) - q_width) // 2
    else:
        q_width = features_out(find(module, first))
        kv_width = features_out(find(module, layout.inputs[1])) // (2 if layout.kv else 1)
    if kv_width <= 0 or q_width % heads or q_width % kv_width:
        return None
    return replace(layout, num_heads=heads, num_kv_heads=heads * kv_width // q_width)


def _check_covers_the_layers(model: PreTrainedModel, roles: dict[str, Role]) -> None:
    if not any(isinstance(role, AttentionParallel | MultiheadParallel) for role in roles.values()):
        raise ValueError(
            f"{type(model).__name__} has no plan, and no attention in a layout that we know; "
            "pass plan= and example= to tpa.parallelize"
        )
    covered = set()
    for path, role in roles.items():
        names = role.projections if isinstance(role, BlockRole) else ("",)
        for name in names:
            covered.update(find(model.get_submodule(path), name).parameters())
    matrices = _matrices_in_layers(model)
    left_out = {name: weight for name, weight in matrices.items() if weight not in covered}
    total = sum(weight.numel() for weight in matrices.values())
    if sum(weight.numel() for weight in left_out.values()) > _MOST_LEFT_OUT * total:
        largest = max(left_out, key=lambda name: left_out[name].numel())
        raise ValueError(
            f"most of its layers' weights, such as {largest}, are in no layout that we know, and "
            "would stay whole; pass plan= and example= to tpa.parallelize"
        )


def _matrices_in_layers(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the weights of the linear layers and of the experts in repeated layers, by name."""
    lists = [path for path, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    prefixes = tuple(f"{path}." for path in lists)
    matrices = {}
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_matrix = weight.ndim > 1 and (is_projection(owner) or "experts" in name)
        if is_matrix and name.startswith(prefixes):
            matrices[name] = weight
    return matrices
