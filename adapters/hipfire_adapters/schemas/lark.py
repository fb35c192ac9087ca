"""Helpers that write llguidance's Lark syntax, and trials that check a terminal before a sample uses it."""

import json
import re
from functools import cache, lru_cache
from random import Random

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hipfire_adapters.schemas.compiled_grammar import CompiledGrammar, lexer_failed

# These are for every matcher that follows a request's grammar. Limits change no mask and only decide when
# llguidance gives up. With its defaults, it does so in a long bounded string or a wide union of objects.
LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=20_000_000,
    max_lexer_states=1_000_000,
)

ANYTHING = "/(?s:.*)/"

# `start` is a plain sequence, and its first rule is any text and then one token.
_OPENING_TEXT = re.compile(
    rf'start: (\w+)(?: \w+| "(?:[^"\\\n]|\\.)*")*\n\1: {re.escape(ANYTHING)}\? <\[(\d+)\]>\n\w'
)

# Any bytes at all, valid UTF-8 or not. llguidance sees at once that nothing lies outside this set. It cannot
# see that of ANYTHING, and searches through every length that a `maxLength` allows until its fuel is spent.
_ANY_BYTES = '(~"")?'

# A trial has a small part of the fuel that sampling has, since a real vocabulary explores more at each step.
_TRIAL_LIMITS = LLParserLimits(
    initial_lexer_fuel=2_000_000, step_lexer_fuel=2_000_000, precompute_large_lexemes=False
)
_TRIAL_STEPS = 48
_VALIDATION_LIMITS = LLParserLimits(initial_lexer_fuel=1_000_000, step_lexer_fuel=1_000_000)


class LarkRules:
    """The rules of one part of a grammar. Equal definitions share a name."""

    def __init__(self, prefix: str) -> None:
        self.lines: list[str] = []
        self._prefix = prefix
        self._count = 0
        self._names: dict[tuple[bool, str], str] = {}

    def new_name(self) -> str:
        """Return an unused rule name, for a rule that is defined later."""
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, name: str, options: list[str]) -> None:
        """Define the rule `name` as a choice among `options`."""
        self.lines.append(f"{name}: {' | '.join(dict.fromkeys(options))}")

    def rule(self, *options: str) -> str:
        """Return the name of a rule that matches any of `options`."""
        return self._shared(options, is_terminal=False)

    def terminal(self, *options: str) -> str:
        """Return the name of a terminal that matches any of `options`.

        A terminal is one regular expression, which the lexer matches without the parser's help.
        """
        return self._shared(options, is_terminal=True)

    def _shared(self, options: tuple[str, ...], is_terminal: bool) -> str:
        key = (is_terminal, " | ".join(options))
        if key not in self._names:
            self._names[key] = self.new_name().upper() if is_terminal else self.new_name()
            self.define(self._names[key], list(options))
        return self._names[key]


def literal(text: str) -> str:
    """Quote `text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def repeat(expression: str, least: int, most: int | None) -> str:
    """Repeat `expression` from `least` to `most` times, or without an upper bound if `most` is None."""
    if most == 0:
        return ""
    return f"({expression}){{{least},{'' if most is None else most}}}"


def lacking(*texts: str) -> str:
    """Match bytes that contain none of `texts`.

    Intersect this with a terminal that allows only valid UTF-8.
    """
    return f"~({_ANY_BYTES} ({' | '.join(map(literal, texts))}) {_ANY_BYTES})"


def not_starting(expression: str) -> str:
    """Match bytes that do not start with a match of `expression`."""
    return f"~({expression} {_ANY_BYTES})"


def without(*texts: str) -> str:
    """Match any text that contains none of `texts`."""
    return f"{lacking(*texts)} & {ANYTHING}" if texts else ANYTHING


def end_of_opening_text(grammar: str) -> int | None:
    """If the grammar opens with any text, as one with reasoning does, return the token that ends the text."""
    match = _OPENING_TEXT.match(grammar)
    return int(match[2]) if match and "%ignore" not in grammar else None


def require_valid(grammar: str) -> None:
    """Raises ValueError with llguidance's reason if the grammar does not compile."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if failed:
        raise ValueError(messages[0].partition("\n")[0][:300])


@lru_cache(maxsize=256)  # requests whose tools differ often share their patterns
def has_match(terminal: str) -> bool:
    """Whether any text matches. Raises ValueError if the terminal is invalid or too costly to sample."""
    # The closing byte gives even an empty match a first byte.
    matcher = LLMatcher(
        _byte_tokenizer(), f'start: T\nT: ({terminal}) "."', log_level=0, limits=_TRIAL_LIMITS
    )
    rng = Random(0)
    for step in range(_TRIAL_STEPS):
        allowed = _next_bytes(matcher)
        if step == 0 and not allowed and (not matcher.is_error() or "NoExtension" in matcher.get_error()):
            return False
        if matcher.is_error():
            raise ValueError(matcher.get_error().partition("\n")[0][:300])
        if not allowed:
            break
        matcher.consume_token(rng.choice(allowed))
    return True


def first_bytes(terminal: str) -> list[int]:
    """Return the bytes that a match can start with."""
    return _next_bytes(LLMatcher(_byte_tokenizer(), f"start: {terminal}", log_level=0))


def rejects(terminal: str, text: str) -> bool:
    """Whether `text` certainly does not match. Returns False where llguidance cannot tell."""
    ids = list(f"{text}.".encode())
    for matcher in _compiled(terminal).attempts():
        if matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting():
            return False
        rejected = not matcher.is_error()
        # A full lexer refuses every token without an error. Only computing a mask reports it.
        matcher.compute_bitmask()
        if not lexer_failed(matcher):
            return rejected
    return False


def _next_bytes(matcher: LLMatcher) -> list[int]:
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    return [byte for byte in range(256) if mask >> byte & 1]


@lru_cache(maxsize=64)
def _compiled(terminal: str) -> CompiledGrammar:
    return CompiledGrammar(_byte_tokenizer(), f'start: T\nT: ({terminal}) "."', _VALIDATION_LIMITS)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
