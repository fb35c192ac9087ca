"""What the soak's clients do, and what each of them must be answered."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import httpx2

from hipfire_adapters.common.tasks import REFUSAL_SECONDS
from tests.support.taught import CITIES, QUESTIONS, TOOLS

KEYS = [f"tenant-{number}" for number in range(4)]
HANG_SECONDS = 120
CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
MESSAGES = "/v1/messages"
ENDLESS = {"temperature": 5, "max_tokens": 300}  # noise, which seldom draws a stop token
Json = dict[str, Any]


@dataclass
class Tally:
    wanted: int
    sent: int = 0
    step: int = 0  # the adapter's latest
    slowest: float = 0.0
    repeats: int = 0
    acts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    first: dict[int, Any] = field(default_factory=dict)  # what each of `repeat`'s requests first gave


class OverloadedError(Exception):
    """A tenant's queue may be full at any time."""


class Client:
    def __init__(self, url: str, number: int, base: str, trained: str, tally: Tally) -> None:
        self._base, self._trained, self._tally, self._rng = base, trained, tally, Random(number)
        self._key = KEYS[number % len(KEYS)]
        headers = {"authorization": f"Bearer {self._key}"}
        self._http = httpx2.AsyncClient(base_url=url, headers=headers, timeout=None, trust_env=False)

    async def run(self) -> None:
        weights = {self.converse: 4, self.respond: 3, self.repeat: 4, self.bad_input: 4, self.abort: 2}
        weights |= {self.cancel: 1, self.leave_a_stream: 3, self.leave_a_wait: 2, self.leave_mid_body: 1}
        weights |= {self.message: 3}
        async with self._http:
            while self._tally.sent < self._tally.wanted:
                (act,) = self._rng.choices(list(weights), list(weights.values()))
                try:
                    await act()
                    self._tally.acts[act.__name__] += 1
                except OverloadedError:
                    await asyncio.sleep(0.2)
                except Exception as error:
                    self._tally.faults.append(f"{act.__name__}: {error!r}"[:600])

    async def converse(self) -> None:
        """A tool turn and its answer. Some turns are left waiting for their results."""
        body = self._chat(tools=TOOLS, max_tokens=60, n=self._rng.choice([1, 1, 1, 3]))
        body |= {"tool_choice": self._rng.choice(["auto", "required"])}
        body |= {"parallel_tool_calls": self._rng.random() < 0.7}
        message = (await self._json(CHAT, body))["choices"][0]["message"]
        if (calls := message.get("tool_calls")) and self._rng.random() < 0.8:
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "sunny"} for call in calls]
            body |= {"messages": [*body["messages"], message, *results], "tool_choice": "auto", "n": 1}
            async with self._send(CHAT, body | {"stream": True}, evicted="stale_tool_call") as reply:
                events = await self._events(reply)
            # With its colon, since the model may sample that word.
            whole = events.endswith("[DONE]\n\n") and '"error":' not in events
            assert reply.is_error or whole, events[-500:]

    async def respond(self) -> None:
        body = {"model": self._model(), "input": self._question(), "max_output_tokens": 16}
        first = await self._json(RESPONSES, body)
        body |= {"previous_response_id": first["id"], "input": "Hello!"}
        await self._json(RESPONSES, body, evicted="previous_response_not_found")

    async def message(self) -> None:
        """A tool turn on Messages, and its streamed answer, whose prompt is counted first."""
        functions = [tool["function"] for tool in TOOLS]
        tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
        choice = {"type": "any", "disable_parallel_tool_use": self._rng.random() < 0.3}
        body = self._chat(tools=tools, max_tokens=60)
        content = (await self._json(MESSAGES, body | {"tool_choice": choice}))["content"]
        calls = [block["id"] for block in content if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "sunny"} for id in calls]
        body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
        assert (await self._json(f"{MESSAGES}/count_tokens", body))["input_tokens"] > 0
        async with self._send(MESSAGES, body | {"stream": True}, evicted="stale_tool_call") as reply:
            events = await self._events(reply)
        assert reply.is_error or events.endswith('{"type":"message_stop"}\n\n'), events[-500:]

    async def repeat(self) -> None:
        """One of 40 requests, which must give the same bits whatever else is going on."""
        seed = self._rng.randrange(40)
        prompt = Random(seed % 5).choices(range(200), k=20 + 10 * seed)
        body = {"model": self._base, "prompt": prompt, "seed": seed, "max_tokens": 8, "logprobs": 1}
        (choice,) = (await self._json(COMPLETIONS, body | {"return_token_ids": True}))["choices"]
        drawn = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        self._tally.repeats += seed in self._tally.first
        assert self._tally.first.setdefault(seed, drawn) == drawn, f"request {seed} gave other bits"

    async def bad_input(self) -> None:
        stray = {"role": "narrator", "content": "?"}
        schema = {"type": "json_schema", "json_schema": {"name": "r", "schema": {"$ref": "#/nowhere"}}}
        cases = [
            (CHAT, json.dumps(self._chat())[: self._rng.randrange(40)], 400),
            (CHAT, "[" * 5000, 400),
            (CHAT, self._chat(temperature=-1), 400),
            (CHAT, self._chat(n=10_000), 400),
            (CHAT, self._chat(logit_bias={"2000000": 1}), 400),
            (CHAT, self._chat(response_format=schema), 400),
            (CHAT, self._chat(messages=[stray]), 400),
            (CHAT, self._chat(messages=[{"role": "user", "content": "word " * 20_000}]), 400),
            (CHAT, self._chat(model=f"nobody-{self._rng.getrandbits(64)}"), 404),
            (CHAT, self._chat(model=f"{self._trained}@999999"), 404),
            (RESPONSES, {"model": self._base, "input": "Hi", "previous_response_id": "resp_unknown"}, 400),
            (MESSAGES, self._chat(), 400),
            (MESSAGES, self._chat(max_tokens=1, messages=[stray]), 400),
            (MESSAGES, self._chat(max_tokens=1, model="nobody"), 404),
            (COMPLETIONS, {"model": self._base, "prompt": [2_000_000]}, 400),
            (f"/v1/{self._rng.getrandbits(64)}", {}, 404),
        ]
        route, body, status = self._rng.choice(cases)
        await self._json(route, body, status)

    async def abort(self) -> None:
        session = f"s{self._rng.getrandbits(64)}"
        async with self._send(
            CHAT, self._chat(**ENDLESS, stream=True, hipfire={"session": session})
        ) as reply:
            await asyncio.sleep(self._rng.random())
            ended = await self._json(f"/v1/sessions/{session}/abort", {}, evicted="session_not_found")
            events = await self._events(reply)
        assert events.endswith("[DONE]\n\n") and ('"aborted"' in events) == bool(ended.get("aborted")), events

    async def cancel(self) -> None:
        body = {"model": self._model(), "input": self._question(), "background": True, "temperature": 5}
        started = await self._json(RESPONSES, body | {"max_output_tokens": 300})
        await asyncio.sleep(self._rng.random())
        route = f"{RESPONSES}/{started['id']}/cancel"
        await self._json(route, {}, evicted="response_not_cancellable response_not_found")

    async def leave_a_stream(self) -> None:
        salted = {"model": self._model(), "prompt": self._question(), "cache_salt": str(self._rng.random())}
        requests = [(CHAT, self._chat(n=2)), (COMPLETIONS, salted), (MESSAGES, self._chat())]
        route, body = self._rng.choice(requests)
        async with self._send(route, body | ENDLESS | {"stream": True}) as reply:
            left = self._rng.randrange(12)
            async for _ in reply.aiter_lines():
                if (left := left - 1) < 0:
                    break

    async def leave_a_wait(self) -> None:
        await self._hang_up(json.dumps(self._chat(**ENDLESS, tools=TOOLS)).encode(), missing=0)

    async def leave_mid_body(self) -> None:
        await self._hang_up(b'{"model": ', missing=100)

    async def _hang_up(self, body: bytes, missing: int) -> None:
        self._tally.sent += 1
        url, length = self._http.base_url, len(body) + missing
        _, writer = await asyncio.open_connection(url.host, url.port)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: soak\r\nx-api-key: {self._key}\r\ncontent-length: {length}"
        writer.write(f"{head}\r\n\r\n".encode() + body)
        await asyncio.sleep(self._rng.random())
        writer.close()
        with suppress(ConnectionError):
            await writer.wait_closed()

    def _model(self) -> str:
        """The base, the adapter as it is now, or an earlier step, which may have to come from the disk."""
        earlier = f"{self._trained}@{max(0, self._tally.step - self._rng.randrange(9))}"
        return self._rng.choices([self._base, self._trained, earlier], [3, 6, 1])[0]

    def _question(self) -> str:
        cities = self._rng.sample(CITIES, self._rng.randint(1, 2))
        return self._rng.choice(list(QUESTIONS.values())).format(" and ".join(cities))

    def _chat(self, **fields: Any) -> Json:
        return {"model": self._model(), "messages": [{"role": "user", "content": self._question()}]} | fields

    async def _json(self, route: str, body: Json | str, status: int = 200, evicted: str = "") -> Json:
        async with self._send(route, body, status, evicted) as reply:
            return json.loads(await reply.aread())

    async def _events(self, reply: httpx2.Response) -> str:
        """A refusal may come within a stream only if that had waited its whole time to open."""
        events = (await reply.aread()).decode()
        if 'code":"overloaded"' in events and reply.extensions["waited"] >= REFUSAL_SECONDS:
            raise OverloadedError
        return events

    @asynccontextmanager
    async def _send(
        self, route: str, body: Json | str, status: int = 200, evicted: str = ""
    ) -> AsyncGenerator[httpx2.Response]:
        """`evicted` has the codes that are right too, since what the request refers to may be gone."""
        self._tally.sent += 1
        began, content = time.monotonic(), body if isinstance(body, str) else json.dumps(body)
        async with asyncio.timeout(HANG_SECONDS), self._http.stream("POST", route, content=content) as reply:
            if reply.status_code != status:
                text = (await reply.aread()).decode()
                error = json.loads(text).get("error", {})
                code = error["details"]["error_code"] if error and MESSAGES in route else error.get("code")
                if code == "overloaded":
                    raise OverloadedError
                assert code in evicted.split(), f"{route} gave {reply.status_code}, not {status}: {text}"
            reply.extensions["waited"] = time.monotonic() - began
            yield reply
        self._tally.slowest = max(self._tally.slowest, time.monotonic() - began)
