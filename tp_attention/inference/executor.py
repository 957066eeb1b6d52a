"""Run one call of an `Engine`: the passes that the scheduler asks for, and the choice of tokens."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache.pool import Node
from ..kernels import graph
from ..kernels.transfer import HostCopy, to_device
from .graphs.capture import wait_for
from .passes import MAX_DECODE_STEPS, DecodeSteps, Passes, TokenSpan
from .requests import Finished
from .sampling import Penalties, Vocabulary
from .scheduler import Scheduler, Sequence, in_tree_order
from .steps.prepared import PreparedStep

_Users = dict[Node, list[Sequence]]  # for each node, the sequences whose prompts pass through it


class _Rows(NamedTuple):
    """What the sampler needs of some sequences, on the device. Each has the shape (sequences,)."""

    slots: Tensor
    random_keys: Tensor
    lengths: Tensor


class _Wanted(NamedTuple):
    """A token of a prefill pass after which a sequence needs the logits."""

    sequence: Sequence
    position: int  # in the sequence
    offset: int  # in the pass


class Executor:
    """Alternates between a prefill of newly admitted sequences and decode steps of all that run.

    A chosen token stays on the device as the next step's input, and the host reads a copy later.
    Every rank of the replica must make one and run it.
    """

    def __init__(
        self, scheduler: Scheduler, passes: Passes, vocabulary: Vocabulary, chunk_size: int
    ) -> None:
        self.prefilled_tokens = 0
        self._scheduler = scheduler
        self._passes = passes
        self._vocabulary = vocabulary
        self._chunk_size = chunk_size
        self._device = passes.store.device
        self._prepared = PreparedStep(passes.model, passes.store, keeps_split=True)

        slots = len(scheduler.free_slots)
        self._last_tokens = torch.zeros(slots, dtype=torch.long, device=self._device)
        self._penalties = Penalties(scheduler.sampling, vocabulary.own, slots, self._device)

        # The tokens and log-probabilities of passes that the host has not looked at yet. A GPU is
        # given its next pass before the last one's are read, and so never waits for the host.
        self._unread: deque[tuple[list[Sequence], HostCopy]] = deque()
        self._max_unread = 1 if graph.is_available(self._device) else 0

    def run(self) -> Iterator[Finished]:
        """Run all requests to their end. After each pass, yield those that have finished."""
        passes = self._run_passes()
        is_done = False
        while not is_done:
            # The mode must not be left on in the caller's code, so it is entered for each pass.
            with torch.inference_mode():
                try:
                    next(passes)
                except StopIteration:
                    is_done = True
                while len(self._unread) > self._max_unread:
                    self._read_oldest()
            yield self._scheduler.take_finished()

    def _run_passes(self) -> Iterator[None]:
        """Yield after each forward pass, and end once every result has been read."""
        scheduler = self._scheduler
        while scheduler.waiting or scheduler.running or self._unread:
            admitted = scheduler.schedule()
            if admitted:
                yield from self._prefill(admitted)
            running = scheduler.schedule_decode()
            if running:
                yield from self._decode(running)
            elif self._unread:
                self._read_oldest()

    def _prefill(self, sequences: list[Sequence]) -> Iterator[None]:
        """Compute the parts of these prompts that the pool lacks, each once, a chunk at a time."""
        for sequence in sequences:
            self._penalties.begin(sequence.slot, sequence.prompt)
        users = _uncomputed_nodes(sequences)
        for spans in _chunks(users, self._chunk_size):
            self._prefill_chunk(spans, _wanted_logits(spans, users))
            yield
        for node in users:
            node.is_computed = True
        self._scheduler.after_prefill(sequences)

    def _prefill_chunk(self, spans: list[TokenSpan], wanted: list[_Wanted]) -> None:
        # Sequences with the same prompt want the same logits. A pass gives at least one row.
        offsets, rows = np.unique([each.offset for each in wanted] or [0], return_inverse=True)
        logits = self._passes.prefill(spans, offsets)
        self.prefilled_tokens += sum(span.size for span in spans)
        if not wanted:
            return

        logit_rows = to_device(rows, self._device)
        sequences = [each.sequence for each in wanted]
        if sequences[0].request.is_scored:  # then all of this call's are
            self._score(wanted, logits, logit_rows)
        else:
            self._sample(sequences, logits[logit_rows], self._rows_of(sequences))

    def _decode(self, sequences: list[Sequence]) -> Iterator[None]:
        """Take steps until one of the sequences has ended, or another has freed some room."""
        scheduler = self._scheduler
        rooms = [sequence.room for sequence in sequences]
        lengths = [sequence.length for sequence in sequences]
        steps = DecodeSteps(self._passes, rooms, lengths, [each.states for each in sequences])
        slots, random_keys, _ = self._rows_of(sequences)
        padded_slots = F.pad(slots, (0, steps.rows - len(sequences)))
        least_room = min(sequence.room.stop - sequence.length for sequence in sequences)
        released_before = scheduler.num_released

        for _ in range(min(MAX_DECODE_STEPS, least_room)):
            logits = steps.take(self._last_tokens[padded_slots], self._prepared)
            for sequence in sequences:
                sequence.length += 1
            positions = steps.positions[: len(sequences)]
            self._sample(sequences, logits, _Rows(slots, random_keys, positions))
            yield

            if scheduler.waiting and scheduler.num_released > released_before:
                break
            if not all(sequence.is_in_pool for sequence in sequences):
                break
        steps.end()

    def _sample(self, sequences: list[Sequence], logits: Tensor, rows: _Rows) -> None:
        """Choose each sequence's next token from its row of `logits`."""
        sampling = self._scheduler.sampling
        penalised = self._penalties.apply(logits, rows.slots)
        # (2, sequences): the tokens, and their log-probabilities
        chosen = self._vocabulary.choose(
            logits, sampling, rows.random_keys, rows.lengths, penalised
        )
        tokens = chosen[0].long()
        self._last_tokens[rows.slots] = tokens
        self._penalties.note(rows.slots, tokens)
        self._unread.append((sequences, HostCopy(chosen)))

    def _score(self, wanted: list[_Wanted], logits: Tensor, logit_rows: Tensor) -> None:
        """Find the log-probability of the given token that follows each wanted position."""
        following = [each.sequence.request.tokens[each.position + 1] for each in wanted]
        tokens = to_device(np.array(following), self._device)
        logprobs = self._vocabulary.logprobs(logits, logit_rows, tokens)
        sequences = [each.sequence for each in wanted]
        self._unread.append((sequences, HostCopy(torch.stack([tokens, logprobs]))))

    def _read_oldest(self) -> None:
        """Wait for the oldest unread pass, and hand its tokens to the scheduler."""
        sequences, copy = self._unread.popleft()
        wait_for(copy, self._passes.runner.mesh)
        tokens, logprobs = copy.tolist()
        self._scheduler.postprocess(sequences, tokens, logprobs)

    def _rows_of(self, sequences: list[Sequence]) -> _Rows:
        rows = [(each.slot, each.request.random_key, each.length) for each in sequences]
        columns = np.array(rows, np.int64).T.copy()  # one array, so that it takes one transfer
        return _Rows(*to_device(columns, self._device).unbind())


