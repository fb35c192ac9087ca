"""A turn's prompt, from whatever any replica has committed."""

import time
from contextlib import suppress
from dataclasses import replace

from hipfire_adapters.dialects.dialect import Frame
from hipfire_adapters.errors import StoreDownError, TurnError
from hipfire_adapters.history.splice import Prompt, Splicer
from hipfire_adapters.observer import Observer
from hipfire_adapters.records import Turn
from hipfire_adapters.sampling import Capabilities
from hipfire_adapters.shared.link import Link
from hipfire_adapters.shared.shelves import name_of
from hipfire_adapters.shared.snapshot import Snapshot, UnreadError

_NOT_FOUND = ("evicted", "unknown_turn", "edited_history")


async def shared_prompt(
    observer: Observer, link: Link, turn: Turn, frame: Frame, can: Capabilities, session: str | None
) -> tuple[Prompt, list[str]]:
    """The prompt, and the entries that it rests on."""
    if prompt := observer.stock(turn, frame, can):
        return prompt, []
    tenant, scope = turn.caller.tenant, None
    judge, known = observer.scoped(tenant), observer.sessions.get(tenant, session)
    snapshot = Snapshot(link, observer.store, judge)
    continues = any(message.role == "assistant" for message in turn.messages)

    def splicer() -> Splicer:
        snapshot.used.clear()
        return observer.splicer(turn, frame, can, session, bool(scope or (known and known.records)), snapshot)

    try:
        if session and continues:
            ((scope,),) = await link.run(
                link.shelf("sessions", tenant).step("get", name_of("scope", session))
            )
        with suppress(TurnError):  # a guess may be too long where the truth is not
            prompt = splicer().prompt()
        if not await snapshot.fetch() or prompt is None:
            snapshot.strict = True
            prompt = await _walk(splicer(), snapshot, 2 * link.address.timeout)
    except StoreDownError:
        snapshot.offline = True
        prompt = splicer().prompt()

    # A session's first request may hold examples; but without the store, no request is known to be the first.
    doubtful = prompt.history == "new" and len(prompt.pieces) > 2
    if snapshot.offline and (doubtful or prompt.reason in _NOT_FOUND):
        prompt = replace(prompt, history="rebuilt", reason="store_unavailable")
    elif snapshot.rejected and (doubtful or prompt.reason in (*_NOT_FOUND, "ambiguous")):
        prompt = replace(prompt, history="rebuilt", reason="rejected_entry")
    elif scope not in (None, judge.scope) and prompt.reason in _NOT_FOUND:
        prompt = replace(prompt, reason="other_scope")
    return prompt, list(snapshot.used)


async def _walk(splicer: Splicer, snapshot: Snapshot, seconds: float) -> Prompt:
    """A text turn's key follows from the turns before it, so each that is new here costs two exchanges."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return splicer.prompt()
        except UnreadError:
            if time.monotonic() > deadline:
                raise StoreDownError from None
            await snapshot.fetch()
