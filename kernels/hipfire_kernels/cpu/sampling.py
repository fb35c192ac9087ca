"""Log-probabilities and seeded sampling."""

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2048


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
    """Scale and mask the logits in place, and return their log-probabilities."""
    logits.mul_(scales[:, None])
    if masks is not None:
        banned = np.unpackbits(
            ~masks.numpy().view(np.uint8), axis=1, count=logits.shape[1], bitorder="little"
        )
        logits.masked_fill_(torch.from_numpy(banned.view(np.bool_)), -torch.inf)
    return logits.log_softmax(-1)


def entropy(logprobs: Tensor) -> Tensor:
    """Return each row's entropy. One row at a time stays in the cache, and is summed in one order."""
    # exp is slow where it underflows, and 0 * -inf is NaN. The floor adds under 1e-27 to an entropy.
    floored = (row.clamp(min=-80.0) for row in logprobs)
    return -torch.stack([row.exp().dot(row) for row in floored])


def keep_largest(scores: Tensor, thresholds: Tensor, ties: Tensor) -> None:
    """Keep each row's scores above its threshold and the first `ties` at it. Ban the others, in place."""
    for row, threshold, count in zip(scores.numpy(), thresholds.numpy(), ties.tolist(), strict=True):
        np.putmask(row, row < threshold, -np.inf)
        row[np.flatnonzero(row == threshold)[count:]] = -np.inf


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    """Sample a token for each row with the noise of its key. A negative key takes the first maximum."""
    sampled = scores.index_select(0, (keys >= 0).nonzero()[:, 0])
    probs = iter(sampled.sub_(sampled.amax(1, keepdim=True)).exp_().numpy())
    rows = zip(scores.numpy(), keys.tolist(), strict=True)
    return torch.tensor(
        [int(row.argmax()) if key < 0 else _exponential_race(next(probs), key) for row, key in rows]
    )


def sample(
    logits: Tensor, scales: Tensor, masks: Tensor | None, keys: Tensor, tokens: Tensor, logprobs: Tensor
) -> None:
    """Write what `draw` takes from `log_softmax` to `tokens` and `logprobs`."""
    table = log_softmax(logits, scales, masks)
    drawn = draw(table, keys)
    tokens.copy_(drawn)
    logprobs.copy_(table.gather(1, drawn[:, None])[:, 0])


def draw_rescored(logits: Tensor, x: Tensor, weight: Tensor, scales: Tensor, keys: Tensor) -> Tensor:
    """Draw from the exact logits. A CPU's noise depends on whole blocks of them, so it needs them all."""
    return draw(log_softmax(x.float() @ weight.float().T, scales, None), keys).int()


def _exponential_race(probs: np.ndarray, key: int) -> int:
    """Sample from unnormalised `probs` by taking the largest probs[i] / noise[i], with exponential noise.

    A block of tokens is sampled first, so that only the tokens of that block need noise.
    """
    masses = np.add.reduceat(probs, np.arange(0, len(probs), _BLOCK))
    noise = np.random.default_rng(key).standard_exponential(_BLOCK + len(masses))
    start = int((masses / noise[_BLOCK:]).argmax()) * _BLOCK
    block = probs[start : start + _BLOCK]
    return start + int((block / noise[: len(block)]).argmax())
