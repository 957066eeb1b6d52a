"""Before a model is sharded, refuse what the user has done to it that sharding would discard.

Hooks are taken along, and `modules/structure.py` watches the model from then on.
"""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...parallel.layers.watchers import has_own_forward, has_users_hook, is_library_code
from ...plans.parts import has_parameters, is_elementwise
from ...plans.roles import AttentionParallel, MLPParallel, Replicated, Role
from ..modules.structure import check_attention_settings, check_layer_count, repeated_layer
from ..weights.skeleton import whole_skeleton
from .families import FAMILIES
from .multimodal import decoder_of
from .plans import layers_of
from .roles import ExpertsParallel

_METHODS_THAT_WE_OVERRIDE = (
    "forward",
    "generate",
    "prepare_inputs_for_generation",
    "save_pretrained",
)
_BFLOAT16_ROUNDING = 2**-7
_ROPE_ADVICE = (
    "and sharding takes RoPE from the config. Set config.rope_parameters before you build the model"
)


def check_methods(model: PreTrainedModel) -> None:
    """Raise a ValueError if a method that we override has been patched."""
    for name in _METHODS_THAT_WE_OVERRIDE:
        if any(name in vars(part) for part in (model, model.base_model, decoder_of(model))):
            raise ValueError(
                f"this model has a patched `{name}`, which sharding would discard; "
                "patch it afterwards"
            )


def check_edits(model: PreTrainedModel, roles: Mapping[str, Role]) -> None:
    """Raise a ValueError for any such edit of a whole model with that plan. It changes nothing."""
    decoder = model.base_model
    check_attention_settings(model.config)
    check_layer_count(decoder)
    role_of = _roles_by_module(decoder, roles)
    paths = {module: path for path, module in model.named_modules()}
    _check_code_is_the_models_own(model, role_of, paths)
    attentions = set()
    for index, layer in enumerate(layers_of(model)):
        layer_type = _layer_type_at(model, index)
        for block in layer.modules():
            role = role_of.get(block)
            if isinstance(role, AttentionParallel):
                if block in attentions:
                    raise repeated_layer(index)
                attentions.add(block)
                _check_attention(paths[block], block, layer_type)
            if isinstance(role, MLPParallel):
                _check_activations(paths[block], block)
            if isinstance(role, AttentionParallel | MLPParallel):
                _check_fused_projections(paths[block], block, role)
    if model.config.model_type in FAMILIES:
        _check_rotary(decoder.rotary_emb, model)


def _layer_type_at(model: PreTrainedModel, index: int) -> object:
    types = getattr(model.config, "layer_types", None) or ()
    if index < len(types):
        return types[index]
    return None


def _roles_by_module(decoder: nn.Module, roles: Mapping[str, Role]) -> dict[nn.Module, Role]:
    """Return the modules that get sharded with their roles, shared experts included."""
    found = {}
    for path, role in roles.items():
        module = decoder.get_submodule(path)
        if not isinstance(role, Replicated):
            found[module] = role
        if isinstance(role, ExpertsParallel):
            found.update(_roles_by_module(module, role.shared))
    return found


def _as_built(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model as its class builds it, without weights."""
    return whole_skeleton(copy.deepcopy(model.config), torch.float32, type(model))


def _check_code_is_the_models_own(
    model: PreTrainedModel, role_of: Mapping[nn.Module, Role], paths: Mapping[nn.Module, str]
) -> None:
    """Look at the modules that we replace, convert or run on shards."""
    taken_over = [part for block in role_of for part in block.modules() if has_parameters(part)]
    if hasattr(model, "lm_head"):
        taken_over.append(model.lm_head)
    for module in taken_over:
        if has_own_forward(module):
            raise ValueError(
                f"{paths[module]} has a patched `forward`, which sharding would discard; use a hook"
            )

    foreign = [module for module in taken_over if not is_library_code(module)]
    if not foreign:
        return
    built = {type(module) for module in _as_built(model).modules()}
    for module in foreign:
        if type(module) not in built:
            raise ValueError(
                f"{paths[module]} was replaced by a {type(module).__name__}, whose code sharding "
                "would discard or run on shards; use a hook"
            )


def _check_attention(path: str, attention: nn.Module, layer_type: object) -> None:
    if getattr(attention, "is_causal", True) is False:
        raise ValueError(
            f"{path} has is_causal=False, which is not supported; pass a 4-D attention_mask"
        )
    built_for = getattr(attention, "layer_type", None)
    if layer_type and built_for and built_for != layer_type:
        raise ValueError(
            f"{path} was built for {built_for}, and config.layer_types has {layer_type} there; "
            "make them agree"
        )


def _check_fused_projections(
    path: str, block: nn.Module, role: AttentionParallel | MLPParallel
) -> None:
    for name in role.fused_projections(block):
        if has_users_hook(block.get_submodule(name)):
            raise ValueError(
                f"{path}.{name} has a hook, and sharding splits it into its parts; "
                "hook those afterwards"
            )


def _check_activations(path: str, mlp: nn.Module) -> None:
    for name, child in mlp.named_children():
        is_transformers_own = type(child).__module__.startswith("transformers.")
        if not has_parameters(child) and not is_transformers_own and not is_elementwise(child):
            raise ValueError(
                f"{path}.{name} mixes the MLP's features, of which each rank has only some"
            )


def _check_rotary(rotary: nn.Module, model: PreTrainedModel) -> None:
    """A tuned family takes RoPE from the config, so the module must be what the config gives."""
    kind = type(rotary)
    is_own = is_library_code(rotary) and kind.__module__ == type(model.base_model).__module__
    if not is_own and kind is not type(_as_built(model).base_model.rotary_emb):
        raise ValueError(f"rotary_emb was replaced by a {kind.__name__}, {_ROPE_ADVICE}")
    if has_own_forward(rotary) or has_users_hook(rotary):
        raise ValueError(f"rotary_emb has a hook or a patched `forward`, {_ROPE_ADVICE}")

    with torch.device("cpu"):
        expected = _rope_settings(kind(model.config))
    for name, value in _rope_settings(rotary).items():
        if not _is_unchanged(value, expected.get(name)):
            raise ValueError(f"rotary_emb.{name} is not what the config gives, {_ROPE_ADVICE}")


def _rope_settings(rotary: nn.Module) -> dict[str, object]:
    """Return the attributes and buffers that decide the module's angles."""
    rope_type = str(getattr(rotary, "rope_type", ""))
    frequencies = "inv_freq"
    if "dynamic" in rope_type or "longrope" in rope_type:  # these change `inv_freq` as they run
        frequencies = "original_inv_freq"
    endings = ("attention_scaling", "rope_type", frequencies)
    members = vars(rotary) | rotary._buffers
    return {name: value for name, value in members.items() if name.endswith(endings)}


def _is_unchanged(value: object, expected: object) -> bool:
    if not isinstance(value, Tensor) or not isinstance(expected, Tensor):
        return value == expected
    if value.is_meta:
        return True
    if value.shape != expected.shape:
        return False
    found = value.detach().cpu().float()
    # `model.bfloat16()` rounds the frequencies, and that is no edit.
    is_rounded = found.equal(found.bfloat16().float()) or found.equal(found.half().float())
    if is_rounded:
        return torch.allclose(found, expected.float(), rtol=_BFLOAT16_ROUNDING, atol=1e-7)
    return torch.allclose(found, expected.float(), rtol=1e-5, atol=0)
