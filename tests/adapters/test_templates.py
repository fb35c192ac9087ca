"""Every chat template in the trl package, against what transformers makes of it."""

import json
import re

import pytest
from tokenizers import AddedToken

from hipfire_adapters.common.records import Turn
from hipfire_adapters.dialects.served_template import served_template
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols import chat
from tests.support.dialogue import LLAMA_DATE, STRING, TOOLS, Dialogue, answered, extends, history, tool, user
from tests.support.tokenizer import TEMPLATES, chat_template, make_tokenizer, template_names

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = [user("What colour is the café?")]
CONTROL_TOKEN = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|</?(?:think|tool_call|tool_response)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
THINK_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# A template that has no `enable_thinking`, and knows the reasoning effort "none".
EFFORT_SWITCH = re.compile(r"(?s)\A(?!.*enable_thinking)(?=.*reasoning_effort).*['\"]none['\"]")

# One template of each kind runs by default, and the others with the slow tests.
QUICK = {*TEMPLATES.values(), "deepseek_r1_distill", "deepseek_r1_distill_v2", "gemma4_v5", "glm4moe"}
QUICK |= {"mistral_medium_3_5", "nemotron_3_nano", "olmo3_think", "phi4", "qwen3_8", "qwen3_coder"}
EVERY_TEMPLATE = [
    pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in template_names()
]


def tokenizer_with(source):
    """A tokenizer that has the template, and an added token for each control token that it spells."""
    tokenizer = make_tokenizer("smollm2")
    tokenizer.chat_template = source
    found = sorted(set(CONTROL_TOKEN.findall(str(source))))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in found])
    tokenizer.bos_token = "<|endoftext|>"
    return tokenizer


def dialogue(source):
    return Dialogue(tokenizer=tokenizer_with(source))


def outside_prompt(tokenizer, messages, tools=None, **args):
    """The text that transformers gives, or None if the template refuses."""
    messages = json.loads(json.dumps(messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if "Today Date" in str(tokenizer.chat_template):
        args = LLAMA_DATE | args
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **args
        )
    except Exception:
        return None


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


async def check_first_prompts(d):
    served = served_template(d.tokenizer)
    built_in = d.pipeline.describe()["dialect"] == "builtin"
    for messages, tools, args in [
        (ASK, None, {}),
        (ASK, None, {"enable_thinking": True}),
        (ASK, None, {"enable_thinking": False}),
        ([SYSTEM, *ASK], None, {}),
        (ASK, [*TOOLS, tool("exact", strict=True)], {}),
        ([SYSTEM, *ASK], TOOLS, {}),
    ]:
        # A template without tools would drop them, so there the reference is the template that is exported.
        source = served if tools and built_in else None
        expected = outside_prompt(d.tokenizer, messages, tools, chat_template=source, **args)
        if args == {"enable_thinking": False} and EFFORT_SWITCH.search(d.tokenizer.chat_template):
            expected = outside_prompt(d.tokenizer, messages, tools, reasoning_effort="none")
        opened = (expected or "").rstrip().endswith("<think>")
        try:
            choice = await d.ask(
                messages,
                "</think>Teal" if opened else d.answer("Teal"),
                tools=tools,
                chat_template_kwargs=args,
            )
        except TurnError as error:
            assert (
                (error.code == "template_error" and expected is None)
                or (error.code == "unsupported_tools" and tools)
                or ("cannot turn thinking off" in error.message and args == {"enable_thinking": False})
            ), error.message
            continue
        assert d.prompt(choice) == expected
        assert choice["prompt_token_ids"] == ids_of(d.tokenizer, expected)
        assert not tools or "The stock tool." in expected


async def check_written_examples(d):
    """An example reads as a sampled turn would, so on Qwen's thinking templates it has an empty thought."""
    messages = [user("Sky?"), {"role": "assistant", "content": "Blue"}, *ASK]
    if expected := outside_prompt(d.tokenizer, messages):
        prompt = d.prompt(await d.ask(messages, "Teal", tools=None))
        if d.dialect == "harmony":
            expected = expected.replace("Blue<|end|>", "Blue<|return|>")
        if d.dialect == "gemma4" and expected.endswith("<channel|>"):
            expected = expected.replace("Blue", "<|channel>thought\n<channel|>Blue")
        assert prompt in (expected, expected.replace("Blue", "<think>\n\n</think>\n\nBlue"))
        args = {"preserve_thinking": False}
        stock = await d.ask(messages, "Teal", tools=None, chat_template_kwargs=args)
        assert d.prompt(stock) == outside_prompt(d.tokenizer, messages, **args)


def reasoning_sample(d, messages, thought, answer, **args):
    """A sample that reasons as the template's tags allow after its prompt, or None if they do not."""
    prompt = (outside_prompt(d.tokenizer, messages, **args) or "").rstrip()
    for start, end in THINK_TAGS.items():
        marks_reasoning = start in d.tokenizer.chat_template or end in d.tokenizer.chat_template
        if prompt and marks_reasoning and not prompt.endswith(end):
            return f"{'' if prompt.endswith(start) else start}\n{thought}\n{end}\n\n{answer}"
    return None


async def check_reasoning_is_not_content(d):
    for args in ({}, {"enable_thinking": True}):
        if sample := reasoning_sample(d, ASK, "weigh it", "Teal", **args):
            message = (await d.ask(ASK, sample, tools=None, chat_template_kwargs=args))["message"]
            assert (message["reasoning_content"], message["content"]) == ("weigh it", "Teal")


async def check_served_template(d):
    """A written conversation of several turns reads the same through transformers."""
    has_tools = d.pipeline.describe()["tools"]
    call = {
        "id": "call12345",
        "type": "function",
        "function": {"name": "stock", "arguments": '{"sku": "K2"}'},
    }
    calling = {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call, call]}
    reasoned = {"role": "assistant", "content": "Teal", "reasoning_content": "Weigh it."}
    plain = {"role": "assistant", "content": "Yes"}
    messages = [*ASK, *(answered(calling) if has_tools else []), reasoned, user("Sure?"), plain, user("Why?")]
    tools = TOOLS if has_tools else None
    source = served_template(d.tokenizer)
    if expected := outside_prompt(d.tokenizer, messages, tools, chat_template=source):
        assert d.prompt(await d.ask(messages, "So", tools=tools)) == expected
    else:
        assert outside_prompt(d.tokenizer, messages, tools) is None


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
async def test_a_template_means_here_what_it_means_to_transformers(name):
    d = dialogue(chat_template(name))
    await check_first_prompts(d)
    await check_written_examples(d)
    await check_reasoning_is_not_content(d)
    await check_served_template(d)


