"""Tile sizes. They come from fixed tables, and change speed but no bit."""

import math
from functools import cache
from typing import NamedTuple

import torch

from hipfire_kernels.packed import GROUP, Packed


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    bulk: bool = False  # load through Hopper's copy engine


# Most rows -> (the tile for a weight of up to _NARROW outputs, the tile for a wider one).
_NARROW = 6144
_ROOMY = {
    16: (Tile(16, 16, 256, 1, 4), Tile(16, 64, 128, 2, 4)),
    64: (Tile(64, 32, 128, 4, 6), Tile(64, 128, 64, 4, 4)),
    256: (Tile(64, 128, 128, 4, 4, True), Tile(128, 256, 64, 8, 4, True)),
    1 << 31: (Tile(128, 256, 64, 8, 4, True), Tile(128, 256, 64, 8, 4, True)),
}
_TIGHT = {
    16: (Tile(16, 32, 128, 4, 3), Tile(16, 64, 128, 4, 3)),
    64: (Tile(64, 32, 64, 4, 3), Tile(64, 64, 64, 4, 3)),
    1 << 31: (Tile(128, 128, 32, 4, 3), Tile(128, 128, 32, 4, 3)),
}
# Most rows -> (the tile for plain experts, the tile for MQ4).
_ROOMY_EXPERTS = {
    256: (Tile(16, 32, 128, 2, 4), Tile(8, 64, 256, 2, 3)),
    1024: (Tile(64, 128, 64, 4, 4), Tile(32, 128, 256, 4, 3)),
    1 << 31: (Tile(128, 256, 64, 8, 3), Tile(64, 128, 256, 4, 2)),
}
_TIGHT_EXPERTS = {
    256: (Tile(16, 64, 128, 4, 3), Tile(16, 64, 256, 4, 2)),
    1 << 31: (Tile(64, 128, 32, 4, 3), Tile(32, 128, 256, 4, 2)),
}
_PARALLEL_ROWS = 1024
RECUR = Tile(0, 64, 0, 4, 3)  # columns are value dims
_FLOAT32 = {16: (Tile(16, 32, 32, 4, 2),) * 2, 1 << 31: (Tile(64, 64, 32, 4, 2),) * 2}
# For MQ4, as above. With a depth of 0, each piece of the product has its own warp.
_MQ4_ROOMY = {
    1: (Tile(1, 32, 0, 0, 4), Tile(1, 32, 0, 0, 3)),
    8: (Tile(8, 32, 0, 0, 3), Tile(8, 32, 0, 0, 3)),
    16: (Tile(16, 32, 0, 0, 3), Tile(16, 32, 0, 0, 2)),
    64: (Tile(32, 64, 256, 4, 4), Tile(64, 64, 256, 4, 3)),
    1 << 31: (Tile(64, 64, 256, 4, 4), Tile(128, 128, 256, 8, 3)),
}
_MQ4_TIGHT = {
    16: (Tile(16, 16, 0, 0, 2), Tile(16, 64, 256, 4, 3)),
    1 << 31: (Tile(32, 64, 256, 4, 2), Tile(32, 128, 256, 4, 2)),
}
_FUSED_ROWS, _SCRATCH = 256, 1 << 27


