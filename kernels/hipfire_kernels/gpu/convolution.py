"""The causal depthwise convolution.

A segment's window is the HISTORY = taps - 1 inputs before it, followed by its own rows. Those inputs are in
its state, which is a ring of RING >= HISTORY rows: the input at position p is in row p % RING.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import (
    cdiv,
    forward_options,
    load_segment,
    next_power_of_two,
    silu_derivative,
    wait_for_previous_kernel,
)
from hipfire_kernels.layout import Segments, Tree, sum_into_parents
from hipfire_kernels.short_step import ShortStep

_TOKENS = 16
_CHANNELS = 128


@triton.jit
def _load_window(
    x, state, token, length, position, channel, x_row, CHANNELS: tl.constexpr, RING: tl.constexpr
):
    """Load the inputs at `token`, which counts from the segment's first row.

    Negative ones are in the state.
    """
    valid = (channel < CHANNELS) & (token < length)
    from_x = tl.load(x + token.to(tl.int64) * x_row + channel, valid & (token >= 0), 0.0)
    from_state = tl.load(
        state + (position + token + RING) % RING * CHANNELS + channel, valid & (token < 0), 0.0
    )
    return tl.where(token >= 0, from_x, from_state)


@triton.jit
def _sum_taps(
    x, weight, state, token, length, position, channel, x_row,
    CHANNELS: tl.constexpr, HISTORY: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """Compute the convolution at `token` [tokens, 1] and `channel` [1, channels], before the silu."""
    total = tl.zeros((token.shape[0], channel.shape[1]), tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        inputs = _load_window(
            x, state, token + (tap - HISTORY), length, position, channel, x_row, CHANNELS, RING
        )
        total = tl.fma(
            inputs.to(tl.float32), tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS), total
        )
    return total


@triton.jit
def _convolve(
    x, weight, states, grad, out, segments, tiles, x_row, CHANNELS: tl.constexpr, HISTORY: tl.constexpr,
    RING: tl.constexpr, KEPT_BLOCK: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Compute silu(convolution) and the new state or, given `grad`, the gradient before the silu."""
    segment = tl.program_id(0) if tiles is None else tl.load(tiles + 2 * tl.program_id(0))
    first = 0 if tiles is None else tl.load(tiles + 2 * tl.program_id(0) + 1)
    start, length, position, _, source, target = load_segment(segments, segment)
    token = first + tl.arange(0, BT)[:, None]
    channel = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    x = x + start * x_row
    state = states + source * RING * CHANNELS
    wait_for_previous_kernel()
    total = _sum_taps(x, weight, state, token, length, position, channel, x_row, CHANNELS, HISTORY, RING)
    offsets = (start + token) * CHANNELS + channel
    valid = (token < length) & (channel < CHANNELS)
    if grad is not None:
        tl.store(
            out + offsets,
            (tl.load(grad + offsets, valid).to(tl.float32) * silu_derivative(total)).to(out.dtype.element_ty),
            valid,
        )
    else:
        tl.store(out + offsets, (total * tl.sigmoid(total)).to(out.dtype.element_ty), valid)
        # Only a segment's first tile reads the state, so that tile may overwrite the state once all of its
        # threads have read it.
        if (first == 0) & (length > 0):
            oldest = tl.maximum(length - RING, tl.where(source == target, 0, -HISTORY))
            kept = oldest + tl.arange(0, KEPT_BLOCK)[:, None]
            last = _load_window(x, state, kept, length, position, channel, x_row, CHANNELS, RING)
            tl.debug_barrier()
            tl.store(
                states + (target * RING + (position + kept + RING) % RING) * CHANNELS + channel,
                last,
                (kept < length) & (channel < CHANNELS),
            )


