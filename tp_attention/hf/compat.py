"""Differences between transformers' releases, and every private part of it that we touch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations import deepspeed as deepspeed_integration
from transformers.utils import ModelOutput

from ..optional import require_names
from ..parallel.layers.watchers import remove_output_hooks_from

Arguments = dict[str, Any]  # of a call, all by keyword
Method = Callable[..., Any]
HFModule = Any  # one of transformers' own modules, whose class differs by architecture
# Takes the model, the method that it replaces, and the arguments.
Replacement = Callable[[Any, Method, Arguments], object]

# The keyword under which a model takes its cache is `past_key_values` in 5.17 and `cache` in 5.27.
_SPELLINGS_OF_CACHE = ("cache", "past_key_values")
_SIGNATURE = inspect.signature(GenerationMixin.prepare_inputs_for_generation)
CACHE = "cache" if "cache" in _SIGNATURE.parameters else "past_key_values"


def override(model: nn.Module, name: str, replacement: Replacement) -> None:
    """Replace a method on one model, and leave its class as it is."""
    require_names(type(model), name)
    setattr(model, name, _Override(model, name, replacement))


class _Override:
    """Acts as a bound method.

    It has the signature of the method that it replaces, because transformers inspects that. Unlike
    a real bound method, it survives a pickle of the model.
    """

    def __init__(self, model: nn.Module, name: str, replacement: Replacement) -> None:
        self.__self__ = model
        self.__name__ = name
        self.replacement = replacement
        self.parameter_names = list(self.__signature__.parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original(self.__self__))

    @property
    def __func__(self) -> Method:
        """The unbound function, which Accelerate wraps and then binds again."""
        function = partial(_Override._call, self)
        unbound = getattr(type(self.__self__), self.__name__)
        vars(function)["__signature__"] = inspect.signature(unbound)
        return function

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(self.__self__, *args, **kwargs)

    def _call(self, model: nn.Module, /, *args: object, **kwargs: object) -> object:
        kwargs.update(zip(self.parameter_names, args, strict=False))
        for spelling in _SPELLINGS_OF_CACHE:
            if spelling in kwargs:
                kwargs[CACHE] = kwargs.pop(spelling)
        return self.replacement(model, self._original(model), kwargs)

    def _original(self, model: nn.Module) -> Method:
        return MethodType(getattr(type(model), self.__name__), model)


class OwnLoop:
    """A `custom_generate` that gets the tokenizer and the streamer, like `generate`'s own."""


class Decoding:
    """The passes of one call of `generate`, made as its own loop makes them.

    Each returns the logits after the last token, (rows, vocabulary).
    """

    def __init__(self, model: PreTrainedModel, model_kwargs: Arguments) -> None:
        require_names(type(model), "_prefill", "_update_model_kwargs_for_generation")
        self._model = model
        self._kwargs = model_kwargs

    def prefill(self, ids: Tensor, config: GenerationConfig) -> Tensor:
        return self._advance(self._model._prefill(ids, config, self._kwargs))

    def step(self, ids: Tensor) -> Tensor:
        """Run the last column of `ids`, which are the whole text."""
        prepare = self._model.prepare_inputs_for_generation
        inputs = prepare(ids, next_sequence_length=1, **self._kwargs)
        return self._advance(self._model(**inputs, return_dict=True))

    def _advance(self, out: ModelOutput) -> Tensor:
        self._kwargs = self._model._update_model_kwargs_for_generation(out, self._kwargs)
        return out.logits[:, -1]


def pad_token_of(config: GenerationConfig) -> Tensor:
    """Return the token with which `generate` has chosen to fill rows that have ended."""
    return config._pad_token_tensor


def activate_experts(experts: HFModule, projected: Tensor) -> Tensor:
    """Apply what stands between the two projections of routed experts."""
    if experts.has_gate:
        return experts._apply_gate(projected)
    return experts.act_fn(projected)


def adapt_generation_internals(
    model: PreTrainedModel, most_tokens: Callable[[PreTrainedModel], int | None]
) -> None:
    """Change the four things in `generate` for which it has no argument.

    Args:
        model: A sharded causal language model.
        most_tokens: Gives the length at which the guesses of assisted decoding must end, if any.
    """
    override(model, "_get_candidate_generator", partial(_limited_candidates, most_tokens))
    override(model, "_extract_generation_mode_kwargs", _arguments_of_loop)
    size_static_caches_by_use(model)
    # For a static cache, `generate` would turn the padding mask into one of queries × keys.
    model.create_masks_for_generate = _same_mask


def _arguments_of_loop(model: PreTrainedModel, extract: Method, kwargs: Arguments) -> Arguments:
    """For any other `custom_generate`, transformers drops even the tokenizer of the stop words."""
    if isinstance(kwargs["custom_generate"], OwnLoop):
        kwargs["custom_generate"] = None
    return extract(**kwargs)


