"""Say where a sharded model went wrong, and what its plan most likely lacks."""

import linecache
import re
import traceback
from collections.abc import Mapping

from torch import nn

from ..apply import each_role
from ..parts import features_in, find, is_within
from ..roles import AttentionParallel, BlockRole, MLPParallel, Role

_IS_ABOUT_SHAPES = re.compile("shape|size|dimension|unpack|split", re.IGNORECASE)
_NOT_THE_MODELS_CODE = ("torch.", "tp_attention.")
_ADVICE_OUTSIDE_BLOCKS = "It may read a sharded weight itself, where it should call that layer"


class Causes:
    """Explains the failures of one whole model under one resolved plan."""

    def __init__(self, model: nn.Module, roles: Mapping[str, Role]) -> None:
        self._model = model
        self._blocks = [each for each in each_role(roles) if isinstance(each[1], BlockRole)]

    def of_error(self, error: Exception, sharded: nn.Module) -> str:
        """Explain an exception from a pass of `sharded`."""
        path, line = _where_raised(error, sharded)
        summary = str(error).strip().partition("\n")[0]
        message = f"{self._name(path)} fails once it is sharded"
        if line:
            message += f", at `{line}`"
        message += f": {type(error).__name__}: {summary}"
        if not isinstance(error, AssertionError) and not _IS_ABOUT_SHAPES.search(summary):
            return message
        return f"{message}. {self._advice_on_shapes(path)}"

    def of_output(self, path: str, error: float) -> str:
        """Explain why the module at `path` is the first to give other values."""
        block_path, role = self._block_around(path)
        if isinstance(role, AttentionParallel):
            advice = (
                "Check num_heads, num_kv_heads and the order within a fused projection "
                "(interleaved=). Name under per_head= whatever differs by head, such as slopes. "
                "Code that mixes heads, or takes a scale from their number, cannot be sharded"
            )
        elif isinstance(role, MLPParallel):
            advice = (
                "Something between its projections mixes the hidden features, such as a norm, or a "
                "fused projection does not hold its two halves end to end"
            )
        else:
            advice = _ADVICE_OUTSIDE_BLOCKS
        return (
            f"the output of {self._name(block_path)} is the first to differ once it is sharded, by "
            f"{error:.1e} of its size. {advice}"
        )

    def of_shape(self, shape: tuple[int, ...] | None, expected: tuple[int, ...]) -> str:
        """Explain why a result of the whole example has another shape."""
        return (
            f"a result of shape {expected} has shape {shape} once the model is sharded. It may "
            "hold only a rank's heads, as attention weights do, or be made from a sharded weight "
            "without calling that layer"
        )

    def of_gradient(self, name: str, error: float) -> str:
        """Explain why the gradient of `name` is the first in backward to differ."""
        return (
            f"the gradient of {name} is the first to differ once the model is sharded, by "
            f"{error:.1e} of its size. Each rank finds only a term of the gradient of a parameter "
            "or an argument that serves all heads, such as a norm of one head, so name it under "
            "shared="
        )

    def _advice_on_shapes(self, path: str) -> str:
        block_path, role = self._block_around(path)
        if isinstance(role, MLPParallel):
            return (
                "A rank has only some hidden features, so use `chunk`, or name the attribute with "
                "their number in feature_attributes="
            )
        if not isinstance(role, AttentionParallel):
            return _ADVICE_OUTSIDE_BLOCKS
        advice = (
            "A rank has only some heads, so the likely cause is a `view` or a `split` to the full "
            "width or number of heads. Write -1 there, or read the size from an attribute that "
            "head_attributes= names. A table or a mask with a part for each head needs per_head="
        )
        names = _unnamed_sizes(find(self._model, block_path), role)
        if names:
            advice += f". These attributes hold such a size and are not named: {', '.join(names)}"
        return advice

    def _block_around(self, path: str) -> tuple[str, Role | None]:
        """Return the innermost module with a role that holds `path`, or else that path itself."""
        around = [(outer, role) for outer, role in self._blocks if is_within(path, outer)]
        return max(around, key=lambda each: len(each[0]), default=(path, None))

    def _name(self, path: str) -> str:
        kind = type(find(self._model, path)).__name__
        return f"{path} ({kind})" if path else kind


def _where_raised(error: Exception, model: nn.Module) -> tuple[str, str]:
    """Return the innermost module whose own code was running, and the line that it was at."""
    paths = {id(module): path for path, module in model.named_modules()}
    path = ""
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        is_models_code = not frame.f_globals.get("__name__", "").startswith(_NOT_THE_MODELS_CODE)
        if is_models_code and id(frame.f_locals.get("self")) in paths:
            path = paths[id(frame.f_locals["self"])]
            line = linecache.getline(frame.f_code.co_filename, number).strip()
    return path, line


def _unnamed_sizes(module: nn.Module, role: AttentionParallel) -> list[str]:
    sizes = {role.num_heads, role.kv_heads, features_in(find(module, role.out))} - {1}
    attributes = dict(vars(module))
    for config_name in ("config", "cfg", "args"):
        settings = getattr(attributes.get(config_name), "__dict__", {})
        attributes.update({f"{config_name}.{key}": value for key, value in settings.items()})
    named = {*role.head_attributes, *role.kv_head_attributes, *role.group_attributes}
    return [
        name
        for name, value in attributes.items()
        if type(value) is int and value in sizes and name not in named
    ]
