"""PEFT's LoRA on a sharded model. PEFT builds whole factors, and we cut the one that meets the sharded side."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from safetensors import safe_open
from torch import nn

from ...inference.sharded_cache import attentions_of
from ...optional import require
from ...parallel.communication.agreement import raise_on_all_ranks, roll_call
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.layers.linear import ColumnParallelLinear, RowParallelLinear
from ...parallel.layers.randomness import drop_by_rank
from ...parallel.layers.replicas import sum_gradients
from ...parallel.saving.files import drafting, open_safetensors, read_json, write_safetensors
from ...parallel.saving.whole import load_shares, some, whole_tensors
from ...parallel.sharding.inventory import Entry, entries
from ...parallel.sharding.model_state import access_to, mesh_of, state_of
from ...parallel.sharding.shards import Sharded, convert
from ..architectures.multimodal import ORIGIN
from ..compat import Arguments, Method, override
from ..modules.hosted.experts import Experts
from ..weights.hub import fetch
from ..weights.loading import shapes_of

if TYPE_CHECKING:
    import peft
else:
    peft = require("peft")

ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
# Any other option must keep its default, so that one which PEFT adds later is refused rather than run wrongly.
_OPTIONS = """
    r lora_alpha lora_dropout use_rslora bias target_modules exclude_modules modules_to_save layers_to_transform
    layers_pattern rank_pattern alpha_pattern init_lora_weights task_type inference_mode base_model_name_or_path
    revision auto_mapping peft_version runtime_config megatron_core qalora_group_size
"""


def get_peft_model(model: nn.Module, lora_config: peft.LoraConfig) -> peft.PeftModel:
    """`peft.get_peft_model` for a sharded model. Every rank must call it, and the result's `save_pretrained`."""
    check_options(lora_config)
    _check_targets(model, lora_config)
    _refuse_experts(model, lora_config)
    mesh = mesh_of(model)
    with _as_stored(model):
        wrapped = peft.get_peft_model(model, lora_config)
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                for factor in (*layer.lora_A.parameters(), *layer.lora_B.parameters()):
                    mesh.cp_tp.broadcast(factor.detach())
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and isinstance(layer.base_layer, Sharded):
            _shard_factors(layer, mesh)
    state_of(model).sharded_adapters = set(wrapped.peft_config)
    state_of(model).stored_with_adapter = set()
    override(wrapped, "save_pretrained", _save_pretrained)
    return wrapped.train(model.training)


def load_adapter(
    model: nn.Module, name_or_folder: str | os.PathLike, is_trainable: bool = False
) -> peft.PeftModel:
    """`PeftModel.from_pretrained` for a sharded model. Every rank must call it."""
    with raise_on_all_ranks(mesh_of(model).cp_tp):
        config, file = read_adapter(name_or_folder)
    config.inference_mode = not is_trainable
    wrapped = get_peft_model(model, config)
    fill_adapter(wrapped, file, name_or_folder)
    return wrapped


