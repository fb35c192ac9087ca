"""How a request finds a session that its body does not name: by a context variable, a header or its URL."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote

SESSION_HEADER = "x-hipfire-session"  # It comes before the URL, which a client has for all of its requests.
_URL_PREFIX = "/sessions/"
_session: ContextVar[str | None] = ContextVar("art_hipfire_session", default=None)


def current_session() -> str | None:
    """The session that `use_session` has set for the running task, if any."""
    return _session.get()


@contextmanager
def use_session(session: str | None) -> Generator[None]:
    """Put every in-process request of this block, and of the tasks that it starts, in `session`."""
    token = _session.set(session)
    try:
        yield
    finally:
        _session.reset(token)


def session_url(url: str, session: str) -> str:
    """The base URL that puts a client of the server at `url` in `session`."""
    return f"{url}{_URL_PREFIX}{quote(session, safe='')}/v1"


def split_session(path: str) -> tuple[str | None, str]:
    """The session that a path's prefix names, if any, and the route."""
    # Anthropic's clients add /v1 to a base URL that may end in it already. Here "v1" is a session's name.
    if not path.startswith(f"{_URL_PREFIX}v1/v1/messages"):
        path = path.replace("/v1/v1/messages", "/v1/messages")
    if path.startswith(_URL_PREFIX):
        session, found, route = path.removeprefix(_URL_PREFIX).rpartition("/v1/")
        if session and found:
            return session, found + route
    return None, path
