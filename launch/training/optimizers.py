"""Make a run's optimizer: AdamW, or Muon for the hidden matrices with AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from ...parallel.training.optimizers.combined import Combined
from ...parallel.training.optimizers.whole import whole_tensor_optimizer
from .settings import Settings


def make_optimizer(model: PreTrainedModel, settings: Settings) -> Optimizer:
    """Make the optimizer that the settings name. Every rank must call it, after `data_parallel`."""
    if settings.optimizer == "adamw":
        return _adamw(model.parameters(), settings)

    matrices = _hidden_matrices(model)
    if not matrices:
        raise ValueError("optimizer: muon finds no hidden matrix that trains; use adamw")
    # Scaled to the size of AdamW's updates, so that one learning rate and one decay serve both.
    muon = torch.optim.Muon(
        matrices, settings.learning_rate, settings.weight_decay, adjust_lr_fn="match_rms_adamw"
    )
    optimizers = [whole_tensor_optimizer(model, muon)]
    taken = {id(matrix) for matrix in matrices}
    others = [each for each in model.parameters() if each.requires_grad and id(each) not in taken]
    if others:
        optimizers.append(_adamw(others, settings))
    return Combined(optimizers)


def decay_groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Group the parameters that train, so that norms and biases get no weight decay."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    vectors = [parameter for parameter in trained if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def _hidden_matrices(model: PreTrainedModel) -> list[Tensor]:
    """Return the linear layers' weights that train, except the head's. It may be the embedding."""
    head = {id(parameter) for parameter in model.get_output_embeddings().parameters()}
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    weights = {id(layer.weight): layer.weight for layer in layers}  # a tied one stands once
    return [each for each in weights.values() if each.requires_grad and id(each) not in head]


def _adamw(parameters: Iterable[Tensor], settings: Settings) -> Optimizer:
    return torch.optim.AdamW(
        decay_groups(parameters),
        lr=settings.learning_rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        weight_decay=settings.weight_decay,
        fused=None if settings.deepspeed else True,
    )
