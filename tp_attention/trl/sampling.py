"""Sample completions from the weights that are being trained, through an `Engine`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import nn

from ..inference.engine import Engine, limits_of, serve
from ..inference.generation_config import choice_settings
from ..inference.requests import Completion
from ..parallel.communication.agreement import raise_on_all_ranks
from ..parallel.sharding.model_state import mesh_of


class Sampler:
    """An `Engine` that holds no memory between rounds. Every rank must make it and call it.

    Args:
        model: A sharded causal language model, without PEFT's wrapper.
        settings: TRL's arguments for `generate`, which overrule the model's `generation_config`.
    """

    def __init__(self, model: nn.Module, settings: Mapping[str, Any]) -> None:
        self._model = model
        self._world = mesh_of(model).world
        self._max_new_tokens = settings["max_new_tokens"]
        self._engine = Engine(model)
        self._engine.release()

        config: Any = copy.copy(model.generation_config)
        vars(config).update(settings)
        limits = replace(limits_of(self._engine), generation_settings=choice_settings(config))
        sampling = limits.sampling(config.temperature, stop_token_ids=config.eos_token_id)
        self._sampling = replace(sampling, logprobs_at_temperature=True)

    @property
    def prefilled_tokens(self) -> int:
        return self._engine.prefilled_tokens

    def sample(self, prompts: Sequence[Sequence[int]], keys: Sequence[int]) -> list[Completion]:
        """Continue each prompt once. Its key alone decides which sample it gets."""
        with raise_on_all_ranks(self._world):
            requests = limits_of(self._engine).requests(
                prompts, self._max_new_tokens, n=1, seed=0, drawn=0
            )
        requests = [replace(each, random_key=key) for each, key in zip(requests, keys, strict=True)]
        try:
            with _for_inference(self._model):
                finished = dict(chain.from_iterable(serve(self._engine, requests, self._sampling)))
        finally:
            self._engine.release()
        return [finished[request.number] for request in requests]


@contextmanager
def _for_inference(model: nn.Module) -> Iterator[None]:
    """Turn off dropout, and Accelerate's autocast, which would cast all weights for each token."""
    modes = {module: module.training for module in model.modules()}
    forward = model.forward
    model.forward = vars(model).get("_original_forward", forward)
    model.eval()
    try:
        yield
    finally:
        model.forward = forward
        for module, is_training in modes.items():
            module.training = is_training
