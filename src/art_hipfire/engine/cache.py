"""Who holds which KV page and state slot, and the radix index that finds them again. No tensors.

A page holds one token, so a sequence resumes exactly where the cached tokens end.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from art_hipfire.network.tokens import Tokens, common_prefix

_NOTHING = np.zeros(0, np.int32)


class Pool:
    """The ids from 1 to `size`. Id 0 is never handed out."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._stack = np.arange(size, 0, -1, dtype=np.int32)

    def take(self, count: int) -> Tokens:
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give(self, ids: Tokens | list[int]) -> None:
        self._stack[self.free : self.free + len(ids)] = ids[::-1]
        self.free += len(ids)

    def check(self, held: list[int], what: str) -> None:
        if sorted(held + self._stack[: self.free].tolist()) != list(range(1, self.size + 1)):
            raise AssertionError(
                f"{len(held)} cached and {self.free} free {what} are not the pool's {self.size}"
            )


@dataclass(eq=False)
class Node:
    """A stretch of cached tokens. It stays while it has users or children."""

    parent: "Node | None"
    label: Hashable  # its key in its parent: the first token, or for a root the scope
    tokens: Tokens
    pages: Tokens
    end: int  # tokens from the root to its last
    state: int = 0  # the snapshot of the recurrent state at `end`, if any
    users: int = 0
    children: dict[Hashable, "Node"] = field(default_factory=dict)

    def below(self) -> Iterator["Node"]:
        """Its descendants, each before its own."""
        stack = list(self.children.values())
        while stack:
            node = stack.pop()
            stack += node.children.values()
            yield node


class Cache:
    def __init__(self, pages: int, slots: int, snapshots: int, counts: Counter[str]) -> None:
        self.pages, self.states = Pool(pages), Pool(slots + snapshots)
        self._budget, self._counts = snapshots, counts
        self._top = Node(None, None, _NOTHING, _NOTHING, 0, users=1)
        self._idle: OrderedDict[Node, None] = OrderedDict()  # unused leaves, least recent first
        self.snapshots: OrderedDict[Node, None] = OrderedDict()

    def root(self, scope: Hashable) -> Node:
        return self._top.children.get(scope) or self._attach(self._top, scope, _NOTHING, _NOTHING)

    def move(self, old: Node | None, new: Node | None) -> None:
        """One user lets go of `old` and holds `new`."""
        if new:
            new.users += 1
            self._idle.pop(new, None)
            if new.state:
                self.snapshots.move_to_end(new)
        if old:
            old.users -= 1
            if not old.users and not old.children:
                self._idle[old] = None

    def match(self, node: Node, tokens: Tokens) -> list[Node]:
        """The nodes below `node` that `tokens`, a whole sequence from the root, runs through."""
        path = []
        while node.end < len(tokens) and (child := node.children.get(int(tokens[node.end]))):
            shared = common_prefix(child.tokens, tokens[node.end :])
            node = child if shared == len(child.tokens) else self._split(node, child, shared)
            path.append(node)
        return path

    def insert(self, node: Node, tokens: Tokens, pages: Tokens) -> Node:
        """Take over `pages[node.end:]`. Where the index has those tokens, `pages` is pointed at its copy."""
        for known in self.match(node, tokens):
            self.pages.give(pages[node.end : known.end])
            pages[node.end : known.end] = known.pages
            node = known
        if node.end == len(tokens):
            return node
        return self._attach(node, int(tokens[node.end]), tokens[node.end :].copy(), pages[node.end :].copy())

    def keep(self, node: Node, state: int, in_use: Container[int]) -> bool:
        """Take over `state` as the snapshot of `node`, unless it has one or all the others are in use."""
        if node.state:
            return False
        if len(self.snapshots) >= self._budget:
            victim = next((other for other in self.snapshots if other.state not in in_use), None)
            if victim is None:
                return False
            self._drop_snapshot(victim)
            self._counts["evicted_snapshots"] += 1
        node.state, self.snapshots[node] = state, None
        return True

    def reserve(self, count: int) -> bool:
        """Evict until `count` pages are free; False if that cannot be done."""
        while self.pages.free < count and self._idle:
            node = next(iter(self._idle))
            self._counts["evicted_pages"] += len(node.pages)
            self._counts["evicted_snapshots"] += bool(node.state)
            self._drop(node)
        return self.pages.free >= count

    def forget(self, adapter: int) -> None:
        """Drop what was computed under an adapter that nobody can ask for again."""
        for scope, root in list(self._top.children.items()):
            if isinstance(scope, tuple) and scope[0] == adapter:
                for node in [*reversed(list(root.below())), root]:
                    self._drop(node)

    def check_idle(self) -> None:
        nodes = list(self._top.below())
        if any(node.users for node in nodes) or set(self._idle) != {x for x in nodes if not x.children}:
            raise AssertionError("an idle cache has entries that are in use or cannot be evicted")
        self.pages.check([page for node in nodes for page in node.pages.tolist()], "pages")
        self.states.check([node.state for node in nodes if node.state], "states")

    def _attach(self, parent: Node, label: Hashable, tokens: Tokens, pages: Tokens) -> Node:
        self._idle.pop(parent, None)
        node = parent.children[label] = Node(parent, label, tokens, pages, parent.end + len(tokens))
        return node

    def _split(self, parent: Node, node: Node, at: int) -> Node:
        """The lower part stays the same object, so that its users and snapshot stay right."""
        upper = self._attach(parent, node.label, node.tokens[:at].copy(), node.pages[:at].copy())
        node.tokens, node.pages = node.tokens[at:].copy(), node.pages[at:].copy()
        node.parent, node.label = upper, int(node.tokens[0])
        upper.children[node.label] = node
        return upper

    def _drop(self, node: Node) -> None:
        del self._idle[node]
        self.pages.give(node.pages)
        if node.state:
            self._drop_snapshot(node)
        parent = node.parent or self._top
        del parent.children[node.label]
        if not parent.users and not parent.children:
            self._idle[parent] = None
            self._idle.move_to_end(parent, last=False)

    def _drop_snapshot(self, node: Node) -> None:
        del self.snapshots[node]
        self.states.give([node.state])
        node.state = 0
