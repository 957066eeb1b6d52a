"""From the arguments of a transformers model to our description of the batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from ...attention.batch import Batch, find_documents
from ...cache.interface import StoreCache
from ...cache.store import PADDING, Placement
from ...positions.rope import check_positions
from ..compat import CACHE, Arguments


def token_key(kwargs: Arguments) -> str:
    if (kwargs.get("input_ids") is None) == (kwargs.get("inputs_embeds") is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    return "inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"


def cached_length(cache: object) -> int:
    return int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0


def as_noted(ids: Tensor, padding: Tensor | None) -> Tensor:
    """Ids as a store notes them, from those and their columns of the mask."""
    return ids if padding is None else ids.where(padding.to(ids.device, torch.bool), PADDING)


@contextmanager
def described(
    kwargs: Arguments, planned_length: int = 0, tentative: int = 0, padded: bool | None = None
) -> Iterator[Batch]:
    """One forward pass; a cache of ours takes its tokens when the body ends. Knowing `padded` saves a host read."""
    tokens, cache = kwargs[token_key(kwargs)], kwargs.get(CACHE)
    (rows, length), past = tokens.shape[:2], cached_length(cache)
    mask, padding, documents = kwargs.get("attention_mask"), None, None
    if mask is not None and mask.ndim != 4:
        too_long = mask.ndim == 2 and mask.shape[1] > length and cache is None
        if mask.ndim != 2 or len(mask) != rows or mask.shape[1] < past + length or too_long:
            raise ValueError(
                f"attention_mask has shape {tuple(mask.shape)}; expected {(rows, past + length)} or 4-D"
            )
        padding = mask.bool() if padded or (padded is None and not mask.all()) else None
        mask = None
    if (positions := kwargs.get("position_ids")) is None:
        positions = torch.arange(past, past + length, device=tokens.device)[None]
    else:
        check_positions(positions, rows, length)
        documents = find_documents(positions, padding) if cache is None and mask is None else None
    padding = None if padding is None else padding.to(tokens.device)

    placing: AbstractContextManager[Placement | None] = nullcontext()
    if isinstance(cache, StoreCache):
        columns = None if padding is None else padding[:, past : past + length]
        placing = cache.extend(
            rows, length, None, as_noted(tokens, columns) if tokens.ndim == 2 else None, tentative
        )
    with placing as placement:
        yield Batch(
            positions.to(tokens.device), padding=padding, documents=documents, mask=mask, placement=placement,
            planned_length=planned_length,
        )  # fmt: skip
