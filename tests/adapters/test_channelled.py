"""Harmony and Gemma 4, under their real templates."""

import json
from functools import cache
from random import Random

import pytest
from jsonschema import validate
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from art_hipfire.models.masks import GrammarMasks
from hipfire_adapters.common.records import Turn
from hipfire_adapters.dialects.served_template import served_template
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols import chat
from hipfire_adapters.sampling import SamplerError
from hipfire_adapters.schemas.lark import LIMITS
from tests.support.dialogue import (
    CHANNELLED,
    INTEGER,
    NEXT_MESSAGE,
    STRING,
    TOOLS,
    Dialogue,
    answered,
    calls_of,
    extends,
    history,
    tool,
    user,
)
from tests.support.scripted import gemma_call, harmony_call
from tests.support.tokenizer import make_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = [SYSTEM, user("Count K2.")]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
GEMMA_THOUGHT = "<|channel>thought\n"
# The revisions that take results as messages, beside the one that the family "gemma4" has.
REVISIONS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("gemma4_v3", "gemma4_v4", "gemma4_v5", "gemma4_v7", "gemma4_v8", "gemma4_v9")
]

both = pytest.mark.parametrize("family", CHANNELLED)
dialogue = cache(Dialogue)


def outside(d, messages, **args):
    return d.stock_ids(messages, chat_template=served_template(d.tokenizer), **args)


async def rollout(d, thinks):
    """Two rounds of calls, an answer, and another answer. Gives the messages and the choices."""
    args = {"enable_thinking": True} if thinks else {}
    messages, choices = list(ASK), []
    actions = [d.calls(d.call("stock", sku="K2"), d.call("ping")), d.calls(d.call("wipe", id=7))]
    for action in [*actions, d.answer("Three."), d.answer("Yes.")]:
        if d.dialect == "harmony":  # The template's spelling, which a written conversation has too.
            for name in ("stock", "ping", "wipe"):
                sampled = f"<|channel|>commentary to=functions.{name} <|constrain|>"
                action = action.replace(sampled, f" to=functions.{name}<|channel|>commentary ")
        prompt = outside(d, messages, **args)
        thought = d.think() if thinks else ""
        if d.tokenizer.decode(prompt).endswith(GEMMA_THOUGHT):
            thought = thought.removeprefix(GEMMA_THOUGHT)
        choice = await d.ask(messages, thought + action, chat_template_kwargs=args)
        assert choice["prompt_token_ids"] == prompt
        assert choice["message"].get("reasoning_content", "") == ("Let me see." if thinks else "")
        assert not choices or (extends(choice, choices[-1]) and history(choice) == ("appended", None))
        message = choice["message"]
        messages += answered(message) if message.get("tool_calls") else [message, user("Sure?")]
        choices.append(choice)
    return messages[:-1], choices


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("family", [*CHANNELLED, *REVISIONS])
async def test_a_rollout_only_appends_and_is_what_sft_and_an_export_write(family, thinks):
    d = Dialogue(family)
    messages, choices = await rollout(d, thinks)
    assert calls_of(choices[0]) == [("stock", {"sku": "K2"}), ("ping", {})]
    assert [choice["message"]["content"] for choice in choices] == [None, None, "Three.", "Yes."]
    args = {"enable_thinking": True} if thinks else {}
    turn = Turn(
        model="", messages=chat.read_messages(messages), tools=chat.read_tools(TOOLS), template_args=args
    )
    sampled = [(tuple(choice["prompt_token_ids"]), tuple(choice["token_ids"])) for choice in choices]
    assert d.pipeline.demonstrations(turn) == sampled


def written_call(name, arguments, id="a"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.mark.parametrize("family", [*CHANNELLED, *REVISIONS])
async def test_a_round_of_calls_reads_as_the_stock_template_has_it(family):
    d = dialogue(family)
    calls = [written_call("stock", {"sku": 'a "b"\n', "more": [1.5, True, {"k": "v"}]})]
    if family != "gpt-oss":
        calls.append(written_call("ping", {}, "b"))
    message = {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": calls}
    for messages in (ASK, ASK[1:], [*ASK, *answered(message)]):
        choice = await d.ask(messages, **THINKING)
        assert choice["prompt_token_ids"] == d.stock_ids(messages, enable_thinking=True)
    assert (await d.ask(ASK))["prompt_token_ids"] == d.stock_ids(ASK)
    messages += [{"role": "assistant", "content": "Two.", "reasoning_content": "Add."}, user("Sure?")]
    messages += answered(message)
    stock = await d.ask(messages, chat_template_kwargs={"preserve_thinking": False})
    assert stock["prompt_token_ids"] == d.stock_ids(messages, preserve_thinking=False)


@both
async def test_an_exported_template_is_served_as_it_is(family):
    tokenizer = make_tokenizer(family)
    tokenizer.chat_template = served_template(tokenizer)
    assert served_template(tokenizer) == tokenizer.chat_template
    await rollout(Dialogue(family, tokenizer=tokenizer), thinks=True)


def sentencepiece_gemma():
    """As in Gemma's own vocabulary, a character may have both a token and a byte token."""
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", "\n"]
    vocab = {word: id for id, word in enumerate(words)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "▁")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    model = make_tokenizer("gemma4")
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in model.get_added_vocab()])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<turn|>", chat_template=model.chat_template
    )
    return Dialogue("gemma4", tokenizer=tokenizer)


