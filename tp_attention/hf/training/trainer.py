"""transformers' `Trainer` for a sharded model. Every private name of that class is here."""

import math
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...optional import require_names
from ...parallel.saving.checkpoint import load_checkpoint, save_checkpoint
from ...parallel.saving.checksums import check_files
from ...parallel.sharding.inventory import entries
from ...parallel.sharding.model_state import mesh_of
from ...parallel.sharding.shards import convert
from ...parallel.training.guards.steps import check_optimizer
from ...parallel.training.optimizers.trial import why_not_elementwise
from ...parallel.training.optimizers.whole import whole_tensor_optimizer
from ...zero.config import Config
from ..running.call import loss_alone
from .accelerator import accelerate
from .streams import stream_of
from .trainer_accelerator import TrainerAccelerator
from .trainer_files import (
    SCHEDULER_FILE,
    is_transformers_checkpoint,
    load_transformers_optimizer,
    load_transformers_weights,
    save_scheduler,
    save_whole_model,
)
from .trainer_options import refuse_options, refuse_trl_trainers
from .trainer_resume import check_data_position, share_random_state
from .trainer_zero import EngineOptimizer, EngineScheduler, start_driver, take_config

# The methods that we override, and that are private or undocumented.
require_names(
    transformers.Trainer,
    "_build_accelerator_args",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_prepare_for_training",
    "_save_optimizer_and_scheduler",
    "create_accelerator_and_postprocess",
    "get_total_train_batch_size",
)


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, for a model from `from_pretrained` or `parallelize`.

    A "device" in its batch sizes is a replica of TP × CP ranks. The replicas use DDP, or ZeRO if
    the arguments have `deepspeed`. Without that, a checkpoint resumes in any layout. Every rank
    must call its methods, `save_model` too.

    Args:
        *args: The arguments of transformers' `Trainer`, with a sharded `model`.
        **kwargs: Likewise, except `model_init`.

    Raises:
        ValueError: If an option such as `fsdp` or `push_to_hub` is set, the model's mesh does not
            cover the ranks, or the optimizer needs whole tensors and is not wrapped.
        TypeError: If a subclass mixes in one of TRL's own trainers.
    """

    accelerator: TrainerAccelerator
    optimizer: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> "Trainer":
        refuse_trl_trainers(cls)  # here, since TRL's `__init__` would run before ours
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("model_init"):
            raise ValueError("tpa.Trainer does not take model_init; pass a sharded model")
        super().__init__(*args, **kwargs)
        require_names(self, "_created_lr_scheduler")
        self.mesh = mesh_of(self.model)
        if self.mesh.size != self.args.world_size or self.args.n_gpu > 1:
            raise ValueError(
                f"the model is on {self.mesh.size} ranks and TrainingArguments sees "
                f"{max(self.args.world_size, self.args.n_gpu)}; start one rank a GPU with "
                "torchrun, shard with tpa.init's mesh, and on CPU set use_cpu=True"
            )
        self.accelerator.mesh = self.mesh
        if self.optimizer is not None and self.zero_config is None:
            unwrapped = getattr(self.optimizer, "optimizer", self.optimizer)
            check_optimizer(unwrapped)  # now, and not at the first step

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        """Make the accelerator, which takes a replica for one process."""
        refuse_options(self.args)
        self.zero_config = take_config(self.args)
        super().create_accelerator_and_postprocess()
        accelerator = convert(self.accelerator, TrainerAccelerator)
        accelerator.dataloader_config.dispatch_batches = False
        accelerator.ddp_handler = accelerate.DistributedDataParallelKwargs(
            gradient_as_bucket_view=True,
            find_unused_parameters=bool(self.args.ddp_find_unused_parameters),
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Make the optimizer that the arguments name, with whole tensors if it needs them."""
        is_ours_to_wrap = self.optimizer is None and self.zero_config is None  # the user cannot
        super().create_optimizer(*args, **kwargs)
        if is_ours_to_wrap and self.mesh.tp_size > 1 and why_not_elementwise(self.optimizer):
            self.optimizer = whole_tensor_optimizer(self.model, self.optimizer)
        return self.optimizer

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        if self.zero_config is not None:
            arguments["mixed_precision"] = "no"  # the engine casts
        return arguments

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        checkpoint = resume_from_checkpoint
        if checkpoint is not None:
            check_data_position(self, train_dataloader, Path(checkpoint), self.mesh)
        if self.zero_config is None:
            return super()._prepare_for_training(max_steps, train_dataloader, checkpoint)

        self._prepare_engine(self.zero_config, max_steps)
        self._load_optimizer_and_scheduler(checkpoint)
        self.callback_handler.optimizer = self.optimizer
        self.callback_handler.lr_scheduler = self.lr_scheduler
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _prepare_engine(self, config: Config, max_steps: int) -> None:
        """Put a DeepSpeed engine in the place of the wrapped model, optimizer and scheduler."""
        if self._created_lr_scheduler:  # by an earlier call of `train`
            self.lr_scheduler = None
            self._created_lr_scheduler = False
        driver = self.accelerator.driver or start_driver(self, config, self.mesh, max_steps)
        self.accelerator.driver = driver
        self.model_wrapped = driver.engine
        self.optimizer = EngineOptimizer(driver)
        if driver.has_scheduler:
            self.lr_scheduler = EngineScheduler(driver)
        else:
            self.lr_scheduler = self.create_scheduler(max_steps)

    # Training and evaluation

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run one micro-batch forward and backward, and return its loss."""
        if self.accelerator.driver is not None:
            self.accelerator.driver.start_micro_batch(is_last=self.accelerator.sync_gradients)
        return super().training_step(*args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> tuple:
        """Evaluate one batch. If only the loss is wanted, the whole logits are never made."""
        loss_may_read_logits = type(self).compute_loss is not transformers.Trainer.compute_loss
        needs_logits = loss_may_read_logits or not prediction_loss_only
        with nullcontext() if needs_logits else loss_alone():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        """Evaluate all batches, and count only the real rows of a stream."""
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        stream = stream_of(dataloader)
        if stream is None:
            return output
        return output._replace(num_samples=stream.rows)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        """Return the number of rows in a step, over all replicas."""
        return super().get_total_train_batch_size(args) // self.mesh.cp_tp.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Return this rank's share of the whole model's operations. Trainer adds up all ranks'."""
        name = getattr(self.model, "main_input_name", "input_ids")
        if name not in inputs or not hasattr(self.model, "num_parameters"):
            return 0
        return 6 * inputs[name].numel() * self._multiplied_weights // self.mesh.cp_tp.size

    @cached_property
    def _multiplied_weights(self) -> int:
        """The number of weights in the unsharded model, without its embeddings."""
        layers = self.model.modules()
        embeddings = {id(layer.weight) for layer in layers if isinstance(layer, nn.Embedding)}
        weights = entries(self.model, buffers=False, ties=False)
        return sum(math.prod(each.shape) for each in weights if id(each.tensor) not in embeddings)

    # Saving and loading

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write whole weights and the tokenizer, for plain transformers. Every rank must call it.

        Args:
            output_dir: The folder. It defaults to that of the training arguments.
        """
        folder = Path(output_dir or self.args.output_dir)
        save_whole_model(folder, self.model, self.processing_class, self.mesh)
        # No other call follows for such a checkpoint, and `_load_from_checkpoint` reads our format.
        if _internal_call and self.args.save_only_model and self.zero_config is None:
            self._save_sharded(folder, optimizer=None, extra=None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        checksums = save_scheduler(folder, self.lr_scheduler, self.mesh)
        if self.accelerator.driver is not None:
            tag = f"global_step{self.state.global_step}"
            self.accelerator.driver.save(folder, tag, {"extra": checksums})
        else:
            self._save_sharded(folder, self.optimizer, extra=checksums)

    def _save_sharded(
        self, folder: Path, optimizer: torch.optim.Optimizer | None, extra: object
    ) -> None:
        is_adapter = hasattr(self.model, "peft_config")
        save_checkpoint(folder, self.model, optimizer, extra=extra, frozen=not is_adapter)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        # Wait for the first rank, which may still be writing Trainer's own files.
        self.mesh.world.gather_objects(None)
        if self.zero_config is not None:  # the engine loads it, once there is one
            return
        folder = Path(resume_from_checkpoint)
        if (folder / "latest").exists():
            raise ValueError(
                f"{resume_from_checkpoint} was saved by DeepSpeed; resume with deepspeed= as before"
            )
        if is_transformers_checkpoint(folder):
            load_transformers_weights(folder, self.model)
        else:
            load_checkpoint(folder, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        checksums = None
        if self.accelerator.driver is not None:
            checksums = self.accelerator.driver.load(folder).get("extra")
        elif not (folder / SCHEDULER_FILE).exists():  # it holds the model alone
            return
        elif is_transformers_checkpoint(folder):
            load_transformers_optimizer(folder, self.model, self.optimizer)
        else:
            checksums = load_checkpoint(folder, self.model, self.optimizer)
        check_files(folder, checksums or {})
        self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_FILE, weights_only=True))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        share_random_state(self.mesh)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
        if self.accelerator.driver is not None:
            self.accelerator.driver.load(self.state.best_model_checkpoint, weights_only=True)
