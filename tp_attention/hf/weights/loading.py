"""Build a sharded transformers model without ever holding the whole of it."""

import copy
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN

from ...parallel.communication.agreement import agree, raise_on_all_ranks
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.files import read_json
from ...parallel.saving.whole import load_shares, some
from ...parallel.sharding.inventory import entries
from ...parallel.sharding.shards import Sharded
from ..architectures.families import check_config, is_listed
from ..architectures.multimodal import ORIGIN, WRAPPERS, text_config
from ..architectures.probe import prove_architecture
from ..compat import initialize
from ..model import shard_model
from ..modules.hosted.attention import HeadNorms
from .hub import TEXT_FILES, fetch, fetch_with_weights
from .lazy import Lazy
from .published import as_in_memory, plain_tensors, stored_tensors, take_quantisation
from .skeleton import allocate, whole_skeleton

LARGEST = {
    "num_hidden_layers": 2**10, "num_attention_heads": 2**10, "num_key_value_heads": 2**10, "head_dim": 2**16,
    "hidden_size": 2**20, "intermediate_size": 2**24, "vocab_size": 2**24,
}  # fmt: skip

if TYPE_CHECKING:

    class LoadedModel(PreTrainedModel):
        """What type checkers are told of a loaded model. Most can generate, which `PreTrainedModel` does not say."""

        def generate(
            self, inputs: torch.Tensor | None = None, *args: Any, **kwargs: Any
        ) -> Any: ...


def from_pretrained(
    name_or_folder: str | os.PathLike,
    mesh: Mesh,
    dtype: torch.dtype | str | None = None,
    sequence_parallel: bool = False,
    *,
    model_class: type | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike | None = None,
    subfolder: str = "",
    local_files_only: bool = False,
    trust_remote_code: bool | None = None,
    **config_changes: object,
) -> "LoadedModel":
    """Load this rank's slices of a safetensors checkpoint onto `mesh.device`, in eval mode. Every rank must call it.

    `dtype` defaults to the checkpoint's. `model_class`, such as `AutoModelForSequenceClassification`, defaults to
    the class that was saved. `revision` to `local_files_only` are transformers'. Other keywords change the config.
    """
    where: dict[str, Any] = {
        "subfolder": subfolder or "",
        "revision": revision,
        "token": token,
        "cache_dir": cache_dir,
        "local_files_only": local_files_only,
    }
    if "transformers_weights" in config_changes:
        raise TypeError("transformers_weights is read from config.json alone")
    with raise_on_all_ranks(mesh.cp_tp):
        folder = fetch(name_or_folder, TEXT_FILES, **where)
        config, block = _read_config(folder, config_changes)
        refuse_adapter_beside(folder)
        if trust_remote_code and getattr(config, "auto_map", None):
            raise ValueError(
                f"{name_or_folder} has code of its own, which never runs here; drop trust_remote_code"
            )
        folder = fetch_with_weights(name_or_folder, **where)
        files = stored_tensors(folder)
        stored = plain_tensors(files, config, block)
    config.name_or_path = str(name_or_folder)
    first_rows = {name: tensor[:1] for name, tensor in files.items() if tensor.get_shape()}
    agree(mesh.cp_tp, "from_pretrained", first_rows)
    head, embedding = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    if (
        getattr(config, "tie_word_embeddings", False)
        and head
        and embedding
        and _differ(head, embedding, mesh.tp)
    ):
        config.tie_word_embeddings = (
            False  # as transformers does, trust the weights over the config
        )
    if dtype in (None, "auto"):
        dtype = config.dtype or next(
            row.dtype for row in first_rows.values() if row.is_floating_point() and row.itemsize > 1
        )
    if hasattr(config, ORIGIN) and getattr(model_class, "__name__", "").endswith(
        ("Generation", "ImageTextToText")
    ):
        model_class = None  # the multimodal model's, and only its text model is loaded
    model = _admitted(config, mesh, dtype, sequence_parallel, model_class)

    prefix, stored = f"{model.base_model_prefix}.", as_in_memory(stored, model)
    found, source = entries(model), _by_stored_name(model, stored)
    new = [
        e.name
        for e in found
        if e.name.startswith(("score.", "qa_outputs.")) and e.name not in source
    ]
    if new:
        warnings.warn(f"the checkpoint has no {some(new)}, which starts untrained", stacklevel=2)
        head_module = model.get_submodule(new[0].split(".")[0])
        initialize(model, head_module)
        for parameter in head_module.parameters():
            mesh.cp_tp.broadcast(parameter.detach())
    used = {name.removeprefix(prefix) for name in source}
    if getattr(
        config, "tie_word_embeddings", False
    ):  # a model without a head has all of it in the embedding
        used.add("lm_head.weight")
    if unused := [
        name for name in stored if name not in used and not name.endswith("rotary_emb.inv_freq")
    ]:
        warnings.warn(
            f"{type(model).__name__} does not use the checkpoint's {some(unused)}", stacklevel=2
        )
    load_shares(
        model, [entry for entry in found if entry.name not in new], source, shapes_of(source)
    )
    if model.can_generate():
        model.generation_config = read_generation_config(folder, config_changes)
    return cast("LoadedModel", model.eval())


