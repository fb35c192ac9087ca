"""What a client asks for, in no wire format. Every protocol translates its requests to these records."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class ToolCall:
    """An assistant's call of a function."""

    id: str
    name: str
    arguments: str  # JSON text, though a client's history may hold any text


@dataclass(frozen=True, slots=True)
class Message:
    """One message. An assistant turn is one message, with its reasoning, text and calls together."""

    role: Literal["system", "user", "assistant", "tool"]  # a developer message is a system message
    content: str = ""
    reasoning: str = ""  # empty means absent
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None  # that call's function, if the client named it

    def after(self, prefill: "Message | None") -> "Message":
        """The whole message, of which this is the part that was sampled after `prefill`."""
        if prefill is None:
            return self
        return replace(
            self, content=prefill.content + self.content, reasoning=prefill.reasoning + self.reasoning
        )


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    strict: bool | None = None  # None if the client left it out, since a template renders True and False


@dataclass(frozen=True, slots=True)
class NamedTool:
    """A tool choice that demands a call of one function."""

    name: str


@dataclass(frozen=True, slots=True)
class AllowedTools:
    """A tool choice among some of the tools. The prompt still lists them all, so it stays in the cache."""

    names: tuple[str, ...]
    required: bool  # whether the model must call one


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


class IncludedStop(str):
    """A stop string that stays in the reply, as the end of its text."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Caller:
    """What the transport knows about a request, apart from its body."""

    tenant: str = ""
    session: str | None = None  # from the rollout that sends the request, or from the URL
    retry: bool = False  # x-stainless-retry-count is above 0
    ticket: str | None = None  # from a router: unique to a request, and the same if it must be sent again


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One request. The pipeline checks ranges and combinations, so a protocol checks only types."""

    model: str
    messages: tuple[Message, ...]  # the whole visible conversation, even if `parent` is set
    prefill: Message | None = None  # the start of the reply; the observation's message is what follows it
    tools: tuple[Tool, ...] = ()
    dropped_tools: tuple[str, ...] = ()  # the types of the hosted tools that were asked for and left out
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None  # None acts as True, but observations record which was sent
    response_schema: Mapping[str, Any] | None = None  # structured output; {"type": "object"} is JSON mode
    response_regex: str | None = None  # structured output that is no JSON: the whole answer matches this
    template_args: Mapping[str, Any] = field(default_factory=dict)  # chat_template_kwargs
    thinking_budget: int | None = None  # how many tokens may be sampled before the reasoning is closed

    n: int = 1
    max_tokens: int | None = None  # clamped to the room left in the context, which is also the default
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()  # tokens that end the sample, beside the model's own end tokens
    ignore_eos: bool = False  # whether the sample goes on past the model's own end tokens
    skip_special_tokens: bool = False  # whether the reply's text leaves them out
    seed: int | None = None
    top_logprobs: int = 0

    caller: Caller = Caller()
    session: str | None = None  # named in the body; must agree with the caller's
    fork: bool = False  # whether this may branch off from a turn that was already continued
    parent: str | None = None  # the observation that this turn continues; a second such turn is a fork
    streamed: bool = False  # if so, `Started` is delayed until the sampler has had time to refuse

    @property
    def needs_tokens_early(self) -> bool:
        """Whether a client or a stop string waits for tokens before the sample has ended."""
        return self.streamed or bool(self.stop)
