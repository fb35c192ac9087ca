"""Fuzzes everything of ours that parses outside input: `uv run -m benchmarks.fuzz [--seconds S]`.

Each case is made from its number alone, so `--target NAME --first N --cases 1` repeats a find. The sampler is
scripted and the app is called in process: nothing opens a socket.
"""

import argparse
import asyncio
import copy
import itertools
import json
import sys
import time
import traceback
from collections.abc import Iterator
from functools import cache
from random import Random
from typing import Any

import httpx2
import jsonschema
import numpy as np
import transformers
from llguidance import LLMatcher

from art_hipfire.server import create_app
from art_hipfire.server.transport import InProcessTransport
from hipfire_adapters.errors import TurnError
from hipfire_adapters.sampling import SampleRequest, SamplerError
from tests.support.dialogue import FAMILIES, Dialogue, answered, calls_of, extends, join, tool, user, without

ASK = [user("Go.")]
SLOW_SECONDS = 2.0
SCRAPS = [*"\n \"'\\{}[](),:#<>é🙂\x00", "\n\n", "None", "true", "NaN", "1e999", "9" * 400, "+1j", "\\ud800"]
SCRAPS += [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=f>",
    "</function>",
    "<|im_start|>",
]
SCRAPS += ["<parameter=a>", "</parameter>", "[" * 300, '"name": "f"', '"arguments"']
VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    1.5,
    2.0,
    "",
    "a",
    "1",
    "None",
    "a b",
    "é\n",
    [],
    [1],
    {},
    {"a": [None]},
]
ODD = [*VALUES, 2**63, 10**400, 1e308, "#", "#/properties/a", "\ud800", "<|im_end|>", "(", [[]], [{}], ["a"]]
NAMES = ["a", "b", "type", "$ref", "x y"]
PATTERNS = ["^[0-9]$", "^(a|b)$", "^(None|a)$", "^a$|^/$", r"^\[[0-9]?\]$|^1$", r"^(\{\}|True|1\.5|1)$"]
dialogue = cache(Dialogue)


def garbled(text: str, rng: Random) -> str:
    for _ in range(rng.randrange(4)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        insert = rng.choice([rng.choice(SCRAPS), text[other : other + rng.randrange(60)], ""])
        text = text[:at] + insert + text[at + rng.choice([0, 0, 1, 9]) :]
    return text


def said(choice: dict[str, Any]) -> tuple[Any, ...]:
    return without(choice["message"], "tool_calls"), calls_of(choice), choice["finish_reason"]


async def parser(rng: Random) -> str:
    """Any sample gets a reply, the same at any split, and that reply is accepted back."""
    d = dialogue(rng.choice(FAMILIES))
    body: dict[str, Any] = {"tools": [tool("f", a={}, b={"type": ["array", "null"]})]}
    body |= {"parallel_tool_calls": rng.random() < 0.7, "stop": rng.choice([None, None, None, *SCRAPS[:4]])}
    calls = [d.call("f", a=rng.choice(VALUES), b=[rng.choice(VALUES)]) for _ in range(rng.randrange(3))]
    text = garbled(rng.choice([d.think(), d.think(), "Hm "]) + "\n".join(calls), rng)
    session, ids = f"s{rng.getrandbits(64)}", d.sampler.bytewise(text)
    whole = await d.ask(ASK, text, session=session, **body)
    (streamed,) = join([chunk async for chunk in d.stream(ASK, ids, **body)])
    assert said(streamed) == said(whole), text
    message = whole["message"]
    following = answered(message) if "tool_calls" in message else [message, user("More.")]
    second = await d.ask([*ASK, *following], session=session, tools=body["tools"])
    assert extends(second, whole) or not whole["hipfire"]["certificate"]["complete"], text
    d.pipeline.release(session)
    return whole["finish_reason"]


def some_schema(rng: Random, depth: int) -> Any:
    leaves: list[Any] = [
        {"type": "integer", "minimum": rng.randrange(3), "maximum": 9},
        {"type": "string", "maxLength": rng.choice([1, 2.0]), "minLength": rng.randrange(2)},
        {"type": "string", "pattern": rng.choice(PATTERNS)},
        {"type": rng.sample(["boolean", "null"], rng.randint(1, 2))},
        {"enum": rng.sample(VALUES, 3)},
        {"const": rng.choice(VALUES), "description": "Fixed."},
        {"$ref": rng.choice(["#/$defs/d", "#/$defs/d", "#"])},
        False,
    ]
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    parts = [some_schema(rng, depth - 1) for _ in range(2)]
    return rng.choice(
        [
            {"type": "array", "items": parts[0], "maxItems": 2},
            {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): parts},
            some_object(rng, depth - 1),
        ]
    )


def some_object(rng: Random, depth: int) -> dict[str, Any]:
    names = rng.sample(NAMES, rng.randint(1, 3))
    schema = {"type": "object", "properties": {name: some_schema(rng, depth) for name in names}}
    return (
        schema | {"required": names[: rng.randrange(3)]} | rng.choice([{}, {"additionalProperties": False}])
    )


