"""The gradient of a log-probability with respect to its logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv

_BLOCK = 4096


@triton.jit(do_not_specialize_on_alignment=["rows", "tokens"])
def _logprob_gradient(
    logprobs, rows, tokens, out, row_size, factors, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    blocks: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    target = (tl.program_id(0) // blocks).to(tl.int64)
    token = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + target)
    logprob = tl.load(logprobs + row * row_size + token, token < VOCAB)
    gradient = tl.where(token == tl.load(tokens + target), 1.0, 0.0) - tl.exp(logprob)
    if factors is not None:
        gradient *= tl.load(factors + row * VOCAB + token, token < VOCAB)
    tl.store(out + target * VOCAB + token, gradient.to(out.dtype.element_ty), token < VOCAB)


def logprob_gradient(
    logprobs: Tensor, rows: Tensor, tokens: Tensor, dtype: torch.dtype, factors: Tensor | None = None
) -> Tensor:
    """Return onehot(token) - exp(logprobs[row]) for each row and token, times any factors[row]."""
    vocab = logprobs.shape[1]
    out = logprobs.new_empty((len(rows), vocab), dtype=dtype)
    _logprob_gradient[(len(rows) * cdiv(vocab, _BLOCK),)](
        logprobs, rows, tokens, out, logprobs.stride(0), factors, vocab, _BLOCK, num_warps=8
    )
    return out
