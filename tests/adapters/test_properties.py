"""Properties of any sample at all, however ill-formed, under the real templates."""

import asyncio
import itertools
import json
import re
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hipfire_adapters.history.certificate_policy import POLICY, Policy, decide
from tests.support.dialogue import (
    CHANNELLED,
    FAMILIES,
    LATER_QWENS,
    LLAMAS,
    NEXT_MESSAGE,
    QWENS,
    Dialogue,
    answered,
    extends,
    history,
    join,
    user,
    without,
)
from tests.support.scripted import gemma_call, harmony_call, llama_call

seeded = settings(max_examples=120, derandomize=True, database=None, deadline=None)
dialogue = cache(Dialogue)
sessions = map(str, itertools.count())

SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in CHANNELLED]
# These share Qwen3.5's parser and renderer.
RARE = [pytest.param(family, marks=[pytest.mark.slow, pytest.mark.exhaustive]) for family in LATER_QWENS]

ASK = [user("Go.")]
WORD = "w#"  # numbered as the sample is put together, so that every span can be traced
SCRAPS = [
    WORD,
    WORD,
    " ",
    "\n",
    "\n\n",
    "é🙂",
    "<",
    "</",
    '"',
    "}",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
]
SCRAPS += ["<tool_", "</parameter>", "<parameter=sku>", "<|im_start|>"]
TRACE = re.compile(r"w\d+w|<tool_call>|stock|ping|absent")


@st.composite
def llama_samples(draw):
    """A Llama call is a whole message, so most samples have little around their one call."""
    call = llama_call("stock", sku=WORD)
    whole = [
        call,
        llama_call("ping"),
        call.replace(" ", ""),
        call.replace("{", '{\n "type": "function", ', 1),
    ]
    twice = llama_call("stock", sku=WORD, SKU=WORD).replace("SKU", "sku")
    answers = [
        '{"name": "stock", "note": "w#"}',
        call[:-1] + ', "note": "w#"}',
        '{"name": "w#"}',
        '{"w#": 1}',
    ]
    odd = [llama_call("absent"), twice, call[:-5], f"{call}; {call}", *answers, WORD]
    before = draw(st.sampled_from(["", "", "", "<|python_tag|>", "<|python_tag|>", "\n", *SCRAPS[:6]]))
    after = draw(st.sampled_from(["", "", "", "", "<|eom_id|>", "<|eom_id|>", "<|python_tag|>", *SCRAPS[:6]]))
    return before + draw(st.sampled_from(whole) | st.sampled_from(odd)) + after


@st.composite
def tagged_samples(draw, family):
    call = dialogue(family).call
    whole = [call("stock", sku=WORD), call("ping"), call("stock", sku=WORD) + "\n"]
    twice = call("stock", sku=WORD, SKU=WORD).replace("SKU", "sku")
    odd = [call("absent"), twice, whole[0][:-20], whole[0].replace("\n", "")]
    parts = st.lists(st.sampled_from(whole) | st.sampled_from(SCRAPS + odd), max_size=5).map("".join)
    thought = draw(st.just(WORD) | parts)
    return (dialogue(family).think(thought) if draw(st.integers(0, 4)) else "") + draw(parts)


@st.composite
def harmony_samples(draw):
    """Messages of every kind in any order, some of them broken."""
    call = harmony_call("stock", sku=WORD)
    whole = [
        call,
        harmony_call("ping"),
        ' to=functions.stock<|channel|>commentary json<|message|>{"sku":"w#"}',
    ]
    whole += [f"<|channel|>{channel}<|message|>{WORD}" for channel in ("analysis", "commentary", "final")]
    twice = harmony_call("stock", sku=WORD, SKU=WORD).replace("SKU", "sku")
    odd = [harmony_call("absent"), twice, call[:-2], call.replace("json", WORD), "<|channel|>w#<|message|>w#"]
    scraps = [*SCRAPS[:10], " to", "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"]
    broken = st.lists(st.sampled_from(whole + odd + scraps), max_size=3).map("".join)
    messages = draw(st.lists(st.sampled_from(whole) | st.sampled_from(odd) | broken, max_size=3))
    thought = dialogue("gpt-oss").think(WORD) if draw(st.integers(0, 4)) else ""
    return thought + NEXT_MESSAGE.join(messages) + draw(st.sampled_from(["<|call|>", "<|return|>"]))


@st.composite
def gemma_samples(draw):
    call = gemma_call("stock", sku=WORD)
    whole = [call, gemma_call("ping"), gemma_call("stock", sku={"a": [WORD, 1, None]})]
    twice = gemma_call("stock", sku=WORD, SKU=WORD).replace("SKU", "sku")
    odd = [gemma_call("absent"), twice, call[:-18], call.replace('<|"|>', "", 1), call.replace("}", "}w#")]
    scraps = [*SCRAPS[:10], "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|turn>"]
    parts = st.lists(st.sampled_from(whole) | st.sampled_from(scraps + odd), max_size=4).map("".join)
    thought = dialogue("gemma4").think(draw(st.just(WORD) | parts)) if draw(st.integers(0, 4)) else ""
    return thought + draw(parts) + draw(st.sampled_from(["<|tool_response>", "<turn|>"]))


@st.composite
def samples(draw, family):
    own = {"gpt-oss": harmony_samples(), "gemma4": gemma_samples()} | dict.fromkeys(LLAMAS, llama_samples())
    text = draw(own.get(family, tagged_samples(family)))
    numbers = itertools.count()
    return re.sub(WORD, lambda _: f"w{next(numbers)}w", text)


