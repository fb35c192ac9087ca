"""Joins a drafter and the depth policy to the engine's steps, and measures what the policy needs."""

import time
from collections import Counter, deque
from collections.abc import Generator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from art_hipfire.engine.memory import MAX_VERIFIED_ROWS, EngineSettings, MemoryPlan
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.drafter import Drafter, DraftOffer
from art_hipfire.engine.speculation.mtp import MtpDrafter
from art_hipfire.engine.speculation.ngram import NgramDrafter
from art_hipfire.engine.speculation.policy import DepthPolicy, StepOutcome
from art_hipfire.models.decoder import Network

_FRUITLESS_SHARE = 0.02  # the most of the engine's time that may go into offers which lead to no draft
_SUSPENSION_SECONDS = 10.0  # without drafts, after a step with drafts ran out of memory
_NO_STEP = (0.0, 0, -1)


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
        self._kinds: dict[Sequence, int] = {}  # each sequence's kind of draft, until its step has started
        self._running: StepOutcome | None = None  # the step that started last
        self._ended: StepOutcome | None = None  # a step that the policy has yet to learn from
        self._previous_end = _NO_STEP  # when the last step ended: (time, steps, graph misses)

    def warm_up(self) -> None:
        """Compile the drafter's kernels."""
        if self.drafter:
            self.drafter.warm_up()

    def choose(self, running: Mapping[Sequence, Slot]) -> dict[Sequence, int]:
        """Return the drafts that the next step should verify for each sequence."""
        started = time.perf_counter()
        if not self.drafter or started < self._next_offer_at:
            return {}
        drafts = self._choose(self.drafter, running)
        self._offer_seconds.append(time.perf_counter() - started)
        if not drafts and not self._fixed_depth:
            self._next_offer_at = started + min(self._offer_seconds) / _FRUITLESS_SHARE
        return drafts

    def suspend(self) -> None:
        """Draft nothing for a while."""
        self._next_offer_at = time.perf_counter() + _SUSPENSION_SECONDS

    @contextmanager
    def drafting(self, chunks: list[ScheduledChunk], drafted: list[ScheduledChunk]) -> Generator[None]:
        """Surround the start of a forward pass. The drafts are placeholders within, and real tokens after.

        So the host packs and starts the pass while the device is still drafting.
        """
        if self.drafter:
            self.drafter.follow(chunks)
        if not (self.drafter and drafted):
            yield
            return
        tokens = self.drafter.draft(drafted)
        _write_drafts(drafted, np.reshape(self._runner.hold_tokens(tokens.flatten()), tokens.shape))
        on_host = tokens.to("cpu", non_blocking=True)
        ready = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        yield
        if ready:
            ready.synchronize()
        _write_drafts(drafted, on_host.numpy())

    def step_started(self, chunks: list[ScheduledChunk], drafted: list[ScheduledChunk]) -> None:
        """Note a step that samples. The policy learns from the step before now, while the device is busy."""
        if not self.drafter:
            return
        if self._ended:
            self._policy.learn(self._ended)
            self._ended = None
        self._running = StepOutcome(
            sequences=len(chunks),
            rows=sum(chunk.end - chunk.start for chunk in chunks),
            kinds=[self._kinds[chunk.slot.sequence] for chunk in drafted],
            drafts=[chunk.drafts for chunk in drafted],
        )
        self._kinds = {}  # or it would keep finished sequences alive, and their adapters

    def step_ended(self, accepted: list[int]) -> None:
        """Note that the step's tokens have arrived, and how many of each chunk's drafts were right."""
        step = self._ended = self._running
        if not step:
            return
        then, steps, misses = self._previous_end
        now = self._previous_end = time.perf_counter(), self._counts["steps"], self._counts["graph_misses"]
        # The time between two ends is a step's only if one step started in it, and no graph had to be made.
        if now[1:] == (steps + 1, misses) and step.rows <= self._plan.graph_rows:
            step.seconds = now[0] - then
        if accepted:
            step.accepted = accepted
            self._counts["drafted_tokens"] += sum(step.drafts)
            self._counts["accepted_drafts"] += sum(accepted)
            self._counts["computed_tokens"] += sum(accepted)

    def pause(self) -> None:
        """Note that the engine does something else now, so that this time is not taken for a step's."""
        self._previous_end = _NO_STEP
        self._kinds = {}

    def finish(self, sequence: Sequence) -> None:
        """Let the drafter learn from a sequence that has ended."""
        if self.drafter:
            self.drafter.finish(sequence)

    def _choose(self, drafter: Drafter, running: Mapping[Sequence, Slot]) -> dict[Sequence, int]:
        rows = sum(sequence.tokens_to_compute - slot.computed for sequence, slot in running.items())
        most_drafts = min(self._plan.graph_rows - rows, MAX_VERIFIED_ROWS - len(running))
        slots = [slot for slot in running.values() if _is_decoding(slot)] if most_drafts > 0 else []
        if not slots:
            return {}
        sequences = [slot.sequence for slot in slots]
        lengths, kinds = drafter.offer(sequences, self._plan.max_drafts)
        # The token that is drawn after the last draft must fit too.
        lengths = np.minimum(lengths, [sequence.capacity - sequence.length - 1 for sequence in sequences])
        lags = [slot.lag for slot in slots]
        if self._fixed_depth:
            counts = np.where(lengths.cumsum() <= most_drafts, lengths, 0)
        elif lengths.any():
            offer = DraftOffer(lengths, kinds)
            counts = self._policy.choose(offer, len(running), rows - sum(lags), most_drafts)
        else:
            return {}
        # A slot's lag takes the place of drafts, so that no chunk is longer than the deepest draft's.
        depth = int(counts.max())
        drafts = {
            sequence: min(count, depth - lag)
            for sequence, count, lag in zip(sequences, counts.tolist(), lags, strict=True)
            if count and lag < depth
        }
        self._kinds = dict(zip(sequences, kinds.tolist(), strict=True)) if drafts else {}
        return drafts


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
        sequence.buffer[sequence.length : chunk.end] = own[: chunk.drafts]
