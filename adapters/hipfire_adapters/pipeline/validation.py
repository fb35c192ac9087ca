"""Checks a turn against the limits, the template and the sampler, and normalizes its messages."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

from hipfire_adapters.common.records import AllowedTools, Message, NamedTool, Turn
from hipfire_adapters.dialects.codec import require_text
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.renderer import Frame
from hipfire_adapters.errors import TurnError
from hipfire_adapters.sampling import Capabilities, SamplingParams
from hipfire_adapters.schemas import schema
from hipfire_adapters.schemas.values import measure, write_json
from hipfire_adapters.settings import Settings

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_SESSION_ID = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,256}")
_BOOLEAN_TEMPLATE_ARGS = ("enable_thinking", "preserve_thinking")
_MAX_STOP_LENGTH = 1024
_MAX_STOP_IDS = 256
_MAX_REGEX_LENGTH = 65_536
_PENALTIES_OFF = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": (),
    "min_tokens": 0,
}
_MAX_CACHED_SCHEMA_CHARACTERS = 131_072  # Larger schemas are checked anew on every turn.


def validate(
    turn: Turn, dialect: Dialect, capabilities: Capabilities, settings: Settings
) -> tuple[Turn, Frame]:
    """Returns the normalized turn, and the frame that renders it. Raises TurnError."""
    check_sampling(turn, capabilities, settings)
    _check_sizes(turn, settings)
    _check_tools(turn, dialect)
    try:
        frame = Frame.of(turn.tools, turn.template_args)
        response_json = json.dumps(turn.response_schema)
    except TypeError as error:
        raise TurnError(f"Schemas and template arguments must be JSON: {error}", param="tools") from None
    except RecursionError:
        raise _too_complex(settings) from None
    # A conversation sends the same schemas with every turn, so the check is cached.
    if len(frame.tools) + len(frame.args) + len(response_json) < _MAX_CACHED_SCHEMA_CHARACTERS:
        _check_schemas_cached(frame, response_json, settings)
    else:
        _check_schemas(frame, response_json, settings)
    _check_template_args(turn.template_args, dialect, frame)
    return replace(turn, messages=_normalize(turn.messages), session=_session(turn)), frame


def _require(condition: object, param: str, message: str, code: str = "invalid_request") -> None:
    if not condition:
        raise TurnError(message, code=code, param=param)


def check_sampling(turn: Turn, capabilities: Capabilities, settings: Settings) -> None:
    """Raises TurnError for a sampling field that is out of range, or that the sampler cannot honour."""
    ranges = {
        "n": (1, settings.max_choices),
        "temperature": (0, 100),
        "top_p": (0, 1),
        "top_k": (0, 2**31 - 1),
        "min_p": (0, 1),
        "presence_penalty": (-2, 2),
        "frequency_penalty": (-2, 2),
        "repetition_penalty": (0.01, 100),
        "min_tokens": (0, 2**31 - 1 if turn.max_tokens is None else max(turn.max_tokens, 0)),
        "top_logprobs": (0, capabilities.top_logprobs),
    }
    for name, (low, high) in ranges.items():
        _require(low <= getattr(turn, name) <= high, name, f"{name} must be from {low} to {high}.")
    _require(turn.top_p > 0, "top_p", "top_p must be above 0.")
    _require(
        turn.max_tokens is None or turn.max_tokens > 0, "max_tokens", "The token limit must be at least 1."
    )
    biases_valid = all(0 <= token < 2**31 and -100 <= bias <= 100 for token, bias in turn.logit_bias)
    _require(biases_valid, "logit_bias", "logit_bias maps token ids to numbers from -100 to 100.")
    for name, off in _PENALTIES_OFF.items():
        honoured = capabilities.penalties or getattr(turn, name) == off
        _require(honoured, name, f"This sampler has no {name}.", "unsupported")
    problem = "min_tokens cannot be combined with stop strings, which could end the reply before it."
    _require(not (turn.min_tokens and turn.stop), "min_tokens", problem, "unsupported")
    _require(
        (turn.thinking_budget or 0) >= 0, "thinking_token_budget", "A thinking budget cannot be negative."
    )
    regex = turn.response_regex or ""
    problem = f"A regular expression, or all choices, may have {_MAX_REGEX_LENGTH} characters."
    _require(len(regex) <= _MAX_REGEX_LENGTH, "structured_outputs", problem, "limit_exceeded")
    _require(len(turn.stop) <= settings.max_stops, "stop", f"At most {settings.max_stops} stop strings.")
    lengths_valid = all(0 < len(stop) <= _MAX_STOP_LENGTH for stop in turn.stop)
    _require(lengths_valid, "stop", f"A stop string has from 1 to {_MAX_STOP_LENGTH} characters.")
    too_many = f"At most {_MAX_STOP_IDS} stop tokens."
    _require(len(turn.stop_ids) <= _MAX_STOP_IDS, "stop_token_ids", too_many, "limit_exceeded")
    require_text(turn.model + "".join(turn.stop) + regex)


def sampling_params(turn: Turn, room: int, end_ids: tuple[int, ...], grammar: str | None) -> SamplingParams:
    """The turn's sampling parameters, without the seed. `room` is what the prompt leaves of the context."""
    if grammar:
        endings = {
            "ignore_eos": turn.ignore_eos,
            "stop_token_ids": turn.stop_ids,
            "min_tokens": turn.min_tokens,
        }
        for name, value in endings.items():
            problem = f"{name} cannot be combined with a grammar: constrained output or a thinking budget."
            _require(not value, name, problem, "unsupported")
    stop_ids = turn.stop_ids if turn.ignore_eos else (*end_ids, *turn.stop_ids)
    return SamplingParams(
        max_tokens=min(turn.max_tokens or room, room),
        temperature=float(turn.temperature),
        top_k=turn.top_k,
        top_p=float(turn.top_p),
        min_p=float(turn.min_p),
        presence_penalty=float(turn.presence_penalty),
        frequency_penalty=float(turn.frequency_penalty),
        logit_bias=turn.logit_bias,
        repetition_penalty=float(turn.repetition_penalty),
        min_tokens=turn.min_tokens if stop_ids else 0,
        stop_ids=stop_ids,
        grammar=grammar,
        top_logprobs=turn.top_logprobs,
    )


