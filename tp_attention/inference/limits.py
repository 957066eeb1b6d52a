"""Check a caller's arguments against what a model can take, and turn them into requests."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .generation_config import APPLIED, ONLY_WHEN_SAMPLING
from .requests import Request, Sampling, whole_number


@dataclass(frozen=True)
class Limits:
    """All that it takes to check a call. It is plain data, for a process without the model."""

    vocab_size: int
    max_tokens: int
    is_set_by_user: bool = False  # or else `max_tokens` is what fits in memory
    eos_token_ids: tuple[int, ...] = ()
    generation_settings: Mapping[str, Any] = field(default_factory=dict)  # see `choice_settings`

    def checked_tokens(self, ids: Any, name: str, may_be_empty: bool = False) -> np.ndarray:
        """Return the token ids that the caller knows as `name`, as a row of int64."""
        tokens = _as_row_of_integers(ids)
        if tokens is None:
            raise ValueError(f"{name} must be a list of token ids, got {repr(ids)[:60]}")
        if len(tokens) == 0 and not may_be_empty:
            raise ValueError(f"{name} is empty")
        outside = tokens[(tokens < 0) | (tokens >= self.vocab_size)]
        if len(outside):
            raise ValueError(
                f"{name} has the token id {outside[0]}, and the vocabulary has {self.vocab_size}"
            )
        return tokens.astype(np.int64)

    def check_fits(self, request: Request, name: str) -> None:
        """Refuse a request that would not fit even if it had the pool to itself."""
        if request.length <= self.max_tokens:
            return
        needed = f"{len(request.tokens)} tokens"
        if not request.is_scored:
            needed += f" and {request.new_tokens} new ones"
        if self.is_set_by_user:
            limit = f"max_tokens={self.max_tokens}; raise it"
        else:
            limit = f"the {self.max_tokens} that fit in memory; try more ranks or fp8"
        raise ValueError(f"{name} can never fit: its {needed} exceed {limit}")

    def sampling(
        self,
        temperature: float,
        *,
        top_p: float | None = None,
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        stop_token_ids: Iterable[int] | None = None,
    ) -> Sampling:
        """Combine the arguments with the model's own settings, which fill in for each None."""
        settings = self._settings_at(temperature)
        given = {"top_p": top_p, "top_k": top_k, "repetition_penalty": repetition_penalty}
        settings |= {name: value for name, value in given.items() if value is not None}
        settings["suppress_tokens"] = tuple(settings.get("suppress_tokens", ()))

        if stop_token_ids is None:
            stop_ids = frozenset(self.eos_token_ids)
        else:
            tokens = self.checked_tokens(list(stop_token_ids), "stop_token_ids", may_be_empty=True)
            stop_ids = frozenset(tokens.tolist())
        return Sampling(temperature, stop_token_ids=stop_ids, **settings)

    def requests(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int | Sequence[int],
        n: int,
        seed: int | None,
        drawn: int,
        name: str | None = None,
    ) -> list[Request]:
        """Make `n` requests for each prompt, numbered in order.

        Args:
            prompts: Rows of token ids.
            max_new_tokens: One number, or one for each prompt.
            n: The number of completions for each prompt.
            seed: The user's seed, with which equal prompts get equal samples.
            drawn: A random number that stands in for a missing seed. Equal prompts then differ.
            name: What to call a prompt that does not fit, in place of its index.
        """
        prompts = list(prompts)
        n = whole_number(n, "n", least=1)
        counts = _one_count_each(max_new_tokens, len(prompts))

        requests = []
        for index, prompt in enumerate(prompts):
            tokens = self.checked_tokens(prompt, f"prompt {index}")
            new_tokens = whole_number(counts[index], "max_new_tokens", least=0)
            salt = (drawn, index) if seed is None else whole_number(seed, "seed")
            digest = hashlib.blake2b(tokens.tobytes()).hexdigest()
            for sample in range(n):
                key = random_key(salt, digest, sample)
                requests.append(Request(index * n + sample, tokens, new_tokens, key))
            self.check_fits(requests[-1], name or f"prompt {index}")
        return requests

    def _settings_at(self, temperature: float) -> dict[str, Any]:
        """Return the model's settings that count at `temperature`. The sampler must know all."""
        settings = dict(self.generation_settings)
        if not temperature:
            for name in ONLY_WHEN_SAMPLING:
                settings.pop(name, None)
        for name in sorted(settings):
            if name not in APPLIED:
                raise ValueError(
                    f"the model's generation_config has {name}={settings[name]}, which changes the "
                    "tokens and which our sampler does not apply; remove it there, or use "
                    "model.generate"
                )
        return settings


def _as_row_of_integers(ids: Any) -> np.ndarray | None:
    """Convert a list, an array or a tensor. Return None if it is no row of integers."""
    if not (isinstance(ids, list | tuple | range) or getattr(ids, "ndim", None) == 1):
        return None
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    row = np.array(ids)
    if row.ndim != 1:
        return None
    if len(row) and row.dtype.kind not in "iu":  # numpy makes floats of an empty list
        return None
    return row


def _one_count_each(max_new_tokens: Any, prompts: int) -> list[Any]:
    if np.ndim(max_new_tokens) == 0:
        return [max_new_tokens] * prompts
    if len(max_new_tokens) != prompts:
        raise ValueError(f"max_new_tokens has {len(max_new_tokens)} entries for {prompts} prompts")
    return list(max_new_tokens)


def random_key(*parts: object) -> int:
    """Hash plain values to an int64. Any change here changes the samples that a seed gives."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
