"""The gated delta rule, in chunks that start at fixed positions of the sequence.

Q and K have unit rows. Within a chunk that starts from state S [v, k], with G the running sum of log
decays and L[i, j] = exp(G[i] - G[j]) for i >= j, the written values U and the outputs O are

    U = T beta (V - exp(G) K S'),   T = inverse(I + beta strictly_lower(K K' * L))
    O = exp(G) Q S' + (Q K' * L) U

Row i of each depends on rows up to i alone. A slot holds the float32 state at the last chunk boundary and
the inputs since, so a run redoes its first chunk from the start. Decode, prefill and training launch the
same binaries, and any position is a valid snapshot or fork.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import cdiv, dot, in_turn, load_run, take_turn
from hipfire_kernels.layout import UNIT_EPS, Runs

_CHUNK = 16
_C, _EPS = tl.constexpr(_CHUNK), tl.constexpr(UNIT_EPS)


@triton.jit(do_not_specialize=["count"])
def _gates(x, rate, bias, out, count, x_row, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, head, real = (index // HEADS).to(tl.int64), index % HEADS, index < count
    own_rate, own_bias = tl.load(rate + head), tl.load(bias + head)
    take_turn()
    b = tl.load(x + row * x_row + head, real).to(tl.float32)
    a = tl.load(x + row * x_row + HEADS + head, real).to(tl.float32) + own_bias
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    tl.store(out + row * 2 * HEADS + head, tl.sigmoid(b), real)
    tl.store(out + row * 2 * HEADS + HEADS + head, -own_rate * softplus, real)


def delta_gates(x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    out, heads = x.new_empty(x.shape, dtype=torch.float32), rate.shape[0]
    count = x.shape[0] * heads
    _gates[(cdiv(count, 128),)](x, rate, bias, out, count, x.stride(0), heads, 128, **in_turn(x))
    return out


@triton.jit
def decays(since):
    """L, from G."""
    i = tl.arange(0, since.shape[0])
    return tl.where(i[:, None] >= i[None, :], tl.exp(tl.minimum(since[:, None] - since[None, :], 0.0)), 0.0)


@triton.jit
def invert(system, PRECISION: tl.constexpr):
    """inverse(I + strictly_lower(system)), by diagonal blocks of 2, 4, 8 and so on.

    A power series would be shorter, but cancels badly when keys are alike.
    """
    i = tl.arange(0, system.shape[0])
    apart, system = i[:, None] ^ i[None, :], tl.where(i[:, None] > i[None, :], system, 0.0)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < system.shape[0]:
            joined = tl.dot(inverse, tl.where(apart >> level == 1, system, 0.0), input_precision=PRECISION)
            inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _held(
    states, slot, share, dtype, SHARES: tl.constexpr, SIZE: tl.constexpr, K: tl.constexpr, BV: tl.constexpr
):
    """One program's share of a slot: its state, and for each row of a chunk the gates, key and value."""
    state, i = states + (slot * SHARES + share) * SIZE, tl.arange(0, _C)
    keys = (state + BV * K + 2 * _C).to(tl.pointer_type(dtype)) + i * (K + BV)
    return state, state + BV * K + i, state + BV * K + _C + i, keys, keys + K


@triton.jit
def _rows(pointers, real, WIDTH: tl.constexpr):
    return tl.load(pointers[:, None] + tl.arange(0, WIDTH)[None, :], real[:, None], 0.0)


@triton.jit
def _inverse_lengths(gram):
    i = tl.arange(0, _C)
    return tl.rsqrt(tl.sum(tl.where(i[:, None] == i[None, :], gram, 0.0), 1) + _EPS)


