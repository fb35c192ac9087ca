"""Matrix products whose rows do not depend on each other.

A BLAS library picks its summation order from the shapes. So rows go through it in tiles of a few fixed
heights, and a height is used for a weight only after it has reproduced the bits of the reference height.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hipfire_kernels.layout import Lora
from hipfire_kernels.packed import GROUP, Packed, rotation

_REFERENCE = 32
_HEIGHTS = (4, 8, 16, _REFERENCE, 48, 64, 96, 128, 192, 256, 384, 512)
_UNPACKED = 1 << 20  # weights at a time, so that they stay in the cache
_agrees: dict[tuple[object, ...], bool] = {}


def lora_rank(rank: int) -> int:
    return rank


def linear(
    x: Tensor, weight: Tensor | Packed, bias: Tensor | None, lora: Lora | None, residual: Tensor | None
) -> Tensor:
    out = _base(x, weight)
    if lora is not None:
        slots = {0} if lora.slots is None else set(lora.slots.tolist())
        for slot in slots - {-1}:
            rows = slice(None) if len(slots) == 1 else lora.slots == slot
            out[rows] += _product(_product(x[rows], lora.a[slot]), lora.b[slot])
    if bias is not None:
        out += bias
    return out if residual is None else out.add_(residual)


def logits(x: Tensor, weight: Tensor | Packed) -> Tensor:
    return _base(x, weight).float()


def rotate(x: Tensor, awq: Tensor | None) -> Tensor:
    x = x if awq is None else (x / awq).to(x.dtype)
    return _product(x.reshape(-1, GROUP), rotation(x.device, x.dtype)).view(x.shape)


def values(weight: Packed, dtype: torch.dtype) -> Tensor:
    return weight.values().to(dtype)


def _base(x: Tensor, weight: Tensor | Packed) -> Tensor:
    if isinstance(weight, Tensor):
        return _product(x, weight)
    x, step = rotate(x, weight.awq) if weight.rotated else x, max(16, _UNPACKED // x.shape[1] // 16 * 16)
    parts = [_product(x, values(weight[at : at + step], x.dtype)) for at in range(0, len(weight), step)]
    return torch.cat(parts, 1)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    x = x.contiguous()
    pieces, done = [], 0
    while done < len(x):
        height = _height(len(x) - done, weight)
        tile = x[done : done + height]
        rows = len(tile)
        if rows < height:
            tile = F.pad(tile, (0, 0, 0, height - rows))
        pieces.append(F.linear(tile, weight)[:rows])
        done += rows
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _height(rows: int, weight: Tensor) -> int:
    height = next((height for height in _HEIGHTS if height >= rows), _HEIGHTS[-1])
    key = (height, weight.shape, weight.dtype, torch.get_num_threads())
    if key not in _agrees:
        _agrees[key] = height == _REFERENCE or _probe(height, weight)
    return height if _agrees[key] else _REFERENCE


def _probe(height: int, like: Tensor) -> bool:
    """Whether every row of a tile of this height is summed as the reference height sums it."""
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = like.shape
    x = torch.randn(_REFERENCE, inputs, generator=generator).to(like.dtype)
    weight = torch.randn(min(outputs, 256), inputs, generator=generator).to(like.dtype)
    # Halves that cancel leave only rounding error, which shows the order even after rounding to bfloat16.
    half = inputs // 2
    x[:, half : 2 * half] = x[:, :half]
    weight[:, half : 2 * half] = -weight[:, :half]
    weight = weight[torch.arange(outputs) % len(weight)]
    rows = (torch.arange(height) + 5) % _REFERENCE
    return torch.equal(F.linear(x[rows], weight), F.linear(x, weight)[rows])
