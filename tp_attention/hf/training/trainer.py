"""transformers' `Trainer` for a sharded model."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers.trainer_utils import seed_worker

from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.saving.checkpoint import load_checkpoint, save_checkpoint
from ...parallel.saving.checksums import check_files, checksum
from ...parallel.saving.files import drafting, replacing, write_pickle, write_safetensors
from ...parallel.saving.whole import full_state_dict
from ...parallel.sharding.inventory import entries
from ...parallel.sharding.model_state import mesh_of
from ...parallel.sharding.shards import convert
from ...parallel.training.guards.steps import check_optimizer
from ...parallel.training.optimizers.trial import why_not_elementwise
from ...parallel.training.optimizers.whole import whole_tensor_optimizer
from ..running.call import loss_alone
from .accelerator import Accelerator
from .streams import stream_of
from .trainer_resume import (
    check_place,
    is_transformers_own,
    load_own_optimizer,
    load_own_weights,
    share_random_state,
)
from .trainer_zero import EngineSchedule, Zero, take_config


class _TrainersAccelerator(Accelerator):
    """It also stands in front of a DeepSpeed engine, of which Accelerate is not told."""

    zero: Zero | None = None

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.zero.was_skipped if self.zero else super().optimizer_step_was_skipped

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.zero:
            self.zero.backward(loss, self.sync_gradients)
        else:
            super().backward(loss, **kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager:
        return nullcontext() if self.zero else super().no_sync(model)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            getattr(data_loader.worker_init_fn, "func", None) is seed_worker
        ):  # random collators must agree
            data_loader.worker_init_fn = partial(data_loader.worker_init_fn, rank=self.mesh.dp_rank)
        elif isinstance(
            data_loader.dataset, IterableDataset
        ):  # for evaluation, which must count the stream's rows
            data_loader.num_workers = min(data_loader.num_workers, 1)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def _ddp_options(self) -> dict[str, Any]:
        return {"gradient_as_bucket_view": True}

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        return (
            self.zero.clip_and_step()
            if self.zero
            else super().clip_grad_norm_(parameters, max_norm, norm_type)
        )


class Trainer(transformers.Trainer):
    """Takes transformers' arguments, with a sharded `model`. Every rank must call its methods, `save_model` too."""

    optimizer: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> "Trainer":
        packages = [base.__module__.split(".") for base in cls.__mro__]
        ours = [base.__mro__ for base in cls.__mro__ if base.__module__ == "tp_attention.trl"]
        for base, package in zip(cls.__mro__, packages, strict=True):
            if package[0] == "trl" and not any(base in bases for bases in ours):
                raise TypeError(
                    f"TRL's {base.__name__} would take this rank's share of lm_head for the whole vocabulary; use "
                    "tp_attention.trl's SFTTrainer or DPOTrainer, or write your loss with tpa.token_logprobs"
                )
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("model_init"):
            raise ValueError("tpa.Trainer does not take model_init; pass a sharded model")
        super().__init__(*args, **kwargs)
        self.mesh = mesh = mesh_of(self.model)
        if mesh.size != self.args.world_size or self.args.n_gpu > 1:
            raise ValueError(
                f"the model is on {mesh.size} ranks and TrainingArguments sees "
                f"{max(self.args.world_size, self.args.n_gpu)}; start one rank a GPU with torchrun, shard with "
                "tpa.init's mesh, and on CPU set use_cpu=True"
            )
        self.accelerator.mesh = mesh
        if self.optimizer is not None and self.zero_config is None:
            check_optimizer(
                getattr(self.optimizer, "optimizer", self.optimizer)
            )  # now, and not at the first step

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """One that the arguments name is given whole tensors if it needs them, since the user cannot wrap it."""
        is_ours_to_make = self.optimizer is None and self.zero_config is None
        super().create_optimizer(*args, **kwargs)
        if is_ours_to_make and self.mesh.tp_size > 1 and why_not_elementwise(self.optimizer):
            self.optimizer = whole_tensor_optimizer(self.model, self.optimizer)
        return self.optimizer

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_options(self.args)
        self.zero_config = take_config(self.args)
        super().create_accelerator_and_postprocess()
        accelerator = convert(self.accelerator, _TrainersAccelerator)
        accelerator.dataloader_config.dispatch_batches = False

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        return (
            arguments if self.zero_config is None else arguments | {"mixed_precision": "no"}
        )  # the engine casts

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple:
        if resume_from_checkpoint is not None:
            check_place(self, train_dataloader, Path(resume_from_checkpoint), self.mesh)
        if self.zero_config is None:
            return super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        zero = self.accelerator.zero or Zero(self, self.zero_config, self.mesh, max_steps)
        self.optimizer, self.model_wrapped, self.accelerator.zero = zero, zero.engine, zero
        self.lr_scheduler = (
            EngineSchedule(zero) if zero.has_scheduler else self.create_scheduler(max_steps)
        )
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler, handler.train_dataloader = (
            zero,
            self.lr_scheduler,
            train_dataloader,
        )
        return zero.engine, train_dataloader

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if zero := self.accelerator.zero:
            zero.begin(self.accelerator.sync_gradients)
        return super().training_step(*args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> tuple:
        reads_logits = (
            type(self).compute_loss is not transformers.Trainer.compute_loss
        )  # for all that we know
        with loss_alone() if prediction_loss_only and not reads_logits else nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        stream = stream_of(dataloader)
        return output if stream is None else output._replace(num_samples=stream.rows)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer adds up what all ranks report, so each reports its share of what the whole model does."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if tokens is None or not hasattr(self.model, "num_parameters"):
            return 0
        return 6 * tokens.numel() * self._multiplied_weights // self.mesh.cp_tp.size

    @cached_property
    def _multiplied_weights(self) -> int:
        tables = {
            id(layer.weight) for layer in self.model.modules() if isinstance(layer, nn.Embedding)
        }
        found = entries(self.model, buffers=False, ties=False)
        return sum(math.prod(entry.shape) for entry in found if id(entry.tensor) not in tables)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.mesh.cp_tp.size

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        state = (
            None
            if hasattr(self.model, "save_pretrained")
            else full_state_dict(self.model, rank0_only=True)
        )
        if state is None:
            self.model.save_pretrained(folder)
        with raise_on_all_ranks(self.mesh.world):
            if self.mesh.rank == 0:
                if state is not None:
                    with replacing(folder / "model.safetensors") as draft:
                        write_safetensors(state, draft, {"format": "pt"})
                if self.processing_class is not None:
                    with drafting(folder) as draft:
                        self.processing_class.save_pretrained(draft)
        if _internal_call and self.args.save_only_model:
            self._save_ours(folder, None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checksums = {}
        with raise_on_all_ranks(self.mesh.world):
            if self.mesh.rank == 0:  # whose `extra` is the one that is saved
                write_pickle(
                    self.lr_scheduler.state_dict(), path := Path(output_dir, "scheduler.pt")
                )
                checksums[path.name] = checksum(path)
        self._save_ours(output_dir, self.optimizer, checksums)

    def _save_ours(
        self, folder: str | Path, optimizer: torch.optim.Optimizer | None, extra: object = None
    ) -> None:
        if isinstance(optimizer, Zero):
            optimizer.save(folder, self.state.global_step, extra)
        elif self.zero_config is None:
            save_checkpoint(
                folder,
                self.model,
                optimizer,
                extra=extra,
                frozen=not hasattr(self.model, "peft_config"),
            )

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        self.mesh.world.gather_objects(
            None
        )  # the first rank may still be writing Trainer's own files
        if self.zero_config is None and Path(resume_from_checkpoint, "latest").exists():
            raise ValueError(
                f"{resume_from_checkpoint} was saved by DeepSpeed; resume with deepspeed= as before"
            )
        if self.zero_config is not None:  # the engine loads it, once there is one
            return
        if is_transformers_own(Path(resume_from_checkpoint)):
            load_own_weights(Path(resume_from_checkpoint), self.model)
        else:
            load_checkpoint(resume_from_checkpoint, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        zero = self.accelerator.zero
        if checkpoint is None or not (zero or Path(checkpoint, "scheduler.pt").exists()):
            return
        folder = Path(checkpoint)
        if not zero and is_transformers_own(folder):
            load_own_optimizer(folder, self.model, self.optimizer)
        else:
            checksums = (
                zero.load(folder) if zero else load_checkpoint(folder, self.model, self.optimizer)
            )
            check_files(folder, checksums or {})
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        share_random_state(self.mesh)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
        if zero := self.accelerator.zero:
            zero.load(self.state.best_model_checkpoint, weights_only=True)


def _refuse_options(args: transformers.TrainingArguments) -> None:
    names = "fsdp parallelism_config push_to_hub use_liger_kernel eval_use_gather_object auto_find_batch_size"
    given = {name: getattr(args, name, None) for name in [*names.split(), "save_on_each_node"]}
    given["accelerator_config.dispatch_batches"] = args.accelerator_config.dispatch_batches
    given["train_sampling_strategy='batch_rebalance'"] = (
        args.train_sampling_strategy == "batch_rebalance"
    )
    given["load_best_model_at_end with save_only_model under DeepSpeed"] = (
        args.deepspeed and args.load_best_model_at_end and args.save_only_model
    )
    for name, value in given.items():
        if value:
            raise ValueError(
                f"tpa.Trainer does not support {name}"
                + "; use deepspeed=, or `tp-attention train`" * (name == "fsdp")
            )
