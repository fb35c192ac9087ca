"""Which turns a rollout trains, in process and over the URL, on each API."""

import asyncio
import json
import os
import sys
import urllib.parse
import urllib.request
from functools import cache, partial

import openai
import pytest

import art_hipfire as art
from art_hipfire import CaptureError
from art_hipfire.rollouts import http_clients
from hipfire_adapters.sampling import SamplerDeadError
from tests.support.policy import Policy, say, say_anonymously, say_blocking, trained
from tests.support.scripted import Pause
from tests.support.serving import WAYS, thought


@pytest.fixture
async def policy():
    async with Policy(context=256) as policy:
        yield policy


CONNECTIONS = [(client, way) for client in ("in-process", "url") for way in WAYS]
CONNECTIONS += [("in-process", "messages"), ("url", "messages-stream")]


@pytest.fixture(params=CONNECTIONS, ids="-".join)
def connect(request, policy):
    """Makes a client where it is called, and gives a function that asks through that client."""
    client, way = request.param
    if way.startswith("messages"):
        new_client = policy.anthropic_url_client if client == "url" else lambda: policy.anthropic
        return lambda: partial(say, new_client(), way=way)
    return lambda: partial(say, policy.url_client() if client == "url" else policy.openai_client(), way=way)


async def turns_of(*rollouts, **options):
    async def scored(rollout):
        await rollout
        return art.Trajectory()

    return list(map(trained, await art.gather_trajectories(map(scored, rollouts), **options)))


async def test_a_judge_on_the_same_client_is_left_out(connect):
    async def judge(ask):
        with art.no_capture():
            await ask("overlapping judge")

    async def rollout():
        ask = connect()
        await ask("one")
        with art.no_capture():
            await ask("judge")
        await asyncio.gather(judge(ask), ask("two"))

    assert await turns_of(rollout()) == [["one", "two"]]


async def test_an_opponent_with_its_own_client_is_left_out(connect):
    async def rollout():
        ask = connect()
        for move in ("one", "two"):
            await ask(move)
            with art.no_capture():
                await connect()("opponent")

    assert await turns_of(rollout()) == [["one", "two"]]


@pytest.mark.parametrize("built", ["before", "inside", "cached"])
async def test_only_the_failed_attempts_are_left_out(connect, built):
    async def rollout():
        names, cached = iter(["failed", "kept"]), cache(connect)
        if built == "before":
            cached()

        @art.retry(delay=0)
        async def attempt():
            name = next(names)
            await (connect if built == "inside" else cached)()(name)
            assert name == "kept"

        await asyncio.gather(attempt(), *([cached()("beside")] if built == "before" else []))
        await cached()("after")

    (turns,) = await turns_of(rollout())
    assert sorted(turns) == ["after", *["beside"] * (built == "before"), "kept"]


async def test_nested_trajectories_and_rollouts_keep_their_own_turns(connect):
    async def rollout():
        ask = connect()
        await ask("one")
        players = await asyncio.gather(art.trajectory(ask("white")), art.trajectory(connect()("black")))
        assert list(map(trained, players)) == [["white"], ["black"]]
        assert await turns_of(ask("a"), ask("b")) == [["a"], ["b"]]
        await ask("two")

    assert await turns_of(rollout()) == [["one", "two"]]


@pytest.mark.parametrize("in_task", [False, True])
async def test_rollouts_that_share_a_cached_client_keep_their_own_turns(connect, in_task):
    cached = cache(connect)

    async def rollout(name, turns):
        for turn in range(turns):
            asking = cached()(f"{name}{turn}")
            await (asyncio.create_task(asking) if in_task else asking)
        return art.Trajectory()

    for _ in range(2):  # the second time, the rollout that built the client has ended
        groups = await art.gather_trajectory_groups(
            art.trajectory_group([rollout(name, 1), rollout(name.upper(), 2)]) for name in "ab"
        )
        found = [trained(trajectory) for group in groups for trajectory in group]
        assert found == [["a0"], ["A0", "A1"], ["b0"], ["B0", "B1"]]


async def test_a_client_that_a_group_builds_serves_its_members(connect):
    async def member(ask, text):
        await ask(text)
        return art.Trajectory()

    async def group():
        ask = connect()
        return await art.trajectory_group(member(ask, text) for text in "ab")

    (found,) = await art.gather_trajectory_groups([group()])
    assert list(map(trained, found)) == [["a"], ["b"]]


