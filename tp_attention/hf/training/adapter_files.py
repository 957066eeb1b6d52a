"""An adapter's files, in PEFT's own format with whole tensors."""

import copy
import dataclasses
import os
import re

import torch
from safetensors import safe_open

from ...parallel.communication.agreement import raise_on_all_ranks, roll_call
from ...parallel.saving.files import drafting, open_safetensors, read_json, write_safetensors
from ...parallel.saving.whole import load_shares, some, whole_tensors
from ...parallel.sharding.inventory import Entry, entries
from ...parallel.sharding.model_state import access_to, mesh_of, name_in_text_model, state_of
from ..architectures.multimodal import ORIGIN, WRAPPERS
from ..compat import Arguments, Method
from ..weights.hub import fetch
from ..weights.loading import shapes_of
from .lora_options import check_options, check_types, peft

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]

_TRAINED_BIASES = {"all": ("bias",), "lora_only": ("base_layer.bias",)}  # by LoRA's option `bias`
_ADAPTERS_OWN = re.compile(r"\.(lora_[AB]|modules_to_save)\.")
_NOT_IN_FILES = re.compile(r"(\.modules_to_save|\.default)+\.")
_TEXT_MODEL = re.compile(
    r"^base_model\.model\.(model\.(language|text)_model|language_model\.model|model)\."
)


def read_adapter(name_or_folder: str | os.PathLike) -> tuple[peft.LoraConfig, safe_open]:
    """Return the config and the open weights of an adapter, if we can shard it."""
    folder = fetch(name_or_folder, ADAPTER_FILES)
    for name in ADAPTER_FILES:
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"{name_or_folder} is no adapter in safetensors: it has no {name}"
            )
    # We look at the settings first, since PEFT's errors name neither the file nor the setting.
    path = folder / ADAPTER_CONFIG
    settings = read_json(path)
    try:
        kind = settings.get("peft_type")
        if kind != "LORA":
            raise ValueError(f"only LoraConfig can be sharded, and peft_type is {kind!r}")
        check_types(settings)
        config = peft.PeftConfig.from_pretrained(str(folder))
        check_options(config)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return config, open_safetensors(folder / ADAPTER_WEIGHTS)


def fill_adapter(wrapped: peft.PeftModel, file: safe_open, origin: str | os.PathLike) -> None:
    """Load an adapter's weights. As in PEFT, any of the base model's in the file replace those."""
    keys = file.keys()
    stored = {_name_in_file(wrapped, key): file.get_slice(key) for key in keys}
    known = {entry.stored_name for entry in _entries_as_in_file(wrapped)}
    unknown = sorted(stored.keys() - known)
    if unknown:
        raise ValueError(
            f"{origin} is an adapter for another model: this one has no {some(unknown)}"
        )
    state = state_of(wrapped)
    state.stored_with_adapter = set(stored)
    # An adapter of the text model alone has nothing for the towers, whose factors stay at zero.
    is_of_text_model = all(name_in_text_model(state, name) for name in stored)
    to_load = []
    for entry in _adapter_entries(wrapped):
        if name_in_text_model(state, entry.name) or not is_of_text_model:
            to_load.append(entry)
        elif ".lora_B." in entry.name:
            access_to(wrapped).write(entry.tensor, torch.zeros_like(entry.tensor))
    load_shares(wrapped, to_load, stored, shapes_of(stored))


def save_adapter(wrapped: peft.PeftModel, _: Method, kwargs: Arguments) -> None:
    """Stand in for PEFT's `save_pretrained`, which would write one rank's shards."""
    mesh = mesh_of(wrapped)
    roll_call(mesh, mesh.world, "save_pretrained")
    with_embeddings = kwargs.get("save_embedding_layers") is True
    to_save = _adapter_entries(wrapped, with_embeddings)
    gathered = whole_tensors(to_save, mesh, access_to(wrapped).read)
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in gathered}
    config = copy.deepcopy(wrapped.peft_config["default"])
    config.inference_mode = True
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            with drafting(kwargs["save_directory"]) as draft:
                write_safetensors(weights, draft / ADAPTER_WEIGHTS, {"format": "pt"})
                config.save_pretrained(str(draft))


def _adapter_entries(wrapped: peft.PeftModel, with_embeddings: bool = False) -> list[Entry]:
    """Return what the adapter's file holds."""
    biases = _TRAINED_BIASES.get(wrapped.peft_config["default"].bias, ())
    loaded = state_of(wrapped).stored_with_adapter
    embeddings = set()
    if with_embeddings:
        for layer in (wrapped.get_input_embeddings(), wrapped.get_output_embeddings()):
            if layer is not None:
                embeddings.update(layer.parameters())
    return [
        entry
        for entry in _entries_as_in_file(wrapped)
        if _ADAPTERS_OWN.search(entry.name)
        or entry.name.endswith(biases)
        or entry.stored_name in loaded
        or entry.tensor in embeddings
    ]


def _entries_as_in_file(wrapped: peft.PeftModel) -> list[Entry]:
    return [
        dataclasses.replace(entry, stored_name=_name_in_file(wrapped, entry.stored_name))
        for entry in entries(wrapped)
    ]


def _name_in_file(wrapped: peft.PeftModel, name: str) -> str:
    name = _NOT_IN_FILES.sub(".", name)
    # An adapter's config names the multimodal model, so its weights are named as for that one.
    origin = getattr(getattr(wrapped, "config", None), ORIGIN, None)
    if origin:
        name = _TEXT_MODEL.sub(f"base_model.model.model.{WRAPPERS[origin].decoder}.", name)
    return name
