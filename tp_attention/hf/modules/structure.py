"""Before a pass, follow or refuse what the user has changed in a sharded model."""

import sys
import zlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...attention.causal import CausalBlock
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.layers.watchers import (
    has_users_hook,
    has_users_hook_or_patch,
    has_users_patch,
    is_library_code,
)
from ...parallel.training.guards.snapshot import Snapshot
from ..architectures.families import check_is_causal
from .tuned import DecoderBlock, NoRotary


class Structure:
    """What sharding has taken for granted of a decoder."""

    def __init__(
        self, decoder: PreTrainedModel, mesh: Mesh, replaced: set[type[nn.Module]]
    ) -> None:
        """`replaced` are the classes whose `forward` no longer runs."""
        self.decoder = decoder
        self.mesh = mesh
        self.attentions: list[CausalBlock] = []  # as of the last call
        self.is_edited = False  # whether any rank has a hook or a patch on a layer or a block
        self._unedited: Snapshot | None = (
            None  # from when this rank last found no hook and no patch
        )
        self._window = getattr(decoder.config, "sliding_window", None)
        self._is_tuned = isinstance(getattr(decoder, "rotary_emb", None), NoRotary)
        self._unpatched = [kind for kind in replaced if is_library_code(kind.forward)]

    def __call__(self) -> None:
        """Number the attention layers by their places, and check the rest. Every rank of a replica must call it."""
        failure, is_edited = None, False
        hooked: list[str] = []
        try:
            self._check_settings()
            self.attentions = self._numbered_attentions()
            hooked, is_edited = self._find_edits()
        except ValueError as error:
            failure = str(error)
        reports = [(failure, hooked, is_edited)]
        group = self.mesh.cp_tp
        if not (group.is_local or group.is_same_everywhere(zlib.crc32(repr(reports).encode()))):
            reports = group.gather_objects(reports[0])
        for failure, theirs, _ in reports:
            if failure:
                raise ValueError(failure)
            if differing := set(theirs) ^ set(reports[0][1]):
                raise ValueError(
                    f"{min(differing)} has a hook on some ranks only. Such a hook is shown whole tensors, which takes "
                    "all ranks, so register it on every one"
                )
        self.is_edited = any(is_edited for _, _, is_edited in reports)

    def _check_settings(self) -> None:
        config = self.decoder.config
        check_attention_settings(config)
        check_layer_count(self.decoder)
        if getattr(config, "sliding_window", None) != self._window:
            raise ValueError(
                "config.sliding_window has changed since the model was sharded; set it before"
            )
        for kind in self._unpatched:
            if not is_library_code(kind.forward):
                raise ValueError(
                    f"{kind.__name__}.forward was patched, and a sharded model does not run it; use a hook"
                )
        if self._is_tuned:
            rotary = self.decoder.rotary_emb
            if type(rotary) is not NoRotary or rotary.is_edited():
                raise ValueError(
                    "rotary_emb was replaced or changed, but a sharded model of this family takes RoPE from its "
                    "config. Set config.rope_parameters before you shard, or replace each layer's self_attn.rope"
                )

    def _numbered_attentions(self) -> list[CausalBlock]:
        found: list[Any] = []
        types = getattr(self.decoder.config, "layer_types", None)
        for index, layer in enumerate(self.decoder.layers):
            if not layer._modules and "forward" in vars(layer) and not has_users_patch(layer):
                continue  # a miniature leaves out the layers that repeat others
            attention: Any = next(
                (block for block in _blocks_of(layer) if isinstance(block, CausalBlock)), None
            )
            if attention is None:
                raise ValueError(
                    f"layer {index} has no sharded attention; delete it, or add it before you shard"
                )
            if attention in found:
                raise ValueError(
                    f"layer {index} is an earlier layer again, and would share its cache; use a deepcopy"
                )
            if vars(attention).get("is_causal") is False:
                raise ValueError(
                    f"layer {index} has is_causal=False, which is not supported; pass a 4-D attention_mask"
                )
            if types and list(types[index : index + 1]) != [attention.layer_type]:
                raise ValueError(
                    f"layer {index} was built for {attention.layer_type}; make config.layer_types agree"
                )
            if attention.layer_idx != len(found):
                attention.layer_idx = len(found)
            found.append(attention)
        return found

    def _find_edits(self) -> tuple[list[str], bool]:
        """The projections that have a hook; and whether a layer or block has a hook or a patch."""
        if self._unedited and self._unedited.is_current():
            return [], False
        hooked: list[str] = []
        is_edited = False
        for index, layer in enumerate(self.decoder.layers):
            is_edited |= has_users_hook_or_patch(layer)
            for block in _blocks_of(layer):
                is_edited |= has_users_hook_or_patch(block)
                if self.mesh.tp_size > 1:
                    hooked += (f"layer {index}'s {name}" for name in _hooked_parts(block))
        self._unedited = None
        if not (hooked or is_edited):
            parts = list(self.decoder.layers.modules())
            self._unedited = Snapshot(
                sizes_of=map(vars, parts), values_of=(part._modules for part in parts)
            )
        return hooked, is_edited


