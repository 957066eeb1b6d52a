"""Split one attention call into blocks, tiles or documents, and join their results again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .masks import Mask


@dataclass
class AttentionInputs:
    """The inputs of one attention call, such as that for a single packed document."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask


def slice_tokens(x: Tensor, tokens: slice) -> Tensor:
    """Return `x[:, :, tokens]`, without making a view where that is all of `x`."""
    if tokens.stop - tokens.start == x.shape[2]:
        return x
    return x[:, :, tokens]


def split_into_blocks(length: int, size: int) -> list[slice]:
    """Cover `length` tokens with blocks of at most `size`. No tokens give one empty block."""
    return [slice(start, min(start + size, length)) for start in range(0, max(1, length), size)]


def split_into_tiles(
    mask: Mask, q_len: int, k_len: int, block: int
) -> Iterator[tuple[slice, list[slice]]]:
    """Yield blocks of queries, each with the spans of keys that it is to attend to.

    The keys are split at the diagonal, which leaves little or no mask to build. Where one must be
    built, a block has at most `block` queries. No tile is empty, since the CPU kernel would die.
    """
    if q_len == 0 or k_len == 0:
        yield slice(0, q_len), []
        return

    if mask.offset is None:
        size = q_len if mask.is_by_key else block
        for queries in split_into_blocks(q_len, size):
            yield queries, [slice(0, k_len)]
        return

    needs_mask = mask.window or mask.given is not None or mask.offset < 0
    size = block if needs_mask else q_len
    for queries in split_into_blocks(q_len, size):
        keys = mask.keys(queries, k_len)
        if mask.window:
            spans = [keys]
        else:
            diagonal = _clamp(queries.start + mask.offset, 0, keys.stop)
            spans = [slice(keys.start, diagonal), slice(diagonal, keys.stop)]
        yield queries, [span for span in spans if span.stop > span.start]


def split_into_documents(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask
) -> Iterator[list[AttentionInputs]]:
    """Yield the documents of each row, or of all rows at once if they are packed alike.

    The queries may be only those from `mask.offset` on. A document with none of them is left out.
    """
    assert mask.documents
    rows_each = q.shape[0] // len(mask.documents)
    q_rows = q.split(rows_each)
    k_rows = k.split(rows_each)
    v_rows = v.split(rows_each)
    for index, lengths in enumerate(mask.documents):
        given = None
        if mask.given is not None:
            given = mask.given[index * rows_each : (index + 1) * rows_each]
        row = AttentionInputs(
            q_rows[index], k_rows[index], v_rows[index], mask._replace(given=given)
        )
        yield _split_row(row, list(lengths))


def join_results(results: Sequence[Sequence[Tensor]], dim: int) -> Sequence[Tensor]:
    """Concatenate the outputs of several calls along `dim`, and likewise their log-sum-exps."""
    if len(results) == 1:
        return results[0]
    return [torch.cat(tensors, dim) for tensors in zip(*results, strict=True)]


def _split_row(row: AttentionInputs, lengths: list[int]) -> list[AttentionInputs]:
    q_len = row.q.shape[2]
    offsets = []  # how many of each document's keys come before its first query
    query_counts = []
    start = -(row.mask.offset or 0)  # of the document, counted from the first query
    for length in lengths:
        offsets.append(max(0, -start))
        query_counts.append(_clamp(start + length, 0, q_len) - _clamp(start, 0, q_len))
        start += length

    paddings: Sequence[Tensor | None] = [None] * len(lengths)
    if row.mask.given is not None:
        paddings = row.mask.given.split(lengths, 3)
    queries = row.q.split(query_counts, 2)
    keys = row.k.split(lengths, 2)
    values = row.v.split(lengths, 2)

    documents = []
    for index, count in enumerate(query_counts):
        if count > 0:
            mask = Mask(offsets[index], row.mask.window, paddings[index])
            documents.append(AttentionInputs(queries[index], keys[index], values[index], mask))
    return documents


def _clamp(number: int, low: int, high: int) -> int:
    return min(max(number, low), high)
