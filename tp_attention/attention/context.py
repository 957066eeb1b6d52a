"""Attention under context parallelism: this rank's queries meet all K and V, which no rank keeps."""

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
    """q, k and v are this rank's tokens, and `mask` is that of the whole row. Every CP rank must call it."""
    q, kv = q.to(computed_in(q)), torch.cat([k, v], 3).to(computed_in(q))
    mask, group, outs, remade = _padded(mask, context_split), q.shape[1] // k.shape[1], [], None
    size = heads_at_once(k.shape[1], kv[:, 0].numel() * context_split.group.size)
    turns = kv.split(size, 1)
    arrivals = [context_split.gather_for_parts(turns[0], 2)]
    for index, (queries, own) in enumerate(zip(q.split(size * group, 1), turns, strict=True)):
        heads = range(index * size * group, index * size * group + queries.shape[1])
        sinks = None if scoring.sinks is None else scoring.sinks[heads.start : heads.stop]
        narrowed = mask._replace(given=for_heads(mask.given, heads)), scoring._replace(sinks=sinks)
        whole, attend_over = (
            arrivals.pop()(),
            partial(_some_heads, queries, k.shape[3], *narrowed, context_split),
        )
        arrivals += [
            context_split.gather_for_parts(each, 2) for each in turns[index + 1 : index + 2]
        ]  # these travel meanwhile
        remade = RecomputedInput(own, partial(context_split.begin_join, dim=2), remade)
        outs.append(
            remade.run(attend_over, whole) if torch.is_grad_enabled() else attend_over(whole)
        )
        del whole
    return (torch.cat(outs, 2) if outs[1:] else outs[0]).transpose(1, 2)


def heads_at_once(heads: int, elements: int) -> int:
    """From the elements of one head's whole K and V. At most half of them, or there would be nothing to overlap."""
    return max(1, min(heads // 2, GATHERED // elements))


def _some_heads(
    q: Tensor,
    key_size: int,
    mask: Mask,
    scoring: ScoreSettings,
    context_split: ContextSplit,
    whole: Tensor,
) -> Tensor:
    """(B, Q, H, D), as the output projection reads it."""
    k, v = whole.split([key_size, whole.shape[3] - key_size], 3)
    chunks = zip(q.chunk(2, 2), context_split.starts, strict=True)
    # The routes that return a log-sum-exp save views of K and V, and never copies.
    parts = (
        attend(x, k, v, _for_chunk(mask, start, context_split.chunk), scoring, return_lse=True)
        for x, start in chunks
    )
    return torch.cat([finish(part, scoring, q.dtype).transpose(1, 2) for part in parts], 1)


def _padded(mask: Mask, context_split: ContextSplit) -> Mask:
    """No token sees the padding, which comes last and joins the last document."""
    given, more = mask.given, context_split.padded - context_split.length
    if given is not None and more:
        given = F.pad(given, (0, more), value=-torch.inf if given.is_floating_point() else False)
        given = given if given.shape[2] == 1 else pad_to(given, 2, context_split.padded)
    return mask._replace(
        given=given,
        documents=mask.documents and [[*row[:-1], row[-1] + more] for row in mask.documents],
    )


def _for_chunk(mask: Mask, start: int, size: int) -> Mask:
    given = (
        mask.given
        if mask.given is None or mask.given.shape[2] == 1
        else mask.given[:, :, start : start + size]
    )
    return mask._replace(offset=None if mask.offset is None else start, given=given)
