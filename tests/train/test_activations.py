"""How much of a GPU's memory a forward pass may keep."""

from types import SimpleNamespace

import torch

from art_hipfire.train import activations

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
