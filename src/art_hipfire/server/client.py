"""A real OpenAI client for an app in the same process.

Its event loop shares an interpreter with the engine, so the GPU may wait for whatever a request costs here.
A Chat request therefore skips the SDK's walks over every message, tool and token, with the same result.
"""

import json
import marshal
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import httpx2
from openai import AsyncOpenAI, NotGiven, Omit
from openai.resources.chat import AsyncChat, AsyncCompletions
from openai.types.chat import ChatCompletion, ChatCompletionMessage
from openai.types.chat.chat_completion import ChoiceLogprobs
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json
from starlette.types import ASGIApp, Scope

from art_hipfire.server.transport import InProcessRequest, InProcessTransport, http_scope
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.pipeline.events import Reply, Tokens
from hipfire_adapters.protocols import chat
from hipfire_adapters.protocols.logprobs import logprob_entries

# `.invalid` is reserved, so a client that copies this URL without the transport reaches nobody.
BASE_URL = "http://in-process.invalid/v1"
_BODY_FIELDS = CompletionCreateParamsNonStreaming.__annotations__.keys()
# While this is a list, the Chat route appends its completion, and sends an empty body in its place.
direct_completions: ContextVar[list[ChatCompletion] | None] = ContextVar("art_hipfire_direct", default=None)
# The outcome of a request that was sent past the SDK and failed. The SDK gets it as its own first attempt's.
_failed_attempt: ContextVar[list[httpx2.Response | Exception]] = ContextVar("art_hipfire_failed_attempt")


def in_process_client(app: ASGIApp, **options: Any) -> AsyncOpenAI:
    """A client of `app` that needs no key. `options` go to `AsyncOpenAI`.

    It has no timeout unless given one: a rollout may queue behind a training step for any
    length of time, and a dead sampler fails its waiters by itself.
    """
    defaults: dict[str, Any] = {"base_url": BASE_URL, "api_key": "unused", "timeout": None}
    return _InProcessOpenAI(**(defaults | options), http_client=_InProcessHttpClient(app))


def build_completion(codec: Codec, request: chat.ChatRequest, reply: Reply) -> ChatCompletion:
    """What the SDK would make of the reply's JSON. The logprobs' objects are built when they are read."""
    body = chat.write_completion(codec, replace(request, logprobs=False), reply)
    if request.logprobs:
        for written in body["choices"]:
            written["logprobs"] = {"content": None}
    try:
        completion = ChatCompletion.model_validate(body)
    except ValidationError:  # The SDK's types lack the finish reason "aborted".
        completion = ChatCompletion.construct(**body)
    if request.logprobs:
        for choice, turn in zip(completion.choices, reply.choices, strict=True):
            tokens = Tokens(turn.index, turn.ids, turn.logprobs, turn.top_logprobs)
            vars(choice.logprobs)["content"] = partial(logprob_entries, codec, tokens)
            object.__setattr__(choice.logprobs, "__class__", _DeferredLogprobs)
    return completion


class _DeferredLogprobs(ChoiceLogprobs):
    """Holds a function in place of `content`, and turns into a plain `ChoiceLogprobs` at its first use.

    The entries have five objects for each token. Few rollouts read them, and a step's worth of them would
    stop the process for seconds at a time in the garbage collector.
    """

    def __getattribute__(self, name: str) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        if callable(fields.get("content")):
            fields["content"] = ChoiceLogprobs.construct(content=fields["content"]()).content
        object.__setattr__(self, "__class__", ChoiceLogprobs)
        return getattr(self, name)


class _PlainRequest(NamedTuple):
    """A Chat request in the form that the app takes, since httpx's objects are slow to build."""

    scope: Scope
    body: bytes
    timeout: float | None


class _InProcessOpenAI(AsyncOpenAI):
    @cached_property
    def chat(self) -> AsyncChat:
        return _DirectChat(self)


class _DirectChat(AsyncChat):
    @cached_property
    def completions(self) -> AsyncCompletions:
        return _DirectCompletions(self._client)


