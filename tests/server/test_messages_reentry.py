"""Every row of the reentry table in docs/turns.md, through the anthropic SDK, whole and streamed."""

import asyncio
import copy

import anthropic
import pytest
from starlette.responses import Response

from art_hipfire.server import use_session
from hipfire_adapters.errors import StoreDownError
from hipfire_adapters.sampling import SamplerError
from hipfire_adapters.settings import Settings
from tests.support.scripted import Pause, xml_call
from tests.support.serving import FUNCTIONS, Served, anthropic_client, thought, until

TOOLS = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
ASK = [
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Go."},
]
CALLS = thought("two", xml_call("stock", sku="K2") + "\n" + xml_call("wipe", sku="K3"))
DONE = thought("ok", "Done.")
FORK = {"extra_body": {"hipfire": {"fork": True}}}
STALE = (400, "stale_tool_call")


class Caller:
    def __init__(self, streamed, **settings):
        self.streamed = streamed
        self.served = Served(pipeline={"settings": Settings(**settings)})
        self.client = self.served.anthropic

    async def send(self, messages, sample=DONE, **fields):
        self.served.sampler.respond = lambda request: sample
        fields = {"model": "m", "max_tokens": 500, "system": "Help.", "tools": TOOLS} | fields
        if not self.streamed:
            return await self.client.messages.create(messages=messages, **fields)
        async with self.client.messages.stream(messages=messages, **fields) as stream:
            return await stream.get_final_message()

    async def pending(self):
        """The request that answers a new turn of two calls."""
        content = [block.to_dict() for block in (await self.send(ASK, CALLS)).content]
        results = [result(block["id"], block["name"] + " done") for block in content[1:]]
        turn = [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
        return copy.deepcopy(ASK + turn)

    async def history(self, messages, **fields):
        return (await self.send(messages, **fields)).hipfire["history"]

    async def refusal(self, messages, **fields):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            await self.send(messages, **fields)
        return refusal.value.status_code, refusal.value.error_code

    async def paused(self, messages):
        pause = Pause()
        task = asyncio.create_task(self.send(messages, [thought("hm", "Half"), pause, " done."]))
        await pause.reached.wait()
        return task, pause


def result(id, text="ok"):
    return {"type": "tool_result", "tool_use_id": id, "content": text}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def c(streamed):
    return Caller(streamed)


async def test_the_complete_set_in_any_order_is_warm_and_is_taken_once(c):
    messages = await c.pending()
    messages[-1]["content"].reverse()
    reply = await c.send(messages)
    first, second = await c.served.observations(reply.hipfire["session"])
    sampled = first["prompt_ids"] + first["ids"]
    assert reply.prompt_token_ids[: len(sampled)] == sampled and second["history"] == "appended"
    assert reply.usage.cache_read_input_tokens == len(sampled) - 1
    assert c.served.prompt().index("stock done") < c.served.prompt().index("wipe done")
    assert await c.refusal(messages) == STALE


async def test_an_edited_reentry_is_rebuilt_and_consumes_the_turn(c):
    for edit, fields, reason in [
        (lambda m: m[-2]["content"][1].update(input={"sku": "K9"}), {}, "edited_turn"),
        (lambda m: m[0].update(content="Hey."), {}, "edited_history"),
        (lambda m: None, {"system": "Bill."}, "edited_history"),
        (lambda m: None, {"tools": TOOLS[:1]}, "edited_history"),
    ]:
        messages = await c.pending()
        edit(messages)
        hipfire = (await c.send(messages, **fields)).hipfire
        assert (hipfire["history"], hipfire["history_reason"]) == ("rebuilt", reason)
        assert await c.refusal(messages, **fields) == STALE


async def test_a_wrong_reentry_names_its_cause_and_keeps_the_turn(c):
    messages, other = await c.pending(), await c.pending()
    spoilers = {
        "missing_tool_result": lambda m: m[-1]["content"].pop(),
        "duplicate_tool_result": lambda m: m[-1]["content"].append(m[-1]["content"][0]),
        "unexpected_tool_result": lambda m: m[-1]["content"].append(result("toolu_mine")),
        "tool_name_mismatch": lambda m: m[-2]["content"][1].update(name="wipe"),
        "mixed_tool_turns": lambda m: m[-1]["content"].append(other[-1]["content"][0]),
        "missing_tool_call": lambda m: m.pop(-2),
        "conversation_mismatch": lambda m: m[2].update(content="Stop."),
    }
    for code, spoil in spoilers.items():
        spoiled = copy.deepcopy(messages)
        spoil(spoiled)
        assert await c.refusal(spoiled) == (400, code)
    with use_session("other"):
        assert await c.refusal(messages) == (400, "session_mismatch")
    assert await c.refusal(messages, max_tokens=0) == (400, "invalid_request")
    assert await c.history(messages) == "appended"


async def test_claimed_expired_abandoned_and_unknown_ids_are_stale(c, streamed):
    messages = await c.pending()
    task, pause = await c.paused(messages)
    assert await c.refusal(messages) == STALE
    pause.resume.set()
    assert (await task).content[-1].text == "Half done."

    hasty = Caller(streamed, pending_seconds=0)
    assert await hasty.refusal(messages) == STALE
    assert await hasty.history(messages, **FORK) == "rebuilt"
    assert await hasty.refusal(await hasty.pending()) == STALE

    messages = await c.pending()
    assert await c.history([*messages[:-1], {"role": "user", "content": "Never mind."}]) == "appended"
    assert await c.refusal(messages) == STALE

    with use_session("s"):
        messages = await c.pending()
        task, _ = await c.paused(messages)
        assert c.served.pipeline.abort("s") == 1
        assert (await task).stop_reason == "aborted"
        assert await c.refusal(messages) == STALE


async def test_the_sdks_retry_gets_the_reply_that_was_lost(c):
    messages = await c.pending()
    attempts = []

    async def lossy(scope, receive, send):
        async def lose(message):
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await Response(status_code=502, headers={"retry-after-ms": "1"})(scope, receive, send)

        attempts.append(scope)
        await c.served.app(scope, receive, lose if len(attempts) == 1 else send)

    c.client = anthropic_client(lossy, max_retries=1)
    reply = await c.send(messages, CALLS)
    assert len(attempts) == len(c.served.sampler.requests) == 2
    seen = (await c.served.observations(reply.hipfire["session"]))[-1]
    assert [block.id for block in reply.content[1:]] == [call["id"] for call in seen["message"]["calls"]]


async def test_a_fork_takes_nothing_and_works_after_the_turn_is_consumed(c):
    messages = await c.pending()
    assert [await c.history(messages, **fields) for fields in (FORK, {}, FORK)] == ["appended"] * 3


async def test_ids_of_another_kind_are_rendered_cold(c):
    call = {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": {"sku": "K2"}}
    turn = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result("toolu_1")]}]
    assert [await c.history(ASK + turn) for _ in range(2)] == ["rebuilt"] * 2
    assert xml_call("stock", sku="K2") in c.served.prompt()


async def test_a_failure_or_a_disconnect_releases_the_claim(c):
    messages = await c.pending()
    status, code = await c.refusal(messages, sample=["Half", SamplerError("NaN")])
    assert (status, code) == (200 if c.streamed else 500, "sampler_failed")
    task, _ = await c.paused(messages)
    task.cancel()
    await until(lambda: not c.served.pipeline.stats()["running_turns"])
    assert await c.history(messages) == "appended"


async def test_a_store_that_is_down_keeps_the_turn(c, monkeypatch):
    async def down(turn):
        raise StoreDownError

    messages = await c.pending()
    with monkeypatch.context() as patch:
        patch.setattr(c.served.pipeline.sessions.storage, "find_calls", down)
        assert await c.refusal(messages) == (503, "store_unavailable")
    assert await c.history(messages) == "appended"
