"""Tile sizes. They come from fixed tables, not from autotuning, and change no bit of a forward pass."""

import math
from functools import cache
from typing import NamedTuple

import torch

from hipfire_kernels.mxfp4 import Mxfp4Weight
from hipfire_kernels.packed import GROUP, ExpertWeight, QuantizedWeight


class Tile(NamedTuple):
    """The block of a product that one program computes, and the options of its launch."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    bulk: bool = False  # load through Hopper's tensor memory accelerator (TMA)


# These tables map a batch's maximum rows to the tiles for a narrow weight, a wide one and a very wide one.
# A partly filled TMA tile is slow, and so is a last wave of programs that fills few multiprocessors.
_NARROW_OUTPUTS = 6144
_WIDE_OUTPUTS = 16384
_LARGE_SMEM = {
    16: (Tile(16, 16, 256, 1, 4), Tile(16, 64, 128, 2, 4), Tile(16, 64, 128, 2, 4)),
    32: (Tile(32, 64, 128, 4, 6, True), Tile(64, 128, 128, 4, 4, True), Tile(64, 128, 128, 4, 4, True)),
    64: (Tile(64, 64, 128, 4, 6, True), Tile(64, 128, 128, 4, 4, True), Tile(64, 128, 128, 4, 4, True)),
    128: (Tile(64, 64, 128, 4, 6, True), Tile(64, 128, 64, 4, 4, True), Tile(64, 128, 128, 4, 4, True)),
    192: (Tile(64, 128, 128, 4, 4, True), Tile(128, 256, 64, 8, 4, True), Tile(64, 256, 64, 8, 5, True)),
    256: (Tile(64, 128, 128, 4, 4, True), Tile(128, 256, 64, 8, 4, True), Tile(128, 256, 64, 8, 4, True)),
    384: (Tile(128, 128, 64, 8, 6, True), Tile(128, 128, 64, 8, 6, True), Tile(128, 256, 64, 8, 4, True)),
    512: (Tile(128, 128, 64, 8, 6, True), Tile(128, 256, 64, 8, 4, True), Tile(128, 256, 64, 8, 4, True)),
    1 << 31: (Tile(128, 256, 64, 8, 4, True),) * 3,
}
_SMALL_SMEM = {
    16: (Tile(16, 32, 128, 4, 3), Tile(16, 64, 128, 4, 3), Tile(16, 64, 128, 4, 3)),
    64: (Tile(64, 32, 64, 4, 3), Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 3)),
    1 << 31: (Tile(128, 128, 32, 4, 3),) * 3,
}
# These map a batch's maximum rows to the tiles for unquantised experts and for MQ4 experts.
_EXPERTS_LARGE_SMEM = {
    16: (Tile(16, 32, 128, 2, 4), Tile(8, 64, 256, 2, 3)),
    64: (Tile(16, 32, 256, 2, 3), Tile(8, 64, 256, 2, 3)),
    256: (Tile(16, 32, 128, 2, 4), Tile(8, 64, 256, 2, 3)),
    1024: (Tile(64, 128, 64, 4, 4), Tile(32, 128, 256, 4, 3)),
    1 << 31: (Tile(128, 256, 64, 8, 4), Tile(64, 128, 256, 4, 2)),
}
_EXPERTS_SMALL_SMEM = {
    256: (Tile(16, 64, 128, 4, 3), Tile(16, 64, 256, 4, 2)),
    1 << 31: (Tile(64, 128, 32, 4, 3), Tile(32, 128, 256, 4, 2)),
}
# These are for MXFP4 experts. In gpt-oss-20b, an expert sees an eighth of the rows.
_MXFP4_LARGE_SMEM = {
    16: Tile(8, 32, 128, 2, 4),
    256: Tile(32, 128, 128, 4, 4),
    512: Tile(64, 128, 128, 4, 3),
    1 << 31: Tile(128, 128, 128, 4, 3),
}
_MXFP4_SMALL_SMEM = {128: Tile(16, 64, 128, 4, 3), 1 << 31: Tile(64, 128, 128, 4, 2)}
_PARALLEL_ROWS = 1024
RECUR_TILE = Tile(0, 64, 0, 4, 3)  # columns are value dims
_FLOAT32 = {16: (Tile(16, 32, 32, 4, 2),) * 3, 1 << 31: (Tile(64, 64, 32, 4, 2),) * 3}
# These are for narrow and wide MQ4 weights. A depth of 0 gives each split-K piece its own warp.
_MQ4_LARGE_SMEM = {
    1: (Tile(1, 32, 0, 0, 4), Tile(1, 32, 0, 0, 3)),
    8: (Tile(8, 32, 0, 0, 3), Tile(8, 32, 0, 0, 3)),
    16: (Tile(16, 32, 0, 0, 3), Tile(16, 32, 0, 0, 2)),
    64: (Tile(32, 64, 256, 4, 4), Tile(64, 64, 256, 4, 3)),
    1 << 31: (Tile(64, 64, 256, 4, 4), Tile(128, 128, 256, 8, 3)),
}
_MQ4_SMALL_SMEM = {
    16: (Tile(16, 16, 0, 0, 2), Tile(16, 64, 256, 4, 3)),
    1 << 31: (Tile(32, 64, 256, 4, 2), Tile(32, 128, 256, 4, 2)),
}
# An LM head has so many columns that narrow tiles would spend their time reading x from L2.
_MQ4_HEAD_OUTPUTS = 1 << 16
_MQ4_HEAD_LARGE_SMEM = {
    32: Tile(32, 64, 256, 4, 3),
    64: Tile(64, 128, 256, 8, 2),
    1 << 31: Tile(128, 128, 256, 8, 3),
}
_FUSED_ROWS = 256
_SCRATCH_WEIGHTS = 1 << 27


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """Whether a block may use over 200 KiB of shared memory, as on Hopper. Other cards' tiles fit 64 KiB."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin >= 227 << 10


