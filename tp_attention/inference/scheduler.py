"""One call of an `Engine`: which requests run when. The ranks decide alike, from the same requests and tokens."""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..cache.pool import Node, Pool
from ..kernels import graph
from ..kernels.transfer import HostCopy, to_device
from ..positions.rope import RotaryEmbedding
from .graphs.capture import wait_for
from .passes import HORIZON, Passes, Steps, TokenSpan
from .requests import Completion, Request, Sampling, by_prefix
from .sampling import Penalties, Vocabulary

MOST_SEQUENCES = 256  # at a time


@dataclass(eq=False)
class _Sequence:
    request: Request
    completion: Completion = field(default_factory=Completion)
    # Its stay in the pool:
    prompt: np.ndarray = field(init=False)
    wanted_from: int = 0  # the first position whose logits it needs
    end: Node | None = None  # its own room
    seat: int = 0  # where its last token waits on the device
    length: int = 0  # tokens stored, or on their way there


class Scheduler:
    """`refills` says that the model makes all its keys anew when a text outgrows LongRoPE's short frequencies."""

    def __init__(
        self, pool: Pool, passes: Passes, vocabulary: Vocabulary, ropes: Sequence[RotaryEmbedding], refills: bool,
        chunk_size: int,
    ) -> None:  # fmt: skip
        self._pool, self._passes, self._vocabulary, self._ropes = pool, passes, vocabulary, ropes
        self._refills_at = max(
            (r.short_length for r in ropes if refills and r.rope_type == "longrope"), default=0
        )
        self._chunk_size, self._device, self.prefilled_tokens = chunk_size, passes.store.device, 0
        self._running: list[_Sequence] = []
        self._seats, self._left = (
            list(range(MOST_SEQUENCES)),
            0,
        )  # and how many have left since the last came in
        self._last_tokens = torch.zeros(MOST_SEQUENCES, dtype=torch.long, device=self._device)
        # A GPU is given its next pass before the last one's tokens are looked at, and so never waits for the host.
        self._unread: deque[tuple[list[_Sequence], HostCopy]] = deque()
        self._lag = int(graph.is_available(self._device))

    def run(
        self, requests: Sequence[Request], sampling: Sampling
    ) -> Iterator[list[tuple[int, Completion]]]:
        """After each pass, the requests that have finished, by number."""
        self._sampling = sampling
        self._penalties = Penalties(sampling, self._vocabulary.own, MOST_SEQUENCES, self._device)
        self._finished = [(request.number, Completion()) for request in requests if not request.new]
        self._waiting = deque(
            _Sequence(request) for request in chain(*by_prefix(requests)) if request.new
        )
        passes = self._work()
        while True:
            with torch.inference_mode():
                is_done = next(passes, True)
                while len(self._unread) > (0 if is_done else self._lag):
                    self._read()
            finished, self._finished = self._finished, []
            yield finished
            if is_done:
                return

    def _work(self) -> Iterator[None]:
        while self._waiting or self._running or self._unread:
            if self._left >= len(self._running) // 8 and (
                admitted := self._admit()
            ):  # a pass for each would be dear
                yield from self._prefill(admitted)
            self._running = _in_tree_order([each for each in self._running if _goes_on(each)])
            if self._running:
                yield from self._decode(self._running)
            elif self._unread:
                self._read()

    def _admit(self) -> list[_Sequence]:
        admitted, self._left = [], 0
        while self._waiting and self._seats:
            sequence = self._waiting[0]
            request, done = sequence.request, sequence.completion.token_ids
            if request.scored:
                prompt, room, wanted_from = (
                    request.tokens[:-1],
                    0,
                    len(request.tokens) - request.new - 1,
                )
            else:
                prompt = np.concatenate([request.tokens, done]) if done else request.tokens
                room, wanted_from = request.new - len(done) - 1, len(prompt) - 1
                if len(prompt) <= self._refills_at:  # it stays until its keys must be made anew
                    room = min(room, self._refills_at - len(prompt))
            if not (
                end := self._pool.admit(self._kind(request, len(prompt)), prompt, room, wanted_from)
            ):
                break
            sequence.prompt, sequence.wanted_from, sequence.end = prompt, wanted_from, end
            sequence.seat, sequence.length = self._seats.pop(), len(prompt)
            self._penalties.begin(sequence.seat, prompt)
            admitted.append(self._waiting.popleft())
        self._running = self._running + admitted  # unread passes hold the old list
        return admitted

    def _kind(self, request: Request, length: int) -> Hashable:
        """Prompts share tokens only if RoPE turns them alike."""
        return tuple(
            rope.regime(request.length if request.scored else length) for rope in self._ropes
        )

    def _prefill(self, admitted: list[_Sequence]) -> Iterator[None]:
        users: dict[Node, list[_Sequence]] = {}
        for sequence in _in_tree_order(admitted):
            for node in _path(sequence)[:-1]:
                if not node.is_computed:
                    users.setdefault(node, []).append(sequence)
        scored = admitted[0].request.scored
        for pieces in _chunks(users, self._chunk_size):
            wants, offset = (
                [],
                0,
            )  # each sequence, a position of its, and that token's index in the pass
            for node, start, stop, _ in pieces:
                wants += [
                    (sequence, position, offset + position - start)
                    for sequence in users[node]
                    for position in range(max(start, sequence.wanted_from), stop)
                ]
                offset += stop - start
            wanted, rows = np.unique([index for *_, index in wants] or [0], return_inverse=True)
            logits, sequences = (
                self._passes.prefill(pieces, wanted),
                [sequence for sequence, *_ in wants],
            )
            self.prefilled_tokens += offset
            if wants and scored:
                targets = to_device(
                    np.array([each.request.tokens[at + 1] for each, at, _ in wants]), self._device
                )
                found = self._vocabulary.logprobs(logits, to_device(rows, self._device), targets)
                self._unread.append((sequences, HostCopy(torch.stack([targets, found]))))
            elif wants:
                self._choose(
                    sequences, logits[to_device(rows, self._device)], *self._described(sequences)
                )
            yield
        for node in users:
            node.is_computed = True

    def _decode(self, sequences: list[_Sequence]) -> Iterator[None]:
        """Steps, until one of the sequences has ended, or has left room for another."""
        steps = Steps(
            self._passes,
            [_path(each)[-1] for each in sequences],
            [each.length for each in sequences],
        )
        (seats, keys, _), count, left = self._described(sequences), len(sequences), self._left
        rows = torch.nn.functional.pad(seats, (0, steps.rows - count))
        for _ in range(min(HORIZON, *(_path(each)[-1].stop - each.length for each in sequences))):
            logits = steps.take(self._last_tokens[rows])
            for sequence in sequences:
                sequence.length += 1
            self._choose(sequences, logits, seats, keys, steps.positions[:count])
            yield
            if (self._waiting and self._left > left) or any(each.end is None for each in sequences):
                return

    def _described(self, sequences: list[_Sequence]) -> tuple[Tensor, ...]:
        columns = [(sequence.seat, sequence.request.key, sequence.length) for sequence in sequences]
        return to_device(np.array(columns, np.int64).T.copy(), self._device).unbind()

    def _choose(
        self,
        sequences: list[_Sequence],
        logits: Tensor,
        seats: Tensor,
        keys: Tensor,
        lengths: Tensor,
    ) -> None:
        chosen = self._vocabulary.choose(
            logits, self._sampling, keys, lengths, self._penalties.apply(logits, seats)
        )
        tokens = chosen[0].long()
        self._last_tokens[seats] = tokens
        self._penalties.note(seats, tokens)
        self._unread.append((sequences, HostCopy(chosen)))

    def _read(self) -> None:
        """Take in the tokens of the oldest pass."""
        sequences, copy = self._unread.popleft()
        wait_for(copy, self._passes.runner.mesh)
        for sequence, token, logprob in zip(sequences, *copy.tolist(), strict=True):
            request, completion = sequence.request, sequence.completion
            if sequence.end is None:  # it had stopped
                continue
            if math.isnan(logprob):
                raise ValueError(
                    "the logits are NaN or infinite: the weights are damaged or have diverged, "
                    "or float16 has overflowed (try bfloat16)"
                )
            completion.token_ids.append(int(token))
            completion.logprobs.append(logprob)
            stops = self._sampling.stops
            if int(token) in self._sampling.stop_token_ids or (
                stops and stops(completion.token_ids)
            ):
                completion.finish_reason = "stop"
            if completion.finish_reason == "stop" or len(completion.token_ids) == request.new:
                self._release(sequence)
                self._finished.append((request.number, completion))
            elif (
                not request.scored
                and len(request.tokens) + len(completion.token_ids) > sequence.end.stop
            ):
                self._release(sequence)
                self._waiting.appendleft(sequence)

    def _release(self, sequence: _Sequence) -> None:
        request, start, end = sequence.request, len(sequence.prompt), _path(sequence)[-1]
        stored = np.array(
            []
            if request.scored
            else sequence.completion.token_ids[start - len(request.tokens) : -1],
            int,
        )
        is_alike = self._kind(request, start) == self._kind(request, start + len(stored))
        self._pool.release(end, stored if is_alike else None)
        self._seats.append(sequence.seat)
        sequence.end, self._left = None, self._left + 1


def _path(sequence: _Sequence) -> list[Node]:
    assert sequence.end is not None
    return sequence.end.path()


def _goes_on(sequence: _Sequence) -> bool:
    return sequence.end is not None and sequence.length < sequence.end.stop


def _in_tree_order(sequences: list[_Sequence]) -> list[_Sequence]:
    """So that those which share a node are adjacent."""
    return sorted(
        sequences, key=lambda each: [node.places[0].start for node in _path(each) if node.places]
    )


def _chunks(users: dict[Node, list[_Sequence]], size: int) -> Iterator[list[TokenSpan]]:
    pieces, left = [], size
    for node, (sequence, *_) in users.items():
        start, length = (
            node.start,
            sequence.request.length if sequence.request.scored else len(sequence.prompt),
        )
        while start < node.stop:
            pieces.append(TokenSpan(node, start, stop := min(node.stop, start + left), length))
            start, left = stop, left - (stop - start)
            if not left:
                yield pieces
                pieces, left = [], size
    if pieces:
        yield pieces
