"""A checkpoint as it is published, seen as the weights that transformers' model has in memory."""

import math
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter

from ...parallel.saving.files import open_safetensors
from ...parallel.sharding.inventory import entries
from ..architectures.multimodal import ORIGIN, WRAPPERS, Wrapper, text_name
from ..compat import conversions
from .hub import weight_files
from .lazy import BlockFp8, Joined, Lazy, Mxfp4, Narrowed, Stacked, Transposed

StoredTensor = Any  # what safetensors' `get_slice` returns, whose class has no public name
_DEFAULT_FP8_BLOCK = [128, 128]
_BYTES_IN_MXFP4_RUN = 16


@dataclass
class _Sources:
    """The tensors of a checkpoint from which one converter makes one or more weights."""

    converter: WeightConverter
    # By the converter's input, and then by the number of the expert.
    tensors: dict[str, dict[int, Lazy]] = field(default_factory=lambda: defaultdict(dict))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Return every tensor of a checkpoint by its name, unread."""
    tensors = {}
    for path in weight_files(folder):
        file = open_safetensors(path)
        names = file.keys()
        tensors.update({name: file.get_slice(name) for name in names})
    return tensors


def take_quantisation(config: PretrainedConfig) -> list[int] | None:
    """Remove from `config` the quantisation that loading undoes, and return FP8's block size."""
    settings = vars(config).pop("quantization_config", None) or {}
    method = settings.get("quant_method")
    block = settings.get("weight_block_size", _DEFAULT_FP8_BLOCK)
    if not settings or method == "mxfp4":
        return None
    if method == "fp8" and block:
        return block
    if method == "fp8":
        method = "per-tensor fp8"
    raise ValueError(
        f"checkpoints quantised with {method or 'this quantization_config'} cannot be sharded; "
        "only MXFP4 and block FP8 are read, so use the unquantised weights"
    )


def plain_tensors(
    stored: dict[str, StoredTensor], config: PretrainedConfig, fp8_block: list[int] | None
) -> dict[str, Lazy]:
    """Return the tensors of the model that `config` describes, each joined with its scales."""
    if hasattr(config, ORIGIN):
        stored = _of_text_model(stored, WRAPPERS[getattr(config, ORIGIN)])
    plain = dict(stored)
    for name, tensor in stored.items():
        shape = tensor.get_shape()
        stem = name.removesuffix("_blocks")
        if stem != name and f"{stem}_scales" in plain:
            scales = plain.pop(f"{stem}_scales")
            _check_shape(name, shape, [*scales.get_shape(), _BYTES_IN_MXFP4_RUN])
            plain[stem] = Transposed(Mxfp4(plain.pop(name), scales), 1, 2)
        elif fp8_block and f"{name}_scale_inv" in plain:
            factors = plain.pop(f"{name}_scale_inv")
            blocks = [
                math.ceil(size / each) for size, each in zip(shape[-2:], fp8_block, strict=True)
            ]
            _check_shape(f"{name}_scale_inv", factors.get_shape(), shape[:-2] + blocks)
            plain[name] = BlockFp8(tensor, factors, fp8_block)

    for name, tensor in stored.items():
        is_as_stored = plain.get(name) is tensor
        is_matrix = len(tensor.get_shape()) > 1
        if is_as_stored and is_matrix and tensor.get_dtype().startswith(("F8", "I8", "U8")):
            raise ValueError(
                f"{name} is quantised to {tensor.get_dtype()}, with no scales that the config "
                "describes"
            )
    return plain


