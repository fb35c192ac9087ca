"""The storage of a process that shares nothing. No method suspends, so each is atomic."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hipfire_adapters.common.records import Turn
from hipfire_adapters.history.prefix_store import PrefixStore, ScopedStore
from hipfire_adapters.history.splice import Splicer
from hipfire_adapters.sessions.records import SessionRecords, TurnPlan
from hipfire_adapters.sessions.session import ActiveTurn, Session, SessionTable
from hipfire_adapters.sessions.storage import Attempt, Reservation, SpliceResult
from hipfire_adapters.sessions.tool_turns import ToolTurn, ToolTurnState, Transition, reentry_call_ids
from hipfire_adapters.settings import Settings


class _ToolTurnTable:
    """One tenant's tool turns. An open turn pins its prefix entry, and a closed one explains a stale ID."""

    def __init__(self, settings: Settings, prefixes: PrefixStore, scope: str) -> None:
        self._settings = settings
        self._prefixes = prefixes
        self._scope = scope
        self.by_call: dict[str, ToolTurn] = {}
        self.by_session: dict[str, dict[ToolTurn, None]] = {}
        self.open_count = 0
        # Both are ordered sets, oldest first.
        self._expiring: OrderedDict[ToolTurn, None] = OrderedDict()
        self._closed: OrderedDict[ToolTurn, None] = OrderedDict()

    def insert(self, record: ToolTurn, expires: bool) -> ToolTurn:
        deadline = time.monotonic() + self._settings.pending_seconds
        tool_turn = replace(record, state="pending", deadline=deadline)
        self.by_call.update(dict.fromkeys(tool_turn.names, tool_turn))
        self.by_session.setdefault(tool_turn.session, {})[tool_turn] = None
        self.open_count += 1
        self._prefixes.pin(self._scope, tool_turn.id)
        if expires:
            self._expiring[tool_turn] = None
        self.expire()
        return tool_turn

    def set_state(self, tool_turn: ToolTurn, state: ToolTurnState) -> None:
        if not tool_turn.is_open:
            return
        tool_turn.state = state
        if tool_turn.is_open:
            return
        self.open_count -= 1
        self._prefixes.unpin(self._scope, tool_turn.id)
        self._expiring.pop(tool_turn, None)
        self._closed[tool_turn] = None
        if len(self._closed) > self._settings.max_pending:
            self.delete(next(iter(self._closed)))

    def expire(self) -> None:
        """Close the pending turns that are past their deadline, and the oldest beyond `max_pending`."""
        now = time.monotonic()
        excess = len(self._expiring) - self._settings.max_pending
        due = []
        for tool_turn in self._expiring:
            if tool_turn.deadline > now and len(due) >= excess:
                break
            if tool_turn.state == "pending":
                due.append(tool_turn)
        for tool_turn in due:
            self.set_state(tool_turn, "expired")

    def delete(self, tool_turn: ToolTurn) -> None:
        del self._closed[tool_turn]
        for call_id in tool_turn.names:
            del self.by_call[call_id]
        siblings = self.by_session[tool_turn.session]
        del siblings[tool_turn]
        if not siblings:
            del self.by_session[tool_turn.session]


