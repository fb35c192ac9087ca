"""Tools for a ChatML model whose template has none, written as the messages that it does know.

Small models pay for every prompt token, so a schema is shown as a signature wherever that loses nothing.
"""

import json
from itertools import groupby
from typing import Any

_INSTRUCTION = 'To call one: <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
_SILENT = {"title", "type", "properties", "required"}


def lower(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """System, user and assistant messages that say the same as `messages` and `tools`."""
    lowered: list[dict[str, Any]] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            lowered.append({"role": "user", "content": _lines(*results)})
            continue
        for message in run:
            calls = [_call(call["function"]) for call in message.get("tool_calls", ())]
            lowered.append({"role": role, "content": _lines(message["content"], *calls)})
    if tools:
        system = lowered.pop(0)["content"] if lowered and lowered[0]["role"] == "system" else ""
        listing = [_signature(tool["function"]) for tool in tools]
        lowered.insert(0, {"role": "system", "content": _lines(system, "Tools:", *listing, _INSTRUCTION)})
    return lowered


def _lines(*lines: str) -> str:
    return "\n".join(line for line in lines if line)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(function: dict[str, Any]) -> str:
    return (
        f"<tool_call>\n{_json({'name': function['name'], 'arguments': function['arguments']})}\n</tool_call>"
    )


def _signature(function: dict[str, Any]) -> str:
    schema = function.get("parameters", {})
    if schema.keys() - _SILENT - {"additionalProperties"} or schema.get("additionalProperties"):
        inside = _json(schema)
    else:
        required = schema.get("required", ())
        inside = ", ".join(
            f"{name}{'' if name in required else '?'}: {_kind(kind)}"
            for name, kind in schema.get("properties", {}).items()
        )
    about = f": {function['description']}" if function.get("description") else ""
    return f"{function['name']}({inside}){about}"


def _kind(schema: Any) -> str:
    if not isinstance(schema, dict) or schema.keys() - {"title", "type", "enum", "description"}:
        return _json(schema)
    if "enum" in schema:
        kind = "|".join(v if isinstance(v, str) and v.isalpha() else _json(v) for v in schema["enum"])
    else:
        kind = schema.get("type", "any")
        kind = kind if isinstance(kind, str) else "|".join(kind)
    return f"{kind} ({schema['description']})" if schema.get("description") else kind
