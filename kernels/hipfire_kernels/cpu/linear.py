"""Batch-invariant matrix products.

A BLAS library picks its summation order from the shapes. Rows therefore go through it in tiles of a few fixed
heights, and a height is used for a weight only after it has reproduced the bits of the reference height.
"""

import os
import weakref
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from hipfire_kernels.layout import PackedLora
from hipfire_kernels.packed import GROUP, QuantizedWeight, rotation

_REFERENCE_HEIGHT = 32
_HEIGHTS = (4, 8, 16, _REFERENCE_HEIGHT, 48, 64, 96, 128, 192, 256, 384, 512)
_DEQUANTIZED_WEIGHTS = 1 << 20  # few enough at once to stay in the CPU cache
_HAS_ONEDNN_BF16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
_MAX_BLOCKED_BYTES = 2 << 30
_blocked_copies = WeakTensorKeyDictionary()  # weight -> its blocked copy, or None after its first use
_blocked_bytes = [0]


def limit_onednn_caches() -> None:
    """Bound oneDNN's caches of compiled kernels, unless the user has set their sizes.

    oneDNN keeps about 0.3 MB for every shape, and each training batch brings new shapes. torch has no
    function for these limits. The variables are read when the caches are first used, so call this before the
    first product.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "384")


def lora_rank(rank: int) -> int:
    """Return `rank`, since a CPU needs no padding."""
    return rank


def warmup_rows() -> list[int]:
    """Return no row counts, since a CPU compiles nothing ahead of time."""
    return []


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None,
    lora: PackedLora | None,
    residual: Tensor | None,
) -> Tensor:
    """Compute x @ weight.T + each row's LoRA update + bias + residual."""
    out = _add_lora(_base_product(x, weight), x, lora).contiguous()
    if bias is not None:
        out += bias
    return out if residual is None else out.add_(residual)


def start_linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None,
    lora: PackedLora | None,
    residual: Tensor | None,
) -> tuple[Callable[[], Tensor], None]:
    """Return all of `linear` as the part that is left. A CPU keeps nothing for `lora_backward`."""
    return partial(linear, x, weight, bias, lora, residual), None


def lora_backward(grad: Tensor, x: Tensor, lora: PackedLora, shrunk: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the gradients of x @ a.T and of b."""
    return grad @ lora.b[0], grad.T @ (x @ lora.a[0].T)


def logits(x: Tensor, weight: Tensor | QuantizedWeight, lora: PackedLora | None = None) -> Tensor:
    """Compute x @ weight.T + each row's LoRA update, as float32."""
    return _add_lora(_base_product(x, weight).float(), x, lora).contiguous()


def rotate(x: Tensor, awq: Tensor | None) -> Tensor:
    """Divide x by the AWQ scales, and apply MQ4's rotation to each group of inputs."""
    x = x if awq is None else (x / awq).to(x.dtype)
    return _product(x.reshape(-1, GROUP), rotation(x.device, x.dtype)).contiguous().view(x.shape)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return `weight.values()` in `dtype`."""
    return weight.values().to(dtype)


def _add_lora(out: Tensor, x: Tensor, lora: PackedLora | None) -> Tensor:
    """Add each row's LoRA update to `out`, in place."""
    if lora is None:
        return out
    slots = {0} if lora.slots is None else set(lora.slots.tolist())
    for slot in slots - {-1}:
        rows = None if len(slots) == 1 else lora.slots == slot
        update = _product(_product(x if rows is None else x[rows], lora.a[slot]), lora.b[slot])
        if rows is None:
            out += update
        else:
            out[rows] += update
    return out


def _base_product(x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    if isinstance(weight, Tensor):
        return _product(x, weight)
    if weight.rotated:
        x = rotate(x, weight.awq)
    step = max(16, _DEQUANTIZED_WEIGHTS // x.shape[1] // 16 * 16)
    parts = [
        _product(x, dequantize(weight[start : start + step], x.dtype))
        for start in range(0, len(weight), step)
    ]
    return torch.cat(parts, 1)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T. The result may be column-major, so that a sum of products is transposed once."""
    x = x.contiguous()
    blocked = _blocked_copy(weight)
    pieces = []
    done = 0
    total = x.shape[0]
    probe = weight.shape, weight.dtype, torch.get_num_threads()
    while done < total:
        height = _HEIGHTS[min(bisect_left(_HEIGHTS, total - done), len(_HEIGHTS) - 1)]
        height, product = _choose_product(height, blocked is not None, *probe)
        rows = min(height, total - done)
        tile = x if rows == total else x[done : done + rows]
        tile = tile if rows == height else F.pad(tile, (0, 0, 0, height - rows))
        out = product(tile, blocked if product is _blocked_product else weight)
        pieces.append(out if rows == height else out[:rows])
        done += rows
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


@cache
def _choose_product(
    height: int, blocked: bool, shape: torch.Size, dtype: torch.dtype, threads: int
) -> tuple[int, Callable[..., Tensor]]:
    """Return the fastest (height, product) that keeps the reference's bits, or else the reference."""
    try_transposed = dtype == torch.float32 and 32 <= height <= 64
    for product in [_blocked_product] * blocked + [_transposed_product] * try_transposed + [F.linear]:
        if _matches_reference(height, product, shape, dtype, threads):
            return height, product
    return _REFERENCE_HEIGHT, F.linear


def _transposed_product(x: Tensor, weight: Tensor) -> Tensor:
    """Put the weight first, which lets MKL spread a product of few rows better over its threads.

    oneDNN would be as fast, but its float32 rounding takes logits further than 1e-4 from those of
    transformers.
    """
    return (weight @ x.T).T


def _blocked_copy(weight: Tensor) -> Tensor | None:
    """Return the weight in oneDNN's blocked layout, which saves repacking it in every call.

    The copy is made on a weight's second use, so that temporary weights get none.
    """
    if weight.dtype != torch.bfloat16 or not _HAS_ONEDNN_BF16:
        return None
    copy = _blocked_copies.get(weight, False)
    if copy is False:
        _blocked_copies[weight] = None
        return None
    if copy is None and _blocked_bytes[0] + weight.nbytes <= _MAX_BLOCKED_BYTES:
        copy = _blocked_copies[weight] = _to_blocked_layout(weight)
        _count_blocked(weight.nbytes)
        weakref.finalize(weight, _count_blocked, -weight.nbytes)
    return copy


def _count_blocked(size: int) -> None:
    _blocked_bytes[0] += size


def _to_blocked_layout(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _REFERENCE_HEIGHT)


def _blocked_product(x: Tensor, blocked: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, blocked, None, "none", [], "")


@cache
def _matches_reference(
    height: int, product: Callable[..., Tensor], shape: torch.Size, dtype: torch.dtype, threads: int
) -> bool:
    """Whether `product` sums every row of a tile of this height as the reference height does."""
    if height == _REFERENCE_HEIGHT and product is F.linear:
        return True
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = shape
    x = torch.randn(_REFERENCE_HEIGHT, inputs, generator=generator).to(dtype)
    weight = torch.randn(min(outputs, 256), inputs, generator=generator).to(dtype)
    # Halves that cancel leave only rounding error, which shows the order even after rounding to bfloat16.
    half = inputs // 2
    x[:, half : 2 * half] = x[:, :half]
    weight[:, half : 2 * half] = -weight[:, :half]
    weight = weight[torch.arange(outputs) % len(weight)]
    rows = (torch.arange(height) + 5) % _REFERENCE_HEIGHT
    tried = product(x[rows], _to_blocked_layout(weight) if product is _blocked_product else weight)
    return torch.equal(tried, F.linear(x, weight)[rows])
