"""Parsing a sample as it comes, with the same result however its tokens are grouped.

A parser accounts for every span of the sample, or sets a flag to say that it did not.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from hipfire_adapters.common.records import Tool
from hipfire_adapters.dialects.codec import SURROGATE, Codec, Detokenizer, StopStrings, overlap
from hipfire_adapters.dialects.reasoning import Thinking, ThinkTags
from hipfire_adapters.schemas.values import ParsedCall

DeltaKind = Literal["reasoning", "content"]
Delta = tuple[DeltaKind, str]

MAX_CLOSERS_TRIED = 16  # A JSON string may quote a call's closing tag, so the first one need not end it.
_LOSSY_FLAGS = frozenset({"duplicate_key", "dropped_text", "text_after_call", "late_reasoning"})


@dataclass(frozen=True, slots=True)
class Parsed:
    """What a whole sample says."""

    reasoning: str
    content: str
    calls: tuple[ParsedCall, ...]
    flags: tuple[str, ...]
    reasoning_tokens: int = 0
    reasoning_closed: bool = False  # Whether the closing tag ends exactly at token `reasoning_tokens`.

    @property
    def lossy(self) -> bool:
        """Whether the sample says something that the parsed message does not."""
        return not _LOSSY_FLAGS.isdisjoint(self.flags)


class Parser(Protocol):
    """Reads one sample. The deltas that it gives add up to the parsed reasoning and content."""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the sample."""
        ...

    def feed(self, *ids: int) -> list[Delta]:
        """Take any tokens but the one that ends the turn, and give the text that can be streamed now.

        If there are stop strings, tokens must come one at a time.
        """
        ...

    def resume(self) -> None:
        """The sample continues a text, so whitespace at its start is kept. Call this before `feed`."""
        ...

    def finish(self, finished: bool) -> tuple[list[Delta], Parsed]:
        """Give the text that was held back, and the result.

        A sample that was cut short is not `finished`. It releases no call, whose text becomes content.
        """
        ...


class TaggedCalls(Protocol):
    """A format in which each call stands between two tags."""

    start: str
    end: str
    quotes_tags: bool  # Whether a string in a call may hold the text of the closing tag.

    def parse(self, body: str, tools: Mapping[str, Tool]) -> ParsedCall:
        """Read the text between the tags. Raises ValueError if it is not a call."""
        ...


class MarkedText:
    """Decodes a sample so that a tag's added token differs from the same text spelled out.

    Each such token becomes a mark: a lone surrogate, which no text can hold.
    """

    def __init__(self, codec: Codec, tag_ids: Mapping[str, int], stop: Sequence[str]) -> None:
        self._marks = {token: chr(0xD801 + number) for number, token in enumerate(tag_ids)}
        self._spellings = {ord(mark): token for token, mark in self._marks.items()}
        self.has_marks = bool(self._marks)
        self.detokenizer = Detokenizer(codec, marks={tag_ids[t]: mark for t, mark in self._marks.items()})
        self.stop_strings = StopStrings(stop, self._spellings)

    def mark(self, tag: str) -> str:
        """The tag as the detokenizer gives it."""
        for token, mark in self._marks.items():
            tag = tag.replace(token, mark)
        return tag

    def spell(self, text: str) -> str:
        """The text with each mark spelled out, as a client should see it."""
        return text.translate(self._spellings)


class EmittedText:
    """The reasoning and the content that a parser has given out."""

    def __init__(self) -> None:
        self._parts: dict[DeltaKind, list[str]] = {"reasoning": [], "content": []}
        self._deltas: list[Delta] = []

    def add(self, kind: DeltaKind, text: str) -> None:
        """Give out more text, unless it is empty."""
        if text:
            self._parts[kind].append(text)
            self._deltas.append((kind, text))

    def has(self, kind: DeltaKind) -> bool:
        """Whether any text of this kind was given out."""
        return bool(self._parts[kind])

    def joined(self, kind: DeltaKind) -> str:
        """All text of this kind."""
        return "".join(self._parts[kind])

    def take_deltas(self) -> list[Delta]:
        """What was added since the last call."""
        deltas = self._deltas
        self._deltas = []
        return deltas


