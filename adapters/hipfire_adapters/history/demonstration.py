"""A written conversation as the prompts and samples that serving it would have given."""

from hipfire_adapters.dialects.dialect import END_THINK, Dialect, Frame
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.splice import opted_out, parts
from hipfire_adapters.records import Turn

Demonstration = tuple[tuple[int, ...], tuple[int, ...]]


def demonstrations(dialect: Dialect, turn: Turn, frame: Frame) -> list[Demonstration]:
    """A target has its end token. Where serving splices, a prompt extends the last prompt and target."""
    encode, opening = dialect.codec.encode, dialect.opening(frame)
    head, turns = parts(dialect, turn.messages)
    if opted_out(turn) or not dialect.splices:
        places = [at for at in range(len(head), len(turn.messages)) if turn.messages[at].role == "assistant"]
        return [_stock(dialect, turn, at, frame) for at in places]
    prompt, found = encode(dialect.head(head, frame)), []
    for message, following in turns:
        prompt, target = prompt + encode(opening), encode(_beyond(opening, dialect.turn(message, frame)))
        found.append((prompt, target))
        prompt += target + encode(dialect.gap(following, frame))
    return found


def _stock(dialect: Dialect, turn: Turn, at: int, frame: Frame) -> Demonstration:
    before = dialect.whole(turn.messages[:at], frame)
    text = _beyond(before, dialect.whole(turn.messages[: at + 1], frame, generate=False))
    if dialect.end and dialect.end in text:
        text = text[: text.rindex(dialect.end) + len(dialect.end)]
    prompt, both = dialect.codec.encode(before), dialect.codec.encode(before + text)
    return prompt, both[len(prompt) :] if both[: len(prompt)] == prompt else dialect.codec.encode(text)


def _beyond(prompt: str, text: str) -> str:
    if not text.startswith(prompt):
        hint = " It has reasoning, and thinking is off." if prompt.rstrip().endswith(END_THINK) else ""
        raise TurnError(f"An assistant message does not continue the template's generation prompt.{hint}")
    return text.removeprefix(prompt)
