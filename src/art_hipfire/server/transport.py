"""An HTTP transport by which a client's requests reach the app without a socket."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterable

import httpx2
from starlette.types import ASGIApp, Message, Scope

from art_hipfire.server.admission import IN_PROCESS

_BUFFERED_MESSAGES = 64
_running: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


class InProcessTransport(httpx2.AsyncBaseTransport):
    """Runs each request as a task of the caller's loop, in a copy of the caller's context.

    The stock ASGI transport buffers the whole reply, and knows neither timeouts nor disconnects.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Returns once the app has sent its status. The body follows as a stream."""
        scope = http_scope(request.method, request.url, request.headers.raw)
        timeout = request.extensions.get("timeout", {}).get("read")
        in_flight = InProcessRequest(self._app, scope, await request.aread(), timeout)
        try:
            start = await in_flight.read()
        except BaseException:
            await in_flight.close()
            raise
        return httpx2.Response(start["status"], headers=start.get("headers"), stream=_ReplyStream(in_flight))


class InProcessRequest:
    """One request in flight: the app's side of ASGI, and the client's `read` and `close`."""

    def __init__(self, app: ASGIApp, scope: Scope, body: bytes, timeout: float | None) -> None:
        """`timeout` is the longest wait for each message of the reply, in seconds."""
        self._scope = scope
        self._timeout = timeout
        self._body: bytes | None = body
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue(_BUFFERED_MESSAGES)
        self._client_left = asyncio.Event()
        self._reply_complete = False
        self._task = asyncio.create_task(self._run(app))
        _running.add(self._task)
        self._task.add_done_callback(_running.discard)

    async def _run(self, app: ASGIApp) -> None:
        cause = None
        try:
            await app(self._scope, self._receive, self._send)
        except Exception as error:
            cause = error
        if not (self._reply_complete or self._client_left.is_set()):
            failure = httpx2.ReadError("the app ended before its reply did")
            failure.__cause__ = cause
            await self._messages.put(failure)

    async def _receive(self) -> Message:
        if self._body is None:
            await self._client_left.wait()
            return {"type": "http.disconnect"}
        body = self._body
        self._body = None
        return {"type": "http.request", "body": body}

    async def _send(self, message: Message) -> None:
        if not self._client_left.is_set():
            await self._messages.put(message)
        self._reply_complete = message["type"] == "http.response.body" and not message.get("more_body")

    async def read(self) -> Message:
        """The app's next ASGI message, within the request's read timeout."""
        try:
            async with asyncio.timeout(self._timeout):
                message = await self._messages.get()
        except TimeoutError:
            raise httpx2.ReadTimeout(f"no data for {self._timeout} s") from None
        if isinstance(message, Exception):
            raise message
        return message

    def _disconnect(self) -> None:
        self._client_left.set()
        while not self._messages.empty():  # This wakes the app if it is blocked on a full queue.
            self._messages.get_nowait()

    async def close(self) -> None:
        """Disconnects, and waits for the app to end, so that a retry finds its claim released."""
        if not self._task.done():
            self._disconnect()
            await asyncio.wait([self._task])

    def abandon(self) -> None:
        """Disconnects without waiting. The garbage collector calls this, from any thread."""
        loop = self._task.get_loop()
        if not (self._task.done() or loop.is_closed()):
            loop.call_soon_threadsafe(self._disconnect)


class _ReplyStream(httpx2.AsyncByteStream):
    def __init__(self, in_flight: InProcessRequest) -> None:
        self._in_flight = in_flight
        weakref.finalize(self, in_flight.abandon)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self._in_flight.read()
            more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        """Ends the request, even if the reply was not read to its end."""
        await self._in_flight.close()


def http_scope(method: str, url: httpx2.URL, headers: Iterable[tuple[bytes, bytes]]) -> Scope:
    """The ASGI scope of a request from this process."""
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": method,
        "scheme": url.scheme,
        "path": url.path,
        "query_string": url.query,
        "headers": [(name.lower(), value) for name, value in headers],
        IN_PROCESS: True,
    }
