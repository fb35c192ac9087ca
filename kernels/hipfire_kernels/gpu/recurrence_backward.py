"""The gradients of the gated delta rule over a tree, in the notation of `recurrence`.

Chunks start with each segment here, since gradients need not match any sampled bits. There are four kernels:

- `_solve` finds T and G for every chunk.
- `_scan_forward` finds S and U, from the first chunk to the last.
- `_scan_backward` finds the gradients of S and U, from the last chunk to the first.
- `_gradients` finds the gradients of the inputs, for all chunks in parallel.
"""

import functools
import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, dot, load_segment
from hipfire_kernels.gpu.recurrence import decay_matrix, invert_unit_lower, recur
from hipfire_kernels.gpu.rows import rms_norm, rms_norm_backward
from hipfire_kernels.gpu.state_slots import CHUNK, boundary_states
from hipfire_kernels.gpu.tiles import delta_backward_tile, precision
from hipfire_kernels.layout import L2_NORM_EPS, Segment, Segments, Tree, sum_into_parents, upload


@triton.jit
def _chunk_rows(start, length, first, C: tl.constexpr):
    """Return a chunk's rows and a mask of those that exist, as column vectors."""
    token = first + tl.arange(0, C)[:, None]
    return start + token, token < length


@triton.jit
def _load_qk(
    qk,
    rows,
    valid,
    head,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    QUERIES: tl.constexpr,
):
    vector = (2 * rows + (0 if QUERIES else 1)) * KEY_HEADS + head // (HEADS // KEY_HEADS)
    return tl.load(qk + vector * K + tl.arange(0, K)[None, :], valid, 0.0)