def check_response_schema(turn: Turn, settings: Settings) -> None:
    """Raises TurnError for an invalid or oversized response schema, in a turn that is not validated whole."""
    try:
        _check_schemas(Frame(), json.dumps(turn.response_schema), settings)
    except RecursionError:
        raise _too_complex(settings) from None


def _check_sizes(turn: Turn, settings: Settings) -> None:
    _require(turn.messages, "messages", "There must be at least one message.")
    for name, limit in (("messages", settings.max_messages), ("tools", settings.max_tools)):
        _require(len(getattr(turn, name)) <= limit, name, f"At most {limit} {name}.", "limit_exceeded")


def _too_complex(settings: Settings) -> TurnError:
    limits = f"may nest {settings.max_depth} deep and hold {settings.max_nodes} values in all"
    return TurnError(f"Schemas and template arguments {limits}.", code="limit_exceeded", param="tools")


def _uses_tools(turn: Turn) -> bool:
    return bool(turn.tools) or any(message.calls or message.role == "tool" for message in turn.messages)


def _check_tools(turn: Turn, dialect: Dialect) -> None:
    if not dialect.has_tools and _uses_tools(turn):
        raise TurnError(
            "Tools are not supported with this model's chat template. They are with templates that write "
            "calls as Qwen, Llama 3.1, gpt-oss or Gemma 4 do, and with ChatML templates that have no tools.",
            code="unsupported_tools",
            param="tools",
        )
    names: set[str] = set()
    for tool in turn.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            problem = f"The tool name {tool.name[:200]!r} is not 1 to 128 letters, digits or any of _-.:/"
            raise TurnError(problem, param="tools")
        _require(tool.name not in names, "tools", f"Two tools are named {tool.name!r}.")
        names.add(tool.name)
    choice = turn.tool_choice
    if isinstance(choice, NamedTool):
        choice = AllowedTools((choice.name,), required=True)
    if isinstance(choice, AllowedTools):
        for name in choice.names:
            _require(name in names, "tool_choice", f"tool_choice names {name!r}, which is not in tools.")
        names = set(choice.names)
        choice = "required" if choice.required else "auto"
    _require(names or choice != "required", "tool_choice", 'tool_choice "required" needs at least one tool.')


