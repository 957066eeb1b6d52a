"""The gated delta rule on this rank's heads, for every kind of batch.

A short causal convolution makes q, k and v. Each value head then keeps a matrix, its *memory*,
which every token decays, corrects towards its own value, and reads. The model's library computes
that recurrence. This file decides where each run of it starts, and where its state goes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..cache.reads import PoolPlacement
from ..cache.states import State, StateShape
from ..cache.store import Placement
from ..parallel.layers.block import Block
from .batch import Batch

# Takes what flash-linear-attention's `chunk_gated_delta_rule` does, and gives output and memory.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


class RecurrentBlock(Block):
    """A layer whose state a `ShardedCache` and an `Engine` can keep."""

    state_shape: StateShape
    state_idx: int  # its number among the model's recurrent layers


def recurrences_of(model: nn.Module) -> list[RecurrentBlock]:
    return [module for module in model.modules() if isinstance(module, RecurrentBlock)]


@dataclass
class DeltaRule:
    """One layer's computation, between its projections.

    Its methods take `x`, the convolution's input (B, T, channels), and `gates`, which is
    (B, T, 2, value heads) with the log of each token's decay and then its rate of correction.

    Attributes:
        shape: That of the state.
        key_heads: This rank's number of them.
        convolve: From (B, taps - 1 + T, channels) to the activated (B, T, channels).
        in_chunks: The recurrence for many tokens.
        by_token: The recurrence for one.
    """

    shape: StateShape
    key_heads: int
    convolve: Callable[[Tensor], Tensor]
    in_chunks: Recurrence
    by_token: Recurrence

    def run(self, x: Tensor, gates: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Go on from `state`. Return the output (B, T, value heads, size) and the new state."""
        history = self.no_history(x) if state is None else state.inputs.to(x.dtype)
        window = torch.cat([history, x], 1)
        q, k, v = self.split(self.convolve(window))
        out, memory = self.recur(q, k, v, gates, None if state is None else state.memory)
        return out, State(window[:, x.shape[1] :].clone(), memory)

    def no_history(self, x: Tensor) -> Tensor:
        """Return what the convolution sees before a text's first token."""
        return x.new_zeros(len(x), self.shape.inputs.shape[1], x.shape[2])

    def split(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn the convolution's output into q, k and v, each (B, T, value heads, its size)."""
        _, _, key_size, value_size = self.shape.memory.shape
        key_width = self.key_heads * key_size
        q, k, v = y.split([key_width, key_width, y.shape[2] - 2 * key_width], 2)
        v = v.unflatten(2, (-1, value_size))
        q = q.unflatten(2, (-1, key_size))
        k = k.unflatten(2, (-1, key_size))
        group = v.shape[2] // self.key_heads
        if group > 1:
            q = q.repeat_interleave(group, 2)
            k = k.repeat_interleave(group, 2)
        return q, k, v

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the memory after the last token."""
        is_step = q.shape[1] == 1 and memory is not None and not torch.is_grad_enabled()
        recurrence = self.by_token if is_step else self.in_chunks
        log_decay, rate = gates.unbind(2)
        return recurrence(
            q,
            k,
            v,
            g=log_decay,
            beta=rate.to(v.dtype),
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )


def run_stored(rule: DeltaRule, x: Tensor, gates: Tensor, batch: Batch, index: int) -> Tensor:
    """Go on from the state of the recurrent layer `index` in a `ShardedCache` or in a pool."""
    placement = batch.placement
    if isinstance(placement, Placement):
        layer = placement.store.states[index]
        out, state = rule.run(x, gates, layer.read(len(x)))
        layer.propose(state)
        return out

    assert isinstance(placement, PoolPlacement)
    sizes = placement.pieces or [1]
    pieces = zip(x.split(sizes, 1), gates.split(sizes, 1), placement.states, strict=True)
    outs = []
    for own_x, own_gates, (before, after) in pieces:  # a piece comes after the one that it follows
        out, after[index] = rule.run(own_x, own_gates, before.get(index))
        outs.append(out)
    return torch.cat(outs, 1)


def run_documents(rule: DeltaRule, x: Tensor, gates: Tensor, batch: Batch) -> Tensor:
    """Run each packed document by itself, so that none sees another."""
    if batch.documents is None:
        return rule.run(x, gates, None)[0]
    outs = []
    for rows, lengths in rows_by_documents(batch.documents):
        documents = zip(x[rows].split(lengths, 1), gates[rows].split(lengths, 1), strict=True)
        outs.append(torch.cat([rule.run(*document, None)[0] for document in documents], 1))
    return torch.cat(outs)


def rows_by_documents(documents: list[list[int]]) -> Iterator[tuple[slice, list[int]]]:
    """Yield rows with the lengths of their documents. A single list of them is for all rows."""
    if len(documents) == 1:
        yield slice(None), documents[0]
        return
    for row, lengths in enumerate(documents):
        yield slice(row, row + 1), lengths
