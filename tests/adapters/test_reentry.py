import asyncio
import copy
from dataclasses import replace

import pytest

from hipfire_adapters.errors import TurnError
from hipfire_adapters.observe import ChatObserver
from hipfire_adapters.sampling import OverloadedError, SamplerError
from tests.support.dialogue import TOOLS, Dialogue, answered, extends, history, join, result, user
from tests.support.scripted import Pause

ASK = [
    {"role": "system", "content": "Help."},
    user("Hi."),
    {"role": "assistant", "content": "Hello."},
    user("Go."),
]
FORK = {"hipfire": {"fork": True}}


async def pending(d, messages=ASK, **body):
    """A turn with two calls, and the request that answers it."""
    first = await d.ask(messages, d.think() + d.call("stock", sku="K2") + "\n" + d.call("ping"), **body)
    return first, copy.deepcopy([*messages, *answered(first["message"], "red", "blue")])


async def refused(request):
    with pytest.raises(TurnError) as refusal:
        await request
    return refusal.value.status, refusal.value.code


async def paused(d, messages, **body):
    """A request that is part of the way through its sample."""
    pause = Pause()
    task = asyncio.create_task(d.ask(messages, [d.think() + "Half", pause, " done."], **body))
    await pause.reached.wait()
    return task, pause


STALE = (400, "stale_tool_call")


async def test_the_complete_set_in_any_order_is_warm_and_is_taken_once():
    d = Dialogue()
    first, messages = await pending(d)
    assert all(call["id"].startswith("call_hf_") for call in first["message"]["tool_calls"])
    shuffled = [*messages[:-2], messages[-1] | {"name": "ping"}, messages[-2]]
    reply = await d.send(shuffled, d.think() + "Done.")
    (second,) = reply["choices"]
    assert extends(second, first) and second["hipfire"]["session"] == first["hipfire"]["session"]
    assert d.prompt(second).index("red") < d.prompt(second).index("blue")
    computed = len(first["prompt_token_ids"]) + len(first["token_ids"]) - 1
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == computed
    assert await refused(d.ask(messages)) == STALE
    assert extends(await d.ask([*shuffled, second["message"], user("More.")]), second)


def edit_arguments(messages):
    messages[-3]["tool_calls"][0]["function"]["arguments"] = '{"sku": "K9"}'


@pytest.mark.parametrize(
    ("edit", "tools", "reason"),
    [
        (edit_arguments, TOOLS, "edited_turn"),
        (lambda messages: messages[0].update(content="You are the billing agent."), TOOLS, "edited_history"),
        (lambda messages: messages[1].update(content="Hey."), TOOLS, "edited_history"),
        (lambda messages: messages.__delitem__(slice(1, 3)), TOOLS, "edited_history"),
        (lambda messages: None, TOOLS[:1], "edited_history"),
    ],
    ids=["arguments", "system", "older", "trimmed", "tools"],
)
async def test_an_edited_reentry_is_rebuilt_and_consumes_the_turn(edit, tools, reason):
    d = Dialogue()
    _, messages = await pending(d)
    edit(messages)
    second = await d.ask(messages, tools=tools)
    assert history(second) == ("rebuilt", reason)
    expected = d.tokenizer.decode(d.stock_ids(messages, tools))
    assert d.prompt(second).replace("<think>\n\n</think>\n\n", "") == expected
    assert await refused(d.ask(messages, tools=tools)) == STALE


def renamed(m, other):
    m[-3]["tool_calls"][1]["function"]["name"] = "wipe"
    return m


