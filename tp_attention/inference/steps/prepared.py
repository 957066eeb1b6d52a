"""Choose, once for a call, whether its decode steps can do without the model's modules."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...attention.batch import Batch
from ...cache.store import Store
from ...kernels import trial
from ...parallel.layers.watchers import has_global_forward_hook, hook_count
from ...parallel.sharding.model_state import state_of
from .decoder import BareDecoder
from .on_cpu import CpuLayers, suits_cpu_layers


class PreparedStep:
    """The decode steps of one call of `generate` or of an `Engine`, on bare weights.

    It holds those weights, so it must not outlive the call. It makes the same collectives as the
    modules do, so each rank can decide for itself.

    Args:
        model: A sharded causal language model.
        store: Where its K and V are.
        keeps_split: Whether the logits are wanted as this rank's columns.
    """

    def __init__(self, model: nn.Module, store: Store, keeps_split: bool) -> None:
        self._model = model
        self._store = store
        self._keeps_split = keeps_split
        self._hooks = hook_count()
        self._cpu_layers: CpuLayers | None = None

    def logits(self, ids: Tensor, batch: Batch) -> Tensor | None:
        """Take a step with `ids` (rows, 1), or return None if the modules must take it."""
        # A streamer or a logits processor may register a hook between two steps.
        is_watched = hook_count() != self._hooks or torch.is_grad_enabled() or trial.is_traced()
        decoder = self._decoder
        if decoder is None or is_watched or torch.is_autocast_enabled(ids.device.type):
            return None
        if batch.uses_kernels:
            from .by_kernels import run_layers

            hidden = run_layers(decoder, decoder.embedding(ids), batch)
        elif self._suits_cpu_layers:
            if self._cpu_layers is None or self._cpu_layers.rows != len(ids):
                self._cpu_layers = CpuLayers(decoder, self._store, len(ids))
            hidden = self._cpu_layers(decoder.embedding(ids), batch)
        else:
            return None
        return decoder.head(hidden, keep_split=self._keeps_split)

    @cached_property
    def _decoder(self) -> BareDecoder | None:
        """It is found only when needed, since a call that replays a graph never asks."""
        state = state_of(self._model)
        structure: Any = state.structure
        if structure is None or has_global_forward_hook() or trial.is_switched_off():
            return None
        return structure.bare_decoder(self._model)

    @cached_property
    def _suits_cpu_layers(self) -> bool:
        return self._decoder is not None and suits_cpu_layers(self._decoder)
