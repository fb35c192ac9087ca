"""Regular expressions that find a search's text, literally and in either case, in stored JSON.

Parsing every rollout would be too slow, so Arrow's RE2 scans the JSON as `json.dumps` wrote it. The patterns
here match only inside the strings that the page shows, and never inside an escape.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

_CHARACTERS = r'(?:[^"\\]|\\u....|\\[^u])*'
_STRING = f'"{_CHARACTERS}"'

# The keys under which messages and the records of turns hold text.
TEXT_KEYS = ("content", "reasoning_content", "reasoning", "refusal", "text", "arguments")


def _list_of(item: str) -> str:
    return rf"\[(?:(?:{item})(?:, )?)*\]"


_FIELD = rf'"\w+": (?:{_STRING}|null|\[\])'
_CALL = rf'\{{(?:{_FIELD}, )*"function": \{{(?:{_FIELD}(?:, )?)*\}}(?:, {_FIELD})*\}}'
_PART = rf'\{{"type": "text", "text": {_STRING}\}}|\{{"text": {_STRING}, "type": "text"\}}'
_MESSAGE_FIELD = f'(?:{_FIELD}|"tool_calls": {_list_of(_CALL)}|"content": {_list_of(_PART)})'
_MESSAGE = rf'\{{(?:{_MESSAGE_FIELD}, )*"role": {_STRING}(?:, {_MESSAGE_FIELD})*\}}'
# Chat messages of the usual shape, which have no text but under `TEXT_KEYS` and "name".
USUAL_MESSAGES = f"^{_list_of(_MESSAGE)}$"


class SearchText:
    """One text to find. Arguments and results are often JSON themselves, so its escaped form counts too."""

    def __init__(self, text: str) -> None:
        forms = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
        shown = [_same, _escaped, _escaped_in_unicode]
        stored = [lambda character, spell=spell: _escaped(spell(character)) for spell in shown]
        self.in_text = re.compile(_pattern(forms, shown, re.escape))  # for text as the page shows it
        self._stored = _pattern(forms, stored, _quoted)
        # This matches wherever the page could show the text, and also in keys, ids and escapes.
        self.anywhere = _pattern(forms, [*stored, _same], _quoted)

    def under(self, *keys: str) -> str:
        """Return a pattern for stored JSON that has the text inside a string under one of these keys."""
        return f'[{{ ]"(?:{"|".join(keys)})": "{_CHARACTERS}(?:{self._stored})'


def call_of(tool: str) -> str:
    """Return a pattern for stored JSON that has a call of the tool with this whole name."""
    name = f'"name": "(?:{_pattern([tool], [_escaped], _quoted)})"'
    return f'{name}, "arguments": |"arguments": {_STRING}, {name}'


def finished_with(reason: str) -> str:
    """Return a pattern for the record of a turn with this finish reason."""
    return _quoted(f'"finish_reason": {json.dumps(reason)}')


def _pattern(
    texts: Iterable[str], spellings: Sequence[Callable[[str], str]], quote: Callable[[str], str]
) -> str:
    """Match any of the texts in any of the spellings, with each character in either case."""
    options = {
        "".join(f"(?:{'|'.join(quote(spell(case)) for case in _cases(character))})" for character in text)
        for text in texts
        for spell in spellings
    }
    return "|".join(sorted(options))


def _cases(character: str) -> list[str]:
    cases = {character, character.lower(), character.upper(), character.upper().lower()}
    if "\N{GREEK CAPITAL LETTER SIGMA}" in cases:
        cases.add("\N{GREEK SMALL LETTER FINAL SIGMA}")
    return sorted(case for case in cases if len(case) == 1)


def _same(text: str) -> str:
    return text


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def _escaped_in_unicode(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _quoted(text: str) -> str:
    """Quote text for RE2, which refuses some of the escapes that `re.escape` writes."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)
