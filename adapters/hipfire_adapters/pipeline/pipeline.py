"""Serves turns over a sampler: `TurnStages.begin`, then `SamplingTasks`, then `TurnStages.finish`."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from hipfire_adapters.common.records import Turn
from hipfire_adapters.common.tasks import uninterrupted
from hipfire_adapters.errors import TurnError, too_long
from hipfire_adapters.history.certificate_policy import POLICY, Policy
from hipfire_adapters.history.demonstration import Demonstration, demonstrations
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.history.prefix_store import PrefixStore
from hipfire_adapters.pipeline.events import Called, Event, ReasoningDelta, Reply, Started, TextDelta, Tokens
from hipfire_adapters.pipeline.sampling_tasks import SamplingTasks
from hipfire_adapters.pipeline.stages import TurnStages
from hipfire_adapters.pipeline.validation import validate
from hipfire_adapters.sampling import Sampler
from hipfire_adapters.sessions.manager import no_session
from hipfire_adapters.settings import Settings


class Pipeline:
    """Serves turns for one tokenizer over one sampler. Use it from one event loop at a time."""

    def __init__(
        self,
        tokenizer: Any,
        sampler: Sampler,
        *,
        end_tokens: Sequence[int] = (),
        settings: Settings | None = None,
        store: PrefixStore | None = None,
        policy: Policy = POLICY,
    ) -> None:
        """`end_tokens` end a turn, beside the template's own end of turn and the tokenizer's."""
        self.sampler = sampler
        self.settings = settings or Settings()
        self._stages = TurnStages(tokenizer, end_tokens, self.settings, store, policy)
        self.sessions = self._stages.sessions
        self.codec = self._stages.planner.codec
        self.dialect = self._stages.planner.dialect
        self.stop_ids = self._stages.planner.stop_ids
        self._running: dict[str, SamplingTasks] = {}  # by turn id
        if self.sessions.redis:
            self.sessions.redis.on_abort = lambda turn_id, tenant: self.cancel(turn_id, tenant=tenant)

    async def connect(self) -> None:
        """Raise ConnectionError if there is a shared store and it cannot be used."""
        if self.sessions.redis:
            await self.sessions.redis.connection.connect()

    async def close(self) -> None:
        """Send any queued writes to the shared store, and disconnect from it."""
        if self.sessions.redis:
            await self.sessions.redis.close()

    async def stream(
        self, turn: Turn, *, on_accept: Callable[[str], None] | None = None
    ) -> AsyncGenerator[Event, None]:
        """A turn's events. A refusal or a failure of the sampler is a TurnError.

        Closing or cancelling the stream before the commit frees the slots and the claim. `on_accept` gets
        the turn's id as soon as `cancel` knows it, which may be well before `Started`.
        """
        try:
            accepted = await self._stages.begin(turn, self.sampler.capabilities)
        except TurnError as error:
            self._stages.counters[f"refused/{error.code}"] += 1
            raise
        if isinstance(accepted, Reply):
            self._stages.counters["retried_turns"] += 1
            for event in _replay(accepted):
                yield event
            return

        sampling = SamplingTasks(accepted, self.sampler)
        self._running[accepted.active.id] = sampling
        try:
            if on_accept:
                on_accept(accepted.active.id)
            async with aclosing(sampling.events()) as events:
                async for event in events:
                    yield event
        except BaseException:
            await self._fail(sampling)
            raise

        sampling.committing = True
        # A commit to Redis suspends, and a client that leaves meanwhile must not cut it in half.
        commit = self._commit(sampling)
        last_events, reply = await (uninterrupted(commit) if self.sessions.redis else commit)
        for event in (*last_events, *_calls(reply), reply):
            yield event

    async def complete(self, turn: Turn) -> Reply:
        """The last event of `stream`."""
        async with aclosing(self.stream(turn)) as events:
            async for event in events:
                if isinstance(event, Reply):
                    return event
        raise AssertionError("a stream ends in its reply")

    async def count_tokens(self, turn: Turn) -> int:
        """The length of the turn's prompt, which may be up to twice the context. Nothing is claimed."""
        capabilities = self.sampler.capabilities
        try:
            plan, _, _ = await self._stages.plan(
                turn, replace(capabilities, context=2 * capabilities.context)
            )
        except TurnError as error:
            if error.code == "context_length_exceeded":  # Its message names the doubled context.
                raise too_long(None, capabilities.context) from None
            raise
        return len(plan.ids)

    def open_session(self, session: str, *, key: str | None = None, tenant: str = "") -> None:
        """Keep a session until it is released. Its seeds and call IDs derive from `key`, or else its id."""
        self.sessions.table.hold(tenant, session, key)

    def observations(self, session: str, *, tenant: str = "") -> tuple[Observation, ...]:
        """A session's observations, in commit order. An unknown session is a 404."""
        return tuple(self.each_observation(session, tenant=tenant))

    def each_observation(self, session: str, *, tenant: str = "") -> Iterator[Observation]:
        """`observations`, one at a time, since their prompts together grow as a conversation's square."""
        known = self.sessions.table.get(tenant, session)
        if known is None:
            raise no_session(session)
        return known.observations()

    def release(self, session: str, *, tenant: str = "") -> tuple[Observation, ...]:
        """Abort and forget a session, and return its observations, if any."""
        if self.sessions.table.get(tenant, session):
            self.abort(session, tenant=tenant)
        return self.sessions.release(tenant, session)

    def abort(self, session: str, *, tenant: str = "") -> int:
        """Abandon a session's calls and end its running turns, which are counted. Unknown is a 404."""
        return sum(self.cancel(active.id, tenant=tenant) for active in self.sessions.abort(tenant, session))

    async def abort_everywhere(self, session: str, *, tenant: str = "") -> int:
        """`abort`, also on the replicas that share a store. Only the turns that ended here are counted."""
        redis = self.sessions.redis
        try:
            aborted = self.abort(session, tenant=tenant)
        except TurnError:
            if redis and await redis.abort_remote(tenant, session):
                return 0
            raise
        if redis:
            await redis.connection.flush()
        return aborted

    def cancel(self, turn_id: str, *, tenant: str = "") -> bool:
        """Abort one turn, which then commits what it has sampled. False if it is not running."""
        sampling = self._running.get(turn_id)
        if sampling is None or sampling.aborted or sampling.committing:
            return False
        if sampling.accepted.active.plan.tenant != tenant:
            return False
        sampling.aborted = True
        sampling.cancel()
        self.sessions.abandon_claim(sampling.accepted.active)
        return True

    def listen(self, listener: Callable[[Turn, Reply], None]) -> Callable[[], None]:
        """Call `listener` at each commit, in the request's context. Returns a function that removes it."""
        self._stages.listeners.append(listener)
        return lambda: self._stages.listeners.remove(listener)

    def demonstrations(self, turn: Turn) -> list[Demonstration]:
        """The prompt ids and target ids of each assistant message, as it would be served, for SFT."""
        turn, frame = validate(turn, self.dialect, self.sampler.capabilities, self.settings)
        return demonstrations(self.dialect, turn, frame)

    def describe(self) -> dict[str, Any]:
        """What was found out about the chat template."""
        return {
            "dialect": self.dialect.name,
            "tools": self.dialect.has_tools,
            "reasoning": self.dialect.reasons,
            "splicing": self.dialect.splices,
        }

    def stats(self) -> dict[str, int]:
        """Counters and gauges. A name such as `rebuilt/edited_turn` counts one reason."""
        return {**self._stages.counters, **self.sessions.stats(), "running_turns": len(self._running)}

    async def _commit(self, sampling: SamplingTasks) -> tuple[list[Event], Reply]:
        try:
            last_events, reply = await self._stages.finish(sampling.accepted, sampling.aborted)
        except BaseException:
            await self._fail(sampling)
            raise
        self._unregister(sampling)
        self._stages.notify(sampling.accepted.active.plan.turn, reply)
        return last_events, reply

    async def _fail(self, sampling: SamplingTasks) -> None:
        # All local state is restored before the first suspension, which a second cancellation could hit.
        sampling.cancel()
        self._unregister(sampling)
        await self.sessions.fail(sampling.accepted.active, sampling.aborted)
        await sampling.join()

    def _unregister(self, sampling: SamplingTasks) -> None:
        turn_id = sampling.accepted.active.id
        if self._running.get(turn_id) is sampling:
            del self._running[turn_id]


def _calls(reply: Reply) -> Iterator[Called]:
    for choice in reply.choices:
        for position, call in enumerate(choice.message.calls):
            yield Called(choice.index, position, call)


def _replay(reply: Reply) -> Iterator[Event]:
    """The events of a reply that was sampled earlier."""
    first = reply.choices[0]
    ids = tuple(choice.id for choice in reply.choices)
    yield Started(reply.id, reply.session, ids, first.prompt_ids, first.history, first.history_reason)
    for choice in reply.choices:
        yield Tokens(choice.index, choice.ids, choice.logprobs, choice.top_logprobs)
        if choice.message.reasoning:
            yield ReasoningDelta(choice.index, choice.message.reasoning)
        if choice.message.content:
            yield TextDelta(choice.index, choice.message.content)
    yield from _calls(reply)
    yield reply
