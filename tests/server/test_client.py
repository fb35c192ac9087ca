"""The in-process client's short way gives what the SDK's own way gives."""

import copy
import functools
import gc
import pickle
import warnings

import httpx2
import openai
import pytest
from openai.resources.chat import AsyncCompletions
from openai.types.chat import ChatCompletionTokenLogprob
from openai.types.chat.chat_completion import ChoiceLogprobs

from art_hipfire.server.transport import InProcessTransport
from hipfire_adapters.sampling import OverloadedError
from tests.support.scripted import Pause, xml_call
from tests.support.serving import CHAT_TOOLS, Served, thought

HI = [{"role": "user", "content": "Hi"}]
SAMPLE = thought("Hm, é.", xml_call("stock", sku="a"))


async def both_ways(talk):
    """What `talk` gives with the in-process client, and with a stock client on the same transport."""
    ours = Served(*[SAMPLE] * 4)
    other = Served(*[SAMPLE] * 4)
    http = httpx2.AsyncClient(transport=InProcessTransport(other.app), trust_env=False)
    stock = openai.AsyncOpenAI(base_url=ours.client.base_url, api_key="-", http_client=http, max_retries=0)
    results = await talk(ours.client), await talk(stock)
    assert ours.sampler.requests == other.sampler.requests
    return results


@pytest.mark.parametrize(
    "fields",
    [{}, {"n": 2, "top_logprobs": 2}, {"extra_body": {"return_token_ids": False}}, {"stop": ["stock"]}],
)
async def test_a_completion_is_the_sdks_own(fields):
    async def talk(client):
        reply = await client.chat.completions.create(model="m", messages=HI, tools=CHAT_TOOLS, **fields)
        reply.created = 0
        return reply

    ours, stock = await both_ways(talk)
    assert ours.to_json() == stock.to_json()
    assert repr(ours) == repr(stock)
    assert ours._request_id == stock._request_id


@pytest.mark.parametrize(
    "read",
    [
        lambda choice: choice.model_dump(),
        lambda choice: choice.model_dump_json(exclude_unset=True),
        lambda choice: choice.logprobs.content[1].bytes,
        lambda choice: vars(choice.logprobs),
        lambda choice: isinstance(choice.logprobs, ChoiceLogprobs) and dict(choice.logprobs),
        lambda choice: copy.copy(choice.logprobs),
        lambda choice: pickle.loads(pickle.dumps(choice)),
        copy.deepcopy,
        repr,
    ],
)
async def test_any_first_use_finds_the_logprobs(read):
    async def talk(client):
        reply = await client.chat.completions.create(model="m", messages=HI)
        with warnings.catch_warnings(action="error"):
            return repr(read(reply.choices[0]))

    ours, stock = await both_ways(talk)
    assert ours == stock


async def test_logprobs_that_nobody_reads_are_never_built():
    def entries():
        return sum(type(value) is ChatCompletionTokenLogprob for value in gc.get_objects())

    before = entries()
    reply = (
        await Served(SAMPLE).client.with_options(timeout=9).chat.completions.create(model="m", messages=HI)
    )
    assert entries() <= before
    assert len(reply.choices[0].logprobs.content) == reply.usage.completion_tokens


@pytest.mark.parametrize(
    "spell",
    [
        lambda reply, result: [*HI, reply, result],
        lambda reply, result: (*HI, reply.model_dump(), result),
        lambda reply, result: iter([*HI, reply, result]),
        lambda reply, result: [*HI, {"role": "assistant", "tool_calls": reply.tool_calls}, result],
        lambda reply, result: [*HI, reply, result | {"name": openai.omit}],
    ],
)
async def test_messages_may_have_any_form_that_the_sdk_takes(spell):
    async def talk(client):
        create = functools.partial(client.chat.completions.create, model="m", tools=CHAT_TOOLS)
        reply = (await create(messages=HI)).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "7"}
        return (await create(messages=spell(reply, result))).choices[0].hipfire["history"]

    assert await both_ways(talk) == ("appended", "appended")


async def test_raw_responses_and_extra_bodies_work_as_ever():
    async def talk(client):
        other = {"messages": [{"role": "user", "content": "Bye"}]}
        raw = await client.chat.completions.with_raw_response.create(model="m", messages=HI, extra_body=other)
        async with client.chat.completions.with_streaming_response.create(model="m", messages=HI) as streamed:
            return raw.http_response.json()["choices"], (await streamed.json())["choices"]

    ours, stock = await both_ways(talk)
    assert ours == stock


@pytest.mark.parametrize(("retries", "requests"), [(0, 1), (1, 2)])
async def test_a_failure_is_the_sdks_first_attempt(retries, requests):
    served = Served(OverloadedError("full"), OverloadedError("still full"))
    with pytest.raises(openai.RateLimitError, match="still full" if retries else "full"):
        await served.client.with_options(max_retries=retries).chat.completions.create(model="m", messages=HI)
    assert len(served.sampler.requests) == requests


async def test_a_timeout_and_a_wrong_argument_raise_what_the_sdk_raises():
    served = Served(Pause())
    with pytest.raises(openai.APITimeoutError):
        await served.client.chat.completions.create(model="m", messages=HI, timeout=0.2)
    with pytest.raises(TypeError, match="top_k"):
        await served.client.chat.completions.create(model="m", messages=HI, top_k=1)
    with pytest.raises(ValueError, match="JSON"):
        await served.client.chat.completions.create(model="m", messages=HI, temperature=float("nan"))
    assert len(served.sampler.requests) == 1 and served.sampler.running == 0


async def test_a_tracer_sees_the_messages_and_the_reply(monkeypatch):
    create = AsyncCompletions.create
    seen = []

    @functools.wraps(create)
    async def traced(self, **fields):
        seen.extend([fields["messages"], await create(self, **fields)])
        return seen[-1]

    monkeypatch.setattr(AsyncCompletions, "create", traced)
    reply = await Served(SAMPLE).client.chat.completions.create(model="m", messages=HI)
    assert seen == [HI, reply]
    assert reply.choices[0].message.reasoning_content == "Hm, é."
