import json
import random

import pytest

from hipfire_adapters.common.records import Tool
from tests.support.dialogue import (
    FAMILIES,
    INTEGER,
    STRING,
    Dialogue,
    answered,
    calls_of,
    extends,
    history,
    join,
    result,
    tool,
    user,
)
from tests.support.scripted import json_call, llama_call, xml_call
from tests.support.tokenizer import chat_template, make_tokenizer

NULL = {"type": "null"}
ASK = [user("Go.")]


@pytest.mark.parametrize(
    ("schema", "text", "value", "flags"),
    [
        ({"anyOf": [INTEGER, NULL]}, "4", 4, ()),
        ({"type": ["string", "null"]}, "90210", "90210", ()),
        ({"anyOf": [STRING, NULL]}, "1.10", "1.10", ()),
        ({"anyOf": [STRING, NULL]}, "None", None, ()),
        ({"anyOf": [{"enum": ["None", "Some"]}, NULL]}, "None", "None", ()),
        ({"anyOf": [{"enum": [2, None]}, STRING]}, "7", "7", ()),
        ({"anyOf": [{"enum": [2, None]}, STRING]}, "2", 2, ()),
        ({"anyOf": [{"const": True}, {"const": 0}, STRING]}, "1", "1", ()),
        ({"type": "null", "enum": ["None", None]}, "None", None, ()),
        ({"enum": [2, "a"]}, "7", 7, ()),
        ({"$ref": "#/$defs/box"}, '{"w": 2}', {"w": 2}, ()),
        ({"allOf": [{"$ref": "#/$defs/box"}]}, '{"w": 2}', {"w": 2}, ()),
        ({"$ref": "#/$defs/loop"}, "7", 7, ()),
        ({"$ref": "#/$defs/itself"}, "7", "7", ("type_mismatch",)),
        ({"type": "boolean"}, "True", True, ()),
        ({"type": "boolean"}, "false", False, ()),
        ({"type": "boolean"}, "maybe", "maybe", ("type_mismatch",)),
        ({"type": "boolean"}, "1", "1", ("type_mismatch",)),
        ({"type": ["integer", "null"]}, "None", None, ()),
        ({"type": ["integer", "null"]}, "null", None, ()),
        (INTEGER, "1.5", "1.5", ("type_mismatch",)),
        (STRING, "None", "None", ()),
        (STRING, '"quoted"', '"quoted"', ()),
        (STRING, "\n  two\n\nlines \n", "\n  two\n\nlines \n", ()),
        (STRING, "a </parameter> b", "a </parameter> b", ()),
        (STRING, "", "", ()),
        ({"type": "array"}, '[{"ok": true, "why": null}]', [{"ok": True, "why": None}], ()),
        ({"type": "array"}, "[{'ok': True, 'why': None}]", [{"ok": True, "why": None}], ()),
        ({"type": "array"}, "[(1, 2)]", "[(1, 2)]", ("type_mismatch",)),
        ({"type": "array"}, "[" * 2000, "[" * 2000, ("type_mismatch",)),
        ({"type": "object"}, '{"a": 1, "a": 2}', {"a": 2}, ("duplicate_key",)),
        ({"type": "number"}, "3", 3, ()),
        ({"type": "number"}, "NaN", "NaN", ("type_mismatch",)),
        ({"type": "number"}, "1e999", "1e999", ("type_mismatch",)),
        ({}, "[1]", [1], ()),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_an_xml_value_takes_its_type_from_the_schema(schema, text, value, flags):
    d, f = Dialogue(), tool("f", x=schema)
    f["function"]["parameters"]["$defs"] = {
        "box": {"type": "object"},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, INTEGER]},
        "itself": {"$ref": "#/$defs/itself"},
    }
    choice = await d.ask(ASK, d.think() + xml_call("f", x=text), tools=[f])
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == json.dumps({"x": value})
    assert d.observation(choice).flags == flags


