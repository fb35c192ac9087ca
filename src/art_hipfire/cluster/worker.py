"""The Ray actor: one copy of the weights, which serves turns and takes a share of each update."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import torch

from art_hipfire.cluster.worker_loras import WorkerLoras
from art_hipfire.cluster.worker_training import WorkerTraining
from art_hipfire.cluster.worker_turns import WorkerTurns
from art_hipfire.runs.fingerprint import software
from art_hipfire.runtime.runtime import Runtime
from hipfire_adapters.history.certificate_policy import POLICY, Policy
from hipfire_adapters.sampling import Capabilities, SamplerDeadError
from hipfire_adapters.settings import Settings

_CUDA_CONTEXT_BYTES = 1 << 30  # what a process takes of a GPU outside torch's allocator


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker is started with."""

    base_model: str
    options: dict[str, Any]  # the keyword arguments of `Runtime`
    settings: Settings  # those of the worker's pipeline
    threads: int
    policy: Policy | None = None  # by default, that of the code on the worker's machine
    successor: bool = False  # whether it replaces a lost worker
    gpu_share: float = 0  # the part of a GPU that it has reserved


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker reports once it has loaded the model."""

    setup: dict[str, str]  # everything that the bits of a sample or an update depend on
    capabilities: Capabilities
    policy: str  # the label of its certificate policy


class Worker:
    """Ray calls only an actor's own methods, so most of these pass a call on to `turns` or `training`."""

    async def start(self, spec: WorkerSpec) -> WorkerInfo:
        """Loads the model, and builds the worker's pipeline."""
        torch.set_num_threads(spec.threads)
        if 0 < spec.gpu_share < 1:
            # Ray only counts shares. The pools and the trainer size themselves within this limit.
            torch.cuda.set_per_process_memory_fraction(
                max(0.0, spec.gpu_share - _CUDA_CONTEXT_BYTES / torch.cuda.mem_get_info()[1])
            )
        runtime = self.runtime = Runtime(spec.base_model, **spec.options)
        policy = spec.policy or POLICY
        loras = self.loras = WorkerLoras(runtime)
        self.training = WorkerTraining(runtime, loras)
        self.turns = WorkerTurns(runtime, loras, runtime.end_tokens, spec.settings, policy)
        # A replacement must start even while the shared store is down, which a running worker survives.
        if not spec.successor:
            await self.turns.pipeline.connect()
        setup = software() | runtime.setup | {"context": str(runtime.capabilities.context)}
        return WorkerInfo(setup, runtime.capabilities, policy.label)

    async def health_check(self) -> dict[str, dict[str, int]]:
        """The engine's and the pipeline's counters. Raises if the engine died, so the worker is replaced."""
        engine = self.runtime.stats()
        if engine["dead"]:
            raise SamplerDeadError("the engine died")
        return {"engine": engine, "turns": self.turns.pipeline.stats()}

    async def turn(self, *arguments: Any) -> AsyncGenerator[list[Any], None]:
        """See `WorkerTurns.turn`."""
        async with aclosing(self.turns.turn(*arguments)) as batches:
            async for batch in batches:
                yield batch

    async def sample(self, *arguments: Any) -> AsyncGenerator[list[Any], None]:
        """See `WorkerTurns.sample`."""
        async with aclosing(self.turns.sample(*arguments)) as batches:
            async for batch in batches:
                yield batch

    async def stop(self, *arguments: Any) -> Any:
        """See `WorkerTurns.stop`."""
        return await self.turns.stop(*arguments)

    async def release(self, *arguments: Any) -> Any:
        """See `WorkerTurns.release`."""
        return await self.turns.release(*arguments)

    async def create(self, *arguments: Any) -> Any:
        """See `WorkerTraining.create`."""
        return await self.training.create(*arguments)

    async def check(self, *arguments: Any) -> Any:
        """See `WorkerTraining.check`."""
        return await self.training.check(*arguments)

    async def prepare(self, *arguments: Any) -> Any:
        """See `WorkerTraining.prepare`."""
        return await self.training.prepare(*arguments)

    async def logprobs(self, *arguments: Any) -> Any:
        """See `WorkerTraining.logprobs`."""
        return await self.training.logprobs(*arguments)

    async def score(self, *arguments: Any) -> Any:
        """See `WorkerLoras.score`."""
        return await self.loras.score(*arguments)

    async def update(self, *arguments: Any) -> Any:
        """See `WorkerTraining.update`."""
        return await self.training.update(*arguments)

    async def abandon(self, ring: str) -> None:
        """See `WorkerTraining.abandon`."""
        self.training.abandon(ring)
