"""The tokens that a drafter gave for one step, which the device may still be making."""

import numpy as np
import torch
from torch import Tensor

from art_hipfire.engine.runner import ModelRunner
from art_hipfire.engine.sequence import Sequence
from art_hipfire.engine.slot import ScheduledChunk, Slot


class DraftTokens:
    """A step can start on `ids` before the device has drafted. Only `read` waits for it."""

    def __init__(self, slots: list[Slot], tokens: Tensor, runner: ModelRunner | None) -> None:
        """`tokens` is [slots, depth]. `runner` holds them if they are on the device."""
        self._rows = {slot.sequence: row for row, slot in enumerate(slots)}
        self._ids = self._host = tokens.to("cpu", non_blocking=True).numpy()
        self._ready = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        if runner:
            held = runner.hold_tokens(tokens.flatten(), drafts=True)
            self._ids = np.arange(held.start, held.stop).reshape(tokens.shape)

    def ids(self, chunks: list[ScheduledChunk]) -> np.ndarray:
        """Return the chunks' drafts in one array, as placeholders if the device makes them."""
        own = self._ids[[self._rows[chunk.slot.sequence] for chunk in chunks]]
        return own[np.arange(own.shape[1]) < np.array([chunk.drafts for chunk in chunks])[:, None]]

    def read(self, chunks: list[ScheduledChunk]) -> dict[Sequence, list[int]]:
        """Wait for the chunks' drafts, write them behind the sequences' tokens, and return them."""
        if self._ready:
            self._ready.synchronize()
        tokens = self._host.tolist()
        found = {}
        for slot, _, end, _, _, count in chunks:
            sequence = slot.sequence
            found[sequence] = sequence.buffer[end - count : end] = tokens[self._rows[sequence]][:count]
        return found
