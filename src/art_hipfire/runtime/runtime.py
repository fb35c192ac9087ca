"""One base model on this process's device."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from art_hipfire.common.cancellation import run_in_thread
from art_hipfire.common.train_settings import LoRAConfig
from art_hipfire.engine import Engine, EngineSettings, release_cached_memory
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats.source import end_tokens, model_file, resolve, split_revision
from art_hipfire.models.loading import load_network
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runtime.base import BaseRuntime
from art_hipfire.runtime.resolver import LoraSampler
from art_hipfire.runtime.teacher_bases import TeacherBase, load_teacher_base
from art_hipfire.train.logprob_model import LogprobModel
from art_hipfire.train.optimizer import TrainState
from art_hipfire.train.samples import TurnTokens

# Instruction sets that change which float kernels torch's math libraries pick, on x86 and then on ARM.
_FLOAT_INSTRUCTIONS = (
    *("avx2", "avx512_f", "avx512_bf16", "avx512_fp16", "avx_ne_convert", "amx_bf16", "amx_fp16"),
    *("bf16", "fp16_arith", "sve", "sve2", "sve_bf16", "sme"),
)


class Runtime(BaseRuntime[Lora]):
    """One copy of a base model's weights, with the engine and the trainer that share it.

    `lora_folders` are PEFT adapters to serve, by name. `ban_unused` keeps the sampler from token ids that
    the tokenizer lacks. The other keyword arguments are the fields of `EngineSettings`.
    """

    def __init__(
        self,
        base_model: str,
        *,
        device: str | None = None,
        dtype: str | None = None,
        kv: str | None = None,
        weights: str | None = None,
        lora_folders: Mapping[str, Path] | None = None,
        ban_unused: bool = True,
        **engine_options: Any,
    ) -> None:
        settings = EngineSettings(**engine_options)
        tokenizer = load_tokenizer(base_model)
        self.base_model, _ = split_revision(base_model)  # as PEFT's config names it
        self.network = load_network(
            base_model, device=device, dtype=dtype, kv=kv, weights=weights, speculate=settings.speculate
        )
        # These are loaded before the engine, which sizes its pools from the memory that is left.
        loras = {name: Lora.load(folder, self.network) for name, folder in (lora_folders or {}).items()}
        self.setup = _describe_setup(base_model, self.network, kv, weights, ban_unused)
        config = self.network.config
        self.masks = GrammarMasks(
            tokenizer, config.vocab, config.family.suppressed_tokens, ban_unused=ban_unused
        )
        self.logprob_model = LogprobModel(self.network, self.masks)
        self._teacher_bases: dict[str, TeacherBase] = {}
        ends = end_tokens(base_model)
        self.engine = Engine(self.network, self.masks, settings)
        super().__init__(base_model, tokenizer, ends, self._sampler())
        self.resolver.fixed |= loras

    async def create(self, start: LoRAConfig | Path, seed: int) -> TrainState:
        """A new adapter, or the PEFT adapter in a folder, before its first update."""

        def create() -> TrainState:
            if isinstance(start, Path):
                return TrainState.start(Lora.load(start, self.network))
            spec = LoraSpec(start.rank, start.alpha, tuple(start.target_modules or ()) or None)
            return TrainState.start(Lora.create(self.network, spec, seed))

        return await self.engine.run(create)

    async def logprobs(
        self,
        trajectories: Sequence[Sequence[TurnTokens]],
        adapter: Lora | Path | None,
        base_model: str | None = None,
    ) -> list[Tensor]:
        """Computes on the engine's thread, which owns the device for another base model too."""
        if base_model and base_model not in self._teacher_bases and not model_file(base_model):
            await run_in_thread(lambda: resolve(base_model))  # Sampling goes on during a download.

        def compute() -> list[Tensor]:
            network, logprob_model = (
                self._teacher_base(base_model) if base_model else (self.network, self.logprob_model)
            )
            lora = Lora.load(adapter, network) if isinstance(adapter, Path) else adapter
            return logprob_model.logprobs(logprob_model.prepare(trajectories), lora)

        return await self.engine.run(compute)

    def stats(self) -> dict[str, int]:
        """The engine's counters."""
        return self.engine.stats()

    def close(self) -> None:
        """Frees the weights, the pools and the graphs, even if something still refers to this object."""
        self.resolver.close()
        self.engine.close()  # This waits for a running job, which may be using `logprob_model`.
        device = self.network.device
        self._teacher_bases.clear()
        del self.network, self.masks, self.logprob_model
        release_cached_memory(device)

    def _sampler(self) -> LoraSampler[Lora]:
        return self.engine

    def _teacher_base(self, base_model: str) -> TeacherBase:
        if base_model not in self._teacher_bases:
            kv = self.setup["kv"]
            weights = self.setup["weights"]
            self._teacher_bases[base_model] = load_teacher_base(base_model, self.network, kv, weights)
        return self._teacher_bases[base_model]


def describe_device(network: Network) -> dict[str, str]:
    """The device's type, the processor and the dtype."""
    if network.device.type == "cuda":
        processor = torch.cuda.get_device_name(network.device)
    else:
        processor = torch.backends.cpu.get_cpu_capability()
    dtype = str(network.dtype).removeprefix("torch.")
    return {"device": network.device.type, "processor": processor, "dtype": dtype}


def _describe_cpu() -> str:
    """The vendor and the instruction sets. Two "AVX512" processors give other bits if these differ."""
    found = torch.cpu.get_capabilities()
    vendor = str(found.get("cpu_name", "")).split()[:1]
    return " ".join([*vendor, *(name for name in _FLOAT_INSTRUCTIONS if found.get(name))])


def _describe_setup(
    base_model: str, network: Network, kv: str | None, weights: str | None, ban_unused: bool
) -> dict[str, str]:
    """Everything beside the software that a logprob's bits depend on. Checkpoints record it."""
    setup = describe_device(network) | {
        "kv": kv or "auto",
        "weights": weights or "auto",
        "sampler": "local",
        "unused_ids": "banned" if ban_unused else "allowed",
    }
    if network.device.type == "cpu":
        setup["cpu"] = _describe_cpu()
        setup["threads"] = str(torch.get_num_threads())  # The count decides how a matmul's sums are split.
    if not Path(base_model).expanduser().exists():
        setup["revision"] = resolve(base_model).name  # The commit is recorded, since a Hub name can move.
    return setup
