"""From logits to the next token of each sequence."""

import hashlib

import torch
from torch import Tensor

from art_hipfire.engine.sequence import SampledToken, Sequence, TopLogprobs
from art_hipfire.models import reshaping
from art_hipfire.models.masks import stack
from hipfire_kernels import ops


class SampledTokens:
    """One step's sampled tokens, for one sequence in each row of the logits.

    The constructor starts the work on the device. `read` waits for that work, and for none that was started
    later.
    """

    def __init__(self, logits: Tensor, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        device = logits.device
        scales = [1 / (sequence.params.temperature or 1.0) for sequence in sequences]
        keys = [_noise_key(sequence) for sequence in sequences]
        scales, keys = (torch.tensor(x).to(device, non_blocking=True) for x in (scales, keys))
        masks = stack([sequence.mask for sequence in sequences], device)
        reshaped = any(sequence.params.reshaped for sequence in sequences)
        if reshaped:  # The logits are read before they are overwritten.
            settings = [reshaping.Reshaping.of(sequence.params) for sequence in sequences]
            repeats = reshaping.find_repeats(logits, settings, [sequence.tokens for sequence in sequences])
        scores = self._logprobs = ops.log_softmax(logits, scales, masks)
        kept_counts = None
        if reshaped:
            scores = scores.clone()
            outputs = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
            reshaping.penalize(scores, settings, outputs, repeats)
            kept_counts = reshaping.truncate(scores, [own.truncation for own in settings])
        self.tokens = ops.draw(scores, keys)
        columns = self.tokens[:, None]
        drawn = [self.tokens, self._logprobs.gather(1, columns)[:, 0]]
        if kept_counts is not None:
            drawn += [reshaping.renormalise(scores).gather(1, columns)[:, 0], kept_counts]
        self._host = [x.to("cpu", non_blocking=True) for x in drawn]
        self._ready = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def read(self) -> list[tuple[Sequence, SampledToken]]:
        """Return each sequence with its token. Allocates nothing on the device."""
        if self._ready:
            self._ready.synchronize()
        tokens = map(SampledToken, *(x.tolist() for x in self._host))
        return list(zip(self.sequences, tokens, strict=True))

    def top_logprobs(self, row: int) -> TopLogprobs:
        """Return as many of a row's likeliest (token, logprob) pairs as its request asked for."""
        count = self.sequences[row].params.top_logprobs
        if not count:
            return ()
        values, tokens = self._logprobs[row].topk(min(count, self._logprobs.shape[1]))
        pairs = zip(tokens.tolist(), values.tolist(), strict=True)
        return tuple(sorted((x for x in pairs if x[1] > -torch.inf), key=lambda x: (-x[1], x[0])))


def _noise_key(sequence: Sequence) -> int:
    """Derive the noise from the seed and the position, so that it is the same in any batch. -1 is greedy."""
    if not sequence.params.temperature:
        return -1
    digest = hashlib.blake2b(f"{sequence.params.seed}/{sequence.length}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
