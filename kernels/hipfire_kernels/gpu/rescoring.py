"""A draw from approximate logits, in which the few best tokens compete with their exact ones.

The candidates are the best token, noise included, of each class of ids modulo `RESCORED_TOKENS`. That is far
cheaper than a top-k, and it loses the right token only to a rival of its own class.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, next_power_of_two
from hipfire_kernels.gpu.sampling import gumbel_noise
from hipfire_kernels.layout import RESCORED_TOKENS

_TILE = 1024
_TILES_PER_BLOCK = 4


@triton.jit(do_not_specialize_on_alignment=["scales", "keys"])
def _best_of_classes(
    logits, scales, keys, maxima, winners, row_size,
    VOCAB: tl.constexpr, CLASSES: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Record each class's best score and its token, within one block of the vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + row)
    key = tl.load(keys + row)
    classes = tl.arange(0, CLASSES)
    token = tl.program_id(1) * TILES * TILE + tl.arange(0, TILE // CLASSES)[:, None] * CLASSES + classes
    best = tl.full(token.shape, float("-inf"), tl.float32)
    winner = token
    for _ in range(TILES):
        logit = tl.load(logits + row * row_size + token, token < VOCAB, float("-inf"))
        score = logit * scale + gumbel_noise(key, token)
        winner = tl.where(score > best, token, winner)
        best = tl.where(score > best, score, best)
        token += TILE
    maximum = tl.max(best, 0)
    index = (row * tl.num_programs(1) + tl.program_id(1)) * CLASSES + classes
    tl.store(maxima + index, maximum)
    tl.store(winners + index, tl.min(tl.where(best == maximum, winner, VOCAB - 1), 0))


@triton.jit(do_not_specialize_on_alignment=["scales", "keys"])
def _rescore(
    x, weight, scales, keys, maxima, winners, tokens, x_row, VOCAB: tl.constexpr, K: tl.constexpr,
    CLASSES: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Find a row's candidates among those of its blocks, and store the one with the best exact score."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, WIDTH)[:, None]
    index = (row * BLOCKS + block) * CLASSES + tl.arange(0, CLASSES)
    best = tl.load(maxima + index, block < BLOCKS, float("-inf"))
    winner = tl.load(winners + index, block < BLOCKS, VOCAB - 1)
    candidates = tl.min(tl.where(best == tl.max(best, 0), tl.minimum(winner, VOCAB - 1), VOCAB - 1), 0)
    products = tl.zeros((CLASSES, BK), tl.float32)
    for start in tl.range(0, K, BK, num_stages=3):
        k = start + tl.arange(0, BK)[None, :]
        weights = tl.load(weight + candidates[:, None].to(tl.int64) * K + k, k < K, 0.0)
        products += weights.to(tl.float32) * tl.load(x + row * x_row + k, k < K, 0.0).to(tl.float32)
    scores = tl.sum(products, 1) * tl.load(scales + row) + gumbel_noise(tl.load(keys + row), candidates)
    tl.store(tokens + row, tl.min(tl.where(scores == tl.max(scores), candidates, VOCAB - 1)))


def draw_rescored(logits: Tensor, x: Tensor, weight: Tensor, scales: Tensor, keys: Tensor) -> Tensor:
    """Return int32 tokens that are mostly those of a draw from x @ weight.T, which `logits` approximates."""
    rows, vocab = logits.shape
    blocks = cdiv(vocab, _TILE * _TILES_PER_BLOCK)
    maxima = logits.new_empty(rows, blocks, RESCORED_TOKENS)
    winners = torch.empty_like(maxima, dtype=torch.int32)
    tokens = winners.new_empty(rows)
    _best_of_classes[(rows, blocks)](
        logits, scales, keys, maxima, winners, logits.stride(0),
        vocab, RESCORED_TOKENS, _TILE, _TILES_PER_BLOCK,
    )  # fmt: skip
    _rescore[(rows,)](
        x, weight, scales, keys, maxima, winners, tokens, x.stride(0),
        vocab, weight.shape[1], RESCORED_TOKENS, blocks, next_power_of_two(blocks), 256, num_warps=8,
    )  # fmt: skip
    return tokens
