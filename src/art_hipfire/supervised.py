"""Supervised fine-tuning: assistant messages become targets, rendered exactly as they would be served."""

import math
from collections.abc import Sequence
from typing import Any

from art_hipfire._progress import Bar
from art_hipfire.learner import Demonstration, Learner, Metrics, W
from art_hipfire.settings import TrainSFTConfig, summarise
from art_hipfire.trajectories import Messages, Trajectory
from hipfire_adapters import chat
from hipfire_adapters.errors import TurnError
from hipfire_adapters.records import Turn

_AUTO_BATCH_SIZE = 2


async def fit(
    learner: Learner[W], weights: W, trajectories: Sequence[Trajectory], config: TrainSFTConfig, version: int
) -> tuple[W, Metrics]:
    """One update for each batch, in the order given. Every trajectory is checked before the first."""
    size = _AUTO_BATCH_SIZE if config.batch_size == "auto" else config.batch_size
    rates = _rates(config.learning_rate, math.ceil(len(trajectories) / size))
    checked = set()
    for index, trajectory in enumerate(trajectories):
        if id(trajectory) not in checked:  # later epochs repeat the same objects
            checked.add(id(trajectory))
            _render(learner, trajectory, config, index)
    rows = []
    with Bar("sft", len(rates)) as bar:
        for start, rate in zip(range(0, len(trajectories), size), rates, strict=True):
            batch = [_render(learner, one, config, start) for one in trajectories[start : start + size]]
            weights, row = await learner.imitate(weights, batch, rate, version)
            rows.append(row)
            bar.advance(f"loss={row['loss/train']:.3g}")
    ends = {"loss/first_batch": rows[0]["loss/train"], "loss/last_batch": rows[-1]["loss/train"]}
    return weights, summarise(rows) | ends | {"trained/trajectories": len(trajectories)}


def _rates(given: float | list[float], batches: int) -> list[float]:
    if not batches:
        raise ValueError("train_sft was given no trajectories")
    if isinstance(given, list) and len(given) != batches:
        raise ValueError(
            f"learning_rate has {len(given)} entries, but the trajectories make {batches} batches"
        )
    return given if isinstance(given, list) else [given] * batches


def _render(
    learner: Learner[Any], trajectory: Trajectory, config: TrainSFTConfig, index: int
) -> Demonstration:
    place = trajectory.metadata.get("source", f"trajectory {index}")
    conversations = [(trajectory.messages(), trajectory._tools())]
    conversations += [(history.messages(), history.tools) for history in trajectory.additional_histories]
    pairs = []
    try:
        for messages, tools in conversations:
            if messages:
                turn = Turn(
                    model="",
                    messages=chat.read_messages(messages),
                    tools=chat.read_tools(tools or []),
                    template_args=config.chat_template_kwargs,
                )
                found = _weighted(learner.service.pipeline.demonstrations(turn), messages)
                pairs += found[-1:] if config.assistant_turns == "last" else found
    except (TurnError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from error
    if not pairs:
        raise ValueError(f"{place}: there is no assistant message to learn from")
    if (longest := max(len(prompt) + len(target) for prompt, target in pairs)) > learner.context:
        raise ValueError(f"{place}: its {longest} tokens exceed the context of {learner.context}")
    return pairs


def _weighted(pairs: Demonstration, messages: Messages) -> Demonstration:
    """In OpenAI's fine-tuning format, a `weight` of 0 makes an assistant message context."""
    weights = [message.get("weight") for message in messages if message["role"] == "assistant"]
    if any(weight not in (None, 0, 1) for weight in weights):
        raise ValueError("a message's weight must be 0 or 1")
    greetings = len(weights) - len(pairs)  # what comes before the first prompt is never a target
    return [pair for pair, weight in zip(pairs, weights[greetings:], strict=True) if weight != 0]
