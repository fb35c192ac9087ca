"""The one pipeline: validate, claim, render, splice, sample, parse, observe, commit."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from hipfire_adapters.events import Event, Reply
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.records import Turn
from hipfire_adapters.sampling import Sampler
from hipfire_adapters.settings import Settings


class Pipeline:
    """Serves turns for one tokenizer over one sampler. Use it from one event loop at a time."""

    def __init__(
        self,
        tokenizer: Any,
        sampler: Sampler,
        *,
        end_tokens: Sequence[int] = (),
        settings: Settings | None = None,
    ) -> None:
        """`end_tokens` end a turn, beside the template's own end of turn and the tokenizer's."""
        raise NotImplementedError

    def stream(self, turn: Turn) -> AsyncGenerator[Event, None]:
        """Raises only TurnError. Closing or cancelling before the commit frees the slots and the claim."""
        raise NotImplementedError

    async def complete(self, turn: Turn) -> Reply:
        """The last event of `stream`."""
        raise NotImplementedError

    def open_session(self, session: str, *, key: str | None = None, tenant: str = "") -> None:
        """Keep a session until it is released. Its seeds and call IDs derive from `key`."""
        raise NotImplementedError

    def observations(self, session: str, *, tenant: str = "") -> tuple[Observation, ...]:
        """In commit order. An unknown session is a 404."""
        raise NotImplementedError

    def release(self, session: str, *, tenant: str = "") -> tuple[Observation, ...]:
        """Abort and forget a session, and give its observations, if any."""
        raise NotImplementedError

    def abort(self, session: str, *, tenant: str = "") -> int:
        """End a session's running turns, which it counts, and abandon its calls. Unknown is a 404."""
        raise NotImplementedError

    def cancel(self, turn_id: str, *, tenant: str = "") -> bool:
        """Abort one turn. False if it is not running."""
        raise NotImplementedError

    def listen(self, listener: Callable[[Turn, Reply], None]) -> Callable[[], None]:
        """Call `listener` at each commit, in the request's context. Gives a function that removes it."""
        raise NotImplementedError

    def demonstrations(self, turn: Turn) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """(prompt ids, target ids) for each assistant message, as it would be served: for SFT."""
        raise NotImplementedError

    def stats(self) -> dict[str, int]:
        """Counters and gauges. A name such as `rebuilt/edited_turn` counts one reason."""
        raise NotImplementedError
