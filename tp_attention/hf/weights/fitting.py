"""Fit a whole skeleton to a checkpoint, before it is sharded and filled."""

import re
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from ...parallel.communication.group import Group
from ...parallel.saving.whole import some
from ...parallel.sharding.inventory import Entry, entries
from ..compat import initialize_where, kept_in_float32, may_be_missing, may_be_unused
from .lazy import Lazy

_ROWS_AT_ONCE = 1024
# The parts of a base model that only some of its tasks have.
_OPTIONAL_PARTS = (r"(^|\.)pooler\.", "mask_token$", "masked_spec_embed$")
_ONCE_SAVED_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.masked_bias$")


def untie_what_differs(model: PreTrainedModel, weights: Mapping[str, Lazy], group: Group) -> bool:
    """As transformers does, trust the checkpoint over a config that ties two of its weights.

    Every rank must call it. It returns whether it has untied any.
    """
    first_names: dict[int, str] = {}
    untied = []
    for entry in entries(model, buffers=False):
        if entry.name in weights:
            first = first_names.setdefault(id(entry.tensor), entry.name)
            if first != entry.name and _differ(weights[first], weights[entry.name], group):
                untied.append(entry)
    for entry in untied:
        path, _, key = entry.name.rpartition(".")
        setattr(model.get_submodule(path), key, nn.Parameter(torch.empty_like(entry.tensor)))
        model.all_tied_weights_keys.pop(entry.name, None)
    return bool(untied)


def set_up_like_transformers(model: PreTrainedModel) -> None:
    """Do two more things that its loading does.

    It keeps some weights in float32, such as T5's `wo` under float16. And every weight takes
    gradients, even Whisper's and Marian's tables of positions, which are built frozen.
    """
    patterns = kept_in_float32(model, model.dtype)
    for name, parameter in model.named_parameters():
        if _matches(name, patterns):
            parameter.data = parameter.data.float()
        if parameter.is_floating_point():
            parameter.requires_grad_()


def start_untrained(model: PreTrainedModel, weights: Mapping[str, Lazy], group: Group) -> set[str]:
    """Give values to what a checkpoint may lack and does, such as a task's head.

    Every rank must call it. It returns the names of those tensors.
    """
    found = entries(model)
    stored = {id(entry.tensor) for entry in found if entry.name in weights}
    lacking = [entry for entry in found if id(entry.tensor) not in stored]
    expected = may_be_missing(model)
    untrained = [entry for entry in lacking if _may_start_untrained(model, entry, expected)]
    to_tell = [entry.name for entry in untrained if not _matches(entry.name, expected)]
    if to_tell:
        message = f"the checkpoint has no {some(to_tell)}, which starts untrained"
        warnings.warn(message, stacklevel=3)

    for tensor in {entry.tensor for entry in untrained}:
        zeros = torch.zeros_like(tensor, device="cpu")
        if isinstance(tensor, nn.Parameter):
            zeros = nn.Parameter(zeros, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, zeros)  # in place, so that ties hold
    around: set[nn.Module] = set()
    for entry in untrained:
        steps = entry.name.split(".")
        around.update(model.get_submodule(".".join(steps[:stop])) for stop in range(len(steps)))
    initialize_where(model, around.__contains__)
    for entry in untrained:
        group.broadcast(entry.tensor.detach())
    return {entry.name for entry in untrained}


def warn_of_unused(model: PreTrainedModel, weights: Mapping[str, Lazy]) -> None:
    used = {entry.name for entry in entries(model)}
    if getattr(model.config, "tie_word_embeddings", False):
        used.add("lm_head.weight")  # a model without a head has all of it in its embedding
    expected = [*_ONCE_SAVED_BUFFERS, *may_be_unused(model)]
    unused = [name for name in weights if name not in used and not _matches(name, expected)]
    if unused:
        message = f"{type(model).__name__} does not use the checkpoint's {some(unused)}"
        warnings.warn(message, stacklevel=3)


def _may_start_untrained(model: PreTrainedModel, entry: Entry, expected: list[str]) -> bool:
    if entry.tensor is getattr(model.get_output_embeddings(), "weight", None):
        return False
    is_in_base = model.base_model is model or entry.name.startswith(f"{model.base_model_prefix}.")
    if not is_in_base:
        return not any(entry.tensor is weight for weight in model.base_model.parameters())
    return _matches(entry.name, [*_OPTIONAL_PARTS, *expected])


def _differ(first: Lazy, second: Lazy, group: Group) -> bool:
    """Compare two stored tensors. The ranks take turns with their rows."""
    if first.get_shape() != second.get_shape():
        return True
    rows, *others = first.get_shape()
    differs = False
    for start in range(0, rows, _ROWS_AT_ONCE)[group.rank :: group.size]:
        index = (slice(start, min(start + _ROWS_AT_ONCE, rows)), *(slice(0, n) for n in others))
        if not first[index].equal(second[index]):
            differs = True
            break
    return any(group.gather_objects(differs))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
