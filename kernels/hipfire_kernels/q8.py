"""Keys and values in Q8: each 32 values of a head are an f16 scale and 32 int8.

A value is code * scale, multiplied in the network's dtype, so attention over a pool gives the same bits as
attention over `rounded` keys and values.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hipfire_kernels.packed import Q8_GROUP, quantize


class Q8Pool(NamedTuple):
    """The last axis is (key, value), so a kernel fetches both as one word.

    A key's codes lie group after group. A value's lie with the groups interleaved, because a GPU thread
    multiplies every eighth column of the values, and then needs only one scale for each token.
    """

    codes: Tensor  # int8 [pages, heads, dim, 2]
    scales: Tensor  # float16 [pages, heads, dim / 32, 2]

    @classmethod
    def empty(cls, pages: int, heads: int, dim: int, device: torch.device) -> "Q8Pool":
        codes = torch.empty(pages, heads, dim, 2, dtype=torch.int8, device=device)
        return cls(codes, codes.new_empty(pages, heads, dim // Q8_GROUP, 2, dtype=torch.float16))

    def write(self, k: Tensor, v: Tensor, pages: Tensor) -> None:
        key, value = (quantize(x, "q8", x.dtype) for x in (k, v))
        interleaved = value.codes.unflatten(-1, (-1, Q8_GROUP)).mT.flatten(-2)
        self.codes[pages] = torch.stack([key.codes, interleaved], -1)
        self.scales[pages] = torch.stack([key.scales, value.scales], -1)

    def read(self, pages: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        (key, value), (key_scales, value_scales) = self.codes[pages].unbind(-1), self.scales[pages].unbind(-1)
        value = value.unflatten(-1, (Q8_GROUP, -1)).mT.flatten(-2)
        return _unpack(key, key_scales, dtype), _unpack(value, value_scales, dtype)


def rounded(x: Tensor) -> Tensor:
    """What a pool gives back for x."""
    packed = quantize(x, "q8", x.dtype)
    return _unpack(packed.codes, packed.scales, x.dtype)


def _unpack(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.to(dtype).unflatten(-1, (-1, Q8_GROUP)).mul_(scales.to(dtype)[..., None]).flatten(-2)
