"""How a layer gets its weights, and the modules that apply one weight each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.specs import (
    NormSpec,
)
from hipfire_kernels import ops
from hipfire_kernels.layout import PackedLora
from hipfire_kernels.packed import QuantizedWeight, Weight, concatenate

TensorLoader = Callable[[str, tuple[int, ...], torch.dtype | None], Any]
"""Returns the tensor of this name and shape, on the device. A dtype of None means the network's.

A matrix may come as a `QuantizedWeight`, and those of experts as an `Mxfp4Weight` too.
"""

Loras = Mapping["Projection | LmHead", PackedLora]


@dataclass(frozen=True)
class WeightSource:
    """Fetches weights by their roles, for one layer or for the parts outside the layers."""

    config: DecoderConfig
    load: TensorLoader
    layer: int | None = None

    def name(self, role: str) -> str:
        """The checkpoint's name for the module or parameter that has this role."""
        return self.config.tensor_name(role, self.layer)

    def get(self, role: str, *shape: int, suffix: str = ".weight", dtype: torch.dtype | None = None) -> Any:
        """The role's tensor. Pass an empty `suffix` if the role names a parameter and not a module."""
        return self.load(self.name(role) + suffix, shape, dtype)


class Projection:
    """Linear maps of one input, stacked so that they cost one matrix product."""

    def __init__(self, source: WeightSource, inputs: int, parts: dict[str, int], bias: bool = False) -> None:
        """`parts` has the role and the output size of each linear map."""
        self.names = tuple(source.name(role) for role in parts)
        self.sizes = tuple(parts.values())
        self.weight = concatenate([source.get(role, size, inputs) for role, size in parts.items()])
        self.bias: Tensor | None = None
        if bias:
            self.bias = torch.cat([source.get(role, size, suffix=".bias") for role, size in parts.items()])

    def __call__(self, x: Tensor, loras: Loras, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, loras.get(self), residual)


class LmHead:
    """The map from final hidden states to logits. An adapter on a tied head leaves the embeddings alone."""

    def __init__(self, name: str, weight: Tensor | QuantizedWeight) -> None:
        self.names = (name,)
        self.sizes = (len(weight),)
        self.weight = weight


class RmsNorm:
    """An RMSNorm over the last axis, with its weight in float32."""

    def __init__(self, spec: NormSpec, source: WeightSource, role: str, size: int) -> None:
        self.weight = source.get(role, size, dtype=torch.float32) + spec.weight_offset
        self.eps = spec.eps

    def __call__(self, x: Tensor, gate: Tensor | None = None, next_weight: Weight | None = None) -> Tensor:
        """`next_weight` will multiply the result. If it is MQ4, the kernel can rotate the result for it."""
        return ops.rms_norm(x, self.weight, self.eps, gate, next_weight)

    def add(self, x: Tensor, residual: Tensor, factor: Tensor | None = None) -> Tensor:
        """Computes (self(x) + residual) * factor in one kernel."""
        return ops.rms_norm_add(x, self.weight, self.eps, residual, factor)


def scaled_embedding(table: Tensor | QuantizedWeight, tokens: Tensor, scale: float) -> Tensor:
    """The tokens' rows times `scale`, which is first rounded to their dtype, as it is in transformers."""
    rows = ops.embed(table, tokens)
    return rows if scale == 1 else rows.mul_(torch.tensor(scale, dtype=rows.dtype, device="cpu").item())
