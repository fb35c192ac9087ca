"""The operations of the Messages API: create, whole or streamed, and count tokens."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.messages.reply import MessageWriter
from hipfire_adapters.protocols.messages.request import MessagesRequest
from hipfire_adapters.protocols.openai_fields import with_reasoning_effort


class MessagesApi:
    """Serves messages over a pipeline. Raises only `TurnError`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._ignored: Counter[str] = Counter()

    async def complete(self, request: MessagesRequest) -> Json:
        """Runs the request's turn, and returns the whole message."""
        request = self._with_effort(request)
        self._ignored.update(request.ignored)
        reply = await self._pipeline.complete(request.turn)
        return MessageWriter(request, self._pipeline.codec).whole(reply)

    async def stream(self, request: MessagesRequest) -> AsyncGenerator[Json, None]:
        """Runs the request's turn, and yields its events. A refusal is raised before the first."""
        request = self._with_effort(request)
        self._ignored.update(request.ignored)
        writer = MessageWriter(request, self._pipeline.codec)
        async with aclosing(self._pipeline.stream(replace(request.turn, streamed=True))) as events:
            async for event in events:
                for wire_event in writer.feed(event):
                    yield wire_event

    async def count_tokens(self, request: MessagesRequest) -> Json:
        """The length of the prompt that the request would get. Nothing is claimed or sampled."""
        turn = self._with_effort(request).turn
        if turn.prefill and turn.prefill.calls:  # It cannot be continued, but an agent may count its history.
            turn = replace(turn, messages=(*turn.messages, turn.prefill), prefill=None)
        return {"input_tokens": await self._pipeline.count_tokens(turn)}

    def stats(self) -> dict[str, int]:
        """How many requests had each ignored field, for /metrics."""
        return {f"ignored/{name}": count for name, count in self._ignored.items()}

    def _with_effort(self, request: MessagesRequest) -> MessagesRequest:
        """Claude Code sends an effort to every model, so a template that reads none must not refuse it."""
        if request.effort is None:
            return request
        if "reasoning_effort" not in self._pipeline.dialect.renderer.template.arguments:
            return replace(request, ignored=(*request.ignored, "output_config.effort"))
        template_args = with_reasoning_effort(dict(request.turn.template_args), request.effort)
        return replace(request, turn=replace(request.turn, template_args=template_args))