def from_config(
    config: PretrainedConfig, mesh: Mesh, dtype: torch.dtype, sequence_parallel: bool = False
) -> PreTrainedModel:
    """An untrained causal LM. Weights are drawn whole, one at a time, so a seed gives the same at every TP size."""
    model = _admitted(config, mesh, dtype, sequence_parallel, transformers.AutoModelForCausalLM)
    drawn = set()
    for module in model.modules():
        shards = module.shards if isinstance(module, Sharded) else {}
        own = {
            name: each
            for name, each in module.named_parameters(recurse=False)
            if id(each) not in drawn
        }
        drawn |= set(map(id, own.values()))
        for name, parameter in own.items():
            whole = parameter.new_full(
                shards[name].shape if name in shards else parameter.shape, name == "weight"
            )
            if whole.ndim > 1 and not name.endswith("bias") and not isinstance(module, HeadNorms):
                whole.normal_(std=getattr(config, "initializer_range", None) or 0.02)
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                whole[module.padding_idx] = 0
            parameter.data.copy_(shards[name].take(whole) if name in shards else whole)
        if own and not isinstance(module, Sharded):
            initialize(model, module)
    return model.eval()


def read_config(folder: Path, **changes: object) -> PretrainedConfig:
    """The config, from a folder or a JSON file, of the text model that loading makes. No code from the folder runs."""
    return _read_config(folder, changes)[0]


def read_generation_config(
    folder: Path, config_changes: Mapping[str, object] | None = None
) -> GenerationConfig:
    """As transformers does. It reads config.json anew, since a loaded config has dropped these settings."""
    if (path := folder / "generation_config.json").exists():
        config = GenerationConfig.from_pretrained(folder)
    else:
        config = GenerationConfig.from_model_config(
            read_json(path := folder / "config.json") | dict(config_changes or {})
        )
    ends = config.eos_token_id
    if not all(
        isinstance(token, int | float | None)
        for token in (ends if isinstance(ends, list | tuple) else [ends])
    ):
        raise ValueError(
            f"{path} has eos_token_id={ends!r}, which no token would equal; write numbers without quotes"
        )
    return config


def refuse_adapter_beside(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter beside the model, and transformers would apply it. Put the adapter's files in "
            "a folder of their own, and give that to tpa.load_adapter or --adapter if you want it"
        )


def load_weights(model: PreTrainedModel, folder: Path) -> None:
    """Fill a sharded model from a folder that transformers has saved for the same architecture."""
    source = _by_stored_name(model, as_in_memory(read_weights(folder), model))
    load_shares(model, entries(model), source, shapes_of(source))


def shapes_of(tensors: Mapping[str, Lazy]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.get_shape()) for name, tensor in tensors.items()}


def _by_stored_name(model: PreTrainedModel, in_memory: dict[str, Lazy]) -> dict[str, Lazy]:
    """Those of the tensors that the model has a place for."""
    keys = {
        entry.stored_name: entry.stored_name.removeprefix(f"{model.base_model_prefix}.")
        for entry in entries(model)
    }
    return {name: in_memory[key] for name, key in keys.items() if key in in_memory}


def read_weights(folder: Path) -> dict[str, Lazy]:
    return plain_tensors(stored_tensors(folder), *_read_config(folder, {}))


def _read_config(
    folder: Path, changes: dict[str, object]
) -> tuple[PretrainedConfig, list[int] | None]:
    """And the size of its FP8 blocks."""
    settings = read_json(folder / "config.json" if folder.is_dir() else folder)
    if (
        not isinstance(kind := settings.get("model_type"), str)
        or kind not in transformers.CONFIG_MAPPING
    ):
        raise ValueError(
            f"the architecture {kind!r} is not supported: this transformers release has no code for it"
        )
    try:
        if kind in WRAPPERS:
            check_sizes(settings.get("text_config") or {})
            text = text_config(transformers.CONFIG_MAPPING[kind].from_dict(settings))
            kind, settings = text.model_type, text.to_dict()
        check_sizes(settings | changes)
        config, unused = transformers.CONFIG_MAPPING[kind].from_dict(
            settings, return_unused_kwargs=True, **changes
        )
    except StrictDataclassError as error:
        raise ValueError(f"the config of {folder} is not valid: {error}") from None
    if unused:
        raise TypeError(
            f"{', '.join(unused)}: neither an argument of from_pretrained nor a setting of this config"
        )
    if (
        isinstance(activation := getattr(config, "hidden_act", None), str)
        and activation not in ACT2FN
    ):
        raise ValueError(
            f"the config of {folder} has hidden_act={activation!r}, which transformers does not know"
        )
    block = take_quantisation(config)
    check_config(config)
    if not is_listed(config):
        whole_skeleton(copy.deepcopy(config), None)  # refuses it before its weights are fetched
    return config, block


def _admitted(
    config: PretrainedConfig,
    mesh: Mesh,
    dtype: torch.dtype | str,
    sequence_parallel: bool,
    model_class: type | None,
) -> PreTrainedModel:
    """With memory for its weights."""
    model = whole_skeleton(config, dtype, model_class)
    prove_architecture(model, mesh, sequence_parallel)
    shard_model(model, mesh, sequence_parallel)
    allocate(model, mesh.device)
    return model


def check_sizes(settings: Mapping[str, object]) -> None:
    """Even a model without weights would take hours, or all memory, to build at an absurd size."""
    for key, most in LARGEST.items():
        if isinstance(size := settings.get(key), int | float) and not 0 < size <= most:
            raise ValueError(f"{key} must be from 1 to {most}, got {size}")


def _differ(first: Any, second: Any, group: Group) -> bool:
    """Whether two tensors in files do. The ranks take turns at their rows."""
    shape = first.get_shape()
    starts = range(0, shape[0], 1024)[group.rank :: group.size]
    pieces = [(slice(start, min(start + 1024, shape[0])), slice(0, shape[1])) for start in starts]
    return shape != second.get_shape() or any(
        group.gather_objects(any(not first[p].equal(second[p]) for p in pieces))
    )
