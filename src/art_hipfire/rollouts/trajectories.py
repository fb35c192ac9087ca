"""What a rollout returns: a conversation, the turns that the model sampled in it, and a reward."""

import inspect
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self, overload

from openai.types.chat import ChatCompletionMessage
from openai.types.chat.chat_completion import Choice
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_serializer, field_validator

from art_hipfire.common.numbers import finite_number, without_arrays
from art_hipfire.rollouts import capture, helper_tasks
from art_hipfire.rollouts.branches import Branch, find_branches
from art_hipfire.rollouts.captured_turns import CapturedTurn, share_prompt, shares_prompt
from art_hipfire.rollouts.shared_clients import check_silent
from art_hipfire.runs.tasks import opening_messages
from hipfire_adapters.common.records import Tool
from hipfire_adapters.history.observation import Observation

Messages = list[Any]  # OpenAI's chat messages, as dicts
MessagesAndChoices = list[Any]  # the same, with a `Choice` for each turn to train on
Tools = list[Any]
Advantage = float | list[float | list[float]]  # for a trajectory, for each turn, or for each token
Lookup = Callable[[str, str], Observation | None]  # from a session and an observation's id


class RolloutTiming(NamedTuple):
    """When a rollout began and ended, if that is known, and how many tokens it sampled."""

    last_turn: str  # its id, which tells rollouts apart
    period: tuple[float, float] | None
    tokens: int


class History(BaseModel):
    """One conversation. Its dicts are context, and its `Choice` objects are trained on."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    messages_and_choices: MessagesAndChoices = Field(default_factory=list)
    tools: Tools | None = None
    turn_rewards: list[float] = Field(default_factory=list)  # from the first turn on; later turns have 0

    @field_validator("messages_and_choices")
    @classmethod
    def _revive_choices(cls, items: list[Any]) -> list[Any]:
        """Turn a choice that went through JSON back into a `Choice`."""
        return [
            Choice.construct(**item)
            if isinstance(item, dict) and {"message", "finish_reason"} <= item.keys()
            else item
            for item in items
        ]

    @field_serializer(
        "turn_rewards",
        "reward",
        "advantage",
        "metrics",
        "metadata",
        mode="wrap",
        when_used="json",
        check_fields=False,
    )
    def _dump_numbers(self, value: Any, dump: Callable[[Any], Any]) -> Any:
        """Assignment converts nothing, so these fields may hold NumPy's or torch's values."""
        return dump(without_arrays(value))

    def messages(self) -> Messages:
        """Return the conversation as a request takes it."""
        rollout = capture.current().rollout
        if rollout:  # A rollout calls this on each turn, so sharing here keeps its memory low as it runs.
            self._share_prompts(rollout.observations)
        return [item if type(item) is dict else _as_message(item) for item in self.messages_and_choices]

    def reward_turn(self, reward: float) -> None:
        """Add a reward to the latest turn: the last `Choice` here, or without any, the last captured turn."""
        count = self._turn_count()
        if not count:
            raise RuntimeError(
                "there is no turn to reward: first append a Choice to messages_and_choices, "
                "or sample inside `with art.Trajectory() as trajectory`"
            )
        # The list is a new one, since a copy of this history shares the old one.
        self.turn_rewards = [*self.turn_rewards, *[0.0] * (count - len(self.turn_rewards))]
        self.turn_rewards[count - 1] += reward

    def _turn_count(self) -> int:
        """Return how many turns `turn_rewards` may have a reward for."""
        return sum(map(_is_choice, self.messages_and_choices))

    def _share_prompts(self, observations: Mapping[str, Observation | None]) -> None:
        """Drop each choice's own copy of its prompt, with which an episode would grow quadratically."""
        for choice in self.messages_and_choices:
            if type(choice) is dict or shares_prompt(choice) or not _is_choice(choice):
                continue
            observation = observations.get(_hipfire_extension(choice).get("observation", ""))
            if observation:
                share_prompt(choice, observation)


