"""Anthropic's Messages, through the anthropic SDK."""

import asyncio
from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from art_hipfire.server import Listener, session_url
from hipfire_adapters.sampling import OverloadedError, SamplerDeadError
from tests.support.scripted import Pause, xml_call
from tests.support.serving import FUNCTIONS, MESSAGES_WAYS, Served, Talk, thought

HELLO = thought("hm", "Hello.")
STOCK = xml_call("stock", sku="K2")
TOOLS = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
CACHE = {"cache_control": {"type": "ephemeral"}}
each_way = pytest.mark.parametrize("way", MESSAGES_WAYS)


def body(content="Hi", **fields):
    return {"model": "m", "max_tokens": 500, "messages": [{"role": "user", "content": content}]} | fields


def text(words):
    return {"type": "text", "text": words}


async def create(served, way="messages", **fields):
    if way == "messages":
        return await served.anthropic.messages.create(**body(**fields))
    async with served.anthropic.messages.stream(**body(**fields)) as stream:
        return await stream.get_final_message()


async def test_one_conversation_has_the_same_prompts_on_all_protocols():
    functions = [FUNCTIONS[0] | {"description": "Counts."}, FUNCTIONS[1]]
    conversations = []
    for way in ("chat", "responses", *MESSAGES_WAYS):
        served = Served(thought("look", f"Checking.\n\n{STOCK}\n{STOCK}"), HELLO, HELLO)
        talk = Talk(served.client_for(way), way, functions=functions)
        system = {"system": [text("Help.") | CACHE]} if way in MESSAGES_WAYS else {}
        talk.history += [] if system else [{"role": "system", "content": "Help."}]
        first = await talk.ask("Stock?", **system)
        second = await talk.answer(first, "3", "4", **system)
        conversations.append([first, second, await talk.ask("Bye", **system)])
        assert conversations[-1][-1].hipfire["history"] == "appended"
    assert all(conversation == conversations[0] for conversation in conversations)
    assert "Help." in served.prompt() and "Counts." in served.prompt()


async def test_replies_and_events_are_valid_for_the_sdk_and_come_in_order():
    sample = thought("look it up", f"Checking now.\n\n{STOCK}\n{STOCK}")
    served = Served(sample, sample)
    create = served.anthropic.messages.create
    whole = Message.model_validate((await create(**body(tools=TOOLS))).to_dict())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert whole.stop_reason == "tool_use"
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [
        adapter.validate_python(e.to_dict()) async for e in await create(**body(tools=TOOLS), stream=True)
    ]
    kinds = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]
    steps = zip(kinds, (getattr(event, "index", None) for event in events), strict=True)
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], *[["input_json_delta"]] * 2]
    blocks = [
        (name, index)
        for index, names in enumerate(deltas)
        for name in ("content_block_start", *names, "content_block_stop")
    ]
    ending = [("message_delta", None), ("message_stop", None)]
    assert [step for step, _ in groupby(steps)] == [("message_start", None), *blocks, *ending]


@each_way
async def test_a_reply_says_why_it_stopped(way):
    served = Served(context=64)
    for sample, fields, expected in [
        (HELLO, {}, ("end_turn", None, "Hello.")),
        (thought("hm", ""), {}, ("end_turn", None, "")),
        (
            thought("a, b", "one; two, three"),
            {"stop_sequences": [",", "; t"]},
            ("stop_sequence", "; t", "one"),
        ),
        (thought("a", "one END\n"), {"stop_sequences": ["\n", "END"]}, ("stop_sequence", "END", "one")),
        ("long " * 9, {"max_tokens": 3}, ("max_tokens", None, "")),
        ("long " * 99, {}, ("model_context_window_exceeded", None, "")),
    ]:
        served.sampler.say(sample)
        reply = await create(served, way, **fields)
        assert (reply.stop_reason, reply.stop_sequence, reply.content[-1].text.strip()) == expected


@each_way
async def test_omitted_reasoning_comes_back_through_its_signature(way):
    served = Served(thought("secret plan", "Hello."), HELLO)
    first = await create(served, way, thinking={"type": "adaptive", "display": "omitted"})
    assert first.content[0].thinking == ""
    messages = [*body()["messages"], {"role": "assistant", "content": first.content}, *body()["messages"]]
    assert (await create(served, way, messages=messages)).hipfire["history"] == "appended"
    assert "secret plan" in served.prompt()


