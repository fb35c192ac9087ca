"""vLLM, through `/v1/completions` with token ids both ways."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from hipfire_adapters.samplers.http_sampler import HttpSampler, Json, cache_salt, follows_temperature
from hipfire_adapters.sampling import (
    Capabilities,
    InvalidSampleError,
    PromptLogprob,
    SampleChunk,
    SampleRequest,
    SamplerError,
    SamplingParams,
)

__all__ = ["VllmSampler"]


class VllmSampler(HttpSampler):
    """A request's `model` is one of the service's names: its base model's, or a loaded adapter's."""

    service = "vLLM"
    _adapter_routes = "/v1"
    _logprobs_follow_top_k = False

    async def _detect_capabilities(self, context: int) -> None:
        """No route shows `--logprobs-mode`, so this samples one token and looks at its logprob."""
        self.capabilities = Capabilities(context, grammar=False, prompt_logprobs=True)
        hot = await self._best_logprob(temperature=2.0)
        cold = await self._best_logprob(temperature=0.1)
        # With top_k = 1, a logprob of 0 shows that it was taken after penalties, temperature and top_k.
        processed = hot == 0
        self._logprobs_follow_top_k = processed
        tempered = processed or follows_temperature(hot, cold)
        self.capabilities = replace(self.capabilities, penalties=not processed, tempered_logprobs=tempered)

    async def _best_logprob(self, temperature: float) -> float:
        request = SampleRequest(self.models[0], (100,), SamplingParams(1, temperature=temperature, top_k=1))
        return sum([sum(chunk.logprobs) async for chunk in self.sample(request)])

    async def _chunks(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        if self._logprobs_follow_top_k and request.params.reshaped:
            raise InvalidSampleError(
                "This vLLM's logprobs follow min_p, top_k and top_p, so those must be off."
            )
        if request.params.min_p and request.params.top_p < 1:
            raise InvalidSampleError("vLLM applies min_p before top_p, and not after it. Use one of the two.")
        received = 0
        last = None
        usage = {}
        async with aclosing(self._events("/v1/completions", _body(request))) as events:
            async for event in events:
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    chunk = _chunk(choice, request)
                    received += len(chunk.ids)
                    if chunk.finish:
                        last = chunk  # It waits for the usage, which comes in a later event.
                    elif chunk.ids:
                        yield chunk
        if last and usage:
            if usage["completion_tokens"] != received:
                raise SamplerError(f"vLLM sampled {usage['completion_tokens']} tokens and sent {received}.")
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            yield replace(last, cached_tokens=cached or 0)

    async def _score(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        """vLLM does not stream `prompt_logprobs`, and must sample a token after them."""
        top = request.prompt_logprobs
        body = _body(request) | {
            "max_tokens": 1,
            "prompt_logprobs": top,
            "stream": False,
            "stream_options": None,
        }
        (choice,) = json.loads(await self._fetch("POST", "/v1/completions", body))["choices"]
        scored = []
        for token, entries in zip(request.prompt[1:], choice["prompt_logprobs"][1:], strict=True):
            own = entries[str(token)]
            best = _top_logprobs({name: entry["logprob"] for name, entry in entries.items()}, top or 0)
            scored.append(PromptLogprob(own["logprob"], own.get("rank"), best))
        yield SampleChunk((), (), finish="length", prompt_logprobs=tuple(scored))


def _body(request: SampleRequest) -> Json:
    """Every sampling field is sent, since an omitted one takes the model's generation config."""
    params = request.params
    body = {
        "model": request.model,
        "prompt": request.prompt,
        "max_tokens": params.max_tokens,
        "seed": params.seed,
        "temperature": params.temperature,
        "top_k": params.top_k or -1,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "min_tokens": params.min_tokens,
        "repetition_penalty": params.repetition_penalty,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "logit_bias": {str(token): bias for token, bias in params.logit_bias} or None,
        "stop_token_ids": params.stop_ids,
        "ignore_eos": True,  # so that only our stop tokens end a sample
        "watermarking": False,  # a server that has a watermark would otherwise bias the sample with it
        "logprobs": params.top_logprobs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return body | {"cache_salt": cache_salt(request.tenant)} if request.tenant else body


def _chunk(choice: Json, request: SampleRequest) -> SampleChunk:
    if choice.get("token_ids") is None:
        raise SamplerError("vLLM sent no token ids; it needs a release that has return_token_ids.")
    echoed = choice.get("prompt_token_ids")
    if echoed is not None and tuple(echoed) != request.prompt:
        raise SamplerError("vLLM sampled from another prompt than the one that it was sent.")
    logprobs = choice.get("logprobs") or {}
    wanted = request.params.top_logprobs
    return SampleChunk(
        tuple(choice["token_ids"]),
        tuple(logprobs.get("token_logprobs") or ()),
        finish=choice.get("finish_reason"),
        top_logprobs=tuple(_top_logprobs(row, wanted) for row in logprobs["top_logprobs"]) if wanted else (),
    )


def _top_logprobs(row: dict[str, float], count: int) -> tuple[tuple[int, float], ...]:
    """The `count` likeliest tokens of a row, which also holds the sampled token whatever its rank."""
    pairs = [(int(name.removeprefix("token_id:")), logprob) for name, logprob in row.items()]
    return tuple(sorted(pairs, key=lambda pair: -pair[1])[:count])
