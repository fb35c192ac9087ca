"""Writing and reading a `Q8Pool`. Here a (key, value) pair is one word: int16 codes, int32 scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from hipfire_kernels.gpu.common import in_turn, take_turn
from hipfire_kernels.packed import Q8_GROUP
from hipfire_kernels.q8 import Q8Pool

_GROUP = tl.constexpr(Q8_GROUP)
_WHOLE = tl.constexpr(1.5 * 2**23)  # float32's spacing here is 1; its bits are 0x4B400000
# One instruction for each code, where an int-to-float conversion would run at a quarter of the rate.
_KEYS = tl.constexpr("dp4a.s32.s32 $0, $2, 0x1, 0x4B400000; dp4a.s32.s32 $1, $2, 0x10000, 0x4B400000;")
_VALUES = tl.constexpr("dp4a.s32.s32 $0, $2, 0x100, 0x4B400000; dp4a.s32.s32 $1, $2, 0x1000000, 0x4B400000;")


@triton.jit
def value_dims(pool, d, DIM: tl.constexpr):
    """Which of a value's dims lies at place d, in either kind of pool."""
    if pool.dtype.element_ty.is_int():
        d = d % (DIM // _GROUP) * _GROUP + d // (DIM // _GROUP)
    return d


@triton.jit
def _spread(scales, VALUES: tl.constexpr):
    """[tokens, groups] -> [tokens, dim]."""
    tokens: tl.constexpr = scales.shape[0]
    groups: tl.constexpr = scales.shape[1]
    if VALUES:
        spread = tl.broadcast_to(scales[:, None, :], (tokens, _GROUP, groups))
    else:
        spread = tl.broadcast_to(scales[:, :, None], (tokens, groups, _GROUP))
    return spread.reshape(tokens, groups * _GROUP)


@triton.jit
def unpack(codes, scales, VALUES: tl.constexpr):
    """The keys or the values of [tokens, dim] codes, in float32, where the product is exact."""
    scales = (scales >> 16 if VALUES else scales).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if cuda_capability_geq(8):
        raised = tl.inline_asm_elementwise(
            _VALUES if VALUES else _KEYS, "=&r,=r,r", [codes], tl.int32, is_pure=True, pack=2
        ).to(tl.float32, bitcast=True)
        result = tl.fma(raised, _spread(scales, VALUES), _spread(scales * -_WHOLE, VALUES))
    else:
        result = (codes >> 8 if VALUES else codes).to(tl.int8).to(tl.float32) * _spread(scales, VALUES)
    return result


@triton.jit
def _quantize(x):
    """[groups, 32] -> the bits of the codes and of the scales, as int32. A NaN spoils its group."""
    x = x.to(tl.float32)
    scale = tl.div_rn(tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1), 127.0).to(tl.float16)
    wide = scale.to(tl.float32)[:, None]
    steps = tl.minimum(tl.maximum(tl.div_rn(x, tl.where(wide > 0, wide, 1.0)), -127.0), 127.0)
    return (steps + _WHOLE).to(tl.int32, bitcast=True) & 0xFF, scale.to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _store_q8(k, v, codes, scales, pages, k_row, v_row, DIM: tl.constexpr):
    take_turn()
    groups: tl.constexpr = DIM // _GROUP
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d = head * DIM + tl.arange(0, DIM).reshape(groups, _GROUP)
    key, key_scales = _quantize(tl.load(k + row * k_row + d))
    value, value_scales = _quantize(tl.load(v + row * v_row + d))
    at = tl.load(pages + row).to(tl.int64) * tl.num_programs(1) + head
    tl.store(
        codes + at * DIM + tl.arange(0, DIM), (key.reshape(DIM) | value.T.reshape(DIM) << 8).to(tl.int16)
    )
    tl.store(scales + at * groups + tl.arange(0, groups), key_scales | value_scales << 16)


def as_words(pool: Q8Pool) -> tuple[Tensor, Tensor]:
    return pool.codes.view(torch.int16)[..., 0], pool.scales.view(torch.int32)[..., 0]


def store_q8(k: Tensor, v: Tensor, pool: Q8Pool, pages: Tensor) -> None:
    rows, heads, dim = k.shape
    _store_q8[(rows, heads)](
        k, v, *as_words(pool), pages, k.stride(0), v.stride(0), dim, num_warps=1, **in_turn(k)
    )