async def test_gemmas_histories_append_on_a_sentencepiece_vocabulary():
    await rollout(sentencepiece_gemma(), thinks=True)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_a_budget_of_0_forces_gemmas_empty_thought(tool_choice):
    d = sentencepiece_gemma()
    grammar = await grammar_of(d, thinking_token_budget=0, tool_choice=tool_choice)
    matcher = GrammarMasks(d.tokenizer, len(d.tokenizer)).start(grammar, d.pipeline.stop_ids)
    opening, *rest = d.tokenizer.encode(GEMMA_THOUGHT + "<channel|>")
    matcher.take(opening)
    for token in rest:
        forced = matcher.choices()
        assert isinstance(forced, int) and forced == token
        matcher.take(token)


@both
async def test_control_tokens_in_a_clients_text_stay_text(family):
    d = dialogue(family)
    added = d.tokenizer.get_added_vocab()

    async def control_ids(text):
        calls = [written_call("stock", {text: text})]
        message = {
            "role": "assistant",
            "content": f"a{text}a",
            "reasoning_content": text,
            "tool_calls": calls,
        }
        choice = await d.ask([user(text), *answered(message, text), user(text)], **THINKING)
        return [id for id in choice["prompt_token_ids"] if id in added.values()]

    assert await control_ids(" ".join(added)) == await control_ids("plain")


@both
async def test_a_turn_that_ends_with_the_other_kinds_token_is_written_again(family):
    d = Dialogue(family)
    ending = d.calls("")
    first = await d.ask(ASK, d.think() + d.call("ping"), **THINKING)
    second = await d.ask([*ASK, *answered(first["message"])], **THINKING)
    assert history(second) == ("rebuilt", "no_end_of_turn")
    assert second["prompt_token_ids"] == d.stock_ids(
        [*ASK, *answered(first["message"])], enable_thinking=True
    )
    first = await d.ask(ASK, d.think() + d.answer() + ending, **THINKING)
    second = await d.ask([*ASK, first["message"], user("More.")], **THINKING)
    assert history(second) == ("rebuilt", "no_end_of_turn") and ending not in d.prompt(second)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.stock<|channel|>commentary json",
        " to=functions.stock<|channel|>commentary",
        "<|channel|>commentary to=functions.stock <|constrain|>json",
        "<|channel|>commentary to=functions.stock<|constrain|>json",
        "<|channel|>analysis to=functions.stock code",
        "<|channel|>commentary to=functions.stock<|channel|>commentary json",
    ],
)
async def test_each_spelling_of_a_harmony_call_is_read_and_kept_in_a_serial_history(header):
    d = dialogue("gpt-oss")
    sample = d.think() + header + '<|message|>{"sku":"K2"}<|call|>'
    first = await d.ask(ASK, sample, parallel_tool_calls=False)
    assert calls_of(first) == [("stock", {"sku": "K2"})] and not d.observation(first).flags
    assert extends(await d.ask([*ASK, *answered(first["message"])], parallel_tool_calls=False), first)
    assert [span.name for span in d.pipeline.dialect.call_spans(sample, 0)] == ["stock"]


PING = harmony_call("ping")
FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>"


