"""Accelerate's `Accelerator` for a sharded model. Every private name of Accelerate's is here."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from ...optional import require, require_names
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import share_rng
from ...parallel.saving.checkpoint import load_checkpoint, save_checkpoint
from ...parallel.saving.whole import full_state_dict
from ...parallel.sharding.model_state import state_of
from ...parallel.training.clipping import clip_grad_norm_
from ...parallel.training.data_parallel import with_ddp
from ...parallel.training.optimizers.copies import parameters_of
from .streams import stream_of, with_counted_stream

if TYPE_CHECKING:
    import accelerate
else:
    accelerate = require("accelerate", "trainer")

_PLUGINS = (
    "deepspeed_plugin",
    "deepspeed_plugins",
    "fsdp_plugin",
    "megatron_lm_plugin",
    "parallelism_config",
)
_ADVICE = (
    "use tpa.data_parallel(model, mesh, shard=True) before `prepare`, or tpa.initialize_deepspeed"
)


class Accelerator(accelerate.Accelerator):
    """Accelerate's `Accelerator`, in which a "process" is a replica of TP × CP ranks.

    Batches, schedules and metrics all follow from that. `is_main_process` still holds on one rank
    alone. Every rank must call the methods that prepare, clip, gather, reduce, save or load.

    Args:
        mesh: The mesh from `tpa.init`.
        *args: Accelerate's own arguments.
        **kwargs: Accelerate's own arguments, except its plugins and `dispatch_batches`.

    Raises:
        ValueError: If Accelerate is set up for DeepSpeed, FSDP or Megatron-LM, or sees another
            number of ranks than the mesh has.
    """

    _optimizers: list[accelerate.optimizer.AcceleratedOptimizer]

    def __init__(self, mesh: Mesh, *args: Any, **kwargs: Any) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(
                "tpa.Accelerator takes the mesh from tpa.init first, "
                "and then Accelerate's arguments"
            )
        self.mesh = mesh
        for name in _PLUGINS:
            if kwargs.get(name):
                raise ValueError(f"tpa.Accelerator does not take {name}; {_ADVICE}")
        kwargs.setdefault("cpu", mesh.device.type == "cpu")
        super().__init__(*args, **kwargs)
        require_names(self, "_models", "_optimizers")
        self._check_setup()
        self.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        """The number of replicas."""
        return self.mesh.dp_size

    @property
    def process_index(self) -> int:
        """The index of this rank's replica."""
        return self.mesh.dp_rank

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Prepare a sharded model, with DDP over the ranks that hold the same shards."""
        if isinstance(model, DistributedDataParallel):  # from tpa.data_parallel, or an earlier call
            self.prepare_model(model.module, device_placement, evaluation_mode=True)
            return model
        # Evaluation mode keeps Accelerate from putting DDP over all ranks.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        state = state_of(model)
        is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
        if evaluation_mode or is_frozen or state.is_fully_sharded or self.mesh.dp_cp.size == 1:
            return model
        state.mesh = self.mesh
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        return with_ddp(model, self.mesh, **options)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        """Deal the rows out to the replicas. All ranks of a replica get the same batches."""
        return super().prepare_data_loader(with_counted_stream(data_loader), *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Prepare a scheduler so that it steps once for each replica, not for each rank."""
        if not getattr(scheduler, "_is_accelerate_prepared", False):
            scheduled = getattr(scheduler, "optimizer", None)
            optimizers = [each for each in self._optimizers if each.optimizer is scheduled]
            scheduler = _Scheduler(
                scheduler,
                optimizers or self._optimizers,
                self.step_scheduler_with_optimizer,
                repeats=1 if self.split_batches else self.mesh.dp_size,
            )
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler:  # a second wrapper would multiply the steps again
            raise ImportError(
                f"accelerate {accelerate.__version__} ignores _is_accelerate_prepared, which "
                "tp-attention relies on; upgrade tp-attention, or install an earlier accelerate"
            )
        return prepared

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clip the gradients by the unsharded model's norm, and return that norm."""
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: object) -> object:
        """Concatenate one tensor from each replica along the first dimension.

        Args:
            tensor: A tensor of shape (rows, ...), or a nested list, tuple or dict of them.

        Returns:
            The same structure, with tensors of shape (replicas × rows, ...).
        """
        gathered = super().gather(tensor)
        if self.mesh.cp_tp.size == 1:
            return gathered

        def of_first_ranks(x: Tensor) -> Tensor:
            rows = len(x) // self.mesh.size
            by_rank = x.unflatten(0, (self.mesh.dp_size, self.mesh.cp_tp.size, rows))
            return by_rank[:, 0].flatten(0, 1)

        return accelerate.utils.recursively_apply(of_first_ranks, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather from each replica, and drop the rows that only fill up the last batches."""
        self._count_last_rows_of_stream()
        are_tensors = all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data))
        gathers_objects = use_gather_object or not are_tensors
        if gathers_objects and self.mesh.cp_tp.rank > 0:  # the replica's first rank speaks for it
            return super().gather_for_metrics([], use_gather_object=True)
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> object:
        """Reduce a tensor, or a nested list, tuple or dict of them, over the replicas.

        Args:
            tensor: This replica's values, of the same shape on all.
            reduction: "sum", "mean" or "max".
            scale: Ignored. Accelerate uses it on XLA only.
        """

        def over_replicas(x: Tensor) -> Tensor:
            if reduction == "max":
                return self.mesh.dp.all_gather(x.detach()).amax(0)
            total = self.mesh.dp.all_reduce(x.detach().clone())
            if reduction == "mean":
                return total / self.mesh.dp_size
            return total

        return accelerate.utils.recursively_apply(over_replicas, tensor, error_on_other_type=True)

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> AbstractContextManager:
        """Give each replica its part of `inputs`, for the length of a `with` block."""
        # That method reads only `num_processes` and `process_index`, so ours take effect.
        return accelerate.PartialState.split_between_processes(self, inputs, apply_padding)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        """Return the whole weights on the main process, and nothing on the other ranks."""
        return full_state_dict(model, rank0_only=True)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Save Accelerate's folder, with a checkpoint of ours in place of each optimizer's file.

        It loads in any layout. Each optimizer must train one model that was prepared.

        Returns:
            The folder.
        """
        pairs = self._models_with_optimizers()
        with self._hiding_optimizers():
            folder = super().save_state(*args, **kwargs)
        for index, (model, optimizer) in enumerate(pairs):
            save_checkpoint(Path(folder, f"sharded_{index}"), model, optimizer)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Load what `save_state` has saved, in this layout or another."""
        pairs = self._models_with_optimizers()

        def load_checkpoints(models: list[nn.Module], folder: str) -> None:
            for index, (model, optimizer) in enumerate(pairs):
                load_checkpoint(Path(folder, f"sharded_{index}"), model, optimizer)
            models.clear()  # which leaves none for Accelerate to load

        with self._hiding_optimizers(), self.register_load_state_pre_hook(load_checkpoints):
            super().load_state(*args, **kwargs)
        # Accelerate's files of random state go by rank, and the layout may be another.
        share_rng(self.mesh.cp_tp, self.mesh.device)

    def _check_setup(self) -> None:
        """Refuse what Accelerate has taken from its environment or from a config."""
        if self.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
            raise ValueError(
                f"tpa.Accelerator does not run under {self.distributed_type.value}; {_ADVICE}"
            )
        if self.state.num_processes != self.mesh.size:
            raise ValueError(
                f"Accelerate sees {self.state.num_processes} ranks, "
                f"and the mesh has {self.mesh.size}"
            )
        if self.dispatch_batches:
            raise ValueError(
                "tpa.Accelerator does not support dispatch_batches; "
                "each rank reads its replica's rows"
            )

    def _count_last_rows_of_stream(self) -> None:
        """At the end of a stream, tell Accelerate how many rows of the last batches are real."""
        loader = self.gradient_state.active_dataloader
        stream = stream_of(loader)
        if stream is None or not loader.end_of_dataloader:
            return
        require_names(loader, "_drop_last", "remainder")
        if not loader._drop_last:
            rows_at_once = loader.batch_sampler.batch_size * self.mesh.dp_size
            loader.remainder = stream.rows % rows_at_once

    def _models_with_optimizers(self) -> list[tuple[nn.Module, Optimizer | None]]:
        """Pair each optimizer with its model, and then each other model with None."""
        model_of = {id(each): model for model in self._models for each in model.parameters()}
        pairs: list[tuple[nn.Module, Optimizer | None]] = []
        for optimizer in self._optimizers:
            owners = {model_of.get(id(parameter)) for parameter in parameters_of(optimizer)}
            owner = next(iter(owners), None)
            if owner is None or len(owners) > 1:
                raise ValueError(
                    "to save or load the state, each optimizer must train one model that was "
                    "prepared"
                )
            pairs.append((owner, optimizer))
        trained = {id(model) for model, _ in pairs}
        return pairs + [(model, None) for model in self._models if id(model) not in trained]

    @contextmanager
    def _hiding_optimizers(self) -> Iterator[None]:
        """Keep Accelerate from saving or loading the optimizers, whose state is sharded."""
        optimizers = self._optimizers
        self._optimizers = []
        try:
            yield
        finally:
            self._optimizers = optimizers


class _Scheduler(accelerate.scheduler.AcceleratedScheduler):
    """Steps `repeats` times for each step of the optimizer. Accelerate's would count the ranks."""

    _is_accelerate_prepared = True

    def __init__(
        self, scheduler: Any, optimizers: list[Optimizer], step_with_optimizer: bool, repeats: int
    ) -> None:
        # With `split_batches`, the base class takes one step for each call.
        super().__init__(scheduler, optimizers, step_with_optimizer, split_batches=True)
        self._repeats = repeats

    def step(self, *args: object, **kwargs: object) -> None:
        follows_update = self.step_with_optimizer and self.gradient_state.sync_gradients
        if not follows_update:
            super().step(*args, **kwargs)
            return
        for _ in range(self._repeats):
            if not self._has_ended():  # OneCycleLR would raise on a last batch that was filled up
                super().step(*args, **kwargs)

    def _has_ended(self) -> bool:
        steps_taken = getattr(self.scheduler, "last_epoch", 0)
        return steps_taken >= getattr(self.scheduler, "total_steps", math.inf)
