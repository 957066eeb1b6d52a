"""TRL's `GRPOTrainer` on one copy of the weights. Every private name of that class is here."""

import inspect
from collections import Counter
from functools import partial
from itertools import chain
from typing import Any, cast
from unittest import mock

import torch
import trl
from torch import Tensor, nn
from trl.trainer.utils import is_adapter_zero_initialized

from ..inference.limits import random_key
from ..optional import require_names
from ..parallel.communication.agreement import raise_on_all_ranks
from ..parallel.sharding.model_state import mesh_of
from .adapting import (
    TrainerWithReference,
    add_adapter,
    check_language_model,
    frozen_copy,
    replacing,
)
from .completions import score_completions
from .fused_head import balancing_loss
from .grpo_options import check_evaluation_batch, count_by_replica, refuse_options
from .once import once_for_each_replica
from .sampling import Sampler

LARGEST_DIFFERENCE = "sampling/sampling_logp_difference/max"  # TRL's name for it

require_names(
    trl.GRPOTrainer,
    "_calculate_rewards",
    "_compute_loss",
    "_generate_and_score_completions",
    "_generate_single_turn",
    "_get_per_token_logps_and_entropies",
)


class GRPOTrainer(trl.GRPOTrainer, TrainerWithReference):
    """TRL's `GRPOTrainer`, which samples through an `Engine` on the weights that it trains.

    All that is said of `tpa.Trainer` holds. Every rank must call its methods.

    Args:
        model: A model from `tpa.from_pretrained` or `tpa.parallelize`, and not a name.
        reward_funcs: As in TRL. Each runs on the first rank of each replica, except for a sharded
            reward model, which runs on all.
        args: TRL's `GRPOConfig`.
        *more: TRL's further arguments.
        **kwargs: Likewise. A `peft_config` is applied with `tpa.get_peft_model`.

    Raises:
        ValueError: If an option such as `use_vllm`, `tools` or ZeRO-3 is set.
    """

    def __init__(
        self,
        model: nn.Module,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        *more: Any,
        **kwargs: Any,
    ) -> None:
        check_language_model(trl.GRPOTrainer, model)
        if args is None:
            args = trl.GRPOConfig("trainer_output", use_cpu=mesh_of(model).device.type == "cpu")
        call = inspect.signature(trl.GRPOTrainer).bind(model, reward_funcs, args, *more, **kwargs)
        refuse_options(model, args, call.arguments)
        count_by_replica(args, mesh_of(model))

        # For an adapter that has been trained, TRL would add a second one as the reference.
        reference = None
        if args.beta and _has_trained_adapter(model):
            reference = frozen_copy(model).merge_and_unload()
        with replacing(
            trl.GRPOTrainer,
            get_peft_model=add_adapter,
            is_adapter_zero_initialized=lambda _: True,
            create_model_from_path=lambda *_, **__: frozen_copy(model),
            add_fused_lm_head=lambda *_, **__: None,  # `score_completions` does without
        ):
            super().__init__(*call.args, **call.kwargs)
        if reference is not None:
            self.ref_model = reference
        if args.eval_strategy != "no":
            check_evaluation_batch(args, self.mesh)

        is_wrapped = hasattr(self.model, "peft_config")
        language_model = self.model.get_base_model() if is_wrapped else self.model
        self._sampler = Sampler(language_model, self.generation_kwargs)
        self._rounds: Counter[tuple[str, int]] = Counter()  # by mode and optimizer step
        self._last_logprobs = torch.zeros(0)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, as TRL's `train` does. Every rank must call it."""
        self._rounds.clear()
        return super().train(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        check_evaluation_batch(self.args, self.mesh)
        return super().get_eval_dataloader(*args, **kwargs)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    # A round: sampling and rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        with replacing(
            trl.GRPOTrainer, gather=self.accelerator.gather, gather_object=self._gather_lists
        ):
            return super()._generate_and_score_completions(inputs)

    def _gather_lists(self, items: list) -> list:
        """Concatenate one list from each replica, whose first rank speaks for it."""
        own = items if self.mesh.cp_tp.rank == 0 else []
        return list(chain.from_iterable(self.mesh.world.gather_objects(own)))

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: object, num_generations: int
    ) -> tuple[list[list[int]], list[list[float]], None]:
        """Sample once for each row. The rows of a group have the same prompt."""
        with raise_on_all_ranks(self.mesh.world):
            if images is not None:
                raise ValueError("tp_attention's GRPOTrainer does not support images")

        # A key depends on the row's place in the run, and so neither on the layout nor on a resume.
        step = (self._mode, self.state.global_step)
        self._rounds[step] += 1
        first_row = self.mesh.dp_rank * len(prompt_ids)
        keys = [
            random_key(self.args.seed, step, self._rounds[step], first_row + row)
            for row in range(len(prompt_ids))
        ]
        completions = self._sampler.sample(prompt_ids, keys)
        token_ids = [completion.token_ids for completion in completions]
        logprobs = [completion.logprobs for completion in completions]
        return token_ids, logprobs, None

    def _calculate_rewards(self, inputs: list[dict[str, Any]], *texts: list) -> Tensor:
        """Return the rewards of all replicas' rows, (rows, functions)."""
        sharded: list[int] = []
        others: list[int] = []
        for index, function in enumerate(self.reward_funcs):
            is_sharded = isinstance(function, nn.Module) and mesh_of(function).cp_tp.size > 1
            (sharded if is_sharded else others).append(index)

        rewards = torch.zeros(len(inputs), len(self.reward_funcs))
        if sharded:
            rewards[:, sharded] = self._rewards_of(sharded, inputs, *texts).cpu()
        if others:
            compute = partial(self._rewards_of, others, inputs, *texts)
            rewards[:, others] = once_for_each_replica(self.mesh, compute)
        return cast("Tensor", self.accelerator.gather(rewards.to(self.accelerator.device)))

    def _rewards_of(self, functions: list[int], *arguments: list) -> Tensor:
        """Have TRL run these of the reward functions, on this replica's rows alone."""
        chosen: dict[str, Any] = {
            name: [getattr(self, name)[index] for index in functions]
            for name in ("reward_funcs", "reward_func_names", "reward_processing_classes")
        }
        with mock.patch.multiple(self, **chosen), replacing(trl.GRPOTrainer, gather=lambda x: x):
            return super()._calculate_rewards(*arguments)

    # The loss

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: object = None,
        sampling_mask: None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        score = partial(
            score_completions,
            model,
            width=logits_to_keep,
            temperature=self.temperature,
            with_entropy=compute_entropy,
            with_router_logits=compute_aux_loss,
        )
        rows = batch_size or len(input_ids)
        with self.accelerator.autocast():
            parts = list(map(score, input_ids.split(rows), attention_mask.split(rows)))
        logprobs = torch.cat([part.logprobs for part in parts])
        self._last_logprobs = logprobs.detach()

        entropy = None
        if compute_entropy:
            entropy = torch.cat([part.entropy for part in parts if part.entropy is not None])
        aux_loss = None
        if compute_aux_loss:
            losses = [
                balancing_loss(self.model, part.router_logits, None, part.logprobs.sum())
                for part in parts
            ]
            aux_loss = torch.stack(losses).mean()
        return logprobs, entropy, aux_loss

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        loss = super()._compute_loss(model, inputs)
        if "sampling_per_token_logps" in inputs:
            self._log_largest_difference(inputs)
        return loss

    def _log_largest_difference(self, inputs: dict[str, Any]) -> None:
        """Compare the sampler's log-probabilities with the trainer's from the same weights."""
        # TRL keeps the old ones just when the weights may have changed since.
        trainers = inputs.get("old_per_token_logps", self._last_logprobs)
        differences = (trainers - inputs["sampling_per_token_logps"]) * inputs["completion_mask"]
        largest = float(cast("Tensor", self.accelerator.reduce(differences.abs().max(), "max")))
        logged = self._metrics[self._mode][LARGEST_DIFFERENCE]
        logged[:] = [max([largest, *logged])]  # TRL logs the mean of the list


def _has_trained_adapter(model: nn.Module) -> bool:
    if not hasattr(model, "peft_config"):
        return False
    return not all(mesh_of(model).world.gather_objects(is_adapter_zero_initialized(model)))
