"""The trainers that learn from a fixed data set: SFT, DPO and reward models."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import trl
from torch import nn
from trl.trainer import utils as trl_utils

from ..hf.training.trainer import Trainer
from ..inference.identity import settings_of
from ..optional import require, require_names
from ..parallel.sharding.model_state import mesh_of
from ..parallel.training.guards.unsavable import writing_shards
from .adapting import (
    TrainerWithReference,
    add_adapter,
    check_language_model,
    frozen_copy,
    replacing,
)
from .fused_head import add_fused_lm_head


class SFTTrainer(trl.SFTTrainer, Trainer):
    """TRL's `SFTTrainer`, with all that holds for `tpa.Trainer`. Every rank must call its methods.

    Args:
        model: A model from `tpa.from_pretrained` or `tpa.parallelize`, and not a name.
        *args: TRL's further arguments.
        **kwargs: Likewise. A `peft_config` is applied with `tpa.get_peft_model`.
    """

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        check_language_model(trl.SFTTrainer, model)
        with _with_our_model_functions(trl.SFTTrainer, model):
            super().__init__(model, *args, **kwargs)


class DPOTrainer(trl.DPOTrainer, TrainerWithReference):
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
        check_language_model(trl.DPOTrainer, model)
        require_names(trl.DPOTrainer, "_precompute_ref_logps")
        if ref_model is None and hasattr(model, "peft_config"):  # TRL would add a second adapter
            ref_model = frozen_copy(model).merge_and_unload()
        with (
            _with_our_model_functions(trl.DPOTrainer, model),
            replacing(trl.DPOTrainer, hash_module=_hash_whole),
        ):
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


class RewardTrainer(trl.RewardTrainer, Trainer):
    """TRL's `RewardTrainer`, with all that holds for `tpa.Trainer`.

    Every rank must call its methods.

    Args:
        model: A model from `tpa.from_pretrained` with `num_labels=1` and
            `model_class=AutoModelForSequenceClassification`, and not a name.
        *args: TRL's further arguments.
        **kwargs: Likewise. A `peft_config` is applied with `tpa.get_peft_model`.
    """

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"RewardTrainer needs a model from tpa.from_pretrained, not {type(model).__name__}"
                "; pass it model_class=AutoModelForSequenceClassification and num_labels=1"
            )
        with replacing(trl.RewardTrainer, get_peft_model=add_adapter):
            super().__init__(model, *args, **kwargs)


def _with_our_model_functions(trainer_class: type, model: nn.Module) -> AbstractContextManager:
    """Replace the three functions with which TRL changes or loads a model while it sets up."""
    return replacing(
        trainer_class,
        get_peft_model=add_adapter,
        create_model_from_path=lambda *_, **__: frozen_copy(model),  # for DPO's reference
        add_fused_lm_head=partial(add_fused_lm_head, trl_utils.add_fused_lm_head),
    )


def _hash_whole(model: nn.Module) -> str:
    """Make the key of a reference model's cached log-probabilities cover all of its shards."""
    with writing_shards():
        own = trl_utils.hash_module(model)
    return repr([mesh_of(model).tp.gather_objects(own), settings_of(model)])
