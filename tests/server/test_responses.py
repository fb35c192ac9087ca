"""The Responses API, through the openai SDK."""

import asyncio
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from art_hipfire.server import use_session
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols import responses
from hipfire_adapters.sampling import SamplerDeadError, SamplerError
from hipfire_adapters.settings import Settings
from tests.support.scripted import Pause, xml_call
from tests.support.serving import FUNCTIONS, TOOLS, WAYS, Served, Talk, thought, until

HELLO = thought("hm", "Hello.")
CALL = thought("look", xml_call("stock", sku="K2"))
BUSY = thought("look twice", f"One moment.\n\n{xml_call('stock', sku='K2')}\n{xml_call('stock', sku='é🙂')}")
EVENT = TypeAdapter(ResponseStreamEvent)


def results(response, *outputs):
    calls = [item for item in response.output if item.type == "function_call"]
    pairs = zip(calls, outputs, strict=True)
    return [{"type": "function_call_output", "call_id": call.call_id, "output": out} for call, out in pairs]


def appended(earlier, later):
    before = earlier.prompt_token_ids + earlier.token_ids
    return later.prompt_token_ids[: len(before)] == before and later.hipfire["history"] == "appended"


@pytest.mark.parametrize("way", ["responses", "responses-stream"])
@pytest.mark.parametrize("functions", [None, [], FUNCTIONS], ids=["omitted", "empty", "two"])
async def test_omitted_empty_and_given_tools_succeed_and_are_observed(way, functions):
    served = Served(HELLO)
    said = await Talk(served.client, way, functions=functions).ask("Hi")
    (seen,) = await served.observations("s")
    assert said.text == seen["message"]["content"] == "Hello."
    assert (seen["prompt_ids"], seen["ids"]) == (said.prompt_ids, said.ids)
    assert ("<tools>" in served.prompt()) == bool(functions)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("tools", [{}, {"tools": None}, {"tools": []}], ids=["omitted", "null", "empty"])
async def test_without_tools_only_required_or_a_name_is_refused(way, tools):
    served = Served(HELLO, HELLO, HELLO)
    if way == "responses-stream" and tools == {"tools": None}:
        tools = {"extra_body": tools}  # the SDK's helper iterates over whatever it is given
    for choice in ({}, {"tool_choice": "auto"}, {"tool_choice": "none"}):
        assert (await Talk(served.client, way).ask("Hi", **tools, **choice)).text == "Hello."
    for choice in ("required", {"type": "function", "name": "stock"}):
        with pytest.raises(openai.BadRequestError) as refusal:
            await Talk(served.client, way).ask("Hi", **tools, tool_choice=choice)
        assert refusal.value.param == "tool_choice"


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    ("choice", "allowed"),
    [("required", "call"), ({"type": "function", "name": "stock"}, "call"), ("none", "text")],
)
async def test_tool_choice_is_enforced_while_decoding(choice, allowed, thinking):
    actions = {"call": xml_call("stock", sku="K2"), "text": "Hello."}
    samples = {kind: thought("hm", action) if thinking else action for kind, action in actions.items()}
    served = Served(samples[allowed])
    await served.respond(tools=TOOLS, tool_choice=choice, reasoning=None if thinking else {"effort": "none"})
    grammar = served.sampler.requests[0].params.grammar
    for kind, sample in samples.items():
        assert served.sampler.allows(grammar, served.tokenizer.encode(sample)) == (kind == allowed)
    assert "<tools>" in served.prompt()


