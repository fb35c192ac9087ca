"""A real Redis or Valkey server on loopback."""

import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

PASSWORD = "hunter2-in-a-url"


class RedisServer:
    def __init__(self, folder):
        self._program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not self._program:
            pytest.skip("neither valkey-server nor redis-server is on PATH")
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def url(self, **options):
        """Each has a namespace of its own, unless one is given. A busy machine is no outage."""
        options = {"namespace": f"test-{secrets.token_hex(4)}", "timeout": 30} | options
        query = "&".join(f"{name}={value}" for name, value in options.items())
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0?{query}"

    def start(self):
        import redis

        flags = {"bind": "127.0.0.1", "port": self.port, "dir": self._folder, "requirepass": PASSWORD}
        command = [self._program, *(str(word) for k, v in flags.items() for word in (f"--{k}", v))]
        self._process = subprocess.Popen([*command, "--save", ""], stdout=subprocess.DEVNULL)
        self.client = redis.Redis.from_url(f"redis://:{PASSWORD}@127.0.0.1:{self.port}")
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return self.client.ping()
            except redis.ConnectionError:
                time.sleep(0.01)
        self.stop()
        raise RuntimeError(f"{self._program} did not start on port {self.port}")

    def stop(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @contextmanager
    def dead(self):
        """Connections are refused. It comes back with its data."""
        self.client.save()
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Nothing is answered. What was sent meanwhile may still run afterwards."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def store_url(redis_server):
    return redis_server.url()
