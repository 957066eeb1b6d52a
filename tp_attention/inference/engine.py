"""`Engine`: generation for many prompts at once, in one pool of K and V."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..attention.delta import recurrences_of
from ..cache.pool import Pool
from ..cache.store import Store
from ..parallel.communication.agreement import agree, raise_on_all_ranks
from ..parallel.layers.linear import ColumnParallelLinear
from ..parallel.sharding.inventory import unwrap
from ..parallel.sharding.model_state import access_to, state_of
from ..positions.rope import RotaryEmbedding
from .executor import Executor
from .generation_config import choice_settings
from .limits import Limits
from .model_watch import WeightsStamp
from .passes import Passes
from .requests import Completion, Finished, Request, Sampling, whole_number
from .sampling import Vocabulary
from .scheduler import MAX_RUNNING, Scheduler
from .sharded_cache import attentions_of, default_chunk_size, make_store

_DEFAULT_POOL_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 20}
_MAX_POOL_TOKENS = 2**31 - 1
_MEMORY_SHARE = 0.8  # of what is free, for a pool whose size the user has not set
_STATES_SHARE = 0.5  # of what is free beside the pool, for recurrent states
# While its prompt is computed, a sequence may need a state at a fork, one at the prompt's end and
# its own. As many again stay for later prompts.
_STATES_PER_SEQUENCE = 4
_MAX_SCORED_LOGITS = 1 << 27  # that a rank holds at once


class Engine:
    """Generates for prompts of any lengths, without padding.

    What prompts have in common is computed and stored once, and stays for later calls until its
    room is needed. The engine empties its pool when the model's weights or adapters change, after
    a call that was interrupted, and before every call while the model has a hook.

    Every rank of the replica must make the engine and call it, with the same arguments.

    Args:
        model: A causal language model from `from_pretrained` or `parallelize`, with or without a
            LoRA adapter.
        max_tokens: The size of the pool, over all sequences. By default it is sized by the free
            memory, and grows for a prompt that needs it.
        dtype: The pool's dtype. It defaults to the model's, and may be `torch.float8_e4m3fn`.

    Attributes:
        chunk_size: The most prompt tokens in one forward pass. You may set it.
        prefilled_tokens: How many prompt tokens have been computed so far, over all calls.

    Raises:
        ValueError: If the model is no sharded causal language model, or if FSDP2 or ZeRO-3 has
            partitioned its weights over several replicas.
    """

    def __init__(
        self, model: nn.Module, max_tokens: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        state = state_of(model)
        self._model = _language_model_in(model)
        self._mesh = state.mesh
        self._refills_cache = state.refills_cache
        self._dtype = dtype
        self._attentions = attentions_of(model)
        self._lm_head = _sharded_lm_head(self._model)
        self._vocabulary = Vocabulary(self._mesh.tp, self._lm_head.shards["weight"].slices)
        ropes = [each.rope for each in self._attentions if isinstance(each.rope, RotaryEmbedding)]
        self._ropes = list(dict.fromkeys(ropes))  # layers may share one

        self._refuse_partitioned_weights()
        agree(self._mesh.cp_tp, "Engine", {"max_tokens": max_tokens, "dtype": dtype})

        self._is_sized_by_user = max_tokens is not None
        if max_tokens is not None:
            self._token_limit = whole_number(max_tokens, "max_tokens", least=1)
        self._pool: Pool
        self._passes: Passes | None = None
        self._allocate(self._choose_size())

        self.chunk_size = default_chunk_size(self._lm_head.weight.device)
        self.prefilled_tokens = 0
        self._stamp: WeightsStamp | None = None  # of the model that has filled the pool
        self._is_call_unfinished = False

    @property
    def max_tokens(self) -> int:
        """How many tokens the pool has room for now, over all sequences."""
        return self._pool.size

    @property
    def nbytes(self) -> int:
        """The bytes that are allocated for K and V on this rank."""
        if self._passes is None:
            return 0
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
        """Continue each prompt. Every rank of the replica must call it with the same arguments.

        `top_p`, `top_k` and `repetition_penalty` default to those of the model's
        `generation_config`, whose `min_p` and `suppress_tokens` apply too.

        Args:
            prompts: The token ids of each prompt, as a list, an array or a tensor (length,).
            max_new_tokens: One number, or one for each prompt.
            n: The number of completions for each prompt.
            temperature: 0 picks the most likely token, whatever the `generation_config` says.
            top_p: Sample from the most likely tokens whose probabilities add up to this.
            top_k: Sample from this many of the most likely tokens; 0 for all.
            repetition_penalty: Above 1, it lowers the tokens that the text has already.
            seed: With one, a prompt's samples depend neither on the TP size nor on the other
                prompts, rounding aside. Without one, they follow `torch.manual_seed`.
            stop_token_ids: The tokens that end a completion, in place of the model's own.

        Returns:
            One flat list: the `n` completions of the first prompt, then those of the second, and
            so on. Every rank gets the same.

        Raises:
            ValueError: On every rank and before any work, if an argument is invalid or differs
                between ranks, a prompt can never fit, or the `generation_config` has a setting
                that the sampler does not apply. Later, if the logits are NaN or infinite.
        """
        limits = limits_of(self)
        replica = self._mesh.cp_tp
        with raise_on_all_ranks(replica):
            sampling = limits.sampling(
                temperature,
                top_p=top_p,
                top_k=top_k,
                repetition_penalty=repetition_penalty,
                stop_token_ids=stop_token_ids,
            )
        drawn = replica.gather_objects(sampling.draw_seed(seed))[0]
        with raise_on_all_ranks(replica):
            requests = limits.requests(prompts, max_new_tokens, n=n, seed=seed, drawn=drawn)
        finished = dict(chain.from_iterable(self._serve(requests, sampling)))
        return [finished[request.number] for request in requests]

    def release(self) -> None:
        """Give the pool's memory back, and forget the stored tokens. Every rank must call it.

        The next call makes a pool again. Without `max_tokens`, its size follows the memory that is
        free by then.
        """
        self._passes = None
        self._pool = Pool(self.max_tokens, self._pool.kept_states)  # its nodes may hold states
        if self._lm_head.weight.is_cuda:
            # One small tensor that came to lie in the pool's block would keep all of it reserved.
            torch.cuda.empty_cache()

    def _serve(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Finished]:
        self._refuse_partitioned_weights()
        self._refuse_changed_layers()
        agree(self._mesh.cp_tp, "generate", sampling.fingerprint(requests))

        was_interrupted = self._is_call_unfinished
        self._is_call_unfinished = True
        passes = self._passes_for(max((request.length for request in requests), default=0))
        self._empty_pool_if_stale(passes, was_interrupted)

        scheduler = Scheduler(
            requests,
            sampling,
            pool=self._pool,
            ropes=self._ropes,
            refills_cache=self._refills_cache,
        )
        executor = Executor(scheduler, passes, self._vocabulary, self._chunk_size_for(requests))
        try:
            yield from executor.run()
        finally:
            self.prefilled_tokens += executor.prefilled_tokens
        self._is_call_unfinished = False

    def _passes_for(self, longest_text: int) -> Passes:
        """Allocate anew if there is no pool, or it is too small, or the model has been cast."""
        size = self._choose_size() if self._passes is None else self.max_tokens
        if longest_text > size:
            spare = min(longest_text // 4, self._token_limit - longest_text)
            return self._allocate(longest_text + max(0, spare))
        if self._passes is None or self._allocated_for != self._device_and_dtype():
            return self._allocate(size)
        return self._passes

    def _choose_size(self) -> int:
        """Return the size for a first pool. Unless the user has set the limit, measure it now."""
        if self._is_sized_by_user:
            return self._token_limit
        self._token_limit = self._tokens_that_fit()
        default = _DEFAULT_POOL_TOKENS.get(self._lm_head.weight.device.type, self._token_limit)
        return min(self._token_limit, default)

    def _allocate(self, max_tokens: int) -> Passes:
        self._passes = None  # first, to free its memory
        store = make_store(self._model, max_tokens, batch_size=1, dtype=self._dtype, pooled=True)
        self._pool = Pool(max_tokens, self._sequences_whose_states_fit(store))
        self._allocated_for = self._device_and_dtype()
        self._passes = Passes(self._model, store)
        return self._passes

    def _device_and_dtype(self) -> tuple[torch.device, torch.dtype]:
        return self._lm_head.weight.device, self._lm_head.weight.dtype

    def _empty_pool_if_stale(self, passes: Passes, was_interrupted: bool) -> None:
        """Forget the stored tokens if, on any rank, the model might now compute them otherwise."""
        has_changed = passes.runner.refresh()
        is_stale = has_changed or self._stamp is None or self._stamp.may_be_stale(self._model)
        if any(self._mesh.cp_tp.gather_objects(is_stale or was_interrupted)):
            self._pool = Pool(self.max_tokens, self._pool.kept_states)
            self._stamp = WeightsStamp(self._model)

    def _chunk_size_for(self, requests: Sequence[Request]) -> int:
        """Scoring needs the logits of a whole chunk, so it may take smaller ones."""
        if not any(request.is_scored for request in requests):
            return self.chunk_size
        most_columns = len(self._vocabulary.slices[0])
        return max(1, min(self.chunk_size, _MAX_SCORED_LOGITS // most_columns))

    def _tokens_that_fit(self) -> int:
        """Return the most tokens for which every rank has memory to spare."""
        sample = make_store(
            self._model, self._mesh.tp_size, batch_size=1, dtype=self._dtype, pooled=True
        )
        bytes_per_token = 0.0
        for layer in sample.layers:
            layer_bytes = sum(tensor.nbytes for tensor in layer.tensors)
            bytes_per_token += layer_bytes / layer.slots / layer.stride

        tokens = int(_MEMORY_SHARE * self._free_bytes(sample.device) / bytes_per_token)
        fewest = min(self._mesh.cp_tp.gather_objects(tokens))
        return max(1, min(fewest, _MAX_POOL_TOKENS))

    def _sequences_whose_states_fit(self, store: Store) -> int | None:
        """Return how many may run at once, or None if the model has no recurrent states."""
        shapes = [layer.state_shape for layer in recurrences_of(self._model)]
        if not shapes:
            return None
        one = sum(shape.nbytes(self._mesh.tp_rank, store.model_dtype) for shape in shapes)
        count = int(_STATES_SHARE * self._free_bytes(store.device) / (_STATES_PER_SEQUENCE * one))
        fewest = min(self._mesh.cp_tp.gather_objects(count))
        return max(1, min(fewest, MAX_RUNNING))

    def _free_bytes(self, device: torch.device) -> float:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(device)[0]
        # The ranks of a host share its memory.
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", self._mesh.size))
        weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        return host_bytes / ranks_on_host - weight_bytes

    def _refuse_partitioned_weights(self) -> None:
        access = access_to(self._model)
        if self._mesh.dp_size > 1 and any(map(access.is_partitioned, self._model.parameters())):
            raise ValueError(
                "an Engine cannot run a model that FSDP2 or ZeRO-3 has cut, since its replicas do "
                "not take the same steps; use model.generate, or load the weights into a second "
                "model"
            )

    def _refuse_changed_layers(self) -> None:
        structure = state_of(self._model).structure
        if structure is None:
            return
        structure()  # this follows the user's edits
        if structure.attentions != self._attentions:
            raise ValueError(
                "the model's layers have changed since this Engine was made; make a new one"
            )


def limits_of(engine: Engine) -> Limits:
    """Return what it takes to check a call of `engine`, with its model's present settings."""
    config = getattr(engine._model, "generation_config", None)
    eos_token_ids = getattr(config, "eos_token_id", None)
    if eos_token_ids is None:
        eos_token_ids = []
    elif isinstance(eos_token_ids, int):
        eos_token_ids = [eos_token_ids]
    return Limits(
        vocab_size=engine._vocabulary.slices[-1].stop,
        max_tokens=engine._token_limit,
        is_set_by_user=engine._is_sized_by_user,
        eos_token_ids=tuple(eos_token_ids),
        generation_settings=choice_settings(config),
    )


def serve(engine: Engine, requests: Sequence[Request], sampling: Sampling) -> Iterator[Finished]:
    """Run checked requests, and after each forward pass yield those that have finished.

    Every rank of the replica must call it, and take the same number of items.
    """
    return engine._serve(requests, sampling)


def _language_model_in(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers. LoRA's layers lie in it, so it can do without them."""
    inner: Any = unwrap(model)
    adapter = getattr(inner, "active_peft_config", None)
    if adapter is None:
        return inner
    if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
        raise ValueError("an Engine cannot run a learned prompt or an activated LoRA")
    return inner.get_base_model()


def _sharded_lm_head(model: nn.Module) -> ColumnParallelLinear:
    """Return the layer that makes the logits. It may lie inside an adapter."""
    head: Any = None
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()  # type: ignore[operator]
    if head is not None:
        if "weight" in getattr(head, "shards", ()):
            return head
        for part in head.modules():
            if getattr(part, "shards", None):
                return part
    raise ValueError(
        "an Engine needs a causal language model from tpa.from_pretrained or tpa.parallelize"
    )
