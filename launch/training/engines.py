"""Backward, the optimizer step and checkpoints for the training loop: by torch or by DeepSpeed."""

import math
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.mesh import Mesh
from ...parallel.saving.checkpoint import MANIFEST, load_checkpoint, save_checkpoint
from ...parallel.training import clip_grad_norm_, data_parallel
from ...zero.config import check_config, read_config, setting
from ...zero.engine import initialize_deepspeed
from .settings import Settings


class TorchEngine:
    """DDP or FSDP2. bfloat16 is autocast, over float32 weights."""

    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings) -> None:
        self.mesh, self.settings = mesh, settings
        self.model = data_parallel(model, mesh, shard=settings.fsdp) if mesh.dp_size > 1 else model
        self.optimizer = _adamw(model, settings)

    def loss(self, **batch: Tensor | int) -> Tensor:
        # Autocast's cache would keep a copy of every weight that FSDP2 gathers until the pass ends.
        narrow = self.settings.precision == "bfloat16"
        with torch.autocast(self.mesh.device.type, torch.bfloat16, enabled=narrow, cache_enabled=False):
            return self.model(**batch, use_cache=False).loss

    def accumulate(self, batch: dict[str, Tensor | int], is_last: bool) -> Tensor:
        with nullcontext() if is_last else getattr(self.model, "no_sync", nullcontext)():
            loss = self.loss(**batch)
            (loss * self.mesh.dp_size).backward()  # the replicas' gradients get averaged, and their losses add up
        return loss.detach()

    def step(self, learning_rate: float) -> tuple[float, float]:
        """Returns the gradient norm and the learning rate."""
        norm = float(clip_grad_norm_(self.model, self.settings.max_grad_norm or math.inf))
        if not math.isfinite(norm):
            raise ValueError(f"the gradient norm is {norm}; the last checkpoint is intact: try a lower learning_rate")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm, learning_rate

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        save_checkpoint(folder, self.model, self.optimizer, extra=progress, frozen=self.settings.lora is None)

    def load(self, folder: Path) -> dict[str, Any] | None:
        if (folder / "latest").exists():
            raise ValueError(f"{folder} was saved by DeepSpeed; set deepspeed as before, or use another output")
        if not (folder / MANIFEST).exists():
            return None
        chosen = [
            {key: group[key] for key in ("betas", "eps", "weight_decay")} for group in self.optimizer.param_groups
        ]
        progress = load_checkpoint(folder, self.model, self.optimizer)
        for group, values in zip(self.optimizer.param_groups, chosen, strict=True):
            group.update(values)  # the settings of this run count
        return progress


class DeepSpeedEngine:
    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings) -> None:
        self.mesh, config = mesh, deepspeed_config(settings, mesh.dp_size, model.config.hidden_size)  # type: ignore[union-attr,arg-type]
        own = {"model_parameters": _groups(model)} if "optimizer" in config else {"optimizer": _adamw(model, settings)}
        self.model, self.optimizer, _, self.scheduler = initialize_deepspeed(
            None, model, mesh=mesh, config=config, **own
        )

    def loss(self, **batch: Tensor | int) -> Tensor:
        return self.model(**batch, use_cache=False).loss

    def accumulate(self, batch: dict[str, Tensor | int], is_last: bool) -> Tensor:
        loss = self.loss(**batch)
        self.model.backward(loss * self.mesh.dp_size * self.model.gradient_accumulation_steps())  # it averages both
        if not is_last:
            self.model.step()  # only counts the micro-batch
        return loss.detach()

    def step(self, learning_rate: float) -> tuple[float | None, float]:
        for group in self.optimizer.param_groups if self.scheduler is None else ():
            group["lr"] = learning_rate
        learning_rate = self.optimizer.param_groups[0]["lr"]
        self.model.step()
        norm = self.model.get_global_grad_norm()
        return float(norm) if norm is not None and 0 <= norm < math.inf else None, learning_rate

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        tag = f"step-{progress['step']}"
        self.model.save_checkpoint(folder, tag, {"progress": progress})
        for older in folder.glob("step-*") if self.mesh.rank == 0 else ():
            if older.name != tag:
                shutil.rmtree(older)

    def load(self, folder: Path) -> dict[str, Any] | None:
        if (folder / MANIFEST).exists():
            raise ValueError(f"{folder} was saved without DeepSpeed; remove deepspeed, or use another output")
        return self.model.load_checkpoint(folder)[1]["progress"] if (folder / "latest").exists() else None


def deepspeed_config(settings: Settings, dp_size: int, hidden_size: int) -> dict[str, Any]:
    """The user's file with each "auto" filled in. Where the loop relies on a value, the two must agree."""
    config = read_config(settings.deepspeed)
    binding = {
        "train_batch_size": settings.batch_size,
        "train_micro_batch_size_per_gpu": settings.micro_batch_size,
        "gradient_accumulation_steps": settings.batch_size // (settings.micro_batch_size * dp_size),
        "gradient_clipping": settings.max_grad_norm,
        "bf16.enabled": settings.precision == "bfloat16",
        "fp16.enabled": settings.precision == "float16",
    }
    for path, value in binding.items():
        if (given := setting(config, path)) not in (None, "auto", value):
            raise ValueError(f'{settings.deepspeed} sets {path} to {given}, and this run needs {value}; make it "auto"')
        section, _, key = path.rpartition(".")
        (config.setdefault(section, {}) if section else config)[key] = value
    automatic = {
        "optimizer.params.lr": settings.learning_rate,
        "optimizer.params.betas": [settings.adam_beta1, settings.adam_beta2],
        "optimizer.params.eps": settings.adam_epsilon,
        "optimizer.params.weight_decay": settings.weight_decay,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": settings.learning_rate,
        "scheduler.params.warmup_num_steps": settings.warmup_steps,
        "scheduler.params.total_num_steps": settings.steps,
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": hidden_size**2,
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }

    def fill(node: dict[str, Any], prefix: str) -> None:
        for key, value in node.items():
            if isinstance(value, dict):
                fill(value, f"{prefix}{key}.")
            elif value == "auto":
                if prefix + key not in automatic:
                    raise ValueError(f'{settings.deepspeed} has "auto" for {prefix}{key}, which needs a value')
                node[key] = automatic[prefix + key]

    fill(config, "")
    check_config(config)
    return {"zero_force_ds_cpu_optimizer": False} | config


def _groups(model: nn.Module) -> list[dict[str, Any]]:
    """Norms and biases do not decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _adamw(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    betas = (settings.adam_beta1, settings.adam_beta2)
    return torch.optim.AdamW(
        _groups(model), settings.learning_rate, betas, settings.adam_epsilon, settings.weight_decay,
        fused=None if settings.deepspeed else True,
    )  # fmt: skip