async def test_the_event_stream_is_complete_and_its_ids_are_stable():
    served = Served(BUSY, HELLO)
    async with served.client.responses.stream(model="m", input="Hi", tools=TOOLS) as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()
    kinds = [event.type.removeprefix("response.") for event in events]
    once = [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]

    def text(kind):
        return ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]

    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = [text("reasoning_text"), text("output_text"), call, call]
    inner = [kind for item in items for kind in ("output_item.added", *item, "output_item.done")]
    assert once == ["created", "in_progress", *inner, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    said = ["look twice", "One moment.", '{"sku": "K2"}', '{"sku": "é🙂"}']
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert {getattr(event, "item_id", None) or event.item.id for event in own} == {item.id}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == whole
        assert whole == said[index] or json.loads(whole) == json.loads(said[index])
    streamed = [e.item.call_id for e in events if e.type.endswith("item.added") and e.output_index > 1]
    stored = await served.client.responses.retrieve(final.id)
    assert streamed == [item.call_id for item in final.output[2:]] == [i.call_id for i in stored.output[2:]]
    assert appended(
        final, await served.respond(results(final, "1", "2"), tools=TOOLS, previous_response_id=final.id)
    )


@pytest.mark.parametrize("limit", [None, 1, 8, 30])
async def test_events_and_replies_have_the_sdks_strict_shapes_and_agree(limit):
    fields = {"tools": TOOLS, "max_output_tokens": limit, "top_logprobs": 1, "metadata": {"a": "b"}}
    events, whole = await Served(BUSY).events(**fields), await Served(BUSY).respond(**fields)
    for event in events:
        EVENT.validate_python(event.to_dict())
    Response.model_validate(whole.to_dict())
    clocks = {"created_at", "completed_at"}
    assert events[-1].response.model_dump(exclude=clocks) == whole.model_dump(exclude=clocks)
    assert (
        whole.metadata == {"a": "b"} and whole.tools[0].name == "stock" and whole.max_output_tokens == limit
    )


async def test_a_cut_inside_reasoning_is_incomplete_and_counted():
    served = Served(HELLO, "think " * 40)
    first = await served.respond()
    last = (await served.events("More", previous_response_id=first.id, max_output_tokens=16))[-1]
    response, usage = last.response, last.response.usage
    assert (last.type, response.status) == ("response.incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [(item.type, item.status) for item in response.output] == [("reasoning", "incomplete")]
    assert (
        usage.output_tokens == usage.output_tokens_details.reasoning_tokens == len(response.token_ids) == 16
    )
    assert usage.input_tokens == len(response.prompt_token_ids) == usage.total_tokens - 16
    assert usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


async def test_a_cut_call_is_text_and_an_empty_turn_still_has_a_message():
    served = Served(CALL, thought("hm", ""))
    cut = await served.respond(tools=TOOLS, max_output_tokens=len(served.tokenizer.encode(CALL)) - 2)
    assert [(i.type, i.status) for i in cut.output] == [("reasoning", "completed"), ("message", "incomplete")]
    assert cut.output_text.startswith("<tool_call>")
    empty = await served.respond()
    assert [item.type for item in empty.output] == ["reasoning", "message"] and empty.output_text == ""


async def test_instructions_and_developer_messages_are_merged_and_a_late_one_stays_in_place():
    served = Served(HELLO, HELLO, HELLO)
    opening = [{"role": "developer", "content": "Use metres"}, {"role": "user", "content": "Height?"}]
    first = await served.respond(opening, instructions="Be brief")
    assert served.prompt().startswith("<|im_start|>system\nBe brief\n\nUse metres<|im_end|>")
    late = [{"role": "system", "content": [{"type": "input_text", "text": "Now feet"}]}, opening[1]]
    assert appended(first, await served.respond(late, instructions="Be brief", previous_response_id=first.id))
    assert "Now feet" in served.prompt()
    await served.respond("Width?", previous_response_id=first.id)
    assert "Be brief" not in served.prompt() and "Use metres" in served.prompt()


def _references(items):
    return [{"type": "item_reference", "id": item["id"]} for item in items]


ECHOES = {
    "whole": lambda items: items,
    "without reasoning": lambda items: items[1:],
    "reasoning by id alone": lambda items: [
        items[0] | {"content": None, "encrypted_content": None},
        *items[1:],
    ],
    "sealed reasoning": lambda items: [items[0] | {"content": None}, *items[1:]],
    "text last": lambda items: [items[0], *items[2:], items[1]],
    "references": _references,
    "bare references": lambda items: [{"id": item["id"]} for item in items],
}


@pytest.mark.parametrize("echo", ECHOES)
async def test_every_kind_of_echo_gives_the_sampled_tokens(echo):
    served, question = Served(BUSY, HELLO), {"role": "user", "content": "Hi"}
    first = await served.respond([question], tools=TOOLS, include=["reasoning.encrypted_content"])
    items = ECHOES[echo]([item.to_dict() for item in first.output])
    second = await served.respond([question, *items, *reversed(results(first, "one", "two"))], tools=TOOLS)
    assert appended(first, second)
    assert served.prompt().rindex("one") < served.prompt().rindex("two")


async def test_sealed_reasoning_carries_to_a_server_that_never_saw_it():
    first = await Served(thought("a secret plan", "Hello.")).respond(include=["reasoning.encrypted_content"])
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": first.output[0].encrypted_content}
    other, user = Served(HELLO), {"role": "user", "content": "Hi"}
    await other.respond([user, sealed, first.output[1].to_dict(), user])
    assert "a secret plan" in other.prompt()


async def test_two_assistant_messages_in_a_row_are_two_turns():
    served = Served(HELLO)
    said = [{"role": role, "content": "x"} for role in ("user", "assistant", "assistant", "user")]
    await served.respond(said)
    assert served.prompt().count("<|im_start|>assistant") == 3


async def test_a_chain_stays_in_one_session_and_a_second_child_forks():
    served = Served(CALL, HELLO, HELLO, HELLO)
    first = await served.respond(tools=TOOLS)
    children = [
        await served.respond(results(first, out), tools=TOOLS, previous_response_id=first.id) for out in "12"
    ]
    last = await served.respond("Thanks", tools=TOOLS, previous_response_id=children[0].id)
    assert appended(first, children[0]) and appended(first, children[1]) and appended(children[0], last)
    assert last.previous_response_id == children[0].id
    assert len(await served.observations(first.hipfire["session"])) == 4


async def test_a_missing_result_is_refused_and_the_corrected_request_works():
    served = Served(BUSY, HELLO)
    first = await served.respond(tools=TOOLS)
    fields, answers = {"tools": TOOLS, "previous_response_id": first.id}, results(first, "1", "2")
    with pytest.raises(openai.BadRequestError) as refusal:
        await served.events(answers[:1], **fields)
    assert refusal.value.code == "missing_tool_result"
    assert appended(first, await served.respond(answers, **fields))


async def test_reasoning_context_drops_earlier_reasoning():
    served = Served(thought("a plan", "Hello."), HELLO)
    first = await served.respond()
    await served.respond(previous_response_id=first.id, reasoning={"context": "current_turn"})
    assert "a plan" not in served.prompt()


async def test_text_format_is_enforced_by_a_grammar():
    class Colour(BaseModel):
        name: str

    served = Served(thought("hm", '{"name": "teal"}'), thought("hm", '{"any": 1}'))
    parsed = await served.client.responses.parse(model="m", input="Colour?", text_format=Colour)
    assert parsed.output_parsed == Colour(name="teal")
    await served.respond(text={"format": {"type": "json_object"}})
    schema, free = (request.params.grammar for request in served.sampler.requests)
    assert not served.sampler.allows(schema, served.tokenizer.encode(thought("hm", '{"name": 1}')))
    assert not served.sampler.allows(free, served.tokenizer.encode(HELLO))


async def test_sampling_fields_reach_the_sampler_and_logprobs_come_back():
    served = Served(HELLO, HELLO)
    extras = {"top_k": 5, "logit_bias": {"7": -1}, "stop": "lo.", "presence_penalty": 0.5}
    events = await served.events(temperature=0.5, top_p=0.9, top_logprobs=2, extra_body=extras)
    params, response = served.sampler.requests[0].params, events[-1].response
    assert (params.temperature, params.top_p, params.top_k, params.logit_bias) == (0.5, 0.9, 5, ((7, -1),))
    assert params.presence_penalty == 0.5 and response.output_text == "Hel"
    entries = response.output[-1].content[0].logprobs
    assert [entry.logprob for entry in entries] == [-(1 + id % 7) / 8 for id in response.token_ids]
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    live = [
        entry.token
        for event in events
        if event.type.endswith("output_text.delta")
        for entry in event.logprobs
    ]
    assert live and live == [entry.token for entry in entries[: len(live)]]
    plain = await served.respond(extra_body={"return_token_ids": False})
    assert not {"token_ids", "prompt_token_ids", "hipfire"} & plain.to_dict().keys()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"conversation": "c"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"max_tool_calls": 0}, "max_tool_calls"),
        ({"n": 2}, "n"),
        ({"truncation": "auto"}, "truncation"),
        ({"service_tier": "fast"}, "service_tier"),
        ({"include": ["message.input_image.image_url"]}, "include"),
        ({"include": [{}]}, "include"),
        ({"reasoning": {"summary": "long"}}, "reasoning.summary"),
        ({"reasoning": {"budget": 1}}, "reasoning.budget"),
        ({"reasoning": {"effort": "utmost"}}, "chat_template_kwargs"),
        ({"text": {"verbosity": "none"}}, "text.verbosity"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp"}]}]}, "tools[0].tools.type"),
        ({"tools": [{"type": "custom", "name": "stock"}, *TOOLS]}, "tools"),
        ({"input": [{"type": "additional_tools", "tools": TOOLS}]}, "input"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools[0].defer_loading"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content.type"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAAA"}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_x_0"}]}, "input"),
        ({"input": [3]}, "input[0]"),
        ({"input": 3}, "input"),
        ({"input": []}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"user": "x" * 20_000}, "metadata"),
        ({"previous_response_id": "resp_x"}, "previous_response_id"),
        ({"background": True}, "background"),
    ],
)
async def test_what_is_not_honoured_is_refused_by_name_before_the_stream_opens(fields, param):
    served = Served()
    with pytest.raises(openai.BadRequestError) as refusal:
        await served.respond(stream=True, extra_body=fields)
    assert refusal.value.param == param and not served.sampler.requests


