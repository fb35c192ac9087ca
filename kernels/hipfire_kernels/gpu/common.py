"""Helpers that several kernels share."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from hipfire_kernels.gpu import tiles


def cdiv(a: int, b: int) -> int:
    """Divide and round up. triton.cdiv goes through Triton's launcher, which is slow on the host."""
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def forward_options(x: Tensor) -> dict[str, Any]:
    """Return the launch options of a forward kernel: no multiply-add fusion and, on Hopper, an early start.

    Until it calls `wait_for_previous_kernel`, such a kernel may read only weights and work lists.
    """
    return (
        {"enable_fp_fusion": False, "launch_pdl": True}
        if tiles.has_large_shared_memory(x.device)
        else {"enable_fp_fusion": False}
    )


@triton.jit
def wait_for_previous_kernel():
    """Wait until the previous kernel has finished, and let the next one start.

    This is Hopper's programmatic dependent launch, which hides a kernel's launch time. Elsewhere it does
    nothing.
    """
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def let_next_kernel_start():
    """Do the second half of `wait_for_previous_kernel` alone."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointer, size):
    """On Hopper, start to fetch `size` bytes into L2, if that is positive. Both must be multiples of 16."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            """{
                .reg .pred wanted;
                mov.u32 $0, %tid.x;
                setp.eq.u32 wanted, $0, 0;
                setp.gt.and.s32 wanted, $2, 0, wanted;
                @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [pointer.to(tl.int64), size.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def dot(a, b, acc=None):
    """Multiply matrices without rounding float32 operands to TF32."""
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def load_segment(segments, index):
    """Load the fields of a `layout.Segment`. Those that index large tensors are int64."""
    fields = segments + 6 * index
    start = tl.load(fields).to(tl.int64)
    sequence = tl.load(fields + 3).to(tl.int64)
    return (
        start,
        tl.load(fields + 1),
        tl.load(fields + 2),
        sequence,
        tl.load(fields + 4).to(tl.int64),
        tl.load(fields + 5).to(tl.int64),
    )


@triton.jit
def silu_derivative(x):
    """Compute the derivative of x * sigmoid(x)."""
    s = tl.sigmoid(x)
    return s * (1 + x * (1 - s))
