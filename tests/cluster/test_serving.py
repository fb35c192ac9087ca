"""Turns on real Ray workers, of which the third has another certificate policy."""

import asyncio
import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
import pytest_asyncio
import ray

from art_hipfire.cluster.runtime import ClusterRuntime
from art_hipfire.cluster.worker import WorkerSpec
from art_hipfire.cluster.worker_turns import Committed
from art_hipfire.server import create_app, in_process_client, use_session
from hipfire_adapters.history.certificate_policy import POLICY
from hipfire_adapters.pipeline.events import Reply
from hipfire_adapters.settings import Settings
from tests.support.dialogue import Dialogue, user
from tests.support.networks import network_of, random_adapter
from tests.support.redis_server import redis_server  # noqa: F401
from tests.support.serving import WAYS, Talk, anthropic_client, http_client, until
from tests.support.taught import TOOLS
from tests.support.workers import inside

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.asyncio(loop_scope="module")]
SIZES = {"slots": 4, "context": 2048, "device": "cpu", "dtype": "float32"}
POLICIES = [None, None, replace(POLICY, version=2)]
FUNCTIONS = [tool["function"] for tool in TOOLS]
WEATHER = "What is the weather in Paris?"
ENDLESS = {"max_tokens": 1500, "logit_bias": {"300": 100}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def fleet(taught, shared_bytecode):
    fleet = await ClusterRuntime.open(taught, Settings(), workers=3, policies=POLICIES, **SIZES)
    with closing(fleet.pool):
        yield fleet


@pytest_asyncio.fixture(loop_scope="module")
async def rig(request, fleet, taught):
    """A new router, and new pipelines in the same processes, which take long to start."""
    shared = getattr(request, "param", "attached") == "shared"
    turns = Settings(store=request.getfixturevalue("redis_server").url() if shared else None)
    members = await fleet.pool.live_workers(patience=600)

    async def renew(member):
        await inside(member, lambda worker: setattr(worker, "old", worker.runtime.engine))
        await member.actor.start.remote(WorkerSpec(taught, SIZES, turns, 1, POLICIES[member.index]))
        await inside(member, lambda worker: worker.old.close())

    await asyncio.gather(*map(renew, members))
    own = ClusterRuntime(taught, fleet.tokenizer, fleet.pool, members[0].info, turns)
    router = own.create_pipeline()
    client = in_process_client(create_app(router, stats=own.stats), max_retries=0)

    @contextmanager
    def on(seat):
        """The router sees only that worker, as if the others had died."""
        everyone = fleet.pool._members
        fleet.pool._members = [members[seat]]
        try:
            yield
        finally:
            fleet.pool._members = everyone

    def talk(way="chat", session="s"):
        return Talk(client, way, session, FUNCTIONS, taught)

    async def chat(text="Hello!", **fields):
        messages = [{"role": "user", "content": text}]
        return await client.chat.completions.create(model=taught, messages=messages, **fields)

    async def counter(seat, name):
        return (await members[seat].actor.health_check.remote())["turns"].get(name, 0)

    yield SimpleNamespace(
        router=router, members=members, client=client, on=on, talk=talk, chat=chat, counter=counter
    )
    await router.close()


def extends(later, earlier):
    return later.prompt_ids[: len(earlier.prompt_ids + earlier.ids)] == earlier.prompt_ids + earlier.ids


def forgetful(talk):
    """Without its reasoning, only a certificate can give a turn's tokens back."""
    for message in talk.history:
        message.pop("reasoning_content", None)


BOTH = pytest.mark.parametrize("rig", ["attached", "shared"], indirect=True)


async def test_messages_go_to_the_workers_and_are_counted_on_the_driver(rig, taught):
    client = anthropic_client(create_app(rig.router))
    talk = Talk(client, "messages-stream", None, FUNCTIONS, taught)
    first = await talk.ask(WEATHER, extra_body={"temperature": 0})
    second = await talk.answer(first, "sunny", extra_body={"temperature": 0})
    assert second.text == "It is sunny." and extends(second, first)
    tools = [
        {key.replace("parameters", "input_schema"): value for key, value in function.items()}
        for function in FUNCTIONS
    ]
    counted = await client.messages.count_tokens(model=taught, tools=tools, messages=talk.history[:-1])
    assert counted.input_tokens == len(second.prompt_ids)


@BOTH
async def test_a_turn_continues_on_another_worker_and_is_claimed_once(rig):
    for way, session in zip(WAYS, ("a", None, "b", None), strict=True):
        talk = rig.talk(way, session)
        with rig.on(0):
            first = await talk.ask(WEATHER, temperature=0)
        again = replace(talk, history=list(talk.history))
        with rig.on(1):
            second = await talk.answer(first, "sunny", temperature=0)
        assert (second.text, second.hipfire["history"]) == ("It is sunny.", "appended")
        assert extends(second, first)
        with rig.on(0), pytest.raises(openai.BadRequestError, match="is consumed"):
            await again.answer(first, "sunny", temperature=0)
        seen = rig.router.observations(first.hipfire["session"])
        assert [list(turn.prompt_ids + turn.ids) for turn in seen] == [
            x.prompt_ids + x.ids for x in (first, second)
        ]


async def test_a_conversation_without_a_session_or_calls_moves_too(rig):
    talk = rig.talk(session=None)
    with rig.on(0):
        first = await talk.ask("Hello!", temperature=0)
    with rig.on(1):
        second = await talk.ask(WEATHER, temperature=0, max_tokens=2)
    assert second.hipfire["history"] == "appended" and extends(second, first)


@BOTH
async def test_no_certificate_crosses_to_another_policy(rig):
    for source, target, session in ((0, 2, "up"), (2, 0, "down")):
        talk = rig.talk(session=session)
        with rig.on(source):
            first = await talk.ask(WEATHER, temperature=0)
        forgetful(talk)
        again = replace(talk, history=list(talk.history))
        with rig.on(target):
            second = await talk.answer(first, "sunny", max_tokens=2)
        assert first.reasoning and not extends(second, first)
        assert second.hipfire["history"] == "rebuilt" and second.hipfire["history_reason"]
        assert await rig.counter(target, "attached/refused") == 1

        # The old entry was not deleted: a worker with its policy, even one that never saw it, still uses it.
        with rig.on({0: 1, 2: 2}[source]):
            third = await again.answer(first, "sunny", max_tokens=2, extra_body={"hipfire": {"fork": True}})
        assert third.hipfire["history"] == "appended" and extends(third, first)


@pytest.mark.parametrize("forgery", ["scope", "scope and policy", "token"])
async def test_an_entry_that_is_forwarded_under_a_new_label_is_refused(rig, forgery):
    talk, (source, target) = rig.talk(), (0, 1) if forgery == "token" else (2, 0)
    with rig.on(source):
        first = await talk.ask(WEATHER, temperature=0)
    store = rig.router.sessions.prefixes
    own_scope = rig.router.sessions.scoped("").scope
    entry = store.get(own_scope, first.hipfire["observation"])
    scope = await inside(rig.members[target], lambda worker: worker.turns.pipeline.sessions.scoped("").scope)
    forged = {
        "scope": replace(entry, scope=scope).sealed(scope, entry.policy),
        "scope and policy": replace(entry, scope=scope, policy=POLICY.label),
        "token": replace(entry, ids=(*entry.ids[:-2], 300, entry.ids[-1])),
    }[forgery]
    vars(forged)["intact"] = True  # as its sender would have it
    store.put(own_scope, forged)
    forgetful(talk)
    with rig.on(target):
        second = await talk.answer(first, "sunny", max_tokens=2)
    assert second.hipfire["history"] == "rebuilt" and not extends(second, first)
    assert [await rig.counter(target, f"attached/{x}") for x in ("refused", "admitted")] == [1, 0]


@BOTH
async def test_an_abort_and_a_disconnect_reach_the_worker(rig):
    talk = rig.talk()
    first = await talk.ask(WEATHER, temperature=0)
    answers = [*talk.history, {"role": "tool", "tool_call_id": first.call_ids[0], "content": "sunny"}]
    create = rig.client.chat.completions.create
    with use_session("s"):
        for _ in range(3):  # each at once takes the claim that the last gave up
            async with await create(model=talk.model, messages=answers, stream=True, **ENDLESS) as stream:
                await anext(stream)
        running = asyncio.create_task(create(model=talk.model, messages=answers, **ENDLESS))
        await until(lambda: any(not r.stopping for r in rig.router._by_session.get(("", "s"), ())))
        await asyncio.sleep(0.3)
        assert (await rig.client.post("/sessions/s/abort", cast_to=object))["aborted"] == 1
        assert (await running).choices[0].finish_reason == "aborted"
        with pytest.raises(openai.BadRequestError, match="is abandoned"):
            await create(model=talk.model, messages=answers)

    waiting = rig.talk(session="waiting")
    pending = await waiting.ask(WEATHER, temperature=0)
    assert (await rig.client.post("/sessions/waiting/abort", cast_to=object))["aborted"] == 0
    with pytest.raises(openai.BadRequestError, match="is abandoned"):
        await waiting.answer(pending, "sunny")

    endless = {"extra_body": {"logit_bias": ENDLESS["logit_bias"]}, "background": True}
    response = await rig.client.responses.create(model=talk.model, input="Hello!", **endless)
    assert (await rig.client.responses.cancel(response.id)).status == "cancelled"
    await until(lambda: not any(member.load for member in rig.members))
    assert not rig.router._by_session and not rig.router._by_turn
    for member in rig.members:
        await inside(member, lambda worker: worker.runtime.engine.check_idle())


@pytest.mark.parametrize("rig", ["shared"], indirect=True)
async def test_a_reentry_waits_for_the_store_with_a_503(rig, redis_server):  # noqa: F811
    talk = rig.talk()
    first = await talk.ask(WEATHER, temperature=0)
    with redis_server.dead(), pytest.raises(openai.InternalServerError) as refusal:
        await talk.answer(first, "sunny")
    assert (refusal.value.status_code, refusal.value.code) == (503, "store_unavailable")


@pytest.mark.parametrize("rig", ["shared"], indirect=True)
async def test_a_commit_travels_with_its_reply_and_a_successor_needs_no_store(rig, taught, redis_server):  # noqa: F811
    actor, turn = rig.members[0].actor, Dialogue().request([user("Hello!")], max_tokens=2).turn

    async def batches(ticket):
        found = [await batch async for batch in actor.turn.remote(ticket, None, turn, [], True)]
        return [list(map(type, batch)) for batch in found if batch]

    assert await batches("one") == [[Committed, Reply]]
    await inside(rig.members[0], lambda worker: setattr(worker, "old", worker.runtime.engine))
    with redis_server.dead():
        await actor.start.remote(WorkerSpec(taught, SIZES, rig.router.settings, 1, successor=True))
        assert await batches("two") == [[Committed, Reply]]
    await inside(rig.members[0], lambda worker: worker.old.close())


async def test_refusals_come_back_as_they_are(rig):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        await rig.chat(temperature=-1)
    with pytest.raises(openai.BadRequestError) as refusal:
        await rig.chat("word " * 3000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="No model is named 'other'"):
        await rig.client.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="token ids"):
        await rig.client.completions.create(model=rig.talk().model, prompt=[10**7])


