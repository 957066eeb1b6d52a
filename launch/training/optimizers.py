"""The optimizer of a run: AdamW, or Muon with AdamW for what is no hidden matrix."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...parallel.training.optimizers.combined import Combined
from ...parallel.training.optimizers.whole import whole_tensor_optimizer
from .settings import Settings


def make_optimizer(model: nn.Module, settings: Settings) -> Optimizer:
    """Every rank must call it, after `data_parallel`."""
    if settings.optimizer == "adamw":
        return _adamw(model.parameters(), settings)
    matrices = _hidden_matrices(model)
    if not matrices:
        raise ValueError("optimizer: muon finds no hidden matrix that trains; use adamw")
    # Scaled to the size of AdamW's updates, so that one learning rate and one decay serve both.
    muon = torch.optim.Muon(
        matrices, settings.learning_rate, settings.weight_decay, adjust_lr_fn="match_rms_adamw"
    )
    parts = [whole_tensor_optimizer(model, muon)]
    taken = set(map(id, matrices))
    if others := [x for x in model.parameters() if x.requires_grad and id(x) not in taken]:
        parts.append(_adamw(others, settings))
    return Combined(parts)


def decay_groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Those that train. Norms and biases do not decay."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _hidden_matrices(model: Any) -> list[Tensor]:
    """The weights of the linear layers that train, but for the head's, which may be the embedding's too."""
    head = set(map(id, model.get_output_embeddings().parameters()))
    weights = {
        id(layer.weight): layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)
    }
    return [weight for key, weight in weights.items() if weight.requires_grad and key not in head]


def _adamw(parameters: Iterable[Tensor], settings: Settings) -> Optimizer:
    return torch.optim.AdamW(
        decay_groups(parameters),
        lr=settings.learning_rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        weight_decay=settings.weight_decay,
        fused=None if settings.deepspeed else True,
    )
