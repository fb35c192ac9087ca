"""One base model on Ray workers."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, Self

import ray
from torch import Tensor

from art_hipfire.cluster import ray_setup
from art_hipfire.cluster.placement import Placement, SessionAffinity
from art_hipfire.cluster.retrying_request import RetryingRequest
from art_hipfire.cluster.router import Router
from art_hipfire.cluster.weights import ADAPTER, LoraObjects, new_id, read
from art_hipfire.cluster.worker import WorkerInfo, WorkerSpec
from art_hipfire.cluster.worker_pool import WorkerHandle, WorkerLostError, WorkerPool
from art_hipfire.common.locks import LoopLock
from art_hipfire.engine import EngineSettings
from art_hipfire.models.formats.source import end_tokens
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runtime.base import BaseRuntime
from art_hipfire.train.samples import TurnTokens
from hipfire_adapters.common.digests import digest
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.certificate_policy import Policy
from hipfire_adapters.sampling import Capabilities, SampleChunk, SampleRequest, SamplerError
from hipfire_adapters.settings import Settings

_CPU_WORKERS = 2
_PREFIX_TOKENS = 256  # A bare prompt goes to the worker of earlier prompts that begin with the same tokens.
_LOADING_OPTIONS = {"device", "dtype", "kv", "weights"}
_log = logging.getLogger("art_hipfire")


class ClusterRuntime(BaseRuntime[LoraObjects]):
    """The driver's side of a pool of workers, each of which has a `Runtime` and a pipeline of its own."""

    patience = 120.0  # seconds for which an update waits for a lost worker's replacement

    def __init__(
        self, base_model: str, tokenizer: Any, pool: WorkerPool, info: WorkerInfo, settings: Settings
    ) -> None:
        sampler = _PromptSampler(pool, info.capabilities, settings.max_sessions)
        super().__init__(base_model, tokenizer, end_tokens(base_model), sampler)
        self.pool = pool
        self.setup = info.setup
        self.updating = LoopLock()
        self._settings = settings
        self._ring: tuple[str, Sequence[WorkerHandle]] = ("", ())
        self._counts: dict[WorkerHandle, dict[str, int]] = {}  # the last that each engine gave, even if lost

    @classmethod
    async def open(
        cls,
        base_model: str,
        settings: Settings,
        *,
        workers: int | None = None,
        address: str | None = None,
        threads: int = 1,
        timeout: float = 900,
        policies: Sequence[Policy | None] = (),
        **options: Any,
    ) -> Self:
        """Connects to Ray, starts the workers, and waits until each has loaded the model.

        `settings` are those of each worker's pipeline, and `options` those of its `Runtime`.
        `policies` replace the first workers' certificate policies.
        """
        # Whatever can be refused here is refused before Ray starts.
        EngineSettings(**{key: options[key] for key in options.keys() - _LOADING_OPTIONS})
        device = options.get("device")
        if device not in (None, "auto", "cpu", "cuda"):
            raise ValueError(f"device must be cpu or cuda, not {device!r}: Ray picks each worker's GPU")
        tokenizer = load_tokenizer(base_model)

        started_here = ray_setup.connect(address)
        if device != "cpu":
            await _wait_for_free_gpus(workers)
        count, resources = _plan_workers(workers, device, threads, started_here)
        options["device"] = "cuda" if resources["num_gpus"] else "cpu"
        folder = Path(base_model).expanduser()
        # A worker has its own working directory, so it needs an absolute path.
        source = str(folder.resolve()) if folder.exists() else base_model
        padded = [*policies, *[None] * count][:count]
        gpu_share = resources["num_gpus"]
        specs = [
            WorkerSpec(source, options, settings, threads, policy, gpu_share=gpu_share) for policy in padded
        ]
        pool = WorkerPool(specs, resources, timeout)
        try:
            return cls(base_model, tokenizer, pool, await pool.started(), settings)
        except BaseException:
            pool.close()
            raise

    def create_pipeline(self, settings: Settings | None = None) -> Router:
        """A pipeline that sends each turn to a worker. By default, it has the workers' settings."""
        return Router(
            self.tokenizer,
            self.resolver,
            self.pool,
            end_tokens=self.end_tokens,
            settings=settings or self._settings,
        )

    async def logprobs(
        self,
        trajectories: Sequence[Sequence[TurnTokens]],
        adapter: LoraObjects | Path | None,
        base_model: str | None = None,
    ) -> list[Tensor]:
        """Each worker takes a run of neighbouring trajectories, and holds its own copy of another base."""
        lora = adapter
        folder = None
        if isinstance(adapter, Path):
            lora = None
            folder = LoraObjects.of(str(adapter), 0, await asyncio.to_thread(read, adapter, ADAPTER))
        workers = len(await self.pool.live_workers())
        total = len(trajectories)

        async def share(rank: int) -> list[Tensor]:
            own = trajectories[total * rank // workers : total * (rank + 1) // workers]
            return await self.pool.on_any(
                lambda actor: actor.score.remote(own, lora, folder, base_model), rank
            )

        return [logprobs for part in await asyncio.gather(*map(share, range(workers))) for logprobs in part]

    def stats(self) -> dict[str, int]:
        """The sums of the engines' counters, and the pool's own."""
        health = {"workers": len(self.pool.members), "dead": self.pool.dead is not None}
        return self.pool.stats("engine") | self.pool.counts | health

    async def current_counts(self) -> Counter[str]:
        """Asks the workers, since `stats` is as old as their last heartbeat and leaves out those lost."""

        async def ask(worker: WorkerHandle) -> None:
            with suppress(WorkerLostError), worker.calling() as actor:
                self._counts[worker] = (await actor.health_check.remote())["engine"]

        await asyncio.gather(*map(ask, self.pool.members))
        return sum(map(Counter, self._counts.values()), Counter())

    def close(self) -> None:
        """Ends the workers."""
        self.pool.close()

    async def load(self, name: str, version: int, folder: Path, files: Iterable[str]) -> LoraObjects:
        """Puts a folder's files into Ray's object store, and has a worker check that they fit the model."""
        weights = LoraObjects.of(name, version, await asyncio.to_thread(read, folder, files), folder)
        await self.pool.on_any(lambda actor: actor.check.remote(weights))
        return weights

    def ring(self, workers: Sequence[WorkerHandle]) -> str:
        """The name of these workers' all-reduce group, which stays connected from one update to the next."""
        if self._ring[1] != workers:
            self._ring = (f"art-hipfire/{new_id()}", workers)
        return self._ring[0]

    def abandon(self, ring: str, workers: Sequence[WorkerHandle]) -> None:
        """Stops the group's update. The next update gets a new group."""
        self._ring = ("", ())
        for worker in workers:
            worker.notify("abandon", ring)


class _PromptSampler:
    """Samples bare token prompts, those of /v1/completions, on a worker. Turns go through `Router`."""

    def __init__(self, pool: WorkerPool, capabilities: Capabilities, max_sessions: int) -> None:
        self.capabilities = capabilities
        self._pool = pool
        self._placement = Placement(max_sessions)

    async def sample(
        self, request: SampleRequest, lora: LoraObjects | None
    ) -> AsyncGenerator[SampleChunk, None]:
        ticket = new_id()
        prefix = digest(request.prompt[:_PREFIX_TOKENS])
        tokens = len(request.prompt) + request.params.max_tokens

        async def send() -> tuple[WorkerHandle, Any]:
            worker = self._placement.choose_worker(
                SessionAffinity(), await self._pool.live_workers(), prefix, tokens
            )
            worker.load[ticket] = tokens
            retrying.task.add_done_callback(lambda _: worker.load.pop(ticket, None))
            return worker, worker.actor.sample.remote(ticket, lora, request)

        retrying = RetryingRequest(self._pool, ticket, send)
        try:
            async with aclosing(retrying.messages()) as chunks:
                async for chunk in chunks:
                    yield chunk
        except TurnError as error:
            raise SamplerError(error.message) from error


async def _wait_for_free_gpus(workers: int | None) -> None:
    """Waits up to 5 s, since Ray counts the GPUs of workers that were just closed as taken for a moment."""
    total = ray.cluster_resources().get("GPU", 0)
    for _ in range(50):
        if ray.available_resources().get("GPU", 0) >= min(workers or total, total):
            return
        await asyncio.sleep(0.1)


def _plan_workers(
    workers: int | None, device: str | None, threads: int, started_here: bool
) -> tuple[int, dict[str, float]]:
    """How many workers to start, and the resources that each reserves."""
    total = ray.cluster_resources()
    free = int(ray.available_resources().get("GPU", 0))
    if device == "cpu" or (device != "cuda" and not total.get("GPU")):
        return workers or _CPU_WORKERS, {"num_gpus": 0, "num_cpus": threads if total.get("CPU") else 0}
    # Someone else's cluster may have an autoscaler, which can grow it to a given number of workers.
    may_grow = bool(workers) and not started_here
    count = workers or free
    if may_grow or 0 < count <= free:
        return count, {"num_gpus": 1, "num_cpus": 0}
    if not free:
        raise ValueError("the workers need a GPU, and 0 are free")
    sharing = math.ceil(count / free)
    _log.warning("Up to %d workers share a GPU and its memory, which is no faster than one on each.", sharing)
    return count, {"num_gpus": 1 / sharing, "num_cpus": 0}
