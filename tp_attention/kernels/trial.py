"""The trial by which a fast route earns its place.

At first use a route must agree with its plain twin, and not be slower. Otherwise it is dropped, and
the twin runs. Each process compares the two once for each kind of call. The timing is done once for
the machine and kept on disk, as is every failure, so that runs repeat bit for bit.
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
from .torch_internals import are_functorch_transforms_active
from .verdicts import Verdict

SWITCH = "TP_ATTENTION_KERNELS"  # the environment variable that turns all routes off
SLOWEST = 0.8  # the lowest speedup that passes; above it, the loss could be noise
Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's

_reached: dict[Route, Verdict] = {}  # the verdicts of this process


class _TwinError(Exception):
    """The twin failed on the scratch data, as it may if the user has disabled SDPA's backends."""


def passes(route: Route) -> bool:
    """Whether this call takes the fast route. If not, the caller runs the twin.

    A route that is new is tried now.
    """
    if is_traced():
        return False
    verdict = _reached.get(route)
    if verdict is not None:
        return verdict.reason is None
    return why_dropped([route]) is None


def why_dropped(routes: Sequence[Route], gather: Gather = lambda value: [value]) -> str | None:
    """Try the routes that are new, and agree with the other ranks on whether all have passed.

    Every rank that `gather` reaches must call this. They all begin the trials or none does, and all
    time them or none does, so a route may itself be a collective.

    Args:
        routes: The routes that are taken together or not at all.
        gather: Collects one value from each rank. By default this rank decides alone.

    Returns:
        Why the twins must run, if any route fails on any rank, and otherwise None.
    """
    distinct_routes = dict.fromkeys(routes)  # most layers are of one kind
    new_routes = [route for route in distinct_routes if route not in _reached]
    if any(_is_capturing(route.device) for route in new_routes):
        return "it was first met inside a capture, where it cannot be tried"

    stored = {route: _look_up(route) for route in new_routes}
    reason = _agree(routes, gather)
    if reason is not None:
        return reason

    needs_timing = any(verdict is None for verdict in stored.values())
    is_timed = any(gather(needs_timing))
    for route in new_routes:
        _reached[route] = _judge(route, stored[route], is_timed)
    return _agree(routes, gather)


def reached() -> dict[Route, Verdict]:
    """Return every kind of call that this process has met, and what became of it."""
    return dict(_reached)


def limit_of(route: Route) -> str | None:
    """Say what drops the route without a trial, if anything does."""
    if is_switched_off():
        return f"{SWITCH}=0"
    return route.why_not()


def is_traced() -> bool:
    """Whether a compiler or a transform follows the call, and must see public operations only."""
    return (
        torch.compiler.is_compiling() or are_functorch_transforms_active() or torch.jit.is_tracing()
    )


@cache
def is_switched_off() -> bool:
    """Whether the user has turned all routes off. The environment is read once."""
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {value!r}")
    return value == "0"


def _look_up(route: Route) -> Verdict | None:
    """Return the verdict of a known limit, or else the one on disk.

    A verdict that drops the route settles the matter for this process. One that passes it does not:
    the route is still to be compared.
    """
    limit = limit_of(route)
    if limit:
        _reached[route] = Verdict(limit)
        return _reached[route]
    stored = verdicts.read(route)
    if stored is not None and stored.reason:
        _reached[route] = stored
        _warn_dropped(route, stored.reason)
    return stored


def _agree(routes: Sequence[Route], gather: Gather) -> str | None:
    """Return the first reason that any rank has to drop one of the routes.

    If only other ranks have one, this rank notes all the routes as dropped too.
    """
    own_reason = _first_reason(_reached[route].reason for route in routes if route in _reached)
    reason = _first_reason(gather(own_reason))
    if reason and not own_reason:
        for route in routes:
            verdict = _reached.get(route, Verdict())
            _reached[route] = replace(verdict, reason=f"on another rank, {reason}")
    return reason


def _judge(route: Route, stored: Verdict | None, is_timed: bool) -> Verdict:
    """Run the route's trial, keep its verdict on disk, and warn if it drops the route."""
    if route.device.type == "meta":  # it has no values to compare
        return Verdict()
    measure.synchronize(route.device)  # an error of earlier work is not this route's
    try:
        # A new thread has none of the caller's modes: autocast, inference mode, or the hooks of a
        # checkpoint.
        with ThreadPoolExecutor(1) as thread:
            error, speedup = thread.submit(_run_cases, route, is_timed).result()
    except (torch.OutOfMemoryError, _TwinError) as failure:
        # That says nothing of the route, so it is not kept.
        reason = f"it could not be tried ({_one_line(failure)})"
        _warn_not_tried(route, reason)
        return Verdict(reason)
    except Exception as failure:
        broken = Verdict(f"it failed to run ({_one_line(failure)})")
        verdict = verdicts.keep(route, broken, replaces=True)
    else:
        verdict = _judge_measurements(route, stored, error, speedup)
    if verdict.reason:
        _warn_dropped(route, verdict.reason)
    return verdict


def _judge_measurements(
    route: Route, stored: Verdict | None, error: float, speedup: float | None
) -> Verdict:
    """A wrong result overrules any earlier verdict. Of the timings, the machine's first stands."""
    if error > measure.tolerance(route.coarsest_dtype(), route.device):
        wrong = Verdict(f"it differs from its twin by {error:.1e}", error, speedup)
        return verdicts.keep(route, wrong, replaces=True)
    if stored is not None:
        return replace(stored, error=error)
    reason = None
    if speedup and speedup < SLOWEST:
        reason = f"it takes {1 / speedup:.1f} times as long as its twin"
    return verdicts.keep(route, Verdict(reason, error, speedup), replaces=False)


def _run_cases(route: Route, is_timed: bool) -> tuple[float, float | None]:
    """Measure the largest difference in any case, and the speedup in the first.

    What this calls never depends on a result, so that the ranks of a collective stay in step.
    """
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


def _warn_dropped(route: Route, reason: str) -> None:
    log.warning(
        "tp-attention runs the plain twin of %s (%s): %s. Delete %s to try it again.",
        route.name,
        route.describe(),
        reason,
        verdicts.path_for(route.device),
    )


def _warn_not_tried(route: Route, reason: str) -> None:
    log.warning(
        "tp-attention runs the plain twin of %s (%s) in this run: %s",
        route.name,
        route.describe(),
        reason,
    )


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _first_reason(reasons: Iterable[str | None]) -> str | None:
    for reason in reasons:
        if reason:
            return reason
    return None


def _one_line(failure: BaseException) -> str:
    """Put the root cause of a failure in one line.

    Triton's errors open with a listing of the kernel, and have what went wrong as their cause.
    """
    while failure.__cause__ is not None:
        failure = failure.__cause__
    text = getattr(failure, "error_message", None) or str(failure)
    return f"{type(failure).__name__}: {text.strip()}".splitlines()[0]
