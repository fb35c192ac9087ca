"""Builds a prompt from a client's messages, with sampled tokens wherever there is evidence for them.

An assistant message that a client sends back is an echo. The prefix store has an entry for each sampled
turn, and an entry applies only after the very tokens that it was sampled after. So after one edit all that
follows is rendered afresh, and no turn is ever shown in a context that it did not have.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hipfire_adapters.common.digests import chain, digest
from hipfire_adapters.common.records import Message, Tool, Turn
from hipfire_adapters.dialects.codec import Piece, join_pieces, unguard
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.reasoning import Thinking
from hipfire_adapters.dialects.renderer import Frame
from hipfire_adapters.errors import too_long
from hipfire_adapters.history.inline_tags import unfold_if_clear
from hipfire_adapters.history.observation import History
from hipfire_adapters.history.prefix_store import PrefixEntry, ScopedStore

Messages = tuple[Message, ...]

_LOST = ("evicted", "ambiguous")
_GREETING_MESSAGES = 3  # This many messages show whether a conversation opens with a greeting.


@dataclass(frozen=True, slots=True)
class Lineage:
    """Which earlier turns a request may continue."""

    session: str | None
    named: bool  # Whether the caller named the session. If so, other sessions' turns are not searched.
    has_turns: bool  # Whether the session has been answered before.
    parent: str | None  # The observation that the request says it continues.


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's prompt tokens, and how they relate to the earlier turns."""

    pieces: tuple[Piece, ...]  # In a spliced prompt, the last piece is the generation prompt.
    context: str  # The digest of all pieces but the last.
    parent: str | None  # The id of the last entry that was used.
    thinking: Thinking
    history: History
    reason: str | None = None  # Why the history was rebuilt.

    @property
    def spliced(self) -> bool:
        """Whether the prompt was built in parts, so that its sample can be spliced into a later prompt."""
        return len(self.pieces) > 1

    def ids(self) -> tuple[int, ...]:
        """All of the prompt's tokens."""
        return join_pieces(self.pieces)


def opted_out(turn: Turn) -> bool:
    """Whether the request asks for the template's own prompt, with no sampled tokens in it."""
    return turn.template_args.get("preserve_thinking") is False


def meaning(message: Message) -> str:
    """The digest of an assistant's text and calls, apart from IDs, spelling and outer whitespace."""
    calls = [(call.name, _canonical_arguments(call.arguments)) for call in message.calls]
    return digest(message.content.strip(), calls)


def _canonical_number(text: str) -> float | int:
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER = json.JSONDecoder(parse_float=_canonical_number)
_ENCODER = json.JSONEncoder(sort_keys=True)


def _canonical_arguments(arguments: str) -> Any:
    try:
        return _ENCODER.encode(_DECODER.decode(arguments.strip() or "{}"))
    except (ValueError, RecursionError):
        return [arguments]  # The list keeps broken JSON from equalling any canonical text.


def opens_with_greeting(dialect: Dialect, messages: Messages) -> bool:
    """Whether the assistant's first words come before the user's, under a template that expects a user.

    Such a template writes a greeting in a form of its own, so a greeting that the model did not sample
    belongs to the head.
    """
    roles = [message.role for message in messages[:_GREETING_MESSAGES]]
    if not dialect.renderer.needs_user or roles != ["system", "assistant", "user"]:
        return False
    return not (messages[1].calls or messages[1].reasoning)


def head_length(messages: Messages, greeting: bool = False) -> int:
    """How many messages come before the first assistant turn. See `split_turns`."""
    later = range(2 if greeting else 1, len(messages))
    return next((at for at in later if messages[at].role == "assistant"), len(messages))


def split_turns(
    messages: Messages, greeting: bool = False
) -> tuple[Messages, list[tuple[Message, Messages]]]:
    """The head, and then each assistant turn with the messages after it.

    The first message belongs to the head whatever its role, and with `greeting` so does the second.
    """
    starts = [at for at in range(2 if greeting else 1, len(messages)) if messages[at].role == "assistant"]
    bounds = [*starts, len(messages)]
    turns = [(messages[at], messages[at + 1 : end]) for at, end in zip(starts, bounds[1:], strict=True)]
    return messages[: bounds[0]], turns


def can_splice(dialect: Dialect, turn: Turn, frame: Frame) -> bool:
    """Whether the turn's prompt is built in parts. If not, the template renders all of it."""
    if not dialect.splices or opted_out(turn):
        return False
    return dialect.renderer.render_head(turn.messages[: head_length(turn.messages)], frame).separable


def unfolded(dialect: Dialect, message: Message, tools: tuple[Tool, ...]) -> Message:
    """The message with any reasoning and calls that its content writes as tags moved into their fields."""
    return unfold_if_clear(message, tools, reasons=dialect.reasons, calls=dialect.has_tools)


