"""`LLM`: an `Engine` on several ranks, with a tokenizer, for a notebook or a plain script."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import date
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, Self, TypeVar

import numpy as np
import torch
from transformers import PretrainedConfig

from ...inference.requests import Completion, Request, Sampling, whole_number
from ...parallel.communication.agreement import agree
from ...parallel.startup import init
from ..models import checked_config, default_dtype, fetch_weights, tokenizer_for
from ..planning.footprint import Footprint
from ..ranks import choose_layout, is_launched
from .replica import Call, Replica, Setup
from .texts import Prompter, StopStrings, check_encodable, is_chat
from .workers import Workers

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # text, chat messages or ids
_Value = TypeVar("_Value")
_TIMEOUT = 600  # seconds that a collective may wait


class LLM:
    """Generates and scores text for many prompts, on ranks that it starts itself.

    It starts `tp` × `cp` × `dp` ranks, on GPUs if there are any, and keeps them until `close`, the
    end of a `with` block or the end of this process. A single rank runs in this process. Under
    torchrun it joins the ranks there instead: every rank must then make the same calls, and each
    gets all results.

    Args:
        name_or_folder: A causal language model on the Hugging Face Hub or on disk.
        tp: The number of ranks that split the model.
        dp: The number of replicas, which share the prompts.
        cp: The number of TP groups in a replica, which share its pool of K and V.
        dtype: Such as `torch.bfloat16` or `"float32"`. It defaults to float32 on CPU, and to the
            checkpoint's on GPU.
        adapter: The name or folder of a LoRA adapter to merge into the model.
        max_tokens: The size of each replica's pool, as for `Engine`.

    Raises:
        ValueError: Before any rank starts, if an argument is invalid or the model does not fit.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike,
        tp: int = 1,
        dp: int = 1,
        *,
        cp: int = 1,
        dtype: torch.dtype | str | None = None,
        adapter: str | os.PathLike | None = None,
        max_tokens: int | None = None,
    ) -> None:
        name = os.fspath(name_or_folder)
        adapter = os.fspath(adapter) if adapter else None
        tp = whole_number(tp, "tp", least=1)
        dp = whole_number(dp, "dp", least=1)
        cp = whole_number(cp, "cp", least=1)
        # With the default `dp`, all the ranks that a launcher has started are used.
        layout = choose_layout(
            tp=tp, dp=None if dp == 1 else dp, device=None, timeout=_TIMEOUT, cp=cp
        )
        config = checked_config(name, tp)
        self._tokenizer = tokenizer_for(name, adapter)
        dtype = _chosen_dtype(dtype, config, layout.device)
        if max_tokens is not None:
            whole_number(max_tokens, "max_tokens", least=1)
        footprint = Footprint(config, tp, dtype, dtype, cp=cp)
        footprint.check_fits(layout, max_tokens or 0, "a lower max_tokens or more ranks")
        fetch_weights(name, adapter)

        setup = Setup(name, adapter, dtype, max_tokens=max_tokens)
        self._ranks: Replica | Workers | None
        if is_launched() or layout.size == 1:
            self._ranks = Replica(init(tp, _TIMEOUT, cp=cp), setup)
        else:
            self._ranks = Workers(layout, setup)
        self._limits = self._ranks.limits
        self._day = self._from_first_rank(date.today())  # for the chat template
        self._lock = threading.Lock()  # the ranks take one call at a time

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the ranks that it started, and free the model. A second call does nothing."""
        ranks = self._ranks
        self._ranks = None
        if ranks is not None:
            ranks.close()

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        max_new_tokens: int | Sequence[int] = 128,
        *,
        n: int = 1,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        stop: str | Iterable[str] | None = None,
        raw: bool = False,
    ) -> list[Completion]:
        """Continue each prompt. Under torchrun, every rank must call it with the same arguments.

        `top_p`, `top_k` and `repetition_penalty` default to those of the model's
        `generation_config`, whose `min_p` and `suppress_tokens` apply too.

        Args:
            prompts: One prompt or many. A prompt is text, a list of chat messages or a list of
                token ids.
            max_new_tokens: One number, or one for each prompt.
            n: The number of completions for each prompt.
            temperature: 0 picks the most likely token, whatever the `generation_config` says.
            top_p: Sample from the most likely tokens whose probabilities add up to this.
            top_k: Sample from this many of the most likely tokens; 0 for all.
            repetition_penalty: Above 1, it lowers the tokens that the text has already.
            seed: With one, a prompt's samples depend neither on the layout nor on the other
                prompts, rounding aside. Without one, they follow `torch.manual_seed`.
            stop_token_ids: The tokens that end a completion, in place of the model's own.
            stop: A string or several. A completion's `text` ends before the first of them, and its
                `token_ids` with the token that completes it.
            raw: Whether text goes without the chat template. Only then do control tokens in it act
                as such.

        Returns:
            One flat list: the `n` completions of the first prompt, then those of the second, and
            so on. Each has its `text`.

        Raises:
            ValueError: If an argument is invalid or a prompt can never fit; the `LLM` then goes on
                working. Also if it is closed.
        """
        stops = StopStrings(self._tokenizer, stop)
        prompter = Prompter(self._tokenizer, self._day, raw)
        ids = _convert_each(prompts, "prompt", prompter.ids)
        sampling = self._limits.sampling(
            temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            stop_token_ids=stop_token_ids,
        )
        drawn = self._from_first_rank(sampling.draw_seed(seed))
        requests = self._limits.requests(ids, max_new_tokens, n=n, seed=seed, drawn=drawn)

        completions = self._run(Call(requests, sampling, stops.strings))
        for completion in completions:
            completion.text = stops.text(completion.token_ids)
        return completions

    def score(
        self, texts: Iterable[str | Sequence[int]] | str, context: Prompt | None = None
    ) -> list[list[float]]:
        """Find how likely each token of each text is. Under torchrun, every rank must call it.

        Args:
            texts: One text or many, each a string or a list of token ids. They get no chat
                template.
            context: What comes before every text. It is computed once. If it is a list of chat
                messages, the texts are the assistant's replies.

        Returns:
            For each text, the log-probability of each of its tokens. Without a context, the first
            token has nothing before it and is left out; that is BOS, if the tokenizer adds one.

        Raises:
            ValueError: If a text is invalid or can never fit, or if the `LLM` is closed.
        """
        prompter = Prompter(self._tokenizer, self._day, raw=True)
        if context is None:
            context_ids = np.zeros(0, np.int64)
        elif is_chat(context):
            context_ids = self._ids_to_score(prompter.ids(context), prompter)
        else:
            context_ids = self._ids_to_score(context, prompter)
        follows = context if len(context_ids) else None
        encode = partial(self._ids_to_score, prompter=prompter, follows=follows)

        requests = []
        for number, text_ids in enumerate(_convert_each(texts, "text", encode)):
            tokens = np.concatenate([context_ids, text_ids])
            scored = min(len(text_ids), max(0, len(tokens) - 1))  # never the very first token
            request = Request(number, tokens, new_tokens=scored, is_scored=True)
            self._limits.check_fits(request, f"text {number}")
            requests.append(request)
        completions = self._run(Call(requests, Sampling(), stop=[]))
        return [completion.logprobs for completion in completions]

    def _ids_to_score(
        self, text: Prompt, prompter: Prompter, follows: Prompt | None = None
    ) -> np.ndarray:
        """Tokenize a string that stands alone or `follows` a context. Ids are only checked."""
        ids = text
        if isinstance(text, str):
            check_encodable(text)
            if follows is None:
                ids = self._tokenizer(text)["input_ids"]
            else:
                ids = prompter.continuation(text, follows)
        return self._limits.checked_tokens(ids, "it", may_be_empty=True)

    def _from_first_rank(self, value: _Value) -> _Value:
        """Under a launcher every rank has its own `value`, and the first rank's counts."""
        if isinstance(self._ranks, Replica):
            return self._ranks.mesh.world.gather_objects(value)[0]
        return value

    def _run(self, call: Call) -> list[Completion]:
        ranks = self._ranks
        if ranks is None or (isinstance(ranks, Workers) and ranks.is_closed):
            raise ValueError("this LLM is closed, or one of its ranks has failed; make a new one")
        if isinstance(ranks, Replica):
            fingerprint = call.sampling.fingerprint(call.requests) | {"stop": call.stop}
            agree(ranks.mesh.dp, "LLM", fingerprint)
        # After a Ctrl-C, closing the generator is what tells the ranks to stop.
        with self._lock, closing(ranks.run(call)) as results:
            finished = dict(chain.from_iterable(results))
        return [finished[request.number] for request in call.requests]


def _chosen_dtype(
    dtype: torch.dtype | str | None, config: PretrainedConfig, device: str
) -> torch.dtype:
    if isinstance(dtype, str):
        chosen = getattr(torch, dtype, None)
    else:
        chosen = dtype or default_dtype(config, device)
    if not (isinstance(chosen, torch.dtype) and chosen.is_floating_point):
        raise ValueError(f"dtype must be one such as torch.bfloat16 or 'float32', got {dtype!r}")
    return chosen


def _convert_each(items: Any, name: str, convert: Callable[[Any], _Value]) -> list[_Value]:
    """Convert one item or many. An error says which item it is about."""
    converted = []
    for index, item in enumerate(_as_list(items)):
        try:
            converted.append(convert(item))
        except ValueError as error:
            raise ValueError(f"{name} {index}: {error}") from None
    return converted


def _as_list(prompts: Any) -> list:
    """One prompt alone, in any of its forms, counts as a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    prompts = list(prompts)
    is_one_row_of_ids = len(prompts) > 0 and isinstance(prompts[0], Integral)
    if is_one_row_of_ids or is_chat(prompts):
        return [prompts]
    return prompts
