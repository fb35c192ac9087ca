"""Joins pairs of forward and backward kernels to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hipfire_kernels.backward import recompute


class KernelFunction(torch.autograd.Function):
    """Joins a forward and a backward kernel for autograd.

    `forward(*inputs)` returns the output, optionally followed by tensors to save. The backward kernel is
    called as `backward(grad, *inputs, *saved)`.
    """

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Tensor:
        result = forward(*inputs)
        out, *saved = result if isinstance(result, tuple) else (result,)
        ctx.save_for_backward(*inputs, *saved)
        ctx.run_backward = backward
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        recompute.forget_result(ctx)
        return None, None, *ctx.run_backward(grads[0], *ctx.saved_tensors)


class StraightThrough(torch.autograd.Function):
    """Returns `compute()`, and passes its gradient unchanged to `proxy`."""

    @staticmethod
    def forward(ctx: Any, proxy: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0], None


def differentiable(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Tensor:
    """Run `forward(*inputs)`, as a `KernelFunction` if gradients are being recorded."""
    if torch.is_grad_enabled():
        return KernelFunction.apply(forward, backward, *inputs)
    return _output(forward(*inputs))


def differentiable_cheap(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Tensor:
    """Like `differentiable`, for an operation that `recompute` may repeat in place of keeping its result."""
    count = len(inputs)
    out = differentiable(forward, backward, *inputs)
    return recompute.mark_cheap(out, lambda *saved: _output(forward(*saved[:count])))


def _output(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result