class Trajectory(History):
    """An episode. As a context manager, it captures the turns that are sampled inside the block."""

    additional_histories: list[History] = Field(default_factory=list)
    reward: float = 0.0
    advantage: Advantage | None = None  # trained on as it is, in place of any comparison of rewards
    teacher_context: str | None = None  # a hint or feedback, which only the teacher of a distillation reads
    metrics: dict[str, float | int | bool] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    logs: list[str] = Field(default_factory=list)
    scenario: Any = Field(None, exclude=True)  # for the script's own use: neither stored nor judged
    start_time: datetime = Field(default_factory=lambda: datetime.now(UTC), exclude=True)

    _captured: list[CapturedTurn] = PrivateAttr(default_factory=list)
    _entered: bool = PrivateAttr(False)  # whether it has captured as a context manager
    _pruned: bool = PrivateAttr(False)  # whether `keep_branches` has dropped a turn
    # Its choices' turns, by id. None stands for one that was looked up and not found.
    _chosen: dict[str, Observation | None] = PrivateAttr(default_factory=dict)
    _advantage: float | None = PrivateAttr(None)  # the tokens' mean as last trained on, for the stored run
    _turn_advantages: list[float | list[float]] | None = PrivateAttr(None)  # the same in full, if they differ
    _skipped: str | None = PrivateAttr(None)  # why the last training step left it out
    _period: tuple[float, float] | None = PrivateAttr(None)  # when its rollout began and ended
    # Rollouts that dynamic sampling or a pipeline discarded. They are part of what this one's step cost.
    _discarded: frozenset[RolloutTiming] = PrivateAttr(frozenset())

    def __enter__(self) -> Self:
        helper_tasks.watch()
        self._entered = True
        stack = ExitStack()
        rollout = capture.current().rollout
        if rollout is None or rollout.closed or not rollout.single:
            rollout = stack.enter_context(capture.open_rollout(sink=self._captured))
        stack.enter_context(
            capture.block(capture.CaptureBlock(rollout, self, (self._captured,), stack.close))
        )
        stack.callback(self._keep_observations, rollout)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        context = capture.current()
        if context.trajectory is not self:
            raise RuntimeError("a trajectory's block must end in the task, and the order, in which it began")
        context.leave()
        self.finish()
        assert context.rollout
        if error:
            context.rollout.tag_error(error)
        elif not self._references():
            context.rollout.check_captured()
            if context.rollout.closed:  # Otherwise the gather checks, once the whole rollout has ended.
                check_silent(context.rollout)
        elif context.rollout.closed:
            context.rollout.kept_choices = True

    def __str__(self) -> str:
        return f"Trajectory(reward={self.reward}, metrics={self.metrics}, metadata={self.metadata})"

    def messages(self) -> Messages:
        """Return the conversation as a request takes it. For captured turns, that is the last turn's."""
        if self.messages_and_choices or not self._captured:
            return super().messages()
        # This import is late so that `import art_hipfire` does not load the server's pipeline.
        from hipfire_adapters.protocols.chat import write_message

        return [write_message(message) for message in self._final_turn().messages]

    def sampled_turns(self) -> list[Observation]:
        """List the record of each turn that a backend sampled, with its `ids`, `logprobs` and `message`."""
        if rollout := capture.current().rollout:
            self._keep_observations(rollout)
        if any(name and name not in self._chosen for _, name in self._references()):
            raise RuntimeError(
                "the records of choices that were sampled outside any gather are not known before "
                "training: gather the rollout, or sample inside `with art.Trajectory() as trajectory`"
            )
        return self._recorded_turns()

    def branches(self) -> list[Branch]:
        """List the conversations among the captured turns, such as a sub-agent's or a side request."""
        if self._references() or not (self._entered or self._captured):
            raise RuntimeError(
                "only captured turns have branches: sample inside `with art.Trajectory() as trajectory`, "
                "and append no Choice"
            )
        return find_branches(self._captured)

    def keep_branches(self, branches: Iterable[Branch]) -> None:
        """Drop every captured turn that is in none of these branches, with its turn reward."""
        kept = {turn.id for branch in branches for turn in branch.turns}
        if not kept <= {turn.id for branch in self.branches() for turn in branch.turns}:
            raise ValueError("these branches are another trajectory's, or were dropped before")
        dropped = {id(turn) for turn in self._captured if turn.observation.id not in kept}
        self._forget_turn_rewards(dropped)
        self._captured[:] = [turn for turn in self._captured if id(turn) not in dropped]
        self._pruned |= bool(dropped)
        self.metrics["dropped_turns"] = self.metrics.get("dropped_turns", 0) + len(dropped)

    def log(self, message: str) -> None:
        """Add a line to the logs, which are stored with the trajectory."""
        self.logs.append(message)

    def finish(self) -> Self:
        """Record the seconds since the start as the metric `duration`."""
        self.metrics["duration"] = (datetime.now(UTC) - self.start_time).total_seconds()
        return self

    @asynccontextmanager
    async def track_duration(self, metric_name: str) -> AsyncGenerator[None]:
        """Add the block's seconds to the metric `{metric_name}_duration`."""
        key = f"{metric_name}_duration"
        start = time.monotonic()
        try:
            yield
        finally:
            self.metrics[key] = self.metrics.get(key, 0.0) + time.monotonic() - start

    def _opening(self) -> Sequence[Any]:
        """Return the messages before the first sampled turn, which identify the task."""
        for index, item in enumerate(self.messages_and_choices):
            if _is_choice(item):
                return list(map(_as_message, self.messages_and_choices[:index]))
        if self.messages_and_choices or not self._captured:
            return opening_messages(self.messages(), len(self._captured))
        from hipfire_adapters.protocols.chat import write_message

        # An agent's side request, such as one for a title, may or may not end first. It has no tools.
        first = next((turn for turn in self._captured if turn.tools), self._captured[0])
        return [write_message(message) for message in first.messages[:-1]]

    def _final_turn(self) -> CapturedTurn:
        """Return the captured turn whose conversation stands for the trajectory."""
        return self._captured[-1]

    def _side_conversations(self) -> list[Messages]:
        """Return what a judge must see besides `messages()`."""
        return [history.messages() for history in self.additional_histories]

    def _tools(self) -> Tools | None:
        """Return the tools that were given, or for captured turns, those of the last request."""
        if self.tools is not None or self.messages_and_choices or not self._captured:
            return self.tools
        return [_as_tool_param(tool) for tool in self._final_turn().tools] or None

    def _turn_count(self) -> int:
        return super()._turn_count() if self._references() else len(self._captured)

    def _recorded_turns(self) -> list[Observation]:
        """The package calls this and not `sampled_turns`, which a subclass's field may hide."""
        return [turn for turn in self._turns() if turn]

    def _total_reward(self) -> float | None:
        """Return the sum of the final reward and the turns' rewards, or None if one is not finite."""
        try:
            by_turn = [x for history in (self, *self.additional_histories) for x in history.turn_rewards]
        except TypeError:
            return None
        rewards = [finite_number(reward) for reward in (self.reward, *by_turn)]
        return None if None in rewards else finite_number(sum(filter(None, rewards), 0.0))

    def _rewards_by_turn(self) -> list[float]:
        """List the reward of each recorded turn. An unrecorded choice's reward goes to the turn before it."""
        references = self._references()
        given = [
            reward
            for history in (self, *self.additional_histories)
            for reward in [
                *history.turn_rewards,
                *[0.0] * (history._turn_count() - len(history.turn_rewards)),
            ]
        ]
        turns = self._recorded_turns()
        index_of = {turn.id: index for index, turn in enumerate(turns)}
        rewards = [0.0] * len(turns)
        index = None
        for name, reward in zip([name for _, name in references] or index_of, given, strict=False):
            index = index_of.get(name, index)
            if index is not None:
                rewards[index] += math.nan if finite_number(reward) is None else float(reward)
        return rewards

    def _forget_turn_rewards(self, dropped: Container[int]) -> None:
        """Drop the rewards of the captured turns with these `id`s, before the turns themselves go."""
        if not self._references():
            pairs = zip(self.turn_rewards, self._captured, strict=False)
            self.turn_rewards = [reward for reward, turn in pairs if id(turn) not in dropped]

    def _references(self) -> list[tuple[str, str]]:
        """List the session and observation id of each choice. Both are empty for another server's."""
        extensions = [
            _hipfire_extension(item)
            for history in (self, *self.additional_histories)
            for item in history.messages_and_choices
            if _is_choice(item)
        ]
        return [(extension.get("session", ""), extension.get("observation", "")) for extension in extensions]

    def _resolve(self, lookup: Lookup) -> None:
        """Look up and keep the observation of each choice that has none yet."""
        for session, name in self._references():
            if name and not self._chosen.get(name):
                self._chosen[name] = lookup(session, name)
        for history in (self, *self.additional_histories):
            history._share_prompts(self._chosen)

    def _keep_observations(self, rollout: capture.Rollout) -> None:
        """Keep the choices' observations when the rollout ends, since the server then forgets them."""
        self._resolve(lambda _, name: rollout.observations.get(name))
        started = rollout.clock.started
        period = getattr(self, "_period", None)  # An earlier release's pickle has none.
        # The innermost rollout counts, and not the group around it or a later gather.
        is_innermost = period is None or period[0] == started
        if is_innermost and any(turn.id in rollout.observations for turn in self._recorded_turns()):
            self._period = (started, time.monotonic())

    def _turns(self) -> list[Observation | None]:
        """List each choice's observation, or None if it has none. Without choices, list captured turns."""
        captured = {turn.observation.id: turn.observation for turn in self._captured}
        references = self._references()
        if references:
            return [self._chosen.get(name) or captured.get(name) for _, name in dict.fromkeys(references)]
        return [turn.observation for turn in self._captured]


