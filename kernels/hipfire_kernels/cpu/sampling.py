"""Log-probabilities and seeded draws."""

import numpy as np
import torch
from torch import Tensor


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
    logits.mul_(scales[:, None])
    if masks is not None:
        banned = np.unpackbits(
            ~masks.numpy().view(np.uint8), axis=1, count=logits.shape[1], bitorder="little"
        )
        logits.masked_fill_(torch.from_numpy(banned.view(np.bool_)), -torch.inf)
    return logits.log_softmax(-1)


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    """An exponential race: token i finishes at noise[i] / p[i]."""
    sampled = scores.index_select(0, (keys >= 0).nonzero()[:, 0])
    odds = iter(sampled.sub_(sampled.amax(1, keepdim=True)).exp_().numpy())
    tokens, noise = [], np.empty(scores.shape[1])
    for speeds, key in zip(scores.numpy(), keys.tolist(), strict=True):
        if key >= 0:
            np.random.default_rng(key).standard_exponential(out=noise)
            speeds = np.divide(next(odds), noise, out=noise)
        tokens.append(int(speeds.argmax()))
    return torch.tensor(tokens)
