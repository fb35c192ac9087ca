"""The app on a port."""

import asyncio
import contextlib
import contextvars
import ipaddress
import socket
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return contextlib.nullcontext()  # signals belong to the program that embeds the server


def is_loopback(host: str) -> bool:
    """Decided by spelling alone, since what a name resolves to may change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int) -> socket.socket:
    """Claim a port, or raise `OSError`. Port 0 takes any free one."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class Listener:
    """Serves an app on the running loop from now until `close`; by default on a free loopback port."""

    def __init__(self, app: ASGIApp, sock: socket.socket | None = None, grace: int = 5) -> None:
        loop = asyncio.get_running_loop()
        self._socket = sock or bind("127.0.0.1", 0)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
            timeout_graceful_shutdown=grace,
        )
        self._server = _Server(config)
        # An empty context: requests must not inherit the session of the rollout that opened the port.
        self._task = loop.create_task(self._server.serve([self._socket]), context=contextvars.Context())

    async def close(self) -> None:
        """Stop accepting, give running requests `grace` seconds, and cancel the rest."""
        with self._socket:
            while not (self._server.started or self._task.done()):  # uvicorn stops only what it has started
                await asyncio.sleep(0.01)
            self._server.should_exit = True
            await self._task
            if cancelled := self._server.server_state.tasks:
                await asyncio.wait(cancelled)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
