"""The sessions that this process has served, with their observations and their running turns."""

import asyncio
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hipfire_adapters.common.digests import digest
from hipfire_adapters.dialects.codec import Piece, join_pieces
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.linked_prompt import LinkedPrompt, common_length
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.history.prefix_store import PrefixEntry, ScopedStore
from hipfire_adapters.history.splice import Prompt, Splicer
from hipfire_adapters.sessions.records import ChoiceRecord, RequestLog, TurnPlan
from hipfire_adapters.sessions.tool_turns import ToolTurn
from hipfire_adapters.settings import Settings

_OVERHEAD_TOKENS = 64  # charged for each turn, and again for each of its choices


@dataclass(eq=False, slots=True)
class Session:
    """One conversation or rollout."""

    tenant: str
    id: str
    key: str  # Seeds and call IDs derive from the key.
    generation: int = 0  # how many earlier sessions had this id, so that turn ids do not repeat theirs
    held: bool = False  # A held session was opened explicitly, and stays until it is released.
    released: bool = False
    tokens: int = 0  # its size, for eviction
    restored_length: int = 0  # the `length` of the handover that `log` came from
    log: RequestLog = field(default_factory=RequestLog)
    choices: list[ChoiceRecord] = field(default_factory=list)  # in commit order, without prompts or entries
    running: set["ActiveTurn"] = field(default_factory=set)
    # For a held session: its latest request's splicer and prompt, and how many choices it had by then.
    last_splice: tuple[Splicer, Prompt, int] | None = None

    def splice(self, splicer: Splicer) -> Prompt:
        """Build a prompt. A rollout that goes straight on does not splice its earlier turns again."""
        if self.last_splice:
            earlier, prompt, count = self.last_splice
            if len(self.choices) == count + 1 and self.choices[-1].pieces is prompt.pieces:
                splicer.resume(earlier)
        prompt = splicer.prompt()
        if self.held:
            self.last_splice = (splicer, prompt, len(self.choices))
        return prompt

    def observations(self, turn_id: str | None = None) -> Iterator[Observation]:
        """The observations of one turn or of all, lazily, and each with its prompt."""
        return _with_prompts(
            [choice for choice in self.choices if turn_id in (None, choice.observation.turn)]
        )

    def add_entry(self, store: ScopedStore, entry: PrefixEntry, findable: bool = True) -> None:
        """Store one of this session's prefix entries. No request outside a held session may find it."""
        store.add(entry, findable=findable and not self.held)
        # The store's keys detect this too, but they may have been evicted.
        if self.log.note_spelling(entry):
            store.mark_ambiguous(entry)