def linear_tile(rows: int, weight: torch.Tensor | QuantizedWeight) -> Tile:
    """Return the tile for `rows` rows times an unquantised weight."""
    table = (
        _FLOAT32
        if weight.dtype == torch.float32
        else _LARGE_SMEM
        if has_large_shared_memory(weight.device)
        else _SMALL_SMEM
    )
    outputs = weight.shape[0]
    width = (outputs > _NARROW_OUTPUTS) + (outputs > _WIDE_OUTPUTS)
    tile = next(tiles for max_rows, tiles in table.items() if rows <= max_rows)[width]
    # It takes about 64 programs to use all of the memory's bandwidth.
    return (
        tile._replace(columns=32)
        if tile.bulk and rows <= 64 and outputs < 64 * tile.columns <= 4096
        else tile
    )


def split_k_pieces(weight: QuantizedWeight) -> int:
    """Return the number of pieces in which a product is summed. Unlike a tile, this changes the bits."""
    outputs, inputs = weight.shape
    max_pieces = 8 if has_large_shared_memory(weight.device) and inputs > 8192 else 4
    # aims at 1,024 warps
    wanted = next((split for split in (1, 2, 4) if outputs * split >= 1 << 15), max_pieces)
    return math.gcd(wanted, inputs // GROUP) if weight.rotated else 1


def packed_tile(rows: int, weight: QuantizedWeight) -> tuple[Tile, bool]:
    """Return the tile for a quantised weight, and whether to dequantise into a scratch tensor first.

    The scratch tensor pays when many rows share the weight.
    """
    split = split_k_pieces(weight)
    is_float32 = weight.dtype == torch.float32
    if not weight.rotated:
        # Two warps rule out wgmma, which would walk 8-bit operands in another order than mma does.
        return Tile(16 if rows <= 16 or is_float32 else 64, 32, 64 if is_float32 else 128, 2, 3), False
    if rows > _FUSED_ROWS and weight.shape.numel() <= _SCRATCH_WEIGHTS:
        tile = linear_tile(rows, weight)
        return tile._replace(columns=min(tile.columns, 128), warps=8) if split > 1 else tile, True
    if is_float32:
        return Tile(16, 16, GROUP * (split if rows <= 16 else 1), 4, 1), False
    if rows > 16 and len(weight) >= _MQ4_HEAD_OUTPUTS and has_large_shared_memory(weight.device):
        return next(tile for max_rows, tile in _MQ4_HEAD_LARGE_SMEM.items() if rows <= max_rows), False
    table = _MQ4_LARGE_SMEM if has_large_shared_memory(weight.device) else _MQ4_SMALL_SMEM
    tile = next(tiles for max_rows, tiles in table.items() if rows <= max_rows)[len(weight) > _NARROW_OUTPUTS]
    return tile if tile.depth else tile._replace(depth=split * GROUP, warps=split), False


def shrink_tile(rows: int, a: torch.Tensor) -> tuple[Tile, bool]:
    """Return the tile for LoRA's x @ a.T, and whether the pieces of its sum go to separate programs."""
    parallel = rows <= _PARALLEL_ROWS
    is_deep = not parallel and has_large_shared_memory(a.device)
    depth = 32 if a.dtype == torch.float32 else 128 if is_deep else 64
    # The shrink must be quick here, or a narrow main product would wait for it.
    if rows <= 16 and a.shape[1] == 16 and a.dtype != torch.float32:
        return Tile(16, 16, 128, 2, 4), True
    return Tile(16 if rows <= 64 else 64, 16 if a.shape[1] == 16 else 64, depth, 4, 4), parallel


def lora_backward_tile(grad: torch.Tensor) -> Tile:
    """Return the tile of `lora_backward`, whose depth is one program's rows. It sets how gradients round."""
    if grad.dtype == torch.float32:
        return Tile(32, 64, 512, 4, 2)
    return Tile(64, 256, 1024, 4, 3) if has_large_shared_memory(grad.device) else Tile(32, 128, 512, 4, 2)


def expert_tile(rows: int, x: torch.Tensor, weight: ExpertWeight, transposed: bool) -> Tile:
    """Return the experts' tile for a batch of `rows`, of which each expert sees only a few."""
    if x.dtype == torch.float32:
        return Tile(16, 32, 32, 4, 1)
    if isinstance(weight, Mxfp4Weight):
        by_rows = _MXFP4_LARGE_SMEM if has_large_shared_memory(x.device) else _MXFP4_SMALL_SMEM
        return next(tile for max_rows, tile in by_rows.items() if rows <= max_rows)
    packed = isinstance(weight, QuantizedWeight)
    if packed and transposed:  # at most 128 columns, which share a scale
        return Tile(128, 128, 64, 4, 3) if has_large_shared_memory(x.device) else Tile(64, 128, 32, 4, 3)
    table = _EXPERTS_LARGE_SMEM if has_large_shared_memory(x.device) else _EXPERTS_SMALL_SMEM
    return next(tiles for max_rows, tiles in table.items() if rows <= max_rows)[packed]


def warmup_rows() -> list[int]:
    """Return row counts that between them reach every compiled variant of `linear`."""
    return [
        1,
        *(max_rows + 1 for max_rows in sorted({*_LARGE_SMEM, *_MQ4_LARGE_SMEM, *_MQ4_HEAD_LARGE_SMEM})[:-1]),
        _PARALLEL_ROWS + 1,
    ]


def attention_tiles(q: torch.Tensor) -> tuple[Tile, Tile, Tile, Tile]:
    """Return the tiles for many queries, for few, for dq, and for dk with dv. Columns are keys.

    The first two must have the same columns, because the size of a block of keys changes the bits.
    """
    if q.dtype == torch.float32 or not has_large_shared_memory(q.device):
        keys = 16 if q.shape[2] * q.dtype.itemsize > 512 else 32
        small = Tile(keys, keys, 0, 4, 1)
        return small, small._replace(rows=16), small, small
    if q.shape[2] > 256:
        return Tile(64, 32, 0, 8, 3), Tile(16, 32, 0, 4, 3), Tile(64, 16, 0, 8, 5), Tile(16, 64, 0, 8, 3)
    if q.shape[2] > 128:
        return Tile(128, 64, 0, 8, 3), Tile(16, 64, 0, 2, 3), Tile(128, 32, 0, 8, 5), Tile(32, 128, 0, 8, 3)
    return Tile(128, 64, 0, 8, 3), Tile(16, 64, 0, 4, 3), Tile(128, 64, 0, 8, 3), Tile(64, 128, 0, 8, 2)


def delta_backward_tile(grad: torch.Tensor) -> Tile:
    """Return the delta rule's backward tile. Rows are a chunk's tokens, and columns are value dims."""
    return (
        Tile(64, 64, 0, 4, 2)
        if grad.dtype != torch.float32 and has_large_shared_memory(grad.device)
        else Tile(16, 16, 0, 4, 1)
    )


def precision(x: torch.Tensor) -> str:
    """Return tl.dot's input precision for float32 products whose result is rounded to x's dtype."""
    return "tf32" if x.dtype != torch.float32 and has_large_shared_memory(x.device) else "ieee"
