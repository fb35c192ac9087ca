"""The operations of the Responses API: create, get and cancel."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from hipfire_adapters.common.records import Message, Turn
from hipfire_adapters.errors import TurnError
from hipfire_adapters.pipeline.events import Event, Reply, Started
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.responses.items import read_items, references
from hipfire_adapters.protocols.responses.output import ResponseBuilder, response_of
from hipfire_adapters.protocols.responses.request import ResponsesRequest
from hipfire_adapters.protocols.responses.store import LocalResponse, ResponseStore, ResponseTurn

_log = logging.getLogger("hipfire_adapters")

# The pipeline's errors name a field as Chat does. These fields have another name in Responses.
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_MISSING = "is not stored: it is unknown, was made with store=false, or has been evicted."


class Responses:
    """Serves responses over a pipeline, and stores them for each tenant. Raises only `TurnError`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._stores: dict[str, ResponseStore] = {}  # by tenant
        self._background: set[asyncio.Task[None]] = set()
        self._ignored: Counter[str] = Counter()  # by hint

    async def complete(self, request: ResponsesRequest) -> Json:
        """Returns the finished response or, under `background`, the response that has just begun."""
        events = self.stream(request)
        if request.background:
            created = await anext(events)
            task = asyncio.create_task(_drain(events))
            self._background.add(task)
            task.add_done_callback(self._background.discard)
            return created["response"]
        async for event in events:
            last = event
        return last["response"]

    async def stream(self, request: ResponsesRequest) -> AsyncGenerator[Json, None]:
        """Yields the response's events.

        A refusal is raised before the first event. A later error marks the response as failed.
        """
        if "reasoning_effort" not in self._pipeline.dialect.renderer.template.arguments:
            request = request.without_effort()
        tenant = request.turn.caller.tenant
        turn, inputs = await self._build_turn(request, tenant)
        async with aclosing(self._pipeline.stream(replace(turn, streamed=request.stream))) as events:
            started = await _await_start(events)
            self._count_ignored(request)
            output = ResponseBuilder(request, started, self._pipeline.codec)
            store = self._store(tenant)
            stored = LocalResponse(started.id, inputs, output)
            size = _input_size(request, started, inputs)
            if request.store:
                store.put(stored, size)
            # Only a streamed or background response's id is known to its client before the commit.
            announced = request.store and (request.stream or request.background)
            try:
                if announced:
                    await store.publish(stored)
                for wire_event in output.start():
                    yield wire_event
                async for event in events:
                    wire_events = output.feed(event)
                    if request.store and isinstance(event, Reply):
                        store.put(stored, size + _output_size(request, event))
                        await store.publish(stored)
                    for wire_event in wire_events:
                        yield wire_event
            except TurnError as error:
                failure = output.fail(error)
                if not request.stream:
                    raise
                for wire_event in failure:
                    yield wire_event
            finally:
                if output.status == "in_progress":  # The client left.
                    output.status = "cancelled"
                if announced and not output.observation:
                    await store.publish(stored)

    async def get(self, response_id: str, tenant: str) -> Json:
        """Returns a stored response. An unknown id is a 404."""
        record = await self._store(tenant).get(response_id)
        if record:
            return record.body
        raise TurnError(f"The response {response_id!r} {_MISSING}", status=404, code="response_not_found")

    async def cancel(self, response_id: str, tenant: str) -> Json:
        """Cancels a stored response that is still being generated, in the background or not."""
        body = await self.get(response_id, tenant)
        if body["status"] == "in_progress":
            store = self._store(tenant)
            stored = store.local(response_id)
            if stored:
                if self._pipeline.cancel(stored.turn_id, tenant=tenant):
                    stored.output.status = "cancelled"
            else:
                await store.cancel_remote(response_id)
            body = await self.get(response_id, tenant)
        if body["status"] != "cancelled":
            raise TurnError(
                f"The response {response_id!r} has already ended.", code="response_not_cancellable"
            )
        return body

    def stats(self) -> dict[str, int]:
        """Counters over all tenants, for /metrics."""
        stores = self._stores.values()
        return {
            "stored": sum(map(len, stores)),
            "stored_tokens": sum(store.tokens for store in stores),
            "evicted": sum(store.evicted for store in stores),
            **{f"ignored/{hint}": count for hint, count in self._ignored.items()},
        }

    def _count_ignored(self, request: ResponsesRequest) -> None:
        for hint in request.ignored:
            if not self._ignored[hint]:
                _log.warning("A Responses request gives %s, which this model cannot be held to.", hint)
            self._ignored[hint] += 1

    def _store(self, tenant: str) -> ResponseStore:
        if tenant not in self._stores:
            redis = self._pipeline.sessions.redis
            connection = redis.connection if redis else None
            self._stores[tenant] = ResponseStore(self._pipeline.settings, connection, tenant)
        return self._stores[tenant]

    async def _build_turn(self, request: ResponsesRequest, tenant: str) -> tuple[Turn, tuple[Message, ...]]:
        """The turn, and the messages that a later response inherits, which are all but the instructions."""
        items = await self._resolve_references(request, tenant)
        turn = request.turn
        # A result names its tool without the namespace, so that name cannot be checked against the call's.
        inputs = tuple(
            replace(message, name=None) if message.name in request.tools.namespaced else message
            for message in read_items(request.items, items.__getitem__)
        )
        if request.previous is not None:
            previous_inputs, previous_turn = await self._previous(request.previous, tenant)
            inputs = (*previous_inputs, previous_turn.message, *inputs)
            session = turn.session or turn.caller.session or previous_turn.session
            turn = replace(turn, parent=previous_turn.observation, session=session)
        return replace(turn, messages=turn.messages + inputs), inputs

    async def _previous(self, response_id: str, tenant: str) -> tuple[tuple[Message, ...], ResponseTurn]:
        refusal = partial(TurnError, param="previous_response_id")
        record = await self._store(tenant).get(response_id)
        if not record:
            raise refusal(f"The response {response_id!r} {_MISSING}", code="previous_response_not_found")
        if not record.turn:
            raise refusal(
                f"The response {response_id!r} is {record.body['status']}, with no turn to continue."
            )
        return record.inputs, record.turn

    async def _resolve_references(self, request: ResponsesRequest, tenant: str) -> dict[str, Json]:
        """The stored items that the request's item references name, by id."""
        resolved: dict[str, Json] = {}
        stored_items: dict[str, Json] = {}
        for item_id in references(request.items):
            if item_id in resolved:  # Repeats would let a small request expand without bound.
                raise TurnError(f"The item {item_id!r} is referred to twice.", param="input")
            if item_id not in stored_items:
                record = await self._store(tenant).get(response_of(item_id))
                if record:
                    stored_items |= {item["id"]: item for item in record.body["output"]}
            if item_id not in stored_items:
                raise TurnError(f"The item {item_id!r} {_MISSING}", code="item_not_found", param="input")
            resolved[item_id] = stored_items[item_id]
        return resolved


