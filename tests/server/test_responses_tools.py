"""What Codex sends beyond plain functions, and the fields that Open Responses requires."""

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from hipfire_adapters.protocols import responses
from hipfire_adapters.sampling import Capabilities, SamplerError
from tests.server.test_responses import HELLO, appended
from tests.support.scripted import json_call, llama_call, xml_call
from tests.support.serving import CHAT_TOOLS, TOOLS, Served, thought

ASK = {"role": "user", "content": "Hi"}
PATCH = '*** Begin Patch\n+say "é"\n*** End Patch\n'
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edits files.", "format": LARK}
SHOP = {"type": "namespace", "name": "shop", "description": "The shop's tools.", "tools": [*TOOLS, CUSTOM]}
EVENT = TypeAdapter(ResponseStreamEvent)


def output_of(call):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "name": call.name, "output": "ok"}


@pytest.mark.parametrize(("family", "write"), [("qwen3.5", xml_call), ("qwen2.5", json_call)])
@pytest.mark.parametrize("history", ["echo", "references", "previous"])
async def test_namespaced_and_custom_calls_come_back_as_sampled(family, write, history):
    calls = [write("shop.stock", sku="K2"), write("stock", sku="K3"), write("shop.patch", input=PATCH)]
    samples = ["\n".join(calls), "Hello."]
    served = Served(*(thought("hm", s) if family == "qwen3.5" else s for s in samples), family=family)
    tools = [SHOP, TOOLS[0]]
    events = await served.events([ASK], tools=tools)
    for event in events:
        EVENT.validate_python(event.to_dict())
    first = events[-1].response
    made = first.output[-3:]
    assert [(item.type, item.namespace, item.name) for item in made] == [
        ("function_call", "shop", "stock"),
        ("function_call", None, "stock"),
        ("custom_tool_call", "shop", "patch"),
    ]
    assert [e.delta for e in events if e.type.endswith("call_input.delta")] == [made[2].input] == [PATCH]
    assert served.prompt().count("The shop's tools.") == 1 and "start: /" in served.prompt()
    earlier = {
        "echo": [ASK, *(item.to_dict() for item in first.output)],
        "references": [ASK, *({"id": item.id} for item in first.output)],
        "previous": [],
    }[history]
    previous = None if earlier else first.id
    second = await served.respond(
        [*earlier, *map(output_of, made)], tools=tools, previous_response_id=previous
    )
    assert appended(first, second)


@pytest.mark.parametrize(("family", "write"), [("qwen2.5", json_call), ("llama3.2", llama_call)])
@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_allowed_tools_limit_the_calls_and_leave_the_prompt(family, write, mode):
    stock = write("stock", sku="K2")
    served = Served(stock, stock, stock, family=family)
    await served.respond(tools=TOOLS)
    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "stock"}]}
    hosted = choice | {"tools": [*choice["tools"], {"type": "web_search"}]}
    assert (await served.respond(tools=TOOLS, tool_choice=hosted)).tool_choice.to_dict() == choice
    subset = {"mode": mode, "tools": [{"type": "function", "function": {"name": "stock"}}]}
    await served.client.chat.completions.create(
        model="m",
        messages=[ASK],
        tools=CHAT_TOOLS,
        tool_choice={"type": "allowed_tools", "allowed_tools": subset},
    )
    free, limited, on_chat = served.sampler.requests
    assert free.prompt == limited.prompt and limited.params.grammar == on_chat.params.grammar
    for sample, allowed in [(write("wipe", sku="K2"), False), ("Hello.", mode == "auto")]:
        ids = served.tokenizer.encode(sample, add_special_tokens=False)
        assert served.sampler.allows(limited.params.grammar, ids) == allowed


async def test_a_tool_in_a_namespace_can_be_chosen():
    served = Served(thought("hm", xml_call("shop.wipe", sku="K2")))
    choice = {"type": "function", "namespace": "shop", "name": "wipe"}
    response = await served.respond(tools=[SHOP, TOOLS[1]], tool_choice=choice)
    assert response.tool_choice.to_dict() == choice and response.output[-1].namespace == "shop"


