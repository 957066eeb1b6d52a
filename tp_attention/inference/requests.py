"""What is asked of an `Engine`, and what comes back."""

import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

_PREFIX_BLOCK = 128  # prompts that share this many tokens are run side by side


@dataclass
class Completion:
    """One answer to one prompt.

    Attributes:
        token_ids: The new tokens, with the stop token if there was one.
        logprobs: The log-probability of each new token, before temperature and penalties.
        finish_reason: `"stop"` after a stop token or string, and otherwise `"length"`.
        text: The new tokens as text. `LLM` sets it, and `Engine` leaves it None.
    """

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    text: str | None = None


Finished = list[tuple[int, Completion]]  # completions, each after the number of its request


@dataclass(frozen=True, eq=False)
class Request:
    """The work for one completion: either to continue `tokens`, or to score the last of them."""

    number: int
    tokens: np.ndarray
    new_tokens: int  # how many to generate at most, or how many of the last to score
    random_key: int = 0  # decides its samples
    is_scored: bool = False

    @property
    def length(self) -> int:
        """The most tokens that its text can reach."""
        if self.is_scored:
            return len(self.tokens)
        return len(self.tokens) + self.new_tokens


@dataclass(frozen=True)
class Sampling:
    """How the requests of one call choose their tokens, and when they stop."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    logprobs_at_temperature: bool = False  # or else they are the model's own
    # It is called with a request's new tokens so far.
    should_stop: Callable[[list[int]], bool] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.temperature == 0 or 1e-20 <= self.temperature <= 1e20):
            raise ValueError(
                f"temperature must be 0, or from 1e-20 to 1e20, got {self.temperature}"
            )
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        whole_number(self.top_k, "top_k", least=0)
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0, got {self.repetition_penalty}")

    def draw_seed(self, seed: int | None) -> int:
        """Draw the number that stands in for a missing `seed`. It follows `torch.manual_seed`.

        A call that needs none gets 0, and leaves torch's generator as it was.
        """
        if seed is not None or not self.temperature:
            return 0
        return int(torch.randint(2**62, (), device="cpu"))

    def fingerprint(self, requests: Sequence[Request]) -> dict[str, object]:
        """Return everything about a call on which the ranks must agree."""
        digest = hashlib.blake2b(digest_size=4)
        for request in requests:
            numbers = np.append(request.tokens, (request.new_tokens, request.random_key))
            digest.update(numbers.tobytes())
        return vars(self) | {
            "stop_token_ids": sorted(self.stop_token_ids),
            "should_stop": None,  # a function is another object on each rank
            "the prompts, max_new_tokens, n or seed": digest.hexdigest(),
        }


def whole_number(value: Any, name: str, least: int | None = None) -> int:
    """Return the argument called `name` as an int, or raise a `ValueError`."""
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if is_integer and (least is None or operator.index(value) >= least):
        return operator.index(value)
    if least is None:
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    raise ValueError(f"{name} must be a whole number from {least} up, got {value!r}")


def group_by_prefix(requests: Iterable[Request]) -> list[list[Request]]:
    """Group the requests whose prompts have the same first block of tokens.

    Within a group, those that share more blocks are adjacent. Otherwise the order is kept.
    """
    prefix_numbers: dict[tuple[int, int], int] = {}
    groups: dict[tuple[int, ...], list[tuple[list[int], Request]]] = defaultdict(list)
    for request in requests:
        prefixes = _number_prefixes(request.tokens, prefix_numbers)
        first_block = tuple(prefixes[:1])  # an empty text to score has none
        groups[first_block].append((prefixes, request))

    sorted_groups = []
    for group in groups.values():
        group.sort(key=operator.itemgetter(0))
        sorted_groups.append([request for _, request in group])
    return sorted_groups


def _number_prefixes(tokens: np.ndarray, numbers: dict[tuple[int, int], int]) -> list[int]:
    """Return a number for the prefix that ends with each block. A new one gets the next number.

    `numbers` knows a prefix by the number of the one before it and the hash of its last block.
    """
    prefixes = []
    number = -1
    for start in range(0, len(tokens), _PREFIX_BLOCK):
        block = tokens[start : start + _PREFIX_BLOCK]
        number = numbers.setdefault((number, hash(block.tobytes())), len(numbers))
        prefixes.append(number)
    return prefixes
