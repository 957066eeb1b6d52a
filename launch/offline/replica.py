"""What each rank does for an `LLM`, and how its replicas share the requests."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ...inference.engine import Engine, limits_of, serve
from ...inference.requests import Finished, Request, Sampling, group_by_prefix
from ...parallel.communication.mesh import Mesh
from ..models import load_model, tokenizer_for
from .texts import StopStrings

_EXCHANGE_SECONDS = 5.0  # replicas under a launcher wait for each other's results this often


@dataclass
class Setup:
    """All that a rank needs to load its part of the model and make its `Engine`."""

    model: str
    adapter: str | None
    dtype: torch.dtype
    kv_dtype: torch.dtype | None = None
    max_tokens: int | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)


class Call(NamedTuple):
    """Checked requests with their settings, in a form that can be sent to another process."""

    requests: list[Request]
    sampling: Sampling
    stop: list[str]

    def shares(self, replicas: int) -> list["Call"]:
        """Split it into about equal work for each replica.

        Requests with a common prefix stay together, unless they outweigh a share.
        """
        shares: list[list[Request]] = [[] for _ in range(replicas)]
        loads = [0] * replicas
        fair_load = sum(request.length for request in self.requests) / replicas
        for group in group_by_prefix(self.requests):
            replica = loads.index(min(loads))
            for request in group:
                if loads[replica] + request.length / 2 > fair_load:
                    replica = loads.index(min(loads))
                shares[replica].append(request)
                loads[replica] += request.length
        return [self._replace(requests=share) for share in shares]


class Replica:
    """This rank's part of one copy of the model, with its `Engine`. Every rank must make it."""

    def __init__(self, mesh: Mesh, setup: Setup) -> None:
        self.mesh = mesh
        self._setup = setup
        model = load_model(
            mesh,
            setup.model,
            setup.dtype,
            adapter=setup.adapter,
            config_changes=setup.config_changes,
        )
        self._engine = Engine(model, setup.max_tokens, setup.kv_dtype)
        # A request may go to any replica, so the smallest pool decides what fits.
        all_limits = mesh.world.gather_objects(limits_of(self._engine))
        self.limits = min(all_limits, key=lambda limits: limits.max_tokens)

    def run(self, call: Call) -> Generator[Finished, None, None]:
        """Work on this replica's share of a call, and yield the results of all replicas.

        Every rank of the launcher must make the same call.
        """
        share = call.shares(self.mesh.dp_size)[self.mesh.dp_rank]
        passes = self.work(share)
        if self.mesh.dp_size == 1:
            yield from passes
            return
        while True:
            reports = self.mesh.dp.gather_objects(self._work_until_exchange(passes))
            yield [result for finished, _ in reports for result in finished]
            if all(is_done for _, is_done in reports):
                return

    def work(self, share: Call) -> Iterator[Finished]:
        """Work on this replica's `share`. After each pass, yield the requests that have ended."""
        should_stop = StopStrings(self._tokenizer, share.stop) if share.stop else None
        sampling = replace(share.sampling, should_stop=should_stop)
        return serve(self._engine, share.requests, sampling)

    def on_any_rank(self, condition: bool) -> bool:
        """Say whether `condition` holds on any rank of the replica. All of them must ask."""
        votes = torch.tensor([float(condition)], device="cpu")
        return bool(self.mesh.cp_tp.all_reduce(votes))

    def close(self) -> None:
        """Free the model and its pool."""
        del self._engine

    def _work_until_exchange(self, passes: Iterator[Finished]) -> tuple[Finished, bool]:
        """Return the results of the next few seconds, and whether the work is done."""
        deadline = time.monotonic() + _EXCHANGE_SECONDS
        results: Finished = []
        for finished in passes:
            results += finished
            if self.on_any_rank(time.monotonic() > deadline):
                return results, False
        return results, True

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer_for(self._setup.model, self._setup.adapter)
