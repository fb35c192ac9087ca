"""A memo that is bounded by the size of what it holds."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

_OVERHEAD = 64  # so that empty values count too


class Memo(Generic[V]):
    def __init__(self, budget: int, size: Callable[[V], int]) -> None:
        self._room = budget
        self._size = size
        self._values: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
            return value
        value = self._values[key] = make()
        self._room -= self._size(value) + _OVERHEAD
        while self._room < 0:
            self._room += self._size(self._values.popitem(last=False)[1]) + _OVERHEAD
        return value
