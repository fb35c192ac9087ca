"""Which tokens may come next. The engine samples under these masks, and the trainer replays them."""

import copy
import os
from collections.abc import Iterator, Sequence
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
from hipfire_adapters.schemas.lark import LIMITS

Mask = NDArray[np.int32]  # One bit for each token, which is set if the token is allowed.

_THREADS = min(4, os.cpu_count() or 1)  # that compute the masks of one step
_MATCHERS_PER_COPY = 8  # that a grammar starts before it is compiled for one more thread


class GrammarMasks:
    """Compiles grammars for one tokenizer, and keeps the recent ones. Use it from one thread."""

    def __init__(self, tokenizer: Any, vocab: int, *, ban_unused: bool = True) -> None:
        """Many models pad their LM head, so some of their `vocab` ids have no token. Such ids are banned.

        `ban_unused=False` lifts the ban, to replay samples that were drawn without it.
        """
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._words = -(-vocab // 32)  # of a mask
        self.banned: frozenset[int] = frozenset()
        if ban_unused and tokenizer is not None:
            self.banned = frozenset(range(vocab)).difference(tokenizer.get_vocab().values())
        self._banned_columns = torch.tensor(sorted(self.banned), dtype=torch.int64)
        self._trie = lru_cache(4)(self._build_trie)
        self._compiled = lru_cache(64)(self._copies)

    def ban(self, logits: torch.Tensor) -> torch.Tensor:
        """Set the logits [rows, vocab] of the banned ids to minus infinity, in place."""
        if self.banned:
            self._banned_columns = self._banned_columns.to(logits.device)
            logits.index_fill_(1, self._banned_columns, -torch.inf)
        return logits

    def start(self, grammar: str, stop_ids: tuple[int, ...]) -> "GrammarMatcher":
        """A matcher at the start of the grammar, for one sequence that ends on any of `stop_ids`."""
        return GrammarMatcher(next(self._compiled(grammar, stop_ids)), stop_ids, self._words)

    def advance(
        self, matchers: Sequence["GrammarMatcher"], tokens: Sequence[int]
    ) -> list[Mask | int | InvalidSampleError]:
        """Do each matcher's `take` and `choices` on other threads. A matcher that fails gives its error.

        No token may be a stop token.
        """
        return GrammarMatcher.advance_together(self._executor, matchers, tokens) if matchers else []

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(_THREADS)

    def _copies(self, grammar: str, stop_ids: tuple[int, ...]) -> Iterator[CompiledGrammar]:
        """Hand out compiled copies of a grammar in turn. One copy's matchers share a lexer, and its lock."""
        copies = [self._compile(grammar, stop_ids)]

        def copy_for(started: int) -> CompiledGrammar:
            if len(copies) < _THREADS and started >= _MATCHERS_PER_COPY * len(copies):
                copies.append(self._compile(grammar, stop_ids))
            return copies[started % len(copies)]

        return map(copy_for, count())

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

    def __init__(self, grammar: CompiledGrammar, stop_ids: tuple[int, ...], words: int) -> None:
        self._grammar = grammar
        self._words = words
        self._matcher = grammar.start()
        self._taken: list[int] = []
        self._stop_ids = stop_ids

    def choices(self) -> Mask | int:
        """The mask of the tokens that may come next, or the token itself if the grammar forces one."""
        bitmask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._recover()
            bitmask = self._matcher.compute_bitmask()
        return self._read(np.frombuffer(bitmask, np.int32, self._words))  # without a spare word at the end

    def take(self, token: int) -> None:
        """Advances past a token."""
        if token not in self._stop_ids:
            self._taken.append(token)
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
    def advance_together(
        executor: LLExecutor, matchers: Sequence["GrammarMatcher"], tokens: Sequence[int]
    ) -> list[Mask | int | InvalidSampleError]:
        """`GrammarMasks.advance`, on the threads of `executor`."""
        inner = [matcher._matcher for matcher in matchers]
        executor.consume_token_par(list(zip(inner, tokens, strict=True)))
        masks = np.empty((len(matchers), matchers[0]._words), np.int32)
        fill_next_token_bitmask_par(executor, list(zip(inner, count(), strict=False)), masks)
        results: list[Mask | int | InvalidSampleError] = []
        for matcher, token, mask in zip(matchers, tokens, masks, strict=True):
            matcher._taken.append(token)
            try:
                results.append(matcher.choices() if matcher._matcher.is_error() else matcher._read(mask))
            except InvalidSampleError as error:
                results.append(error)
        return results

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
    allow_all = np.full_like(first, -1)
    # From pinned memory, the copy does not wait for the device.
    host = torch.empty(len(masks), len(first), dtype=torch.int32, pin_memory=device.type == "cuda")
    np.concatenate([allow_all if mask is None else mask for mask in masks], out=host.numpy().ravel())
    return host.to(device, non_blocking=True)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        problem = matcher.get_error().partition("<state>")[0].strip()[:500]
        problem = problem.replace(
            "NoExtensionBias", "no token can follow; its constraints contradict each other"
        )
        raise InvalidSampleError(f"the grammar failed: {problem}")
