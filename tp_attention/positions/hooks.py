"""Run a positional encoding that was written for all heads on one rank's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..parallel.communication.collectives import gather_slices, keep_slice
from ..parallel.layers.replicas import call_with_summed_gradients
from ..parallel.sharding.heads import HeadShare
from .encodings import DistanceBias

Encoding = Any  # a `PositionalEncoding`, or anything with an `injection_point` and that one hook
Function = Callable[..., Any]


def injection_point(pe: Encoding) -> str | None:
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
    hook, widen, narrow = _prepare(heads, pe, pe.apply_to_qk)
    q, k = hook(widen(q), widen(k), q_offset=q_offset, k_offset=k_offset)
    return narrow(q), narrow(k)


def encode_scores(
    heads: HeadShare, pe: Encoding, scores: Tensor, q: Tensor, q_offset: int
) -> Tensor:
    hook, widen, narrow = _prepare(heads, pe, pe.apply_to_scores)
    return narrow(hook(widen(scores), *scores.shape[2:], q_offset=q_offset, query=widen(q)))


def distance_bias(
    heads: HeadShare, pe: Encoding, q: Tensor, k_len: int, q_offset: int
) -> Callable[[slice, slice], Tensor] | None:
    """The tiles of one of our additive encodings; None if its hook is anybody else's."""
    if getattr(pe.apply_to_scores, "__func__", None) is not DistanceBias.apply_to_scores:
        return None
    pe.check_heads(heads.total)
    q_len = q.shape[2]
    terms = _call(pe, _with_partial_gradients(heads, pe, pe.terms), q_len, k_len, q_offset, q)

    def bias(queries: slice, keys: slice) -> Tensor:
        span = terms[:, q_len - queries.stop + keys.start : q_len - 1 - queries.start + keys.stop]
        return pe.tile(span, q[:, :, queries], keys.stop - keys.start, heads.q)

    return bias


def _prepare(heads: HeadShare, pe: Encoding, hook: Function) -> tuple[Function, ...]:
    """The hook, and what to do to its inputs and outputs."""
    if getattr(hook, "runs_on_local_heads", False):
        local = _with_partial_gradients(heads, pe, partial(hook, heads=heads.q))
        return partial(_call, pe, local), lambda x: x, lambda x: x
    # Every rank does the whole of this work, so each gets the whole gradient of the encoding's parameters.
    group, by_rank = heads.tp, [rank.q for rank in heads.plan]
    return (
        partial(_call, pe, hook),
        lambda x: gather_slices(x, group, 1, by_rank),
        lambda x: keep_slice(x, group, 1, by_rank),
    )


def _with_partial_gradients(heads: HeadShare, pe: Encoding, function: Function) -> Function:
    if not isinstance(pe, nn.Module) or next(pe.parameters(), None) is None:
        return function
    return partial(call_with_summed_gradients, pe, heads.tp, function)


def _call(pe: Encoding, function: Function, *args: object, **kwargs: object) -> Any:
    """Call `function` as if it were `pe.forward`: ZeRO-3 and FSDP2 gather parameters only around that."""
    if not (isinstance(pe, nn.Module) and pe._forward_pre_hooks):
        return function(*args, **kwargs)
    before, pe.forward = pe.forward, function
    try:
        return pe(*args, **kwargs)
    finally:
        pe.forward = before
