"""The grammar of a JSON value, with the spacing that templates write.

llguidance can compile a schema itself, but only with each object's keys in the schema's order.
"""

from collections import deque
from typing import Any

from hipfire_adapters.schemas import lark
from hipfire_adapters.schemas.members import ObjectMember, any_order
from hipfire_adapters.schemas.numbers import NumberShape
from hipfire_adapters.schemas.schema import type_of
from hipfire_adapters.schemas.shapes import AllowedValues, ArrayShape, ObjectShape
from hipfire_adapters.schemas.strings import StringShape
from hipfire_adapters.schemas.values import write_json

_EXACT_FLOATS = 2**53


class JsonRules:
    """Adds the rules for JSON values to `rules`.

    With `keep_required_order`, required keys keep their order. A notation that differs from JSON in its
    punctuation overrides `_comma`, `_scalars`, `_key` and `_other_key`.
    """

    _comma = '", "'

    def __init__(self, rules: lark.LarkRules, keep_required_order: bool = False) -> None:
        self._rules = rules
        self._keep_required_order = keep_required_order
        self._names: dict[AllowedValues, str] = {}
        self._shapes: dict[ArrayShape | ObjectShape, str] = {}
        self._numbers: dict[NumberShape, str] = {}
        self._unwritten: deque[AllowedValues] = deque()

    def value(self, value: AllowedValues) -> str:
        """Write the rules of a value and of everything that it may contain, and return its rule's name."""
        name = self._name(value)
        while self._unwritten:
            pending = self._unwritten.popleft()
            self._rules.define(self._names[pending], self._options(pending))
        return name

    def number(self, shape: NumberShape) -> str:
        """Return the name of the terminal for these numbers."""
        if shape not in self._numbers:
            self._numbers[shape] = self._rules.terminal(shape.terminal())
        return self._numbers[shape]

    def _name(self, value: AllowedValues) -> str:
        if value not in self._names:
            self._names[value] = self._rules.new_name()
            self._unwritten.append(value)
        return self._names[value]

    def _scalars(self, value: AllowedValues) -> list[str]:
        scalars = [lark.literal(text) for constant in value.constants for text in spellings(constant)]
        scalars += [
            self._rules.terminal(rf'"\"" ({shape.terminal(in_json=True)}) "\""') for shape in value.strings
        ]
        scalars += [self.number(shape) for shape in value.numbers if shape.is_terminal]
        return [self._rules.terminal(*scalars)] if scalars else []

    def _key(self, key: str) -> str:
        return lark.literal(f"{write_json(key)}: ")

    def _other_key(self, key: StringShape) -> str:
        return rf'"\"" ({key.terminal(in_json=True)}) "\": "'

    def _options(self, value: AllowedValues) -> list[str]:
        options = self._scalars(value)
        options += [
            self._rules.rule(shape.multiples_rule()) for shape in value.numbers if not shape.is_terminal
        ]
        for shape in (*value.arrays, *value.objects):
            if shape not in self._shapes:
                self._shapes[shape] = (
                    self._array(shape) if isinstance(shape, ArrayShape) else self._object(shape)
                )
            options.append(self._shapes[shape])
        return options

    def _array(self, shape: ArrayShape) -> str:
        items = [self._name(item) for item in shape.first]
        tail = '"]"'
        if shape.max_items is None or shape.max_items > len(items):
            rest = self._name(shape.rest)
            items = items or [rest]
            most = None if shape.max_items is None else shape.max_items - len(items)
            tail = f'{lark.repeat(f"{self._comma} {rest}", max(shape.min_items - len(items), 0), most)} "]"'
        for index in reversed(range(len(items))):
            longer = f"{self._comma if index else ''} {items[index]} {tail}"
            tail = self._rules.rule(longer, '"]"') if index >= shape.min_items else self._rules.rule(longer)
        return f'"[" {tail}'

    def _object(self, shape: ObjectShape) -> str:
        declared = {
            key: ObjectMember(self._key(key), self._name(value)) for key, value in shape.properties.items()
        }
        others = [ObjectMember(self._other_key(key), self._name(value)) for key, value in shape.others]
        members = any_order(
            self._rules, shape, declared, others, self._comma, '"}"', self._keep_required_order
        )
        return f'"{{" {members}'


def spellings(constant: Any) -> list[str]:
    """Return the ways to write a scalar constant as JSON. A schema's 2.0 may also be written as 2."""
    if isinstance(constant, float) and type_of(constant) == "integer" and abs(constant) < _EXACT_FLOATS:
        return [write_json(constant), write_json(int(constant))]
    return [write_json(constant)]
