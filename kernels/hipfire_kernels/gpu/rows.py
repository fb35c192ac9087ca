"""Operations within one row: norms, gates and RoPE.

Each backward pass uses the kernel of its forward pass, which computes gradients when `grad` is not None.
"""

import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import (
    cdiv,
    forward_options,
    next_power_of_two,
    silu_derivative,
    wait_for_previous_kernel,
)
from hipfire_kernels.gpu.unpack import fuse_rotation, load_rotation, rotate_tile
from hipfire_kernels.layout import GELU_CUBIC, GELU_LINEAR, Activation
from hipfire_kernels.packed import Weight

_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


@triton.jit
def _vectors(count, heads, dim, VECTORS: tl.constexpr, WIDTH: tl.constexpr):
    """Index this program's tile of a [rows, heads, dim] tensor: row, head, column, mask and flat offset."""
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = (vector < count) & (column < dim)
    return (vector // heads).to(tl.int64), vector % heads, column, mask, vector.to(tl.int64) * dim + column


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, weight, gate, grad, out, dgate, eps, count, heads, dim, x_row, x_head, gate_row, gate_head, grad_row,
    grad_head, matrix, rotated, residual, factor,
    VECTORS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    if rotated is not None:
        matrix_tile = load_rotation(matrix)
    row, head, column, mask, offsets = _vectors(count, heads, dim, VECTORS, WIDTH)
    w = tl.load(weight + column, column < dim, 0.0)
    wait_for_previous_kernel()
    value = tl.load(x + row * x_row + head * x_head + column, mask, 0.0).to(tl.float32)
    if gate is not None:
        z = tl.load(gate + row * gate_row + head * gate_head + column, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / dim + eps)
    normed = value * scale
    if grad is None:
        result = normed * w
        if gate is not None:
            result *= z * tl.sigmoid(z)
        if residual is not None:
            result += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
        if factor is not None:
            result *= tl.load(factor)
    else:
        dnormed = tl.load(grad + row * grad_row + head * grad_head + column, mask, 0.0).to(tl.float32) * w
        if gate is not None:
            tl.store(
                dgate + offsets, (dnormed * normed * silu_derivative(z)).to(dgate.dtype.element_ty), mask
            )
            dnormed *= z * tl.sigmoid(z)
        result = (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / dim)) * scale
    result = result.to(out.dtype.element_ty)
    tl.store(out + offsets, result, mask)
    if rotated is not None:
        rotate_tile(result, rotated, matrix_tile, count, dim)


@triton.jit
def _gate_factor(z, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    """Return the factor that a gate makes of z, and its derivative. KIND is "sigmoid" or an activation's."""
    if KIND == "sigmoid":
        factor = tl.sigmoid(z)
        slope = factor * (1 - factor)
    elif KIND == "silu":
        factor = z * tl.sigmoid(z)
        slope = silu_derivative(z)
    elif KIND == "gelu_tanh":
        s = tl.sigmoid(z * (_GELU_LINEAR + _GELU_CUBIC * z * z))
        factor = z * s
        slope = s * (1 + z * (1 - s) * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z))
    else:
        clamped = tl.where(z > LIMIT, LIMIT, z)
        factor = clamped * tl.sigmoid(ALPHA * clamped)
        slope = tl.where(z > LIMIT, 0.0, silu_derivative(ALPHA * clamped))
    return factor, slope