async def test_thinking_is_switched_either_way():
    served = Served("Hello.")
    reply = await create(served, thinking={"type": "disabled"})
    assert [block.type for block in reply.content] == ["text"] and served.prompt().endswith("</think>\n\n")
    served = Served(HELLO, family="qwen3.5-nothink")
    assert (await create(served, thinking={"type": "adaptive"})).content[0].thinking == "hm"


async def test_tool_choice_and_an_output_format_are_enforced():
    served = Served()
    schema = {"format": {"type": "json_schema", "schema": FUNCTIONS[0]["parameters"]}}
    for fields, allowed, forbidden in [
        ({"tools": TOOLS, "tool_choice": {"type": "any"}}, STOCK, "Hello."),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "wipe"}}, xml_call("wipe", sku="a"), STOCK),
        ({"tools": TOOLS, "tool_choice": {"type": "none"}}, "Hello.", STOCK),
        ({"output_config": schema}, '{"sku": "a"}', "Hello."),
    ]:
        served.sampler.say(thought("hm", allowed), thought("hm", forbidden))
        await create(served, **fields)
        with pytest.raises(anthropic.InternalServerError, match="the grammar forbids"):
            await create(served, **fields)


async def test_counting_gives_the_prompts_length_and_claims_nothing():
    served = Served([*Served().sampler.spell("spelled oddly"), thought("", STOCK)], HELLO, context=1024)
    talk = Talk(served.anthropic, "messages", None, FUNCTIONS)
    first = await talk.ask("Stock?")
    result = {"type": "tool_result", "tool_use_id": first.call_ids[0], "content": "3"}
    count = served.anthropic.messages.count_tokens
    counted = await count(
        model="m", tools=TOOLS, messages=[*talk.history, {"role": "user", "content": [result]}]
    )
    unanswered = await count(model="m", tools=TOOLS, messages=talk.history)
    assert len(first.prompt_ids + first.ids) < unanswered.input_tokens < counted.input_tokens
    assert counted.input_tokens == len((await talk.answer(first, "3")).prompt_ids)
    assert (await count(model="m", messages=body("9" * 1500)["messages"])).input_tokens > 1024
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await count(model="m", messages=body("9" * 100_000)["messages"])


@each_way
async def test_what_coding_agents_send_is_served_and_what_is_left_out_is_named(way):
    served = Served(thought("hm", STOCK), HELLO, HELLO)
    deferred = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}
    messages = [
        {"role": "user", "content": [text("Mind this.\n"), text("Stock?") | CACHE]},
        {"role": "system", "content": [text("It is Monday.")], "output_config": {"effort": "high"}},
    ]

    async def ask():
        fields = body(
            messages=messages,
            system=[text(f"x-anthropic-billing-header: cch={len(messages)};"), text("Help.") | CACHE],
            tools=[TOOLS[0] | CACHE, deferred, {"type": "web_search_20250305", "name": "web_search"}],
            metadata={"user_id": "u"},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            betas=["claude-code-20250219"],
        )
        if way == "messages":
            return await served.anthropic.beta.messages.create(**fields)
        async with served.anthropic.beta.messages.stream(**fields) as stream:
            return await stream.get_final_message()

    first = await ask()
    assert all(words in served.prompt() for words in ("Help.", "Mind this.\nStock?", "It is Monday."))
    assert not any(words in served.prompt() for words in ("billing", "later", "web_search"))
    failure = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "No.", "is_error": True}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [failure]}]
    hipfire = (await ask()).hipfire
    assert (hipfire["history"], hipfire["dropped_tools"]) == ("appended", ["web_search_20250305"])
    assert hipfire["ignored_fields"] == ["is_error", "output_config.effort"]
    metrics = await served.anthropic.get("/metrics", cast_to=str)
    assert "hipfire_turns_dropped_tools 2" in metrics
    assert 'hipfire_messages_ignored_by_reason{reason="output_config.effort"} 2' in metrics

    loaded = [{"type": "tool_reference", "tool_name": "later"}]
    messages[-1] = {"role": "user", "content": [failure | {"content": loaded}, text("Go on.")]}
    await ask()
    assert '"name": "later"' in served.prompt()


