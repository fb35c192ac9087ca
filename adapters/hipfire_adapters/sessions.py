"""What each session has been served."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field, replace

from hipfire_adapters.codec import Piece
from hipfire_adapters.digests import digest
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.settings import Settings

_RECORD_OVERHEAD = 128  # in tokens


@dataclass(eq=False, slots=True)
class Session:
    tenant: str
    id: str
    key: str  # seeds and call IDs derive from this
    held: bool = False  # opened, and so kept until it is released
    released: bool = False
    running: int = 0
    tokens: int = 0
    repeats: Counter[str] = field(default_factory=Counter)  # by request digest
    answers: dict[str, str] = field(default_factory=dict)  # the turn that a retry of a request gets
    # Turns share their prompts' pieces, so that a long conversation is not held once a turn.
    records: list[tuple[Observation, tuple[Piece, ...]]] = field(default_factory=list)

    def observations(self, turn: str | None = None) -> tuple[Observation, ...]:
        return tuple(
            replace(observation, prompt_ids=tuple(id for piece in pieces for id in piece.ids))
            for observation, pieces in self.records
            if turn in (None, observation.turn)
        )


class Sessions:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held: dict[tuple[str, str], Session] = {}
        self._loose: OrderedDict[tuple[str, str], Session] = OrderedDict()
        self._arrivals: OrderedDict[str, int] = OrderedDict()
        self._tokens = 0  # of the loose ones

    def __len__(self) -> int:
        return len(self._held) + len(self._loose)

    def get(self, tenant: str, id: str | None) -> Session | None:
        place = (tenant, id or "")
        return self._held.get(place) or self._loose.get(place)

    def hold(self, tenant: str, id: str, key: str | None) -> None:
        if self.get(tenant, id):
            raise ValueError(f"The session {id!r} is already open.")
        self._held[tenant, id] = Session(tenant, id, id if key is None else key, held=True)

    def enter(self, tenant: str, id: str | None, request: str) -> Session:
        """The session that a turn runs in. A new one is named after the request that opens it."""
        id = id or self._new_id(tenant, request)
        session = self.get(tenant, id) or Session(tenant, id, id)
        session.running += 1
        if not session.held:
            self._loose[tenant, id] = session
            self._loose.move_to_end((tenant, id))
        return session

    def leave(self, session: Session) -> None:
        session.running -= 1
        if not (session.held or session.released or session.running or session.records):
            self.drop(session)
        while len(self._loose) > self._settings.max_sessions or self._tokens > self._settings.session_tokens:
            idle = (other for other in self._loose.values() if not other.running)
            if not (oldest := next(idle, None)):
                break
            self.drop(oldest)

    def record(self, session: Session, observation: Observation, pieces: tuple[Piece, ...]) -> None:
        shared = {id(piece) for piece in session.records[-1][1]} if session.records else set()
        size = sum(1 if id(piece) in shared else len(piece.ids) for piece in pieces) + _RECORD_OVERHEAD
        size += len(observation.ids) * (2 + 2 * observation.params.top_logprobs)
        session.records.append((replace(observation, prompt_ids=()), pieces))
        if not session.held:
            session.tokens += size
            self._tokens += size
            self._loose.move_to_end((session.tenant, session.id))

    def drop(self, session: Session) -> None:
        del (self._held if session.held else self._loose)[session.tenant, session.id]
        session.released = True
        self._tokens -= session.tokens

    def _new_id(self, tenant: str, request: str) -> str:
        request = digest(tenant, request)
        count = self._arrivals.pop(request, 0)
        while self.get(tenant, id := f"sess_{digest(request, count)[:24]}"):
            count += 1
        self._arrivals[request] = count + 1
        if len(self._arrivals) > 16 * self._settings.max_sessions:
            self._arrivals.popitem(last=False)
        return id
