"""What users do with a model, in its own dtype and at the smallest sizes that reach each of its fast routes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...cache.layer import FP8
from ...hf.compat import CACHE
from ...inference.engine import Engine
from ...inference.sharded_cache import ShardedCache

SCORED = 6  # the last tokens of each text
SHORT = 24
LONG = 577  # beyond the 512 queries that one call of SDPA takes, and one more than a multiple of the kernels' tiles


class Sample(NamedTuple):
    text: Tensor  # the ids of one document, without padding
    logprobs: Tensor  # that we gave its last SCORED tokens


class Outcome(NamedTuple):
    work: str
    samples: list[Sample]
    stored: torch.dtype | None = None  # the cache's dtype, if there is one
    refusal: str | None = None  # why there are no samples


def generate(
    model: PreTrainedModel, ids: Tensor, mask: Tensor, cache: ShardedCache, count: int
) -> tuple[Tensor, Tensor]:
    """The whole text, and the logits of its `count` new tokens."""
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
    """Those of the last SCORED tokens of each row, from the logits that predict them."""
    return logits.detach().float().log_softmax(2).gather(2, texts[:, -SCORED:, None])[..., 0].cpu()


class Works:
    """Every rank must make it and call `run`."""

    def __init__(self, model: PreTrainedModel, stored: torch.dtype) -> None:
        self.model = model
        self.stored = stored
        self.why_no_graph: str | None = None  # what kept any `generate` from replaying its steps
        self._generator = torch.Generator().manual_seed(1)
        trained_length = getattr(model.config, "max_position_embeddings", None) or 2 * LONG
        self._long = max(SHORT, min(LONG, trained_length - SHORT - 2 * SCORED))

    def run(self) -> list[Outcome]:
        cache = ShardedCache(self.model, SHORT + self._long + 2 * SCORED, 1, self.stored)
        first = self._generate("one prompt", self._ids(1, SHORT), cache)
        conversation = torch.cat([first.samples[0].text[None], self._ids(1, self._long)], 1)
        outcomes = [first, self._generate("a long second turn", conversation, cache)]

        cache = ShardedCache(self.model, self._long + SCORED, 2, self.stored)
        outcomes.append(
            self._generate("a padded batch", self._ids(2, self._long), cache, pads=SHORT // 2)
        )
        outcomes.append(self._engine())
        if self.stored != FP8:
            cache = ShardedCache(self.model, SHORT + SCORED, 1, FP8)
            outcomes.append(self._generate("an fp8 cache", self._ids(1, SHORT), cache))

        places = torch.arange(self._long, device=self.model.device)[None]
        start = SHORT // 2
        padded = {
            "attention_mask": (places >= start).long(),
            "position_ids": (places - start).clamp(min=0),
        }
        packed = {"position_ids": torch.cat([places[:, :start], places[:, :SHORT]], 1)}
        outcomes.append(self._train("training on a long row", self._long, 0, {}))
        outcomes.append(self._train("training on a padded row", self._long, start, padded))
        outcomes.append(self._train("training on packed documents", start + SHORT, start, packed))
        return outcomes

    def _generate(self, work: str, ids: Tensor, cache: ShardedCache, pads: int = 0) -> Outcome:
        """The last row begins with `pads` tokens of padding."""
        mask = torch.ones_like(ids)
        mask[-1, :pads] = 0
        texts, logits = generate(self.model, ids, mask, cache, SCORED)
        self.why_no_graph = self.why_no_graph or cache.runner.obstacle
        unpadded = [*texts[:-1], texts[-1, pads:]]
        return Outcome(
            work, list(map(Sample, unpadded, logprobs_of(texts, logits))), cache.store.dtype
        )

    def _engine(self) -> Outcome:
        """Questions of three lengths on one document."""
        document = self._ids(1, SHORT)[0].tolist()
        prompts = [document + self._ids(1, length)[0].tolist() for length in (2, 5, 9)]
        try:
            completions = Engine(self.model, 8 * SHORT, self.stored).generate(
                prompts, SCORED, stop_token_ids=[]
            )
        except ValueError as error:  # on all ranks, for logits that are not finite
            return Outcome("an Engine", [], refusal=str(error))
        samples = [
            Sample(
                torch.tensor(prompt + each.token_ids, device=self.model.device),
                torch.tensor(each.logprobs),
            )
            for prompt, each in zip(prompts, completions, strict=True)
        ]
        return Outcome("an Engine", samples, self.stored)

    def _train(self, work: str, length: int, start: int, inputs: dict[str, Tensor]) -> Outcome:
        """One row, whose last document begins at `start`. A gradient that is not finite spoils the sample."""
        ids = self._ids(1, length + 1)
        logits = self.model(ids[:, :-1], use_cache=False, logits_to_keep=SCORED, **inputs).logits
        torch.nn.functional.cross_entropy(logits[0].float(), ids[0, -SCORED:]).backward()
        logprobs = logprobs_of(ids, logits)[0]
        if not all(
            each.grad is None or each.grad.isfinite().all() for each in self.model.parameters()
        ):
            logprobs.fill_(math.nan)
        self.model.zero_grad()
        return Outcome(work, [Sample(ids[0, start:], logprobs)])

    def _ids(self, rows: int, length: int) -> Tensor:
        ids = torch.randint(self.model.config.vocab_size, (rows, length), generator=self._generator)
        return ids.to(self.model.device)
