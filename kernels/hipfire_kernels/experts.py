"""A mixture of experts, forward and backward, in terms of either device's `forms`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hipfire_kernels.layout import Routes
from hipfire_kernels.packed import Packed, unrotate


@dataclass(frozen=True, eq=False)
class Mixture:
    """Frozen experts, each down(swiglu(up(x))), and their router, whose last row gates a shared expert."""

    router: Tensor  # [experts + 1, hidden]
    up: Tensor | Packed  # [experts, 2 * width, hidden]
    down: Tensor | Packed  # [experts, hidden, width]
    top: int  # how many experts a row uses

    def forward(self, forms: Any, x: Tensor, shared: Tensor, residual: Tensor) -> tuple[Any, ...]:
        """The output, and then what `backward` needs."""
        weights, routes = forms.route(forms.logits(x, self.router), self.top)
        wide = _product(forms, x, self.up, routes)
        routed = _product(forms, forms.swiglu(wide), self.down, routes)
        return forms.combine(routed, weights, shared, residual), wide, weights, *routes

    def backward(
        self, forms: Any, grad: Tensor, x: Tensor, shared: Tensor, _: Tensor, wide: Tensor, *kept: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (odds, gate), routes = kept[0].split([self.top, 1], 1), Routes(*kept[1:])
        # Taken before the weighting, this gives the weights' gradient too, so no expert's output is kept.
        dnarrow = _transposed(forms, grad, self.down, routes)
        dodds = (dnarrow * forms.swiglu(wide)).sum(1, dtype=torch.float32).view_as(odds)
        dwide = forms.swiglu_backward(dnarrow.mul_(odds.reshape(-1, 1)), wide)
        dx = _transposed(forms, dwide, self.up, routes).unflatten(0, odds.shape).sum(1)
        dlogits = odds.new_zeros(len(x), len(self.router))
        dlogits.scatter_(1, routes.chosen.long(), odds * (dodds - (odds * dodds).sum(1, keepdim=True)))
        dlogits[:, -1:] = (grad * shared).sum(1, keepdim=True, dtype=torch.float32) * gate * (1 - gate)
        return dx.addmm_(dlogits.to(x.dtype), self.router), (grad * gate).to(x.dtype), grad


def _product(forms: Any, x: Tensor, weight: Tensor | Packed, routes: Routes) -> Tensor:
    """Each pair's input times its expert's weight. x has a row for each pair, or one for a token's pairs."""
    if isinstance(weight, Packed):
        awq = weight.awq
        if awq is not None and awq.ndim > 1:  # every expert scales its input in its own way
            each = x[:, None] / awq[routes.chosen].view(len(x), -1, x.shape[1])
            x, awq = each.flatten(0, 1).to(x.dtype), None
        x = forms.rotate(x, awq)
    return forms.grouped_linear(x, weight, routes)


def _transposed(forms: Any, grad: Tensor, weight: Tensor | Packed, routes: Routes) -> Tensor:
    """The gradient of each pair's input."""
    dx = forms.grouped_linear(grad, weight, routes, transposed=True)
    if not isinstance(weight, Packed):
        return dx
    if weight.awq is not None and weight.awq.ndim > 1:
        return unrotate(dx, None).div_(weight.awq[routes.chosen.flatten()])
    return unrotate(dx, weight.awq)
