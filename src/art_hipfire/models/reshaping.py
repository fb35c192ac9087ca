"""Logit bias, penalties and truncation. The engine samples through these, and the trainer replays them.

Each function changes rows of log-probabilities in place, and leaves them unnormalised. Nothing here adds up
floats or waits for the device, so a row gets the same bits in any batch, and a step's sampling overlaps.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from art_hipfire.models.tokens import Tokens
from hipfire_adapters.sampling import SamplingParams
from hipfire_kernels import ops

_SMALL_TOP_K = 256  # rows that keep no more than this never wait for another row's long sort
_BLOCK = 128  # scores
_SORTED_AT_ONCE = 1 << 22  # scores; each takes about 50 bytes meanwhile


class Truncation(NamedTuple):
    """Which tokens stay. The limits apply in this order, as in transformers."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Reshaping(NamedTuple):
    """The sampling parameters that act after temperature and grammar."""

    truncation: Truncation = Truncation()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    temperature: float = 1.0  # penalties and biases are in logits, so it divides them too
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    stop_ids: tuple[int, ...] = ()  # banned until the turn has `min_tokens` tokens

    @classmethod
    def of(cls, params: SamplingParams) -> Self:
        """That part of `params`."""
        truncation = Truncation(params.top_k, params.top_p, params.min_p)
        penalties = (params.presence_penalty, params.frequency_penalty)
        ending = (params.min_tokens, params.stop_ids if params.min_tokens else ())
        temperature = params.temperature or 1.0
        return cls(truncation, *penalties, params.logit_bias, temperature, params.repetition_penalty, *ending)


class Repeats(NamedTuple):
    """What `repetition_penalty` does to a table of scores. It depends on each logit's sign."""

    cells: Tensor  # distinct indices into the flattened table
    shifts: Tensor  # what is added to each of those scores
    slopes: Tensor  # the factor on each of those logits, and so on its gradient


def find_repeats(
    logits: Tensor, reshapings: Sequence[Reshaping], contexts: Sequence[Tokens]
) -> Repeats | None:
    """Read the logits of the tokens in each row's context, which is its prompt and its turn so far."""
    cells = []
    settings = []  # for each cell: its bias, and its row's penalty and temperature
    for row, (reshaping, context) in enumerate(zip(reshapings, contexts, strict=True)):
        if reshaping.repetition_penalty != 1:
            is_seen = np.zeros(logits.shape[1], bool)  # several times faster than sorting a long context
            is_seen[context] = True
            seen = np.flatnonzero(is_seen)
            unbiased = (0, reshaping.repetition_penalty, reshaping.temperature)
            own = np.full((len(seen), 3), unbiased, np.float32)
            biased, biases = np.reshape(list(dict(reshaping.logit_bias).items()), (-1, 2)).T
            _, in_seen, in_biased = np.intersect1d(seen, biased, assume_unique=True, return_indices=True)
            own[in_seen, 0] = biases[in_biased]
            cells.append(row * logits.shape[1] + seen)
            settings.append(own)
    if not cells:
        return None
    index = _upload(np.concatenate(cells), logits)
    bias, penalty, temperature = _upload(np.concatenate(settings), logits).T
    values = logits.take(index).float().nan_to_num(neginf=0.0) + bias  # A banned id stays banned.
    slopes = torch.where(values > 0, 1 / penalty, penalty)
    return Repeats(index, values * (slopes - 1) / temperature, slopes)


def penalize(
    scores: Tensor, reshapings: Sequence[Reshaping], outputs: Sequence[Tokens], repeats: Repeats | None = None
) -> None:
    """Apply each row's bias, penalties and `min_tokens`. `outputs` are the tokens of its turn so far."""
    if repeats:
        scores.view(-1)[repeats.cells] += repeats.shifts
    cells = []
    amounts = []
    for row, (reshaping, output) in enumerate(zip(reshapings, outputs, strict=True)):
        too_short = len(output) < reshaping.min_tokens
        if reshaping.presence_penalty or reshaping.frequency_penalty or reshaping.logit_bias or too_short:
            tokens, shifts = _shifts(reshaping, output)
            cells.append(row * scores.shape[1] + tokens.astype(np.int64))
            amounts.append(shifts.astype(np.float32) / np.float32(reshaping.temperature))
    if cells:
        scores.view(-1)[_upload(np.concatenate(cells), scores)] += _upload(np.concatenate(amounts), scores)


