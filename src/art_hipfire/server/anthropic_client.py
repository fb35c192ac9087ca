"""A real Anthropic client whose requests reach the app without a socket. It needs the `anthropic` extra."""

from typing import Any

import httpx2
from anthropic import AsyncAnthropic
from starlette.types import ASGIApp

from art_hipfire.server.transport import InProcessTransport


def in_process_anthropic_client(app: ASGIApp, **options: Any) -> AsyncAnthropic:
    """Like `in_process_client`, for Messages. `options` go to `AsyncAnthropic`."""
    http = httpx2.AsyncClient(transport=InProcessTransport(app), trust_env=False)
    defaults: dict[str, Any] = {"base_url": "http://in-process.invalid", "api_key": "unused", "timeout": None}
    return AsyncAnthropic(**(defaults | options), http_client=http)
