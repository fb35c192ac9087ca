"""A task that edits a file: the model gets a Python module and a change, and replies with the whole file."""

import ast
import random
from functools import cache
from pathlib import Path

import art_hipfire as art

_SOURCES = Path(art.__file__).parent
_CHARACTERS = range(700, 1100)
SYSTEM = "You edit Python files. Reply with the complete new file in one code block, and nothing else."


@cache
def functions() -> list[tuple[str, str]]:
    """The first argument and the text of each of this package's top-level functions of middling length."""
    found = []
    for path in sorted(_SOURCES.rglob("*.py")):
        text = path.read_text()
        lines = text.splitlines(keepends=True)
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and node.args.args:
                source = "".join(lines[node.lineno - 1 : node.end_lineno])
                if len(source) in _CHARACTERS:
                    found.append((node.args.args[0].arg, source))
    random.Random(0).shuffle(found)
    return found


def messages(number: int) -> list[dict[str, str]]:
    """The request for one edit."""
    argument, source = functions()[number]
    request = f"Here is main.py:\n```python\n{source}```\nRename the argument `{argument}` to `given`."
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": request}]