async def hidden(asking):
    """As a framework that keeps nothing of the server's error."""
    try:
        return await asking
    except Exception:
        pass
    raise ValueError("the adapter failed")


async def test_an_overflow_ends_its_rollout_alone_however_it_is_wrapped(connect):
    async def rollout(text):
        await hidden(connect()(text))
        return art.Trajectory()

    (group,) = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, ["a", "b " * 999]))])
    assert list(map(trained, group)) == [["a"]]
    assert [(error.type, error.over_context) for error in group.exceptions] == [("ValueError", True)]


async def test_an_overflow_that_the_rollout_got_past_excuses_no_later_error(policy):
    async def rollout():
        with pytest.raises(ValueError):
            await hidden(say(policy.url_client(), "b " * 999))
        await say(policy.url_client(), "shorter")
        raise KeyError("a bug")

    with pytest.raises(KeyError):
        await turns_of(rollout())


async def test_a_dead_engine_ends_the_gather_however_it_is_wrapped(policy):
    policy.sampler.say(SamplerDeadError("dead"))
    with pytest.raises(ValueError, match="adapter failed"):
        await turns_of(hidden(say(policy.openai_client(), "a")), max_exceptions=9)


async def test_a_reply_that_outlives_its_failed_attempt_is_left_out(policy):
    policy.sampler.say([pause := Pause(), thought("hm", "Late.")])
    tasks = []

    @art.retry(delay=0)
    async def rollout():
        if not tasks:
            tasks.append(asyncio.create_task(say(policy.openai_client(), "late")))
            await pause.reached.wait()
            raise OSError("a tool failed")
        pause.resume.set()
        await tasks[0]
        await say(policy.openai_client(), "kept")

    assert await turns_of(rollout()) == [["kept"]]


@pytest.mark.parametrize("client", ["url", "url read outside"])
async def test_seeds_are_those_in_process_whatever_validation_came_first(policy, client):
    async def seeds(connect, validate):
        policy.keys = type(policy.keys)("m", 0, 0)

        async def rollout(text):
            await say(connect(), text)

        if validate:
            await turns_of(rollout("held out"), rollout("held out"))
        policy.sampler.requests.clear()
        await turns_of(rollout("task"), rollout("task"))
        return {request.params.seed for request in policy.sampler.requests}

    shared = policy.url_client()
    connect = policy.url_client if client == "url" else lambda: shared
    expected = await seeds(policy.openai_client, False)
    assert len(expected) == 2 and await seeds(connect, True) == await seeds(connect, False) == expected


async def test_requests_outside_any_rollout_are_counted(policy):
    built_outside = policy.url_client()

    async def rollout():
        await say(built_outside, "lost")
        with art.no_capture():
            await say(built_outside, "judge")
            await say(policy.url_client(), "judge")

    assert await turns_of(rollout(), rollout()) == [[], []]
    await say(policy.openai_client(), "outside")
    assert [policy.service.take_outside_requests("m") for _ in range(2)] == [3, 0]


async def test_a_url_read_under_no_capture_stays_uncaptured(policy):
    async def rollout():
        url = policy.inference_base_url
        with art.no_capture():
            opponent = policy.inference_base_url
        await say(policy.url_client(opponent), "opponent")
        await say_anonymously(opponent, "opponent")
        await say_anonymously(url, "policy")

    assert await turns_of(rollout()) == [["policy"]]


