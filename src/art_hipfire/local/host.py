"""One base model on the device, and the sampler that maps model names to its adapters."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import torch

from art_hipfire.engine import Engine, EngineSettings
from art_hipfire.network.decoder import Network
from art_hipfire.network.loading import load_network
from art_hipfire.network.lora import Adapter
from art_hipfire.network.masks import Masks
from art_hipfire.network.source import end_tokens, load_tokenizer, resolve
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.service import Service
from art_hipfire.train.scorer import Scorer
from art_hipfire.train.trainer import Trainer
from hipfire_adapters.sampling import Capabilities, SampleChunk, SampleRequest, UnknownModelError
from hipfire_adapters.turn import Pipeline

_KEPT_STEPS = 6  # enough for rollouts that are a few updates behind; older steps come back from the disk


def describe_device(network: Network) -> dict[str, str]:
    """What a logprob's bits depend on, beside the software."""
    device, backends = network.device, torch.backends
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else backends.cpu.get_cpu_capability()
    return {"device": device.type, "processor": name, "dtype": str(network.dtype).removeprefix("torch.")}


class Host:
    """A `Sampler` of `name`, `name@step` and the base model's own name."""

    def __init__(
        self,
        base_model: str,
        device: str | None = None,
        dtype: str | None = None,
        kv: str | None = None,
        weights: str | None = None,
        **settings: Any,
    ) -> None:
        engine_settings = EngineSettings(**settings)
        self.base_model = base_model
        self.network = load_network(base_model, device=device, dtype=dtype, kv=kv, weights=weights)
        self.setup = describe_device(self.network) | {"kv": kv or "auto", "weights": weights or "auto"}
        self.setup["sampler"] = "local"
        if self.network.device.type == "cpu":
            self.setup["threads"] = str(torch.get_num_threads())  # they cut a product's sums
        if not Path(base_model).expanduser().exists():
            self.setup["revision"] = resolve(base_model).name  # the Hub's commit, as a name may move on
        tokenizer = load_tokenizer(base_model)
        masks = Masks(tokenizer, self.network.config.vocab)
        self.trainer = Trainer(Scorer(self.network, masks))
        self.versions: dict[str, Versions] = {}
        self.engine = Engine(self.network, masks, engine_settings)
        try:
            pipeline = Pipeline(tokenizer, self, end_tokens=end_tokens(base_model))
            self.service = Service(pipeline, self._names, self.engine.stats)
        except BaseException:
            self.engine.close()
            raise

    @property
    def capabilities(self) -> Capabilities:
        return self.engine.capabilities

    async def sample(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        async with aclosing(self.engine.sample(request, await self._adapter(request.model))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _adapter(self, model: str) -> Adapter | None:
        name, pinned, step = model.partition("@")
        if name in self.versions and (not pinned or (step.isdecimal() and len(step) < 20)):
            try:
                return await self.versions[name].at(int(step) if pinned else None)
            except RunError as error:
                raise UnknownModelError(f"{model} cannot be served: {error}") from error
        if model == self.base_model:
            return None
        raise UnknownModelError(f"there is no model {model!r}; there are {', '.join(self._names())}")

    def _names(self) -> list[str]:
        pinned = [f"{name}@{versions.step}" for name, versions in self.versions.items()]
        return [*self.versions, *pinned, self.base_model]


class Versions:
    """One run's adapters by step. The engine caches by identity, so a step keeps its object while in use."""

    step: int

    def __init__(self, host: Host, run: Run) -> None:
        self._host, self.run = host, run
        self._recent: OrderedDict[int, Adapter] = OrderedDict()
        self._loading = asyncio.Lock()

    def publish(self, adapter: Adapter, step: int) -> None:
        self._latest, self.step = adapter, step
        self._keep(step, adapter)

    async def at(self, step: int | None) -> Adapter:
        if step is None or step == self.step:
            return self._latest
        async with self._loading:  # a group's members all ask at once
            adapter = self._recent.get(step)
            if adapter is None:
                found, network = self.run.checkpoint(step), self._host.network
                adapter = await self._host.engine.run(
                    lambda: Adapter.load(found.folder, network, found.version)
                )
            return self._keep(step, adapter)

    def _keep(self, step: int, adapter: Adapter) -> Adapter:
        self._recent[step] = adapter
        self._recent.move_to_end(step)
        while len(self._recent) > _KEPT_STEPS:
            self._recent.popitem(last=False)
        return adapter
