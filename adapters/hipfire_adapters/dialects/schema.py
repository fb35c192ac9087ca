"""What a JSON Schema allows, as far as typing an XML value and writing a grammar need to know."""

import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
COMBINATORS = frozenset({"$ref", "anyOf", "oneOf", "allOf"})

_ONE = ("items", "additionalProperties")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_MAX_BRANCHES = 256


def branches(schema: Any, root: Schema) -> list[Schema]:
    """`schema` as alternatives without references or combinators. A cycle adds nothing."""
    visits = iter(range(_MAX_BRANCHES))

    def expand(node: Any, seen: frozenset[str]) -> list[Schema]:
        if not isinstance(node, Mapping) or next(visits, None) is None:
            return [] if node is False else [{}]
        parts = [expand(part, seen) for part in node.get("allOf", ())]
        if isinstance(ref := node.get("$ref"), str):
            parts.append([] if ref in seen else expand(_follow(ref, root), seen | {ref}))
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                parts.append([branch for option in node[keyword] for branch in expand(option, seen)])
        found: list[Schema] = [{key: value for key, value in node.items() if key not in COMBINATORS}]
        for part in parts:
            found = [_both(left, right) for left in found for right in part][:_MAX_BRANCHES]
        return found

    return expand(schema, frozenset())


def _both(left: Schema, right: Schema) -> Schema:
    merged = {**right, **left}
    if "type" in left and "type" in right:
        merged["type"] = sorted(types(left) & types(right))
    if "properties" in left and "properties" in right:
        merged["properties"] = {**left["properties"], **right["properties"]}
    if "required" in left and "required" in right:
        merged["required"] = [*left["required"], *right["required"]]
    return merged


def _follow(ref: str, root: Schema) -> Any:
    """Only within the schema itself: nothing is ever fetched."""
    node: Any = root
    try:
        if ref != "#" and not ref.startswith("#/"):
            raise KeyError(ref)
        for step in unquote(ref).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (KeyError, IndexError, TypeError, ValueError):
        raise ValueError(f"$ref {ref!r} does not point into the schema") from None
    return node


def constants(branch: Schema) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else branch.get("enum")


def types(branch: Schema) -> frozenset[str]:
    declared = branch.get("type", ALL_TYPES)
    allowed = frozenset([declared] if isinstance(declared, str) else declared)
    if "number" in allowed:
        allowed |= {"integer"}
    values = constants(branch)
    return allowed if values is None else allowed & {type_of(value) for value in values}


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {str: "string", bool: "boolean", int: "integer", dict: "object", list: "array"}
    return names.get(type(value), "null")


def rewrite(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy, with `change` applied to every subschema."""
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            node[key] = rewrite(value, change)
        elif key in _LISTED:
            node[key] = [rewrite(item, change) for item in value]
        elif key in _NAMED:
            node[key] = {name: rewrite(item, change) for name, item in value.items()}
    return change(node)


def closed(schema: Schema) -> Schema:
    """Without the properties that it merely tolerates, so that a grammar leaves only real choices."""

    def close(node: dict[str, Any]) -> dict[str, Any]:
        names = node.get("properties", {})
        plain = names and not node.keys() & COMBINATORS and set(node.get("required", ())) <= names.keys()
        return {"additionalProperties": False, **node} if plain else node

    return rewrite(schema, close)


def embedded(schema: Any, root: Schema) -> dict[str, Any]:
    """A part of `root` as a schema of its own."""

    def redirect(node: dict[str, Any]) -> dict[str, Any]:
        return {**node, "$ref": "#/$defs/root" + node["$ref"][1:]} if "$ref" in node else node

    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    return {"allOf": [rewrite(schema, redirect)], "$defs": {"root": rewrite(root, redirect)}}


def check(schema: Schema) -> None:
    """Raises ValueError where a reference leads nowhere."""

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in node:
            _follow(node["$ref"], schema)
        return node

    rewrite(schema, visit)
