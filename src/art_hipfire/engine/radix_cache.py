"""The prefix cache: a radix tree of token sequences, with the KV pages and state snapshots that they own.

A page holds one token, so a sequence resumes exactly where the cached tokens end. A recurrent model also
needs a snapshot of its state there. What is evicted from the device is spilled to the host pool while that
has room. This module handles ids and no tensors: it lists the copies to make in `transfers`.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from art_hipfire.engine.memory import MemoryPlan
from art_hipfire.models.tokens import Tokens, common_prefix

_EMPTY = np.zeros(0, np.int32)


class IdPool:
    """A free list of the ids from 1 to `size`. Id 0 is never handed out."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._stack = np.arange(size, 0, -1, dtype=np.int32)

    def allocate(self, count: int) -> Tokens:
        """Take `count` ids. The caller must have made sure that so many are free."""
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def allocate_one(self) -> int:
        """Take one id, several times faster than `allocate` does."""
        self.free -= 1
        return self._stack.item(self.free)

    def release(self, ids: Tokens | list[int]) -> None:
        """Return ids to the pool."""
        self._stack[self.free : self.free + len(ids)] = ids[::-1]
        self.free += len(ids)

    def resize(self, size: int) -> None:
        """Add ids up to `size`, or remove those above it, which must be free."""
        free = self._stack[: self.free]
        free = np.concatenate([np.arange(size, self.size, -1), free[free <= size]])
        self._stack = np.zeros(size, np.int32)
        self._stack[: len(free)] = free
        self.size = size
        self.free = len(free)

    def check(self, held: list[int], what: str) -> None:
        """Raise AssertionError unless each id is either free or in `held`, exactly once."""
        if sorted(held + self._stack[: self.free].tolist()) != list(range(1, self.size + 1)):
            raise AssertionError(
                f"{len(held)} cached and {self.free} free {what} are not the pool's {self.size}"
            )


class HostTransfer(NamedTuple):
    """A copy between the device and the host pool. Transfers are made in order, before the next step."""

    to_host: bool
    is_snapshot: bool  # if so, `device` is one state slot, and otherwise it is pages
    device: Tokens
    host: Tokens


@dataclass(eq=False)
class RadixNode:
    """A stretch of cached tokens. It stays on the device while it has users, or children on the device."""

    parent: "RadixNode | None"
    label: Hashable  # the key in the parent's `children`: the first token, or for a root the scope
    tokens: Tokens
    pages: Tokens
    end: int  # the number of tokens from the root to the end of this node
    state: int = 0  # the state slot that holds the snapshot at `end`, or 0 for none
    host_state: Tokens | None = None  # the host pages that hold that snapshot, if any
    superseded: bool = False  # its conversation has gone on, so the snapshot is not worth spilling
    spilled: bool = False  # `pages` are host pages, as are those of all descendants
    users: int = 0
    device_children: int = 0  # the number of children that are not spilled
    children: dict[Hashable, "RadixNode"] = field(default_factory=dict)

    @property
    def has_state(self) -> bool:
        """Whether a snapshot of the recurrent state at `end` exists, on the device or on the host."""
        return bool(self.state) or self.host_state is not None

    @property
    def evictable(self) -> bool:
        """Whether the node may leave the device.

        A root frees no pages, so it stays while it has any child.
        """
        return not (self.users or self.device_children or self.spilled or (self.children and not self.end))

    def descendants(self) -> Iterator["RadixNode"]:
        """Yield all nodes under this one, parents before their children."""
        stack = list(self.children.values())
        while stack:
            node = stack.pop()
            stack += node.children.values()
            yield node


