"""From the arguments of a transformers model to our description of the batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from ...attention.batch import Batch, find_documents
from ...attention.core.branches import FORKS
from ...cache.interface import StoreCache
from ...cache.store import PADDING, Placement
from ...positions.rope import check_positions
from ..architectures.multimodal import has_media
from ..compat import CACHE, Arguments


def token_key(kwargs: Arguments) -> str:
    """Return the keyword under which the call has its tokens."""
    has_ids = kwargs.get("input_ids") is not None
    has_embeddings = kwargs.get("inputs_embeds") is not None
    if has_ids == has_embeddings:
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    return "input_ids" if has_ids else "inputs_embeds"


def cached_length(cache: object) -> int:
    if hasattr(cache, "get_seq_length"):
        return int(cache.get_seq_length())
    return 0


def with_padding_marked(ids: Tensor, is_real: Tensor | None) -> Tensor:
    """Return ids as a store remembers them, given their columns of the padding mask."""
    if is_real is None:
        return ids
    return ids.where(is_real.to(ids.device, torch.bool), PADDING)


@contextmanager
def described(
    kwargs: Arguments, planned_length: int = 0, tentative: int = 0, padded: bool | None = None
) -> Iterator[Batch]:
    """Describe one forward pass. A cache of ours takes its tokens when the body has ended.

    Args:
        kwargs: The model's arguments.
        planned_length: The length of the whole prompt, if this pass is a chunk of it.
        tentative: How many of the last tokens may be cropped again.
        padded: Whether the mask hides any token. Knowing that saves a read to the host.
    """
    tokens = kwargs[token_key(kwargs)]
    rows, length = tokens.shape[:2]
    cache = kwargs.get(CACHE)
    past = cached_length(cache)

    mask = kwargs.get("attention_mask")
    padding = None
    if mask is not None and mask.ndim != 4:
        _check_padding_mask(mask, rows, past + length, has_cache=cache is not None)
        if padded is None:
            padded = not mask.all()
        if padded:
            padding = mask.bool()
        mask = None

    positions, axes = _text_and_axes(kwargs.get("position_ids"))
    documents = None
    if positions is None:
        positions = torch.arange(past, past + length, device=tokens.device)[None]
    else:
        check_positions(positions, rows, length)
        if cache is None and mask is None and FORKS not in kwargs:
            documents = find_documents(positions, padding)
    if padding is not None:
        padding = padding.to(tokens.device)

    with_media = has_media(kwargs)
    extending: AbstractContextManager[Placement | None] = nullcontext()
    if isinstance(cache, StoreCache):
        ids = None  # embeddings have none, and those of an image say nothing of it
        if tokens.ndim == 2 and not with_media:
            is_real = None if padding is None else padding[:, past : past + length]
            ids = with_padding_marked(tokens, is_real)
        extending = cache.extend(rows, length, None, ids, tentative)
    with extending as placement:
        yield Batch(
            positions.to(tokens.device),
            padding=padding,
            documents=documents,
            forks=kwargs.get(FORKS),
            mask=mask,
            placement=placement,
            planned_length=planned_length,
            past=past,
            axes=axes,
            has_media=with_media,
        )


def _text_and_axes(positions: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Take apart Qwen's positions: time, height and width, perhaps after those in the text."""
    if positions is None or positions.ndim != 3 or len(positions) not in (1, 3, 4):
        return positions, None
    if len(positions) == 1 or positions.shape[2] == 1:  # the axes differ only within an image
        return positions[-1], None
    return positions[0], positions[-3:]


def _check_padding_mask(mask: Tensor, rows: int, length: int, has_cache: bool) -> None:
    if mask.ndim == 2 and len(mask) == rows:
        covers_static_cache = has_cache and mask.shape[1] > length
        if mask.shape[1] == length or covers_static_cache:
            return
    raise ValueError(
        f"attention_mask has shape {tuple(mask.shape)}; expected {(rows, length)} or 4-D"
    )
