"""The gated delta rule, in chunks that start at fixed positions of the sequence.

Q and K have unit rows. Within a chunk that starts from state S [v, k], with G the running sum of log
decays and L[i, j] = exp(G[i] - G[j]) for i >= j, the written values U and the outputs O are

    U = T beta (V - exp(G) K S'),   T = inverse(I + beta strictly_lower(K K' * L))
    O = exp(G) Q S' + (Q K' * L) U

Row i of each depends on rows up to i alone. A slot holds the float32 state at the last chunk boundary and
the inputs since, so a segment redoes its first chunk from the start. Decode, prefill and training launch the
same binaries, and any position is a valid snapshot or fork. `state_slots` has a slot's layout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import (
    cdiv,
    dot,
    forward_options,
    load_segment,
    prefetch_to_l2,
    wait_for_previous_kernel,
)
from hipfire_kernels.gpu.state_slots import (
    CHUNK,
    load_rounded_state,
    load_state,
    pending_bytes,
    slot_pointers,
    store_state,
)
from hipfire_kernels.layout import L2_NORM_EPS, Segments

_C = tl.constexpr(CHUNK)
_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit(do_not_specialize=["count"])
def _gates(x, rate, bias, out, count, x_row, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = (index // HEADS).to(tl.int64)
    head = index % HEADS
    valid = index < count
    head_rate = tl.load(rate + head)
    head_bias = tl.load(bias + head)
    wait_for_previous_kernel()
    b = tl.load(x + row * x_row + head, valid).to(tl.float32)
    a = tl.load(x + row * x_row + HEADS + head, valid).to(tl.float32) + head_bias
    # softplus(a) = max(a, 0) + log(1 + small), by its series where 1 + small would lose digits.
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    tl.store(out + row * 2 * HEADS + head, tl.sigmoid(b), valid)
    tl.store(out + row * 2 * HEADS + HEADS + head, -head_rate * softplus, valid)


def delta_gates(x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    """Compute the delta rule's write strengths and log decays."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    heads = rate.shape[0]
    count = x.shape[0] * heads
    _gates[(cdiv(count, 128),)](x, rate, bias, out, count, x.stride(0), heads, 128, **forward_options(x))
    return out


@triton.jit
def decay_matrix(log_decay_sum):
    """Compute L from G, the running sum of log decays."""
    i = tl.arange(0, log_decay_sum.shape[0])
    return tl.where(
        i[:, None] >= i[None, :],
        tl.exp(tl.minimum(log_decay_sum[:, None] - log_decay_sum[None, :], 0.0)),
        0.0,
    )


@triton.jit
def invert_unit_lower(system, PRECISION: tl.constexpr):
    """Compute inverse(I + strictly_lower(system)), by diagonal blocks of 2, 4, 8 and so on.

    A power series would be shorter, but cancels badly when keys are alike.
    """
    i = tl.arange(0, system.shape[0])
    differing_bits = i[:, None] ^ i[None, :]
    system = tl.where(i[:, None] > i[None, :], system, 0.0)
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -system, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < system.shape[0]:
            joined = tl.dot(
                inverse, tl.where(differing_bits >> level == 1, system, 0.0), input_precision=PRECISION
            )
            inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _load_rows(pointers, valid, WIDTH: tl.constexpr):
    return tl.load(pointers[:, None] + tl.arange(0, WIDTH)[None, :], valid[:, None], 0.0)


@triton.jit
def _inverse_lengths(gram):
    i = tl.arange(0, _C)
    return tl.rsqrt(tl.sum(tl.where(i[:, None] == i[None, :], gram, 0.0), 1) + _EPS)


