"""From logits to the next token of each sequence."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from art_hipfire.engine.sequence import SampledToken, Sequence, TopLogprobs
from art_hipfire.models import reshaping
from art_hipfire.models.masks import Mask, stack
from hipfire_kernels import ops


class Draws(NamedTuple):
    """For each row of a step's logits: its sequence, the number of tokens before the draw, and its mask.

    A sequence with drafts has adjacent rows, and its drafts are in its buffer.
    """

    sequences: list[Sequence]
    lengths: list[int]
    masks: list[Mask | None]


class SampledTokens:
    """One step's sampled tokens, one for each row of the logits.

    The constructor starts the work on the device. `read` waits for that work, and for none that was started
    later.
    """

    def __init__(self, logits: Tensor, draws: Draws) -> None:
        sequences = self.sequences = draws.sequences
        device = logits.device
        scales = [1 / (sequence.params.temperature or 1.0) for sequence in sequences]
        keys = list(map(noise_key, sequences, draws.lengths))
        scales, keys = (torch.tensor(x).to(device, non_blocking=True) for x in (scales, keys))
        masks = stack(draws.masks, device)
        reshaped = any(sequence.params.reshaped for sequence in sequences)
        if reshaped:  # The logits are read before they are overwritten.
            settings = [reshaping.Reshaping.of(sequence.params) for sequence in sequences]
            contexts = [x.buffer[:length] for x, length in zip(sequences, draws.lengths, strict=True)]
            repeats = reshaping.find_repeats(logits, settings, contexts)
        scores = self._logprobs = ops.log_softmax(logits, scales, masks)
        kept_counts = None
        if reshaped:
            scores = scores.clone()
            outputs = [context[x.prompt_length :] for x, context in zip(sequences, contexts, strict=True)]
            reshaping.penalize(scores, settings, outputs, repeats)
            kept_counts = reshaping.truncate(scores, [own.truncation for own in settings])
        self.tokens = ops.draw(scores, keys)
        columns = self.tokens[:, None]
        drawn = [self.tokens, self._logprobs.gather(1, columns)[:, 0]]
        if kept_counts is not None:
            drawn += [reshaping.renormalise(scores).gather(1, columns)[:, 0], kept_counts]
        self._host = [x.to("cpu", non_blocking=True) for x in drawn]
        self._ready = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def read(self) -> list[SampledToken]:
        """Return each row's token. Allocates nothing on the device."""
        if self._ready:
            self._ready.synchronize()
        return list(map(SampledToken, *(x.tolist() for x in self._host)))

    def top_logprobs(self, row: int) -> TopLogprobs:
        """Return as many of a row's likeliest (token, logprob) pairs as its request asked for."""
        count = self.sequences[row].params.top_logprobs
        if not count:
            return ()
        values, tokens = self._logprobs[row].topk(min(count, self._logprobs.shape[1]))
        pairs = zip(tokens.tolist(), values.tolist(), strict=True)
        return tuple(sorted((x for x in pairs if x[1] > -torch.inf), key=lambda x: (-x[1], x[0])))


def noise_key(sequence: Sequence, position: int) -> int:
    """Derive the noise from the seed and the position, so that it is the same in any batch. -1 is greedy."""
    if not sequence.params.temperature:
        return -1
    digest = hashlib.blake2b(f"{sequence.params.seed}/{position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
