"""The Q8 pool's Triton kernels. They must give the very bits of attention over rounded keys and values."""

import pytest
import torch

from hipfire_kernels import gpu
from hipfire_kernels.layout import Tree
from hipfire_kernels.q8 import Q8Pool, rounded
from tests.kernels.cases import (
    DEVICE,
    HOST,
    INTERPRETED,
    LENGTHS,
    PARENTS,
    dtypes,
    padded,
    rand,
    same,
    short_steps,
)


@dtypes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, about the NaN
@pytest.mark.parametrize("dim", [32, 256])
def test_store_q8(dtype, dim):
    k, v = rand(9, 2, dim, dtype=dtype), rand(9, 4, dim, dtype=dtype)[:, 2:]
    k[:6] *= torch.tensor([0, 1e-9, 1e-5, 1e-3, 1, 1e5], device=DEVICE)[:, None, None]
    v[0, 0, :32] = torch.tensor([127, *range(-15, 16)]) + torch.tensor([0] + [0.5] * 31)  # ties
    v[8, 1, 3] = torch.nan
    pages = torch.randperm(12, dtype=torch.int32)[:9]
    pool, wanted = Q8Pool.empty(12, 2, dim, DEVICE), Q8Pool.empty(12, 2, dim, HOST)
    gpu.store_q8(k, v, pool, pages.to(DEVICE))
    wanted.write(k.cpu(), v.cpu(), pages)
    for got, part in zip(pool, wanted, strict=True):
        assert torch.equal(got.cpu()[pages[:8]], part[pages[:8]])
    assert not pool.read(pages[8:], dtype)[1][0, 1, :32].isfinite().any()


@dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(6, 2, 64)] + [(16, 4, 256), (14, 2, 128), (4, 2, 32)] * (not INTERPRETED)
)
def test_attention_q8(dtype, heads, kv_heads, dim, monkeypatch):
    if INTERPRETED:
        monkeypatch.setitem(gpu.attention.__globals__, "_SPAN", 32)
    tree, rows = Tree(LENGTHS, PARENTS, DEVICE), sum(LENGTHS)
    q, k, v = (rand(rows, n, dim, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    wanted = gpu.attention(q, rounded(k), rounded(v), tree.table, tree.segments, for_backward=True)[0]
    pool, pages = Q8Pool.empty(rows, kv_heads, dim, DEVICE), torch.randperm(rows).to(DEVICE, torch.int32)
    gpu.store_q8(k, v, pool, pages)
    same(gpu.attention_q8(q, pool, pages[tree.table], tree.segments), wanted)
    for taken, step in short_steps(tree, heads // kv_heads, q):
        out = gpu.attention_q8(padded(q[taken], step), pool, pages[tree.table], step)
        same(out[: len(taken)], wanted[taken])
