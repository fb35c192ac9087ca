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
    tokens = []
    for row, key in zip(scores, keys.tolist(), strict=True):
        speeds = (row - row.max()).exp_().numpy() if key >= 0 else row.numpy()
        if key >= 0:
            speeds = speeds / np.random.default_rng(key).standard_exponential(len(speeds))
        tokens.append(int(speeds.argmax()))
    return torch.tensor(tokens)
