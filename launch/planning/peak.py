"""The peak memory of a training step on the fullest rank, from a model without weights.

It counts the tensors that are alive at the four moments at which a peak can fall. `benchmarks long_rows` compares that
with real steps.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PretrainedConfig

from ...attention.context import heads_at_once
from ...hf.modules.hosted.experts import Experts
from ...hf.modules.tuned import DecoderBlock, TokenBlock
from ...inference.sharded_cache import attentions_of
from ...parallel.layers.recompute import count_pieces
from ...parallel.loss.scores import chunk_rows
from ...parallel.sharding.heads import split_evenly
from ...zero.config import read_config, setting
from ..training.model import dtype_for, outline
from ..training.settings import Settings


class Peak(NamedTuple):
    """Bytes, at the fullest moment."""

    state: int  # weights, gradients, the optimizer's state, and copies of those on their way
    kept: int  # activations that wait for backward
    working: int  # those of the layer or the loss that is being computed
    on_host: int = 0  # offloaded, and no part of the total

    @property
    def total(self) -> int:
        return self.state + self.kept + self.working


class _Count(NamedTuple):
    """Parameters."""

    all: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "_Count":
        sizes = [(each.numel(), each.requires_grad) for each in parameters]
        return cls(
            sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
        )


class Share:
    """The sizes of the first TP rank, which has the most."""

    def __init__(self, settings: Settings, config: PretrainedConfig, tp: int) -> None:
        model = outline(settings, config, tp)
        layers = next(each.layers for each in model.modules() if hasattr(each, "layers"))
        layer, attention = (
            max(layers, key=lambda each: _Count.of(each.parameters())),
            attentions_of(model)[0],
        )
        self.tp, self.layers, self.hidden = tp, len(layers), config.hidden_size
        self.whole, self.layer, self.in_layers = (
            _Count.of(x.parameters()) for x in (model, layer, layers)
        )
        self.head = _Count.of(model.get_output_embeddings().parameters())
        self.vocabulary = len(split_evenly(config.vocab_size, tp)[0])
        heads, is_latent = attention.heads, attention.cache_shape().latent is not None
        self.q_heads, self.kv_heads = len(heads.q), len(heads.q if is_latent else heads.kv)
        self.head_dim = attention.head_dim + (config.qk_rope_head_dim if is_latent else 0)
        self.has_qk_norm = hasattr(attention, "q_norm")
        self.norms = sum(
            not isinstance(x, DecoderBlock) and bool(x._parameters) for x in layer.children()
        )
        self.mlp = sum(_mlp_width(each, config) for each in layer.modules())


def _mlp_width(module: nn.Module, config: PretrainedConfig) -> int:
    """The elements that it saves for each token."""
    if isinstance(module, TokenBlock):
        output = next(module.get_submodule(module.output_name).parameters())
        return (2 if len(module.input_names) == 1 else 4) * output.shape[1]
    if isinstance(module, Experts):
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        return chosen * (4 * len(module.shards["down_proj"].own) + 2 * config.hidden_size)
    return 0


class Step:
    """One layout, with a run's settings. `device` is "cuda" or "cpu"."""

    def __init__(self, share: Share, settings: Settings, cp: int, dp: int, device: str) -> None:
        self.share, self.settings, self.cp, self.replicas, self.device = (
            share,
            settings,
            cp,
            cp * dp,
            device,
        )
        self.accumulates = settings.batch_size > settings.micro_batch_size * dp
        self.stored = dtype_for(settings).itemsize  # of weights, and so of the residual stream
        self.computed = 4 if settings.precision == "float32" else 2
        zero = (
            setting(read_config(settings.deepspeed), "zero_optimization") or {}
            if settings.deepspeed
            else {}
        )
        self.stage = (
            zero.get("stage", 0)
            if settings.deepspeed
            else 3 * (settings.fsdp and self.replicas > 1)
        )
        self.optimizer_is_here = device == "cpu" or setting(zero, "offload_optimizer.device") in (
            None,
            "none",
        )
        # ZeRO-3 leaves the last layers gathered for backward: those that it will read again within so many elements.
        distance = zero.get("stage3_max_reuse_distance")
        distance = distance if isinstance(distance, int | float) else 1e9
        self.gathered = (
            self.stored * int(min(share.whole.all, distance // 2)) if zero.get("stage") == 3 else 0
        )

    def peak(self, length: int) -> Peak:
        share, (at_rest, gradients, in_layer, in_step) = self.share, self._state()
        kept, in_backward, in_loss = self._activations(length)
        on_host = share.layers * kept * (self.settings.offload_activations and self.device != "cpu")
        all_kept, head = share.layers * kept - on_host, self.stored * share.head.trained
        # Gradients appear as activations go, unless an earlier micro-batch or a wrapper has made room for them.
        early = (
            gradients if self.accumulates or (self.replicas > 1 and not self.settings.fsdp) else 0
        )
        for_head = 4 * share.head.trained + (self.computed < 4) * 2 * (
            share.head.all + share.head.trained
        )
        moments = [
            Peak(at_rest + self.gathered + early + for_head, all_kept, in_loss),
            Peak(at_rest + self.gathered + early + head + in_layer, all_kept, in_backward),
            Peak(at_rest + gradients + head + in_layer, kept * (not on_host), in_backward),
            Peak(at_rest + gradients + in_step, 0, 0),
        ]
        return max(moments, key=lambda moment: moment.total)._replace(on_host=on_host)

    def _state(self) -> tuple[int, int, int, int]:
        """What is always there; the gradients; and what comes on top in a layer's backward, and in the step."""
        share, size, is_deepspeed = self.share, self.stored, bool(self.settings.deepspeed)
        by_optimizer, by_gradients, by_weights = (
            self.replicas if self.stage >= least else 1 for least in (1, 2, 3)
        )
        trained, has_master = share.whole.trained, is_deepspeed and (size < 4 or self.stage > 0)
        own = 4 * trained // by_optimizer * self.optimizer_is_here
        at_rest = size * share.whole.all // by_weights + (2 + has_master) * own
        gradients = (size if is_deepspeed else 4) * trained // by_gradients
        in_layer, in_step = size * share.layer.trained, 0
        if is_deepspeed:  # a float32 copy of the gradients, and what AdamW makes of it
            in_step = (
                (has_master + 2) * own
                if self.stage
                else has_master * own + size * share.head.trained
            )
            in_layer += (self.stage == 3) * size * share.layer.all
        elif (
            self.stage
        ):  # FSDP2 keeps what is outside the layers gathered, and gathers one layer ahead
            outside = _Count(*(a - b for a, b in zip(share.whole, share.in_layers, strict=True)))
            at_rest += size * outside.all
            in_layer += size * (3 * share.layer.all + share.layer.trained)
            in_step = 2 * size * outside.trained
        return at_rest, gradients, in_layer, in_step

    def _activations(self, length: int) -> tuple[int, int, int]:
        """What each layer keeps; and what comes on top in a layer's backward, and in the loss."""
        share, settings, size, cp = self.share, self.settings, self.computed, self.cp
        own = length if cp == 1 else 2 * math.ceil(length / (2 * cp))
        tokens, ranks = (
            settings.micro_batch_size * own,
            share.tp if settings.sequence_parallel else 1,
        )
        whole, part = (
            tokens * share.hidden,
            tokens * share.hidden // ranks,
        )  # elements of a hidden state
        q, kv = (tokens * heads * share.head_dim for heads in (share.q_heads, 2 * share.kv_heads))
        residual, mlp = self.stored * part, size * tokens * share.mlp

        norms = share.norms * (4 * part + residual)
        # Under autocast each projection that is called has its own cast, and PEFT makes one by way of float32.
        is_called = share.tp == 1 or (bool(settings.deepspeed) and self.stage == 3)
        is_cast, adapts = size < self.stored and ranks == 1 and is_called, settings.lora is not None
        inputs = size * (
            6 * whole
            if adapts and size < 4
            else 2 * whole
            if adapts
            else part * (5 if is_cast else 2)
        )
        for_adapter = adapts * (size < 4) * mlp // 2
        attention = size * (q * (2 + (cp > 1)) + kv) + share.has_qk_norm * (4 + self.stored) * (
            q + kv // 2
        )
        for_attention = size * (2 * q + kv) + (ranks > 1) * size * whole
        if (
            cp > 1
        ):  # some heads' whole K and V and their gradients; the next ones' arrive, and the last ones' leave
            one = cp * kv // share.kv_heads
            heads = heads_at_once(share.kv_heads, one)
            under_way = min(2, math.ceil(share.kv_heads / heads) - 1)
            for_attention += heads * (
                one * ((3 + under_way) * size + 4) + (2 + size) * q // share.kv_heads
            )
        if ranks > 1:  # the gathered input again, and the projections' gradients of it
            for_attention = max(for_attention, 4 * size * whole - attention)
        rows = min(tokens, chunk_rows(share.vocabulary, self.device))
        in_loss = 4 * part + residual + 3 * self.stored * whole + 2 * 4 * rows * share.vocabulary
        if not settings.activation_checkpointing:
            return (
                norms + inputs + attention + mlp,
                residual + mlp // 2 + for_adapter + (ranks > 1) * 2 * size * whole,
                in_loss,
            )

        pieces = count_pieces(own, self.device)
        again = (norms if pieces == 1 else share.norms * residual) - residual + inputs + attention
        for_mlp = (
            (3 * mlp // 2 + for_adapter) // pieces
            + 2 * residual * (pieces > 1)
            + (ranks > 1) * 2 * size * whole // pieces
        )
        return (
            residual,
            max(again + residual + for_mlp, attention + inputs + residual + for_attention),
            in_loss,
        )
