"""Writing hipfire's model file, a tensor at a time."""

import os
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats import fp8, quantized_blocks
from art_hipfire.models.formats.checkpoint import TensorReader
from art_hipfire.models.formats.model_file import ModelFileContents, TensorEntry, TensorType
from art_hipfire.models.formats.source import ModelError, is_mtp_tensor, model_file, read_json, resolve
from art_hipfire.models.loading import (
    hipfire_id,
    load_mtp_head,
    pick_device,
    read_config,
    with_stored_head,
)
from art_hipfire.models.quantizing_loader import is_routed_experts, quantize_weight
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runs.files import staged
from hipfire_kernels.packed import QuantizedWeight

Shapes = dict[str, tuple[int, ...]]


def write_model_file(model: str, target: Path, device: str | None = None) -> list[TensorEntry]:
    """Writes exactly the weights that `weights="mq4"` loads, and returns the file's index.

    The file appears whole or not at all.
    """
    if model_file(model):
        raise ModelError(f"{model} names a file, and only a Hub name or a folder can be quantised")
    if os.path.lexists(target):
        raise FileExistsError(f"{target} already exists")
    torch_device = pick_device(device)
    config = read_config(model)
    architecture = hipfire_id(config)
    metadata = _metadata(model)
    with ExitStack() as files, staged(target) as stage, stage.open("wb") as out:
        checkpoint = TensorReader(model, files, torch.float32, torch_device, config.fp8_block)
        head = TensorReader(model, files, torch.float32, torch_device, config.fp8_block, is_mtp_tensor)
        shapes = _tensor_shapes(model, with_stored_head(config, checkpoint, model))
        wrapped = any(key != name for name, key in checkpoint.keys.items())
        stored_shapes = {name: _stored_shapes(name, shape, wrapped) for name, shape in shapes.items()}
        # The index needs each tensor's type and checksum, so leave room for it and write it last.
        placeholders = [
            TensorEntry(key, TensorType.F32, shape, checksum=0)
            for parts in stored_shapes.values()
            for key, shape in parts.items()
        ]
        out.seek(len(ModelFileContents(0, metadata, placeholders).encode()))
        entries = []
        for name, shape in shapes.items():
            reader = head if is_mtp_tensor(name) else checkpoint
            weight = quantize_weight(name, reader.get(name, shape), torch.float32, torch_device)
            for expert, key in enumerate(stored_shapes[name]):
                entries.append(_write_tensor(out, key, weight[expert] if is_routed_experts(name) else weight))
        checkpoint.check_all_read()
        out.seek(0)
        out.write(ModelFileContents(architecture, metadata, entries).encode())
    return entries


def _write_tensor(out: BinaryIO, key: str, weight: Tensor | QuantizedWeight) -> TensorEntry:
    checksum = 0
    for data in quantized_blocks.encode(weight):
        out.write(data)
        checksum = zlib.crc32(data, checksum)
    return TensorEntry(key, quantized_blocks.type_of(weight), tuple(weight.shape), checksum=checksum)


def _tensor_shapes(model: str, config: DecoderConfig) -> Shapes:
    """Every tensor that the decoder loads, in the order in which it does, and then those of its MTP head."""
    shapes = {}

    def record(name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        shapes[name] = shape
        return torch.empty(shape, device="meta")

    def check_and_record(
        reader: TensorReader, name: str, shape: tuple[int, ...], dtype: torch.dtype | None
    ) -> Tensor:
        reader.get(name, shape)
        return record(name, shape, dtype)

    has_head = load_mtp_head(model, Network(config, record), check_and_record) is not None
    return {name: shape for name, shape in shapes.items() if has_head or not is_mtp_tensor(name)}


def _stored_shapes(name: str, shape: tuple[int, ...], wrapped: bool) -> Shapes:
    """A tensor's name and shape in the file. hipfire stores each expert as a tensor of its own."""
    key = name.replace("model.", "model.language_model.", 1) if wrapped else name
    if not is_routed_experts(name):
        return {key: shape}
    return {key.replace(".experts.", f".experts.{i}.") + ".weight": shape[1:] for i in range(shape[0])}


def _metadata(model: str) -> dict[str, Any]:
    """The model's configs and tokenizer, as the file stores them."""
    folder = resolve(model, weights=False)
    tokenizer = load_tokenizer(model)
    paths = [folder / f"{name}.json" for name in ("config", "generation_config", "tokenizer_config")]
    configs = {path.stem: read_json(path) for path in paths if path.exists()}
    fp8.drop_quantization_config(configs["config"])
    # A folder may keep the special tokens and the template in separate files, which the model file lacks.
    tokenizer_config = configs.get("tokenizer_config", {}) | tokenizer.special_tokens_map
    if tokenizer.chat_template:
        tokenizer_config["chat_template"] = tokenizer.chat_template
    tokenizer_json = (folder / "tokenizer.json").read_text(encoding="utf-8")
    return configs | {"tokenizer": tokenizer_json, "tokenizer_config": tokenizer_config}
