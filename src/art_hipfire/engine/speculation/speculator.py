"""Joins a drafter and the depth policy to the engine's steps, and measures what the policy needs."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from art_hipfire.engine.errors import as_request_error
from art_hipfire.engine.memory import MAX_VERIFIED_ROWS, EngineSettings, MemoryPlan
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.draft_tokens import DraftTokens
from art_hipfire.engine.speculation.drafter import Drafter
from art_hipfire.engine.speculation.mtp import MtpDrafter
from art_hipfire.engine.speculation.ngram import NgramDrafter
from art_hipfire.engine.speculation.policy import DepthPolicy, StepOutcome
from art_hipfire.models.decoder import Network

_FRUITLESS_SHARE = 0.02  # the most of the engine's time that may go into offers which lead to no draft
_SUSPENSION_SECONDS = 10.0  # without drafts, after a step with drafts ran out of memory


class _Wanted(NamedTuple):
    """The drafts that the policy wants of one sequence."""

    count: int
    kind: int


class _StepEnd(NamedTuple):
    """When a step's tokens arrived, with the engine's counts of steps and of graph misses by then."""

    time: float
    steps: int
    misses: int
    drafted: bool


_NO_STEP = _StepEnd(0.0, 0, -1, False)


class Speculator:
    """Decides which sequences get drafts in a step, and gets those from the drafter."""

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
        # Drafts that are made on the device need not wait for the host to read the tokens before them.
        self.on_device = bool(self.drafter and self.drafter.runs_model)
        self._fixed_depth = settings.draft_depth is not None
        self._plan = plan
        self._runner = runner
        self._counts = counts
        self._next_offer_at = 0.0
        # The shorter of the last two counts, since one may include a wait for the interpreter.
        self._offer_seconds = deque([0.0], maxlen=2)
        self._wanted: dict[Sequence, _Wanted] = {}  # for the next step
        self._device_drafts: DraftTokens | None = None
        self._running: StepOutcome | None = None  # the step that started last
        self._ended: StepOutcome | None = None  # a step that the policy has yet to learn from
        self._previous_end = _NO_STEP

    def warm_up(self) -> None:
        """Compile the drafter's kernels."""
        if self.drafter:
            self.drafter.warm_up()

    def choose(self, running: Mapping[Sequence, Slot]) -> dict[Sequence, int]:
        """Return the most drafts that the next step should verify for each sequence."""
        if self.drafter and not self.on_device:
            self._ask(self.drafter, filter(_is_decoding, running.values()), len(running))
        if not self._wanted:
            return {}
        room = self._most_drafts(len(running))
        drafts = {}
        for sequence, (count, _) in self._wanted.items():
            slot = running.get(sequence)
            if slot and room > 0 and (slot.unverified or _is_decoding(slot)):
                drafts[sequence] = min(count, room)
                room -= count
        return drafts

    def suspend(self) -> None:
        """Draft nothing for a while."""
        self._drop_drafts()
        self._next_offer_at = time.perf_counter() + _SUSPENSION_SECONDS

    def follow(self, chunks: list[ScheduledChunk]) -> None:
        """Tell the drafter of chunks that are about to run."""
        if self.drafter:
            self.drafter.follow(chunks)

    def drafts_for(self, drafted: list[ScheduledChunk]) -> DraftTokens:
        """Return the scheduled chunks' drafts. The host makes its own only now, and only those."""
        assert self.drafter
        if self._device_drafts:
            return self._device_drafts
        slots = [chunk.slot for chunk in drafted]
        return DraftTokens(slots, self.drafter.draft(slots, max(x.drafts for x in drafted), None), None)

    def step_started(
        self, chunks: list[ScheduledChunk], drafted: list[ScheduledChunk], sampled: SampledTokens
    ) -> None:
        """Note a step that samples. While the device is busy, learn from the last and draft for the next."""
        if not self.drafter:
            return
        if self._ended:
            self._policy.learn(self._ended)
            self._ended = None
        if self._wanted and not drafted:  # It paid for drafts and checks none, so its time says nothing.
            self._previous_end = _NO_STEP
        self._running = StepOutcome(
            sequences=len(chunks),
            rows=sum(chunk.end - chunk.start for chunk in chunks),
            kinds=[self._wanted[chunk.slot.sequence].kind for chunk in drafted],
            drafts=[chunk.drafts for chunk in drafted],
        )
        self._drop_drafts()
        if self.on_device:
            try:
                self._draft_on_device(self.drafter, chunks, sampled)
            except Exception as error:
                as_request_error(error)  # raises, unless memory ran out
                self.suspend()

    def step_verified(self, accepted: list[int]) -> None:
        """Note how many of each chunk's drafts were right."""
        assert self._running
        self._running.accepted = accepted
        self._counts["drafted_tokens"] += sum(self._running.drafts)
        self._counts["accepted_drafts"] += sum(accepted)
        self._counts["computed_tokens"] += sum(accepted)

    def step_ended(self) -> None:
        """Note that the step's tokens have arrived."""
        step = self._ended = self._running
        if not step:
            return
        last = self._previous_end
        end = _StepEnd(
            time.perf_counter(), self._counts["steps"], self._counts["graph_misses"], bool(step.drafts)
        )
        self._previous_end = end
        # The time between two ends is a step's only if one step started in it, and no graph had to be made.
        # A plain step after drafts waited for the host, and would make plain steps look slower than they are.
        is_typical = (end.steps, end.misses) == (last.steps + 1, last.misses) and end.drafted >= last.drafted
        if is_typical and step.rows <= self._plan.graph_rows:
            step.seconds = end.time - last.time

    def pause(self) -> None:
        """Note that the engine does something else now, so that this time is not taken for a step's."""
        self._previous_end = _NO_STEP
        self._drop_drafts()

    def finish(self, sequence: Sequence) -> None:
        """Let the drafter learn from a sequence that has ended."""
        if self.drafter:
            self.drafter.finish(sequence)

    def _ask(self, drafter: Drafter, candidates: Iterable[Slot], running: int) -> None:
        """Get the drafter's offer, and let the policy decide how much of it is wanted."""
        self._wanted = {}
        started = time.perf_counter()
        most_drafts = self._most_drafts(running)
        # While the policy needs a plain step it refuses every offer, and a refusal delays the next offer.
        needs_plain_step = not self._fixed_depth and self._policy.costs.needs_plain_step
        if needs_plain_step or most_drafts <= 0 or started < self._next_offer_at:
            return
        sequences = [slot.sequence for slot in candidates]
        if not sequences:
            return
        offer = drafter.offer(sequences, self._plan.max_drafts)
        if self._fixed_depth:
            counts = np.where(offer.lengths.cumsum() <= most_drafts, offer.lengths, 0)
        else:
            counts = self._policy.choose(offer, running, most_drafts)
        self._offer_seconds.append(time.perf_counter() - started)
        offered = zip(sequences, map(_Wanted, counts.tolist(), offer.kinds.tolist()), strict=True)
        self._wanted = {sequence: wanted for sequence, wanted in offered if wanted.count}
        if not self._wanted and not self._fixed_depth:
            self._next_offer_at = started + min(self._offer_seconds) / _FRUITLESS_SHARE

    def _draft_on_device(
        self, drafter: Drafter, chunks: list[ScheduledChunk], sampled: SampledTokens
    ) -> None:
        """Start the drafts that follow the draws of a step that is still running."""
        drawing = (chunk.slot for chunk in chunks if chunk.slot.sequence in sampled.draws.first_rows)
        self._ask(drafter, drawing, len(chunks))
        if self._wanted:
            slots = [chunk.slot for chunk in chunks if chunk.slot.sequence in self._wanted]
            tokens = drafter.draft(slots, max(wanted.count for wanted in self._wanted.values()), sampled)
            self._device_drafts = DraftTokens(slots, tokens, self._runner)

    def _drop_drafts(self) -> None:
        """Those that stayed would keep finished sequences alive, and their adapters."""
        self._wanted = {}
        self._device_drafts = None

    def _most_drafts(self, sequences: int) -> int:
        return min(self._plan.graph_rows, MAX_VERIFIED_ROWS) - sequences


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