@triton.jit
def _convolve_pieces(
    x, weight, states, out, segments, tiles, x_row, CHANNELS: tl.constexpr, HISTORY: tl.constexpr,
    RING: tl.constexpr, TILE: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Do the work of `_convolve` in pieces of BT rows, of which a short segment has only one or two."""
    first = tl.load(tiles + 2 * tl.program_id(0) + 1)
    start, length, position, _, source, target = load_segment(segments, tl.load(tiles + 2 * tl.program_id(0)))
    # With four channels to a thread, x has the layout of the float32 weights and avoids shared memory.
    channel = tl.max_contiguous(tl.program_id(1) * BC + tl.arange(0, BC), 4)[None, :]
    x = x + start * x_row
    state = states + source * RING * CHANNELS
    wait_for_previous_kernel()
    for piece in tl.range(first, tl.minimum(first + TILE, length), BT, num_stages=1):
        token = piece + tl.arange(0, BT)[:, None]
        total = _sum_taps(x, weight, state, token, length, position, channel, x_row, CHANNELS, HISTORY, RING)
        tl.store(
            out + (start + token) * CHANNELS + channel,
            (total * tl.sigmoid(total)).to(out.dtype.element_ty),
            (token < length) & (channel < CHANNELS),
        )
    if (first == 0) & (length > 0):
        # With source == target, the loop below reads only x, and overwrites what the loop above has read.
        tl.debug_barrier()
        oldest = tl.maximum(length - RING, tl.where(source == target, 0, -HISTORY))
        for piece in tl.range(oldest, length, BT, num_stages=1):
            kept = piece + tl.arange(0, BT)[:, None]
            tl.store(
                states + (target * RING + (position + kept + RING) % RING) * CHANNELS + channel,
                _load_window(x, state, kept, length, position, channel, x_row, CHANNELS, RING),
                (kept < length) & (channel < CHANNELS),
            )


@triton.jit
def _input_gradients(
    dtotal, weight, dstates, dx, dsources, segments, tiles,
    CHANNELS: tl.constexpr, HISTORY: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Compute each window's gradient, from the segment's outputs and from the state that it leaves."""
    start, length, _, _, _, target = load_segment(segments, tl.load(tiles + 2 * tl.program_id(0)))
    window_row = tl.load(tiles + 2 * tl.program_id(0) + 1) + tl.arange(0, BT)[:, None]
    channel = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    valid = (window_row < length + HISTORY) & (channel < CHANNELS)
    total = tl.load(
        dstates + (target * HISTORY + window_row - length) * CHANNELS + channel,
        valid & (window_row >= length),
        0.0,
    )
    for tap in tl.static_range(HISTORY + 1):
        inside = valid & (window_row >= tap) & (window_row - tap < length)
        dtap = tl.load(dtotal + (start + window_row - tap) * CHANNELS + channel, inside, 0.0).to(tl.float32)
        total += dtap * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS)
    tl.store(
        dsources + (target * HISTORY + window_row) * CHANNELS + channel, total, valid & (window_row < HISTORY)
    )
    tl.store(
        dx + (start + window_row - HISTORY) * CHANNELS + channel,
        total.to(dx.dtype.element_ty),
        valid & (window_row >= HISTORY),
    )


def convolve(
    x: Tensor, weight: Tensor, states: Tensor, segments: Segments, out: Tensor, grad: Tensor | None = None
) -> None:
    """Write the segments' rows to `out` and update their `states`. Only the backward pass gives `grad`."""
    ring, channels = states.shape[1:]
    history = len(weight) - 1
    tiles = None if segments.longest == 1 else segments.tiles(_TOKENS)
    if tiles is not None and isinstance(segments, ShortStep):
        _convolve_pieces[(tiles.shape[0], cdiv(channels, 4 * _CHANNELS))](
            x, weight, states, out, segments.table, tiles, x.stride(0),
            channels, history, ring, _TOKENS, _TOKENS // 4, 4 * _CHANNELS, **forward_options(x),
        )  # fmt: skip
        return
    tokens, width = (1, 4 * _CHANNELS) if tiles is None else (_TOKENS, _CHANNELS)
    kept = min(ring, history + 1) if tiles is None else ring
    _convolve[(len(segments) if tiles is None else tiles.shape[0], cdiv(channels, width))](
        x, weight, states, grad, out, segments.table, tiles, x.stride(0),
        channels, history, ring, next_power_of_two(kept), tokens, width, **forward_options(x),
    )  # fmt: skip


def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, states: Tensor, dstates: Tensor, tree: Tree
) -> Tensor:
    """Return the gradient of x, working from the tree's leaves to its roots."""
    history, channels = dstates.shape[1:]
    dtotal = x.new_empty(x.shape)
    dx = x.new_empty(x.shape)
    convolve(x, weight, states, tree.segments, dtotal, grad.contiguous())
    dsources = torch.empty_like(dstates)
    for level in reversed(tree.levels):
        tiles = level.segments.tiles(_TOKENS, history)
        _input_gradients[(len(tiles), cdiv(channels, _CHANNELS))](
            dtotal, weight, dstates, dx, dsources, level.segments.table, tiles, channels, history, _TOKENS,
            _CHANNELS,
            enable_fp_fusion=True,
        )  # fmt: skip
        sum_into_parents(dsources, dstates, level)
    return dx
