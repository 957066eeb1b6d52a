"""Compare logits, gradients and greedy tokens in float32 with transformers' own model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...hf.weights.streamed import streamed
from ...inference.sharded_cache import ShardedCache
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.whole import shares_of
from ...parallel.sharding.inventory import by_stored_name, entries
from ...parallel.sharding.shards import Sliceable
from .workloads import generate

TOLERANCE = 1e-3  # of the largest value
ROWS = 2
PROMPT = 24
NEW_TOKENS = 16


@dataclass
class Exactness:
    """The errors on the worst rank, relative to the largest value of the reference."""

    logit_error: float
    gradient_error: float
    differing_tokens: int

    @property
    def ok(self) -> bool:
        return (
            self.logit_error <= TOLERANCE
            and self.gradient_error <= TOLERANCE
            and self.differing_tokens == 0
        )


def compare_exactly(
    model: PreTrainedModel, weights: Mapping[str, Sliceable], mesh: Mesh
) -> Exactness:
    """Compare the sharded model with one that has these whole weights. Every rank must call it.

    Each rank runs the reference a layer at a time, and compares its own shares of the gradients.
    """
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (ROWS, PROMPT), generator=generator)
    ids = ids.to(mesh.device)
    logits, text = _run_sharded(model, ids)

    # The reference's attention is eager, since SDPA has no softcap.
    gradients = GradientDifference(model)
    reference = streamed(copy.deepcopy(model.config), weights, mesh.device, gradients.subtract)
    reference(ids, labels=ids, use_cache=False).loss.backward()
    with torch.no_grad():
        expected = reference(text[:, :-1], use_cache=False).logits
    # We have the logits of the prompt's last token twice: from training, and from the prefill.
    expected = torch.cat([expected[:, :PROMPT], expected[:, PROMPT - 1 :]], 1)

    logit_error = (logits - expected).abs().max() / expected.abs().max().clamp(min=1e-30)
    differs = logits.argmax(2) != expected.argmax(2)
    own = [float(logit_error), gradients.worst_error(), float(differs[:, PROMPT:].sum())]
    model.zero_grad()
    worst = torch.tensor(mesh.world.gather_objects(own)).amax(0).tolist()
    return Exactness(logit_error=worst[0], gradient_error=worst[1], differing_tokens=int(worst[2]))


def _run_sharded(model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Run a training pass on the prompt, whose gradients stay in the model, and then generate.

    Returns the logits (ROWS, PROMPT + NEW_TOKENS, vocabulary) of both, and the whole text.
    """
    cache = ShardedCache(model, PROMPT + NEW_TOKENS, len(ids))
    cache.chunk_size = PROMPT // 3
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    text, new_logits = generate(model, ids, torch.ones_like(ids), cache, count=NEW_TOKENS)
    return torch.cat([out.logits.detach(), new_logits], 1), text


class GradientDifference:
    """Subtracts the reference's gradients from the model's as they come, so that none is kept."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._entries = by_stored_name(entries(model, buffers=False, ties=False))
        self._largest: dict[str, float] = {}  # the reference's largest element, by weight

    def subtract(self, name: str, gradient: Tensor) -> None:
        self._largest[name] = max(self._largest.get(name, 0.0), float(gradient.abs().max()))
        for entry, share in shares_of(self._entries[name], gradient):
            if entry.tensor.grad is None:
                entry.tensor.grad = -share
            else:
                entry.tensor.grad.sub_(share)

    def worst_error(self) -> float:
        # A gradient that is zero in theory, like a key bias's, is all rounding. So measure it
        # against the others.
        smallest_scale = 1e-3 * max(self._largest.values())
        errors = []
        for name, largest in self._largest.items():
            for entry in self._entries[name]:
                assert entry.tensor.grad is not None
                errors.append(entry.tensor.grad.abs().max() / max(largest, smallest_scale))
        return float(torch.stack(errors).max())
