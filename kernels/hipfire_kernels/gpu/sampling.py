"""Log-probabilities and seeded draws. The vocabulary is cut in fixed blocks, which combine in one order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, power_of_two

_BLOCK = 4096
_NOTHING = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["scales"])
def _temper(logits, scales, masks, words, stats, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Scale and mask in place, and record each block's maximum and sum."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = logits + row * row_size + token, token < VOCAB
    scaled = tl.load(at, real, float("-inf")) * tl.load(scales + row)
    # One binary with and without masks, so that the sum below has one order.
    word = tl.load(masks + row * words + token // 32, token < tl.minimum(32 * words, VOCAB), -1)
    scaled = tl.where((word >> (token % 32)) & 1 != 0, scaled, float("-inf"))
    tl.store(at, scaled, real)
    most = tl.maximum(tl.max(scaled), _NOTHING)
    stats += (row * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(stats, most)
    tl.store(stats + 1, tl.sum(tl.exp(scaled - most)))


@triton.jit
def _normalise(logits, stats, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block = tl.arange(0, BLOCKS)
    stats += (row * tl.num_programs(1) + block) * 2
    mosts = tl.load(stats, block < tl.num_programs(1), _NOTHING)
    most = tl.max(mosts)
    total = tl.sum(tl.load(stats + 1, block < tl.num_programs(1), 0.0) * tl.exp(mosts - most))
    at = logits + row * row_size + token
    tl.store(
        at,
        (tl.load(at, token < VOCAB) - most) - tl.maximum(tl.log(total), 0.0, tl.PropagateNan.ALL),
        token < VOCAB,
    )


@triton.jit
def _race(scores, keys, bests, winners, row_size, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Each block's maximum after Gumbel noise."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + row)
    # Winners have small uniforms, where floats are dense, so even very rare tokens keep their odds.
    uniform = tl.minimum((tl.randint(key, token).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    wait = tl.where(uniform < 1e-2, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
    score = tl.load(scores + row * row_size + token, token < VOCAB, float("-inf"))
    best, winner = tl.max(score - tl.where(key >= 0, tl.log(wait), 0.0), 0, return_indices=True)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(bests + at, best)
    tl.store(winners + at, tl.minimum(tl.program_id(1) * BLOCK + winner, VOCAB - 1))


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
    rows, vocab = logits.shape
    blocks = cdiv(vocab, _BLOCK)
    stats = logits.new_empty(rows, blocks, 2)
    bits, words = (stats.view(torch.int32), 0) if masks is None else (masks, masks.shape[1])
    _temper[(rows, blocks)](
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
        logits, stats, logits.stride(0), vocab, _BLOCK, power_of_two(blocks), enable_fp_fusion=False
    )
    return logits


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = scores.shape
    blocks = cdiv(vocab, _BLOCK // 4)
    bests, winners = scores.new_empty(rows, blocks), keys.new_empty(rows, blocks)
    _race[(rows, blocks)](
        scores, keys, bests, winners, scores.stride(0), vocab, _BLOCK // 4, enable_fp_fusion=False
    )
    return winners.gather(1, bests.argmax(1, keepdim=True))[:, 0]
