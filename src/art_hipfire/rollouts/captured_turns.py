"""Captured turns, in memory that grows with the conversation and not with its square."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import SchemaSerializer, core_schema

from hipfire_adapters.common.records import Message, Tool, Turn
from hipfire_adapters.history.linked_prompt import LinkedPrompt
from hipfire_adapters.history.observation import Observation

_PROMPT_FIELD = "prompt_token_ids"
_RECENT_TURNS = 8  # An episode may alternate between this many conversations and still share memory.


@dataclass(frozen=True, slots=True)
class CapturedTurn:
    """A sampled turn, and the request that it answered."""

    observation: Observation
    tools: tuple[Tool, ...]
    conversation: list[Message]  # shared with the later turns of the conversation, which append to it
    length: int  # how much of `conversation` was in the request
    prefill: Message | None = None  # the start of the reply, if the request gave it

    @property
    def messages(self) -> list[Message]:
        """The request's messages, and then the reply."""
        return [*self.conversation[: self.length], self.observation.message.after(self.prefill)]


class Transcript:
    """Builds one rollout's captured turns, each of which shares what it repeats of the earlier ones."""

    def __init__(self) -> None:
        self._recent: list[CapturedTurn] = []
        self._messages: dict[Message, Message] = {}
        self._last_prompt: tuple[int, ...] = ()

    def add(self, request: Turn, observation: Observation) -> CapturedTurn:
        """Return the captured turn for a request and its sampled reply."""
        tools = next(
            (earlier.tools for earlier in self._recent if earlier.tools == request.tools), request.tools
        )
        observation = self._linked(observation)
        turn = CapturedTurn(
            observation, tools, self._conversation(request), len(request.messages), request.prefill
        )
        self._recent = [*self._recent[1 - _RECENT_TURNS :], turn]
        return turn

    def _linked(self, observation: Observation) -> Observation:
        """Return an equal observation that shares its prompt. Most prompts just extend the last one."""
        last = self._last_prompt
        prompt = self._last_prompt = observation.prompt_ids
        if not last or prompt[: len(last)] != last:
            return observation.sharing_prompt([earlier.observation for earlier in self._recent])
        base = self._recent[-1].observation.linked_prompt
        return replace(observation, prompt_ids=LinkedPrompt(base, len(last), prompt[len(last) :]))

    def _conversation(self, request: Turn) -> list[Message]:
        """Return a recent turn's message list, extended by this request, or else a new list."""
        messages = list(request.messages)
        conversations = (earlier.conversation for earlier in reversed(self._recent))
        conversation = next(
            (old for old in conversations if old[: len(messages)] == messages[: len(old)]), []
        )
        conversation += [self._messages.setdefault(new, new) for new in messages[len(conversation) :]]
        return conversation


def shares_prompt(choice: Any) -> bool:
    """Whether this is a choice of the OpenAI SDK for which `share_prompt` has done its work."""
    return type(getattr(choice, "__pydantic_extra__", None)) is _ChoiceExtras


def share_prompt(choice: Any, observation: Observation) -> None:
    """Drop a choice's own copy of `prompt_token_ids`. Reading them then builds a list from `observation`."""
    # The OpenAI SDK keeps unknown fields in the first of these, and LiteLLM in the second.
    for attribute in ("__pydantic_extra__", "provider_specific_fields"):
        fields = getattr(choice, attribute, None)
        if type(fields) is dict and len(fields.get(_PROMPT_FIELD) or ()) == observation.prompt_length:
            setattr(choice, attribute, _ChoiceExtras({**fields, _PROMPT_FIELD: _SharedPrompt(observation)}))


class _SharedPrompt:
    """Stands in for a list of prompt ids, where pydantic reads a choice's fields directly."""

    # pydantic looks for this attribute on a value of a type that it does not know.
    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(serialization=core_schema.plain_serializer_function_ser_schema(list))
    )

    def __init__(self, observation: Observation) -> None:
        self._observation = observation

    def __iter__(self) -> Iterator[int]:
        return iter(self._observation.prompt_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | _SharedPrompt) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class _ChoiceExtras(dict[str, Any]):
    """A choice's extra fields, which give a plain list in place of a `_SharedPrompt`."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return list(value) if isinstance(value, _SharedPrompt) else value

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(fields)` and `**fields` read through `__getitem__`."""
        return super().__iter__()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle shares the prompt as well."""
        return _ChoiceExtras, (dict(super().items()),)
