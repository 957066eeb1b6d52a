"""Parse YAML into nested text, within limits on its size.

Every scalar stays as it was typed, since YAML's own guesses would make `1e-4` a string and `no` a
boolean. values.py gives each its type.
"""

import yaml

MAX_BYTES = 2**21
MAX_VALUES = 2**15
MAX_DEPTH = 16


class _Loader(yaml.BaseLoader):
    """Stops at the limit on values, where reading on could take minutes."""

    nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.nodes += 1
        if self.nodes > 2 * MAX_VALUES:  # keys are nodes too
            raise OverflowError
        return super().compose_node(parent, index)


class _Builder:
    """Turns YAML's nodes into dicts, lists and strings. It counts an alias at each of its uses."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.values = 0

    def build(self, node: yaml.Node, depth: int = 0) -> object:
        if depth > MAX_DEPTH:
            raise RecursionError
        self.values += 1
        if self.values > MAX_VALUES:
            raise OverflowError
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._build_section(node, depth)
        return node.value

    def _build_section(self, node: yaml.MappingNode, depth: int) -> dict[str, object]:
        section: dict[str, object] = {}
        for key, value in node.value:
            place = f"{self.source}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{place}: a key must be text")
            if key.value in section:
                raise ValueError(f"{place}: the key {key.value!r} stands twice")
            section[key.value] = self.build(value, depth + 1)
        return section


def parse(text: str | bytes, source: str) -> object:
    """Return the dicts, lists and strings in `text`, or None if it is empty.

    Errors call the text `source`.
    """
    if len(text) > MAX_BYTES:
        raise ValueError(f"{source} is no config: it has more than {MAX_BYTES} bytes")
    try:
        root = yaml.compose(text, _Loader)
        return None if root is None else _Builder(source).build(root)
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None
    except OverflowError:
        raise ValueError(
            f"{source} has more than {MAX_VALUES} values, counting each use of an alias"
        ) from None
    except RecursionError:  # ours, or Python's within the parser
        raise ValueError(f"{source} is nested more than {MAX_DEPTH} levels deep") from None
