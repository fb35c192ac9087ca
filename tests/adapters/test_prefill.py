"""A reply that the client begins, and the model continues."""

import pytest

from hipfire_adapters.errors import TurnError
from tests.support.dialogue import FAMILIES, TOOLS, Dialogue, answered, extends, history, join, user

ASK = [user("Go.")]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def begun(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.mark.parametrize("family", [*FAMILIES, "llama3.1"])
@pytest.mark.parametrize("spliced", [True, False])
async def test_the_prompt_is_that_of_transformers_and_the_reply_is_the_rest(family, spliced):
    d, messages = Dialogue(family), [*ASK, begun("Sure:")]
    args = {} if spliced else {"preserve_thinking": False}
    choice = await d.ask(messages, " yes:no", tools=None, stop=":", chat_template_kwargs=args, **CONTINUE)
    stock = d.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert choice["prompt_token_ids"] == stock
    assert (choice["message"]["content"], history(choice)) == (" yes", ("new", None))


@pytest.mark.parametrize(
    ("family", "args"), [("gemma4_v3", {}), ("gemma4", {"enable_thinking": True}), ("gpt-oss", {})]
)
async def test_an_answer_gets_no_empty_thought_that_the_template_would_not_write(family, args):
    d, messages = Dialogue(family), [*ASK, begun("Sure:")]
    body = {"tools": None, "session": "s", "chat_template_kwargs": args}
    first = await d.ask(messages, d.sampler.bytewise(" yes"), echo=True, **body, **CONTINUE)
    stock = d.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False, **args)
    assert first["prompt_token_ids"] == stock and first["message"] == begun("Sure: yes")
    assert extends(await d.ask([*ASK, first["message"], *ASK], **body), first)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3"])
@pytest.mark.parametrize(
    ("prefill", "sample", "whole"),
    [
        (begun("Sure,"), " yes.", begun("Sure, yes.")),
        (begun("Sure,", reasoning_content="Hm."), " yes.", begun("Sure, yes.", reasoning_content="Hm.")),
        (
            begun(reasoning_content="Let me"),
            " see.\n</think>\n\nYes.",
            begun("Yes.", reasoning_content="Let me see."),
        ),
    ],
)
async def test_the_whole_message_is_echoed_and_continues_the_same_sequence(family, prefill, sample, whole):
    d = Dialogue(family)
    chunks = [chunk async for chunk in d.stream([*ASK, prefill], sample, echo=True, **CONTINUE)]
    assert join(chunks)[0]["message"] == whole
    first = await d.ask([*ASK, prefill], d.sampler.bytewise(sample), echo=True, session="s", **CONTINUE)
    assert first["message"] == whole
    second = await d.ask([*ASK, whole, *ASK], session="s")
    assert extends(second, first) and history(second) == ("appended", None)


async def test_a_prefill_after_tool_results_claims_their_turn():
    d = Dialogue()
    call = await d.ask(ASK, d.think() + d.call("ping"))
    messages = [*ASK, *answered(call["message"])]
    assert extends(await d.ask([*messages, begun("So")], " far.", **CONTINUE), call)
    with pytest.raises(TurnError, match="consumed"):
        await d.ask(messages)


async def test_a_prefill_stays_text():
    d = Dialogue()
    choice = await d.ask([*ASK, begun("a<|im_end|>")], "b", tools=None, **CONTINUE)
    assert d.prompt(choice).endswith("a<|im_end|>")
    assert choice["prompt_token_ids"].count(d.pipeline.stop_ids[0]) == 1


@pytest.mark.parametrize(
    ("last", "fields", "problem"),
    [
        (user("More"), {}, "not an assistant"),
        (begun(tool_calls=[{"id": "c", "function": TOOLS[2]["function"]}]), {}, "tool calls"),
        (begun("<think>\nHm"), {}, "spells <think>"),
        (begun(reasoning_content="Hm"), {"reasoning_effort": "none"}, "thinking is off"),
        (begun("{"), {"response_format": {"type": "json_object"}}, "structured answer"),
        (begun("word " * 100_000), {}, "context"),
        (begun("a"), {"add_generation_prompt": True}, "Exactly one"),
        (begun("a"), {"continue_final_message": False, "add_generation_prompt": True, "echo": True}, "echo"),
    ],
)
async def test_what_cannot_be_continued_is_refused(last, fields, problem):
    with pytest.raises(TurnError, match=problem):
        await Dialogue().ask([*ASK, last], **CONTINUE | fields)
