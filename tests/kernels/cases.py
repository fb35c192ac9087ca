"""Each Triton kernel against its torch form, and against itself in other batches.

test_triton.py runs these on a GPU if there is one, and else in Triton's interpreter.
"""

import os
from itertools import cycle, pairwise

import numpy as np
import pytest
import torch

from hipfire_kernels import cpu, gpu, ops
from hipfire_kernels.layout import RESCORED_TOKENS, PackedLora, Segment, Segments, Tree
from hipfire_kernels.short_step import SpanLimits, StepShape, row_positions, segments_needed

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, HOST = torch.device("cpu" if INTERPRETED else "cuda"), torch.device("cpu")
# The interpreter has no bfloat16 arithmetic, and is slow.
dtypes = pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16] * (not INTERPRETED), ids=str)
LENGTHS = [41, 1, 2, 25, 3, 1, 5] if INTERPRETED else [1100, 1, 2, 700, 64, 1, 130]
PARENTS = [-1, 0, 1, 2, 0, 4, -1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rand(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def host(*tensors):
    return [x if x is None else x.float().cpu() for x in tensors]


def close(got, wanted, dtype):
    got, wanted = ([x] if isinstance(x, torch.Tensor) else x for x in (got, wanted))
    for a, b in zip(got, wanted, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            error = (a.float().cpu() - b).norm() / b.norm()
            assert error < (2e-5 if dtype == torch.float32 else 1.2e-2)


@dtypes
@pytest.mark.parametrize("rank", [16, 32])
@pytest.mark.parametrize(
    ("inputs", "sizes"),
    [(80, (48, 32, 4, 4))]
    + [(1024, (8192, 256, 32)), (2560, (1024,)), (256, (4096,)), (256, (8256, 8256))] * (not INTERPRETED),
)
def test_linear(dtype, rank, inputs, sizes):
    rows, outputs = 70 if INTERPRETED else 1100, sum(sizes)
    x, weight = rand(rows, inputs, dtype=dtype), rand(outputs, inputs, dtype=dtype, scale=0.1)
    bias, residual = rand(outputs, dtype=dtype), rand(rows, outputs, dtype=dtype)
    a = rand(3, len(sizes) * rank, inputs, dtype=dtype, scale=0.1)
    b = torch.stack([torch.block_diag(*(rand(n, rank, dtype=dtype) for n in sizes)) for _ in range(3)])
    slots = torch.randint(-1, 3, (rows,), dtype=torch.int32, device=DEVICE)
    whole = gpu.linear(x, weight, bias, PackedLora(a, b, sizes, slots), residual)
    close(
        whole,
        cpu.linear(*host(x, weight, bias), PackedLora(*host(a, b), sizes, slots.cpu()), *host(residual)),
        dtype,
    )
    for n in (1, 17) if INTERPRETED else (1, 2, 17, 40, 65, 192, 256, 300, 512):
        part = gpu.linear(x[:n], weight, bias, PackedLora(a, b, sizes, slots[:n]), residual[:n])
        same(part, whole[:n])
    plain = gpu.linear(x, weight, bias, None, residual)
    same(plain[slots < 0], whole[slots < 0])
    same(
        gpu.linear(x[:2], weight, bias, PackedLora(a, b, sizes, slots.new_full((2,), -1)), residual[:2]),
        plain[:2],
    )
    same(
        gpu.linear(x, weight, bias, PackedLora(a[1:], b[1:], sizes), residual)[slots == 1], whole[slots == 1]
    )
    same(gpu.logits(x[:3], weight), gpu.logits(x, weight)[:3])


@dtypes
@pytest.mark.parametrize(
    ("rows", "rank", "sizes"),
    [(70, 16, (48,)), (1, 32, (130, 7)), (530, 16, (136, 64, 4, 4)), (33, 128, (64, 8, 72))]
    + [(1100, 16, (8192, 4096, 32, 32)), (2049, 128, (600, 4096))] * (not INTERPRETED),
)
def test_lora_gradients(dtype, rows, rank, sizes):
    outputs = sum(sizes)
    grad = rand(rows, outputs + 16, dtype=dtype)[:, :outputs]
    x, weight = rand(rows, 80, dtype=dtype), rand(outputs, 80, dtype=dtype)
    a = rand(1, len(sizes) * rank, 80, dtype=dtype, scale=0.25)
    b = torch.block_diag(*(rand(size, rank, dtype=dtype) for size in sizes))[None]
    leaves = inputs, down, up = [t.clone().requires_grad_() for t in host(x, a, b)]
    out = inputs @ (weight.float().cpu() + up[0] @ down[0]).T
    dx, da, db = torch.autograd.grad(out, leaves, host(grad))
    wanted = dx, da, db * torch.block_diag(*(torch.ones(size, rank) for size in sizes))

    # The LM head keeps no x @ a.T, and a layer does.
    close(ops.lora_gradients(grad, x, weight, PackedLora(a, b, sizes)), wanted, dtype)
    leaves = [t.requires_grad_() for t in (x, a, b)]
    first, second = (
        torch.autograd.grad(ops.linear(x, weight, lora=PackedLora(a, b, sizes)), leaves, grad)
        for _ in range(2)
    )
    close(first, wanted, dtype)
    assert all(map(torch.equal, first, second))


def same(a, b):
    """The interpreter's products are numpy's, which does not keep one order."""
    assert torch.allclose(a, b, atol=1e-4) if INTERPRETED else torch.equal(a, b)


@dtypes
@pytest.mark.parametrize("shape", [(9, 80), (5, 3, 32), (3, 4096)])
@pytest.mark.parametrize("gated", [False, True])
def test_norm(dtype, shape, gated):
    x, grad = (rand(*shape[:-1], 2 * shape[-1], dtype=dtype)[..., : shape[-1]] for _ in range(2))
    weight, gate = rand(shape[-1]), rand(*shape, dtype=dtype) if gated else None
    out = gpu.rms_norm(x, weight, 1e-6, gate)
    close(out, cpu.rms_norm(*host(x, weight), 1e-6, *host(gate)), dtype)
    assert torch.equal(gpu.rms_norm(x[2:3], weight, 1e-6, gate[2:3] if gated else None), out[2:3])
    wanted = cpu.rms_norm_backward(*host(grad, x, weight), 1e-6, *host(gate))
    close(gpu.rms_norm_backward(grad, x, weight, 1e-6, gate), wanted, dtype)


@dtypes
def test_gates_and_rope(dtype):
    (x, gate), grad = rand(5, 3, 128, dtype=dtype).chunk(2, -1), rand(5, 3, 64, dtype=dtype)
    close(gpu.sigmoid_gate(x, gate), cpu.sigmoid_gate(*host(x, gate)), dtype)
    close(gpu.sigmoid_gate_backward(grad, x, gate), cpu.sigmoid_gate_backward(*host(grad, x, gate)), dtype)
    for half in (8, 32):
        cos, sin = rand(5, half), rand(5, half)
        close(gpu.rope(x, cos, sin), cpu.rope(*host(x, cos, sin)), dtype)
    x, rate, bias = rand(50, 6, dtype=dtype, scale=6), rand(3).abs(), rand(3)
    torch.testing.assert_close(
        gpu.delta_gates(x, rate, bias).cpu(), cpu.delta_gates(*host(x, rate, bias)), rtol=1e-4, atol=1e-12
    )


def short_step(segments, table, limits):
    """The segments as a graph holds them, with some rows, segments and partial results to spare."""
    fields = np.array(segments, np.int32)
    rows = int(fields[:, 1].sum())
    needed = segments_needed(fields, rows)
    positions = row_positions(fields)
    partials = int((positions // limits.keys + 1).sum())
    shape = StepShape(rows + 3, needed + 3, partials + 3, rows > len(segments), limits)
    return shape.unpack(torch.from_numpy(shape.pack(fields, table, positions, positions)).to(DEVICE))


def short_steps(tree, group, q, window=None):
    """Rows of the tree with a step that computes them: single tokens, and then longer runs beside those."""
    other_layer = 1, 64, 5
    limits = gpu.span_limits([other_layer, (group, q.shape[2], window)], q)
    singles = [(run, at, 1) for run in tree.segments.host for at in {0, run.length // 2, run.length - 1}]
    runs = [(run, run.length // 3, run.length - run.length // 3) for run in tree.segments.host]
    for picks in (singles, runs + singles):
        rows, segments = [], []
        for run, at, length in picks:
            segments.append(Segment(len(rows), length, run.position + at, run.sequence, 0, 0))
            rows += range(run.start + at, run.start + at + length)
        step = short_step(segments, tree.table.cpu().numpy(), limits)
        yield rows, step
    first, narrow, every = step.lists.bounds[-3:].tolist()
    assert first < narrow < every, "both sizes of tile ran"


def padded(x, step):
    return torch.cat([x, x.new_full((step.shape.rows - len(x), *x.shape[1:]), torch.nan)])


@dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(6, 2, 32)] + [(16, 4, 256), (14, 2, 128)] * (not INTERPRETED)
)
def test_attention(dtype, heads, kv_heads, dim, monkeypatch):
    if INTERPRETED:
        monkeypatch.setitem(gpu.attention.__globals__, "_SPAN", 32)
    tree, plain = Tree(LENGTHS, PARENTS, DEVICE), Tree(LENGTHS, PARENTS, HOST)
    q, grad, k, v = (rand(sum(LENGTHS), n, dim, dtype=dtype) for n in (heads, heads, kv_heads, kv_heads))
    out, *kept = gpu.attention(q, k, v, tree.table, tree.segments, for_backward=True)
    close(out, cpu.attention(*host(q, k, v), plain.table, plain.segments), dtype)
    grads = gpu.attention_backward(grad, q, k, v, *kept, tree=tree)
    close(grads, cpu.attention_backward(*host(grad, q, k, v), tree=plain), dtype)
    for rows, step in short_steps(tree, heads // kv_heads, q):
        same(gpu.attention(padded(q[rows], step), k, v, tree.table, step)[0][: len(rows)], out[rows])


def test_single_rows_that_share_many_spans(monkeypatch):
    """Wide items for the prefix, narrow ones for the rest, and more spans than the merge loads at once."""
    span, heads, kv_heads, dim = (32, 4, 1, 32) if INTERPRETED else (512, 16, 4, 256)
    monkeypatch.setitem(gpu.attention.__globals__, "_SPAN", span)
    dtype, rows, first = torch.float32 if INTERPRETED else torch.bfloat16, 18, 9 * span - 2
    q = rand(rows, heads, dim, dtype=dtype)
    k, v = (rand(first + rows, kv_heads, dim, dtype=dtype) for _ in range(2))
    table = torch.arange(first + rows, dtype=torch.int32, device=DEVICE).repeat(rows, 1)
    (wanted, *_) = gpu.attention(q, k, v, table, Segments.of([Segment(0, rows, first, 0, 0, 0)], DEVICE))
    limits = gpu.span_limits([(heads // kv_heads, dim, None)], q)
    step = short_step([Segment(i, 1, first + i, i, 0, 0) for i in range(rows)], table.cpu().numpy(), limits)
    assert len(set(step.lists.bounds.tolist())) == 3, "both sizes of tile ran"
    same(gpu.attention(padded(q, step), k, v, table, step)[0][:rows], wanted)


def test_single_rows_that_the_device_moves_on(monkeypatch):
    """As the passes of an MTP head do. Some rows stop short of the span that the step has room for.

    Beyond a row's position, its table names a page of padding rows. A weight of 0 would not undo a NaN there.
    """
    span, dtype = (32, torch.float32) if INTERPRETED else (512, torch.bfloat16)
    monkeypatch.setitem(gpu.attention.__globals__, "_SPAN", span)
    first = np.array([3, span - 5, 2 * span - 2, 2 * span + 1], np.int32)
    q, k, v = rand(4, 4, 32, dtype=dtype), *(rand(3 * span, 1, 32, dtype=dtype) for _ in range(2))
    table = torch.arange(3 * span, dtype=torch.int32, device=DEVICE).repeat(4, 1)
    v[-1] = torch.nan
    segments = [Segment(i, 1, int(at), i, 0, 0) for i, at in enumerate(first)]
    shape = StepShape(6, 6, 12, False, gpu.span_limits([(4, 32, None)], q))
    lists = shape.pack(np.array(segments, np.int32), table.cpu().numpy(), first, furthest=first + 6)
    step = shape.unpack(torch.from_numpy(lists).to(DEVICE))
    for ahead in ([0, 0, 0, 0], [6, 4, 2, 1], [1, 6, 1, 6]):
        positions = torch.from_numpy(first + ahead).to(DEVICE, torch.int32)
        (wanted, *_) = gpu.attention(q, k, v, table, Segments.of(segments, DEVICE).moved_to(positions))
        moved = step.moved_to(torch.cat([positions, positions.new_zeros(2)]))
        so_far = table.masked_fill(table > positions[:, None], len(v) - 1)
        same(gpu.attention(padded(q, step), k, v, so_far, moved)[0][:4], wanted)


def test_store_kv():
    k, v, pool = rand(3, 3, 32), rand(3, 6, 32)[:, 3:], rand(2, 9, 3, 32)
    pages, wanted = torch.tensor([7, 1, 4], dtype=torch.int32), pool.cpu().clone()
    gpu.store_kv(k, v, pool, pages.to(DEVICE))
    cpu.store_kv(*host(k, v), wanted, pages)
    assert torch.equal(pool.cpu(), wanted)


def over(tree, op, inputs, states, out):
    for level in tree.levels:
        op(*inputs, states, level.segments, out)
    return out, states


def in_steps(op, inputs, states, out):
    """The first segment in uneven runs, some in place and some into another slot."""
    cuts, slots = [0, 1, 2, 3, 9, 15, 16, 17, 35, 36, LENGTHS[0]], [0, 1, 1, 2, 2, 3, 3, 3, 3, 2, 1]
    limits = SpanLimits(512, ())
    for (at, end), (source, target) in zip(pairwise(cuts), pairwise(slots), strict=True):
        step = short_step([Segment(0, end - at, at, 0, source, target)], np.zeros((1, end), np.int32), limits)
        rows = [padded(x[at:end], step) if len(x) == len(out) else x for x in inputs]
        stepped = padded(out[at:end], step)
        op(*rows, states, step, stepped)
        out[at:end] = stepped[: end - at]
    return out[: LENGTHS[0]], states[1]


def with_rewinds(op, inputs, states, out, chunk):
    """The first segment in runs that each end with wrong rows, as rejected drafts are."""
    at, slot, limits = 0, 0, SpanLimits(512, ())
    for end, wrong in zip([1, 2, 5, 13, 14, 16, 17, 30, 33, 41], cycle([7, 1, 3, 2]), strict=False):
        wrong = min(wrong, chunk - 1 - end % chunk)
        target = 1 + end % 3
        length = end + wrong - at
        step = short_step([Segment(0, length, at, 0, slot, target)], np.zeros((1, 48), np.int32), limits)
        rows = [padded(torch.cat([x[at:end], x[:wrong]]), step) if len(x) == len(out) else x for x in inputs]
        stepped = padded(out[:length].clone(), step)
        op(*rows, states, step, stepped)
        out[at:end] = stepped[: end - at]
        at, slot = end, target
    return out[:at]


@dtypes
def test_convolution(dtype):
    tree, plain = Tree(LENGTHS, PARENTS, DEVICE), Tree(LENGTHS, PARENTS, HOST)
    x, weight, grad = rand(sum(LENGTHS), 192, dtype=dtype)[:, :160], rand(4, 160), rand(sum(LENGTHS), 160)
    zeros = x.new_zeros(len(LENGTHS) + 1, 3, 160)
    out, states = over(tree, gpu.convolve, (x, weight), zeros.clone(), torch.empty_like(grad))
    wanted = over(plain, cpu.convolve, host(x, weight), *host(zeros.clone(), torch.empty_like(grad)))
    close((out, states), wanted, torch.float32)
    stepped, state = in_steps(gpu.convolve, (x, weight), zeros, torch.empty_like(grad))
    assert torch.equal(stepped, out[: LENGTHS[0]]) and torch.equal(state, states[1])
    rings = x.new_zeros(4, 3 + 7, 160)
    same(with_rewinds(gpu.convolve, (x, weight), rings, torch.empty_like(grad), 1 << 20), out[:41])
    dstates = torch.zeros_like(states, dtype=torch.float32)
    wanted = cpu.convolve_backward(*host(grad, x, weight, states, dstates.clone()), plain)
    close(gpu.convolve_backward(grad, x, weight, states, dstates, tree), wanted, dtype)


@dtypes
@pytest.mark.parametrize("ring", [10] + [3] * (not INTERPRETED))
def test_convolution_in_a_mixed_step(dtype, ring):
    """Segments that end within a piece and at its end, in place and into another slot."""
    segments, rows = [], 0
    for i, length in enumerate([1, 1, 4, 5, 19, 12]):
        segments.append(Segment(rows, length, 7 + 4 * i, 0, 1 + i, 1 + i + 6 * (i % 2)))
        rows += length
    x, weight, states = rand(rows, 528, dtype=dtype), rand(4, 528), rand(13, ring, 528, dtype=dtype)
    wanted, wanted_states = torch.empty_like(x), states.clone()
    gpu.convolve(x, weight, wanted_states, Segments.of(segments, DEVICE), wanted)
    step = short_step(segments, np.zeros((1, 48), np.int32), SpanLimits(512, ()))
    out = padded(torch.zeros_like(x), step)
    gpu.convolve(padded(x, step), weight, states, step, out)
    assert torch.equal(out[:rows], wanted) and torch.equal(states, wanted_states)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no bfloat16 arithmetic")
def test_recurrence_of_many_single_rows():
    """At Qwen3.5's shapes. The last row ends its chunk, and the others only add to theirs."""
    rows, dtype = 12, torch.bfloat16
    inputs = *(rand(rows, 32, 128, dtype=dtype) for _ in range(2)), -rand(rows, 64).abs()
    states = rand(rows, *gpu.state_shape(32, 128, 128, dtype), dtype=dtype, scale=0.1).float()
    segments = [Segment(i, 1, 4 + i, 0, i, i) for i in range(rows)]
    out, wanted, wanted_states = torch.empty_like(inputs[1]), torch.empty_like(inputs[1]), states.clone()
    gpu.recur(*inputs, states, Segments.of(segments, DEVICE), out)
    for segment in segments:
        gpu.recur(*inputs, wanted_states, Segments.of([segment], DEVICE), wanted)
    assert torch.equal(out, wanted)
    # Two halves may spell a NaN, which would not equal itself.
    assert torch.equal(states.view(torch.int32), wanted_states.view(torch.int32))


@dtypes
@pytest.mark.parametrize(
    "shape", [(1, 2, 64, 32)] if INTERPRETED else [(2, 4, 64, 32), (2, 4, 128, 128), (2, 2, 32, 32)]
)
def test_recurrence(dtype, shape):
    (key_heads, heads, key_dim, value_dim), rows = shape, sum(LENGTHS)
    tree, plain = Tree(LENGTHS, PARENTS, DEVICE), Tree(LENGTHS, PARENTS, HOST)
    # Keys that lean one way, as real ones do, make the chunked system harder.
    qk = (rand(rows, 3 * key_heads, key_dim, dtype=dtype) + 0.7)[:, key_heads:]
    v, grad = (rand(rows, 2 * heads, value_dim, dtype=dtype)[:, heads:] for _ in range(2))
    rates = torch.logspace(-3, 0, heads, device=DEVICE)
    inputs = qk, v, torch.cat([rand(rows, heads).sigmoid(), -rand(rows, heads).abs() * rates], 1)

    def zeros(forms):
        return torch.zeros(len(LENGTHS) + 1, *forms.state_shape(heads, key_dim, value_dim, dtype))

    out, _ = over(tree, gpu.recur, inputs, zeros(gpu).to(DEVICE), v.new_empty(v.shape))
    close(out, over(plain, cpu.recur, host(*inputs), zeros(cpu), torch.empty(v.shape))[0], dtype)
    same(in_steps(gpu.recur, inputs, zeros(gpu).to(DEVICE), v.new_empty(v.shape))[0], out[: LENGTHS[0]])
    rewound = with_rewinds(gpu.recur, inputs, zeros(gpu).to(DEVICE), v.new_empty(v.shape), gpu.recur_chunk())
    same(rewound, out[:41])
    wanted = cpu.recur_backward(*host(grad, *inputs), [], zeros(cpu), plain)
    close(gpu.recur_backward(grad, *inputs, [], zeros(cpu).to(DEVICE), tree), wanted, dtype)


def test_log_softmax():
    logits, scales = rand(3, 9001, scale=4), torch.tensor([1.0, 2.0, 0.7], device=DEVICE)
    masks = torch.randint(-(2**31), 2**31 - 1, (3, 283), dtype=torch.int32)
    masks[0], masks[1, 3:] = -1, 0
    got = gpu.log_softmax(logits.clone(), scales, masks.to(DEVICE))
    torch.testing.assert_close(
        got.cpu(), cpu.log_softmax(*host(logits.clone(), scales), masks), atol=1e-5, rtol=1e-5
    )
    assert torch.equal(gpu.log_softmax(logits[:1].clone(), scales[:1], None), got[:1])
    logits[1, 5000] = torch.nan
    assert gpu.log_softmax(logits, scales, None)[:, 0].isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("forms", [gpu, cpu], ids=["triton", "torch"])
@pytest.mark.parametrize("vocab", [5001] + [248320] * (not INTERPRETED))
def test_sample_gives_the_bits_of_a_draw_from_the_table(forms, vocab):
    logits, scales = rand(7, vocab, scale=2), torch.tensor([1.0, 2.0, 0.7, 1.0, 1.0, 1.0, 1.0])
    keys = torch.tensor([5, 1 << 62, 7, -1, 9, 3, 4])
    logits[3, [1500, 1600, 4500]] = 99.0  # a tie within a block, and between blocks
    logits[4:] = -torch.inf
    if not (INTERPRETED and forms is gpu):  # numpy finds no maximum among NaNs alone
        logits[5, 4500], logits[6, 2000] = torch.nan, torch.inf
    bits = torch.randint(-(2**31), 2**31 - 1, (7, -(-vocab // 32)), dtype=torch.int32)
    bits[3:], bits[1, :-2] = -1, 0
    logits, scales, keys, bits = (
        x.to(DEVICE if forms is gpu else HOST) for x in (logits, scales, keys, bits)
    )
    for masks in (None, bits):
        table = forms.log_softmax(logits.clone(), scales, masks)
        wanted = forms.draw(table, keys)
        tokens, logprobs = torch.empty_like(keys, dtype=torch.int32), torch.empty_like(scales)
        forms.sample(logits.clone(), scales, masks, keys, tokens, logprobs)
        assert torch.equal(tokens[:4].long(), wanted[:4]) and tokens[3] == 1500
        assert torch.equal(logprobs[:4], table.gather(1, wanted[:, None])[:4, 0])
        assert not logprobs[4:].isfinite().any() and 0 <= tokens.min() <= tokens.max() < vocab


@dtypes
@pytest.mark.parametrize("forms", [gpu, cpu], ids=["triton", "torch"])
def test_a_rescored_draw_is_that_of_the_exact_logits(forms, dtype):
    device, rows, vocab = DEVICE if forms is gpu else HOST, 16, 9001
    x, weight = rand(rows, 300, dtype=dtype, scale=0.2).to(device), rand(vocab, 300, dtype=dtype).to(device)
    weight[vocab - 1] = 2 * x[0]  # which wins in a last block that is short
    scales = torch.tensor([1.0, 1.5, 0.3, 1.0] * 4, device=device)
    keys = torch.tensor([5, 1 << 62, 7, -1] * 4, device=device)
    exact = x.float() @ weight.float().T
    wanted = forms.draw(forms.log_softmax(exact.clone(), scales, None), keys)
    assert wanted[0] == vocab - 1
    # The approximation prefers the wrong classes, and keeps the order within each.
    logits = exact + 50 * torch.rand(RESCORED_TOKENS).to(device)[torch.arange(vocab) % RESCORED_TOKENS]
    assert (forms.draw(forms.log_softmax(logits.clone(), scales, None), keys) != wanted).sum() > rows // 2
    assert torch.equal(forms.draw_rescored(logits, x, weight, scales, keys), wanted.int())
    if forms is gpu and not INTERPRETED:  # numpy finds no maximum among NaNs alone
        tokens = forms.draw_rescored(logits * torch.nan, x * torch.nan, weight, scales, keys)
        assert 0 <= tokens.min() <= tokens.max() < vocab


@pytest.mark.parametrize("forms", [gpu, cpu], ids=["triton", "torch"])
def test_entropy(forms):
    logits = rand(3, 9001, scale=4).to(DEVICE if forms is gpu else HOST)
    logits[1, 5:] = logits[2, 1:] = -torch.inf
    table = logits.log_softmax(-1)
    got = forms.entropy(table)
    torch.testing.assert_close(got, torch.special.entr(table.double().exp()).sum(1).float())
    assert torch.equal(forms.entropy(table[1:2].clone()), got[1:2])


@pytest.mark.parametrize("forms", [gpu, cpu], ids=["triton", "torch"])
def test_keep_largest(forms):
    scores = rand(4, 9001).round().to(DEVICE if forms is gpu else HOST)  # with ties in every block
    ordered, tokens = scores.sort(descending=True, stable=True)
    counts = torch.tensor([[1], [2500], [6000], [9001]], device=scores.device)
    last = ordered.gather(1, counts - 1)
    wanted = scores.masked_fill(tokens.argsort() >= counts, -torch.inf)
    forms.keep_largest(scores, last[:, 0], counts[:, 0] - (ordered > last).sum(1))
    assert torch.equal(scores, wanted)


def test_a_cpus_seeded_draws_stay_what_stored_runs_hold():
    """If these must change, so must the package's version, by which `replay` explains a difference."""
    scores = torch.arange(5000.0).sin().expand(4, -1)
    assert cpu.draw(scores, torch.arange(4)).tolist() == [825, 1279, 2854, 3444]


@pytest.mark.parametrize("forms", [gpu, cpu], ids=["triton", "torch"])
def test_draws_follow_the_distribution(forms):
    device, count = DEVICE if forms is gpu else HOST, 150 if INTERPRETED and forms is gpu else 10000
    # Within one block of noise, at the same place in the next, and in a last one that is short.
    odds, tokens = torch.tensor([0.4, 0.3, 0.2, 0.1]), [3, 700, 2051, 4099]
    scores = torch.full((count, 4100), -torch.inf)
    scores[:, tokens] = odds.log()
    scores, keys = scores.to(device), torch.arange(count, device=device) << 33
    drawn = forms.draw(scores, keys).cpu()
    shares = drawn.bincount(minlength=4100)[tokens] / count
    assert ((shares - odds).abs() < 4 * (odds * (1 - odds) / count).sqrt()).all() and shares.sum() > 0.9999
    assert torch.equal(forms.draw(scores[:9], keys[4:13].clone()).cpu(), drawn[4:13])
    assert forms.draw(scores[:2], keys[:2] * 0 - 1).tolist() == [3, 3]
