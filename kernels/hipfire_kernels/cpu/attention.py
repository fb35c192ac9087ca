"""Causal attention through a table of rows, batched over runs of like shape."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hipfire_kernels.layout import Run, Runs, Tree

_QUERIES = 128  # tokens in a piece of a run
_KEYS = 128  # values are summed in blocks of this many positions, so the order is the same at any length
_SCORES = 1 << 17  # (query token, key) pairs in a batch: bounds memory and keeps it in the cache


class _Batch(NamedTuple):
    queries: Tensor  # [pieces, tokens] rows of q; padding repeats the last
    keys: Tensor  # [pieces, positions] rows of k and v; padding repeats the last
    bias: Tensor  # [pieces, 1, tokens, 1, positions]
    real: Tensor  # [pieces, tokens] bool


def store_kv(k: Tensor, v: Tensor, pool: Tensor, pages: Tensor) -> None:
    pool[0, pages], pool[1, pages] = k, v


def attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, runs: Runs, keep: bool = False
) -> tuple[Tensor]:
    dtype = _accumulator(q.shape[2], q.shape[1] // k.shape[1], torch.get_num_threads())
    return (_attend(q, k, v, table, runs, dtype),)


def attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *, tree: Tree) -> tuple[Tensor, ...]:
    dq, dk, dv = torch.empty_like(q), torch.zeros(k.shape), torch.zeros(v.shape)
    scale, kv_heads = q.shape[2] ** -0.5, k.shape[1]
    for batch in _plan(tree.table, tree.runs):
        queries, dout = (_gather(x, batch.queries, kv_heads, q.dtype) for x in (q, grad))
        keys, values = (_gather(x, batch.keys, kv_heads, q.dtype) for x in (k, v))
        dout.view(len(batch.real), kv_heads, batch.real.shape[1], -1).mul_(batch.real[:, None, :, None])
        weights = _weights(torch.bmm(queries, keys.mT).float(), scale, batch)
        dweights = torch.bmm(dout, values.mT).float()
        dscores = torch.ops.aten._softmax_backward_data(dweights, weights, -1, weights.dtype).to(q.dtype)
        _scatter(dq, torch.bmm(dscores, keys).mul_(scale), batch)
        for total, part in (
            (dk, torch.bmm(dscores.mT, queries)),
            (dv, torch.bmm(weights.to(q.dtype).mT, dout)),
        ):
            rows = part.unflatten(0, (-1, kv_heads)).transpose(1, 2).flatten(0, 1)
            total.index_add_(0, batch.keys.flatten(), rows.float())
    return dq, dk.mul_(scale).to(k.dtype), dv.to(v.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor, runs: Runs, dtype: torch.dtype) -> Tensor:
    out, kv_heads = torch.empty(q.shape, dtype=q.dtype), k.shape[1]
    for batch in _plan(table, runs):
        queries = _gather(q, batch.queries, kv_heads, dtype)
        keys, values = (_gather(x, batch.keys, kv_heads, dtype) for x in (k, v))
        rows = queries.shape[1]
        if rows % 4:  # only for single tokens: BLAS libraries have other kernels for the odd rows
            queries = torch.nn.functional.pad(queries, (0, 0, 0, -rows % 4))
        weights = _weights(torch.bmm(queries, keys.mT), q.shape[2] ** -0.5, batch)
        total = torch.bmm(weights[..., :_KEYS], values[:, :_KEYS])
        for at in range(_KEYS, keys.shape[1], _KEYS):
            total += torch.bmm(weights[..., at : at + _KEYS], values[:, at : at + _KEYS])
        _scatter(out, total[:, :rows], batch)
    return out


def _weights(scores: Tensor, scale: float, batch: _Batch) -> Tensor:
    pieces, _, tokens, _, positions = batch.bias.shape
    scores.mul_(scale).view(pieces, len(scores) // pieces, tokens, -1, positions).add_(batch.bias)
    return scores.softmax(-1)


def _gather(x: Tensor, rows: Tensor, kv_heads: int, dtype: torch.dtype) -> Tensor:
    """[pieces * kv heads, tokens * heads per kv head, dim]."""
    taken = x.index_select(0, rows.flatten()).view(*rows.shape, kv_heads, -1).transpose(1, 2)
    taken = torch.empty(taken.shape, dtype=dtype).copy_(taken)
    return taken.view(len(rows) * kv_heads, -1, x.shape[2])


def _scatter(out: Tensor, grouped: Tensor, batch: _Batch) -> None:
    pieces, tokens = batch.real.shape
    rows = grouped.to(out.dtype).reshape(pieces, len(grouped) // pieces, tokens, -1).transpose(1, 2)
    out[batch.queries[batch.real]] = rows[batch.real].view(-1, *out.shape[1:])


def _plan(table: Tensor, runs: Runs) -> list[_Batch]:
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
            _batch(pieces[at : at + step], tokens, positions, table)
            for (tokens, positions), pieces in shapes.items()
            for step in [max(1, _SCORES // (max(tokens, 16) * positions))]
            for at in range(0, len(pieces), step)
        ]
    return runs.memo["attention"]


def _batch(pieces: list[Run], tokens: int, positions: int, table: Tensor) -> _Batch:
    start, length, position, sequence = torch.tensor(pieces).T[:4, :, None]
    offsets, at = torch.arange(tokens).minimum(length - 1), torch.arange(positions)
    keys = table[sequence, at.minimum(position + length - 1)].long()
    bias = torch.where(at > (position + offsets)[..., None], -torch.inf, 0.0)
    return _Batch(start + offsets, keys, bias[:, None, :, None], torch.arange(tokens) < length)


@cache
def _accumulator(dim: int, group: int, threads: int) -> torch.dtype:
    """float32 if this BLAS sums a row alike in every batch shape; else float64, whose error rounds away."""
    tokens, cpu = 300, torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(tokens, heads, dim, generator=generator) for heads in (2 * group, 2, 2))
    table = torch.arange(tokens)[None]

    def in_cuts_of(size: int) -> Tensor:
        runs = [Run(at, min(size, tokens - at), at, 0, 0, 0) for at in range(0, tokens, size)]
        return _attend(q, k, v, table, Runs.of(runs, cpu), torch.float32)

    whole = in_cuts_of(tokens)
    return (
        torch.float32
        if all(torch.equal(in_cuts_of(size), whole) for size in (1, 3, 11, 40))
        else torch.float64
    )
