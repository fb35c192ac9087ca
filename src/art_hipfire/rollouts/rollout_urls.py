"""Finds the rollout and block that a request on the script's own port belongs to.

There are two clues. The URL says where it was read. A request from this process also names its sender, which
is the better clue, since a client may be used far from where it was built.
"""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from art_hipfire.rollouts import capture, helper_tasks, shared_clients
from art_hipfire.rollouts.capture import CaptureBlock, Rollout
from hipfire_adapters.errors import TurnError

SENDER_HEADER = "x-hipfire-sender"
_CAPTURED_PREFIX = "captured-"
_UNCAPTURED_PREFIX = "uncaptured-"
NO_ROLLOUT_TOKEN = _UNCAPTURED_PREFIX  # It captures nothing.
SHARED_TOKEN = _CAPTURED_PREFIX + "shared"  # It is no block's, so the sender alone decides.
_OWN_CLIENT_ADVICE = (
    "Read model.inference_base_url in each rollout and build that rollout's client from it, "
    "or use model.openai_client(), which rollouts may share."
)
_NO_SENDER = (
    "All rollouts share this URL, and this request does not say which one it is for. From another process, "
    "send the rollout's model.session_headers(). Start a thread with asyncio.to_thread, which passes it on."
)

_senders: WeakValueDictionary[str, "Sender"] = WeakValueDictionary()


@dataclass(eq=False)
class Sender:
    """The code that is sending a request right now. Its token is valid while this object is held."""

    context: CaptureBlock = field(default_factory=capture.current)
    task: "asyncio.Task[Any] | None" = field(default_factory=capture.current_task)
    helpers: tuple[helper_tasks.HelperTask, ...] = field(default_factory=helper_tasks.current)
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        _senders[self.token] = self


class RolloutUrls:
    """Issues a token for each block that reads the base URL. It takes the session's place in the URL."""

    def __init__(self) -> None:
        self._tokens: dict[CaptureBlock, str] = {}
        self._contexts: dict[str, CaptureBlock] = {}

    def token(self) -> str | None:
        """Return the current block's token, or None outside any rollout."""
        context = capture.current()
        rollout = _running_rollout(context)
        if rollout is None:
            return NO_ROLLOUT_TOKEN if context.uncaptured else None
        if context not in self._tokens:
            token = (_UNCAPTURED_PREFIX if context.uncaptured else _CAPTURED_PREFIX) + secrets.token_hex(12)
            self._tokens[context] = token
            self._contexts[token] = context
            rollout.on_close.append(lambda: self._contexts.pop(self._tokens.pop(context)))
            for block in context.lineage():
                block.read_url = True
        context.url_reads += 1
        return self._tokens[context]

    def find(self, token: str | None, sender_token: str, length: int | None) -> CaptureBlock:
        """Return the block of a request to the URL with `token`, or raise `TurnError` if that is unclear.

        `length` is as for `shared_clients.note_request`.
        """
        sender = _senders.get(sender_token)
        sent_from = _running_rollout(sender.context) if sender else None
        read_in = self._contexts.get(token or "")
        if token is None or token.startswith(_UNCAPTURED_PREFIX):
            # Such a URL captures nothing wherever it is used. Its requests still join a rollout's session.
            uncaptured = token is not None or bool(sender and sender.context.uncaptured)
            rollout = sent_from or (read_in.rollout if read_in else None)
            return CaptureBlock(rollout, uncaptured=uncaptured, outer=sender.context if sender else read_in)
        if sender and sent_from:
            context = _reconcile(sender, sent_from, read_in)
        else:
            context = read_in or (sender.context if sender and sender.task else None)
        if sender and context is sender.context:
            shared_clients.note_request(sender.context, sender.helpers, length)
            return sender.context
        if context:
            shared_clients.note_anonymous_request(context, length)
            return context
        if token == SHARED_TOKEN:
            raise TurnError(_NO_SENDER, code="unknown_rollout")
        raise TurnError(
            f"This URL or header belongs to a rollout that has ended. {_OWN_CLIENT_ADVICE}",
            code="unknown_rollout",
        )


def is_token(session: str) -> bool:
    """Return whether a URL's session name is a token from `RolloutUrls`."""
    return session.startswith((_CAPTURED_PREFIX, _UNCAPTURED_PREFIX))


def _running_rollout(context: CaptureBlock) -> Rollout | None:
    return context.rollout if context.rollout and not context.rollout.closed else None


def _reconcile(sender: Sender, sent_from: Rollout, read_in: CaptureBlock | None) -> CaptureBlock:
    """Choose between the sender's block and the URL's. `read_in` is None if the URL's rollout has ended."""
    if sender.task is sent_from.task or (read_in and read_in.rollout in sent_from.lineage()):
        return sender.context
    # Another task is sending. It is the rollout's helper with a cached client, or else a worker that the
    # rollout once started and that now serves other rollouts, each on that rollout's URL.
    if not sent_from.single:
        return read_in or sender.context
    if not any(block.read_url for block in sender.context.lineage() if block.rollout is sent_from):
        return sender.context
    sent_from.ambiguity = (
        f"A task of {sent_from.name}, which has a URL of its own, used another rollout's. "
        f"{_OWN_CLIENT_ADVICE} Start a task that serves several rollouts outside all of them."
    )
    raise TurnError(sent_from.ambiguity, code="unknown_rollout")
