"""Checkpoints in FP8 with block scales, as Qwen publishes them. They are converted as they are read."""

import json
from typing import Any

import torch
from torch import Tensor

from art_hipfire.models.formats.source import ModelError

Block = tuple[int, int]  # The rows and the columns that share a scale.

FP8_DTYPE = torch.float8_e4m3fn
SCALE_SUFFIX = "_scale_inv"  # After a weight's name, it names the scales by which its codes are multiplied.

_SUPPORTED = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def read_block(raw_config: dict[str, Any]) -> Block | None:
    """The block size in config.json, or None if unquantised. Raises ModelError for any other quantisation."""
    stated = next(filter(None, (part.get("quantization_config") for part in _parts(raw_config))), None)
    if stated is None:
        return None
    fields = _SUPPORTED | {"quant_method": None} | (stated if isinstance(stated, dict) else {})
    for name, supported in _SUPPORTED.items():
        if fields[name] != supported:
            raise _unsupported(name, fields[name])
    match fields.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise _unsupported("weight_block_size", other)


def drop_quantization_config(raw_config: dict[str, Any]) -> None:
    """Edits config.json's contents to describe the converted weights."""
    for part in _parts(raw_config):
        part.pop("quantization_config", None)


def dequantize(name: str, codes: Tensor, scales: Tensor | None, block: Block) -> Tensor:
    """The named weight in float32. Any leading axis counts experts, and blocks at the edges may be short."""
    if scales is None:
        raise ModelError(f"{name} is in FP8, but the checkpoint lacks {name}{SCALE_SUFFIX}")
    grid = [-(-size // step) for size, step in zip(codes.shape[-2:], block, strict=False)]
    if codes.ndim < 2 or scales.shape != (*codes.shape[:-2], *grid):
        raise ModelError(
            f"{name}{SCALE_SUFFIX} has shape {list(scales.shape)}, "
            f"which does not fit {list(codes.shape)} in blocks of {list(block)}"
        )
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise ModelError(f"{name}{SCALE_SUFFIX} has a scale that is not a finite floating-point number")
    rows, columns = block
    weight = codes.float()
    column_scales = scales.float()[..., torch.arange(codes.shape[-1]) // columns]
    for band, band_scales in zip(weight.split(rows, -2), column_scales.split(1, -2), strict=True):
        band.mul_(band_scales)
    return weight


def _parts(raw_config: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (raw_config, raw_config.get("text_config")) if isinstance(part, dict)]


def _unsupported(name: str, value: Any) -> ModelError:
    return ModelError(
        f"unsupported quantization_config with {name} {json.dumps(value)}: "
        "load the unquantised checkpoint, or one in FP8 with block scales"
    )
