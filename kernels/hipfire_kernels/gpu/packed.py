"""The inner loops of `linear` for packed weights.

An MQ4 product is the ordered sum of SPLIT pieces, a number that depends on the weight's shape alone. With
few rows each piece has its own warp, because a narrow weight would leave most of the GPU idle.
"""

import triton
import triton.language as tl

from hipfire_kernels.gpu.common import dot
from hipfire_kernels.gpu.unpack import mq4_group, q8_tile


@triton.jit
def _piece(acc, x, rows, codes, headers, columns, groups, first, count, m, n, i):
    """Add `count` groups from the `first`. The ranges m, n and i lie along their axes of the operands."""
    x += (m * groups + first) * 256 + tl.trans(i)
    codes += (n * groups + first) * 64 + i
    headers += (n * groups + first) * 2
    for g in range(count):
        acc = mq4_group(acc, codes + g * 64, headers + g * 2, n < columns, x + g * 256, m < rows)
    return acc


@triton.jit
def _add_in_order(total, pieces):
    """Along the last axis. tl.sum would choose its own order."""
    rows: tl.constexpr = pieces.shape[0]
    columns: tl.constexpr = pieces.shape[1]
    half: tl.constexpr = pieces.shape[2] // 2
    if half == 1:
        first, second = tl.split(pieces)
        return total + first + second
    else:
        first, second = tl.split(tl.trans(tl.reshape(pieces, rows, columns, 2, half)))
        return _add_in_order(_add_in_order(total, first), second)


@triton.jit
def mq4_product(
    x, rows, codes, headers, left, end, K,
    SPLIT: tl.constexpr, APART: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """The first `rows` of rotated x times the weight's rows [left, end)."""
    m, n, i = tl.arange(0, BM)[None, :], tl.arange(0, BN)[:, None], tl.arange(0, 64)[None, :]
    groups, count = K // 256, K // 256 // SPLIT
    codes, headers = codes + left.to(tl.int64) * groups * 64, headers + left.to(tl.int64) * groups * 2
    total = tl.zeros((BN, BM), tl.float32)
    if APART:
        first, zeros = tl.arange(0, SPLIT)[:, None, None] * count, tl.zeros((SPLIT, BN, BM), tl.float32)
        m, n, i = m[None, :, :], n[None, :, :], i[None, :, :]
        pieces = _piece(zeros, x, rows, codes, headers, end - left, groups, first, count, m, n, i)
        total = _add_in_order(total, tl.permute(pieces, 1, 2, 0))
    else:
        for piece in range(SPLIT):
            zeros = tl.zeros((BN, BM), tl.float32)
            total += _piece(zeros, x, rows, codes, headers, end - left, groups, piece * count, count, m, n, i)
    return tl.trans(total)


@triton.jit
def q8_product(
    x, x_row, rows, codes, scales, left, end, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    m, n, k = tl.arange(0, BM)[None, :], left + tl.arange(0, BN)[:, None, None], tl.arange(0, BK)[:, None]
    blocks, i = K // 32, tl.arange(0, 32)[None, None, :]
    acc = tl.zeros((BN, BM), tl.float32)
    for at in range(0, K, BK):
        xs = tl.load(x + m * x_row + at + k, (m < rows) & (at + k < K), 0.0)
        block = at // 32 + tl.arange(0, BK // 32)[None, :, None]
        own, real = n.to(tl.int64) * blocks + block, (n < end) & (block < blocks)
        acc = dot(tl.reshape(q8_tile(codes + own * 32 + i, scales + own, real, xs.dtype), BN, BK), xs, acc)
    return tl.trans(acc)
