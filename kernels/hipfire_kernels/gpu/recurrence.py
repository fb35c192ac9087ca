"""The gated delta rule, one token at a time in float32.

Decode, prefill and training launch the same binary, so any position is a valid snapshot or fork.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, load_run
from hipfire_kernels.layout import Runs

_ROWS, _WIDTH, _WARPS, _STAGES = 4, 32, 1, 4


@triton.jit(do_not_specialize=["count"])
def _gates(x, rate, bias, out, count, x_row, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, head, real = (index // HEADS).to(tl.int64), index % HEADS, index < count
    b = tl.load(x + row * x_row + head, real).to(tl.float32)
    a = tl.load(x + row * x_row + HEADS + head, real).to(tl.float32) + tl.load(bias + head)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    tl.store(out + row * 2 * HEADS + head, tl.sigmoid(b), real)
    tl.store(out + row * 2 * HEADS + HEADS + head, -tl.load(rate + head) * softplus, real)


def delta_gates(x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    out, heads = x.new_empty(x.shape, dtype=torch.float32), rate.shape[0]
    count = x.shape[0] * heads
    _gates[(cdiv(count, 128),)](x, rate, bias, out, count, x.stride(0), heads, 128, enable_fp_fusion=False)
    return out


@triton.jit
def _against(state, vector):
    """state . vector over the key axis: first within each thread, then across a few lanes."""
    return tl.sum(tl.sum(state * vector, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _recur(
    qk, v, gates, states, out, runs, v_row, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    start, length, _, _, source, target = load_run(runs, tl.program_id(1))
    if length > 0:
        first = tl.program_id(0) * ROWS  # head * V + value dim
        # The key axis is folded, so that a row of the state spans few lanes and its sums need few shuffles.
        FOLDS: tl.constexpr = K // WIDTH
        piece = tl.arange(0, FOLDS * ROWS)[:, None]
        own = (first + piece % ROWS) * K + piece // ROWS * WIDTH + tl.arange(0, WIDTH)[None, :]
        state = tl.reshape(tl.load(states + source * (HEADS * V * K) + own), (FOLDS, ROWS, WIDTH))
        key = tl.arange(0, K)
        line = tl.arange(0, ROWS)[None, :, None]
        qk += (start * 2 * KEY_HEADS + first // V // (HEADS // KEY_HEADS)) * K
        v, out = v + start * v_row + first, out + (start - 1) * (HEADS * V) + first
        gates += start * 2 * HEADS + first // V
        # Step t reads out token t - 1 while it writes token t, because the two sums can overlap.
        # The last step writes zeros at a decay of 1, which changes no bit.
        for step in tl.range(0, length + 1, num_stages=STAGES):
            reads, writes = tl.minimum(step, 1), tl.minimum(length - step, 1)
            q = tl.load(qk - 2 * KEY_HEADS * K + key, key < K * reads, 0.0).reshape(FOLDS, 1, WIDTH)
            k = tl.load(qk + KEY_HEADS * K + key, key < K * writes, 0.0).reshape(FOLDS, 1, WIDTH)
            real = line < ROWS * writes
            beta = tl.load(gates + 0 * line, real, 0.0)
            decay = tl.exp(tl.load(gates + HEADS + 0 * line, real, 0.0))
            read = _against(state, q)
            written = beta * (tl.load(v + line, real, 0.0) - decay * _against(state, k))
            state = tl.fma(written, k, state * decay)
            tl.store(out + line, (read * scale).to(out.dtype.element_ty), line < ROWS * reads)
            qk, v, out, gates = qk + 2 * KEY_HEADS * K, v + v_row, out + HEADS * V, gates + 2 * HEADS
        tl.store(states + target * (HEADS * V * K) + own, tl.reshape(state, own.shape))


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    _, heads, value_dim, key_dim = states.shape
    _recur[(heads * value_dim // _ROWS, len(runs))](
        qk, v, gates, states, out, runs.table, v.stride(0), key_dim**-0.5,
        qk.shape[1] // 2, heads, key_dim, value_dim, _ROWS, min(_WIDTH, key_dim), _STAGES, num_warps=_WARPS, enable_fp_fusion=True,
    )  # fmt: skip
