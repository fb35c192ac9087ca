"""Which tokens may come next. The engine samples under these masks, and the trainer replays them."""

import copy
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from hipfire_adapters.sampling import InvalidSampleError
from hipfire_adapters.schemas.compiled_grammar import CompiledGrammar, lexer_failed
from hipfire_adapters.schemas.lark import LIMITS, end_of_opening_text
from hipfire_kernels.layout import upload

Mask = NDArray[np.int32]  # One bit for each token, which is set if the token is allowed.

_THREADS = min(4, os.cpu_count() or 1)  # that compute the masks of one step
_MATCHERS_PER_COPY = 8  # that a grammar starts before it is compiled for one more thread
_FEWEST_FOR_THREADS = 8  # masks; fewer are computed in less time than it takes to wake the threads


@dataclass
class _OpeningText:
    """The free text that opens a grammar. Between two of its characters, the mask is always the same."""

    tokenizer: LLTokenizer
    end: int  # the token that follows the text
    mask: Mask | None = None  # once a matcher has computed it

    def goes_on_with(self, token: int) -> bool:
        """Whether the token is text, and is made of whole characters."""
        if self.mask is None or token == self.end or not allows(self.mask, token):
            return False
        try:
            return bool(self.tokenizer.decode_bytes([token]).decode())
        except UnicodeDecodeError:
            return False


def banned_ids(tokenizer: Any, vocab: int, suppressed: Collection[str]) -> frozenset[int]:
    """The ids of the `suppressed` tokens, and those that pad the LM head to `vocab` and have no token."""
    allowed = (id for text, id in tokenizer.get_vocab().items() if text not in suppressed)
    return frozenset(range(vocab)).difference(allowed)


class GrammarMasks:
    """Compiles grammars for one tokenizer, and keeps the recent ones. Use it from one thread."""

    def __init__(
        self, tokenizer: Any, vocab: int, suppressed: Collection[str] = (), *, ban_unused: bool = True
    ) -> None:
        """The `banned_ids` are never sampled.

        `ban_unused=False` lifts the ban, to replay samples that were drawn without it.
        """
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._words = -(-vocab // 32)  # of a mask
        self.banned: frozenset[int] = frozenset()
        if ban_unused and tokenizer is not None:
            self.banned = banned_ids(tokenizer, vocab, suppressed)
        self._banned_columns = torch.tensor(sorted(self.banned), dtype=torch.int64)
        self._trie = lru_cache(4)(self._build_trie)
        self._matchers = lru_cache(64)(self._new_matchers)

    def ban(self, logits: torch.Tensor) -> torch.Tensor:
        """Set the logits [rows, vocab] of the banned ids to minus infinity, in place."""
        if self.banned:
            self._banned_columns = self._banned_columns.to(logits.device)
            logits.index_fill_(1, self._banned_columns, -torch.inf)
        return logits

    def start(self, grammar: str, stop_ids: tuple[int, ...]) -> "GrammarMatcher":
        """A matcher at the start of the grammar, for one sequence that ends on any of `stop_ids`."""
        return next(self._matchers(grammar, stop_ids))

    def advance(
        self, matchers: Sequence["GrammarMatcher"], tokens: Sequence[int]
    ) -> list[Mask | int | InvalidSampleError]:
        """Do each matcher's `take` and `choices`, on several threads. A matcher that fails gives its error.

        No token may be a stop token.
        """
        moving = {
            matcher: token
            for matcher, token in zip(matchers, tokens, strict=True)
            if matcher.is_moved_by(token)
        }
        computed: dict[GrammarMatcher, Mask] = {}
        if len(moving) >= _FEWEST_FOR_THREADS:
            computed = GrammarMatcher.move_together(self._executor, moving)
        results: list[Mask | int | InvalidSampleError] = []
        for matcher in matchers:
            try:
                if matcher in moving and not computed:
                    matcher.take(moving[matcher])
                results.append(matcher.choices(computed.get(matcher)))
            except InvalidSampleError as error:
                results.append(error)
        return results

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(_THREADS)

    def _new_matchers(self, grammar: str, stop_ids: tuple[int, ...]) -> Iterator["GrammarMatcher"]:
        """Start matchers on a grammar's compiled copies in turn. A copy has one lexer, with one lock."""
        copies = [self._compile(grammar, stop_ids)]
        end = end_of_opening_text(grammar)
        opening = None if end is None else _OpeningText(self._trie(stop_ids), end)

        def new_matcher(started: int) -> GrammarMatcher:
            if len(copies) < _THREADS and started >= _MATCHERS_PER_COPY * len(copies):
                copies.append(self._compile(grammar, stop_ids))
            return GrammarMatcher(copies[started % len(copies)], stop_ids, self._words, opening)

        return map(new_matcher, count())

    def _build_trie(self, stop_ids: tuple[int, ...]) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._tokenizer, n_vocab=self._vocab, eos_token=list(stop_ids))
        except ValueError as error:  # The tokenizer may have more tokens than the model has logits.
            raise InvalidSampleError(f"no grammar can be used here: {error}") from error

    def _compile(self, grammar: str, stop_ids: tuple[int, ...]) -> CompiledGrammar:
        if not stop_ids:
            raise InvalidSampleError("a grammar needs a stop token to end on")
        compiled = CompiledGrammar(self._trie(stop_ids), grammar, LIMITS)
        _raise_if_failed(compiled.start())
        return compiled


