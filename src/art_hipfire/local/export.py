"""Merging an adapter into its base model's files, one shard at a time and on the CPU."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from art_hipfire.network.checkpoint import plain_name
from art_hipfire.network.loading import pick_dtype
from art_hipfire.network.source import ModelError, model_file, read_json, resolve
from art_hipfire.runs.files import staged

_INDEX = "model.safetensors.index.json"
_KEPT = (".json", ".jinja", ".txt", ".model")


def export_merged(base_model: str, adapter: Path, target: Path, dtype: str | None) -> None:
    """Keeps the base's layout, so whatever loads the base loads the result."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise FileExistsError(f"{target} already exists and is not an empty folder")
    if model_file(base_model):
        raise ModelError(f"cannot merge into the packed weights of {base_model}: serve it with the adapter")
    source, cast = resolve(base_model), pick_dtype(dtype, torch.device("cpu")) if dtype else None
    config = read_json(adapter / "adapter_config.json")
    stored = load_file(adapter / "adapter_model.safetensors")
    factors = {plain_name(key.removeprefix("base_model.model.")): tensor for key, tensor in stored.items()}
    indexed = (source / _INDEX).exists()
    shards = set(read_json(source / _INDEX)["weight_map"].values()) if indexed else {"model.safetensors"}
    with staged(target) as stage:
        stage.mkdir()
        for file in source.iterdir():
            if file.is_file() and file.suffix in _KEPT:
                shutil.copyfile(file, stage / file.name)
        for shard in sorted(Path(name).name for name in shards):
            tensors = {
                key: _merged(key, weight, factors, config["lora_alpha"] / config["r"], cast)
                for key, weight in load_file(source / shard).items()
            }
            save_file(tensors, stage / shard, {"format": "pt"})
        if factors:
            raise ModelError(f"{base_model} has no weight for the adapter's {min(factors)}")
        if cast:
            _declare(stage / "config.json", str(cast).removeprefix("torch."))


def _merged(
    key: str, weight: Tensor, factors: dict[str, Tensor], scale: float, cast: torch.dtype | None
) -> Tensor:
    """Takes the factors that it uses out of `factors`."""
    module = plain_name(key).removesuffix(".weight")
    dtype = cast if cast and weight.is_floating_point() else weight.dtype
    if f"{module}.lora_A.weight" in factors:
        down, up = (factors.pop(f"{module}.lora_{side}.weight") for side in "AB")
        weight = torch.addmm(weight.float(), up, down, alpha=scale)
    return weight.to(dtype)


def _declare(path: Path, dtype: str) -> None:
    config = read_json(path)
    for part in (config, config.get("text_config") or {}):
        part.pop("torch_dtype", None)
        part["dtype"] = dtype
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