@pytest.mark.parametrize(
    ("spoil", "body", "code"),
    [
        (lambda m, other: m[:-1], {}, "missing_tool_result"),
        (
            lambda m, other: [*m[:-3], m[-3] | {"tool_calls": m[-3]["tool_calls"][:1]}, m[-2]],
            {},
            "missing_tool_result",
        ),
        (lambda m, other: [*m, m[-1]], {}, "duplicate_tool_result"),
        (lambda m, other: [*m, result({"id": "call_mine"})], {}, "unexpected_tool_result"),
        (lambda m, other: [*m, result({"id": "call_hf_0"})], {}, "unexpected_tool_result"),
        (lambda m, other: [*m[:-2], result({"id": "call_mine"})], {}, "unexpected_tool_result"),
        (lambda m, other: [*m[:-1], m[-1] | {"name": "wipe"}], {}, "tool_name_mismatch"),
        (renamed, {}, "tool_name_mismatch"),
        (lambda m, other: [*m[:-1], other[-1]], {}, "mixed_tool_turns"),
        (lambda m, other: [*m[:-3], *m[-2:]], {}, "missing_tool_call"),
        (lambda m, other: m, {"session": "other"}, "session_mismatch"),
        (lambda m, other: m, {"tenant": "other"}, "stale_tool_call"),
        (lambda m, other: [*m[:-4], user("Stop."), *m[-3:]], {}, "conversation_mismatch"),
        (lambda m, other: m, {"temperature": -1}, "invalid_request"),
    ],
)
async def test_a_wrong_reentry_names_its_cause_and_keeps_the_turn(spoil, body, code):
    d = Dialogue()
    (first, messages), (_, other) = await pending(d), await pending(d)
    assert await refused(d.ask(spoil(copy.deepcopy(messages), other), **body)) == (400, code)
    assert extends(await d.ask(messages), first)
    assert d.pipeline.stats()[f"refused/{code}"] == 1


async def test_a_claimed_turn_is_stale():
    d = Dialogue()
    _, messages = await pending(d)
    task, pause = await paused(d, messages)
    assert await refused(d.ask(messages)) == STALE
    pause.resume.set()
    assert (await task)["message"]["content"] == "Half done."


@pytest.mark.parametrize("settings", [{"pending_seconds": 0}, {"max_pending": 1}], ids=str)
async def test_an_expired_turn_is_stale(settings):
    d = Dialogue(settings=settings)
    (_, messages), _ = await pending(d), await pending(d)
    assert await refused(d.ask(messages)) == STALE


async def test_ids_of_this_kind_that_were_never_issued_are_stale_unless_forked():
    _, messages = await pending(Dialogue())
    d = Dialogue()
    assert await refused(d.ask(messages)) == STALE
    assert history(await d.ask(messages, **FORK)) == ("rebuilt", "unknown_turn")


async def test_ids_of_another_kind_are_rendered_cold():
    d = Dialogue()
    call = {"id": "call_1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
    messages = [user("Go."), {"role": "assistant", "content": None, "tool_calls": [call]}, result(call)]
    for _ in range(2):
        assert (await d.ask(messages))["prompt_token_ids"] == d.stock_ids(messages)


async def test_a_new_user_turn_abandons_the_calls_and_a_side_request_does_not():
    d = Dialogue()
    (first, messages), (_, kept) = (
        await pending(d, session="s"),
        await pending(d, [user("Aside.")], session="s"),
    )
    assert extends(await d.ask([*ASK, first["message"], user("Never mind.")], session="s"), first)
    assert await refused(d.ask(messages, session="s")) == STALE
    await d.ask(kept, session="s")


async def test_a_fork_takes_nothing_and_works_after_the_turn_is_consumed():
    d = Dialogue()
    first, messages = await pending(d, session="s")
    for body in (FORK, {}, FORK, {"hipfire": {"fork": True, "session": "elsewhere"}}):
        assert extends(await d.ask(messages, **body), first)


async def test_a_second_child_of_one_parent_is_a_fork():
    d = Dialogue()
    first, messages = await pending(d)
    turn = replace(d.request(messages).turn, parent=first["hipfire"]["observation"])
    d.sampler.say(d.think() + "One.", d.think() + "Two.")
    replies = [await d.pipeline.complete(turn) for _ in range(2)]
    assert [reply.choices[0].history for reply in replies] == ["appended"] * 2
    assert replies[0].id != replies[1].id


async def test_each_choice_has_its_own_ids_and_its_own_pending_turn():
    d = Dialogue()
    choices = (await d.send(ASK, *[d.think() + d.call("ping")] * 3, n=3))["choices"]
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in choices}) == 3
    for choice in choices:
        assert extends(await d.ask([*ASK, *answered(choice["message"])]), choice)


async def test_a_retry_gets_the_reply_that_was_lost():
    d = Dialogue()
    _, messages = await pending(d)
    second = await d.ask(messages, d.think() + "Next.\n" + d.call("ping"))
    assert (await d.send(messages, retry=True))["choices"] == [second]
    assert join([chunk async for chunk in d.stream(messages, retry=True)]) == [second]
    assert len(d.sampler.requests) == len(d.pipeline.observations(second["hipfire"]["session"])) == 2
    assert await refused(d.ask([*messages[:-1], messages[-1] | {"content": "green"}], retry=True)) == STALE
    await d.ask([*messages, *answered(second["message"])])