def stock(dialect: Dialect, messages: Messages, frame: Frame, reason: str, limit: int) -> Prompt:
    """The template's own rendering, with no lookup. `reason` says why the prompt is not spliced."""
    text = dialect.renderer.render(messages, frame)
    dialect.codec.require_room(text, limit)
    piece = Piece.of(dialect.codec.encode(text))
    thinking = dialect.renderer.thinking_after(text, frame)
    if any(message.role == "assistant" for message in messages):
        return Prompt((piece,), "", None, thinking, "rebuilt", reason)
    return Prompt((piece,), "", None, thinking, "new")


class Splicer:
    """Builds one request's prompt, a turn at a time.

    If a lookup in the store raises, calling `prompt` again goes on from that turn.
    """

    def __init__(
        self,
        dialect: Dialect,
        store: ScopedStore,
        lineage: Lineage,
        messages: Messages,
        tools: tuple[Tool, ...],
        frame: Frame,
        limit: int,
    ) -> None:
        """`limit` is the model's context length. The work stops once the prompt is far beyond it."""
        self._dialect = dialect
        self._renderer = dialect.renderer
        self._store = store
        self._lineage = lineage
        self._messages = messages
        self._tools = tools
        self._request_frame = frame
        self._limit = limit
        first_messages = tuple(unfolded(dialect, message, tools) for message in messages[:_GREETING_MESSAGES])
        self._may_greet = opens_with_greeting(dialect, first_messages)
        self._start(greeting=False)
        self._parent: str | None = None
        self._reason: str | None = None  # Why the latest turn was rendered afresh.
        self._entry_ids: list[str] = []  # The entries that were used.
        self._lost_a_turn = False  # Whether any turn was evicted or ambiguous.

    def resume(self, earlier: "Splicer") -> None:
        """Skip the turns that `earlier` has spliced, if this request only adds to them.

        The session must have gained no entry since then but the one that answered `earlier`.
        """
        done = len(earlier._messages)
        extends = (
            _GREETING_MESSAGES <= done < len(self._messages)
            and self._messages[done].role == "assistant"
            and self._request_frame == earlier._request_frame
            and self._messages[:done] == earlier._messages
        )
        if not (extends and self._stays_in_session and earlier._stays_in_session) or earlier._lost_a_turn:
            return
        # Reading the entries also keeps them from being evicted.
        if not all(map(self._store.get, earlier._entry_ids)):
            return
        self._may_greet = False
        self._position = done
        self._pieces = list(earlier._pieces)
        self._entry_ids = list(earlier._entry_ids)
        self._frame = earlier._frame
        self._context = earlier._context
        self._length = earlier._length
        self._parent = earlier._parent
        self._reason = earlier._reason

    def prompt(self) -> Prompt:
        """Splice the turns that remain, and give the whole prompt."""
        if self._may_greet and not isinstance(self._find(self._messages[1]), PrefixEntry):
            self._start(greeting=True)
        self._may_greet = False
        _, turns = split_turns(self._messages[self._position - 1 :])
        for echo, following in turns:
            self._add_turn(echo, following)
        generation_prompt = self._renderer.generation_prompt(self._frame)
        thinking = self._renderer.thinking_after(self._last_text + generation_prompt, self._frame)
        pieces = (*self._pieces, self._encode(generation_prompt))
        # Unknown turns in the first request of a named session are few-shot examples.
        only_examples = self._reason == "unknown_turn" and self._lineage.named and not self._parent
        if len(self._pieces) == 1 or only_examples:
            return Prompt(pieces, self._context, self._parent, thinking, "new")
        history = "rebuilt" if self._reason else "appended"
        return Prompt(pieces, self._context, self._parent, thinking, history, self._reason)

    def _start(self, greeting: bool) -> None:
        """Begin the prompt with the head."""
        self._position = head_length(self._messages, greeting)  # The first message that is not spliced yet.
        head = self._renderer.render_head(self._messages[: self._position], self._request_frame)
        self._frame = head.frame
        self._last_text = head.text
        self._pieces = [self._encode(head.text)]
        self._context = self._pieces[0].digest
        self._length = len(self._pieces[0].ids)

    def _add_turn(self, echo: Message, following: Messages) -> None:
        """Add an assistant turn, and the messages after it."""
        if self._length > 2 * self._limit:
            raise too_long(None, self._limit)
        # A reply may itself have had tags in its content, so the echo is first looked up as it is written.
        found = self._find(echo)
        without_tags = unfolded(self._dialect, echo, self._tools)
        if without_tags != echo and not (isinstance(found, PrefixEntry) and found.action == meaning(echo)):
            echo = without_tags
            found = self._find(echo)
        if isinstance(found, PrefixEntry):
            piece, self._reason = self._apply(found, echo)
            self._parent = found.id
            self._entry_ids.append(found.id)
        else:
            self._reason = found or self._reason_for_miss()
            piece = self._encode(self._renderer.render_turn(echo, self._frame))
        self._last_text, self._frame = self._renderer.render_gap(following, self._frame, echo)
        gap = self._encode(self._last_text)
        self._pieces += [piece, gap]
        self._position += 1 + len(following)
        self._lost_a_turn |= self._reason in _LOST or getattr(found, "objection", None) == "ambiguous"
        self._context = chain(chain(self._context, piece.digest), gap.digest)
        self._length += len(piece.ids) + len(gap.ids)

    def _encode(self, text: str) -> Piece:
        self._dialect.codec.require_room(text, self._limit)
        return self._dialect.codec.piece(text)

    def _reason_for_miss(self) -> str:
        if self._reason in _LOST:  # A lost turn explains why the later ones are not found.
            return self._reason
        return "edited_history" if self._lineage.has_turns or self._latest_entry else "unknown_turn"

    @cached_property
    def _latest_entry(self) -> PrefixEntry | None:
        """The latest turn that the request names, as its parent or by a call's ID."""
        call_ids = (message.calls[0].id for message in reversed(self._messages) if message.calls)
        entries = filter(None, map(self._store.by_call, call_ids))
        return self._store.get(self._lineage.parent) or next(entries, None)

    @property
    def _stays_in_session(self) -> bool:
        """Whether the request names its session, and no turn of another."""
        latest = self._latest_entry
        return self._lineage.named and (latest is None or latest.session == self._lineage.session)

    @cached_property
    def _ancestors(self) -> dict[str, PrefixEntry]:
        """The latest entry and those that led to it, by their contexts."""
        found: dict[str, PrefixEntry] = {}
        entry = self._latest_entry
        while entry and entry.context not in found:
            found[entry.context] = entry
            entry = self._store.get(entry.parent)
        return found

    def _find(self, echo: Message) -> PrefixEntry | str | None:
        """The entry that `echo` repeats at this point. Otherwise the store's reason for a miss, or None."""
        entry = self._store.by_call(echo.calls[0].id) if echo.calls else None
        if entry and entry.context == self._context:
            return entry
        action = meaning(echo)
        reasoning = echo.reasoning.strip()
        latest = self._latest_entry
        entry = latest if latest and latest.context == self._context else self._ancestors.get(self._context)
        if entry and (entry.reasoning == reasoning if reasoning else entry.action == action):
            return entry
        return self._find_by_meaning(action, reasoning)

    def _find_by_meaning(self, action: str, reasoning: str) -> PrefixEntry | str | None:
        """Search the request's own sessions, and then all sessions if the caller named none."""
        # A query is a session, an action and a reasoning. Within a session, None matches anything.
        queries: list[tuple[str | None, str | None, str | None]] = []
        latest_session = self._latest_entry.session if self._latest_entry else None
        for session in filter(None, dict.fromkeys([self._lineage.session, latest_session])):
            queries.append((session, action, reasoning or None))
            if reasoning:
                queries.append((session, None, reasoning))
        if not self._lineage.named:
            queries.append((None, action, reasoning))
        miss = None
        for session, wanted_action, wanted_reasoning in queries:
            if miss and wanted_reasoning is None:
                continue  # The turn is from an earlier query's session, so this one's reasoning is wrong.
            found = self._store.by_meaning(self._context, session, wanted_action, wanted_reasoning)
            if isinstance(found, PrefixEntry):
                # If several samples matched, reuse only the reasoning tokens that they share.
                return replace(found, objection="ambiguous") if miss == "ambiguous" else found
            miss = miss or found
        return miss

    def _apply(self, entry: PrefixEntry, echo: Message) -> tuple[Piece, str | None]:
        """The turn's tokens, taken from the entry as far as its evidence goes, and why if not all are."""
        if echo.reasoning.strip() not in ("", entry.reasoning):
            return self._encode(self._renderer.render_turn(echo, self._frame)), "edited_turn"
        # Complete evidence: the certificate says that the echo is all that the sample said.
        unchanged = meaning(echo) == entry.action
        if unchanged and entry.objection is None:
            return entry.whole, None
        # Raw evidence: the echo renders to the text that was sampled.
        echo = replace(echo, reasoning=entry.reasoning)
        rendered = self._renderer.render_turn(echo, self._frame)
        if self._dialect.is_same_turn(entry.text, unguard(rendered), echo):
            return entry.whole, None
        reason = entry.objection if unchanged else "edited_turn"
        # Reasoning evidence: the sampled reasoning is kept, and what follows it is rendered.
        if entry.reasoning_length:
            action = self._encode(self._renderer.render_action(echo, self._frame))
            return Piece.of(entry.ids[: entry.reasoning_length] + action.ids), reason
        return self._encode(rendered), reason