async def test_sessions_are_spread_by_tokens(rig):
    async def seat(name, text):
        with use_session(name):
            await rig.chat(text, max_tokens=8)
        return rig.router._placement.find("", name).member.index

    long, *short = await asyncio.gather(
        seat("long", "word " * 300), *(seat(f"s{n}", f"Hi {n}") for n in range(8))
    )
    assert sorted(short.count(other) for other in range(3)) == [0, 4, 4] and long not in short


async def test_streams_go_on_where_a_killed_worker_left_them(rig, fleet):
    unending = {
        "seed": 1,
        "max_tokens": 300,
        "temperature": 5,
        "logit_bias": dict.fromkeys(rig.router.stop_ids, -100),
    }

    async def chat(heard=lambda: None):
        found = {0: ([], []), 1: ([], [])}
        async for chunk in await rig.chat(n=2, stream=True, **unending):
            for choice in chunk.choices:
                found[choice.index][0].extend(choice.model_extra.get("token_ids", []))
                found[choice.index][1].extend(
                    choice.delta.content or getattr(choice.delta, "reasoning_content", "")
                )
                if len(found[0][0]) >= 5:
                    heard()
        return found

    async def complete(heard=lambda: None):
        text, options = "", {"model": rig.talk().model, "prompt": "Hi", "stream": True}
        async for chunk in await rig.client.completions.create(**options, **unending):
            text += chunk.choices[0].text
            heard()
        return text

    with rig.on(1):
        expected = [await chat(), await complete()]
    resent, events = fleet.pool.counts["resent_turns"], [asyncio.Event(), asyncio.Event()]
    pid = await inside(rig.members[0], lambda _: os.getpid())
    with rig.on(0):
        streams = asyncio.gather(chat(events[0].set), complete(events[1].set))
        await asyncio.gather(*(event.wait() for event in events))
    os.kill(pid, signal.SIGKILL)
    assert await streams == expected
    assert fleet.pool.counts["resent_turns"] == resent + 2


