"""`save_pretrained` for a sharded model: a folder that plain transformers loads."""

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards

from ..parallel.agreement import roll_call, together
from ..parallel.files import sync, write_safetensors
from ..parallel.inventory import access_to, by_stored_name, entries, stored_shape
from ..parallel.state import whole_tensors


def save_pretrained(model: Any, _: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """Every rank must call it. One tensor at a time is gathered, and rank 0's host memory holds one file."""
    for option in ("push_to_hub", "state_dict", "variant"):
        if kwargs.get(option):
            raise ValueError(f"save_pretrained on a sharded model does not take {option}")
    if getattr(model, "peft_config", None):
        raise ValueError("this model holds an adapter: save the PEFT model, or call merge_and_unload first")
    mesh, folder = model.mesh, Path(kwargs["save_directory"])
    roll_call(mesh, mesh.world_host, "save_pretrained")
    found = entries(model, ties=False)
    grouped = by_stored_name(found)
    outline = {name: parts[0].tensor.new_empty(0).to("meta").new_empty(stored_shape(parts)) for name, parts in grouped.items()}
    split = split_torch_state_dict_into_shards(outline, max_shard_size=kwargs.get("max_shard_size", "5GB"))

    writes, draft = mesh.rank == 0, folder / ".draft"  # what the folder holds stays until the new files are whole
    try:
        for filename, names in split.filename_to_tensors.items():
            gathered = whole_tensors([part for name in names for part in grouped[name]], mesh, access_to(model).read)
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in gathered if writes}
            with together(mesh.world_host):
                if writes:
                    draft.mkdir(parents=True, exist_ok=True)
                    write_safetensors(tensors, draft / filename, {"format": "pt"})
        with together(mesh.world_host):
            if writes:
                _describe(model, draft, split)
                _publish(draft, folder)
    finally:
        if writes:
            shutil.rmtree(draft, ignore_errors=True)


def _describe(model: Any, draft: Path, split: Any) -> None:
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)


def _publish(draft: Path, folder: Path) -> None:
    new = sorted(draft.iterdir())
    for path in new:
        sync(path)
    for path in new:
        path.replace(folder / path.name)
    for pattern in ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"):
        for stale in folder.glob(pattern):
            if draft / stale.name not in new:
                stale.unlink()
