"""Reading and constraining the body of a Gemma 4 call, such as `call:ping{host:<|"|>a<|"|>,count:3}`."""

import re
from collections.abc import Mapping

from hipfire_adapters.common.records import Tool
from hipfire_adapters.dialects.codec import SURROGATE
from hipfire_adapters.schemas import lark
from hipfire_adapters.schemas.fitting import schema_flags
from hipfire_adapters.schemas.json_rules import JsonRules
from hipfire_adapters.schemas.shapes import AllowedValues, ObjectShape
from hipfire_adapters.schemas.strings import StringShape
from hipfire_adapters.schemas.values import ParsedCall, read_json, write_json

CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
QUOTE = '<|"|>'

# A key may hold colons, so it ends at the first one that a value follows. Older templates write null as None.
_KEY_OR_NONE = re.compile(
    r"(?<=[{,])(?P<key>[^{}\[\],]+?):(?=\s*+(?:\Z|[\[{]|(?:[-+.\deE]++|true|false|null|None)\s*+[,}]))|None"
)
# The keys that a grammar leaves bare. It writes any other between quotes, which the parser also reads.
_BARE_KEY = r'[^\s:,{}\[\]"]+( [^\s:,{}\[\]"]+)*'


class GemmaCalls:
    """Parses and constrains the text between a call's tags."""

    start = CALL_START
    end = CALL_END
    quotes_tags = False

    def __init__(self, quote_id: int) -> None:
        self._quote = f"<[{quote_id}]>"

    @staticmethod
    def parse(body: str, tools: Mapping[str, Tool]) -> ParsedCall:
        """Read a body in which each quote is a mark. Raises ValueError if it is not a call."""
        head, brace, rest = body.strip().partition("{")
        parts = SURROGATE.split(brace + rest)  # Every second part is a string.
        if not head.startswith("call:") or len(parts) % 2 == 0:
            raise ValueError("no name, or a string that is not closed")
        text = "".join(write_json(part) if at % 2 else _as_json(part) for at, part in enumerate(parts))
        flags: set[str] = set()
        arguments = read_json(text, flags)
        name = head.removeprefix("call:").strip()
        return ParsedCall(name, arguments, frozenset(flags | schema_flags(tools.get(name), arguments)))

    def rules(self, rule: str, name: str, shapes: list[ObjectShape]) -> list[str]:
        """The rules of a body that calls the tool `name`."""
        rules = lark.LarkRules(rule)
        arguments = _ValueRules(rules, self._quote).value(AllowedValues(objects=shapes))
        rules.define(rule, [f"{lark.literal(f'call:{name}')} {arguments}"])
        return rules.lines


def _as_json(text: str) -> str:
    """The text between two strings, as JSON writes it."""
    if '"' in text:
        raise ValueError("a quotation mark outside a string")
    return _KEY_OR_NONE.sub(lambda found: f"{write_json(found[1].strip())}:" if found[1] else "null", text)


class _ValueRules(JsonRules):
    """JSON's rules with Gemma's punctuation. A string has no escapes, since no text can end it."""

    _comma = '","'

    def __init__(self, rules: lark.LarkRules, quote: str) -> None:
        super().__init__(rules)
        self._quote = quote

    def _scalars(self, value: AllowedValues) -> list[str]:
        words = [constant for constant in value.constants if isinstance(constant, str)]
        others = [constant for constant in value.constants if not isinstance(constant, str)]
        options = super()._scalars(AllowedValues(constants=others, numbers=value.numbers))
        texts = [lark.literal(word) for word in words]
        texts += [self._rules.terminal(shape.terminal(in_json=False)) for shape in value.strings]
        if texts:
            options.append(f"{self._quote} {self._rules.terminal(*texts)} {self._quote}")
        return options

    def _key(self, key: str) -> str:
        if re.fullmatch(_BARE_KEY, key):
            return lark.literal(f"{key}:")
        return f'{self._quote} {lark.literal(key)} {self._quote} ":"'

    def _other_key(self, key: StringShape) -> str:
        terminal = f"{key.terminal(in_json=False)} & /{_BARE_KEY}/"
        if (key.patterns or key.min_length) and not lark.has_match(terminal):
            raise ValueError("an object's keys cannot be written without quotes")
        return f'({terminal}) ":"'
