"""TRL's `SFTTrainer` and `DPOTrainer` for a sharded model, with TRL's own arguments and losses.

TRL takes log-probabilities from a `forward` that it adds to the model. That one multiplies by
`lm_head.weight`, which here is one rank's share of the vocabulary, so ours stands in for it.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ..hf.compat import Arguments, Method, override
from ..hf.running.forward import run_language_model
from ..hf.running.logprobs import SCORING
from ..hf.sharding import is_sharded
from ..inference.identity import settings_of
from ..optional import require, require_names
from ..parallel.sharding.model_state import mesh_of
from ..parallel.training.guards.unsavable import writing_shards

if TYPE_CHECKING:
    import trl
else:
    trl = require("trl")

# These come later, so that a user without any extra is told of TRL's, which brings the others.
from ..hf.training.lora import get_peft_model
from ..hf.training.trainer import Trainer

__all__ = ["DPOTrainer", "SFTTrainer"]

_IGNORED_LABEL = -100


class SFTTrainer(trl.SFTTrainer, Trainer):
    """TRL's `SFTTrainer`, with all that holds for `tpa.Trainer`. Every rank must call its methods.

    Args:
        model: A model from `tpa.from_pretrained` or `tpa.parallelize`, and not a name.
        *args: TRL's further arguments.
        **kwargs: Likewise. A `peft_config` is applied with `tpa.get_peft_model`.
    """

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        _check_sharded(trl.SFTTrainer, model)
        with _with_our_model_functions(trl.SFTTrainer, model):
            super().__init__(model, *args, **kwargs)


class DPOTrainer(trl.DPOTrainer, Trainer):
    """TRL's `DPOTrainer`, with all that holds for `tpa.Trainer`. Every rank must call its methods.

    Args:
        model: A model from `tpa.from_pretrained` or `tpa.parallelize`, and not a name.
        ref_model: The reference model. It defaults to a sharded copy of `model`, or with
            `peft_config` to `model` without its adapter.
        *args: TRL's further arguments.
        **kwargs: Likewise. A `peft_config` is applied with `tpa.get_peft_model`.
    """

    def __init__(
        self, model: nn.Module, ref_model: nn.Module | None = None, *args: Any, **kwargs: Any
    ) -> None:
        _check_sharded(trl.DPOTrainer, model)
        require_names(trl.DPOTrainer, "_precompute_ref_logps")
        if ref_model is None and hasattr(model, "peft_config"):  # TRL would add a second adapter
            ref_model = _frozen_copy(model).merge_and_unload()
        with _with_our_model_functions(trl.DPOTrainer, model), _hashing_whole_models():
            super().__init__(model, ref_model, *args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        """Have all ranks read the reference's log-probabilities where the first rank writes them.

        That is the data set's cache, which for a data set in memory is another on each rank.
        """
        if not isinstance(dataset, require("datasets").Dataset):  # TRL refuses a stream
            return super()._precompute_ref_logps(dataset, *args)
        require_names(dataset, "_get_cache_file_path")
        own_path = dataset._get_cache_file_path

        def first_ranks_path(fingerprint: str) -> str:
            return self.mesh.world.gather_objects(own_path(fingerprint))[0]

        with mock.patch.object(dataset, "_get_cache_file_path", first_ranks_path):
            return super()._precompute_ref_logps(dataset, *args)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple:
        prepared = super()._prepare_for_training(*args, **kwargs)
        driver = self.accelerator.driver
        if driver is not None and self.ref_model is not None:
            if self.args.sync_ref_model and driver.stage == 3:
                raise ValueError(
                    "sync_ref_model cannot read the weights that ZeRO-3 holds; use stage 2"
                )
            dtype = self.model.get_input_embeddings().weight.dtype  # as the engine has cast it
            self.ref_model.to(dtype)
        return prepared


def _check_sharded(trainer_class: type, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{trainer_class.__name__} needs a model from tpa.from_pretrained, "
            f"not {type(model).__name__}"
        )
    if not is_sharded(model):
        raise ValueError(
            f"{trainer_class.__name__} needs a model from tpa.from_pretrained that is laid out "
            f"like Llama, not {type(model).__name__}; tpa.Trainer takes the others"
        )


def _module_of(trainer_class: type) -> ModuleType:
    return sys.modules[trainer_class.__module__]


@contextmanager
def _with_our_model_functions(trainer_class: type, model: nn.Module) -> Iterator[None]:
    """Replace the three functions with which TRL changes or loads a model while it sets up."""
    module = _module_of(trainer_class)
    require_names(module, "get_peft_model", "create_model_from_path", "add_fused_lm_head")
    with mock.patch.multiple(
        module,
        get_peft_model=lambda model, config, **_: get_peft_model(model, config),
        create_model_from_path=lambda *_, **__: _frozen_copy(model),  # for DPO's reference
        add_fused_lm_head=partial(_add_fused_lm_head, module.add_fused_lm_head),
    ):
        yield


@contextmanager
def _hashing_whole_models() -> Iterator[None]:
    """Make the key of a reference model's cached log-probabilities cover all of its shards."""
    module = _module_of(trl.DPOTrainer)
    require_names(module, "hash_module")
    with mock.patch.object(module, "hash_module", partial(_hash_whole, module.hash_module)):
        yield