@pytest.mark.parametrize(
    ("other", "text", "value"),
    [
        ({"type": "integer", "minimum": 10}, "7", "7"),
        ({"type": "integer", "minimum": 10}, "17", 17),
        ({"type": "number", "minimum": 0, "maximum": 1}, "0.00001", 1e-5),
        ({"type": "array", "items": {"type": "boolean"}}, "[1]", "[1]"),
        ({"type": "array", "items": {"type": "boolean"}}, "[True,False]", [True, False]),
        ({"type": "object", "required": ["a"]}, "{}", "{}"),
        ({"type": "number", "exclusiveMinimum": 0}, "1e-5", 1e-5),
        (
            {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}},
            '{"b": 1, "a": 2}',
            {"b": 1, "a": 2},
        ),
        ({"type": "array", "items": {"pattern": "(?=a)a"}}, '["a"]', ["a"]),
        ({"type": "array", "items": {"pattern": "^(a+)+$"}}, f'["{"a" * 50}b"]', f'["{"a" * 50}b"]'),
        ({"type": "array", "uniqueItems": True}, "[1, 1]", "[1, 1]"),
        ({"enum": [[1], [0]]}, "[true]", "[true]"),
        ({"type": "object", "propertyNames": {"enum": ["red"]}}, '{"blue": 1}', '{"blue": 1}'),
        ({"type": "object", "patternProperties": {"^a": INTEGER}}, '{"a": "no"}', '{"a": "no"}'),
        ({"type": "array", "contains": INTEGER}, "[]", "[]"),
    ],
    ids=str,
)
async def test_a_value_that_only_fits_as_a_string_stays_one(other, text, value):
    d, f = Dialogue("qwen3.5-nothink"), tool("f", x={"anyOf": [other, STRING]})
    assert calls_of(await d.ask(ASK, xml_call("f", x=text), tools=[f])) == [("f", {"x": value})]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("by", "value"), [("code", "7"), ("row", 7)])
async def test_a_tag_decides_the_type_of_the_values_beside_it(strict, by, value):
    d, f = Dialogue("qwen3.5-nothink"), tool("f", strict=strict)
    shapes = [tool("f", by={"const": tag}, key=kind) for tag, kind in (("row", INTEGER), ("code", STRING))]
    f["function"]["parameters"] = {"oneOf": [shape["function"]["parameters"] for shape in shapes]}
    choice = await d.ask(ASK, xml_call("f", by=by, key=7), tools=[f])
    assert calls_of(choice) == [("f", {"key": value, "by": by})]


async def test_a_number_that_no_float_holds_is_content():
    d, f = Dialogue("qwen2.5"), tool("f", x={"type": "number"})
    text = d.call("f", x=1).replace("1", "2e729")
    choice = await d.ask(ASK, text, tools=[f])
    assert choice["message"]["content"] == text and d.observation(choice).flags == ("malformed_call",)


async def test_a_call_that_ends_unclosed_reasoning_is_recovered():
    d = Dialogue()
    choice = await d.ask(ASK, sample := "check stock\n" + xml_call("stock", sku="K2"))
    assert calls_of(choice) == [("stock", {"sku": "K2"})]
    assert choice["message"]["reasoning_content"] == "check stock"
    assert d.observation(choice).flags == ("recovered_call",)
    assert d.tokenizer.decode(choice["token_ids"]) == sample + "<|im_end|>"
    assert extends(await d.ask([*ASK, *answered(choice["message"])]), choice)


@pytest.mark.parametrize(("ending", "content"), [(" no\n</think>\n\nDone.", "Done."), (" no", "")])
async def test_a_draft_in_the_reasoning_is_not_a_call(ending, content):
    d, draft = Dialogue(), "maybe " + xml_call("wipe", id=1)
    (choice,) = join([chunk async for chunk in d.stream(ASK, draft + ending)])
    assert choice["message"] == {"role": "assistant", "reasoning_content": draft + " no", "content": content}
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("family", ["qwen3.5", "smollm2"])
async def test_a_turn_cut_at_any_token_is_length_and_releases_no_call(family):
    d, tools = Dialogue(family), [tool("ping"), tool("refund", cents=INTEGER)]
    action = d.call("ping") + "\n" + d.call("refund", cents=12500)
    sample = d.think("Pay.") + action
    ids = d.tokenizer.encode(sample)
    for limit in range(1, len(ids) + 1):
        whole = await d.ask(ASK, sample, tools=tools, max_tokens=limit)
        (streamed,) = join([chunk async for chunk in d.stream(ASK, sample, tools=tools, max_tokens=limit)])
        assert (whole["finish_reason"], streamed["finish_reason"]) == ("length", "length")
        assert whole["message"] == streamed["message"] and not calls_of(whole)
        assert whole["token_ids"] == ids[:limit]
        assert whole["hipfire"]["certificate"]["reason"] == "unfinished"
    assert whole["message"]["content"] == action
    assert d.pipeline.stats()["pending_turns"] == 0
    assert len(calls_of(await d.ask(ASK, sample, tools=tools, max_tokens=len(ids) + 1))) == 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("chunk", [1, 1000])
