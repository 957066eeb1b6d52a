"""Attention under context parallelism: this rank's queries meet all K and V, which no rank keeps.

K and V are gathered for a few heads at a time. Those of the next heads travel while attention runs,
and backward gathers them again in place of saving them.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel.communication.collectives import pad_to
from ..parallel.communication.context import ContextSplit
from ..parallel.layers.recompute import RecomputedInput
from ..parallel.layers.sequence import computed_in
from .core.attend import attend
from .core.masks import Mask, for_heads
from .core.parts import ScoreSettings, finish

GATHERED = 1 << 27  # elements of K and V at a time, unless one head has more


@torch.compiler.disable
def attend_across(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, context_split: ContextSplit
) -> Tensor:
    """Attend from this rank's tokens to the whole row. Every CP rank must call it.

    q, k, v and the result are (B, heads, this rank's tokens, D). `mask` is that of the whole row.
    """
    dtype = computed_in(q)
    q = q.to(dtype)
    kv = torch.cat([k, v], 3).to(dtype)  # one collective then carries both
    mask = _pad_mask(mask, context_split)

    kv_heads_per_turn = heads_at_once(k.shape[1], kv[:, 0].numel() * context_split.group.size)
    q_heads_per_turn = kv_heads_per_turn * (q.shape[1] // k.shape[1])
    kv_turns = kv.split(kv_heads_per_turn, 1)
    q_turns = q.split(q_heads_per_turn, 1)

    outs = []
    recomputed = None
    in_flight = [context_split.gather_for_parts(kv_turns[0], 2)]
    for turn, (own_q, own_kv) in enumerate(zip(q_turns, kv_turns, strict=True)):
        whole_kv = in_flight.pop()()  # the finished gather's buffer is freed before the next begins
        if turn + 1 < len(kv_turns):
            in_flight.append(context_split.gather_for_parts(kv_turns[turn + 1], 2))

        first_head = turn * q_heads_per_turn
        attend_to = partial(
            _attend_own_chunks,
            own_q,
            heads=range(first_head, first_head + own_q.shape[1]),
            mask=mask,
            scoring=scoring,
            context_split=context_split,
        )
        recomputed = RecomputedInput(own_kv, partial(context_split.begin_join, dim=2), recomputed)
        if torch.is_grad_enabled():
            outs.append(recomputed.run(attend_to, whole_kv))
        else:
            outs.append(attend_to(whole_kv))
        del whole_kv

    out = torch.cat(outs, 2) if len(outs) > 1 else outs[0]
    return out.transpose(1, 2)


def heads_at_once(heads: int, elements: int) -> int:
    """Return how many KV heads to gather at a time, if one head's whole K and V have `elements`.

    That is at most half of them, or there would be no work to overlap with the gathering.
    """
    return max(1, min(heads // 2, GATHERED // elements))


def _attend_own_chunks(
    q: Tensor,
    whole_kv: Tensor,
    *,
    heads: range,
    mask: Mask,
    scoring: ScoreSettings,
    context_split: ContextSplit,
) -> Tensor:
    """Attend from this rank's two chunks of the row, for those of its `heads` that q holds.

    The result is (B, Q, H, D), as the output projection reads it.
    """
    key_size = q.shape[3]
    k, v = whole_kv.split([key_size, whole_kv.shape[3] - key_size], 3)
    mask = mask._replace(given=for_heads(mask.given, heads))
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=scoring.sinks[heads.start : heads.stop])

    outs = []
    for chunk, start in zip(q.chunk(2, 2), context_split.starts, strict=True):
        chunk_mask = _mask_for_chunk(mask, start, context_split.chunk)
        # The routes that return a log-sum-exp save views of K and V, and never copies.
        part = attend(chunk, k, v, chunk_mask, scoring, return_lse=True)
        outs.append(finish(part, scoring, q.dtype).transpose(1, 2))
    return torch.cat(outs, 1)


def _pad_mask(mask: Mask, context_split: ContextSplit) -> Mask:
    """Extend the mask over the tokens that fill the row up to equal chunks.

    No real token sees those. They come last, and join the last document.
    """
    extra = context_split.padded - context_split.length
    given = mask.given
    if given is not None and extra:
        hidden = -torch.inf if given.is_floating_point() else False
        given = F.pad(given, (0, extra), value=hidden)
        if given.shape[2] != 1:
            given = pad_to(given, 2, context_split.padded)
    documents = mask.documents
    if documents:
        documents = [[*lengths[:-1], lengths[-1] + extra] for lengths in documents]
    return mask._replace(given=given, documents=documents)


def _mask_for_chunk(mask: Mask, start: int, size: int) -> Mask:
    """Narrow the whole row's mask to the `size` queries from `start` on."""
    if mask.offset is not None:
        mask = mask._replace(offset=start)
    if mask.given is not None and mask.given.shape[2] != 1:
        mask = mask._replace(given=mask.given[:, :, start : start + size])
    return mask
