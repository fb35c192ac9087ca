"""How many rows a step should have on a GPU, where rows are cheap at first and padding costs as they do."""

from art_hipfire.engine.graphs import ROW_TILE, padded_rows
from art_hipfire.engine.memory import MemoryPlan

_MOST_SPREAD_STEPS = 3  # over which a short prefill may be spread
_SPARED_DRAFTS = 0.2  # the share of a step's drafts that may go, so that it fits a smaller graph
_NO_LIMIT = 1 << 62


def cheap_prompt_tokens(plan: MemoryPlan, decoding: int, backlog: int) -> int:
    """Return how many of `backlog` prompt tokens to take now, if a few steps can take them all.

    The `decoding` rows run those steps anyway, and their first rows cost little. A tool's result is best
    spread over them.
    """
    room = plan.cheap_rows - decoding
    return room if decoding and backlog <= _MOST_SPREAD_STEPS * room else _NO_LIMIT


def size_with_drafts(plan: MemoryPlan, decoding: int, backlog: int, drafts: int) -> tuple[int, int]:
    """Return the rows that drafts may fill a step up to, and how many prompt tokens it takes.

    The step is rounded down to a graph's size, if some prompt tokens can wait or a few drafts can go.
    """
    rows = decoding + drafts
    spared = int(_SPARED_DRAFTS * drafts)
    without_waiting = min(backlog, max(spared, plan.cheap_rows - rows))
    fewest_tokens = max(without_waiting, -(-backlog // _MOST_SPREAD_STEPS))
    if not plan.cheap_rows or rows + fewest_tokens > plan.graph_rows:
        return plan.graph_rows, _NO_LIMIT
    size = rows + backlog
    if size > ROW_TILE:
        size = max(rows + fewest_tokens - spared, size - ROW_TILE + 1, ROW_TILE)
    size = min(padded_rows(size, mixed=True), plan.graph_rows)
    return size, max(size - rows, fewest_tokens)
