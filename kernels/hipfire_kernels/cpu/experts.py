"""The kernels of a mixture of experts. A (row, chosen expert) pair has the number `row * top + choice`."""

import torch
from torch import Tensor

from hipfire_kernels.cpu.linear import linear
from hipfire_kernels.cpu.rows import reciprocal_sigmoid
from hipfire_kernels.layout import ExpertRoutes
from hipfire_kernels.packed import ExpertWeight


def route(logits: Tensor, top: int, bias: Tensor | None = None) -> tuple[Tensor, ExpertRoutes]:
    """Choose each row's `top` experts. The weights [rows, top + 1] end with the shared expert's gate."""
    routed = logits[:, :-1] if bias is None else logits[:, :-1] + bias
    # Use a stable sort, because topk does not say which of two equal logits it takes.
    best, chosen = (x[:, :top] for x in routed.sort(dim=1, descending=True, stable=True))
    exps = (best - best[:, :1]).exp_()
    weights = torch.cat([exps / exps.cumsum(1)[:, -1:], 1 / reciprocal_sigmoid(logits[:, -1:])], 1)
    counts = chosen.flatten().bincount(minlength=logits.shape[1] - 1)
    ends = counts.cumsum(0)
    return weights, ExpertRoutes(
        chosen, chosen.flatten().argsort(stable=True), torch.stack([ends - counts, ends], 1)
    )


def grouped_linear(
    x: Tensor,
    weight: ExpertWeight,
    routes: ExpertRoutes,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Multiply each pair's input by its expert's weight and scale, and add the expert's bias."""
    assert routes.order is not None and routes.spans is not None
    rows = x[routes.order // (len(routes.order) // len(x))]
    out = x.new_empty(len(rows), weight.shape[2 if transposed else 1])
    for expert, (start, end) in enumerate(routes.spans.tolist()):
        if start < end:
            matrix = weight[expert] if isinstance(weight, Tensor) else weight[expert].values().to(x.dtype)
            product = linear(rows[start:end], matrix.T if transposed else matrix, None, None, None)
            if scales is not None:
                product *= scales[expert]
            if bias is not None:
                product += bias[expert]
            out[routes.order[start:end]] = product
    return out


def combine(routed: Tensor, weights: Tensor, shared: Tensor, residual: Tensor) -> Tensor:
    """Add the weighted outputs of the shared and the routed experts, in order, to the residual."""
    total = weights[:, -1:] * shared
    for choice, outputs in enumerate(routed.unflatten(0, (len(shared), -1)).unbind(1)):
        total += weights[:, choice, None] * outputs
    return total.add_(residual).to(shared.dtype)
