"""HTTP bodies: reads JSON, and writes JSON, errors and server-sent events."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json, to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols import messages

Json = dict[str, Any]
_HEARTBEAT = b": heartbeat\n\n"
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'  # Anthropic's heartbeat
# Punctuation is counted before parsing to bound memory: parsed, `[],` takes 20 times its size and `1.5,` 8.
_PUNCTUATION_LIMITS = {"opening brackets and colons": (b"[{:", 1_000_000), "commas": (b",", 2_000_000)}
_log = logging.getLogger(__name__)


def read_json(body: bytes) -> Json:
    """Parses a JSON object. Unlike `json.loads`, this refuses NaN, lone surrogates and deep nesting."""
    for name, (characters, limit) in _PUNCTUATION_LIMITS.items():
        if len(body) > limit and sum(map(body.count, characters)) > limit:
            message = f"The request body has more than {limit:,} {name}."
            raise TurnError(message, status=413, code="request_too_large")
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise TurnError(f"The request body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise TurnError("The request body must be a JSON object.", code="invalid_json")
    return value


def json_reply(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A reply whose body is `value`."""
    return Response(to_json(value), status, headers, "application/json")


def list_reply(fields: Json, name: str, items: Iterable[Json]) -> Response:
    """A JSON object of `fields` and an array called `name`. Only one item is in memory at a time."""

    async def pieces() -> AsyncGenerator[bytes, None]:
        yield to_json(fields | {name: []}).removesuffix(b"]}")
        for position, item in enumerate(items):
            yield (b"," if position else b"") + to_json(item)
            await asyncio.sleep(0)
        yield b"]}"

    return StreamingResponse(pieces(), media_type="application/json")


def _client_error(error: Exception) -> TurnError:
    """The error as a client may see it. An unexpected exception's text goes only to the log."""
    if isinstance(error, TurnError):
        return error
    _log.error("A request failed.", exc_info=error)
    message = f"The server failed with {type(error).__name__}; its log has the details."
    return TurnError(message, status=500, code="internal_error")


def _is_messages(path: str) -> bool:
    return path.endswith("/v1/messages") or "/v1/messages/" in path


def error_body(error: TurnError, path: str) -> Json:
    """The error in the shape of the protocol that `path` belongs to: Anthropic's, or else OpenAI's."""
    return messages.error_body(error) if _is_messages(path) else error.body()


def error_reply(error: Exception, path: str) -> Response:
    """Any exception as the error reply to a request for `path`."""
    error = _client_error(error)
    headers = {}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    if error.code in ("sampler_dead", "internal_error"):  # the SDK would retry any 5xx
        headers["x-should-retry"] = "false"
    return json_reply(error_body(error, path), error.status, headers)


def _data_frame(item: Json) -> bytes:
    return b"data: " + to_json(item) + b"\n\n"


def _named_frame(item: Json) -> bytes:
    return b"event: " + item.get("type", "error").encode() + b"\n" + _data_frame(item)


class EventStream(Response):
    """A stream of server-sent events.

    The stream opens only after the first of `items`, so that a refusal still has its own status.
    An item of None is a heartbeat. `named` selects the form with event names and no `[DONE]`.
    """

    media_type = "text/event-stream"

    def __init__(
        self, items: AsyncGenerator[Json | None, None], heartbeat: float, *, named: bool = False
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._items = items
        self._heartbeat = heartbeat
        self._frame: Callable[[Json], bytes] = _named_frame if named else _data_frame
        self._ending = b"" if named else b"data: [DONE]\n\n"
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the stream. An error after the first item becomes the last event."""
        async with aclosing(self._items) as items:
            first = await anext(items)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await self._write(send, self._frame(first) if first else _HEARTBEAT)
            frame = _PING if _is_messages(scope["path"]) else _HEARTBEAT
            heartbeats = asyncio.create_task(self._send_heartbeats(send, frame))
            try:
                async for item in items:
                    await self._write(send, self._frame(item) if item else _HEARTBEAT)
            except Exception as error:
                await self._write(send, self._frame(error_body(_client_error(error), scope["path"])))
            finally:
                heartbeats.cancel()
        await send({"type": "http.response.body", "body": self._ending})

    async def _write(self, send: Send, frame: bytes) -> None:
        self._last_write = time.monotonic()
        await send({"type": "http.response.body", "body": frame, "more_body": True})

    async def _send_heartbeats(self, send: Send, frame: bytes) -> None:
        """Keeps proxies and read timeouts from ending a stream that is queued or in a long prefill."""
        while True:
            await asyncio.sleep(self._last_write + self._heartbeat - time.monotonic())
            if time.monotonic() - self._last_write >= self._heartbeat:
                await self._write(send, frame)
