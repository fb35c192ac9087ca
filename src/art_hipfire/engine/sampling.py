"""From logits to the next token of each sequence."""

import hashlib
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from art_hipfire.engine.sequence import SampledToken, Sequence, TopLogprobs
from art_hipfire.models import reshaping
from art_hipfire.models.masks import Mask, stack
from hipfire_kernels import ops

_KEYS_AHEAD = 16  # Noise keys take far less time when a sequence's next few are derived together.


class Draws:
    """What each row of a step's logits is drawn for.

    A sequence has a row for its next token, and then one for the token after each draft that may be accepted.
    """

    def __init__(self) -> None:
        self.first_rows: dict[Sequence, int] = {}
        self.sequences: list[Sequence] = []
        self.lengths: list[int] = []  # the tokens before the draw, of which any drafts are in the buffer too
        self.masks: list[Mask | None] = []
        self.drafts: list[int] = []  # what the draw must be for the next row to count; -1 in a last row

    def add(self, sequence: Sequence) -> None:
        """Add the row of a sequence's next token."""
        self.first_rows[sequence] = len(self.sequences)
        self.sequences.append(sequence)
        self.lengths.append(sequence.length)
        self.masks.append(sequence.mask)
        self.drafts.append(-1)

    def add_draft(self, draft: int, mask: Mask | None) -> None:
        """Add a row that follows the last one's draft."""
        self.sequences.append(self.sequences[-1])
        self.lengths.append(self.lengths[-1] + 1)
        self.masks.append(mask)
        self.drafts.insert(-1, draft)

    def rows_until(self, sequences: list[Sequence], stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sequence's first row, and the next row from there at which `stops` is true."""
        firsts = np.array([self.first_rows[sequence] for sequence in sequences])
        (rows,) = stops.nonzero()
        return firsts, rows[rows.searchsorted(firsts)]


class SampledTokens:
    """One step's sampled tokens, one for each row of the logits.

    The constructor starts the work on the device. `wait` and `read` wait for that work, and for none that was
    started later.
    """

    def __init__(self, logits: Tensor, draws: Draws) -> None:
        self.draws = draws
        sequences = draws.sequences
        device = logits.device
        scales, keys = _upload_scales_and_keys(draws, device)
        masks = stack(draws.masks, device)
        packed = not any(sequence.needs_all_logprobs for sequence in sequences)
        if packed:  # One tensor takes the tokens and the bits of their logprobs.
            results = [logits.new_empty((2, len(sequences)), dtype=torch.int32)]
            self.tokens, _ = ops.sample(logits, scales, masks, keys, results[0])
        else:
            results = self._draw_from_table(logits, scales, masks, keys)
            self.tokens = results[0]
        self._host = [x.to("cpu", non_blocking=True).numpy() for x in results]
        if packed:
            tokens, bits = self._host[0]
            self._host = [tokens, bits.view(np.float32)]
        self._ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def _draw_from_table(
        self, logits: Tensor, scales: Tensor, masks: Tensor | None, keys: Tensor
    ) -> list[Tensor]:
        """Return the first two or four fields of `SampledToken`, and keep the table for `top_logprobs`."""
        sequences = self.draws.sequences
        reshaped = any(sequence.params.reshaped for sequence in sequences)
        if reshaped:  # The logits are read before they are overwritten.
            settings = [reshaping.Reshaping.of(sequence.params) for sequence in sequences]
            contexts = [x.buffer[:length] for x, length in zip(sequences, self.draws.lengths, strict=True)]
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

    def wait(self) -> np.ndarray:
        """Return the id of each row's token."""
        if self._ready:
            self._ready.synchronize()
        return self._host[0]

    def read(self) -> list[SampledToken]:
        """Return each row's token, without its top logprobs. Allocates nothing on the device."""
        self.wait()
        ids, logprobs, *reshaped = (x.tolist() for x in self._host)
        reshaped_logprobs, kept_counts = reshaped or (repeat(0.0), repeat(1))  # no caller reads these
        return list(zip(ids, logprobs, reshaped_logprobs, kept_counts, repeat(()), strict=False))

    def top_logprobs(self, row: int) -> TopLogprobs:
        """Return as many of a row's likeliest (token, logprob) pairs as its request asked for."""
        count = self.draws.sequences[row].params.top_logprobs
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
    keys = sequence.noise_keys
    first = sequence.prompt_length
    if position - first >= len(keys):
        keys += _derive_keys(sequence.params.seed, range(first + len(keys), position + _KEYS_AHEAD))
    return keys[position - first]


def _derive_keys(seed: int, positions: range) -> list[int]:
    """Return 63 bits of the hash of "SEED/POSITION" for each position."""
    after_seed = hashlib.blake2b(f"{seed}/".encode(), digest_size=8)
    keys = []
    for position in positions:
        hasher = after_seed.copy()
        hasher.update(b"%d" % position)
        keys.append(int.from_bytes(hasher.digest()) >> 1)
    return keys
