"""A model's tensors by name, from safetensors or from hipfire's model file."""

from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from art_hipfire.models.formats import fp8
from art_hipfire.models.formats.quantized_blocks import read_tensor
from art_hipfire.models.formats.source import (
    SHARD_INDEX_FILE,
    ModelError,
    is_decoder_tensor,
    model_file,
    read_json,
    read_model_file,
    resolve,
    shard_names,
)
from hipfire_kernels.packed import QuantizedWeight

Stored = Tensor | QuantizedWeight
Readers = dict[str, Callable[[], Stored]]


def plain_name(key: str) -> str:
    """A tensor's name without the multimodal wrapper."""
    return key.replace("model.language_model.", "model.")


def wrapped_name(key: str) -> str:
    """The name of a layer's tensor inside the multimodal wrapper."""
    return key.replace("model.", "model.language_model.", 1) if key.startswith("model.layers.") else key


def tensor_names(model: str, wanted: Callable[[str], bool]) -> list[str]:
    """The `wanted` names in the model's index, or else in its local weights. Downloads no weights."""
    if path := model_file(model):
        return [entry.name for entry in read_model_file(path, wanted).entries]
    folder = resolve(model, weights=False)
    if (folder / SHARD_INDEX_FILE).exists():
        return list(filter(wanted, read_json(folder / SHARD_INDEX_FILE).get("weight_map") or ()))
    with ExitStack() as files:
        return list(_safetensors(folder, files, wanted))


class TensorReader:
    """Reads a model's tensors on demand, and notes which have been read.

    `keys` maps each tensor's plain name to its name in the checkpoint.
    """

    def __init__(
        self,
        model: str,
        files: ExitStack,
        dtype: torch.dtype,
        device: torch.device,
        fp8_block: fp8.Block | None = None,
        wanted: Callable[[str], bool] = is_decoder_tensor,
    ) -> None:
        """`files` keeps the files open. Packed tensors are read onto `device`, for activations of `dtype`.

        With an `fp8_block`, tensors in FP8 are returned in float32. Those not `wanted` are ignored.
        """
        self._model = model
        self._fp8_block = fp8_block
        path = model_file(model)
        readers = (
            _model_file(path, files, dtype, device, wanted)
            if path
            else _safetensors(resolve(model), files, wanted)
        )
        # Some checkpoints store RoPE's frequencies, which follow from the config.
        self._readers = {
            key: read for key, read in readers.items() if not key.endswith("rotary_emb.inv_freq")
        }
        self.keys = {plain_name(key): key for key in self._readers}
        self._unread = set(self._readers)

    def get(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The tensor with this plain name. Raises ModelError if it is missing or has another shape."""
        if name not in self.keys:
            parts = self._expert_parts(name, shape)
            if not parts:
                raise ModelError(f"{self._model} lacks the tensor {name}")
            return _join_experts([self.get(*part) for part in parts.items()], shape)
        key = self.keys[name]
        tensor = self._read(key)
        if tensor.shape != shape:
            raise ModelError(f"{key} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if self._fp8_block and isinstance(tensor, Tensor) and tensor.dtype == fp8.FP8_DTYPE:
            scales_key = key + fp8.SCALE_SUFFIX
            scales = cast(Tensor, self._read(scales_key)) if scales_key in self._readers else None
            tensor = fp8.dequantize(key, tensor, scales, self._fp8_block)
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ModelError(f"{key} has the unsupported type {tensor.dtype}")
        sidecar = f"{name.removesuffix('.weight')}.awq_scale.weight"
        return self._with_awq(tensor, sidecar) if sidecar in self.keys else tensor

    def get_raw(self, name: str) -> Stored:
        """The tensor with this plain name, of any shape and type. Raises ModelError if it is missing."""
        if name not in self.keys:
            raise ModelError(f"{self._model} lacks the tensor {name}")
        return self._read(self.keys[name])

    def skip(self, modules: Container[str]) -> None:
        """Counts the tensors of these modules as read, if the checkpoint has any."""
        self._unread -= {key for name, key in self.keys.items() if name.rpartition(".")[0] in modules}

    def check_all_read(self) -> None:
        """Raises ModelError if a wanted tensor was never asked for."""
        if self._unread:
            raise ModelError(
                f"{self._model} has {len(self._unread)} tensors that the network does not use, "
                f"such as {min(self._unread)}"
            )

    def _read(self, key: str) -> Stored:
        self._unread.discard(key)
        return self._readers[key]()

    def _with_awq(self, weight: Stored, sidecar: str) -> Stored:
        """Applies AWQ's input scales. MQ4 keeps them apart, to scale its inputs before rotation."""
        awq = _dense(self.get(sidecar, weight.shape[-1:])).to(weight.device)
        if not (awq.isfinite() & (awq > 0)).all():
            raise ModelError(f"{sidecar} has a scale that is not a positive number")
        if isinstance(weight, QuantizedWeight) and weight.rotated:
            return replace(weight, awq=awq)
        return _dense(weight) / awq

    def _expert_parts(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The names and shapes into which hipfire or `save_pretrained` has split a layer's fused experts."""
        stem, _, kind = name.rpartition(".")
        if not stem.endswith(".experts"):
            return {}
        count, outputs, inputs = shape
        layouts: list[tuple[str, ...]] = [(kind,)]
        if kind == "gate_up_proj":
            layouts.append(("gate_proj", "up_proj"))
        for kinds in layouts:
            names = [f"{stem}.{i}.{part}.weight" for i in range(count) for part in kinds]
            if self.keys.keys() & names:
                return dict.fromkeys(names, (outputs // len(kinds), inputs))
        return {}


def _dense(weight: Stored) -> Tensor:
    return weight.dense() if isinstance(weight, QuantizedWeight) else weight.float()


def _join_experts(parts: list[Stored], shape: tuple[int, ...]) -> Stored:
    """Stacks a layer's experts. They stay packed only if each is one tensor, and all have one MQ4 type."""
    mq4 = [part for part in parts if isinstance(part, QuantizedWeight) and part.rotated]
    all_mq4 = len(mq4) == len(parts) == shape[0]
    if not all_mq4 or len({part.scales.dtype for part in mq4}) > 1:
        dense = [part.dense().cpu() if isinstance(part, QuantizedWeight) else part for part in parts]
        return torch.cat(dense).view(shape)
    codes = torch.stack([part.codes for part in mq4])
    scales = torch.stack([part.scales for part in mq4])
    if all(part.awq is None for part in mq4):
        return QuantizedWeight(codes, scales, mq4[0].dtype)
    unscaled = torch.ones(shape[-1], device=codes.device)
    awq = torch.stack([unscaled if part.awq is None else part.awq for part in mq4])
    # If the experts share their scales, the kernels can scale and rotate each token only once.
    return QuantizedWeight(codes, scales, mq4[0].dtype, awq[0] if (awq == awq[0]).all() else awq)


def _model_file(
    path: Path, files: ExitStack, dtype: torch.dtype, device: torch.device, wanted: Callable[[str], bool]
) -> Readers:
    entries = read_model_file(path, wanted).entries
    file = files.enter_context(path.open("rb"))
    return {entry.name: partial(read_tensor, file, entry, dtype, device) for entry in entries}


def _safetensors(folder: Path, files: ExitStack, wanted: Callable[[str], bool]) -> Readers:
    readers: Readers = {}
    for shard in shard_names(folder):
        try:
            file = files.enter_context(safe_open(folder / shard, "pt"))
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights in {folder / shard}: {error}") from error
        keys = file.keys()
        readers |= {key: partial(file.get_tensor, key) for key in keys if wanted(key)}
    return readers
