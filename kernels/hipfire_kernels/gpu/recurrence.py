"""The gated delta rule, in chunks that start at fixed positions of the sequence.

Within a chunk that starts from state S [v, k], with G the running sum of log decays and
L[i, j] = exp(G[i] - G[j]) for i >= j, the written values U and the outputs O are

    U = T beta (V - exp(G) K S'),   T = inverse(I + beta strictly_lower(K K' * L))
    O = exp(G) Q S' + (Q K' * L) U

Row i of each depends on rows up to i alone. A slot holds the float32 state at the last chunk boundary and
the inputs since, so a run redoes its first chunk from the start. Decode, prefill and training launch the
same binary, and any position is a valid snapshot or fork.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import cdiv, dot, load_run
from hipfire_kernels.layout import Runs

_CHUNK = 16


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
def _held(states, slot, dtype, SIZE: tl.constexpr, K: tl.constexpr, BV: tl.constexpr, C: tl.constexpr):
    """This program's share of a slot: its state, and for each row of a chunk the gates, key and value."""
    state = states + (slot * tl.num_programs(0) + tl.program_id(0)) * SIZE
    i = tl.arange(0, C)
    keys = (state + BV * K + 2 * C).to(tl.pointer_type(dtype)) + i * (K + BV)
    return state, state + BV * K + i, state + BV * K + C + i, keys, keys + K


@triton.jit
def _recur(
    qk, v, gates, states, out, runs, v_row, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SIZE: tl.constexpr,
    BV: tl.constexpr, C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    start, length, position, _, source, target = load_run(runs, tl.program_id(1))
    if length > 0:
        dtype: tl.constexpr = v.dtype.element_ty
        head, i, key, value = tl.program_id(0) * BV // V, tl.arange(0, C), tl.arange(0, K), tl.arange(0, BV)
        qk += (start * 2 * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K
        v += start * v_row + tl.program_id(0) * BV
        out += start * (HEADS * V) + tl.program_id(0) * BV
        gates += start * 2 * HEADS + head
        own = value[:, None] * K + key[None, :]
        old_state, old_beta, old_decay, old_k, old_v = _held(states, source, dtype, SIZE, K, BV, C)
        state = tl.load(old_state + own)
        for first in range(-(position % C), length, C):
            token = first + i
            old, real = token < 0, token < length
            q = tl.load(
                qk + (token * (2 * KEY_HEADS * K))[:, None] + key[None, :], (real & ~old)[:, None], 0.0
            )
            k_rows = tl.where(old, old_k, qk + (2 * token + 1) * (KEY_HEADS * K))
            k = tl.load(k_rows[:, None] + key[None, :], real[:, None], 0.0)
            values = tl.load(
                tl.where(old, old_v, v + token * v_row)[None, :] + value[:, None], real[None, :], 0.0
            )
            beta = tl.load(tl.where(old, old_beta, gates + 2 * token * HEADS), real, 0.0)
            since = tl.cumsum(
                tl.load(tl.where(old, old_decay, gates + (2 * token + 1) * HEADS), real, 0.0), 0
            )
            between, grown = decays(since), tl.exp(since)[None, :]
            solve = (invert(beta[:, None] * dot(k, k.T) * between, PRECISION) * beta[None, :]).to(dtype)
            # Transposed from here on, so that the state stays in the registers that accumulate it.
            rounded = state.to(dtype)
            written = dot((values - grown * dot(rounded, k.T)).to(dtype), solve.T)
            read = dot(written.to(dtype), (dot(q, k.T) * between).to(dtype).T, grown * dot(rounded, q.T))
            at = token[None, :] * (HEADS * V) + value[:, None]
            tl.store(out + at, (read * scale).to(dtype), (real & ~old)[None, :])
            # An unfinished chunk leaves the state as it is.
            whole, ends = tl.min(since), first + C <= length
            faded = written * tl.where(ends, tl.exp(whole - since), 0.0)[None, :]
            state = dot(faded.to(dtype), k, state * tl.where(ends, tl.exp(whole), 1.0))

        new_state, new_beta, new_decay, new_k, new_v = _held(states, target, dtype, SIZE, K, BV, C)
        if (source != target) | (position % C + length >= C):
            tl.store(new_state + own, state)
        token = length - (position + length) % C + i
        old, kept = token < 0, (token < length) & (token >= tl.where(source != target, -C, 0))
        tl.debug_barrier()  # in place, these overwrite what the first chunk read
        _copy(tl.where(old, old_k, qk + (2 * token + 1) * (KEY_HEADS * K)), new_k, kept, key)
        _copy(tl.where(old, old_v, v + token * v_row), new_v, kept, value)
        tl.store(new_beta, tl.load(tl.where(old, old_beta, gates + 2 * token * HEADS), kept), kept)
        tl.store(new_decay, tl.load(tl.where(old, old_decay, gates + (2 * token + 1) * HEADS), kept), kept)


@triton.jit
def _copy(sources, targets, kept, columns):
    rows = tl.load(sources[:, None] + columns[None, :], kept[:, None])
    tl.store(targets[:, None] + columns[None, :], rows, kept[:, None])


def state_shape(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Each program has its own copy of the held keys, so that it can replace them without a race."""
    block = min(value_dim, tiles.RECUR.columns)
    return heads * value_dim // block, block * key_dim + _CHUNK * (
        2 + (key_dim + block) * dtype.itemsize // 4
    )


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    (_, programs, size), (_, heads, value_dim), key_dim = states.shape, v.shape, qk.shape[2]
    _recur[(programs, len(runs))](
        qk, v, gates, states, out, runs.table, v.stride(0), key_dim**-0.5, qk.shape[1] // 2, heads, key_dim,
        value_dim, size, heads * value_dim // programs, _CHUNK, tiles.precision(v),
        num_warps=tiles.RECUR.warps, num_stages=tiles.RECUR.stages, enable_fp_fusion=True,
    )  # fmt: skip
