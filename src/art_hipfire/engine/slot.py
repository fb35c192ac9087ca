"""A running sequence's place in the pools, and its share of one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from art_hipfire.engine.radix_cache import RadixNode
from art_hipfire.engine.sequence import Sequence
from art_hipfire.models.tokens import Tokens


@dataclass(eq=False)
class Slot:
    """A running sequence.

    The slot owns `pages[node.end : paged]`, and the cache owns the pages before those.

    `lag` is 0 except after a rejected draft in a recurrent model. If the step's state cannot be rewound to
    the last right token, the slot goes back to its state from before the step. That step's right tokens keep
    their pages, and the slot's next chunk begins by running them again.
    """

    sequence: Sequence
    number: int  # the row in the page table
    scope: tuple[int, str]  # (LoRA key, tenant)
    lora_index: int  # the LoRA's index in `LoraSlots`, or -1
    node: RadixNode  # where the cached prefix ends
    pages: Tokens  # that row, with the page of each token
    resumed_from: RadixNode | None = None  # where an earlier request's work ended
    computed: int = 0  # tokens whose KV and state exist
    lag: int = 0  # tokens after `computed` that have KV, but are not yet in the recurrent state
    paged: int = 0  # positions that have a page; drafts leave some beyond `computed + lag`
    uploaded: int = 0  # how many of `pages` are in the device's page table
    state: int = 0  # the state slot that holds the recurrent state at `computed`
    owns_state: bool = False  # if not, `state` is a snapshot or the zero state, and is read-only
    fork_points: set[int] = field(default_factory=set)  # lengths at which other sequences need its prefix
    unverified: "ScheduledChunk | None" = None  # a chunk that has run, until its right drafts are counted


class ScheduledChunk(NamedTuple):
    """A slot's tokens from `start` to `end`, which take the recurrent state from `source` to `target`."""

    slot: Slot
    start: int
    end: int
    source: int
    target: int
    drafts: int = 0  # how many of the last tokens are drafts
