"""A rollout's turn does not work through its old messages again, and that changes no prompt."""

import copy
import random
import sys

import openai
import pytest

import art_hipfire as art
from hipfire_adapters.history.splice import Splicer
from hipfire_adapters.protocols import chat
from tests.support.policy import Policy, say
from tests.support.scripted import xml_call
from tests.support.serving import CHAT_TOOLS, thought


def user(text):
    return {"role": "user", "content": text}


def answer(message, text):
    """What follows a reply: the result of its call, or the user's next words."""
    calls = message.tool_calls
    return {"role": "tool", "tool_call_id": calls[0].id, "content": text} if calls else user(text)


async def count_calls(coroutine):
    """The coroutine's result, and how many Python functions were called meanwhile."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        # The scripted sampler compares each prompt with earlier ones, token by token.
        calls += event == "call" and not frame.f_code.co_filename.endswith("scripted.py")

    sys.setprofile(count)
    try:
        return await coroutine, calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("action", ["Yes.", xml_call("stock", sku="a")], ids=["text", "call"])
async def test_an_old_turn_adds_little_work(action):
    async with Policy(respond=lambda request: thought("hm", action)) as policy:
        policy.sampler._served = type(policy.sampler._served)(maxlen=0)

        async def turn(number):
            create = policy.openai_client().chat.completions.create
            (choice,) = (await create(model="m", messages=trajectory.messages(), tools=CHAT_TOOLS)).choices
            trajectory.messages_and_choices += [choice, answer(choice.message, f"Result {number}.")]

        costs = {}
        with art.Trajectory(messages_and_choices=[user("Go.")]) as trajectory:
            for number in range(61):
                if number in (10, 60):
                    _, costs[number] = await count_calls(turn(number))
                else:
                    await turn(number)
    assert trajectory.sampled_turns()[-1].history == "appended"
    assert (costs[60] - costs[10]) / 50 < 14  # A turn has about 2,300 calls of its own.


async def test_a_longer_reply_adds_no_work():
    samples = [thought("hm " * words, "Yes. " * words) for words in (2, 2, 200)]
    async with Policy(respond=lambda request: samples.pop(0), chunk=10_000) as policy:
        policy.service.pipeline.codec.decode(range(len(policy.sampler.tokenizer)))
        _, short, long = [(await count_calls(say(policy.openai_client(), "Go.")))[1] for _ in range(3)]
    assert long < 1.02 * short


@pytest.mark.parametrize(
    ("way", "fields", "streams"),
    [
        ("chat", {}, False),
        ("responses", {}, False),
        ("chat", {"stop": "x"}, True),
        ("chat-stream", {}, True),
        ("responses-stream", {}, True),
    ],
)
async def test_the_sampler_streams_only_if_something_waits_for_tokens(way, fields, streams):
    async with Policy() as policy:
        await say(policy.openai_client(), "Go.", way, **fields)
    assert [request.stream for request in policy.sampler.requests] == [streams]


async def wander(seed):
    """The prompts and verdicts of a rollout that mostly goes on, and now and then edits, forks or fails."""
    rng = random.Random(seed)

    def respond(request):
        return thought(rng.choice(["hm", "so"]), rng.choice(["Yes.", "No.", xml_call("stock", sku="a")]))

    seen = []
    async with Policy(respond=respond) as policy:
        create = policy.openai_client().chat.completions.create
        messages = [user("Go.")]
        with art.Trajectory():
            for _ in range(25):
                fields = {"model": "m", "tools": CHAT_TOOLS, "extra_body": {"hipfire": {"fork": True}}}
                fields |= rng.choice([{}] * 12 + [{"n": 3}, {"max_tokens": 3}, {"tools": CHAT_TOOLS[:1]}])
                change = rng.randrange(20)
                if change == 0:
                    rng.choice(messages)["content"] = "Edited."
                elif change == 1:
                    del messages[max(1, len(messages) - 2) :]
                elif change == 2:
                    prefixes = policy.service.pipeline.sessions.prefixes
                    for key in list(prefixes._entries)[-2:-1]:
                        prefixes.remove(*key)
                elif change == 3:
                    with pytest.raises(openai.BadRequestError) as refusal:
                        await create(messages=[*messages, {"role": "user", "content": 7}], **fields)
                    assert refusal.value.param == f"messages[{len(messages)}].content"
                choice = rng.choice((await create(messages=copy.deepcopy(messages), **fields)).choices)
                seen.append((choice.prompt_token_ids, choice.hipfire))
                echo = choice.message.model_dump(exclude=rng.choice([None, {"reasoning_content"}]))
                messages += [echo, answer(choice.message, "Fine.")]
    return seen


@pytest.mark.parametrize("seed", range(3))
async def test_skipping_old_messages_changes_nothing(seed, monkeypatch):
    short_way = await wander(seed)
    monkeypatch.setattr(Splicer, "resume", lambda self, earlier: None)
    monkeypatch.setattr(chat.ConversationParser, "__call__", lambda self, *request: chat.parse(*request))
    assert await wander(seed) == short_way