def fill_adapter(wrapped: peft.PeftModel, file: safe_open, origin: str | os.PathLike) -> None:
    """As in PEFT, weights of the base model that the file holds, such as its embeddings, replace the model's."""
    stored = {_stored_name(wrapped, key): file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    places = {entry.stored_name for entry in _renamed(wrapped, entries(wrapped))}
    if unexpected := sorted(stored.keys() - places):
        raise ValueError(
            f"{origin} is an adapter for another model: this one has no {some(unexpected)}"
        )
    state_of(wrapped).stored_with_adapter = set(stored)
    load_shares(wrapped, _adapter_entries(wrapped), stored, shapes_of(stored))


def read_adapter(name_or_folder: str | os.PathLike) -> tuple[peft.LoraConfig, safe_open]:
    """The config and the open weights of an adapter that we can shard."""
    folder = fetch(name_or_folder, ADAPTER_FILES)
    if missing := [name for name in ADAPTER_FILES if not (folder / name).exists()]:
        raise FileNotFoundError(
            f"{name_or_folder} is no adapter in safetensors: it has no {missing[0]}"
        )
    settings = read_json(
        path := folder / ADAPTER_FILES[0]
    )  # PEFT's errors name neither the file nor the setting
    try:
        if (kind := settings.get("peft_type")) != "LORA":
            raise ValueError(f"only LoraConfig can be sharded, and peft_type is {kind!r}")
        check_types(settings)
        check_options(config := peft.PeftConfig.from_pretrained(str(folder)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return config, open_safetensors(folder / ADAPTER_FILES[1])


def check_types(settings: Mapping[str, Any]) -> None:
    """For `LoraConfig`'s arguments as a file gives them. PEFT takes any text for true."""
    for field in dataclasses.fields(peft.LoraConfig):
        value = settings.get(field.name, field.default)
        if field.type in (bool, "bool") and value not in (True, False, None):
            raise ValueError(f"{field.name} must be true or false, got {value!r}")
        kinds = (int,) if field.name == "r" else (int, float)
        if type(field.default) in (int, float) and not (
            type(value) in kinds and 0 <= value <= 2**16
        ):
            raise ValueError(f"{field.name} must be a number from 0 to {2**16}, got {value!r}")


def check_options(config: peft.LoraConfig) -> None:
    if type(config) is not peft.LoraConfig:
        raise ValueError(f"only LoraConfig can be sharded, not {type(config).__name__}")
    plain = peft.LoraConfig()
    for field in dataclasses.fields(config):
        if field.name not in _OPTIONS.split() and (getattr(config, field.name) or None) != (
            getattr(plain, field.name) or None
        ):
            raise ValueError(
                f"LoRA's option {field.name} cannot be sharded; leave it at its default"
            )
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} cannot be sharded; use True or 'gaussian'"
        )


def usual_targets(model: nn.Module) -> str | list[str]:
    """All linear layers; beside experts, which PEFT would count among them, the attention's."""
    if not _has_experts(model):
        return "all-linear"
    children = (each for attention in attentions_of(model) for each in attention.named_children())
    stored_as = attentions_of(model)[0].stored_as
    return sorted(
        {stored_as.get(name, name) for name, child in children if isinstance(child, nn.Linear)}
    )


def _has_experts(model: nn.Module) -> bool:
    return any(isinstance(module, Experts) for module in model.modules())


def _refuse_experts(model: nn.Module, config: peft.LoraConfig) -> None:
    """PEFT takes some names of modules for the experts' 3-D parameters."""
    if _has_experts(model) and config.target_modules:
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        convert_peft_config_for_transformers(config := copy.deepcopy(config), model, None)
        if config.target_parameters:
            raise ValueError(
                f"target_modules reaches {min(config.target_parameters)}, but LoRA on experts and routers cannot be "
                f"sharded; name the attention's projections, {usual_targets(model)}"
            )


def _check_targets(model: nn.Module, config: peft.LoraConfig) -> None:
    if getattr(model, "peft_config", None):
        raise ValueError("this model has an adapter already; call merge_and_unload or unload first")
    for name, module in model.named_modules():
        is_sharded = any(isinstance(part, Sharded) for part in module.modules())
        by_vocabulary = is_sharded and (
            isinstance(module, nn.Embedding) or name.endswith("lm_head")
        )
        if is_sharded and not by_vocabulary and name.endswith(tuple(config.modules_to_save or ())):
            raise ValueError(
                f"modules_to_save names {name}, which is sharded; only the embedding, lm_head and replicated modules "
                "can be copied"
            )
        if (
            by_vocabulary
            and config.target_modules
            and peft.tuners.tuners_utils.check_target_module_exists(config, name)
        ):
            raise ValueError(
                f"target_modules names {name}; LoRA can be sharded on attention and MLP projections only, but "
                "modules_to_save can train it whole"
            )


@contextmanager
def _as_stored(model: nn.Module) -> Iterator[None]:
    """Show PEFT the fused projections of a checkpoint, so that the adapter fits the unsharded model too.

    The parts of a fused projection then share its A and split its B.
    """
    swaps = []
    for block in [
        module for module in model.modules() if isinstance(module, Block) and module.stored_as
    ]:
        (fused,) = set(block.stored_as.values())
        parts = {name: getattr(block, name) for name in block.stored_as}
        for name in parts:
            delattr(block, name)
        first = next(iter(parts.values()))
        stand_in = nn.Linear(
            first.in_features, sum(p.out_features for p in parts.values()), False, device="meta"
        )
        stand_in.weight = nn.Parameter(first.weight.new_empty(0))
        block._modules[fused] = stand_in
        swaps.append((block, fused, parts))
    try:
        yield
        for _, _, parts in swaps:
            for part in parts.values():
                part.requires_grad_(False)
    finally:
        for block, fused, parts in swaps:
            whole = block._modules.pop(fused)
            adapted = parts if type(whole) is nn.Linear else _split_adapter(whole, parts)
            block._modules = adapted | block._modules


def _split_adapter(
    whole: peft.tuners.lora.LoraLayer, parts: dict[str, nn.Linear]
) -> dict[str, nn.Module]:
    layers, weight = {}, whole.lora_B["default"].weight
    for (name, base), rows in zip(
        parts.items(), weight.split([p.out_features for p in parts.values()]), strict=True
    ):
        layer = layers[name] = copy.deepcopy(whole)
        layer.base_layer, layer.lora_A = base, whole.lora_A
        layer.out_features = layer.lora_B["default"].out_features = base.out_features
        layer.lora_B["default"].weight = nn.Parameter(rows.detach().clone(), weight.requires_grad)
    return layers


def _shard_factors(layer: peft.tuners.lora.LoraLayer, mesh: Mesh) -> None:
    base, a, b = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    is_row = isinstance(base, RowParallelLinear)
    cut, replicated = (
        (convert(a, RowParallelLinear), b) if is_row else (convert(b, ColumnParallelLinear), a)
    )
    cut.shard(mesh, base.shards["weight"].slices)
    cut.in_block, cut.sequence_parallel = base.in_block, base.sequence_parallel
    if isinstance(cut, ColumnParallelLinear):
        cut.gather_output = base.gather_output
    if (
        base.in_block or base.sequence_parallel
    ):  # it sees this rank's share of the sum, or of the tokens
        sum_gradients(replicated, mesh)
    dropout = layer.lora_dropout["default"]
    if isinstance(dropout, nn.Dropout) and (is_row or base.sequence_parallel):
        drop_by_rank(dropout, mesh.tp)


def _adapter_entries(wrapped: Any, with_embeddings: bool = False) -> list[Entry]:
    """What an adapter's file holds, under the names that it has there."""
    biases = {"all": ("bias",), "lora_only": ("base_layer.bias",)}.get(
        wrapped.peft_config["default"].bias, ()
    )
    layers = (
        [wrapped.get_input_embeddings(), wrapped.get_output_embeddings()] if with_embeddings else []
    )
    embeddings = {id(x) for layer in layers if layer is not None for x in layer.parameters()}
    return [
        entry
        for entry in _renamed(wrapped, entries(wrapped))
        if re.search(r"\.(lora_[AB]|modules_to_save)\.", entry.name)
        or entry.name.endswith(biases)
        or entry.stored_name in state_of(wrapped).stored_with_adapter
        or id(entry.tensor) in embeddings
    ]


def _renamed(wrapped: peft.PeftModel, found: list[Entry]) -> list[Entry]:
    return [
        dataclasses.replace(entry, stored_name=_stored_name(wrapped, entry.stored_name))
        for entry in found
    ]


def _stored_name(wrapped: peft.PeftModel, name: str) -> str:
    """An adapter for the text model of a multimodal one is stored as for that one, whose name its config has."""
    name = re.sub(r"(\.modules_to_save|\.default)+\.", ".", name)
    if hasattr(getattr(wrapped, "config", None), ORIGIN):
        name = re.sub(
            r"^(base_model\.model\.)(model\.language_model|language_model\.model|model)\.",
            r"\1model.language_model.",
            name,
        )
    return name


def _save_pretrained(wrapped: peft.PeftModel, _: Method, kwargs: Arguments) -> None:
    """PEFT's own would write one rank's shards, and would drop the factors of fused projections."""
    mesh, config = mesh_of(wrapped), copy.deepcopy(wrapped.peft_config["default"])
    roll_call(mesh, mesh.world, "save_pretrained")
    found = _adapter_entries(wrapped, with_embeddings=kwargs.get("save_embedding_layers") is True)
    gathered = whole_tensors(found, mesh, access_to(wrapped).read)
    state = {name: tensor.to("cpu", copy=True) for name, tensor in gathered}
    config.inference_mode = True
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            with drafting(kwargs["save_directory"]) as draft:
                write_safetensors(state, draft / ADAPTER_FILES[1], {"format": "pt"})
                config.save_pretrained(str(draft))
