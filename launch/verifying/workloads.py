"""What users do with a model, in its dtype and at the smallest sizes that reach each fast route."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ...cache.layer import FP8
from ...hf.compat import CACHE
from ...inference.engine import Engine
from ...inference.sharded_cache import ShardedCache

SCORED = 6  # the last tokens of each text, whose log-probabilities are compared
SHORT = 24
# More than the 512 queries of one call of SDPA, and one more than a multiple of the kernels' tiles.
LONG = 577


class Sample(NamedTuple):
    text: Tensor  # the ids of one document, without padding
    logprobs: Tensor  # those that our model gave its last SCORED tokens


@dataclass
class Outcome:
    """What one workload has computed."""

    name: str
    samples: list[Sample]
    kv_dtype: torch.dtype | None = None  # if it has used a cache
    refusal: str | None = None  # why there are no samples


def generate(
    model: PreTrainedModel, ids: Tensor, mask: Tensor, cache: ShardedCache, count: int
) -> tuple[Tensor, Tensor]:
    """Generate `count` greedy tokens, and return the whole texts and the new tokens' logits."""
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        cache_implementation=None,
        output_logits=True,
        return_dict_in_generate=True,
        **{CACHE: cache},
    )
    return out.sequences, torch.stack(out.logits, 1)


def logprobs_of(texts: Tensor, logits: Tensor) -> Tensor:
    """Score each row's last SCORED tokens by the logits (rows, SCORED, vocabulary) for them."""
    logprobs = logits.detach().float().log_softmax(2)
    return logprobs.gather(2, texts[:, -SCORED:, None]).squeeze(2).cpu()


class Workloads:
    """Runs a sharded model on random tokens. Every rank must make it and call `run`."""

    def __init__(self, model: PreTrainedModel, kv_dtype: torch.dtype) -> None:
        self.why_no_graph: str | None = None  # what kept any `generate` from replaying its steps
        self._model = model
        self._kv_dtype = kv_dtype
        self._generator = torch.Generator().manual_seed(1)
        trained_length = getattr(model.config, "max_position_embeddings", None) or 2 * LONG
        self._long = max(SHORT, min(LONG, trained_length - SHORT - 2 * SCORED))

    def run(self) -> list[Outcome]:
        outcomes = [*self._two_turns(), self._padded_batch(), self._engine()]
        if self._kv_dtype != FP8:
            cache = ShardedCache(self._model, SHORT + SCORED, 1, FP8)
            outcomes.append(self._generate("an fp8 cache", self._random_ids(1, SHORT), cache))
        return outcomes + self._training()

    def _two_turns(self) -> list[Outcome]:
        cache = ShardedCache(self._model, SHORT + self._long + 2 * SCORED, 1, self._kv_dtype)
        first = self._generate("one prompt", self._random_ids(1, SHORT), cache)
        conversation = torch.cat([first.samples[0].text[None], self._random_ids(1, self._long)], 1)
        return [first, self._generate("a long second turn", conversation, cache)]

    def _padded_batch(self) -> Outcome:
        cache = ShardedCache(self._model, self._long + SCORED, 2, self._kv_dtype)
        ids = self._random_ids(2, self._long)
        return self._generate("a padded batch", ids, cache, padding=SHORT // 2)

    def _generate(self, name: str, ids: Tensor, cache: ShardedCache, padding: int = 0) -> Outcome:
        """Continue the rows of `ids`, of which the last begins with so many tokens of padding."""
        mask = torch.ones_like(ids)
        mask[-1, :padding] = 0
        texts, logits = generate(self._model, ids, mask, cache, count=SCORED)
        self.why_no_graph = self.why_no_graph or cache.runner.obstacle
        unpadded = [*texts[:-1], texts[-1, padding:]]
        logprobs = logprobs_of(texts, logits)
        samples = [Sample(text, row) for text, row in zip(unpadded, logprobs, strict=True)]
        return Outcome(name, samples, cache.store.dtype)

    def _engine(self) -> Outcome:
        """Ask questions of three lengths about one document."""
        document = self._random_ids(1, SHORT)[0].tolist()
        prompts = [document + self._random_ids(1, length)[0].tolist() for length in (2, 5, 9)]
        try:
            engine = Engine(self._model, 8 * SHORT, self._kv_dtype)
            completions = engine.generate(prompts, SCORED, stop_token_ids=[])
        except ValueError as error:  # on all ranks, for logits that are not finite
            return Outcome("an Engine", [], refusal=str(error))

        samples = []
        for prompt, completion in zip(prompts, completions, strict=True):
            text = torch.tensor(prompt + completion.token_ids, device=self._model.device)
            samples.append(Sample(text, torch.tensor(completion.logprobs)))
        return Outcome("an Engine", samples, self._kv_dtype)

    def _training(self) -> list[Outcome]:
        positions = torch.arange(self._long, device=self._model.device)[None]
        start = SHORT // 2  # of the text after the padding, and of the second packed document
        padded = {
            "attention_mask": (positions >= start).long(),
            "position_ids": (positions - start).clamp(min=0),
        }
        packed = {"position_ids": torch.cat([positions[:, :start], positions[:, :SHORT]], 1)}
        return [
            self._train("training on a long row", self._long, 0, {}),
            self._train("training on a padded row", self._long, start, padded),
            self._train("training on packed documents", start + SHORT, start, packed),
        ]

    def _train(self, name: str, length: int, start: int, inputs: dict[str, Tensor]) -> Outcome:
        """Run forward and backward on one row, whose last document begins at `start`."""
        ids = self._random_ids(1, length + 1)
        logits = self._model(ids[:, :-1], use_cache=False, logits_to_keep=SCORED, **inputs).logits
        F.cross_entropy(logits[0].float(), ids[0, -SCORED:]).backward()
        logprobs = logprobs_of(ids, logits)[0]
        if not self._has_finite_gradients():
            logprobs.fill_(math.nan)  # so that the comparison fails
        self._model.zero_grad()
        return Outcome(name, [Sample(ids[0, start:], logprobs)])

    def _has_finite_gradients(self) -> bool:
        parameters = self._model.parameters()
        return all(each.grad.isfinite().all() for each in parameters if each.grad is not None)

    def _random_ids(self, rows: int, length: int) -> Tensor:
        vocabulary = self._model.config.vocab_size
        ids = torch.randint(vocabulary, (rows, length), generator=self._generator)
        return ids.to(self._model.device)
