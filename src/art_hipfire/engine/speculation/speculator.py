"""Joins a drafter and the depth policy to the engine's steps, and measures what the policy needs."""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from art_hipfire.engine.errors import as_request_error
from art_hipfire.engine.memory import MAX_VERIFIED_ROWS, EngineSettings, MemoryPlan
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.drafter import Drafter
from art_hipfire.engine.speculation.mtp import MtpDrafter
from art_hipfire.engine.speculation.ngram import NgramDrafter
from art_hipfire.engine.speculation.policy import DepthPolicy, StepOutcome
from art_hipfire.models.decoder import Network

_FRUITLESS_SHARE = 0.02  # the most of the engine's time that may go into offers which lead to no draft
_SUSPENSION_SECONDS = 10.0  # without drafts, after a step with drafts ran out of memory
_Wanted = dict[Slot, tuple[int, int]]  # the number of each slot's drafts, and their kind


class _StepEnd(NamedTuple):
    """When a step's tokens arrived, with the engine's counts of steps and of graph misses by then."""

    time: float
    steps: int
    misses: int
    drafted: bool


_NO_STEP = _StepEnd(0.0, 0, -1, False)


class Speculator:
    """Decides which sequences get drafts in a step, and writes those behind the sequences' tokens."""

    def __init__(
        self,
        network: Network,
        settings: EngineSettings,
        plan: MemoryPlan,
        runner: ModelRunner,
        counts: Counter[str],
    ) -> None:
        self.drafter = new_drafter(network, settings, plan, runner)
        if self.drafter:
            self._policy = DepthPolicy(self.drafter, plan.max_drafts, network.device.type == "cuda")
        self._fixed_depth = settings.draft_depth is not None
        self._plan = plan
        self._runner = runner
        self._counts = counts
        self._next_offer_at = 0.0
        self._offer_seconds: deque[float] = deque(maxlen=2)  # One may include a wait for the interpreter.
        self._wanted: _Wanted = {}  # for the next step
        self._running: StepOutcome | None = None  # the step that started last
        self._ended: StepOutcome | None = None  # a step that the policy has yet to learn from
        self._previous_end = _NO_STEP

    def warm_up(self) -> None:
        """Compile the drafter's kernels."""
        if self.drafter:
            self.drafter.warm_up()

    def choose(self, running: Mapping[Sequence, Slot]) -> dict[Sequence, int]:
        """Return the drafts that the next step should verify for each sequence."""
        if self.drafter and not self.drafter.runs_model:
            self._ask(self.drafter, filter(_is_decoding, running.values()), len(running))
        if not self._wanted:
            return {}
        rows = sum(sequence.tokens_to_compute - slot.computed for sequence, slot in running.items())
        room = self._most_drafts(len(running), rows)
        depth = max(self._wanted.values())[0]
        drafts = {}
        for slot, (count, _) in self._wanted.items():
            sequence = slot.sequence
            # A slot's lag takes the place of drafts, so that no chunk is longer than the deepest draft's.
            # The token that is drawn after the last draft must fit too.
            count = min(count, depth - slot.lag, sequence.capacity - sequence.length - 1, room)
            if count > 0 and running.get(sequence) is slot and _is_decoding(slot):
                drafts[sequence] = count
                room -= count
        return drafts

    def suspend(self) -> None:
        """Draft nothing for a while."""
        self._wanted = {}
        self._next_offer_at = time.perf_counter() + _SUSPENSION_SECONDS

    @contextmanager
    def drafting(self, chunks: list[ScheduledChunk], drafted: list[ScheduledChunk]) -> Generator[None]:
        """Surround the start of a forward pass. Drafts from the device are placeholders within it.

        So the host packs and starts the pass while the device is still drafting.
        """
        if self.drafter:
            self.drafter.follow(chunks)
        if not (self.drafter and drafted):
            yield
            return
        tokens = self.drafter.draft(drafted)
        if not self.drafter.runs_model:
            _write_drafts(drafted, tokens.numpy())
            yield
            return
        _write_drafts(drafted, np.array(self._runner.hold_tokens(tokens.flatten())).reshape(tokens.shape))
        on_host = tokens.to("cpu", non_blocking=True)
        ready = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        yield
        if ready:
            ready.synchronize()
        _write_drafts(drafted, on_host.numpy())

    def step_started(
        self, chunks: list[ScheduledChunk], drafted: list[ScheduledChunk], sampled: SampledTokens
    ) -> None:
        """Note a step that samples. While the device is busy, learn from the last and draft for the next."""
        if not self.drafter:
            return
        if self._ended:
            self._policy.learn(self._ended)
            self._ended = None
        self._running = StepOutcome(
            sequences=len(chunks),
            rows=sum(chunk.end - chunk.start for chunk in chunks),
            kinds=[self._wanted[chunk.slot][1] for chunk in drafted],
            drafts=[chunk.drafts for chunk in drafted],
        )
        self._wanted = {}
        if self.drafter.runs_model:
            drawing = set(sampled.sequences)
            self._ask(self.drafter, (x.slot for x in chunks if x.slot.sequence in drawing), len(chunks))
        if self._wanted:
            try:
                self.drafter.start(list(self._wanted), sampled, depth=max(self._wanted.values())[0])
            except Exception as error:
                as_request_error(error)  # raises, unless memory ran out
                self.suspend()

    def step_ended(self, accepted: list[int]) -> None:
        """Note that the step's tokens have arrived, and how many of each chunk's drafts were right."""
        step = self._ended = self._running
        if not step:
            return
        last = self._previous_end
        end = _StepEnd(
            time.perf_counter(), self._counts["steps"], self._counts["graph_misses"], bool(accepted)
        )
        self._previous_end = end
        # The time between two ends is a step's only if one step started in it, and no graph had to be made.
        # A plain step after drafts could not overlap, and would make plain steps look slower than they are.
        is_typical = (end.steps, end.misses) == (last.steps + 1, last.misses) and end.drafted >= last.drafted
        if is_typical and step.rows <= self._plan.graph_rows:
            step.seconds = end.time - last.time
        if accepted:
            step.accepted = accepted
            self._counts["drafted_tokens"] += sum(step.drafts)
            self._counts["accepted_drafts"] += sum(accepted)
            self._counts["computed_tokens"] += sum(accepted)

    def pause(self) -> None:
        """Note that the engine does something else now, so that this time is not taken for a step's."""
        self._previous_end = _NO_STEP
        self._wanted = {}  # or it would keep finished sequences alive, and their adapters

    def finish(self, sequence: Sequence) -> None:
        """Let the drafter learn from a sequence that has ended."""
        if self.drafter:
            self.drafter.finish(sequence)

    def _ask(self, drafter: Drafter, candidates: Iterable[Slot], running: int) -> None:
        """Get the drafter's offer, and let the policy decide how much of it is wanted."""
        self._wanted = {}
        started = time.perf_counter()
        most_drafts = self._most_drafts(running, rows=running)
        slots = list(candidates) if started >= self._next_offer_at and most_drafts > 0 else []
        if not slots:
            return
        sequences = [slot.sequence for slot in slots]
        offer = drafter.offer(sequences, self._plan.max_drafts)
        if self._fixed_depth:
            counts = np.where(offer.lengths.cumsum() <= most_drafts, offer.lengths, 0)
        else:
            counts = self._policy.choose(offer, running, most_drafts)
        offers = zip(slots, counts.tolist(), offer.kinds.tolist(), strict=True)
        self._wanted = {slot: (count, kind) for slot, count, kind in offers if count}
        self._offer_seconds.append(time.perf_counter() - started)
        if not self._wanted and not self._fixed_depth:
            self._next_offer_at = started + min(self._offer_seconds) / _FRUITLESS_SHARE

    def _most_drafts(self, sequences: int, rows: int) -> int:
        return min(self._plan.graph_rows - rows, MAX_VERIFIED_ROWS - sequences)


def new_drafter(
    network: Network, settings: EngineSettings, plan: MemoryPlan, runner: ModelRunner
) -> Drafter | None:
    """Return the drafter that the settings ask for. "auto" takes the model's own head if it has one."""
    if settings.speculate == "off":
        return None
    if settings.speculate == "ngram" or (settings.speculate == "auto" and not network.mtp):
        return NgramDrafter()
    return MtpDrafter(network, plan, runner)


def _is_decoding(slot: Slot) -> bool:
    """Whether the sequence has sampled a token, goes on, and has only its last token left to compute."""
    sequence = slot.sequence
    caught_up = slot.computed + slot.lag == sequence.length - 1
    return caught_up and sequence.length > sequence.prompt_length and not sequence.finish


def _write_drafts(chunks: list[ScheduledChunk], tokens: np.ndarray) -> None:
    for chunk, own in zip(chunks, tokens, strict=True):
        sequence = chunk.slot.sequence
        sequence.buffer[sequence.length : chunk.end] = own[: chunk.end - sequence.length]
