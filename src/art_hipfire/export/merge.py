"""Merging an adapter into its base model's weights, one shard at a time and on the CPU."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats import fp8
from art_hipfire.models.formats.checkpoint import plain_name
from art_hipfire.models.formats.peft_files import PeftAdapter
from art_hipfire.models.formats.source import SHARD_INDEX_FILE, ModelError, read_json, shard_names

_HEAD_ROWS = 8192  # Rounding takes several float32 copies, which for a whole LM head would be many gigabytes.


def write_merged(source: Path, adapter: PeftAdapter, folder: Path, dtype: torch.dtype | None) -> None:
    """Writes the weights of the model in `source`, with the adapter added, into `folder`.

    The shards and names stay the base's, so whatever loads the base loads the result.
    Without `dtype`, each tensor also keeps its type. A tied LM head that has an adapter becomes a weight of
    its own, beside the embeddings. Weights in FP8 become `dtype`, or bfloat16, and lose their scales.
    Experts in MXFP4 take no adapter, and are copied as they are.
    """
    raw_config = read_json(source / "config.json")
    config = DecoderConfig.parse(raw_config)
    head = config.tensor_name("head") + ".weight"
    embedding = config.tensor_name("embedding") + ".weight"
    unties = config.tied and head.replace(".weight", ".lora_A.weight") in adapter.tensors
    moved: dict[str, str] = {}  # new entries of the shard index
    unmerged = dict(adapter.tensors)
    total_bytes = 0
    shards = sorted(Path(name).name for name in shard_names(source))
    scales: dict[str, Tensor] = {}  # A weight's scales may be in another shard than the weight.
    for shard in shards if config.fp8_block else ():
        scales |= _read_shard(source / shard, fp8.SCALE_SUFFIX)
    for shard in shards:
        tensors = {key: x for key, x in _read_shard(source / shard).items() if key not in scales}
        if unties:
            tensors.pop(head, None)  # a second copy of the embeddings, which may be in any shard
            for key in [key for key in tensors if plain_name(key) == embedding]:
                tensors[head] = tensors[key]
                moved[head] = shard
        for key, stored in tensors.items():
            check_cancelled()
            weight = stored
            if config.fp8_block and stored.dtype == fp8.FP8_DTYPE:
                exact = fp8.dequantize(key, stored, scales.get(key + fp8.SCALE_SUFFIX), config.fp8_block)
                weight = exact.to(dtype or torch.bfloat16)
            module = plain_name(key).removesuffix(".weight")
            stored_as = _stored_dtype(weight, dtype)
            if f"{module}.lora_A.weight" in unmerged:
                rows = _HEAD_ROWS if key == head else len(weight)
                tensors[key] = _merged(
                    module, weight, unmerged, adapter.alpha / adapter.rank, stored_as, rows
                )
            else:
                tensors[key] = weight.to(stored_as)
            total_bytes += tensors[key].nbytes
        save_file(tensors, folder / shard, {"format": "pt"})
    if unmerged:
        raise ModelError(f"{source} has no weight for the adapter's {min(unmerged)}")
    if (source / SHARD_INDEX_FILE).exists():
        index = read_json(source / SHARD_INDEX_FILE)
        index["metadata"] = (index.get("metadata") or {}) | {"total_size": total_bytes}
        index["weight_map"] = {key: x for key, x in index["weight_map"].items() if key not in scales} | moved
        write_json(folder / SHARD_INDEX_FILE, index)
    if unties:
        for part in (raw_config, raw_config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
    if config.fp8_block:
        fp8.drop_quantization_config(raw_config)
    if unties or config.fp8_block:
        write_json(folder / "config.json", raw_config)


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Writes a JSON file as transformers lays one out."""
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds each float32 value up or down to `dtype`, with the odds that make the result unbiased.

    Most entries of a LoRA update are smaller than half the gap between two bfloat16 numbers, so rounding
    to the nearest would give back the base weight and lose them. A value that `dtype` holds is unchanged.
    """
    nearest = values.to(dtype)
    if dtype.itemsize >= values.dtype.itemsize:
        return nearest
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error.sign().to(dtype)))
    chance_of_other = error / (other.float() - nearest.float())
    draws = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed))
    return torch.where(draws < chance_of_other, other, nearest)


def _read_shard(path: Path, suffix: str = "") -> dict[str, Tensor]:
    """The shard's tensors whose names end with `suffix`."""
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: file.get_tensor(key) for key in keys if key.endswith(suffix)}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read the weights in {path}: {error}") from error


def _merged(
    module: str, weight: Tensor, factors: dict[str, Tensor], scale: float, dtype: torch.dtype, rows: int
) -> Tensor:
    """The module's weight plus its update, computed `rows` at a time. Its two factors leave `factors`."""
    down = factors.pop(f"{module}.lora_A.weight")
    up = factors.pop(f"{module}.lora_B.weight", None)
    if up is None or (len(up), down.shape[-1]) != weight.shape:
        raise ModelError(f"the adapter does not fit the base model's {module}")
    merged = torch.empty_like(weight, dtype=dtype)
    for start in range(0, len(weight), rows):
        part = slice(start, start + rows)
        exact = torch.addmm(weight[part].float(), up[part].float(), down.float(), alpha=scale)
        merged[part] = round_stochastically(exact, dtype, seed=zlib.crc32(module.encode()) + start)
    return merged


def _stored_dtype(weight: Tensor, requested: torch.dtype | None) -> torch.dtype:
    """Vectors are never narrowed: models keep the sensitive ones, such as DeltaNet's decays, in float32."""
    if requested is None or not weight.is_floating_point():
        return weight.dtype
    if weight.dim() == 1 and weight.dtype.itemsize > requested.itemsize:
        return weight.dtype
    return requested
