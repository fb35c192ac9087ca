"""Pieces that several kernels use."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from hipfire_kernels.gpu import tiles


def cdiv(a: int, b: int) -> int:
    """triton.cdiv goes through Triton's launcher, which is slow on the host."""
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def in_turn(x: Tensor) -> dict[str, Any]:
    """Launch options for a forward kernel that reads only weights and plans before it calls `take_turn`."""
    return (
        {"enable_fp_fusion": False, "launch_pdl": True}
        if tiles.roomy(x.device)
        else {"enable_fp_fusion": False}
    )


@triton.jit
def take_turn():
    """On Hopper a kernel starts early, which hides its launch. Wait for the last, and let the next start."""
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def dot(a, b, acc=None):
    """A matrix product that keeps float32 operands whole."""
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def load_run(runs, index):
    """The fields of `layout.Run`. Those that index large tensors are int64."""
    at = runs + 6 * index
    start, sequence = tl.load(at).to(tl.int64), tl.load(at + 3).to(tl.int64)
    return (
        start,
        tl.load(at + 1),
        tl.load(at + 2),
        sequence,
        tl.load(at + 4).to(tl.int64),
        tl.load(at + 5).to(tl.int64),
    )


@triton.jit
def silu_slope(x):
    s = tl.sigmoid(x)
    return s * (1 + x * (1 - s))
