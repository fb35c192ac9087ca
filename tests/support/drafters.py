"""Drafters that know the answer, and are as often right as a test wants."""

import random

import numpy as np
import torch

from art_hipfire.engine.speculation import speculator
from art_hipfire.engine.speculation.drafter import DraftOffer
from art_hipfire.engine.speculation.verification import count_accepted


class OracleDrafter:
    """Drafts each token of `answers[request]` with probability `accuracy`, and else another token."""

    prior_acceptance = np.array([0.7])

    def __init__(self, answers, accuracy, vocab, runs_model):
        self.answers, self.accuracy, self.vocab, self.runs_model = answers, accuracy, vocab, runs_model
        self.rng = random.Random(0)

    def offer(self, sequences, depth):
        lengths = [depth if self.accuracy in (0, 1) else self.rng.randint(0, depth) for _ in sequences]
        return DraftOffer(np.array(lengths), np.zeros(len(sequences), int))

    def draft(self, slots, depth, sampled):
        sequences = [slot.sequence for slot in slots]
        unread = [1 + n for n in count_accepted(sampled, sequences)] if sampled else [0] * len(slots)
        drafts = [
            [self._guess(x, n + i) for i in range(depth)] for x, n in zip(sequences, unread, strict=True)
        ]
        return torch.tensor(drafts, dtype=torch.int32, device=sampled.tokens.device if sampled else "cpu")

    def _guess(self, sequence, ahead):
        answer = self.answers[sequence.request]
        right = answer[min(sequence.length - sequence.prompt_length + ahead, len(answer) - 1)]
        if self.rng.random() < self.accuracy:
            return right
        # A neighbour often passes the same grammar, so that the draw is what rejects it.
        return (right + self.rng.choice((1, -1, self.rng.randrange(1, self.vocab)))) % self.vocab

    def follow(self, chunks):
        pass

    def finish(self, sequence):
        pass

    def warm_up(self):
        pass


def use_oracle(monkeypatch, answers, accuracy, runs_model=False):
    """Gives every later engine that speculates an `OracleDrafter`. With `runs_model`, steps overlap."""

    def new_drafter(network, settings, plan, runner):
        if settings.speculate == "off":
            return None
        return OracleDrafter(answers, accuracy, network.config.vocab, runs_model)

    monkeypatch.setattr(speculator, "new_drafter", new_drafter)
