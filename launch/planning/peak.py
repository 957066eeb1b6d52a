"""The peak memory of a training step on the fullest rank, from a model without weights.

It counts the tensors that are alive at the four moments at which a peak can fall.
`python -m benchmarks long_rows` compares that with real steps. Sizes are bytes unless they say so.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...attention.context import heads_at_once
from ...parallel.layers.recompute import count_pieces
from ...parallel.loss.scores import chunk_rows
from ...zero.config import read_config, setting
from ..training.model import dtype_for
from ..training.settings import Settings
from .footprint import FLOAT32
from .sizes import RankSizes

_DEFAULT_REUSE_DISTANCE = 1e9  # DeepSpeed's, in elements


@dataclass
class Peak:
    """What is in memory at the fullest moment of a step."""

    state: int  # weights, gradients, the optimizer's state, and copies of those on their way
    kept: int  # activations that wait for backward
    working: int  # activations of the layer or the loss that is being computed
    on_host: int = 0  # offloaded activations, which are no part of the total

    @property
    def total(self) -> int:
        return self.state + self.kept + self.working


@dataclass
class _State:
    """The memory that does not depend on the length of the rows."""

    at_rest: int  # what is always there
    gradients: int
    in_layer: int  # what comes on top during a layer's backward
    in_update: int  # and during the optimizer's step


class TrainingStep:
    """A step with a run's settings, in one layout. `device` is "cuda" or "cpu"."""

    def __init__(self, sizes: RankSizes, settings: Settings, cp: int, dp: int, device: str) -> None:
        self.sizes = sizes
        self.settings = settings
        self.cp = cp
        self.device = device
        # The bytes of one element. The residual stream has the dtype of the weights.
        self.weight_size = dtype_for(settings).itemsize
        self.compute_size = FLOAT32 if settings.precision == "float32" else 2

        self._replicas = cp * dp  # the ranks that share gradients
        self._accumulates = settings.batch_size > settings.micro_batch_size * dp
        self._zero: dict[str, Any] = {}
        self.stage = 0  # ZeRO's
        if settings.deepspeed:
            self._zero = setting(read_config(settings.deepspeed), "zero_optimization") or {}
            self.stage = self._zero.get("stage", 0)
        elif settings.fsdp and self._replicas > 1:
            self.stage = 3  # FSDP2 partitions the same tensors

    def peak(self, length: int) -> Peak:
        """Return the fullest moment of a step on rows of `length` tokens."""
        state = self._state()
        activations = _Activations(self, length)
        kept_by_one = activations.kept_by_a_layer()
        kept_by_all = self.sizes.layers * kept_by_one
        on_host = 0
        if self.settings.offload_activations and self.device != "cpu":
            on_host = kept_by_all
            kept_by_one = kept_by_all = 0

        # Gradients appear as activations go, unless an earlier micro-batch or a wrapper has made
        # room for them.
        after_forward = state.at_rest + self._left_gathered()
        if self._accumulates or (self._replicas > 1 and not self.settings.fsdp):
            after_forward += state.gradients
        after_backward = state.at_rest + state.gradients

        head = self.sizes.in_head
        for_loss = FLOAT32 * head.trained
        if self.compute_size < FLOAT32:  # the head's weight and gradient in 16 bits
            for_loss += self.compute_size * (head.all + head.trained)
        for_layer = self.weight_size * head.trained + state.in_layer
        in_backward = activations.in_backward()

        moments = [
            Peak(after_forward + for_loss, kept_by_all, activations.in_loss()),  # the loss
            Peak(after_forward + for_layer, kept_by_all, in_backward),  # the last layer's backward
            Peak(after_backward + for_layer, kept_by_one, in_backward),  # the first layer's
            Peak(after_backward + state.in_update, 0, 0),  # the optimizer's step
        ]
        fullest = max(moments, key=lambda moment: moment.total)
        return replace(fullest, on_host=on_host)

    def _partitioned(self, size: int, from_stage: int) -> int:
        """Return this rank's share of something that the replicas partition from that stage on."""
        if self.stage >= from_stage:
            return size // self._replicas
        return size

    def _state(self) -> _State:
        if self.settings.deepspeed:
            return self._deepspeed_state()
        return self._torch_state()

    def _torch_state(self) -> _State:
        """Count for AdamW on one replica, under DDP, or under FSDP2."""
        size = self.weight_size
        model = self.sizes.in_model
        layer = self.sizes.in_one_layer
        weights = self._partitioned(size * model.all, from_stage=3)
        moment = self._partitioned(FLOAT32 * model.trained, from_stage=1)
        state = _State(
            at_rest=weights + 2 * moment,
            gradients=self._partitioned(FLOAT32 * model.trained, from_stage=2),
            in_layer=size * layer.trained,
            in_update=0,
        )
        if self.stage:  # FSDP2 keeps what is outside the layers whole, and gathers a layer ahead
            outside = self.sizes.outside_layers
            state.at_rest += size * outside.all
            state.in_layer += size * (3 * layer.all + layer.trained)
            state.in_update = 2 * size * outside.trained
        return state

    def _deepspeed_state(self) -> _State:
        size = self.weight_size
        model = self.sizes.in_model
        layer = self.sizes.in_one_layer
        weights = self._partitioned(size * model.all, from_stage=3)

        moment = self._partitioned(FLOAT32 * model.trained, from_stage=1)
        offloads_to = setting(self._zero, "offload_optimizer.device")
        if self.device != "cpu" and offloads_to not in (None, "none"):
            moment = 0
        has_master_weights = size < FLOAT32 or self.stage > 0
        master = moment if has_master_weights else 0

        in_layer = size * layer.trained
        if self.stage == 3:
            in_layer += size * layer.all
        in_update = master  # a float32 copy of the gradients, and then what AdamW makes of it
        if self.stage:
            in_update += 2 * moment
        else:
            in_update += size * self.sizes.in_head.trained
        return _State(
            at_rest=weights + master + 2 * moment,
            gradients=self._partitioned(size * model.trained, from_stage=2),
            in_layer=in_layer,
            in_update=in_update,
        )

    def _left_gathered(self) -> int:
        """ZeRO-3 keeps the layers gathered that backward reads again within so many elements."""
        if self._zero.get("stage") != 3:
            return 0
        distance = self._zero.get("stage3_max_reuse_distance")
        if not isinstance(distance, int | float):
            distance = _DEFAULT_REUSE_DISTANCE
        return self.weight_size * int(min(self.sizes.in_model.all, distance // 2))


class _Activations:
    """The activations of one micro-batch on one rank."""

    def __init__(self, step: TrainingStep, length: int) -> None:
        sizes = step.sizes
        self._step = step
        self._recomputes = step.settings.activation_checkpointing
        self._sequence_ranks = sizes.tp if step.settings.sequence_parallel else 1

        self._own_length = length
        if step.cp > 1:  # a rank takes two of 2 × cp chunks
            self._own_length = 2 * math.ceil(length / (2 * step.cp))
        self._tokens = step.settings.micro_batch_size * self._own_length

        # These four are numbers of elements.
        self._hidden = self._tokens * sizes.hidden  # a hidden state inside a block
        self._own_hidden = self._hidden // self._sequence_ranks  # and between two blocks
        self._q = self._tokens * sizes.q_heads * sizes.head_dim
        self._kv = 2 * self._tokens * sizes.kv_heads * sizes.head_dim

        self._residual = step.weight_size * self._own_hidden
        self._saved_by_norm = FLOAT32 * self._own_hidden + self._residual
        self._saved_by_mlp = step.compute_size * self._tokens * sizes.mlp_saved_per_token

    def kept_by_a_layer(self) -> int:
        """Return what each layer keeps from forward until its backward."""
        if self._recomputes:
            return self._residual
        norms = self._step.sizes.norms_per_layer * self._saved_by_norm
        return norms + self._saved_inputs() + self._saved_by_attention() + self._saved_by_mlp

    def in_loss(self) -> int:
        """Return what the loss needs on top of what the layers keep."""
        vocabulary = self._step.sizes.vocabulary
        rows = min(self._tokens, chunk_rows(vocabulary, self._step.device))
        logits = FLOAT32 * rows * vocabulary
        return self._saved_by_norm + 3 * self._step.weight_size * self._hidden + 2 * logits

    def in_backward(self) -> int:
        """Return what one layer's backward needs on top of what the layers keep."""
        step = self._step
        for_adapter = 0
        if step.settings.lora is not None and step.compute_size < FLOAT32:
            for_adapter = self._saved_by_mlp // 2
        gathered = 0  # the MLP's whole input, and its gradient
        if self._sequence_ranks > 1:
            gathered = 2 * step.compute_size * self._hidden
        if not self._recomputes:
            return self._residual + self._saved_by_mlp // 2 + for_adapter + gathered

        # The layer runs again, its MLP in pieces of the row. Either block may need the most.
        pieces = count_pieces(self._own_length, step.device)
        recomputed = self._saved_inputs() + self._saved_by_attention()
        in_mlp = (3 * self._saved_by_mlp // 2 + for_adapter) // pieces + gathered // pieces
        if pieces == 1:
            in_mlp += step.sizes.norms_per_layer * self._saved_by_norm
        else:
            in_mlp += (step.sizes.norms_per_layer + 2) * self._residual
        in_attention = self._residual + self._in_attention_backward()
        return recomputed + max(in_mlp, in_attention)

    def _saved_inputs(self) -> int:
        """Return what the projections of a layer's two blocks save of their inputs."""
        step = self._step
        if step.settings.lora is not None:
            # Under autocast, PEFT makes its own cast by way of float32.
            copies = 6 if step.compute_size < FLOAT32 else 2
            return copies * step.compute_size * self._hidden

        # Under autocast, each projection that is called as a module makes its own cast.
        is_zero3 = bool(step.settings.deepspeed) and step.stage == 3
        is_called = step.sizes.tp == 1 or is_zero3
        is_cast = step.compute_size < step.weight_size and self._sequence_ranks == 1
        copies = 5 if is_called and is_cast else 2
        return copies * step.compute_size * self._own_hidden

    def _saved_by_attention(self) -> int:
        step = self._step
        total = step.compute_size * (2 * self._q + self._kv)  # Q, the output, K and V
        if step.cp > 1:
            total += step.compute_size * self._q
        if step.sizes.has_qk_norm:
            total += (FLOAT32 + step.weight_size) * (self._q + self._kv // 2)
        return total

    def _in_attention_backward(self) -> int:
        size = self._step.compute_size
        total = size * (2 * self._q + self._kv)  # the gradients of what it saves
        if self._step.cp > 1:
            total += self._gathered_kv()
        if self._sequence_ranks > 1:
            total += size * self._hidden
            # Later come the gathered input again, and the projections' gradients of it.
            total = max(total, 4 * size * self._hidden - self._saved_by_attention())
        return total

    def _gathered_kv(self) -> int:
        """Context parallelism holds the whole K and V of some heads at a time, with gradients."""
        size = self._step.compute_size
        kv_heads = self._step.sizes.kv_heads
        elements_per_head = self._step.cp * self._kv // kv_heads
        heads = heads_at_once(kv_heads, elements_per_head)
        # Meanwhile the next heads arrive, and the gradients of the last ones leave.
        under_way = min(2, math.ceil(kv_heads / heads) - 1)
        for_kv = elements_per_head * ((3 + under_way) * size + FLOAT32)
        for_queries = (2 + size) * self._q // kv_heads
        return heads * (for_kv + for_queries)