@triton.jit(do_not_specialize=["listed"])
def _prepare(
    qk, gates, states, squares, columns, runs, tiles, listed, qk_row, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SIZE: tl.constexpr,
    BV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """What a chunk needs that does not depend on S. Lengths are divided out here, in float32."""
    tile, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, _C)
    run, offset = tl.load(tiles + 2 * tile, listed != 0, tile), tl.load(tiles + 2 * tile + 1, listed != 0, 0)
    start, length, position, _, source, _ = load_run(runs, run)
    take_turn()
    if offset - position % _C < length:
        dtype: tl.constexpr = qk.dtype.element_ty
        token = offset - position % _C + i
        old, real = token < 0, token < length
        _state, old_beta, old_decay, old_k, _v = _held(
            states, source, head * V // BV, dtype, HEADS * V // BV, SIZE, K, BV
        )
        lines = qk + (start + token) * qk_row + head // (HEADS // KEY_HEADS) * K
        betas = gates + (start + token) * 2 * HEADS + head
        q, k = _rows(lines, real & ~old, K), _rows(tl.where(old, old_k, lines + KEY_HEADS * K), real, K)
        beta = tl.load(tl.where(old, old_beta, betas), real, 0.0)
        since = tl.cumsum(tl.load(tl.where(old, old_decay, betas + HEADS), real, 0.0), 0)
        gram = dot(k, k.T)
        per_k, per_q = _inverse_lengths(gram), _inverse_lengths(dot(q, q.T)) * scale
        between = decays(since) * per_k[None, :]
        solve = invert((beta * per_k)[:, None] * gram * between, PRECISION) * beta[None, :]
        at = (start // _C + 2 * run + offset // _C) * HEADS + head
        square = squares + at * 2 * _C * _C + i[:, None] * _C + i[None, :]
        tl.store(square, solve.to(dtype))
        tl.store(square + _C * _C, (per_q[:, None] * dot(q, k.T) * between).to(dtype))
        # An unfinished chunk leaves the state as it is.
        whole, ends = tl.min(since), offset - position % _C + _C <= length
        column = columns + at * 4 * _C + i
        tl.store(column, tl.exp(since) * per_k)
        tl.store(column + _C, tl.exp(since) * per_q)
        tl.store(column + 2 * _C, tl.where(ends, tl.exp(whole - since) * per_k, 0.0))
        tl.store(column + 3 * _C, tl.where(ends, tl.exp(whole), 1.0))


@triton.jit
def _scan(
    qk, v, gates, states, squares, columns, out, runs, qk_row, v_row,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SIZE: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    """Transposed throughout, so that the state stays in the registers that accumulate it."""
    share, run = tl.program_id(0), tl.program_id(1)
    start, length, position, _, source, target = load_run(runs, run)
    dtype: tl.constexpr = v.dtype.element_ty
    head, i, value = share * BV // V, tl.arange(0, _C), tl.arange(0, BV)
    own, turned = value[:, None] * K + tl.arange(0, K)[None, :], i[None, :] * _C + i[:, None]
    old_state, old_beta, old_decay, old_k, old_v = _held(
        states, source, share, dtype, HEADS * V // BV, SIZE, K, BV
    )
    state = tl.load(old_state + own)  # complete before _prepare let this kernel start
    take_turn()
    if length > 0:
        qk += start * qk_row + head // (HEADS // KEY_HEADS) * K
        v, out = v + start * v_row + share * BV, out + start * (HEADS * V) + share * BV
        at = (start // _C + 2 * run) * HEADS + head
        squares, columns = squares + at * 2 * _C * _C, columns + at * 4 * _C
        for first in range(-(position % _C), length, _C):
            token = first + i
            old, real = token < 0, token < length
            q = _rows(qk + token * qk_row, real & ~old, K)
            k = _rows(tl.where(old, old_k, qk + KEY_HEADS * K + token * qk_row), real, K)
            values = _rows(tl.where(old, old_v, v + token * v_row), real, BV).T
            rounded = state.to(dtype)
            miss = values - tl.load(columns + i)[None, :] * dot(rounded, k.T)
            written = dot(miss.to(dtype), tl.load(squares + turned))
            read = tl.load(columns + _C + i)[None, :] * dot(rounded, q.T)
            read = dot(written.to(dtype), tl.load(squares + _C * _C + turned), read)
            tl.store(
                out + token[None, :] * (HEADS * V) + value[:, None], read.to(dtype), (real & ~old)[None, :]
            )
            faded = (written * tl.load(columns + 2 * _C + i)[None, :]).to(dtype)
            state = dot(faded, k, state * tl.load(columns + 3 * _C))
            squares, columns = squares + HEADS * 2 * _C * _C, columns + HEADS * 4 * _C

        new_state, new_beta, new_decay, new_k, new_v = _held(
            states, target, share, dtype, HEADS * V // BV, SIZE, K, BV
        )
        if (source != target) | (position % _C + length >= _C):
            tl.store(new_state + own, state)
        token = length - (position + length) % _C + i
        old, kept = token < 0, (token < length) & (token >= tl.where(source != target, -_C, 0))
        betas = gates + (start + token) * 2 * HEADS + head
        k = _rows(tl.where(old, old_k, qk + KEY_HEADS * K + token * qk_row), kept, K)
        values = _rows(tl.where(old, old_v, v + token * v_row), kept, BV)
        beta = tl.load(tl.where(old, old_beta, betas), kept)
        decay = tl.load(tl.where(old, old_decay, betas + HEADS), kept)
        tl.debug_barrier()  # in place, these overwrite what the first chunk read
        tl.store(new_k[:, None] + tl.arange(0, K)[None, :], k, kept[:, None])
        tl.store(new_v[:, None] + value[None, :], values, kept[:, None])
        tl.store(new_beta, beta, kept)
        tl.store(new_decay, decay, kept)


def state_shape(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Each program has its own copy of the held keys, so that it can replace them without a race."""
    block = min(value_dim, tiles.RECUR.columns)
    held = _CHUNK * (2 + (key_dim + block) * dtype.itemsize // 4)
    return heads * value_dim // block, block * key_dim + held


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    (_, shares, size), (rows, heads, value_dim), key_dim = states.shape, v.shape, qk.shape[2]
    shape = qk.shape[1] // 2, heads, key_dim, value_dim, size, heads * value_dim // shares
    listed, chunks = runs.longest > 1, rows // _CHUNK + 2 * len(runs)
    work = runs.tiles(_CHUNK, _CHUNK - 1) if listed else runs.table
    squares, columns = (
        v.new_empty(chunks, heads, 2, _CHUNK, _CHUNK),
        gates.new_empty(chunks, heads, 4, _CHUNK),
    )
    _prepare[(work.shape[0], heads)](
        qk, gates, states, squares, columns, runs.table, work, int(listed), qk.stride(0), key_dim**-0.5,
        *shape, tiles.precision(v), num_warps=1, **in_turn(v),
    )  # fmt: skip
    _scan[(shares, len(runs))](
        qk, v, gates, states, squares, columns, out, runs.table, qk.stride(0), v.stride(0), *shape,
        num_warps=tiles.RECUR.warps, num_stages=tiles.RECUR.stages, **in_turn(v),
    )  # fmt: skip
