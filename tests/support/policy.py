"""A served model without weights, and the ways in which a rollout can reach it."""

import asyncio
import contextvars
import ssl
from functools import cache, cached_property

import openai

from art_hipfire.rollouts.service import SeedKeys, Service
from hipfire_adapters.pipeline.pipeline import Pipeline
from tests.support.scripted import ScriptedSampler
from tests.support.serving import anthropic_client, thought, tokenizer_of

_tls = cache(ssl.create_default_context)  # building one for each client would take most of a test's time


class Policy:
    """Has a `TrainableModel`'s two ways in, over a real `Service`."""

    name = "m"

    def __init__(
        self, sampler_class=ScriptedSampler, respond=lambda request: thought("hm", "Yes."), **options
    ):
        tokenizer = tokenizer_of("qwen3.5")
        self.sampler = sampler_class(tokenizer, respond=respond, **{"chunk": 64} | options)
        self.service = Service(Pipeline(tokenizer, self.sampler), lambda: [self.name], dict)
        self.keys = SeedKeys(self.name, 0, 0)
        self._client = self.service.client(lambda: self.keys)
        self._opened = []

    def openai_client(self):
        return self._client

    @property
    def inference_base_url(self):
        return self.service.url(lambda: self.keys)

    def url_client(self, url=None):
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=_tls())
        url = url or self.inference_base_url
        self._opened.append(openai.AsyncOpenAI(base_url=url, api_key="-", http_client=http, max_retries=0))
        return self._opened[-1]

    @cached_property
    def anthropic(self):
        return anthropic_client(self.service.in_process_app(lambda: self.keys))

    def anthropic_url_client(self):
        from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient

        http = DefaultAsyncHttpxClient(trust_env=False, verify=_tls())
        url = self.inference_base_url
        self._opened.append(AsyncAnthropic(base_url=url, api_key="-", http_client=http, max_retries=0))
        return self._opened[-1]

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        for client in self._opened:
            await client.close()
        await self.service.close()


async def say(client, text, way="chat", **fields):
    """One turn, on any API, whole or streamed."""
    fields |= {"model": "m", "stream": way.endswith("stream")}
    if way.startswith("chat"):
        reply = await client.chat.completions.create(messages=[{"role": "user", "content": text}], **fields)
    elif way.startswith("messages"):
        messages = [{"role": "user", "content": text}]
        reply = await client.messages.create(messages=messages, max_tokens=64, **fields)
    else:
        reply = await client.responses.create(input=text, **fields)
    return [event async for event in reply] if fields["stream"] else reply


def say_blocking(url, text, history=()):
    http = openai.DefaultHttpxClient(trust_env=False, verify=_tls())
    with openai.OpenAI(base_url=url, api_key="-", http_client=http, max_retries=0) as client:
        messages = [*history, {"role": "user", "content": text}]
        return client.chat.completions.create(model="m", messages=messages)


async def say_anonymously(url, text, history=()):
    """From a thread that has no context, which the server cannot tell from another process."""
    return await asyncio.to_thread(contextvars.Context().run, say_blocking, url, text, history)


def trained(trajectory):
    """What each of its captured turns answered."""
    return [exchange.messages[-2].content for exchange in trajectory._captured]
