"""One step of the engine: schedule, run, sample, deliver. Only the worker thread runs this code."""

import math
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from art_hipfire.engine.delivery import TokenDelivery
from art_hipfire.engine.errors import as_request_error
from art_hipfire.engine.loan import StateLoan
from art_hipfire.engine.memory import EngineSettings, plan_memory
from art_hipfire.engine.prompt_logprobs import PROMPT_LOGIT_ROWS, prompt_logprobs
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sampling import Draws, SampledTokens
from art_hipfire.engine.scheduler import Scheduler
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot
from art_hipfire.engine.speculation.speculator import Speculator
from art_hipfire.engine.speculation.verification import count_accepted, drafts_still_follow, drafts_to_check
from art_hipfire.models.decoder import Network
from art_hipfire.models.masks import GrammarMasks
from hipfire_adapters.sampling import SamplerError

COUNTERS = (
    "steps",
    "graph_replays",
    "graph_captures",
    "graph_misses",
    "mixed_adapter_steps",
    "prefill_cuts",
    "preemptions",
    "borrowings",
    "evicted_pages",
    "evicted_snapshots",
    "spilled_pages",
    "spilled_snapshots",
    "restored_pages",
    "restored_snapshots",
    "evicted_host_pages",
    "computed_tokens",
    "prompt_tokens",
    "cached_tokens",
    "sampled_tokens",
    "drafted_tokens",
    "accepted_drafts",
    "finished",
    "aborted",
    "failed",
)


