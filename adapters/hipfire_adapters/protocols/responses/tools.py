"""The tools of a Responses request, as plain functions that a chat template can list, and its `tool_choice`.

A tool in a namespace is listed as `namespace.name`. A custom tool, whose input is free text, is a function
with one string parameter. A hosted tool, which the provider would have to run, is left out.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, TypeAdapter

from hipfire_adapters.common.records import AllowedTools, NamedTool, Tool, ToolCall, ToolChoice
from hipfire_adapters.protocols.fields import Array, Json, RequestObject, only, tagged_by
from hipfire_adapters.protocols.openai_fields import FunctionChoice, FunctionDefinition, tool_choice_mode

_INPUT = "input"  # the parameter of a custom tool


def listed_name(namespace: str | None, name: str) -> str:
    """The name under which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """The arguments of the call that gives a custom tool this input."""
    return json.dumps({_INPUT: text}, ensure_ascii=False)


class _CallOptions(RequestObject):
    defer_loading: Annotated[bool, only(False)] = False
    is_async: Annotated[bool, only(False)] = Field(False, alias="async")


class _FunctionTool(FunctionDefinition, _CallOptions):
    type: Literal["function"]

    def echo(self) -> Json:
        return {"type": self.type} | {name: getattr(self, name) for name in FunctionDefinition.model_fields}


class _FreeInput(RequestObject):
    type: Literal["text"] = "text"
    syntax: None = None


class _GrammarInput(RequestObject):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class _CustomTool(_CallOptions):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[_FreeInput | _GrammarInput, tagged_by("type", _FreeInput, _GrammarInput)] = _FreeInput()

    def to_tool(self) -> Tool:
        text: Json = {"type": "string"}
        if isinstance(self.format, _GrammarInput) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif isinstance(self.format, _GrammarInput):
            text["description"] = f"Text in this Lark grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        # It is strict, since the client can take and send back no other arguments than this one.
        return Tool(self.name, self.description, schema | {"additionalProperties": False}, strict=True)

    def echo(self) -> Json:
        form = self.format.model_dump(exclude_none=True)
        return {"type": self.type, "name": self.name, "description": self.description, "format": form}


class _ToolNamespace(RequestObject):
    type: Literal["namespace"]
    name: Annotated[str, Field(min_length=1, max_length=128)]
    description: str = ""
    tools: Array[Annotated[_FunctionTool | _CustomTool, tagged_by("type", _FunctionTool, _CustomTool)]]

    def echo(self) -> Json:
        tools = [tool.echo() for tool in self.tools]
        return {"type": self.type, "name": self.name, "description": self.description, "tools": tools}


class _HostedTool(BaseModel):
    """Its settings, which may hold credentials, are neither read nor kept."""

    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "file_search",
        "tool_search",
        "code_interpreter",
        "programmatic_tool_calling",
        "image_generation",
        "video_read",
        "clock",
        "mcp",
    ]


ResponsesTool = Annotated[
    _FunctionTool | _CustomTool | _ToolNamespace | _HostedTool,
    tagged_by("type", _FunctionTool, _CustomTool, _ToolNamespace, _HostedTool),
]


class ChosenTool(FunctionChoice):
    """A `tool_choice` that names a tool, or one member of `allowed_tools`."""

    type: Literal["function", "custom"]
    namespace: str | None = None

    def to_choice(self) -> NamedTool:
        """The choice as the pipeline takes it."""
        return NamedTool(listed_name(self.namespace, self.name))

    def echo(self) -> Json:
        """The choice as a response repeats it."""
        return self.model_dump(include={"type", "name", "namespace"}, exclude_none=True)


class ChosenTools(RequestObject):
    """A `tool_choice` of `allowed_tools`. Hosted tools are left out of it, as they are of the prompt."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required", "none"] = "auto"
    tools: Array[Annotated[ChosenTool | _HostedTool, tagged_by("type", ChosenTool, _HostedTool)]]

    def to_choice(self) -> ToolChoice:
        """The choice as the pipeline takes it."""
        return (
            "none" if self.mode == "none" else AllowedTools(tuple(self._by_name()), self.mode == "required")
        )

    def echo(self) -> Json | str:
        """The choice as a response repeats it. OpenAI's SDK knows no subset of mode "none"."""
        tools = [tool.echo() for tool in self._by_name().values()]
        return "none" if self.mode == "none" else {"type": self.type, "mode": self.mode, "tools": tools}

    def _by_name(self) -> dict[str, ChosenTool]:
        return {tool.to_choice().name: tool for tool in self.tools if isinstance(tool, ChosenTool)}


_CHOICE = TypeAdapter(Annotated[ChosenTool | ChosenTools, tagged_by("type", ChosenTool, ChosenTools)])


def _read_tool_choice(value: Any) -> Any:
    return tool_choice_mode(value) if isinstance(value, str) else _CHOICE.validate_python(value)


ResponsesToolChoice = Annotated[
    Literal["auto", "none", "required"] | ChosenTool | ChosenTools, PlainValidator(_read_tool_choice)
]


@dataclass(slots=True)
class ToolListing:
    """A request's tools as the model sees them, and the way back from its calls to the client's names."""

    functions: list[Tool] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # the types of the hosted tools
    echo: list[Json] = field(default_factory=list)  # the others, as a response repeats them
    namespaced: set[str] = field(default_factory=set)  # the tools in namespaces, by their own names
    has_lark: bool = False  # whether a custom tool has a grammar that is shown and not enforced
    _call_fields: dict[str, Json] = field(default_factory=dict)  # by listed name

    def add(self, tool: ResponsesTool) -> None:
        """Takes the request's next tool."""
        if isinstance(tool, _HostedTool):
            self.dropped.append(tool.type)
            return
        self.echo.append(tool.echo())
        if isinstance(tool, _ToolNamespace):
            for position, member in enumerate(tool.tools):
                # The namespace's description is given once, before that of its first tool.
                self._list(member, tool.name, "" if position else tool.description)
        else:
            self._list(tool)

    def call_item(self, call: ToolCall) -> Json:
        """The output item of a sampled call, without its id and status."""
        item = self._call_fields[call.name] | {"call_id": call.id}
        if item["type"] == "function_call":
            return item | {"arguments": call.arguments}
        # A sampler without grammars may write other arguments. The client then gets their JSON.
        arguments = json.loads(call.arguments)
        fits = arguments.keys() == {_INPUT} and isinstance(arguments[_INPUT], str)
        return item | {"input": arguments[_INPUT] if fits else call.arguments}

    def _list(self, tool: _FunctionTool | _CustomTool, namespace: str = "", preface: str = "") -> None:
        function = replace(tool.to_tool(), name=listed_name(namespace, tool.name))
        if preface:
            function = replace(function, description=f"{preface}\n\n{tool.description or ''}".strip())
        self.functions.append(function)
        fields = {"type": "function_call", "name": tool.name}
        if isinstance(tool, _CustomTool):
            fields["type"] = "custom_tool_call"
            self.has_lark |= tool.format.syntax == "lark"
        if namespace:
            fields["namespace"] = namespace
            self.namespaced.add(tool.name)
        self._call_fields[function.name] = fields
