"""Log-probabilities and seeded sampling. The vocabulary is cut into fixed blocks, combined in one order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, next_power_of_two

_BLOCK = 4096
_INITIAL_MAX = tl.constexpr(-1e30)
_Scaled = tuple[Tensor, Tensor, Tensor, int]


@triton.jit
def _load_scaled(logits, scales, masks, words, row, token, row_size, VOCAB: tl.constexpr):
    """Load some of a row's logits, scaled and masked. Without masks, `words` is 0."""
    scaled = tl.load(logits + row * row_size + token, token < VOCAB, float("-inf")) * tl.load(scales + row)
    word = tl.load(masks + row * words + token // 32, token < tl.minimum(32 * words, VOCAB), -1)
    return tl.where((word >> (token % 32)) & 1 != 0, scaled, float("-inf"))


@triton.jit
def _normalised(scaled, normalisers, row):
    return (scaled - tl.load(normalisers + 2 * row)) - tl.load(normalisers + 2 * row + 1)


@triton.jit(do_not_specialize=["words", "in_place"], do_not_specialize_on_alignment=["scales"])
def _scale_and_mask(
    logits, scales, masks, words, stats, row_size, in_place, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Record the maximum and the sum of one scaled and masked block.

    The same binary runs with and without masks, in place or not, so that the sum has one order.
    """
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scaled = _load_scaled(logits, scales, masks, words, row, token, row_size, VOCAB)
    tl.store(logits + row * row_size + token, scaled, token < VOCAB * in_place)
    maximum = tl.maximum(tl.max(scaled), _INITIAL_MAX)
    stats += (row * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(stats, maximum)
    tl.store(stats + 1, tl.sum(tl.exp(scaled - maximum)))


@triton.jit
def _combine_blocks(stats, normalisers, BLOCKS: tl.constexpr, WIDTH: tl.constexpr):
    """Record a row's maximum and the logarithm of its sum, from its blocks' `stats`."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, WIDTH)
    stats += (row * BLOCKS + block) * 2
    block_maxima = tl.load(stats, block < BLOCKS, _INITIAL_MAX)
    maximum = tl.max(block_maxima)
    total = tl.sum(tl.load(stats + 1, block < BLOCKS, 0.0) * tl.exp(block_maxima - maximum))
    tl.store(normalisers + 2 * row, maximum)
    tl.store(normalisers + 2 * row + 1, tl.maximum(tl.log(total), 0.0, tl.PropagateNan.ALL))


@triton.jit
def _normalise(logits, normalisers, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Subtract the row's log-sum-exp in place."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * row_size + token
    tl.store(pointers, _normalised(tl.load(pointers, token < VOCAB), normalisers, row), token < VOCAB)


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
def gumbel_noise(key, token):
    """Return the noise of tokens, which is 0 under a negative key."""
    # A small uniform wins. Floats are dense near 0, so even very rare tokens keep their probability.
    uniform = tl.minimum((tl.randint(key, token).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # This is -log(1 - uniform), by its series where 1 - uniform would lose digits.
    exponential = tl.where(
        uniform < 1e-2, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform)
    )
    return -tl.where(key >= 0, tl.log(exponential), 0.0)


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["scales", "keys"])
def _gumbel_argmax(
    scores, scales, masks, words, normalisers, keys, block_maxima, winners, row_size,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add Gumbel noise to one block of scores, and record the block's maximum and its token.

    Given `normalisers`, the scores are logits, and become log-probabilities first.
    """
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    noise = gumbel_noise(tl.load(keys + row), token)
    if normalisers is None:
        score = tl.load(scores + row * row_size + token, token < VOCAB, float("-inf"))
    else:
        scaled = _load_scaled(scores, scales, masks, words, row, token, row_size, VOCAB)
        score = tl.where(token < VOCAB, _normalised(scaled, normalisers, row), float("-inf"))
    best, winner = tl.max(score + noise, 0, return_indices=True)
    index = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(block_maxima + index, best)
    tl.store(winners + index, tl.minimum(tl.program_id(1) * BLOCK + winner, VOCAB - 1))


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["scales", "tokens", "logprobs"])
def _pick_winner(
    logits, scales, masks, words, normalisers, block_maxima, winners, tokens, logprobs, row_size,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Store the token of a row's first best block, and its log-probability. As in torch, NaN is best."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, WIDTH)
    maxima = tl.load(block_maxima + row * BLOCKS + block, block < BLOCKS, float("-inf"))
    best = tl.argmax(tl.where(maxima == maxima, maxima, float("inf")), 0)
    token = tl.load(winners + row * BLOCKS + best).to(tl.int32)
    scaled = _load_scaled(logits, scales, masks, words, row, token, row_size, VOCAB)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, _normalised(scaled, normalisers, row))


def _scaled_operands(logits: Tensor, scales: Tensor, masks: Tensor | None) -> _Scaled:
    """Return the first arguments of `_load_scaled`."""
    if masks is None:
        return logits, scales, logits.new_empty(1, dtype=torch.int32), 0
    return logits, scales, masks, masks.shape[1]


def _normalisers(operands: _Scaled, in_place: bool) -> Tensor:
    """Return each row's maximum and log-sum [rows, 2], after scaling and masking."""
    logits = operands[0]
    rows, vocab = logits.shape
    blocks = cdiv(vocab, _BLOCK)
    stats = logits.new_empty(rows, blocks, 2)
    normalisers = logits.new_empty(rows, 2)
    _scale_and_mask[(rows, blocks)](
        *operands, stats, logits.stride(0), int(in_place), vocab, _BLOCK, enable_fp_fusion=False
    )
    _combine_blocks[(rows,)](stats, normalisers, blocks, next_power_of_two(blocks), enable_fp_fusion=False)
    return normalisers


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
    """Turn the logits into scaled and masked log-probabilities, in place."""
    rows, vocab = logits.shape
    normalisers = _normalisers(_scaled_operands(logits, scales, masks), in_place=True)
    _normalise[(rows, cdiv(vocab, _BLOCK))](
        logits, normalisers, logits.stride(0), vocab, _BLOCK, enable_fp_fusion=False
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


def _block_winners(scores: Tensor, keys: Tensor, *normalising: Tensor | int | None) -> tuple[Tensor, Tensor]:
    """Return each block's best score with noise, and its token."""
    rows, vocab = scores.shape
    blocks = cdiv(vocab, _BLOCK // 4)
    block_maxima = scores.new_empty(rows, blocks)
    winners = keys.new_empty(rows, blocks)
    _gumbel_argmax[(rows, blocks)](
        scores, *normalising, keys, block_maxima, winners, scores.stride(0), vocab, _BLOCK // 4,
        enable_fp_fusion=False,
    )  # fmt: skip
    return block_maxima, winners


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    """Sample a token for each row with the noise of its key. A negative key takes the first maximum."""
    block_maxima, winners = _block_winners(scores, keys, None, None, 0, None)
    return winners.gather(1, block_maxima.argmax(1, keepdim=True))[:, 0]


def sample(
    logits: Tensor, scales: Tensor, masks: Tensor | None, keys: Tensor, tokens: Tensor, logprobs: Tensor
) -> None:
    """Write what `draw` takes from `log_softmax` to `tokens` and `logprobs`, without storing that table."""
    operands = _scaled_operands(logits, scales, masks)
    normalisers = _normalisers(operands, in_place=False)
    block_maxima, winners = _block_winners(logits, keys, *operands[1:], normalisers)
    rows, blocks = winners.shape
    _pick_winner[(rows,)](
        *operands, normalisers, block_maxima, winners, tokens, logprobs, logits.stride(0),
        logits.shape[1], blocks, next_power_of_two(blocks), num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
