"""The sampling fields that scripts written for vLLM send with a conversation."""

import pytest

from hipfire_adapters.errors import TurnError
from tests.support.dialogue import Dialogue, answered, calls_of, extends, tool, user

ASK = [user("Go.")]


async def refused(request):
    with pytest.raises(TurnError) as caught:
        await request
    return caught.value.code, caught.value.param


async def test_ignore_eos_samples_up_to_the_limit():
    d = Dialogue("smollm2")
    ids = [*d.sampler.spell("a"), d.pipeline.stop_ids[0], *d.sampler.spell("bcd")]
    choice = await d.ask(ASK, ids, ignore_eos=True, max_tokens=4)
    assert (choice["token_ids"], choice["finish_reason"]) == (ids[:4], "length")
    assert d.observation(choice).params.stop_ids == ()


async def test_a_stop_token_ends_the_reply_and_is_no_part_of_its_text():
    d = Dialogue("smollm2")
    ids = d.sampler.spell("abcd")
    choice = await d.ask(ASK, ids, stop_token_ids=[ids[2]])
    assert (choice["token_ids"], choice["message"]["content"]) == (ids[:3], "ab")


@pytest.mark.parametrize("family", ["smollm2", "qwen3.5", "llama3.1"])
async def test_a_stop_string_can_stay_in_the_reply(family):
    d = Dialogue(family)
    sample = d.think("not yet</a>") + "<a>the harbour</a> and more"
    for stop, content in [("</a>", "<a>the harbour</a>"), ("harb", "<a>the harb")]:
        choice = await d.ask(ASK, sample, stop=["absent", stop], include_stop_str_in_output=True)
        assert (choice["message"]["content"], choice["finish_reason"]) == (content, "stop")


async def test_an_included_stop_string_can_close_a_call():
    d = Dialogue()
    fields = {"stop": "</tool_call>", "include_stop_str_in_output": True, "tools": [tool("a")]}
    choice = await d.ask(ASK, d.think() + d.call("a") + "\n" + d.call("a"), **fields)
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")


@pytest.mark.parametrize(
    ("name", "value"), [("ignore_eos", True), ("stop_token_ids", [5]), ("min_tokens", 2)]
)
async def test_only_a_grammar_decides_where_its_reply_ends(name, value):
    request = Dialogue().ask(ASK, tool_choice="required", **{name: value})
    assert await refused(request) == ("unsupported", name)


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"repetition_penalty": 0}, "invalid_request", "repetition_penalty"),
        ({"min_tokens": 5, "max_tokens": 4}, "invalid_request", "min_tokens"),
        ({"min_tokens": 5, "stop": "x"}, "unsupported", "min_tokens"),
        ({"thinking_token_budget": -1}, "invalid_request", "thinking_token_budget"),
        ({"structured_outputs": {}}, "invalid_request", "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "invalid_request", "structured_outputs"),
        ({"structured_outputs": {"regex": "(a"}}, "unsupported_schema", "structured_outputs"),
        ({"structured_outputs": {"regex": "a" * 70_000}}, "limit_exceeded", "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "invalid_request", "structured_outputs.json"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "unsupported", "structured_outputs.grammar"),
        (
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "invalid_request",
            "structured_outputs",
        ),
        ({"add_generation_prompt": False}, "unsupported", "add_generation_prompt"),
        ({"prompt_logprobs": 1, "stream": True}, "unsupported", "prompt_logprobs"),
    ],
)
async def test_a_bad_field_is_refused_by_name(fields, code, param):
    assert await refused(Dialogue().ask(ASK, **fields)) == (code, param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"min_tokens": 2}, "min_tokens"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"thinking_token_budget": 4}, None),
        ({"structured_outputs": {"choice": ["a"]}}, None),
    ],
)
async def test_a_sampler_that_cannot_honour_a_field_refuses_it_and_no_turn_is_left(fields, param):
    d = Dialogue(sampler={"penalties": False, "grammar": False})
    assert await refused(d.ask(ASK, **fields)) == ("unsupported", param)
    assert not d.pipeline.stats().get("turns") and not d.pipeline.stats()["running_turns"]


async def test_special_tokens_can_be_left_out_of_the_text_and_stay_in_the_history():
    d = Dialogue()
    sample = d.think("a<|im_start|>b") + "c<|im_start|>d"
    kept = await d.ask(ASK, sample, skip_special_tokens=False, spaces_between_special_tokens=False)
    skipped = await d.ask(ASK, sample, skip_special_tokens=True)
    assert kept["message"]["content"] == "c<|im_start|>d"
    assert skipped["message"] == {"role": "assistant", "content": "cd", "reasoning_content": "ab"}
    assert d.observation(kept).reasoning_tokens == d.observation(skipped).reasoning_tokens
    assert extends(await d.ask([*ASK, skipped["message"], *ASK]), skipped)


@pytest.mark.parametrize("family", ["qwen3.5", "llama3.1"])
@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"choice": ["a.b", "c/(d|\n\\"]}, "c/(d|\n\\", "axb"),
        ({"regex": r"\d{2}/x"}, "12/x", "12/xx"),
        ({"json": '{"type": "integer"}'}, "12", '"a"'),
        ({"json_object": True}, "{}", "[]"),
    ],
)
async def test_structured_outputs_constrain_the_answer(family, constraint, good, bad):
    d = Dialogue(family)
    choice = await d.ask(ASK, d.think() + good, structured_outputs=constraint)
    assert choice["message"]["content"] == good
    ids = d.tokenizer.encode(d.think() + bad, add_special_tokens=False)
    assert not d.sampler.allows(d.observation(choice).params.grammar, ids)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3"])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_reasoning_must_close_when_its_budget_is_spent(family, tool_choice):
    d = Dialogue(family)

    def sample(thought):
        start = "<think>" if family == "qwen3" else ""
        return d.sampler.bytewise(f"{start}{thought}</think>\n\n{d.call('ping')}")

    choice = await d.ask(ASK, sample("abc\n"), thinking_token_budget=3, tool_choice=tool_choice)
    assert (choice["message"]["reasoning_content"], calls_of(choice)) == ("abc", [("ping", {})])
    grammar = d.observation(choice).params.grammar
    allowed = [
        text for text in ("", "ab", "abc", "abcd", "abcd\n") if d.sampler.allows(grammar, sample(text))
    ]
    assert allowed == ["", "ab"]
    assert extends(await d.ask([*ASK, *answered(choice["message"])]), choice)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("smollm2", {}), ("qwen3.5", {"reasoning_effort": "none"}), ("qwen3.5", {"max_tokens": 4})],
)
async def test_a_budget_that_cannot_be_spent_needs_no_grammar(family, fields):
    d = Dialogue(family, sampler={"grammar": False})
    choice = await d.ask(ASK, "Hi", thinking_token_budget=4, **fields)
    assert d.observation(choice).params.grammar is None


async def test_logprobs_can_name_tokens_by_id():
    choice = await Dialogue().ask(ASK, return_tokens_as_token_ids=True)
    names = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert names == [f"token_id:{id}" for id in choice["token_ids"]]