@dataclass(frozen=True, slots=True, eq=False)
class ActiveTurn:
    """A turn from its claim until its commit or failure."""

    id: str
    plan: TurnPlan
    session: Session
    claim: ToolTurn | None
    repeat: int
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class SessionTable:
    """Sessions by tenant and id. Each tenant has an LRU bound of its own on those that are not held."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held: dict[tuple[str, str], Session] = {}
        self._evictable: defaultdict[str, OrderedDict[str, Session]] = defaultdict(OrderedDict)
        self._evictable_tokens: Counter[str] = Counter()
        self._arrivals: OrderedDict[str, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._held) + sum(map(len, self._evictable.values()))

    def get(self, tenant: str, id: str | None) -> Session | None:
        """The session, if this process has it."""
        return (self._held.get((tenant, id)) or self._evictable[tenant].get(id)) if id else None

    def is_held(self, tenant: str, id: str | None) -> bool:
        """Whether the session was opened here and has not been released."""
        return (tenant, id) in self._held

    def hold(self, tenant: str, id: str, key: str | None) -> None:
        """Create a session that is never evicted."""
        if self.get(tenant, id):
            raise ValueError(f"The session {id!r} is already open.")
        self._held[tenant, id] = Session(tenant, id, id if key is None else key, held=True)

    def require_room(self, tenant: str, id: str | None) -> None:
        """Refuse a turn in an oversized session, which could not be evicted while turns keep running."""
        session = self.get(tenant, id)
        if session and session.tokens > self._settings.session_tokens:
            problem = f"The session {id!r} has recorded more than {self._settings.session_tokens} tokens."
            raise TurnError(f"{problem} Give each conversation its own.", code="session_full", status=429)

    def new_id(self, plan: TurnPlan) -> str:
        """An unused id for the session that a request opens."""
        while True:
            id = derived_session_id(plan, self._count_arrival(plan.tenant, "request", plan.digest))
            if not self.get(plan.tenant, id):
                return id

    def enter(self, tenant: str, id: str) -> Session:
        """Get or create the session for a turn. Call `trim` when the turn has ended."""
        session = self.get(tenant, id) or Session(tenant, id, id, self._count_arrival(tenant, "name", id))
        self._charge(session, _OVERHEAD_TOKENS)
        return session

    def record(self, session: Session, choice: ChoiceRecord) -> None:
        """Append a choice, and charge the session for what it does not share with the previous one."""
        previous = session.choices[-1] if session.choices else None
        session.choices.append(ChoiceRecord(replace(choice.observation, prompt_ids=()), choice.pieces))
        if session.held:
            return
        observation = choice.observation
        params = observation.params
        shared = {id(piece) for piece in previous.pieces} if previous else set()
        size = sum(1 if id(piece) in shared else len(piece.ids) for piece in choice.pieces)
        size += len(observation.ids) * (2 + 2 * params.top_logprobs) + 3 * len(params.logit_bias)
        size += len(observation.reshaped_logprobs) + len(observation.kept_counts)
        if params.grammar and not (previous and previous.observation.params.grammar is params.grammar):
            size += len(params.grammar) // 32
        self._charge(session, size + _OVERHEAD_TOKENS)

    def trim(self, session: Session) -> None:
        """Drop this session if it is empty or oversized, and evict others down to the bounds."""
        max_tokens = self._settings.session_tokens
        is_idle = not (session.held or session.released or session.running)
        if is_idle and (not session.choices or session.tokens > max_tokens):
            self.drop(session)
        tenant = session.tenant
        sessions = self._evictable[tenant]
        while len(sessions) > self._settings.max_sessions or self._evictable_tokens[tenant] > max_tokens:
            oldest = next((other for other in sessions.values() if not other.running), None)
            if oldest is None:
                break
            self.drop(oldest)

    def drop(self, session: Session) -> None:
        """Remove a session and mark it as released."""
        if session.held:
            del self._held[session.tenant, session.id]
        else:
            del self._evictable[session.tenant][session.id]
        session.released = True
        self._evictable_tokens[session.tenant] -= session.tokens

    def _charge(self, session: Session, tokens: int) -> None:
        if not session.held:
            session.tokens += tokens
            self._evictable_tokens[session.tenant] += tokens
            self._evictable[session.tenant][session.id] = session
            self._evictable[session.tenant].move_to_end(session.id)

    def _count_arrival(self, *values: str) -> int:
        """How often these values have come before, as far back as is remembered."""
        key = digest(*values)
        count = self._arrivals.pop(key, 0)
        self._arrivals[key] = count + 1
        if len(self._arrivals) > 16 * self._settings.max_sessions:
            self._arrivals.popitem(last=False)
        return count


def _with_prompts(choices: list[ChoiceRecord]) -> Iterator[Observation]:
    """Each prompt links to the one before, or together they would grow as the conversation's square."""
    prompt = None
    previous: tuple[Piece, ...] = ()
    for observation, pieces, _ in choices:
        shared = common_length(pieces, previous)
        kept = len(prompt or ()) - len(join_pieces(previous[shared:]))
        prompt = LinkedPrompt(prompt if shared else None, kept, join_pieces(pieces[shared:]))
        previous = pieces
        yield replace(observation, prompt_ids=prompt)


def derived_session_id(plan: TurnPlan, arrival: int) -> str:
    """The id of the session that a request opens, after `arrival` equal requests have opened theirs."""
    return f"sess_{digest(plan.tenant, plan.digest, arrival)[:24]}"
