"""`save_pretrained` for a sharded model: a folder that plain transformers loads."""

import copy
import json
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from huggingface_hub.serialization import StateDictSplit
from transformers import PreTrainedModel

from ..parallel.agreement import roll_call, together
from ..parallel.guards.unsavable import holds_shards
from ..parallel.inventory import by_stored_name, entries, stored_shape
from ..parallel.model_state import access_to, mesh_of
from ..parallel.saving.files import drafting, move_aside, write_safetensors
from ..parallel.saving.whole import whole_tensors
from .compat import Arguments, Method, as_published
from .multimodal import ORIGIN, refuse_to_replace_whole, say_what_is_left_out


def save_pretrained(model: PreTrainedModel, _: Method, kwargs: Arguments) -> None:
    """Every rank must call it. One tensor at a time is gathered, and rank 0's host memory holds one file."""
    for option in ("push_to_hub", "variant"):
        if kwargs.get(option):
            raise ValueError(f"save_pretrained on a sharded model does not take {option}")
    given: Any = kwargs.get("state_dict")
    if holds_shards(given):
        raise ValueError(
            "the state_dict given to save_pretrained holds only this rank's shards. Leave it out, or if transformers' "
            "Trainer passed it, use tpa.Trainer"
        )
    if getattr(model, "peft_config", None):
        raise ValueError("this model holds an adapter: save the PEFT model, or call merge_and_unload first")
    mesh, folder = mesh_of(model), Path(kwargs["save_directory"])
    roll_call(mesh, mesh.world, "save_pretrained")
    say_what_is_left_out(model.config)
    found = entries(model, ties=False)
    grouped = by_stored_name(found)
    outline = {
        name: torch.empty(stored_shape(parts), dtype=parts[0].tensor.dtype, device="meta")
        for name, parts in grouped.items()
    }
    split = split_torch_state_dict_into_shards(outline, max_shard_size=kwargs.get("max_shard_size", "5GB"))

    writes = mesh.rank == 0
    with together(mesh.world):
        refuse_to_replace_whole(model.config, folder)
        for name, like in outline.items() if writes and given is not None else ():
            if name not in given or given[name].shape != like.shape:
                raise ValueError(f"the state_dict given to save_pretrained lacks a whole {name}; leave it out")
    is_given = mesh.world.gather_objects(given is not None)[0]
    files: dict[str, str] = {}
    with ExitStack() as stack:
        with together(mesh.world):
            draft = stack.enter_context(drafting(folder)) if writes else folder
        for filename, names in split.filename_to_tensors.items():
            parts = [part for name in names for part in grouped[name]]
            gathered = whole_tensors(parts, mesh, access_to(model).read)
            if is_given:
                gathered = ((name, given[name]) for name in names if writes)
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in gathered if writes}
            with together(mesh.world):
                if writes:
                    files |= dict.fromkeys(tensors := as_published(model, tensors), filename)
                    write_safetensors(tensors, draft / filename, {"format": "pt"})
        with together(mesh.world):
            if writes:
                _describe(model, draft, split, files)
                new = {path.name for path in draft.iterdir()}
                stack.close()
                _remove_other_weights(folder, new)


def save_generation_config(model: PreTrainedModel, folder: Path) -> None:
    """Write the model's generation settings as they are.

    Their own `save_pretrained` may refuse some that `generate` takes, such as an unused
    temperature, and the trained weights would be lost over that.
    """
    path = folder / "generation_config.json"
    model.generation_config.to_json_file(path, use_diff=True, keys_to_pop=["compile_config"])


def _describe(model: PreTrainedModel, draft: Path, split: StateDictSplit, files: dict[str, str]) -> None:
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": files}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    vars(config).pop(ORIGIN, None)
    config.save_pretrained(draft)
    if model.can_generate():
        save_generation_config(model, draft)


def _remove_other_weights(folder: Path, new: set[str]) -> None:
    """An earlier save that was split differently would shadow this one, and transformers would apply an adapter."""
    if (folder / "adapter_config.json").exists():
        aside = move_aside([*folder.glob("adapter_model.*"), folder / "adapter_config.json"], folder)
        warnings.warn(f"{folder} held an adapter, which would change the new model; it is now in {aside}", stacklevel=2)
    for pattern in ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"):
        for path in folder.glob(pattern):
            if path.name not in new:
                path.unlink()
