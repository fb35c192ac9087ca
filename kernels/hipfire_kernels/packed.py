"""Quantised weights in 4 bits (MQ4) or 8 bits (Q8): their layout in memory, and the quantisers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hipfire_kernels.mxfp4 import Mxfp4Weight

GROUP = 256  # MQ4 rotates this many inputs together
Q8_GROUP = 32
_CHUNK_VALUES = 1 << 24  # values that are quantised at once


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A quantised weight [..., outputs, inputs]. Any leading axis counts experts.

    MQ4 stores rows after a Hadamard rotation of each group of 256 inputs. Bits 4j to 4j + 3 of a group's i-th
    int16 hold element 64j + i, so one tile of codes unpacks to four tiles of weights and nothing moves
    between GPU threads. Each half of a group has a float16 scale and minimum. In a file of tensor type 13,
    the whole group has one float32 pair instead.
    """

    codes: Tensor  # MQ4: int16 [..., outputs, inputs / 4]. Q8: int8 [..., outputs, inputs]
    scales: Tensor  # MQ4: [..., outputs, 8 bytes a group]. Q8: float16 [..., outputs, inputs / 32]
    dtype: torch.dtype  # of the activations
    awq: Tensor | None = None  # MQ4: float32 [..., inputs], by which x is divided before it is rotated

    @property
    def rotated(self) -> bool:
        """True for MQ4, and False for Q8."""
        return self.codes.dtype == torch.int16

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantised weight."""
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * (4 if self.rotated else 1)))

    @property
    def device(self) -> torch.device:
        """The device that holds the weight."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales."""
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """Index the first axis."""
        awq = self.awq[index] if self.awq is not None and self.awq.ndim > 1 else self.awq
        return replace(self, codes=self.codes[index], scales=self.scales[index], awq=awq)

    def new_empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a tensor on the weight's device, by default in the activations' dtype."""
        return self.codes.new_empty(*shape, dtype=dtype or self.dtype)

    def new_zeros(self, *shape: int) -> Tensor:
        """Allocate zeros on the weight's device, in the activations' dtype."""
        return self.new_empty(*shape).zero_()

    def values(self) -> Tensor:
        """Dequantise to float32. MQ4's values are still rotated."""
        if not self.rotated:
            groups = self.codes.unflatten(-1, (-1, Q8_GROUP)).float()
            return groups.mul_(self.scales.float()[..., None]).flatten(-2)
        scale, minimum = self.scales.float().unflatten(-1, (-1, 1, 2)).unbind(-1)
        return (
            self.nibbles().unflatten(-1, (scale.shape[-2], -1)).float().mul_(scale).add_(minimum).flatten(-2)
        )

    def nibbles(self) -> Tensor:
        """Return MQ4's 4-bit codes, one to an element."""
        words = self.codes.unflatten(-1, (-1, GROUP // 4))
        return torch.stack([words >> shift for shift in (0, 4, 8, 12)], -2).bitwise_and_(15).flatten(-3)

    def dense(self) -> Tensor:
        """Return the equivalent ordinary float32 weight."""
        return unrotate(self.values(), self.awq) if self.rotated else self.values()


@dataclass(frozen=True, eq=False)
class StackedWeights:
    """Projections of one input that need separate products, because their formats or AWQ scales differ."""

    parts: tuple[Tensor | QuantizedWeight, ...]

    @property
    def shape(self) -> torch.Size:
        """The shape that the concatenated parts would have."""
        return torch.Size((len(self), self.parts[0].shape[1]))

    @property
    def nbytes(self) -> int:
        """The size of all parts."""
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def new_zeros(self, *shape: int) -> Tensor:
        """Allocate zeros on the parts' device, in the activations' dtype."""
        return self.parts[0].new_zeros(*shape)


Weight = Tensor | QuantizedWeight | StackedWeights
ExpertWeight = Tensor | QuantizedWeight | Mxfp4Weight  # [experts, outputs, inputs]


def concatenate(parts: Sequence[Tensor | QuantizedWeight]) -> Weight:
    """Join projections of one input along their outputs, into a single matrix where their formats allow."""
    if len(parts) == 1:
        return parts[0]
    plain = [part for part in parts if isinstance(part, Tensor)]
    if len(plain) == len(parts):
        return torch.cat(plain)
    packed = [part for part in parts if isinstance(part, QuantizedWeight)]
    if plain or not all(_can_concatenate(part, packed[0]) for part in packed):
        return StackedWeights(tuple(parts))
    codes = torch.cat([p.codes for p in packed])
    scales = torch.cat([p.scales for p in packed])
    return replace(packed[0], codes=codes, scales=scales)


def _can_concatenate(a: QuantizedWeight, b: QuantizedWeight) -> bool:
    same_awq = a.awq is b.awq if a.awq is None or b.awq is None else torch.equal(a.awq, b.awq)
    return (a.rotated, a.scales.dtype) == (b.rotated, b.scales.dtype) and same_awq


def signs(seed: int) -> Tensor:
    """Return the pseudo-random signs of MQ4's rotation. The file format fixes this generator."""
    drawn = []
    for _ in range(GROUP):
        seed = (1103515245 * seed + 12345) % 2**31
        drawn.append(1.0 if seed >> 16 & 1 else -1.0)
    return torch.tensor(drawn)


@cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return MQ4's rotation R = D2 H D1 / 16, where H is Hadamard's matrix and D1 and D2 are `signs`.

    R is orthogonal, and its entries are exact in every dtype.
    """
    with torch.inference_mode(False):
        hadamard = torch.ones(1, 1)
        while len(hadamard) < GROUP:
            hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
        return (signs(1042)[:, None] * hadamard * signs(42) / 16).to(device, dtype)


def unrotate(x: Tensor, awq: Tensor | None) -> Tensor:
    """Apply the transpose of MQ4's input transform to weights or gradients [..., rows, inputs]."""
    x = (x.unflatten(-1, (-1, GROUP)) @ rotation(x.device, x.dtype)).flatten(-2)
    return x if awq is None else x.div_(awq[..., None, :])


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Pack 4-bit codes into MQ4's int16 words. This is the inverse of `QuantizedWeight.nibbles`."""
    a, b, c, d = nibbles.to(torch.int16).unflatten(-1, (-1, 4, GROUP // 4)).unbind(-2)
    return (a | b << 4 | c << 8 | d << 12).flatten(-2)


def quantize(
    weight: Tensor, kind: str, dtype: torch.dtype, device: torch.device | None = None
) -> QuantizedWeight:
    """Quantise weight [..., inputs] as "mq4" or "q8" on `device`, in chunks of rows to bound memory."""
    inputs = weight.shape[-1]
    mq4 = kind == "mq4"
    rows = weight.reshape(-1, inputs)
    device = device or weight.device
    width, code = (inputs // 4, torch.int16) if mq4 else (inputs, torch.int8)
    codes = torch.empty(len(rows), width, dtype=code, device=device)
    scales = codes.new_empty(len(rows), inputs // (64 if mq4 else Q8_GROUP), dtype=torch.float16)
    step = max(1, _CHUNK_VALUES // inputs)
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        codes[chunk], scales[chunk] = (_quantize_mq4 if mq4 else _quantize_q8)(rows[chunk].to(device).float())
    return QuantizedWeight(codes.view(*weight.shape[:-1], -1), scales.view(*weight.shape[:-1], -1), dtype)


def _quantize_mq4(rows: Tensor) -> tuple[Tensor, Tensor]:
    # In float64 these sums are exact for any ordinary weights, so every device chooses the same codes.
    rotated = F.linear(rows.double().unflatten(1, (-1, GROUP)), rotation(rows.device, torch.float64))
    halves = rotated.float().view(len(rows), -1, GROUP // 2)
    minimum, maximum = halves.aminmax(dim=-1, keepdim=True)
    scale = _divide(maximum - minimum, 15).half()
    minimum = minimum.half()
    nibbles = ((halves - minimum) / scale).nan_to_num_(0, 0, 0).round_().clamp_(0, 15)
    return pack_nibbles(nibbles.flatten(1)), torch.cat([scale, minimum], -1).flatten(1)


def _quantize_q8(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = rows.unflatten(1, (-1, Q8_GROUP))
    scale = _divide(groups.abs().amax(-1, keepdim=True), 127).half()
    return (groups / scale).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).flatten(1), scale.flatten(1)


def _divide(x: Tensor, by: int) -> Tensor:
    """Divide exactly. Given a Python number, torch on a GPU would multiply by a rounded reciprocal."""
    return x / x.new_full((), by)