@triton.jit(do_not_specialize=["has_tiles"])
def _prepare(
    qk, gates, states, matrices, factors, segments, tiles, has_tiles, qk_row, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SIZE: tl.constexpr,
    BV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Compute the parts of a chunk that do not depend on S, with the lengths of Q and K divided out.

    `matrices` gets T beta and Q K' * L. `factors` gets the decay factors of the keys that read the state, of
    the queries, of the keys that write it, and of the state itself.
    """
    tile = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, _C)
    segment = tl.load(tiles + 2 * tile, has_tiles != 0, tile)
    offset = tl.load(tiles + 2 * tile + 1, has_tiles != 0, 0)
    start, length, position, _, source, _ = load_segment(segments, segment)
    dtype: tl.constexpr = qk.dtype.element_ty
    # The loads below run one after the other, so what they need of the slot is sent for now.
    pending = states + (source * (HEADS * V // BV) + head * V // BV) * SIZE + BV * K
    prefetch_to_l2(pending, tl.where((offset == 0) & (length > 0), pending_bytes(position, dtype, K, BV), 0))
    wait_for_previous_kernel()
    if offset - position % _C < length:
        # `token` counts from the segment's first row. The inputs of a negative one are kept in the slot.
        token = offset - position % _C + i
        in_slot = token < 0
        valid = token < length
        _state, old_beta, old_decay, old_k, _v = slot_pointers(
            states, source, head * V // BV, dtype, HEADS * V // BV, SIZE, K, BV
        )
        q_ptrs = qk + (start + token) * qk_row + head // (HEADS // KEY_HEADS) * K
        betas = gates + (start + token) * 2 * HEADS + head
        q = _load_rows(q_ptrs, valid & ~in_slot, K)
        k = _load_rows(tl.where(in_slot, old_k, q_ptrs + KEY_HEADS * K), valid, K)
        beta = tl.load(tl.where(in_slot, old_beta, betas), valid, 0.0)
        log_decay_sum = tl.cumsum(tl.load(tl.where(in_slot, old_decay, betas + HEADS), valid, 0.0), 0)
        gram = dot(k, k.T)
        k_scale = _inverse_lengths(gram)
        q_scale = _inverse_lengths(dot(q, q.T)) * scale
        pair_decay = decay_matrix(log_decay_sum) * k_scale[None, :]
        solve = invert_unit_lower((beta * k_scale)[:, None] * gram * pair_decay, PRECISION) * beta[None, :]
        chunk_head = (start // _C + 2 * segment + offset // _C) * HEADS + head
        matrix = matrices + chunk_head * 2 * _C * _C + i[:, None] * _C + i[None, :]
        tl.store(matrix, solve.to(dtype))
        tl.store(matrix + _C * _C, (q_scale[:, None] * dot(q, k.T) * pair_decay).to(dtype))
        # An unfinished chunk leaves the state as it is.
        total_log_decay = tl.min(log_decay_sum)
        is_complete = offset - position % _C + _C <= length
        factor = factors + chunk_head * 4 * _C + i
        tl.store(factor, tl.exp(log_decay_sum) * k_scale)
        tl.store(factor + _C, tl.exp(log_decay_sum) * q_scale)
        tl.store(
            factor + 2 * _C, tl.where(is_complete, tl.exp(total_log_decay - log_decay_sum) * k_scale, 0.0)
        )
        tl.store(factor + 3 * _C, tl.where(is_complete, tl.exp(total_log_decay), 1.0))


@triton.jit
def _load_inputs(k, v, old_k, old_v, token, wanted, qk_row, v_row, K: tl.constexpr, BV: tl.constexpr):
    """Load the keys and values at `token`, which counts from the segment's first row.

    Those of a negative one are kept in the slot.
    """
    keys = _load_rows(tl.where(token < 0, old_k, k + token * qk_row), wanted, K)
    return keys, _load_rows(tl.where(token < 0, old_v, v + token * v_row), wanted, BV)


@triton.jit
def _store_pending(slot, k, values, beta, decay, wanted):
    """Keep the inputs of an unfinished chunk, given the `slot_pointers`."""
    _, betas, decays, keys, all_values = slot
    tl.store(keys[:, None] + tl.arange(0, k.shape[1])[None, :], k, wanted[:, None])
    tl.store(all_values[:, None] + tl.arange(0, values.shape[1])[None, :], values, wanted[:, None])
    tl.store(betas, beta, wanted)
    tl.store(decays, decay, wanted)


@triton.jit
def _load_prepared(matrices, factors):
    """Load what `_chunk_outputs` needs of `_prepare`'s results."""
    i = tl.arange(0, _C)
    transposed = matrices + i[None, :] * _C + i[:, None]
    key_factors = tl.load(factors + i)[None, :]
    query_factors = tl.load(factors + _C + i)[None, :]
    return tl.load(transposed), tl.load(transposed + _C * _C), key_factors, query_factors


@triton.jit
def _chunk_outputs(rounded, q, k, values, prepared):
    """Return U' and O' for a chunk, from the state at its start in the inputs' dtype."""
    solve, scores, key_factors, query_factors = prepared
    error = values.T - key_factors * dot(rounded, k.T)
    written = dot(error.to(k.dtype), solve)
    return written, dot(written.to(k.dtype), scores, query_factors * dot(rounded, q.T)).to(k.dtype)


@triton.jit
def _scan(
    qk, v, gates, states, matrices, factors, out, segments, qk_row, v_row,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SIZE: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    """Carry one shard of the state through a segment's chunks, and then save it with the unfinished chunk.

    All products are transposed, so that the state stays in the registers that accumulate it.
    """
    shard = tl.program_id(0)
    segment = tl.program_id(1)
    start, length, position, _, source, target = load_segment(segments, segment)
    dtype: tl.constexpr = v.dtype.element_ty
    head = shard * BV // V
    i = tl.arange(0, _C)
    old_slot = slot_pointers(states, source, shard, dtype, HEADS * V // BV, SIZE, K, BV)
    old_state, old_beta, old_decay, old_k, old_v = old_slot
    queries = qk + start * qk_row + head // (HEADS // KEY_HEADS) * K
    keys = queries + KEY_HEADS * K
    v += start * v_row + shard * BV
    gates += start * 2 * HEADS + head
    out += start * (HEADS * V) + shard * BV
    value = tl.arange(0, BV)[:, None]
    chunk_head = (start // _C + 2 * segment) * HEADS + head
    matrices += chunk_head * 2 * _C * _C
    factors += chunk_head * 4 * _C
    # The slot was complete before _prepare let this kernel start, so its state is read before the wait.
    if length == 0:
        wait_for_previous_kernel()
    elif (source == target) & (position % _C + length < _C):
        # The segment only adds to its slot's unfinished chunk, as 15 of 16 decode steps do.
        rounded, is_rounded_right = load_rounded_state(old_state, dtype, K, BV)
        wait_for_previous_kernel()
        token = i - position % _C
        new = (token >= 0) & (token < length)
        beta = tl.load(gates + token * 2 * HEADS, new)
        decay = tl.load(gates + token * 2 * HEADS + HEADS, new)
        prepared = _load_prepared(matrices, factors)
        q = _load_rows(queries + token * qk_row, new, K)
        k, values = _load_inputs(keys, v, old_k, old_v, token, token < length, qk_row, v_row, K, BV)
        if not is_rounded_right:
            rounded = load_state(old_state, dtype, K, BV).to(dtype)
        _store_pending(old_slot, k, values, beta, decay, new)
        _written, read = _chunk_outputs(rounded, q, k, values, prepared)
        tl.store(out + token[None, :] * (HEADS * V) + value, read, new[None, :])
    else:
        state = load_state(old_state, dtype, K, BV)
        wait_for_previous_kernel()
        for first in range(-(position % _C), length, _C):
            token = first + i
            new = (token >= 0) & (token < length)
            q = _load_rows(queries + token * qk_row, new, K)
            k, values = _load_inputs(keys, v, old_k, old_v, token, token < length, qk_row, v_row, K, BV)
            written, read = _chunk_outputs(state.to(dtype), q, k, values, _load_prepared(matrices, factors))
            tl.store(out + token[None, :] * (HEADS * V) + value, read, new[None, :])
            decayed = (written * tl.load(factors + 2 * _C + i)[None, :]).to(dtype)
            state = dot(decayed, k, state * tl.load(factors + 3 * _C))
            matrices += HEADS * 2 * _C * _C
            factors += HEADS * 4 * _C

        # Save the state at the last chunk boundary, and the inputs that came after it.
        token = length - (position + length) % _C + i
        pending = token < length
        k, values = _load_inputs(keys, v, old_k, old_v, token, pending, qk_row, v_row, K, BV)
        beta = tl.load(tl.where(token < 0, old_beta, gates + token * 2 * HEADS), pending)
        decay = tl.load(tl.where(token < 0, old_decay, gates + token * 2 * HEADS + HEADS), pending)
        # With source == target, the stores below overwrite what the first chunk read.
        tl.debug_barrier()
        new_slot = slot_pointers(states, target, shard, dtype, HEADS * V // BV, SIZE, K, BV)
        store_state(new_slot[0], state, dtype)
        _store_pending(new_slot, k, values, beta, decay, pending)


def recur_chunk() -> int:
    """Return the length of a chunk. A slot serves every position of its unfinished one."""
    return CHUNK


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, segments: Segments, out: Tensor) -> None:
    """Write the segments' rows of the gated delta rule to `out`, and update their `states`."""
    _, shards, size = states.shape
    rows, heads, value_dim = v.shape
    key_dim = qk.shape[2]
    shape = qk.shape[1] // 2, heads, key_dim, value_dim, size, heads * value_dim // shards
    has_tiles = segments.longest > 1
    chunks = rows // CHUNK + 2 * len(segments)  # a segment may start and end within a chunk
    work = segments.tiles(CHUNK, CHUNK - 1) if has_tiles else segments.table
    matrices = v.new_empty(chunks, heads, 2, CHUNK, CHUNK)
    factors = gates.new_empty(chunks, heads, 4, CHUNK)
    precision = tiles.precision(v)
    # With so few registers, a Hopper multiprocessor holds 16 programs of `_prepare`, or 3 of `_scan`.
    is_limited = precision == "tf32" and key_dim <= 128
    prepare_limit, scan_limit = ({"maxnreg": 128}, {"maxnreg": 168}) if is_limited else ({}, {})
    options = forward_options(v)
    _prepare[(work.shape[0], heads)](
        qk, gates, states, matrices, factors, segments.table, work, int(has_tiles), qk.stride(0),
        key_dim**-0.5, *shape, precision, num_warps=1, **options, **prepare_limit,
    )  # fmt: skip
    _scan[(shards, len(segments))](
        qk, v, gates, states, matrices, factors, out, segments.table, qk.stride(0), v.stride(0), *shape,
        num_warps=tiles.RECUR_TILE.warps, num_stages=tiles.RECUR_TILE.stages, **options, **scan_limit,
    )  # fmt: skip
