"""Stored responses, for `get`, `cancel`, `previous_response_id` and item references."""

from collections import OrderedDict
from dataclasses import dataclass

from hipfire_adapters.records import Message
from hipfire_adapters.responses.output import Output


@dataclass(frozen=True, slots=True)
class Stored:
    turn: str
    inputs: tuple[Message, ...]  # the visible conversation before it, without `instructions`
    output: Output


class ResponseStore:
    """Bounded in responses and in tokens; the least recently used goes first. Tenants share no key."""

    def __init__(self, max_responses: int, max_tokens: int) -> None:
        self._entries: OrderedDict[tuple[str, str], tuple[Stored, int]] = OrderedDict()
        self._max_responses = max_responses
        self._max_tokens = max_tokens
        self.tokens = 0
        self.evicted = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, tenant: str, response_id: str) -> Stored | None:
        key = (tenant, response_id)
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, tenant: str, stored: Stored, tokens: int) -> None:
        """Replaces an entry of the same id. The newest stays, however large."""
        key = (tenant, stored.output.id)
        self.tokens += tokens - self._entries.pop(key, (None, 0))[1]
        self._entries[key] = (stored, tokens)
        while len(self) > 1 and (len(self) > self._max_responses or self.tokens > self._max_tokens):
            _, (_, freed) = self._entries.popitem(last=False)
            self.tokens -= freed
            self.evicted += 1
