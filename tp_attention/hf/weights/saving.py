"""`save_pretrained` for a sharded model. It writes a folder that plain transformers loads."""

import copy
import json
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from huggingface_hub.serialization import StateDictSplit
from torch import Tensor
from transformers import PreTrainedModel

from ...parallel.communication.agreement import raise_on_all_ranks, roll_call
from ...parallel.saving.files import drafting, move_aside, write_safetensors
from ...parallel.saving.whole import whole_tensors
from ...parallel.sharding.inventory import by_stored_name, entries, stored_shape
from ...parallel.sharding.model_state import access_to, mesh_of
from ...parallel.training.guards.unsavable import holds_shards
from ..architectures.multimodal import ORIGIN, refuse_to_replace_whole, say_what_is_left_out
from ..compat import Arguments, Method, as_published, override
from .hub import WEIGHTS, WEIGHTS_INDEX


def guard_weights(model: PreTrainedModel) -> None:
    """Replace the model's methods that would take its shards for whole weights."""
    override(model, "save_pretrained", save_pretrained)
    override(model, "resize_token_embeddings", _refuse_resize)


def _refuse_resize(*_: object) -> None:
    raise ValueError(
        "resize_token_embeddings cannot change a sharded model; resize first, then call "
        "tpa.parallelize"
    )


def save_pretrained(model: PreTrainedModel, _: Method, kwargs: Arguments) -> None:
    """Stand in for transformers' method. Every rank must call it, and rank 0 writes.

    One tensor at a time is gathered, and rank 0 holds one file's tensors in host memory.
    """
    _refuse_options(model, kwargs)
    mesh = mesh_of(model)
    folder = Path(kwargs["save_directory"])
    is_writer = mesh.rank == 0
    roll_call(mesh, mesh.world, "save_pretrained")
    say_what_is_left_out(model.config)

    parts_by_name = by_stored_name(entries(model, ties=False))
    outline = {
        name: torch.empty(stored_shape(parts), dtype=parts[0].tensor.dtype, device="meta")
        for name, parts in parts_by_name.items()
    }
    most_bytes = kwargs.get("max_shard_size", "5GB")
    split = split_torch_state_dict_into_shards(outline, max_shard_size=most_bytes)
    given = kwargs.get("state_dict")
    with raise_on_all_ranks(mesh.world):
        refuse_to_replace_whole(model.config, folder)
        if is_writer and given is not None:
            _check_is_whole(given, outline)
    writer_has_weights = mesh.world.gather_objects(given is not None)[0]

    def gather(names: list[str]) -> dict[str, Tensor]:
        if not writer_has_weights:
            parts = [part for name in names for part in parts_by_name[name]]
            tensors = whole_tensors(parts, mesh, access_to(model).read)
        elif is_writer and given is not None:
            tensors = ((name, given[name]) for name in names)
        else:
            return {}
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if is_writer}

    file_of: dict[str, str] = {}
    with ExitStack() as drafts:
        with raise_on_all_ranks(mesh.world):
            draft = drafts.enter_context(drafting(folder)) if is_writer else folder
        for filename, names in split.filename_to_tensors.items():
            tensors = gather(names)
            with raise_on_all_ranks(mesh.world):
                if is_writer:
                    tensors = as_published(model, tensors)
                    write_safetensors(tensors, draft / filename, {"format": "pt"})
                    file_of.update(dict.fromkeys(tensors, filename))
        with raise_on_all_ranks(mesh.world):
            if is_writer:
                _write_configs(model, draft, split, file_of)
                written = {path.name for path in draft.iterdir()}
                drafts.close()  # moves the files into the folder
                _remove_other_weights(folder, written)


def save_generation_config(model: PreTrainedModel, folder: Path) -> None:
    """Write the model's generation settings as they are.

    Their own `save_pretrained` may refuse some that `generate` takes, such as an unused
    temperature, and the trained weights would be lost over that.
    """
    path = folder / "generation_config.json"
    model.generation_config.to_json_file(path, use_diff=True, keys_to_pop=["compile_config"])


def _refuse_options(model: PreTrainedModel, kwargs: Arguments) -> None:
    for option in ("push_to_hub", "variant"):
        if kwargs.get(option):
            raise ValueError(f"save_pretrained on a sharded model does not take {option}")
    if holds_shards(kwargs.get("state_dict")):
        raise ValueError(
            "the state_dict given to save_pretrained holds only this rank's shards. Leave it out, "
            "or if transformers' Trainer passed it, use tpa.Trainer"
        )
    if getattr(model, "peft_config", None):
        raise ValueError(
            "this model holds an adapter: save the PEFT model, or call merge_and_unload first"
        )


def _check_is_whole(given: Mapping[str, Tensor], outline: Mapping[str, Tensor]) -> None:
    for name, expected in outline.items():
        if name not in given or given[name].shape != expected.shape:
            raise ValueError(
                f"the state_dict given to save_pretrained lacks a whole {name}; leave it out"
            )


def _write_configs(
    model: PreTrainedModel, draft: Path, split: StateDictSplit, file_of: dict[str, str]
) -> None:
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": file_of}
        (draft / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    vars(config).pop(ORIGIN, None)
    config.save_pretrained(draft)
    if model.can_generate():
        save_generation_config(model, draft)


def _remove_other_weights(folder: Path, written: set[str]) -> None:
    """Clear away what transformers would read in place of the new weights, or add to them."""
    adapter_config = folder / "adapter_config.json"
    if adapter_config.exists():
        aside = move_aside([*folder.glob("adapter_model.*"), adapter_config], folder)
        warnings.warn(
            f"{folder} held an adapter, which would change the new model; it is now in {aside}",
            stacklevel=2,
        )
    for pattern in (WEIGHTS, WEIGHTS_INDEX, "model-*-of-*.safetensors"):
        for path in folder.glob(pattern):
            if path.name not in written:
                path.unlink()
