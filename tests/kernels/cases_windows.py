"""Triton's attention with windows, sinks, scales and heads of 512, and what a window saves."""

import importlib
from collections import Counter

import pytest
import torch

from hipfire_kernels import cpu, gpu
from hipfire_kernels.layout import AttentionOptions, Segment, Tree
from hipfire_kernels.q8 import Q8Pool, rounded
from tests.kernels.cases import (
    DEVICE,
    HOST,
    INTERPRETED,
    PARENTS,
    close,
    host,
    padded,
    rand,
    same,
    seeded,  # noqa: F401
    short_step,
    short_steps,
)

forward = importlib.import_module("hipfire_kernels.gpu.attention")
backward = importlib.import_module("hipfire_kernels.gpu.attention_backward")
LENGTHS = [90, 1, 2, 25, 3, 1, 5] if INTERPRETED else [1700, 1, 2, 700, 64, 1, 130]
# Query heads, KV heads, head size, window, scale, sinks. The GPU's are the layers of gpt-oss and Gemma 4.
SMALL = [(4, 2, 32, 20, 0.3, True)]
PUBLISHED = [
    (64, 8, 64, 128, None, True),
    (64, 8, 64, None, None, True),
    (16, 8, 256, 1024, 0.1, False),
    (16, 2, 512, None, 0.05, False),
    (16, 1, 512, None, 0.05, False),
]


@pytest.mark.parametrize("layer", SMALL if INTERPRETED else PUBLISHED, ids=str)
def test_attention_options(layer, monkeypatch):
    heads, kv_heads, dim, window, scale, has_sinks = layer
    dtype = torch.float32 if INTERPRETED else torch.bfloat16
    if INTERPRETED:
        monkeypatch.setattr(forward, "_SPAN", 64)
    tree, plain, rows = Tree(LENGTHS, PARENTS, DEVICE), Tree(LENGTHS, PARENTS, HOST), sum(LENGTHS)
    q, grad, k, v = (rand(rows, n, dim, dtype=dtype) for n in (heads, heads, kv_heads, kv_heads))
    options = AttentionOptions(window, scale, rand(heads) + 4 if has_sinks else None)
    on_host = AttentionOptions(window, scale, *host(options.sinks))
    pool = Q8Pool.empty(rows, kv_heads, dim, DEVICE)
    gpu.store_q8(k, v, pool, torch.arange(rows, dtype=torch.int32, device=DEVICE))
    k, v = rounded(k), rounded(v)

    out, *kept = gpu.attention(q, k, v, tree.table, tree.segments, options, for_backward=True)
    close(out, cpu.attention(*host(q, k, v), plain.table, plain.segments, on_host), dtype)
    grads = gpu.attention_backward(grad, q, k, v, *kept, tree=tree, options=options)
    close(grads, cpu.attention_backward(*host(grad, q, k, v), tree=plain, options=on_host), dtype)
    for taken, step in short_steps(tree, heads // kv_heads, q, window):
        queries = padded(q[taken], step)
        same(gpu.attention(queries, k, v, tree.table, step, options)[0][: len(taken)], out[taken])
        if not (INTERPRETED and step.shape.mixed):
            same(gpu.attention_q8(queries, pool, tree.table, step, options)[: len(taken)], out[taken])


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter can count a kernel's calls")
def test_a_tokens_work_does_not_grow_beyond_the_window(monkeypatch):
    calls = Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.update([name]) or function(*args))

    monkeypatch.setattr(forward, "_SPAN", 32)
    for module, name in ((forward, "dot"), (forward, "_merge_spans"), (backward, "dot")):
        count(module, name)
    options = AttentionOptions(window=20)

    def work(tokens):
        """The products and merges of a forward pass, a backward pass and a decode step."""
        q, k, v = rand(3, tokens, 1, 32)
        tree = Tree([tokens], [-1], DEVICE)
        limits = gpu.span_limits([(1, 32, options.window)], q)
        step = short_step([Segment(0, 1, tokens - 1, 0, 0, 0)], tree.table.numpy(), limits)
        calls.clear()
        kept = gpu.attention(q, k, v, tree.table, tree.segments, options, for_backward=True)[1:]
        totals = [0, calls.total()]
        gpu.attention_backward(q, q, k, v, *kept, tree=tree, options=options)
        totals.append(calls.total())
        gpu.attention(padded(q[-1:], step), k, v, tree.table, step, options)
        return torch.tensor([*totals, calls.total()]).diff()

    short, longer, longest = map(work, (32, 64, 128))
    assert torch.equal(longest - longer, 2 * (longer - short)), "each further token costs the same"
    assert longer[:2].gt(short[:2]).all()
    assert longest[2] == short[2] > 0
