"""Before a pass, follow or refuse what the user has changed in a sharded model."""

import sys
import zlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from transformers import AttentionInterface, PretrainedConfig, PreTrainedModel

from ...attention.causal import CausalBlock
from ...attention.delta import RecurrentBlock, recurrences_of
from ...inference.steps.decoder import BareDecoder
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.layers.watchers import (
    has_own_forward,
    has_users_hook,
    has_users_hook_or_patch,
    has_users_patch,
    is_library_code,
)
from ...parallel.training.guards.snapshot import Snapshot
from ..architectures.checks import check_is_causal
from ..architectures.plans import layers_of
from .blocks import DecoderBlock
from .tuned.bare import bare_decoder
from .tuned.decoder import NoRotary

_ATTENTION_FUNCTIONS = AttentionInterface()  # a view of all that are registered
_MODULES_OF_HELPERS = {*sys.stdlib_module_names, "accelerate.hooks"}


class _Report(NamedTuple):
    """What one rank has found."""

    failure: str | None
    hooked_projections: list[str]
    is_edited: bool


class Structure:
    """Watches over what sharding has taken for granted of a decoder.

    Attributes:
        attentions: The attention modules with K and V of their own, in the order of their layers,
            as of the last call.
        recurrences: The recurrent layers.
        is_edited: Whether any rank has a hook or a patch on a layer or a block.
    """

    def __init__(
        self, decoder: PreTrainedModel, mesh: Mesh, replaced: set[type[nn.Module]]
    ) -> None:
        """`replaced` holds the model's classes whose `forward` no longer runs."""
        self.decoder = decoder
        self.mesh = mesh
        self.attentions: list[CausalBlock] = []
        self.recurrences = recurrences_of(decoder)
        for number, recurrence in enumerate(self.recurrences):
            recurrence.state_idx = number
        self.is_edited = False
        self._unedited: Snapshot | None = None  # from when this rank last found no hook or patch
        self._window = getattr(decoder.config, "sliding_window", None)
        self._is_tuned = isinstance(getattr(decoder, "rotary_emb", None), NoRotary)
        self._replaced = [kind for kind in replaced if is_library_code(kind.forward)]

    def __call__(self) -> None:
        """Number the attention modules anew, and check the rest. Every rank must call it."""
        own_report = self._look()
        reports = [own_report]
        group = self.mesh.cp_tp
        # Comparing a checksum takes microseconds, and gathering objects far longer.
        if not group.is_local and not group.is_same_everywhere(_checksum(own_report)):
            reports = group.gather_objects(own_report)

        for report in reports:
            if report.failure:
                raise ValueError(report.failure)
            differing = set(report.hooked_projections) ^ set(reports[0].hooked_projections)
            if differing:
                raise ValueError(
                    f"{min(differing)} has a hook on some ranks only. Such a hook is shown whole "
                    "tensors, which takes all ranks, so register it on every one"
                )
        self.is_edited = any(report.is_edited for report in reports)

    def bare_decoder(self, model: PreTrainedModel) -> BareDecoder | None:
        """Return the bare weights of the language model around the decoder, if it has any."""
        if self.is_edited or not self._is_tuned:
            return None
        return bare_decoder(model)

    def _look(self) -> _Report:
        try:
            self._check_settings()
            self.attentions = self._numbered_attentions()
            return self._find_edits()
        except ValueError as error:
            return _Report(str(error), [], is_edited=False)

    def _check_settings(self) -> None:
        config = self.decoder.config
        check_attention_settings(config)
        check_layer_count(self.decoder)
        if getattr(config, "sliding_window", None) != self._window:
            raise ValueError(
                "config.sliding_window has changed since the model was sharded; set it before"
            )
        for kind in self._replaced:
            if not is_library_code(kind.forward):
                raise ValueError(
                    f"{kind.__name__}.forward was patched, and a sharded model does not run it; "
                    "use a hook"
                )
        if not self._is_tuned:
            return
        rotary = self.decoder.rotary_emb
        if type(rotary) is not NoRotary or rotary.is_edited():
            raise ValueError(
                "rotary_emb was replaced or changed, but a sharded model of this family takes RoPE "
                "from its config. Set config.rope_parameters before you shard, or replace each "
                "layer's self_attn.rope"
            )

    def _numbered_attentions(self) -> list[CausalBlock]:
        """Give each attention its layer's place in the cache, since layers may have moved."""
        attentions: list[CausalBlock] = []
        recurrences = []
        layer_types = getattr(self.decoder.config, "layer_types", None)
        for index, layer in enumerate(layers_of(self.decoder)):
            if not layer._modules and has_own_forward(layer) and not has_users_patch(layer):
                continue  # a miniature empties the layers that repeat others
            attention = _attention_in(layer)
            if attention is None:
                raise ValueError(
                    f"layer {index} has no sharded attention; delete it, or add it before you shard"
                )
            if isinstance(attention, RecurrentBlock):
                recurrences.append(attention)
                continue
            if attention in attentions:
                raise repeated_layer(index)
            if vars(attention).get("is_causal") is False:
                raise ValueError(
                    f"layer {index} has is_causal=False, which is not supported; "
                    "pass a 4-D attention_mask"
                )
            if layer_types and list(layer_types[index : index + 1]) != [attention.layer_type]:
                raise ValueError(
                    f"layer {index} was built for {attention.layer_type}; "
                    "make config.layer_types agree"
                )
            if attention.reuses_kv:
                _follow_source(attention, attentions)
                continue
            vars(attention).update(layer_idx=len(attentions), foreign_idx=index)
            attentions.append(attention)
        if recurrences != self.recurrences:
            raise ValueError(
                "the linear-attention layers have changed since the model was sharded; "
                "change them before"
            )
        return attentions

    def _find_edits(self) -> _Report:
        if self._unedited is not None and self._unedited.is_current():
            return _Report(None, [], is_edited=False)
        layers = layers_of(self.decoder)
        hooked = []
        is_edited = False
        for index, layer in enumerate(layers):
            is_edited |= has_users_hook_or_patch(layer)
            for block in _blocks_in(layer):
                is_edited |= has_users_hook_or_patch(block)
                if self.mesh.tp_size > 1:
                    hooked += [f"layer {index}'s {name}" for name in _hooked_projections(block)]

        self._unedited = None
        if not hooked and not is_edited:
            modules = list(layers.modules())
            self._unedited = Snapshot(
                sizes_of=[vars(module) for module in modules],
                values_of=[module._modules for module in modules],
            )
        return _Report(None, hooked, is_edited)


