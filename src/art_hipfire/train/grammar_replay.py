"""What a grammar allowed at each token of a batch's replies."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.models.masks import GrammarMasks, GrammarMatcher, Mask, allows

_TOGETHER = 64  # replies that advance in step, so that several threads compute their masks


class GrammarReply(NamedTuple):
    """Tokens that were drawn under a grammar."""

    grammar: str
    stop_ids: tuple[int, ...]
    ids: tuple[int, ...]


@dataclass
class _RunningReply:
    """One reply, as far as it has been replayed."""

    reply: GrammarReply
    matcher: GrammarMatcher
    distinct_masks: dict[bytes, Mask]  # shared by all replies, so that equal masks are one object
    choices: list[Mask | int] = field(default_factory=list)
    last_mask: bytes = b""

    @property
    def done(self) -> bool:
        return len(self.choices) == len(self.reply.ids)

    @property
    def last_token(self) -> int:
        return self.reply.ids[len(self.choices) - 1]

    def add(self, choices: Mask | int) -> None:
        """Records what was allowed at the next token. Raises ValueError if that token was not."""
        offset = len(self.choices)
        token = self.reply.ids[offset]
        if isinstance(choices, int):
            allowed = choices == token
        else:
            allowed = 0 <= token < 32 * len(choices) and allows(choices, token)
            # In free text the mask seldom changes, and comparing is far quicker than hashing it again.
            if (mask := choices.tobytes()) != self.last_mask:
                self.last_mask = mask
            choices = self.distinct_masks.setdefault(self.last_mask, np.frombuffer(self.last_mask, np.int32))
        if not allowed:
            raise ValueError(f"token {token}, at {offset} in a reply, is not one that its grammar allows")
        self.choices.append(choices)


def replay_grammars(
    masks: GrammarMasks, replies: Iterable[GrammarReply]
) -> dict[GrammarReply, list[Mask | int]]:
    """For each token of each reply: its mask, or the token itself if the grammar forced it."""
    results: dict[GrammarReply, list[Mask | int]] = {reply: [] for reply in replies}
    distinct_masks: dict[bytes, Mask] = {}
    waiting = (reply for reply in results if reply.ids)
    running: list[_RunningReply] = []
    while (new := list(islice(waiting, _TOGETHER - len(running)))) or running:
        check_cancelled()
        for reply in new:
            replay = _RunningReply(
                reply, masks.start(reply.grammar, reply.stop_ids), distinct_masks, results[reply]
            )
            replay.add(replay.matcher.choices())
            running.append(replay)
        running = [replay for replay in running if not replay.done]
        if running:
            _advance(masks, running)
    return results


def _advance(masks: GrammarMasks, replays: list[_RunningReply]) -> None:
    """Moves each replay on by one token."""
    moving = []
    for replay in replays:
        if replay.last_token in replay.reply.stop_ids:  # A stop token leaves the grammar where it is.
            replay.add(replay.choices[-1])
        else:
            moving.append(replay)
    if not moving:
        return
    results = masks.advance([replay.matcher for replay in moving], [replay.last_token for replay in moving])
    for replay, choices in zip(moving, results, strict=True):
        if isinstance(choices, Exception):
            raise choices
        replay.add(choices)
