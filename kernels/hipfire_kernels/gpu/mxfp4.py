"""Unpacking MXFP4 experts inside a kernel. With bfloat16 activations, 8 weights take 15 instructions."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from hipfire_kernels import mxfp4
from hipfire_kernels.gpu.common import cdiv, dot
from hipfire_kernels.mxfp4 import Mxfp4Weight

# The PTX multiplies each code by its scale * 2 ** 126, which would overflow bfloat16 for scales above 2.
# So it yields weights that are too small by 2 ** _HEADROOM, and the sum is corrected once, exactly.
_HEADROOM = tl.constexpr(mxfp4.MAX_EXPONENT - 128)


@triton.constexpr_function
def _sign_bit(block):
    return mxfp4.SIGN_BITS[block]


@triton.constexpr_function
def _magnitude_bit(block):
    return mxfp4.MAGNITUDE_BITS[block]


@triton.constexpr_function
def _unpack_ptx(block):
    """Return PTX that unpacks two weights, and multiplies them by a bfloat16.

    With its sign at bit 15 and its other bits at 8 to 6, a code reads as the bfloat16 of its value
    * 2 ** -126. That holds for 0.5 too, which is subnormal in both formats.
    """
    sign_shift = 15 - mxfp4.SIGN_BITS[block]
    shift = 6 - mxfp4.MAGNITUDE_BITS[block]
    if shift == sign_shift:
        select = "and.b32 code, code, 0x81c081c0;"
    else:
        select = f"""shl.b32 sign, $1, {sign_shift};
        and.b32 sign, sign, 0x80008000;
        lop3.b32 code, code, 0x01c001c0, sign, 0xea;"""
    return f"""{{
        .reg .b32 code, sign, zero;
        mov.b32 zero, 0x80008000;
        {"shl" if shift >= 0 else "shr"}.b32 code, $1, {abs(shift)};
        {select}
        fma.rn.bf16x2 $0, code, $2, zero;
    }}"""


@triton.jit
def _ptx_factor(exponents, BLOCK: tl.constexpr):
    """Return a block's scale * 2 ** (126 - _HEADROOM) as a bfloat16. Blocks two apart share the work."""
    raised = exponents + (126 - _HEADROOM) * 0x01010101
    halves = (raised >> 1 if BLOCK % 2 else raised << 7) & 0x7F807F80
    return (halves >> BLOCK // 2 * 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _block_values(words, exponents, BLOCK: tl.constexpr):
    """Dequantise one block of a group to float32, from words [outputs, 32] and exponents [outputs, 1]."""
    bits = words.to(tl.int32)
    code = bits >> _magnitude_bit(BLOCK) & 7
    normal = ((code << 22) + (126 << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.where(code < 2, code.to(tl.float32) * 0.5, normal)
    scale = tl.maximum((exponents >> 8 * BLOCK & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return tl.where(bits >> _sign_bit(BLOCK) & 1 == 1, -magnitude, magnitude) * scale


@triton.jit
def mxfp4_product(x, valid_x, codes, scales, n, N: tl.constexpr, K: tl.constexpr):
    """Multiply rows n [outputs, 1] of one expert's weight by the inputs that start at pointers x [1, rows].

    The weights are the left operand, so that they stay in registers. The result is [outputs, rows].
    """
    USE_PTX: tl.constexpr = x.dtype.element_ty == tl.bfloat16 and cuda_capability_geq(8)
    i = tl.arange(0, 32)
    x += i[:, None]
    codes += n * 32 + i[None, :]
    scales += n
    acc = tl.zeros((n.shape[0], x.shape[1]), tl.float32)
    for group in range((K + 127) // 128):
        words = tl.load(codes + group * (N * 32), n < N, 0)
        exponents = tl.load(scales + group * N, n < N, 0)
        for block in tl.static_range(4):
            start = 128 * group + 32 * block
            if 32 * block < (K - 1) % 128:
                xs = tl.load(x + start, valid_x, 0.0)
            else:  # In the last group, this block is padding.
                xs = tl.load(x + start, valid_x & (start + i[:, None] < K), 0.0)
            if USE_PTX:
                scale = _ptx_factor(exponents, block)
                weights = tl.inline_asm_elementwise(
                    _unpack_ptx(block), "=r,r,r", [words, scale], tl.bfloat16, True, 2
                )
            else:
                weights = _block_values(words, exponents, block).to(xs.dtype)
            acc = dot(weights, xs, acc)
    if USE_PTX:
        acc *= 2.0**_HEADROOM
    return acc


@triton.jit
def _dequantize(codes, scales, out, N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr):
    group = tl.program_id(0)
    n = tl.program_id(1) * BN + tl.arange(0, BN)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    i = tl.arange(0, 32)[None, :]
    row = (expert * tl.cdiv(K, 128) + group) * N + n
    words = tl.load(codes + row * 32 + i, n < N)
    exponents = tl.load(scales + row, n < N)
    for block in tl.static_range(4):
        k = 128 * group + 32 * block + i
        values = _block_values(words, exponents, block).to(out.dtype.element_ty)
        tl.store(out + (expert * N + n) * K + k, values, (n < N) & (k < K))


def exponent_words(weight: Mxfp4Weight) -> Tensor:
    """Return the weight's scales as the kernels read them, with one 32-bit word for each group."""
    return weight.scales.view(torch.int32)


def dequantize(weight: Mxfp4Weight) -> Tensor:
    """Return `weight.values()` in the activations' dtype."""
    experts, outputs, inputs = weight.shape
    out = weight.codes.new_empty(weight.shape, dtype=weight.dtype)
    _dequantize[(cdiv(inputs, mxfp4.GROUP), cdiv(outputs, 64), experts)](
        weight.codes, exponent_words(weight), out, outputs, inputs, 64
    )
    return out
