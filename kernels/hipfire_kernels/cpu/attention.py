"""Causal attention through a page table.

Segments are cut into pieces, and pieces that pad to the same numbers of queries and keys form one batched
product. With a window, a piece's keys start at the first block that it sees.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hipfire_kernels.layout import PLAIN_ATTENTION, AttentionOptions, Segment, Segments, Tree
from hipfire_kernels.q8 import Q8Pool

_PIECE_TOKENS = 128  # the most query tokens in one piece of a segment
# Values are summed in blocks of this many positions, so the order is the same at any length.
_KEY_BLOCK = 128
# The most (query token, key) pairs in a batch. This keeps the scores in the CPU cache.
_MAX_SCORES = 1 << 17
# A sink goes before the scores, in whole SIMD vectors, so that each keeps its lane in the softmax.
_SINK_COLUMNS = 32


class _AttentionBatch(NamedTuple):
    """Indices for pieces of one padded shape. A vector is one head of one token."""

    queries: Tensor  # [pieces * kv heads, padded tokens * heads per kv head] vectors of q
    keys: Tensor  # [pieces * kv heads, positions] vectors of k and v; padding repeats the nearest
    bias: Tensor  # [pieces, 1, tokens, 1, positions]: the causal mask
    is_real: Tensor  # which of `queries` are not padding
    real_index: Tensor  # the flat indices at which `is_real` is true
    targets: Tensor  # `queries` at those indices
    bags: Tensor | None  # for single tokens: where each key block starts in the flattened weights


class _AttentionMethod(NamedTuple):
    """A way to compute attention. `_choose_method` finds one that is batch invariant on this CPU."""

    operand_dtype: torch.dtype
    # With this, a single token sums its values where they lie, which saves copying them.
    use_embedding_bag: bool = False


def store_kv(k: Tensor, v: Tensor, pool: Tensor, pages: Tensor) -> None:
    """Write each row's key and value to its page of the pool."""
    pool[0, pages] = k
    pool[1, pages] = v


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    segments: Segments,
    options: AttentionOptions = PLAIN_ATTENTION,
    for_backward: bool = False,
) -> tuple[Tensor]:
    """Attend causally. The backward pass recomputes the attention weights, so nothing is saved for it."""
    method = _choose_method(q.dtype, q.shape[2], q.shape[1] // k.shape[1], torch.get_num_threads())
    return (_attend(q, k, v, table, segments, options, method),)


def store_q8(k: Tensor, v: Tensor, pool: Q8Pool, pages: Tensor) -> None:
    """Quantise each row's key and value into its page of the pool."""
    pool.write(k, v, pages)


def attention_q8(
    q: Tensor, pool: Q8Pool, table: Tensor, segments: Segments, options: AttentionOptions = PLAIN_ATTENTION
) -> Tensor:
    """Attend over a quantised pool. Each page is dequantised once, however many sequences share it."""
    name = "q8", options.window
    if name not in segments.memo:
        seen = [
            (segment.sequence, slice(options.first_key(segment.position), segment.position + segment.length))
            for segment in segments.host
        ]
        pages = torch.cat([table[index] for index in seen]).unique()
        local_table = torch.empty(len(table), max(keys.stop for _, keys in seen), dtype=torch.int64)
        for index in seen:
            local_table[index] = torch.searchsorted(pages, table[index])
        segments.memo[name] = pages, local_table
    pages, local_table = segments.memo[name]
    return attention(q, *pool.read(pages, q.dtype), local_table, segments, options)[0]


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *saved: Tensor,
    tree: Tree,
    options: AttentionOptions = PLAIN_ATTENTION,
) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v."""
    q, k, v, grad = (x.contiguous() for x in (q, k, v, grad))
    dq = torch.empty_like(q)
    dk = torch.zeros(k.shape)
    dv = torch.zeros(v.shape)
    scale = options.scale or q.shape[2] ** -0.5
    for batch in _batches(tree.table, tree.segments, q.shape[1], k.shape[1], options):
        queries, dout = (_gather(x, batch.queries) for x in (q, grad))
        keys, values = (_gather(x, batch.keys) for x in (k, v))
        dout.mul_(batch.is_real[..., None])
        weights = _softmax_weights(torch.bmm(queries, keys.mT).float(), scale, options.sinks, batch)
        dweights = torch.bmm(dout, values.mT).float()
        dscores = torch.ops.aten._softmax_backward_data(dweights, weights, -1, weights.dtype).to(q.dtype)
        _scatter(dq, torch.bmm(dscores, keys).mul_(scale), batch)
        for total, part in (
            (dk, torch.bmm(dscores.mT, queries)),
            (dv, torch.bmm(weights.to(q.dtype).mT, dout)),
        ):
            total.flatten(0, 1).index_add_(0, batch.keys.flatten(), part.flatten(0, 1).float())
    return dq, dk.mul_(scale).to(k.dtype), dv.to(v.dtype)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    segments: Segments,
    options: AttentionOptions,
    method: _AttentionMethod,
) -> Tensor:
    out = torch.empty(q.shape, dtype=q.dtype)
    dtype = method.operand_dtype
    scale = options.scale or q.shape[2] ** -0.5
    q = q.contiguous()  # otherwise each gather would copy the whole tensor
    k = k.contiguous()
    v = v.contiguous()
    for batch in _batches(table, segments, q.shape[1], k.shape[1], options):
        queries = _gather(q, batch.queries).to(dtype)
        keys = _gather(k, batch.keys).to(dtype)
        weights = _softmax_weights(_scores(queries, keys), scale, options.sinks, batch).to(dtype)
        if method.use_embedding_bag and batch.bags is not None:
            out.flatten(0, 1).index_copy_(0, batch.targets, _sum_in_order(_bag_sums(weights, v, batch)))
        else:
            blocks = zip(weights.split(_KEY_BLOCK, 2), batch.keys.split(_KEY_BLOCK, 1), strict=True)
            sums = (torch.bmm(block.contiguous(), _gather(v, index).to(dtype)) for block, index in blocks)
            _scatter(out, _sum_in_order(sums), batch)
    return out


def _bag_sums(weights: Tensor, v: Tensor, batch: _AttentionBatch) -> tuple[Tensor, ...]:
    """Return each key block's weighted sum of values, for the query vectors that are not padding."""
    weights = weights.flatten(0, 1).index_select(0, batch.real_index)
    # This index is not cached, because it holds a number for every head and position of the step.
    keys = batch.keys[:, None].expand(-1, len(weights) // len(batch.keys), -1).flatten()
    sums = F.embedding_bag(
        keys, v.flatten(0, 1), batch.bags, mode="sum", per_sample_weights=weights.flatten()
    )
    return sums.view(len(weights), -1, v.shape[2]).unbind(1)


def _sum_in_order(blocks: Iterable[Tensor]) -> Tensor:
    return reduce(lambda total, block: _widen(total).add_(block), blocks)


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.dtype != torch.bfloat16:
        return torch.bmm(queries, keys.mT)
    # oneDNN repacks its right operand, so that should be the smaller one.
    transposed = queries.shape[1] <= 16
    left, right = (keys, queries.mT) if transposed else (queries, keys.mT)
    rounded = torch.bmm(left, right)
    # bfloat16 is too coarse for a score, so a second product recovers what the first one rounded away.
    scores = rounded.float().add_(torch.baddbmm(rounded, left, right, beta=-1))
    return scores.mT.contiguous() if transposed else scores


def _softmax_weights(scores: Tensor, scale: float, sinks: Tensor | None, batch: _AttentionBatch) -> Tensor:
    pieces, _, tokens, _, positions = batch.bias.shape
    grouped = scores.view(pieces, len(scores) // pieces, tokens, -1, positions)
    torch.add(batch.bias, grouped, alpha=scale, out=grouped)
    if sinks is None:
        return scores.softmax(-1)
    logits = F.pad(scores, (_SINK_COLUMNS, 0), value=-torch.inf)
    logits[..., 0] = sinks[batch.queries % len(sinks)]
    return logits.softmax(-1)[..., _SINK_COLUMNS:].contiguous()


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, -1)


def _scatter(out: Tensor, grouped: Tensor, batch: _AttentionBatch) -> None:
    rows = grouped.flatten(0, 1).index_select(0, batch.real_index).to(out.dtype)
    out.flatten(0, 1).index_copy_(0, batch.targets, rows)


def _batches(
    table: Tensor, segments: Segments, heads: int, kv_heads: int, options: AttentionOptions
) -> list[_AttentionBatch]:
    """Cut the segments into pieces and batch the pieces by padded shape, once for all layers of a kind."""
    name = "attention", heads, kv_heads, options.window
    if name not in segments.memo:
        shapes: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in segments.host:
            for offset in range(0, segment.length, _PIECE_TOKENS):
                length = min(_PIECE_TOKENS, segment.length - offset)
                piece = segment._replace(
                    start=segment.start + offset, length=length, position=segment.position + offset
                )
                tokens = 1 if length == 1 else length + -length % (4 if length < 16 else 16)
                keys = piece.position + length - options.first_key(piece.position) // _KEY_BLOCK * _KEY_BLOCK
                shapes[tokens, keys + -keys % (32 if keys < 1024 else 256)].append(piece)
        segments.memo[name] = [
            _build_batch(pieces[offset : offset + step], tokens, positions, table, heads, kv_heads, options)
            for (tokens, positions), pieces in shapes.items()
            for step in [max(1, _MAX_SCORES // (max(tokens, 16) * positions))]
            for offset in range(0, len(pieces), step)
        ]
    return segments.memo[name]


def _build_batch(
    pieces: list[Segment],
    tokens: int,
    positions: int,
    table: Tensor,
    heads: int,
    kv_heads: int,
    options: AttentionOptions,
) -> _AttentionBatch:
    start, length, position, sequence = torch.tensor(pieces).T[:4, :, None]
    offsets = torch.arange(tokens).minimum(length - 1)
    first = torch.tensor([options.first_key(piece.position) for piece in pieces])[:, None]
    key_positions = first // _KEY_BLOCK * _KEY_BLOCK + torch.arange(positions)
    keys = table[sequence, key_positions.clamp(first, position + length - 1)].long()
    keys = (keys[:, None] * kv_heads + torch.arange(kv_heads)[:, None]).flatten(0, 1)
    distances = (position + offsets)[..., None] - key_positions[:, None]
    hidden = (distances < 0) | (distances >= options.window) if options.window else distances < 0
    bias = torch.where(hidden, -torch.inf, 0.0)
    group = heads // kv_heads
    bags = None
    # Pad to a multiple of 4 rows, because BLAS libraries use other kernels for the leftover rows.
    rows = torch.arange(tokens * group + -tokens * group % 4)
    is_real = (rows < length * group).repeat_interleave(kv_heads, 0)
    rows = rows.minimum(length * group - 1)
    queries = (start + rows // group) * heads + rows % group
    queries = (queries[:, None] + torch.arange(0, heads, group)[:, None]).flatten(0, 1)
    if tokens == 1:
        bags = (
            torch.arange(len(pieces) * heads)[:, None] * positions + torch.arange(0, positions, _KEY_BLOCK)
        ).flatten()
    real_index = is_real.flatten().nonzero()[:, 0]
    return _AttentionBatch(
        queries, keys, bias[:, None, :, None], is_real, real_index, queries.take(real_index), bags
    )


@cache
def _choose_method(dtype: torch.dtype, dim: int, group: int, threads: int) -> _AttentionMethod:
    """Return the fastest method that gives a row the same bits in every batch shape on this CPU.

    The last resort is float64, whose differences almost always round away.
    """
    tokens = 300
    cpu = torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(tokens, heads, dim, generator=generator).to(dtype) for heads in (2 * group, 2, 2))

    def in_chunks_of(size: int, method: _AttentionMethod) -> Tensor:
        segments = [
            Segment(offset, min(size, tokens - offset), offset, 0, 0, 0) for offset in range(0, tokens, size)
        ]
        return _attend(
            q, k, v, torch.arange(tokens)[None], Segments.of(segments, cpu), PLAIN_ATTENTION, method
        )

    # Below this head size, torch sends the smallest bfloat16 products through a loop of its own.
    native = dtype == torch.bfloat16 and dim >= 64 and torch.cpu._is_avx512_bf16_supported()
    methods = [_AttentionMethod(torch.float32)]
    if native:
        methods.insert(0, _AttentionMethod(torch.bfloat16))
    if dtype == torch.float32:
        methods.insert(0, _AttentionMethod(torch.float32, use_embedding_bag=True))
    for method in methods:
        whole = in_chunks_of(tokens, method)
        if all(torch.equal(in_chunks_of(size, method), whole) for size in (1, 3, 11, 40)):
            return method
    return _AttentionMethod(torch.float64)
