"""Differences between transformers' releases, and every private part of it that we touch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, StoppingCriteriaList
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations import deepspeed as deepspeed_integration

Arguments = dict[str, Any]
Method = Callable[..., Any]

# The keyword under which a model takes its cache: `past_key_values` in 5.17, `cache` in 5.27.
_parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _parameters else "past_key_values"


def override(
    model: nn.Module, name: str, function: Callable[[Any, Method, Arguments], object]
) -> None:
    """Replace a method on one model. `function(model, original, arguments)` gets all arguments by keyword."""
    setattr(model, name, _Override(model, name, function))


class _Override:
    """It keeps the method's signature, which transformers inspects, and unlike a bound method it survives a pickle."""

    def __init__(
        self, model: nn.Module, name: str, function: Callable[[Any, Method, Arguments], object]
    ) -> None:
        self.__self__, self.__name__, self.function = model, name, function
        self.positional = list(self.__signature__.parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(
            MethodType(getattr(type(self.__self__), self.__name__), self.__self__)
        )

    @property
    def __func__(self) -> Method:
        """For accelerate, which wraps a method's function and binds it again."""
        function = partial(_Override._call, self)
        vars(function)["__signature__"] = inspect.signature(
            getattr(type(self.__self__), self.__name__)
        )
        return function

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(self.__self__, *args, **kwargs)

    def _call(self, model: nn.Module, /, *args: object, **kwargs: object) -> object:
        kwargs.update(zip(self.positional, args, strict=False))
        for spelling in ("cache", "past_key_values"):
            if spelling in kwargs:
                kwargs[CACHE] = kwargs.pop(spelling)
        return self.function(model, MethodType(getattr(type(model), self.__name__), model), kwargs)


def adapt_generation_internals(
    model: PreTrainedModel,
    wrap_stopping_criteria: Callable[[PreTrainedModel, StoppingCriteriaList], StoppingCriteriaList],
    most_candidates: Callable[[PreTrainedModel], int | None],
) -> None:
    """`most_candidates` gives the length at which the guesses of assisted decoding must end."""
    override(model, "_get_stopping_criteria", partial(_stopping_criteria, wrap_stopping_criteria))
    override(model, "_get_candidate_generator", partial(_candidate_generator, most_candidates))
    # Static caches then take their head count from their first update, not from the config.
    override(model, "_get_static_cache_init_shape", _nothing)
    # Compiling would break at every layer, where a foreign cache's length is read.
    override(model, "_valid_auto_compile_criteria", _nothing)
    # For a static cache `generate` would turn the padding mask into a query × key one.
    model.create_masks_for_generate = _same_mask


def with_parts(model: PreTrainedModel, /, **parts: object) -> Method:
    """The `forward` of the model's class, on a copy of the model in which these stand for its submodules."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), **parts)
    return partial(type(model).forward, stand_in)


@contextmanager
def without_zero_init() -> Iterator[None]:
    """Once TrainingArguments names ZeRO-3, transformers would cut each new model over all ranks as it is built."""
    with mock.patch.object(
        deepspeed_integration, "_hf_deepspeed_config_weak_ref", None, create=True
    ):
        yield


def ready_mask() -> Tensor:
    """A 4-D mask, which transformers passes on in place of building one. It hides nothing, and no layer reads it."""
    return torch.ones(1, 1, 1, 1, dtype=torch.bool, device="cpu")


def remove_output_hooks(decoder: PreTrainedModel) -> None:
    """One call with `output_hidden_states=True` leaves these for good. transformers adds them again when needed."""
    if (
        getattr(decoder, "_output_capturing_hooks_installed", False)
        and not torch.compiler.is_compiling()
    ):
        for module in decoder.modules():
            for key, hook in list(module._forward_hooks.items()):
                if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
                    del module._forward_hooks[key]
        decoder._output_capturing_hooks_installed = False


def enable_recomputation(model: PreTrainedModel, offload: bool = False) -> None:
    """Activation checkpointing, whose switch 5.27 renames."""
    enable = (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )
    enable(
        {"use_reentrant": False}, offload=offload and model.device.type != "cpu"
    )  # there it fails to pin them


def initialize(model: PreTrainedModel, module: nn.Module) -> None:
    """Give one unsharded module of `model` the weights of an untrained model."""
    model._init_weights(module)


def conversions(
    model: PreTrainedModel, names: Mapping[str, object]
) -> Callable[[str], tuple[str, Any, str]]:
    """From a checkpoint's name to the one among `names`; and if the tensor is converted, by what and as which input."""
    known = get_model_conversion_mapping(model)
    converters = [each for each in known if isinstance(each, WeightConverter)]
    renamings = [each for each in known if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def convert(name: str) -> tuple[str, Any, str]:
        target, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, names
        )
        if name in names and target not in names:
            return name, None, ""
        return target, by_pattern.get(pattern), pattern

    return convert


def as_published(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names of the architecture's first checkpoints, which other libraries read: experts one by one, say."""
    if any(len(each.target_patterns) > 1 for each in get_model_conversion_mapping(model)):
        return tensors  # those to be joined may lie in other files
    converted: dict[str, Any] = revert_weight_conversion(model, tensors)
    kept = set(map(id, tensors.values()))  # the others may be views, which safetensors refuses
    return {name: x if id(x) in kept else x.contiguous().clone() for name, x in converted.items()}


def _stopping_criteria(
    wrap: Method, model: PreTrainedModel, original: Method, kwargs: Arguments
) -> object:
    return wrap(model, original(**kwargs))


def _candidate_generator(
    most_candidates: Method, model: PreTrainedModel, original: Method, kwargs: Arguments
) -> object:
    generator, limit = original(**kwargs), most_candidates(model)
    guess = generator.get_candidates

    def guess_within_limit(
        input_ids: Tensor, *args: object, **options: object
    ) -> tuple[Tensor, Tensor | None]:
        ids, logits = guess(input_ids, *args, **options)
        count = max(0, limit - input_ids.shape[1])
        return ids[:, : input_ids.shape[1] + count], logits[
            :, :count
        ] if logits is not None and count else None

    if limit is not None:
        generator.get_candidates = guess_within_limit
    return generator


def _nothing(*_: object) -> None:
    return None


def _same_mask(attention_mask: Tensor | None, **_: object) -> Tensor | None:
    return attention_mask