class TagParser:
    """The parser for formats that put reasoning and calls between tags.

    Reasoning and content stream as they are sampled. Everything from the first call's opening tag waits for
    the end. Stop strings apply to the answer, which begins after the reasoning and the whitespace after it.
    """

    def __init__(
        self,
        codec: Codec,
        tag_ids: Mapping[str, int],
        think: ThinkTags,
        thinking: Thinking,
        stop: Sequence[str],
        calls: TaggedCalls | None = None,
        tools: Mapping[str, Tool] | None = None,
        quote: str = "",
    ) -> None:
        """`quote` is a tag that may stand inside a call, where the call's format sees it as a mark."""
        self._text = MarkedText(codec, tag_ids, stop)
        self._other_mark = SURROGATE
        if quote:
            self._other_mark = re.compile(f"(?!{self._text.mark(quote)}){SURROGATE.pattern}")
        self._detokenizer = self._text.detokenizer
        self._stop_strings = self._text.stop_strings
        self._think_start = self._text.mark(think.start)
        self._think_end = self._text.mark(think.end)
        self._think_end_id = tag_ids.get(think.end)
        self._format = calls
        self._tools = tools or {}
        # Without tools, the tags of a call are ordinary content.
        self._call_start = self._text.mark(calls.start) if calls and tools else ""
        self._call_end = self._text.mark(calls.end) if calls and tools else ""

        # The states come in this order: start, reasoning, content, calls.
        self._state = {"possible": "start", "open": "reasoning", "off": "content"}[thinking]
        self._held = ""  # Text that has been decoded and not yet emitted.
        self._deferred: list[str] = []  # Text after `_held`, which is slow to search again for each token.
        self._call_in_reasoning = False
        self._strip_whitespace = thinking == "open"  # Whitespace after a think tag belongs to no field.
        self._in_answer = thinking == "off"  # Whether new text is searched for stop strings.
        self._emitted = EmittedText()
        self._flags: set[str] = set()
        self._tokens = 0
        self._reasoning_tokens = 0
        self._reasoning_closed = False

    @property
    def stopped(self) -> bool:
        """See `Parser.stopped`."""
        return self._stop_strings.stopped

    def feed(self, *ids: int) -> list[Delta]:
        """See `Parser.feed`."""
        start = 0
        while start < len(ids):
            end = self._run_end(ids, start)
            self._tokens += end - start
            text = self._before_stop(self._detokenizer.feed(*ids[start:end]))
            waits = self._state == "calls" or (self._call_in_reasoning and self._think_end[-1] not in text)
            if waits or not text.strip():
                self._deferred.append(text)
            else:
                self._advance(text)
            start = end
        return self._emitted.take_deltas()

    def resume(self) -> None:
        """See `Parser.resume`."""
        self._strip_whitespace = False

    def finish(self, finished: bool) -> tuple[list[Delta], Parsed]:
        """See `Parser.finish`."""
        self._advance(self._before_stop(self._detokenizer.finish()))
        if self._state == "start":  # The sample is only whitespace, or the beginning of a tag.
            self._begin_answer()
        self._advance(self._stop_strings.held)
        calls: list[ParsedCall] = []
        if self._state == "reasoning":
            calls = self._recover_calls() if finished else []
            self._reasoning_tokens = self._tokens
            self._emit("reasoning", "" if calls else self._held.rstrip())
        elif self._state == "calls" and finished:
            calls = self._release_calls()
        else:
            self._emit("content", self._held)
        parsed = Parsed(
            reasoning=self._emitted.joined("reasoning"),
            content=self._emitted.joined("content"),
            calls=tuple(calls),
            flags=tuple(sorted(self._flags.union(*(call.flags for call in calls)))),
            reasoning_tokens=self._reasoning_tokens,
            reasoning_closed=self._reasoning_closed,
        )
        return self._emitted.take_deltas(), parsed

    def _run_end(self, ids: tuple[int, ...], start: int) -> int:
        """How far tokens can be read together. The reasoning's tokens are counted, so a run ends with it."""
        if self._state not in ("start", "reasoning"):
            return len(ids)
        if self._think_end_id is None:  # Any token may complete a tag that is spelled out.
            return start + 1
        return ids.index(self._think_end_id, start) + 1 if self._think_end_id in ids[start:] else len(ids)

    def _before_stop(self, text: str) -> str:
        return self._stop_strings.feed(text) if self._in_answer else text

    def _holds_call(self) -> bool:
        return bool(self._call_start) and self._call_start in self._held

    def _begin_answer(self) -> None:
        self._in_answer = True
        self._state = "content"
        self._held = self._stop_strings.feed(self._held.lstrip() if self._strip_whitespace else self._held)

    def _advance(self, text: str) -> None:
        """Add text to what is held, and pass through as many states as that text allows."""
        self._held += "".join(self._deferred) + text
        self._deferred.clear()
        if self._state == "start":
            self._read_start()
        if self._state == "reasoning":
            self._read_reasoning()
        if self._state == "content":
            if not self._in_answer and self._held.strip():
                self._begin_answer()
            if self._holds_call():
                self._state = "calls"
            self._emit_until("content", self._call_start)

    def _read_start(self) -> None:
        text = self._held.lstrip()
        if text.startswith(self._think_start):
            self._state = "reasoning"
            self._held = text.removeprefix(self._think_start)
            self._strip_whitespace = True
        elif not self._think_start.startswith(text):
            self._state = "content"

    def _read_reasoning(self) -> None:
        thought, closed, rest = self._held.partition(self._think_end)
        if not closed:
            self._emit_until("reasoning", self._think_end, self._call_start)
            self._call_in_reasoning = self._holds_call()
            return
        self._emit("reasoning", thought.rstrip())
        self._state = "content"
        self._held = rest
        self._strip_whitespace = True
        self._call_in_reasoning = False
        self._reasoning_tokens = self._tokens
        self._reasoning_closed = not (rest or self._detokenizer.holding)

    def _emit_until(self, kind: DeltaKind, *tags: str) -> None:
        """Emit the held text up to a tag or what may begin one, except for the whitespace before that."""
        end = len(self._held)
        for tag in tags:
            if tag and tag[0] in self._held:
                at = self._held.find(tag)
                end = min(end, at if at >= 0 else len(self._held) - overlap(self._held, [tag]))
        text = self._held[:end].rstrip()
        self._held = self._held[len(text) :]
        self._emit(kind, text)

    def _emit(self, kind: DeltaKind, text: str) -> None:
        text = self._text.spell(text.lstrip() if self._strip_whitespace else text)
        if text:
            self._strip_whitespace = False
            self._emitted.add(kind, text)

    def _recover_calls(self) -> list[ParsedCall]:
        """The calls that end a turn whose reasoning never closed. Other calls in reasoning are drafts."""
        calls, texts = self._split_calls() if self._call_start else ([], [])
        if not calls or "".join(texts).strip():
            self._flags.clear()
            return []
        self._flags.add("recovered_call")
        return calls

    def _release_calls(self) -> list[ParsedCall]:
        calls, texts = self._split_calls()
        if "".join(texts[1:]).strip():
            self._flags.add("text_after_call")  # A message cannot say that a call came before its text.
        if calls and not self._emitted.has("content"):
            self._strip_whitespace = True
        self._emit("content", "".join(texts).rstrip() if calls else self._held)
        return calls

    def _split_calls(self) -> tuple[list[ParsedCall], list[str]]:
        """The well-formed calls in the held text, and the texts before, between and after them."""
        calls = []
        texts = []
        text_start = 0
        position = 0
        while (opener := self._held.find(self._call_start, position)) >= 0:
            call, position = self._read_call(opener + len(self._call_start))
            if call:
                calls.append(call)
                texts.append(self._held[text_start:opener])
                text_start = position
        return calls, [*texts, self._held[text_start:]]

    def _read_call(self, start: int) -> tuple[ParsedCall | None, int]:
        """The call whose body begins at `start` if there is one, and the position at which to read on."""
        assert self._format is not None
        # No call holds another tag's token, so the body ends at the next mark at the latest.
        mark = self._other_mark.search(self._held, start) if self._text.has_marks else None
        limit = mark.end() if mark else len(self._held)
        end = start
        for _ in range(MAX_CLOSERS_TRIED if self._format.quotes_tags else 1):
            closer = self._held.find(self._call_end, end, limit)
            if closer < 0:
                break
            end = closer + len(self._call_end)
            try:
                call = self._format.parse(self._held[start:closer], self._tools)
            except ValueError:
                continue
            if call.name in self._tools:
                return call, end
            self._flags.add("unknown_tool")
            return None, end
        self._flags.add("malformed_call")
        return None, start
