"""A gated delta net, of which each rank keeps some key heads with all that follows them."""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.activations import ACT2FN

from ....attention.batch import BATCH, Batch
from ....attention.cached import without_gradient
from ....attention.delta import DeltaRule, RecurrentBlock, run_documents, run_stored
from ....attention.delta_context import run_across
from ....cache.states import StateShape
from ....optional import require_names
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.replicas import sum_gradients
from ....parallel.layers.watchers import is_unwatched
from ....parallel.sharding.heads import split_evenly, widened
from ....parallel.sharding.shards import Section, Shard, Sharded, shifted
from ....plans.blocks import PlannedBlock
from ....plans.in_place.mixins import mix_in
from ...architectures.roles import DeltaNetParallel
from ..blocks import DecoderBlock, refuse_other_mask

_RECURRENCES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


class DeltaNet(DecoderBlock, PlannedBlock, RecurrentBlock):
    """With one of transformers' caches, the model's own code runs. Otherwise a `DeltaRule` does."""

    conv1d: nn.Conv1d
    norm: nn.Module
    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, original: nn.Module, role: DeltaNetParallel, mesh: Mesh) -> None:
        require_names(sys.modules[type(original).__module__], *_RECURRENCES)
        super().__init__(original)
        self.role = role
        key_heads = split_evenly(role.key_heads, mesh.tp_size)
        value_heads = widened(key_heads, role.group)
        channels = _channels(role, key_heads)
        self.key_heads = len(key_heads[mesh.tp_rank])

        slices = {}
        for name in role.inputs:
            size = getattr(self, name).out_features
            slices[name] = widened(key_heads, size // role.key_heads)
        sections = {} if role.is_interleaved else {role.inputs[0]: channels}
        self.take_projections(
            mesh, slices, role.out, widened(value_heads, role.value_size), sections=sections
        )
        self.shard_parameters(mesh, {"A_log": 0, "dt_bias": 0}, value_heads)
        sum_gradients(self.norm, mesh)  # it serves all heads

        width = self.conv1d.in_channels
        (taps,) = self.conv1d.kernel_size
        self._shard_convolution(channels, mesh)
        memory_shape = (1, role.value_heads, role.key_size, role.value_size)
        self.state_shape = StateShape(
            inputs=Shard((1, taps - 1, width), 2, channels, mesh.tp_rank),
            memory=Shard(memory_shape, 1, (value_heads,), mesh.tp_rank),
        )
        self._set_local_sizes()

    def _shard_convolution(self, channels: tuple[Section, ...], mesh: Mesh) -> None:
        convolution = self.conv1d
        shards = {
            name: Shard(tuple(parameter.shape), 0, channels, mesh.tp_rank)
            for name, parameter in convolution.named_parameters()
        }
        mix_in(convolution, Sharded).keep_shares(mesh, shards)
        own = len(convolution.weight)
        vars(convolution).update(in_channels=own, out_channels=own, groups=own)

    def _set_local_sizes(self) -> None:
        """Tell the original's code how many heads it has on this rank."""
        for name in ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"):
            whole = getattr(self.original, name)
            setattr(self.original, name, whole * self.key_heads // self.role.key_heads)

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: Any) -> Tensor:
        batch: Batch = kwargs.pop(BATCH)
        if batch.unread_mask is not None and kwargs.get("attention_mask") is not None:
            refuse_other_mask(batch, kwargs)
        if batch.mask is not None:
            raise ValueError(
                "a linear-attention layer cannot follow a 4-D attention_mask; pass a 2-D one, and "
                "mark packed documents with position_ids that restart"
            )
        is_real = _real_tokens(batch)
        has_cache = any(isinstance(value, Cache) for value in kwargs.values())
        if has_cache and batch.placement is None:
            x, _ = self.enter(hidden_states, (), batch.length)
            return self.original_forward(x, *args, **kwargs | {"attention_mask": is_real})

        projected = self.project(hidden_states, self.input_names, batch.length)
        if is_real is not None:  # as if the hidden states were zero there
            projected = [each * is_real[..., None] for each in projected]
        x, z, rate, step = self._parts_of(*projected)
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        gates = torch.stack([log_decay, rate.sigmoid().to(log_decay.dtype)], 2)

        out = self._mix(x, gates, batch)
        size = self.role.value_size
        out = self.norm(out.reshape(-1, size), z.reshape(-1, size))
        return self.join(out.view(*x.shape[:2], -1))

    def _parts_of(self, *projected: Tensor) -> tuple[Tensor, ...]:
        """Return the convolution's input, the output's gate, and the two gates' inputs."""
        if not self.role.is_interleaved:
            return projected
        q, k, v, z, rate, step = self.original.fix_query_key_value_ordering(*projected)
        return torch.cat([each.flatten(2) for each in (q, k, v)], 2), z, rate, step

    def _mix(self, x: Tensor, gates: Tensor, batch: Batch) -> Tensor:
        code = sys.modules[type(self.original).__module__]
        # These are flash-linear-attention's where that is installed.
        in_chunks, by_token = (
            vars(self.original).get(name.removeprefix("torch_")) or getattr(code, name)
            for name in _RECURRENCES
        )
        rule = DeltaRule(self.state_shape, self.key_heads, self._convolve, in_chunks, by_token)
        if batch.placement is not None:
            return without_gradient(partial(run_stored, rule, x, gates, batch, self.state_idx))
        if batch.context_split is not None:
            return run_across(rule, x, gates, batch.documents, batch.context_split)
        return run_documents(rule, x, gates, batch)

    def _convolve(self, window: Tensor) -> Tensor:
        convolution = self.conv1d
        (taps,) = convolution.kernel_size
        length = window.shape[1] - (taps - 1)
        if length == 1 and is_unwatched(convolution):  # a call would cost far more than the sum
            y = (window.float() * convolution.weight[:, 0].T).sum(1, keepdim=True).to(window.dtype)
            if convolution.bias is not None:
                y = y + convolution.bias
        else:  # it pads both ends itself
            y = convolution(window.mT).narrow(2, taps - 1, length).mT
        return ACT2FN[self.original.activation](y)


def _channels(role: DeltaNetParallel, key_heads: Section) -> tuple[Section, ...]:
    """Return the sections of the convolution's channels, which are all of q, then k, then v."""
    keys = widened(key_heads, role.key_size)
    values = widened(key_heads, role.group * role.value_size)
    key_width = role.key_heads * role.key_size
    return keys, shifted(keys, key_width), shifted(values, 2 * key_width)


def _real_tokens(batch: Batch) -> Tensor | None:
    """Return which of this rank's new tokens are no padding, (B, Q), or None if all are."""
    if batch.padding is None or batch.uses_kernels:  # a decode step has no padding of its own
        return None
    if batch.context_split is not None:
        return batch.context_split.take(batch.padding)
    return batch.padding[:, batch.past : batch.past + batch.length]