@triton.jit(do_not_specialize=["count"])
def _gate(
    x, gate, grad, out, dgate, count, heads, dim, x_row, x_head, gate_row, gate_head, out_vector,
    matrix, rotated, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    VECTORS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    if rotated is not None:
        matrix_tile = load_rotation(matrix)
    wait_for_previous_kernel()
    row, head, column, mask, offsets = _vectors(count, heads, dim, VECTORS, WIDTH)
    value = tl.load(x + row * x_row + head * x_head + column, mask).to(tl.float32)
    z = tl.load(gate + row * gate_row + head * gate_head + column, mask).to(tl.float32)
    factor, slope = _gate_factor(z, KIND, ALPHA, LIMIT)
    if KIND == "clamped_silu":
        beyond = tl.abs(value) > LIMIT
        value = tl.where(beyond, tl.where(value < 0, -LIMIT, LIMIT), value) + 1
    out_offsets = (row * heads + head) * out_vector + column
    if grad is not None:
        dout = tl.load(grad + offsets, mask).to(tl.float32)
        tl.store(dgate + out_offsets, (dout * value * slope).to(out.dtype.element_ty), mask)
        value = dout
        if KIND == "clamped_silu":
            value = tl.where(beyond, 0.0, value)
    tl.store(out + out_offsets, (value * factor).to(out.dtype.element_ty), mask)
    # Read the output back, or Triton would recompute the sigmoid in every warp of the product.
    if rotated is not None:
        tl.debug_barrier()
        rotate_tile(tl.load(out + out_offsets, mask, 0.0), rotated, matrix_tile, count, dim)


@triton.jit(do_not_specialize=["count"])
def _rope(
    x,
    cos,
    sin,
    out,
    count,
    heads,
    x_row,
    x_head,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    VECTORS: tl.constexpr,
):
    wait_for_previous_kernel()
    row, head, column, mask, offsets = _vectors(count, heads, DIM, VECTORS, DIM)
    x += row * x_row + head * x_head
    in_rotary = mask & (column < 2 * HALF)
    value = tl.load(x + column, mask).to(tl.float32)
    partner = tl.load(x + (column + HALF) % (2 * HALF), in_rotary, 0.0).to(tl.float32)
    c = tl.load(cos + row * HALF + column % HALF, in_rotary, 1.0)
    s = tl.load(sin + row * HALF + column % HALF, in_rotary, 0.0)
    tl.store(
        out + offsets,
        (value * c + tl.where(column < HALF, -partner, partner) * s).to(out.dtype.element_ty),
        mask,
    )


@triton.jit
def _softcap(logits, row_size, VOCAB: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_previous_kernel()
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * row_size + token
    doubled = tl.load(pointers, token < VOCAB, 0.0) * (2 / CAP)
    tl.store(pointers, CAP - 2 * CAP / (tl.exp(doubled) + 1), token < VOCAB)


def _shape(x: Tensor) -> tuple[int, int, int]:
    """Return (rows * heads, heads, dim) of x [rows, (heads,) dim]."""
    heads = x.shape[1] if x.dim() == 3 else 1
    return x.shape[0] * heads, heads, x.shape[-1]


def _strides(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.stride(0), x.stride(1) if x.dim() == 3 else 0)


def _empty_contiguous(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _run_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    gate: Tensor | None,
    grad: Tensor | None,
    next_weight: Weight | None = None,
    residual: Tensor | None = None,
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    count, heads, dim = _shape(x)
    out = _empty_contiguous(x)
    dgate = None if gate is None or grad is None else _empty_contiguous(gate)
    width = next_power_of_two(dim)
    vectors = max(1, 1024 // width)
    slices, *rotation_args = fuse_rotation(out, next_weight)
    _norm[(cdiv(count, vectors), 1, slices)](
        x, weight, gate, grad, out, dgate, eps, count, heads, dim, *_strides(x), *_strides(gate),
        *_strides(grad), *rotation_args, residual, factor,
        vectors, width, num_warps=4 if width <= 2048 else 8, **forward_options(x),
    )  # fmt: skip
    return out, dgate


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, next_weight: Weight | None = None
) -> Tensor:
    """Apply RMSNorm and then an optional SiLU gate."""
    return _run_norm(x, weight, eps, gate, None, next_weight)[0]


def rms_norm_add(x: Tensor, weight: Tensor, eps: float, residual: Tensor, factor: Tensor | None) -> Tensor:
    """Apply RMSNorm, add the residual, and multiply by an optional factor."""
    return _run_norm(x, weight, eps, None, None, residual=residual.contiguous(), factor=factor)[0]


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of x and of the gate."""
    return _run_norm(x, weight, eps, gate, grad if grad.stride(-1) == 1 else grad.contiguous())


def _run_gate(
    x: Tensor,
    gate: Tensor,
    grad: Tensor | None,
    out: Tensor,
    dgate: Tensor | None,
    activation: Activation | None,
    next_weight: Weight | None = None,
) -> None:
    """Without an activation, the gate is a sigmoid."""
    form = (activation.kind, activation.alpha, activation.limit) if activation else ("sigmoid", None, None)
    count, heads, dim = _shape(x)
    width = min(next_power_of_two(dim), 1024)
    slices, *rotation_args = fuse_rotation(out, next_weight)
    _gate[(cdiv(count, 1024 // width), cdiv(dim, width), slices)](
        x, gate, grad, out, dgate, count, heads, dim, *_strides(x), *_strides(gate), out.stride(-2),
        *rotation_args, *form, 1024 // width, width, **forward_options(x),
    )  # fmt: skip


def glu(x: Tensor, activation: Activation, next_weight: Weight | None = None) -> Tensor:
    """Apply a gated linear unit to rows [gate | up]."""
    gate, up = x.chunk(2, -1)
    out = _empty_contiguous(up)
    _run_gate(up, gate, None, out, None, activation, next_weight)
    return out


def glu_backward(grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
    """Return the gradient of x."""
    dx = _empty_contiguous(x)
    gate, up = x.chunk(2, -1)
    dgate, dup = dx.chunk(2, -1)
    _run_gate(up, gate, grad.contiguous(), dup, dgate, activation)
    return dx


def sigmoid_gate(x: Tensor, gate: Tensor, next_weight: Weight | None = None) -> Tensor:
    """Compute x * sigmoid(gate)."""
    out = _empty_contiguous(x)
    _run_gate(x, gate, None, out, None, activation=None, next_weight=next_weight)
    return out


def sigmoid_gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of the gate."""
    dx = _empty_contiguous(x)
    dgate = _empty_contiguous(gate)
    _run_gate(x, gate, grad.contiguous(), dx, dgate, activation=None)
    return dx, dgate


def softcap(logits: Tensor, cap: float) -> Tensor:
    """Replace float32 logits with cap * tanh(logits / cap), in place."""
    rows, vocab = logits.shape
    _softcap[(rows, cdiv(vocab, 2048))](logits, logits.stride(0), vocab, cap, 2048, **forward_options(logits))
    return logits


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to the first `2 * cos.shape[1]` dims of each head."""
    count, heads, dim = _shape(x)
    out = _empty_contiguous(x)
    vectors = 1024 // dim
    _rope[(cdiv(count, vectors),)](
        x, cos, sin, out, count, heads, *_strides(x), dim, cos.shape[1], vectors, **forward_options(x)
    )
    return out
