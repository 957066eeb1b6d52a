"""Which places of a shared store each sequence has: a tree of common prefixes, kept on the host.

A token's *position* is its number in its sequence, and its *place* is its number in the store.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .states import States

# To get one run of places, unused tokens are evicted until 1/8 of the pool would be left free.
_SLACK_DIVISOR = 8


@dataclass(eq=False)
class Node:
    """A run of tokens that follows its parent's.

    A node without `tokens` is a root, or else one sequence's own room for the tokens to come.
    """

    parent: "Node | None" = None
    start: int = 0  # the position of its first token
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    places: list[range] = field(default_factory=list)
    users: int = 0  # the sequences that pass through it
    is_computed: bool = False  # whether its K and V are in the store
    states: States = field(default_factory=dict)  # the recurrent ones at its end, if they are kept
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first tokens

    @property
    def stop(self) -> int:
        """The position after its last place."""
        return self.start + sum(map(len, self.places))

    def path(self) -> list["Node"]:
        """Return the nodes from that of the sequence's first token to this one."""
        nodes = []
        node = self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def extents(self, start: int, stop: int) -> Iterator[tuple[range, int]]:
        """Yield each run of its places between those positions, with the position of its first."""
        position = self.start
        for run in self.places:
            wanted = run[max(0, start - position) : max(0, stop - position)]
            if wanted:
                yield wanted, max(start, position)
            position += len(run)

    def places_between(self, start: int, stop: int) -> list[range]:
        """Return the runs of its places between those positions."""
        return [run for run, _ in self.extents(start, stop)]


