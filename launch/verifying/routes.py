"""The fast routes that the ranks have met, and what became of each."""

from collections import defaultdict
from dataclasses import dataclass

from ...kernels import trial
from ...kernels.graph import GraphRoute
from ...kernels.verdicts import Verdict
from ...parallel.communication.mesh import Mesh


@dataclass
class RouteResult:
    """A verdict that some ranks share. Its fields are keys of `verify --json`."""

    route: str
    call: str  # the kind of call
    used: bool
    why: str | None  # why the route's plain twin runs instead
    error: float | None  # against the twin, on the worst rank
    speedup: float | None  # the twin's time over the route's, on the worst rank
    ranks: list[int]


def gather_routes(mesh: Mesh, why_no_graph: str | None) -> list[RouteResult]:
    """Return one result for each route, kind of call and verdict. Every rank must call it."""
    by_case: dict[tuple[str, str, str | None], dict[int, Verdict]] = defaultdict(dict)
    for rank, met in enumerate(mesh.world.gather_objects(_own_verdicts(why_no_graph))):
        for name, call, verdict in met:
            by_case[name, call, verdict.reason][rank] = verdict

    results = []
    for (name, call, reason), by_rank in by_case.items():
        errors = [each.error for each in by_rank.values() if each.error is not None]
        speedups = [each.speedup for each in by_rank.values() if each.speedup is not None]
        result = RouteResult(
            route=name,
            call=call,
            used=reason is None,
            why=reason,
            error=max(errors, default=None),
            speedup=min(speedups, default=None),
            ranks=list(by_rank),
        )
        results.append(result)
    return sorted(results, key=lambda result: (result.route.lower(), result.call))


def _own_verdicts(why_no_graph: str | None) -> list[tuple[str, str, Verdict]]:
    """List the name, the kind of call and the verdict of each route that this rank has met."""
    verdicts = []
    for route, verdict in trial.reached().items():
        if trial.limit_of(route):
            verdicts.append((route.name, "any that was met", verdict))
        else:
            verdicts.append((route.name, route.describe(), verdict))
    verdicts.append((GraphRoute.name, "this model's decode step", Verdict(why_no_graph)))
    return verdicts