async def test_get_gives_what_create_gave_unless_store_is_false():
    served = Served(HELLO, HELLO)
    kept, dropped = await served.respond(), await served.respond(store=False)
    assert await served.client.responses.retrieve(kept.id) == kept
    with pytest.raises(openai.NotFoundError):
        await served.client.responses.retrieve(dropped.id)
    with pytest.raises(openai.BadRequestError, match="already ended"):
        await served.client.responses.cancel(kept.id)
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        await served.client.responses.retrieve(kept.id, stream=True)


async def test_a_background_response_is_polled_to_its_end():
    pause = Pause()
    served = Served(["hm", pause, thought("", "Hello.")])
    begun = await served.respond(background=True)
    await pause.reached.wait()
    assert begun.status == (await served.client.responses.retrieve(begun.id)).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="in_progress"):
        await served.respond(previous_response_id=begun.id)
    pause.resume.set()
    async with asyncio.timeout(30):
        while (done := await served.client.responses.retrieve(begun.id)).status == "in_progress":
            await asyncio.sleep(0.005)
    assert (done.status, done.output_text) == ("completed", "Hello.")


@pytest.mark.parametrize("background", [False, True])
async def test_cancel_frees_the_slot_and_abandons_the_claim(background):
    pause = Pause()
    served = Served(CALL, ["hm", pause])
    first = await served.respond(tools=TOOLS)
    fields = {"input": results(first, "3"), "tools": TOOLS, "previous_response_id": first.id}
    running = await served.respond(**fields, background=background, stream=not background)
    id = running.id if background else (await anext(running)).response.id
    await pause.reached.wait()
    for _ in range(2):
        assert (await served.client.responses.cancel(id)).status == "cancelled"
    if not background:
        last = [event async for event in running][-1]
        assert (last.type, last.response.status) == ("response.incomplete", "cancelled")
    await until(lambda: not served.pipeline.stats()["running_turns"])
    stored = await served.client.responses.retrieve(id)
    assert stored.status == "cancelled" and stored.usage.output_tokens and not served.sampler.running
    with pytest.raises(openai.BadRequestError) as refusal:
        await served.respond(**fields)
    assert refusal.value.code == "stale_tool_call"