@st.composite
def cuts(draw, d, text):
    """The text in tokens, cut at random places. Added tokens stay whole."""
    ids, pending = [], b""
    added = set(d.tokenizer.get_added_vocab().values())
    rng = draw(st.randoms(use_true_random=True))
    for id in [*d.sampler.bytewise(text), None]:
        if id is None or id in added or rng.random() < 0.2:
            try:
                piece = pending.decode()
                ids += d.tokenizer.encode(piece)
            except UnicodeDecodeError:
                ids += [d.sampler.byte(byte) for byte in pending]
            pending = b""
        if id in added:
            ids.append(id)
        elif id is not None:
            pending += d.pipeline.codec.bytes(id)
    return ids


def said(choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return without(choice["message"], "tool_calls"), calls, choice["finish_reason"]


@pytest.mark.parametrize("family", [*FAMILIES, *LLAMAS, *SLOW, *RARE])
@seeded
@given(data=st.data(), chunk=st.integers(1, 9), stop=st.sampled_from([None, None, "w2w", "\n<", "🙂"]))
def test_streamed_parsing_equals_whole_parsing_at_any_split(family, data, chunk, stop):
    d = dialogue(family)
    text = data.draw(samples(family))
    ids = data.draw(cuts(d, text))

    async def both():
        d.sampler.chunk = 10**6
        whole = await d.ask(ASK, text, stop=stop)
        d.sampler.chunk = chunk
        return whole, *join([part async for part in d.stream(ASK, ids, stop=stop)])

    whole, streamed = asyncio.run(both())
    assert said(streamed) == said(whole)
    visible = json.dumps(said(whole), ensure_ascii=False)
    assert "\ufffd" not in visible
    if whole["hipfire"]["certificate"]["complete"]:
        assert set(re.findall(r"w\d+w", text)) <= set(re.findall(r"w\d+w", visible))


EDITS = {
    "none": lambda message: message,
    "silent": lambda message: without(message, "reasoning_content"),
    "text": lambda message: message | {"content": "w100w"},
    "thought": lambda message: message | {"reasoning_content": "w101w"},
    "arguments": lambda message: (
        message
        | {
            "tool_calls": [
                call | {"function": call["function"] | {"arguments": '{"sku": "w102w"}'}}
                for call in message.get("tool_calls", ())
            ]
        }
    ),
}


def traced_by_field(d, message):
    """What a prompt should say where the stock template drops or moves a part of the message."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    texts = [d.tokenizer.decode(d.stock_ids(ASK)), message["reasoning_content"], message["content"] or ""]
    texts += [call["name"] + call["arguments"] for call in calls]
    texts += [call["name"] for call in calls]  # Each result names its tool.
    return TRACE.findall(" ".join(texts))


def check_splice(d, ids, edit, body):
    """The next prompt says, span for span, what transformers writes for the visible message."""

    async def two_turns():
        session = next(sessions)
        first = await d.ask(ASK, ids, session=session, **body)
        echo = EDITS[edit](first["message"])
        following = answered(echo) if echo.get("tool_calls") else [echo, user("More.")]
        return first, echo, await d.ask([*ASK, *following], session=session)

    first, echo, second = asyncio.run(two_turns())
    restored = {"reasoning_content": first["message"].get("reasoning_content", "")} | echo
    if not restored.get("tool_calls"):  # Llama's template refuses an empty list.
        restored = without(restored, "tool_calls")
    served = TRACE.findall(d.prompt(second))
    if d.family in CHANNELLED:
        assert served == traced_by_field(d, restored)
    else:
        assert served == TRACE.findall(d.tokenizer.decode(d.stock_ids([*ASK, restored])))
    if edit in ("none", "silent") and first["hipfire"]["certificate"]["complete"]:
        assert extends(second, first)
    assert history(second)[0] != "appended" or extends(second, first)


requests = st.fixed_dictionaries(
    {"parallel_tool_calls": st.sampled_from([False, False, True, None])},
    optional={"max_tokens": st.integers(1, 120), "stop": st.just("w3w")},
)


@pytest.mark.parametrize("family", [*QWENS, *LLAMAS, *SLOW, *RARE])
@seeded
@given(data=st.data(), edit=st.sampled_from(["none", "silent", *EDITS]), body=requests)
def test_a_splice_never_changes_what_the_visible_messages_say(family, data, edit, body):
    d = dialogue(family)
    check_splice(d, data.draw(cuts(d, data.draw(samples(family)))), edit, body)


# Llama makes one call at a time, so serial projection has nothing to hide there.
BLIND_SPOTS = [(family, {"parallel_tool_calls": None}) for family in QWENS]
BLIND_SPOTS += [(family, {"lossy": False}) for family in (*QWENS, *LLAMAS)]
BLIND_SPOTS += [
    pytest.param(family, blind, marks=pytest.mark.slow)
    for family in CHANNELLED
    for blind in ({"parallel_tool_calls": None}, {"lossy": False})
]


@pytest.mark.parametrize(("family", "blind"), BLIND_SPOTS, ids=str)
def test_that_property_fails_under_a_policy_with_a_row_missing(family, blind):
    d = Dialogue(family, policy=Policy(POLICY.name, 0, lambda facts: decide(replace(facts, **blind))))

    @settings(seeded, max_examples=500, phases=[Phase.generate])
    @given(text=samples(family))
    def holds(text):
        check_splice(d, text, "none", {"parallel_tool_calls": "lossy" in blind})

    with pytest.raises(AssertionError):
        holds()
