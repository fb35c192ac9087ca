"""From logits to the next token of each sequence."""

import hashlib
from typing import NamedTuple

import numpy as np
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
        scales, keys = _upload_scales_and_keys(draws, device)
        masks = stack(draws.masks, device)
        reshaped = any(sequence.params.reshaped for sequence in sequences)
        self._packed = not reshaped and not any(sequence.params.top_logprobs for sequence in sequences)
        if self._packed:  # Nothing needs the whole table of logprobs.
            results = [logits.new_empty((2, len(sequences)), dtype=torch.int32)]
            self.tokens, _ = ops.sample(logits, scales, masks, keys, results[0])
        else:
            results = self._draw_from_table(logits, scales, masks, keys, draws.lengths, reshaped)
            self.tokens = results[0]
        self._host = [x.to("cpu", non_blocking=True) for x in results]
        self._ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def _draw_from_table(
        self,
        logits: Tensor,
        scales: Tensor,
        masks: Tensor | None,
        keys: Tensor,
        lengths: list[int],
        reshaped: bool,
    ) -> list[Tensor]:
        """Return the fields of each row's `SampledToken`, and keep the table for `top_logprobs`."""
        sequences = self.sequences
        if reshaped:  # The logits are read before they are overwritten.
            settings = [reshaping.Reshaping.of(sequence.params) for sequence in sequences]
            contexts = [x.buffer[:length] for x, length in zip(sequences, lengths, strict=True)]
            repeats = reshaping.find_repeats(logits, settings, contexts)
        scores = self._logprobs = ops.log_softmax(logits, scales, masks)
        kept_counts = None
        if reshaped:
            scores = scores.clone()
            outputs = [context[x.prompt_length :] for x, context in zip(sequences, contexts, strict=True)]
            reshaping.penalize(scores, settings, outputs, repeats)
            kept_counts = reshaping.truncate(scores, [own.truncation for own in settings])
        tokens = ops.draw(scores, keys)
        columns = tokens[:, None]
        drawn = [tokens, self._logprobs.gather(1, columns)[:, 0]]
        if kept_counts is not None:
            drawn += [reshaping.renormalise(scores).gather(1, columns)[:, 0], kept_counts]
        return drawn

    def read(self) -> list[SampledToken]:
        """Return each row's token. Allocates nothing on the device."""
        if self._ready:
            self._ready.synchronize()
        fields = [x.numpy() for x in self._host]
        if self._packed:
            tokens, bits = fields[0]
            fields = [tokens, bits.view(np.float32)]
        return list(map(SampledToken, *(x.tolist() for x in fields)))

    def top_logprobs(self, row: int) -> TopLogprobs:
        """Return as many of a row's likeliest (token, logprob) pairs as its request asked for."""
        count = self.sequences[row].params.top_logprobs
        if not count:
            return ()
        values, tokens = self._logprobs[row].topk(min(count, self._logprobs.shape[1]))
        pairs = zip(tokens.tolist(), values.tolist(), strict=True)
        return tuple(sorted((x for x in pairs if x[1] > -torch.inf), key=lambda x: (-x[1], x[0])))


def _upload_scales_and_keys(draws: Draws, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each row's inverse temperature and noise key, by one copy that does not wait for the device."""
    rows = len(draws.sequences)
    host = torch.empty(3 * rows, dtype=torch.float32, pin_memory=device.type == "cuda")
    words = host.numpy()
    words[: 2 * rows].view(np.int64)[:] = list(map(noise_key, draws.sequences, draws.lengths))
    words[2 * rows :] = [1 / (sequence.params.temperature or 1.0) for sequence in draws.sequences]
    keys, scales = host.to(device, non_blocking=True).split_with_sizes((2 * rows, rows))
    return scales, keys.view(torch.int64)


def noise_key(sequence: Sequence, position: int) -> int:
    """Derive the noise from the seed and the position, so that it is the same in any batch. -1 is greedy."""
    if not sequence.params.temperature:
        return -1
    digest = hashlib.blake2b(f"{sequence.params.seed}/{position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
