"""The row kernels of both backends against their formulas, as autograd differentiates them."""

import pytest
import torch
import torch.nn.functional as F

from hipfire_kernels import cpu, gpu
from hipfire_kernels.activation import GELU_TANH, SILU, Activation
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
