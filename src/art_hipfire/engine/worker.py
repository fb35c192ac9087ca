"""The engine as its callers see it: an async face on the one thread that owns the device."""

import asyncio
import atexit
import ctypes
import logging
import math
import queue
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from art_hipfire.engine.generation import Generation
from art_hipfire.engine.loop import Loop
from art_hipfire.engine.memory import EngineSettings
from art_hipfire.network.decoder import Network
from art_hipfire.network.lora import Adapter
from art_hipfire.network.masks import Masks
from hipfire_adapters.sampling import (
    Capabilities,
    InvalidSampleError,
    OverloadedError,
    SampleChunk,
    SamplerDeadError,
    SampleRequest,
)

T = TypeVar("T")
_Mail = list[tuple[asyncio.Queue[Any], SampleChunk | Exception]]

# An idle engine waits for a burst of requests to end, so that siblings share their prefill.
_LINGER_GAP, _LINGER_MOST = 0.003, 0.05


class Engine:
    """Samples many sequences at once from one copy of the weights."""

    def __init__(self, network: Network, masks: Masks, settings: EngineSettings | None = None) -> None:
        settings = settings or EngineSettings()
        self._network = network
        with self._on_device(), torch.no_grad():
            self._loop = Loop(network, masks, settings, self._flush)
        self.plan = self._loop.plan
        self.capabilities = Capabilities(self.plan.context)
        self._most = self.plan.slots + settings.queue
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: dict[asyncio.AbstractEventLoop, _Mail] = defaultdict(list)
        self._lock = threading.Lock()  # for the next three
        self._open: dict[str, set[Generation]] = {}  # by tenant
        self._jobs: set[Future[Any]] = set()
        self._death: str | None = None
        self._watched: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._thread = threading.Thread(target=self._work, name="art-hipfire engine", daemon=True)
        self._thread.start()
        _dismiss_openmp_team()
        atexit.register(self.close)  # a daemon thread that is killed inside torch aborts the process

    async def sample(
        self, request: SampleRequest, adapter: Adapter | None = None
    ) -> AsyncGenerator[SampleChunk, None]:
        """Sample under `adapter`; `request.model` is the caller's to resolve. Closing this aborts."""
        _validate(request, self._network.config.vocab, self.capabilities)
        mail: asyncio.Queue[SampleChunk | Exception] = asyncio.Queue()
        events = asyncio.get_running_loop()
        generation = Generation(
            request, adapter, self.plan.context, lambda x: self._outbox[events].append((mail, x))
        )
        self._submit(generation)
        finished = False
        try:
            while not finished:
                if isinstance(item := await mail.get(), Exception):
                    raise item
                finished = item.finish is not None
                yield item
        finally:
            with self._lock:
                self._open[generation.tenant].remove(generation)
                if not self._open[generation.tenant]:
                    del self._open[generation.tenant]
            if not finished:
                self._inbox.put(partial(self._loop.abort, generation))

    async def run(self, job: Callable[[], T]) -> T:
        """Run `job` on the worker, between two steps."""
        return await asyncio.wrap_future(self._call(job))

    def stats(self) -> dict[str, int]:
        scheduler = self._loop.scheduler
        return dict(self._loop.counts) | {
            "slots": self.plan.slots,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "pages": self.plan.kv_tokens,
            "free_pages": scheduler.cache.pages.free,
            "host_pages": self.plan.host_pages,
            "free_host_pages": scheduler.cache.host.free,
            "snapshots": len(scheduler.cache.snapshots),
            "dead": self._death is not None,
        }

    def check_idle(self) -> None:
        """Raise AssertionError unless every slot, page and snapshot is accounted for."""
        self._call(self._loop.scheduler.check_idle).result()

    def close(self) -> None:
        """Fail whatever still waits, and stop the worker."""
        atexit.unregister(self.close)
        self._die("the engine was closed")
        self._inbox.put(lambda: None)
        self._thread.join()

    def _submit(self, generation: Generation) -> None:
        with self._lock:
            if self._death:
                raise SamplerDeadError(self._death)
            if len(own := self._open.setdefault(generation.tenant, set())) >= self._most:
                raise OverloadedError(f"all {self.plan.slots} slots and the queue are full")
            own.add(generation)
            if (adapter := generation.adapter) and adapter not in self._watched:
                self._watched.add(adapter)
                forget = partial(self._loop.scheduler.cache.forget, adapter.key)
                weakref.finalize(adapter, self._inbox.put, forget)
        self._inbox.put(partial(self._loop.add, generation))

    def _call(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._death:
                raise SamplerDeadError(self._death)
            self._jobs.add(future)
        self._inbox.put(partial(self._run_job, job, future))
        return future

    def _run_job(self, job: Callable[[], T], future: Future[T]) -> None:
        with self._lock:
            self._jobs.discard(future)
        self._flush()
        if future.set_running_or_notify_cancel():
            try:
                with torch.enable_grad():
                    future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def _work(self) -> None:
        try:
            with self._on_device(), torch.no_grad():
                while not self._death:
                    self._read_inbox()
                    self._loop.step()
        except BaseException as error:
            logging.getLogger(__name__).exception("The engine died")
            self._die(f"the engine died: {error!r}")
        with self._lock:
            unanswered = set().union(*self._open.values())
        for generation in unanswered:
            generation.deliver(SamplerDeadError(self._death))
        for future in self._jobs:
            if future.set_running_or_notify_cancel():
                future.set_exception(SamplerDeadError(self._death))
        self._flush()

    def _read_inbox(self) -> None:
        if not self._loop.busy:
            self._flush()
            self._inbox.get()()
            deadline = time.monotonic() + _LINGER_MOST
            with suppress(queue.Empty):
                while self._loop.busy and time.monotonic() < deadline:
                    self._inbox.get(timeout=_LINGER_GAP)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _flush(self) -> None:
        """One wake-up for each event loop, however many sequences it waits on."""
        while self._outbox:
            events, mail = self._outbox.popitem()
            with suppress(RuntimeError):  # that loop has closed, so nobody waits
                events.call_soon_threadsafe(_hand_out, mail)

    def _die(self, reason: str) -> None:
        with self._lock:
            self._death = self._death or reason

    def _on_device(self) -> Any:
        """Triton launches on the thread's current device."""
        device = self._network.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _dismiss_openmp_team() -> None:
    """Loading left this thread a team of its own, which it will not use again.

    While GNU OpenMP has more threads than cores, the worker's team sleeps between every two operations.
    """
    if sys.platform == "linux" and hasattr(libraries := ctypes.CDLL(None), "GOMP_parallel"):
        getattr(libraries, "omp_pause_resource_all", lambda _: None)(1)  # omp_pause_soft


def _hand_out(mail: _Mail) -> None:
    for box, item in mail:
        box.put_nowait(item)


def _validate(request: SampleRequest, vocab: int, can: Capabilities) -> None:
    params, prompt = request.params, request.prompt
    ids = (*prompt, *params.stop_ids, *(token for token, _ in params.logit_bias))
    amounts = (params.presence_penalty, params.frequency_penalty, *(bias for _, bias in params.logit_bias))
    counts = (params.max_tokens, params.top_k, params.top_logprobs)
    faults = {
        "the prompt is empty": not prompt,
        "max_tokens, top_k and top_logprobs must be integers": not all(isinstance(x, int) for x in counts),
        f"a prompt of {len(prompt)} tokens leaves no room in a context of {can.context}": len(prompt)
        >= can.context,
        f"token ids must be from 0 to {vocab - 1}": bool(ids) and not 0 <= min(ids) <= max(ids) < vocab,
        "max_tokens must be at least 1": params.max_tokens < 1,
        "temperature must be 0, or from 1e-6 to 1e6": params.temperature
        and not 1e-6 <= params.temperature <= 1e6,
        "top_p must be from 0 to 1": not 0 <= params.top_p <= 1,
        "top_k must not be negative": params.top_k < 0,
        f"top_logprobs must be from 0 to {can.top_logprobs}": not 0
        <= params.top_logprobs
        <= can.top_logprobs,
        "penalties and logit_bias must be finite": not all(map(math.isfinite, amounts)),
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise InvalidSampleError(fault)
