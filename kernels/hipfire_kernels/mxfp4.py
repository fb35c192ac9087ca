"""Experts in MXFP4, which keep their published values in an order that is quick to unpack.

A weight is a 4-bit float (a sign, and one of eight magnitudes) times a power of two that 32 inputs share.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # inputs that share a scale
GROUP = 4 * BLOCK  # inputs whose codes share 32 words, and whose scales share one
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
EXPONENT_BIAS = 127  # A scale is 2 ** (its byte - EXPONENT_BIAS).
MAX_EXPONENT = 160  # the largest byte that the GPU kernel can apply, a scale of 2 ** 33

# Where a word keeps the code of each block of its group. Few shifts take these bits to a bfloat16's places.
SIGN_BITS = (15, 12, 13, 14)
MAGNITUDE_BITS = (6, 3, 0, 9)  # the lowest of three


@dataclass(frozen=True, eq=False)
class Mxfp4Weight:
    """A weight [experts, outputs, inputs], whose inputs are padded with zeros to whole groups.

    A group's i-th word holds the i-th code of each of its four blocks, so one tile of words unpacks to four
    tiles of weights and nothing moves between GPU threads. Groups come before outputs, so that such a tile
    is contiguous.
    """

    codes: Tensor  # int16 [experts, groups, outputs, 32]
    scales: Tensor  # uint8 [experts, groups, outputs, 4]
    inputs: int
    dtype: torch.dtype  # of the activations

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        """Allocate a weight of this shape."""
        experts, outputs, inputs = shape
        rows = experts, -(-inputs // GROUP), outputs
        codes = torch.empty(*rows, BLOCK, dtype=torch.int16, device=device)
        return cls(codes, codes.new_empty(*rows, 4, dtype=torch.uint8), inputs, dtype)

    @classmethod
    def pack(cls, blocks: Tensor, scales: Tensor, dtype: torch.dtype, device: torch.device) -> Self:
        """Reorder published tensors on `device`, one expert at a time.

        `blocks` [experts, outputs, inputs / 32, 16] has two codes in each byte, the even one low. `scales`
        [experts, outputs, inputs / 32] has a byte for each block.
        """
        experts, outputs, count = scales.shape
        weight = cls.empty((experts, outputs, count * BLOCK), dtype, device)
        padding = -count % 4
        for expert in range(experts):
            pairs = F.pad(blocks[expert].to(device), (0, 0, 0, padding))
            nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(outputs, -1, 4, BLOCK)
            words = weight.codes[expert].zero_().transpose(0, 1)
            for block, sign_bit, magnitude_bit in zip(
                nibbles.unbind(2), SIGN_BITS, MAGNITUDE_BITS, strict=True
            ):
                code = block.to(torch.int16)
                words |= code >> 3 << sign_bit | (code & 7) << magnitude_bit
            exponents = F.pad(scales[expert].to(device), (0, padding))
            weight.scales[expert] = exponents.view(outputs, -1, 4).transpose(0, 1)
        return weight

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantised weight."""
        return torch.Size((*self.codes.shape[:-3], self.codes.shape[-2], self.inputs))

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales."""
        return self.codes.nbytes + self.scales.nbytes

    def __getitem__(self, experts: int | slice) -> Self:
        return replace(self, codes=self.codes[experts], scales=self.scales[experts])

    def values(self) -> Tensor:
        """Dequantise to float32, exactly."""
        unscaled = F.embedding(self.codes.int() & 0xFFFF, _word_values(self.codes.device))
        powers = (self.scales.float() - EXPONENT_BIAS).exp2()
        groups = unscaled.mul_(powers[..., None, :]).mT.transpose(-4, -3)
        return groups.flatten(-3)[..., : self.inputs].contiguous()


@cache
def _word_values(device: torch.device) -> Tensor:
    """Return the four values of every possible word, before they are scaled."""
    words = torch.arange(1 << 16)[:, None]
    magnitudes = torch.tensor(MAGNITUDES)[words >> torch.tensor(MAGNITUDE_BITS) & 7]
    return torch.where(words >> torch.tensor(SIGN_BITS) & 1 == 1, -magnitudes, magnitudes).to(device)
