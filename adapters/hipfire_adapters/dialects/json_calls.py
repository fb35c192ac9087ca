"""Calls as one JSON object between the tags: Qwen3, Qwen2.5 and the built-in template."""

from collections.abc import Mapping

from hipfire_adapters.dialects import lark
from hipfire_adapters.dialects.schema import Schema
from hipfire_adapters.dialects.values import ParsedCall, read_json
from hipfire_adapters.records import Tool


class JsonCalls:
    name = "json"
    quotes_tags = True  # a string may hold the closing tag's text

    def parse(self, body: str, tools: Mapping[str, Tool]) -> ParsedCall:
        flags: set[str] = set()
        value = read_json(body, flags)
        if not isinstance(value, dict):
            raise ValueError("not an object")
        name, arguments = value.pop("name", None), value.pop("arguments", {})
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("no name, or no object of arguments")
        if value:
            flags.add("dropped_text")
        return ParsedCall(name, arguments, frozenset(flags))

    def rules(self, rule: str, tool: Tool, schema: Schema, banned: tuple[str, ...]) -> list[str]:
        opening = lark.literal(f'\n{{"name": "{tool.name}", "arguments": ')
        arguments = lark.json_value({**schema, "type": "object"}, tool.strict)
        return [f'{rule}: {opening} {rule}_arguments "}}\\n"', f"{rule}_arguments: {arguments}"]
