"""The findings of `verify`, as JSON and as text."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from ...parallel.communication.mesh import Mesh
from ...tables import table
from .exact import NEW_TOKENS, ROWS, TOLERANCE, Exactness
from .rounded import WorkResult
from .routes import RouteResult


@dataclass
class Report:
    exactness: Exactness
    dtype: str  # in which the workloads ran
    works: list[WorkResult]
    routes: list[RouteResult]
    machine: Mapping[str, object]
    judged: str = "log-probabilities"  # what the workloads compare

    @property
    def ok(self) -> bool:
        """A route that is dropped is no mismatch, since its twin gives the right numbers."""
        return self.exactness.ok and all(work.ok for work in self.works)

    def as_json(self) -> str:
        fields = asdict(self.exactness) | {
            "ok": self.ok,
            "dtype": self.dtype,
            "works": [asdict(work) | {"ok": work.ok} for work in self.works],
            "routes": [asdict(route) for route in self.routes],
            "machine": self.machine,
        }
        return json.dumps(_without_nan(fields))

    def as_text(self, mesh: Mesh) -> str:
        verdict = "OK" if self.ok else "MISMATCH"
        layout = f"tp={mesh.tp_size}"
        if mesh.cp_size > 1:
            layout += f", cp={mesh.cp_size}"
        paragraphs = [
            ", ".join(f"{key} {value}" for key, value in self.machine.items() if value),
            self._route_table(mesh.size) if self.routes else "",
            self._exact_table(),
            self._work_table(),
            f"{verdict} at {layout} on {mesh.device.type}",
        ]
        return "\n\n".join(filter(None, paragraphs))

    def _route_table(self, world_size: int) -> str:
        rows = [["route", "kind of call", "ranks", "error", "speed", "verdict"]]
        for route in self.routes:
            ranks = ",".join(str(rank) for rank in route.ranks)
            if len(route.ranks) == world_size:
                ranks = "all"
            error = _cell("{:.1e}", route.error)
            speed = _cell("{:.2f}×", route.speedup)
            verdict = "used" if route.used else f"dropped: {route.why}"
            rows.append([route.route, route.call, ranks, error, speed, verdict])
        return table(rows)

    def _exact_table(self) -> str:
        limit = f"{TOLERANCE:.1e} of the largest value"
        rows = [
            ["float32", "error", "limit"],
            ["logits", f"{self.exactness.logit_error:.1e}", limit],
            ["gradients", f"{self.exactness.gradient_error:.1e}", limit],
            ["greedy tokens", str(self.exactness.differing_tokens), f"0 of {ROWS * NEW_TOKENS}"],
        ]
        return table(rows)

    def _work_table(self) -> str:
        rows = [[f"{self.judged} in {self.dtype}", "error", "limit"]]
        for work in self.works:
            if work.refusal:
                limit = work.refusal
            elif work.limit is None:
                limit = "none: the cache rounds"
            else:
                limit = f"{work.limit:.1e}"
            rows.append([work.work, f"{work.error:.1e}", limit])
        return table(rows)


def _cell(form: str, number: float | None) -> str:
    if number is None:
        return ""
    return form.format(number)


def _without_nan(value: object) -> object:
    """Put None for each NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
