"""The rules that every protocol's request fields follow."""

import pytest
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from hipfire_adapters.common.records import Caller, Message
from hipfire_adapters.errors import TurnError
from hipfire_adapters.protocols import chat, completions, responses
from hipfire_adapters.protocols.responses.items import encode_reasoning, read_items

INPUTS = {
    chat: {"messages": [{"role": "user", "content": "Hi"}]},
    responses: {"input": "Hi"},
    completions: {"prompt": "Hi"},
}
each_protocol = pytest.mark.parametrize("protocol", INPUTS, ids=["chat", "responses", "completions"])


def parse(protocol, **fields):
    return protocol.parse({"model": "m"} | INPUTS[protocol] | fields, Caller())


def refusal(protocol, **fields):
    with pytest.raises(TurnError) as caught:
        parse(protocol, **fields)
    assert caught.value.status == 400
    return caught.value.code, caught.value.param, caught.value.message


@each_protocol
def test_null_means_absent_even_in_an_unknown_field(protocol):
    nulls = {"temperature": None, "unknown": None, "stream_options": {"include_usage": None, "unknown": None}}
    assert parse(protocol, **nulls) == parse(protocol)


@each_protocol
def test_an_integer_may_be_written_as_a_whole_float(protocol):
    seed = parse(protocol, seed=3.0).turn.seed
    assert (seed, type(seed)) == (3, int)


@each_protocol
@pytest.mark.parametrize(
    ("fields", "code", "param", "problem"),
    [
        ({"model": None}, "invalid_request", "model", "is required"),
        ({"seed": "3"}, "invalid_request", "seed", "must be an integer"),
        ({"seed": 3.5}, "invalid_request", "seed", "must be an integer"),
        ({"seed": True}, "invalid_request", "seed", "must be an integer"),
        ({"temperature": True}, "invalid_request", "temperature", "must be a number"),
        ({"stream": 1}, "invalid_request", "stream", "must be true or false"),
        ({"stop": ["a", 1]}, "invalid_request", "stop", "must be a string"),
        ({"stream_options": []}, "invalid_request", "stream_options", "must be an object"),
        ({"stream_options": {"é": 1}}, "unsupported", r"stream_options.\xe9", "is not supported"),
        (
            {"spaces_between_special_tokens": True},
            "unsupported",
            "spaces_between_special_tokens",
            "= True is not supported",
        ),
        ({"stop": [1] * 65_537}, "limit_exceeded", "stop", "may have 65536 members"),
    ],
)
def test_a_refusal_names_the_field_and_what_is_wrong(protocol, fields, code, param, problem):
    assert refusal(protocol, **fields) == (code, param, f"{param} {problem}.")


@pytest.mark.parametrize(
    ("protocol", "sdk_params"),
    [(responses, ResponseCreateParamsBase), (completions, CompletionCreateParamsBase)],
)
def test_no_field_of_the_sdk_is_ignored(protocol, sdk_params):
    for name in sdk_params.__annotations__:
        _, param, _ = refusal(protocol, **{name: [["nonsense"]]})
        assert param.startswith(name)


@pytest.mark.parametrize("value", [0, "", [], False])
def test_empty_template_arguments_of_a_wrong_type_are_refused_beside_a_reasoning_context(value):
    _, param, _ = refusal(responses, reasoning={"context": "all_turns"}, chat_template_kwargs=value)
    assert param == "chat_template_kwargs"


def test_a_message_may_echo_fields_that_are_not_read():
    echoed = {"annotations": [], "audio": None, "refusal": {}, "reasoning": [{"text": "Hm."}]}
    message = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", **echoed}
    assert chat.read_messages([message]) == (Message("assistant", "So.", "Hm."),)


def test_a_reasoning_item_is_read_from_its_fullest_form():
    item = {
        "type": "reasoning",
        "content": [{"type": "reasoning_text", "text": "content"}],
        "encrypted_content": encode_reasoning("encrypted_content"),
        "summary": [{"type": "summary_text", "text": "summary"}],
    }
    for form in ("content", "encrypted_content", "summary"):
        (message,) = read_items(parse(responses, input=[item]).items, resolve={}.get)
        assert message.reasoning == form
        del item[form]
