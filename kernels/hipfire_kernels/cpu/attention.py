"""Causal attention through a table of rows, batched over runs of like shape."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hipfire_kernels.layout import Run, Runs, Tree
from hipfire_kernels.q8 import Q8Pool

_QUERIES = 128  # tokens in a piece of a run
_KEYS = 128  # values are summed in blocks of this many positions, so the order is the same at any length
_SCORES = 1 << 17  # (query token, key) pairs in a batch: bounds memory and keeps it in the cache


class _Batch(NamedTuple):
    queries: Tensor  # [pieces, tokens] rows of q; padding repeats the last
    keys: Tensor  # [pieces * kv heads, positions] vectors of k and v; padding repeats the last
    bias: Tensor  # [pieces, 1, tokens, 1, positions]
    real: Tensor  # [pieces, tokens] bool
    kept: Tensor  # where `real` is true, flattened


def store_kv(k: Tensor, v: Tensor, pool: Tensor, pages: Tensor) -> None:
    pool[0, pages], pool[1, pages] = k, v


def attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, runs: Runs, keep: bool = False
) -> tuple[Tensor]:
    dtype = _operands(q.dtype, q.shape[2], q.shape[1] // k.shape[1], torch.get_num_threads())
    return (_attend(q, k, v, table, runs, dtype),)


def store_q8(k: Tensor, v: Tensor, pool: Q8Pool, pages: Tensor) -> None:
    pool.write(k, v, pages)


def attention_q8(q: Tensor, pool: Q8Pool, table: Tensor, runs: Runs) -> Tensor:
    """Unpacks each page once, however many sequences share it."""
    if "q8" not in runs.memo:
        used = [table[run.sequence, : run.position + run.length] for run in runs.host]
        pages = torch.cat(used).unique()
        runs.memo["q8"] = pages, torch.searchsorted(pages, table[:, : max(map(len, used))].contiguous())
    pages, places = runs.memo["q8"]
    return attention(q, *pool.read(pages, q.dtype), places, runs)[0]


def attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *, tree: Tree) -> tuple[Tensor, ...]:
    dq, dk, dv = torch.empty_like(q), torch.zeros(k.shape), torch.zeros(v.shape)
    scale, kv_heads = q.shape[2] ** -0.5, k.shape[1]
    for batch in _plan(tree.table, tree.runs, kv_heads):
        queries, dout = (_queries(x, batch, kv_heads) for x in (q, grad))
        keys, values = (_keys(x, batch.keys) for x in (k, v))
        dout.view(len(batch.real), kv_heads, batch.real.shape[1], -1).mul_(batch.real[:, None, :, None])
        weights = _weights(torch.bmm(queries, keys.mT).float(), scale, batch)
        dweights = torch.bmm(dout, values.mT).float()
        dscores = torch.ops.aten._softmax_backward_data(dweights, weights, -1, weights.dtype).to(q.dtype)
        _scatter(dq, torch.bmm(dscores, keys).mul_(scale), batch)
        for total, part in (
            (dk, torch.bmm(dscores.mT, queries)),
            (dv, torch.bmm(weights.to(q.dtype).mT, dout)),
        ):
            total.flatten(0, 1).index_add_(0, batch.keys.flatten(), part.flatten(0, 1).float())
    return dq, dk.mul_(scale).to(k.dtype), dv.to(v.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, runs: Runs, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the products' operands."""
    out, kv_heads = torch.empty(q.shape, dtype=q.dtype), k.shape[1]
    for batch in _plan(table, runs, kv_heads):
        queries, keys = _queries(q, batch, kv_heads).to(dtype), _keys(k, batch.keys).to(dtype)
        rows = queries.shape[1]
        if rows % 4:  # only for single tokens: BLAS libraries have other kernels for the odd rows
            queries = torch.nn.functional.pad(queries, (0, 0, 0, -rows % 4))
        weights = _weights(_scores(queries, keys), q.shape[2] ** -0.5, batch).to(dtype)
        blocks = zip(weights.split(_KEYS, 2), batch.keys.split(_KEYS, 1), strict=True)
        total, *rest = (torch.bmm(a.contiguous(), _keys(v, at).to(dtype)) for a, at in blocks)
        for part in rest:
            total = _wide(total).add_(part)
        _scatter(out, total[:, :rows], batch)
    return out


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.dtype != torch.bfloat16:
        return torch.bmm(queries, keys.mT)
    # oneDNN repacks its right operand, so that should be the smaller one.
    turned = queries.shape[1] <= 16
    left, right = (keys, queries.mT) if turned else (queries, keys.mT)
    rounded = torch.bmm(left, right)
    # bfloat16 is too coarse for a score, so a second product recovers what the first one rounded away.
    scores = rounded.float().add_(torch.baddbmm(rounded, left, right, beta=-1))
    return scores.mT.contiguous() if turned else scores


