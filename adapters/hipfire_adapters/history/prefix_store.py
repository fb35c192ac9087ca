"""Stores each sampled turn's tokens, so that later prompts can splice them in."""

from collections import Counter, OrderedDict
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Protocol, Self

from hipfire_adapters.common.digests import digest
from hipfire_adapters.dialects.codec import Piece
from hipfire_adapters.history.certificate_policy import Policy

_ENTRY_OVERHEAD_TOKENS = 128
# Keys are small and outlive their entries, so that an evicted answer still makes its twin ambiguous.
_TOKENS_PER_KEY = 8


@dataclass(frozen=True, kw_only=True)
class PrefixEntry:
    """One turn's own tokens. `context` and `parent` stand for everything before them."""

    id: str  # the id of its observation
    session: str
    parent: str | None  # the nearest earlier entry that its prompt used
    context: str  # the digest of the prompt up to this turn

    ids: tuple[int, ...]  # the generation prompt, the sample, and an end token if the sample had none
    text: str  # `ids`, decoded
    reasoning: str
    reasoning_length: int  # how many of `ids` reach to the end of certified reasoning, or 0
    action: str  # the digest of what the visible text and calls mean
    objection: str | None  # why the certificate is not complete, or None if it is
    call_ids: tuple[str, ...] = ()

    scope: str = ""
    policy: str = ""
    seal: str = ""  # the digest of all the other fields

    def sealed(self, scope: str, policy: str) -> "PrefixEntry":
        """A copy with that scope and policy label, and a seal over both and the rest."""
        labelled = replace(self, scope=scope, policy=policy)
        entry = replace(labelled, seal=labelled._digest())
        vars(entry)["intact"] = True  # This spares `intact` the same digest. A changed copy does not keep it.
        return entry

    @cached_property
    def intact(self) -> bool:
        """Whether the seal matches the other fields."""
        return self.seal == self._digest()

    @cached_property
    def whole(self) -> Piece:
        """All of `ids`, as a piece of a prompt."""
        return Piece.of(self.ids)

    def _digest(self) -> str:
        return digest(*(getattr(self, field.name) for field in fields(self) if field.name != "seal"))


@dataclass(frozen=True, slots=True)
class PrefixLookup:
    """The entry that a lookup key leads to. Once different tokens have shared a key, it leads to none."""

    id: str | None
    tokens: str  # the digest of the tokens that a hit would splice


AMBIGUOUS_LOOKUP = PrefixLookup(None, "")


class PrefixStorage(Protocol):
    """What a `ScopedStore` needs, in this process or in Redis."""

    def get(self, scope: str, id: str) -> PrefixEntry | None:
        """The entry with that id."""
        ...

    def put(self, scope: str, entry: PrefixEntry) -> None:
        """Add or replace an entry."""
        ...

    def remove(self, scope: str, id: str) -> None:
        """Delete an entry, if it is there."""
        ...

    def find(self, scope: str, key: str) -> PrefixLookup | None:
        """What a lookup key leads to."""
        ...

    def file(self, scope: str, key: str, lookup: PrefixLookup) -> None:
        """Set a lookup key. If it already stands for other tokens, it becomes ambiguous."""
        ...

    def unfile(self, scope: str, key: str) -> None:
        """Delete a lookup key, if it is there."""
        ...


