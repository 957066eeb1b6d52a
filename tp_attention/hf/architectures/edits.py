"""Before a model is sharded, refuse what the user has done to it that sharding would discard."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.layers.watchers import has_users_hook, is_library_code
from ..modules.structure import check_attention_settings, check_layer_count, layer_type_at
from ..weights.skeleton import whole_skeleton
from .families import FAMILIES
from .layout import MLP_OUTPUTS, has_parameters, output_of, role_of

_OVERRIDDEN = ("forward", "generate", "prepare_inputs_for_generation", "save_pretrained")
_ROUNDING = 2**-7  # `model.bfloat16()` rounds RoPE's frequencies, and that is no edit


def check_edits(model: PreTrainedModel) -> None:
    """It changes nothing. Hooks are taken along, and `structure.py` watches the model from then on."""
    decoder = model.base_model
    check_attention_settings(model.config)
    check_layer_count(decoder)
    for name in _OVERRIDDEN:
        if name in vars(model) or name in vars(decoder):
            raise ValueError(
                f"this model has a patched `{name}`, which sharding would discard; patch it afterwards"
            )

    built = cache(lambda: {type(module) for module in _as_built(model).modules()})
    paths = {module: path for path, module in model.named_modules()}
    for module in _taken_over(model):
        if "forward" in vars(module):
            raise ValueError(
                f"{paths[module]} has a patched `forward`, which sharding would discard; use a hook"
            )
        if not (is_library_code(module) or type(module) in built()):
            raise ValueError(
                f"{paths[module]} was replaced by a {type(module).__name__}, whose code sharding would discard or run "
                "on shards; use a hook"
            )
    for index, layer in enumerate(decoder.layers):
        for block in filter(role_of, layer.modules()):
            _check_block(paths[block], block, layer_type_at(model.config, index))
    if model.config.model_type in FAMILIES:
        _check_rotary(decoder.rotary_emb, model)


def _as_built(model: PreTrainedModel) -> Any:
    return whole_skeleton(copy.deepcopy(model.config), torch.float32, type(model))


def _taken_over(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that we replace, convert or run on shards."""
    decoder = model.base_model
    found = [decoder.get_input_embeddings(), getattr(model, "lm_head", None)]
    for block in filter(role_of, decoder.layers.modules()):
        found += [part for part in block.modules() if has_parameters(part)]
    return [module for module in found if module is not None]


def _check_block(path: str, block: nn.Module, layer_type: str | None) -> None:
    if getattr(block, "is_causal", True) is False:
        raise ValueError(
            f"{path} has is_causal=False, which is not supported; pass a 4-D attention_mask"
        )
    if layer_type and (own := getattr(block, "layer_type", None) or layer_type) != layer_type:
        raise ValueError(
            f"{path} was built for {own}, and config.layer_types has {layer_type} there; make them agree"
        )
    output = output_of(block, MLP_OUTPUTS)
    for name, child in block.named_children():
        is_double = (
            output and getattr(child, "out_features", 0) == 2 * getattr(block, output).in_features
        )
        if (name == "qkv_proj" or is_double) and name != output and has_users_hook(child):
            raise ValueError(
                f"{path}.{name} has a hook, and sharding splits it into its parts; hook those afterwards"
            )
        if output and not (has_parameters(child) or _is_elementwise(child)):
            raise ValueError(
                f"{path}.{name} mixes the MLP's features, of which each rank has only some"
            )


def _is_elementwise(activation: nn.Module) -> bool:
    """For a module without parameters in an MLP, which the user may have replaced."""
    if type(activation).__module__.startswith("transformers.") or isinstance(
        activation, nn.Dropout
    ):
        return True
    x = torch.linspace(-3, 3, 16, device="cpu").view(1, 2, 8)
    try:
        with torch.random.fork_rng([]):
            return torch.allclose(
                activation.forward(x.clone())[..., :4], activation.forward(x[..., :4].clone())
            )
    except RuntimeError:  # it needs the whole width
        return False


def _check_rotary(rotary: Any, model: PreTrainedModel) -> None:
    """A tuned family takes its RoPE from the config, so the module must be the one that the config gives."""
    advice = "and sharding takes RoPE from the config. Set config.rope_parameters before you build the model"
    is_own = (
        is_library_code(rotary) and type(rotary).__module__ == type(model.base_model).__module__
    )
    if not (is_own or type(rotary) is type(_as_built(model).base_model.rotary_emb)):
        raise ValueError(f"rotary_emb was replaced by a {type(rotary).__name__}, {advice}")
    if "forward" in vars(rotary) or has_users_hook(rotary):
        raise ValueError(f"rotary_emb has a hook or a patched `forward`, {advice}")
    expected = _rope_facts(_fresh(rotary, model.config))
    for name, value in _rope_facts(rotary).items():
        if not _are_close(value, expected.get(name)):
            raise ValueError(f"rotary_emb.{name} is not what the config gives, {advice}")


def _fresh(rotary: nn.Module, config: PretrainedConfig) -> nn.Module:
    with torch.device("cpu"):
        return type(rotary)(config)


def _rope_facts(rotary: nn.Module) -> dict[str, object]:
    facts = {
        name: value
        for name, value in vars(rotary).items()
        if name.endswith(("attention_scaling", "rope_type"))
    }
    changes_with_length = any(
        kind in str(facts.get("rope_type")) for kind in ("dynamic", "longrope")
    )
    for name, value in (vars(rotary) | rotary._buffers).items():
        if name.endswith("original_inv_freq" if changes_with_length else "inv_freq"):
            facts[name] = value
    return facts


def _are_close(value: object, expected: object) -> bool:
    if not (isinstance(value, Tensor) and isinstance(expected, Tensor)):
        return value == expected
    if value.is_meta or value.shape != expected.shape:
        return value.is_meta
    exact = value.detach().cpu().float()
    is_rounded = exact.equal(exact.bfloat16().float()) or exact.equal(exact.half().float())
    if is_rounded:
        return torch.allclose(exact, expected.float(), rtol=_ROUNDING, atol=1e-7)
    return torch.allclose(exact, expected.float(), rtol=1e-5, atol=0)
