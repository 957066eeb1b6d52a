"""The sizes of one TP rank's share of a model, as far as the memory of training depends on them."""

from typing import NamedTuple

from torch import nn
from transformers import PretrainedConfig

from ...hf.architectures.plans import layers_of
from ...hf.modules.blocks import DecoderBlock, TokenBlock
from ...hf.modules.hosted.experts import Experts
from ...inference.sharded_cache import attentions_of
from ...parallel.sharding.heads import split_evenly
from ..training.model import outline
from ..training.settings import Settings


class ParameterCount(NamedTuple):
    """The elements of all of a module's parameters, and of those that train."""

    all: int
    trained: int


class RankSizes:
    """The sizes on the first TP rank, which holds the most. All are counts, and none is bytes."""

    def __init__(self, settings: Settings, config: PretrainedConfig, tp: int) -> None:
        model = outline(settings, config, tp)
        layers = layers_of(model.get_base_model() if settings.lora else model)
        largest_layer = max(layers, key=_count_parameters)

        self.tp = tp
        self.layers = len(layers)
        self.hidden = config.hidden_size
        self.vocabulary = len(split_evenly(config.vocab_size, tp)[0])

        self.in_model = _count_parameters(model)
        self.in_one_layer = _count_parameters(largest_layer)
        self.in_head = _count_parameters(model.get_output_embeddings())
        in_layers = _count_parameters(layers)
        self.outside_layers = ParameterCount(
            all=self.in_model.all - in_layers.all,
            trained=self.in_model.trained - in_layers.trained,
        )

        attention = attentions_of(model)[0]
        self.q_heads = len(attention.heads.q)
        self.kv_heads = len(attention.heads.kv)
        self.head_dim = attention.head_dim
        if attention.cache_shape().latent is not None:  # training expands it for each query head
            self.kv_heads = self.q_heads
            self.head_dim += config.qk_rope_head_dim
        self.has_qk_norm = hasattr(attention, "q_norm")

        self.norms_per_layer = sum(_is_norm(child) for child in largest_layer.children())
        self.mlp_saved_per_token = sum(
            _saved_by_mlp(module, config) for module in largest_layer.modules()
        )


def _count_parameters(module: nn.Module) -> ParameterCount:
    return ParameterCount(
        all=sum(each.numel() for each in module.parameters()),
        trained=sum(each.numel() for each in module.parameters() if each.requires_grad),
    )


def _is_norm(child: nn.Module) -> bool:
    """Among a layer's children, the norms are those that are no block and yet have a weight."""
    return not isinstance(child, DecoderBlock) and bool(list(child.parameters(recurse=False)))


def _saved_by_mlp(module: nn.Module, config: PretrainedConfig) -> int:
    """Return the elements that an MLP saves for each token, or 0 for any other module."""
    if isinstance(module, TokenBlock):
        output_weight = next(module.get_submodule(module.output_name).parameters())
        width = output_weight.shape[1]
        if len(module.input_names) == 1:
            return 2 * width  # the activation's input and output
        return 4 * width  # and with a gate, the other factor and the product
    if isinstance(module, Experts):
        experts_per_token = getattr(config, "num_experts_per_tok", None) or 1
        width = len(module.shards["down_proj"].own)
        return experts_per_token * (4 * width + 2 * config.hidden_size)
    return 0
