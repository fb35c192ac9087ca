"""Windows, sinks and scales in the CPU kernels: against the formula, in any batch, and at a window's cost."""

import importlib

import pytest
import torch

from hipfire_kernels import cpu, ops
from hipfire_kernels.layout import AttentionOptions, Segment, Segments, Tree
from hipfire_kernels.q8 import Q8Pool, rounded

kernels = importlib.import_module("hipfire_kernels.cpu.attention")
HOST = torch.device("cpu")
OPTIONS = [(1, None, False), (7, 0.3, True), (130, None, True), (None, 0.05, True), (200, None, False)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def formula(q, k, v, tree, options):
    """Attention as one masked softmax over all rows of the tree."""
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    for segment in tree.segments.host:
        for offset in range(segment.length):
            path = tree.table[segment.sequence, : segment.position + offset + 1]
            sees[segment.start + offset, path[-(options.window or len(path)) :]] = True
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (options.scale or q.shape[2] ** -0.5)
    powers = scores.exp() * sees
    sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", powers / (powers.sum(2, keepdim=True) + sinks), v)


@pytest.mark.parametrize(("window", "scale", "sinks"), OPTIONS)
def test_a_tree_and_its_gradients_follow_the_formula(window, scale, sinks):
    tree = Tree([270, 1, 140, 3, 9], [-1, 0, 1, 0, -1], HOST)
    inputs = [torch.randn(423, heads, 16, requires_grad=True) for heads in (6, 2, 2)]
    options = AttentionOptions(window, scale, 3 * torch.randn(6) if sinks else None)
    got = ops.tree_attention(*inputs, tree, options)
    wanted = formula(*(x.double() for x in inputs), tree, options).float()
    grad = torch.randn_like(got)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (got, wanted)))


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 32), (torch.bfloat16, 64)], ids=str)
@pytest.mark.parametrize(("window", "scale", "sinks"), OPTIONS[1:])
def test_a_row_has_the_same_bits_in_any_chunk_and_over_a_q8_pool(dtype, dim, window, scale, sinks):
    tokens = 400
    q, k, v = (torch.randn(tokens, heads, dim).to(dtype) for heads in (6, 2, 2))
    options = AttentionOptions(window, scale, 3 * torch.randn(6) if sinks else None)
    table = torch.randperm(tokens)[None]
    pool = Q8Pool.empty(tokens, 2, dim, HOST)
    pool.write(k, v, torch.arange(tokens))
    whole = Segments.of([Segment(0, tokens, 0, 0, 0, 0)], HOST)
    wanted = cpu.attention(q, rounded(k), rounded(v), table, whole, options)[0]
    for size in (1, 3, 50):
        chunks = [Segment(at, min(size, tokens - at), at, 0, 0, 0) for at in range(0, tokens, size)]
        assert torch.equal(cpu.attention_q8(q, pool, table, Segments.of(chunks, HOST), options), wanted)
    last = Segments.of([Segment(0, 1, tokens - 1, 0, 0, 0)], HOST)
    assert torch.equal(cpu.attention_q8(q[-1:], pool, table, last, options), wanted[-1:])


def test_a_tokens_work_does_not_grow_beyond_the_window(monkeypatch):
    gather, gathered = kernels._gather, []
    monkeypatch.setattr(
        kernels, "_gather", lambda x, index: gathered.append(index.numel()) or gather(x, index)
    )
    options = AttentionOptions(window=100)

    def work(tokens):
        """The vectors that a forward and a backward pass read, and those that the next token reads."""
        q, k, v = torch.randn(3, tokens, 1, 16, requires_grad=True)
        tree = Tree([tokens], [-1], HOST)
        gathered.clear()
        ops.tree_attention(q, k, v, tree, options).sum().backward()
        training = sum(gathered)
        last = Segments.of([Segment(0, 1, tokens - 1, 0, 0, 0)], HOST)
        cpu.attention(q[-1:].detach(), k.detach(), v.detach(), tree.table, last, options)
        return training / tokens, sum(gathered) - training

    work(8)  # chooses the method
    short, long = work(1024), work(4096)
    assert long[0] < 1.05 * short[0]
    assert long[1] == short[1] > 0
