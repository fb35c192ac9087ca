"""Driving the engine from tests."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace

from art_hipfire.engine import Engine, EngineSettings
from art_hipfire.engine.memory import plan_memory
from art_hipfire.models.reshaping import Reshaping
from art_hipfire.train.samples import TurnTokens
from hipfire_adapters.sampling import SampleRequest, SamplingParams
from tests.support.networks import masks_of, network_of

_strangers = itertools.count()


@dataclass(frozen=True)
class Result:
    """A request's chunks, joined. Two are equal if all but their use of the cache is."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    top: tuple
    finish: str
    version: int | None
    cached: int = field(compare=False)
    reshaped_logprobs: tuple[float, ...] = ()
    kept_counts: tuple[int, ...] = ()


@contextmanager
def engine_of(folder, device, dtype="float32", **settings):
    """An engine that must account for every slot, page and snapshot when the block ends."""
    network = network_of(folder, device, dtype)
    settings = {"slots": 8, "context": 512, "spill_gib": 0, "speculate": "off"} | settings
    engine = Engine(network, masks_of(folder, network), EngineSettings(**settings))
    try:
        yield engine
        if not engine.stats()["dead"]:
            engine.check_idle()
    finally:
        engine.close()


def gib_of(network, tokens, snapshots):
    """The `spill_gib` that holds just this much."""
    sizes = plan_memory(network, EngineSettings(slots=1, context=8))
    return (tokens + snapshots * sizes.snapshot_pages) * sizes.token_bytes / 2**30


def request(prompt, max_tokens=6, *, tenant="", diverges_at=(), diverges_after=(), **params):
    params = SamplingParams(max_tokens, **params)
    return SampleRequest("model", tuple(prompt), params, tenant, diverges_at, diverges_after)


def as_sample(request, result):
    """What the trainer is given of a finished request."""
    params = request.params
    turn = TurnTokens(request.prompt, result.ids, params.temperature, params.grammar, params.stop_ids)
    return (
        replace(turn, reshaping=Reshaping.of(params), kept_counts=result.kept_counts)
        if params.reshaped
        else turn
    )


def join(chunks):
    assert chunks[-1].finish and not any(chunk.finish for chunk in chunks[:-1])
    ((version, cached),) = {(chunk.version, chunk.cached_tokens) for chunk in chunks}
    ids, logprobs, top, *reshaped = (
        tuple(item for chunk in chunks for item in getattr(chunk, name))
        for name in ("ids", "logprobs", "top_logprobs", "reshaped_logprobs", "kept_counts")
    )
    assert len(ids) == len(logprobs)
    return Result(ids, logprobs, top, chunks[-1].finish, version, cached, *reshaped)


async def sample(engine, request, adapter=None):
    return join([chunk async for chunk in engine.sample(request, adapter)])


async def cold(engine, request, adapter=None):
    """The request's result with no help from the cache, since no other request has its tenant."""
    stranger = replace(request, tenant=f"stranger {next(_strangers)}", diverges_at=(), diverges_after=())
    result = await sample(engine, stranger, adapter)
    assert result.cached == 0
    return result


@asynccontextmanager
async def paused(engine):
    """The worker takes no step inside the block, so what is started there arrives together and in order."""
    entered, resume = threading.Event(), threading.Event()
    job = asyncio.create_task(engine.run(lambda: (entered.set(), resume.wait())))
    try:
        assert await asyncio.to_thread(entered.wait, 120)
        yield
        await asyncio.sleep(0)
    finally:
        resume.set()
        await job


async def together(engine, *requests, return_exceptions=False):
    """Results of requests that arrive at once. Each is a request, or a pair of a request and an adapter."""
    pairs = [item if isinstance(item, tuple) else (item, None) for item in requests]
    async with paused(engine):
        tasks = [asyncio.create_task(sample(engine, *pair)) for pair in pairs]
    return await asyncio.gather(*tasks, return_exceptions=return_exceptions)
