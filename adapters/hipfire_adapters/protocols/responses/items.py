"""Reads the input items of a Responses request as messages."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter
from typing_extensions import TypedDict

from hipfire_adapters.common.records import Message, ToolCall
from hipfire_adapters.protocols.fields import (
    Array,
    FieldError,
    Json,
    joined_text,
    read,
    tagged_by,
)
from hipfire_adapters.protocols.openai_fields import RefusalPart
from hipfire_adapters.protocols.responses.tools import ResponsesTool, custom_arguments, listed_name

_ENCODED_PREFIX = "hf1:"


def encode_reasoning(reasoning: str) -> str:
    """An item's `encrypted_content`, for clients that send back nothing else. It is not encrypted."""
    return _ENCODED_PREFIX + base64.b64encode(reasoning.encode()).decode()


def _decode_reasoning(encoded: str) -> str:
    if encoded.startswith(_ENCODED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(encoded.removeprefix(_ENCODED_PREFIX), validate=True).decode()
    raise FieldError("has an encrypted_content that did not come from this server")


class _ItemTextPart(TypedDict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


_PARTS = (_ItemTextPart, RefusalPart)
_Text = Annotated[str, joined_text(*_PARTS)]


class _MessageItem(TypedDict):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text
    tool_calls: NotRequired[Any]  # declared only to be refused


class _AgentPayloadPart(TypedDict):
    """OpenAI's models encrypt what they tell another agent. Ours wrote it as plain text."""

    type: Literal["encrypted_content"]
    text: Annotated[str, Field(alias="encrypted_content")]


class _AgentMessageItem(TypedDict):
    """What one of Codex's agents tells another. The text names the sender."""

    type: Literal["agent_message"]
    content: Annotated[str, joined_text(*_PARTS, _AgentPayloadPart)]


class _ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    content: NotRequired[Annotated[str, joined_text(*_PARTS, allow_string=False)]]
    encrypted_content: NotRequired[str]
    summary: NotRequired[Annotated[str, joined_text(*_PARTS, allow_string=False, separator="\n\n")]]


class _CallItem(TypedDict):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    arguments: NotRequired[str]


class _CustomCallItem(TypedDict):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    input: str


class _CallOutputItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    name: NotRequired[str]
    output: _Text


class _ToolsItem(TypedDict):
    type: Literal["additional_tools"]
    tools: Array[ResponsesTool]


class _ReferenceItem(TypedDict):
    type: Literal["item_reference"]
    id: str


class ItemReference(NamedTuple):
    """Stands for an output item of a stored response."""

    id: str


class AdditionalTools(NamedTuple):
    """Tools that a request offers in its input. They are listed with its other tools."""

    tools: list[ResponsesTool]


class MessageFragment(NamedTuple):
    """What one item says. Several of an assistant's fragments may make up one message."""

    item_type: str
    message: Message


def _normalize(item: Any) -> Any:
    """Fills in a missing `type`, and keeps only the fullest form of a reasoning item's text."""
    if not isinstance(item, dict):
        return item
    if item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    if item["type"] == "reasoning" and item.get("content"):
        return item | {"encrypted_content": None, "summary": None}
    if item["type"] == "reasoning" and item.get("encrypted_content"):
        return item | {"summary": None}
    return item


def _to_fragment(item: Json) -> ItemReference | AdditionalTools | MessageFragment:
    match item["type"]:
        case "message":
            if item.get("tool_calls"):
                raise FieldError("has tool_calls, which are Chat's; here a call is a function_call item")
            message = Message("system" if item["role"] == "developer" else item["role"], item["content"])
        case "agent_message":
            message = Message("user", item["content"])
        case "reasoning" if item.get("encrypted_content"):
            message = Message("assistant", reasoning=_decode_reasoning(item["encrypted_content"]))
        case "reasoning":
            message = Message("assistant", reasoning=item.get("content") or item.get("summary", ""))
        case "function_call":
            message = _call_message(item, item.get("arguments", ""))
        case "custom_tool_call":
            message = _call_message(item, custom_arguments(item["input"]))
        case "additional_tools":
            return AdditionalTools(item["tools"])
        case "function_call_output" | "custom_tool_call_output":
            message = Message("tool", item["output"], call_id=item["call_id"], name=item.get("name"))
        case _:
            return ItemReference(item["id"])
    return MessageFragment(item["type"], message)


def _call_message(item: Json, arguments: str) -> Message:
    name = listed_name(item.get("namespace"), item["name"])
    return Message("assistant", calls=(ToolCall(item["call_id"], name, arguments),))


_KINDS = (
    _MessageItem,
    _AgentMessageItem,
    _ReasoningItem,
    _CallItem,
    _CustomCallItem,
    _CallOutputItem,
    _ToolsItem,
    _ReferenceItem,
)
InputItem = Annotated[
    ItemReference | AdditionalTools | MessageFragment,
    tagged_by("type", *_KINDS),
    BeforeValidator(_normalize),
    AfterValidator(_to_fragment),
]
_ITEM: TypeAdapter[Any] = TypeAdapter(InputItem)


def references(items: Sequence[InputItem]) -> Iterator[str]:
    """The ids that `read_items` will ask to have resolved."""
    return (item.id for item in items if isinstance(item, ItemReference))


def read_items(items: Sequence[InputItem], resolve: Callable[[str], Json]) -> list[Message]:
    """The items of one assistant turn become one message. `resolve` gives the stored item of an id."""
    fragments = (
        read(_ITEM, resolve(item.id), "input", position) if isinstance(item, ItemReference) else item
        for position, item in enumerate(items)
        if not isinstance(item, AdditionalTools)
    )
    messages: list[Message] = []
    for role, group in groupby(fragments, lambda fragment: fragment.message.role):
        if role == "assistant":
            messages += map(_join, _split_turns(group))
        else:
            messages += (fragment.message for fragment in group)
    return messages


def _split_turns(fragments: Iterable[MessageFragment]) -> list[list[Message]]:
    """A message item ends an assistant's turn, unless the turn has calls, which must be answered first."""
    turns: list[list[Message]] = []
    after_message_item = False
    has_calls = False
    for item_type, message in fragments:
        has_calls = has_calls or bool(message.calls)
        if not turns or (after_message_item and not has_calls):
            turns.append([])
        turns[-1].append(message)
        after_message_item = item_type == "message"
    return turns


def _join(parts: list[Message]) -> Message:
    return Message(
        "assistant",
        content="".join(part.content for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        calls=tuple(call for part in parts for call in part.calls),
    )