async def test_ray_listens_on_loopback_alone_and_has_no_api_server(fleet):
    import psutil  # Ray brings it

    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    family = [process for process in family if process.status() != "zombie"]
    assert not [process for process in family if "dashboard/dashboard.py" in " ".join(process.cmdline())]
    assert {process.nice() for process in family} == {psutil.Process().nice()}
    # An earlier test in this process may have left a connection to the model hub open.
    hub = {x.raddr for x in family[0].net_connections() if x.raddr and x.raddr.port == 443}
    sockets = [x for process in family for x in process.net_connections() if x.raddr not in hub]
    bound = [ipaddress.ip_address(x.laddr.ip) for x in sockets]
    assert len(bound) > 10 and all((getattr(x, "ipv4_mapped", None) or x).is_loopback for x in bound)


async def test_the_command_joins_a_running_ray(fleet, taught, tmp_path):
    fleet.pool.close()
    random_adapter(network_of(taught, "cpu")).save(tmp_path, taught)
    command = [sys.executable, "-c", "from art_hipfire.cli import app; app()", "serve", taught, "--port", "0"]
    command += ["--workers", "2", "--device", "cpu", "--context", "2048", "--adapter", f"tuned={tmp_path}"]
    joining = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=joining) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith(f"Serving {taught}, tuned at http://127.0.0.1:")
            async with http_client(ready.split()[-1]) as client:
                talk = Talk(client, "responses-stream", None, FUNCTIONS, taught)
                first = await talk.ask(WEATHER, temperature=0)
                second = await talk.answer(first, "sunny", temperature=0)
                assert (
                    second.text == "It is sunny." and second.cached == len(first.prompt_ids + first.ids) - 1
                )
                options = {"prompt": "Hi", "max_tokens": 4, "logprobs": 0, "seed": 1}
                base, tuned = [await client.completions.create(model=x, **options) for x in (taught, "tuned")]
                assert base.choices[0].logprobs.token_logprobs != tuned.choices[0].logprobs.token_logprobs
                metrics = await client.get(ready.split()[-1].removesuffix("v1") + "metrics", cast_to=str)
                assert "hipfire_engine_workers 2" in metrics
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
