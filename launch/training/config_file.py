"""YAML as nested text: every scalar stays as it was typed, since YAML's own guesses make `1e-4` a string."""

from itertools import count

import yaml

MOST_BYTES, MOST_VALUES, DEEPEST = 2**21, 2**15, 16


class _Loader(yaml.BaseLoader):
    """Stops at the limit, where reading on could take minutes."""

    nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.nodes += 1
        if self.nodes > 2 * MOST_VALUES:  # keys are nodes too
            raise OverflowError
        return super().compose_node(parent, index)


def parse(text: str | bytes, source: str) -> object:
    seen = count(1)

    def build(node: yaml.Node, depth: int) -> object:
        if depth > DEEPEST:
            raise RecursionError
        if next(seen) > MOST_VALUES:
            raise OverflowError
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return node.value
        section = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in section:
                fault = (
                    f"the key {key.value!r} stands twice"
                    if isinstance(key.value, str)
                    else "a key must be text"
                )
                raise ValueError(f"{source}, line {key.start_mark.line + 1}: {fault}")
            section[key.value] = build(value, depth + 1)
        return section

    if len(text) > MOST_BYTES:
        raise ValueError(f"{source} is no config: it has more than {MOST_BYTES} bytes")
    try:
        root = yaml.compose(text, _Loader)
        return root and build(root, 0)
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None
    except OverflowError:
        raise ValueError(
            f"{source} has more than {MOST_VALUES} values, counting each use of an alias"
        ) from None
    except RecursionError:
        raise ValueError(f"{source} is nested more than {DEEPEST} levels deep") from None
