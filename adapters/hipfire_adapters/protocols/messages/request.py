"""Reads a Messages request. Every field is honoured, refused, or named in the reply as ignored."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from hipfire_adapters.common.records import Caller, Turn
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols.fields import (
    Array,
    Integer,
    Json,
    JsonObject,
    RequestObject,
    only,
    read,
    tagged_by,
)
from hipfire_adapters.protocols.messages.blocks import (
    BlockMessage,
    SystemPrompt,
    all_blocks,
    read_conversation,
)
from hipfire_adapters.protocols.messages.tools import (
    DeclaredTool,
    ForcedToolUse,
    ToolUseMode,
    hosted_types,
    offered_tools,
)
from hipfire_adapters.protocols.openai_fields import SamplingBody, SessionOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class MessagesRequest:
    """The turn that a request asks for, and what the reply must hold."""

    turn: Turn
    effort: str | None  # It joins the turn only if the model's template reads one.
    ignored: tuple[str, ...]  # the fields that were set, and for which a prompt has no place
    stream: bool
    omit_reasoning: bool  # whether the reasoning goes only into its block's signature
    token_ids: bool


class _AdaptiveThinking(RequestObject):
    type: Literal["adaptive", "disabled"]
    # Reasoning always comes in full, which serves for each form of summary.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class _BudgetedThinking(RequestObject):
    type: Literal["enabled"]
    budget_tokens: Integer
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class _OutputFormat(RequestObject):
    type: Literal["json_schema"]
    response_schema: JsonObject = Field(alias="schema")


class _OutputConfig(RequestObject):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None


class _KeepThinking(RequestObject):
    """The one context edit that asks for what the server does anyway."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[Any, only("all", {"type": "all"})]


class _ContextManagement(RequestObject):
    edits: Array[Annotated[Any, tagged_by("type", _KeepThinking)]] = Field(default_factory=list)


class _MessagesBody(SamplingBody):
    messages: Array[BlockMessage]
    system: SystemPrompt = Field(default_factory=list)
    tools: Array[DeclaredTool] = Field(default_factory=list)
    tool_choice: Annotated[ToolUseMode | ForcedToolUse, tagged_by("type", ToolUseMode, ForcedToolUse)] = (
        Field(default_factory=ToolUseMode)
    )
    thinking: Annotated[
        _AdaptiveThinking | _BudgetedThinking | None, tagged_by("type", _AdaptiveThinking, _BudgetedThinking)
    ] = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    max_tokens: Integer | None = None
    stop_sequences: Array[str] = Field(default_factory=list)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    hipfire: SessionOptions = Field(default_factory=SessionOptions)
    return_token_ids: bool = True
    context_management: _ContextManagement | None = None
    service_tier: Literal["auto", "standard_only"] = "auto"
    speed: Literal["standard"] = "standard"
    mcp_servers: Annotated[Any, only([])] = None
    metadata: JsonObject | None = None  # a label for the provider's records
    cache_control: JsonObject | None = None  # Every prefix is cached without being asked for.
    thread: JsonObject | None = None  # declared only to be refused with a code of its own

    def template_args(self) -> Json:
        """Without `thinking`, the template's own default holds, as in the other protocols."""
        if self.thinking is None:
            return self.chat_template_kwargs
        enabled = self.thinking.type != "disabled"
        if self.chat_template_kwargs.get("enable_thinking", enabled) != enabled:
            raise TurnError("thinking and chat_template_kwargs disagree.", param="thinking")
        return {"enable_thinking": enabled} | self.chat_template_kwargs


_BODY = TypeAdapter(_MessagesBody)


def parse(json_body: Any, caller: Caller) -> MessagesRequest:
    """Reads the body of a POST to /v1/messages. Raises TurnError."""
    request = parse_count(json_body, caller)
    if request.turn.max_tokens is None:
        raise TurnError("max_tokens is required.", param="max_tokens")
    return request


def parse_count(json_body: Any, caller: Caller) -> MessagesRequest:
    """Reads the body of a POST to /v1/messages/count_tokens, which needs no `max_tokens`."""
    body = read(_BODY, json_body)
    if body.thread is not None:
        # The SDK's tool runner asks for a thread by default. On this code, it goes on without one.
        message = "thread is not supported: send the whole conversation with each request."
        raise TurnError(message, code="thread_unsupported_request", param="thread")
    messages = read_conversation(body.system, body.messages)
    prefill = messages[-1] if messages and messages[-1].role == "assistant" else None
    blocks = list(all_blocks(body.messages))
    serial = body.tool_choice.disable_parallel_tool_use
    output_format = body.output_config.format
    body.stop += body.stop_sequences
    turn = body.to_turn(
        caller,
        messages=messages[:-1] if prefill else messages,
        prefill=prefill,
        tools=offered_tools(body.tools, blocks),
        dropped_tools=hosted_types(body.tools),
        tool_choice=body.tool_choice.to_choice(),
        parallel_tool_calls=None if serial is None else not serial,
        response_schema=output_format.response_schema if output_format else None,
        template_args=body.template_args(),
        thinking_budget=body.thinking.budget_tokens if isinstance(body.thinking, _BudgetedThinking) else None,
        max_tokens=body.max_tokens,
        session=body.hipfire.session,
        fork=body.hipfire.fork,
    )
    return MessagesRequest(
        turn=turn,
        effort=body.output_config.effort,
        ignored=("is_error",) if any(block.get("is_error") for block in blocks) else (),
        stream=body.stream,
        omit_reasoning=body.thinking is not None and body.thinking.display == "omitted",
        token_ids=body.return_token_ids,
    )