async def test_a_stream_split_at_every_byte_gives_the_whole_message(family, chunk):
    d = Dialogue(family, sampler={"chunk": chunk})
    tools = [tool("ping"), tool("dim", opts={"type": "object"}, label=STRING)]
    opts = '{"level":3}' if d.call is xml_call else {"level": 3}
    text = "Voilà 🙂\n" + d.call("ping") + "\n" + d.call("dim", opts=opts, label="é🙂")
    sample = d.sampler.bytewise(d.think("é") + text)
    (choice,) = join([chunk async for chunk in d.stream(ASK, sample, tools=tools)])
    assert choice["message"]["content"] == "Voilà 🙂"
    assert [call["function"]["arguments"] for call in choice["message"]["tool_calls"]] == [
        "{}",
        '{"opts": {"level": 3}, "label": "é🙂"}',
    ]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3.5", "<tool_call>\n<function=stock>\n<parameter=sku>\nK2\n</function>\n</tool_call>"),
        ("qwen3.5", xml_call("stock", sku="K2\n<parameter=id>\n1")),
        ("qwen3.5", "<tool_call>\n<function=stock>\nplease\n</function>\n</tool_call>"),
        ("qwen3.5", xml_call("stock", sku="K2").removesuffix("</tool_call>").strip()),
        ("qwen3.5", xml_call("nothing")),
        ("qwen3", '<tool_call>\n{"name": "stock", "arguments": {"sku": "K\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "stock", "arguments": "{}"}\n</tool_call>'),
        ("qwen2.5", '<tool_call>\n{"name": "wipe", "arguments": {"id": NaN}}\n</tool_call>'),
        ("qwen2.5", '<tool_call>\n{"name": "stock", "arguments": {"sku": "\\ud800"}}\n</tool_call>'),
        ("smollm2", 'Sure. <tool_call>[{"name": "ping"}]</tool_call>'),
    ],
)
async def test_a_malformed_call_is_content_and_is_accepted_back_as_its_tokens(family, text):
    d = Dialogue(family)
    choice = await d.ask(ASK, d.think() + text)
    assert (choice["finish_reason"], choice["message"]["content"], calls_of(choice)) == ("stop", text, [])
    assert set(d.observation(choice).flags) & {"malformed_call", "unknown_tool"}
    assert d.pipeline.stats()["pending_turns"] == 0
    again = await d.ask([*ASK, choice["message"], user("That failed.")])
    assert extends(again, choice) and history(again) == ("appended", None)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"sku": "K', "_raw"), ("[1]", "_raw"), ("", ""), (None, "")]
)
async def test_foreign_arguments_that_are_no_object_are_rendered_by_the_fallback(family, arguments, shown):
    d = Dialogue(family)
    call = {"id": "call_1", "type": "function", "function": {"name": "stock", "arguments": arguments}}
    choice = await d.ask([*ASK, {"role": "assistant", "tool_calls": [call]}, result(call, "failed")])
    assert d.call("stock", **({shown: arguments} if shown else {})) in d.prompt(choice)


@pytest.mark.parametrize(
    ("family", "text", "flag", "content"),
    [
        ("qwen3.5", xml_call("ping") + "\nBye.", "text_after_call", "Bye."),
        ("qwen3.5", xml_call("stock", sku="1\n</parameter>\n<parameter=sku>\n2"), "duplicate_key", None),
        ("qwen3", json_call("stock", sku="a", SKU="b").replace("SKU", "sku"), "duplicate_key", None),
        ("qwen3", json_call("ping").replace("}}", '}, "why": 1}'), "dropped_text", None),
        ("smollm2", json_call("ping") + "<tool_call>{", "text_after_call", "<tool_call>{"),
    ],
)
async def test_a_span_that_the_message_cannot_hold_denies_the_certificate(family, text, flag, content):
    d = Dialogue(family)
    choice = await d.ask(ASK, d.think() + text)
    assert len(calls_of(choice)) == 1 and choice["message"]["content"] == content
    assert flag in d.observation(choice).flags
    assert history(await d.ask([*ASK, *answered(choice["message"])])) == ("rebuilt", "lossy_parse")