def _weights(scores: Tensor, scale: float, batch: _Batch) -> Tensor:
    pieces, _, tokens, _, positions = batch.bias.shape
    scores.mul_(scale).view(pieces, len(scores) // pieces, tokens, -1, positions).add_(batch.bias)
    return scores.softmax(-1)


def _queries(x: Tensor, batch: _Batch, kv_heads: int) -> Tensor:
    """[pieces * kv heads, tokens * heads per kv head, dim]."""
    taken = (
        x.index_select(0, batch.queries.flatten()).view(*batch.queries.shape, kv_heads, -1).transpose(1, 2)
    )
    return taken.reshape(len(batch.keys), -1, x.shape[2])


def _keys(x: Tensor, at: Tensor) -> Tensor:
    """[pieces * kv heads, positions, dim]."""
    return x.flatten(0, 1).index_select(0, at.flatten()).view(*at.shape, -1)


def _scatter(out: Tensor, grouped: Tensor, batch: _Batch) -> None:
    pieces, tokens = batch.real.shape
    rows = grouped.to(out.dtype).reshape(pieces, len(grouped) // pieces, tokens, -1).transpose(1, 2)
    rows = rows.reshape(-1, *out.shape[1:]).index_select(0, batch.kept)
    out.index_copy_(0, batch.queries.take(batch.kept), rows)


def _plan(table: Tensor, runs: Runs, kv_heads: int) -> list[_Batch]:
    if "attention" not in runs.memo:
        shapes: dict[tuple[int, int], list[Run]] = defaultdict(list)
        for run in runs.host:
            for at in range(0, run.length, _QUERIES):
                length = min(_QUERIES, run.length - at)
                piece = run._replace(start=run.start + at, length=length, position=run.position + at)
                tokens = 1 if length == 1 else length + -length % (4 if length < 16 else 16)
                end = piece.position + length
                shapes[tokens, end + -end % (32 if end < 1024 else 256)].append(piece)
        runs.memo["attention"] = [
            _batch(pieces[at : at + step], tokens, positions, table, kv_heads)
            for (tokens, positions), pieces in shapes.items()
            for step in [max(1, _SCORES // (max(tokens, 16) * positions))]
            for at in range(0, len(pieces), step)
        ]
    return runs.memo["attention"]


def _batch(pieces: list[Run], tokens: int, positions: int, table: Tensor, kv_heads: int) -> _Batch:
    start, length, position, sequence = torch.tensor(pieces).T[:4, :, None]
    offsets, at = torch.arange(tokens).minimum(length - 1), torch.arange(positions)
    keys = table[sequence, at.minimum(position + length - 1)].long()
    keys = (keys[:, None] * kv_heads + torch.arange(kv_heads)[:, None]).flatten(0, 1)
    bias = torch.where(at > (position + offsets)[..., None], -torch.inf, 0.0)
    real = torch.arange(tokens) < length
    return _Batch(start + offsets, keys, bias[:, None, :, None], real, real.flatten().nonzero()[:, 0])


@cache
def _operands(dtype: torch.dtype, dim: int, group: int, threads: int) -> torch.dtype:
    """The fastest type in which this CPU sums a row alike in every batch shape.

    Failing all, float64, whose differences almost always round away.
    """
    tokens, cpu = 300, torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(tokens, heads, dim, generator=generator).to(dtype) for heads in (2 * group, 2, 2))

    def in_cuts_of(size: int, operands: torch.dtype) -> Tensor:
        runs = [Run(at, min(size, tokens - at), at, 0, 0, 0) for at in range(0, tokens, size)]
        return _attend(q, k, v, torch.arange(tokens)[None], Runs.of(runs, cpu), operands)

    # Below this head size, torch sends the smallest bfloat16 products through a loop of its own.
    native = dtype == torch.bfloat16 and dim >= 64 and torch.cpu._is_avx512_bf16_supported()
    for operands in [torch.bfloat16] * native + [torch.float32]:
        whole = in_cuts_of(tokens, operands)
        if all(torch.equal(in_cuts_of(size, operands), whole) for size in (1, 3, 11, 40)):
            return operands
    return torch.float64
