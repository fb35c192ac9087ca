"""A network that has every weight's shape and format but no values, so that it can be sized unloaded."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats.checkpoint import plain_name
from art_hipfire.models.formats.model_file import TensorType
from art_hipfire.models.formats.source import (
    ModelError,
    is_decoder_tensor,
    is_mtp_tensor,
    model_file,
    read_model_file,
)
from art_hipfire.models.loading import has_mtp_head
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.models.mtp import MtpHead
from art_hipfire.models.quantizing_loader import for_kernels, is_routed_experts, quantize_weight, wants_mq4
from hipfire_kernels.mxfp4 import Mxfp4Weight
from hipfire_kernels.packed import ExpertWeight, QuantizedWeight, quantize

_CPU = torch.device("cpu")
_PACKED_KINDS = {TensorType.Q8: "q8", TensorType.MQ4: "mq4", TensorType.MQ4_F32: "mq4"}


class Outline(Network):
    """What `load_network` would return, for the memory formulas of the engine and the trainer. It cannot run.

    Attributes:
        parameters: The number of values in the decoder's tensors.
        weight_bytes: The size of the matrices, with those of the MTP head if `mtp` asks for it.
        adapter_bytes: The size of a LoRA of the default shape.
    """

    def __init__(
        self,
        model: str,
        config: DecoderConfig,
        device: torch.device,
        dtype: torch.dtype,
        weights: str | None,
        *,
        mtp: bool = False,
    ) -> None:
        path = model_file(model)
        stored_types = _stored_types(path, is_decoder_tensor) if path else {}
        quantizing = wants_mq4(weights) and not path
        self.parameters = 0

        def load(name: str, shape: tuple[int, ...], fixed: torch.dtype | None) -> ExpertWeight:
            self.parameters += math.prod(shape)
            if config.mxfp4_experts and len(shape) == 3:
                return Mxfp4Weight.empty(shape, dtype, torch.device("meta"))
            # Formats apply row by row, so the loader's treatment of one row gives the format of the whole.
            zeros = torch.zeros(*[1] * (len(shape) - 1), shape[-1])
            if quantizing:
                row = quantize_weight(name, zeros, dtype, _CPU)
            else:
                row = _as_stored(zeros, stored_types.get(_group(name), set()), dtype)
            return _repeat_on_meta(for_kernels(name, row, fixed or dtype, _CPU), shape[:-1])

        if config.tensor_name("head") + ".weight" in stored_types:
            config = replace(config, tied=False)
        super().__init__(config, load)
        self.weight_bytes = self._decoder_bytes = super()._weight_bytes()
        self.adapter_bytes = sum(x.nbytes for x in Lora.create(self, LoraSpec(), seed=0).tensors.values())
        # The formulas find the device, and with it the kernels' layouts, in these two attributes.
        self.device = device
        try:
            mtp = mtp and has_mtp_head(model, config)
        except ModelError:  # The weights are not here yet, or loading will report what is wrong with them.
            mtp = False
        if mtp:
            parameters = self.parameters
            stored_types |= _stored_types(path, is_mtp_tensor) if path else {}
            self.mtp = MtpHead(self, load)
            self.weight_bytes += self.mtp.weight_bytes
            self.parameters = parameters
        self.embedding = torch.empty(0, dtype=dtype, device=device)

    def free_bytes(self) -> int:
        """What would be left on the GPU with the weights loaded."""
        return super().free_bytes() - self.weight_bytes

    def _weight_bytes(self) -> int:
        return self._decoder_bytes


def _repeat_on_meta(row: Tensor | QuantizedWeight, rows: tuple[int, ...]) -> Tensor | QuantizedWeight:
    def repeat(tensor: Tensor) -> Tensor:
        return torch.empty(*rows, tensor.shape[-1], dtype=tensor.dtype, device="meta")

    if isinstance(row, Tensor):
        return repeat(row)
    return replace(row, codes=repeat(row.codes), scales=repeat(row.scales))


def _stored_types(path: Path, wanted: Callable[[str], bool]) -> dict[str, set[TensorType]]:
    """The types in a model file's index, by `_group`."""
    types = defaultdict(set)
    for entry in read_model_file(path, wanted).entries:
        types[_group(plain_name(entry.name))].add(entry.type)
    return types


def _group(name: str) -> str:
    """The decoder's name for the tensor that a stored one is part of. A file has each expert by itself."""
    if not is_routed_experts(name):
        return name
    return ".".join(part for part in name.removesuffix(".weight").rsplit(".", 2) if not part.isdigit())


def _as_stored(row: Tensor, types: set[TensorType], dtype: torch.dtype) -> Tensor | QuantizedWeight:
    """A row as a model file gives it: packed if all parts have one packed type, whose blocks fill the row."""
    if len(types) != 1 or row.ndim < 2:
        return row
    (stored,) = types
    if stored not in _PACKED_KINDS or row.shape[-1] % stored.block[0]:
        return row
    return quantize(row, _PACKED_KINDS[stored], dtype)
