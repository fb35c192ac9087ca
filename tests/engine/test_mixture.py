"""A token's bits do not depend on which other tokens share its experts, even with every saving turned on."""

import pytest
import torch

from hipfire_kernels import cpu
from tests.engine.test_invariance import Size, assert_invariant, examine
from tests.support.checkpoints import build_checkpoint
from tests.support.networks import network_of


async def test_routing_changes_no_bit(checkpoint, device):
    await assert_invariant(
        checkpoint("qwen3.5-moe"), device, "bfloat16", seeds=(0,), size=Size(prompt=60, reply=7)
    )


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
async def test_nor_do_mq4_q8_kv_and_spilling_together(dtype, device, tmp_path):
    widths = ("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    fields = dict.fromkeys(widths, 256) | {"num_experts": 4, "num_experts_per_tok": 2}
    folder, options = str(build_checkpoint("qwen3.5-moe", tmp_path, **fields)), f"{dtype} weights=mq4 kv=q8"
    network = network_of(folder, device, options)
    assert network.config.kv_q8 and all(
        x.experts.up.rotated and x.experts.down.rotated for x in network.layers
    )
    await assert_invariant(folder, device, options, seeds=(0,), size=Size(prompt=60, reply=7, spilled=2))


async def test_control_adding_experts_in_an_order_that_follows_the_batch_is_caught(checkpoint, monkeypatch):
    """What atomic additions do."""

    def shuffled(routed, weights, *rest, combine=cpu.combine):
        turned = routed.unflatten(0, (len(weights), -1)).roll(len(weights), 1).flatten(0, 1)
        return combine(turned, torch.cat([weights[:, :-1].roll(len(weights), 1), weights[:, -1:]], 1), *rest)

    arguments = (checkpoint("qwen3.5-moe"), "cpu", "float32", 0, Size(waves=1))
    sound = await examine(*arguments)
    assert not sound.unlike_alone and not sound.unlike_trainer
    monkeypatch.setattr(cpu, "combine", shuffled)
    faulty = await examine(*arguments)
    assert faulty.unlike_alone and faulty.unlike_trainer
