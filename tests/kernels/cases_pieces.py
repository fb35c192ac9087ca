"""A tree that is computed as a trunk and its branches, against the same tree computed whole."""

import pytest
import torch

from hipfire_kernels import cpu, gpu, ops
from hipfire_kernels.backward.carry import Carries, Carry
from hipfire_kernels.layout import AttentionOptions, Tree
from tests.kernels.cases import DEVICE, INTERPRETED, close, dtypes, host, rand, same, seeded  # noqa: F401

# The trunk is segments 0 and 1, which both end inside a chunk. Two trees of branches inherit them.
LENGTHS = [37, 2, 20, 1, 5, 3, 18] if INTERPRETED else [1100, 2, 700, 1, 130, 3, 300]
PARENTS = [-1, 0, 1, 2, 1, 0, -1]
TRUNK, FIRST, SECOND = slice(0, 2), slice(2, 4), slice(4, 7)
HEADS, DIM = (1, 32) if INTERPRETED else (4, 128)


def attention(dtype, window=None):
    def run(tree, carries, q, k, v):
        k, v = (ops.with_inherited(x, tree, own) for x, own in zip((k, v), carries, strict=True))
        return ops.tree_attention(q, k, v, tree, AttentionOptions(window))

    return run, [rand(sum(LENGTHS), heads, 2 * DIM, dtype=dtype) for heads in (4 * HEADS, HEADS, HEADS)]


def windowed_attention(dtype):
    return attention(dtype, window=4 if INTERPRETED else 200)


def convolution(dtype):
    weight = rand(4, 160)
    x = rand(sum(LENGTHS), 160, dtype=dtype)
    return lambda tree, carries, x: ops.tree_convolve(x, weight, tree, carries[0]), [x]


def recurrence(dtype):
    qk, v = (rand(sum(LENGTHS), 2 * HEADS, DIM, dtype=dtype) + 0.7 for _ in range(2))
    beta, decay = rand(2, sum(LENGTHS), 2 * HEADS)
    gates = torch.cat([beta.sigmoid(), -0.01 * decay.abs()], 1)
    return lambda tree, carries, *inputs: ops.tree_recur(*inputs, tree, carries[0]), [qk, v, gates]


@dtypes
@pytest.mark.parametrize("operation", [attention, windowed_attention, convolution, recurrence])
def test_a_trunk_and_its_branches(dtype, operation):
    run, inputs = operation(dtype)
    inputs = [x.requires_grad_() for x in inputs]
    whole = run(Tree(LENGTHS, PARENTS, DEVICE), [Carries()] * 2, *inputs)
    grad = rand(*whole.shape, dtype=dtype)
    wanted = torch.autograd.grad(whole, inputs, grad)
    shared = [[Carry(), Carry()] for _ in range(2)]

    def part(segments, tree, carries):
        rows = slice(sum(LENGTHS[: segments.start]), sum(LENGTHS[: segments.stop]))
        out = run(tree, carries, *(x[rows] for x in inputs))
        same(out, whole[rows])
        if out.requires_grad:
            out.backward(grad[rows])

    trunk = Tree(LENGTHS[TRUNK], [-1, 0], DEVICE, exports=list(enumerate(LENGTHS[TRUNK])))
    with torch.no_grad():
        part(TRUNK, trunk, [Carries(exported=own) for own in shared])
    for segments, parents in ((FIRST, [3, 0, -1, 2]), (SECOND, [4, 3, -1, -1, 3])):
        tree = Tree(LENGTHS[segments] + LENGTHS[TRUNK], parents, DEVICE, inherited=2)
        part(segments, tree, [Carries(inherited=own) for own in shared])
    part(TRUNK, trunk, [Carries(exported=own) for own in shared])
    close([x.grad for x in inputs], host(*wanted), dtype)


@dtypes
def test_logprob_gradient(dtype):
    table = rand(3, 9008, scale=4)[:, :9001]
    table[1, 5:] = -torch.inf
    table -= table.logsumexp(1, keepdim=True)
    rows, tokens = torch.tensor([[0, 1, 1, 2], [9000, 0, 4, 4096]])
    wanted = cpu.logprob_gradient(table.cpu(), rows, tokens, torch.float32)
    close(gpu.logprob_gradient(table, rows.to(DEVICE), tokens.to(DEVICE), dtype), wanted, dtype)