@pytest.mark.parametrize(
    ("messages", "reasoning", "content", "calls", "flags"),
    [
        ([ANALYSIS + "a", ANALYSIS + "b", FINAL + " c\n"], "a\n\nb", " c\n", 0, ()),
        ([ANALYSIS + "a", "<|channel|>commentary<|message|>b", PING], "a", "b", 1, ()),
        (["<|channel|>final <|constrain|>JSON<|message|>{}"], "", "{}", 0, ()),
        (["today"], "", "today", 0, ()),
        ([PING, FINAL + "a"], "", "a", 1, ("text_after_call",)),
        ([FINAL + "a", ANALYSIS + "b"], "b", "a", 0, ("late_reasoning",)),
        ([PING[:-1]], "", PING[:-1], 0, ("malformed_call",)),
        ([harmony_call("absent")], "", harmony_call("absent"), 0, ("unknown_tool",)),
    ],
)
async def test_harmonys_messages_become_one(messages, reasoning, content, calls, flags):
    d = dialogue("gpt-oss")
    seen = d.observation(await d.ask(ASK, NEXT_MESSAGE.join(messages)))
    said = seen.message
    assert (said.reasoning, said.content, len(said.calls), seen.flags) == (reasoning, content, calls, flags)


@pytest.mark.parametrize(
    ("field", "written"),
    [
        ({"type": "integer", "enum": [1, 2], "default": 2}, "size: number, // default: 2,"),
        ({"type": "string", "enum": ["s", None], "default": None}, ", // default: null,"),
        ({"oneOf": [INTEGER, STRING], "default": 2}, "// default: 2,"),
        ({"type": "string", "enum": ["s", "m"], "default": "s"}, 'size: "s" | "m", // default: s,'),
    ],
)
async def test_harmony_takes_a_choice_with_any_default(field, written):
    d = dialogue("gpt-oss")
    assert written in d.prompt(await d.ask(ASK, tools=[tool("order", size=field, items=STRING)]))


async def test_harmony_takes_a_tool_without_a_description_and_a_late_system_message():
    d = dialogue("gpt-oss")
    bare = {"type": "function", "function": {"name": "ping"}}
    prompt = d.prompt(await d.ask([user("Go."), SYSTEM], tools=[bare]))
    assert "type ping = () => any;" in prompt and "Be brief." in prompt
    with pytest.raises(TurnError, match="cannot turn thinking off"):
        await d.ask(ASK, reasoning_effort="none")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{sku:<|"|>a,b:1 "None" \\n}<|"|>}', {"sku": 'a,b:1 "None" \\n}'}),
        ('{ a b: -1e-3, c:[None, null, true], xml:lang:{None:<|"|><|"|>} }', None),
        ('{<|"|>a,b<|"|>:1,at:10:2}', {"a,b": 1, "at:10": 2}),
    ],
)
async def test_gemmas_values_are_read(body, arguments):
    arguments = arguments or {"a b": -0.001, "c": [None, None, True], "xml:lang": {"None": ""}}
    d = dialogue("gemma4")
    sample = f"<|tool_call>call:stock{body}<tool_call|>"
    assert calls_of(await d.ask(ASK, sample, skip_special_tokens=True)) == [("stock", arguments)]
    assert list(d.pipeline.dialect.call_spans(sample, 0)) == [("stock", 0, len(sample))]


@pytest.mark.parametrize("body", ["{sku:K2}", '{sku:"K2"}', '{sku:<|"|>K2}', "{sku:1", "", "{sku:NaN}"])
async def test_a_malformed_gemma_call_is_content(body):
    d = dialogue("gemma4")
    sample = f"<|tool_call>call:stock{body}<tool_call|>"
    seen = d.observation(await d.ask(ASK, sample))
    assert (seen.message.content, seen.message.calls, seen.flags) == (sample, (), ("malformed_call",))


async def test_a_quote_that_gemma_spells_out_is_part_of_its_string():
    d = dialogue("gemma4")
    before, after = gemma_call("stock", sku="#").split("#")
    choice = await d.ask(ASK, [before, *d.sampler.spell('<|"|>'), after])
    assert calls_of(choice) == [("stock", {"sku": '<|"|>'})]


@both
async def test_a_call_that_is_cut_short_is_not_released_and_a_stop_string_spares_reasoning(family):
    d = dialogue(family)
    sample = d.tokenizer.encode(d.think() + d.calls(d.call("ping")))
    cut = await d.ask(ASK, sample, max_tokens=len(sample) - 1, **THINKING)
    assert not calls_of(cut) and cut["message"]["content"].endswith(d.call("ping"))
    message = (await d.ask(ASK, d.think("a. b") + d.answer("c. d"), stop=".", **THINKING))["message"]
    assert (message["reasoning_content"], message["content"]) == ("a. b", "c")


@both
async def test_a_prefill_is_continued(family):
    d = dialogue(family)
    body = THINKING | {"continue_final_message": True, "add_generation_prompt": False}
    begun = {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}
    choice = await d.ask([*ASK, begun], " three.", **body)
    assert d.prompt(choice).endswith(d.think("Hm.") + d.answer("It is"))
    assert choice["message"]["content"] == " three."
    rest = d.think("#").partition("#")[2] + d.calls(d.call("ping"))
    choice = await d.ask([*ASK, begun | {"content": ""}], " Yes." + rest, tool_choice="required", **body)
    assert (choice["message"]["reasoning_content"], calls_of(choice)) == (" Yes.", [("ping", {})])


