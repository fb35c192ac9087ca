"""Operations within one row: norms, gates and RoPE.

torch's sigmoid and silu round differently in their vector and scalar loops, so forward passes use exp
instead.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hipfire_kernels.layout import GELU_CUBIC, GELU_LINEAR, Activation
from hipfire_kernels.packed import Weight

_CHUNK_ROWS = 128  # few enough that their float32 temporaries stay in the CPU cache
_silu_backward = torch.ops.aten.silu_backward
_gelu_backward = torch.ops.aten.gelu_backward


def reciprocal_sigmoid(x: Tensor) -> Tensor:
    """Compute 1 / sigmoid(x) in float32."""
    return x.neg().float().exp_().add_(1)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, next_weight: Weight | None = None
) -> Tensor:
    """Apply RMSNorm and then an optional SiLU gate."""
    x32 = x.float().contiguous()
    out = (x32 * _inverse_rms(x32, eps)).mul_(weight)
    if gate is not None:
        out.mul_(gate).div_(reciprocal_sigmoid(gate))
    return out.to(x.dtype)


def rms_norm_add(x: Tensor, weight: Tensor, eps: float, residual: Tensor, factor: Tensor | None) -> Tensor:
    """Apply RMSNorm, add the residual, and multiply by an optional factor."""
    out = rms_norm(x.float(), weight, eps, None).add_(residual)
    return (out if factor is None else out.mul_(factor)).to(x.dtype)


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of x and of the gate."""
    scale = _inverse_rms(x.float(), eps)
    normed = x * scale
    dnormed = grad * weight
    dgate = None
    if gate is not None:
        dgate = _silu_backward(dnormed * normed, gate.float()).to(gate.dtype)
        dnormed.mul_(gate).div_(reciprocal_sigmoid(gate))
    dnormed.addcmul_(normed, (dnormed * normed).mean(-1, keepdim=True), value=-1)
    return dnormed.mul_(scale).to(x.dtype), dgate


def glu(x: Tensor, activation: Activation, next_weight: Weight | None = None) -> Tensor:
    """Apply a gated linear unit to rows [gate | up]."""
    if len(x) > _CHUNK_ROWS:
        return torch.cat([glu(rows, activation) for rows in x.split(_CHUNK_ROWS)])
    gate, up = x.float().chunk(2, -1)
    if activation.kind == "gelu_tanh":
        out = reciprocal_sigmoid((gate * gate).mul_(GELU_CUBIC).add_(GELU_LINEAR).mul_(gate))
    elif activation.kind == "clamped_silu":
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit).add_(1)
        out = reciprocal_sigmoid(gate * activation.alpha)
    else:
        out = reciprocal_sigmoid(gate)
    return torch.div(gate, out, out=out).mul_(up).to(x.dtype)


def glu_backward(grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
    """Return the gradient of x."""
    gate, up = x.chunk(2, -1)
    if activation.kind == "gelu_tanh":
        dgate = _gelu_backward(grad * up, gate, approximate="tanh")
        dup = F.gelu(gate, approximate="tanh").mul_(grad)
    elif activation.kind == "clamped_silu":
        limit = activation.limit
        scaled = gate.clamp(max=limit).mul_(activation.alpha)
        dgate = _silu_backward(up.clamp(-limit, limit).add_(1).mul_(grad), scaled).mul_(gate <= limit)
        dup = F.silu(scaled).div_(activation.alpha).mul_(grad).mul_(up.abs() <= limit)
    else:
        dgate = _silu_backward(grad * up, gate)
        dup = F.silu(gate).mul_(grad)
    return torch.cat([dgate, dup], -1)


def sigmoid_gate(x: Tensor, gate: Tensor, next_weight: Weight | None = None) -> Tensor:
    """Compute x * sigmoid(gate)."""
    return (x / reciprocal_sigmoid(gate)).to(x.dtype)


def sigmoid_gate_backward(grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of the gate."""
    sigmoid = gate.float().sigmoid()
    dx = grad * sigmoid
    return dx.to(x.dtype), (dx * x * (1 - sigmoid)).to(gate.dtype)


def softcap(logits: Tensor, cap: float) -> Tensor:
    """Replace float32 logits with cap * tanh(logits / cap), in place."""
    return logits.mul_(2 / cap).exp_().add_(1).reciprocal_().mul_(-2 * cap).add_(cap)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to the first `2 * cos.shape[1]` dims of each head."""
    rows, heads, dim = x.shape
    half = cos.shape[1]
    if 2 * half < dim:
        return torch.cat([rope(x[..., : 2 * half], cos, sin), x[..., 2 * half :]], -1)
    halves = x.reshape(rows, 2 * heads, half)
    out, times_sin = ((halves * factor[:, None]).view(rows, heads, 2, half) for factor in (cos, sin))
    first, second = out.unbind(2)
    first_sin, second_sin = times_sin.unbind(2)
    first.sub_(second_sin)
    second.add_(first_sin)
    return out.reshape(x.shape).to(x.dtype)
