"""Log-probabilities and seeded sampling. The vocabulary is cut into fixed blocks, combined in one order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, next_power_of_two

_BLOCK = 4096
_INITIAL_MAX = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["scales"])
def _scale_and_mask(logits, scales, masks, words, stats, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Scale and mask in place, and record each block's maximum and sum."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * row_size + token
    valid = token < VOCAB
    scaled = tl.load(pointers, valid, float("-inf")) * tl.load(scales + row)
    # The same binary runs with and without masks, so that the sum below has one order.
    word = tl.load(masks + row * words + token // 32, token < tl.minimum(32 * words, VOCAB), -1)
    scaled = tl.where((word >> (token % 32)) & 1 != 0, scaled, float("-inf"))
    tl.store(pointers, scaled, valid)
    maximum = tl.maximum(tl.max(scaled), _INITIAL_MAX)
    stats += (row * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(stats, maximum)
    tl.store(stats + 1, tl.sum(tl.exp(scaled - maximum)))


@triton.jit
def _normalise(logits, stats, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """Subtract the row's log-sum-exp, which the blocks' `stats` give, in place."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block = tl.arange(0, BLOCKS)
    stats += (row * tl.num_programs(1) + block) * 2
    block_maxima = tl.load(stats, block < tl.num_programs(1), _INITIAL_MAX)
    maximum = tl.max(block_maxima)
    total = tl.sum(tl.load(stats + 1, block < tl.num_programs(1), 0.0) * tl.exp(block_maxima - maximum))
    pointers = logits + row * row_size + token
    tl.store(
        pointers,
        (tl.load(pointers, token < VOCAB) - maximum) - tl.maximum(tl.log(total), 0.0, tl.PropagateNan.ALL),
        token < VOCAB,
    )


@triton.jit
def _entropy(logprobs, entropies, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Sum -p log p over one row."""
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logprob = tl.load(logprobs + row * row_size + token, token < VOCAB, float("-inf"))
        total -= tl.exp(logprob) * tl.maximum(logprob, _INITIAL_MAX)  # 0 * -inf would be NaN
    tl.store(entropies + row, tl.sum(total))


@triton.jit
def _keep_largest(scores, thresholds, ties, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Ban one block's scores. Only a block that holds the threshold counts the ties before it."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * row_size
    threshold = tl.load(thresholds + row)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + token, token < VOCAB, float("-inf"))
    banned = score < threshold
    tied = ((score == threshold) & (score > float("-inf"))).to(tl.int32)
    if tl.max(tied) > 0:
        # Earlier blocks are banning their ties meanwhile, but only those beyond the limit.
        earlier = tl.zeros((BLOCK,), tl.int32)
        for start in tl.range(0, tl.program_id(1) * BLOCK, BLOCK, num_stages=4):
            earlier += (tl.load(scores + start + tl.arange(0, BLOCK)) == threshold).to(tl.int32)
        banned |= (tied != 0) & (tl.sum(earlier) + tl.cumsum(tied, 0) > tl.load(ties + row))
    tl.store(scores + token, tl.where(banned, float("-inf"), score), token < VOCAB)


@triton.jit
def _gumbel_argmax(scores, keys, block_maxima, winners, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Add Gumbel noise to one block of scores, and record the block's maximum and its token."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + row)
    # A small uniform wins. Floats are dense near 0, so even very rare tokens keep their probability.
    uniform = tl.minimum((tl.randint(key, token).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # This is -log(1 - uniform), by its series where 1 - uniform would lose digits.
    exponential = tl.where(
        uniform < 1e-2, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform)
    )
    score = tl.load(scores + row * row_size + token, token < VOCAB, float("-inf"))
    best, winner = tl.max(score - tl.where(key >= 0, tl.log(exponential), 0.0), 0, return_indices=True)
    index = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(block_maxima + index, best)
    tl.store(winners + index, tl.minimum(tl.program_id(1) * BLOCK + winner, VOCAB - 1))


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
    """Turn the logits into scaled and masked log-probabilities, in place."""
    rows, vocab = logits.shape
    blocks = cdiv(vocab, _BLOCK)
    stats = logits.new_empty(rows, blocks, 2)
    bits, words = (stats.view(torch.int32), 0) if masks is None else (masks, masks.shape[1])
    _scale_and_mask[(rows, blocks)](
        logits,
        scales,
        bits,
        words,
        stats,
        logits.stride(0),
        vocab,
        _BLOCK,
        enable_fp_fusion=False,
    )
    _normalise[(rows, blocks)](
        logits, stats, logits.stride(0), vocab, _BLOCK, next_power_of_two(blocks), enable_fp_fusion=False
    )
    return logits


def entropy(logprobs: Tensor) -> Tensor:
    """Return each row's entropy."""
    rows, vocab = logprobs.shape
    entropies = logprobs.new_empty(rows)
    _entropy[(rows,)](logprobs, entropies, logprobs.stride(0), vocab, _BLOCK, num_warps=8)
    return entropies


def keep_largest(scores: Tensor, thresholds: Tensor, ties: Tensor) -> None:
    """Keep each row's scores above its threshold and the first `ties` at it. Ban the others, in place."""
    rows, vocab = scores.shape
    _keep_largest[(rows, cdiv(vocab, _BLOCK))](scores, thresholds, ties, scores.stride(0), vocab, _BLOCK)


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    """Sample a token for each row with the noise of its key. A negative key takes the first maximum."""
    rows, vocab = scores.shape
    blocks = cdiv(vocab, _BLOCK // 4)
    block_maxima = scores.new_empty(rows, blocks)
    winners = keys.new_empty(rows, blocks)
    _gumbel_argmax[(rows, blocks)](
        scores, keys, block_maxima, winners, scores.stride(0), vocab, _BLOCK // 4, enable_fp_fusion=False
    )
    return winners.gather(1, block_maxima.argmax(1, keepdim=True))[:, 0]