async def test_what_cannot_be_honoured_is_refused_by_name():
    served = Served()
    image = {"type": "image", "source": {"type": "url", "url": "a.png"}}
    for fields, param in [
        ({"content": [image]}, "messages[0].content.type"),
        ({"content": 7}, "messages[0].content"),
        ({"max_tokens": None}, "max_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"container": "c"}, "container"),
        ({"n": 2}, "n"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.type"),
    ]:
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await served.anthropic.post("/v1/messages", body=body(**fields), cast_to=object)
        assert (refusal.value.type, refusal.value.details.param) == ("invalid_request_error", param)


@each_way
async def test_errors_have_anthropics_types_and_a_dead_sampler_is_not_retried(way):
    served = Served(OverloadedError("full"), SamplerDeadError("gone"))
    with pytest.raises(anthropic.RateLimitError) as refusal:
        await create(served, way)
    assert refusal.value.type == "rate_limit_error"
    served.anthropic = served.anthropic.with_options(max_retries=2)
    with pytest.raises(anthropic.APIStatusError) as failure:
        await create(served, way)
    assert (failure.value.type, failure.value.error_code) == ("api_error", "sampler_dead")
    with pytest.raises(anthropic.NotFoundError) as missing:
        await served.anthropic.messages.batches.list()
    assert missing.value.type == "not_found_error"


async def test_a_port_takes_either_key_header_and_a_base_url_with_or_without_v1():
    served = Served(*[HELLO] * 4, api_keys=["k"])
    async with Listener(served.app) as on, anthropic.DefaultAsyncHttpxClient(trust_env=False) as http:

        def ask(url, **key):
            return anthropic.AsyncAnthropic(base_url=url, http_client=http, **key).messages.create(**body())

        await ask(on.url, api_key="k")
        await ask(f"{on.url}/v1", auth_token="k")
        for url in (session_url(on.url, "v1"), session_url(on.url, "v1").removesuffix("/v1")):
            assert (await ask(url, api_key="k")).hipfire["session"] == "v1"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            await ask(on.url, api_key="other")
        assert refusal.value.type == "authentication_error"


async def test_a_silent_stream_sends_pings():
    pause = Pause()
    served = Served(["hm", pause, HELLO], heartbeat=0.01)
    async with served.anthropic.messages.with_streaming_response.create(**body(), stream=True) as reply:
        async with asyncio.timeout(30):
            async for line in reply.iter_lines():
                if line == "event: ping":
                    pause.resume.set()
    assert pause.resume.is_set()


@each_way
async def test_a_last_assistant_message_is_continued(way):
    served = Served(" yes.", HELLO)
    ask = {"role": "user", "content": "Hi"}
    first = await create(served, way, messages=[ask, {"role": "assistant", "content": "Sure,"}])
    assert served.prompt().endswith("</think>\n\nSure,") and first.content[0].text == " yes."
    second = await create(served, messages=[ask, {"role": "assistant", "content": "Sure, yes."}, ask])
    assert second.hipfire["history"] == "appended"


async def test_budget_tokens_limits_the_reasoning():
    served = Served(HELLO)
    await create(served, thinking={"type": "enabled", "budget_tokens": 8})
    too_long = served.tokenizer.encode(thought("hm " * 9, "Hello."))
    assert not served.sampler.allows(served.sampler.requests[0].params.grammar, too_long)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdks_tool_runner_goes_on_without_a_thread(stream):
    @anthropic.beta_async_tool
    async def stock(sku: str) -> str:
        """Counts."""
        return f"3 of {sku}"

    served = Served(thought("look", STOCK), HELLO)
    reply = await served.anthropic.beta.messages.tool_runner(
        **body(tools=[stock], stream=stream)
    ).until_done()
    assert (reply.stop_reason, reply.hipfire["history"]) == ("end_turn", "appended")
    assert "3 of K2" in served.prompt()
