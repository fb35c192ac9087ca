"""Create, get and cancel."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from hipfire_adapters.errors import TurnError
from hipfire_adapters.events import Event, Reply, Started
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.records import Message, Turn
from hipfire_adapters.responses.items import read_items
from hipfire_adapters.responses.output import Output, response_of
from hipfire_adapters.responses.request import ResponsesRequest
from hipfire_adapters.responses.store import ResponseStore, Stored
from hipfire_adapters.turn import Pipeline

Json = dict[str, Any]
# The pipeline names a field as Chat does.
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_MISSING = "is not stored: it is unknown, was made with store=false, or has been evicted."


class Responses:
    """Takes and gives wire JSON, and raises only `TurnError`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._stores: defaultdict[str, ResponseStore] = defaultdict(lambda: ResponseStore(pipeline.settings))
        self._background: set[asyncio.Task[None]] = set()

    async def complete(self, request: ResponsesRequest) -> Json:
        """The finished response; or, under `background`, the one that has just begun."""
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
        """Every refusal is raised before the first event."""
        tenant = request.turn.caller.tenant
        turn, inputs = self._turn(request, tenant)
        async with aclosing(self._pipeline.stream(turn)) as events:
            started = await _accepted(events)
            output = Output(request, started, self._pipeline.codec)
            stored = Stored(started.id, inputs, output)
            size = _size_before(request, started, inputs)
            if request.store:
                self._stores[tenant].put(stored, size)
            try:
                for told in output.start():
                    yield told
                async for event in events:
                    if request.store and isinstance(event, Reply):
                        self._stores[tenant].put(stored, size + _size_of(request, event))
                    for told in output.feed(event):
                        yield told
            except TurnError as error:
                failure = output.fail(error)
                if not request.stream:
                    raise
                for told in failure:
                    yield told
            finally:
                if output.status == "in_progress":  # the client left
                    output.status = "cancelled"

    def get(self, response_id: str, tenant: str) -> Json:
        return self._find(response_id, tenant).output.body()

    def cancel(self, response_id: str, tenant: str) -> Json:
        """Works on any stored response that is still generating, in the background or not."""
        stored = self._find(response_id, tenant)
        if stored.output.status == "in_progress" and self._pipeline.cancel(stored.turn, tenant=tenant):
            stored.output.status = "cancelled"
        if stored.output.status != "cancelled":
            raise TurnError(
                f"The response {response_id!r} has already ended.", code="response_not_cancellable"
            )
        return stored.output.body()

    def stats(self) -> dict[str, int]:
        stores = self._stores.values()
        return {
            "stored": sum(map(len, stores)),
            "stored_tokens": sum(store.tokens for store in stores),
            "evicted": sum(store.evicted for store in stores),
        }

    def _find(self, response_id: str, tenant: str) -> Stored:
        if stored := self._stores[tenant].get(response_id):
            return stored
        raise TurnError(f"The response {response_id!r} {_MISSING}", status=404, code="response_not_found")

    def _turn(self, request: ResponsesRequest, tenant: str) -> tuple[Turn, tuple[Message, ...]]:
        """The turn, and its messages but for the instructions, which a later response does not inherit."""
        turn, inputs = request.turn, tuple(read_items(request.items, partial(self._resolve, tenant, set())))
        if request.previous is not None:
            earlier, seen = self._previous(request.previous, tenant)
            # The message is the one that the client saw, so a call hidden by serial projection stays out.
            inputs = (*earlier, seen.message, *inputs)
            turn = replace(turn, parent=seen.id, session=turn.session or turn.caller.session or seen.session)
        return replace(turn, messages=turn.messages + inputs), inputs

    def _previous(self, response_id: str, tenant: str) -> tuple[tuple[Message, ...], Observation]:
        refusal = partial(TurnError, param="previous_response_id")
        if not (stored := self._stores[tenant].get(response_id)):
            raise refusal(f"The response {response_id!r} {_MISSING}", code="previous_response_not_found")
        if not (seen := stored.output.observation):
            raise refusal(
                f"The response {response_id!r} is {stored.output.status}, with no turn to continue."
            )
        return stored.inputs, seen

    def _resolve(self, tenant: str, used: set[str], item_id: str) -> Json:
        if item_id in used:  # or a small request could expand without bound
            raise TurnError(f"The item {item_id!r} is referred to twice.", param="input")
        used.add(item_id)
        stored = self._stores[tenant].get(response_of(item_id))
        for item in stored.output.items if stored else ():
            if item["id"] == item_id:
                return item
        raise TurnError(f"The item {item_id!r} {_MISSING}", code="item_not_found", param="input")


async def _accepted(events: AsyncGenerator[Event, None]) -> Started:
    try:
        started = await anext(events)
    except TurnError as error:
        error.param = _PARAMS.get(error.param or "", error.param)
        raise
    assert isinstance(started, Started)
    return started


def _size_before(request: ResponsesRequest, started: Started, inputs: tuple[Message, ...]) -> int:
    """In tokens: the prompt, or the text that is kept if that is more, since not all of it is rendered."""
    texts = (text for m in inputs for text in (m.content, m.reasoning, m.call_id or "", m.name or ""))
    calls = (text for m in inputs for call in m.calls for text in (call.id, call.name, call.arguments))
    characters = sum(map(len, texts)) + sum(map(len, calls)) + len(repr(request.echo["text"]))
    return max(len(started.prompt_ids), characters // 8)


def _size_of(request: ResponsesRequest, reply: Reply) -> int:
    """In tokens. A logprob entry takes the memory of about 50."""
    entries = (1 + request.turn.top_logprobs) if request.logprobs else 0
    return reply.usage.completion_tokens * (1 + 50 * entries)


async def _drain(events: AsyncGenerator[Json, None]) -> None:
    with suppress(TurnError):  # the stored response tells of it
        async for _ in events:
            pass