async def test_a_custom_tool_can_be_chosen_and_its_regex_is_enforced():
    tool = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": "a+|b"}}
    served = Served(thought("hm", xml_call("patch", input="aa")))
    reply = await served.respond(tools=[tool, *TOOLS], tool_choice={"type": "custom", "name": "patch"})
    assert (reply.output[-1].input, reply.tool_choice.type) == ("aa", "custom")
    assert "ignored" not in reply.hipfire
    for call in (xml_call("patch", input="ab"), xml_call("patch", text="aa"), xml_call("stock", sku="K2")):
        ids = served.tokenizer.encode(thought("hm", call))
        assert not served.sampler.allows(served.sampler.requests[0].params.grammar, ids)


async def test_without_grammars_a_custom_tool_gets_wrong_arguments_as_their_json():
    served = Served(thought("hm", xml_call("patch", text="a")))
    served.sampler.capabilities = Capabilities(4096, grammar=False)
    assert (await served.respond(tools=[CUSTOM])).output[-1].input == '{"text": "a"}'


async def test_a_hosted_tool_is_left_out_and_the_reply_and_a_counter_say_so():
    served = Served(HELLO, HELLO)
    await served.respond(tools=TOOLS)
    hosted = [
        {"type": "web_search", "external_web_access": False},
        {"type": "mcp", "authorization": "secret"},
    ]
    reply = await served.respond(tools=[*hosted, *TOOLS], extra_body={"return_token_ids": False})
    assert served.prompt(0) == served.prompt(1) and "secret" not in reply.to_json()
    assert reply.hipfire == {"dropped_tools": ["web_search", "mcp"]}
    assert served.pipeline.stats()["dropped_tools"] == 2


async def test_the_request_of_codexs_default_model_is_served_and_its_hints_are_reported(caplog):
    fields = {
        "store": False,
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "service_tier": "priority",
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    served = Served(thought("hm", xml_call("shop.patch", input=PATCH)), HELLO)
    items = [{"type": "additional_tools", "role": "developer", "tools": [SHOP]}, ASK]
    first = await served.respond(items, **fields)
    items += [*(item.to_dict() for item in first.output), output_of(first.output[-1])]
    assert appended(first, await served.respond(items, **fields))
    assert first.hipfire["ignored"] == ["service_tier", "text.verbosity", "tools.format", "reasoning.effort"]
    assert (first.service_tier, first.text.verbosity, first.reasoning.effort) == ("default", "medium", None)
    assert served.app.state.served.responses.stats()["ignored/reasoning.effort"] == 2
    assert caplog.text.count("reasoning.effort") == 1


async def test_another_agents_message_is_read_as_a_users():
    parts = [
        {"type": "input_text", "text": "Task: "},
        {"type": "encrypted_content", "encrypted_content": "Go"},
    ]
    served = Served(HELLO)
    await served.respond([{"type": "agent_message", "author": "/root", "content": parts}])
    assert "<|im_start|>user\nTask: Go<|im_end|>" in served.prompt()


REQUIRED = """id object created_at completed_at status incomplete_details model previous_response_id
    instructions output error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty
    frequency_penalty top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store
    background service_tier metadata safety_identifier prompt_cache_key"""


@pytest.mark.parametrize(
    ("sample", "limit", "status"),
    [(HELLO, None, "completed"), (HELLO, 1, "incomplete"), (["hm", SamplerError("broken")], None, "failed")],
)
async def test_every_response_in_a_stream_has_the_fields_that_open_responses_requires(sample, limit, status):
    served = Served(sample)
    body = {"model": "m", "input": "Hi", "stream": True, "max_output_tokens": limit, "max_tool_calls": 3}
    stream = served.app.state.served.responses.stream(responses.parse(body | {"presence_penalty": 0.5}))
    bodies = [event["response"] async for event in stream if "response" in event]
    assert [body["status"] for body in bodies] == ["in_progress", "in_progress", status]
    for body in bodies:
        assert set(REQUIRED.split()) <= body.keys()
        assert body["reasoning"] == {"effort": None, "summary": None}
        assert (body["presence_penalty"], body["max_tool_calls"]) == (0.5, 3)
        assert (body["completed_at"] is None) == (body["status"] != "completed")


async def test_a_schema_format_is_repeated_with_all_of_its_fields():
    given = {"type": "json_schema", "schema": {"type": "object"}}
    reply = await Served(thought("hm", "{}")).respond(text={"format": given})
    assert reply.to_dict()["text"]["format"] == given | {
        "name": "response",
        "description": None,
        "strict": True,
    }
