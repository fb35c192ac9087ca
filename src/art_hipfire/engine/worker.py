"""The engine's public interface: async methods in front of the one worker thread that owns the device."""

import asyncio
import atexit
import gc
import logging
import os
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

from art_hipfire.common.cancellation import JobCancelled, cancellable, check_cancelled
from art_hipfire.common.garbage import fewer_collections
from art_hipfire.engine.core import EngineCore
from art_hipfire.engine.memory import EngineSettings
from art_hipfire.engine.openmp import release_openmp_threads
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.validation import validate_request
from art_hipfire.models.decoder import Network
from art_hipfire.models.lora import Lora
from art_hipfire.models.masks import GrammarMasks
from hipfire_adapters.sampling import (
    Capabilities,
    OverloadedError,
    SampleChunk,
    SamplerDeadError,
    SampleRequest,
)

T = TypeVar("T")
_Deliveries = list[tuple[asyncio.Queue[Any], SampleChunk | Exception]]

# An idle engine waits for a burst of requests to end, so that siblings share their prefill.
_BURST_GAP_SECONDS = 0.003
_MAX_BURST_SECONDS = 0.05
_IDLE_LOAN_SECONDS = 10.0
_INTERRUPTED_STATUS = 130  # what a shell reports for a process that Ctrl-C ended