class EngineCore:
    """Owns the scheduler and the model runner, and advances all sequences a step at a time."""

    def __init__(
        self, network: Network, masks: GrammarMasks, settings: EngineSettings, flush: Callable[[], None]
    ) -> None:
        """`flush` hands the output that has been delivered so far to the waiting callers."""
        self._masks = masks
        self._wake_callers = flush
        self.plan = plan_memory(network, settings)
        self.counts = Counter(dict.fromkeys(COUNTERS, 0))
        self.scheduler = Scheduler(self.plan, self.counts)
        self._runner = ModelRunner(
            network, self.plan, self.scheduler.page_table, settings.graphs, self.counts
        )
        self._speculator = Speculator(network, settings, self.plan, self._runner, self.counts)
        self._runner.warm_up()
        self._speculator.warm_up()
        self._overlap = network.device.type == "cuda" if settings.overlap is None else settings.overlap
        self._in_flight: SampledTokens | None = None  # sampled on the device, and not yet read
        self._drafted: list[Sequence] = []  # those of that step whose right drafts are yet to be counted
        self.loan = StateLoan(network, self.plan, self.scheduler, self._runner, self.counts)
        self._delivery = TokenDelivery(masks, self.counts)
        self._errors = self._delivery.errors

    @property
    def busy(self) -> bool:
        """Whether any sequence is running or waiting."""
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, or fail it if its grammar cannot start."""
        try:
            sequence.start_grammar(self._masks)
        except SamplerError as error:
            self._fail(sequence, error)
        else:
            self.scheduler.waiting.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Drop a sequence whose caller has gone. The cache keeps what was computed for it."""
        if sequence in self.scheduler.running or sequence in self.scheduler.waiting:
            held = sequence.held_output()
            self.counts.update(aborted=1, sampled_tokens=len(held.ids) if held else 0)
        self.scheduler.remove(sequence)
        sequence.placeholders = 0

    def step(self) -> None:
        """Run one step, and deliver the tokens that are ready.

        With overlap, the previous step's tokens are delivered only after this step has started on the device.
        If one of them ends its sequence, that final token has then been computed too, which the
        conversation's next turn needs anyway. Drafts that the host makes must follow known tokens, so a step
        with those does not overlap.
        """
        self.loan.borrow()
        self.scheduler.admit()
        drafts = self._speculator.choose(self.scheduler.running)
        may_overlap = self._overlap and (self._speculator.on_device or not drafts)
        if self._in_flight and not may_overlap:
            self._deliver_in_flight()
            self._retire()
            drafts = self._speculator.choose(self.scheduler.running)
            may_overlap = not drafts
        chunks = self.scheduler.schedule(drafts)
        # The delta rule walks a chunk's tokens in order, so the longest chunks start first.
        ordered = sorted(chunks, key=lambda chunk: chunk.start - chunk.end)
        verified: list[ScheduledChunk] = []
        request_error = None
        try:
            self._prepare(ordered)
            # Up to here the device was busy with the last step. `_verify` waits for it, if it had drafts.
            verified = self.scheduler.schedule_verified(self._verify(), drafts)
            self._run(ordered + verified)
        except Exception as error:
            request_error = as_request_error(error)
            self._recover(verified + chunks, request_error)
        else:
            done = [chunk for chunk in chunks + verified if not chunk.slot.unverified]
            self.scheduler.manager.commit(done, failed=self._errors)
        if not may_overlap:
            self._deliver_in_flight()
        self._retire()
        if request_error and self.loan.states:  # The next step tries a smaller loan.
            self._speculator.pause()
            self.loan.give_back()

    def flush(self) -> None:
        """Hand all delivered tokens to the waiting callers."""
        self._delivery.stream()
        self._wake_callers()

    def return_memory(self, *, spill: bool = True) -> None:
        """Give back what was borrowed from the trainer. Call this before any job, and when idle.

        With `spill`, the snapshots in that memory move to the host.
        """
        self._speculator.pause()
        if not self.busy:
            self.loan.allow()
        elif self.loan.states:  # Borrowing again within a busy spell would move the pools for every job.
            self.loan.forbid()
        self.loan.give_back(spill=spill)

    def _prepare(self, chunks: list[ScheduledChunk]) -> None:
        """Get the device ready for these chunks, and for the slots that will join them once verified."""
        joining = self.scheduler.unverified() if self._drafted else []
        if chunks or joining:
            self._runner.prepare(chunks + joining, self.scheduler.cache.transfers)
            self._speculator.follow(chunks)

    def _run(self, chunks: list[ScheduledChunk]) -> None:
        """Start the forward pass, deliver the previous step's tokens, and start sampling."""
        if not self._overlap:
            self.flush()
        drafted = [chunk for chunk in chunks if chunk.drafts]
        drafts = self._speculator.drafts_for(drafted) if drafted else None
        hidden = None
        if chunks:
            self.counts["steps"] += 1
            self._runner.transfer(self.scheduler.cache.transfers)
            hidden = self._runner.run(chunks, drafts.ids(drafted) if drafts else None)
        # The callers that this wakes compete for the interpreter, so the device gets its work before that.
        self.flush()
        self._deliver_in_flight()
        if hidden is None:
            return
        drafted = [x for x in drafted if drafts_still_follow(x) and x.slot.sequence not in self._errors]
        sampled = self._sample(chunks, drafts.read(drafted) if drafts else {}, hidden)
        if not sampled:
            return
        self._speculator.step_started(chunks, drafted, sampled)
        placeholders = self._runner.hold_tokens(sampled.tokens)
        for sequence, row in sampled.draws.first_rows.items():
            sequence.append_placeholder(placeholders[row])
        for chunk in drafted:
            chunk.slot.unverified = chunk
        self._in_flight = sampled
        self._drafted = [chunk.slot.sequence for chunk in drafted]

    def _sample(
        self, chunks: list[ScheduledChunk], drafts: dict[Sequence, list[int]], hidden: Tensor
    ) -> SampledTokens | None:
        """Start a draw after each sequence's last known token, and after each draft that may be accepted."""
        checked = drafts_to_check(drafts, self._masks)
        rows = []  # of `hidden`, to sample from
        slots = []
        draws = Draws()
        end_row = 0
        for chunk in chunks:
            slot, start, end, _, _, drafted = chunk
            end_row += end - start
            sequence = slot.sequence
            if sequence.scores_prompt:
                self._score_prompt(chunk, hidden[end_row - end + start : end_row])
            elif end - drafted == sequence.length and not sequence.finish and sequence not in self._errors:
                draws.add(sequence)
                rows.append(end_row - drafted - 1)
                slots.append(slot)
                for draft, mask in checked.get(sequence, ()):
                    draws.add_draft(draft, mask)
                    rows.append(rows[-1] + 1)
                    slots.append(slot)
        if not rows:
            return None
        logits = self._runner.logits(self._runner.select_rows(hidden, rows), slots)
        return SampledTokens(self._masks.ban(logits), draws)

    def _recover(self, chunks: list[ScheduledChunk], error: SamplerError) -> None:
        """Send the sequences of a step that ran out of memory back to the queue."""
        self._deliver_in_flight()
        self.scheduler.abandon(chunks)
        if any(chunk.drafts for chunk in chunks):  # The drafts may be to blame, so all are retried without.
            self._speculator.suspend()
        elif chunks and not self.loan.states:  # Otherwise the loan is to blame, and all are retried.
            # Only the largest chunk's request fails. The others are retried in a step that is smaller.
            self._errors[max(chunks, key=lambda chunk: chunk.end - chunk.start).slot.sequence] = error

    def _score_prompt(self, chunk: ScheduledChunk, hidden: Tensor) -> None:
        """Record the logprobs of the prompt tokens that a chunk's hidden states predict."""
        sequence = chunk.slot.sequence
        # After a preemption, the chunk may begin with rows that have been scored already.
        for start in range(len(sequence.prompt_logprobs), chunk.end, PROMPT_LOGIT_ROWS):
            rows = hidden[start - chunk.start :][:PROMPT_LOGIT_ROWS]
            logits = self._masks.ban(self._runner.logits(rows, [chunk.slot] * len(rows)))
            tokens = sequence.tokens[start + 1 :][: len(rows)]
            scored = prompt_logprobs(logits, tokens, sequence.request.prompt_logprobs or 0)
            if not all(math.isfinite(token.logprob) for token in scored):
                self._errors[sequence] = SamplerError("the model's logits in the prompt are not finite")
                return
            sequence.prompt_logprobs += scored

    def _verify(self) -> list[Slot]:
        """Wait for the last step's drafts to be checked, and move its slots past the right ones.

        Returns those slots. Their new tokens are placeholders until they are delivered.
        """
        sequences = self._drafted
        if not (self._in_flight and sequences):
            return []
        self._drafted = []
        # These lack any that were aborted or preempted meanwhile. The oldest get the next drafts first.
        chunks = self.scheduler.unverified()
        accepted = dict(zip(sequences, count_accepted(self._in_flight, sequences), strict=True))
        self._speculator.step_verified(list(accepted.values()))
        for sequence, count in accepted.items():
            if count and sequence.placeholders:  # A sequence's draws have consecutive placeholders.
                sequence.append_placeholder(sequence.last_token + count, count)
        for chunk in chunks:
            self.scheduler.manager.commit_verified(chunk, accepted[chunk.slot.sequence])
        return [chunk.slot for chunk in chunks]

    def _deliver_in_flight(self) -> None:
        """Wait for the tokens that stand behind placeholders, and deliver them."""
        self._verify()
        sampled = self._in_flight
        self._in_flight = None
        if sampled:
            sampled.wait()
            self._speculator.step_ended()
            self._delivery.deliver(sampled)

    def _retire(self) -> None:
        """Answer the sequences that have failed or finished."""
        while self._errors:
            self._fail(*self._errors.popitem())
        for sequence in self.scheduler.finished():
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._speculator.finish(sequence)
        cached = self._delivery.send(sequence, last=True).cached_tokens
        self.counts.update(finished=1, prompt_tokens=sequence.prompt_length, cached_tokens=cached)

    def _fail(self, sequence: Sequence, error: SamplerError) -> None:
        self._delivery.stream()  # so that the sequence's earlier tokens come before its error
        self.scheduler.remove(sequence, keep=False)
        self.counts["failed"] += 1
        sequence.deliver(error)
