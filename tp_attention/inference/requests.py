"""What is asked of an `Engine`, checked before any work, and what comes back."""

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from .generation_config import APPLIED, ONLY_WHEN_SAMPLING

_BLOCK = 128  # prompts that share this many tokens are run side by side


@dataclass
class Completion:
    """The new tokens, a stop token included, and their log-probabilities before temperature. `LLM` adds the text."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    text: str | None = None


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    stops: Callable[[list[int]], bool] | None = field(
        default=None, repr=False
    )  # given the new tokens so far

    def __post_init__(self) -> None:
        if not (self.temperature == 0 or 1e-20 <= self.temperature <= 1e20):
            raise ValueError(
                f"temperature must be 0, or from 1e-20 to 1e20, got {self.temperature}"
            )
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        whole_number(self.top_k, "top_k", 0)
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0, got {self.repetition_penalty}")

    def draw(self, seed: int | None) -> int:
        """What stands in for a missing seed. It follows `torch.manual_seed`."""
        return (
            int(torch.randint(2**62, (), device="cpu")) if self.temperature and seed is None else 0
        )

    def fingerprint(self, requests: Sequence["Request"]) -> dict[str, object]:
        """On which ranks must agree."""
        digest = hashlib.blake2b(digest_size=4)
        for request in requests:
            digest.update(np.append(request.tokens, (request.new, request.key)).tobytes())
        settings = vars(self) | {"stops": None, "stop_token_ids": sorted(self.stop_token_ids)}
        return settings | {"the prompts, max_new_tokens, n or seed": digest.hexdigest()}


class Request(NamedTuple):
    """One completion of up to `new` tokens. With `scored`, the last `new` of `tokens` are given, and scored."""

    number: int
    tokens: np.ndarray
    new: int
    key: int = 0  # of its randomness
    scored: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + (0 if self.scored else self.new)


class Limits(NamedTuple):
    """All that it takes to check requests, also away from the model."""

    vocabulary: int
    end_tokens: tuple[int, ...]
    max_tokens: int
    is_chosen: bool  # by the user, and not by the memory
    settings: Mapping[str, Any] = {}  # the model's `choice_settings`

    def tokens(self, ids: Any, name: str, may_be_empty: bool = False) -> np.ndarray:
        is_row = isinstance(ids, list | tuple | range) or getattr(ids, "ndim", None) == 1
        tokens = np.array(ids.tolist() if hasattr(ids, "tolist") else ids) if is_row else None
        if tokens is None or tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
            raise ValueError(f"{name} must be a list of token ids, got {repr(ids)[:60]}")
        if not (len(tokens) or may_be_empty):
            raise ValueError(f"{name} is empty")
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise ValueError(
                f"{name} has the token id {outside[0]}, and the vocabulary has {self.vocabulary}"
            )
        return tokens.astype(np.int64)

    def check_fits(self, request: Request, name: str) -> None:
        if request.length > self.max_tokens:
            new = "" if request.scored else f" and {request.new} new ones"
            limit = (
                "max_tokens={}; raise it"
                if self.is_chosen
                else "the {} that fit in memory; try more ranks or fp8"
            )
            raise ValueError(
                f"{name} can never fit: its {len(request.tokens)} tokens{new} exceed {limit.format(self.max_tokens)}"
            )

    def sampling(
        self,
        temperature: float,
        top_p: float | None,
        top_k: int | None,
        repetition_penalty: float | None,
        stop_token_ids: Iterable[int] | None,
    ) -> Sampling:
        """The arguments, and for each that is None the model's own setting."""
        settings = {
            name: x
            for name, x in self.settings.items()
            if temperature or name not in ONLY_WHEN_SAMPLING
        }
        if unknown := sorted(settings.keys() - set(APPLIED)):
            raise ValueError(
                f"the model's generation_config has {unknown[0]}={settings[unknown[0]]}, which changes the tokens and "
                "which our sampler does not apply; remove it there, or use model.generate"
            )
        given = {"top_p": top_p, "top_k": top_k, "repetition_penalty": repetition_penalty}
        settings |= {name: value for name, value in given.items() if value is not None}
        settings["suppress_tokens"] = tuple(settings.get("suppress_tokens", ()))
        stops = self.end_tokens
        if stop_token_ids is not None:
            stops = self.tokens(list(stop_token_ids), "stop_token_ids", may_be_empty=True).tolist()
        return Sampling(temperature, stop_token_ids=frozenset(stops), **settings)

    def requests(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int | Sequence[int],
        n: int,
        seed: int | None,
        drawn: int,
        name: str | None = None,
    ) -> list[Request]:
        """`n` for each prompt. Without a `seed`, a `drawn` one stands in, and equal prompts differ."""
        prompts, n, requests = list(prompts), whole_number(n, "n", 1), []
        counts: Any = max_new_tokens if np.ndim(max_new_tokens) else [max_new_tokens] * len(prompts)
        if len(counts) != len(prompts):
            raise ValueError(f"max_new_tokens has {len(counts)} entries for {len(prompts)} prompts")
        for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            tokens, count = (
                self.tokens(prompt, f"prompt {index}"),
                whole_number(count, "max_new_tokens", 0),
            )
            salt = (drawn, index) if seed is None else whole_number(seed, "seed", -math.inf)
            digest = hashlib.blake2b(tokens.tobytes()).hexdigest()
            requests += [
                Request(index * n + each, tokens, count, _key(salt, digest, each))
                for each in range(n)
            ]
            self.check_fits(requests[-1], name or f"prompt {index}")
        return requests


def whole_number(value: Any, name: str, least: float) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(
            f"{name} must be a whole number{f' from {least} up' * (least >= 0)}, got {value!r}"
        )
    return operator.index(value)


def by_prefix(requests: Iterable[Request]) -> list[list[Request]]:
    """In their order, except that those with a long common prefix come together, in groups that share a first block."""
    seen: dict[tuple, int] = {}  # the prefixes of whole blocks, numbered as they first appear
    groups: dict[int, list[tuple[list[int], Request]]] = {}
    for request in requests:
        path = [-1]
        for start in range(0, len(request.tokens), _BLOCK):
            path.append(
                seen.setdefault(
                    (path[-1], hash(request.tokens[start : start + _BLOCK].tobytes())), len(seen)
                )
            )
        groups.setdefault(path[1], []).append((path, request))
    return [
        [request for _, request in sorted(group, key=lambda pair: pair[0])]
        for group in groups.values()
    ]


def _key(*facts: object) -> int:
    return int.from_bytes(
        hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), signed=True
    )
