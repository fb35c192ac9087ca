"""Reads the `tools` and the `tool_choice` of a Messages request."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PlainValidator

from hipfire_adapters.common.records import NamedTool, Tool, ToolChoice
from hipfire_adapters.protocols.fields import Array, FieldError, Json, JsonObject, RequestObject, only

# How the types begin of the tools that Anthropic's servers run. A date follows.
_TOOL_SEARCH = "tool_search_tool_"
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "advisor_", "mcp_toolset", _TOOL_SEARCH)


class _ClientTool(RequestObject):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject
    input_examples: Array[JsonObject] = Field(default_factory=list)
    strict: bool | None = None
    defer_loading: bool = False
    allowed_callers: Annotated[Any, only(["direct"])] = None
    cache_control: JsonObject | None = None
    eager_input_streaming: bool = False  # allows an unchecked input to stream, and does not demand it

    def to_tool(self) -> Tool:
        description = self.description
        if self.input_examples:  # A chat template has no other place for them.
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExample inputs: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, self.strict)


class _ServerTool(NamedTuple):
    type: str


def _read_tool(value: Any) -> _ClientTool | _ServerTool:
    kind = value.get("type") if isinstance(value, dict) else None
    if isinstance(kind, str) and kind.startswith(_HOSTED):
        return _ServerTool(kind[:100])
    if isinstance(kind, str) and kind != "custom":
        problem = f"= {kind[:100]!r} is not supported: declare the tool with a name and an input_schema"
        raise FieldError(problem, "unsupported", "type")
    return _ClientTool.model_validate(value)


DeclaredTool = Annotated[_ClientTool | _ServerTool, PlainValidator(_read_tool)]


def hosted_types(tools: Sequence[DeclaredTool]) -> tuple[str, ...]:
    """The types of the tools that only Anthropic can run, which are left out of the prompt."""
    return tuple(tool.type for tool in tools if isinstance(tool, _ServerTool))


def offered_tools(tools: Sequence[DeclaredTool], blocks: Iterable[Json]) -> tuple[Tool, ...]:
    """The tools that the prompt lists, after the conversation's `blocks` have loaded or removed some."""
    # Without the hosted search, nothing would ever load a deferred tool.
    load_all = any(kind.startswith(_TOOL_SEARCH) for kind in hosted_types(tools))
    loaded: dict[str, bool] = {}
    for block in blocks:
        if block["type"] == "tool_reference":
            loaded[block["tool_name"]] = True
        elif block["type"] in ("tool_addition", "tool_removal"):
            loaded[block["tool"]["name"]] = block["type"] == "tool_addition"
    return tuple(
        tool.to_tool()
        for tool in tools
        if isinstance(tool, _ClientTool) and loaded.get(tool.name, load_all or not tool.defer_loading)
    )


class ToolUseMode(RequestObject):
    """A `tool_choice` that names no tool."""

    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool | None = None

    def to_choice(self) -> ToolChoice:
        """The choice as the pipeline takes it."""
        return "required" if self.type == "any" else self.type


class ForcedToolUse(RequestObject):
    """A `tool_choice` that names a tool."""

    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool | None = None

    def to_choice(self) -> ToolChoice:
        """The choice as the pipeline takes it."""
        return NamedTool(self.name)
