"""Drafters that know the answer, and are as often right as a test wants."""

import random

import numpy as np
import torch

from art_hipfire.engine.speculation import speculator
from art_hipfire.engine.speculation.drafter import DraftOffer


class OracleDrafter:
    """Drafts each token of `answers[request]` with probability `accuracy`, and else another token."""

    runs_model = False
    prior_acceptance = np.array([0.7])

    def __init__(self, answers, accuracy, vocab):
        self.answers, self.accuracy, self.vocab = answers, accuracy, vocab
        self.rng = random.Random(0)

    def offer(self, sequences, depth):
        lengths = [depth if self.accuracy in (0, 1) else self.rng.randint(0, depth) for _ in sequences]
        return DraftOffer(np.array(lengths), np.zeros(len(sequences), int))

    def draft(self, chunks):
        depth = max(chunk.drafts for chunk in chunks)
        return torch.tensor([[self._guess(chunk.slot.sequence, i) for i in range(depth)] for chunk in chunks])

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


def use_oracle(monkeypatch, answers, accuracy):
    """Gives every later engine that speculates an `OracleDrafter`."""

    def new_drafter(network, settings, plan, runner):
        return None if settings.speculate == "off" else OracleDrafter(answers, accuracy, network.config.vocab)

    monkeypatch.setattr(speculator, "new_drafter", new_drafter)
