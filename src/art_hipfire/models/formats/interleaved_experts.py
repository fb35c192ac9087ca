"""gpt-oss's layout of experts, which becomes the decoder's as it is read.

The decoder has matrices [experts, outputs, inputs], with all gate outputs before all up outputs. Here gate
and up outputs alternate, and a matrix is [experts, inputs, outputs] unless it is in MXFP4.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from art_hipfire.models.formats import mxfp4
from art_hipfire.models.formats.checkpoint import TensorReader
from hipfire_kernels.mxfp4 import Mxfp4Weight


def read(
    checkpoint: TensorReader, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor | Mxfp4Weight:
    """A matrix or bias of a layer's experts. MXFP4 is read onto `device`, for activations of `dtype`."""
    if name + mxfp4.BLOCKS_SUFFIX in checkpoint.keys:
        blocks = cast(Tensor, checkpoint.get_raw(name + mxfp4.BLOCKS_SUFFIX))
        scales = cast(Tensor, checkpoint.get_raw(name + mxfp4.SCALES_SUFFIX))
        mxfp4.check(name, shape, blocks, scales)
        packed = Mxfp4Weight.pack(blocks, scales, dtype, device)
        return replace(
            packed, codes=_gates_first(name, packed.codes, 2), scales=_gates_first(name, packed.scales, 2)
        )
    experts, *sides = shape
    stored = cast(Tensor, checkpoint.get(name, (experts, *reversed(sides))))
    return _gates_first(name, stored.transpose(1, -1), 1).contiguous()


def _gates_first(name: str, tensor: Tensor, axis: int) -> Tensor:
    """Moves the even outputs, which lie along `axis`, before the odd ones, if the tensor has gates."""
    if ".gate_up_proj" not in name:
        return tensor
    return torch.cat(tensor.unflatten(axis, (-1, 2)).unbind(axis + 1), axis)
