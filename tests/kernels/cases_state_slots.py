"""The halves in which a bfloat16 model keeps the delta rule's state. See cases.py for how these run."""

import pytest
import torch
import triton
import triton.language as tl

from hipfire_kernels import gpu
from hipfire_kernels.gpu import state_slots
from hipfire_kernels.layout import Segment, Segments
from tests.kernels.cases import DEVICE, INTERPRETED, rand, seeded  # noqa: F401

K = tl.constexpr(128)
BV = tl.constexpr(64)


@triton.jit
def store_and_load(states, slots, loaded, SIZE: tl.constexpr):
    offsets = (tl.program_id(0) * BV + tl.arange(0, BV)[:, None]) * K + tl.arange(0, K)[None, :]
    shard = slots + tl.program_id(0) * SIZE
    state_slots.store_state(shard, tl.load(states + offsets), tl.bfloat16)
    tl.debug_barrier()
    tl.store(loaded + offsets, state_slots.load_state(shard, tl.bfloat16, K, BV))


def stored(states):
    """Slots of one head with one shard, and what the kernels load from them."""
    slots = states.new_zeros(len(states), *gpu.state_shape(1, 128, 64, torch.bfloat16))
    loaded = torch.empty_like(states)
    store_and_load[(len(states),)](states, slots, loaded, slots.shape[2])
    return slots, loaded


def test_the_halves_give_every_word_back():
    words = torch.randint(-(2**31), 2**31 - 1, (2, 1, 64, 128), dtype=torch.int32, device=DEVICE)
    words[0, 0, 0, :6] = torch.tensor([0, -1, 2**31 - 1, -(2**31), 0x3F808000, 0x3F818000])
    slots, loaded = stored(words.view(torch.float32))
    assert torch.equal(loaded.view(torch.int32), words)
    assert torch.equal(
        state_slots.boundary_states(slots, 1, 128, 64, torch.bfloat16).view(torch.int32), words
    )


@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no bfloat16 arithmetic")
@pytest.mark.parametrize("low_half", [0x7FFF, 0x8000, 0x8001])
def test_a_step_in_place_rounds_the_state_as_a_whole_one_does(low_half):
    """With 0x8000 every word is a tie, and half of the high halves are not what a conversion gives."""
    words = rand(2, 1, 64, 128).view(torch.int32) & -0x10000 | low_half
    slots, _ = stored(words.view(torch.float32))
    inputs = rand(1, 2, 128, dtype=torch.bfloat16), rand(1, 1, 64, dtype=torch.bfloat16), -rand(1, 2).abs()
    outs = [torch.empty_like(inputs[1]) for _ in range(2)]
    for target, out in zip((1, 0), outs, strict=True):
        gpu.recur(*inputs, slots, Segments.of([Segment(0, 1, 16, 0, 0, target)], DEVICE), out)
    assert torch.equal(*outs) and outs[0].any()
