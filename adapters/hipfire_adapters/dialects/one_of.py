"""A grammar cannot count the alternatives that a value fits, so those of a `oneOf` must not overlap."""

import json
from itertools import permutations, product
from typing import Any

from hipfire_adapters.dialects.schema import (
    MAX_STEPS,
    Effort,
    Schema,
    TooComplexError,
    branches,
    closable,
    constants,
    rewrite,
    type_of,
    types,
)
from hipfire_adapters.dialects.values import measure


class Unions:
    """The `oneOf`s of a schema whose alternatives plainly exclude each other.

    `root` comes from `embedded`, so that a rewrite reaches all of it and its subschemas are distinct objects.
    `closing` says that the grammar will leave out the properties that an object merely tolerates.
    """

    def __init__(self, root: Schema, closing: bool) -> None:
        self._root, self._closing = root, closing
        self._effort = Effort(min(2000 + 40 * measure(root)[1], MAX_STEPS))
        self._expanded: dict[str, list[Schema]] = {}
        self._constants: dict[int, set[Any] | None] = {}
        self._exclusive: set[int] = set()
        self._tags: set[int] = set()
        rewrite(root, self._examine)

    def relaxed(self) -> Schema:
        """With `anyOf` in their place."""
        return rewrite(self._root, self._relax)

    def tagged(self) -> Schema:
        """Also with their tags required: pydantic cannot read a value without one, default or not."""

        def require(node: Schema) -> Schema:
            tags = [key for key, kind in node.get("properties", {}).items() if id(kind) in self._tags]
            required = {"required": [*dict.fromkeys([*node.get("required", ()), *tags])]} if tags else {}
            return {**self._relax(node), **required}

        return rewrite(self._root, require)

    def _relax(self, node: Schema) -> Schema:
        if id(node) not in self._exclusive:
            return node
        # llguidance takes OpenAPI's `discriminator` for a constraint, and then refuses recursion.
        rest = {key: value for key, value in node.items() if key not in ("oneOf", "discriminator")}
        return rest | {"anyOf": node["oneOf"]}

    def _examine(self, node: Schema) -> Schema:
        try:
            if "oneOf" in node and "anyOf" not in node and self._exclude(node):
                self._exclusive.add(id(node))
        except TooComplexError:
            pass  # llguidance may still tell
        return node

    def _exclude(self, node: Schema) -> bool:
        options = [self._branches(option) for option in node["oneOf"]]
        kinds = [{name for shape in shapes for name in types(shape)} & types(node) for shapes in options]
        if not _disjoint([names - {"object"} for names in kinds]):
            return False
        objects = [[shape for shape in shapes if "object" in types(shape)] for shapes in options]
        objects = [shapes for shapes, names in zip(objects, kinds, strict=True) if "object" in names]
        if len(objects) < 2 or any(self._is_tag(key, objects) for key in objects[0][0].get("properties", ())):
            return True
        return all(self._apart(*pair) for sides in permutations(objects, 2) for pair in product(*sides))

    def _is_tag(self, key: str, objects: list[list[Schema]]) -> bool:
        """Whether `key` alone tells the alternatives apart, in linear time. If so, it becomes required."""
        words: list[set[Any]] = []
        for shapes in objects:
            words.append(set())
            for shape in shapes:
                if (own := self._words(shape, key)) is None:
                    return False
                words[-1] |= own
        if found := _disjoint(words):
            self._tags.update(id(shape["properties"][key]) for shapes in objects for shape in shapes)
        return found

    def _apart(self, one: Schema, other: Schema) -> bool:
        """Whether no object that is written for `one` fits `other`."""
        self._effort.spend(4 + len(one.get("required", ())) + len(other.get("required", ())))
        shut = one.get("additionalProperties", not (self._closing and closable(one))) is False
        lacks = not one.get("properties", {}).keys() >= set(other.get("required", ()))
        if shut and lacks and "patternProperties" not in one:
            return True
        pairs = ((self._words(one, key), self._words(other, key)) for key in one.get("required", ()))
        return any(left is not None and right is not None and not left & right for left, right in pairs)

    def _words(self, shape: Schema, key: str) -> set[Any] | None:
        """The scalars that a property is held to, if it is."""
        if id(kind := shape.get("properties", {}).get(key)) not in self._constants:
            lists = [constants(branch) for branch in self._branches(kind)]
            values = [value for listed in lists for value in listed or ()]
            held = (
                values and None not in lists and not any(isinstance(value, dict | list) for value in values)
            )
            self._constants[id(kind)] = {(type_of(value), value) for value in values} if held else None
        self._effort.spend(2 + len((words := self._constants[id(kind)]) or ()))
        return words

    def _branches(self, kind: Any) -> list[Schema]:
        if not isinstance(kind, dict) or kind.keys() != {"$ref"}:
            return branches(kind, self._root, self._effort)
        if (ref := kind["$ref"]) not in self._expanded:
            self._expanded[ref] = branches(kind, self._root, self._effort)
        self._effort.spend(sum(2 + len(shape.get("enum", ())) for shape in self._expanded[ref]))
        return self._expanded[ref]


def has_one_of(schema: Schema) -> bool:
    return '"oneOf"' in json.dumps(schema)


def _disjoint(sets: list[set[Any]]) -> bool:
    return len(set().union(*sets)) == sum(map(len, sets))
