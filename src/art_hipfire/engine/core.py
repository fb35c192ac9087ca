"""One step of the engine: schedule, run, sample, deliver. Only the worker thread runs this code."""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from art_hipfire.engine.delivery import TokenDelivery
from art_hipfire.engine.errors import as_request_error
from art_hipfire.engine.memory import EngineSettings, plan_memory
from art_hipfire.engine.prompt_logprobs import PROMPT_LOGIT_ROWS, prompt_logprobs
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sampling import Draws, SampledTokens
from art_hipfire.engine.scheduler import Scheduler
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk
from art_hipfire.engine.speculation.speculator import Speculator
from art_hipfire.engine.speculation.verification import count_accepted, masks_after_drafts
from art_hipfire.models.decoder import Network
from art_hipfire.models.masks import GrammarMasks
from hipfire_adapters.sampling import SamplerError

_COUNTERS = (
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
        self._network = network
        self._masks = masks
        self._flush = flush
        self.plan = plan_memory(network, settings)
        self.counts = Counter(dict.fromkeys(_COUNTERS, 0))
        self.scheduler = Scheduler(self.plan, self.counts)
        self._runner = ModelRunner(
            network, self.plan, self.scheduler.page_table, settings.graphs, self.counts
        )
        self._speculator = Speculator(network, settings, self.plan, self._runner, self.counts)
        self._runner.warm_up()
        self._speculator.warm_up()
        self._overlap = network.device.type == "cuda" if settings.overlap is None else settings.overlap
        self._in_flight: SampledTokens | None = None  # sampled on the device, and not yet read
        self.borrowing = False  # whether the state pools reach into the trainer's share of memory
        self._may_borrow = True  # off after a loan that failed or was called in, until the engine is idle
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
        sequence.has_placeholder = False

    def step(self) -> None:
        """Run one step, and deliver the tokens that are ready.

        With overlap, the previous step's tokens are read only after this step has started on the device. If
        one of them ends its sequence, that final token has then been computed too, which the conversation's
        next turn needs anyway. A step with drafts does not overlap, because the next step's positions
        depend on how many of them were right.
        """
        self._borrow_memory()
        self.scheduler.admit()
        drafts = self._speculator.choose(self.scheduler.running)
        if drafts and self._in_flight:  # Drafts must follow known tokens, so wait for those and ask again.
            self._deliver_in_flight()
            self._retire()
            drafts = self._speculator.choose(self.scheduler.running)
        chunks = self.scheduler.schedule(drafts)
        # The delta rule walks a chunk's tokens in order, so the longest chunks start first.
        ordered = sorted(chunks, key=lambda chunk: chunk.start - chunk.end)
        drafted = [chunk for chunk in ordered if chunk.drafts] if drafts else []
        sampled = None
        request_error = None
        self.counts["steps"] += bool(chunks)
        try:
            sampled = self._run(ordered, drafted)
        except Exception as error:
            request_error = as_request_error(error)
            self._deliver_in_flight()
            self.scheduler.abandon(chunks)
            if drafted:  # The drafts may be to blame, so all are retried without any.
                self._speculator.suspend()
            elif not self.borrowing:  # Otherwise the loan is to blame, and all are retried without it.
                # Only the largest chunk's request fails. The others are retried in a step that is smaller.
                self._errors[ordered[0].slot.sequence] = request_error
        else:
            plain = [chunk for chunk in chunks if not chunk.drafts] if drafted else chunks
            self.scheduler.manager.commit(plain, failed=self._errors)
        if sampled and (drafted or not self._overlap):
            self._verify(sampled, drafted)
        elif sampled:
            self._in_flight = sampled
            placeholders = self._runner.hold_tokens(sampled.tokens)
            for sequence, placeholder in zip(sampled.sequences, placeholders, strict=True):
                sequence.append_placeholder(placeholder)
        self._retire()
        if request_error and self.borrowing:
            self.return_memory()

    def return_memory(self, *, spill: bool = True) -> None:
        """Give back what was borrowed from the trainer. Call this before any job, and when idle.

        With `spill`, the snapshots in that memory move to the host.
        """
        self._speculator.pause()
        # Borrowing again within a busy spell would move the pools for every job.
        self._may_borrow = not self.busy or (self._may_borrow and not self.borrowing)
        if self.borrowing:
            self.borrowing = False
            self.scheduler.shrink(spill=spill)
            self._runner.resize_states(self.plan.states, self.scheduler.cache.transfers)

    def _borrow_memory(self) -> None:
        """Enlarge the state pools if more sequences have come than their own slots can take."""
        plan = self.plan
        crowded = len(self.scheduler.running) + len(self.scheduler.waiting) > plan.own_slots
        if self.borrowing or not (crowded and plan.borrowed_states and self._may_borrow):
            return
        # A teacher or another process may hold the memory, and a loan that cannot fit must not fill the card.
        on_gpu = self._network.device.type == "cuda"
        if on_gpu and self._network.free_bytes() < plan.borrowed_states * plan.state_bytes:
            self._may_borrow = False
            return
        self.borrowing = True
        try:
            self._runner.resize_states(plan.states + plan.borrowed_states, self.scheduler.cache.transfers)
        except torch.OutOfMemoryError:  # moving a pool needs room for both copies
            self.return_memory()
        else:
            self.scheduler.grow()
            self.counts["borrowings"] += 1

    def _run(self, chunks: list[ScheduledChunk], drafted: list[ScheduledChunk]) -> SampledTokens | None:
        """Start the forward pass, deliver the previous step's tokens, and start sampling."""
        if not self._overlap:
            self._flush()
        hidden = None
        if chunks:
            self._runner.prepare(chunks, self.scheduler.cache.transfers)
            with self._speculator.drafting(chunks, drafted):
                hidden = self._runner.run(chunks)
        # The callers that this wakes compete for the interpreter, so the device gets its work before that.
        self._flush()
        self._deliver_in_flight()
        if hidden is None:
            return None
        draft_masks = masks_after_drafts(drafted, self._masks)
        rows = []  # of `hidden`, to sample from
        slots = []
        draws = Draws([], [], [])
        end = 0
        for chunk in chunks:
            start = end
            end += chunk.end - chunk.start
            sequence = chunk.slot.sequence
            if sequence.scores_prompt:
                self._score_prompt(chunk, hidden[start:end])
            elif chunk.end >= sequence.length and not sequence.finish and sequence not in self._errors:
                # One draw follows the last known token, and one follows each draft that may be accepted.
                for length, mask in enumerate(draft_masks.get(sequence) or [sequence.mask], sequence.length):
                    rows.append(end - 1 - chunk.end + length)
                    slots.append(chunk.slot)
                    draws.sequences.append(sequence)
                    draws.lengths.append(length)
                    draws.masks.append(mask)
        if not rows:
            return None
        logits = self._runner.logits(self._runner.select_rows(hidden, rows), slots)
        sampled = SampledTokens(self._masks.ban(logits), draws)
        self._speculator.step_started(chunks, drafted, sampled)
        return sampled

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

    def _verify(self, sampled: SampledTokens, drafted: list[ScheduledChunk]) -> None:
        """Wait for a step's tokens, undo its wrong drafts if it had any, and deliver the rest."""
        tokens = sampled.read()
        verdicts = count_accepted(sampled.sequences, tokens)
        accepted = [verdicts[chunk.slot.sequence][1] for chunk in drafted]
        self._speculator.step_ended(accepted)
        for chunk, count in zip(drafted, accepted, strict=True):
            self.scheduler.manager.commit_verified(chunk, valid_end=chunk.slot.sequence.length + count)
        self._delivery.deliver_verified(sampled, tokens, verdicts)

    def _deliver_in_flight(self) -> None:
        """Wait for the tokens that stand behind placeholders, and deliver them."""
        sampled = self._in_flight
        self._in_flight = None
        if sampled:
            tokens = sampled.read()
            self._speculator.step_ended(accepted=[])
            # A sequence that was aborted meanwhile has lost its placeholder.
            rows = [row for row, sequence in enumerate(sampled.sequences) if sequence.has_placeholder]
            self._delivery.deliver(sampled, tokens, rows)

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
        self.scheduler.remove(sequence, keep=False)
        self.counts["failed"] += 1
        sequence.deliver(error)
