"""Build a sharded transformers model without ever holding the whole of it."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ..parallel.agreement import agree, together
from ..parallel.block import Block
from ..parallel.group import Group
from ..parallel.inventory import entries
from ..parallel.mesh import Mesh
from ..parallel.saving.files import open_safetensors, read_json
from ..parallel.saving.whole import load_shares, some
from ..parallel.shards import Sharded
from .compat import initialize, without_zero_init
from .families import family_of
from .hub import TEXT_FILES, WEIGHT_FILES, fetch
from .model import shard_model

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
LARGEST = {
    "num_hidden_layers": 2**10, "num_attention_heads": 2**10, "num_key_value_heads": 2**10, "head_dim": 2**16,
    "hidden_size": 2**20, "intermediate_size": 2**24, "vocab_size": 2**24,
}  # fmt: skip

if TYPE_CHECKING:

    class LoadedModel(PreTrainedModel):
        """What type checkers are told of a loaded model. Most can generate, which `PreTrainedModel` does not say."""

        def generate(self, inputs: torch.Tensor | None = None, *args: Any, **kwargs: Any) -> Any: ...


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
    get = partial(
        fetch, name_or_folder, subfolder=subfolder or "",
        revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only,
    )  # fmt: skip
    with together(mesh.tp):
        config = read_config(get(TEXT_FILES), **config_changes)
        if trust_remote_code and getattr(config, "auto_map", None):
            raise ValueError(f"{name_or_folder} has code of its own, which never runs here; drop trust_remote_code")
        folder = get(WEIGHT_FILES)
        stored = stored_tensors(folder)
    config.name_or_path = str(name_or_folder)
    first_rows = {name: tensor[:1] for name, tensor in stored.items() if tensor.get_shape()}
    agree(mesh.tp, "from_pretrained", first_rows)
    head, embedding = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    if config.tie_word_embeddings and head and embedding and _differ(head, embedding, mesh.tp):
        config.tie_word_embeddings = False  # as transformers does, trust the weights over the config
    if dtype in (None, "auto"):
        dtype = config.dtype or next(row.dtype for row in first_rows.values() if row.is_floating_point())
    model = skeleton(config, mesh, dtype, sequence_parallel, model_class)
    _allocate(model, mesh.device)

    # A base model and a model with a head differ by a prefix, and either loads from the other's checkpoint.
    prefix = f"{model.base_model_prefix}."
    stored = {name.removeprefix("model.").removeprefix(prefix): tensor for name, tensor in stored.items()}
    found = entries(model)
    source = {e.stored_name: stored[key] for e in found if (key := e.stored_name.removeprefix(prefix)) in stored}
    new = [e.name for e in found if e.name.startswith(("score.", "qa_outputs.")) and e.name not in source]
    if new:
        warnings.warn(f"the checkpoint has no {some(new)}, which starts untrained", stacklevel=2)
        head_module = model.get_submodule(new[0].split(".")[0])
        initialize(model, head_module)
        for parameter in head_module.parameters():
            mesh.tp.broadcast(parameter.detach())
    used = {name.removeprefix(prefix) for name in source}
    if config.tie_word_embeddings:  # a model without a head has all of it in the embedding
        used.add("lm_head.weight")
    if unused := [name for name in stored if name not in used and not name.endswith("rotary_emb.inv_freq")]:
        warnings.warn(f"{type(model).__name__} does not use the checkpoint's {some(unused)}", stacklevel=2)
    if (folder / "adapter_config.json").exists():
        warnings.warn(f"the adapter in {name_or_folder} is not applied; tpa.load_adapter does that", stacklevel=2)
    shapes = {name: tuple(tensor.get_shape()) for name, tensor in source.items()}
    load_shares(model, [entry for entry in found if entry.name not in new], source, shapes)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return cast("LoadedModel", model.eval())


def from_config(
    config: PretrainedConfig, mesh: Mesh, dtype: torch.dtype, sequence_parallel: bool = False
) -> PreTrainedModel:
    """An untrained causal LM. Weights are drawn whole, one at a time, so a seed gives the same at every TP size."""
    model = skeleton(config, mesh, dtype, sequence_parallel, transformers.AutoModelForCausalLM)
    _allocate(model, mesh.device)
    drawn = set()
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is None or id(weight) in drawn:
            continue
        drawn.add(id(weight))
        if not isinstance(module, Sharded):
            initialize(model, module)
            continue
        for name, parameter in module.named_parameters():
            whole = parameter.new_full(
                module.shards[name].shape if name in module.shards else parameter.shape, name == "weight"
            )
            if whole.ndim == 2:
                whole.normal_(std=config.initializer_range)
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                whole[module.padding_idx] = 0
            parameter.data.copy_(whole[module.shards[name].index] if name in module.shards else whole)
    return model.eval()


def skeleton(
    config: PretrainedConfig,
    mesh: Mesh,
    dtype: torch.dtype | str | None,
    sequence_parallel: bool = False,
    model_class: Any = None,
) -> PreTrainedModel:
    """The sharded model on the meta device: all shapes and no memory."""
    if model_class is None:
        saved = (config.architectures or [""])[0]
        model_class = getattr(transformers, saved, transformers.AutoModelForCausalLM)
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"), without_zero_init():
        model = build(config, dtype=dtype)
    shard_model(model, mesh, sequence_parallel)
    return model


def read_config(folder: Path, **changes: object) -> PretrainedConfig:
    """The config, from a folder or a JSON file, of a model that we can shard. No code from the folder runs."""
    path = folder / "config.json" if folder.is_dir() else folder
    settings = read_json(path)
    check_sizes(settings | changes)
    family_of(transformers.PretrainedConfig(model_type=settings.get("model_type")))
    try:
        kind = transformers.CONFIG_MAPPING[settings["model_type"]]
        config, unused = kind.from_dict(settings, return_unused_kwargs=True, **changes)
    except StrictDataclassError as error:
        raise ValueError(f"the config of {folder} is not valid: {error}") from None
    if unused:
        raise TypeError(f"{', '.join(unused)}: neither an argument of from_pretrained nor a setting of this config")
    family_of(config)
    return config


def check_sizes(settings: Mapping[str, object]) -> None:
    """Even a model without weights would take hours, or all memory, to build at an absurd size."""
    for key, most in LARGEST.items():
        if isinstance(size := settings.get(key), int | float) and not 0 < size <= most:
            raise ValueError(f"{key} must be from 1 to {most}, got {size}")


def stored_tensors(folder: Path) -> dict[str, Any]:
    """Every tensor of a checkpoint as a lazy slice, by name."""
    if (folder / WEIGHTS).exists():
        names = [WEIGHTS]
    elif (folder / WEIGHTS_INDEX).exists():
        names = sorted(set(read_json(folder / WEIGHTS_INDEX)["weight_map"].values()))
    else:
        raise FileNotFoundError(f"{folder} has no {WEIGHTS} and no {WEIGHTS_INDEX}; only safetensors are read")
    files = [open_safetensors(folder / name) for name in names]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def _differ(first: Any, second: Any, group: Group) -> bool:
    """Whether two tensors in files do. The ranks take turns at their rows."""
    shape = first.get_shape()
    pieces = [slice(start, min(start + 1024, shape[0])) for start in range(0, shape[0], 1024)][group.rank :: group.size]
    return shape != second.get_shape() or any(group.gather_objects(any(not first[p].equal(second[p]) for p in pieces)))


def _allocate(model: nn.Module, device: torch.device) -> None:
    if buffers := [name for name, _ in model.named_buffers()]:
        raise ValueError(f"this model has buffers ({some(buffers)}); load it whole and call tpa.parallelize")
    for module in model.modules():
        if isinstance(module, Block):  # block by block, so that packing never doubles more than one
            _fill(module, device)
            module.pack()
    _fill(model, device)


def _fill(module: nn.Module, device: torch.device) -> None:
    for parameter in module.parameters():
        if parameter.is_meta:  # swapping in place keeps ties
            real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)
