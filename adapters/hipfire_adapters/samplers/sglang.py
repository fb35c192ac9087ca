"""SGLang, through `/generate` with token ids both ways."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from hipfire_adapters.samplers._http import HttpSampler, Json
from hipfire_adapters.sampling import Capabilities, SampleChunk, SampleRequest, SamplerError

__all__ = ["SglangSampler"]


class SglangSampler(HttpSampler):
    """A request's `model` is one of the service's names: its base model's, or a loaded adapter's."""

    service = "SGLang"
    _adapter_routes = ""

    async def _learn(self, context: int) -> None:
        # Its logprobs come after temperature and before top_k and top_p, but also after any penalty.
        self.capabilities = Capabilities(context, grammar=False, penalties=False)

    async def _chunks(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        count, last = 0, None
        async with aclosing(self._events("/generate", self._body(request))) as events:
            async for event in events:
                chunk = _chunk(event, count, request)
                count += len(chunk.ids)
                if chunk.finish:
                    last = chunk  # held back so that the reply is read to its end, and its connection kept
                elif chunk.ids:
                    yield chunk
        if last:
            yield last

    def _body(self, request: SampleRequest) -> Json:
        params = request.params
        body = {
            "input_ids": request.prompt,
            "sampling_params": {
                "max_new_tokens": params.max_tokens,
                "sampling_seed": params.seed % 2**31,
                "temperature": params.temperature,
                "top_k": params.top_k or -1,
                "top_p": params.top_p,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "presence_penalty": 0.0,
                "frequency_penalty": 0.0,
                "stop_token_ids": params.stop_ids,
                "ignore_eos": not params.stop_ids,  # here it switches off stop_token_ids as well
                "no_stop_trim": True,
            },
            "return_logprob": True,
            "top_logprobs_num": params.top_logprobs,
            "lora_path": None if request.model == self.models[0] else request.model,
            "stream": True,
        }
        return body | {"extra_key": request.tenant} if request.tenant else body


def _chunk(event: Json, seen: int, request: SampleRequest) -> SampleChunk:
    """An event holds all tokens so far or only the new ones, as the server was set; its count says which."""
    meta = event["meta_info"]
    finish = meta.get("finish_reason") or {}
    if finish.get("type") == "abort":
        raise SamplerError(f"SGLang aborted the request: {finish.get('message')}")
    if meta["prompt_tokens"] != len(request.prompt):
        raise SamplerError(f"SGLang read {meta['prompt_tokens']} of {len(request.prompt)} prompt tokens.")
    new = meta["completion_tokens"] - seen
    rows, ids = (_tail(items, new) for items in (meta.get("output_token_logprobs"), event.get("output_ids")))
    if len(ids) != new or [row[1] for row in rows] != ids:
        raise SamplerError(f"SGLang sampled {new} more tokens, and did not send their ids and logprobs.")
    best = _tail(meta.get("output_top_logprobs"), new) if request.params.top_logprobs else []
    return SampleChunk(
        tuple(ids),
        tuple(row[0] for row in rows),
        cached_tokens=meta.get("cached_tokens") or 0,
        finish=finish.get("type"),
        top_logprobs=tuple(tuple((row[1], row[0]) for row in position) for position in best),
    )


def _tail(items: list | None, count: int) -> list:
    return items[-count:] if items and count > 0 else []