def check_attention_settings(config: PretrainedConfig) -> None:
    check_is_causal(config)
    name = config._attn_implementation
    if name in ALL_ATTENTION_FUNCTIONS and not is_library_code(ALL_ATTENTION_FUNCTIONS[name]):
        raise ValueError(
            f"the attention function {name!r} is your own, and a sharded model would not call it; use "
            "attn_implementation='sdpa'"
        )


def check_layer_count(decoder: PreTrainedModel) -> None:
    if (count := len(decoder.layers)) > decoder.config.num_hidden_layers:
        raise ValueError(
            f"the model has {count} layers, and transformers would run only {decoder.config.num_hidden_layers}; set "
            "config.num_hidden_layers, and config.layer_types if it has those"
        )


def layer_type_at(config: PretrainedConfig, index: int) -> str | None:
    types = getattr(config, "layer_types", None) or ()
    return types[index] if index < len(types) else None


def has_patched_code(model: nn.Module) -> bool:
    """Whether anyone has replaced a class or a function in the file of transformers that the model comes from."""
    kinds = {type(module) for module in model.modules()}
    files = {
        sys.modules[kind.__module__]
        for kind in kinds
        if kind.__module__.startswith("transformers.models.")
    }
    functions = [
        value for file in files for value in vars(file).values() if isinstance(value, FunctionType)
    ]
    forwards = [kind.forward for kind in kinds if kind.__module__.startswith("transformers.")]
    imported = [
        function
        for function in functions
        if function.__globals__["__name__"] in sys.stdlib_module_names
    ]
    return not all(
        is_library_code(function)
        for function in [*forwards, *functions]
        if function not in imported
    )


def _blocks_of(layer: nn.Module) -> Iterator[DecoderBlock]:
    """The outermost ones. The layer or a block may stand in a wrapper."""
    for child in layer._modules.values():
        if isinstance(child, DecoderBlock):
            yield child
        elif child is not None and child._modules:
            yield from _blocks_of(child)


def _hooked_parts(block: Block) -> Iterator[str]:
    """The projections with a hook. Any other part that would show a hook only this rank's share refuses one."""
    for name, part in block._modules.items():
        if part is None or name in block.whole_parts:
            continue
        is_projection = name == block.output_name or name in block.input_names
        if is_projection and has_users_hook(part):
            yield name
        elif not is_projection and has_users_hook_or_patch(part):
            raise ValueError(
                f"{name} has a hook or a patched `forward`, which would see only this rank's share; hook a projection "
                "or the whole attention or MLP, where hooks see whole tensors"
            )
        if isinstance(part, Block):
            yield from _hooked_parts(part)
        elif is_projection and _has_hook_inside(part):
            raise ValueError(
                f"a part of the adapter on {name} has a hook, which would see shards; hook {name} itself"
            )


def _has_hook_inside(module: nn.Module) -> bool:
    return any(
        has_users_hook(child) or _has_hook_inside(child)
        for child in module._modules.values()
        if child is not None
    )