def say_with_urllib(url, text):
    body = json.dumps({"model": "m", "input": text}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/responses", body):
        pass


@pytest.mark.parametrize("blocking", [say_blocking, say_with_urllib])
async def test_a_blocking_client_on_a_thread_follows_its_block(policy, blocking):
    async def rollout():
        url = await asyncio.to_thread(lambda: policy.inference_base_url)
        await asyncio.to_thread(blocking, url, "policy")
        with art.no_capture():
            await asyncio.to_thread(blocking, url, "judge")

    assert await turns_of(rollout()) == [["policy"]]


async def test_any_other_http_library_is_matched_by_its_connection(policy):
    url = cache(lambda: urllib.parse.urlsplit(policy.inference_base_url))

    async def ask(text):
        body = json.dumps({"model": "m", "input": text})
        reader, writer = await asyncio.open_connection(url().hostname, url().port)
        head = f"POST {url().path}/responses HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        assert b"connection: close" in await reader.read()
        writer.close()

    async def rollout(text):
        await ask(text)
        await judged(ask)
        await retried(ask)

    assert await turns_of(rollout("a"), rollout("b")) == [["a", "kept"], ["b", "kept"]]


async def test_a_blocking_client_on_the_event_loop_is_refused_and_does_not_hang(policy):
    with pytest.raises(openai.BadRequestError, match=r"asyncio\.to_thread"):
        say_blocking(policy.inference_base_url, "a")
    with pytest.raises(OSError, match=r"asyncio\.to_thread"):
        say_with_urllib(policy.inference_base_url, "a")


async def test_another_process_is_captured_by_its_url(policy):
    code = "import sys, urllib.request as u\n"
    code += "u.build_opener(u.ProxyHandler({})).open(sys.argv[1], sys.argv[2].encode())"

    async def rollout(text):
        arguments = (f"{policy.inference_base_url}/responses", json.dumps({"model": "m", "input": text}))
        await (await asyncio.create_subprocess_exec(sys.executable, "-S", "-c", code, *arguments)).wait()

    assert await turns_of(rollout("a"), rollout("b")) == [["a"], ["b"]]


async def judged(ask):
    with art.no_capture():
        await ask("judge")


async def retried(ask):
    names = iter(["failed", "kept"])

    @art.retry(delay=0)
    async def attempt():
        name = next(names)
        await ask(name)
        assert name == "kept"

    await attempt()


async def nested(ask):
    await turns_of(ask("inner"))


@pytest.mark.parametrize(("inner", "kept"), [(judged, []), (retried, ["kept"]), (nested, [])])
async def test_an_anonymous_client_gets_an_error_whose_way_out_works(policy, inner, kept):
    async def rollout(read_again):
        url = policy.inference_base_url

        async def ask(text):
            return await say_anonymously(policy.inference_base_url if read_again else url, text)

        choice = (await ask("policy")).choices[0]
        await inner(ask)
        return art.Trajectory(messages_and_choices=[choice])

    with pytest.raises(CaptureError, match=r"Read model\.inference_base_url in"):
        await turns_of(rollout(False), max_exceptions=9)
    with pytest.raises(CaptureError, match=r"Read model\.inference_base_url in"):
        await art.trajectory(rollout(False))
    assert await turns_of(rollout(True)) == [["policy", *kept]]
    if inner is not nested:  # choices leave nothing in doubt
        (by_choice,) = await art.gather_trajectories([rollout(False)])
        assert [turn.message.content for turn in by_choice._turns()] == ["Yes."]


async def test_an_anonymous_agent_may_run_beside_a_judge_in_process(policy):
    async def rollout():
        url = policy.inference_base_url
        with art.no_capture():
            await asyncio.gather(say_anonymously(url, "agent"), say(policy.openai_client(), "judge"))

    assert await turns_of(rollout()) == [["agent"]]


async def test_an_anonymous_client_that_rollouts_share_is_an_error(policy):
    url, both = cache(lambda: policy.inference_base_url), asyncio.Barrier(2)

    async def rollout(text):
        await say_anonymously(url(), text)
        await both.wait()

    with pytest.raises(CaptureError, match="seem to share a client"):
        await turns_of(rollout("a"), rollout("b"), max_exceptions=9)
    with pytest.raises(openai.BadRequestError, match="rollout that has ended"):
        await turns_of(rollout("c"), max_exceptions=9)


@pytest.mark.parametrize("case", ["reads its URL", "has a judge", "keeps dicts", "shows examples"])
async def test_a_shared_anonymous_client_is_an_error_whatever_else_the_rollouts_do(policy, case):
    urls, both = [], asyncio.Barrier(2)
    examples = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]

    async def rollout(text):
        with art.Trajectory() as trajectory:
            if case == "reads its URL" or not urls:
                urls.append(policy.inference_base_url)
            await say_anonymously(urls[0], text, examples if case == "shows examples" else ())
            await both.wait()
        if case == "has a judge":
            await judged(partial(say, policy.openai_client()))
        if case == "keeps dicts":
            trajectory.messages_and_choices.append({"role": "user", "content": text})
        return trajectory

    with pytest.raises(CaptureError, match="seem to share a client"):
        await art.gather_trajectories(map(rollout, "ab"), max_exceptions=9)


