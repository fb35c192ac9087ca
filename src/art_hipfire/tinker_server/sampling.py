"""`asample`: sequences from the engine, and the prompt's logprobs from the trainer's forward pass."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from art_hipfire.models.lora import Lora
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.train.samples import TurnTokens
from hipfire_adapters.dialects.codec import Detokenizer
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.sampling import OverloadedError, SampleChunk, SampleRequest, SamplingParams

_UNSUPPORTED = ("topk_prompt_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k")


class SampleHandler:
    """Answers sampling requests. Of the pipeline it uses only the codec, the end tokens and the limits."""

    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        self._runtime = runtime
        self._pipeline = pipeline

    async def run(self, request: types.SampleRequest, adapter: Lora | None, tenant: str) -> bytes:
        """The serialised `SampleResponse`."""
        for name in _UNSUPPORTED:
            if getattr(request, name):
                raise ValueError(f"{name} is not supported.")
        prompt = tuple(request.prompt.to_ints())
        params, stop_strings = self._params(request)
        # The further seeds are hashed, or else sample 1 of seed 0 would be sample 0 of seed 1.
        seeds = np.random.SeedSequence(params.seed).generate_state(request.num_samples, np.uint64) >> 1
        requests = [
            SampleRequest("", prompt, replace(params, seed=seed), tenant, stream=bool(stop_strings))
            for seed in (params.seed, *seeds[1:].tolist())
        ]
        tasks = [
            asyncio.create_task(self._sample_when_admitted(one, adapter, stop_strings)) for one in requests
        ]
        try:
            samples = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        response = pb.SampleResponse(
            sequences=[_sequence(sample) for sample in samples],
            prompt_cache_hit_tokens=min(sample.cached_tokens for sample in samples),
        )
        if request.prompt_logprobs:
            response.prompt_logprobs = await self._prompt_logprobs(
                prompt, request.prompt_logprobs_last_n, adapter
            )
        return response.SerializeToString()

    def _params(self, request: types.SampleRequest) -> tuple[SamplingParams, Sequence[str]]:
        given = request.sampling_params
        stop = [given.stop] if isinstance(given.stop, str) else given.stop
        strings = [item for item in stop or () if isinstance(item, str)]
        max_stops = self._pipeline.settings.max_stops
        if len(strings) > max_stops or not all(0 < len(string) <= 1024 for string in strings):
            raise ValueError(f"stop takes {max_stops} strings of 1 to 1024 characters.")
        params = SamplingParams(
            max_tokens=self._runtime.capabilities.context if given.max_tokens is None else given.max_tokens,
            seed=secrets.randbits(63) if given.seed is None else given.seed % 2**63,
            temperature=given.temperature,
            top_k=0 if given.top_k == -1 else given.top_k,
            top_p=given.top_p,
            # With an empty list, not even the model's own end tokens stop a sample.
            stop_ids=(
                *(item for item in stop or () if isinstance(item, int)),
                *(self._pipeline.stop_ids if stop is None or stop else ()),
            ),
            top_logprobs=request.topk_sample_logprobs,
        )
        return params, strings

    async def _sample_when_admitted(
        self, request: SampleRequest, adapter: Lora | None, stop: Sequence[str]
    ) -> SampleChunk:
        while True:
            try:
                return await self._sample(request, adapter, stop)
            except (
                OverloadedError
            ):  # scripts submit a whole step at once, and the future is already given out
                await asyncio.sleep(1)

    async def _sample(self, request: SampleRequest, adapter: Lora | None, stop: Sequence[str]) -> SampleChunk:
        """One whole sequence, which ends at the first of the `stop` strings."""
        ids = []
        logprobs = []
        top_logprobs = []
        text = Detokenizer(self._pipeline.codec, stop)
        async with aclosing(self._runtime.engine.sample(request, adapter)) as chunks:
            async for chunk in chunks:
                taken = 0  # With accepted drafts, a chunk may go on past a stop string.
                while taken < len(chunk.ids) and not text.stopped:
                    if stop:
                        text.feed(chunk.ids[taken])
                    taken += 1
                ids += chunk.ids[:taken]
                logprobs += chunk.logprobs[:taken]
                top_logprobs += chunk.top_logprobs[:taken]
                if text.stopped:
                    break
        finish = "stop" if text.stopped else chunk.finish
        return SampleChunk(
            tuple(ids), tuple(logprobs), None, chunk.cached_tokens, finish, tuple(top_logprobs)
        )

    async def _prompt_logprobs(
        self, prompt: tuple[int, ...], last: int | None, adapter: Lora | None
    ) -> bytes:
        start = 1 if last is None else max(1, len(prompt) - last)
        values = np.full(len(prompt), np.nan, np.float32)
        if start < len(prompt):
            if banned := self._runtime.masks.banned.intersection(prompt[start:]):
                raise ValueError(
                    f"The prompt's id {min(banned)} has no token in the tokenizer, and no logprob."
                )
            logprob_model = self._runtime.logprob_model
            turn = TurnTokens(prompt[:start], prompt[start:])
            (found,) = await self._runtime.engine.run(
                lambda: logprob_model.logprobs(logprob_model.prepare([[turn]]), adapter)
            )
            values[start:] = found.numpy()
        return values.tobytes()


def _sequence(sample: SampleChunk) -> pb.SampledSequence:
    top = None
    if sample.top_logprobs:
        pairs = np.array(sample.top_logprobs)
        top = pb.TopkLogprobs(
            token_ids=pairs[..., 0].astype(np.int32).tobytes(),
            logprobs=pairs[..., 1].astype(np.float32).tobytes(),
            length=pairs.shape[0],
            k=pairs.shape[1],
        )
    return pb.SampledSequence(
        stop_reason=pb.STOP_REASON_STOP if sample.finish == "stop" else pb.STOP_REASON_LENGTH,
        tokens=np.array(sample.ids, np.int32).tobytes(),
        logprobs=np.array(sample.logprobs, np.float32).tobytes(),
        topk_sampled_logprobs=top,
    )