def quiet_template(condition):
    """Qwen3.5's template, with thinking turned off where the Jinja `condition` holds."""
    return f"{{%- set enable_thinking = not ({condition}) %}}" + chat_template()


IN_SYSTEM = "messages[0].role == 'system' and '/quiet' in messages[0].content"
IN_LAST_QUESTION = "'/quiet' in (messages | selectattr('role', 'equalto', 'user') | list)[-1].content"
IN_ANY_MESSAGE = "'/quiet' in messages | map(attribute='content') | join"


@pytest.mark.parametrize(
    ("condition", "system", "questions", "quiet"),
    [
        (IN_SYSTEM, "/quiet", ["One", "Two", "Three"], [True, True, True]),
        (IN_SYSTEM, "Hi.", ["One /quiet", "Two"], [False, False]),
        (IN_LAST_QUESTION, "Hi.", ["One /quiet", "Two", "Three /quiet", "Four"], [True, False, True, False]),
        (IN_ANY_MESSAGE, "Hi.", ["One", "Two /quiet", "Three"], [False, True, True]),
        (f"{IN_SYSTEM} and 'Loud' not in messages[-1].content", "/quiet", ["Loud", "Two"], [False, True]),
    ],
)
async def test_a_switch_in_the_conversation_decides_each_generation_prompt(
    condition, system, questions, quiet
):
    d = dialogue(quiet_template(condition))
    messages, choices = [{"role": "system", "content": system}], []
    for question, is_quiet in zip(questions, quiet, strict=True):
        messages.append(user(question))
        # The grammar has to know, too, whether the sample begins in its reasoning.
        sample = "{}" if is_quiet else "Hm.\n</think>\n\n{}"
        choice = await d.ask(messages, sample, response_format={"type": "json_object"})
        assert d.prompt(choice).endswith(outside_prompt(d.tokenizer, messages).rpartition(question)[2])
        assert d.prompt(choice).endswith("</think>\n\n") == is_quiet
        assert choice["message"]["content"] == "{}"
        assert not choices or extends(choice, choices[-1])
        messages.append(choice["message"])
        choices.append(choice)
    assert d.prompt(choices[0]) == outside_prompt(d.tokenizer, messages[:2], TOOLS)
    assert demonstrated(d, messages, TOOLS) == sampled(choices)