class Engine:
    """Samples many sequences at once from one copy of the weights."""

    def __init__(self, network: Network, masks: GrammarMasks, settings: EngineSettings | None = None) -> None:
        settings = settings or EngineSettings()
        self._device = network.device
        self._vocab = network.config.vocab
        self._banned = masks.banned
        with self._on_device(), torch.no_grad():
            self._core = EngineCore(network, masks, settings, self._flush)
        self.plan = self._core.plan
        self.capabilities = Capabilities(self.plan.context, prompt_logprobs=True)
        self._max_requests_per_tenant = self.plan.slots + settings.queue
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: dict[asyncio.AbstractEventLoop, _Deliveries] = defaultdict(list)
        self._lock = threading.Lock()  # guards `_requests`, `_jobs` and `_stop_reason`
        self._requests: dict[str, set[Sequence]] = {}  # the open requests, by tenant
        self._jobs: dict[Future[Any], threading.Event] = {}  # each with the event that asks it to stop
        self._stop_reason: str | None = None
        self._known_loras: weakref.WeakSet[Lora] = weakref.WeakSet()
        self._stopped = threading.Event()
        self._final_stats: dict[str, int] | None = None  # set once the device's memory is released
        self._thread = threading.Thread(target=self._worker_main, name="art-hipfire engine", daemon=True)
        self._thread.start()
        release_openmp_threads()
        atexit.register(self._stop_at_exit)

    async def sample(
        self, request: SampleRequest, adapter: Lora | None = None
    ) -> AsyncGenerator[SampleChunk, None]:
        """Yield the request's output as it is sampled. Closing the generator aborts the request.

        `request.model` is ignored: the caller resolves it to `adapter`.
        """
        validate_request(request, self._vocab, self._banned, self.capabilities)
        outputs: asyncio.Queue[SampleChunk | Exception] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()
        sequence = Sequence(
            request, adapter, self.plan.context, lambda item: self._outbox[event_loop].append((outputs, item))
        )
        self._submit(sequence)
        finished = False
        try:
            while not finished:
                try:
                    item = await outputs.get()
                except asyncio.CancelledError:
                    if held := sequence.held_output():  # An aborted turn keeps what it has sampled.
                        yield held
                    raise
                if isinstance(item, Exception):
                    raise item
                finished = item.finish is not None
                yield item
        finally:
            with self._lock:
                self._requests[sequence.tenant].remove(sequence)
                if not self._requests[sequence.tenant]:
                    del self._requests[sequence.tenant]
            if not finished and not self._stop_reason:
                self._inbox.put(partial(self._core.abort, sequence))

    async def run(self, job: Callable[[], T]) -> T:
        """Run `job` on the worker, between two steps.

        Cancelling the caller stops the job at its next `check_cancelled`. The cancellation is passed on only
        when the job has ended, so the caller may then remove what the job was writing.
        """
        stop_request = threading.Event()
        future = self._submit_job(job, stop_request)
        outcome = asyncio.wrap_future(future)
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError:
            stop_request.set()
            outcome.add_done_callback(_ignore_outcome)
            if not future.cancel():
                await asyncio.wait([outcome])
            raise
        return outcome.result()

    def stats(self) -> dict[str, int]:
        """Return the engine's counters and the current use of its pools. This works after `close` too."""
        if self._final_stats is not None:
            return dict(self._final_stats)
        scheduler = self._core.scheduler
        return dict(self._core.counts) | {
            "slots": self.plan.slots,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "pages": self.plan.kv_tokens,
            "free_pages": scheduler.cache.pages.free,
            "host_pages": self.plan.host_pages,
            "free_host_pages": scheduler.cache.host.free,
            "snapshots": len(scheduler.cache.snapshots),
            "borrowed_states": self._core.loan.states,
            "dead": self._stop_reason is not None,
        }

    def check_idle(self) -> None:
        """Raise AssertionError unless every slot, page and snapshot is accounted for."""
        self._submit_job(self._core.scheduler.check_idle, threading.Event()).result()

    def close(self) -> None:
        """Fail open requests and jobs, stop the worker, and release the model, the pools and the graphs."""
        self._stop()
        atexit.unregister(self._stop_at_exit)
        if self._final_stats is None:
            self._final_stats = self.stats()
            del self._core
            while not self._inbox.empty():
                self._inbox.get()

    def _stop(self) -> None:
        self._request_stop("the engine was closed")
        self._inbox.put(lambda: None)
        # A join that Ctrl-C interrupts marks the thread as ended although it runs, so wait on an event first.
        self._stopped.wait()
        self._thread.join()

    def _stop_at_exit(self) -> None:
        """Stop the worker before Python kills it, which would abort the process if it is inside torch."""
        try:
            self._stop()
        except KeyboardInterrupt:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(_INTERRUPTED_STATUS)

    def _submit(self, sequence: Sequence) -> None:
        self._leave_cores_to_worker()
        with self._lock:
            if self._stop_reason:
                raise SamplerDeadError(self._stop_reason)
            tenant_requests = self._requests.setdefault(sequence.tenant, set())
            if len(tenant_requests) >= self._max_requests_per_tenant:
                raise OverloadedError(f"all {self.plan.slots} slots and the queue are full")
            tenant_requests.add(sequence)
            adapter = sequence.adapter
            if adapter and adapter not in self._known_loras:
                # Drop the cached prefixes of a LoRA version once that version is garbage.
                self._known_loras.add(adapter)
                weakref.finalize(adapter, self._inbox.put, partial(self._forget, adapter.key))
            self._inbox.put(partial(self._core.add, sequence))

    def _leave_cores_to_worker(self) -> None:
        """The caller's thread may have used torch since its last call, for advantages or for a reward."""
        if self._device.type == "cpu":
            release_openmp_threads()

    def _forget(self, adapter_key: int) -> None:
        self._core.scheduler.cache.forget(adapter_key)

    def _submit_job(self, job: Callable[[], T], stop_request: threading.Event) -> Future[T]:
        self._leave_cores_to_worker()
        future: Future[T] = Future()
        with self._lock:
            if self._stop_reason:
                raise SamplerDeadError(self._stop_reason)
            self._jobs[future] = stop_request
        self._inbox.put(partial(self._run_job, job, future))
        return future

    def _run_job(self, job: Callable[[], T], future: Future[T]) -> None:
        self._core.flush()
        # A job after all sampling has ended is usually the update, which outdates every snapshot.
        self._core.return_memory(spill=self._core.busy)
        if future.set_running_or_notify_cancel():
            try:
                with torch.enable_grad(), cancellable(self._jobs[future]):
                    check_cancelled()
                    future.set_result(job())
            except JobCancelled:
                future.set_exception(SamplerDeadError(self._stop_reason or "the job was cancelled"))
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            del self._jobs[future]

    def _worker_main(self) -> None:
        try:
            with self._on_device(), torch.no_grad():
                while not self._stop_reason:
                    self._work_until_idle()
        except BaseException as error:
            logging.getLogger(__name__).exception("The engine died")
            self._request_stop(f"the engine died: {error!r}")
        try:
            self._fail_waiters()
        finally:
            self._stopped.set()

    def _fail_waiters(self) -> None:
        with suppress(Exception):  # This may be what the engine died of.
            self._core.flush()  # so that a stream's last tokens come before its error
        with self._lock:
            unanswered = set().union(*self._requests.values())
        for sequence in unanswered:
            sequence.deliver(SamplerDeadError(self._stop_reason))
        for future in self._jobs:
            if future.set_running_or_notify_cancel():
                future.set_exception(SamplerDeadError(self._stop_reason))
        self._flush()

    def _work_until_idle(self) -> None:
        """Block for a command and wait out a burst of requests. Then alternate commands and steps."""
        self._flush()
        command = self._wait_for_command()
        with fewer_collections():
            command()
            del command  # It may hold a request's adapter, or a job's tensors.
            deadline = time.monotonic() + _MAX_BURST_SECONDS
            with suppress(queue.Empty):
                while self._core.busy and time.monotonic() < deadline:
                    self._inbox.get(timeout=_BURST_GAP_SECONDS)()
            while True:
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                self._core.step()
                if self._stop_reason or not self._core.busy:
                    return

    def _wait_for_command(self) -> Callable[[], None]:
        """Block while idle. Borrowed memory is kept over a pause, as when all rollouts wait for tools."""
        if self._core.loan.states:
            with suppress(queue.Empty):
                return self._inbox.get(timeout=_IDLE_LOAN_SECONDS)
        self._core.return_memory()
        return self._inbox.get()

    def _flush(self) -> None:
        """Send the pending output, with one wake-up for each event loop however many sequences it awaits."""
        while self._outbox:
            event_loop, deliveries = self._outbox.popitem()
            with suppress(RuntimeError):  # that loop has closed, so nobody waits
                event_loop.call_soon_threadsafe(_put_all, deliveries)

    def _request_stop(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            for stop_request in self._jobs.values():
                stop_request.set()

    def _on_device(self) -> Any:
        """Make the model's GPU current, because Triton launches on the thread's current device."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def release_cached_memory(device: torch.device) -> None:
    """Give a GPU's freed memory back to the driver, where other processes and the next memory plan see it."""
    if device.type == "cuda":
        gc.collect()  # the traceback of a failed job may hold tensors in a cycle
        torch.cuda.empty_cache()


def _ignore_outcome(outcome: asyncio.Future[Any]) -> None:
    """Reading the exception keeps asyncio from logging it as never retrieved."""
    if not outcome.cancelled():
        outcome.exception()


def _put_all(deliveries: _Deliveries) -> None:
    for outputs, item in deliveries:
        outputs.put_nowait(item)