class GrammarMatcher:
    """One sequence's position in a grammar. Raises InvalidSampleError where the grammar fails."""

    def __init__(
        self, grammar: CompiledGrammar, stop_ids: tuple[int, ...], words: int, opening: _OpeningText | None
    ) -> None:
        self._grammar = grammar
        self._words = words
        self._matcher = grammar.start()
        self._taken: list[int] = []  # the tokens that have moved it
        self._stop_ids = stop_ids
        self._opening = opening  # until its end has been taken
        self._resting_mask: Mask | None = None  # set between two characters of the opening text

    def choices(self, computed: Mask | None = None) -> Mask | int:
        """The mask of the tokens that may come next, or the token itself if the grammar forces one.

        `computed` is what `move_together` has just given for this matcher.
        """
        if self._resting_mask is not None:
            return self._resting_mask
        mask = self._compute_mask() if computed is None else computed
        if self._matcher.is_error():
            self._recover()
            mask = self._compute_mask()
        if self._opening and self._taken and allows(mask, self._opening.end):
            if self._opening.mask is None:
                self._opening.mask = mask.copy()
            self._resting_mask = self._opening.mask
            return self._resting_mask
        return self._read(mask)

    def is_moved_by(self, token: int) -> bool:
        """False for a stop token, and for most of the opening text. They leave the grammar where it is."""
        if self._opening and self._resting_mask is not None and self._opening.goes_on_with(token):
            return False
        return token not in self._stop_ids

    def take(self, token: int) -> None:
        """Advances past a token."""
        if self.is_moved_by(token):
            self._note_move(token)
            self._matcher.consume_token(token)
            if self._matcher.is_error():
                self._recover()

    def fork(self) -> "GrammarMatcher":
        """Return a matcher at the same position that advances on its own."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        fork._taken = self._taken.copy()
        return fork

    @staticmethod
    def move_together(
        executor: LLExecutor, tokens: Mapping["GrammarMatcher", int]
    ) -> dict["GrammarMatcher", Mask]:
        """Move each matcher by its token on the threads of `executor`, and return the masks for `choices`."""
        # A thread takes neighbours, so in this order it seldom waits for a lexer that another thread holds.
        matchers = sorted(tokens, key=lambda matcher: id(matcher._grammar))
        for matcher in matchers:
            matcher._note_move(tokens[matcher])
        executor.consume_token_par([(matcher._matcher, tokens[matcher]) for matcher in matchers])
        masks = np.empty((len(matchers), matchers[0]._words), np.int32)
        rows = [(matcher._matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(executor, rows, masks)
        return dict(zip(matchers, masks, strict=True))

    def _note_move(self, token: int) -> None:
        self._taken.append(token)
        self._resting_mask = None
        if self._opening and token == self._opening.end:
            self._opening = None

    def _compute_mask(self) -> Mask:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words)  # without a spare word

    def _read(self, mask: Mask) -> Mask | int:
        """The only token that the current mask allows, or else the mask."""
        if self._matcher.is_stopped():
            return self._stop_ids[0]
        if np.count_nonzero(mask) == 1:
            word = int(mask.astype(bool).argmax())
            bits = int(mask[word]) & 0xFFFFFFFF
            if bits.bit_count() == 1:
                return 32 * word + bits.bit_length() - 1
        return mask

    def _recover(self) -> None:
        """Replace a matcher whose lexer is full. Raises for any other failure."""
        if lexer_failed(self._matcher):
            self._matcher = self._grammar.replay(self._taken)
        _raise_if_failed(self._matcher)


def allows(mask: Mask, token: int) -> bool:
    """Whether the token's bit is set."""
    return bool(mask.item(token // 32) >> token % 32 & 1)


def stack(masks: Sequence[Mask | None], device: torch.device) -> torch.Tensor | None:
    """The masks of a batch as one tensor, in which a row without a mask allows every token.

    Returns None if no row has a mask.
    """
    first = next((mask for mask in masks if mask is not None), None)
    if first is None:
        return None
    # Many rows have the same object, such as the mask of free text. That is copied to the device once.
    distinct = {id(mask): mask for mask in masks}
    # From pinned memory, the copy does not wait for the device.
    host = torch.empty(len(distinct), len(first), dtype=torch.int32, pin_memory=device.type == "cuda")
    for row, mask in zip(host.numpy(), distinct.values(), strict=True):
        row[:] = -1 if mask is None else mask
    stacked = host.to(device, non_blocking=True)
    if len(distinct) == len(masks):
        return stacked
    row_of = {key: row for row, key in enumerate(distinct)}
    return stacked.index_select(0, upload([row_of[id(mask)] for mask in masks], device))


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        problem = matcher.get_error().partition("<state>")[0].strip()[:500]
        problem = problem.replace(
            "NoExtensionBias", "no token can follow; its constraints contradict each other"
        )
        raise InvalidSampleError(f"the grammar failed: {problem}")