def as_in_memory(plain: dict[str, Lazy], model: PreTrainedModel) -> dict[str, Lazy]:
    """Rename and convert the tensors as transformers would for this model.

    A base model and one with a head can load each other's checkpoints.
    """
    shapes = {entry.stored_name: list(entry.shape) for entry in entries(model)}
    conversion_of = conversions(model, shapes)
    found: dict[str, Lazy] = {}
    to_convert: dict[str, _Sources] = {}
    for name, tensor in plain.items():
        target, converter, pattern = conversion_of(name)
        if converter is None:
            found[target] = tensor
        else:
            sources = to_convert.setdefault(target, _Sources(converter))
            sources.tensors[pattern][_last_number_in(name)] = tensor

    for target, sources in to_convert.items():
        patterns = sources.converter.target_patterns
        names = [target.replace(patterns[0], pattern) for pattern in patterns]
        if all(name in shapes for name in names):
            converted = _convert(target, [shapes[name] for name in names], sources)
            found.update(zip(names, converted, strict=True))
        else:
            found.setdefault(target, Stacked([]))  # only its name is used, in a warning

    return {_name_in(model, shapes, name): tensor for name, tensor in found.items()}


def _name_in(model: PreTrainedModel, names: Container[str], name: str) -> str:
    """Find the model's name for a tensor, where the checkpoint's base model has another prefix."""
    prefix = f"{model.base_model_prefix}."
    bare = name.removeprefix("model.").removeprefix(prefix)
    return next((each for each in (name, prefix + bare, bare) if each in names), name)


def _of_text_model(stored: dict[str, StoredTensor], wrapper: Wrapper) -> dict[str, StoredTensor]:
    renamed = {}
    for name, tensor in stored.items():
        new_name = text_name(name, wrapper)
        if new_name is not None:
            renamed[new_name] = tensor
    return renamed


def _last_number_in(name: str) -> int:
    numbers = re.findall(r"\.(\d+)(?=\.)", f".{name}")
    return int(numbers[-1]) if numbers else 0


def _convert(name: str, shapes: list[list[int]], sources: _Sources) -> list[Lazy]:
    """Do lazily what the converter's operations do. `shapes` are those of its results."""
    converter = sources.converter
    for pattern in converter.source_patterns:
        if pattern not in sources.tensors:
            raise ValueError(f"weights are missing for {name}: the checkpoint has no {pattern}")
    inputs = [sources.tensors[pattern] for pattern in converter.source_patterns]
    tensors = [tensor for by_number in inputs for tensor in by_number.values()]
    for operation in converter.operations:
        match type(operation).__name__:
            case "MergeModulelist" if operation.dim == 0:
                tensors = _stack_experts(name, inputs, count=shapes[0][0])
            case "Concatenate":
                tensors = [Joined(tensors, operation.dim)]
            case "Split" | "Chunk":
                sizes = [shape[operation.dim] for shape in shapes]
                tensors = _split(name, tensors[0], operation.dim, sizes)
            case "Transpose":
                fits_already = operation.check_dims and tensors[0].get_shape() == shapes[0]
                if not fits_already:
                    tensors = [Transposed(tensors[0], operation.dim0, operation.dim1)]
            case other:
                raise ValueError(
                    f"{name} needs transformers' {other}; load the model whole and call "
                    "tpa.parallelize"
                )
    return tensors


def _stack_experts(name: str, inputs: list[dict[int, Lazy]], count: int) -> list[Lazy]:
    numbers = list(range(count))
    if any(sorted(by_number) != numbers for by_number in inputs):
        raise ValueError(
            f"{name} needs the experts 0 to {count - 1}, and the checkpoint has others"
        )
    shape = inputs[0][0].get_shape()
    for by_number in inputs:
        for expert in by_number.values():
            _check_shape(f"an expert of {name}", expert.get_shape(), shape)
    return [Stacked([by_number[number] for number in numbers]) for by_number in inputs]


def _split(name: str, whole: Lazy, dim: int, sizes: list[int]) -> list[Lazy]:
    _check_shape(name, [whole.get_shape()[dim]], [sum(sizes)])
    edges = [0, *accumulate(sizes)]
    return [Narrowed(whole, dim, range(start, stop)) for start, stop in pairwise(edges)]


def _check_shape(name: str, shape: list[int], expected: list[int]) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected {tuple(expected)}")
