"""Which of PEFT's LoRA settings and targets can be sharded."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel

from ...inference.sharded_cache import attentions_of
from ...optional import require
from ...parallel.layers.linear import VocabParallelEmbedding
from ...parallel.sharding.shards import Sharded
from ...plans.in_place.hosts import Host
from ...plans.in_place.projections import VocabularyHead
from ..modules.hosted.experts import Experts

if TYPE_CHECKING:
    import peft
else:
    peft = require("peft")

# Any other option must keep its default, so one that PEFT adds later is refused, not run wrongly.
_KNOWN_OPTIONS = (
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
)
_LARGEST_NUMBER = 2**16


def check_types(settings: Mapping[str, object]) -> None:
    """Check `LoraConfig`'s arguments as a file gives them. PEFT would take any text for true."""
    for field in dataclasses.fields(peft.LoraConfig):
        value = settings.get(field.name, field.default)
        if field.type in (bool, "bool") and value not in (True, False, None):
            raise ValueError(f"{field.name} must be true or false, got {value!r}")
        if type(field.default) in (int, float) and not _is_number(value, field.name == "r"):
            raise ValueError(
                f"{field.name} must be a number from 0 to {_LARGEST_NUMBER}, got {value!r}"
            )


def check_options(config: peft.LoraConfig) -> None:
    """Raise a ValueError for an option that we cannot shard."""
    if type(config) is not peft.LoraConfig:
        raise ValueError(f"only LoraConfig can be sharded, not {type(config).__name__}")
    defaults = peft.LoraConfig()
    for field in dataclasses.fields(config):
        # An empty value and None both mean that an option is off.
        value = getattr(config, field.name) or None
        default = getattr(defaults, field.name) or None
        if field.name not in _KNOWN_OPTIONS and value != default:
            raise ValueError(
                f"LoRA's option {field.name} cannot be sharded; leave it at its default"
            )
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} cannot be sharded; "
            "use True or 'gaussian'"
        )


def check_targets(model: nn.Module, config: peft.LoraConfig) -> None:
    """Raise a ValueError if the config reaches a module on which an adapter cannot be sharded."""
    if getattr(model, "peft_config", None):
        raise ValueError("this model has an adapter already; call merge_and_unload or unload first")
    for name, module in model.named_modules():
        if not any(isinstance(part, Sharded) for part in module.modules()):
            continue
        is_vocabulary = isinstance(module, VocabParallelEmbedding | VocabularyHead)
        is_table_or_shared = isinstance(module, Host) and isinstance(
            module, nn.Embedding | nn.Linear
        )
        is_convolution = isinstance(module, nn.Conv1d)
        if is_vocabulary or is_table_or_shared or is_convolution or name.endswith("lm_head"):
            if _is_target(model, name, config):
                raise ValueError(
                    f"target_modules names {name}; LoRA can be sharded on attention and MLP "
                    "projections only, but modules_to_save can train it whole"
                )
        elif name.endswith(tuple(config.modules_to_save or ())):
            raise ValueError(
                f"modules_to_save names {name}, which is sharded; only the embedding, lm_head and "
                "replicated modules can be copied"
            )
    if config.target_modules and _has_experts(model):
        _refuse_experts(model, config)


def usual_targets(model: nn.Module) -> str | list[str]:
    """Return all linear layers, or only the attention's where PEFT would count experts too."""
    if not _has_experts(model):
        return "all-linear"
    names = set()
    for attention in attentions_of(model):
        for name, child in attention.named_children():
            if isinstance(child, nn.Linear):
                names.add(attention.stored_as.get(name, name))
    return sorted(names)


def _is_number(value: object, must_be_whole: bool) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if must_be_whole and isinstance(value, float):
        return False
    return 0 <= value <= _LARGEST_NUMBER


def _is_target(model: nn.Module, name: str, config: peft.LoraConfig) -> bool:
    if not config.target_modules:
        return False
    if config.target_modules == "all-linear":  # PEFT leaves out the head of a transformers model
        module = model.get_submodule(name)
        head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
        return isinstance(module, nn.Linear) and module is not head
    return bool(peft.tuners.tuners_utils.check_target_module_exists(config, name))


def _has_experts(model: nn.Module) -> bool:
    return any(isinstance(module, Experts) for module in model.modules())


def _refuse_experts(model: nn.Module, config: peft.LoraConfig) -> None:
    """PEFT takes some names of modules to mean the experts' 3-D parameters, so ask it."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    converted = copy.deepcopy(config)
    convert_peft_config_for_transformers(converted, model, None)
    if converted.target_parameters:
        raise ValueError(
            f"target_modules reaches {min(converted.target_parameters)}, but LoRA on experts and "
            f"routers cannot be sharded; name the attention's projections, {usual_targets(model)}"
        )
