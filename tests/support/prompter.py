"""Makes a real model say scripted lines, with its own logprobs, so that they can be trained on."""

from dataclasses import replace

from hipfire_adapters.sampling import SampleChunk


class Prompter:
    """Takes the place of a registered model's sampler. `respond` maps a prompt's text to a reply's.

    Each token is drawn by the engine under an overwhelming bias. A logprob is that before any bias.
    """

    def __init__(self, model, tokenizer, respond):
        pipeline = model._training().service.pipeline
        self._sampler = pipeline.sampler
        self._tokenizer = tokenizer
        self._respond = respond
        self.capabilities = self._sampler.capabilities
        pipeline.sampler = self

    async def sample(self, request):
        text = self._respond(self._tokenizer.decode(request.prompt))
        ids = [*self._tokenizer.encode(text, add_special_tokens=False), request.params.stop_ids[0]]
        for position, id in enumerate(ids):
            params = replace(request.params, max_tokens=1, logit_bias=((id, 100.0),))
            step = replace(request, prompt=(*request.prompt, *ids[:position]), params=params)
            (chunk,) = [chunk async for chunk in self._sampler.sample(step) if chunk.ids]
            assert chunk.ids == (id,)
            finish = "stop" if position == len(ids) - 1 else None
            yield SampleChunk(chunk.ids, chunk.logprobs, chunk.version, chunk.cached_tokens, finish)
