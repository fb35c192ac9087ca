"""A real OpenAI client for an app in the same process.

Its event loop shares an interpreter with the engine, so the GPU may wait for whatever a request costs here.
A Chat request therefore skips the SDK's walks over every message, tool and token, with the same result.
"""

import marshal
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import httpx2
from openai import AsyncOpenAI
from openai.resources.chat import AsyncChat, AsyncCompletions
from openai.types.chat import ChatCompletion, ChatCompletionMessage
from openai.types.chat.chat_completion import ChoiceLogprobs
from starlette.types import ASGIApp

from art_hipfire.server.transport import InProcessTransport
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.pipeline.events import Reply, Tokens
from hipfire_adapters.protocols import chat
from hipfire_adapters.protocols.logprobs import logprob_entries

# `.invalid` is reserved, so a client that copies this URL without the transport reaches nobody.
BASE_URL = "http://in-process.invalid/v1"
# While this is a list, the Chat route appends its completion, and sends an empty object in its place.
direct_completions: ContextVar[list[ChatCompletion] | None] = ContextVar("art_hipfire_direct", default=None)


def in_process_client(app: ASGIApp, **options: Any) -> AsyncOpenAI:
    """A client of `app` that needs no key. `options` go to `AsyncOpenAI`.

    It has no timeout unless given one: a rollout may queue behind a training step for any
    length of time, and a dead sampler fails its waiters by itself.
    """
    http = httpx2.AsyncClient(transport=InProcessTransport(app), trust_env=False)
    defaults: dict[str, Any] = {"base_url": BASE_URL, "api_key": "unused", "timeout": None}
    return _InProcessOpenAI(**(defaults | options), http_client=http)


def build_completion(codec: Codec, request: chat.ChatRequest, reply: Reply) -> ChatCompletion:
    """What the SDK would make of the reply's JSON. The logprobs' objects are built when they are read."""
    completion = ChatCompletion.construct(
        **chat.write_completion(codec, replace(request, logprobs=False), reply)
    )
    if request.logprobs:
        for choice, turn in zip(completion.choices, reply.choices, strict=True):
            tokens = Tokens(turn.index, turn.ids, turn.logprobs, turn.top_logprobs)
            choice.logprobs = _DeferredLogprobs.construct(content=partial(logprob_entries, codec, tokens))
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
        """The SDK's `create`, with a shorter way there and back."""
        if _is_traced():
            return await super().create(**fields)
        # The SDK sends `extra_body` as it is. It would check each of these values against its types.
        bulk = {name: fields[name] for name in ("messages", "tools") if _is_plain_list(fields.get(name))}
        fields |= dict.fromkeys(bulk, ())
        fields["extra_body"] = {**bulk, **(fields.get("extra_body") or {})}
        wants_http_response = "X-Stainless-Raw-Response" in (fields.get("extra_headers") or {})
        completions: list[ChatCompletion] = []
        token = direct_completions.set(None if wants_http_response else completions)
        try:
            parsed = await super().create(**fields)
        finally:
            direct_completions.reset(token)
        if not completions:
            return parsed
        completions[-1]._request_id = parsed._request_id
        return completions[-1]


def _is_traced() -> bool:
    """Whether a library such as Weave has wrapped the SDK's method, and must see the real messages."""
    create = vars(AsyncCompletions)["create"]
    return type(create) is not FunctionType or not create.__globals__["__name__"].startswith("openai.")


def _is_plain_list(value: Any) -> bool:
    """Whether it is a list of built-in values and earlier replies, which the SDK's JSON encoder can write."""
    if type(value) is not list:
        return False
    try:
        marshal.dumps([item for item in value if type(item) is not ChatCompletionMessage])
    except ValueError:  # marshal takes only the exact built-in types.
        return False
    return True
