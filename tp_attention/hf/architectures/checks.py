"""Refuse by name, before anything is changed, an architecture that we cannot shard."""

from collections.abc import Mapping

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ...plans.blocks import check_block
from ...plans.parts import has_parameters
from ...plans.roles import AttentionParallel, BlockRole, Role
from ...positions.rope import head_size
from .families import FAMILIES, Family, is_built_in
from .multimodal import WRAPPERS
from .plans import has_latent, layers_of, plan_of
from .roles import DeltaNetParallel
from .table import ARCHITECTURES, architecture_of

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
_TOKEN_MIXERS = AttentionParallel | DeltaNetParallel
_WORDS_OF_RECURRENT_LAYERS = ("linear", "mamba", "hybrid")


class UnsupportedArchitecture(ValueError):
    """Its message names the architecture, and `reason` is the rest of the message."""

    reason: str


def unsupported(config: PretrainedConfig, reason: object) -> UnsupportedArchitecture:
    """Return the error that refuses this config's architecture."""
    verdict = f"the architecture {config.model_type!r} is not supported"
    if config.model_type in FAMILIES and not is_built_in(config):
        verdict += " as registered"
    error = UnsupportedArchitecture(f"{verdict}: {reason}")
    error.reason = str(reason)
    return error


def check_config(config: PretrainedConfig) -> None:
    """Refuse what a config alone shows that we cannot honour."""
    if getattr(config, "quantization_config", None):
        raise ValueError(
            "a quantised model (quantization_config) cannot be sharded; use tpa.from_pretrained"
        )
    if config.model_type in FAMILIES:
        check_is_causal(config)
    known = {*_ATTENTION_LAYER_TYPES, *architecture_of(config).other_layer_types}
    unknown = sorted(set(getattr(config, "layer_types", None) or ()) - known)
    if not unknown:
        return
    kind = "layers"
    if any(word in name for name in unknown for word in _WORDS_OF_RECURRENT_LAYERS):
        kind = "state-space or linear-attention layers"
    raise unsupported(config, f"it has {kind} of the types {unknown}")


def check_is_causal(config: PretrainedConfig) -> None:
    # With "vision" it holds only within an image, for which the model makes a mask.
    is_bidirectional = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    if is_bidirectional or getattr(config, "is_causal", True) is False:
        raise ValueError(
            "bidirectional attention (use_bidirectional_attention, is_causal=False) is not "
            "supported"
        )


def checked_plan(model: PreTrainedModel) -> dict[str, Role]:
    """Return the plan of a whole model, or raise a ValueError that says why it has none."""
    config = model.config
    check_config(config)
    check_is_causal(config)
    try:
        _check_is_one_decoder(model)
        roles = plan_of(model)
        _check_roles(model.base_model, roles)
        if config.model_type in FAMILIES:
            _check_family(model, FAMILIES[config.model_type])
        if not is_built_in(config):  # there, any other module is the user's own and stays whole
            _check_nothing_is_left_out(model, roles)
    except ValueError as error:
        if is_built_in(config):
            raise
        raise unsupported(config, error) from None
    return roles


def is_llama_like(model: PreTrainedModel) -> bool:
    """Whether a whole model is a decoder whose attention and cache we take over.

    Any other is sharded in place, and keeps its own.
    """
    if model.config.model_type in FAMILIES or model.config.model_type in WRAPPERS:
        return True
    if model.config.model_type in ARCHITECTURES:  # whose entry must be right, or be refused
        return not architecture_of(model.config).is_in_place
    try:
        roles = checked_plan(model)
    except ValueError:
        return False
    blocks = [model.base_model.get_submodule(path) for path in roles]
    return all(getattr(block, "is_causal", True) for block in blocks)


def check_has_no_recurrence(model: PreTrainedModel) -> None:
    """Refuse layers that keep another state than keys and values."""
    for module in model.modules():
        has_state = "conv1d" in module._modules or "A_log" in module._parameters
        if has_state:
            raise ValueError(
                f"{type(module).__name__} is a state-space, linear-attention or convolution layer"
            )


