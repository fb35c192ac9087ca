"""The stages of a turn, in order. Between `begin` and `finish`, the caller samples the drafts."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hipfire_adapters.common.records import Turn
from hipfire_adapters.dialects.renderer import Frame
from hipfire_adapters.history.certificate_policy import Policy
from hipfire_adapters.history.prefix_store import PrefixStore, ScopedStore
from hipfire_adapters.history.splice import Lineage, Splicer, can_splice
from hipfire_adapters.pipeline.draft import Draft
from hipfire_adapters.pipeline.events import Event, Reply, Started
from hipfire_adapters.pipeline.planning import TurnPlanner
from hipfire_adapters.pipeline.recording import observation_id, record_choice
from hipfire_adapters.sampling import Capabilities
from hipfire_adapters.sessions.manager import SessionManager
from hipfire_adapters.sessions.records import TurnPlan
from hipfire_adapters.sessions.session import ActiveTurn
from hipfire_adapters.sessions.storage import Attempt, SpliceResult
from hipfire_adapters.sessions.tool_turns import ToolTurn, session_of
from hipfire_adapters.settings import Settings

_log = logging.getLogger("hipfire_adapters")


@dataclass(frozen=True, slots=True)
class AcceptedTurn:
    """A turn that is ready to sample. It must end in `TurnStages.finish` or `SessionManager.fail`."""

    active: ActiveTurn
    drafts: tuple[Draft, ...]

    def started(self) -> Started:
        """The turn's first event."""
        active = self.active
        prompt = active.plan.prompt
        ids = tuple(observation_id(active.id, draft.index) for draft in self.drafts)
        return Started(active.id, active.session.id, ids, active.plan.ids, prompt.history, prompt.reason)


class TurnStages:
    """All of a turn except the sampling. Without a shared store, no method suspends."""

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Sequence[int],
        settings: Settings,
        store: PrefixStore | None,
        policy: Policy,
    ) -> None:
        if store is None:
            store = PrefixStore(settings.store_tokens)
        self.counters: Counter[str] = Counter()
        self.listeners: list[Callable[[Turn, Reply], None]] = []
        self.planner = TurnPlanner(tokenizer, end_tokens, settings)
        self.sessions = SessionManager(settings, store, policy, self.planner.fingerprint, self.counters)
        self._policy = policy

    async def begin(self, turn: Turn, capabilities: Capabilities) -> AcceptedTurn | Reply:
        """Validate, render or splice, and claim. A retry may get its earlier reply instead."""
        plan, frame, calls = await self.plan(turn, capabilities)
        claimed = await self.sessions.claim(plan, calls)
        if isinstance(claimed, Attempt):
            reply = Reply(claimed.choices)
            if self.sessions.record_if_missing(plan, claimed):
                self.notify(plan.turn, reply)
            return reply
        return AcceptedTurn(claimed, tuple(self.planner.draft(claimed, frame, i) for i in range(turn.n)))

    async def plan(
        self, turn: Turn, capabilities: Capabilities
    ) -> tuple[TurnPlan, Frame, dict[str, ToolTurn | None]]:
        """All of `begin` but the claim. Also gives the tool turns that the request answers."""
        turn, frame = self.planner.validate(turn, capabilities)
        calls = await self.sessions.find_calls(turn)
        session = session_of(turn, calls)
        if can_splice(self.planner.dialect, turn, frame):
            prompt = await self._splice(turn, frame, capabilities, session)
        else:
            prompt = SpliceResult(self.planner.render(turn, frame, capabilities))
        return self.planner.plan(turn, frame, capabilities, session, prompt), frame, calls

    async def finish(self, accepted: AcceptedTurn, aborted: bool) -> tuple[list[Event], Reply]:
        """Parse, record and commit. Returns the text that the parsers had held back, and the reply."""
        active = accepted.active
        last_events: list[Event] = []
        choices = []
        for draft in accepted.drafts:
            events, parsed = draft.close(aborted)
            last_events += events
            choices.append(record_choice(self.planner.dialect, self._policy, active, draft, parsed, aborted))
        reply = Reply(await self.sessions.commit(active, choices, aborted))
        self._count(reply)
        if active.plan.turn.dropped_tools:
            self.counters["dropped_tools"] += len(active.plan.turn.dropped_tools)
        return last_events, reply

    def notify(self, turn: Turn, reply: Reply) -> None:
        """Call the listeners. The turn has committed, so one that fails cannot hold back the reply."""
        for listener in list(self.listeners):
            try:
                listener(turn, reply)
            except Exception:
                self.counters["listener_errors"] += 1
                _log.exception("A listener failed. The reply is sent all the same.")

    async def _splice(
        self, turn: Turn, frame: Frame, capabilities: Capabilities, session_id: str | None
    ) -> SpliceResult:
        session = self.sessions.table.get(turn.caller.tenant, session_id)
        has_turns = bool(session and session.choices)
        lineage = Lineage(session_id, turn.session is not None, has_turns, turn.parent)

        def new_splicer(store: ScopedStore) -> Splicer:
            dialect = self.planner.dialect
            return Splicer(dialect, store, lineage, turn.messages, turn.tools, frame, capabilities.context)

        return await self.sessions.storage.splice(turn.caller.tenant, session_id, new_splicer)

    def _count(self, reply: Reply) -> None:
        first = reply.choices[0]
        self.counters.update(["turns", f"history/{first.history}"])
        if first.history_reason:
            self.counters[f"rebuilt/{first.history_reason}"] += 1
        for choice in reply.choices:
            self.counters[f"finish/{choice.finish_reason}"] += 1
            self.counters["hidden_calls"] += choice.hidden_calls
            self.counters[f"certificate/{choice.certificate.reason or 'complete'}"] += 1
            self.counters.update(f"parser/{flag}" for flag in choice.flags)
