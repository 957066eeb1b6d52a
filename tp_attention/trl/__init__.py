"""TRL's `SFTTrainer` and `DPOTrainer` for a sharded model. They take TRL's own arguments and keep its losses.

TRL takes log-probabilities from a `forward` that it adds to the model, and which multiplies by `lm_head.weight`. Ours
stands in for that one.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ..hf.compat import Arguments, Method, override
from ..hf.model import is_sharded
from ..hf.running.forward import run_language_model
from ..hf.running.logprobs import SCORING
from ..inference.identity import settings_of
from ..optional import require
from ..parallel.sharding.model_state import mesh_of
from ..parallel.training.guards.unsavable import writing_shards

if TYPE_CHECKING:
    import trl
else:
    trl = require("trl")

from ..hf.training.lora import get_peft_model
from ..hf.training.trainer import Trainer

__all__ = ["DPOTrainer", "SFTTrainer"]


class SFTTrainer(trl.SFTTrainer, Trainer):
    """Every rank must call its methods."""

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with _sharding(trl.SFTTrainer, model):
            super().__init__(model, *args, **kwargs)


class DPOTrainer(trl.DPOTrainer, Trainer):
    """Without `ref_model`, the reference is a sharded copy of `model`; with `peft_config`, `model` without the adapter.

    Every rank must call its methods.
    """

    def __init__(
        self, model: nn.Module, ref_model: nn.Module | None = None, *args: Any, **kwargs: Any
    ) -> None:
        module = sys.modules[trl.DPOTrainer.__module__]
        whole_hash = mock.patch.object(
            module, "hash_module", partial(_hash_whole, module.hash_module)
        )
        with _sharding(trl.DPOTrainer, model), whole_hash:
            if ref_model is None and hasattr(
                model, "peft_config"
            ):  # TRL would add a second adapter
                ref_model = _reference(model).merge_and_unload()
            super().__init__(model, ref_model, *args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        """The first rank writes them to its data set's cache, which for one in memory is another on each rank."""
        own = getattr(dataset, "_get_cache_file_path", str)
        with mock.patch.object(
            dataset,
            "_get_cache_file_path",
            lambda key: self.mesh.world.gather_objects(own(key))[0],
            create=True,
        ):
            return super()._precompute_ref_logps(dataset, *args)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple:
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self.zero_config is not None and self.ref_model is not None:
            if self.args.sync_ref_model and prepared[0].zero_optimization_stage() == 3:
                raise ValueError(
                    "sync_ref_model cannot read the weights that ZeRO-3 holds; use stage 2"
                )
            self.ref_model.to(
                self.model.get_input_embeddings().weight.dtype
            )  # as the engine has cast the model
        return prepared


@contextmanager
def _sharding(trainer: type, model: object) -> Iterator[None]:
    """While TRL sets up, the three functions with which it changes or loads a model are ours."""
    if not isinstance(model, nn.Module) or not is_sharded(model):
        raise ValueError(
            f"{trainer.__name__} needs a model from tpa.from_pretrained, not {type(model).__name__}"
        )
    module = sys.modules[trainer.__module__]
    with mock.patch.multiple(
        module,
        get_peft_model=lambda model, config, **_: get_peft_model(model, config),
        create_model_from_path=lambda *_, **__: _reference(model),
        add_fused_lm_head=partial(_add_head, module.add_fused_lm_head),
    ):
        yield


def _reference(model: nn.Module) -> Any:
    return copy.deepcopy(model).requires_grad_(False).eval()


def _hash_whole(hash_module: Callable[[nn.Module], str], model: nn.Module) -> str:
    """The key of a reference model's log-probabilities in the datasets cache. TRL's would cover one rank's shards."""
    with writing_shards():
        own = hash_module(model)
    return repr([mesh_of(model).tp.gather_objects(own), settings_of(model)])


def _add_head(
    original: Method, model: nn.Module, outputs: tuple[str, ...] = ("log_probs",)
) -> None:
    if not is_sharded(model):  # a whole reference model
        return original(model, outputs=outputs)
    return override(model, "forward", partial(_forward, len(outputs) > 1))


def _forward(with_statistics: bool, model: Any, forward: Method, kwargs: Arguments) -> object:
    if not kwargs.pop("fused_lm_head", False):
        return run_language_model(model, forward, kwargs)
    labels: Tensor = (
        kwargs["labels"][:, 1:] if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
    )
    counted, count = labels != -100, kwargs.pop("num_items_in_batch", None)
    request = {
        "targets": labels.where(counted, 0),
        "temperature": 1.0,
        "with_statistics": with_statistics,
    }
    weight = kwargs.pop("router_aux_loss_coef", None)
    scores: Any = run_language_model(model, forward, kwargs | {SCORING: request})
    routing, balance = scores.pop("router_logits"), None
    scores = {
        name: x.where(counted, torch.zeros_like(x)) for name, x in scores.items() if x is not None
    }
    loss = -scores["logprobs"].sum() / (counted.sum().clamp(min=1) if count is None else count)
    if routing is not None:  # TRL gives every architecture Mixtral's balancing loss
        sizes = (routing[0].shape[-1], model.config.num_experts_per_tok) if routing else ()
        balance = (
            load_balancing_loss_func(routing, *sizes, kwargs.get("attention_mask"))
            if sizes
            else 0 * loss
        )
        loss = (
            loss
            + (getattr(model.config, "router_aux_loss_coef", 0.0) if weight is None else weight)
            * balance
        )
    return trl.trainer.utils.FusedCausalLMOutput(
        loss=loss,
        aux_loss=balance,
        log_probs=scores["logprobs"],
        entropy=scores.get("entropy"),
        log_sum_sq_probs=scores.get("log_sum_of_squares"),
        mean_logits=scores.get("mean_logits"),
        is_top1=scores.get("is_best"),
        label_mask=counted,
    )