@pytest.mark.parametrize("first_survives", [True, False])
async def test_a_retry_waits_for_an_attempt_that_is_still_running(first_survives):
    d = Dialogue()
    _, messages = await pending(d)
    task, pause = await paused(d, messages)
    retry = asyncio.create_task(d.ask(messages, d.think() + "Afresh.", retry=True))
    await asyncio.sleep(0)
    pause.resume.set() if first_survives else task.cancel()
    choice = await retry
    assert choice["message"]["content"] == ("Half done." if first_survives else "Afresh.")
    assert len(d.pipeline.observations(choice["hipfire"]["session"])) == 2
    assert d.sampler.requests[-1].params.seed == d.sampler.requests[1].params.seed


async def test_a_retry_without_a_session_never_gets_another_callers_reply():
    d = Dialogue()
    (first, _), (second, _) = await pending(d), await pending(d, retry=True)
    assert first["message"]["tool_calls"] != second["message"]["tool_calls"]


@pytest.mark.parametrize(
    ("error", "status"), [(OverloadedError("full"), 429), (SamplerError("NaN"), 500), (KeyError("bug"), 500)]
)
async def test_a_failure_releases_the_claim_and_leaves_no_record(error, status):
    d = Dialogue()
    first, messages = await pending(d)
    sibling = [d.think(), Pause(), "Never."]
    assert (await refused(d.send(messages, [d.think() + d.call("ping"), error], sibling, n=2)))[0] == status
    assert (d.sampler.running, d.pipeline.stats()["pending_turns"]) == (0, 1)
    assert len(d.pipeline.observations(first["hipfire"]["session"])) == 1
    assert extends(await d.ask(messages), first)


async def test_a_disconnect_at_any_event_frees_the_slot_and_commits_all_or_nothing():
    d, outcomes = Dialogue(), set()
    for read in range(1, 1000):
        first, messages = await pending(d)
        stream = d.stream(messages, d.think("Hm.") + d.call("ping"))
        chunks = [chunk for _ in range(read) if (chunk := await anext(stream, None))]
        await stream.aclose()
        assert (d.sampler.running, d.pipeline.stats()["running_turns"]) == (0, 0)
        committed = len(d.pipeline.observations(first["hipfire"]["session"])) == 2
        assert committed == ("tool_calls" in join(chunks)[0]["message"])
        if committed:
            assert await refused(d.ask(messages)) == STALE
        else:
            assert extends(await d.ask(messages), first)
        outcomes.add(committed)
        if len(chunks) < read:
            break
    assert outcomes == {False, True}


async def test_an_abort_ends_the_turn_and_abandons_what_it_claimed_and_staged():
    d, pause = Dialogue(), Pause()
    _, messages = await pending(d, session="s")
    task = asyncio.create_task(d.ask(messages, [d.think() + d.call("ping"), pause]))
    await pause.reached.wait()
    with pytest.raises(TurnError, match="no session"):
        d.pipeline.abort("s", tenant="other")
    assert d.pipeline.abort("s") == 1
    choice = await task
    assert choice["finish_reason"] == "aborted" and "tool_calls" not in choice["message"]
    assert d.observation(choice).certificate.reason == "unfinished"
    assert (d.sampler.running, d.pipeline.stats()["pending_turns"]) == (0, 0)
    assert await refused(d.ask(messages)) == STALE
    await d.ask([*messages, choice["message"], user("Again.")], session="s")


async def test_cancelling_one_turn_spares_the_rest_of_its_session():
    d = Dialogue()
    _, messages = await pending(d, session="s")
    stream = d.stream([user("Aside.")], [Pause()], session="s")
    turn_id = (await anext(stream))["id"].removeprefix("chatcmpl-")
    assert not d.pipeline.cancel(turn_id, tenant="other") and d.pipeline.cancel(turn_id)
    assert join([chunk async for chunk in stream])[0]["finish_reason"] == "aborted"
    assert not d.pipeline.cancel(turn_id)
    await d.ask(messages)


async def test_a_released_session_leaves_nothing_behind():
    d = Dialogue()
    d.pipeline.open_session("s", key="k")
    with pytest.raises(ValueError, match="already open"):
        d.pipeline.open_session("s")
    first, messages = await pending(d, session="s")
    task, _ = await paused(d, messages, session="s")
    assert [seen.id for seen in d.pipeline.release("s")] == [first["hipfire"]["observation"]]
    assert (await task)["finish_reason"] == "aborted"
    gauges = ("sessions", "pending_turns", "running_turns", "store_entries", "store_tokens")
    assert [d.pipeline.stats()[name] for name in gauges] == [0] * 5
    assert d.pipeline.release("s") == ()