def _hash_whole(hash_module: Callable[[nn.Module], str], model: nn.Module) -> str:
    with writing_shards():
        own = hash_module(model)
    return repr([mesh_of(model).tp.gather_objects(own), settings_of(model)])


def _frozen_copy(model: nn.Module) -> Any:
    return copy.deepcopy(model).requires_grad_(False).eval()


def _add_fused_lm_head(
    original: Method, model: nn.Module, outputs: tuple[str, ...] = ("log_probs",)
) -> None:
    if is_sharded(model):
        with_statistics = len(outputs) > 1
        override(model, "forward", partial(_forward, with_statistics))
    else:  # the user's own, whole reference model
        original(model, outputs=outputs)


def _forward(
    with_statistics: bool, model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> object:
    """Run the model. If TRL passes `fused_lm_head`, return the labels' scores and no logits."""
    if not kwargs.pop("fused_lm_head", False):
        return run_language_model(model, forward, kwargs)

    labels = kwargs.get("shift_labels")  # (batch, length): each position's next token
    if labels is None:
        labels = kwargs["labels"][:, 1:]
    is_counted = labels != _IGNORED_LABEL
    label_count = kwargs.pop("num_items_in_batch", None)
    if label_count is None:
        label_count = is_counted.sum().clamp(min=1)
    balancing_weight = kwargs.pop("router_aux_loss_coef", None)
    if balancing_weight is None:
        balancing_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)

    request = {
        "targets": labels.where(is_counted, 0),
        "temperature": 1.0,
        "with_statistics": with_statistics,
    }
    result: Any = run_language_model(model, forward, kwargs | {SCORING: request})
    router_logits = result.pop("router_logits")
    scores = {
        name: values.where(is_counted, torch.zeros_like(values))
        for name, values in result.items()
        if values is not None
    }

    loss = -scores["logprobs"].sum() / label_count
    balancing_loss = None
    if router_logits is not None:
        balancing_loss = _balancing_loss(model, router_logits, kwargs.get("attention_mask"), loss)
        loss = loss + balancing_weight * balancing_loss
    return trl.trainer.utils.FusedCausalLMOutput(
        loss=loss,
        aux_loss=balancing_loss,
        log_probs=scores["logprobs"],
        entropy=scores.get("entropy"),
        log_sum_sq_probs=scores.get("log_sum_of_squares"),
        mean_logits=scores.get("mean_logits"),
        is_top1=scores.get("is_best"),
        label_mask=is_counted,
    )


def _balancing_loss(
    model: PreTrainedModel,
    router_logits: tuple[Tensor, ...],
    attention_mask: Tensor | None,
    loss: Tensor,
) -> Tensor:
    """Return Mixtral's loss for balancing the experts, which TRL gives every architecture."""
    if not router_logits:  # no layer has experts
        return 0 * loss
    experts = router_logits[0].shape[-1]
    experts_per_token = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, experts, experts_per_token, attention_mask)