async def test_a_rollout_may_ask_nothing_beside_one_conversation_or_raise_beside_several(policy):
    async def agent(history, done):
        await say_anonymously(policy.inference_base_url, "one")
        await say_anonymously(policy.inference_base_url, "two", history)
        done.set()

    async def idle(done, fails):
        await done.wait()
        assert not fails

    history = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "Yes."}]
    done = asyncio.Event()
    assert await turns_of(agent(history, done), idle(done, False)) == [["one", "two"], []]
    done = asyncio.Event()
    rollouts = [art.trajectory(agent((), done)), art.trajectory(idle(done, True))]
    busy, failed = await art.gather_trajectories(rollouts, max_exceptions=1)
    assert trained(busy) == ["one", "two"] and isinstance(failed, AssertionError)


async def test_an_anonymous_judge_after_a_trajectorys_block_is_an_error(policy):
    async def rollout():
        with art.Trajectory() as trajectory:
            ask = partial(say_anonymously, policy.inference_base_url)
            await ask("policy")
        await judged(ask)
        return trajectory

    with pytest.raises(CaptureError, match="no_capture"):
        await art.gather_trajectories([rollout()])


async def test_a_rollout_may_ask_nothing_beside_a_task_that_ends_with_its_rollout(policy):
    asked, idled = asyncio.Event(), asyncio.Event()

    async def play():
        for move in ("one", "two"):
            await say(policy.openai_client(), move)
        asked.set()
        await idled.wait()

    async def rollout():
        await asyncio.create_task(play())

    async def idle():
        await asked.wait()
        idled.set()

    assert await turns_of(rollout(), idle()) == [["one", "two"], []]


@pytest.mark.parametrize("last", "ab")
@pytest.mark.parametrize("client", ["openai_client", "url_client"])
async def test_a_worker_that_a_rollout_started_and_others_use_is_an_error(policy, client, last):
    jobs, both = asyncio.Queue(), asyncio.Barrier(2)

    async def work(ask):
        while True:
            text, done = await jobs.get()
            await ask(text)
            done.set()

    async def rollout(text):
        worker()
        jobs.put_nowait((text, done := asyncio.Event()))
        await done.wait()
        await both.wait()
        await asyncio.sleep(0.01 * (text == last))

    worker = cache(lambda: asyncio.create_task(work(partial(say, getattr(policy, client)()))))
    with pytest.raises(CaptureError, match="seem to share a worker"):
        await turns_of(rollout("a"), rollout("b"))
    worker().cancel()


def lazy_worker(ask):
    """A function that hands a text to a worker, which its first caller starts, and one for that task."""
    jobs = asyncio.Queue()

    async def work():
        while True:
            text, done = await jobs.get()
            try:
                done.set_result(await asyncio.create_task(ask(text)))
            except openai.APIError as error:
                done.set_exception(error)

    def submit(text):
        worker()
        jobs.put_nowait((text, done := asyncio.Future()))
        return done

    worker = cache(lambda: asyncio.create_task(work()))
    return submit, worker


@pytest.mark.parametrize("client", ["in process", "url", "thread"])
async def test_a_shared_worker_is_an_error_though_it_sends_from_new_tasks_beside_other_turns(policy, client):
    url, both = cache(lambda: policy.inference_base_url), asyncio.Barrier(2)
    submit, worker = lazy_worker(
        {
            "in process": partial(say, policy.openai_client()),
            "url": lambda text: say(policy.url_client(url()), text),
            "thread": lambda text: asyncio.to_thread(say_blocking, url(), text),
        }[client]
    )

    async def rollout(text):
        await asyncio.gather(say(policy.openai_client(), "own"), submit(text))
        await both.wait()

    with pytest.raises(CaptureError, match="seem to share a worker"):
        await turns_of(rollout("a"), rollout("b"), max_exceptions=9)
    with pytest.raises(openai.BadRequestError) as refusal:  # Its rollout has ended by now.
        await turns_of(submit("c"), max_exceptions=9)
    assert refusal.value.code == "unknown_rollout"
    worker().cancel()


async def test_a_worker_may_end_with_its_rollout_or_serve_rollouts_that_keep_choices(policy):
    async def with_own_worker(text):
        submit, worker = lazy_worker(partial(say, policy.openai_client()))
        await asyncio.gather(submit(text), submit(text.upper()))
        worker().cancel()

    assert await turns_of(*map(with_own_worker, "ab")) == [["a", "A"], ["b", "B"]]

    async def with_choices(text):
        return art.Trajectory(messages_and_choices=(await submit(text)).choices)

    submit, worker = lazy_worker(partial(say, policy.openai_client()))
    for texts in ("ab", "cd"):
        found = await art.gather_trajectories(map(with_choices, texts))
        assert [trajectory.messages()[0]["content"] for trajectory in found] == ["Yes.", "Yes."]
    worker().cancel()