def _check_roles(decoder: nn.Module, roles: Mapping[str, Role]) -> None:
    for path, role in roles.items():
        module = decoder.get_submodule(path)
        if isinstance(role, BlockRole):
            check_block(path, module, role)
        else:
            role.check(path, module)


def _check_is_one_decoder(model: PreTrainedModel) -> None:
    config = model.config
    decoder = model.base_model
    may_recur = is_built_in(config) or architecture_of(config).other_layer_types
    if not may_recur:
        check_has_no_recurrence(model)
    layers = architecture_of(config).layers
    if not isinstance(getattr(decoder, layers, None), nn.ModuleList):
        raise ValueError(
            f"{type(decoder).__name__} has no plan and no `{layers}`, so it is not laid out like "
            "Llama"
        )
    if is_built_in(config):
        return
    if not may_recur and any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise ValueError("it has a convolution layer")
    if not hasattr(config, "num_attention_heads") or decoder.config is not config:
        raise ValueError("its config is not that of one decoder")
    try:
        embedding = decoder.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    if not isinstance(embedding, nn.Embedding):
        raise ValueError("it takes no tokens")
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and head is not getattr(model, "lm_head", None):
        raise ValueError("its output layer is not called lm_head")


def _check_nothing_is_left_out(model: PreTrainedModel, roles: Mapping[str, Role]) -> None:
    """Each layer must have one attention with the config's heads, and no matrix without a role."""
    decoder = model.base_model
    layers = layers_of(model)
    role_of = {decoder.get_submodule(path): role for path, role in roles.items()}
    for parent in (decoder, *layers):
        for name, child in parent.named_children():
            has_matrix = any(weight.ndim > 1 for weight in child.parameters())
            if has_matrix and child is not layers and child not in role_of:
                raise ValueError(
                    f"{type(parent).__name__} has a `{name}`, which its plan takes neither for "
                    "attention nor for an MLP"
                )

    for layer in filter(has_parameters, layers):  # a miniature has empty ones
        children = layer.children()
        count = sum(isinstance(role_of.get(child), _TOKEN_MIXERS) for child in children)
        if count != 1:
            raise ValueError(f"{type(layer).__name__} has {count} attention modules")
    for module, role in role_of.items():
        if isinstance(role, AttentionParallel) and not has_latent(model.config):
            _check_head_size(module, role, model.config)


def _check_head_size(
    attention: nn.Module, role: AttentionParallel, config: PretrainedConfig
) -> None:
    # Layers may differ in the size of their heads, if their code says so.
    size = getattr(attention, "head_dim", None) or head_size(config)
    width = getattr(attention, role.out).in_features
    if width != role.num_heads * size:
        raise ValueError(
            f"{type(attention).__name__} has other heads, or values of another size, than the "
            "config's"
        )


def _check_family(model: PreTrainedModel, family: Family) -> None:
    """The tuned twins run exactly these parts, so they would drop any other."""
    if family.fused:
        attention = {"qkv_proj", "o_proj"}
        mlp = {"gate_up_proj", "down_proj"}
    else:
        attention = {"q_proj", "k_proj", "v_proj", "o_proj"}
        mlp = {"gate_proj", "up_proj", "down_proj"}
    if family.qk_norm:
        attention |= {"q_norm", "k_norm"}

    model_name = type(model).__name__
    if not hasattr(model.base_model, "rotary_emb"):
        raise ValueError(f"{model_name} has no `rotary_emb`, so it is not laid out like Llama")
    for layer in filter(has_parameters, layers_of(model)):
        for name, needed in (("self_attn", attention), ("mlp", mlp)):
            block = layer._modules.get(name) or nn.Module()
            found = {path.partition(".")[0] for path, _ in block.named_parameters()}
            if found != needed:
                raise ValueError(
                    f"{model_name}'s {name} has {sorted(found)}; its family needs {sorted(needed)}"
                )