async def test_only_sessions_that_were_not_opened_are_evicted():
    d = Dialogue(settings={"max_sessions": 2})
    d.pipeline.open_session("held")
    await d.ask(ASK, session="held")
    first, messages = await pending(d, session="old")
    for _ in range(3):
        await d.ask(ASK)
    assert len(d.pipeline.observations("held")) == 1
    with pytest.raises(TurnError, match="no session"):
        d.pipeline.observations("old")
    assert extends(await d.ask(messages), first)


async def test_entries_under_a_pending_turn_are_evicted_last():
    d = Dialogue(settings={"store_tokens": 1500})
    text = await d.ask([user("Hi.")], session="waiting")
    first, messages = await pending(d, [user("Hi."), text["message"], user("Go.")], session="waiting")
    lost = await d.ask([user("Hi.")], session="idle")
    for number in range(30):
        await d.ask([user(f"Filler {number}.")])
    assert d.pipeline.stats()["store_tokens"] <= 1500
    assert extends(second := await d.ask(messages), first) and history(second) == ("appended", None)
    assert history(await d.ask([user("Hi."), lost["message"], user("Go.")], session="idle")) == (
        "rebuilt",
        "evicted",
    )


async def rollouts(keys, prefix="", model="m"):
    d, found = Dialogue(), {}
    for key in keys:
        d.pipeline.open_session(prefix + key, key=key)
        choices = [(await pending(d, session=prefix + key, model=model))[0] for _ in range(2)]
        found[key] = [(d.observation(c).params.seed, c["message"]["tool_calls"][0]["id"]) for c in choices]
    return found


async def test_seeds_and_ids_follow_the_key_and_not_the_arrival_order():
    keys = [f"0/3/train/0/{member}" for member in range(8)]
    forwards = await rollouts(keys)
    assert forwards == await rollouts(keys[::-1], prefix="other-", model="renamed")
    assert len({value for turns in forwards.values() for turn in turns for value in turn}) == 8 * 2 * 2


async def test_without_a_key_identical_requests_differ_and_repeat_in_order():
    async def three():
        d = Dialogue()
        return [(await pending(d))[0] for _ in range(3)], [
            request.params.seed for request in d.sampler.requests
        ]

    choices, seeds = await three()
    assert (choices, seeds) == await three() and len(set(seeds)) == 3


async def test_two_live_sessions_with_one_key_share_seeds_but_no_ids():
    d = Dialogue()
    for name in "ab":
        d.pipeline.open_session(name, key="same")
    (one, first), (two, second) = await pending(d, session="a"), await pending(d, session="b")
    assert d.observation(one).params.seed == d.observation(two).params.seed
    assert extends(await d.ask(first, session="a"), one) and extends(await d.ask(second, session="b"), two)


async def test_the_retry_of_one_of_several_equal_requests_is_sampled_and_not_copied():
    d, pause = Dialogue(), Pause()
    doomed = asyncio.create_task(d.ask(ASK, [pause, SamplerError("NaN")], session="s"))
    await pause.reached.wait()
    await d.ask(ASK, d.think() + "Second.", session="s")
    pause.resume.set()
    await refused(doomed)
    retried = await d.ask(ASK, d.think() + "First.", session="s", retry=True)
    assert retried["message"]["content"] == "First."
    seeds = [request.params.seed for request in d.sampler.requests]
    assert seeds[0] == seeds[2] != seeds[1]


async def test_a_session_that_was_evicted_does_not_give_out_its_ids_again():
    d = Dialogue(settings={"max_sessions": 1})
    replies = [await d.send(ASK, "Hm", session=name) for name in "sts"]
    assert len({reply["id"] for reply in replies}) == 3


def test_a_turn_that_ends_after_its_session_leaves_nothing_pending():
    d = Dialogue()
    observer = ChatObserver(d.tokenizer, context=4096)
    turn = observer.begin(ASK, session="s", tools=TOOLS)
    observer.release("s")
    ids = d.tokenizer.encode(d.think() + d.call("ping") + "<|im_end|>")
    message, _ = turn.finish(ids, [0.0] * len(ids))
    with pytest.raises(TurnError, match="never issued"):
        observer.begin([*ASK, *answered(message)], tools=TOOLS)