async def _await_start(events: AsyncGenerator[Event, None]) -> Started:
    try:
        started = await anext(events)
    except TurnError as error:
        error.param = _PARAMS.get(error.param or "", error.param)
        raise
    assert isinstance(started, Started)
    return started


def _input_size(request: ResponsesRequest, started: Started, inputs: tuple[Message, ...]) -> int:
    """The stored input's size in tokens. It may exceed the prompt's, since not all text is rendered."""
    characters = len(repr([request.echo[name] for name in ("instructions", "tools", "text")]))
    for message in inputs:
        characters += sum(
            map(len, (message.content, message.reasoning, message.call_id or "", message.name or ""))
        )
        characters += sum(len(call.id) + len(call.name) + len(call.arguments) for call in message.calls)
    return max(len(started.prompt_ids), characters // 8)


def _output_size(request: ResponsesRequest, reply: Reply) -> int:
    """The stored output's size in tokens. A logprob entry takes as much memory as about 50 tokens."""
    entries = (1 + request.turn.top_logprobs) if request.logprobs else 0
    return reply.usage.completion_tokens * (1 + 50 * entries)


async def _drain(events: AsyncGenerator[Json, None]) -> None:
    with suppress(TurnError):  # The stored response records the failure.
        async for _ in events:
            pass
