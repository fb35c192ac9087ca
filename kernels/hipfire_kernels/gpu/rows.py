"""Operations within one row: norms, gates and RoPE. Each backward pass shares its forward's kernel."""

import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, in_turn, power_of_two, silu_slope, take_turn
from hipfire_kernels.gpu.unpack import fuse_rotation, load_turn, rotate_tile
from hipfire_kernels.packed import Weight


@triton.jit
def _vectors(count, heads, dim, LINES: tl.constexpr, WIDTH: tl.constexpr):
    """This program's tile of a [rows, heads, dim] tensor: row, head, column, mask and dense offset."""
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES))[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = (line < count) & (column < dim)
    return (line // heads).to(tl.int64), line % heads, column, mask, line.to(tl.int64) * dim + column


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, weight, gate, grad, out, dgate, eps, count, heads, dim, x_row, x_head, gate_row, gate_head, grad_row,
    grad_head, matrix, rotated,
    LINES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    if rotated is not None:
        turn = load_turn(matrix)
    row, head, column, mask, dense = _vectors(count, heads, dim, LINES, WIDTH)
    w = tl.load(weight + column, column < dim, 0.0)
    take_turn()
    value = tl.load(x + row * x_row + head * x_head + column, mask, 0.0).to(tl.float32)
    if gate is not None:
        z = tl.load(gate + row * gate_row + head * gate_head + column, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / dim + eps)
    unit = value * scale
    if grad is None:
        result = unit * w
        if gate is not None:
            result *= z * tl.sigmoid(z)
    else:
        dunit = tl.load(grad + row * grad_row + head * grad_head + column, mask, 0.0).to(tl.float32) * w
        if gate is not None:
            tl.store(dgate + dense, (dunit * unit * silu_slope(z)).to(dgate.dtype.element_ty), mask)
            dunit *= z * tl.sigmoid(z)
        result = (dunit - unit * (tl.sum(dunit * unit, 1, keep_dims=True) / dim)) * scale
    result = result.to(out.dtype.element_ty)
    tl.store(out + dense, result, mask)
    if rotated is not None:
        rotate_tile(result, rotated, turn, count, dim)


@triton.jit(do_not_specialize=["count"])
def _gate(
    x, gate, grad, out, dgate, count, heads, dim, x_row, x_head, gate_row, gate_head, out_line,
    matrix, rotated, SILU: tl.constexpr, LINES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    if rotated is not None:
        turn = load_turn(matrix)
    take_turn()
    row, head, column, mask, dense = _vectors(count, heads, dim, LINES, WIDTH)
    value = tl.load(x + row * x_row + head * x_head + column, mask).to(tl.float32)
    z = tl.load(gate + row * gate_row + head * gate_head + column, mask).to(tl.float32)
    s = tl.sigmoid(z)
    at = (row * heads + head) * out_line + column
    if grad is not None:
        dout = tl.load(grad + dense, mask).to(tl.float32)
        tl.store(
            dgate + at,
            (dout * value * (silu_slope(z) if SILU else s * (1 - s))).to(out.dtype.element_ty),
            mask,
        )
        value = dout
    tl.store(out + at, (value * (z * s if SILU else s)).to(out.dtype.element_ty), mask)
    if rotated is not None:  # read back, or Triton would redo the sigmoid in every warp of the product
        tl.debug_barrier()
        rotate_tile(tl.load(out + at, mask, 0.0), rotated, turn, count, dim)


@triton.jit(do_not_specialize=["count"])
def _rope(
    x, cos, sin, out, count, heads, x_row, x_head, DIM: tl.constexpr, HALF: tl.constexpr, LINES: tl.constexpr
):
    take_turn()
    row, head, column, mask, dense = _vectors(count, heads, DIM, LINES, DIM)
    x += row * x_row + head * x_head
    turned = mask & (column < 2 * HALF)
    value = tl.load(x + column, mask).to(tl.float32)
    partner = tl.load(x + (column + HALF) % (2 * HALF), turned, 0.0).to(tl.float32)
    c = tl.load(cos + row * HALF + column % HALF, turned, 1.0)
    s = tl.load(sin + row * HALF + column % HALF, turned, 0.0)
    tl.store(
        out + dense,
        (value * c + tl.where(column < HALF, -partner, partner) * s).to(out.dtype.element_ty),
        mask,
    )


def _shape(x: Tensor) -> tuple[int, int, int]:
    """(vectors, heads, dim) of x [rows, (heads,) dim]."""
    heads = x.shape[1] if x.dim() == 3 else 1
    return x.shape[0] * heads, heads, x.shape[-1]


def _strides(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.stride(0), x.stride(1) if x.dim() == 3 else 0)


def _dense(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _run_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    gate: Tensor | None,
    grad: Tensor | None,
    reader: Weight | None = None,
) -> tuple[Tensor, Tensor | None]:
    count, heads, dim = _shape(x)
    out, dgate = _dense(x), None if gate is None or grad is None else _dense(gate)
    width = power_of_two(dim)
    lines = max(1, 1024 // width)
    slices, *rotating = fuse_rotation(out, reader)
    _norm[(cdiv(count, lines), 1, slices)](
        x, weight, gate, grad, out, dgate, eps, count, heads, dim, *_strides(x), *_strides(gate),
        *_strides(grad), *rotating,
        lines, width, num_warps=4 if width <= 2048 else 8, **in_turn(x),
    )  # fmt: skip
    return out, dgate


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, reader: Weight | None = None
) -> Tensor:
    return _run_norm(x, weight, eps, gate, None, reader)[0]


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    return _run_norm(x, weight, eps, gate, grad if grad.stride(-1) == 1 else grad.contiguous())


def _run_gate(
    x: Tensor,
    gate: Tensor,
    grad: Tensor | None,
    out: Tensor,
    dgate: Tensor | None,
    silu: bool,
    reader: Weight | None = None,
) -> None:
    count, heads, dim = _shape(x)
    width = min(power_of_two(dim), 1024)
    slices, *rotating = fuse_rotation(out, reader)
    _gate[(cdiv(count, 1024 // width), cdiv(dim, width), slices)](
        x, gate, grad, out, dgate, count, heads, dim, *_strides(x), *_strides(gate), out.stride(-2),
        *rotating, silu, 1024 // width, width, **in_turn(x),
    )  # fmt: skip


def swiglu(x: Tensor, reader: Weight | None = None) -> Tensor:
    gate, up = x.chunk(2, -1)
    _run_gate(up, gate, None, out := _dense(up), None, silu=True, reader=reader)
    return out


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    dx = _dense(x)
    (gate, up), (dgate, dup) = x.chunk(2, -1), dx.chunk(2, -1)
    _run_gate(up, gate, grad.contiguous(), dup, dgate, silu=True)
    return dx


def sigmoid_gate(x: Tensor, gate: Tensor, reader: Weight | None = None) -> Tensor:
    _run_gate(x, gate, None, out := _dense(x), None, silu=False, reader=reader)
    return out


def sigmoid_gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    _run_gate(x, gate, grad.contiguous(), dx := _dense(x), dgate := _dense(gate), silu=False)
    return dx, dgate


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    count, heads, dim = _shape(x)
    out, lines = _dense(x), 1024 // dim
    _rope[(cdiv(count, lines),)](
        x, cos, sin, out, count, heads, *_strides(x), dim, cos.shape[1], lines, **in_turn(x)
    )
    return out
