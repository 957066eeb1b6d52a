"""`LLM`: an `Engine` on several ranks, with a tokenizer, for a notebook or a plain script."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import date
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch

from ...inference.requests import Completion, Request, Sampling, whole_number
from ...parallel.communication.agreement import agree
from ...parallel.startup import init
from ..models import checked_config, default_dtype, fetch_weights, tokenizer_for
from ..planning.footprint import Footprint
from ..ranks import choose_layout, is_launched
from .replica import Call, Replica, Setup
from .texts import Prompter, StopStrings, is_chat
from .workers import Workers

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # text, chat messages or ids
_TIMEOUT = 600


class LLM:
    """Starts `tp` × `cp` × `dp` ranks and keeps them until `close`, or the end of a `with` block or of this process.

    Under torchrun it joins the ranks there, and every rank must make the same calls. `dtype` defaults to float32 on
    CPU and the checkpoint's on GPU, `adapter` is a LoRA adapter to merge, and `max_tokens` sizes each replica's pool.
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
        name, adapter = os.fspath(name_or_folder), os.fspath(adapter) if adapter else None
        tp, dp = whole_number(tp, "tp", 1), whole_number(dp, "dp", 1)
        layout = choose_layout(
            tp, None if dp == 1 else dp, None, _TIMEOUT, whole_number(cp, "cp", 1)
        )
        config, self._tokenizer = checked_config(name, tp), tokenizer_for(name, adapter)
        chosen = (
            getattr(torch, dtype, None)
            if isinstance(dtype, str)
            else dtype or default_dtype(config, layout.device)
        )
        if not (isinstance(chosen, torch.dtype) and chosen.is_floating_point):
            raise ValueError(
                f"dtype must be one such as torch.bfloat16 or 'float32', got {dtype!r}"
            )
        if max_tokens is not None:
            whole_number(max_tokens, "max_tokens", 1)
        Footprint(config, tp, chosen, chosen, cp=cp).check_fits(
            layout, max_tokens or 0, "a lower max_tokens or more ranks"
        )
        fetch_weights(name, adapter)
        setup, self._lock = Setup(name, adapter, chosen, max_tokens=max_tokens), threading.Lock()
        self._ranks: Replica | Workers | None
        if is_launched() or layout.size == 1:
            self._ranks = Replica(init(tp, _TIMEOUT, cp=cp), setup)
        else:
            self._ranks = Workers(layout, setup)
        self._limits, self._day = self._ranks.limits, self._first(date.today())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        ranks, self._ranks = self._ranks, None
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
        """As `Engine.generate`, with each completion's `text`, which ends before the first of the `stop` strings.

        A prompt is text, which gets the chat template unless `raw`; or chat messages; or ids.
        """
        stops, ids = (
            StopStrings(self._tokenizer, stop),
            _each(prompts, "prompt", self._prompter(raw).ids),
        )
        sampling = self._limits.sampling(
            temperature, top_p, top_k, repetition_penalty, stop_token_ids
        )
        requests = self._limits.requests(
            ids, max_new_tokens, n, seed, self._first(sampling.draw(seed))
        )
        completions = self._run(Call(requests, sampling, stops.strings))
        for completion in completions:
            completion.text = stops.text(completion.token_ids)
        return completions

    def score(
        self, texts: Iterable[str | Sequence[int]] | str, context: Prompt | None = None
    ) -> list[list[float]]:
        """For each text, or list of ids, its tokens' log-probabilities. Text gets no chat template.

        All follow the `context`, which is read once; as chat messages, it makes them the assistant's replies. Without
        one, a text's first token has nothing before it and is left out: that is BOS, if the tokenizer adds one.
        """
        prompter, tokens = self._prompter(True), partial(self._limits.tokens, may_be_empty=True)

        def encoded(text: Any, follows: Any) -> np.ndarray:
            if isinstance(text, str):
                text.encode()
                text = (
                    self._tokenizer(text)["input_ids"]
                    if follows is None
                    else prompter.continuation(text, follows)
                )
            return tokens(text, "it")

        before = (
            tokens([], "")
            if context is None
            else encoded(prompter.ids(context) if is_chat(context) else context, None)
        )
        requests = []
        for number, own in enumerate(
            _each(texts, "text", partial(encoded, follows=context if len(before) else None))
        ):
            whole = np.concatenate([before, own])
            requests.append(
                Request(number, whole, max(0, min(len(own), len(whole) - 1)), scored=True)
            )
            self._limits.check_fits(requests[-1], f"text {number}")
        return [completion.logprobs for completion in self._run(Call(requests, Sampling(), []))]

    def _prompter(self, raw: bool) -> Prompter:
        return Prompter(self._tokenizer, self._day, raw)

    def _first(self, value: Any) -> Any:
        """The first rank's, under a launcher."""
        return (
            self._ranks.mesh.world.gather_objects(value)[0]
            if isinstance(self._ranks, Replica)
            else value
        )

    def _run(self, call: Call) -> list[Completion]:
        if self._ranks is None or (
            isinstance(self._ranks, Workers) and not self._ranks.close.alive
        ):
            raise ValueError("this LLM is closed, or one of its ranks has failed; make a new one")
        if isinstance(self._ranks, Replica):
            agree(
                self._ranks.mesh.dp,
                "LLM",
                call.sampling.fingerprint(call.requests) | {"stop": call.stop},
            )
        with self._lock, closing(self._ranks.run(call)) as passes:  # type: ignore[type-var]
            finished = dict(chain.from_iterable(passes))
        return [finished[request.number] for request in call.requests]


def _each(items: Any, name: str, convert: Callable[[Any], Any]) -> list:
    """One item alone counts as a list of one."""
    items = [items] if isinstance(items, str) else list(items)
    found = []
    for index, item in enumerate(
        [items] if is_chat(items) or isinstance(next(iter(items), None), Integral) else items
    ):
        try:
            found.append(convert(item))
        except ValueError as error:
            raise ValueError(f"{name} {index}: {error}") from None
    return found