@pytest.mark.parametrize(("family", "is_call"), [("qwen3.5", False), ("qwen2.5", False), ("smollm2", True)])
async def test_a_tag_spelled_out_is_text_where_tags_are_added_tokens(family, is_call):
    d = Dialogue(family)
    choice = await d.ask(ASK, [d.think(), *d.sampler.spell(d.call("ping"))])
    assert choice["message"]["content"] == (None if is_call else d.call("ping"))
    assert bool(calls_of(choice)) == is_call


async def test_a_json_string_may_hold_the_closing_tag():
    d = Dialogue("smollm2")
    choice = await d.ask(ASK, json_call("stock", sku="a</tool_call>b") + json_call("ping"))
    assert calls_of(choice) == [("stock", {"sku": "a</tool_call>b"}), ("ping", {})]


async def test_calls_are_text_when_there_are_no_tools():
    d = Dialogue("qwen2.5")
    choice = await d.ask(ASK, json_call("ping"), tools=None)
    assert choice["message"] == {"role": "assistant", "content": json_call("ping")}


async def test_reasoning_is_read_by_text_where_its_tags_are_not_tokens():
    tokenizer = make_tokenizer("smollm2")
    tokenizer.chat_template = chat_template("qwen3")
    d = Dialogue("qwen3", tokenizer=tokenizer)
    sample = d.think("Hm.") + json_call("ping")
    choice = await d.ask(ASK, sample, tool_choice="required")
    assert (choice["message"]["reasoning_content"], calls_of(choice)) == ("Hm.", [("ping", {})])
    # This tokenizer joins the tag's last character to the newlines after it.
    assert choice["hipfire"]["certificate"] == {"complete": True, "reasoning": False, "reason": None}
    assert (await d.ask(ASK, d.sampler.spell(sample)))["hipfire"]["certificate"]["reasoning"]


async def test_a_stop_string_does_not_turn_a_draft_into_a_call():
    d = Dialogue()
    choice = await d.ask(ASK, "maybe " + xml_call("wipe", id=1) + " no\n</think>\n\nDone.", stop=" no")
    assert calls_of(choice) == [] and "wipe" in choice["message"]["reasoning_content"]


@pytest.mark.parametrize(
    ("text", "value", "flags"),
    [
        ("['#'] # or rather not", ["#"], ("dropped_text",)),
        ("['#']", ["#"], ()),
        (f"[{'9' * 400}+1j]", f"[{'9' * 400}+1j]", ("type_mismatch",)),
    ],
    ids=["comment", "no comment", "overflow"],
)
async def test_python_that_is_more_than_a_value_is_flagged(text, value, flags):
    d = Dialogue()
    choice = await d.ask(ASK, d.think() + xml_call("f", x=text), tools=[tool("f", x={"type": "array"})])
    assert calls_of(choice) == [("f", {"x": value})] and d.observation(choice).flags == flags


@pytest.mark.parametrize("family", FAMILIES)
def test_any_tokens_parse_alike_whole_and_one_at_a_time(family):
    d = Dialogue(family)
    tools = {"f": Tool("f")}
    texts = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        xml_call("f"),
        json_call("f"),
        llama_call("f"),
    ]
    texts += [" ", "\n\n", "so", "<", "🙂"]
    parts = [spell(text) for text in texts for spell in (d.sampler.bytewise, d.sampler.spell)]
    parts += [[id] for id in d.sampler.spell("é")]
    rng = random.Random(0)
    for _ in range(200):
        ids = [id for part in rng.choices(parts, k=rng.randrange(8)) for id in part]
        thinking = rng.choice(["open", "possible"]) if d.pipeline.dialect.reasons else "off"
        whole, single = (d.pipeline.dialect.new_parser(thinking, tools) for _ in range(2))
        whole.feed(*ids)
        for id in ids:
            single.feed(id)
        finished = rng.random() < 0.8
        assert whole.finish(finished)[1] == single.finish(finished)[1], ids
