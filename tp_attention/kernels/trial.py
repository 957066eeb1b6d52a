"""The trial by which a fast route earns its place: at first use it must agree with its plain twin, and not be slower.

Each process compares the two once for each kind of call. The timing is done once for the machine and kept on disk, as
is every failure, so that runs repeat bit for bit.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from . import measure, verdicts
from .chip import log
from .route import Route, Scratch
from .verdicts import Verdict

SWITCH = "TP_ATTENTION_KERNELS"
SLOWEST = 0.8  # the lowest speedup that passes; above it, the loss could be noise
Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's

_reached: dict[Route, Verdict] = {}  # in this process


class _TwinError(Exception):
    """The twin failed on the scratch data, as it may when the user has disabled some of SDPA's backends."""


def admits(route: Route) -> bool:
    """Whether this call takes the fast route, which is tried now if it is new. Otherwise the caller runs the twin."""
    if is_traced():
        return False
    if (verdict := _reached.get(route)) is not None:
        return verdict.reason is None
    return why_dropped([route]) is None


def why_dropped(routes: Sequence[Route], gather: Gather = lambda value: [value]) -> str | None:
    """Why the twins must run, if any of the `routes` fails on any rank that `gather` reaches. All those must call it.

    They all begin the trials or none does, and all time them or none does, so a route may itself be a collective.
    """
    new = [
        route for route in dict.fromkeys(routes) if route not in _reached
    ]  # most layers are of one kind
    if any(_is_capturing(route.device) for route in new):
        return "it was first met inside a capture, where it cannot be tried"
    stored = {route: _look_up(route) for route in new}
    reason = _agree(routes, gather)
    if reason is not None:
        return reason
    is_timed = any(gather(None in stored.values()))
    for route in stored:
        _reached[route] = _judge(route, stored[route], is_timed)
    return _agree(routes, gather)


def reached() -> dict[Route, Verdict]:
    """Every kind of call that this process has met, and what became of it."""
    return dict(_reached)


def limit_of(route: Route) -> str | None:
    """What drops the route without a trial, if anything does."""
    return f"{SWITCH}=0" if is_switched_off() else route.why_not()


def is_traced() -> bool:
    """Whether a compiler or a transform follows the call. It must see PyTorch's public operations."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


@cache
def is_switched_off() -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {value!r}")
    return value == "0"


def _look_up(route: Route) -> Verdict | None:
    """The verdict on disk. If that or a known limit drops the route, the matter is settled."""
    if limit := limit_of(route):
        _reached[route] = Verdict(limit)
        return _reached[route]
    stored = verdicts.read(route)
    if stored is not None and stored.reason:
        _reached[route] = stored
        _say_dropped(route, stored.reason)
    return stored


def _agree(routes: Sequence[Route], gather: Gather) -> str | None:
    """The first reason that any rank has. A route that this rank would have taken is then noted as dropped."""
    own = _first(_reached[route].reason for route in routes if route in _reached)
    reason = _first(gather(own))
    if reason and not own:
        for route in routes:
            _reached[route] = replace(
                _reached.get(route, Verdict()), reason=f"on another rank, {reason}"
            )
    return reason


def _judge(route: Route, stored: Verdict | None, is_timed: bool) -> Verdict:
    if route.device.type == "meta":  # it has no values to compare
        return Verdict()
    measure.synchronize(route.device)  # an error of earlier work is not this route's
    try:
        # A new thread has none of the caller's modes: autocast, inference mode, or the hooks of a checkpoint.
        with ThreadPoolExecutor(1) as thread:
            error, speedup = thread.submit(_run, route, is_timed).result()
    except (
        torch.OutOfMemoryError,
        _TwinError,
    ) as failure:  # that says nothing of the route, so it is not kept
        reason = f"it could not be tried ({_one_line(failure)})"
        log.warning(
            "tp-attention runs the plain twin of %s (%s) in this run: %s",
            route.name,
            route.describe(),
            reason,
        )
        return Verdict(reason)
    except Exception as failure:
        verdict = verdicts.keep(
            route, Verdict(f"it failed to run ({_one_line(failure)})"), replaces=True
        )
    else:
        if error > measure.tolerance(route.coarsest_dtype(), route.device):
            wrong = Verdict(f"it differs from its twin by {error:.1e}", error, speedup)
            verdict = verdicts.keep(route, wrong, replaces=True)
        elif stored is not None:
            verdict = replace(stored, error=error)
        else:
            slow = (
                f"it takes {1 / speedup:.1f} times as long as its twin"
                if speedup and speedup < SLOWEST
                else None
            )
            verdict = verdicts.keep(route, Verdict(slow, error, speedup), replaces=False)
    if verdict.reason:
        _say_dropped(route, verdict.reason)
    return verdict


def _run(route: Route, is_timed: bool) -> tuple[float, float | None]:
    """The largest difference in any case, and the speedup in the first. What it calls never depends on a result."""
    if route.device.type == "cuda":
        torch.cuda.set_device(route.device)
    error = 0.0
    speedup = None
    # Backward must stay in this thread: autograd's own may be the caller, which is waiting.
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        for case in route.cases(Scratch(route.device, route.dtype)):
            measure.synchronize(route.device)
            results = case.fast()
            try:
                expected = case.twin()
            except Exception as failure:
                raise _TwinError from failure
            error = max(error, measure.difference(results, expected))
            if is_timed and speedup is None:
                speedup = measure.speedup(case, route.device, route.spares_the_host)
    return error, speedup


def _say_dropped(route: Route, reason: str) -> None:
    log.warning(
        "tp-attention runs the plain twin of %s (%s): %s. Delete %s to try it again.",
        route.name,
        route.describe(),
        reason,
        verdicts.path_for(route.device),
    )


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _one_line(failure: BaseException) -> str:
    """Triton's errors open with a listing of the kernel, and have what went wrong as their cause."""
    while failure.__cause__ is not None:
        failure = failure.__cause__
    text = getattr(failure, "error_message", None) or str(failure)
    return f"{type(failure).__name__}: {text.strip()}".splitlines()[0]
