"""Who has which places of a store that many sequences share: a tree of their common prefixes, kept on the host."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Node:
    """A run of tokens that follows its parent's. One without `tokens` is a sequence's own room for those to come."""

    parent: "Node | None" = None
    start: int = 0  # the position of its first token
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    places: list[range] = field(default_factory=list)
    users: int = 0  # sequences that pass through it
    is_computed: bool = False
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first tokens

    @property
    def stop(self) -> int:
        return self.start + sum(map(len, self.places))

    def path(self) -> list["Node"]:
        """From the first token's node to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def extents(self, start: int, stop: int) -> Iterator[tuple[range, int]]:
        """Where its tokens between those positions lie: each run of places, and the position of its first."""
        position = self.start
        for run in self.places:
            if part := run[max(0, start - position) : max(0, stop - position)]:
                yield part, max(start, position)
            position += len(run)

    def places_between(self, start: int, stop: int) -> list[range]:
        return [run for run, _ in self.extents(start, stop)]


class Pool:
    """Tokens that no sequence uses stay until their room is needed, and then the longest unused go first."""

    def __init__(self, size: int) -> None:
        self.size, self.in_use, self.free = size, 0, size
        self._gaps = [range(size)]
        self._roots: dict[Hashable, Node] = {}
        self._unused: dict[Node, None] = {}  # oldest first, and children before their parents

    def admit(self, kind: Hashable, tokens: np.ndarray, room: int, wanted_from: int) -> Node | None:
        """Hold `tokens`, shared with others of their `kind`, and `room` for more. None if that does not fit now.

        The nodes that are new, or hold positions from `wanted_from` on, are left to be computed.
        """
        node = self._match(self._roots.setdefault(kind, Node()), tokens)
        self._hold(node)
        new = len(tokens) - node.stop
        if new + room > self.size - self.in_use:
            self.release(node)
            return None
        for known in node.path():
            if known.start < wanted_from < known.stop:
                self._split(known, wanted_from)
            known.is_computed &= known.stop <= wanted_from
        last = Node(node, node.stop, places=self._take(new + room), users=1)
        if new:
            last.tokens = tokens[node.stop :]
            node.children[int(last.tokens[0])] = last
            self._split(last, len(tokens))
        return last

    def release(self, node: Node, tokens: np.ndarray | None = None) -> None:
        """End a use of `node`. If it is a sequence's own room, its first `tokens` stay for later prompts."""
        if node.parent is not None and not len(node.tokens):
            own, node = node, node.parent
            if tokens is not None and len(tokens) and tokens[0] not in node.children:
                cut = own.start + len(tokens)
                kept, own.places = (
                    own.places_between(own.start, cut),
                    own.places_between(cut, own.stop),
                )
                node.children[int(tokens[0])] = node = Node(node, own.start, tokens, kept, 1, True)
            self.in_use -= own.stop - own.start
            self._give_back(own.places)
        for each in reversed(node.path()):
            each.users -= 1
            if not each.users:
                self._unused[each] = None
                self.in_use -= len(each.tokens)

    def _match(self, node: Node, tokens: np.ndarray) -> Node:
        """The node that ends the longest known prefix."""
        while node.stop < len(tokens) and (child := node.children.get(int(tokens[node.stop]))):
            ours = tokens[child.start : child.stop]
            differences = np.flatnonzero(ours != child.tokens[: len(ours)])
            if (common := int(differences[0]) if len(differences) else len(ours)) < len(
                child.tokens
            ):
                return self._split(child, child.start + common)
            node = child
        return node

    def _split(self, node: Node, position: int) -> Node:
        """Give the tokens before `position` to a new parent, and return that."""
        assert node.parent is not None
        count, places = position - node.start, node.places_between(node.start, position)
        upper = Node(
            node.parent,
            node.start,
            node.tokens[:count].copy(),
            places,
            node.users,
            node.is_computed,
        )
        node.parent.children[int(upper.tokens[0])] = upper
        node.places, node.tokens = (
            node.places_between(position, node.stop),
            node.tokens[count:].copy(),
        )
        node.parent, node.start = upper, position
        if len(node.tokens):
            upper.children[int(node.tokens[0])] = node
        return upper

    def _hold(self, node: Node) -> None:
        for each in node.path():
            if not each.users:
                self._unused.pop(each, None)
                self.in_use += len(each.tokens)
            each.users += 1

    def _take(self, count: int) -> list[range]:
        """One run of places if need be at the cost of some unused tokens, or else the fewest."""
        while count and self._unused and self.free < count + self.size // 8:
            if self.free >= count and max(map(len, self._gaps)) >= count:
                break
            self._evict()
        self.in_use, self.free, taken = self.in_use + count, self.free - count, []
        while count:
            gap = min(
                (gap for gap in self._gaps if len(gap) >= count),
                key=len,
                default=max(self._gaps, key=len),
            )
            index = self._gaps.index(gap)
            self._gaps[index : index + 1] = filter(None, [gap[count:]])
            taken.append(gap[:count])
            count -= len(taken[-1])
        return taken

    def _evict(self) -> None:
        node = next(iter(self._unused))
        assert node.parent is not None
        del self._unused[node], node.parent.children[int(node.tokens[0])]
        self._give_back(node.places)

    def _give_back(self, places: list[range]) -> None:
        for run in places:
            self.free += len(run)
            index = bisect_left(self._gaps, run.start, key=lambda gap: gap.start)
            if index < len(self._gaps) and self._gaps[index].start == run.stop:
                run = range(run.start, self._gaps.pop(index).stop)
            if index and self._gaps[index - 1].stop == run.start:
                index -= 1
                run = range(self._gaps.pop(index).start, run.stop)
            self._gaps.insert(index, run)