class Pool:
    """Hands out the places of a store, so that a prefix which sequences share is stored once.

    Tokens that no sequence uses stay until their places are needed. Then those go first that have
    been unused for longest.

    Args:
        size: The number of places.
        kept_states: For a model with recurrent layers, how many nodes keep their states between
            prompts. A prompt is then computed from the last node on its path that has them.

    Attributes:
        size: The number of places.
        in_use: How many of them belong to a sequence.
        free: How many of them hold nothing. The rest hold unused tokens.
    """

    def __init__(self, size: int, kept_states: int | None = None) -> None:
        self.size = size
        self.kept_states = kept_states
        self._with_states: dict[Node, None] = {}  # in the order of their last use
        self.in_use = 0
        self.free = size
        self._gaps = [range(size)]  # the free places, in order
        self._roots: dict[Hashable, Node] = {}
        self._unused: dict[Node, None] = {}  # oldest first, and children before their parents

    def allocate(
        self, kind: Hashable, tokens: np.ndarray, room: int, wanted_from: int
    ) -> Node | None:
        """Allocate places for a new sequence.

        Args:
            kind: Only sequences of one kind share prefixes.
            tokens: The ids of its prompt.
            room: How many more tokens it may add.
            wanted_from: The first position that must be computed even if it is stored already.
                The nodes from there on, and the new ones, are left with `is_computed` False.

        Returns:
            The node of its own room, which ends its path. None if it does not fit now.
        """
        prefix = self._longest_prefix(self._roots.setdefault(kind, Node()), tokens)
        self._add_user(prefix)
        new = len(tokens) - prefix.stop
        if new + room > self.size - self.in_use:
            self.release(prefix)
            return None

        for node in prefix.path():
            if node.start < wanted_from < node.stop:
                self._split(node, wanted_from)
            if node.stop > wanted_from:
                node.is_computed = False
        if self.kept_states is not None:
            _recompute_from_last_states(prefix, wanted_from)

        end = Node(prefix, prefix.stop, places=self._take_places(new + room), users=1)
        if new:
            end.tokens = tokens[prefix.stop :]
            prefix.children[int(end.tokens[0])] = end
            self._split(end, len(tokens))  # the new tokens move into a parent, and the room stays
        return end

    def keep_states(self, nodes: Iterable[Node]) -> None:
        """Note that `nodes` were just used, and drop the states for which there is no room.

        Call it only while all nodes are computed. The states at a fork go last, since more prompts
        are likely to come by there.
        """
        for node in nodes:
            if node.states:
                self._with_states.pop(node, None)
                self._with_states[node] = None
        surplus = len(self._with_states) - (self.kept_states or 0)
        by_worth = sorted(self._with_states, key=lambda node: len(node.children) > 1)
        for node in by_worth[: max(0, surplus)]:
            self._drop_states(node)

    def _drop_states(self, node: Node) -> None:
        self._with_states.pop(node, None)
        node.states = {}

    def release(self, node: Node, tokens: np.ndarray | None = None) -> None:
        """End one use of the path to `node`.

        If `node` is a sequence's own room, the `tokens` at its start stay for later prompts.
        """
        if node.parent is not None and len(node.tokens) == 0:
            node = self._release_room(node, tokens)
        for each in reversed(node.path()):
            each.users -= 1
            if each.users == 0:
                self._unused[each] = None
                self.in_use -= len(each.tokens)

    def _release_room(self, room: Node, tokens: np.ndarray | None) -> Node:
        """Free a sequence's own room but for its `tokens`, and return the new end of its path."""
        end = room.parent
        assert end is not None
        if tokens is not None and len(tokens) and tokens[0] not in end.children:
            filled_up_to = room.start + len(tokens)
            filled = room.places_between(room.start, filled_up_to)
            room.places = room.places_between(filled_up_to, room.stop)
            kept = Node(end, room.start, tokens, places=filled, users=1, is_computed=True)
            end.children[int(tokens[0])] = kept
            end = kept
        self.in_use -= sum(map(len, room.places))
        self._free_places(room.places)
        return end

    def _longest_prefix(self, root: Node, tokens: np.ndarray) -> Node:
        """Return the node that ends the longest known prefix, splitting one if need be."""
        node = root
        while node.stop < len(tokens):
            child = node.children.get(int(tokens[node.stop]))
            if child is None:
                break
            common = _common_length(tokens[child.start : child.stop], child.tokens)
            if common < len(child.tokens):
                return self._split(child, child.start + common)
            node = child
        return node

    def _split(self, node: Node, position: int) -> Node:
        """Give the tokens before `position` to a new parent, and return that."""
        assert node.parent is not None
        count = position - node.start
        parent = Node(
            parent=node.parent,
            start=node.start,
            tokens=node.tokens[:count].copy(),
            places=node.places_between(node.start, position),
            users=node.users,
            is_computed=node.is_computed,
        )
        node.parent.children[int(parent.tokens[0])] = parent
        node.places = node.places_between(position, node.stop)
        node.tokens = node.tokens[count:].copy()
        node.parent = parent
        node.start = position
        if len(node.tokens):
            parent.children[int(node.tokens[0])] = node
        return parent

    def _add_user(self, end: Node) -> None:
        """Begin one use of the path to `end`, which keeps it from eviction."""
        for node in end.path():
            if node.users == 0:
                self._unused.pop(node, None)
                self.in_use += len(node.tokens)
            node.users += 1

    def _take_places(self, count: int) -> list[range]:
        """Take `count` places: one run if evicting a few tokens allows it, or else the fewest."""
        while count and self._unused and self.free < count + self.size // _SLACK_DIVISOR:
            if self.free >= count and max(map(len, self._gaps)) >= count:
                break
            self._evict_oldest()
        self.in_use += count
        self.free -= count

        taken = []
        while count:
            gap = self._best_gap(count)
            run = gap[:count]
            rest = gap[count:]
            index = self._gaps.index(gap)
            if rest:
                self._gaps[index] = rest
            else:
                del self._gaps[index]
            taken.append(run)
            count -= len(run)
        return taken

    def _best_gap(self, count: int) -> range:
        """Return the smallest gap that has `count` places, or else the largest."""
        large_enough = [gap for gap in self._gaps if len(gap) >= count]
        if large_enough:
            return min(large_enough, key=len)
        return max(self._gaps, key=len)

    def _evict_oldest(self) -> None:
        node = next(iter(self._unused))
        assert node.parent is not None
        del self._unused[node]
        self._drop_states(node)
        del node.parent.children[int(node.tokens[0])]
        self._free_places(node.places)

    def _free_places(self, places: list[range]) -> None:
        """Turn each run into a gap, and join it with the gaps that it touches."""
        for run in places:
            self.free += len(run)
            index = bisect_left(self._gaps, run.start, key=lambda gap: gap.start)
            if index < len(self._gaps) and self._gaps[index].start == run.stop:
                after = self._gaps.pop(index)
                run = range(run.start, after.stop)
            if index > 0 and self._gaps[index - 1].stop == run.start:
                index -= 1
                before = self._gaps.pop(index)
                run = range(before.start, run.stop)
            self._gaps.insert(index, run)


def _recompute_from_last_states(end: Node, wanted_from: int) -> None:
    """Mark the path's nodes from the last one before `wanted_from` that has states, or will have.

    Their K and V are in the store, but a recurrent layer cannot start in the middle of a text.
    """
    before = [node for node in end.path() if node.stop <= wanted_from]
    for node in reversed(before):
        if node.states or not node.is_computed:
            return
        node.is_computed = False


def _common_length(tokens: np.ndarray, known: np.ndarray) -> int:
    """Return how many first `tokens` equal those of `known`, which is at least as long."""
    differences = np.flatnonzero(tokens != known[: len(tokens)])
    if len(differences):
        return int(differences[0])
    return len(tokens)
