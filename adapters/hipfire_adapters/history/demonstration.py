"""A written conversation as the prompts and samples that serving it would have given."""

from hipfire_adapters.dialects.dialect import END_THINK, Dialect, Frame
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.splice import parts
from hipfire_adapters.records import Turn

Demonstration = tuple[tuple[int, ...], tuple[int, ...]]


def demonstrations(dialect: Dialect, turn: Turn, frame: Frame) -> list[Demonstration]:
    """Each prompt extends the one before and its target, which ends in the end token."""
    if not dialect.splices:
        raise TurnError("This chat template does not render a turn apart from the rest.", code="unsupported")
    encode, opening = dialect.codec.encode, dialect.opening(frame)
    head, turns = parts(dialect, turn.messages)
    prompt, found = encode(dialect.head(head, frame)), []
    for message, following in turns:
        text = dialect.turn(message, frame)
        if not text.startswith(opening):
            hint = " It has reasoning, and thinking is off." if END_THINK in opening else ""
            raise TurnError(f"Assistant turn {len(found)} does not follow the generation prompt.{hint}")
        prompt, target = prompt + encode(opening), encode(text.removeprefix(opening))
        found.append((prompt, target))
        prompt += target + encode(dialect.gap(following, frame))
    return found
