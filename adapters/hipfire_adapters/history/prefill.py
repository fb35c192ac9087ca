"""A prefill: the start of a reply, which the client writes and the model continues.

Its tokens end the prompt, so they are never trained. A later request sends prefill and reply as one message.
"""

from dataclasses import replace

from hipfire_adapters.common.records import Message, Turn
from hipfire_adapters.dialects.codec import Piece
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.reasoning import Thinking
from hipfire_adapters.dialects.renderer import Frame
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.splice import Prompt


def with_prefill(dialect: Dialect, prompt: Prompt, turn: Turn, frame: Frame, limit: int) -> Prompt:
    """The prompt with the turn's prefill, if it has one. Raises TurnError if that cannot be continued."""
    prefill = turn.prefill
    if prefill is None:
        return prompt
    if problem := _problem(dialect, prefill, turn, prompt.thinking):
        raise TurnError(
            f"The message that is to be continued {problem}.", code="unsupported", param="messages"
        )
    codec = dialect.codec
    text, thinking = _spell(dialect, prefill, frame, prompt.thinking)
    codec.require_room(text, limit)
    # The prompt's last plain text is tokenised again with the prefill, since one token may span both.
    ids = prompt.pieces[-1].ids
    added = set(codec.added.values())
    cut = len(ids)
    while codec.piecewise and cut and ids[cut - 1] not in added:
        cut -= 1
    opening = Piece.of(ids[:cut] + codec.encode(codec.guard(codec.decode(ids[cut:])) + text))
    return replace(prompt, pieces=(*prompt.pieces[:-1], opening), thinking=thinking)


def _problem(dialect: Dialect, prefill: Message, turn: Turn, thinking: Thinking) -> str | None:
    think = dialect.renderer.think
    tags = filter(None, (think.start, think.end, *dialect.tag_ids))
    if prefill.role != "assistant":
        return "is not an assistant's"
    if prefill.calls:
        return "has tool calls"
    if tag := next((tag for tag in tags if tag in prefill.content or tag in prefill.reasoning), None):
        return f"spells {tag}, which would stay plain text. Reasoning goes in a field of its own"
    if prefill.reasoning and thinking == "off":
        return "has reasoning, but thinking is off"
    if prefill.content and (turn.response_schema is not None or turn.response_regex is not None):
        return "has content, but a structured answer is enforced from its first character"
    return None


def _spell(dialect: Dialect, prefill: Message, frame: Frame, thinking: Thinking) -> tuple[str, Thinking]:
    """The prefill as the model would have sampled it, and the state that it leaves."""
    think = dialect.renderer.think
    content = dialect.codec.guard(prefill.content)
    reasoning = dialect.codec.guard(prefill.reasoning)
    if thinking == "off" or not (content or reasoning):
        return content, thinking
    if thinking == "possible" and not reasoning:
        opening = dialect.renderer.answer_opening(frame)
        if think.start not in opening:  # The template writes no empty thought before an answer.
            return opening + content, "off"
    start = think.start + think.after_start if thinking == "possible" else ""
    if not content:
        return start + reasoning, "open"
    return start + reasoning.strip() + think.before_end + think.end + think.after_end + content, "off"
