"""How much of a GPU's memory a forward pass may keep."""

import weakref
from types import SimpleNamespace

import torch
from torch.utils.checkpoint import checkpoint

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.train import activations
from benchmarks.workloads import SHAPES
from hipfire_kernels import ops
from hipfire_kernels.layout import PackedLora

GIB = 1 << 30


def test_kept_activations_leave_room_for_the_allocators_gaps():
    """With 30 GiB free on an H100, 4.2 GiB of it lay in gaps that no chunk of logits could use."""
    network = SimpleNamespace(
        device=torch.device("cuda"),
        config=SimpleNamespace(delta_net_layers=()),
        free_bytes=lambda: 30 * GIB,
        training_bytes=lambda tokens: 4 * GIB,
    )
    kept = activations._budget(network, SimpleNamespace(positions=range(7000)))
    assert 20 * GIB < kept < (30 - 4 - 4.2) * GIB


def test_a_piece_of_the_intended_size_recomputes_no_layer():
    """Beside the 9B and the engine's pools, an H100 has about 27 GiB free during an update."""
    network = Network(
        DecoderConfig.parse(SHAPES["9b"]),
        lambda name, size, dtype: torch.empty(size, dtype=dtype or torch.bfloat16, device="meta"),
    )
    network._capacity = lambda: int(79.2 * GIB)
    network.free_bytes = lambda: 27 * GIB
    tokens = activations.kept_tokens(network)
    budget = activations._budget(network, SimpleNamespace(positions=range(tokens), slots=4))
    network.device = torch.device("cuda")
    loras = {
        linear: PackedLora(torch.empty(1, 16 * len(linear.sizes), 0), [], linear.sizes)
        for linear in network.projections
    }
    adapter_bytes = activations._adapter_bytes(network, loras)
    assert adapter_bytes == 4 * 16 * 248 // 32  # a float32 for each rank of 248 projections, in 32 layers
    assert 0.9 * budget < tokens * len(network.layers) * (network.product_bytes() + adapter_bytes) <= budget


def test_a_recomputed_product_keeps_no_copy_of_its_adapter(device):
    x, weight, a, b = (torch.randn(16, 16, device=device) for _ in range(4))
    a.requires_grad_()
    copies = []

    def product(x):
        lora = PackedLora(torch.stack([a]), torch.stack([b]), (16,))
        copies.extend(map(weakref.ref, (lora.a, lora.b)))
        return ops.linear(x, weight, lora=lora)

    out = checkpoint(product, x, use_reentrant=False)
    assert [copy() for copy in copies] == [None, None]
    out.sum().backward()
    torch.testing.assert_close(a.grad, b.sum(0)[:, None] * x.sum(0), atol=1e-3, rtol=1e-3)
