"""Decide which requests of an `Engine`'s call run when, and which room in the pool each gets.

All of this is bookkeeping on the host; `executor.py` runs the passes. The ranks decide alike
without talking, because they see the same requests and the same tokens.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from ..cache.pool import Node, Pool
from ..cache.states import States
from ..positions.rope import RotaryEmbedding
from .requests import Completion, Finished, Request, Sampling, group_by_prefix

MAX_RUNNING = 256

# A prefill pass for every sequence that leaves would be dear. So waiting sequences come in only
# once one in this many of the running ones has left.
_ADMIT_AFTER_ONE_IN = 8


@dataclass(eq=False)
class Sequence:
    """A request in progress. The fields from `prompt` on are set each time it is admitted."""

    request: Request
    completion: Completion = field(default_factory=Completion)
    is_in_pool: bool = False

    prompt: np.ndarray = field(init=False)  # the tokens to prefill
    logits_from: int = field(init=False)  # the first position whose logits it needs
    room: Node = field(init=False)  # its own node, after the prompt's, for the tokens to come
    prompt_end: Node = field(init=False)  # the node before that
    slot: int = field(init=False)  # its row in the tensors that have one for each running sequence
    length: int = field(init=False)  # the tokens that are stored, or on their way there
    states: States = field(default_factory=dict)  # the recurrent ones after those tokens


class Scheduler:
    """Moves sequences from `waiting` to `running` as the pool has room, and on to `finished`.

    `refills_cache` says that the model makes all its keys anew when a text outgrows LongRoPE's
    short frequencies. Such a sequence goes back to `waiting` then, and is prefilled again.
    """

    def __init__(
        self,
        requests: Iterable[Request],
        sampling: Sampling,
        *,
        pool: Pool,
        ropes: list[RotaryEmbedding],
        refills_cache: bool,
    ) -> None:
        self.sampling = sampling
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.finished: Finished = []
        # With recurrent states, there is room for as many sequences as the pool keeps states for.
        self.free_slots = list(range(pool.kept_states or MAX_RUNNING))
        self.num_released = 0  # since sequences were last admitted
        self._pool = pool
        self._ropes = ropes

        self._refill_length = 0  # a text that grows beyond it is prefilled again; 0 for never
        if refills_cache:
            lengths = [rope.short_length for rope in ropes if rope.rope_type == "longrope"]
            self._refill_length = max(lengths, default=0)

        self._add(list(requests))

    def schedule(self) -> list[Sequence]:
        """Admit waiting sequences, in order, while they fit. Return them: they need a prefill."""
        if self.num_released < len(self.running) // _ADMIT_AFTER_ONE_IN:
            return []
        self.num_released = 0
        still_running = [sequence for sequence in self.running if sequence.is_in_pool]

        admitted = []
        while self.waiting and self.free_slots and self._allocate(self.waiting[0]):
            admitted.append(self.waiting.popleft())
        self.running = still_running + admitted
        return admitted

    def after_prefill(self, sequences: list[Sequence]) -> None:
        """Give the sequences the recurrent states at the ends of their prompts."""
        used = []
        for sequence in sequences:
            used += sequence.prompt_end.path()
            if sequence.is_in_pool:
                sequence.states = dict(sequence.prompt_end.states)
        self._pool.keep_states(used)

    def schedule_decode(self) -> list[Sequence]:
        """Return the sequences that have room for another token. Only they go on running."""
        self.running = in_tree_order(
            sequence
            for sequence in self.running
            if sequence.is_in_pool and sequence.length < sequence.room.stop
        )
        return self.running

    def postprocess(
        self, sequences: list[Sequence], tokens: list[float], logprobs: list[float]
    ) -> None:
        """Give each sequence its token from a pass, and release those that end with it."""
        stop_token_ids = self.sampling.stop_token_ids
        should_stop = self.sampling.should_stop
        for sequence, token, logprob in zip(sequences, map(int, tokens), logprobs, strict=True):
            if not sequence.is_in_pool:  # it stopped while this pass was under way
                continue
            if math.isnan(logprob):
                raise ValueError(
                    "the logits are NaN or infinite: the weights are damaged or have diverged, "
                    "or float16 has overflowed (try bfloat16)"
                )
            request = sequence.request
            completion = sequence.completion
            new = completion.token_ids
            new.append(token)
            completion.logprobs.append(logprob)

            if token in stop_token_ids or (should_stop is not None and should_stop(new)):
                completion.finish_reason = "stop"
                self._finish(sequence)
            elif len(new) == request.new_tokens:
                self._finish(sequence)
            elif not request.is_scored and len(request.tokens) + len(new) > sequence.room.stop:
                # Its room ended early, at the length where its keys must be made anew.
                self._release(sequence)
                self.waiting.appendleft(sequence)

    def take_finished(self) -> Finished:
        """Return the completions that have finished since the last call."""
        finished = self.finished
        self.finished = []
        return finished

    def _add(self, requests: list[Request]) -> None:
        """Queue the requests so that those with a common prefix are in the pool together."""
        for request in requests:
            if request.new_tokens == 0:
                self.finished.append((request.number, Completion()))
        for group in group_by_prefix(requests):
            self.waiting.extend(Sequence(request) for request in group if request.new_tokens)

    def _allocate(self, sequence: Sequence) -> bool:
        """Give `sequence` a slot and its room in the pool. Return False if it does not fit now."""
        request = sequence.request
        # A text's last token is never fed to the model, so it needs no room.
        if request.is_scored:
            prompt = request.tokens[:-1]
            logits_from = len(prompt) - request.new_tokens
            room_size = 0
        else:
            generated = sequence.completion.token_ids
            prompt = np.concatenate([request.tokens, generated]) if generated else request.tokens
            logits_from = len(prompt) - 1
            room_size = request.new_tokens - len(generated) - 1
            if len(prompt) <= self._refill_length:
                room_size = min(room_size, self._refill_length - len(prompt))

        regime = self._rope_regime(request, len(prompt))
        room = self._pool.allocate(regime, prompt, room_size, logits_from)
        if room is None:
            return False
        sequence.is_in_pool = True
        sequence.prompt = prompt
        sequence.logits_from = logits_from
        assert room.parent is not None
        sequence.room = room
        sequence.prompt_end = room.parent
        sequence.slot = self.free_slots.pop()
        sequence.length = len(prompt)
        return True

    def _finish(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.finished.append((sequence.request.number, sequence.completion))

    def _release(self, sequence: Sequence) -> None:
        """Free the sequence's slot and room. Its tokens stay in the pool for later prompts."""
        self._pool.release(sequence.room, self._reusable_tokens(sequence))
        self.free_slots.append(sequence.slot)
        self.num_released += 1
        sequence.is_in_pool = False
        sequence.states = {}

    def _reusable_tokens(self, sequence: Sequence) -> np.ndarray | None:
        """Return the generated tokens in the sequence's room, if another prompt could use them."""
        request = sequence.request
        if request.is_scored:
            return None
        prompt_length = len(sequence.prompt)
        generated_earlier = prompt_length - len(request.tokens)
        stored = np.array(sequence.completion.token_ids[generated_earlier:-1], int)

        regime = self._rope_regime(request, prompt_length)
        if self._rope_regime(request, prompt_length + len(stored)) != regime:
            return None
        return stored

    def _rope_regime(self, request: Request, length: int) -> Hashable:
        """Say how RoPE turns a text of `length` tokens. Prompts share tokens only within one."""
        if request.is_scored:
            length = request.length
        return tuple(rope.regime(length) for rope in self._ropes)


def in_tree_order(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Sort so that the sequences which share a node of the pool's tree are adjacent."""

    def places_along_path(sequence: Sequence) -> list[int]:
        return [node.places[0].start for node in sequence.room.path() if node.places]

    return sorted(sequences, key=places_along_path)
