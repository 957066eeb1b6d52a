"""Build a sharded transformers model without ever holding the whole of it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.communication.agreement import agree, raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.whole import load_shares
from ...parallel.sharding.inventory import entries
from ...parallel.sharding.shards import Sharded
from ...plans.norms import PerHeadNorm
from ..architectures.checks import is_llama_like
from ..architectures.multimodal import WRAPPERS
from ..compat import initialize
from ..routes import shard_transformers_model
from .configs import read_config_and_fp8_block, read_generation_config
from .fitting import set_up_like_transformers, start_untrained, untie_what_differs, warn_of_unused
from .hub import TEXT_FILES, fetch, fetch_with_weights
from .lazy import Lazy
from .published import as_in_memory, plain_tensors, stored_tensors
from .skeleton import allocate, whole_skeleton

if TYPE_CHECKING:

    class LoadedModel(PreTrainedModel):
        """What type checkers are told. Most models can generate, which their base does not say."""

        def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any: ...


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
    """Load only this rank's slices of a safetensors checkpoint. Every rank must call it.

    Args:
        name_or_folder: A model's name on the hub, or a folder that `save_pretrained` has written.
        mesh: The mesh from `tpa.init`.
        dtype: The dtype of the weights. The default is the checkpoint's.
        sequence_parallel: Whether each rank keeps only a part of the tokens between the blocks.
        model_class: A class such as `AutoModelForSequenceClassification`. The default is the class
            that was saved. With `AutoModelForCausalLM`, only the text model of a multimodal
            checkpoint is loaded.
        revision: The branch, tag or commit on the hub.
        token: The access token for the hub.
        cache_dir: Where downloads are kept.
        subfolder: The folder inside the repository that holds the model.
        local_files_only: Whether to do without the network.
        trust_remote_code: Code from a model's folder never runs, so True is refused if it has any.
        **config_changes: Settings of the config to change.

    Returns:
        The sharded model, on `mesh.device` and in evaluation mode.

    Raises:
        ValueError: If the architecture cannot be sharded exactly, or the files do not fit it.
        FileNotFoundError: If there is no such model, or it has no weights in safetensors.
    """
    if "transformers_weights" in config_changes:
        raise TypeError("transformers_weights is read from config.json alone")
    hub_options: dict[str, Any] = {
        "subfolder": subfolder or "",
        "revision": revision,
        "token": token,
        "cache_dir": cache_dir,
        "local_files_only": local_files_only,
    }
    with raise_on_all_ranks(mesh.cp_tp):
        folder = fetch(name_or_folder, TEXT_FILES, **hub_options)
        config, fp8_block = read_config_and_fp8_block(
            folder, config_changes, _wants_text_model(model_class)
        )
        refuse_adapter_beside(folder)
        if trust_remote_code and getattr(config, "auto_map", None):
            raise ValueError(
                f"{name_or_folder} has code of its own, which never runs here; "
                "drop trust_remote_code"
            )
        folder = fetch_with_weights(name_or_folder, **hub_options)
        in_files = stored_tensors(folder)
        weights = plain_tensors(in_files, config, fp8_block)
    config.name_or_path = str(name_or_folder)
    first_rows = {name: tensor[:1] for name, tensor in in_files.items() if tensor.get_shape()}
    agree(mesh.cp_tp, "from_pretrained", first_rows)

    if dtype in (None, "auto"):
        dtype = config.dtype or _stored_dtype(first_rows)
    model = whole_skeleton(config, dtype, model_class)
    source = as_in_memory(weights, model)
    has_our_attention = is_llama_like(model)
    if untie_what_differs(model, source, mesh.tp) and has_our_attention:
        model.config.tie_word_embeddings = False
    if not has_our_attention:
        set_up_like_transformers(model)
    warn_of_unused(model, source)
    untrained = start_untrained(model, source, mesh.cp_tp)

    _shard_and_allocate(model, mesh, sequence_parallel)
    to_load = [entry for entry in entries(model) if entry.stored_name not in untrained]
    load_shares(model, to_load, source, shapes_of(source))
    if model.can_generate():
        model.generation_config = read_generation_config(folder, config_changes)
    return cast("LoadedModel", model.eval())


def from_config(
    config: PretrainedConfig, mesh: Mesh, dtype: torch.dtype, sequence_parallel: bool = False
) -> PreTrainedModel:
    """Return an untrained causal language model. Every rank must call it.

    The weights are drawn whole, one at a time, so a seed gives the same ones at every TP size.
    """
    model = whole_skeleton(config, dtype, transformers.AutoModelForCausalLM)
    _shard_and_allocate(model, mesh, sequence_parallel)
    spread = getattr(config, "initializer_range", None) or 0.02
    drawn = set()  # a tied weight is drawn once
    for module in model.modules():
        has_drawn = False
        for name, parameter in module.named_parameters(recurse=False):
            if parameter not in drawn:
                _draw(module, name, parameter, spread)
                drawn.add(parameter)
                has_drawn = True
        if has_drawn and not isinstance(module, Sharded):
            initialize(model, module)
    return model.eval()


def load_weights(model: PreTrainedModel, folder: Path) -> None:
    """Fill a sharded model from a folder that transformers has saved for the same architecture."""
    text_only = model.config.model_type not in WRAPPERS
    source = as_in_memory(read_weights(folder, text_only), model)
    load_shares(model, entries(model), source, shapes_of(source))


def read_weights(folder: Path, text_only: bool = True) -> dict[str, Lazy]:
    """Return the dequantised weights, unread and under the checkpoint's names."""
    in_files = stored_tensors(folder)
    config, fp8_block = read_config_and_fp8_block(folder, {}, text_only)
    return plain_tensors(in_files, config, fp8_block)


def refuse_adapter_beside(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter beside the model, and transformers would apply it. Put the "
            "adapter's files in a folder of their own, and give that to tpa.load_adapter or "
            "--adapter if you want it"
        )


def shapes_of(tensors: Mapping[str, Lazy]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.get_shape()) for name, tensor in tensors.items()}


def _stored_dtype(first_rows: Mapping[str, Tensor]) -> torch.dtype:
    """Return the dtype of the first weight that is not quantised."""
    rows = first_rows.values()
    return next(row.dtype for row in rows if row.is_floating_point() and row.itemsize > 1)


def _wants_text_model(model_class: type | None) -> bool:
    """Whether the class asks for only the text model, should the checkpoint be a multimodal one."""
    if model_class is None:
        return False
    config_class = getattr(model_class, "config_class", None)
    if getattr(config_class, "model_type", None) in WRAPPERS:
        return False
    return not model_class.__name__.endswith(("ImageTextToText", "MultimodalLM"))


def _shard_and_allocate(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    shard_transformers_model(model, mesh, sequence_parallel)
    allocate(model, mesh.device)


def _draw(module: nn.Module, name: str, parameter: nn.Parameter, spread: float) -> None:
    """Give a matrix normal values, a norm's weight ones, and anything else zeros."""
    shard = module.shards.get(name) if isinstance(module, Sharded) else None
    whole = parameter.new_zeros(parameter.shape if shard is None else shard.shape)
    is_matrix = whole.ndim > 1 and not name.endswith("bias") and not isinstance(module, PerHeadNorm)
    if is_matrix:
        whole.normal_(std=spread)
    elif name == "weight":
        whole.fill_(1)
    if isinstance(module, nn.Embedding) and module.padding_idx is not None:
        whole[module.padding_idx] = 0
    parameter.data.copy_(whole if shard is None else shard.take(whole))
