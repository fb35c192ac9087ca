"""From a trajectory's turns to the token sequences that the network runs, and the tokens to score."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.masks import GrammarMasks, Mask
from art_hipfire.models.reshaping import Reshaping
from art_hipfire.models.tokens import Tokens
from art_hipfire.train.grammar_replay import GrammarReply, replay_grammars

# A turn is compared with this many of its trajectory's latest sequences, since several agents may alternate.
_OPEN_SEQUENCES = 8


@dataclass(frozen=True)
class TurnTokens:
    """The tokens of one sampled turn or of one supervised target, and the settings that shaped its logits.

    `follows` is the index of an earlier turn of the trajectory, which no other turn follows. `prompt` then
    holds only the tokens after that turn's `ids`, so that a long trajectory stores its history once.
    """

    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    temperature: float = 1.0
    grammar: str | None = None
    stop_ids: tuple[int, ...] = ()
    follows: int | None = None
    reshaping: Reshaping | None = None
    kept_counts: tuple[int, ...] = ()  # how many tokens the truncation kept at each of `ids`, if known


class ReshapedDraw(NamedTuple):
    """How one token was drawn under a bias, a penalty or a truncation."""

    reshaping: Reshaping
    output: Tokens  # the earlier tokens of its turn
    token: int
    kept_count: int | None  # 0 without a truncation; None if the sampler did not report on the draw
    context: Tokens  # for a repetition penalty: each token that comes before it, at least once

    def key(self) -> tuple[int, int, int, int | None]:
        """Tells the draws at one node of a prefix tree apart. `MaskReplayer` interns the reshapings."""
        return id(self.reshaping), len(self.output), self.token, self.kept_count


class Targets(NamedTuple):
    """Tokens that have a logprob, as arrays with one entry for each."""

    positions: np.ndarray  # of the token that predicts it; ascending within a sequence
    tokens: np.ndarray
    output_indices: np.ndarray  # among its trajectory's sampled tokens
    scales: np.ndarray  # 1 / temperature
    masks: np.ndarray  # of `Mask | None`
    draws: np.ndarray  # of `ReshapedDraw | None`
    kinds: np.ndarray  # at one node of a prefix tree, targets of one kind have one distribution

    @classmethod
    def plain(cls, positions: np.ndarray, tokens: np.ndarray, scale: float = 1.0, kind: int = 0) -> "Targets":
        """Targets with no mask and no reshaping, whose output indices count from 0."""
        count = len(tokens)
        scales = np.full(count, scale, np.float32)
        nothing = np.full(count, None)
        return cls(
            positions,
            tokens.astype(np.int64),
            np.arange(count),
            scales,
            nothing,
            nothing,
            np.full(count, kind),
        )

    @classmethod
    def join(cls, parts: Iterable["Targets"]) -> "Targets":
        """The targets of all parts, in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, index: np.ndarray | slice) -> "Targets":
        """Some of the targets."""
        return Targets(*(column[index] for column in self))

    def after(self, outputs: int) -> "Targets":
        """The same targets, with `outputs` more sampled tokens before them."""
        return self._replace(output_indices=self.output_indices + outputs)

    def at_rows(self, start: int, rows: np.ndarray) -> "Targets":
        """Those at the `len(rows)` positions from `start`, with those rows in place of their positions."""
        inside = self.select(slice(*self.positions.searchsorted([start, start + len(rows)])))
        return inside._replace(positions=rows[inside.positions - start])


@dataclass
class ScoredSequence:
    """Turns that extend one another, as one token sequence with its targets."""

    pieces: list[Tokens] = field(default_factory=list)
    length: int = 0
    targets: list[Targets] = field(default_factory=list)  # of each turn

    def tokens(self) -> Tokens:
        """The whole sequence."""
        return np.concatenate(self.pieces)


def chain(turns: Iterable[TurnTokens]) -> tuple[TurnTokens, ...]:
    """Shortens each whole prompt that extends an earlier turn to the tokens that it adds."""
    chained: list[TurnTokens] = []
    open_ends: dict[int, tuple[int, ...]] = {}  # the whole sequence of each turn that none follows yet
    for index, turn in enumerate(turns):
        for earlier, tokens in reversed(open_ends.items()):
            if turn.prompt[: len(tokens)] == tokens:
                chained.append(replace(turn, prompt=turn.prompt[len(tokens) :], follows=earlier))
                del open_ends[earlier]
                break
        else:
            chained.append(turn)
        open_ends[index] = turn.prompt + turn.ids
        if len(open_ends) > _OPEN_SEQUENCES:
            del open_ends[next(iter(open_ends))]
    return tuple(chained)