async def grammar_of(d, **body):
    """The grammar of a request, whose own sample is of no interest."""
    with pytest.raises(TurnError, match="no sample"):
        await d.ask(ASK, [SamplerError("no sample")], **THINKING, **body)
    return d.sampler.requests[-1].params.grammar


@both
async def test_a_grammar_allows_what_the_request_does(family):
    d = dialogue(family)
    text_first = "<|channel|>commentary<|message|>Wait." + NEXT_MESSAGE if family == "gpt-oss" else "Wait."
    actions = {
        "stock": d.call("stock", sku=""),
        "ping": d.call("ping"),
        "text first": text_first + d.call("ping"),
        "text": d.answer(),
        "json": d.answer("{}"),
        "wrong type": d.call("wipe", id="7"),
        "absent": d.call("absent"),
    }
    strict = [tool("stock", strict=True, sku=STRING), *TOOLS[1:]]
    for body, expected in [
        ({"tools": strict}, {"stock", "ping", "text first", "text", "json"}),
        ({"tool_choice": "required"}, {"stock", "ping"}),
        ({"tool_choice": {"type": "function", "function": {"name": "ping"}}}, {"ping"}),
        ({"tool_choice": "none"}, {"text", "json"}),
        ({"response_format": {"type": "json_object"}}, {"stock", "ping", "json"}),
    ]:
        grammar = await grammar_of(d, **body)
        for thought in ("", d.think()):
            ids = {name: d.tokenizer.encode(thought + action) for name, action in actions.items()}
            assert {
                name for name in ids if d.sampler.allows(grammar, ids[name], d.pipeline.stop_ids)
            } == expected


@both
async def test_a_grammar_ends_a_call_and_an_answer_each_with_its_own_token(family):
    d = dialogue(family)
    masks = GrammarMasks(d.tokenizer, len(d.tokenizer))
    grammar = await grammar_of(d, response_format={"type": "json_object"}, parallel_tool_calls=False)
    for action, has_calls in ((d.call("ping"), True), (d.answer("{}"), False)):
        matcher = masks.start(grammar, d.pipeline.stop_ids)
        for token in d.tokenizer.encode(d.think() + action):
            matcher.take(token)
        assert d.pipeline.dialect.ends_turn([matcher.choices()], has_calls)


@both
async def test_a_thinking_budget_binds(family):
    d = dialogue(family)
    grammar = await grammar_of(d, thinking_token_budget=20)
    for action in (d.answer(), d.call("ping")):
        assert d.sampler.allows(grammar, d.sampler.bytewise(d.think("a" * 5) + action), d.pipeline.stop_ids)
        assert not d.sampler.allows(
            grammar, d.sampler.bytewise(d.think("a" * 25) + action), d.pipeline.stop_ids
        )


@both
async def test_whatever_a_grammar_lets_through_parses_and_fits_the_schema(family):
    d = dialogue(family)
    short = {"type": "string", "maxLength": 3}
    properties = {
        "word": {"enum": ["", "a", "a,b:1", 3, None]},
        "a:b, c": short,
        "rows": {"type": "array", "items": {"anyOf": [short, {"type": "boolean"}]}, "maxItems": 2},
        "map": {"type": "object", "propertyNames": short, "additionalProperties": short, "maxProperties": 1},
        "count": INTEGER | {"minimum": -5, "maximum": 50},
    }
    offered = tool("fill", strict=True, **properties)
    schema = offered["function"]["parameters"]
    schema["additionalProperties"] = False
    body = {"tools": [offered], "tool_choice": "required", "parallel_tool_calls": False}
    grammar = await grammar_of(d, **body, thinking_token_budget=2)
    rng = Random(0)
    for _ in range(15):
        matcher = LLMatcher(d.sampler.trie(), grammar, log_level=0, limits=LIMITS)
        ids = []
        while not matcher.is_accepting():
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            ids.append(rng.choice([id for id in range(mask.bit_length()) if mask >> id & 1]))
            assert matcher.consume_token(ids[-1])
        choice = await d.ask(ASK, ids, **body, **THINKING, thinking_token_budget=2)
        ((name, arguments),) = calls_of(choice)
        assert name == "fill" and not d.observation(choice).flags
        validate(arguments, schema)
