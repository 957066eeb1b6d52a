"""`Engine`: many prompts at once, in one pool of K and V."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..cache.pool import Pool
from ..parallel.communication.agreement import agree, raise_on_all_ranks
from ..parallel.sharding.inventory import unwrap
from ..parallel.sharding.model_state import access_to, state_of
from ..positions.rope import RotaryEmbedding
from .generation_config import choice_settings
from .model_watch import Stamp
from .passes import Passes
from .requests import Completion, Limits, Request, Sampling, whole_number
from .sampling import Vocabulary
from .scheduler import Scheduler
from .sharded_cache import attentions_of, chunk_size_on, make_store

_USUAL_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 20}
_SCORED_LOGITS = 1 << 27  # that a rank holds at once


class Engine:
    """Generates for prompts of any lengths without padding. What they have in common is computed and stored once.

    `model` is a causal language model from `from_pretrained` or `parallelize`. The pool holds `max_tokens` over all
    sequences; by default it is sized by the free memory, and grows for a prompt that needs it. `dtype` is the pool's,
    as for `ShardedCache`. Every rank of the replica must make it and call it, with the same arguments.
    """

    def __init__(
        self, model: nn.Module, max_tokens: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self._model, state = unwrap(model), state_of(model)
        attentions, self._mesh, self._dtype = attentions_of(model), state.mesh, dtype
        head = getattr(self._model, "get_output_embeddings", lambda: None)()
        if "weight" not in getattr(head, "shards", ()):
            head = (
                next((part for part in head.modules() if getattr(part, "shards", None)), None)
                if head
                else None
            )
        if head is None:
            raise ValueError(
                "an Engine needs a causal language model from tpa.from_pretrained or tpa.parallelize"
            )
        self._vocabulary = Vocabulary(self._mesh.tp, head.shards["weight"].slices)
        self._ropes = list(
            {each.rope: None for each in attentions if isinstance(each.rope, RotaryEmbedding)}
        )
        self._refills = state.refills_cache
        self._refuse_cut_weights()
        agree(self._mesh.cp_tp, "Engine", {"max_tokens": max_tokens, "dtype": dtype})
        self._is_chosen = max_tokens is not None
        self._most = (
            self._what_fits() if max_tokens is None else whole_number(max_tokens, "max_tokens", 1)
        )
        self._kind = head.weight.device, head.weight.dtype
        self._allocate(
            max_tokens or min(self._most, _USUAL_TOKENS.get(head.weight.device.type, self._most))
        )
        self.chunk_size = chunk_size_on(head.weight.device)  # prompt tokens in one forward pass
        self.prefilled_tokens = 0
        self._head, self._is_whole = head, True
        self._stamp: Stamp | None = None  # of the model that has filled the pool
        self._attentions = attentions

    @property
    def max_tokens(self) -> int:
        return self._pool.size

    @property
    def nbytes(self) -> int:
        """What is allocated for K and V on this rank."""
        return self._passes.store.nbytes

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int | Sequence[int] = 128,
        *,
        n: int = 1,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
    ) -> list[Completion]:
        """`n` completions for each prompt, in one flat list. `stop_token_ids` replace the model's own end tokens.

        `top_p`, `top_k` and `repetition_penalty` default to those of the model's `generation_config`. With a `seed`,
        a prompt's samples depend neither on the TP size nor on the other prompts, rounding aside.
        """
        limits, group = limits_of(self), self._mesh.cp_tp
        with raise_on_all_ranks(group):
            sampling = limits.sampling(
                temperature, top_p, top_k, repetition_penalty, stop_token_ids
            )
        drawn = group.gather_objects(sampling.draw(seed))[0]
        with raise_on_all_ranks(group):
            requests = limits.requests(prompts, max_new_tokens, n, seed, drawn)
        finished = dict(chain.from_iterable(serve(self, requests, sampling)))
        return [finished[request.number] for request in requests]

    @contextmanager
    def _scheduled(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Scheduler]:
        """Keep only what still holds: nothing, after other weights, with hooks, or after an interrupted call."""
        self._refuse_cut_weights()
        if structure := state_of(self._model).structure:
            structure()
            if structure.attentions != self._attentions:
                raise ValueError(
                    "the model's layers have changed since this Engine was made; make a new one"
                )
        agree(self._mesh.cp_tp, "generate", sampling.fingerprint(requests))
        was_whole, self._is_whole = self._is_whole, False
        longest, kind = max((each.length for each in requests), default=0), self._kind
        self._kind = self._head.weight.device, self._head.weight.dtype
        if longest > self.max_tokens:
            self._allocate(min(self._most, longest + longest // 4))
        elif kind != self._kind or not hasattr(self, "_passes"):
            self._allocate(self.max_tokens)
        is_changed = (
            self._passes.runner.refresh()
            or self._stamp is None
            or self._stamp.may_be_stale(self._model)
        )
        if any(self._mesh.cp_tp.gather_objects(is_changed or not was_whole)):
            self._pool, self._stamp = Pool(self.max_tokens), Stamp(self._model)
        size = self.chunk_size
        if any(each.scored for each in requests):
            size = max(1, min(size, _SCORED_LOGITS // len(self._vocabulary.slices[0])))
        scheduler = Scheduler(
            self._pool, self._passes, self._vocabulary, self._ropes, self._refills, size
        )
        try:
            yield scheduler
        finally:
            self.prefilled_tokens += scheduler.prefilled_tokens
        self._is_whole = True

    def _allocate(self, size: int) -> None:
        vars(self).pop("_passes", None)  # first, to free its memory
        self._passes = Passes(
            self._model, make_store(self._model, size, 1, self._dtype, pooled=True)
        )
        self._pool = Pool(size)

    def _what_fits(self) -> int:
        """The most tokens for which every rank has memory to spare."""
        sample = make_store(self._model, self._mesh.tp_size, 1, self._dtype, pooled=True)
        each = sum(
            sum(x.nbytes for x in layer.tensors) / layer.slots / layer.stride
            for layer in sample.layers
        )
        if sample.device.type == "cuda":
            torch.cuda.empty_cache()
            spare = 0.8 * torch.cuda.mem_get_info(sample.device)[0]
        else:  # the ranks of a host share its memory
            here = int(os.environ.get("LOCAL_WORLD_SIZE", self._mesh.size))
            weights = sum(parameter.nbytes for parameter in self._model.parameters())
            spare = 0.8 * (
                os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / here - weights
            )
        return max(1, min(2**31 - 1, *self._mesh.cp_tp.gather_objects(int(spare / each))))

    def _refuse_cut_weights(self) -> None:
        access = access_to(self._model)
        if self._mesh.dp_size > 1 and any(map(access.is_partitioned, self._model.parameters())):
            raise ValueError(
                "an Engine cannot run a model that FSDP2 or ZeRO-3 has cut, since its replicas do not take the same "
                "steps; use model.generate, or load the weights into a second model"
            )


def limits_of(engine: Engine) -> Limits:
    config = getattr(engine._model, "generation_config", None)
    ends: Any = getattr(config, "eos_token_id", None)
    ends = () if ends is None else (ends,) if isinstance(ends, int) else tuple(ends)
    return Limits(
        engine._vocabulary.slices[-1].stop,
        ends,
        engine._most,
        engine._is_chosen,
        choice_settings(config),
    )


def serve(
    engine: Engine, requests: Sequence[Request], sampling: Sampling
) -> Iterator[list[tuple[int, Completion]]]:
    """After each forward pass, the requests that have finished, by number. Every rank must take the same turns."""
    with engine._scheduled(requests, sampling) as scheduler:
        yield from scheduler.run(requests, sampling)
