"""The middleware around every route: authentication, the body's size limit, disconnects and errors."""

import asyncio
import hashlib
import time
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from art_hipfire.common.garbage import fewer_collections
from art_hipfire.server.metrics import Metrics
from art_hipfire.server.sessions import SESSION_HEADER, current_session, split_session
from art_hipfire.server.wire import error_reply
from hipfire_adapters.common.records import Caller
from hipfire_adapters.errors import TurnError

IN_PROCESS = "art_hipfire.in_process"  # a scope key, which nothing sent over a socket can set
MAX_BODY_BYTES = 32 << 20
_CLIENT_LEFT = 499  # nginx's status for a client that disconnected; only the metrics see it


def _tenant(key: str) -> str:
    """A key's tenant is its digest, so that neither a stored record nor a timing gives the key away."""
    return hashlib.sha256(key.encode()).hexdigest()


def check_keys(keys: Iterable[str]) -> None:
    """Raises ValueError for an API key that could not be sent in a header."""
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise ValueError("an API key must be printable ASCII without spaces, and not empty")


class Admission:
    """Authenticates, reads the body under its limit, and cancels the route when the client leaves.

    A route finds `caller` and `body` in `request.state`. Whatever it raises becomes an error reply.
    """

    def __init__(self, app: ASGIApp, api_keys: Iterable[str], max_body_bytes: int, metrics: Metrics) -> None:
        self._app = app
        self._tenants = frozenset(map(_tenant, api_keys))
        self._max_body_bytes = max_body_bytes
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves one request, and records its status and duration."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        status = None

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            with self._metrics.running.track_inprogress(), fewer_collections():
                await self._serve(scope, receive, send_and_note_status)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except asyncio.CancelledError:
            # At shutdown uvicorn cancels the requests that remain, and would answer them in plain text.
            if status is None and not scope.get(IN_PROCESS):
                refusal = TurnError("The server is shutting down.", status=503, code="shutting_down")
                await error_reply(refusal, scope["path"])(scope, receive, send_and_note_status)
            raise
        except Exception as error:
            if status is not None:
                raise
            await error_reply(error, scope["path"])(scope, receive, send_and_note_status)
        finally:
            route = getattr(scope.get("route"), "path", "")
            self._metrics.record_request(route, status or _CLIENT_LEFT, time.perf_counter() - began)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        session, scope["path"] = split_session(scope["path"])
        headers = Headers(scope=scope)
        caller = Caller(
            tenant=self._authenticate(scope, headers),
            session=headers.get(SESSION_HEADER) or session or current_session(),
            retry=headers.get("x-stainless-retry-count", "").lstrip("0").isdecimal(),
        )
        scope["state"] = {"caller": caller, "body": await self._read_body(Request(scope, receive))}
        # A timeout without a deadline serves as a cancel scope, which a disconnect expires.
        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(_expire_on_disconnect(receive, deadline))
                try:
                    await self._app(scope, receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientDisconnect from None
            raise

    def _authenticate(self, scope: Scope, headers: Headers) -> str:
        """Returns the request's tenant, or raises TurnError."""
        if scope.get(IN_PROCESS) or scope["path"] == "/health":
            return ""
        if not self._tenants:
            # A web page in the user's own browser can reach loopback, but its POSTs carry an Origin header.
            if "origin" in headers:
                message = "This server has no API key, so it refuses web pages. Start it with --api-key."
                raise TurnError(message, status=403, code="origin_refused")
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if not key:  # Tinker's SDK uses a header of its own.
            scheme = "bearer"
            key = headers.get("x-api-key", "")
        tenant = _tenant(key.strip())
        if scheme.lower() != "bearer" or tenant not in self._tenants:
            message = "This server needs one of its API keys, sent as 'Authorization: Bearer KEY'."
            raise TurnError(message, status=401, code="invalid_api_key")
        return tenant

    async def _read_body(self, request: Request) -> bytes:
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"The request body is over the limit of {self._max_body_bytes:,} bytes."
            raise TurnError(message, status=413, code="request_too_large")


async def _expire_on_disconnect(receive: Receive, deadline: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    deadline.reschedule(0)
