"""Whether a value fits a schema, in bounded time. A library would run a client's patterns by backtracking."""

import operator
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from hipfire_adapters.dialects import lark
from hipfire_adapters.dialects.schema import Effort, Schema, TooComplexError, follow, type_of, types
from hipfire_adapters.dialects.values import write_json

_PATTERN_STEPS = 20_000  # compiling one takes from 1 to 50 ms
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}


class Judge:
    """`dependent…` and `unevaluated…` keywords pass, as does everything once its steps are spent."""

    def __init__(self, root: Schema) -> None:
        self._root, self._effort = root, Effort()
        # Holds each value, whose id is in the key.
        self._verdicts: dict[tuple[int, int], tuple[bool, Any]] = {}

    def fits(self, value: Any, schema: Any) -> bool:
        try:
            return self._fits(value, schema)
        except (TooComplexError, RecursionError):
            self._verdicts.clear()  # some were left open
            return True

    def _fits(self, value: Any, schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return schema is not False
        self._effort.spend(4)
        if (key := (id(schema), id(value))) not in self._verdicts:
            self._verdicts[key] = False, value  # a cycle of references adds nothing
            self._verdicts[key] = all(self._demands(value, schema)), value
        return self._verdicts[key][0]

    def _demands(self, value: Any, schema: Schema) -> Iterator[bool]:
        name = type_of(value)
        yield "type" not in schema or name in types({"type": schema["type"]})
        for listed in ([schema["const"]] if "const" in schema else None, schema.get("enum")):
            yield listed is None or self._canonical(value) in map(self._canonical, listed)
        if name in ("integer", "number"):
            bounds = [key for key in _BOUNDS if type_of(schema.get(key)) in ("integer", "number")]
            yield all(_BOUNDS[key](value, schema[key]) for key in bounds)
        if name in _COUNTED:
            for end, holds in (("min", operator.ge), ("max", operator.le)):
                count: Any = schema.get(end + _COUNTED[name])
                yield type_of(count) != "integer" or holds(len(value), count)
        if name == "string" and (form := {key: schema[key] for key in schema.keys() & {"pattern", "format"}}):
            yield self._matches(value, form)
        if name in ("array", "object"):
            self._effort.spend(len(value) + len(schema.get("required", ())))
            yield from self._items(value, schema) if name == "array" else self._members(value, schema)
        yield "$ref" not in schema or self._fits(value, follow(schema["$ref"], self._root))
        yield all(self._fits(value, part) for part in schema.get("allOf", ()))
        yield any(self._fits(value, part) for part in schema.get("anyOf", [True]))
        yield sum(self._fits(value, part) for part in schema.get("oneOf", [True])) == 1
        yield not self._fits(value, schema.get("not", False))
        if "if" in schema:
            yield self._fits(value, schema.get("then" if self._fits(value, schema["if"]) else "else"))

    def _matches(self, text: str, form: Schema) -> bool:
        self._effort.spend(_PATTERN_STEPS + len(text))
        return not lark.rejects(lark.json_value({"type": "string", **form}, False), write_json(text))

    def _items(self, items: list[Any], schema: Schema) -> Iterator[bool]:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        if isinstance(rest, list):  # draft 7
            first, rest = rest, schema.get("additionalItems")
        yield all(self._fits(item, first[at] if at < len(first) else rest) for at, item in enumerate(items))
        yield not schema.get("uniqueItems") or len(set(map(self._canonical, items))) == len(items)
        if "contains" in schema:
            found = sum(self._fits(item, schema["contains"]) for item in items)
            least, most = schema.get("minContains", 1), schema.get("maxContains", found)
            yield {type_of(least), type_of(most)} != {"integer"} or least <= found <= most

    def _members(self, members: dict[str, Any], schema: Schema) -> Iterator[bool]:
        yield members.keys() >= set(schema.get("required", ()))
        declared, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        for key, value in members.items():
            kinds = [kind for pattern, kind in patterns.items() if self._matches(key, {"pattern": pattern})]
            kinds += [declared[key]] if key in declared else []
            yield all(self._fits(value, kind) for kind in kinds or [schema.get("additionalProperties")])
            yield self._fits(key, schema.get("propertyNames"))

    def _canonical(self, value: Any) -> Any:
        """Hashable, and equal as JSON is: Python takes True for 1."""
        self._effort.spend(2)
        if isinstance(value, dict):
            return frozenset((key, self._canonical(item)) for key, item in value.items())
        return type_of(value), tuple(map(self._canonical, value)) if isinstance(value, list) else value
