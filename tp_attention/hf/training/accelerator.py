"""Accelerate's `Accelerator` for a sharded model."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ...optional import require
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import share_rng
from ...parallel.saving.checkpoint import load_checkpoint, save_checkpoint
from ...parallel.saving.whole import full_state_dict
from ...parallel.sharding.model_state import state_of
from ...parallel.training.clipping import clip_grad_norm_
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
_OTHER_WRAPPERS = (
    "use tpa.data_parallel(model, mesh, shard=True) before `prepare`, or tpa.initialize_deepspeed"
)


class Accelerator(accelerate.Accelerator):
    """Takes the TP × CP ranks of a replica for one process. Batches, schedules and metrics all follow from that.

    After `mesh` come Accelerate's own arguments. Every rank must call the methods that save or gather.
    `is_main_process` still holds on one rank alone.
    """

    _optimizers: list[Any]

    def __init__(self, mesh: Mesh, *args: Any, **kwargs: Any) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(
                "tpa.Accelerator takes the mesh from tpa.init first, and then Accelerate's arguments"
            )
        self.mesh = mesh
        for name in _PLUGINS:
            if kwargs.get(name):
                raise ValueError(f"tpa.Accelerator does not take {name}; {_OTHER_WRAPPERS}")
        super().__init__(*args, **{"cpu": mesh.device.type == "cpu"} | kwargs)
        if self.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
            raise ValueError(
                f"tpa.Accelerator does not run under {self.distributed_type.value}; {_OTHER_WRAPPERS}"
            )
        if self.state.num_processes != mesh.size:
            raise ValueError(
                f"Accelerate sees {self.state.num_processes} ranks, and the mesh has {mesh.size}"
            )
        if self.dispatch_batches:
            raise ValueError(
                "tpa.Accelerator does not support dispatch_batches; each rank reads its replica's rows"
            )
        self.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return self.mesh.dp_size

    @property
    def process_index(self) -> int:
        return self.mesh.dp_rank

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if isinstance(model, DistributedDataParallel):  # from tpa.data_parallel, or an earlier call
            self.prepare_model(model.module, device_placement, evaluation_mode=True)
            return model
        model = super().prepare_model(
            model, device_placement, evaluation_mode=True
        )  # no DDP over all ranks
        state = state_of(model)
        is_trained = not evaluation_mode and any(
            parameter.requires_grad for parameter in model.parameters()
        )
        if self.mesh.dp_cp.size == 1 or state.is_fully_sharded or not is_trained:
            return model
        state.mesh = self.mesh
        replicas = self.mesh.dp_cp.process_group(self.mesh.device)
        return DistributedDataParallel(model, process_group=replicas, **self._ddp_options())

    def _ddp_options(self) -> dict[str, Any]:
        return self.ddp_handler.to_kwargs() if self.ddp_handler else {}

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        return super().prepare_data_loader(with_counted_stream(data_loader), *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not getattr(scheduler, "_is_accelerate_prepared", False):
            own = [
                each
                for each in self._optimizers
                if each.optimizer is getattr(scheduler, "optimizer", None)
            ]
            repeats = 1 if self.split_batches else self.mesh.dp_size
            scheduler = _Scheduler(
                scheduler, own or self._optimizers, self.step_scheduler_with_optimizer, repeats
            )
        return super().prepare_scheduler(scheduler)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: object) -> object:
        layout = (self.mesh.dp_size, self.mesh.cp_tp.size, -1)
        if self.mesh.cp_tp.size == 1:
            return super().gather(tensor)
        return accelerate.utils.recursively_apply(
            lambda x: x.unflatten(0, layout)[:, 0].flatten(0, 1), super().gather(tensor)
        )

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        loader = self.gradient_state.active_dataloader
        if (
            (stream := stream_of(loader)) is not None
            and loader.end_of_dataloader
            and not loader._drop_last
        ):
            loader.remainder = stream.rows % (loader.batch_sampler.batch_size * self.mesh.dp_size)
        is_objects = use_gather_object or not all(
            isinstance(x, Tensor) for x in tree_leaves(input_data)
        )
        if is_objects and self.mesh.cp_tp.rank > 0:
            input_data, use_gather_object = [], True  # the replica's first rank speaks for it
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> object:
        def over_replicas(x: Tensor) -> Tensor:
            if reduction == "max":
                return self.mesh.dp.all_gather(x.detach()).amax(0)
            total = self.mesh.dp.all_reduce(x.detach().clone())
            return total / self.mesh.dp_size if reduction == "mean" else total

        return accelerate.utils.recursively_apply(over_replicas, tensor, error_on_other_type=True)

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> AbstractContextManager:
        return accelerate.PartialState.split_between_processes(self, inputs, apply_padding)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        """Whole weights on the main process, and nothing on the other ranks."""
        return full_state_dict(model, rank0_only=True)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's folder, with a checkpoint of ours in place of each optimizer's file. It loads in any layout."""
        pairs = self._pairs()
        with self._without_optimizers():
            folder = super().save_state(*args, **kwargs)
        for index, (model, optimizer) in enumerate(pairs):
            save_checkpoint(Path(folder, f"sharded_{index}"), model, optimizer)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        pairs = self._pairs()

        def load_ours(models: list[nn.Module], folder: str) -> None:
            for index, (model, optimizer) in enumerate(pairs):
                load_checkpoint(Path(folder, f"sharded_{index}"), model, optimizer)
            models.clear()

        with self._without_optimizers(), self.register_load_state_pre_hook(load_ours):
            super().load_state(*args, **kwargs)
        share_rng(
            self.mesh.cp_tp, self.mesh.device
        )  # Accelerate's files go by rank, and the layout may be another

    def _pairs(self) -> list[tuple[nn.Module, Optimizer | None]]:
        """Each optimizer with its model, and then the models that have none."""
        models = {
            id(parameter): model for model in self._models for parameter in model.parameters()
        }
        pairs: list[tuple[nn.Module, Optimizer | None]] = []
        for optimizer in self._optimizers:
            owners = {models.get(id(parameter)) for parameter in parameters_of(optimizer)}
            if len(owners) != 1 or (model := owners.pop()) is None:
                raise ValueError(
                    "to save or load the state, each optimizer must train one model that was prepared"
                )
            pairs.append((model, optimizer))
        return pairs + [
            (model, None) for model in self._models if all(model is not other for other, _ in pairs)
        ]

    @contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        optimizers, self._optimizers = self._optimizers, []
        try:
            yield
        finally:
            self._optimizers = optimizers


class _Scheduler(accelerate.scheduler.AcceleratedScheduler):
    """Steps `repeats` times for each step of the optimizer, where Accelerate's would count the ranks."""

    _is_accelerate_prepared = True

    def __init__(
        self, scheduler: Any, optimizers: list[Optimizer], step_with_optimizer: bool, repeats: int
    ) -> None:
        super().__init__(
            scheduler, optimizers, step_with_optimizer, split_batches=True
        )  # which means one step a call
        self._repeats = repeats

    def step(self, *args: object, **kwargs: object) -> None:
        is_update = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self._repeats if is_update else 1):
            has_ended = getattr(self.scheduler, "last_epoch", 0) >= getattr(
                self.scheduler, "total_steps", math.inf
            )
            if not (
                is_update and has_ended
            ):  # OneCycleLR would raise on a last batch that was filled up
                super().step(*args, **kwargs)
