"""Reading packed weights inside a kernel, and rotating the inputs that MQ4 expects.

With bfloat16 activations, MQ4 products are taken in float16: it holds the scales exactly, and unpacks in
13 instructions for 8 weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from hipfire_kernels.gpu import tiles
from hipfire_kernels.gpu.common import cdiv, dot, in_turn, take_turn
from hipfire_kernels.packed import GROUP, Packed, Weight, rotation

_FUSED_ROWS = 8


@triton.constexpr_function
def _unpacking(quarter):
    """PTX for two weights. Under the exponent of 1024, or of 64 for a high nibble, a code is an integer."""
    mask, base = ("0x00f000f0", "0x54005400") if quarter % 2 else ("0x000f000f", "0x64006400")
    return f"""{{
        .reg .b32 q, base;
        mov.b32 base, {base};
        shr.u32 q, $1, {quarter // 2 * 8};
        lop3.b32 q, q, {mask}, base, 0xea;
        sub.f16x2 q, q, base;
        fma.rn.f16x2 $0, q, $2, $3;
    }}"""


@triton.jit
def _header(headers, real, HALF: tl.constexpr, dtype: tl.constexpr):
    """The scale and minimum of half a group."""
    if headers.dtype.element_ty == tl.float32:
        scale, least = tl.load(headers, real, 0.0), tl.load(headers + 1, real, 0.0)
        if dtype == tl.float16:
            scale, least = scale.to(dtype), least.to(dtype)
    else:
        both = tl.load(headers + HALF, real, 0)
        scale = both.to(tl.int16).to(tl.float16, bitcast=True)
        least = (both >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return scale, least


@triton.jit
def _quarter(codes, scale, least, QUARTER: tl.constexpr, dtype: tl.constexpr):
    """Elements 64 * QUARTER onward of a group, from its codes [..., 64]."""
    if dtype == tl.float16 and cuda_capability_geq(8):
        return tl.inline_asm_elementwise(
            _unpacking(QUARTER), "=r,r,r,r", [codes, scale, least], tl.float16, True, 2
        )
    else:
        nibbles = (codes >> 4 * QUARTER & 15).to(tl.float32)
        return (nibbles * scale.to(tl.float32) + least.to(tl.float32)).to(dtype)


@triton.jit
def mq4_group(acc, codes, headers, real_w, x, real_x):
    """acc [outputs, rows] plus one group's product. The weights come first, so they stay in registers.

    Takes pointers to the group's codes [outputs, 64], to its first header word [outputs, 1] and to its
    first 64 rotated inputs [64, rows], with masks. All may have one more axis in front.
    """
    words = tl.load(codes, real_w, 0)
    for half in tl.static_range(2):
        scale, least = _header(headers, real_w, half, x.dtype.element_ty)
        for quarter in tl.static_range(2 * half, 2 * half + 2):
            xs = tl.load(x + 64 * quarter, real_x, 0.0)
            acc = dot(_quarter(words, scale, least, quarter, xs.dtype), xs, acc)
    return acc


@triton.jit
def mq4_half(words, headers, real, half, element, dtype: tl.constexpr):
    """The weights numbered `element` in one half of a group, given the words that hold them."""
    if headers.dtype.element_ty != tl.float32:
        headers += half
    scale, least = _header(headers, real, 0, dtype)
    return _quarter(words >> element // 64 * 4, scale, least, 0, dtype)


@triton.jit
def q8_tile(codes, scales, real, dtype: tl.constexpr):
    """Weights [outputs, 32], given pointers to their codes [outputs, 32] and scales [outputs, 1]."""
    return (tl.load(codes, real, 0).to(tl.float32) * tl.load(scales, real, 0.0).to(tl.float32)).to(dtype)


@triton.jit
def _store_rotated(at, acc, real):
    if at.dtype.element_ty == tl.float16:
        acc = tl.clamp(acc, -65504.0, 65504.0, tl.PropagateNan.ALL)
    tl.store(at, acc.to(at.dtype.element_ty), real)


@triton.jit(do_not_specialize=["M"])
def _rotate(x, matrix, awq, out, M, K, x_row, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = (tl.program_id(1) * BM + tl.arange(0, BM)[:, None]).to(tl.int64)
    n, first = tl.program_id(0) * BN + tl.arange(0, BN)[None, :], tl.program_id(0) * BN // 256 * 256
    acc = tl.zeros((BM, BN), tl.float32)
    for at in tl.static_range(0, 256, BK):
        k = at + tl.arange(0, BK)
        turn = tl.load(matrix + n % 256 * 256 + k[:, None])
        if at == 0:  # the matrix is constant, so it need not wait
            take_turn()
        xs = tl.load(x + m * x_row + first + k[None, :], m < M, 0.0)
        if awq is not None:
            xs = (xs.to(tl.float32) / tl.load(awq + first + k)[None, :]).to(xs.dtype)
        acc = dot(xs, turn, acc)
    _store_rotated(out + m * K + n, acc, m < M)


@triton.jit
def load_turn(matrix):
    """The 32 columns of R's transpose that fall to this program."""
    return tl.load(
        matrix + (tl.program_id(2) * 32 + tl.arange(0, 32))[None, :] * 256 + tl.arange(0, 256)[:, None]
    )


@triton.jit
def rotate_tile(tile, rotated, turn, count, dim):
    """Rotate this program's tile of a [count, dim] tensor. The bits are `_rotate`'s."""
    LINES: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    line, column = tl.program_id(0) * LINES, tl.program_id(1) * WIDTH
    size = tl.minimum(WIDTH, dim - column) * tl.minimum(LINES, count - line)
    group = 256 * tl.arange(0, LINES * WIDTH // 256)[:, None]
    at = line * dim + column + group + tl.program_id(2) * 32 + tl.arange(0, 32)[None, :]
    _store_rotated(rotated + at, dot(tl.reshape(tile, LINES * WIDTH // 256, 256), turn), group < size)


def fuse_rotation(out: Tensor, reader: Weight | None) -> tuple[int, Tensor | None, Tensor | None]:
    """For the kernel that writes out [rows, (heads,) dim]: its grid's third axis, R, and where to rotate to.

    With few rows a launch costs more than a rotation, so that kernel does both, and `rotate` finds it done.
    """
    plain = isinstance(reader, Packed) and reader.rotated and reader.awq is None
    whole_groups = out.shape[-1] % GROUP == 0 or GROUP % out.shape[-1] == 0  # in each program's tile
    # AMD's compiler gives so short a product other instructions than `_rotate`'s, and so other bits.
    if not plain or not whole_groups or len(out) > _FUSED_ROWS or torch.version.hip:
        return 1, None, None
    vars(out)["rotated"] = rotated = _for_products(out.flatten(1))
    return GROUP // 32, rotation(out.device, out.dtype), rotated


def _for_products(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if x.dtype == torch.float32 else torch.float16)


def rotate(x: Tensor, awq: Tensor | None) -> Tensor:
    """R (x / awq) for each group of x [rows, inputs], in the dtype of MQ4's products."""
    done = vars(x if x._base is None else x._base).get("rotated")
    if awq is None and done is not None and done.shape == x.shape:
        return done
    (rows, inputs), wide, out = x.shape, x.dtype == torch.float32, _for_products(x)
    # With AWQ's division, the large tile takes twenty times as long to compile for gfx1100.
    small = rows <= 64 or (awq is not None and not tiles.roomy(x.device))
    tile = (16, 64, 64) if wide else (16, 32, GROUP) if small else (64, 128, 64)
    _rotate[(inputs // tile[1], cdiv(rows, tile[0]))](
        x, rotation(x.device, x.dtype), awq, out, rows, inputs, x.stride(0), *tile, **in_turn(x)
    )
    return out


@triton.jit
def _values(codes, scales, out, blocks, ROTATED: tl.constexpr, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    real = block < blocks
    dtype: tl.constexpr = out.dtype.element_ty
    if ROTATED:
        i = tl.arange(0, 64)[None, :]
        words = tl.load(codes + block * 64 + i, real)
        for quarter in tl.static_range(4):
            scale, least = _header(scales + block * 2, real, quarter // 2, dtype)
            tl.store(
                out + block * 256 + 64 * quarter + i, _quarter(words, scale, least, quarter, dtype), real
            )
    else:
        at = block * 32 + tl.arange(0, 32)[None, :]
        tl.store(out + at, q8_tile(codes + at, scales + block, real, dtype), real)


def scales_of(weight: Packed) -> Tensor:
    """As the kernels read them: an MQ4 group has two words."""
    halves = weight.rotated and weight.scales.dtype == torch.float16
    return weight.scales.view(torch.int32) if halves else weight.scales


def values(weight: Packed, dtype: torch.dtype) -> Tensor:
    """`weight.values()` in `dtype`."""
    out = weight.new_empty(*weight.shape, dtype=dtype)
    blocks = out.numel() // (GROUP if weight.rotated else 32)
    _values[(cdiv(blocks, 32),)](
        weight.codes, scales_of(weight), out, blocks, weight.rotated, 32, enable_fp_fusion=False
    )
    return out