class MemoryStorage:
    """A `SessionStorage` in this process. That protocol documents the methods that it requires."""

    def __init__(
        self,
        settings: Settings,
        sessions: SessionTable,
        prefixes: PrefixStore,
        scoped: Callable[[str], ScopedStore],
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._prefixes = prefixes
        self._scoped = scoped
        self._tables: dict[str, _ToolTurnTable] = {}

    def count_open(self) -> int:
        """The number of tool turns that are pending or claimed."""
        for table in self._tables.values():
            table.expire()
        return sum(table.open_count for table in self._tables.values())

    def tool_turns(self, tenant: str, session: str) -> list[ToolTurn]:
        """A session's tool turns, oldest first."""
        return list(self._table(tenant).by_session.get(session, ()))

    def write(self, tenant: str, tool_turns: Iterable[ToolTurn]) -> None:
        """Insert the tool turns that are new here, and close any that the records show as closed.

        A claim is not copied, since it belongs to a request in the process that made the record.
        """
        table = self._table(tenant)
        for record in tool_turns:
            tool_turn = table.by_call.get(record.first_call_id)
            if table.by_call.keys().isdisjoint(record.names):
                # A rollout may wait on a slow tool for as long as it likes.
                tool_turn = table.insert(record, expires=not self._sessions.is_held(tenant, record.session))
            if tool_turn and tool_turn.id == record.id and not record.is_open:
                table.set_state(tool_turn, record.state)

    def calls(self, turn: Turn) -> dict[str, ToolTurn | None]:
        """`find_calls`, for callers that cannot await."""
        table = self._table(turn.caller.tenant)
        table.expire()
        return {id: table.by_call.get(id) for id in reentry_call_ids(turn.messages)}

    async def find_calls(self, turn: Turn) -> dict[str, ToolTurn | None]:
        """Look the calls up, after expiring those that are due."""
        return self.calls(turn)

    async def splice(
        self, tenant: str, session: str | None, new_splicer: Callable[[ScopedStore], Splicer]
    ) -> SpliceResult:
        """Splice from the local prefix store."""
        splicer = new_splicer(self._scoped(tenant))
        known = self._sessions.get(tenant, session)
        return SpliceResult(known.splice(splicer) if known else splicer.prompt())

    async def find_attempt(self, plan: TurnPlan) -> Attempt | None:
        """Look in the session's log. If an identical request has failed, the retry is taken to be its."""
        session = self._sessions.get(plan.tenant, plan.session)
        if not session or session.log.has_failed(plan) or plan.identity not in session.log.attempts:
            return None
        turn_id = session.log.attempts[plan.identity]
        choices = tuple(session.observations(turn_id))
        is_running = any(active.id == turn_id for active in session.running)
        return Attempt(turn_id, choices) if choices or is_running else None

    async def reserve(self, plan: TurnPlan, session: str | None, claim: ToolTurn | None) -> Reservation:
        """The claim cannot be lost, since nothing has suspended since it was read."""
        if claim:
            self._table(plan.tenant).set_state(claim, "claimed")
        return Reservation(session)

    async def commit(
        self, active: ActiveTurn, transitions: Sequence[Transition], records: SessionRecords
    ) -> set[str]:
        """Write the tool turns. The manager keeps the choices in this process under either storage."""
        tenant = active.plan.tenant
        in_use = {id for id in records.call_ids if id in self._table(tenant).by_call}
        if not in_use:
            self.apply(active, transitions)
            self.write(tenant, records.tool_turns)
        return in_use

    async def roll_back(self, active: ActiveTurn, transitions: Sequence[Transition]) -> None:
        """Only the claim was reserved, so the transitions are all that there is to undo."""
        self.apply(active, transitions)

    def apply(self, active: ActiveTurn, transitions: Sequence[Transition]) -> None:
        """Apply the transitions at once."""
        table = self._table(active.plan.tenant)
        for call_ids, source, target, session in transitions:
            for tool_turn in filter(None, map(table.by_call.get, call_ids)):
                may_move = source == "pending" or tool_turn is active.claim
                if may_move and tool_turn.state == source and session in (None, tool_turn.session):
                    table.set_state(tool_turn, target)

    def abort(self, tenant: str, session: str) -> None:
        """Abandon the session's open tool turns at once."""
        for tool_turn in self.tool_turns(tenant, session):
            self._table(tenant).set_state(tool_turn, "abandoned")

    def forget(self, session: Session) -> None:
        """Close and delete the session's tool turns."""
        self.abort(session.tenant, session.id)
        for tool_turn in self.tool_turns(session.tenant, session.id):
            self._table(session.tenant).delete(tool_turn)

    def _table(self, tenant: str) -> _ToolTurnTable:
        if tenant not in self._tables:
            self._tables[tenant] = _ToolTurnTable(self._settings, self._prefixes, self._scoped(tenant).scope)
        return self._tables[tenant]
