"""Small pieces of llguidance's Lark dialect."""

import json
import re

from hipfire_adapters.dialects.schema import Schema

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
    return "%json " + json.dumps({**schema, "x-guidance": options})
