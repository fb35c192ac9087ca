"""The limits of docs/limits.md over HTTP, with the time and the memory that a request takes."""

import gc
import json
import time
import tracemalloc

import httpx2
import pytest

from art_hipfire.server.transport import InProcessTransport
from tests.support.dialogue import STRING, tool, user
from tests.support.serving import Served

MIB = 1 << 20
CHAT, RESPONSES, COMPLETIONS = "chat/completions", "responses", "completions"


def chat(**fields):
    return CHAT, json.dumps({"model": "m", "messages": [user("Go.")], "max_tokens": 1} | fields)


def filled(route, field, piece, brackets="[]"):
    """A body just within its limit, all in one field."""
    return (
        route,
        f'{{"model": "m", "{field}": {brackets[0]}{piece * (31 * MIB // len(piece))}1{brackets[1]}}}',
    )


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else STRING


def turns(count):
    return [x for n in range(count) for x in (user(f"{n}?"), {"role": "assistant", "content": f"{n}."})]


@pytest.fixture(autouse=True)
def no_collections():
    """One walks every library's objects, and would be charged to the request that it fell in."""
    gc.disable()
    yield
    gc.enable()


async def cost(request, context):
    """The reply, its CPU seconds, and the most bytes that Python held for it."""
    route, body = request[0], request[1].encode()

    async def post():
        served = Served(context=context)
        served.sampler.respond = lambda request: "Fine."
        async with httpx2.AsyncClient(transport=InProcessTransport(served.app), trust_env=False) as client:
            tracemalloc.reset_peak()
            began, held = time.thread_time(), tracemalloc.get_traced_memory()[0]
            reply = await client.post(f"http://in-process.invalid/v1/{route}", content=body, timeout=None)
            return reply, time.thread_time() - began, tracemalloc.get_traced_memory()[1] - held

    reply, seconds, _ = await post()
    tracemalloc.start()
    try:
        return reply, seconds, (await post())[2]
    finally:
        tracemalloc.stop()


PAST = {
    "body": (lambda: (CHAT, " " * (32 * MIB + 1)), "33,554,432 bytes"),
    "brackets": (lambda: filled(CHAT, "messages", "[],"), "1,000,000"),
    "numbers": (lambda: filled(CHAT, "messages", "1.5,"), "2,000,000"),
    "token ids": (lambda: filled(COMPLETIONS, "prompt", "1,"), "2,000,000"),
    "nesting": (lambda: (CHAT, "[" * 202), "recursion limit"),
    "members": (lambda: chat(messages=[user("")] * 65_537), "65536"),
    "messages": (lambda: chat(messages=turns(8193)), "16384"),
    "tools": (lambda: chat(tools=[tool(f"f{n}") for n in range(513)]), "512"),
    "schema depth": (lambda: chat(tools=[tool("f", a=nested(64))]), "64"),
    "schema size": (lambda: chat(tools=[tool("f", a={"enum": list(range(100_000))})]), "100000"),
    "n": (lambda: chat(n=129), "128"),
    "stops": (lambda: chat(stop=list(map(str, range(17)))), "16"),
    "input": (lambda: filled(RESPONSES, "input", "harbour lights ", '""'), "context of 4096"),
    "prompt": (lambda: filled(COMPLETIONS, "prompt", "harbour lights ", '""'), "context of 4096"),
}


@pytest.mark.parametrize("limit", PAST)
async def test_past_a_limit_the_refusal_is_clear_quick_and_small(limit):
    make, named = PAST[limit]
    reply, seconds, peak = await cost(make(), context=4096)
    assert reply.status_code in (400, 413) and named in reply.json()["error"]["message"]
    assert seconds < 3 and peak < 100 * MIB  # the slowest takes a tenth of that


JOBS = {
    "messages": lambda size: chat(messages=[*turns(30 * size), user("Go.")]),
    "text": lambda size: chat(messages=[user("harbour lights " * 300 * size)]),
    "tools": lambda size: chat(tools=[tool(f"f{n}", a=STRING) for n in range(30 * size)]),
    "schema": lambda size: chat(tools=[tool("f", **{f"p{n}": STRING for n in range(30 * size)})]),
    "n": lambda size: chat(n=8 * size),
}


@pytest.mark.parametrize("job", JOBS)
async def test_ten_times_the_job_costs_about_ten_times_as_much_at_most(job):
    usual, tenfold = [await cost(JOBS[job](size), context=1 << 18) for size in (1, 10)]
    assert usual[0].status_code == tenfold[0].status_code == 200
    # Time is noisy, but what grew as the square would take 100 times as long.
    assert tenfold[1] < 30 * usual[1] and tenfold[2] < 11 * usual[2]
