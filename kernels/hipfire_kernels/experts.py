"""A mixture of experts, forward and backward, built from the kernels of either backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hipfire_kernels.backend import KernelBackend
from hipfire_kernels.layout import SILU, Activation, ExpertRoutes
from hipfire_kernels.packed import ExpertWeight, QuantizedWeight, unrotate


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """Frozen experts, each down(glu(up(x))), and their router, whose last row gates a shared expert."""

    router: Tensor  # [experts + 1, hidden]; without a shared expert, the last row must be zeros
    up: ExpertWeight  # [experts, 2 * width, hidden]
    down: ExpertWeight  # [experts, hidden, width]
    top: int  # how many experts a row uses
    normalize: bool = True  # whether the softmax is over a row's top experts, or else over all
    activation: Activation = SILU
    router_bias: Tensor | None = None  # float32 [experts]
    up_bias: Tensor | None = None  # [experts, 2 * width]
    down_bias: Tensor | None = None  # [experts, hidden]
    scales: Tensor | None = None  # float32 [experts], which multiply the down product before its bias

    def forward(
        self,
        backend: KernelBackend,
        x: Tensor,
        shared: Tensor | None,
        residual: Tensor | None,
        router_input: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        """Return the output, followed by the tensors that `backward` takes after the inputs."""
        logits = backend.logits(x if router_input is None else router_input, self.router)
        weights, routes = backend.route(logits, self.top, self.router_bias)
        if not self.normalize:
            weights[:, :-1] = self._all_probs(logits).gather(1, routes.chosen.long())
        gate_up = _expert_linear(backend, x, self.up, routes, self.up_bias)
        hidden = backend.glu(gate_up, self.activation)
        routed = _expert_linear(backend, hidden, self.down, routes, self.down_bias, self.scales)
        zeros = self.router[-1].expand_as(x)  # which cost no kernel to make
        addends = (zeros if addend is None else addend for addend in (shared, residual))
        return backend.combine(routed, weights, *addends), gate_up, weights, *routes

    def backward(
        self,
        backend: KernelBackend,
        grad: Tensor,
        x: Tensor,
        shared: Tensor | None,
        residual: Tensor | None,
        router_input: Tensor | None,
        gate_up: Tensor,
        weights: Tensor,
        *route_fields: Tensor,
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of x, of the shared expert's output, of the residual and of `router_input`."""
        probs, gate = weights.split([self.top, 1], 1)
        routes = ExpertRoutes(*route_fields)
        chosen = routes.chosen.long()
        # Before it is weighted, this gradient also gives that of the routing probabilities. The forward pass
        # therefore need not keep the experts' outputs.
        dhidden = _expert_input_gradient(backend, grad, self.down, routes, self.scales)
        dprobs = (dhidden * backend.glu(gate_up, self.activation)).sum(1, dtype=torch.float32).view_as(probs)
        if self.down_bias is not None:
            dprobs += backend.logits(grad.contiguous(), self.down_bias).gather(1, chosen)
        dgate_up = backend.glu_backward(dhidden.mul_(probs.reshape(-1, 1)), gate_up, self.activation)
        dx = _expert_input_gradient(backend, dgate_up, self.up, routes).unflatten(0, probs.shape).sum(1)
        dlogits = probs.new_zeros(len(x), len(self.router))
        mean = (probs * dprobs).sum(1, keepdim=True)
        if not self.normalize:  # the experts that were not chosen are in the softmax's denominator too
            logits = backend.logits(x if router_input is None else router_input, self.router)
            dlogits[:, :-1] = self._all_probs(logits) * -mean
        dlogits.scatter_(1, chosen, probs * (dprobs - mean))
        dshared = None
        if shared is not None:
            dlogits[:, -1:] = (grad * shared).sum(1, keepdim=True, dtype=torch.float32) * gate * (1 - gate)
            dshared = (grad * gate).to(x.dtype)
        dresidual = None if residual is None else grad
        if router_input is None:
            return dx.addmm_(dlogits.to(x.dtype), self.router), dshared, dresidual, None
        return dx, dshared, dresidual, dlogits.to(x.dtype) @ self.router

    def _all_probs(self, logits: Tensor) -> Tensor:
        """The softmax over all routed experts. torch reduces each row on its own, whatever the batch."""
        routed = logits[:, :-1]
        return (routed if self.router_bias is None else routed + self.router_bias).softmax(1)


def _expert_linear(
    backend: KernelBackend,
    x: Tensor,
    weight: ExpertWeight,
    routes: ExpertRoutes,
    bias: Tensor | None,
    scales: Tensor | None = None,
) -> Tensor:
    """Multiply each pair's input by its expert's weight. x has one row for each pair, or for each token."""
    if isinstance(weight, QuantizedWeight):
        awq = weight.awq
        if awq is not None and awq.ndim > 1:  # each expert has its own AWQ scales
            scaled = x[:, None] / awq[routes.chosen].view(len(x), -1, x.shape[1])
            x = scaled.flatten(0, 1).to(x.dtype)
            awq = None
        x = backend.rotate(x, awq)
    return backend.grouped_linear(x, weight, routes, bias, scales)


def _expert_input_gradient(
    backend: KernelBackend,
    grad: Tensor,
    weight: ExpertWeight,
    routes: ExpertRoutes,
    scales: Tensor | None = None,
) -> Tensor:
    """Return the gradient of each pair's input to `_expert_linear`."""
    dx = backend.grouped_linear(grad, weight, routes, scales=scales, transposed=True)
    if not isinstance(weight, QuantizedWeight):
        return dx
    if weight.awq is not None and weight.awq.ndim > 1:
        return unrotate(dx, None).div_(weight.awq[routes.chosen.flatten()])
    return unrotate(dx, weight.awq)