async def test_a_worker_that_outlives_a_trajectory_outside_any_gather(policy):
    async def rollout(submit, keeps_choices):
        with art.Trajectory() as trajectory:
            for reply in await asyncio.gather(submit("a"), submit("b")):
                trajectory.messages_and_choices += reply.choices * keeps_choices

    submit, worker = lazy_worker(partial(say, policy.openai_client()))
    with pytest.raises(CaptureError, match="seem to share a worker"):
        await rollout(submit, False)
    worker().cancel()
    submit, worker = lazy_worker(partial(say, policy.openai_client()))
    for _ in range(2):
        await rollout(submit, True)
    worker().cancel()


async def test_a_groups_worker_that_keeps_one_members_url_is_an_error(policy):
    url, both = cache(lambda: policy.inference_base_url), asyncio.Barrier(2)

    async def member(submit, text):
        url()
        await asyncio.gather(say(policy.openai_client(), "own"), submit(text))
        await both.wait()
        return art.Trajectory()

    async def group():
        worker()
        return await art.trajectory_group(member(submit, text) for text in "ab")

    submit, worker = lazy_worker(lambda text: say(policy.url_client(url()), text))
    with pytest.raises(CaptureError, match="seem to share a client"):
        await art.gather_trajectory_groups([group()])
    worker().cancel()


@pytest.mark.parametrize("borrower_ends", ["first", "last"])
@pytest.mark.parametrize("own_turns", [0, 1])
async def test_a_shared_anonymous_client_is_an_error_whichever_rollout_ends_first(
    policy, own_turns, borrower_ends
):
    url, ended, both = cache(lambda: policy.inference_base_url), asyncio.Event(), asyncio.Barrier(2)

    async def rollout(text):
        url()
        for _ in range(own_turns):
            await say(policy.openai_client(), "own")
        if borrower_ends == "first" and text == "lender":
            await ended.wait()
        await say_anonymously(url(), text)
        if borrower_ends == "last":
            await both.wait()
        ended.set()

    with pytest.raises(CaptureError, match="seem to share a client"):
        await turns_of(rollout("lender"), rollout("borrower"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
async def test_a_forked_child_is_another_process(policy):
    port = urllib.parse.urlsplit(policy.inference_base_url).port
    child = os.fork()
    if not child:
        os._exit(port in http_clients._destinations)
    assert port in http_clients._destinations and os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("started", ["outside", "in a rollout"])
async def test_a_worker_that_serves_several_rollouts_never_mixes_them(policy, started):
    jobs, both = asyncio.Queue(), asyncio.Barrier(2)

    async def work():
        while True:
            url, text, done = await jobs.get()
            await asyncio.gather(say(policy.url_client(url), text), return_exceptions=True)
            done.set()

    async def rollout(text):
        worker()
        jobs.put_nowait((policy.inference_base_url, text, done := asyncio.Event()))
        await done.wait()
        await both.wait()

    worker = cache(lambda: asyncio.create_task(work()))
    if started == "outside":
        worker()
        assert await turns_of(rollout("a"), rollout("b")) == [["a"], ["b"]]
    else:
        with pytest.raises(CaptureError, match="outside all of them"):
            await turns_of(rollout("a"), rollout("b"))
    worker().cancel()


def test_the_url_works_on_one_event_loop_after_another():
    policy = Policy()
    before_any_loop = policy.inference_base_url

    async def rollout(url):
        async with policy.url_client(url) as client:
            await say(client, "a")

    for _ in range(3):
        assert asyncio.run(turns_of(rollout(before_any_loop))) == [[]]
        assert asyncio.run(turns_of(rollout(None))) == [["a"]]
    asyncio.run(policy.service.close())


async def test_a_task_that_outlives_its_rollout_adds_no_turn_to_it(policy):
    ended, tasks = asyncio.Event(), []

    async def linger():
        await ended.wait()
        await say(policy.openai_client(), "for someone else")

    async def rollout():
        tasks.append(asyncio.create_task(linger()))
        return art.Trajectory()

    (trajectory,) = await art.gather_trajectories([rollout()])
    ended.set()
    await tasks[0]
    assert (trained(trajectory), policy.service.take_outside_requests("m")) == ([], 1)
