import asyncio
import json
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from art_hipfire.server import create_app, in_process_client
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.protocols import chat
from hipfire_adapters.sampling import (
    InvalidSampleError,
    OverloadedError,
    SampleChunk,
    SamplerDeadError,
    UnknownModelError,
)
from hipfire_adapters.settings import Settings
from tests.support.dialogue import FAMILIES, TOOLS, Dialogue, answered, join, result, tool, user
from tests.support.scripted import Pause

ASK = [user("Go.")]


def allowed(tools, **fields):
    return {"type": "allowed_tools", "allowed_tools": {"tools": tools, **fields}}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize("family", FAMILIES)
async def test_whole_and_streamed_replies_and_records_are_equal(family):
    whole, streamed = Dialogue(family), Dialogue(family, sampler={"chunk": 3})
    samples = (whole.think() + "Checking.\n" + whole.call("stock", sku="é"), whole.think() + "No. ")
    body = {"n": 2, "seed": 5, "top_logprobs": 2, "logprobs": True}
    reply = await whole.send(ASK, *samples, **body)
    chunks = [c async for c in streamed.stream(ASK, *samples, stream_options={"include_usage": True}, **body)]
    ChatCompletion.model_validate(reply, strict=True)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert join(chunks) == reply["choices"] and chunks[-1]["usage"] == reply["usage"]
    assert {chunk["id"] for chunk in chunks} == {reply["id"]}
    assert chunks[0]["prompt_token_ids"] == reply["prompt_token_ids"]
    for choice in reply["choices"]:
        seen = whole.observation(choice)
        assert (
            seen
            == streamed.observation(choice)
            == Observation.from_dict(json.loads(json.dumps(seen.to_dict())))
        )
        assert (
            len(seen.ids) == len(choice["logprobs"]["content"])
            and seen.ids[-1] == whole.tokenizer.eos_token_id
        )
        spelled = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
        assert spelled.decode() == samples[choice["index"]] + "<|im_end|>"
    assert reply["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in reply["choices"])
    thought = len(whole.tokenizer.encode(whole.think().rstrip()))
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * thought
    seeds = [request.params.seed for request in whole.sampler.requests]
    assert seeds[0] == 5 != seeds[1]


async def test_the_sdks_accumulator_keeps_the_way_to_the_observation():
    d = Dialogue()
    d.sampler.say(d.think() + d.call("ping") + "\n" + d.call("stock", sku="K2"))
    client = in_process_client(create_app(d.pipeline, models=lambda: ["m"]))
    tools = [tool("ping", strict=True), tool("stock", strict=True, sku={"type": "string"})]
    async with client.chat.completions.stream(model="m", messages=ASK, tools=tools) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    seen = d.observation({"hipfire": choice.hipfire})
    assert [(c.id, c.function.arguments) for c in choice.message.tool_calls] == [
        (c.id, c.arguments) for c in seen.message.calls
    ]
    assert len(choice.logprobs.content) == len(seen.ids)


async def test_text_streams_live_and_a_call_only_after_its_commit():
    d, pause = Dialogue(), Pause()
    stream, chunks = (
        d.stream(ASK, [d.think("Hm.") + "Checking.\n\n" + d.call("ping"), pause], session="s"),
        [],
    )

    async def read():
        async for chunk in stream:
            chunks.append(chunk)
            if "tool_calls" in chunk["choices"][0]["delta"]:
                return d.pipeline.stats()["pending_turns"], len(d.pipeline.observations("s"))

    reader = asyncio.create_task(read())
    await pause.reached.wait()
    await asyncio.sleep(0)
    assert join(chunks)[0]["message"] == {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "Checking.",
    }
    pause.resume.set()
    assert await reader == (1, 1)
    await stream.aclose()


@pytest.mark.parametrize("chunk", [1, 100])
@pytest.mark.parametrize(
    ("stop", "content"), [("eath", "The w"), (["zzz", "r is", "eather is s"], "The weathe"), ("sunny!", None)]
)
async def test_a_stop_string_may_end_inside_a_token(stop, content, chunk):
    d, sample = Dialogue("qwen2.5", sampler={"chunk": chunk}), "The weather is sunny"
    whole = await d.ask(ASK, sample, stop=stop)
    (streamed,) = join([part async for part in d.stream(ASK, sample, stop=stop)])
    assert whole["message"]["content"] == streamed["message"]["content"] == (content or sample)
    last = {"The w": " weather", "The weathe": " is", None: "<|im_end|>"}[content]
    assert whole["token_ids"] == streamed["token_ids"] and d.tokenizer.decode(whole["token_ids"][-1]) == last
    assert len(whole["logprobs"]["content"]) == len(whole["token_ids"]) and d.sampler.running == 0


async def test_a_stop_string_may_be_a_tag():
    d = Dialogue("qwen2.5")
    choice = await d.ask(ASK, "Now " + d.call("ping"), stop="<tool_call>")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Now ", "stop")


async def test_sampling_fields_reach_the_sampler():
    d = Dialogue()
    fields = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "seed": 3,
    }
    await d.ask(ASK, **fields, logit_bias={"9": -100}, max_completion_tokens=40, model="shop@3", tenant="t")
    await d.ask(ASK, user="u", metadata={"a": "b"}, store=False, modalities=["text"], audio=None, top_k=-1)
    asked, default = d.sampler.requests
    assert {name: getattr(asked.params, name) for name in fields} == fields
    assert (asked.params.logit_bias, asked.params.max_tokens) == (((9, -100),), 40)
    assert (asked.model, asked.tenant) == ("shop@3", "t")
    assert (default.params.temperature, default.params.reshaped, default.params.grammar) == (1, False, None)


