"""Small pieces of llguidance's Lark dialect."""

import json
import re
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from hipfire_adapters.dialects.schema import Schema, with_integer_counts

ANYTHING = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


def without(*texts: str) -> str:
    """A terminal for any text that holds none of `texts`."""
    return f"~({ANYTHING} ({' | '.join(map(literal, texts))}) {ANYTHING}) & {ANYTHING}" if texts else ANYTHING


def json_value(schema: Schema, strict: bool) -> str:
    """JSON with the one spacing that templates write. Unless strict, what cannot be enforced is skipped."""
    options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    options |= {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**with_integer_counts(schema), "x-guidance": options})


def rejects(expression: str, text: str) -> bool:
    """False also where llguidance cannot tell."""
    matcher, ids = LLMatcher(_bytes(), f"start: {expression}", log_level=0), list(text.encode())
    accepted = matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
    return not accepted and not matcher.is_error()


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
