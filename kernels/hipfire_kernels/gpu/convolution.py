"""The causal depthwise convolution. A run's window is its state followed by its own rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hipfire_kernels.gpu.common import cdiv, in_turn, load_run, power_of_two, silu_slope, take_turn
from hipfire_kernels.layout import Runs, Tree, pass_up

_TOKENS, _CHANNELS = 16, 128


@triton.jit
def _window(x, state, token, length, channel, x_row, CHANNELS: tl.constexpr, HELD: tl.constexpr):
    """Inputs at `token`, which counts from the run's first row and reaches back into the state."""
    real = (channel < CHANNELS) & (token < length)
    own = tl.load(x + token.to(tl.int64) * x_row + channel, real & (token >= 0), 0.0)
    return tl.where(
        token >= 0, own, tl.load(state + (token + HELD) * CHANNELS + channel, real & (token < 0), 0.0)
    )


@triton.jit
def _convolve(
    x, weight, states, grad, out, runs, tiles, x_row,
    CHANNELS: tl.constexpr, HELD: tl.constexpr, HELD_BLOCK: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """silu(convolution); or with `grad`, the gradient before the silu."""
    run = tl.program_id(0) if tiles is None else tl.load(tiles + 2 * tl.program_id(0))
    first = 0 if tiles is None else tl.load(tiles + 2 * tl.program_id(0) + 1)
    start, length, _, _, source, target = load_run(runs, run)
    token, channel = first + tl.arange(0, BT)[:, None], tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    x, state = x + start * x_row, states + source * HELD * CHANNELS
    total = tl.zeros((BT, BC), tl.float32)
    take_turn()
    for tap in tl.static_range(HELD + 1):
        inputs = _window(x, state, token + (tap - HELD), length, channel, x_row, CHANNELS, HELD)
        total = tl.fma(
            inputs.to(tl.float32), tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS), total
        )
    at, real = (start + token) * CHANNELS + channel, (token < length) & (channel < CHANNELS)
    if grad is not None:
        tl.store(
            out + at,
            (tl.load(grad + at, real).to(tl.float32) * silu_slope(total)).to(out.dtype.element_ty),
            real,
        )
    else:
        tl.store(out + at, (total * tl.sigmoid(total)).to(out.dtype.element_ty), real)
        # Only a run's first tile reads the state, so it may overwrite it once all its threads have read.
        if (first == 0) & (length > 0):
            line = tl.arange(0, HELD_BLOCK)[:, None]
            last = _window(x, state, length - HELD + line, length, channel, x_row, CHANNELS, HELD)
            tl.debug_barrier()
            tl.store(
                states + (target * HELD + line) * CHANNELS + channel,
                last,
                (line < HELD) & (channel < CHANNELS),
            )


@triton.jit
def _spread(
    dtotal, weight, dstates, dx, dsources, runs, tiles,
    CHANNELS: tl.constexpr, HELD: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """The gradient of each window: from the run's own outputs, and from the state that it leaves."""
    start, length, _, _, _, target = load_run(runs, tl.load(tiles + 2 * tl.program_id(0)))
    line = tl.load(tiles + 2 * tl.program_id(0) + 1) + tl.arange(0, BT)[:, None]
    channel = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    real = (line < length + HELD) & (channel < CHANNELS)
    total = tl.load(
        dstates + (target * HELD + line - length) * CHANNELS + channel, real & (line >= length), 0.0
    )
    for tap in tl.static_range(HELD + 1):
        inside = real & (line >= tap) & (line - tap < length)
        above = tl.load(dtotal + (start + line - tap) * CHANNELS + channel, inside, 0.0).to(tl.float32)
        total += above * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS)
    tl.store(dsources + (target * HELD + line) * CHANNELS + channel, total, real & (line < HELD))
    tl.store(
        dx + (start + line - HELD) * CHANNELS + channel, total.to(dx.dtype.element_ty), real & (line >= HELD)
    )


def convolve(
    x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor, grad: Tensor | None = None
) -> None:
    held, channels = states.shape[1:]
    tiles = None if runs.longest == 1 else runs.tiles(_TOKENS)
    tokens, width = (1, 4 * _CHANNELS) if tiles is None else (_TOKENS, _CHANNELS)
    _convolve[(len(runs) if tiles is None else tiles.shape[0], cdiv(channels, width))](
        x, weight, states, grad, out, runs.table, tiles, x.stride(0),
        channels, held, power_of_two(held), tokens, width, **in_turn(x),
    )  # fmt: skip


def convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, states: Tensor, tree: Tree) -> Tensor:
    held, channels = states.shape[1:]
    dtotal, dx = x.new_empty(x.shape), x.new_empty(x.shape)
    convolve(x, weight, states, tree.runs, dtotal, grad.contiguous())
    dstates = torch.zeros_like(states, dtype=torch.float32)
    dsources = torch.empty_like(dstates)
    for level in reversed(tree.levels):
        tiles = level.runs.tiles(_TOKENS, held)
        _spread[(len(tiles), cdiv(channels, _CHANNELS))](
            dtotal, weight, dstates, dx, dsources, level.runs.table, tiles, channels, held, _TOKENS,
            _CHANNELS,
            enable_fp_fusion=True,
        )  # fmt: skip
        pass_up(dsources, dstates, level)
    return dx
