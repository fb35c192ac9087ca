"""The expert kernels against plain autograd over dense weights, and against themselves in other batches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from hipfire_kernels import cpu, gpu
from hipfire_kernels.experts import ExpertWeights
from hipfire_kernels.packed import QuantizedWeight, quantize
from tests.kernels.cases import DEVICE, HOST, INTERPRETED, close, dtypes, same

both_forms = pytest.mark.parametrize("forms", [gpu, cpu], ids=["triton", "torch"])
EXPERTS, TOP, ROWS = (3, 2, 27) if INTERPRETED else (21, 4, 1100)


def dense_mixture(x, shared, residual, router, up, down, normalize=True):
    """Every expert on every row, and then a choice among the results."""
    logits = x @ router.T
    odds, chosen = logits[:, :-1].softmax(1).topk(TOP)
    weights = torch.zeros(len(x), EXPERTS).scatter(
        1, chosen, odds / odds.sum(1, keepdim=True) if normalize else odds
    )
    gate, wide = (x @ up.mT).chunk(2, -1)
    routed = (weights.T[..., None] * (F.silu(gate) * wide @ down.mT)).sum(0)
    return residual + logits[:, -1:].sigmoid() * shared + routed


def random_experts(outputs, inputs, kind, dtype, device):
    weight = (torch.randn(EXPERTS, outputs, inputs) / inputs**0.5).to(device, dtype)
    if kind == "plain":
        return weight
    packed = quantize(weight, "mq4", dtype)
    if kind == "type-13":
        return replace(packed, scales=packed.scales.unflatten(-1, (-1, 4))[..., :2].flatten(-2).float())
    shape = {"mq4": None, "shared-awq": (inputs,), "own-awq": (EXPERTS, inputs)}[kind]
    return replace(packed, awq=shape and 0.5 + torch.rand(shape, device=device))


@dtypes
@pytest.mark.parametrize(
    ("forms", "kind"),
    [(cpu, kind) for kind in ("plain", "mq4", "type-13", "shared-awq", "own-awq")]
    + [(gpu, kind) for kind in ["plain", "mq4"] + ["type-13", "own-awq"] * (not INTERPRETED)],
    ids=lambda x: {gpu: "triton", cpu: "torch"}.get(x, x),
)
def test_mixture(forms, kind, dtype):
    torch.manual_seed(0)
    device, rows = (DEVICE, ROWS) if forms is gpu else (HOST, 40)
    hidden, width = (80, 48) if kind == "plain" else (256, 256) if INTERPRETED else (768, 256)
    rows = 6 if INTERPRETED and forms is gpu and kind != "plain" else rows
    # In eighths, every logit is exact; the last column then parts the ones that are equal.
    x, router = torch.randint(-8, 9, (rows, hidden)) / 8, torch.zeros(EXPERTS + 1, hidden)
    router[:, :2], x[:, :2] = torch.randint(-1, 2, (EXPERTS + 1, 2)), x[:, :2].round()
    router[:, -1], x[:, -1] = torch.arange(EXPERTS + 1) / 32, 1
    x, router, shared, residual, grad = (t.to(device, dtype) for t in (x, router, *torch.randn(3, *x.shape)))
    up, down = (random_experts(*s, kind, dtype, device) for s in ((2 * width, hidden), (hidden, width)))
    mixture, inputs = ExpertWeights(router, up, down, TOP), (x, shared / 8, residual / 8)

    out, *kept = mixture.forward(forms, *inputs, None)
    leaves = [t.float().cpu().clone().requires_grad_() for t in inputs]
    weights = [(w.dense() if isinstance(w, QuantizedWeight) else w).float().cpu() for w in (router, up, down)]
    wanted = dense_mixture(*leaves, *weights)
    close(out, wanted.detach(), dtype)
    gradients = mixture.backward(forms, grad, *inputs, None, *kept)[:3]
    close(gradients, torch.autograd.grad(wanted, leaves, grad.float().cpu()), dtype)

    if not INTERPRETED:
        assert torch.equal(mixture.backward(forms, grad, *inputs, None, *kept)[0], gradients[0])
    for n in (1,) if INTERPRETED else (1, 3, 17, 300):
        same(mixture.forward(forms, *(t[-n:] for t in inputs), None)[0], out[-n:])


@both_forms
@pytest.mark.parametrize("normalize", [True, False])
def test_mixture_without_a_shared_expert(forms, normalize):
    torch.manual_seed(0)
    device, dtype = DEVICE if forms is gpu else HOST, torch.float32
    x, residual, grad = torch.randn(3, 6, 80).to(device)
    router = F.pad(torch.randn(EXPERTS, 80) / 9, (0, 0, 0, 1)).to(device)
    up, down = (random_experts(*shape, "plain", dtype, device) for shape in ((96, 80), (80, 48)))
    mixture = ExpertWeights(router, up, down, TOP, normalize)

    out, *kept = mixture.forward(forms, x, None, residual, None)
    leaf = x.cpu().clone().requires_grad_()
    wanted = dense_mixture(leaf, 0, residual.cpu(), router.cpu(), up.cpu(), down.cpu(), normalize)
    close(out, wanted.detach(), dtype)
    dx, dshared, *_ = mixture.backward(forms, grad, x, None, residual, None, *kept)
    close(dx, torch.autograd.grad(wanted, leaf, grad.cpu())[0], dtype)
    assert dshared is None
    same(mixture.forward(forms, x[-1:], None, residual[-1:], None)[0], out[-1:])


@both_forms
@pytest.mark.parametrize("kind", ["plain", "mq4"])
def test_biases_scales_and_a_router_with_its_own_input(forms, kind):
    torch.manual_seed(0)
    device, dtype = DEVICE if forms is gpu else HOST, torch.float32
    hidden, width = {"plain": (80, 48), "mq4": (256, 256)}[kind]
    x, router_input, grad = torch.randn(3, 5, hidden).to(device)
    router = F.pad(torch.randn(EXPERTS, hidden) / hidden**0.5, (0, 0, 0, 1)).to(device)
    up, down = (random_experts(*s, kind, dtype, device) for s in ((2 * width, hidden), (hidden, width)))
    shapes = {"router_bias": (), "up_bias": (2 * width,), "down_bias": (hidden,), "scales": ()}
    extras = {name: torch.randn(EXPERTS, *shape).to(device) for name, shape in shapes.items()}
    mixture = ExpertWeights(router, up, down, TOP, **extras)
    out, *kept = mixture.forward(forms, x, None, None, router_input)

    leaves = [t.cpu().clone().requires_grad_() for t in (x, router_input)]
    up, down = ((w if kind == "plain" else w.dense()).cpu() for w in (up, down))
    router_bias, up_bias, down_bias, scales = (t.cpu() for t in extras.values())
    best, chosen = (leaves[1] @ router[:-1].cpu().T + router_bias).topk(TOP)
    weights = torch.zeros(len(x), EXPERTS).scatter(1, chosen, best.softmax(1))
    gate, wide = (leaves[0] @ up.mT + up_bias[:, None]).chunk(2, -1)
    outputs = F.silu(gate) * wide @ down.mT * scales[:, None, None] + down_bias[:, None]
    wanted = (weights.T[..., None] * outputs).sum(0)
    close(out, wanted.detach(), dtype)
    dx, _, dresidual, drouter_input = mixture.backward(forms, grad, x, None, None, router_input, *kept)
    close((dx, drouter_input), torch.autograd.grad(wanted, leaves, grad.cpu()), dtype)
    assert dresidual is None
    same(mixture.forward(forms, x[-1:], None, None, router_input[-1:])[0], out[-1:])


@both_forms
def test_ties_go_to_the_first_expert_and_nan_to_real_ones(forms):
    logits = torch.tensor([[1.0, 2, 1, 2, 1, 0], [0] * 6, [torch.nan] * 6, [-torch.inf] * 6] * 2)
    weights, (chosen, order, spans) = forms.route(logits.to(DEVICE if forms is gpu else HOST), 3)
    assert chosen[:2].tolist() == [[1, 3, 0], [0, 1, 2]]
    assert weights[1].tolist() == pytest.approx([1 / 3] * 3 + [0.5]) and weights[2].isnan().all()
    assert 0 <= chosen.min() <= chosen.max() < 5
    assert order.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert spans.diff().flatten().tolist() == chosen.flatten().bincount(minlength=5).tolist()
