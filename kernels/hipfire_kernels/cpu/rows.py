"""Operations within one row.

torch's sigmoid and silu round differently in their vector and scalar loops, so forward passes use exp.
"""

import torch
from torch import Tensor

from hipfire_kernels.packed import Weight

_PIECE = 128  # rows whose float32 temporaries stay in the cache
_silu_backward = torch.ops.aten.silu_backward


def one_plus_exp_minus(x: Tensor) -> Tensor:
    """1 / sigmoid(x), in float32."""
    return x.neg().float().exp_().add_(1)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, reader: Weight | None = None
) -> Tensor:
    wide = x.float().contiguous()
    out = (wide * _inverse_rms(wide, eps)).mul_(weight)
    if gate is not None:
        out.mul_(gate).div_(one_plus_exp_minus(gate))
    return out.to(x.dtype)


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    scale = _inverse_rms(x.float(), eps)
    unit, dunit, dgate = x * scale, grad * weight, None
    if gate is not None:
        dgate = _silu_backward(dunit * unit, gate.float()).to(gate.dtype)
        dunit.mul_(gate).div_(one_plus_exp_minus(gate))
    dunit.addcmul_(unit, (dunit * unit).mean(-1, keepdim=True), value=-1)
    return dunit.mul_(scale).to(x.dtype), dgate


def swiglu(x: Tensor, reader: Weight | None = None) -> Tensor:
    if len(x) > _PIECE:
        return torch.cat([swiglu(rows) for rows in x.split(_PIECE)])
    gate, up = x.float().chunk(2, -1)
    out = one_plus_exp_minus(gate)
    return torch.div(gate, out, out=out).mul_(up).to(x.dtype)


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.cat([_silu_backward(grad * up, gate), torch.nn.functional.silu(gate).mul_(grad)], -1)


def sigmoid_gate(x: Tensor, gate: Tensor, reader: Weight | None = None) -> Tensor:
    return (x / one_plus_exp_minus(gate)).to(x.dtype)


def sigmoid_gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    open_ = gate.float().sigmoid()
    dx = grad * open_
    return dx.to(x.dtype), (dx * x * (1 - open_)).to(gate.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rows, heads, dim = x.shape
    half = cos.shape[1]
    if 2 * half < dim:
        return torch.cat([rope(x[..., : 2 * half], cos, sin), x[..., 2 * half :]], -1)
    halves = x.reshape(rows, 2 * heads, half)
    out, crossed = ((halves * by[:, None]).view(rows, heads, 2, half) for by in (cos, sin))
    (first, second), (of_first, of_second) = out.unbind(2), crossed.unbind(2)
    first.sub_(of_second)
    second.add_(of_first)
    return out.reshape(x.shape).to(x.dtype)