class _DirectCompletions(AsyncCompletions):
    async def create(self, **fields: Any) -> Any:
        """The SDK's `create`. The SDK itself sends what is unusual, raises all errors, and retries."""
        http = self._client._client
        request = None if _is_traced() or http.is_closed else self._plain_request(fields)
        if request is None or not isinstance(http, _InProcessHttpClient):
            return await super().create(**fields)
        outcome = await http.complete(request)
        if isinstance(outcome, ChatCompletion):
            return outcome
        token = _failed_attempt.set([outcome])
        try:
            return await super().create(**fields)
        finally:
            _failed_attempt.reset(token)

    def _plain_request(self, fields: dict[str, Any]) -> _PlainRequest | None:
        """The request for a whole, parsed reply to arguments that are plain JSON. Otherwise None."""
        client = self._client
        body = {name: value for name, value in fields.items() if not isinstance(value, Omit | NotGiven)}
        timeout = body.pop("timeout", client.timeout)
        extra_body = body.pop("extra_body", None) or {}
        extra_headers = body.pop("extra_headers", None) or {}
        has_query = body.pop("extra_query", None) or client.default_query
        is_usual = {"model", "messages"} <= body.keys() <= _BODY_FIELDS and not has_query
        body |= extra_body
        if not is_usual or body.get("stream") or "X-Stainless-Raw-Response" in extra_headers:
            return None
        url = _chat_url(client.base_url)
        headers = {**client.auth_headers, **client.default_headers, **extra_headers}
        try:
            content = _encode(body)
            raw_headers = [
                (name.encode("ascii"), value.encode("ascii"))
                for name, value in headers.items()
                if isinstance(value, str)
            ]
        except (TypeError, ValueError):
            return None
        raw_headers += [(b"host", url.netloc), (b"content-length", b"%d" % len(content))]
        return _PlainRequest(http_scope("POST", url, raw_headers), content, httpx2.Timeout(timeout).read)


class _InProcessHttpClient(httpx2.AsyncClient):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        super().__init__(transport=_ReplayingTransport(app), trust_env=False)

    async def complete(self, request: _PlainRequest) -> ChatCompletion | httpx2.Response | Exception:
        """Sends a Chat request straight to the app. Returns its completion, or whatever came instead."""
        completions: list[ChatCompletion] = []
        token = direct_completions.set(completions)
        in_flight = InProcessRequest(self._app, *request)  # Its task copies the context.
        direct_completions.reset(token)
        try:
            start = await in_flight.read()
            parts = [await in_flight.read()]
            while parts[-1].get("more_body"):
                parts.append(await in_flight.read())
        except httpx2.TransportError as error:
            return error
        finally:
            await in_flight.close()
        headers = start.get("headers", ())
        if not completions or start["status"] != 200:
            content = b"".join(part.get("body", b"") for part in parts)
            return httpx2.Response(start["status"], headers=headers, stream=httpx2.ByteStream(content))
        completions[0]._request_id = dict(headers).get(b"x-request-id", b"").decode() or None
        return completions[0]


class _ReplayingTransport(InProcessTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        failed = _failed_attempt.get(None)
        if not failed:
            return await super().handle_async_request(request)
        outcome = failed.pop()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@lru_cache(maxsize=16)
def _chat_url(base_url: httpx2.URL) -> httpx2.URL:
    return base_url.join("chat/completions")


def _encode(body: dict[str, Any]) -> bytes:
    """The body as JSON. Raises TypeError or ValueError if it holds what only the SDK can write."""
    with suppress(ValueError, PydanticSerializationError):
        marshal.dumps(body)  # This refuses all but built-in types. `to_json` is faster, but takes much more.
        return to_json(body)
    return json.dumps(body, ensure_ascii=False, allow_nan=False, default=_dump_reply).encode()


def _dump_reply(value: Any) -> Any:
    """Writes an earlier reply's message as the SDK does. Any other object is left to the SDK."""
    if type(value) is not ChatCompletionMessage:
        raise TypeError
    return value.to_dict(mode="json")


def _is_traced() -> bool:
    """Whether a library such as Weave has wrapped the SDK's method, and must see the real messages."""
    create = vars(AsyncCompletions)["create"]
    return type(create) is not FunctionType or not create.__globals__["__name__"].startswith("openai.")
