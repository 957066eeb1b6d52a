"""The gated delta rule under context parallelism, where no rank waits for an earlier one.

The rule is linear in its memory. So a chunk's outputs and its final memory are what they would be
from a memory of zero, plus some matrix times the memory that really comes in. One run finds both,
with an identity matrix beside the memory. The ranks exchange those summaries of their chunks, and
each works out the incoming memory of its own.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..parallel.communication.context import ContextSplit
from .delta import DeltaRule, rows_by_documents


@dataclass
class _Chunk:
    """What a chunk gives for some rows, before the incoming memory is known.

    Attributes:
        out: (B, T, heads, value size), from a memory of zero.
        reader: (B, T, heads, key size): how each output reads the incoming memory.
        summary: (B, heads, key size, value size + key size): the final memory from zero, and beside
            it the matrix by which the incoming one adds to that.
    """

    out: Tensor
    reader: Tensor
    summary: Tensor


@torch.compiler.disable
def run_across(
    rule: DeltaRule,
    x: Tensor,
    gates: Tensor,
    documents: list[list[int]] | None,
    split: ContextSplit,
) -> Tensor:
    """Return the outputs of this rank's tokens. Every CP rank must call it.

    `documents` are those of the whole rows.
    """
    own_x = x.chunk(2, 1)
    histories = _histories(own_x, rule.no_history(x), split)
    chunks = []
    for inputs in zip(own_x, gates.chunk(2, 1), histories, split.starts, strict=True):
        *tensors, start = inputs
        by_rows = [
            _summarise(rule, *(tensor[rows] for tensor in tensors), start=start, lengths=lengths)
            for rows, lengths in rows_by_documents(documents or [[split.length]])
        ]
        chunks.append(_joined(by_rows))

    summaries = _gather_chunks(torch.stack([chunk.summary for chunk in chunks], 1), split)
    outs = []
    with torch.autocast(x.device.type, enabled=False):  # the memory stays in float32
        for chunk, start in zip(chunks, split.starts, strict=True):
            incoming = _memory_after(summaries[:, : start // split.chunk])
            read = torch.einsum("bthk,bhkv->bthv", chunk.reader.float(), incoming)
            outs.append((chunk.out + read).to(chunk.out.dtype))
    return torch.cat(outs, 1)


def _gather_chunks(part: Tensor, split: ContextSplit) -> Tensor:
    """Gather something that has equally many entries along dimension 1 for each chunk, in order."""
    entries = part.shape[1] * split.group.size
    return ContextSplit(entries, split.group).gather_for_parts(part, 1)()


def _histories(own_x: tuple[Tensor, ...], no_history: Tensor, split: ContextSplit) -> list[Tensor]:
    """Return the convolution's inputs just before each of this rank's chunks."""
    needed = no_history.shape[1]
    given = min(needed, split.chunk)  # by each chunk
    tails = _gather_chunks(torch.cat([x[:, split.chunk - given :] for x in own_x], 1), split)
    tails = torch.cat([no_history, tails], 1)
    return [tails.narrow(1, start // split.chunk * given, needed) for start in split.starts]


def _summarise(
    rule: DeltaRule, x: Tensor, gates: Tensor, history: Tensor, *, start: int, lengths: list[int]
) -> _Chunk:
    """Run the chunk that begins at token `start`, in rows with documents of those `lengths`."""
    size = x.shape[1]
    beginnings = [position - start for position in accumulate(lengths[:-1], initial=0)]
    earlier_tokens = -max(each for each in beginnings if each <= 0)  # of the first document here
    edges = [0, *(each for each in beginnings if 0 < each < size), size]
    first, *others = (slice(*edge) for edge in pairwise(edges))

    # What must not count is multiplied by zero, so that backward still makes the collectives.
    distances = torch.arange(history.shape[1], 0, -1, device=x.device)
    history = history * (distances <= earlier_tokens)[:, None]
    y = rule.convolve(torch.cat([history, x[:, first]], 1))
    # With the identity beside it the recurrence would save far more, so backward runs it again.
    wide_out, summary = checkpoint(
        _recur_with_identity, rule, y, gates[:, first], earlier_tokens > 0, use_reentrant=False
    )
    key_size, value_size = rule.shape.memory.shape[2:]
    out, reader = wide_out.split([value_size, key_size], 3)

    outs = [out]
    for tokens in others:
        out, state = rule.run(x[:, tokens], gates[:, tokens], None)
        outs.append(out)
        summary = F.pad(state.memory, (0, key_size))
    reader = F.pad(reader, (0, 0, 0, 0, 0, size - first.stop))
    return _Chunk(torch.cat(outs, 1), reader, summary)


def _recur_with_identity(
    rule: DeltaRule, y: Tensor, gates: Tensor, goes_on: bool
) -> tuple[Tensor, Tensor]:
    """Run values that are widened by zeros, from a memory that is zero and then an identity."""
    q, k, v = rule.split(y)
    rows, _, heads, key_size = k.shape
    identity = torch.eye(key_size, dtype=torch.float32, device=y.device)
    memory = F.pad(identity if goes_on else 0 * identity, (v.shape[3], 0))
    memory = memory.expand(rows, heads, -1, -1).contiguous()
    return rule.recur(q, k, F.pad(v, (0, key_size)), gates, memory)


def _joined(by_rows: list[_Chunk]) -> _Chunk:
    if len(by_rows) == 1:
        return by_rows[0]
    return _Chunk(
        out=torch.cat([chunk.out for chunk in by_rows]),
        reader=torch.cat([chunk.reader for chunk in by_rows]),
        summary=torch.cat([chunk.summary for chunk in by_rows]),
    )


def _memory_after(summaries: Tensor) -> Tensor:
    """Return the memory after the chunks with these `summaries`, which dimension 1 counts."""
    rows, _, heads, key_size, width = summaries.shape
    memory = summaries.new_zeros(rows, heads, key_size, width - key_size)
    for summary in summaries.unbind(1):
        from_zero, transition = summary.split([width - key_size, key_size], 3)
        memory = from_zero + transition @ memory
    return memory
