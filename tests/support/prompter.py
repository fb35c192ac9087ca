"""Makes a real model say scripted lines, with its own logprobs, so that they can be trained on."""

import functools
from types import SimpleNamespace

from art_hipfire.engine import sampling
from hipfire_kernels.ops import log_softmax


def prompt_engine(monkeypatch, tokenizer, respond):
    """Replaces the engine's random draw, and nothing else. `respond` maps a prompt's text to a reply's."""

    @functools.cache
    def script(request):
        text = respond(tokenizer.decode(request.prompt))
        return [*tokenizer.encode(text, add_special_tokens=False), request.params.stop_ids[0]]

    def next_token(sequence, position):
        ids = script(sequence.request)
        # The engine may draw once more before it has read the stop token.
        return ids[min(position - sequence.prompt_length, len(ids) - 1)]

    def sample(logits, scales, masks, keys, out):
        tokens, logprobs = out[0], out[1].view(logits.dtype)
        tokens[:] = keys
        logprobs[:] = log_softmax(logits, scales, masks).gather(1, keys[:, None])[:, 0]
        return tokens, logprobs

    # The token takes the place of the noise's key.
    monkeypatch.setattr(sampling, "noise_key", next_token)
    ops = SimpleNamespace(log_softmax=log_softmax, draw=lambda scores, keys: keys, sample=sample)
    monkeypatch.setattr(sampling, "ops", ops)