async def test_a_generation_prompt_that_depends_on_the_tools_and_the_text_is_left_to_the_template():
    d = dialogue(quiet_template(f"tools and {IN_ANY_MESSAGE}"))
    messages = [user("One /quiet")]
    first = await d.ask(messages, "Teal")
    assert d.prompt(first) == outside_prompt(d.tokenizer, messages, TOOLS)
    messages += [first["message"], user("Two")]
    second = await d.ask(messages, "Red")
    assert d.prompt(second) == outside_prompt(d.tokenizer, messages, TOOLS)
    assert (second["message"]["content"], history(second)) == ("Red", ("rebuilt", "template"))


def demonstrated(d, messages, tools=None):
    turn = Turn(model="", messages=chat.read_messages(messages), tools=chat.read_tools(tools))
    return d.pipeline.demonstrations(turn)


def sampled(choices):
    return [(tuple(choice["prompt_token_ids"]), tuple(choice["token_ids"])) for choice in choices]


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("deepseek_r1_distill", "weigh it\n</think>\n\nTeal"),
        ("deepseek_r1_distill_v2", "<think>\nweigh it\n</think>\n\nTeal"),
        ("nemotron_3_nano", "weigh it\n</think>\nTeal"),
        ("nemotron_3_ultra", "weigh it</think>Teal"),
    ],
)
async def test_reasoning_in_another_spelling_is_kept_in_history_and_taught(name, sample):
    tokenizer = tokenizer_with(chat_template(name))
    if name.startswith("deepseek"):
        tokenizer.eos_token = "<｜end▁of▁sentence｜>"
    d = Dialogue(tokenizer=tokenizer)
    first = await d.ask(ASK, sample, tools=None)
    messages = [*ASK, first["message"], user("Sure?")]
    second = await d.ask(messages, sample, tools=None)
    assert extends(second, first)
    assert demonstrated(d, [*messages, second["message"]]) == sampled([first, second])
    source = served_template(tokenizer)
    assert d.prompt(second) == outside_prompt(tokenizer, messages, chat_template=source)
    # An edited answer is written after the reasoning that was sampled.
    messages[1] = messages[1] | {"content": "Red"}
    edited = await d.ask(messages, sample, tools=None, session=first["hipfire"]["session"])
    assert d.prompt(edited) == d.prompt(second).replace("Teal", "Red")


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("deepseek_r1_distill", "weigh it\n</think>\n\n"),
        ("nemotron_3_nano", "weigh it\n</think>\n"),
        ("nemotron_3_ultra", "weigh it</think>"),
        ("mistral_medium_3_5", "[THINK]weigh it[/THINK]"),
        ("gemma4_v5", "<|channel>thought\nweigh it\n<channel|>"),
    ],
)
async def test_structured_output_follows_reasoning_as_the_template_spells_it(name, reasoning):
    d = dialogue(chat_template(name))
    choice = await d.ask(ASK, reasoning + "{}", tools=None, response_format={"type": "json_object"})
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("weigh it", "{}")


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "qwen3_8"])
async def test_a_conversation_needs_no_user_message(name):
    d = dialogue(chat_template(name))
    first = await d.ask([SYSTEM], d.think() + d.call("stock", sku="K2"))
    with_question = outside_prompt(d.tokenizer, [SYSTEM, user("?")], TOOLS)
    assert d.prompt(first) == with_question.replace("<|im_start|>user\n?<|im_end|>\n", "")
    messages = [SYSTEM, *answered(first["message"])]
    second = await d.ask(messages)
    messages += [second["message"], user("Why?")]
    third = await d.ask(messages)
    assert extends(second, first) and extends(third, second)
    assert demonstrated(d, [*messages, third["message"]], TOOLS) == sampled([first, second, third])
    source = served_template(d.tokenizer)
    for length, choice in [(1, first), (3, second), (5, third)]:
        assert d.prompt(choice) == outside_prompt(d.tokenizer, messages[:length], TOOLS, chat_template=source)


async def test_a_sampled_greeting_is_continued_and_a_written_one_reads_as_the_template_has_it():
    d = Dialogue()
    first = await d.ask([SYSTEM], d.think() + "Hello!", session="s")
    second = await d.ask([SYSTEM, {"role": "assistant", "content": "Hello!"}, *ASK], session="s")
    assert extends(second, first) and history(second) == ("appended", None)
    written = [SYSTEM, {"role": "assistant", "content": "Welcome."}, *ASK]
    third = await d.ask(written)
    assert third["prompt_token_ids"] == d.stock_ids(written)
    assert extends(await d.ask([*written, third["message"], user("More.")]), third)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3"])
