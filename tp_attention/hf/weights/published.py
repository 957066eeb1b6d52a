"""A checkpoint as it is published, seen as the weights that transformers' model has in memory."""

import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.saving.files import open_safetensors
from ...parallel.sharding.inventory import entries
from ..architectures.multimodal import ORIGIN, text_name
from ..compat import conversions
from .hub import weight_files
from .lazy import BlockFp8, Joined, Lazy, Mxfp4, Narrowed, Stacked, Transposed


def stored_tensors(folder: Path) -> dict[str, Any]:
    """Every tensor of a checkpoint as a lazy slice, by name."""
    files = [open_safetensors(path) for path in weight_files(folder)]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def take_quantisation(config: PretrainedConfig) -> list[int] | None:
    """Remove from `config` what loading undoes, and return the size of FP8's blocks."""
    settings = vars(config).pop("quantization_config", None) or {}
    method, block = settings.get("quant_method"), settings.get("weight_block_size", [128, 128])
    if settings and not (method == "mxfp4" or (method == "fp8" and block)):
        raise ValueError(
            f"checkpoints quantised with {'per-tensor ' * (method == 'fp8')}{method or 'this quantization_config'} "
            "cannot be sharded; only MXFP4 and block FP8 are read, so use the unquantised weights"
        )
    return block if method == "fp8" else None


def plain_tensors(
    stored: dict[str, Any], config: PretrainedConfig, block: list[int] | None
) -> dict[str, Lazy]:
    """Those of the text model, dequantised."""
    if hasattr(config, ORIGIN):
        stored = {text: tensor for name, tensor in stored.items() if (text := text_name(name))}
    plain = dict(stored)
    for name, tensor in stored.items():
        shape, stem = tensor.get_shape(), name.removesuffix("_blocks")
        if stem != name and (scales := plain.pop(f"{stem}_scales", None)):
            _check_shape(name, shape, [*scales.get_shape(), 16])
            plain[stem] = Transposed(Mxfp4(plain.pop(name), scales), 1, 2)
        elif block and (factors := plain.pop(f"{name}_scale_inv", None)):
            blocks = [-(-size // each) for size, each in zip(shape[-2:], block, strict=True)]
            _check_shape(f"{name}_scale_inv", factors.get_shape(), shape[:-2] + blocks)
            plain[name] = BlockFp8(tensor, factors, block)
    for name, tensor in (
        (name, stored[name]) for name in stored if plain.get(name) is stored[name]
    ):
        if len(tensor.get_shape()) > 1 and re.match("F8|[IU]8", tensor.get_dtype()):
            raise ValueError(
                f"{name} is quantised to {tensor.get_dtype()}, with no scales that the config describes"
            )
    return plain


def as_in_memory(plain: dict[str, Lazy], model: PreTrainedModel) -> dict[str, Lazy]:
    """By the model's names without its prefix: a base model and one with a head load from each other's checkpoints."""
    shapes = {entry.stored_name: list(entry.shape) for entry in entries(model)}
    convert, found = conversions(model, shapes), {}
    groups: dict[str, tuple[Any, dict[str, dict[int, Lazy]]]] = {}
    for name, tensor in plain.items():
        target, converter, pattern = convert(name)
        if converter is None:
            found[target] = tensor
            continue
        number = int(re.findall(r"\.(\d+)(?=\.)", f".0.{name}")[-1])
        groups.setdefault(target, (converter, {}))[1].setdefault(pattern, {})[number] = tensor
    for target, (converter, sources) in groups.items():
        names = [
            target.replace(converter.target_patterns[0], each) for each in converter.target_patterns
        ]
        if all(name in shapes for name in names):
            found |= zip(
                names,
                _converted(target, [shapes[name] for name in names], converter, sources),
                strict=True,
            )
    prefix = f"{model.base_model_prefix}."
    unused = dict.fromkeys(groups.keys() - found.keys(), Stacked([]))
    return {
        name.removeprefix("model.").removeprefix(prefix): tensor
        for name, tensor in (found | unused).items()
    }


def _converted(
    name: str, shapes: list[list[int]], converter: Any, sources: dict[str, dict[int, Lazy]]
) -> list[Lazy]:
    if missing := [pattern for pattern in converter.source_patterns if pattern not in sources]:
        raise ValueError(f"weights are missing for {name}: the checkpoint has no {missing[0]}")
    shape, lists = shapes[0], [sources[pattern] for pattern in converter.source_patterns]
    tensors = [each for numbered in lists for each in numbered.values()]
    for operation in converter.operations:
        match type(operation).__name__:
            case "MergeModulelist" if operation.dim == 0:
                if any(sorted(numbered) != list(range(shape[0])) for numbered in lists):
                    raise ValueError(
                        f"{name} needs the experts 0 to {shape[0] - 1}, and the checkpoint has others"
                    )
                for each in tensors:
                    _check_shape(f"an expert of {name}", each.get_shape(), tensors[0].get_shape())
                tensors = [
                    Stacked([numbered[number] for number in range(shape[0])]) for numbered in lists
                ]
            case "Concatenate":
                tensors = [Joined(tensors, operation.dim)]
            case "Split":
                edges = [0, *accumulate(each[operation.dim] for each in shapes)]
                _check_shape(name, [tensors[0].get_shape()[operation.dim]], edges[-1:])
                tensors = [
                    Narrowed(tensors[0], operation.dim, range(*part)) for part in pairwise(edges)
                ]
            case "Transpose":
                if not (operation.check_dims and tensors[0].get_shape() == shape):
                    tensors = [Transposed(tensors[0], operation.dim0, operation.dim1)]
            case other:
                raise ValueError(
                    f"{name} needs transformers' {other}; load the model whole and call tpa.parallelize"
                )
    return tensors


def _check_shape(name: str, shape: list[int], expected: list[int]) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected {tuple(expected)}")
