"""A written conversation as the prompts and samples that serving it would have given, for SFT."""

import warnings

from hipfire_adapters.common.records import Message, Turn
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.reasoning import Thinking
from hipfire_adapters.dialects.renderer import ChatRenderer, Frame
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.splice import can_splice, opens_with_greeting, split_turns

Demonstration = tuple[tuple[int, ...], tuple[int, ...]]  # A prompt's ids, and its target's.


def demonstrations(dialect: Dialect, turn: Turn, frame: Frame) -> list[Demonstration]:
    """A prompt and a target for each assistant turn.

    A target includes its end token. Where serving splices, each prompt extends the last prompt and target.
    """
    if not dialect.writes_text_with_calls and any(m.calls and m.content.strip() for m in turn.messages):
        warnings.warn(
            "this model's chat template has no place for text beside a tool call, so that text is left out",
            stacklevel=1,  # One place for every row, so that Python shows the warning once.
        )
    renderer = dialect.renderer
    encode = dialect.codec.encode
    head, turns = split_turns(turn.messages, opens_with_greeting(dialect, turn.messages))
    if not can_splice(dialect, turn, frame):
        return [
            _render_whole(renderer, turn.messages[:at], message, frame)
            for at, message in enumerate(turn.messages)
            if at >= len(head) and message.role == "assistant"
        ]
    text, frame, _ = renderer.render_head(head, frame)
    prompt: tuple[int, ...] = ()
    pairs = []
    for message, following in turns:
        generation_prompt = renderer.generation_prompt(frame)
        thinking = renderer.thinking_after(text + generation_prompt, frame)
        prompt += encode(text) + encode(generation_prompt)
        rendered = renderer.render_turn(message, frame)
        target = encode(_target_text(renderer, message, frame, thinking, generation_prompt, rendered))
        pairs.append((prompt, target))
        prompt += target
        text, frame = renderer.render_gap(following, frame, message)
    return pairs


def _render_whole(
    renderer: ChatRenderer, history: tuple[Message, ...], message: Message, frame: Frame
) -> Demonstration:
    """The demonstration of one message, where the template must render the whole of each prompt."""
    prompt_text = renderer.render(history, frame)
    rendered = renderer.render((*history, message), frame, add_generation_prompt=False)
    thinking = renderer.thinking_after(prompt_text, frame)
    text = _target_text(renderer, message, frame, thinking, prompt_text, rendered)
    if renderer.end_token and renderer.end_token in text:
        text = text[: text.rindex(renderer.end_token) + len(renderer.end_token)]
    prompt = renderer.codec.encode(prompt_text)
    # Some tokenizers cut a text differently at its start, so the target is encoded after its prompt.
    together = renderer.codec.encode(prompt_text + text)
    if together[: len(prompt)] == prompt:
        return prompt, together[len(prompt) :]
    return prompt, renderer.codec.encode(text)


def _target_text(
    renderer: ChatRenderer, message: Message, frame: Frame, thinking: Thinking, prompt: str, rendered: str
) -> str:
    """What the model samples after `prompt` to say `message`, which the template writes as `rendered`."""
    reasoning_dropped = renderer.drops_reasoning and message.reasoning
    if rendered.startswith(prompt) and not reasoning_dropped:
        return rendered.removeprefix(prompt)
    if thinking == "open" or (thinking == "possible" and reasoning_dropped):
        return renderer.render_with_reasoning(message, frame, thinking)
    hint = ""
    if message.reasoning and thinking == "off":
        hint = " It has reasoning, and thinking is off: pass chat_template_kwargs={'enable_thinking': True}."
    raise TurnError(f"An assistant message does not continue the template's generation prompt.{hint}")