@pytest.mark.parametrize(
    ("stop", "answer", "content"),
    [
        ("\nObservation:", "Action: look\nObservation: rain", "Action: look"),
        ("\n", "Teal\nand red", "Teal"),
        ("think", "Teal, I think.", "Teal, I "),
        ("\nObservation:", "Teal\nObserv", "Teal\nObserv"),
    ],
)
async def test_stop_strings_end_the_answer_only(family, stop, answer, content):
    d = Dialogue(family)
    thought = "I think so.\nObservation: none"
    for sample in (d.think(thought) + answer, d.sampler.bytewise(d.think(thought) + answer)):
        choice = await d.ask(ASK, sample, stop=[stop])
        message = choice["message"]
        assert (message["reasoning_content"], message["content"]) == (thought, content)
        assert choice["finish_reason"] == "stop"


async def test_a_stop_string_ends_an_answer_that_had_no_reasoning():
    choice = await Dialogue("qwen3").ask(ASK, "Teal\nand red", stop=["\n"])
    assert choice["message"]["content"] == "Teal"


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "medium", "medium"),
        ("qwen3_8", "max", "xhigh"),
        ("mistral_medium_3_5", "low", "high"),
        ("mistral_medium_3_5", "none", "none"),
        ("gptoss", "minimal", "low"),
        ("gptoss", "xhigh", "high"),
    ],
)
async def test_a_reasoning_effort_becomes_the_nearest_level_that_the_template_knows(name, asked, given):
    d = dialogue(chat_template(name))
    choice = await d.ask(ASK, "Teal", tools=None, reasoning_effort=asked)
    assert d.prompt(choice) == outside_prompt(d.tokenizer, ASK, reasoning_effort=given)


async def test_a_reasoning_effort_that_is_no_level_is_refused():
    with pytest.raises(TurnError, match="Unexpected reasoning effort keen"):
        await dialogue(chat_template("qwen3_8")).ask(ASK, reasoning_effort="keen")


async def test_named_templates_are_chosen_as_transformers_chooses_them():
    tokenizer = make_tokenizer("qwen2.5")
    tokenizer.chat_template = {
        "default": chat_template("smollm2") + "\n",
        "tool_use": chat_template("qwen2.5"),
    }
    d = Dialogue(tokenizer=tokenizer)
    assert (await d.ask(ASK, tools=None))["prompt_token_ids"] == d.stock_ids(ASK, None)
    first = await d.ask(ASK, d.call("ping"))
    messages = [*ASK, *answered(first["message"])]
    assert first["prompt_token_ids"] == d.stock_ids(ASK)
    assert (await d.ask(messages))["prompt_token_ids"] == d.stock_ids(messages)


@pytest.mark.parametrize("family", ["smollm2", "qwen2.5", "qwen3", "qwen3.5", "qwen3.5-nothink"])
async def test_the_served_template_gives_transformers_the_prompts_of_a_rollout(family):
    d = Dialogue(family)
    think = "" if family.endswith("nothink") else d.think()
    tools = [*TOOLS, tool("paint", required=[], shade={"enum": ["teal", "红", "off white", 3]}, items=STRING)]
    source = served_template(d.tokenizer)
    messages = [SYSTEM, *ASK]
    for sample in ["One moment.\n\n" if "3.5" in family else "One moment.\n", "", None, None]:
        action = "Teal" if sample is None else sample + d.call("stock", sku="K2") + "\n" + d.call("ping")
        choice = await d.ask(messages, think + action, tools=tools)
        assert d.prompt(choice) == outside_prompt(d.tokenizer, messages, tools, chat_template=source)
        message = choice["message"] | {"content": choice["message"]["content"] or ""}
        messages += [message, user("Sure?")] if sample is None else answered(message)


def test_a_template_that_gives_the_served_prompts_is_exported_as_it_is():
    assert served_template(make_tokenizer("qwen2.5")) == chat_template("qwen2.5")


def test_the_served_template_gives_the_stock_prompt_without_preserve_thinking():
    tokenizer = make_tokenizer()
    messages = [*ASK, {"role": "assistant", "content": "Teal", "reasoning_content": "Hm."}, user("Why?")]
    source = served_template(tokenizer)
    ours = outside_prompt(tokenizer, messages, chat_template=source, preserve_thinking=False)
    assert ours == outside_prompt(tokenizer, messages) and "Hm." not in ours
