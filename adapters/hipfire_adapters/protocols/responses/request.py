"""Reads a Responses request. Every field is honoured or refused."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from hipfire_adapters.common.records import Caller, Message, Turn
from hipfire_adapters.dialects.reasoning import EFFORTS
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols.fields import (
    Array,
    FieldError,
    Integer,
    Json,
    JsonObject,
    RequestObject,
    only,
    read,
    tagged_by,
)
from hipfire_adapters.protocols.openai_fields import (
    ConversationBody,
    ResponseSchema,
    SchemalessFormat,
    with_reasoning_effort,
)
from hipfire_adapters.protocols.responses.items import AdditionalTools, InputItem
from hipfire_adapters.protocols.responses.tools import ResponsesTool, ResponsesToolChoice, ToolListing

_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_INCLUDE_ENCRYPTED_REASONING = "reasoning.encrypted_content"
# These ask for more of a hosted tool's calls, of which there are none.
_INCLUDE_HOSTED = (
    "web_search_call.action.sources",
    "web_search_call.results",
    "file_search_call.results",
    "code_interpreter_call.outputs",
)
_LABELS = ("user", "safety_identifier", "prompt_cache_key")
_MAX_LABEL_CHARACTERS = 16 * (64 + 512) + 4096  # OpenAI's limits on metadata, and room for the rest


@dataclass(frozen=True, slots=True, kw_only=True)
class ResponsesRequest:
    """The turn that a request asks for, and what the response must hold."""

    turn: Turn  # Its messages are only the instructions, since the items may refer to stored responses.
    items: list[InputItem]
    tools: ToolListing
    previous: str | None  # previous_response_id
    stream: bool
    store: bool
    background: bool
    logprobs: bool
    encrypted_reasoning: bool  # whether reasoning items carry `encrypted_content`
    token_ids: bool
    echo: Json  # the settings that a response repeats
    ignored: tuple[str, ...]  # the hints that the request gives and the model cannot follow

    def without_effort(self) -> Self:
        """This request for a template that has no levels of reasoning effort."""
        reasoning = self.echo["reasoning"]
        if reasoning["effort"] not in EFFORTS:
            return self
        args = {name: value for name, value in self.turn.template_args.items() if name != "reasoning_effort"}
        return replace(
            self,
            turn=replace(self.turn, template_args=args),
            echo=self.echo | {"reasoning": reasoning | {"effort": None}},
            ignored=(*self.ignored, "reasoning.effort"),
        )


class _ResponsesSchemaFormat(ResponseSchema):
    type: Literal["json_schema"]


class _TextOptions(RequestObject):
    verbosity: Literal["low", "medium", "high"] = "medium"
    format: Annotated[
        SchemalessFormat | _ResponsesSchemaFormat, tagged_by("type", SchemalessFormat, _ResponsesSchemaFormat)
    ] = Field(default_factory=SchemalessFormat)


class _ReasoningOptions(RequestObject):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] = "auto"  # Reasoning always comes in full.
    generate_summary: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"
    context: Literal["auto", "all_turns", "current_turn"] = "auto"

    def added_to(self, template_args: Json) -> Json:
        """The template arguments, with those that these options stand for."""
        if self.context != "auto":
            preserve = self.context == "all_turns"
            if template_args.get("preserve_thinking", preserve) != preserve:
                message = "reasoning.context and chat_template_kwargs disagree."
                raise TurnError(message, param="reasoning.context")
            template_args = {"preserve_thinking": preserve} | template_args
        return with_reasoning_effort(template_args, self.effort)


def _string_to_items(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise FieldError("must be a string or an array of items")
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _ResponsesBody(ConversationBody):
    instructions: str | None = None
    input: Annotated[Array[InputItem], BeforeValidator(_string_to_items)] = Field(default_factory=list)
    previous_response_id: str | None = None
    tools: Array[ResponsesTool] = Field(default_factory=list)
    tool_choice: ResponsesToolChoice = "auto"
    text: _TextOptions = Field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    max_output_tokens: Integer | None = None
    max_tool_calls: Annotated[Integer, Field(ge=1)] | None = None  # limits the calls of hosted tools
    service_tier: Literal["auto", "default", "flex", "scale", "priority"] = "auto"
    client_metadata: JsonObject = Field(
        default_factory=dict
    )  # Codex's labels, which ask nothing of the reply
    truncation: Literal["disabled"] = "disabled"
    include: Array[
        Annotated[Any, only(_INCLUDE_LOGPROBS, _INCLUDE_ENCRYPTED_REASONING, *_INCLUDE_HOSTED)]
    ] = Field(default_factory=list)
    store: bool = True
    background: bool = False


_BODY = TypeAdapter(_ResponsesBody)


def parse(json_body: Any, caller: Caller | None = None) -> ResponsesRequest:
    """Reads the body of a POST to /v1/responses. Raises TurnError."""
    body = read(_BODY, json_body)
    if body.background and (body.stream or not body.store):
        raise TurnError("A background response must be stored, and cannot be streamed.", param="background")
    _check_labels(body)
    tools = _list_tools(body)
    choice = body.tool_choice
    turn = body.to_turn(
        caller or Caller(),
        messages=(Message("system", body.instructions),) if body.instructions else (),
        tools=tuple(tools.functions),
        dropped_tools=tuple(tools.dropped),
        tool_choice=choice if isinstance(choice, str) else choice.to_choice(),
        response_schema=body.text.format.response_schema,
        template_args=body.reasoning.added_to(body.chat_template_kwargs),
        max_tokens=body.max_output_tokens,
    )
    return ResponsesRequest(
        turn=turn,
        items=body.input,
        tools=tools,
        previous=body.previous_response_id,
        stream=body.stream,
        store=body.store,
        background=body.background,
        logprobs=_INCLUDE_LOGPROBS in body.include or body.top_logprobs > 0,
        encrypted_reasoning=_INCLUDE_ENCRYPTED_REASONING in body.include,
        token_ids=body.return_token_ids,
        echo=_echo(body, json_body) | {"tools": tools.echo},
        ignored=_ignored_hints(body, tools),
    )


def _list_tools(body: _ResponsesBody) -> ToolListing:
    additional = [tool for item in body.input if isinstance(item, AdditionalTools) for tool in item.tools]
    if additional and body.store:
        message = "An additional_tools item needs store=false, since a later response would not inherit it."
        raise TurnError(message, code="unsupported", param="input")
    listing = ToolListing()
    for tool in (*body.tools, *additional):
        listing.add(tool)
    return listing


def _ignored_hints(body: _ResponsesBody, tools: ToolListing) -> tuple[str, ...]:
    """Agents send these for the models that they were made for, and cannot always be told not to."""
    given = {
        "service_tier": body.service_tier not in ("auto", "default"),
        "text.verbosity": body.text.verbosity != "medium",
        "reasoning.summary": body.reasoning.summary != "auto",
        "tools.format": tools.has_lark,
    }
    return tuple(name for name, is_given in given.items() if is_given)


def _check_labels(body: _ResponsesBody) -> None:
    """The client's labels are stored with the response, so their size is bounded."""
    if not all(isinstance(value, str) for value in body.metadata.values()):
        raise TurnError("metadata maps names to strings.", param="metadata")
    texts = [*(getattr(body, name) or "" for name in _LABELS), *body.metadata, *body.metadata.values()]
    if sum(map(len, texts)) > _MAX_LABEL_CHARACTERS:
        message = f"metadata, {', '.join(_LABELS)} may have {_MAX_LABEL_CHARACTERS} characters in all."
        raise TurnError(message, code="limit_exceeded", param="metadata")


def _echo(body: _ResponsesBody, json_body: Json) -> Json:
    """The settings as they are applied, with every field that Open Responses requires."""
    choice = body.tool_choice
    text_format = body.text.format.model_dump(by_alias=True)
    if text_format["type"] == "json_schema":
        text_format |= {"name": text_format["name"] or "response", "strict": True}
    reasoning = json_body.get("reasoning") or {}
    return {
        "model": body.model,
        "tool_choice": choice if isinstance(choice, str) else choice.echo(),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "service_tier": "default",
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_logprobs": body.top_logprobs,
        "truncation": body.truncation,
        **{name: getattr(body, name) for name in _LABELS},
        "metadata": body.metadata,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "reasoning": reasoning | {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": text_format, "verbosity": "medium"},
        "store": body.store,
        "background": body.background,
    }