@cache
def roomy(device: torch.device) -> bool:
    """Whether a block may use over 200 KiB of shared memory, as on Hopper. Other tiles fit 64 KiB."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin >= 227 << 10


def linear_tile(rows: int, weight: torch.Tensor | Packed) -> Tile:
    table = _FLOAT32 if weight.dtype == torch.float32 else _ROOMY if roomy(weight.device) else _TIGHT
    return next(tiles for most, tiles in table.items() if rows <= most)[weight.shape[0] > _NARROW]


def packed_split(weight: Packed) -> int:
    """The pieces in which a product is summed. Unlike a tile, this is part of the arithmetic."""
    outputs, inputs = weight.shape
    most = 8 if roomy(weight.device) and inputs > 8192 else 4
    wanted = next((split for split in (1, 2, 4) if outputs * split >= 1 << 15), most)  # for 1,024 warps
    return math.gcd(wanted, inputs // GROUP) if weight.rotated else 1


def packed_tile(rows: int, weight: Packed) -> tuple[Tile, bool]:
    """Also whether to unpack the weight into a scratch tensor first, which pays when many rows share it."""
    split, wide = packed_split(weight), weight.dtype == torch.float32
    if not weight.rotated:
        # Two warps rule out wgmma, which would walk 8-bit operands in another order than mma does.
        return Tile(16 if rows <= 16 or wide else 64, 32, 64 if wide else 128, 2, 3), False
    if rows > _FUSED_ROWS and weight.shape.numel() <= _SCRATCH:
        tile = linear_tile(rows, weight)
        return tile._replace(columns=min(tile.columns, 128), warps=8) if split > 1 else tile, True
    if wide:
        return Tile(16, 16, GROUP * (split if rows <= 16 else 1), 4, 1), False
    table = _MQ4_ROOMY if roomy(weight.device) else _MQ4_TIGHT
    tile = next(tiles for most, tiles in table.items() if rows <= most)[len(weight) > _NARROW]
    return tile if tile.depth else tile._replace(depth=split * GROUP, warps=split), False


def shrink_tile(rows: int, a: torch.Tensor) -> tuple[Tile, bool]:
    """For x @ a.T, and whether its pieces go to separate programs."""
    depth = 32 if a.dtype == torch.float32 else 64
    if rows <= 16 and a.shape[1] == 16 and a.dtype != torch.float32:  # or a narrow product waits for it
        return Tile(16, 16, 128, 2, 4), True
    return Tile(16 if rows <= 64 else 64, 16 if a.shape[1] == 16 else 64, depth, 4, 4), rows <= _PARALLEL_ROWS


def expert_tile(rows: int, x: torch.Tensor, packed: bool, transposed: bool) -> Tile:
    """For a batch of `rows`, of which each expert sees only a few."""
    if x.dtype == torch.float32:
        return Tile(16, 32, 32, 4, 1)
    if packed and transposed:  # at most 128 columns, which share a scale
        return Tile(128, 128, 64, 4, 3) if roomy(x.device) else Tile(64, 128, 32, 4, 3)
    table = _ROOMY_EXPERTS if roomy(x.device) else _TIGHT_EXPERTS
    return next(tiles for most, tiles in table.items() if rows <= most)[packed]


def distinct_heights() -> list[int]:
    return [1, *(most + 1 for most in sorted({*_ROOMY, *_MQ4_ROOMY})[:-1]), _PARALLEL_ROWS + 1]


def attention_tiles(q: torch.Tensor) -> tuple[Tile, Tile, Tile, Tile]:
    """For prefill, decode, dq, and dk with dv. Rows are queries and columns are keys.

    Decode takes its columns from prefill, because the block of keys is part of the arithmetic.
    """
    if q.dtype == torch.float32 or not roomy(q.device):
        keys = 16 if q.shape[2] * q.dtype.itemsize > 512 else 32
        small = Tile(keys, keys, 0, 4, 1)
        return small, small, small, small
    if q.shape[2] > 128:
        return Tile(128, 64, 0, 8, 3), Tile(16, 64, 0, 2, 3), Tile(128, 32, 0, 8, 5), Tile(32, 128, 0, 8, 3)
    return Tile(128, 64, 0, 8, 3), Tile(16, 64, 0, 4, 3), Tile(128, 64, 0, 8, 3), Tile(64, 128, 0, 8, 2)


def delta_tile(grad: torch.Tensor) -> Tile:
    """For the backward pass of the delta rule. Rows are a chunk's tokens and columns are value dims."""
    return (
        Tile(64, 64, 0, 4, 2) if grad.dtype != torch.float32 and roomy(grad.device) else Tile(16, 16, 0, 4, 1)
    )


def precision(x: torch.Tensor) -> str:
    """Of float32 products whose result is rounded to x's dtype."""
    return "tf32" if x.dtype != torch.float32 and roomy(x.device) else "ieee"
