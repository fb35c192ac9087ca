"""Frozen weights in 4 or 8 bits: how they lie in memory, and the quantisers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 256  # MQ4 rotates this many inputs together
Q8_GROUP = 32
_CHUNK = 1 << 24  # values that are quantised at once


@dataclass(frozen=True, eq=False)
class Packed:
    """Stands in for a weight [..., outputs, inputs] of `dtype`. Leading axes are experts.

    MQ4 holds rotated rows. Bits 4j to 4j + 3 of a group's int16 number i are its element 64j + i, so one
    tile of codes unpacks to four tiles of weights and nothing moves between threads. A group has a float16
    scale and minimum for each half, or, from a file of type 13, one float32 pair.
    """

    codes: Tensor  # MQ4: int16 [..., outputs, inputs / 4]. Q8: int8 [..., outputs, inputs]
    scales: Tensor  # MQ4: [..., outputs, 8 bytes a group]. Q8: float16 [..., outputs, inputs / 32]
    dtype: torch.dtype  # of the activations
    awq: Tensor | None = None  # MQ4: float32 [..., inputs], by which x is divided before it is rotated

    @property
    def rotated(self) -> bool:
        """Whether this is MQ4."""
        return self.codes.dtype == torch.int16

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * (4 if self.rotated else 1)))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """Along the first axis."""
        awq = self.awq[index] if self.awq is not None and self.awq.ndim > 1 else self.awq
        return replace(self, codes=self.codes[index], scales=self.scales[index], awq=awq)

    def new_empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.codes.new_empty(*shape, dtype=dtype or self.dtype)

    def new_zeros(self, *shape: int) -> Tensor:
        return self.new_empty(*shape).zero_()

    def values(self) -> Tensor:
        """The stored values in float32; MQ4's are still rotated."""
        if not self.rotated:
            groups = self.codes.unflatten(-1, (-1, Q8_GROUP)).float()
            return groups.mul_(self.scales.float()[..., None]).flatten(-2)
        scale, least = self.scales.float().unflatten(-1, (-1, 1, 2)).unbind(-1)
        return self.nibbles().unflatten(-1, (scale.shape[-2], -1)).float().mul_(scale).add_(least).flatten(-2)

    def nibbles(self) -> Tensor:
        """MQ4's codes, one to an element."""
        words = self.codes.unflatten(-1, (-1, GROUP // 4))
        return torch.stack([words >> shift for shift in (0, 4, 8, 12)], -2).bitwise_and_(15).flatten(-3)

    def dense(self) -> Tensor:
        """The ordinary float32 weight that this stands for."""
        return unrotate(self.values(), self.awq) if self.rotated else self.values()


@dataclass(frozen=True, eq=False)
class Stacked:
    """Matrices of one input that cannot share a product, because their types or AWQ scales differ."""

    parts: tuple[Tensor | Packed, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.parts[0].shape[1]))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def new_zeros(self, *shape: int) -> Tensor:
        return self.parts[0].new_zeros(*shape)


Weight = Tensor | Packed | Stacked


def concatenate(parts: Sequence[Tensor | Packed]) -> Weight:
    """Stack the outputs of matrices that read one input."""
    if len(parts) == 1:
        return parts[0]
    if len(plain := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat(plain)
    packed = [part for part in parts if isinstance(part, Packed)]
    if plain or not all(_alike(part, packed[0]) for part in packed):
        return Stacked(tuple(parts))
    codes, scales = torch.cat([p.codes for p in packed]), torch.cat([p.scales for p in packed])
    return replace(packed[0], codes=codes, scales=scales)


def _alike(a: Packed, b: Packed) -> bool:
    same_awq = a.awq is b.awq if a.awq is None or b.awq is None else torch.equal(a.awq, b.awq)
    return (a.rotated, a.scales.dtype) == (b.rotated, b.scales.dtype) and same_awq


def signs(seed: int) -> Tensor:
    drawn = []
    for _ in range(GROUP):
        seed = (1103515245 * seed + 12345) % 2**31
        drawn.append(1.0 if seed >> 16 & 1 else -1.0)
    return torch.tensor(drawn)


@cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """R = D2 H D1 / 16. It is orthogonal, and its entries are exact in every dtype."""
    with torch.inference_mode(False):
        hadamard = torch.ones(1, 1)
        while len(hadamard) < GROUP:
            hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
        return (signs(1042)[:, None] * hadamard * signs(42) / 16).to(device, dtype)


def unrotate(x: Tensor, awq: Tensor | None) -> Tensor:
    """The transpose of what MQ4 does to an input: for rows [..., rows, inputs] of weights or gradients."""
    x = (x.unflatten(-1, (-1, GROUP)) @ rotation(x.device, x.dtype)).flatten(-2)
    return x if awq is None else x.div_(awq[..., None, :])


def pack_nibbles(nibbles: Tensor) -> Tensor:
    a, b, c, d = nibbles.to(torch.int16).unflatten(-1, (-1, 4, GROUP // 4)).unbind(-2)
    return (a | b << 4 | c << 8 | d << 12).flatten(-2)


def quantize(weight: Tensor, kind: str, dtype: torch.dtype, device: torch.device | None = None) -> Packed:
    """Pack weight [..., inputs] as "mq4" or "q8" on `device`, some rows at a time."""
    inputs, mq4 = weight.shape[-1], kind == "mq4"
    rows, device = weight.reshape(-1, inputs), device or weight.device
    width, code = (inputs // 4, torch.int16) if mq4 else (inputs, torch.int8)
    codes = torch.empty(len(rows), width, dtype=code, device=device)
    scales = codes.new_empty(len(rows), inputs // (64 if mq4 else Q8_GROUP), dtype=torch.float16)
    for start in range(0, len(rows), step := max(1, _CHUNK // inputs)):
        own = slice(start, start + step)
        codes[own], scales[own] = (_mq4 if mq4 else _q8)(rows[own].to(device).float())
    return Packed(codes.view(*weight.shape[:-1], -1), scales.view(*weight.shape[:-1], -1), dtype)


def _mq4(rows: Tensor) -> tuple[Tensor, Tensor]:
    # In float64 these sums are exact for any ordinary weights, so every device chooses the same codes.
    rotated = F.linear(rows.double().unflatten(1, (-1, GROUP)), rotation(rows.device, torch.float64))
    halves = rotated.float().view(len(rows), -1, GROUP // 2)
    least, most = halves.aminmax(dim=-1, keepdim=True)
    scale, least = _divide(most - least, 15).half(), least.half()
    nibbles = ((halves - least) / scale).nan_to_num_(0, 0, 0).round_().clamp_(0, 15)
    return pack_nibbles(nibbles.flatten(1)), torch.cat([scale, least], -1).flatten(1)


def _q8(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = rows.unflatten(1, (-1, Q8_GROUP))
    scale = _divide(groups.abs().amax(-1, keepdim=True), 127).half()
    return (groups / scale).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).flatten(1), scale.flatten(1)


def _divide(x: Tensor, by: int) -> Tensor:
    """On a GPU, torch would multiply by the rounded reciprocal of a plain number."""
    return x / x.new_full((), by)
