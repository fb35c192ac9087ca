"""What holds however a request travels: in process, or over a loopback socket."""

import asyncio
import gc

import openai
import pytest

from art_hipfire.server import Listener, in_process_client, session_url, use_session
from art_hipfire.server.listening import bind
from hipfire_adapters.sampling import OverloadedError, SamplerDeadError, SamplerError, UnknownModelError
from tests.support.scripted import Pause
from tests.support.serving import Served, http_client, thought, until

HELLO = thought("hm", "Hello.")
HI = [{"role": "user", "content": "Hi"}]
CREATE = {
    "chat": lambda client, **fields: client.chat.completions.create(model="m", messages=HI, **fields),
    "responses": lambda client, **fields: client.responses.create(model="m", input="Hi", **fields),
    "completions": lambda client, **fields: client.completions.create(model="m", prompt="Hi", **fields),
}
each_api = pytest.mark.parametrize("create", CREATE.values(), ids=CREATE)
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for /v1/completions


@pytest.fixture(params=["in process", "socket"])
async def served(request):
    served = Served(heartbeat=0.02)
    if request.param == "in process":
        yield served
    else:
        async with Listener(served.app) as listener, http_client(f"{listener.url}/v1") as served.client:
            yield served


@each_api
async def test_a_stream_is_live_and_closing_it_frees_the_slot(served, create):
    served.sampler.say(["one two three", Pause()])
    async with await create(served.client, stream=True) as stream:
        await anext(stream)
        assert served.sampler.running == 1
    await until(lambda: not served.sampler.running)


@each_api
async def test_cancelling_a_whole_request_frees_the_slot(served, create):
    served.sampler.say([pause := Pause()])
    waiting = asyncio.create_task(create(served.client))
    await pause.reached.wait()
    waiting.cancel()
    await until(lambda: not served.sampler.running)
    assert waiting.cancelled()


async def test_a_timeout_is_enforced_and_frees_the_slot(served):
    served.sampler.say(*([Pause()] for _ in range(3)))
    for seconds in (0.1, 1, 10):  # on a busy machine, the shortest may end before the request has arrived
        with pytest.raises(openai.APITimeoutError):
            await CREATE["chat"](served.client, timeout=seconds)
        if served.sampler.requests:
            break
    await until(lambda: served.sampler.requests and not served.sampler.running)


@each_api
async def test_heartbeats_fill_a_long_prefill(served, create):
    served.sampler.say([pause := Pause(), "Hello."])
    lines = []
    async with create(served.client.with_streaming_response, stream=True) as reply:
        async for line in reply.iter_lines():
            lines.append(line)
            if lines.count(": heartbeat") == 3:
                pause.resume.set()
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert lines[-2] == "data: [DONE]" or lines[-3] == "event: response.completed"


@each_api
@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (OverloadedError("full"), 429, "overloaded"),
        (UnknownModelError("who"), 404, "model_not_found"),
        (SamplerDeadError("gone"), 503, "sampler_dead"),
    ],
)
async def test_the_samplers_refusals_come_before_the_stream_opens(create, error, status, code):
    with pytest.raises(openai.APIStatusError) as refusal:
        await create(Served(error).client, stream=True)
    assert (refusal.value.status_code, refusal.value.code) == (status, code)


@each_api
async def test_a_refusal_that_waited_for_a_load_keeps_its_status(create):
    served = Served([loading := Pause(), OverloadedError("full")])
    asking = asyncio.ensure_future(create(served.client, stream=True))
    await loading.reached.wait()
    await asyncio.sleep(0.05)
    loading.resume.set()
    with pytest.raises(openai.RateLimitError):
        await asking


@pytest.mark.parametrize("api", ["chat", "completions"])
async def test_so_does_that_of_a_choice_whose_sibling_has_begun(api):
    served = Served(["word", begun := Pause()], [loading := Pause(), OverloadedError("full")])
    asking = asyncio.ensure_future(CREATE[api](served.client, stream=True, n=2))
    await begun.reached.wait()
    await asyncio.sleep(0.05)
    loading.resume.set()
    with pytest.raises(openai.RateLimitError):
        await asking
    assert not served.sampler.running


async def test_a_dead_sampler_is_not_retried(served):
    served.sampler.say(SamplerDeadError("gone"), HELLO)
    with pytest.raises(openai.InternalServerError, match="gone"):
        await CREATE["chat"](served.client.with_options(max_retries=2))
    assert len(served.sampler.requests) == 1


@each_api
async def test_a_failure_within_a_stream_is_raised(served, create):
    served.sampler.say(["one", SamplerError("NaN")])
    stream = await create(served.client, stream=True)
    with pytest.raises(openai.APIError, match="NaN"):
        [item async for item in stream]


async def test_a_stream_that_is_dropped_unread_frees_the_slot():
    served = Served(["word " * 200, Pause()])
    await CREATE["chat"](served.client, stream=True)
    assert served.sampler.running == 1
    gc.collect()
    await until(lambda: not served.sampler.running and not served.pipeline.stats()["running_turns"])


async def test_an_app_that_ends_without_a_reply_is_a_connection_error():
    async def broken(scope, receive, send):
        raise RuntimeError("broken")

    with pytest.raises(openai.APIConnectionError):
        await CREATE["chat"](in_process_client(broken, max_retries=0))


def test_one_client_serves_one_event_loop_after_another():
    served = Served(HELLO, HELLO)
    assert [asyncio.run(served.respond()).output_text for _ in range(2)] == ["Hello."] * 2


async def test_each_task_carries_its_own_session():
    served = Served(*[HELLO] * 3)

    async def rollout(session):
        with use_session(session):
            return (await asyncio.create_task(served.respond())).hipfire["session"]

    first, second, none = await asyncio.gather(rollout("a"), rollout("b"), rollout(None))
    assert (first, second) == ("a", "b") and none not in ("a", "b")


@pytest.mark.parametrize("session", ["plain", "run 1/v1/é?"])
async def test_a_url_names_a_session_and_the_openers_context_does_not(session):
    served = Served(HELLO, HELLO)
    with use_session("opener"):
        listener = Listener(served.app)
    async with listener, http_client(session_url(listener.url, session)) as client:
        assert (await CREATE["responses"](client)).hipfire["session"] == session
        bare = client.with_options(base_url=f"{listener.url}/v1")
        assert (await CREATE["responses"](bare)).hipfire["session"] not in ("opener", session)
    assert len(served.pipeline.observations(session)) == 1


@pytest.mark.parametrize("finishes", [True, False])
async def test_closing_waits_for_running_requests_but_not_for_ever(finishes):
    served = Served([pause := Pause(), HELLO])
    listener = Listener(served.app, grace=30 if finishes else 0)
    async with http_client(f"{listener.url}/v1") as client:
        waiting = asyncio.create_task(CREATE["responses"](client))
        await pause.reached.wait()
        closing = asyncio.create_task(listener.close())
        if finishes:
            assert not (await asyncio.wait([closing], timeout=0.3))[0]
            pause.resume.set()
            assert (await waiting).output_text == "Hello."
        else:
            with pytest.raises(openai.InternalServerError) as failure:
                await waiting
            assert failure.value.code == "shutting_down"
        await closing
    assert not served.sampler.running
    bind("127.0.0.1", int(listener.url.rpartition(":")[2])).close()
