"""Logprobs in the shape that OpenAI gives a completion's."""

from collections.abc import Callable, Sequence

from hipfire_adapters.protocols.fields import Json

# A token, its logprob, and the likeliest (token, logprob) pairs. A prompt's first token has no logprob.
LogprobRow = tuple[int, float | None, Sequence[tuple[int, float]]]


def openai_logprobs(rows: Sequence[LogprobRow], offsets: list[int], name: Callable[[int], str]) -> Json:
    """A choice's `logprobs`. `offsets` are where the tokens start in its text, and `name` spells a token."""
    return {
        "tokens": [name(token) for token, _, _ in rows],
        "token_logprobs": [logprob for _, logprob, _ in rows],
        # The token itself is always listed, whatever its rank.
        "top_logprobs": [
            None if logprob is None else {name(listed): value for listed, value in (*best, (token, logprob))}
            for token, logprob, best in rows
        ],
        "text_offset": offsets,
    }
