"""Experts in MXFP4, as gpt-oss publishes them. They stay in 4 bits, with the values that the file has."""

from typing import Any

import torch
from torch import Tensor

from art_hipfire.models.formats.source import ModelError
from hipfire_kernels.mxfp4 import BLOCK, EXPONENT_BIAS, MAX_EXPONENT

# After a weight's name, these name its codes and its scales.
BLOCKS_SUFFIX = "_blocks"
SCALES_SUFFIX = "_scales"


def is_stated(raw_config: dict[str, Any]) -> bool:
    """Whether config.json says that the checkpoint is in MXFP4."""
    stated = raw_config.get("quantization_config")
    return isinstance(stated, dict) and stated.get("quant_method") == "mxfp4"


def check(name: str, shape: tuple[int, ...], blocks: Tensor, scales: Tensor) -> None:
    """Raises ModelError unless the two tensors hold the named weight [experts, outputs, inputs]."""
    *rows, inputs = shape
    if inputs % BLOCK:
        raise ModelError(f"{name} is in MXFP4, but its {inputs} inputs are no multiple of {BLOCK}")
    grid = [*rows, inputs // BLOCK]
    for suffix, tensor, wanted in (
        (BLOCKS_SUFFIX, blocks, [*grid, BLOCK // 2]),
        (SCALES_SUFFIX, scales, grid),
    ):
        if tensor.dtype != torch.uint8:
            raise ModelError(f"{name}{suffix} has the unsupported type {tensor.dtype}")
        if list(tensor.shape) != wanted:
            raise ModelError(
                f"{name}{suffix} has shape {list(tensor.shape)}, but config.json implies {wanted}"
            )
    if scales.max() > MAX_EXPONENT:
        limit = MAX_EXPONENT - EXPONENT_BIAS
        raise ModelError(f"{name}{SCALES_SUFFIX} has a scale that is above 2^{limit} or is not a number")
