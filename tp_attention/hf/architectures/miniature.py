"""A small model with a config's structure: its heads, its experts, and one layer of each kind."""

import copy

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ...positions.rope import head_size
from ..compat import initialize, without_zero_init
from ..modules.hosted.experts import ALIGNMENT
from ..weights.skeleton import fill
from .checks import checked_plan
from .plans import config_of_layer, has_latent, layers_of, settings_at

WINDOW = 5  # the miniature's sliding window
_MOST_WEIGHTS = 1 << 28
_LEAST_HIDDEN_SIZE = 32
_LEAST_HEAD_SIZE = 16


def miniature(kind: type[PreTrainedModel], config: PretrainedConfig, ranks: int) -> PreTrainedModel:
    """Build a model of the class `kind` on the CPU in float32, to be sharded over `ranks`."""
    with torch.device("meta"), without_zero_init():
        model = kind._from_config(
            _shrunk(config, ranks), dtype=torch.float32, attn_implementation="eager"
        )
    checked_plan(model)
    _empty_repeated_layers(model)
    if sum(parameter.numel() for parameter in model.parameters()) > _MOST_WEIGHTS:
        raise ValueError("its config does not shrink to a small model")

    fill(model, torch.device("cpu"), zeros=True)
    for module in model.modules():
        if module.forward is not _pass_on:  # an emptied layer lacks what its class would set
            initialize(model, module)
    # Untrained weights are too small for softcaps and routers to matter.
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            spread = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
            weight.add_(torch.randn_like(weight), alpha=spread)
    return model.eval()


def _shrunk(config: PretrainedConfig, ranks: int) -> PretrainedConfig:
    small = copy.deepcopy(config)
    width = ALIGNMENT * (ranks + 1)
    size_by_word = {
        "intermediate_size": width,
        "ffn_hidden_size": width,
        "vocab_size": 64 + ranks,
        "lora_rank": 16,
        "linear_key_head_dim": _LEAST_HEAD_SIZE,
        "linear_value_head_dim": _LEAST_HEAD_SIZE + 8,
        "hidden_size_per_layer_input": 8,
        "sliding_window": WINDOW,
    }
    for key, value in vars(config).items():
        for word, size in size_by_word.items():
            if word in key and type(value) is int and value:
                setattr(small, key, size)
    _shrink_hidden_size(small)
    small.pad_token_id = 0
    small.output_hidden_states = False
    small.return_dict = True
    small.use_cache = True
    return small


def _shrink_hidden_size(config: PretrainedConfig) -> None:
    heads = config.num_attention_heads
    size = head_size(config_of_layer(config, 0))
    layers_differ = config_of_layer(config, 0) is not config
    if size * heads != config.hidden_size or has_latent(config) or layers_differ:
        hidden_size = heads
        while hidden_size < _LEAST_HIDDEN_SIZE or hidden_size % ALIGNMENT:
            hidden_size += heads
        config.hidden_size = hidden_size
        return

    # Some code relies on the heads adding up to the hidden size, so both shrink together.
    rope = getattr(config, "rope_parameters", None) or {}
    if "long_factor" in rope:  # it has an entry for each pair of a head's channels
        return
    size = _small_head_size(size, rope)
    config.hidden_size = heads * size
    if vars(config).get("head_dim"):
        config.head_dim = size


def _small_head_size(size: int, rope: dict) -> int:
    """Return the smallest size of which RoPE turns an even number of channels in every layer."""
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    fractions = [settings.get("partial_rotary_factor") or 1 for settings in (rope, *by_layer_type)]
    for candidate in range(_LEAST_HEAD_SIZE, size, 8):
        if all(int(candidate * fraction) % 2 == 0 for fraction in fractions):
            return candidate
    return size


def _empty_repeated_layers(model: PreTrainedModel) -> None:
    """Have each layer that repeats an earlier one do nothing. The others keep their numbers."""
    seen = []
    for index, layer in enumerate(layers_of(model)):
        description = (settings_at(model.config, index), _structure(layer))
        if description in seen:
            vars(layer).update(_modules={}, _parameters={}, _buffers={}, forward=_pass_on)
        else:
            seen.append(description)


def _structure(layer: nn.Module) -> list[object]:
    """Describe a layer. Layers with equal descriptions do the same with their weights."""
    description: list[object] = []
    for module in layer.modules():
        settings = {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, bool | int | float | str | None) and key != "layer_idx"
        }
        description.append((type(module), settings))
    description.extend(parameter.shape for parameter in layer.parameters())
    return description


def _pass_on(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    return hidden_states