def wander(d: Dialogue, request: SampleRequest, rng: Random) -> list[int]:
    """A random sentence of the request's grammar, or as much of one as its token limit allows."""
    matcher, ids = LLMatcher(d.sampler.trie(), request.params.grammar or "", log_level=0), []
    while not matcher.is_stopped() and len(ids) < request.params.max_tokens:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        ids.append(int(rng.choice(mask.nonzero()[0])))
        matcher.consume_token(ids[-1])
    assert not matcher.is_error(), matcher.get_error()
    return ids


async def schema(rng: Random) -> str:
    """A strict schema is refused, or every call that its grammar allows fits it."""
    d = dialogue(rng.choice(["qwen3.5-nothink", "qwen3.5-nothink", "qwen2.5", "smollm2"]))
    root = some_object(rng, 2)
    if rng.random() < 0.2:
        root = {rng.choice(["anyOf", "allOf", "oneOf"]): [root, some_object(rng, rng.randrange(2))]}
    root["$defs"] = {"d": rng.choice([some_object(rng, 1), {"enum": rng.sample(VALUES, 2)}])}
    strict = rng.random() < 0.8
    tools = [{"type": "function", "function": {"name": "f", "parameters": root, "strict": strict}}]
    body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    try:
        await d.ask(ASK, SamplerError("The grammar is all that was wanted."), **body)
    except TurnError as error:
        if error.status == 400:
            assert strict or error.code != "unsupported_schema", root
            return error.code
    ids = wander(d, d.sampler.requests[-1], rng)
    if len(ids) == body["max_tokens"]:
        return "length"
    choice = await d.ask(ASK, ids, **body)
    text = d.tokenizer.decode(ids)
    assert choice["finish_reason"] == "tool_calls", (root, text)
    fits = not strict or jsonschema.Draft202012Validator(root).is_valid(calls_of(choice)[0][1])
    assert fits, (root, text)
    return "called"


def messages_body(function: dict[str, Any], rng: Random) -> dict[str, Any]:
    text = {"type": "text", "text": "So.", "cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "", "signature": "hipfire:Hm."}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
    loaded = {"type": "tool_reference", "tool_name": "f"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text, loaded], "is_error": True}
    change = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}
    messages = [*ASK, {"role": "system", "content": [text, change]}]
    messages += [{"role": "assistant", "content": [thought, text, call]}, user([result])]
    tool = {
        "name": "f",
        "input_schema": function["parameters"],
        "input_examples": [{}],
        "defer_loading": True,
    }
    body = {"model": "m", "max_tokens": 9, "system": [text], "messages": messages, "stop_sequences": ["ne"]}
    body |= {"tools": [tool, {"type": "web_search_20250305", "name": "web_search"}], "metadata": {"a": "b"}}
    body |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    if rng.random() < 0.3:  # A prefill takes no grammar.
        return body | {"messages": [*messages, {"role": "assistant", "content": [thought, text]}]}
    body |= {"tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True}}
    body |= {
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}}
    }
    return body | {"thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"}}


