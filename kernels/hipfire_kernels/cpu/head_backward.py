"""The gradient of a log-probability with respect to its logits."""

import torch
from torch import Tensor


def logprob_gradient(logprobs: Tensor, rows: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Return onehot(token) - exp(logprobs[row]) for each row and token."""
    gradient = logprobs[rows].exp_().neg_()
    gradient[torch.arange(len(rows)), tokens] += 1
    return gradient.to(dtype)
