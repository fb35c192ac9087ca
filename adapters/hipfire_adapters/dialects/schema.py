"""What a JSON Schema allows, as far as typing an XML value and writing a grammar need to know."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
COMBINATORS = frozenset({"$ref", "anyOf", "oneOf", "allOf"})

_ONE = ("items", "additionalProperties")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_MAX_BRANCHES = 4096
_MAX_REFERENCES = 16  # one within another, with no object or array between
_MERGEABLE = {"type", "required", "properties", "title", "description", "default", "examples", "$defs"}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """`schema` as alternatives. A cycle adds nothing. One that keeps `allOf` has lost a constraint."""
    visits = iter(range(_MAX_BRANCHES))

    def expand(node: Any, seen: frozenset[str]) -> list[Schema]:
        if next(visits, None) is None or len(seen) > _MAX_REFERENCES:
            raise ValueError("it has too many alternatives")
        if not isinstance(node, Mapping):
            return [] if node is False else [{}]
        parts = [expand(part, seen) for part in node.get("allOf", ())]
        if isinstance(ref := node.get("$ref"), str):
            parts.append([] if ref in seen else expand(_follow(ref, root), seen | {ref}))
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                parts.append([branch for option in node[keyword] for branch in expand(option, seen)])
        found: list[Schema] = [{key: value for key, value in node.items() if key not in COMBINATORS}]
        for part in parts:
            if len(found) * len(part) > _MAX_BRANCHES:
                raise ValueError("it has too many alternatives")
            found = [_both(left, right) for left in found for right in part]
        return found

    try:
        return expand(schema, frozenset())
    except RecursionError:
        raise ValueError("its alternatives are nested too deeply") from None


def _both(left: Schema, right: Schema) -> Schema:
    merged = {**right, **left}
    clashes = any(left[key] != right[key] for key in (left.keys() & right.keys()) - _MERGEABLE)
    if clashes or left.get("properties", {}).keys() & right.get("properties", {}).keys():
        merged["allOf"] = [left, right]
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


def reachable(schema: Schema) -> Iterator[Any]:
    """The schema, then whatever its references lead to. Each is searched only after it has been taken."""
    waiting: list[Any] = [schema]
    seen = {"#"}

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        if (ref := node.get("$ref", "#")) not in seen:
            seen.add(ref)
            waiting.append(_follow(ref, schema))
        return node

    while waiting:
        yield (part := waiting.pop())
        rewrite(part, visit)
