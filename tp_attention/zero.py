"""DeepSpeed's ZeRO over the data-parallel group of a sharded model."""

import json
import os
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .multi_head import MultiHeadAttention
from .parallel.agreement import roll_call, together
from .parallel.files import replacing
from .parallel.inventory import Access, entries, mesh_of
from .parallel.mesh import Mesh
from .parallel.randomness import generators
from .parallel.replicas import sums_gradients

LAYOUT_FILE, VERSION = "tp_attention.json", 1
# Each of these shards the model again, or forms groups of adjacent ranks, which here hold different slices.
_CONFLICTS = {
    "tensor_parallel.autotp_size": 1,
    "tensor_parallel.tp.tp_size": 1,
    "expert_parallel.enabled": False,
    "sequence_parallel_size": 1,
    "hybrid_engine.enabled": False,
    "compile.deepcompile": False,
    "checkpoint.load_universal": False,
    "zero_optimization.mics_shard_size": 0,
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.zero_quantized_gradients": False,
}
_PER_TENSOR_OPTIMIZERS = ("lamb", "muon", "onebit", "zeroone", "adafactor", "muadam", "musgd")


@dataclass
class DeepSpeedMPU:
    """The `mpu` argument of `deepspeed.initialize`. DeepSpeed probes for other methods, so it has only these."""

    mesh: Mesh

    def get_model_parallel_rank(self) -> int:
        return self.mesh.tp_rank

    def get_model_parallel_world_size(self) -> int:
        return self.mesh.tp_size

    def get_model_parallel_group(self) -> Any:
        return self.mesh.tp.process_group or dist.group.WORLD

    def get_data_parallel_rank(self) -> int:
        return self.mesh.dp_rank

    def get_data_parallel_world_size(self) -> int:
        return self.mesh.dp_size

    def get_data_parallel_group(self) -> Any:
        return self.mesh.dp.process_group or dist.group.WORLD


def mark_for_deepspeed(model: nn.Module) -> None:
    """Prepare a sharded model for `deepspeed.initialize`, so that the gradient norm counts every element once."""
    deepspeed = _import_deepspeed()
    for entry in entries(model, buffers=False, ties=False):
        # DeepSpeed counts all of TP rank 0's parameters, and the marked ones of the others.
        parameter: Any = entry.tensor
        parameter.tensor_model_parallel = entry.shard is not None and entry.shard.is_owner
        if parameter.tensor_model_parallel and parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_mark_gradient)
    # These may read their children's parameters before or without calling them: have ZeRO-3 gather those too.
    encodings = [module.pe for module in model.modules() if isinstance(module, MultiHeadAttention)]
    for module in model.modules():
        if sums_gradients(module) or module in encodings:
            for parameter in (each for child in module.children() for each in child.parameters()):
                deepspeed.zero.register_external_parameter(module, parameter)
    model.tensor_access = _ZeroAccess()  # type: ignore[assignment]


