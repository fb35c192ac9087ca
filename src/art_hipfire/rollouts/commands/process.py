"""One command's processes, as the script sees them: their output, their end, and how to stop them."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, Literal

from hipfire_adapters.common.tasks import uninterrupted

Limit = Literal["timeout", "max_output", "max_requests"]

_SUPERVISOR = (sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py")))
_DRAIN_SECONDS = 2  # A pipe stays open for longer only if a process has escaped the supervisor.


class CommandProcess(asyncio.SubprocessProtocol):
    """Runs a command under `supervisor.py`, and collects at most `max_output` bytes from it."""

    def __init__(self, max_output: int) -> None:
        self.output = {1: bytearray(), 2: bytearray()}  # by file descriptor
        self.exit_code = 0
        self.stopped_by: Limit | None = None
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._drained: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._room = max_output

    @asynccontextmanager
    async def running(
        self, arguments: Sequence[str], folder: str, env: Mapping[str, str], input: bytes
    ) -> AsyncGenerator[None]:
        """Start the command. However the block ends, the command's processes have ended after it."""
        loop = asyncio.get_running_loop()
        self._socket, far_end = socket.socketpair()
        with self._socket:
            self._socket.setblocking(False)
            with far_end:
                transport, _ = await loop.subprocess_exec(
                    lambda: self,
                    *_SUPERVISOR,
                    str(far_end.fileno()),
                    stdin=subprocess.PIPE if input else subprocess.DEVNULL,
                    env=env,
                    pass_fds=[far_end.fileno()],
                    start_new_session=True,  # Ctrl-C must reach the script alone, which then stops this.
                )
            with closing(transport):
                try:
                    request = {"args": arguments, "cwd": folder, "env": env}
                    await loop.sock_sendall(self._socket, json.dumps(request).encode() + b"\n")
                    if stdin := transport.get_pipe_transport(0):
                        assert isinstance(stdin, asyncio.WriteTransport)
                        stdin.write(input)
                        stdin.write_eof()
                    yield
                finally:
                    self._hang_up()
                    await uninterrupted(self._finish())

    def stop(self, limit: Limit) -> None:
        """Have the command terminated, because it passed that limit."""
        self.stopped_by = self.stopped_by or limit
        self._hang_up()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        """Keep what there is room for, and stop a command that writes more."""
        assert isinstance(data, bytes)
        if len(data) > self._room:
            self.stop("max_output")
        kept = data[: self._room]
        self.output[fd] += kept
        self._room -= len(kept)

    def process_exited(self) -> None:
        """Note that the supervisor has ended."""
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        """Note that its pipes have closed too."""
        self._drained.set_result(None)

    def _hang_up(self) -> None:
        with suppress(OSError):  # The supervisor may have gone.
            self._socket.shutdown(socket.SHUT_WR)

    async def _finish(self) -> None:
        await asyncio.wait([self.exited])
        report: dict[str, Any] = {}
        with suppress(OSError):
            for line in self._socket.recv(1 << 16).splitlines():
                report |= json.loads(line)
        if "pid" in report and "exit_code" not in report:  # The supervisor itself was killed.
            with suppress(ProcessLookupError):
                os.killpg(report["pid"], signal.SIGKILL)
        await asyncio.wait([self._drained], timeout=_DRAIN_SECONDS)
        if "errno" in report:
            raise OSError(report["errno"], os.strerror(report["errno"]), report["filename"])
        self.exit_code = report.get("exit_code", -signal.SIGKILL)
