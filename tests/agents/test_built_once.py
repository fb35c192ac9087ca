"""Clients that are built outside every rollout, and find the rollout at each request."""

import asyncio
import contextvars
import json
import urllib.error
import urllib.request

import openai
import pytest

import art_hipfire as art
from tests.support.errand import new_backend
from tests.support.policy import trained
from tests.support.scripted import ScriptedSampler
from tests.support.serving import Served, http_client, thought, tokenizer_of


def asking(text, model="errand"):
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 16}


async def gather_32(*ways):
    """Each rollout says its own text in each way, and once more under `no_capture`."""

    async def rollout(text):
        for way in ways:
            await way(text)
            with art.no_capture():
                await way("judge")
        return art.Trajectory()

    texts = [f"rollout {number}" for number in range(32)]
    trajectories = await art.gather_trajectories(map(rollout, texts))
    assert [trained(trajectory) for trajectory in trajectories] == [[text] * len(ways) for text in texts]
    assert len({turn.session for one in trajectories for turn in one.sampled_turns()}) == 32


async def from_elsewhere(url, text, headers):
    """From a thread that has no context, which the server cannot tell from another process."""
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(asking(text)).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    (await asyncio.to_thread(contextvars.Context().run, opener.open, request)).close()


async def test_clients_that_are_built_before_the_backend(tmp_path, checkpoint):
    model = art.TrainableModel(name="errand", project="tests", base_model=checkpoint())
    chat, messages = model.openai_client().chat.completions, model.anthropic_client().messages
    own = openai.AsyncOpenAI(base_url="https://any.invalid/api", api_key="-", http_client=model.http_client())
    with pytest.raises(openai.APIStatusError, match="no backend yet"):
        await chat.create(**asking("early"))

    async with new_backend(tmp_path) as backend:
        await model.register(backend)
        sampler = ScriptedSampler(tokenizer_of("qwen3.5"), respond=lambda _: thought("hm", "Yes."), chunk=64)
        model._training().service.pipeline.sampler = sampler
        await gather_32(
            lambda text: chat.create(**asking(text)),
            lambda text: messages.create(**asking(text)),
            lambda text: own.chat.completions.create(**asking(text, "its-default")),
        )
        assert {request.model for request in sampler.requests} == {"errand"}
        await own.chat.completions.create(**asking("pinned", "errand@0"))
        await chat.create(**asking("a typo is not replaced", "erand"))
        assert [request.model for request in sampler.requests[-2:]] == ["errand@0", "erand"]
    with pytest.raises(openai.APIStatusError, match="not open"):
        await chat.create(**asking("late"))


async def test_one_url_for_all_rollouts(model, sampler):
    url = model.shared_base_url()
    async with http_client(url) as client:
        await gather_32(
            lambda text: client.chat.completions.create(**asking(text)),
            lambda text: from_elsewhere(url, text, model.session_headers()),
        )

    with art.Trajectory():
        ended = model.session_headers()
    for headers, problem in [({}, "session_headers"), (ended, "has ended")]:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            await from_elsewhere(url, "lost", headers)
        with refusal.value as reply:
            assert problem in json.load(reply)["error"]["message"]
    await from_elsewhere(url, "outside any rollout", model.session_headers())


async def test_a_worker_outside_the_rollouts_goes_by_the_header(model, sampler):
    def in_worker(text):
        request = model.openai_client().chat.completions.create(
            **asking(text), extra_headers=model.session_headers()
        )
        return asyncio.create_task(request, context=contextvars.Context())

    await gather_32(in_worker)


async def test_the_header_names_a_session_of_a_server():
    served = Served(thought("hm", "Yes."))
    client = served.client.with_options(base_url="http://in-process.invalid/sessions/other/v1")
    await client.chat.completions.create(**asking("Hi"), extra_headers={"x-hipfire-session": "mine"})
    assert len(await served.observations("mine")) == 1
