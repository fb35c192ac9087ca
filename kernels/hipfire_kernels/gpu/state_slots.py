"""The layout of the delta rule's state slots.

A slot has a shard for every BV value dims of each head. A shard is float32 words: the state [BV, K] at the
last chunk boundary, and then the betas, the log decays, and the keys with the values of the unfinished chunk.

A bfloat16 model's products take the state rounded to bfloat16, and only the end of a chunk needs the rest.
So its shards hold the low halves of the state's words, and then the high halves, rounded to nearest. Most
decode steps read only those. For the halves to give the word back, a tie must round away from zero, where
a conversion rounds it to even. A flag marks the shards in which the two differ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu import tiles

CHUNK = 16
_C = tl.constexpr(CHUNK)
_FLAG = tl.constexpr(CHUNK - 1)  # the place of the last beta, which no unfinished chunk has


def state_shape(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Return (shards, float32 words in each) for one state slot.

    Each shard has its own copy of the unfinished chunk's keys, so that its program can replace them without a
    race.
    """
    block = min(value_dim, tiles.RECUR_TILE.columns)
    pending_words = CHUNK * (2 + (key_dim + block) * dtype.itemsize // 4)
    return heads * value_dim // block, block * key_dim + pending_words


def boundary_states(slots: Tensor, heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> Tensor:
    """Return the states at the last chunk boundary, as float32 [slots, heads, value dim, key dim]."""
    words = slots[:, :, : heads * value_dim * key_dim // slots.shape[1]]
    if dtype == torch.bfloat16:
        low, high = words.view(torch.int16).chunk(2, -1)
        words = ((high.int() << 16) + low).view(torch.float32)
    return words.reshape(-1, heads, value_dim, key_dim)


@triton.jit
def slot_pointers(
    states, slot, shard, dtype, SHARDS: tl.constexpr, SIZE: tl.constexpr, K: tl.constexpr, BV: tl.constexpr
):
    """Return pointers into one shard of a slot: state, betas, log decays, keys and values."""
    state = states + (slot * SHARDS + shard) * SIZE
    i = tl.arange(0, _C)
    keys = (state + BV * K + 2 * _C).to(tl.pointer_type(dtype)) + i * (K + BV)
    return state, state + BV * K + i, state + BV * K + _C + i, keys, keys + K


@triton.jit
def pending_bytes(position, dtype, K: tl.constexpr, BV: tl.constexpr):
    """Return how many bytes after a shard's state are in use for the unfinished chunk."""
    return 8 * _C + position % _C * (K + BV) * (dtype.primitive_bitwidth // 8)


@triton.jit
def _elements(shard, dtype, K: tl.constexpr, BV: tl.constexpr):
    """Return pointers [BV, K] to the shard's first elements of a dtype."""
    return shard.to(tl.pointer_type(dtype)) + (tl.arange(0, BV)[:, None] * K + tl.arange(0, K)[None, :])


@triton.jit
def load_state(shard, dtype, K: tl.constexpr, BV: tl.constexpr):
    """Load the float32 state of a model that computes in `dtype`."""
    if dtype == tl.bfloat16:
        low = _elements(shard, tl.int16, K, BV)
        words = (tl.load(low + BV * K).to(tl.int32) << 16) + tl.load(low).to(tl.int32)
        state = words.to(tl.float32, bitcast=True)
    else:
        state = tl.load(_elements(shard, tl.float32, K, BV))
    return state


@triton.jit
def load_rounded_state(shard, dtype, K: tl.constexpr, BV: tl.constexpr):
    """Load the state in `dtype`, and whether that equals a conversion of `load_state`."""
    if dtype == tl.bfloat16:
        rounded = tl.load(_elements(shard, dtype, K, BV) + BV * K)
        is_right = tl.load(shard + BV * K + _FLAG) == 0
    else:
        rounded = load_state(shard, dtype, K, BV).to(dtype)
        is_right = True
    return rounded, is_right


@triton.jit
def store_state(shard, state, dtype):
    """Store the float32 state of a model that computes in `dtype`."""
    BV: tl.constexpr = state.shape[0]
    K: tl.constexpr = state.shape[1]
    if dtype == tl.bfloat16:
        words = state.to(tl.int32, bitcast=True)
        high = ((words + 0x8000) >> 16).to(tl.int16)
        differs = high != state.to(dtype).to(tl.int16, bitcast=True)
        low = _elements(shard, tl.int16, K, BV)
        tl.store(low, words.to(tl.int16))
        tl.store(low + BV * K, high)
        tl.store(shard + BV * K + _FLAG, tl.max(differs.to(tl.float32)))
    else:
        tl.store(_elements(shard, tl.float32, K, BV), state)
