"""Finds where a sequence's last tokens have occurred before, and what followed them there.

One hash table of fixed size maps contexts of several lengths to a place that continues them. A new context
overwrites whatever had its row, so old text fades. A lookup hashes and probes for all its sequences at once.
"""

import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np

from art_hipfire.engine.sequence import Sequence
from art_hipfire.models.tokens import Tokens

_CONTEXTS = (1, 2, 3, 6, 16)  # the lengths of match that are indexed
_WINDOW = _CONTEXTS[-1]

# A context's score rises when the same token follows it again, and falls when another does.
_FIRST_SCORE = 1
_TOP_SCORE = 4
_PENALTY = 2
_CONFIDENCE = np.array([0, 1, 1, 2, 2])  # by score
_CONFIDENCES = 3
KINDS = 1 + len(_CONTEXTS) * _CONFIDENCES
# A guess of how often each kind of match is right, by the length of its context and then by its confidence.
PRIOR_ACCEPTANCE = np.append(0, np.add.outer([0.3, 0.45, 0.55, 0.7, 0.8], [-0.15, 0, 0.15]))

_TABLE_ROWS = 1 << 21
_KEY, _SOURCE, _POSITION, _TOKEN, _SCORE = range(5)  # the table's columns
_SOURCE_IDS = 1 << 16
_KEPT_TOKENS = 1 << 23  # of finished sequences
_SOURCE_TOKENS = 256  # what a kept sequence counts for beside its tokens, which bounds their number

_FRESH_TOKENS = 16  # more new tokens of one sequence than this wait in the backlog
_BACKLOG_TOKENS = 1024  # indexed in one lookup
_SPAN_TOKENS = 64  # what taking up a span of the backlog counts for
_BACKLOG_SPANS = 4096


@dataclass(eq=False)
class _Source:
    """The tokens of a sequence, which may outlive it."""

    id: int
    tenant: str
    salt: int  # added to every hash, so that each tenant has contexts of its own
    tokens: Tokens
    prompt_length: int
    length: int = 0  # the tokens that are indexed or in the backlog; those after them may be drafts


_Span = tuple[_Source, int, int]  # a source, and the start and the end of some positions in it


