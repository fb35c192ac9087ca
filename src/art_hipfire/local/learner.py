"""One model's adapter on this process's device."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from art_hipfire.common.train_settings import LoRAConfig
from art_hipfire.models.lora import Lora
from art_hipfire.rl.device_updater import DeviceUpdater
from art_hipfire.runs.folder import Checkpoint, Run
from art_hipfire.runtime.resolver import LoraVersions
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.train.optimizer import TrainState


class LocalLearner(DeviceUpdater):
    """The `Learner` of `LocalBackend`. Whatever touches the device runs on the engine's thread."""

    def __init__(self, runtime: Runtime, name: str, run: Run) -> None:
        super().__init__(runtime)
        self.setup = runtime.setup
        self.context = runtime.capabilities.context
        self._runtime = runtime
        self._name = name
        self._versions = LoraVersions(run, self._load_adapter)

    async def create(self, start: LoRAConfig | Path, seed: int) -> TrainState:
        """A new adapter, or the PEFT adapter in a folder."""
        return await self._runtime.create(start, seed)

    async def load(self, checkpoint: Checkpoint) -> TrainState:
        """Reads the adapter and the optimizer's moments onto the device."""
        adapter = await self._load_adapter(checkpoint)
        return await self._runtime.engine.run(lambda: TrainState.load(checkpoint.folder, adapter))

    async def save(self, weights: TrainState, folder: Path) -> None:
        """Writes a PEFT adapter and its moments. Sampling waits only for their copy to the host."""
        on_host = await self._runtime.engine.run(weights.on_host)
        # Leaving the block waits for the thread, so a cancelled caller may then remove the folder.
        with ThreadPoolExecutor(1, "art-hipfire checkpoint") as thread:
            await asyncio.wrap_future(thread.submit(on_host.save, folder, self._runtime.base_model))

    def publish(self, weights: TrainState, step: int) -> None:
        """Serves the adapter as `name` and `name@step`."""
        self._versions.publish(weights.adapter, step)
        self._runtime.resolver.versions[self._name] = self._versions

    async def adapter_at(self, step: int) -> Lora:
        """The adapter of a step, from memory or from its checkpoint."""
        return await self._versions.at(step)

    async def _load_adapter(self, checkpoint: Checkpoint) -> Lora:
        network = self._runtime.network
        return await self._runtime.engine.run(
            lambda: Lora.load(checkpoint.folder, network, checkpoint.version)
        )
