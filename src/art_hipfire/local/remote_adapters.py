"""Loading adapters into vLLM or SGLang. Each service gets a private copy, in the layout that it applies."""

import asyncio
import os
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.checkpoint import wrapped_name
from art_hipfire.models.formats.peft_files import (
    CONFIG_FILE,
    TENSORS_FILE,
    copied_factors,
    read_tensors,
    write_folder,
)
from art_hipfire.models.formats.source import ModelError, read_json, text_files
from art_hipfire.models.specs import AttentionSpec, DeltaNetSpec
from hipfire_adapters.samplers import HttpSampler, SglangSampler
from hipfire_adapters.sampling import SampleRequest, SamplingParams

_NOT_ON_SGLANG = ("in_proj_a", "in_proj_b")
_HEAD_A, _HEAD_B = "lm_head.lora_A.weight", "lm_head.lora_B.weight"
_PROBE_TOKENS = (101, 102)


class RemoteAdapters:
    """The adapters that this process has loaded into one service.

    A service may read an adapter's folder again at any time, and vLLM's engine dies if the folder has gone.
    Checkpoints are deleted during training, so the service reads a copy that lasts until `unload`.
    The copy lies beside the original, where the service can reach it, and its name begins with `prefix`.
    """

    def __init__(self, remote: HttpSampler, base_model: str, prefix: str) -> None:
        self._remote = remote
        self._prefix = prefix
        self._copies: dict[str, Path] = {}
        with text_files(base_model) as folder:
            raw_config = read_json(folder / "config.json")
        self._wrapped = "text_config" in raw_config
        config = _config_if_known(raw_config)
        self._keys_as_values = config.keys_as_values() if config else {}
        self._sglang_config = config if isinstance(remote, SglangSampler) else None
        self._applies_head = False  # whether the service has been seen to apply an adapter on the LM head

    def adaptable(self, modules: Iterable[str]) -> list[str]:
        """Those of the named modules that the service can apply an adapter to."""
        refused = _NOT_ON_SGLANG if self._sglang_config else ()
        if self._sglang_config and self._sglang_config.tied:
            # Some releases of SGLang accept an adapter on a tied head, and silently leave it out.
            refused += (self._sglang_config.tensor_name("head"),)
        return [module for module in modules if not module.endswith(refused)]

    def check_adaptable(self, modules: Iterable[str]) -> None:
        """Raises ModelError if the service cannot apply an adapter to one of the named modules."""
        kinds = {module.rpartition(".")[2] for module in modules}
        if refused := sorted(kinds.difference(self.adaptable(kinds))):
            raise ModelError(
                f"{self._remote.service} cannot apply an adapter to {' or '.join(refused)}. Train without "
                "that in target_modules, or serve the model that `art-hipfire export --merged` writes."
            )

    async def load(self, name: str, folder: Path) -> None:
        """Makes the PEFT adapter in `folder` the service's model `name`."""
        folder = folder.absolute()
        sglang = self._sglang_config
        needs_new_names = (
            self._wrapped
            or self._keys_as_values
            or (sglang and (sglang.delta_net_layers or sglang.shared_kv_layers))
        )
        if not needs_new_names and not (folder.is_dir() and os.access(folder.parent, os.W_OK)):
            # The folder is on the service's machine alone, or is read-only and so safe from deletion.
            if (folder / TENSORS_FILE).is_file() or (sglang and folder.is_dir()):
                await self._read_checked(folder)
            await self._remote.load_adapter(name, folder)
            return
        await self._load_copy(name, folder, await self._read_checked(folder))

    async def unload(self, name: str) -> None:
        """Removes the service's model `name`, and deletes the copy that the service read."""
        try:
            await self._remote.unload_adapter(name)
        finally:
            if name in self._copies:
                shutil.rmtree(self._copies.pop(name), ignore_errors=True)

    async def _read_checked(self, folder: Path) -> dict[str, Tensor]:
        """The adapter's tensors. Raises ModelError if the service would leave some of them out."""
        tensors = await asyncio.to_thread(read_tensors, folder)
        self.check_adaptable(_modules(tensors))
        if {_HEAD_A, _HEAD_B} <= tensors.keys() and not self._applies_head:
            await self._probe_head(folder, tensors)
            self._applies_head = True
        return tensors

    async def _probe_head(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """A service may accept an adapter on the LM head and ignore it, and no route says so.

        So this loads one that makes one of two tokens win, whichever sign the hidden state's sum has.
        """
        down = tensors[_HEAD_A].new_zeros(tensors[_HEAD_A].shape)
        up = tensors[_HEAD_B].new_zeros(tensors[_HEAD_B].shape)
        down[0] = down.shape[1] ** -0.5
        up[_PROBE_TOKENS, 0] = up.new_tensor([1024, -1024])
        name = f"probe-{secrets.token_hex(8)}"
        await self._load_copy(name, folder, tensors | {_HEAD_A: down, _HEAD_B: up})
        try:
            request = SampleRequest(name, (100,), SamplingParams(8, temperature=0))
            sampled = [token async for chunk in self._remote.sample(request) for token in chunk.ids]
        finally:
            await self.unload(name)
        if set(_PROBE_TOKENS).isdisjoint(sampled):
            raise ModelError(
                f"this {self._remote.service} ignores an adapter on lm_head, which {folder} has. vLLM "
                "applies it if started with --enable-lora-embedding-modules. Or serve the model that "
                "`art-hipfire export --merged` writes."
            )

    async def _load_copy(self, name: str, folder: Path, tensors: dict[str, Tensor]) -> None:
        copy = folder.parent / f"{self._prefix}{secrets.token_hex(8)}"
        try:
            await asyncio.to_thread(self._write_copy, folder, tensors, copy)
            await self._remote.load_adapter(name, copy)
        except BaseException:
            shutil.rmtree(copy, ignore_errors=True)
            raise
        self._copies[name] = copy

    def _write_copy(self, folder: Path, tensors: dict[str, Tensor], copy: Path) -> None:
        config = read_json(folder / CONFIG_FILE)
        tensors = copied_factors(tensors, self._keys_as_values) | tensors
        if self._sglang_config:
            tensors = sglang_layout(tensors, self._sglang_config)
            config["target_modules"] = sglang_targets(tensors)
        if self._wrapped:
            # Some versions of vLLM accept the text model's own names, and silently apply none of them.
            tensors = {wrapped_name(name): tensor for name, tensor in tensors.items()}
        try:
            write_folder(copy, config, tensors)
        except OSError as error:
            raise ModelError(f"cannot write {self._remote.service}'s copy of {folder}: {error}") from error


def sglang_layout(tensors: dict[str, Tensor], config: DecoderConfig) -> dict[str, Tensor]:
    """The same update under the names that SGLang stacks into its fused projections.

    SGLang needs every part of a fused projection, so a part that has no adapter gets zeros. It also takes
    DeltaNet's `in_proj_qkv` as three modules, which share A and each have their own rows of B.
    """
    tensors = dict(tensors)
    for number, layer in enumerate(config.layers):
        mixer = layer.mixer
        if isinstance(mixer, AttentionSpec):  # SGLang gives every layer key and value projections.
            mixer = replace(mixer, kv_source=None, key_as_value=False)
        for part in filter(None, (mixer, layer.dense_mlp)):
            fused = part.input_projections
            _fill_with_zeros(
                tensors, {config.tensor_name(role, number): rows for role, rows in fused.items()}
            )
        if isinstance(layer.mixer, DeltaNetSpec):
            _split_qkv(tensors, config.tensor_name("delta_qkv", number), layer.mixer)
    return tensors


def sglang_targets(tensors: dict[str, Tensor]) -> list[str]:
    """`target_modules` for tensors in SGLang's layout. It knows DeltaNet's parts only by their fused name."""
    kinds = {module.rpartition(".")[2] for module in _modules(tensors)}
    return sorted({"in_proj_qkvz" if kind.startswith("in_proj_") else kind for kind in kinds})


def _fill_with_zeros(tensors: dict[str, Tensor], output_sizes: dict[str, int]) -> None:
    """If any of these modules has an adapter, gives the others one that changes nothing."""
    adapted = [module for module in output_sizes if f"{module}.lora_A.weight" in tensors]
    if not adapted:
        return
    down = tensors[f"{adapted[0]}.lora_A.weight"]
    for module, rows in output_sizes.items():
        if not module.endswith(_NOT_ON_SGLANG):
            tensors.setdefault(f"{module}.lora_A.weight", down.new_zeros(down.shape))
            tensors.setdefault(f"{module}.lora_B.weight", down.new_zeros(rows, len(down)))


def _split_qkv(tensors: dict[str, Tensor], module: str, spec: DeltaNetSpec) -> None:
    """Replaces the adapter of `in_proj_qkv`, if any, by those of `in_proj_q`, `in_proj_k` and `in_proj_v`."""
    if f"{module}.lora_A.weight" not in tensors:
        return
    down = tensors.pop(f"{module}.lora_A.weight")
    up = tensors.pop(f"{module}.lora_B.weight")
    key_rows = spec.key_heads * spec.key_dim
    for letter, rows in zip("qkv", up.tensor_split([key_rows, 2 * key_rows]), strict=True):
        part = module.removesuffix("qkv") + letter
        tensors[f"{part}.lora_A.weight"] = down.clone()
        tensors[f"{part}.lora_B.weight"] = rows.clone()


def _modules(tensors: dict[str, Tensor]) -> list[str]:
    return [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]


def _config_if_known(raw_config: dict[str, Any]) -> DecoderConfig | None:
    """`serve` may front any model that the service runs. An unknown model's adapter keeps its layout."""
    try:
        # The dimensions are the same whether or not the service's weights are quantised.
        return DecoderConfig.parse(raw_config | {"quantization_config": None})
    except ModelError:
        return None
