"""The row kernels of both backends against their formulas, as autograd differentiates them."""

import pytest
import torch
import torch.nn.functional as F

from hipfire_kernels import cpu, gpu, ops
from hipfire_kernels.layout import GELU_TANH, SILU, Activation
from tests.kernels.cases import DEVICE, HOST, close, dtypes, host, rand, seeded  # noqa: F401

backends = pytest.mark.parametrize(
    ("backend", "place"), [(gpu, DEVICE), (cpu, HOST)], ids=["triton", "torch"]
)


def clamped(gate, up):
    gate = gate.clamp(max=3)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-3, 3) + 1)


@dtypes
@backends
@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (SILU, lambda gate, up: F.silu(gate) * up),
        (GELU_TANH, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        (Activation("clamped_silu", 1.702, 3.0), clamped),
    ],
    ids=["silu", "gelu", "clamped"],
)
def test_glu(dtype, backend, place, activation, formula):
    x, grad = rand(5, 2410, dtype=dtype, scale=3).to(place), rand(5, 1205, dtype=dtype).to(place)
    x[0, :2] = torch.tensor([-40.0, 40.0])
    leaf = host(x)[0].clone().requires_grad_()
    wanted = formula(*leaf.chunk(2, -1))
    wanted.backward(*host(grad))
    out = backend.glu(x, activation)
    close((out, backend.glu_backward(grad, x, activation)), (wanted, leaf.grad), dtype)
    assert torch.equal(backend.glu(x[3:4], activation), out[3:4])


@dtypes
@backends
@pytest.mark.parametrize(("shape", "scaled"), [((5, 2816), True), ((5, 80), False), ((4, 3, 32), True)])
def test_norm_add(dtype, backend, place, shape, scaled):
    x, residual = rand(*shape[:-1], 2 * shape[-1], dtype=dtype).to(place).chunk(2, -1)
    weight, factor = rand(shape[-1]).to(place), rand(1).to(place) if scaled else None
    wanted = F.rms_norm(x.float(), shape[-1:], weight, 0.01) + residual
    out = backend.rms_norm_add(x, weight, 0.01, residual, factor)
    close(out, host(wanted * factor if scaled else wanted), dtype)
    assert torch.equal(backend.rms_norm_add(x[3:4], weight, 0.01, residual[3:4], factor), out[3:4])


@backends
@pytest.mark.filterwarnings("ignore:overflow")
def test_softcap_and_its_gradient(backend, place):
    logits = rand(3, 4112, scale=20).to(place)[:, :4101]
    logits[0, :2] = torch.tensor([-1e4, 1e4])
    leaf = logits.double().cpu().requires_grad_()
    wanted = 30 * (leaf / 30).tanh()
    alone = backend.softcap(logits[2:].clone(), 30.0)
    capped = backend.softcap(logits, 30.0)
    torch.testing.assert_close(capped.cpu(), wanted.float(), rtol=0, atol=2e-5)
    assert torch.equal(alone, capped[2:])
    rows, tokens = torch.tensor([2, 0, 1]), torch.tensor([4100, 7, 9])
    wanted.log_softmax(1)[rows, tokens].sum().backward()
    factors = ops.softcap_derivative(capped, 30.0)
    got = backend.logprob_gradient(
        capped.log_softmax(1), rows.to(place), tokens.to(place), torch.float32, factors
    )
    close(got, leaf.grad[rows], torch.float32)
