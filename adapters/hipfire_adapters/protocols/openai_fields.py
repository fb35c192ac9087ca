"""The request fields that mean the same in Chat Completions, Responses and Completions.

Each protocol's request inherits them from here, so that the protocols cannot drift apart.
"""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter
from typing_extensions import TypedDict

from hipfire_adapters.common.records import Caller, IncludedStop, NamedTool, Tool, Turn
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols.fields import (
    Array,
    FieldError,
    Integer,
    Json,
    JsonObject,
    RequestObject,
    only,
)
from hipfire_adapters.schemas.values import read_json

_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_JSON_OBJECT = TypeAdapter(JsonObject)


def _read_logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    biases = _JSON_OBJECT.validate_python(value, strict=True)
    if all(type(bias) in (int, float) for bias in biases.values()):
        with suppress(ValueError, OverflowError):
            return tuple(sorted((int(token), float(bias)) for token, bias in biases.items()))
    raise FieldError("maps token ids to numbers")


def read_token_ids(value: Any) -> tuple[int, ...]:
    """Checks an array of token ids."""
    if not (isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)):
        raise FieldError("holds something that is not a token id")
    return tuple(value)


class StreamOptions(RequestObject):
    """A request's `stream_options`."""

    include_usage: bool = False
    include_obfuscation: Annotated[bool, only(False)] = False


class SessionOptions(RequestObject):
    """A request's `hipfire` extension."""

    session: str | None = None
    fork: bool = False


def _read_schema(value: Any) -> Json:
    if isinstance(value, str):
        try:
            value = read_json(value, set())
        except ValueError:
            raise FieldError("is not JSON") from None
    return _JSON_OBJECT.validate_python(value, strict=True)


class StructuredOutputs(RequestObject):
    """vLLM's `structured_outputs`: one constraint on the whole answer."""

    json_schema: Annotated[Json | None, PlainValidator(_read_schema)] = Field(None, alias="json")
    json_object: Annotated[bool, only(True)] = False
    regex: str | None = None
    choice: Annotated[Array[str], Field(min_length=1)] | None = None

    def turn_fields(self) -> Json:
        """The constraint as a field of a turn. Raises TurnError unless there is exactly one."""
        if len(self.model_fields_set) != 1:
            message = "structured_outputs takes one of json, json_object, regex and choice."
            raise TurnError(message, param="structured_outputs")
        if self.choice:
            return {"response_regex": "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in self.choice)}
        if self.regex is not None:
            return {"response_regex": self.regex}
        return {"response_schema": {"type": "object"} if self.json_object else self.json_schema}


class SamplingBody(RequestObject):
    """The fields of all three protocols. The pipeline checks their ranges."""

    model: str
    seed: Integer | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Integer = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[tuple[tuple[int, float], ...], PlainValidator(_read_logit_bias)] = ()
    stop: Annotated[Array[str], BeforeValidator(_string_to_list)] = Field(default_factory=list)
    stop_token_ids: Annotated[Array[Any], AfterValidator(read_token_ids)] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    user: str | None = None  # a label for the provider's records, which asks nothing of the reply
    repetition_penalty: float = 1.0
    min_tokens: Integer = 0
    skip_special_tokens: bool = False
    spaces_between_special_tokens: Annotated[bool, only(False)] = False
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs | None = None

    def to_turn(self, caller: Caller, **fields: Any) -> Turn:
        """The turn that these fields ask for. `fields` are the rest of the turn's fields."""
        if self.structured_outputs:
            if fields.get("response_schema") is not None:
                message = "structured_outputs cannot be combined with another response format."
                raise TurnError(message, param="structured_outputs")
            fields |= self.structured_outputs.turn_fields()
        return Turn(
            model=self.model,
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM turns top_k off with -1.
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            min_tokens=self.min_tokens,
            skip_special_tokens=self.skip_special_tokens,
            logit_bias=self.logit_bias,
            stop=tuple(map(IncludedStop, self.stop) if self.include_stop_str_in_output else self.stop),
            stop_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=self.ignore_eos,
            caller=caller,
            **fields,
        )


class ConversationBody(SamplingBody):
    """The fields that Chat Completions and Responses share."""

    parallel_tool_calls: bool | None = None
    top_logprobs: Integer = 0
    thinking_token_budget: Integer | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    hipfire: SessionOptions = Field(default_factory=SessionOptions)
    return_token_ids: bool = True
    service_tier: Annotated[Any, only("auto", "default")] = "auto"
    prompt_cache_retention: Annotated[Any, only("in_memory", "in-memory")] = "in_memory"
    # Labels for the provider's records and routing, which ask nothing of the reply.
    metadata: JsonObject = Field(default_factory=dict)
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def to_turn(self, caller: Caller, **fields: Any) -> Turn:
        """The turn that these fields ask for. `fields` are the rest of the turn's fields."""
        return super().to_turn(
            caller,
            parallel_tool_calls=self.parallel_tool_calls,
            top_logprobs=self.top_logprobs,
            thinking_budget=self.thinking_token_budget,
            session=self.hipfire.session,
            fork=self.hipfire.fork,
            **fields,
        )


def with_reasoning_effort(template_args: Json, effort: str | None) -> Json:
    """Adds the template argument that a reasoning effort stands for. The two must not disagree."""
    if not effort:
        return template_args
    name, value = ("enable_thinking", False) if effort == "none" else ("reasoning_effort", effort)
    if template_args.get(name, value) != value:
        raise TurnError("reasoning_effort and chat_template_kwargs disagree.", param="reasoning_effort")
    return {name: value} | template_args


class FunctionDefinition(RequestObject):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        """The function as the pipeline takes it."""
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionChoice(RequestObject):
    """The function that `tool_choice` names. Some clients repeat its definition, but `tools` decides that."""

    name: str
    description: Any = None
    parameters: Any = None
    strict: Any = None

    def to_choice(self) -> NamedTool:
        """The choice as the pipeline takes it."""
        return NamedTool(self.name)


def tool_choice_mode(value: str) -> str:
    """Checks a `tool_choice` that is a string."""
    if value not in ("auto", "none", "required"):
        raise FieldError.unsupported(value)
    return value


class SchemalessFormat(RequestObject):
    """A response format that brings no schema: free text, or any JSON object."""

    type: Literal["text", "json_object"] = "text"

    @property
    def response_schema(self) -> Json | None:
        """The schema that the answer must fit, if any."""
        return {"type": "object"} if self.type == "json_object" else None


class ResponseSchema(RequestObject):
    """A response format's schema and its labels. The schema is enforced whatever `strict` says."""

    response_schema: JsonObject = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class RefusalPart(TypedDict):
    """A content part that holds an assistant's refusal, which is read as ordinary text."""

    type: Literal["refusal"]
    text: Annotated[str, Field(alias="refusal")]
