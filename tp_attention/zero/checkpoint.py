"""An engine's own checkpoints, tied to their layout."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..parallel.agreement import roll_call, together
from ..parallel.mesh import Mesh
from ..parallel.randomness import generators
from ..parallel.saving.files import replacing

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

LAYOUT_FILE, VERSION = "tp_attention.json", 1


def save(
    engine: "DeepSpeedEngine",
    mesh: Mesh,
    save_dir: str | os.PathLike,
    tag: object = None,
    *args: object,
    **kwargs: object,
) -> bool:
    """DeepSpeed's checkpoint, with the layout and the random state beside it."""
    roll_call(mesh, mesh.world, "engine.save_checkpoint")
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    own = {kind: generator.get_state().numpy().tobytes().hex() for kind, generator in generators(mesh.device).items()}
    random = mesh.world.gather_objects(own)[:: mesh.tp_size]
    with together(mesh.world):
        if engine.local_rank == 0 if engine.use_node_local_storage() else mesh.rank == 0:
            with replacing(Path(save_dir, tag, LAYOUT_FILE)) as draft:
                draft.write_text(json.dumps({"version": VERSION, "layout": _layout(engine, mesh), "random": random}))
    return type(engine).save_checkpoint(engine, str(save_dir), tag, *args, **kwargs)


def load(
    engine: "DeepSpeedEngine",
    mesh: Mesh,
    load_dir: str | os.PathLike,
    tag: object = None,
    *args: object,
    **kwargs: object,
) -> tuple:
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


def _layout(engine: "DeepSpeedEngine", mesh: Mesh) -> str:
    return f"TP {mesh.tp_size} x DP {mesh.dp_size} under ZeRO-{int(engine.zero_optimization_stage())}"