def initialize_deepspeed(
    args: Any = None, model: Any = None, *, mesh: Mesh | None = None, config: Any = None, **kwargs: Any
) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize` for a sharded model; `mesh` defaults to the model's. Every rank must call it."""
    deepspeed = _import_deepspeed()
    mesh = mesh or mesh_of(model)
    if mesh.tp_size * mesh.dp_size != (dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(f"{mesh} does not cover the ranks that were started; pass mesh=tpa.init(...)")
    from_args = getattr(args, "deepspeed_config", None)
    settings = read_config(config or kwargs.pop("config_params", None) or from_args)
    check_config(settings)
    if kwargs.get("mesh_param"):
        raise ValueError("mesh_param is DeepSpeed's sequence parallelism; shard with sequence_parallel=True instead")
    if isinstance(kwargs.get("optimizer"), torch.optim.Optimizer):
        _check_optimizer(type(kwargs["optimizer"]).__name__)

    if not dist.is_initialized():  # one plain process: DeepSpeed would go looking for MPI
        dist.init_process_group(
            "nccl" if mesh.device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute to compile, and only inference uses it
    mark_for_deepspeed(model)
    model.mesh = mesh
    results = deepspeed.initialize(
        args=args, model=model, mpu=DeepSpeedMPU(mesh), config=settings if config or not from_args else None, **kwargs
    )
    engine = results[0]
    _check_optimizer(type(engine.basic_optimizer).__name__)
    if type(engine.optimizer).__name__ in ("FP16_Optimizer", "FP16_UnfusedOptimizer"):
        _undo_warm_up_step(engine)
    model.tensor_access.optimizer = engine.optimizer
    engine.clip_fp32_gradients = partial(_clip_and_record, engine)
    engine.save_checkpoint = partial(_save, engine, mesh)
    engine.load_checkpoint = partial(_load, engine, mesh)
    return results


def read_config(config: Any) -> dict[str, Any]:
    """A DeepSpeed configuration from a dict or a file."""
    if config is None:
        raise ValueError("pass config=, as a dict or the path of a ds_config.json")
    if isinstance(config, dict):
        return config
    _import_deepspeed()
    import hjson  # DeepSpeed's own reader, which allows comments

    try:
        settings = hjson.loads(Path(config).read_text("utf-8-sig"), object_pairs_hook=dict)
    except ValueError as error:
        raise ValueError(f"{config} is no DeepSpeed configuration: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{config} is no DeepSpeed configuration: it holds no JSON object")
    return settings


def setting(settings: dict[str, Any], path: str) -> Any:
    """The value at a dotted `path`, or None."""
    return reduce(lambda node, key: node.get(key) if isinstance(node, dict) else None, path.split("."), settings)  # type: ignore[arg-type,return-value]


def check_config(settings: dict[str, Any]) -> None:
    """Refuse what DeepSpeed would compute wrongly on shards."""
    for path, most in _CONFLICTS.items():
        if isinstance(value := setting(settings, path), int) and value > most:
            raise ValueError(f"DeepSpeed's {path}={value} does not work on a sharded model; remove that setting")
    if setting(settings, "zero_optimization.zenflow") is not None:
        raise ValueError("ZenFlow picks columns within each shard; remove zero_optimization.zenflow")
    half = "bf" not in str(setting(settings, "torch_autocast.dtype"))
    if setting(settings, "torch_autocast.enabled") and half and not setting(settings, "zero_optimization.stage"):
        raise ValueError(
            "under ZeRO-0, torch_autocast in float16 skips an overflowed step on some ranks only; "
            "set torch_autocast.dtype to bfloat16, or use fp16.enabled"
        )
    _check_optimizer(setting(settings, "optimizer.type") or "")


def _check_optimizer(name: str) -> None:
    if any(kind in name.lower() for kind in _PER_TENSOR_OPTIMIZERS):
        raise ValueError(f"{name} works on whole tensors and would see only shards; set the optimizer to AdamW or Lion")


def _import_deepspeed() -> Any:
    try:
        import deepspeed
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}; install tp-attention's deepspeed extra: pip install '.[deepspeed]'") from None
    return deepspeed


def _mark_gradient(parameter: Any) -> None:
    # ZeRO-0's 16-bit wrapper of a torch optimizer looks for the mark on the gradient.
    if parameter.grad is not None:
        parameter.grad.tensor_model_parallel = True


def _undo_warm_up_step(engine: Any) -> None:
    """ZeRO-0's 16-bit wrappers allocate the state by a step on zero gradients, which decays the weights and puts
    Adam's bias correction one step ahead.
    """
    for state in engine.basic_optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor | int | float):
                state[key] = value.zero_() if isinstance(value, Tensor) else 0
    for group in engine.basic_optimizer.param_groups:
        if "step" in group:
            group["step"] = 0
    engine.optimizer.refresh_fp32_params()


def _clip_and_record(engine: Any) -> None:
    """ZeRO-0 in float32 is the one case in which DeepSpeed drops the norm that it computed."""
    clip = _import_deepspeed().runtime.utils.clip_grad_norm_
    engine._global_grad_norm = clip(engine.module.parameters(), engine.gradient_clipping(), mpu=engine.mpu)


class _ZeroAccess(Access):
    optimizer: Any = None

    def read(self, tensor: Tensor) -> Tensor:
        with _import_deepspeed().zero.GatheredParameters([tensor]):  # does nothing below ZeRO-3
            return tensor.detach().clone()

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return _import_deepspeed().utils.safe_get_full_grad(parameter) if parameter.requires_grad else None

    def write(self, tensor: Tensor, value: Tensor) -> None:
        with _import_deepspeed().zero.GatheredParameters([tensor], modifier_rank=0):
            tensor.detach().copy_(value)

    def finish_writing(self) -> None:
        if hasattr(self.optimizer, "refresh_fp32_params"):  # or the next step would put the old weights back
            self.optimizer.refresh_fp32_params()


def _layout(engine: Any, mesh: Mesh) -> str:
    return f"TP {mesh.tp_size} x DP {mesh.dp_size} under ZeRO-{int(engine.zero_optimization_stage())}"


def _save(engine: Any, mesh: Mesh, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed's checkpoint, with the layout and the random state beside it."""
    roll_call(mesh, mesh.world_host, "engine.save_checkpoint")
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    own = {kind: generator.get_state().numpy().tobytes().hex() for kind, generator in generators(mesh.device).items()}
    random = mesh.world_host.gather_objects(own)[:: mesh.tp_size]
    with together(mesh.world_host):
        if engine.local_rank == 0 if engine.use_node_local_storage() else mesh.rank == 0:
            with replacing(Path(save_dir, tag, LAYOUT_FILE)) as draft:
                draft.write_text(json.dumps({"version": VERSION, "layout": _layout(engine, mesh), "random": random}))
    return type(engine).save_checkpoint(engine, str(save_dir), tag, *args, **kwargs)


def _load(engine: Any, mesh: Mesh, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
    latest = Path(load_dir, "latest")
    tag = latest.read_text().strip() if tag is None and latest.exists() else tag
    path = Path(load_dir, str(tag), LAYOUT_FILE)
    saved = json.loads(path.read_bytes()) if path.exists() else None
    if saved and saved["version"] > VERSION:
        raise ValueError(f"{path} has format {saved['version']}; this release reads up to {VERSION}")
    if saved and saved["layout"] != _layout(engine, mesh):
        raise ValueError(
            f"{path.parent} was saved at {saved['layout']}, and this is {_layout(engine, mesh)}; to change the layout, "
            "load it at the old one and export the weights with save_pretrained or tpa.full_state_dict"
        )
    result = type(engine).load_checkpoint(engine, str(load_dir), tag, *args, **kwargs)
    if saved and not kwargs.get("load_module_only"):
        for kind, generator in generators(mesh.device).items():
            if state := saved["random"][mesh.dp_rank].get(kind):
                generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    return result