def truncate(scores: Tensor, truncations: Sequence[Truncation]) -> Tensor:
    """Set the scores of the tokens that do not stay to minus infinity. Of equal scores, lower ids stay.

    Returns how many tokens each row keeps, and 0 for a row without limits.
    """
    counts = scores.new_zeros(len(scores), dtype=torch.int64)
    thresholds = scores.new_full((len(scores),), -torch.inf)
    ties = torch.zeros_like(counts)
    batches = list(_batches(truncations, scores.shape[1]))
    for rows, width in batches:
        index = _upload(rows, scores)
        ordered = _largest(scores if len(rows) == len(scores) else scores[index], width)
        kept = _count_kept(ordered, [truncations[row] for row in rows])
        last = ordered.gather(1, kept[:, None] - 1)
        counts[index] = kept
        thresholds[index] = last[:, 0]
        ties[index] = kept - (ordered > last).sum(1)
    if batches:
        ops.keep_largest(scores, thresholds, ties)
    return counts


def renormalise(scores: Tensor) -> Tensor:
    """The log-probabilities of the distribution that a draw from `scores` follows. May overwrite them."""
    return ops.log_softmax(scores, scores.new_ones(len(scores)))


def _shifts(reshaping: Reshaping, output: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """Distinct tokens, and what is added to the logit of each."""
    penalized = reshaping.presence_penalty or reshaping.frequency_penalty
    seen, counts = np.unique(output if penalized else output[:0], return_counts=True)
    bias = dict(reshaping.logit_bias)
    if len(output) < reshaping.min_tokens:
        bias |= dict.fromkeys(reshaping.stop_ids, -math.inf)
    tokens = np.union1d(seen, list(bias)) if bias else seen
    shifts = np.zeros(len(tokens))
    shifts[tokens.searchsorted(list(bias))] = list(bias.values())
    at = tokens.searchsorted(seen)
    shifts[at] = shifts[at] - reshaping.presence_penalty - reshaping.frequency_penalty * counts
    return tokens, shifts


def _batches(truncations: Sequence[Truncation], vocab: int) -> Iterator[tuple[list[int], int]]:
    """Rows that are sorted together, and how many of their largest scores are needed."""
    widths = {
        row: min(own.top_k or vocab, vocab) for row, own in enumerate(truncations) if own != Truncation()
    }
    for small in (True, False):
        rows = [row for row, width in widths.items() if (width <= _SMALL_TOP_K) == small]
        size = max(1, _SORTED_AT_ONCE // max((widths[row] for row in rows), default=1))
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield batch, max(widths[row] for row in batch)


def _largest(scores: Tensor, width: int) -> Tensor:
    """Each row's `width` largest scores, in descending order."""
    if width > _SMALL_TOP_K and scores.device.type == "cpu":  # numpy sorts many times faster than torch
        return -torch.from_numpy(np.sort(-scores.numpy())[:, :width])
    whole = scores.shape[1] // _BLOCK * _BLOCK
    if 4 * width * _BLOCK <= whole:
        # The largest scores lie in the blocks with the largest maxima, and those take one pass to find.
        blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK))
        best = blocks.amax(2).topk(width, sorted=False).indices
        candidates = blocks.gather(1, best[:, :, None].expand(-1, -1, _BLOCK)).flatten(1)
        scores = torch.cat([candidates, scores[:, whole:]], 1)
    return scores.topk(width).values


def _count_kept(ordered: Tensor, truncations: Sequence[Truncation]) -> Tensor:
    """How many of each row's descending scores pass all of its limits. The first always does."""
    limits = [
        (top_k or math.inf, top_p if top_p < 1 else math.inf, min_p) for top_k, top_p, min_p in truncations
    ]
    top_k, top_p, min_p = _upload(np.array(limits, np.float64), ordered).split(1, dim=1)
    kept = (torch.arange(ordered.shape[1], device=ordered.device) < top_k) & (ordered > -torch.inf)
    odds = (ordered - ordered[:, :1]).double().exp()
    # Sum in integers, because a floating-point cumsum on a GPU is not repeatable.
    below = (odds * 2**40).long().mul_(kept).cumsum(1).double()
    kept[:, 1:] &= below[:, :-1] < top_p * below[:, -1:]
    return (kept & (odds >= min_p)).sum(1).clamp(min=1)


def _upload(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like.device, non_blocking=True)
