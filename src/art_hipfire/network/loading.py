"""Reading a checkpoint into a Network, a tensor at a time."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from art_hipfire.network.config import Config
from art_hipfire.network.decoder import Network
from art_hipfire.network.source import ModelError, read_json, resolve

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}
_UNUSED = ("model.visual.", "visual.", "mtp.")


def pick_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise ModelError(f"unsupported device {name!r}: use 'cpu', 'cuda' or 'cuda:N'")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"device {name!r} is not there: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name in (None, "auto"):
        # Without the instructions, a CPU emulates bfloat16 at a fraction of float32's speed.
        native = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if native else torch.float32
    if (dtype := _DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise ModelError(f"unsupported dtype {name!r}: use 'bfloat16' or 'float32'")
    return dtype


def load_network(
    model: str, *, device: str | None = None, dtype: str | None = None, kv: str | None = None
) -> Network:
    """Every tensor of the text model binds, or this raises ModelError."""
    where = pick_device(device)
    default = pick_dtype(dtype, where)
    # The config first, so that an unsupported model fails before its weights are downloaded.
    config = Config.parse(read_json(resolve(model, weights=False) / "config.json")).with_kv(kv)
    _check_head_sizes(config, where)
    with ExitStack() as stack:
        left = _index(resolve(model), stack)

        def take(name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
            if name not in left and (parts := _expert_parts(name, shape)).keys() & left:
                return torch.cat([take(part, size, dtype) for part, size in parts.items()]).view(shape)
            if name not in left:
                raise ModelError(f"{model} lacks the tensor {name}")
            file, key = left.pop(name)
            tensor = file.get_tensor(key)
            if tensor.shape != shape:
                raise ModelError(
                    f"{key} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
                )
            if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
                raise ModelError(f"{key} has the unsupported type {tensor.dtype}")
            # A copy, so that no weight stays mapped to a file that may change.
            return tensor.to(where, dtype or default, copy=True)

        network = Network(config, take)
        if "lm_head.weight" in left:  # some tied checkpoints store it anyway
            stored = take("lm_head.weight", (config.vocab, config.hidden), None)
            if not torch.equal(stored, network.head):
                raise ModelError(f"{model} ties its embeddings, but stores an lm_head.weight that differs")
    if left:
        raise ModelError(
            f"{model} has {len(left)} tensors that the network does not use, such as {min(left)}"
        )
    return network


def plain_name(key: str) -> str:
    """A tensor's name without the multimodal wrapper."""
    return key.replace("model.language_model.", "model.")


def _expert_parts(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes into which `save_pretrained` splits a layer's fused experts."""
    stem, _, kind = name.rpartition(".")
    if not stem.endswith(".experts"):
        return {}
    kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    count, outputs, inputs = shape
    return {f"{stem}.{i}.{x}.weight": (outputs // len(kinds), inputs) for i in range(count) for x in kinds}


def _check_head_sizes(config: Config, device: torch.device) -> None:
    sizes = [config.head_dim, *([config.delta.key_dim, config.delta.value_dim] if config.delta else [])]
    if device.type == "cuda" and any(size < 32 or size > 256 or size & (size - 1) for size in sizes):
        raise ModelError(f"unsupported head sizes {sizes}: the GPU kernels need 32, 64, 128 or 256")


def _index(folder: Path, stack: ExitStack) -> dict[str, tuple[Any, str]]:
    """Name -> (open file, key in it)."""
    listing = folder / "model.safetensors.index.json"
    shards = (
        set(read_json(listing).get("weight_map", {}).values()) if listing.exists() else {"model.safetensors"}
    )
    tensors = {}
    for shard in sorted(shards):
        try:
            file = stack.enter_context(safe_open(folder / shard, "pt"))
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights in {folder / shard}: {error}") from error
        for key in file.keys():  # noqa: SIM118 - not a dict
            if not key.startswith(_UNUSED) and not key.endswith("rotary_emb.inv_freq"):
                tensors[plain_name(key)] = file, key
    return tensors
