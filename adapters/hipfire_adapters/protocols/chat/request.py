"""Reads a Chat Completions request. Every field is honoured or refused."""

import marshal
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, TypeAdapter
from pydantic_core import to_json

from hipfire_adapters.common.records import AllowedTools, Caller, Message, Tool, ToolChoice, Turn
from hipfire_adapters.common.tool_set import ToolSet
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols.chat.messages import ChatMessage
from hipfire_adapters.protocols.fields import Array, Integer, Json, RequestObject, only, read, tagged_by
from hipfire_adapters.protocols.openai_fields import (
    ConversationBody,
    FunctionChoice,
    FunctionDefinition,
    ResponseSchema,
    SchemalessFormat,
    tool_choice_mode,
    with_reasoning_effort,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """The turn that a request asks for, and what the reply must hold."""

    turn: Turn
    stream: bool
    include_usage: bool
    logprobs: bool
    token_ids: bool
    tokens_as_ids: bool  # whether logprobs name a token as "token_id:ID"
    echoed: Message | None  # the prefill, if the reply repeats it
    prompt_logprobs: int | None  # how many of the likeliest tokens to list


class _ChatTool(RequestObject):
    type: Literal["function"] = "function"
    function: FunctionDefinition


_TOOLS = TypeAdapter(Array[_ChatTool])
_MAX_CACHED_TOOL_BYTES = 131_072


def _to_tools(value: Any) -> ToolSet:
    return ToolSet(tool.function.to_tool() for tool in _TOOLS.validate_python(value))


@lru_cache(maxsize=32)
def _to_tools_cached(source: bytes) -> ToolSet:
    return _to_tools(marshal.loads(source))


def _read_tool_set(value: Any) -> ToolSet:
    """Every turn of every rollout sends the same tools, so they are read once."""
    try:
        source = marshal.dumps(value, 2)  # Up to this version, equal values give equal bytes.
    except ValueError:  # A caller in this process gave something else than built-in types.
        return _to_tools(value)
    return _to_tools_cached(source) if len(source) < _MAX_CACHED_TOOL_BYTES else _to_tools(value)


class _ChatNamedTool(RequestObject):
    type: Literal["function"] = "function"
    function: FunctionChoice


class _ToolSubset(RequestObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Array[_ChatNamedTool]


class _ChatAllowedTools(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: _ToolSubset


def _read_tool_choice(value: Any) -> Any:
    if isinstance(value, str):
        return tool_choice_mode(value)
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        subset = _ChatAllowedTools.model_validate(value).allowed_tools
        names = dict.fromkeys(tool.function.name for tool in subset.tools)
        return AllowedTools(tuple(names), subset.mode == "required")
    return _ChatNamedTool.model_validate(value).function.to_choice()


class _ChatSchemaFormat(RequestObject):
    type: Literal["json_schema"]
    json_schema: ResponseSchema

    @property
    def response_schema(self) -> Json:
        return self.json_schema.response_schema


class _ChatBody(ConversationBody):
    messages: Array[ChatMessage]
    tools: Annotated[tuple[Tool, ...], PlainValidator(_read_tool_set)] = ()
    tool_choice: Annotated[ToolChoice, PlainValidator(_read_tool_choice)] = "auto"
    response_format: Annotated[
        SchemalessFormat | _ChatSchemaFormat, tagged_by("type", SchemalessFormat, _ChatSchemaFormat)
    ] = Field(default_factory=SchemalessFormat)
    reasoning_effort: str | None = None
    n: Integer = 1
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    logprobs: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Integer | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: bool = False
    store: bool = False  # asks the provider to keep a copy, and nothing of the reply
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[Any, only("medium")] = None
    functions: Annotated[Any, only([])] = None


_BODY = TypeAdapter(_ChatBody)


def parse(json_body: Any, caller: Caller | None = None) -> ChatRequest:
    """Reads the body of a POST to /v1/chat/completions. Raises TurnError."""
    body = read(_BODY, json_body)
    limits = [limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None]
    if body.stream and body.prompt_logprobs is not None:
        raise TurnError("prompt_logprobs cannot be streamed.", code="unsupported", param="prompt_logprobs")
    prefill = _take_prefill(body)
    turn = body.to_turn(
        caller or Caller(),
        messages=tuple(body.messages),
        tools=body.tools,
        prefill=prefill,
        tool_choice=body.tool_choice,
        response_schema=body.response_format.response_schema,
        template_args=with_reasoning_effort(body.chat_template_kwargs, body.reasoning_effort),
        n=body.n,
        max_tokens=min(limits, default=None),
    )
    return ChatRequest(
        turn=turn,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        logprobs=body.logprobs or body.return_token_ids or body.top_logprobs > 0,
        token_ids=body.return_token_ids,
        tokens_as_ids=body.return_tokens_as_token_ids,
        echoed=prefill if body.echo else None,
        prompt_logprobs=body.prompt_logprobs,
    )


def _take_prefill(body: _ChatBody) -> Message | None:
    """Removes the last message from the body if it is to be continued."""
    if body.add_generation_prompt == body.continue_final_message:
        message = "Exactly one of add_generation_prompt and continue_final_message must be true."
        raise TurnError(message, code="unsupported", param="add_generation_prompt")
    if body.continue_final_message and body.messages:
        return body.messages.pop()
    if body.echo and body.messages and body.messages[-1].role == "assistant":
        message = "echo repeats an assistant's last message only under continue_final_message."
        raise TurnError(message, code="unsupported", param="echo")
    return None


class ConversationParser:
    """`parse` for one rollout's requests. Messages that repeat the last request's are not read again."""

    def __init__(self) -> None:
        self._messages: tuple[Message, ...] = ()
        self._source = b"[]"  # their JSON

    def __call__(self, json_body: Json, caller: Caller) -> ChatRequest:
        """Reads a body that was parsed from JSON. Raises TurnError."""
        source = to_json(json_body.get("messages"))
        request = None
        if source.startswith(self._source[:-1] + b","):
            # After an error the whole body is read, so that the message gives the right position.
            with suppress(TurnError):
                rest = parse(json_body | {"messages": json_body["messages"][len(self._messages) :]}, caller)
                request = replace(rest, turn=replace(rest.turn, messages=self._messages + rest.turn.messages))
        request = request or parse(json_body, caller)
        if request.turn.prefill is None:  # A prefill is in the JSON, and not among the turn's messages.
            self._messages = request.turn.messages
            self._source = source
        return request


def read_tools(tools: list[Any] | None) -> tuple[Tool, ...]:
    """Reads the `tools` of a Chat request. Raises TurnError."""
    return tuple(tool.function.to_tool() for tool in read(_TOOLS, list(tools or ()), "tools"))