def _check_schemas(frame: Frame, response_json: str, settings: Settings) -> None:
    try:
        tools = {function["name"]: function.get("parameters", {}) for function in json.loads(frame.tools)}
        response_schema = json.loads(response_json)
        depth, nodes = measure([json.loads(frame.args), response_schema, *tools.values()])
    except RecursionError:
        raise _too_complex(settings) from None
    if depth - 1 > settings.max_depth or nodes > settings.max_nodes:
        raise _too_complex(settings)
    steps = (
        0 if response_schema is None else _check_schema(response_schema, "the response", "response_format")
    )
    for name, parameters in tools.items():
        steps += _check_schema(parameters, repr(name), "tools")
        if steps > schema.MAX_STEPS:
            raise TurnError(
                "The schemas have too many alternatives in all.", code="limit_exceeded", param="tools"
            )
        _require("object" in parameters.get("type", "object"), "tools", f"{name!r} must take an object.")


_check_schemas_cached = lru_cache(maxsize=256)(_check_schemas)


def _check_schema(value: Mapping[str, Any], name: str, param: str) -> int:
    """Returns the number of steps that reading the schema took."""
    try:
        write_json(value).encode()  # This raises ValueError for a lone surrogate.
        return schema.check(value)
    except schema.TooComplexError as error:
        raise TurnError(
            f"The schema of {name} is too complex: {error}", code="limit_exceeded", param=param
        ) from None
    except ValueError as error:
        raise TurnError(
            f"The schema of {name} is invalid: {error}", code="invalid_schema", param=param
        ) from None


def _check_template_args(args: Mapping[str, Any], dialect: Dialect, frame: Frame) -> None:
    param = "chat_template_kwargs"
    for name, value in args.items():
        if name in _BOOLEAN_TEMPLATE_ARGS:
            _require(isinstance(value, bool), param, f"{name} must be true or false.")
        else:
            known = name in dialect.renderer.template.arguments
            _require(known, param, f"This model's chat template does not use {name!r}.", "unsupported")
    if args.get("enable_thinking") is False:
        _require(
            dialect.renderer.thinking(frame) == "off",
            param,
            "This model's template cannot turn thinking off.",
            "unsupported",
        )


def _session(turn: Turn) -> str | None:
    """The session that the body or the transport names. If both name one, it must be the same."""
    from_body = turn.session
    from_caller = turn.caller.session
    if None not in (from_body, from_caller) and from_body != from_caller:
        message = f"The request names the session {from_body!r} inside {from_caller!r}."
        raise TurnError(message, code="session_mismatch", param="hipfire")
    session = from_caller if from_body is None else from_body
    _require(
        session is None or _SESSION_ID.fullmatch(session), "hipfire", "A session id has 1 to 256 characters."
    )
    return session


def _normalize(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Leading system messages become one, and each run of tool results follows the order of its calls."""
    system = list(takewhile(lambda message: message.role == "system", messages))
    normalized = list(messages[len(system) :])
    for at in [at for at, message in enumerate(normalized, 1) if len(message.calls) > 1]:
        order = {call.id: position for position, call in enumerate(normalized[at - 1].calls)}
        end = next(
            (end for end in range(at, len(normalized)) if normalized[end].role != "tool"), len(normalized)
        )
        normalized[at:end] = sorted(
            normalized[at:end], key=lambda result: order.get(result.call_id, len(order))
        )
    if system:
        normalized.insert(0, Message("system", "\n\n".join(part.content for part in system if part.content)))
    return tuple(normalized)
