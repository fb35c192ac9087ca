"""A thinking budget as grammar rules, so that the tokens that close the reasoning are forced like any others.

The rules count tokens and not bytes: `<[^7]>` is any token but 7, and `<[*]>` is any token.
"""

from string import ascii_letters

from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.dialects.grammar import tag_expression
from hipfire_adapters.dialects.reasoning import Thinking, ThinkTags
from hipfire_adapters.errors import TurnError
from hipfire_adapters.schemas import lark


def thought_rule(codec: Codec, think: ThinkTags, budget: int, only_text: bool) -> str:
    """The rule `thought`: the closing tag within `budget` tokens, or else the template's way to close.

    `only_text` bans the other added tokens, as a grammar does in reasoning that has no budget.
    """
    end = _token(codec, think.end)
    banned = codec.added.values() if only_text else [end]
    token = f"<[^{','.join(map(str, banned))}]>"
    # The whitespace is forced as text. By id, llguidance may confuse it with SentencePiece's byte token.
    forced = f"{lark.literal(think.before_end)} <[{end}]>" if think.before_end else f"<[{end}]>"
    if not budget:
        return f"thought: {forced}"
    in_time = f"{lark.repeat(token, 0, budget - 1)} <[{end}]>"
    return f"thought: {in_time} | {lark.repeat(token, budget, budget)} {forced}"


def budget_rules(codec: Codec, think: ThinkTags, thinking: Thinking, budget: int) -> list[str]:
    """A whole grammar that allows every token, except where the budget is spent."""
    rule = "thought <[*]>*"
    if thinking == "possible":
        token = think.start.rstrip(ascii_letters)  # A tag may be an added token and then a word.
        start = _token(codec, token)
        rule = f"<[^{start}]>* ({tag_expression(think.start, {token: start})} {rule})?"
    return [f"start: {rule}", thought_rule(codec, think, budget, only_text=False)]


def _token(codec: Codec, tag: str) -> int:
    if tag not in codec.added:
        problem = f"A thinking budget needs {tag} to be one token, and this tokenizer spells it out."
        raise TurnError(problem, code="unsupported", param="thinking_token_budget")
    return codec.added[tag]
