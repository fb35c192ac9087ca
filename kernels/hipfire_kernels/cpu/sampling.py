"""Log-probabilities and seeded draws."""

from random import Random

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
    """One uniform number a row, looked up in its running sum. In float64, rare tokens keep their odds."""
    sums = (scores - scores.amax(1, keepdim=True)).exp_().cumsum(1, dtype=torch.float64)
    uniform = torch.tensor([[Random(key).random()] for key in keys.tolist()], dtype=torch.float64)
    tokens = torch.searchsorted(sums, uniform * sums[:, -1:], right=True)[:, 0]
    if (greedy := keys < 0).any():
        tokens[greedy] = scores[greedy].argmax(1)
    return tokens.clamp_(max=scores.shape[1] - 1)  # a row of NaN finds no token