def bodies(rng: Random) -> dict[str, dict[str, Any]]:
    function = {"name": "f", "description": "F.", "parameters": some_object(rng, 1), "strict": False}
    function["parameters"]["$defs"] = {"d": {"type": "array", "items": [{"format": "date"}]}}
    form = {"name": "r", "schema": {"type": "object"}}
    shared = {"model": "m", "stop": ["zz"], "logit_bias": {"1": 1}, "stream": rng.random() < 0.5, "seed": 1}
    shared |= {"temperature": 1, "top_p": 1, "top_k": 1, "presence_penalty": 0, "user": "u"}
    turn = shared | {"hipfire": {"session": "s", "fork": False}, "metadata": {"a": "b"}, "top_logprobs": 1}
    turn |= {"chat_template_kwargs": {"enable_thinking": False}, "parallel_tool_calls": True}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    echo = {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [call]}
    items = [
        user([{"type": "input_text", "text": "Go."}]),
        {"type": "reasoning", "summary": [], "encrypted_content": "hf1:SG0u"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "ok"},
    ]
    chat = {
        "messages": [*ASK, *answered(echo)],
        "tools": [{"type": "function", "function": function}],
        "n": 2,
    }
    chat |= {"tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 1}
    chat |= {"response_format": {"type": "json_schema", "json_schema": form}}
    responses = {"input": items, "tools": [{"type": "function", **function}], "tool_choice": "required"}
    responses |= {"text": {"format": {"type": "json_schema", **form}}, "reasoning": {"context": "all_turns"}}
    responses |= {"include": ["message.output_text.logprobs"], "instructions": "Be.", "max_output_tokens": 1}
    responses |= {"previous_response_id": None, "background": False, "store": True}
    completions = {"prompt": [[1, 2], "Go"], "logprobs": 1, "stop_token_ids": [3], "max_tokens": 1, "n": 2}
    if rng.random() < 0.5:  # vLLM's fields and Codex's tools, in place of the constraints above
        shared |= {"repetition_penalty": 1.1, "skip_special_tokens": True, "min_tokens": 0}
        shared |= {"include_stop_str_in_output": True}
        constraint = rng.choice([{"regex": "a+"}, {"choice": ["a", "b"]}, {"json": '{"type": "object"}'}])
        turn |= shared | {"chat_template_kwargs": {}, "thinking_token_budget": 0}
        chat |= {"response_format": None, "return_tokens_as_token_ids": True, "echo": True}
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
        chat["messages"].append({"role": "assistant", "content": "So"})
        custom: dict[str, Any] = {"type": "custom", "name": "g"}
        custom["format"] = {"type": "grammar", "syntax": rng.choice(["regex", "lark"]), "definition": "a+"}
        space = {"type": "namespace", "name": "n", "description": "N.", "tools": [custom]}
        items += [
            {"type": "additional_tools", "tools": [space, {"type": "web_search"}]},
            {"type": "custom_tool_call", "call_id": "d", "namespace": "n", "name": "g", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "d", "name": "g", "output": "ok"},
            {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Go"}]},
        ]
        responses |= {"store": False, "text": {"verbosity": "low"}, "reasoning": {"effort": "low"}}
        responses |= {"structured_outputs": constraint, "client_metadata": {"a": "b"}, "max_tool_calls": 1}
        subset = [{"type": "function", "name": "f"}, {"type": "custom", "namespace": "n", "name": "g"}]
        responses["tool_choice"] = {"type": "allowed_tools", "mode": "auto", "tools": subset}
        subset = [chat["tool_choice"]]
        chat["tool_choice"] = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": subset}}
        completions |= {"structured_outputs": constraint, "stop_token_ids": []}
    messages = messages_body(function, rng) | {"stream": shared["stream"], "hipfire": turn["hipfire"]}
    return {
        "messages": messages,
        "messages/count_tokens": messages,
        "chat/completions": turn | chat,
        "responses": turn | responses,
        "completions": shared | completions,
    }


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(value: Any, rng: Random, odd: list[Any]) -> None:
    """Remove one member, at any depth, or replace it by another or by one of `odd`."""
    (holder, key), (other, source) = rng.choices(list(places(value)), k=2)
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[source] if rng.random() < 0.3 else rng.choice(odd))


@cache
def client(family: str) -> httpx2.AsyncClient:
    d = Dialogue(family, sampler={"respond": lambda request: "Fine."})
    d.sampler.allows = lambda grammar, ids: not LLMatcher.validate_grammar_with_warnings(grammar)[0]
    return httpx2.AsyncClient(transport=InProcessTransport(create_app(d.pipeline)), trust_env=False)


async def request(rng: Random) -> str:
    """Any body is served, or refused in its protocol's shape."""
    route, body = rng.choice(list(copy.deepcopy(bodies(rng)).items()))
    for _ in range(rng.randint(1, 3)):
        mutate(body, rng, ODD)
    text = garbled(json.dumps(body), rng) if rng.random() < 0.1 else json.dumps(body)
    reply = await client(rng.choice(FAMILIES)).post(f"http://in-process.invalid/v1/{route}", content=text)
    failed = '"type":"server_error"' in reply.text or '"type":"api_error"' in reply.text
    assert reply.status_code in (200, 400) and not failed, (text, reply.text)
    if reply.status_code == 200:
        return "served"
    error = reply.json()["error"]
    return error["details"]["error_code"] if route.startswith("messages") else error["code"]


async def model_file(rng: Random) -> str:
    from benchmarks.fuzz_model_file import case  # the one target that needs torch

    return case(rng)


TARGETS = {"parser": parser, "schema": schema, "request": request, "model_file": model_file}


async def run(target: str, first: int, cases: int | None, seconds: float) -> tuple[dict[str, int], list[str]]:
    """How many cases had each outcome, and a report of each find. `seconds` are of CPU time."""
    outcomes: dict[str, int] = {}
    finds, deadline = [], time.process_time() + seconds
    for number in itertools.islice(itertools.count(first), cases):
        if (began := time.process_time()) > deadline:
            break
        try:
            outcome = await TARGETS[target](Random(number))
            assert number == first or time.process_time() - began < SLOW_SECONDS, "it was slow"
        except Exception as error:
            outcome = "FIND"
            finds.append(f"{target} {number}: {traceback.format_exception_only(error)[0][:700]}")
        outcomes[outcome] = outcomes.get(outcome, 0) + 1
    return outcomes, finds


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--target", choices=TARGETS, action="append")
    flags.add_argument("--seconds", type=float, default=20, help="for each target")
    flags.add_argument("--first", type=int, default=0)
    flags.add_argument("--cases", type=int)
    given, found = flags.parse_args(), False
    transformers.logging.set_verbosity_error()  # it warns of every odd config
    for target in given.target or TARGETS:
        outcomes, finds = asyncio.run(run(target, given.first, given.cases, given.seconds))
        print(*finds[:20], f"{target}: {sum(outcomes.values())} cases, {outcomes}", sep="\n")
        found |= bool(finds)
    sys.exit(found)


if __name__ == "__main__":
    main()
