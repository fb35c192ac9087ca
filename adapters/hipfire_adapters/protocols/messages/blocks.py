"""Reads the content blocks of a Messages request as messages."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from hipfire_adapters.common.records import Message, ToolCall
from hipfire_adapters.protocols.fields import Array, FieldError, Json, JsonObject, tagged_by

# Nothing is signed. If a reply omits its reasoning, the signature carries the reasoning after this prefix.
SIGNATURE = "hipfire:"
# Claude Code sends this header as its first system block. It is meant for the server, and varies by request.
_BILLING_HEADER = "x-anthropic-billing-header:"


def _string_to_blocks(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise FieldError("must be a string or an array of content blocks")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


_OR_STRING = BeforeValidator(_string_to_blocks)


class _TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class _ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: NotRequired[str]


class _ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class _ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class _ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[
        Annotated[Array[Annotated[Any, tagged_by("type", _TextBlock, _ToolReferenceBlock)]], _OR_STRING]
    ]
    is_error: NotRequired[bool]


class _ChangedTool(TypedDict):
    type: Literal["tool_reference"]
    name: str


class _ToolChangeBlock(TypedDict):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[Any, tagged_by("type", _ChangedTool)]


class _UserBlocks(TypedDict):
    role: Literal["user"]
    content: Annotated[Array[Annotated[Any, tagged_by("type", _TextBlock, _ToolResultBlock)]], _OR_STRING]


class _AssistantBlocks(TypedDict):
    role: Literal["assistant"]
    content: Annotated[
        Array[Annotated[Any, tagged_by("type", _TextBlock, _ThinkingBlock, _ToolUseBlock)]], _OR_STRING
    ]


class _SystemBlocks(TypedDict):
    role: Literal["system"]
    content: NotRequired[
        Annotated[Array[Annotated[Any, tagged_by("type", _TextBlock, _ToolChangeBlock)]], _OR_STRING]
    ]


SystemPrompt = Annotated[Array[Annotated[Json, tagged_by("type", _TextBlock)]], _OR_STRING]
BlockMessage = Annotated[Json, tagged_by("role", _UserBlocks, _AssistantBlocks, _SystemBlocks)]


def read_conversation(system: Sequence[Json], messages: Sequence[Json]) -> tuple[Message, ...]:
    """The system prompt and the messages. Adjacent assistant messages are one turn."""
    if system and system[0]["text"].startswith(_BILLING_HEADER):
        system = system[1:]
    conversation = list(_system_message(system))
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "assistant":
            conversation.append(_assistant_message(list(all_blocks(list(run)))))
        else:
            read = _user_messages if role == "user" else _system_message
            conversation += (part for message in run for part in read(message.get("content", ())))
    return tuple(conversation)


def all_blocks(messages: Sequence[Json]) -> Iterator[Json]:
    """Every block of the messages in order, with those inside tool results."""
    for message in messages:
        for block in message.get("content", ()):
            yield block
            yield from block.get("content", ())


def _system_message(blocks: Sequence[Json]) -> Iterator[Message]:
    texts = [block["text"] for block in blocks if block.get("text")]
    if texts:
        yield Message("system", "\n\n".join(texts))


def _user_messages(blocks: Sequence[Json]) -> Iterator[Message]:
    """A tool message for each result, and a user message for each run of text."""
    if not blocks:
        yield Message("user")
    for kind, run in groupby(blocks, lambda block: block["type"]):
        if kind == "text":
            yield Message("user", "".join(block["text"] for block in run))
        else:
            for result in run:
                text = "".join(map(_result_text, result.get("content", ())))
                yield Message("tool", text, call_id=result["tool_use_id"])


def _result_text(block: Json) -> str:
    return block["text"] if block["type"] == "text" else f"The tool {block['tool_name']} is now loaded.\n"


def _assistant_message(blocks: Sequence[Json]) -> Message:
    return Message(
        "assistant",
        content="".join(block["text"] for block in blocks if block["type"] == "text"),
        reasoning="".join(_reasoning(block) for block in blocks if block["type"] == "thinking"),
        calls=tuple(_to_call(block) for block in blocks if block["type"] == "tool_use"),
    )


def _reasoning(block: Json) -> str:
    signature = block.get("signature", "")
    return block["thinking"] or (signature.removeprefix(SIGNATURE) if signature.startswith(SIGNATURE) else "")


def _to_call(block: Json) -> ToolCall:
    return ToolCall(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
