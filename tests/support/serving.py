"""The app over a scripted sampler, and one way to hold a conversation on any API, whole or streamed."""

import asyncio
import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from art_hipfire.server import create_app, in_process_client, use_session
from hipfire_adapters.pipeline.pipeline import Pipeline
from tests.support.scripted import ScriptedSampler
from tests.support.tokenizer import make_tokenizer

_SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
FUNCTIONS = [{"name": name, "parameters": _SCHEMA} for name in ("stock", "wipe")]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
WAYS = ["chat", "chat-stream", "responses", "responses-stream"]
MESSAGES_WAYS = ["messages", "messages-stream"]  # These take an Anthropic client.
tokenizer_of = cache(make_tokenizer)


def thought(reasoning, action):
    """A sample of a model whose prompt has opened the reasoning."""
    return f"{reasoning}\n</think>\n\n{action}"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Served:
    def __init__(self, *samples, family="qwen3.5", pipeline=None, context=32_768, **options):
        self.tokenizer = tokenizer_of(family)
        self.sampler = ScriptedSampler(self.tokenizer, *samples, context=context)
        self.pipeline = Pipeline(self.tokenizer, self.sampler, **pipeline or {})
        self.app = create_app(self.pipeline, **options)
        self.client = in_process_client(self.app, max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic_client(self.app)

    def client_for(self, way):
        return self.anthropic if way in MESSAGES_WAYS else self.client

    def prompt(self, position=-1):
        return self.tokenizer.decode(self.sampler.requests[position].prompt)

    async def respond(self, input="Hi", **fields):
        return await self.client.responses.create(model="m", input=input, **fields)

    async def events(self, input="Hi", **fields):
        return [event async for event in await self.respond(input, stream=True, **fields)]

    async def observations(self, session):
        return (await self.client.get(f"/sessions/{session}", cast_to=object))["observations"]


def anthropic_client(app, **options):
    from art_hipfire.server.anthropic_client import in_process_anthropic_client  # slow to import

    return in_process_anthropic_client(app, **{"max_retries": 0} | options)


def http_client(url, key="unused", **options):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)  # loopback, whatever proxy the machine has
    return openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http, **{"max_retries": 0} | options)


@dataclass(frozen=True)
class Said:
    """What a client got, in terms that all APIs have."""

    reasoning: str
    text: str
    calls: list[tuple[str, dict]]
    ids: list[int]
    prompt_ids: list[int]
    usage: tuple[int, int, int]  # prompt, sampled, reasoning
    call_ids: list[str] = field(compare=False)
    hipfire: dict = field(compare=False)
    cached: int = field(compare=False)


@dataclass
class Talk:
    """A client that echoes every reply into its next request, in one session."""

    client: Any
    way: str
    session: str | None = "s"
    functions: Any = None  # None leaves `tools` out
    model: str = "m"
    history: list = field(default_factory=list)

    async def ask(self, text, **fields):
        self.history.append({"role": "user", "content": text})
        return await self._send(fields)

    async def answer(self, said, *results, **fields):
        if self.way in MESSAGES_WAYS:
            self.history.append({"role": "user", "content": []})
        for id, result in zip(said.call_ids, results, strict=True):
            if self.way in MESSAGES_WAYS:
                block = {"type": "tool_result", "tool_use_id": id, "content": result}
                self.history[-1]["content"].append(block)
            elif self.way.startswith("chat"):
                self.history.append({"role": "tool", "tool_call_id": id, "content": result})
            else:
                self.history.append({"type": "function_call_output", "call_id": id, "output": result})
        return await self._send(fields)

    async def _send(self, fields):
        if self.way in MESSAGES_WAYS:
            with use_session(self.session):
                return await self._messages({"model": self.model, "max_tokens": 32_768, **fields})
        chat = self.way.startswith("chat")
        if self.functions is not None:
            fields["tools"] = [
                {"type": "function", **({"function": f} if chat else f)} for f in self.functions
            ]
        if chat and isinstance(choice := fields.get("tool_choice"), dict):
            fields["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
        with use_session(self.session):
            return await (self._chat if chat else self._responses)({"model": self.model, **fields})

    async def _chat(self, fields):
        create = self.client.chat.completions.create
        if self.way == "chat":
            reply = await create(messages=self.history, **fields)
            ids, hipfire = reply.choices[0].token_ids, reply.choices[0].hipfire
        else:
            state, ids = ChatCompletionStreamState(), []
            options = {"stream": True, "stream_options": {"include_usage": True}}
            async for chunk in await create(messages=self.history, **options, **fields):
                for choice in chunk.choices:
                    ids += choice.model_extra.get("token_ids", [])
                    hipfire = choice.model_extra.get("hipfire")
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump(exclude_none=True))
        calls = message.tool_calls or []
        return Said(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            ids,
            reply.prompt_token_ids,
            (usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens),
            [call.id for call in calls],
            hipfire,
            usage.prompt_tokens_details.cached_tokens,
        )

    async def _messages(self, fields):
        if self.functions is not None:
            fields["tools"] = [
                {key.replace("parameters", "input_schema"): value for key, value in function.items()}
                for function in self.functions
            ]
        if (parallel := fields.pop("parallel_tool_calls", None)) is not None:
            fields["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": not parallel}
        if self.way == "messages":
            reply = last = await self.client.messages.create(messages=self.history, **fields)
        else:
            async with self.client.messages.stream(messages=self.history, **fields) as stream:
                (last,) = [event async for event in stream if event.type == "message_delta"]
                reply = await stream.get_final_message()
        self.history.append({"role": "assistant", "content": reply.content})
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
        return Said(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            last.token_ids,
            reply.prompt_token_ids,
            (prompt_tokens, usage.output_tokens, usage.output_tokens_details.thinking_tokens),
            [call.id for call in calls],
            last.hipfire,
            usage.cache_read_input_tokens,
        )

    async def _responses(self, fields):
        if self.way == "responses":
            reply = await self.client.responses.create(input=self.history, **fields)
        else:
            async with self.client.responses.stream(input=self.history, **fields) as stream:
                reply = await stream.get_final_response()
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        return Said(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.token_ids,
            reply.prompt_token_ids,
            (usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens),
            [call.call_id for call in calls],
            reply.hipfire,
            usage.input_tokens_details.cached_tokens,
        )
