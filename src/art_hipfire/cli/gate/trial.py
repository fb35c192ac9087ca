"""One process's run of the gate: the real SDK, app, pipeline and engine, with two slots."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import openai

from art_hipfire.cli.gate.script import CONVERSATIONS, SYSTEM, TOOLS, GateConversation
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.server import create_app, in_process_client, use_session

SLOTS = 2
_RUNAWAY_TOKENS = 8192  # enough to outlast the aborts, though a step with drafts gives up to 8


@dataclass(frozen=True)
class GateReply:
    """One reply, as far as the gate looks at it."""

    calls: tuple[tuple[str, str, str], ...]  # ID, name, arguments
    finish_reason: str
    history: str
    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]
    cached_tokens: int


@dataclass(frozen=True)
class Trial:
    """What one process saw. Each tuple has an entry for each conversation.

    If the model made no call to answer, only `asked` is filled in.
    """

    asked: tuple[GateReply, ...]  # the replies to the questions
    answered: tuple[GateReply, ...] = ()  # the replies to the tool results
    computed: int = 0  # tokens that the engine ran through the model for `answered`
    running: int = 0  # slots in use when the aborts were sent
    aborted: tuple[str | None, ...] = ()  # finish reasons
    resent: tuple[str | None, ...] = ()  # error codes, for the aborted requests sent again
    afterwards: tuple[GateReply, ...] = ()  # the replies to the same questions, after the aborts
    leak: str | None = None  # what the idle engine still held
    loaded: str = ""  # `Network.describe()`


def run_trial(model: str, max_tokens: int, **loading: Any) -> Trial:
    """Loads the model, and runs the gate's conversations on it. `loading` are options of `Runtime`."""
    with closing(Runtime(model, slots=SLOTS, training=False, **loading)) as runtime:
        try:
            trial = asyncio.run(_GateClient(runtime, model, max_tokens).run())
        except openai.APIError as error:  # It cannot be pickled for the parent process.
            raise ValueError(error.message) from None
        return replace(trial, loaded=runtime.network.describe())


class _GateClient:
    def __init__(self, runtime: Runtime, model: str, max_tokens: int) -> None:
        self._engine = runtime.engine
        self._pipeline = runtime.create_pipeline()
        self._client = in_process_client(create_app(self._pipeline), max_retries=0)
        self._common: dict[str, Any] = {
            "model": model,
            "tools": TOOLS,
            "temperature": 0,
            "max_tokens": max_tokens,
        }

    async def run(self) -> Trial:
        asked = await self._ask_all("warm")
        if not all(reply.calls for reply, _ in asked):
            return Trial(tuple(reply for reply, _ in asked))
        before = self._engine.stats()["computed_tokens"]
        answered = await asyncio.gather(*(self._send(**reentry) for _, reentry in asked))
        computed = self._engine.stats()["computed_tokens"] - before

        to_abort = [reentry for _, reentry in await self._ask_all("abort")]
        running, aborted = await self._abort_all(to_abort)
        resent = [await self._refusal(reentry) for reentry in to_abort]
        afterwards = await self._ask_all("afterwards")
        return Trial(
            asked=tuple(reply for reply, _ in asked),
            answered=tuple(reply for reply, _ in answered),
            computed=computed,
            running=running,
            aborted=tuple(aborted),
            resent=tuple(resent),
            afterwards=tuple(reply for reply, _ in afterwards),
            leak=self._leak(),
        )

    async def _create(self, session: str, **request: Any) -> Any:
        with use_session(session):
            return await self._client.chat.completions.create(**self._common | request)

    async def _send(self, **request: Any) -> tuple[GateReply, Any]:
        response = await self._create(**request)
        (choice,) = response.choices
        calls = tuple((c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or ())
        ids = tuple(choice.prompt_token_ids), tuple(choice.token_ids)
        cached = response.usage.prompt_tokens_details.cached_tokens
        return GateReply(calls, choice.finish_reason, choice.hipfire["history"], *ids, cached), choice.message

    async def _ask_all(self, phase: str) -> list[tuple[GateReply, dict[str, Any]]]:
        return await asyncio.gather(*(self._ask(f"{phase}-{each.name}", each) for each in CONVERSATIONS))

    async def _ask(self, session: str, conversation: GateConversation) -> tuple[GateReply, dict[str, Any]]:
        """The first turn, and the request that answers its calls, however many the model made."""
        self._pipeline.open_session(session)
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": conversation.question}]
        reply, message = await self._send(session=session, messages=messages, tool_choice="required")
        results = [
            {"role": "tool", "tool_call_id": id, "content": result}
            for (id, _, _), result in zip(reply.calls, cycle(conversation.results))
        ]
        return reply, {
            "session": session,
            "messages": [*messages, message, *results],
            "tool_choice": "none",
        }

    async def _abort_all(self, reentries: list[dict[str, Any]]) -> tuple[int, list[str | None]]:
        """Fills every slot with a reply that cannot end, and aborts each once it is decoding."""
        endless = {"logit_bias": dict.fromkeys(self._pipeline.stop_ids, -100), "max_tokens": _RUNAWAY_TOKENS}
        streams = await asyncio.gather(*(self._create(**each, **endless, stream=True) for each in reentries))
        for stream in streams:
            while not getattr((await anext(stream)).choices[0], "token_ids", None):
                pass
        running = self._engine.stats()["running"]
        for reentry in reentries:
            await self._client.post(f"/sessions/{reentry['session']}/abort", cast_to=object)
        return running, [[chunk async for chunk in stream][-1].choices[0].finish_reason for stream in streams]

    async def _refusal(self, reentry: dict[str, Any]) -> str | None:
        try:
            await self._create(**reentry)
        except openai.BadRequestError as error:
            return error.code
        return None

    def _leak(self) -> str | None:
        try:
            self._engine.check_idle()
        except AssertionError as error:
            return str(error)
        return None