def check_attention_settings(config: PretrainedConfig) -> None:
    """Refuse a config that asks for another attention than ours computes."""
    check_is_causal(config)
    name = config._attn_implementation
    if name in _ATTENTION_FUNCTIONS and not is_library_code(_ATTENTION_FUNCTIONS[name]):
        raise ValueError(
            f"the attention function {name!r} is your own, and a sharded model would not call it; "
            "use attn_implementation='sdpa'"
        )


def check_layer_count(decoder: PreTrainedModel) -> None:
    """Refuse a decoder with layers that transformers would skip without a word."""
    count = len(layers_of(decoder))
    configured = decoder.config.num_hidden_layers
    if count > configured:
        raise ValueError(
            f"the model has {count} layers, and transformers would run only {configured}; set "
            "config.num_hidden_layers, and config.layer_types if it has those"
        )


def repeated_layer(index: int) -> ValueError:
    """Return the error for a layer whose attention an earlier layer has too."""
    return ValueError(
        f"layer {index} is an earlier layer again, and would share its cache; use a deepcopy"
    )


def has_patched_code(model: nn.Module) -> bool:
    """Whether anyone has replaced a `forward` or a function in transformers' code for it."""
    functions = []
    files = set()
    for kind in {type(module) for module in model.modules()}:
        if kind.__module__.startswith("transformers."):
            functions.append(kind.forward)
        if kind.__module__.startswith("transformers.models."):
            files.add(sys.modules[kind.__module__])
    for file in files:
        for value in vars(file).values():
            if isinstance(value, FunctionType) and not _is_imported_helper(value):
                functions.append(value)
    return not all(is_library_code(function) for function in functions)


def _is_imported_helper(function: FunctionType) -> bool:
    return function.__globals__["__name__"] in _MODULES_OF_HELPERS


def _checksum(report: _Report) -> int:
    return zlib.crc32(repr(report).encode())


def _attention_in(layer: nn.Module) -> Any:
    for block in _blocks_in(layer):
        if isinstance(block, CausalBlock | RecurrentBlock):
            return block
    return None


def _follow_source(attention: Any, earlier: list[Any]) -> None:
    """Point a layer without K and V of its own at the last earlier one of its type."""
    sources = [each for each in earlier if each.layer_type == attention.layer_type]
    if not sources:
        raise ValueError(
            f"a {attention.layer_type} layer has no earlier one whose K and V it reads"
        )
    source = sources[-1]
    vars(source)["is_kv_reused"] = True
    vars(attention).update(layer_idx=source.layer_idx, foreign_idx=source.foreign_idx)


def _blocks_in(layer: nn.Module) -> Iterator[DecoderBlock]:
    """Yield a layer's outermost blocks. The layer or a block may stand in a wrapper."""
    for child in layer._modules.values():
        if isinstance(child, DecoderBlock):
            yield child
        elif child is not None and child._modules:
            yield from _blocks_in(child)


def _hooked_projections(block: Block) -> Iterator[str]:
    """Name the projections with a hook, and refuse one on a part that would show it a share."""
    for name, part in block._modules.items():
        if part is None or name in block.whole_parts:
            continue
        if name == block.output_name or name in block.input_names:
            if has_users_hook(part):
                yield name
            if any(has_users_hook(inner) for inner in part.modules() if inner is not part):
                raise ValueError(
                    f"a part of the adapter on {name} has a hook, which would see shards; "
                    f"hook {name} itself"
                )
        elif has_users_hook_or_patch(part):
            raise ValueError(
                f"{name} has a hook or a patched `forward`, which would see only this rank's "
                "share; hook a projection or the whole attention or MLP, where hooks see whole "
                "tensors"
            )
        elif isinstance(part, Block):
            yield from _hooked_projections(part)