class NgramIndex:
    """Drafts from a sequence's own tokens, and from its tenant's running and finished sequences."""

    def __init__(self) -> None:
        # With `np.zeros`, the first lookups would wait for the system to provide the table's memory.
        self._table = np.full((_TABLE_ROWS, 5), 0, np.int32)
        multipliers = np.random.default_rng(0).integers(1 << 62, size=(_WINDOW, len(_CONTEXTS)))
        self._multipliers = multipliers * (np.arange(_WINDOW, 0, -1)[:, None] <= _CONTEXTS)
        # A sequence that is aborted or fails is forgotten when the engine lets go of it.
        self._running: weakref.WeakKeyDictionary[Sequence, _Source] = weakref.WeakKeyDictionary()
        self._finished: deque[_Source] = deque()
        self._finished_tokens = 0
        self._sources: weakref.WeakValueDictionary[int, _Source] = weakref.WeakValueDictionary()
        self._alive = np.zeros(_SOURCE_IDS, bool)  # which ids `_sources` has, for use on arrays
        self._last_id = 0
        self._backlog: deque[tuple[int, int, int]] = deque(maxlen=_BACKLOG_SPANS)  # (source id, start, end)

    def lookup(self, sequences: list[Sequence], count: int) -> tuple[Tokens, np.ndarray, np.ndarray]:
        """Return tokens [sequences, count] that may follow, how many of each row count, and their kinds.

        They follow the known tokens, so the first stands for a sequence's placeholder if it has one. A kind
        is below `KINDS`, and 0 without a match. Matches of one kind are about equally likely to be right.
        """
        tokens = np.zeros((len(sequences), count), np.int32)
        lengths = [0] * len(sequences)
        if not sequences:
            return tokens, np.zeros(0, int), np.zeros(0, int)
        spans = [self._take_new_tokens(sequence) for sequence in sequences]
        if self._backlog:
            self._index_backlog()
        keys, rows = self._index(spans)

        entries = self._table.take(rows, 0)
        kinds = (_FIRST_KINDS + _CONFIDENCE.take(entries[..., _SCORE])) * self._holds(entries, keys)
        places = entries[np.arange(len(spans)), kinds.argmax(1), _SOURCE : _POSITION + 1].tolist()
        kinds = kinds.max(1)
        for row in kinds.nonzero()[0].tolist():
            source_id, start = places[row]
            source = self._sources.get(source_id)
            # Hashes can collide and ids are reused, so the salt alone would not keep tenants apart.
            if source and source.tenant == spans[row][0].tenant and start < source.length:
                length = lengths[row] = min(count, source.length - start)
                tokens[row, :length] = source.tokens[start : start + length]
            else:
                kinds[row] = 0
        return tokens, np.array(lengths), kinds

    def finish(self, sequence: Sequence) -> None:
        """Keep a copy of a sequence's tokens for later lookups, which index them."""
        source = self._running.pop(sequence, None) or self._new_source(sequence)
        known = sequence.length - sequence.placeholders
        if known > source.length:
            self._backlog.append((source.id, source.length, known))
        source.tokens = source.tokens[:known].copy()
        source.length = known
        self._finished.append(source)
        self._finished_tokens += known + _SOURCE_TOKENS
        while self._finished_tokens > _KEPT_TOKENS:
            self._finished_tokens -= self._finished.popleft().length + _SOURCE_TOKENS

    def _new_source(self, sequence: Sequence) -> _Source:
        self._last_id = self._last_id % (_SOURCE_IDS - 1) + 1  # An empty row of the table has the id 0.
        tenant = sequence.request.tenant
        source = _Source(self._last_id, tenant, hash(tenant), sequence.buffer, sequence.prompt_length)
        self._sources[source.id] = source
        self._alive[source.id] = True
        weakref.finalize(source, self._alive.__setitem__, source.id, False)
        return source

    def _take_new_tokens(self, sequence: Sequence) -> _Span:
        """Return the positions that the sequence has gained. If they are many, the backlog gets them."""
        source = self._running.get(sequence)
        if source is None:
            source = self._running[sequence] = self._new_source(sequence)
        start = source.length
        end = source.length = sequence.length - sequence.placeholders
        if end - start > _FRESH_TOKENS or not start:
            self._backlog.append((source.id, start, end))
            start = end
        return source, start, end

    def _index_backlog(self) -> None:
        """Index a bounded number of tokens, the newest first."""
        budget = _BACKLOG_TOKENS
        while self._backlog and budget > 0:
            source_id, start, end = self._backlog.pop()
            budget -= _SPAN_TOKENS
            source = self._sources.get(source_id)
            if source is None or end > source.length:
                continue
            if end > source.prompt_length:
                spans = [(source, max(start, source.prompt_length, end - _BACKLOG_TOKENS), end)]
                reached = spans[0][1]
            else:
                spans, reached = self._unknown_blocks(source, start, end)
            if reached > start:
                self._backlog.append((source_id, start, reached))
            if spans:
                self._index(spans)
                budget -= sum(end - start for _, start, end in spans)

    def _unknown_blocks(self, source: _Source, start: int, end: int) -> tuple[list[_Span], int]:
        """Search a prompt backwards for blocks that the table lacks. Returns them, and how far it came.

        Siblings and later turns repeat most of a prompt, and one probe shows that a whole block is known.
        """
        start = max(start, end - 8 * _BACKLOG_TOKENS)
        lasts = np.arange(end - 1, start - 1, -_WINDOW)
        text = np.concatenate(_with_context(source, start, end))
        keys, rows = self._hash(text, lasts - start, source.salt)
        entries = self._table.take(rows[:, -1], 0)
        known = self._holds(entries, keys[:, -1]) & (entries[:, _TOKEN] == source.tokens[lasts])
        most = _BACKLOG_TOKENS // _WINDOW
        ends = (lasts[~known][:most] + 1).tolist()
        spans = [(source, max(start, end - _WINDOW), end) for end in reversed(ends)]
        return spans, spans[0][1] if len(spans) == most else start

    def _index(self, spans: list[_Span]) -> tuple[np.ndarray, np.ndarray]:
        """Enter every position of the spans. Returns `_hash` of the contexts at which the spans end."""
        pieces = []
        counts = []
        fields = []
        at_ends = []
        offset = total = 0
        for source, start, end in spans:
            pieces += _with_context(source, start, end)
            counts.append(end - start)
            fields += (offset - total, start - offset, source.id, source.salt)
            total += end - start
            offset += end - start + _WINDOW
            at_ends += (offset - _WINDOW, 0, 0, source.salt)
        text = np.concatenate(pieces)
        # There is a row for each position, and then one for each end.
        windows, shifts, ids, salts = (
            np.array(fields + at_ends).reshape(-1, 4).repeat(counts + [1] * len(spans), 0).T
        )
        own = windows[:total]
        own += np.arange(total)
        keys, rows = self._hash(text, windows, salts[:, None])
        if total:
            new = np.empty((total, len(_CONTEXTS), 5), np.int32)
            new[..., _KEY] = keys[:total]
            new[..., _SOURCE] = ids[:total, None]
            new[..., _POSITION] = (own + shifts[:total])[:, None]
            new[..., _TOKEN] = text[_WINDOW:].take(own)[:, None]
            self._enter(rows[:total], new)
        return keys[total:], rows[total:]

    def _enter(self, rows: np.ndarray, new: np.ndarray) -> None:
        """Count a vote for or against each known context's token, and write the entries that replace one.

        An entry that is confirmed keeps its place, since the earlier place has more tokens after it.
        """
        old = self._table.take(rows, 0)
        known = self._holds(old, new[..., _KEY])
        voted = old[..., _SCORE] + np.where(old[..., _TOKEN] == new[..., _TOKEN], 1, -_PENALTY)
        np.copyto(new, old, where=(known & (voted >= 0))[..., None])
        new[..., _SCORE] = np.where(known, np.minimum(np.maximum(voted, 0), _TOP_SCORE), _FIRST_SCORE)
        self._table[rows] = new

    def _hash(
        self, text: Tokens, starts: np.ndarray, salt: int | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys and the table's rows [starts, contexts] of the windows of `text` at `starts`."""
        hashes = text.take(starts[:, None] + _OFFSETS) @ self._multipliers + salt
        return hashes.astype(np.int32), hashes >> 40 & (_TABLE_ROWS - 1)

    def _holds(self, entries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether each entry is that of its key, and its source is still kept."""
        return (entries[..., _KEY] == keys) & self._alive.take(entries[..., _SOURCE])


_OFFSETS = np.arange(_WINDOW)
_FIRST_KINDS = 1 + _CONFIDENCES * np.arange(len(_CONTEXTS))


def _with_context(source: _Source, start: int, end: int) -> tuple[Tokens, ...]:
    """Return pieces that join to a window's worth of tokens before `start`, and the tokens up to `end`."""
    if start >= _WINDOW:
        return (source.tokens[start - _WINDOW : end],)
    return np.full(_WINDOW - start, -1, np.int32), source.tokens[:end]
