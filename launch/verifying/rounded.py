"""Judge the workloads of a model in its own dtype.

They may differ from float32 by about as much as transformers' own model does in that dtype.
"""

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
from .workloads import SCORED, SHORT, Outcome, logprobs_of

TIMES_THEIRS = 3  # our error may be this many times that of transformers
FLOAT32_ERROR = 1e-3  # and this much is always allowed
_PADDING = -1


@dataclass
class WorkResult:
    """The verdict on one workload. Its fields are keys of `verify --json`."""

    work: str
    error: float  # the mean distance of the log-probabilities from those in float32
    limit: float | None  # None where the cache loses digits by design
    refusal: str | None

    @property
    def ok(self) -> bool:
        return math.isfinite(self.error) and (self.limit is None or self.error <= self.limit)


def error_limit(their_errors: Sequence[float]) -> float:
    """Return how far off we may be, given how far off transformers is in the same dtype."""
    allowed = [TIMES_THEIRS * error for error in their_errors if math.isfinite(error)]
    return max([FLOAT32_ERROR, *allowed])


def judge(
    outcomes: Sequence[Outcome],
    model: PreTrainedModel,
    weights: Mapping[str, Sliceable],
    mesh: Mesh,
) -> list[WorkResult]:
    """Return each workload's error on the worst rank. Every rank must call it."""
    texts = [sample.text for outcome in outcomes for sample in outcome.samples]
    sample_counts = [len(outcome.samples) for outcome in outcomes]

    def reference_logprobs(dtype: torch.dtype) -> Sequence[Tensor]:
        config = copy.deepcopy(model.config)
        reference = streamed(config, weights, mesh.device, lambda *_: None, dtype=dtype)
        return _score(reference, texts).split(sample_counts)

    exact = reference_logprobs(torch.float32)
    limit = FLOAT32_ERROR
    if model.dtype != torch.float32:
        limit = error_limit(_distances(reference_logprobs(model.dtype), exact))

    ours = [
        torch.tensor([sample.logprobs.tolist() for sample in outcome.samples])
        for outcome in outcomes
    ]
    by_rank = mesh.world.gather_objects([limit, *_distances(ours, exact)])
    limit, *errors = torch.tensor(by_rank).amax(0).tolist()

    results = []
    for outcome, error in zip(outcomes, errors, strict=True):
        result = WorkResult(outcome.name, error, limit, outcome.refusal)
        if _is_lossy(outcome.kv_dtype, model.dtype):
            result.limit = None
        results.append(result)
    return results


@torch.no_grad()
def _score(reference: PreTrainedModel, texts: Sequence[Tensor]) -> Tensor:
    """Return the reference's log-probabilities, of shape (texts, SCORED).

    Each pass reads all the weights, so there is just one for the short texts and one for the long.
    """
    short = [index for index, text in enumerate(texts) if len(text) <= 2 * SHORT]
    long = [index for index, text in enumerate(texts) if len(text) > 2 * SHORT]
    logprobs = torch.zeros(len(texts), SCORED)
    for indices in (short, long):
        if indices:
            logprobs[indices] = _score_batch(reference, [texts[index] for index in indices])
    return logprobs


def _score_batch(reference: PreTrainedModel, texts: list[Tensor]) -> Tensor:
    ids = pad_sequence(texts, batch_first=True, padding_value=_PADDING, padding_side="left")
    inputs = ids[:, :-1]
    mask = (inputs != _PADDING).long()
    out = reference(
        inputs.clamp(min=0),
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        use_cache=False,
        logits_to_keep=SCORED,
    )
    return logprobs_of(ids, out.logits)


def _distances(logprobs: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    """Return the mean distance for each workload, which is NaN for one without samples."""
    return [
        float((found.flatten() - expected.flatten()).abs().mean())
        for found, expected in zip(logprobs, exact, strict=True)
    ]


def _is_lossy(kv_dtype: torch.dtype | None, dtype: torch.dtype) -> bool:
    return kv_dtype is not None and torch.finfo(kv_dtype).eps > torch.finfo(dtype).eps