class PrefixStore:
    """An LRU of entries and lookup keys, for any number of scopes. A `ScopedStore` checks what it returns."""

    def __init__(self, tokens: int) -> None:
        """`tokens` bounds the size of all entries together."""
        self._max_tokens = tokens
        self._entries: OrderedDict[tuple[str, str], PrefixEntry] = OrderedDict()
        self._keys: OrderedDict[tuple[str, str], PrefixLookup] = OrderedDict()
        self._pins: Counter[tuple[str, str]] = Counter()
        self.tokens = 0
        self.evictions = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, scope: str, id: str) -> PrefixEntry | None:
        """The entry with that id, which becomes the most recently used."""
        entry = self._entries.get((scope, id))
        if entry:
            self._entries.move_to_end((scope, id))
        return entry

    def put(self, scope: str, entry: PrefixEntry) -> None:
        """Add or replace an entry, and evict others if the store is full."""
        self.remove(scope, entry.id)
        self._entries[scope, entry.id] = entry
        self.tokens += _size(entry)
        if self.tokens > self._max_tokens:
            self._evict()

    def remove(self, scope: str, id: str) -> None:
        """Delete an entry, if it is there."""
        entry = self._entries.pop((scope, id), None)
        if entry:
            self.tokens -= _size(entry)

    def find(self, scope: str, key: str) -> PrefixLookup | None:
        """What a lookup key leads to."""
        lookup = self._keys.get((scope, key))
        if lookup:
            self._keys.move_to_end((scope, key))
        return lookup

    def file(self, scope: str, key: str, lookup: PrefixLookup) -> None:
        """Set a lookup key. If it already stands for other tokens, it becomes ambiguous."""
        old = self.find(scope, key)
        self._keys[scope, key] = lookup if not old or old.tokens == lookup.tokens else AMBIGUOUS_LOOKUP
        if len(self._keys) > max(self._max_tokens // _TOKENS_PER_KEY, 4096):
            self._keys.popitem(last=False)

    def unfile(self, scope: str, key: str) -> None:
        """Delete a lookup key, if it is there."""
        self._keys.pop((scope, key), None)

    def pin(self, scope: str, id: str) -> None:
        """Evict this entry and its ancestors last, until it is unpinned."""
        self._pins[scope, id] += 1

    def unpin(self, scope: str, id: str) -> None:
        """Undo one `pin`."""
        self._pins[scope, id] -= 1
        if self._pins[scope, id] <= 0:
            del self._pins[scope, id]

    def _evict(self) -> None:
        """Free a tenth more than is needed, so that the walk over pinned entries is rare.

        A scope that holds no more than an equal share loses nothing, so no tenant can push another out.
        """
        scope_tokens: Counter[str] = Counter()
        for (scope, _), entry in self._entries.items():
            scope_tokens[scope] += _size(entry)
        equal_share = 0.9 * self._max_tokens / len(scope_tokens)
        pinned: set[tuple[str, str]] = set()
        for scope, id in self._pins:
            while (scope, id) in self._entries and (scope, id) not in pinned:
                pinned.add((scope, id))
                id = self._entries[scope, id].parent or ""
        for scope, id in sorted(self._entries, key=pinned.__contains__):
            if self.tokens <= self._max_tokens * (1 if (scope, id) in pinned else 0.9):
                break
            if scope_tokens[scope] > equal_share:
                scope_tokens[scope] -= _size(self._entries[scope, id])
                self.remove(scope, id)
                self.evictions += 1


def _size(entry: PrefixEntry) -> int:
    return len(entry.ids) + _ENTRY_OVERHEAD_TOKENS


class ScopedStore:
    """The view of a storage for one policy, model and tenant. It checks every entry that it reads."""

    def __init__(self, storage: PrefixStorage, policy: Policy, model: str, tenant: str) -> None:
        """`model` is the digest of the tokenizer, the template and the dialect."""
        self.storage = storage
        self.scope = digest(policy.name, policy.version, model, tenant)
        self._policy_label = policy.label

    def over(self, storage: PrefixStorage) -> Self:
        """The same scope in another storage."""
        view = copy(self)
        view.storage = storage
        return view

    def is_valid(self, entry: PrefixEntry) -> bool:
        """Whether the entry was sealed under this scope and policy, and has not changed since."""
        return entry.scope == self.scope and entry.policy == self._policy_label and entry.intact

    def add(self, entry: PrefixEntry, findable: bool = True) -> None:
        """Seal and store a trusted entry. If it is `findable`, requests outside its session can match it."""
        entry = entry.sealed(self.scope, self._policy_label)
        keys = _session_keys(entry)
        if findable:
            keys[digest(entry.context, None, entry.action, entry.reasoning)] = entry.whole.digest
        for key, tokens in keys.items():
            self.storage.file(self.scope, key, PrefixLookup(entry.id, tokens))
        self.storage.put(self.scope, entry)

    def mark_ambiguous(self, entry: PrefixEntry) -> None:
        """Record that the entry's session has given the same answer in other tokens."""
        self.storage.file(
            self.scope, digest(entry.context, entry.session, entry.action, None), AMBIGUOUS_LOOKUP
        )

    def get(self, id: str | None) -> PrefixEntry | None:
        """The valid entry of that observation."""
        entry = self.storage.get(self.scope, id) if id else None
        return entry if entry and entry.id == id and self.is_valid(entry) else None

    def by_call(self, call_id: str) -> PrefixEntry | None:
        """The valid entry of the turn that made this call."""
        lookup = self.storage.find(self.scope, call_id)
        entry = self.get(lookup.id) if lookup else None
        return entry if entry and call_id in entry.call_ids else None

    def by_meaning(
        self, context: str, session: str | None, action: str | None, reasoning: str | None
    ) -> PrefixEntry | str | None:
        """The one entry that matches, "ambiguous", "evicted", or None if there never was one.

        Within a session, an `action` or `reasoning` of None matches any.
        """
        lookup = self.storage.find(self.scope, digest(context, session, action, reasoning))
        if lookup is None:
            return None
        if lookup.id is None:
            return "ambiguous"
        entry = self.get(lookup.id)
        if (
            entry
            and entry.context == context
            and session in (None, entry.session)
            and action in (None, entry.action)
            and reasoning in (None, entry.reasoning)
        ):
            return entry
        return "evicted"

    def forget(self, id: str) -> None:
        """Delete a released session's entry. Its key outside the session stays, to detect ambiguity."""
        entry = self.get(id)
        for key in _session_keys(entry) if entry else ():
            self.storage.unfile(self.scope, key)
        self.storage.remove(self.scope, id)


def _session_keys(entry: PrefixEntry) -> dict[str, str]:
    """The keys by which an entry's own session finds it, each with the digest of what a hit would splice."""
    place = (entry.context, entry.session)
    keys = dict.fromkeys([*entry.call_ids, digest(*place, entry.action, None)], entry.whole.digest)
    if entry.reasoning:
        keys[digest(*place, entry.action, entry.reasoning)] = entry.whole.digest
        keys[digest(*place, None, entry.reasoning)] = Piece.of(entry.ids[: entry.reasoning_length]).digest
    return keys
