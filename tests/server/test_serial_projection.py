"""Two sampled calls and one visible, through the real SDKs on all three APIs, whole and streamed."""

from dataclasses import replace

import pytest

from art_hipfire.server import use_session
from hipfire_adapters.history.certificate_policy import POLICY, Policy, decide
from hipfire_adapters.history.prefix_store import PrefixStore
from tests.support.scripted import xml_call
from tests.support.serving import CHAT_TOOLS, FUNCTIONS, MESSAGES_WAYS, TOOLS, WAYS, Served, Talk, thought

VISIBLE, HIDDEN = xml_call("stock", sku="K2"), xml_call("wipe", sku="ZZTOP")
CERTIFIED = {"complete": True, "reasoning": True, "reason": None}
PROJECTED = {"complete": False, "reasoning": True, "reason": "serial_tool_projection"}
each_way = pytest.mark.parametrize("way", WAYS + MESSAGES_WAYS)


def script(served, action=f"{VISIBLE}\n{HIDDEN}"):
    """Reasoning in tokens that no encoder would give, so that only a splice can put them in a prompt."""
    reasoning = served.sampler.spell("check the stock")
    served.sampler.say([*reasoning, thought("", action)], thought("ok", "Done."))
    return reasoning


def holds(ids, run):
    return any(list(ids[at : at + len(run)]) == run for at in range(len(ids)))


@each_way
async def test_the_hidden_call_is_trained_but_never_shown(way):
    served = Served()
    reasoning = script(served)
    talk = Talk(served.client_for(way), way, functions=FUNCTIONS)
    first = await talk.ask("Stock?", parallel_tool_calls=False)
    assert first.calls == [("stock", {"sku": "K2"})]
    assert first.hipfire["certificate"] == PROJECTED
    assert served.tokenizer.decode(first.ids) == thought("check the stock", f"{VISIBLE}\n{HIDDEN}<|im_end|>")

    second = await talk.answer(first, "3", parallel_tool_calls=False)
    assert second.text == "Done."
    assert second.prompt_ids[: len(first.prompt_ids) + len(reasoning)] == first.prompt_ids + reasoning
    assert f"{VISIBLE}<|im_end|>" in served.prompt() and "ZZTOP" not in served.prompt()
    assert second.hipfire["history"] == "rebuilt"
    seen = (await served.observations("s"))[0]
    assert (seen["ids"], seen["hidden_calls"], seen["parallel_tool_calls"]) == (first.ids, 1, False)


@each_way
async def test_the_decision_changes_no_id_logprob_usage_or_reply(way):
    lenient = Policy("lenient", 1, lambda facts: decide(replace(facts, parallel_tool_calls=True)))
    results = []
    for policy in (POLICY, lenient):
        served = Served(pipeline={"policy": policy})
        script(served)
        said = await Talk(served.client_for(way), way, functions=FUNCTIONS).ask(
            "Stock?", parallel_tool_calls=False
        )
        (seen,) = await served.observations("s")
        assert seen["logprobs"] == [-(1 + id % 7) / 8 for id in said.ids] and said.usage[1] == len(said.ids)
        results.append((said, said.hipfire["certificate"]["complete"]))
    assert results[0][0] == results[1][0]
    assert [complete for _, complete in results] == [False, True]


async def test_every_way_leaves_the_same_record():
    records = []
    for way in WAYS + MESSAGES_WAYS:
        served = Served()
        script(served)
        talk = Talk(served.client_for(way), way, functions=FUNCTIONS)
        limit = {"max_output_tokens" if way.startswith("responses") else "max_tokens": 500}
        await talk.answer(await talk.ask("Stock?", parallel_tool_calls=False, **limit), "3", **limit)
        records.append(await served.observations("s"))
    assert len(records[0]) == 2 and all(record == records[0] for record in records)


@pytest.mark.parametrize("stream", [False, True])
async def test_previous_response_id_replays_only_the_visible_call(stream):
    served = Served()
    reasoning = script(served)
    fields = {"tools": TOOLS, "parallel_tool_calls": False}
    first = (await served.events(**fields))[-1].response if stream else await served.respond(**fields)
    (call,) = [item for item in first.output if item.type == "function_call"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    second = await served.respond([result], previous_response_id=first.id, **fields)
    assert holds(second.prompt_token_ids, reasoning)
    assert VISIBLE in served.prompt() and "ZZTOP" not in served.prompt()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_sibling_choice_that_hid_nothing_stays_append_only(stream):
    served = Served(thought("both", f"{VISIBLE}\n{HIDDEN}"))
    script(served, VISIBLE)
    fields = {"model": "m", "tools": CHAT_TOOLS, "parallel_tool_calls": False}
    messages, chat = [{"role": "user", "content": "Stock?"}], served.client.chat.completions
    with use_session("s"):
        if stream:
            chunks = [
                chunk async for chunk in await chat.create(messages=messages, n=2, stream=True, **fields)
            ]
            calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        else:
            reply = await chat.create(messages=messages, n=2, **fields)
            calls = [call for choice in reply.choices for call in choice.message.tool_calls]
        projected, sibling = await served.observations("s")
        assert (len(calls), projected["hidden_calls"], sibling["hidden_calls"]) == (2, 1, 0)
        echo = {"role": "assistant", "tool_calls": [calls[1].model_dump()]}
        result = {"role": "tool", "tool_call_id": calls[1].id, "content": "3"}
        second = await chat.create(messages=[*messages, echo, result], **fields)
    before = sibling["prompt_ids"] + sibling["ids"]
    assert second.prompt_token_ids[: len(before)] == before
    assert second.choices[0].hipfire["history"] == "appended"


@each_way
@pytest.mark.parametrize("setting", [{"parallel_tool_calls": True}, {"parallel_tool_calls": None}, {}])
async def test_true_null_and_omitted_stay_certified(way, setting):
    served = Served()
    script(served)
    talk = Talk(served.client_for(way), way, functions=FUNCTIONS)
    first = await talk.ask("Stock?", **setting)
    assert len(first.calls) == 2 and first.hipfire["certificate"] == CERTIFIED
    second = await talk.answer(first, "3", "gone", **setting)
    assert second.prompt_ids[: sum(first.usage[:2])] == first.prompt_ids + first.ids
    assert (await served.observations("s"))[0]["parallel_tool_calls"] is setting.get("parallel_tool_calls")


@each_way
async def test_a_turn_without_tools_stays_certified(way):
    said = await Talk(Served(thought("hm", "Hello.")).client_for(way), way).ask(
        "Hi", parallel_tool_calls=False
    )
    assert said.hipfire["certificate"] == CERTIFIED


@each_way
@pytest.mark.parametrize("version", [POLICY.version - 1, POLICY.version], ids=["older", "control"])
async def test_entries_of_an_older_policy_stay_stored_and_unused(way, version):
    store = PrefixStore(100_000)
    old = Served(pipeline={"store": store, "policy": replace(POLICY, version=version)})
    reasoning = script(old, "Hello.")
    talk = Talk(old.client_for(way), way)
    await talk.ask("Hi")
    assert len(store) == 1
    talk.client = Served(thought("ok", "Bye."), pipeline={"store": store}).client_for(way)
    second = await talk.ask("Bye")
    assert holds(second.prompt_ids, reasoning) == (version == POLICY.version)
    assert len(store) == 2