def _uncomputed_nodes(sequences: list[Sequence]) -> _Users:
    """Return the prompts' nodes that need computing, in the order of a walk through the tree."""
    users: _Users = {}
    for sequence in in_tree_order(sequences):
        prompt_nodes = sequence.room.path()[:-1]
        for node in prompt_nodes:
            if not node.is_computed:
                users.setdefault(node, []).append(sequence)
    return users


def _chunks(users: _Users, chunk_size: int) -> Iterator[list[TokenSpan]]:
    """Lay the nodes end to end, and split them into chunks of `chunk_size` tokens."""
    spans = []
    space = chunk_size
    for node, sequences in users.items():
        first = sequences[0]  # RoPE turns all that share a node alike
        prompt_length = first.request.length if first.request.is_scored else len(first.prompt)
        start = node.start
        while start < node.stop:
            stop = min(node.stop, start + space)
            spans.append(TokenSpan(node, start, stop, prompt_length))
            space -= stop - start
            start = stop
            if space == 0:
                yield spans
                spans = []
                space = chunk_size
    if spans:
        yield spans


def _wanted_logits(spans: list[TokenSpan], users: _Users) -> list[_Wanted]:
    wanted = []
    span_offset = 0
    for span in spans:
        for sequence in users[span.node]:
            for position in range(max(span.start, sequence.logits_from), span.stop):
                wanted.append(_Wanted(sequence, position, span_offset + position - span.start))
        span_offset += span.size
    return wanted
