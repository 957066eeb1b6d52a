"""What each rank does for an `LLM`, and how its replicas share the requests."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ...inference.engine import Engine, limits_of, serve
from ...inference.requests import Completion, Request, Sampling, by_prefix
from ...parallel.communication.mesh import Mesh
from ..models import load_model, tokenizer_for
from .texts import StopStrings

Finished = list[tuple[int, Completion]]  # with the numbers of their requests
_EXCHANGE_SECONDS = 5.0  # replicas under a launcher wait for each other's passes this often


@dataclass
class Setup:
    model: str
    adapter: str | None
    dtype: torch.dtype
    kv_dtype: torch.dtype | None = None
    max_tokens: int | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)


class Call(NamedTuple):
    requests: list[Request]
    sampling: Sampling
    stop: list[str]

    def shares(self, replicas: int) -> list["Call"]:
        """About equal work for each. Requests with a common prefix stay together, unless they outweigh a share."""
        shares: list[list[Request]] = [[] for _ in range(replicas)]
        loads, fair = [0] * replicas, sum(request.length for request in self.requests) / replicas
        for group in by_prefix(self.requests):
            replica, taken = loads.index(min(loads)), 0
            for request in group:
                if taken and loads[replica] + request.length / 2 > fair:
                    replica = loads.index(min(loads))
                shares[replica].append(request)
                loads[replica], taken = loads[replica] + request.length, taken + 1
        return [self._replace(requests=share) for share in shares]


class Replica:
    """This rank's part of one copy of the model. Every rank must make it."""

    def __init__(self, mesh: Mesh, setup: Setup) -> None:
        self.mesh, self._setup = mesh, setup
        model = load_model(mesh, setup.model, setup.dtype, setup.adapter, setup.config_changes)
        self._engine = Engine(model, setup.max_tokens, setup.kv_dtype)
        self.limits = min(mesh.world.gather_objects(limits_of(self._engine)))

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer_for(self._setup.model, self._setup.adapter)

    def work(self, share: Call) -> Iterator[Finished]:
        stops = StopStrings(self._tokenizer, share.stop) if share.stop else None
        return serve(self._engine, share.requests, replace(share.sampling, stops=stops))

    def on_any_rank(self, is_so: bool) -> bool:
        return bool(self.mesh.cp_tp.all_reduce(torch.tensor([float(is_so)], device="cpu")))

    def run(self, call: Call) -> Iterator[Finished]:
        """Where every rank of a launcher makes the same call: each works on its share, and gets all results."""
        passes = self.work(call.shares(self.mesh.dp_size)[self.mesh.dp_rank])
        if self.mesh.dp_size == 1:
            yield from passes
            return
        while True:
            finished, is_done, deadline = [], True, time.monotonic() + _EXCHANGE_SECONDS
            for more in passes:
                finished += more
                if self.on_any_rank(time.monotonic() > deadline):
                    is_done = False
                    break
            reports = self.mesh.dp.gather_objects((finished, is_done))
            yield [each for theirs, _ in reports for each in theirs]
            if all(done for _, done in reports):
                return

    def close(self) -> None:
        vars(self).pop("_engine", None)