def size_static_caches_by_use(model: PreTrainedModel) -> None:
    """Have a static cache take its head count from its first update, and not from the config."""
    override(model, "_get_static_cache_init_shape", _no_shape)


@contextmanager
def without_zero_init() -> Iterator[None]:
    """Build models whole. Once TrainingArguments names ZeRO-3, transformers partitions them."""
    name = "_hf_deepspeed_config_weak_ref"
    require_names(deepspeed_integration, name)
    with mock.patch.object(deepspeed_integration, name, None):
        yield


def ready_mask() -> Tensor:
    """Return a 4-D mask, which transformers passes on in place of building one. Nobody reads it."""
    return torch.ones(1, 1, 1, 1, dtype=torch.bool, device="cpu")


def remove_output_hooks(decoder: PreTrainedModel) -> None:
    """Remove the hooks that one call with `output_hidden_states=True` leaves for good.

    They would keep a decode step out of a graph. transformers adds them again when it needs them.
    """
    if torch.compiler.is_compiling():
        return
    if getattr(decoder, "_output_capturing_hooks_installed", False):
        for module in decoder.modules():
            remove_output_hooks_from(module, "transformers.utils.output_capturing")
        decoder._output_capturing_hooks_installed = False


def enable_recomputation(model: PreTrainedModel, offload: bool = False) -> None:
    """Turn on activation checkpointing, whose switch has another name from 5.27."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    if enable is None:
        enable = model.gradient_checkpointing_enable
    # Offloading from the CPU would fail, since it pins the activations.
    enable({"use_reentrant": False}, offload=offload and model.device.type != "cpu")


def initialize(model: PreTrainedModel, module: nn.Module) -> None:
    """Give one unsharded module of `model` the weights of an untrained model."""
    require_names(model, "_init_weights")
    model._init_weights(module)


def initialize_where(model: PreTrainedModel, is_wanted: Callable[[nn.Module], bool]) -> None:
    """Call `initialize` for some modules, children first, each by the model that is nearest."""

    def visit(module: nn.Module, nearest: PreTrainedModel) -> None:
        if isinstance(module, PreTrainedModel):
            nearest = module
        for child in module.children():
            visit(child, nearest)
        if is_wanted(module):
            initialize(nearest, module)

    visit(model, model)


def kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Return patterns for the weights that transformers keeps in float32 in a model of `dtype`."""
    require_names(model, "_get_dtype_plan")
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


def may_be_missing(model: PreTrainedModel) -> list[str]:
    """Return patterns for the tensors that the model's checkpoints need not hold."""
    return [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]


def may_be_unused(model: PreTrainedModel) -> list[str]:
    """Return patterns for the tensors that its checkpoints may hold to no purpose."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


class Conversion(NamedTuple):
    """What becomes of one tensor of a checkpoint when transformers loads it."""

    target: str  # the name in the model
    converter: WeightConverter | None  # None if the tensor is only renamed
    pattern: str  # which of the converter's inputs the tensor is


def conversions(model: PreTrainedModel, names: Mapping[str, object]) -> Callable[[str], Conversion]:
    """Return a function from a name in a checkpoint to its conversion for a model with `names`."""
    known = get_model_conversion_mapping(model)
    converters = [each for each in known if isinstance(each, WeightConverter)]
    renamings = [each for each in known if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def conversion_of(name: str) -> Conversion:
        prefix = model.base_model_prefix
        target, pattern = rename_source_key(name, renamings, converters, prefix, names)
        if name in names and target not in names:
            return Conversion(name, None, "")
        return Conversion(target, by_pattern.get(pattern), pattern)

    return conversion_of


def as_published(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors as the architecture's first checkpoints had them, which other libraries read.

    Those hold each expert as tensors of its own, for instance.
    """
    if any(len(each.target_patterns) > 1 for each in get_model_conversion_mapping(model)):
        return tensors  # some would have to be joined, and they may lie in different files
    given = {id(tensor) for tensor in tensors.values()}
    published = {}
    for name, tensor in revert_weight_conversion(model, tensors).items():
        if id(tensor) not in given:
            tensor = tensor.contiguous().clone()  # it may be a view, which safetensors refuses
        published[name] = tensor
    return published


def _limited_candidates(
    most_tokens: Method, model: PreTrainedModel, original: Method, kwargs: Arguments
) -> object:
    generator = original(**kwargs)
    limit = most_tokens(model)
    if limit is None:
        return generator
    guess = generator.get_candidates

    def guess_within_limit(
        input_ids: Tensor, *args: object, **options: object
    ) -> tuple[Tensor, Tensor | None]:
        ids, logits = guess(input_ids, *args, **options)
        length = input_ids.shape[1]
        room = max(0, limit - length)
        if logits is None or room == 0:
            return ids[:, : length + room], None
        return ids[:, : length + room], logits[:, :room]

    generator.get_candidates = guess_within_limit
    return generator


def _no_shape(*_: object) -> None:
    return None


def _same_mask(attention_mask: Tensor | None, **_: object) -> Tensor | None:
    return attention_mask