@triton.jit
def _solve(
    qk, gates, inverses, sums, segments, tiles,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    start, length, _, _, _, _ = load_segment(segments, tl.load(tiles + 2 * chunk))
    first = tl.load(tiles + 2 * chunk + 1)
    i = tl.arange(0, C)
    rows, valid = _chunk_rows(start, length, first, C)
    k = _load_qk(qk, rows, valid, head, KEY_HEADS, HEADS, K, False)
    beta = tl.load(gates + rows * 2 * HEADS + head, valid, 0.0)
    log_decay_sum = tl.cumsum(
        tl.load(gates + ((start + first + i) * 2 + 1) * HEADS + head, first + i < length, 0.0), 0
    )
    tl.store(sums + (chunk * HEADS + head) * C + i, log_decay_sum)
    inverse = invert_unit_lower(beta * dot(k, k.T) * decay_matrix(log_decay_sum), PRECISION)
    tl.store(inverses + ((chunk * HEADS + head) * C + i[:, None]) * C + i[None, :], inverse.to(k.dtype))


@triton.jit
def _scan_forward(
    qk, v, gates, states, inverses, sums, starts, written, segments, first_chunks, v_row,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    start, length, _, _, source, target = load_segment(segments, tl.program_id(2))
    head = tl.program_id(1)
    i = tl.arange(0, C)
    value = tl.program_id(0) * BV + tl.arange(0, BV)
    state_offsets = value[None, :] * K + tl.arange(0, K)[:, None]
    state = tl.load(states + (source * HEADS + head) * V * K + state_offsets)  # transposed: [K, BV]
    base = tl.load(first_chunks + target - 1).to(tl.int64)
    for number in range(tl.cdiv(length, C)):
        chunk_head = (base + number) * HEADS + head
        rows, valid = _chunk_rows(start, length, number * C, C)
        k = _load_qk(qk, rows, valid, head, KEY_HEADS, HEADS, K, False)
        log_decay_sum = tl.load(sums + chunk_head * C + i)[:, None]
        total_log_decay = tl.load(sums + chunk_head * C + C - 1)
        rounded = state.to(k.dtype)
        tl.store(starts + chunk_head * V * K + state_offsets, rounded)
        error = tl.load(v + rows * v_row + head * V + value[None, :], valid, 0.0) - tl.exp(
            log_decay_sum
        ) * dot(k, rounded)
        error *= tl.load(gates + rows * 2 * HEADS + head, valid, 0.0)
        u = dot(tl.load(inverses + (chunk_head * C + i[:, None]) * C + i[None, :]), error.to(k.dtype))
        tl.store(written + (chunk_head * C + i[:, None]) * V + value[None, :], u.to(k.dtype))
        state = dot(
            k.T, (u * tl.exp(total_log_decay - log_decay_sum)).to(k.dtype), state * tl.exp(total_log_decay)
        )
    tl.store(states + (target * HEADS + head) * V * K + state_offsets, state)


@triton.jit
def _scan_backward(
    qk, dout, gates, dstates, dsources, inverses, sums, dends, dwritten, segments, first_chunks, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    start, length, _, _, _, target = load_segment(segments, tl.program_id(2))
    head = tl.program_id(1)
    i = tl.arange(0, C)
    value = tl.program_id(0) * BV + tl.arange(0, BV)
    state_offsets = value[None, :] * K + tl.arange(0, K)[:, None]
    dstate = tl.load(dstates + (target * HEADS + head) * V * K + state_offsets)
    base = tl.load(first_chunks + target - 1).to(tl.int64)
    count = tl.cdiv(length, C)
    for back in range(count):
        number = count - 1 - back
        chunk_head = (base + number) * HEADS + head
        rows, valid = _chunk_rows(start, length, number * C, C)
        q = _load_qk(qk, rows, valid, head, KEY_HEADS, HEADS, K, True)
        k = _load_qk(qk, rows, valid, head, KEY_HEADS, HEADS, K, False)
        log_decay_sum = tl.load(sums + chunk_head * C + i)
        total_log_decay = tl.load(sums + chunk_head * C + C - 1)
        do = tl.load(dout + (rows * HEADS + head) * V + value[None, :], valid, 0.0)
        rounded = dstate.to(k.dtype)
        tl.store(dends + chunk_head * V * K + state_offsets, rounded)
        pair_decay_t = tl.where(
            i[:, None] <= i[None, :],
            tl.exp(tl.minimum(log_decay_sum[None, :] - log_decay_sum[:, None], 0.0)),
            0.0,
        )
        du = dot(
            (dot(k, q.T) * pair_decay_t * scale).to(k.dtype),
            do,
            tl.exp(total_log_decay - log_decay_sum)[:, None] * dot(k, rounded),
        )
        du = dot(tl.load(inverses + (chunk_head * C + i[None, :]) * C + i[:, None]), du.to(k.dtype))
        tl.store(dwritten + (chunk_head * C + i[:, None]) * V + value[None, :], du.to(k.dtype))
        dv = du * tl.load(gates + rows * 2 * HEADS + head, valid, 0.0)
        decay = tl.exp(log_decay_sum)[:, None]
        dstate = dot(q.T, (do * (decay * scale)).to(k.dtype), dstate * tl.exp(total_log_decay))
        dstate = dot(k.T, (dv * -decay).to(k.dtype), dstate)
    tl.store(dsources + (target * HEADS + head) * V * K + state_offsets, dstate)


@triton.jit
def _gradients(
    qk, dout, gates, sums, starts, dends, written, dwritten, dqk, dv, dgates, segments, tiles, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BV: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    start, length, _, _, _, _ = load_segment(segments, tl.load(tiles + 2 * chunk))
    first = tl.load(tiles + 2 * chunk + 1)
    chunk_head = chunk * HEADS + head
    i = tl.arange(0, C)
    key = tl.arange(0, K)[None, :]
    rows, valid = _chunk_rows(start, length, first, C)
    beta = tl.load(gates + rows * 2 * HEADS + head, valid, 0.0)
    # A key is used twice: to read what the state holds, and to write.
    dq = tl.zeros((C, K), tl.float32)
    dread = tl.zeros((C, K), tl.float32)
    dwrite = tl.zeros((C, K), tl.float32)
    dqk_scores = tl.zeros((C, C), tl.float32)
    dkk_scores = tl.zeros((C, C), tl.float32)
    dbeta = tl.zeros((C,), tl.float32)
    carried = 0.0
    for block in range(0, V, BV):
        value = block + tl.arange(0, BV)
        state = tl.load(starts + (chunk_head * V + value[:, None]) * K + key)
        dend = tl.load(dends + (chunk_head * V + value[:, None]) * K + key)
        u = tl.load(written + (chunk_head * C + i[:, None]) * V + value[None, :])
        du = tl.load(dwritten + (chunk_head * C + i[:, None]) * V + value[None, :]).to(tl.float32)
        do = tl.load(dout + (rows * HEADS + head) * V + value[None, :], valid, 0.0)
        tl.store(dv + (rows * HEADS + head) * V + value[None, :], (du * beta).to(u.dtype), valid)
        dbeta += tl.sum(du * u.to(tl.float32), 1)
        carried += tl.sum(state.to(tl.float32) * dend.to(tl.float32))
        minus_dv = (du * -beta).to(u.dtype)
        dq = dot(do, state, dq)
        dread = dot(minus_dv, state, dread)
        dwrite = dot(u, dend, dwrite)
        dqk_scores = dot(do, u.T, dqk_scores)
        dkk_scores = dot(minus_dv, u.T, dkk_scores)
    q = _load_qk(qk, rows, valid, head, KEY_HEADS, HEADS, K, True)
    k = _load_qk(qk, rows, valid, head, KEY_HEADS, HEADS, K, False)
    log_decay_sum = tl.load(sums + chunk_head * C + i)
    total_log_decay = tl.load(sums + chunk_head * C + C - 1)
    pair_decay = decay_matrix(log_decay_sum)
    dqk_scores = (dqk_scores * pair_decay * scale).to(k.dtype)
    dkk_scores = tl.where(i[:, None] > i[None, :], dkk_scores * pair_decay, 0.0).to(k.dtype)
    dwrite *= tl.exp(total_log_decay - log_decay_sum)[:, None]
    dtotal_log_decay = carried * tl.exp(total_log_decay) + tl.sum(dwrite * k)
    dq = dot(dqk_scores, k, dq * (tl.exp(log_decay_sum) * scale)[:, None])
    dread = dot(dkk_scores, k, dread * tl.exp(log_decay_sum)[:, None])
    dwrite = dot(dkk_scores.T, k, dot(dqk_scores.T, q, dwrite))
    dlog_decay_sum = tl.sum(dq * q + (dread - dwrite) * k, 1)
    tl.store(dqk + (2 * rows * HEADS + head) * K + key, dq.to(k.dtype), valid)
    tl.store(dqk + ((2 * rows + 1) * HEADS + head) * K + key, (dread + dwrite).to(k.dtype), valid)
    tl.store(dgates + rows * 2 * HEADS + head, dbeta[:, None] / tl.maximum(beta, 1e-30), valid)
    ddecay = tl.sum(tl.where(i[None, :] >= i[:, None], dlog_decay_sum[None, :], 0.0), 1) + dtotal_log_decay
    tl.store(dgates + (2 * rows + 1) * HEADS + head, ddecay[:, None], valid)


def recur_backward(
    grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor, inherited: list[Tensor], dstates: Tensor, tree: Tree
) -> tuple[Tensor, ...]:
    """Return the gradients of qk, v and the gates."""
    dim = qk.shape[2]
    # With this weight and epsilon, an RMS norm scales a vector to unit length.
    norm_args = (gates.new_full((dim,), dim**-0.5), L2_NORM_EPS / dim, None)
    dqk, dv, dgates = _backward(grad, rms_norm(qk, *norm_args), v, gates, inherited, dstates, tree)
    return rms_norm_backward(dqk, qk, *norm_args)[0], dv, dgates


def _settled_states(qk: Tensor, v: Tensor, gates: Tensor, inherited: list[Tensor], tree: Tree) -> Tensor:
    """Return the states [inherited, heads, value dim, key dim] after the last token of each inherited slot.

    A slot holds the state at a chunk boundary. A chunk of tokens that neither write nor decay brings it to
    the next boundary.
    """
    memo = tree.segments.memo
    if "settling" not in memo:
        idle = [
            Segment(i * CHUNK, CHUNK, segment.position + segment.length, 0, i, i)
            for i, segment in enumerate(tree.inherited)
        ]
        memo["settling"] = Segments.of(idle, v.device)
    slots = torch.stack(inherited)
    qk, v, gates = (x.new_zeros(len(slots) * CHUNK, *x.shape[1:]) for x in (qk, v, gates))
    recur(qk, v, gates, slots, memo["settling"], torch.empty_like(v))
    return boundary_states(slots, v.shape[1], qk.shape[2], v.shape[2], v.dtype)


def _backward(
    grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor, inherited: list[Tensor], dstates: Tensor, tree: Tree
) -> tuple[Tensor, ...]:
    _, heads, value_dim = v.shape
    key_heads = qk.shape[1] // 2
    key_dim = qk.shape[2]
    tile = delta_backward_tile(grad)
    grad = grad.contiguous()
    scale = key_dim**-0.5
    segments = tree.segments
    size = tile.rows
    block = min(tile.columns, value_dim)
    tiles = segments.tiles(tile.rows)
    shape = key_heads, heads, key_dim, value_dim, size
    if "first_chunks" not in segments.memo:
        counts = (cdiv(segment.length, size) for segment in segments.host)
        segments.memo["first_chunks"] = upload([0, *itertools.accumulate(counts)], tiles.device)
    first_chunks = segments.memo["first_chunks"]
    chunks = len(tiles)
    inverses = grad.new_empty(chunks, heads, size, size)
    sums = gates.new_empty(chunks, heads, size)
    starts, dends = grad.new_empty(2, chunks, heads, value_dim, key_dim)
    written, dwritten = grad.new_empty(2, chunks, heads, size, value_dim)
    states = torch.zeros_like(dstates)
    if inherited:
        states[-len(inherited) :] = _settled_states(qk, v, gates, inherited, tree)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    _solve[(chunks, heads)](
        qk, gates, inverses, sums, segments.table, tiles, *shape[:3], size, precision(v), **options
    )
    for level in tree.levels:
        _scan_forward[(value_dim // block, heads, len(level.segments))](
            qk, v, gates, states, inverses, sums, starts, written, level.segments.table, first_chunks,
            v.stride(0), *shape, block, **options,
        )  # fmt: skip
    dsources = states  # reuses the memory of the forward states
    for level in reversed(tree.levels):
        _scan_backward[(value_dim // block, heads, len(level.segments))](
            qk, grad, gates, dstates, dsources, inverses, sums, dends, dwritten, level.segments.table,
            first_chunks, scale, *shape, block, **options,
        )  # fmt: skip
        sum_into_parents(dsources, dstates, level)
    dqk = qk.new_empty(len(qk), 2 * heads, key_dim)
    dv = v.new_empty(v.shape)
    dgates = torch.empty_like(gates)
    _gradients[(chunks, heads)](
        qk, grad, gates, sums, starts, dends, written, dwritten, dqk, dv, dgates, segments.table, tiles,
        scale, *shape, block, num_warps=8, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    return functools.reduce(torch.add, dqk.unflatten(1, (2 * key_heads, -1)).unbind(2)), dv, dgates
