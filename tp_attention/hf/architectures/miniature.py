"""A small model with a config's structure: its heads and experts, and one layer of each kind."""

import copy

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ...positions.rope import head_size
from ..compat import initialize, without_zero_init
from ..model import check_model
from ..modules.hosted.experts import ALIGNMENT
from ..weights.skeleton import fill
from .layout import settings_at

WINDOW = 5
_MOST = 1 << 28  # weights


def miniature(kind: type[PreTrainedModel], config: PretrainedConfig, ranks: int) -> PreTrainedModel:
    """On the CPU in float32, with random weights that are large enough for softcaps and routers to matter."""
    with torch.device("meta"), without_zero_init():
        model = kind._from_config(
            _shrunk(config, ranks), dtype=torch.float32, attn_implementation="eager"
        )
    check_model(model)
    seen = []
    for index, layer in enumerate(model.base_model.layers):
        if (facts := (settings_at(model.config, index), _structure(layer))) in seen:
            vars(layer).update(_modules={}, _parameters={}, _buffers={}, forward=_pass_on)
        else:
            seen.append(facts)
    if sum(parameter.numel() for parameter in model.parameters()) > _MOST:
        raise ValueError("its config does not shrink to a small model")
    fill(model, torch.device("cpu"), zeros=True)
    for module in model.modules():
        initialize(model, module)
    for x in model.state_dict().values():
        if x.is_floating_point():
            x.add_(torch.randn_like(x), alpha=1.5 * x.shape[-1] ** -0.5 if x.ndim > 1 else 0.3)
    return model.eval()


def _shrunk(config: PretrainedConfig, ranks: int) -> PretrainedConfig:
    small, heads = copy.deepcopy(config), config.num_attention_heads
    sizes = {
        "intermediate_size": ALIGNMENT * (ranks + 1),
        "vocab_size": 64 + ranks,
        "lora_rank": 16,
    }
    sizes |= {"sliding_window": WINDOW, "ffn_hidden_size": sizes["intermediate_size"]}
    for key, value in vars(config).items():
        size = next((size for word, size in sizes.items() if word in key), None)
        if size and value and type(value) is int:
            setattr(small, key, size)
    rope, size = getattr(config, "rope_parameters", None) or {}, head_size(config)
    if size * heads != config.hidden_size or getattr(config, "kv_lora_rank", None):
        small.hidden_size = next(
            n for n in range(heads, 65 * heads, heads) if n >= 32 and not n % ALIGNMENT
        )
    elif "long_factor" not in rope:  # which has an entry for each pair of a head's channels
        fractions = [
            each.get("partial_rotary_factor") or 1
            for each in (rope, *rope.values())
            if isinstance(each, dict)
        ]
        size = next(
            (n for n in range(16, size, 8) if not any(int(n * each) % 2 for each in fractions)),
            size,
        )
        small.hidden_size = heads * size  # some code relies on that equality
        if vars(config).get("head_dim"):
            small.head_dim = size
    small.pad_token_id = 0
    small.output_hidden_states, small.return_dict, small.use_cache = False, True, True
    return small


def _structure(layer: nn.Module) -> list[object]:
    """Layers for which this is equal do the same with their weights."""
    plain = bool | int | float | str | None
    return [
        (
            type(module),
            {
                key: x
                for key, x in vars(module).items()
                if isinstance(x, plain) and key != "layer_idx"
            },
        )
        for module in layer.modules()
    ] + [parameter.shape for parameter in layer.parameters()]


def _pass_on(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    return hidden_states
