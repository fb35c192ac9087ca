"""LangChain and LangGraph agents as rollouts. LangChain drops tokens, so the server records the turns."""

import copy
import functools
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from art_hipfire.rollouts.captured_turns import CapturedTurn
from art_hipfire.rollouts.model import Model
from art_hipfire.rollouts.trajectories import History, Trajectory

if TYPE_CHECKING:
    from langchain_openai import ChatOpenAI

__all__ = ["init_chat_model", "wrap_rollout"]

P = ParamSpec("P")
T = TypeVar("T", bound=Trajectory)

_CONNECTION = {"base_url", "api_key", "openai_api_base", "openai_api_key", "http_client", "http_async_client"}
_CONFIGURABLE = {"configurable_fields", "config_prefix"}
_PROVIDERS = (None, "openai", "openai-compatible", "openai_compatible")
_policy: ContextVar[Model[Any] | None] = ContextVar("art_hipfire_langgraph", default=None)


def wrap_rollout(model: Model[Any], fn: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Wrap `fn` so that `init_chat_model` gives `model`, and its trajectory gets every sampled turn."""

    @functools.wraps(fn)
    async def rollout(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _policy.set(model)
        try:
            with Trajectory() as captured:
                trajectory = await fn(*args, **kwargs)
        finally:
            _policy.reset(token)
        if not isinstance(trajectory, Trajectory):
            raise TypeError(f"a rollout must return a Trajectory, not {type(trajectory).__name__}")
        if captured.turn_rewards and trajectory is not captured:  # given through `current_trajectory()`
            if trajectory._references():
                raise ValueError(
                    "a rollout with choices must call reward_turn on the trajectory that it returns"
                )
            pairs = zip_longest(trajectory.turn_rewards, captured.turn_rewards, fillvalue=0.0)
            trajectory.turn_rewards = [own + given for own, given in pairs]
        if trajectory._references():  # The trajectory's own choices say what to train on.
            seen = {turn.observation.id: turn.observation for turn in captured._captured}
            trajectory._resolve(lambda _, name: seen.get(name))
        elif captured._captured:
            main, *others = _conversations(captured._captured)
            trajectory.messages_and_choices = main.messages_and_choices
            trajectory.tools = main.tools
            trajectory.additional_histories = [*trajectory.additional_histories, *others]
            trajectory._captured = captured._captured
        return trajectory

    return rollout


def init_chat_model(
    model: str | None = None,
    *,
    model_provider: str | None = None,
    invoke_timeout: float | None = None,
    **options: Any,
) -> "ChatOpenAI":
    """Return a `ChatOpenAI` on the model of the enclosing `wrap_rollout`, for `ainvoke` and `astream`.

    `model` may pin a step, as `name@3`. `options` go to `ChatOpenAI`; `invoke_timeout` is its `timeout`.
    """
    policy = _policy.get()
    if policy is None:
        raise RuntimeError("init_chat_model() belongs inside a rollout that wrap_rollout(model, fn) runs")
    if not isinstance(model, str | None):
        raise TypeError("init_chat_model() takes a name; another provider's chat model needs no wrapping")
    refused = sorted(key for key in _CONNECTION | _CONFIGURABLE if options.pop(key, None) is not None)
    if refused:
        raise TypeError(f"init_chat_model() gives the rollout's model, so cannot honour {', '.join(refused)}")
    try:
        from langchain_openai import ChatOpenAI
    except ImportError as error:
        raise ImportError("init_chat_model() needs the extra art-hipfire[langgraph]") from error
    name = policy.inference_model_name or policy.name
    if model and model.partition("@")[0] == name:
        name = model
    elif model not in (None, policy.name) or model_provider not in _PROVIDERS:
        warnings.warn(f"init_chat_model() gives {name}, not {model or model_provider}", stacklevel=2)
    client = policy.openai_client()
    options.setdefault("timeout", invoke_timeout)
    limits = {key: options.pop(key) for key in ("timeout", "max_retries") if options.get(key) is not None}
    client = client.with_options(**limits) if limits else client
    return ChatOpenAI(
        model=name,
        api_key=_no_key,
        base_url=str(client.base_url),
        root_async_client=client,
        async_client=client.chat.completions,
        **options,
    )


async def _no_key() -> str:
    """Stand in for the key, which the client has. With an async key, LangChain builds no blocking client."""
    return "unused"


def _conversations(turns: Sequence[CapturedTurn]) -> list[History]:
    """Sort the turns into conversations, in the order in which those began."""
    ends: list[CapturedTurn] = []  # the latest turn of each conversation
    for turn in turns:
        for index, end in enumerate(ends):
            if _continues(turn, end):
                ends[index] = turn
                break
        else:
            ends.append(turn)
    return [_history(end) for end in ends]


def _continues(later: CapturedTurn, earlier: CapturedTurn) -> bool:
    # Only text and call ids are compared, since LangChain drops reasoning and writes arguments anew.
    return later.length > earlier.length and all(
        (one.role, one.content, [call.id for call in one.calls])
        == (other.role, other.content, [call.id for call in other.calls])
        for one, other in zip(earlier.messages, later.messages, strict=False)
    )


def _history(turn: CapturedTurn) -> History:
    alone = Trajectory()
    alone._captured = [turn]
    # The server shares a schema among all requests that send it, and the script may edit these.
    return History(messages_and_choices=alone.messages(), tools=copy.deepcopy(alone._tools()))
