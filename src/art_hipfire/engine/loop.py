"""One step of the engine: schedule, run, deliver. Only the worker thread comes here."""

import math
from collections import Counter
from collections.abc import Callable

import torch

from art_hipfire.engine.generation import Generation, Top
from art_hipfire.engine.memory import EngineSettings, plan
from art_hipfire.engine.runner import Runner
from art_hipfire.engine.sampling import Draws
from art_hipfire.engine.scheduler import Scheduler, Work
from art_hipfire.network.decoder import Network
from art_hipfire.network.masks import Masks
from hipfire_adapters.sampling import SampleChunk, SamplerError

_COUNTERS = (
    "steps",
    "graph_replays",
    "mixed_adapter_steps",
    "prefill_cuts",
    "preemptions",
    "evicted_pages",
    "evicted_snapshots",
    "computed_tokens",
    "prompt_tokens",
    "cached_tokens",
    "sampled_tokens",
    "finished",
    "aborted",
    "failed",
)


class Loop:
    def __init__(
        self, network: Network, masks: Masks, settings: EngineSettings, flush: Callable[[], None]
    ) -> None:
        """`flush` hands what has been delivered so far to the waiting callers."""
        self._network, self._masks, self._flush = network, masks, flush
        self.plan = plan(network, settings)
        self.counts = Counter(dict.fromkeys(_COUNTERS, 0))
        self.scheduler = Scheduler(self.plan, self.counts)
        self._runner = Runner(network, self.plan, settings.graphs, self.counts)
        self._runner.warm()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, generation: Generation) -> None:
        try:
            generation.begin(self._masks)
        except SamplerError as error:
            self._fail(generation, error)
        else:
            self.scheduler.waiting.append(generation)

    def abort(self, generation: Generation) -> None:
        self.counts["aborted"] += generation in self.scheduler.running or generation in self.scheduler.waiting
        self.scheduler.remove(generation)

    def step(self) -> None:
        if works := self.scheduler.schedule():
            self.counts["steps"] += 1
            try:
                drawn = self._run(works)
            except torch.OutOfMemoryError as error:
                self.scheduler.abandon(works)
                largest = max(works, key=lambda work: work.end - work.start).slot.generation
                self._fail(largest, SamplerError(f"out of memory in a step: {error}"))
                return
            self.scheduler.commit(works)
            for generation, draw in drawn:
                self._extend(generation, *draw)
        for generation in self.scheduler.finished():
            self.scheduler.remove(generation)
            chunk = self._send(generation, last=True)
            self.counts.update(
                finished=1, prompt_tokens=generation.prompt_length, cached_tokens=chunk.cached_tokens
            )

    def _run(self, works: list[Work]) -> list[tuple[Generation, tuple[int, float, Top]]]:
        # Callers wake up and take the GIL, so in a short step let them do it while the device works.
        if not self._runner.is_graph(works):
            self._flush()
        hidden = self._runner.run(works)
        rows = [work.slot.generation for work in works if work.samples]
        draws = Draws(self._network, hidden, rows) if rows else None
        self._flush()
        return list(zip(rows, draws.read(), strict=True)) if draws else []

    def _extend(self, generation: Generation, token: int, logprob: float, top: Top) -> None:
        try:
            if not math.isfinite(logprob):
                raise SamplerError(f"the model's logits at position {generation.length} are not finite")
            generation.extend(token, logprob, top)
        except SamplerError as error:
            self._fail(generation, error)
        else:
            if not generation.finish:
                self._send(generation, last=False)

    def _send(self, generation: Generation, last: bool) -> SampleChunk:
        chunk = generation.chunk(last)
        self.counts["sampled_tokens"] += len(chunk.ids)
        generation.deliver(chunk)
        return chunk

    def _fail(self, generation: Generation, error: SamplerError) -> None:
        self.scheduler.remove(generation, keep=False)
        self.counts["failed"] += 1
        generation.deliver(error)
