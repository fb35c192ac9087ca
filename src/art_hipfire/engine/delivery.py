"""Hands a step's tokens to their sequences: appends them, moves the grammars on, and streams the output."""

import math
from collections import Counter

from art_hipfire.engine.errors import as_request_error
from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.sequence import Sequence
from art_hipfire.models.masks import GrammarMasks
from hipfire_adapters.sampling import SampleChunk, SamplerError


class TokenDelivery:
    """Delivers tokens. What goes wrong for one sequence is kept in `errors`, and the others go on."""

    def __init__(self, masks: GrammarMasks, counts: Counter[str]) -> None:
        self._masks = masks
        self._counts = counts
        self.errors: dict[Sequence, SamplerError] = {}  # of the sequences that fail when the step ends
        self._streams: dict[Sequence, None] = {}  # those with tokens to send, in order

    def deliver(self, sampled: SampledTokens) -> None:
        """Put the drawn tokens in place of their placeholders. `stream` sends them on."""
        tokens = sampled.read()
        going_on = []
        for sequence, first_row in sampled.draws.first_rows.items():
            if not sequence.placeholders:  # It was aborted meanwhile.
                continue
            last_row = first_row + sequence.placeholders - 1
            try:
                for row in range(first_row, last_row + 1):
                    token = tokens[row]
                    logprob = token[1]
                    if not math.isfinite(logprob):
                        position = sampled.draws.lengths[row]
                        raise SamplerError(f"the model's logits at position {position} are not finite")
                    if sequence.params.top_logprobs:
                        token = (*token[:4], sampled.top_logprobs(row))
                    sequence.append_sampled(token)
                    # `drafts_to_check` has shown that the grammar allows this, and forces nothing after it.
                    if sequence.matcher and row < last_row:
                        sequence.matcher.take(sequence.last_token)
                if not sequence.finish:
                    going_on.append(sequence)
            except Exception as error:
                self.errors[sequence] = as_request_error(error)
        self._advance_grammars([sequence for sequence in going_on if sequence.matcher])
        streams = (x for x in going_on if x.request.stream and not x.finish and x not in self.errors)
        self._streams.update(dict.fromkeys(streams))

    def stream(self) -> None:
        """Send the tokens that have been delivered to streams. This can wait until the device has work."""
        for sequence in self._streams:
            self.send(sequence, last=False)
        self._streams.clear()

    def send(self, sequence: Sequence, last: bool) -> SampleChunk:
        """Send the sequence's caller the tokens that it has not had yet."""
        if last:
            self._streams.pop(sequence, None)
        output = sequence.take_output(last)
        self._counts["sampled_tokens"] += len(output.ids)
        sequence.deliver(output)
        return output

    def _advance_grammars(self, sequences: list[Sequence]) -> None:
        """Move each grammar past its newest token and past those that it then forces, all in step."""
        while sequences:
            matchers = [sequence.matcher for sequence in sequences if sequence.matcher]
            results = self._masks.advance(matchers, [sequence.last_token for sequence in sequences])
            forced = []
            for sequence, choices in zip(sequences, results, strict=True):
                if isinstance(choices, SamplerError):
                    self.errors[sequence] = choices
                elif sequence.follow(choices):
                    forced.append(sequence)
            sequences = forced
