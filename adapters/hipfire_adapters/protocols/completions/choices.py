"""The choices of a Completions request: one sequence for each prompt and each of `n`."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from hipfire_adapters.common.records import Turn
from hipfire_adapters.dialects.codec import Codec, Detokenizer, silenced
from hipfire_adapters.dialects.grammar import answer_rules, join_rules
from hipfire_adapters.errors import TurnError, too_long
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.pipeline.validation import check_response_schema, check_sampling, sampling_params
from hipfire_adapters.protocols.completions.logprobs import LogprobRow, openai_logprobs
from hipfire_adapters.protocols.completions.request import CompletionRequest, TextOrIds
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.prompt_logprobs import check_scoring, vllm_prompt_logprobs
from hipfire_adapters.sampling import PromptLogprob, SampleChunk, SampleRequest


class CompletionChoice:
    """One sequence while it is being sampled."""

    def __init__(
        self, index: int, prompt: TextOrIds, sample: SampleRequest, request: CompletionRequest, codec: Codec
    ) -> None:
        self.index = index
        self.sample = sample
        self.started = False  # whether it has given a delta
        self.sampled_tokens = 0
        self.cached_tokens = 0
        self._prompt = prompt
        self._request = request
        self._codec = codec
        self._detokenizer = Detokenizer(codec, request.turn.stop)
        self._silent = codec.special if request.turn.skip_special_tokens else frozenset()
        self._text_length = 0

    def open(self, scored: Sequence[PromptLogprob]) -> Json:
        """Returns the delta that comes before the sampled ones, with the echo and the prompt's logprobs."""
        request = self._request
        prompt = self.sample.prompt
        text, offsets = self._echo() if request.echo else ("", [])
        rows: list[LogprobRow] = []
        if request.echo and request.logprobs:
            rows.append((prompt[0], None, ()))
            for token, own in zip(prompt[1:], scored, strict=True):
                rows.append((token, own.logprob, own.top[: request.turn.top_logprobs]))
        delta = self._delta(text, None if request.samples else "length", (), rows, offsets)
        if request.prompt_logprobs is not None:
            top = request.prompt_logprobs
            delta["prompt_logprobs"] = vllm_prompt_logprobs(self._codec, prompt, scored, top)
        return delta

    def feed(self, chunk: SampleChunk) -> Json:
        """Returns the choice's next delta. Tokens that follow a stop string are left out."""
        text = ""
        offsets = []
        finish = chunk.finish
        for token, shown in zip(chunk.ids, silenced(chunk.ids, self._silent), strict=True):
            offsets.append(self._text_length + len(text))
            if token not in self.sample.params.stop_ids:
                text += self._detokenizer.feed(shown)
            if self._detokenizer.stopped:
                finish = "stop"
                break
        if finish:
            text += self._detokenizer.finish()
        kept = len(offsets)
        alternatives = chunk.top_logprobs or [()] * len(chunk.ids)
        rows: list[LogprobRow] = list(zip(chunk.ids, chunk.logprobs, alternatives, strict=True))
        self.sampled_tokens += kept
        if self._request.scored_top is None:  # Scoring computes the whole prompt.
            self.cached_tokens = chunk.cached_tokens
        return self._delta(text, finish, chunk.ids[:kept], rows[:kept], offsets)

    def _delta(
        self, text: str, finish: str | None, ids: Sequence[int], rows: list[LogprobRow], offsets: list[int]
    ) -> Json:
        delta: Json = {"index": self.index, "text": text, "finish_reason": finish, "logprobs": None}
        if self._request.logprobs:
            delta["logprobs"] = openai_logprobs(rows, offsets, self._token_name)
        if self._request.token_ids:
            delta["token_ids"] = list(ids)
            if not self.started:
                delta["prompt_token_ids"] = self.sample.prompt
        self._text_length += len(text)
        self.started = True
        return delta

    def _echo(self) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts in it."""
        detokenizer = Detokenizer(self._codec)
        pieces = [detokenizer.feed(token) for token in self.sample.prompt]
        decoded = "".join(pieces) + detokenizer.finish()
        text = self._prompt if isinstance(self._prompt, str) else decoded
        # What the tokenizer put before a text, such as a BOS, is not echoed.
        starts = accumulate(map(len, pieces[:-1]), initial=-max(decoded.find(text), 0))
        return text, [min(max(start, 0), len(text)) for start in starts]

    def _token_name(self, token: int) -> str:
        if self._request.tokens_as_ids:
            return f"token_id:{token}"
        return self._codec.bytes(token).decode(errors="replace")


def new_choices(pipeline: Pipeline, request: CompletionRequest) -> list[CompletionChoice]:
    """Checks the request against the limits and the sampler, and encodes its prompts. Raises TurnError."""
    turn = request.turn
    capabilities = pipeline.sampler.capabilities
    check_sampling(turn, capabilities, pipeline.settings)
    limit = pipeline.settings.max_choices
    if len(request.prompts) * turn.n > limit:
        raise TurnError(f"At most {limit} choices over all prompts.", code="limit_exceeded", param="prompt")
    grammar = _grammar(pipeline, turn)
    choices: list[CompletionChoice] = []
    for prompt in request.prompts:
        ids = _encode(pipeline.codec, prompt, request, capabilities.context)
        params = sampling_params(turn, capabilities.context - len(ids), pipeline.stop_ids, grammar)
        for member in range(turn.n):
            # The first choice takes the seed as it is, so a remote pipeline samples what a local one would.
            seed = secrets.randbits(63) if turn.seed is None else (turn.seed + member) % 2**63
            sample = SampleRequest(
                turn.model,
                ids,
                replace(params, seed=seed),
                turn.caller.tenant,
                stream=request.stream or bool(turn.stop),
            )
            choices.append(CompletionChoice(len(choices), prompt, sample, request, pipeline.codec))
    if request.scored_top is not None:
        tokens = sum(len(choice.sample.prompt) for choice in choices)
        param = "echo" if request.prompt_logprobs is None else "prompt_logprobs"
        check_scoring(capabilities, request.scored_top, tokens, param)
    return choices


def _grammar(pipeline: Pipeline, turn: Turn) -> str | None:
    """The grammar of `structured_outputs`, which here constrains the whole sample."""
    answer = turn.response_schema if turn.response_regex is None else turn.response_regex
    if answer is None:
        return None
    if not pipeline.sampler.capabilities.grammar:
        raise TurnError("This sampler has no grammars.", code="unsupported", param="structured_outputs")
    check_response_schema(turn, pipeline.settings)
    return join_rules(["start: answer", *answer_rules(answer)])


def _encode(codec: Codec, prompt: TextOrIds, request: CompletionRequest, context: int) -> tuple[int, ...]:
    if not prompt:
        raise TurnError("A prompt is empty.", param="prompt")
    if isinstance(prompt, str):
        codec.require_room(prompt, context, "prompt")
        prompt = codec.encode_document(prompt) if request.add_special_tokens else codec.encode(prompt)
    if len(prompt) + request.samples > context:
        raise too_long(len(prompt), context, "prompt")
    return prompt
