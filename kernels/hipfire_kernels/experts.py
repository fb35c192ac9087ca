"""A mixture of experts, forward and backward, built from the kernels of either backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hipfire_kernels.backend import KernelBackend
from hipfire_kernels.layout import ExpertRoutes
from hipfire_kernels.packed import QuantizedWeight, unrotate


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """Frozen experts, each down(swiglu(up(x))), and their router, whose last row gates a shared expert."""

    router: Tensor  # [experts + 1, hidden]; without a shared expert, the last row must be zeros
    up: Tensor | QuantizedWeight  # [experts, 2 * width, hidden]
    down: Tensor | QuantizedWeight  # [experts, hidden, width]
    top: int  # how many experts a row uses
    normalize: bool = True  # whether the softmax is over a row's top experts, or else over all

    def forward(
        self, backend: KernelBackend, x: Tensor, shared: Tensor | None, residual: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Return the output, followed by the tensors that `backward` takes after the inputs."""
        logits = backend.logits(x, self.router)
        weights, routes = backend.route(logits, self.top)
        if not self.normalize:
            weights[:, :-1] = _all_probs(logits).gather(1, routes.chosen.long())
        if shared is None:
            shared = self.router[-1].expand_as(x)  # zeros, which cost no kernel to make
        gate_up = _expert_linear(backend, x, self.up, routes)
        routed = _expert_linear(backend, backend.swiglu(gate_up), self.down, routes)
        return backend.combine(routed, weights, shared, residual), gate_up, weights, *routes

    def backward(
        self,
        backend: KernelBackend,
        grad: Tensor,
        x: Tensor,
        shared: Tensor | None,
        residual: Tensor,
        gate_up: Tensor,
        weights: Tensor,
        *route_fields: Tensor,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the gradients of x, of the shared expert's output and of the residual."""
        probs, gate = weights.split([self.top, 1], 1)
        routes = ExpertRoutes(*route_fields)
        # Before it is weighted, this gradient also gives that of the routing probabilities. The forward pass
        # therefore need not keep the experts' outputs.
        dhidden = _expert_input_gradient(backend, grad, self.down, routes)
        dprobs = (dhidden * backend.swiglu(gate_up)).sum(1, dtype=torch.float32).view_as(probs)
        dgate_up = backend.swiglu_backward(dhidden.mul_(probs.reshape(-1, 1)), gate_up)
        dx = _expert_input_gradient(backend, dgate_up, self.up, routes).unflatten(0, probs.shape).sum(1)
        dlogits = probs.new_zeros(len(x), len(self.router))
        mean = (probs * dprobs).sum(1, keepdim=True)
        if not self.normalize:  # the experts that were not chosen are in the softmax's denominator too
            dlogits[:, :-1] = _all_probs(backend.logits(x, self.router)) * -mean
        dlogits.scatter_(1, routes.chosen.long(), probs * (dprobs - mean))
        dshared = None
        if shared is not None:
            dlogits[:, -1:] = (grad * shared).sum(1, keepdim=True, dtype=torch.float32) * gate * (1 - gate)
            dshared = (grad * gate).to(x.dtype)
        return dx.addmm_(dlogits.to(x.dtype), self.router), dshared, grad


def _all_probs(logits: Tensor) -> Tensor:
    """The softmax over all routed experts. torch reduces each row on its own, whatever the batch."""
    return logits[:, :-1].softmax(1)


def _expert_linear(
    backend: KernelBackend, x: Tensor, weight: Tensor | QuantizedWeight, routes: ExpertRoutes
) -> Tensor:
    """Multiply each pair's input by its expert's weight. x has one row for each pair, or for each token."""
    if isinstance(weight, QuantizedWeight):
        awq = weight.awq
        if awq is not None and awq.ndim > 1:  # each expert has its own AWQ scales
            scaled = x[:, None] / awq[routes.chosen].view(len(x), -1, x.shape[1])
            x = scaled.flatten(0, 1).to(x.dtype)
            awq = None
        x = backend.rotate(x, awq)
    return backend.grouped_linear(x, weight, routes)


def _expert_input_gradient(
    backend: KernelBackend, grad: Tensor, weight: Tensor | QuantizedWeight, routes: ExpertRoutes
) -> Tensor:
    """Return the gradient of each pair's input to `_expert_linear`."""
    dx = backend.grouped_linear(grad, weight, routes, transposed=True)
    if not isinstance(weight, QuantizedWeight):
        return dx
    if weight.awq is not None and weight.awq.ndim > 1:
        return unrotate(dx, None).div_(weight.awq[routes.chosen.flatten()])
    return unrotate(dx, weight.awq)
