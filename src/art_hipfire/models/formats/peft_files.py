"""PEFT's folder format for a LoRA adapter. Reading and writing it needs no base model."""

import json
import logging
import math
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from art_hipfire.models.formats.checkpoint import plain_name, wrapped_name
from art_hipfire.models.formats.source import NON_TEXT_PREFIXES, ModelError, read_json

CONFIG_FILE = "adapter_config.json"
TENSORS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

# These initialisations leave the base weights alone. PiSSA, OLoRA and others subtract the adapter's
# starting value from the base, so their adapters are wrong on the published weights.
_SAFE_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

# Any other option that is switched on may change the arithmetic, so it is refused.
_SAFE_OPTIONS = frozenset(
    {
        # `_read_config` reads these.
        *("peft_type", "r", "lora_alpha", "use_rslora", "init_lora_weights"),
        # Descriptions, and settings that matter only while PEFT trains or loads.
        *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
        *("inference_mode", "lora_dropout", "velora_config", "runtime_config", "fan_in_fan_out"),
        *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
        # Details of an initialisation, which `init_lora_weights` selects.
        *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
        # These decide which tensors exist, and every tensor is checked when it is bound.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("bias", "modules_to_save", "target_parameters", "trainable_token_indices"),
    }
)
_log = logging.getLogger("art_hipfire")


@dataclass(frozen=True)
class PeftAdapter:
    """A plain LoRA, which adds `alpha / rank * B @ A` to each of its modules' weights."""

    rank: int
    alpha: float
    tensors: dict[str, Tensor]  # "model.layers.0.mlp.up_proj.lora_A.weight", and so on

    @classmethod
    def read(cls, folder: Path, copies: Mapping[str, str] | None = None) -> "PeftAdapter":
        """The text model's part of the adapter in `folder`, less what `copied_factors` adds for `copies`."""
        rank, alpha = _read_config(folder / CONFIG_FILE)
        stored = read_tensors(folder)
        tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(NON_TEXT_PREFIXES)}
        if len(tensors) < len(stored):
            skipped = len(stored) - len(tensors)
            _log.warning("%s: %d tensors are not the text model's, and are skipped", folder, skipped)
        for name, copy in copied_factors(tensors, copies or {}).items():
            if name in tensors and tensors[name].equal(copy):
                del tensors[name]
        return cls(rank, alpha, tensors)

    @property
    def kinds(self) -> set[str]:
        """The last part of each adapted module's name, such as "q_proj"."""
        return {name.rsplit(".", 3)[1] for name in self.tensors}

    def write(
        self,
        folder: Path,
        base_model: str,
        *,
        wrapped: bool,
        target_modules: Iterable[str],
        exclude_modules: str | None = None,
        revision: str | None = None,
    ) -> None:
        """Writes a PEFT folder. `wrapped` says that the base is published inside a multimodal wrapper.

        Such a base loads as either of two classes, whose modules have different names, and
        `PeftModel.from_pretrained` translates in neither direction. Each tensor is therefore stored under
        both names, and every loader finds its own.
        """
        # PEFT matches a target against the end of a module's name, so this form suits both classes.
        targets = {plain_name(target).removeprefix("model.") for target in target_modules}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": sorted(targets),
        }
        if exclude_modules:
            config["exclude_modules"] = exclude_modules
        if revision:
            config["revision"] = revision
        tensors = {name: tensor.detach().cpu() for name, tensor in self.tensors.items()}
        if wrapped:
            # safetensors refuses two names for the same memory.
            tensors |= {wrapped_name(name): tensor.clone() for name, tensor in tensors.items()}
        write_folder(folder, config, tensors)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Each of the adapter's tensors once, by its name without PEFT's prefix or a multimodal wrapper's."""
    path = folder / TENSORS_FILE
    try:
        stored = load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    tensors: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        name = plain_name(key.removeprefix(KEY_PREFIX))
        if name in tensors and not torch.equal(tensors[name].nan_to_num(), tensor.nan_to_num()):
            raise ModelError(f"{path} holds {name} under two names, with different values")
        tensors[name] = tensor
    return tensors


def copied_factors(tensors: Mapping[str, Tensor], copies: Mapping[str, str]) -> dict[str, Tensor]:
    """Copies of the factors of the modules that `copies` maps, under the names that it maps them to.

    Where one projection gives both keys and values, SGLang and vLLM load its weight twice. SGLang and
    vLLM 0.26 adapt the second copy only if the adapter has factors for it. PEFT and vLLM 0.35 ignore those.
    """
    return {
        f"{copy}.{factor}": tensors[f"{module}.{factor}"].clone()
        for module, copy in copies.items()
        for factor in ("lora_A.weight", "lora_B.weight")
        if f"{module}.{factor}" in tensors
    }


def write_folder(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Writes an adapter's two files. PEFT's prefix is added to the names in `tensors`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    prefixed = {KEY_PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(prefixed, folder / TENSORS_FILE, {"format": "pt"})
    shutil.copymode(folder / CONFIG_FILE, folder / TENSORS_FILE)  # safetensors lets only the owner read


def _read_config(path: Path) -> tuple[int, float]:
    """The rank, and the alpha that gives the adapter's scale as `alpha / rank`."""
    config = read_json(path)
    if config.get("peft_type") != "LORA":
        raise ModelError(f"{path}: unsupported peft_type {config.get('peft_type')!r}")
    initialisation = config.get("init_lora_weights")
    if initialisation is not None and initialisation not in _SAFE_INITIALISATIONS:
        raise ModelError(
            f"{path}: init_lora_weights={initialisation!r} is not known to leave the base weights unchanged. "
            "Save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
        )
    for option, value in config.items():
        if value and option not in _SAFE_OPTIONS:
            raise ModelError(f"{path}: unsupported option {option}, which may change what the adapter does")
    rank = config.get("r", 8)
    alpha = config.get("lora_alpha", 8)
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise ModelError(f"{path}: the rank {rank!r} and the alpha {alpha!r} must be positive numbers")
    return rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha
