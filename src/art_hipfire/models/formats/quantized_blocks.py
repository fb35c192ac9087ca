"""Tensors to and from the bytes of hipfire's model file."""

import math
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import torch
from torch import Tensor

from art_hipfire.models.formats.model_file import TensorEntry, TensorType
from art_hipfire.models.formats.source import ModelError
from hipfire_kernels.packed import QuantizedWeight, pack_nibbles, unrotate

_PLAIN = {TensorType.F16: torch.float16, TensorType.F32: torch.float32, TensorType.BF16: torch.bfloat16}
_UNPACKED_SCALES = {
    TensorType.MQ6: torch.float16,
    TensorType.MQ6_F32: torch.float32,
    TensorType.MQ3_CODEBOOK: torch.float16,
}
_CHUNK = 1 << 23  # How many values are converted at once, which bounds the temporary memory.


def type_of(weight: Tensor | QuantizedWeight) -> TensorType:
    """The type under which `encode` stores a weight."""
    if isinstance(weight, QuantizedWeight):
        return TensorType.MQ4 if weight.rotated else TensorType.Q8
    return next(kind for kind, dtype in _PLAIN.items() if dtype == weight.dtype)


def encode(weight: Tensor | QuantizedWeight) -> Iterator[bytes]:
    """A weight's bytes in the file, a few rows at a time."""
    step = max(1, _CHUNK // math.prod(weight.shape[1:]))
    for start in range(0, len(weight), step):
        yield _blocks(weight[start : start + step]).cpu().numpy().tobytes()


def _blocks(weight: Tensor | QuantizedWeight) -> Tensor:
    """The weight as bytes. A packed block is its scales and then its codes."""
    if isinstance(weight, Tensor):
        return weight.contiguous().view(torch.uint8)
    if weight.rotated:
        nibbles = weight.nibbles().view(-1, 128, 2).to(torch.uint8)
        body = nibbles[..., 0] | nibbles[..., 1] << 4
    else:
        body = weight.codes.view(torch.uint8).view(-1, 32)
    return torch.cat([weight.scales.view(torch.uint8).view(len(body), -1), body], 1)


def read_tensor(
    file: BinaryIO, entry: TensorEntry, dtype: torch.dtype, device: torch.device
) -> Tensor | QuantizedWeight:
    """Reads one tensor. An MQ4 or Q8 matrix stays packed on `device`, for activations of `dtype`."""
    _verify_checksum(file, entry)
    file.seek(entry.offset)
    if entry.type in _PLAIN:
        plain = _read(file, entry.type.size(entry.shape)).view(_PLAIN[entry.type]).view(entry.shape)
        if not plain.isfinite().all():
            raise ModelError(f"{entry.name} has a value that is not finite")
        return plain
    if entry.type in _UNPACKED_SCALES:
        return _read_unpacked(file, entry)
    values, size = entry.type.block
    q8 = entry.type == TensorType.Q8
    count = entry.type.size(entry.shape) // size
    codes = torch.empty(count, 32 if q8 else 64, dtype=torch.int8 if q8 else torch.int16, device=device)
    scales = codes.new_empty(count, 2 if q8 else 8, dtype=torch.uint8)
    step = _CHUNK // values
    for start in range(0, count, step):
        blocks = _read(file, min(step, count - start) * size).to(device).view(-1, size)
        codes[start : start + step], scales[start : start + step] = _decode(blocks, q8)
    scales = scales.view(torch.float32 if entry.type == TensorType.MQ4_F32 else torch.float16)
    if not scales.half().isfinite().all():
        raise ModelError(f"{entry.name} has a scale that is not a finite float16")
    if len(entry.shape) < 2 or entry.shape[-1] % values:
        # Blocks run across rows, as in the convolution's weight, and no kernel reads that layout.
        return (
            QuantizedWeight(codes, scales, dtype)
            .dense()
            .flatten()[: math.prod(entry.shape)]
            .view(entry.shape)
        )
    return QuantizedWeight(codes.view(*entry.shape[:-1], -1), scales.view(*entry.shape[:-1], -1), dtype)


def _read_unpacked(file: BinaryIO, entry: TensorEntry) -> Tensor:
    """The ordinary float32 weight, since no kernel reads 3 or 6 bits."""
    values, size = entry.type.block
    weight = torch.empty(entry.type.size(entry.shape) // size, values)
    has_codebook = entry.type == TensorType.MQ3_CODEBOOK
    bits = 3 if has_codebook else 6
    for part in weight.split(_CHUNK // values):
        header, body = _read(file, len(part) * size).view(-1, size).tensor_split([size - 32 * bits], dim=1)
        scales = header.contiguous().view(_UNPACKED_SCALES[entry.type])
        if not scales.half().isfinite().all():
            raise ModelError(f"{entry.name} has a scale that is not a finite float16")
        # Three bytes hold a whole number of codes, the first in the lowest bits.
        low, middle, high = body.int().unflatten(1, (-1, 3, 1)).unbind(2)
        shifts = torch.arange(0, 24, bits, dtype=torch.int32)
        codes = ((low | middle << 8 | high << 16) >> shifts).flatten(1) & (1 << bits) - 1
        if has_codebook:
            rotated = scales.float().gather(1, codes.long())
        else:
            scale, minimum = scales.float().view(len(part), -1, 1, 2).unbind(3)
            rotated = codes.view(len(part), scale.shape[1], -1) * scale + minimum
        part.copy_(unrotate(rotated.flatten(1), None))
    return weight.flatten()[: math.prod(entry.shape)].view(entry.shape)


def _verify_checksum(file: BinaryIO, entry: TensorEntry) -> None:
    if entry.checksum is None:
        return
    file.seek(entry.offset)
    size = entry.type.size(entry.shape)
    checksum = 0
    for start in range(0, size, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, size - start)), checksum)
    if checksum != entry.checksum:
        raise ModelError(
            f"{file.name} is damaged: the checksum of {entry.name} is not the one that was saved with it. "
            "Restore the file, or write it again with `art-hipfire quantize`."
        )


def _decode(blocks: Tensor, q8: bool) -> tuple[Tensor, Tensor]:
    """Splits blocks into their codes, in the kernels' layout, and the bytes of their scales."""
    if q8:
        return blocks[:, 2:].view(torch.int8), blocks[:, :2]
    header, body = blocks.tensor_split([8], dim=1)
    return pack_nibbles(torch.stack([body & 15, body >> 4], -1).flatten(1)), header


def _read(file: BinaryIO, size: int) -> Tensor:
    data = file.read(size)
    if len(data) != size:
        raise ModelError(f"{file.name} became shorter while it was being read")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
