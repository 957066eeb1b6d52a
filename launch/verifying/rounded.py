"""Judge the works of a model in its own dtype: they may be off by about as much as transformers is in that dtype."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ...hf.weights.streamed import streamed
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.shards import Sliceable
from .works import SCORED, SHORT, Outcome, logprobs_of

TIMES_THEIRS = 3
FLOAT32_ERROR = 1e-3


@dataclass
class WorkResult:
    work: str
    error: float  # the mean distance of the log-probabilities from those in float32
    limit: float | None  # None where the cache loses digits by design
    refusal: str | None

    @property
    def ok(self) -> bool:
        return math.isfinite(self.error) and (self.limit is None or self.error <= self.limit)


def judge(
    outcomes: Sequence[Outcome],
    model: PreTrainedModel,
    weights: Mapping[str, Sliceable],
    mesh: Mesh,
) -> list[WorkResult]:
    """Every rank must call it, and each gets the worst of all ranks' errors."""

    def by_reference(dtype: torch.dtype) -> list[Tensor]:
        reference = streamed(
            copy.deepcopy(model.config), weights, mesh.device, lambda *_: None, dtype
        )
        logprobs = _score(
            reference, [sample.text for outcome in outcomes for sample in outcome.samples]
        )
        return list(logprobs.split([len(outcome.samples) for outcome in outcomes]))

    exact = by_reference(torch.float32)
    limit = FLOAT32_ERROR
    if model.dtype != torch.float32:
        theirs = filter(math.isfinite, map(_distance, by_reference(model.dtype), exact))
        limit = max(limit, TIMES_THEIRS * max(theirs, default=0.0))
    ours = [
        torch.tensor([sample.logprobs.tolist() for sample in outcome.samples])
        for outcome in outcomes
    ]
    by_rank = mesh.world.gather_objects([limit, *map(_distance, ours, exact)])
    limit, *errors = torch.tensor(by_rank).amax(0).tolist()
    return [
        WorkResult(
            outcome.work,
            error,
            None if _is_lossy(outcome.stored, model.dtype) else limit,
            outcome.refusal,
        )
        for outcome, error in zip(outcomes, errors, strict=True)
    ]


@torch.no_grad()
def _score(reference: PreTrainedModel, texts: Sequence[Tensor]) -> Tensor:
    """(texts, SCORED). Each pass reads all the weights, so there is one for the short texts and one for the long."""
    logprobs = torch.zeros(len(texts), SCORED)
    for is_long in (False, True):
        chosen = [index for index, text in enumerate(texts) if (len(text) > 2 * SHORT) == is_long]
        if not chosen:
            continue
        ids = pad_sequence(
            [texts[index] for index in chosen],
            batch_first=True,
            padding_value=-1,
            padding_side="left",
        )
        mask = (ids[:, :-1] >= 0).long()
        out = reference(
            ids[:, :-1].clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=False,
            logits_to_keep=SCORED,
        )
        logprobs[chosen] = logprobs_of(ids, out.logits)
    return logprobs


def _distance(logprobs: Tensor, exact: Tensor) -> float:
    """NaN if there are none."""
    return float((logprobs.flatten() - exact.flatten()).abs().mean())


def _is_lossy(stored: torch.dtype | None, dtype: torch.dtype) -> bool:
    return stored is not None and torch.finfo(stored).eps > torch.finfo(dtype).eps
