"""The fast routes that the ranks have met, and what became of each."""

from collections import defaultdict
from dataclasses import dataclass

from ...kernels import trial
from ...kernels.graph import GraphRoute
from ...kernels.verdicts import Verdict
from ...parallel.communication.mesh import Mesh


@dataclass
class RouteResult:
    route: str
    call: str  # the kind of call
    used: bool
    why: str | None  # the twin runs
    error: float | None  # against the twin, on the worst rank
    speedup: float | None  # the twin's time over the route's, on the worst rank
    ranks: list[int]


def gather_routes(mesh: Mesh, why_no_graph: str | None) -> list[RouteResult]:
    """One result for each kind of call and verdict. Every rank must call it."""
    own = [
        (route.name, "any that was met" if trial.limit_of(route) else route.describe(), verdict)
        for route, verdict in trial.reached().items()
    ]
    own.append((GraphRoute.name, "this model's decode step", Verdict(why_no_graph)))
    alike: dict[tuple[str, str, str | None], dict[int, Verdict]] = defaultdict(dict)
    for rank, met in enumerate(mesh.world.gather_objects(own)):
        for name, call, verdict in met:
            alike[name, call, verdict.reason][rank] = verdict
    results = [
        RouteResult(
            route=name,
            call=call,
            used=reason is None,
            why=reason,
            error=max(
                (each.error for each in verdicts.values() if each.error is not None), default=None
            ),
            speedup=min(
                (each.speedup for each in verdicts.values() if each.speedup is not None),
                default=None,
            ),
            ranks=list(verdicts),
        )
        for (name, call, reason), verdicts in alike.items()
    ]
    return sorted(results, key=lambda result: (result.route.lower(), result.call))
