"""The gradient of a log-probability with respect to its logits."""

import torch
from torch import Tensor


def logprob_gradient(
    logprobs: Tensor, rows: Tensor, tokens: Tensor, dtype: torch.dtype, factors: Tensor | None = None
) -> Tensor:
    """Return onehot(token) - exp(logprobs[row]) for each row and token, times any factors[row]."""
    gradient = logprobs[rows].exp_().neg_()
    gradient[torch.arange(len(rows)), tokens] += 1
    return (gradient if factors is None else gradient.mul_(factors[rows])).to(dtype)
