"""Logits, gradients and greedy tokens in float32, against transformers' own model."""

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
from .works import generate

TOLERANCE = 1e-3  # of the largest value
ROWS = 2
PROMPT = 24
NEW_TOKENS = 16


@dataclass
class Exactness:
    logit_error: float
    gradient_error: float
    differing_tokens: int

    @property
    def ok(self) -> bool:
        return (
            self.logit_error <= TOLERANCE
            and self.gradient_error <= TOLERANCE
            and not self.differing_tokens
        )


def compare_exactly(
    model: PreTrainedModel, weights: Mapping[str, Sliceable], mesh: Mesh
) -> Exactness:
    """Each rank runs the reference a layer at a time, and compares its own shares of the gradients."""
    ids = torch.randint(
        model.config.vocab_size, (ROWS, PROMPT), generator=torch.Generator().manual_seed(0)
    )
    ids = ids.to(mesh.device)
    logits, text = _exercise(model, ids)
    parts = by_stored_name(entries(model, buffers=False, ties=False))
    largest: dict[str, float] = {}

    def subtract(key: str, gradient: Tensor) -> None:
        largest[key] = max(largest.get(key, 0.0), float(gradient.abs().max()))
        for part, share in shares_of(parts[key], gradient):
            part.tensor.grad = -share if part.tensor.grad is None else part.tensor.grad.sub_(share)

    reference = streamed(
        copy.deepcopy(model.config), weights, mesh.device, subtract
    )  # eager: SDPA has no softcap
    reference(ids, labels=ids, use_cache=False).loss.backward()
    with torch.no_grad():
        expected = reference(text[:, :-1], use_cache=False).logits
    expected = torch.cat([expected[:, :PROMPT], expected[:, PROMPT - 1 :]], 1)
    # A gradient that is zero in theory, like a key bias's, is all rounding: measure it against the others.
    floor = 1e-3 * max(largest.values())
    rests = [
        p.tensor.grad.abs().max() / max(size, floor)
        for key, size in largest.items()
        for p in parts[key]
    ]  # type: ignore[union-attr]
    errors = [
        (logits - expected).abs().max() / expected.abs().max().clamp(min=1e-30),
        torch.stack(rests).max(),
        (logits.argmax(2) != expected.argmax(2))[:, PROMPT:].sum(),
    ]
    model.zero_grad()
    found = mesh.world.gather_objects([float(error) for error in errors])
    logit_error, gradient_error, differing = torch.tensor(found).amax(0).tolist()
    return Exactness(logit_error, gradient_error, int(differing))


def _exercise(model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Leave gradients, and return the logits of the prompt and of each decode step, and the whole text."""
    cache = ShardedCache(model, PROMPT + NEW_TOKENS, len(ids))
    cache.chunk_size = PROMPT // 3
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    text, logits = generate(model, ids, torch.ones_like(ids), cache, NEW_TOKENS)
    return torch.cat([out.logits.detach(), logits], 1), text