async def trajectory(coroutine: Awaitable[object]) -> Trajectory:
    """Run a coroutine, and return a trajectory of the turns that it sampled."""
    if not inspect.iscoroutine(coroutine):
        raise TypeError("trajectory() takes a coroutine: a task has already started outside the capture")
    with Trajectory() as captured:
        await coroutine
    return captured


@overload
def current_trajectory(*, require: Literal[True]) -> Trajectory: ...
@overload
def current_trajectory(*, require: bool = False) -> Trajectory | None: ...
def current_trajectory(*, require: bool = False) -> Trajectory | None:
    """Return the trajectory of the innermost `with Trajectory()` or `trajectory(...)`."""
    innermost = capture.current().trajectory
    if innermost is None and require:
        raise RuntimeError("no trajectory is being captured here")
    return innermost


def _is_choice(item: object) -> bool:
    # The check is by attributes, since LiteLLM and the SDK's stream helper have classes of their own.
    return hasattr(item, "message") and hasattr(item, "finish_reason")


def _hipfire_extension(choice: object) -> dict[str, Any]:
    # LiteLLM moves the fields that it does not know to `provider_specific_fields`.
    moved = getattr(choice, "provider_specific_fields", None) or {}
    return getattr(choice, "hipfire", None) or moved.get("hipfire") or {}


def _as_message(item: Any) -> Any:
    message = item.message if _is_choice(item) else item
    if not isinstance(message, BaseModel):
        return message
    # A rollout converts all of its replies at every turn, and dumping a whole one is slow.
    if type(message) is ChatCompletionMessage and not message.tool_calls:
        fields = vars(message) | (message.__pydantic_extra__ or {})
    else:
        fields = message.model_dump(exclude_none=True, warnings=False)
    kept = ("role", "content", "reasoning_content", "reasoning", "refusal", "tool_calls")
    return {"content": ""} | {key: fields[key] for key in kept if fields.get(key)}


def _as_tool_param(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value}}