def _reply(turn: TurnTokens) -> GrammarReply:
    return GrammarReply(turn.grammar or "", turn.stop_ids, turn.ids)


class MaskReplayer:
    """Finds the mask under which each token was drawn, for one batch."""

    def __init__(self, config: DecoderConfig, masks: GrammarMasks, turns: Iterable[TurnTokens]) -> None:
        """`turns` are all of the batch's."""
        self._config = config
        self._distinct_reshapings: dict[Reshaping, Reshaping] = {}
        self._choices = replay_grammars(masks, [_reply(turn) for turn in turns if turn.grammar])
        self._kinds: dict[tuple, int] = {}
        self._is_banned = np.zeros(config.vocab, bool)
        self._is_banned[list(masks.banned)] = True

    def sequences(self, turns: Sequence[TurnTokens]) -> list[ScoredSequence]:
        """One trajectory's sequences. Raises ValueError for a turn that this model cannot have drawn."""
        sequences: list[ScoredSequence] = []
        open_ends: dict[int, ScoredSequence] = {}
        outputs = 0
        for index, turn in enumerate(turns):
            check_cancelled()
            if turn.follows is None:
                sequence = ScoredSequence()
                sequences.append(sequence)
            else:
                sequence = open_ends.pop(turn.follows)
            self._extend(sequence, turn, outputs)
            open_ends[index] = sequence
            outputs += len(turn.ids)
        return sequences

    def _extend(self, sequence: ScoredSequence, turn: TurnTokens, first_output: int) -> None:
        prompt_length = sequence.length + len(turn.prompt)
        if not prompt_length:
            raise ValueError("a sample needs a prompt of at least one token")
        tokens = np.array(turn.prompt + turn.ids, np.int64)
        self._check(turn, tokens, sequence.length + len(tokens))
        sequence.pieces.append(tokens.astype(np.int32))
        sequence.length += len(tokens)

        scale = 1 / (turn.temperature or 1.0)
        output = sequence.pieces[-1][len(turn.prompt) :]
        positions = np.arange(len(output)) + prompt_length - 1
        targets = Targets.plain(positions, output, scale, self._kind(scale, None, None)).after(first_output)
        # A forced token has no logprob. Nor has a banned token, which only another server can have drawn.
        free = ~self._is_banned[output]
        if turn.grammar or turn.reshaping:
            masks = self._choices[_reply(turn)] if turn.grammar else [None] * len(output)
            draws = self._draws(turn, sequence)
            free &= np.array([not isinstance(mask, int) for mask in masks], bool)
            kinds = [self._kind(scale, mask, draw) for mask, draw in zip(masks, draws, strict=True)]
            targets = targets._replace(
                masks=np.fromiter(masks, object),
                draws=np.fromiter(draws, object),
                kinds=np.array(kinds, np.int64),
            )
        sequence.targets.append(targets.select(free))

    def _kind(self, scale: float, mask: Mask | int | None, draw: ReshapedDraw | None) -> int:
        return self._kinds.setdefault((scale, id(mask), draw and draw.key()), len(self._kinds))

    def _draws(self, turn: TurnTokens, sequence: ScoredSequence) -> Sequence[ReshapedDraw | None]:
        if turn.reshaping is None:
            return [None] * len(turn.ids)
        reshaping = self._distinct_reshapings.setdefault(turn.reshaping, turn.reshaping)
        if not all(0 <= token < self._config.vocab for token, _ in reshaping.logit_bias):
            raise ValueError(f"a sample's logit_bias has a token id outside 0 to {self._config.vocab - 1}")
        output = sequence.pieces[-1][len(turn.prompt) :]
        context = output
        if reshaping.repetition_penalty != 1:  # Each turn keeps a copy, so the prompt's repeats are left out.
            context = np.concatenate([np.unique(sequence.tokens()[: sequence.length - len(output)]), output])
        start = len(context) - len(output)
        counts = turn.kept_counts or [None] * len(turn.ids)
        return [
            ReshapedDraw(reshaping, output[:offset], token, count, context[: start + offset])
            for offset, (token, count) in enumerate(zip(turn.ids, counts, strict=True))
        ]

    def _check(self, turn: TurnTokens, tokens: np.ndarray, length: int) -> None:
        config = self._config
        if len(tokens) and (tokens.min() < 0 or tokens.max() >= config.vocab):
            raise ValueError(f"a sample has a token id outside 0 to {config.vocab - 1}")
        if length > config.context:
            raise ValueError(f"a sample of {length} tokens exceeds the model's context of {config.context}")
        if not 0 <= turn.temperature < math.inf:
            raise ValueError(f"a sample has the temperature {turn.temperature}")
