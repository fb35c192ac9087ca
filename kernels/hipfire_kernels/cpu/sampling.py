"""Log-probabilities and seeded draws."""

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2048


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
    logits.mul_(scales[:, None])
    if masks is not None:
        banned = np.unpackbits(
            ~masks.numpy().view(np.uint8), axis=1, count=logits.shape[1], bitorder="little"
        )
        logits.masked_fill_(torch.from_numpy(banned.view(np.bool_)), -torch.inf)
    return logits.log_softmax(-1)


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    sampled = scores.index_select(0, (keys >= 0).nonzero()[:, 0])
    odds = iter(sampled.sub_(sampled.amax(1, keepdim=True)).exp_().numpy())
    rows = zip(scores.numpy(), keys.tolist(), strict=True)
    return torch.tensor([int(row.argmax()) if key < 0 else _race(next(odds), key) for row, key in rows])


def _race(odds: np.ndarray, key: int) -> int:
    """Runner i finishes at noise[i] / odds[i]. Blocks race first, so only the winner's tokens need noise."""
    masses = np.add.reduceat(odds, np.arange(0, len(odds), _BLOCK))
    noise = np.random.default_rng(key).standard_exponential(_BLOCK + len(masses))
    start = int((masses / noise[_BLOCK:]).argmax()) * _BLOCK
    block = odds[start : start + _BLOCK]
    return start + int((block / noise[: len(block)]).argmax())