class RadixCache:
    """One radix tree for each scope, which is a (LoRA key, tenant) pair, and the pools that they share."""

    def __init__(self, plan: MemoryPlan, counts: Counter[str]) -> None:
        self.pages = IdPool(plan.kv_tokens)
        self.host = IdPool(plan.host_pages)
        self.states = IdPool(plan.states)
        self.transfers: deque[HostTransfer] = deque()
        self._plan = plan
        self._counts = counts
        self._roots = RadixNode(None, None, _EMPTY, _EMPTY, 0, users=1)
        self._evictable: OrderedDict[RadixNode, None] = OrderedDict()  # least recently used first
        # Each entry is (node, False) for pages or (node, True) for a snapshot, least recently used first.
        # Snapshots age separately from pages, so those of a conversation's old turns are dropped first.
        self._host_entries: OrderedDict[tuple[RadixNode, bool], None] = OrderedDict()
        self.snapshots: OrderedDict[RadixNode, None] = OrderedDict()

    def root(self, scope: Hashable) -> RadixNode:
        """Return the root of the scope's tree, creating it if needed."""
        return self._roots.children.get(scope) or self._attach(self._roots, scope, _EMPTY, _EMPTY)

    def move_reference(self, old: RadixNode | None, new: RadixNode | None) -> None:
        """Move one user from `old` to `new`. A node that has users is never evicted."""
        if new:
            new.users += 1
            self._evictable.pop(new, None)
            if new.state:
                new.superseded = False
                self.snapshots.move_to_end(new)
        if old:
            old.users -= 1
            if old.evictable:
                self._evictable[old] = None

    def match(self, node: RadixNode, tokens: Tokens) -> list[RadixNode]:
        """Return the path under `node` that matches `tokens`, which is a whole sequence from the root.

        A node that matches only in part is split, so that the path ends exactly where the match does.
        """
        path = []
        while node.end < len(tokens):
            child = node.children.get(int(tokens[node.end]))
            if child is None:
                break
            shared = common_prefix(child.tokens, tokens[node.end :])
            node = child if shared == len(child.tokens) else self._split(node, child, shared)
            path.append(node)
        return path

    def insert(self, node: RadixNode, tokens: Tokens, pages: Tokens) -> RadixNode:
        """Cache `tokens` under `node`, take ownership of `pages[node.end:]`, and return the last node.

        Where the tokens are on the device already, the duplicate pages are freed and `pages` is updated to
        the cached ones.
        """
        for known in self.match(node, tokens):
            if known.spilled:
                self._move_to_device(known, pages[node.end : known.end].copy())
            else:
                self.pages.release(pages[node.end : known.end])
                pages[node.end : known.end] = known.pages
            node = known
        if node.end == len(tokens):
            return node
        return self._attach(node, int(tokens[node.end]), tokens[node.end :].copy(), pages[node.end :].copy())

    def keep_snapshot(self, node: RadixNode, state: int, in_use: Container[int]) -> bool:
        """Take ownership of the slot `state` as the node's snapshot, evicting an older one if needed.

        Returns False if the node has a snapshot already, or if the limit is reached and all snapshots are
        `in_use`.
        """
        if node.state:
            return False
        if len(self.snapshots) >= self._plan.snapshots and not self.evict_snapshot(in_use):
            return False
        node.state = state
        node.superseded = False
        self.snapshots[node] = None
        return True

    def evict_snapshot(self, in_use: Container[int]) -> bool:
        """Free the state slot of the least recently used snapshot. Returns False if all are `in_use`."""
        victim = next((node for node in self.snapshots if node.state not in in_use), None)
        if victim:
            self._evict_snapshot(victim)
        return victim is not None

    def resize_states(self, count: int, *, spill: bool = True) -> None:
        """Set the number of state slots. No running sequence may use one that goes.

        With `spill`, the snapshots in those slots move to the host.
        """
        for node in [node for node in self.snapshots if node.state > count]:
            self._evict_snapshot(node, spill=spill)
        self.states.resize(count)

    def supersede(self, node: RadixNode) -> None:
        """Put the snapshots at and before `node` first in line for eviction, back to the nearest fork."""
        while node.parent and len(node.children) <= 1 and not node.superseded:
            if node.state:
                node.superseded = True
                self.snapshots.move_to_end(node, last=False)
            node = node.parent

    def reserve(self, count: int) -> bool:
        """Evict until `count` pages are free. Returns False if that cannot be done."""
        while self.pages.free < count and self._evictable:
            node = next(iter(self._evictable))
            self._counts["evicted_pages"] += len(node.pages)
            self._counts["evicted_snapshots"] += bool(node.state)
            if not self._spill(node, with_pages=True):
                self._drop(node)
        return self.pages.free >= count

    def fetch(self, path: list[RadixNode]) -> bool:
        """Bring the spilled pages of a path from `match` to the device. Returns False if they do not fit."""
        if not path or not path[-1].spilled:
            return True
        spilled_nodes = [node for node in path if node.spilled]
        for node in path:  # hold the path, so that `reserve` cannot evict it
            self.move_reference(None, node)
        fits = self.reserve(sum(len(node.pages) for node in spilled_nodes))
        for node in spilled_nodes if fits else ():
            pages = self.pages.allocate(len(node.pages))
            self.transfers.append(HostTransfer(False, False, pages, node.pages))
            self._counts["restored_pages"] += len(pages)
            self._move_to_device(node, pages)
        for node in path:
            self.move_reference(node, None)
        return fits

    def restore(self, node: RadixNode, state: int) -> None:
        """Copy the host's snapshot of `node` into a sequence's own state slot."""
        assert node.host_state is not None
        self.transfers.append(HostTransfer(False, True, np.array([state], np.int32), node.host_state))
        self._host_entries.move_to_end((node, True))
        self._counts["restored_snapshots"] += 1

    def forget(self, adapter: int) -> None:
        """Drop everything that was computed under a LoRA that no longer exists."""
        for scope, root in list(self._roots.children.items()):
            if isinstance(scope, tuple) and scope[0] == adapter:
                self._drop(root)

    def check_idle(self) -> None:
        """Raise AssertionError unless no node is in use and every page and state is accounted for."""
        nodes = list(self._roots.descendants())
        for node in nodes:
            if node.users or node.device_children != sum(not x.spilled for x in node.children.values()):
                raise AssertionError("an idle cache has entries that are in use")
        spilled = [node for node in nodes if node.spilled]
        host_states = {node: node.host_state for node in nodes if node.host_state is not None}
        host_entries = {(node, False) for node in spilled} | {(node, True) for node in host_states}
        evictable = {node for node in nodes if node.evictable}
        if set(self._evictable) != evictable or set(self._host_entries) != host_entries:
            raise AssertionError("an idle cache has entries that cannot be evicted")
        device_pages = [page for node in nodes if not node.spilled for page in node.pages.tolist()]
        self.pages.check(device_pages, "pages")
        self.states.check([node.state for node in nodes if node.state], "states")
        held = [*(node.pages for node in spilled), *host_states.values()]
        self.host.check([page for pages in held for page in pages.tolist()], "host pages")

    def _evict_snapshot(self, node: RadixNode, *, spill: bool = True) -> None:
        if spill and (not node.superseded or len(node.children) > 1):
            self._spill(node, with_pages=False)
        self._drop_snapshot(node)
        self._counts["evicted_snapshots"] += 1

    def _attach(self, parent: RadixNode, label: Hashable, tokens: Tokens, pages: Tokens) -> RadixNode:
        self._evictable.pop(parent, None)
        parent.device_children += 1
        node = parent.children[label] = RadixNode(parent, label, tokens, pages, parent.end + len(tokens))
        return node

    def _split(self, parent: RadixNode, node: RadixNode, at: int) -> RadixNode:
        """Split `node` after `at` tokens and return the upper part.

        The lower part stays the same object, so that its users and its snapshot stay valid.
        """
        upper = RadixNode(
            parent, node.label, node.tokens[:at].copy(), node.pages[:at].copy(), parent.end + at
        )
        parent.children[node.label] = upper
        upper.spilled = node.spilled
        upper.device_children = int(not node.spilled)
        node.tokens = node.tokens[at:].copy()
        node.pages = node.pages[at:].copy()
        node.parent = upper
        node.label = int(node.tokens[0])
        upper.children[node.label] = node
        if upper.spilled:
            self._host_entries[upper, False] = None
        return upper

    def _spill(self, node: RadixNode, with_pages: bool) -> bool:
        """Copy the node's snapshot to the host, and optionally move its pages there. Does all or nothing."""
        if not node.end or (self._plan.recurrent and not node.has_state and not node.children):
            return False  # no sequence could resume from this node
        copies_state = bool(node.state) and node.host_state is None
        needed = copies_state * self._plan.snapshot_pages + with_pages * len(node.pages)
        if not self._reserve_host(needed, node):
            return False
        if copies_state:
            state = np.array([node.state], np.int32)
            node.host_state = self._copy_out(True, state, self._plan.snapshot_pages)
            self._host_entries[node, True] = None
        elif node.state:
            self._host_entries.move_to_end((node, True))
        if with_pages:
            host = self._copy_out(False, node.pages, len(node.pages))
            self._release_device_memory(node)
            node.pages = host
            node.spilled = True
            self._host_entries[node, False] = None
            self._queue_for_eviction(node.parent or self._roots)
        return True

    def _copy_out(self, is_snapshot: bool, ids: Tokens, count: int) -> Tokens:
        host = np.sort(self.host.allocate(count))  # sorted, so that adjacent pages go in one copy
        self.transfers.append(HostTransfer(True, is_snapshot, ids, host))
        self._counts["spilled_snapshots" if is_snapshot else "spilled_pages"] += len(ids)
        return host

    def _reserve_host(self, count: int, protected: RadixNode) -> bool:
        """Drop the host's oldest entries until `count` host pages are free. Returns False if that fails."""
        while self.host.free < count <= self.host.size:
            unused = (entry for entry in self._host_entries if not entry[0].users)
            oldest = next((entry for entry in unused if entry[0] is not protected), None)
            if oldest is None:
                break
            node, is_snapshot = oldest
            before = self.host.free
            if is_snapshot:
                self._drop_host_snapshot(node)
            else:
                self._drop(node)
            self._counts["evicted_host_pages"] += self.host.free - before
        return self.host.free >= count

    def _move_to_device(self, node: RadixNode, pages: Tokens) -> None:
        """Give device pages to a spilled node whose parent is on the device."""
        self.host.release(node.pages)
        node.pages = pages
        node.spilled = False
        parent = node.parent or self._roots
        parent.device_children += 1
        self._evictable.pop(parent, None)
        del self._host_entries[node, False]

    def _drop(self, subtree: RadixNode) -> None:
        """Remove a node and all of its descendants."""
        for node in [*reversed(list(subtree.descendants())), subtree]:
            if node.spilled:
                del self._host_entries[node, False]
                self.host.release(node.pages)
            else:
                self._release_device_memory(node)
            self._drop_host_snapshot(node)
        parent = subtree.parent or self._roots
        del parent.children[subtree.label]
        self._queue_for_eviction(parent)

    def _queue_for_eviction(self, parent: RadixNode) -> None:
        """Make a parent the next to be evicted, since it is as old as the child that has just left."""
        if parent.evictable and parent not in self._evictable:
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=False)

    def _release_device_memory(self, node: RadixNode) -> None:
        self._evictable.pop(node, None)
        self.pages.release(node.pages)
        (node.parent or self._roots).device_children -= 1
        if node.state:
            self._drop_snapshot(node)

    def _drop_host_snapshot(self, node: RadixNode) -> None:
        if node.host_state is not None:
            del self._host_entries[node, True]
            self.host.release(node.host_state)
            node.host_state = None

    def _drop_snapshot(self, node: RadixNode) -> None:
        del self.snapshots[node]
        self.states.release([node.state])
        node.state = 0
