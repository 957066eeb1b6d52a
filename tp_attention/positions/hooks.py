"""Run a positional encoding that was written for all heads on one rank's share of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..parallel.communication.collectives import gather_slices, keep_slice
from ..parallel.layers.replicas import call_with_summed_gradients
from ..parallel.layers.watchers import has_forward_pre_hook
from ..parallel.sharding.heads import HeadShare
from .encodings import DistanceBias

Encoding = Any  # a `PositionalEncoding`, or anything with an `injection_point` and that one hook
Function = Callable[..., Any]


class _ShardedHook(NamedTuple):
    """An encoding's hook, with the ways between this rank's heads and those that it works on."""

    call: Function
    to_hook: Callable[[Tensor], Tensor]
    from_hook: Callable[[Tensor], Tensor]


def injection_point(pe: Encoding) -> str | None:
    """Return which hook of `pe` counts, or None if there is no encoding. Refuse any other value."""
    if pe is None:
        return None
    point = getattr(pe, "injection_point", None)
    if point not in ("qk", "scores", "embedding"):
        raise ValueError(
            f"{type(pe).__name__}.injection_point is {point!r}; use 'qk', 'scores' or 'embedding'"
        )
    return point


def encode_qk(
    heads: HeadShare, pe: Encoding, q: Tensor, k: Tensor, q_offset: int, k_offset: int
) -> tuple[Tensor, Tensor]:
    """Run `pe.apply_to_qk` for this rank's heads. Every TP rank must call it."""
    hook = _shard_hook(heads, pe, pe.apply_to_qk)
    q, k = hook.call(hook.to_hook(q), hook.to_hook(k), q_offset=q_offset, k_offset=k_offset)
    return hook.from_hook(q), hook.from_hook(k)


def encode_scores(
    heads: HeadShare, pe: Encoding, scores: Tensor, q: Tensor, q_offset: int
) -> Tensor:
    """Run `pe.apply_to_scores` for this rank's heads. Every TP rank must call it."""
    hook = _shard_hook(heads, pe, pe.apply_to_scores)
    q_len, k_len = scores.shape[2:]
    scores = hook.call(hook.to_hook(scores), q_len, k_len, q_offset=q_offset, query=hook.to_hook(q))
    return hook.from_hook(scores)


def distance_bias(
    heads: HeadShare, pe: Encoding, q: Tensor, k_len: int, q_offset: int
) -> Callable[[slice, slice], Tensor] | None:
    """Return a function that builds any tile of one of our additive encodings, as `Mask.bias`.

    None means that the encoding's `apply_to_scores` is the user's own, and so has to be called.
    """
    is_ours = getattr(pe.apply_to_scores, "__func__", None) is DistanceBias.apply_to_scores
    if not is_ours:
        return None
    pe.check_heads(heads.total)
    q_len = q.shape[2]
    find_terms = _with_summed_gradients(heads, pe, pe.terms)
    terms = _call_as_forward(pe, find_terms, q_len, k_len, q_offset, q)

    def bias(queries: slice, keys: slice) -> Tensor:
        # Query i finds key j at index (q_len - 1 - i) + j of the terms.
        start = q_len - queries.stop + keys.start
        stop = q_len - 1 - queries.start + keys.stop
        return pe.tile(terms[:, start:stop], q[:, :, queries], keys.stop - keys.start, heads.q)

    return bias


def _shard_hook(heads: HeadShare, pe: Encoding, hook: Function) -> _ShardedHook:
    if getattr(hook, "runs_on_local_heads", False):
        local_hook = _with_summed_gradients(heads, pe, partial(hook, heads=heads.q))
        return _ShardedHook(
            call=partial(_call_as_forward, pe, local_hook),
            to_hook=lambda x: x,
            from_hook=lambda x: x,
        )
    # Every rank does all of this work, so each gets the whole gradient of the encoding's
    # parameters, and nothing has to be summed.
    heads_by_rank = [rank.q for rank in heads.plan]
    return _ShardedHook(
        call=partial(_call_as_forward, pe, hook),
        to_hook=lambda x: gather_slices(x, heads.tp, 1, heads_by_rank),
        from_hook=lambda x: keep_slice(x, heads.tp, 1, heads_by_rank),
    )


def _with_summed_gradients(heads: HeadShare, pe: Encoding, function: Function) -> Function:
    """Make `function` sum the gradients of `pe`, of which a rank finds only its own heads' term."""
    has_parameters = isinstance(pe, nn.Module) and next(pe.parameters(), None) is not None
    if not has_parameters:
        return function
    return partial(call_with_summed_gradients, pe, heads.tp, function)


def _call_as_forward(pe: Encoding, function: Function, *args: object, **kwargs: object) -> Any:
    """Call `function` in place of `pe.forward`, around which ZeRO-3 and FSDP2 gather parameters."""
    if not (isinstance(pe, nn.Module) and has_forward_pre_hook(pe)):
        return function(*args, **kwargs)
    original_forward = pe.forward
    pe.forward = function
    try:
        return pe(*args, **kwargs)
    finally:
        pe.forward = original_forward
