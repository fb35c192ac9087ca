"""Prompts that share their common beginning, so that an episode's turns hold its conversation only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# How many of the latest turns are tried as a base. An episode may alternate between several conversations.
CANDIDATES = 8


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LinkedPrompt:
    """The first `kept` tokens of the prompt `base`, followed by `added`."""

    base: "LinkedPrompt | None"
    kept: int
    added: tuple[int, ...]

    def __len__(self) -> int:
        return self.kept + len(self.added)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the tokens, since following a long chain of bases would exceed the recursion limit."""
        return LinkedPrompt, (None, 0, self.ids())

    def __deepcopy__(self, memo: dict[int, Any]) -> "LinkedPrompt":
        return self

    def ids(self) -> tuple[int, ...]:
        """All the tokens, gathered along the chain of bases."""
        if self.base is None:
            return self.added
        parts = []
        link: LinkedPrompt | None = self
        wanted = len(self)
        while link is not None and wanted:
            if wanted > link.kept:
                parts.append(link.added[: wanted - link.kept])
                wanted = link.kept
            link = link.base
        tokens: list[int] = []
        for part in reversed(parts):
            tokens += part
        return tuple(tokens)

    def linked_to(self, earlier: Sequence["LinkedPrompt"]) -> "LinkedPrompt":
        """An equal prompt whose base is the one of the latest `earlier` that has most in common with it."""
        candidates = earlier[-CANDIDATES:]
        if self.base in candidates:
            return self
        tokens = self.ids()
        base = None
        kept = 0
        for candidate in reversed(candidates):
            if len(candidate) <= kept:
                continue
            common = common_length(tokens, candidate.ids())
            if common > kept:
                base = candidate
                kept = common
        return LinkedPrompt(base, kept, tokens[kept:])


class PromptField:
    """A dataclass field that is set and read as a tuple of ids, and held as a `LinkedPrompt`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> tuple[int, ...]:
        if instance is None:
            raise AttributeError(self._name)  # This tells `dataclass` that the field has no default.
        return vars(instance)[self._name].ids()

    def __set__(self, instance: object, prompt: Sequence[int] | LinkedPrompt) -> None:
        if not isinstance(prompt, LinkedPrompt):
            prompt = LinkedPrompt(None, 0, tuple(prompt))
        vars(instance)[self._name] = prompt


def common_length(first: tuple[object, ...], second: tuple[object, ...]) -> int:
    """The length of the common prefix, by bisection, so that the items are compared in C."""
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
