"""Reads a Completions request, with vLLM's extra fields. Every field is honoured or refused."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator, TypeAdapter, ValidationInfo, field_validator

from hipfire_adapters.common.digests import digest
from hipfire_adapters.common.records import Caller, Turn
from hipfire_adapters.protocols.fields import Array, FieldError, Integer, only, read
from hipfire_adapters.protocols.openai_fields import SamplingBody, read_token_ids

TextOrIds = str | tuple[int, ...]

_ARRAY = TypeAdapter(Array[Any])


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionRequest:
    """The prompts that a request asks to continue, and what the reply must hold."""

    turn: Turn  # It has no messages, and carries only the model, the sampling settings and the caller.
    prompts: tuple[TextOrIds, ...]
    stream: bool
    include_usage: bool
    samples: bool  # False if max_tokens is 0
    echo: bool
    logprobs: bool
    prompt_logprobs: int | None  # how many of the likeliest tokens to list
    token_ids: bool
    tokens_as_ids: bool  # whether logprobs name a token as "token_id:ID"
    add_special_tokens: bool

    @property
    def scored_top(self) -> int | None:
        """How many alternatives each token of a prompt needs, or None if prompts are not scored."""
        echoes_logprobs = self.echo and self.logprobs
        # A request that samples nothing is scored too, so that the sampler checks its model and its ids.
        if self.prompt_logprobs is None and not echoes_logprobs and self.samples:
            return None
        return max(self.prompt_logprobs or 0, self.turn.top_logprobs if echoes_logprobs else 0)


def _read_prompts(value: Any) -> tuple[TextOrIds, ...]:
    """`prompt` is a text, an array of token ids, or an array of either."""
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = _ARRAY.validate_python(value) if is_batch else [value]
    return tuple(prompt if isinstance(prompt, str) else read_token_ids(prompt) for prompt in prompts)


class _CompletionBody(SamplingBody):
    prompt: Annotated[tuple[TextOrIds, ...], PlainValidator(_read_prompts)]
    n: Integer = 1
    best_of: Integer | None = None
    max_tokens: Integer = 16
    logprobs: Integer | None = None
    add_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    echo: bool = False
    prompt_logprobs: Annotated[Integer, Field(ge=0)] | None = None
    suffix: Annotated[str, only("")] = ""
    watermarking: Annotated[bool, only(False)] = False

    @field_validator("best_of")
    @classmethod
    def _must_equal_n(cls, best_of: int, info: ValidationInfo) -> int:
        if best_of != info.data.get("n"):
            raise FieldError.unsupported(best_of)
        return best_of


_BODY = TypeAdapter(_CompletionBody)


def parse(json_body: Any, caller: Caller) -> CompletionRequest:
    """Reads the body of a POST to /v1/completions. Raises TurnError."""
    body = read(_BODY, json_body)
    if body.cache_salt:
        # The prefix cache keeps tenants apart. It also keeps their names, so a long salt is digested.
        caller = replace(caller, tenant=f"{caller.tenant}/{digest(body.cache_salt)}")
    prompt_only = body.max_tokens == 0 and (body.echo or body.prompt_logprobs is not None)
    max_tokens = None if prompt_only else body.max_tokens
    turn = body.to_turn(caller, messages=(), n=body.n, max_tokens=max_tokens, top_logprobs=body.logprobs or 0)
    return CompletionRequest(
        turn=turn,
        prompts=body.prompt,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        samples=not prompt_only,
        echo=body.echo,
        logprobs=body.logprobs is not None,
        prompt_logprobs=body.prompt_logprobs,
        token_ids=body.return_token_ids,
        tokens_as_ids=body.return_tokens_as_token_ids,
        add_special_tokens=body.add_special_tokens,
    )