async def test_extension_fields_can_be_turned_off():
    d = Dialogue()
    reply = await d.send(ASK, "Hm", return_token_ids=False)
    assert "prompt_token_ids" not in reply and reply["choices"][0]["logprobs"] is None
    assert reply["choices"][0].keys() == {"index", "message", "finish_reason", "logprobs"}
    assert (await d.ask(ASK, return_token_ids=False, logprobs=True))["logprobs"]["content"]
    chunks = json.dumps([chunk async for chunk in d.stream(ASK, "Hm", return_token_ids=False)])
    assert "token_ids" not in chunks and "hipfire" not in chunks


@pytest.mark.parametrize("name", CompletionCreateParamsBase.__annotations__)
def test_no_field_of_the_sdk_is_ignored(name):
    with pytest.raises(TurnError) as refusal:
        chat.parse({"model": "m", "messages": ASK, name: [["nonsense"]]})
    assert name in refusal.value.param


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"best_of": 2}, "best_of is not supported"),
        ({"hipfire": {"scope": "mine"}}, "hipfire.scope is not supported"),
        ({"hipfire": {"session": "a"}, "session": "b"}, "names the session"),
        ({"hipfire": {"session": ""}}, "1 to 256"),
        ({"parallel_tool_calls": 0}, "true or false"),
        ({"n": 0}, "n must be from"),
        ({"n": 129}, "n must be from"),
        ({"temperature": float("nan")}, "temperature must"),
        ({"top_p": 0}, "above 0"),
        ({"min_p": -0.1}, "from 0 to 1"),
        ({"max_tokens": 0}, "at least 1"),
        ({"top_logprobs": 21}, "top_logprobs must"),
        ({"logit_bias": {"x": 1}}, "token ids"),
        ({"logit_bias": {"-1": 1}}, "token ids"),
        ({"stop": [""]}, "stop string"),
        ({"reasoning_effort": "high"}, "does not use 'reasoning_effort'"),
        ({"chat_template_kwargs": {"messages": []}}, "does not use 'messages'"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "true or false"),
        ({"messages": []}, "at least one message"),
        ({"messages": [user("\ud800")]}, "lone surrogate"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "image_url"),
        ({"messages": [{"role": "function", "content": ""}]}, "role = 'function'"),
        ({"messages": [*ASK, {"role": "tool", "content": ""}]}, "tool_call_id is required"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "'custom' is not supported"),
        ({"tools": [tool("a b")]}, "tool name"),
        ({"tools": [tool("a"), tool("a")]}, "Two tools"),
        ({"tools": [tool("a", x={"type": "text"})]}, "schema of 'a' is invalid"),
        ({"tools": [tool("a", x={"$ref": "other.json"})]}, "does not point into"),
        ({"tools": [tool("a", x={"$ref": "#/properties/y/const"}, y={"const": {"type": 5}})]}, "is invalid"),
        ({"tools": [tool("a", x=nested(70))]}, "may nest 64 deep"),
        ({"tools": [tool("a", x=nested(5000))]}, "may nest 64 deep"),
        ({"tools": [tool(f"t{number}") for number in range(513)]}, "At most 512"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "not in tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        ({"tool_choice": allowed([{"function": {"name": "absent"}}])}, "not in tools"),
        ({"tools": [tool("a")], "tool_choice": allowed([], mode="required")}, "at least one tool"),
        ({"tool_choice": {"function": {"name": "ping"}, "mode": "auto"}}, "tool_choice.mode"),
        ({"tool_choice": {"function": {"name": "ping", "arguments": "{}"}}}, "function.arguments"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "x": 1}}},
            "json_schema.x",
        ),
        ({"messages": [user("Go.") | {"tool_calls": [{}]}]}, "only an assistant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refusal_names_its_cause_and_leaves_nothing(body, problem):
    d = Dialogue()
    with pytest.raises(TurnError, match=problem) as refusal:
        await anext(d.stream(**{"messages": ASK} | body))
    assert refusal.value.status == 400 and json.dumps(refusal.value.body(), ensure_ascii=False).encode()
    assert not d.sampler.requests and d.pipeline.stats()["sessions"] == 0


async def test_a_schema_at_the_depth_limit_is_served():
    d = Dialogue()
    await d.ask(ASK, d.think() + d.call("a", x="[]"), tools=[tool("a", x=nested(59))], tool_choice="required")


@pytest.mark.parametrize("tools", [{}, {"tools": None}, {"tools": []}], ids=str)
@pytest.mark.parametrize("choice", [None, "auto", "none", "required"])
async def test_omitted_null_and_empty_tools_are_no_tools(tools, choice):
    d = Dialogue()
    d.sampler.say("Hm")
    stream = chat.stream(
        d.pipeline, chat.parse({"model": "m", "messages": ASK, "tool_choice": choice} | tools)
    )
    if choice == "required":
        with pytest.raises(TurnError, match="needs at least one tool"):
            await anext(stream)
    else:
        assert join([chunk async for chunk in stream])[0]["prompt_token_ids"] == d.stock_ids(ASK, None)


@pytest.mark.parametrize(
    ("capabilities", "body"),
    [({"grammar": False}, {"tool_choice": "required"}), ({"penalties": False}, {"presence_penalty": 1})],
)
async def test_what_the_sampler_cannot_do_is_refused(capabilities, body):
    with pytest.raises(TurnError, match="This sampler has no"):
        await Dialogue(sampler=capabilities).ask(ASK, **body)


@pytest.mark.parametrize(
    ("error", "status"),
    [(InvalidSampleError, 400), (UnknownModelError, 404), (OverloadedError, 429), (SamplerDeadError, 503)],
)
async def test_a_samplers_refusal_comes_before_the_first_chunk(error, status):
    d = Dialogue()
    with pytest.raises(TurnError, match="why") as refusal:
        await anext(d.stream(ASK, error("why")))
    assert refusal.value.status == status and d.pipeline.stats()["sessions"] == 0


@pytest.mark.parametrize(
    "chunk",
    [SampleChunk((5,), (-1.0,)), SampleChunk((5,), (), finish="length"), SampleChunk((5,), (float("nan"),))],
)
async def test_a_sample_that_is_cut_off_or_lacks_logprobs_is_an_error(chunk):
    async def sample(request):
        yield chunk

    d = Dialogue()
    d.sampler.sample = sample
    with pytest.raises(TurnError) as failure:
        await d.ask(ASK)
    assert failure.value.code == "sampler_failed"


async def test_the_token_limit_is_clamped_to_the_room_that_is_left():
    d = Dialogue("smollm2", sampler={"context": 128})
    overhead = len((await d.ask([user("1")], tools=None))["prompt_token_ids"]) - 1
    assert d.sampler.requests[0].params.max_tokens == 128 - overhead - 1
    choice = await d.ask([user("1" * (120 - overhead))], "2" * 50, tools=None, max_tokens=32)
    assert (len(choice["prompt_token_ids"]), len(choice["token_ids"]), choice["finish_reason"]) == (
        120,
        8,
        "length",
    )
    finished = await d.ask([user("1" * (120 - overhead))], "2" * 7, tools=None)
    assert finished["finish_reason"] == "stop" and finished["hipfire"]["certificate"]["complete"]
    for size in (128 - overhead, 100_000):
        with pytest.raises(TurnError, match="no room to reply in a context of 128") as refusal:
            await d.ask([user("1" * size)], tools=None, max_tokens=32)
        assert refusal.value.code == "context_length_exceeded"


async def test_a_result_that_does_not_fit_keeps_the_turn_pending():
    d = Dialogue("smollm2", sampler={"context": 400})
    first = await d.ask(ASK, d.call("ping"))
    with pytest.raises(TurnError, match="no room"):
        await d.ask([*ASK, first["message"], result(first["message"]["tool_calls"][0], "1" * 500)])
    await d.ask([*ASK, *answered(first["message"])])


async def test_listeners_hear_each_commit_and_cannot_fail_it():
    d, heard = Dialogue(), []
    d.sampler.version = 7
    d.pipeline.listen(lambda turn, reply: 1 / 0)
    remove = d.pipeline.listen(lambda turn, reply: heard.append((turn.tools, reply.choices)))
    choice = await d.ask(ASK)
    remove()
    await d.ask(ASK)
    assert (
        heard == [(chat.read_tools(TOOLS), (d.observation(choice),))] and d.observation(choice).version == 7
    )
    assert d.pipeline.stats()["listener_errors"] == 2


def test_the_tool_grammar_setting_reads_the_environment(monkeypatch):
    monkeypatch.setenv("HIPFIRE_TOOL_GRAMMAR", "1")
    assert Settings().tool_grammar and not Settings(tool_grammar=False).tool_grammar
    monkeypatch.setenv("HIPFIRE_TOOL_GRAMMAR", "perhaps")
    with pytest.raises(ValueError, match="HIPFIRE_TOOL_GRAMMAR"):
        Settings()


def test_the_adapters_load_neither_torch_nor_transformers():
    code = "import sys, hipfire_adapters.protocols.chat\n"
    code += "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
