"""Calls as Qwen3.5 writes them: their tags, and their grammar."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hipfire_adapters.dialects import lark
from hipfire_adapters.dialects.schema import Schema, bare, branches, constants, embedded, type_of, types
from hipfire_adapters.dialects.values import ParsedCall, write_json
from hipfire_adapters.dialects.xml_values import Typist
from hipfire_adapters.records import Tool

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*?)</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_END = "\n</parameter>\n"
_STRUCTURED = {"integer", "number", "object", "array"}  # llguidance enforces these as JSON
_MAX_GROWTH = 64  # characters of grammar for each of the schema's

_HEX = "[0-9a-fA-F]"
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:[a-zA-Z0-9._~:/?#@!$&'()*+,;=%-]*",
}
# Keywords that tie values together, which a grammar of one value after another cannot enforce.
_UNENFORCED = {"not", "if", "allOf", "dependentRequired", "dependentSchemas", "dependencies"}
_UNENFORCED |= {"minProperties", "maxProperties", "patternProperties", "propertyNames"}
# Keywords that could rule out some of the constants beside them.
_NARROWING = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern", "enum"}
_NARROWING |= {"minLength", "maxLength", "items", "prefixItems", "minItems", "maxItems", "uniqueItems"}
_NARROWING |= {"properties", "required", "additionalProperties", "contains", "const"}


@dataclass(frozen=True)
class XmlCalls:
    python_scalars: bool  # the template writes True and None, not true and null
    name = "xml"
    quotes_tags = False

    def parse(self, body: str, tools: Mapping[str, Tool]) -> ParsedCall:
        if not (function := _FUNCTION.fullmatch(body)):
            raise ValueError("not one function")
        name, inside = function[1], function[2].rstrip()
        texts: list[tuple[str, str]] = []
        at = 0
        while at < len(inside):
            if not (parameter := _PARAMETER.match(inside, at)):
                raise ValueError("text outside a parameter")
            texts.append((parameter[1], parameter[2].removeprefix("\n").removesuffix("\n")))
            at = parameter.end()
        readings = Typist((tools[name].parameters if name in tools else None) or {}).read(texts)
        if any(isinstance(read.value, str) and "<parameter=" in read.text for read in readings):
            raise ValueError("a parameter that was not closed")
        arguments = {read.key: read.value for read in readings}
        flags = {flag for read in readings for flag in read.flags}
        if len(arguments) < len(readings):
            flags.add("duplicate_key")
        return ParsedCall(name, arguments, frozenset(flags))

    def rules(self, rule: str, tool: Tool, schema: Schema, banned: tuple[str, ...]) -> list[str]:
        text = lark.without("</parameter>", "<parameter=", *banned)
        rules: list[str] = []
        values: dict[str, str] = {}  # properties of one kind share a rule
        room = _MAX_GROWTH * (len(json.dumps(schema)) + 256)

        def parameter(key: str, kind: Any) -> str:
            nonlocal room
            if not key or re.search(r"[>\n]", key):
                raise ValueError(f"the property name {key!r} cannot be written in a tag")
            if (spelled := json.dumps(bare(kind))) not in values:
                values[spelled] = f"{rule}_{len(values)}"
                rules.extend(added := self._value(values[spelled], kind, schema, tool, text))
                room -= sum(map(len, added))
            if (room := room - len(key) - len(spelled)) < 0:
                raise ValueError("its grammar would be too large")
            return lark.literal(f"<parameter={key}>\n") + " " + values[spelled]

        shapes = []
        for shape in branches(schema, schema):
            _require(not shape.keys() & _UNENFORCED, tool, "a constraint between properties")
            required = dict.fromkeys(shape.get("required", ()), True)
            declared = shape.get("properties", {})
            properties = {**declared, **{key: True for key in required if key not in declared}}
            others = shape.get("additionalProperties", True)
            if not properties or len(properties) > len(declared):
                loose = others in ({}, True) or (others is False and not properties)
                _require(loose, tool, "a schema for undeclared properties")
            sequence = [
                f"({parameter(key, kind)}){'' if key in required else '?'}"
                for key, kind in properties.items()
                if kind is not False or key in required
            ]
            shapes.append(
                " ".join(sequence) or ('""' if properties or others is False else f"{rule.upper()}*")
            )
        if not shapes:
            raise ValueError("it allows no arguments")
        opening = lark.literal(f"\n<function={tool.name}>\n")
        return [
            rf'{rule}: {opening} ({" | ".join(dict.fromkeys(shapes))}) "</function>\n"',
            rf'{rule.upper()}: "<parameter=" /[^<>\n]+/ ">\n" ({text}) {lark.literal(_END)}',
            *rules,
        ]

    def _value(self, rule: str, kind: Any, root: Schema, tool: Tool, text: str) -> list[str]:
        """The rules of one value and its closing tag."""
        words: list[Any] = []
        strings: list[str] = []
        structured: set[str] = set()
        for branch in branches(kind, root):
            allowed = types(branch)
            as_json = allowed <= _STRUCTURED and constants(branch) is None
            _require(as_json or not branch.keys() & _UNENFORCED, tool, "this combination of constraints")
            if (values := constants(branch)) is not None:
                _require(len(branch.keys() & _NARROWING) == 1, tool, "a constraint beside enum or const")
                words += [value for value in values if type_of(value) in allowed]
                continue
            words += [value for value in (True, False, None) if type_of(value) in allowed]
            structured |= allowed & _STRUCTURED
            if "string" in allowed:
                strings.append(" & ".join([text, *_string_limits(branch, tool)]))
        options = [*map(lark.literal, dict.fromkeys(map(self._spell, words))), *(f"({s})" for s in strings)]
        rules, choices = [], []
        if options:
            rules.append(f"{rule.upper()}: ({' | '.join(options)}) {lark.literal(_END)}")
            choices.append(rule.upper())
        if structured and text not in strings:  # free text already covers every value
            value = lark.json_value({**embedded(kind, root), "type": sorted(structured)}, tool.strict)
            rules.append(f"{rule}_json: {value}")
            choices.append(f"{rule}_json {lark.literal(_END)}")
        if not choices:
            raise ValueError("a property allows no value")
        return [f"{rule}: {' | '.join(choices)}", *rules]

    def _spell(self, value: Any) -> str:
        python = self.python_scalars and (value is None or isinstance(value, bool))
        return str(value) if python or isinstance(value, str) else write_json(value)


def _require(enforceable: bool, tool: Tool, what: str) -> None:
    if tool.strict and not enforceable:
        raise ValueError(f"{what} cannot be enforced in XML calls")


def _string_limits(branch: Schema, tool: Tool) -> list[str]:
    limits = []
    if "minLength" in branch or "maxLength" in branch:
        most = int(branch["maxLength"]) if "maxLength" in branch else ""
        limits.append(f"/(?s:.{{{int(branch.get('minLength', 0))},{most}}})/")
    if "format" in branch:
        _require(branch["format"] in _FORMATS, tool, f"the format {branch['format']!r}")
        limits += [lark.regex(_FORMATS[branch["format"]])] if branch["format"] in _FORMATS else []
    if pattern := branch.get("pattern"):
        # A schema's pattern may match anywhere. Alternatives are matched whole, which is only stricter.
        before = "" if pattern.startswith("^") or "|" in pattern else "(?s:.*)"
        after = "" if pattern.endswith("$") or "|" in pattern else "(?s:.*)"
        inner = re.sub(r"(^|(?<=\|))\^|(?<!\\)\$($|(?=\|))", "", pattern)
        limits.append(lark.regex(f"{before}(?:{inner}){after}"))
    return limits