async def test_a_session_abort_cancels_a_whole_response():
    pause = Pause()
    served = Served([pause])
    with use_session("s"):
        waiting = asyncio.create_task(served.respond())
    await pause.reached.wait()
    assert (await served.client.post("/sessions/s/abort", cast_to=object))["aborted"] == 1
    assert (await waiting).status == "cancelled"


async def test_a_stream_that_is_closed_is_stored_as_cancelled():
    served = Served(["hm", Pause()])
    async with await served.respond(stream=True) as stream:
        id = (await anext(stream)).response.id
    assert (await served.client.responses.retrieve(id)).status == "cancelled" and not served.sampler.running


async def test_a_failure_is_raised_and_stored():
    served = Served(["hm", SamplerDeadError("gone")], ["hm", SamplerError("NaN")])
    stream = await served.respond(stream=True)
    id = (await anext(stream)).response.id
    with pytest.raises(openai.APIError, match="gone") as failure:
        [event async for event in stream]
    stored = await served.client.responses.retrieve(id)
    assert (failure.value.code, stored.status, stored.error.message) == ("sampler_dead", "failed", "gone")
    with pytest.raises(openai.InternalServerError, match="NaN"):
        await served.respond()


@pytest.mark.parametrize("bound", ["max_responses", "response_tokens"])
async def test_the_store_drops_the_least_recently_used(bound):
    size = (await Served(HELLO).respond()).usage.total_tokens
    settings = Settings(**{bound: 2 if bound == "max_responses" else 2 * size})
    service = responses.Responses(Served(*[HELLO] * 3, pipeline={"settings": settings}).pipeline)

    async def create():
        return (await service.complete(responses.parse({"model": "m", "input": "Hi"})))["id"]

    oldest, unused = await create(), await create()
    await service.get(oldest, "")
    await create()
    assert service.stats() == {"stored": 2, "stored_tokens": 2 * size, "evicted": 1}
    assert (await service.get(oldest, ""))["status"] == "completed"
    with pytest.raises(TurnError, match="evicted"):
        await service.get(unused, "")


async def test_what_is_kept_but_not_rendered_counts_towards_the_bound():
    service = responses.Responses(Served(HELLO).pipeline)
    dropped = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "x" * 80_000}]}
    user, said = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}
    body = {"model": "m", "input": [user, dropped, said, user], "reasoning": {"context": "current_turn"}}
    reply = await service.complete(responses.parse(body))
    assert reply["usage"]["total_tokens"] < 100 and service.stats()["stored_tokens"] > 10_000


async def test_so_does_a_part_of_a_schema_that_the_template_leaves_out():
    service = responses.Responses(Served("Hello.", family="smollm2").pipeline)
    tool = {"type": "function", "name": "f", "parameters": {"type": "object", "title": "x" * 80_000}}
    reply = await service.complete(responses.parse({"model": "m", "input": "Hi", "tools": [tool]}))
    assert reply["usage"]["total_tokens"] < 500 and service.stats()["stored_tokens"] > 10_000


async def test_an_item_cannot_be_referred_to_twice():
    served = Served(HELLO)
    reference = {"type": "item_reference", "id": (await served.respond()).output[1].id}
    with pytest.raises(openai.BadRequestError, match="twice"):
        await served.respond([{"role": "user", "content": "Hi"}, reference, reference])
