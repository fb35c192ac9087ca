"""/v1/completions, through the openai SDK."""

from types import SimpleNamespace

import openai
import pytest
from tokenizers.processors import TemplateProcessing

from art_hipfire.server import create_app, in_process_client
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.sampling import OverloadedError
from tests.support.scripted import Pause, ScriptedSampler
from tests.support.serving import Served
from tests.support.tokenizer import make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for this API
IDS = {"return_token_ids": True}


def complete(served, prompt="Hi", **fields):
    return served.client.completions.create(model="m", prompt=prompt, **fields)


async def test_token_ids_go_in_and_come_out_untouched():
    served = Served([5, 6, 7])
    extras = IDS | {"top_k": -1, "min_p": 0, "repetition_penalty": 1.0}
    reply = await complete(served, [9, 8, 7], logprobs=0, seed=11, temperature=0.5, extra_body=extras)
    (choice,), (request,) = reply.choices, served.sampler.requests
    assert request.prompt == (9, 8, 7) and choice.prompt_token_ids == [9, 8, 7]
    assert (request.params.seed, request.params.temperature, request.params.max_tokens) == (11, 0.5, 16)
    assert choice.token_ids == [5, 6, 7, served.tokenizer.eos_token_id] and choice.finish_reason == "stop"
    assert choice.logprobs.token_logprobs == [-(1 + id % 7) / 8 for id in choice.token_ids]
    assert choice.text == served.tokenizer.decode([5, 6, 7])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)


async def test_a_stop_string_can_stay_in_the_text():
    reply = await complete(
        Served("a harbour lamp"), stop="rb", extra_body={"include_stop_str_in_output": True}
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a harb", "stop")


@pytest.mark.parametrize("chunk", [1, 3, 100])
async def test_a_stream_joins_to_the_whole_reply_and_stops_inside_a_token(chunk):
    served = Served()
    served.sampler.chunk = chunk
    served.sampler.say(*[[*served.sampler.spell("é🙂"), " harbour lamp"]] * 2)
    fields = {"stop": "bour", "logprobs": 2, "extra_body": IDS}
    whole = await complete(served, **fields)
    stream = await complete(served, **fields, stream=True, stream_options={"include_usage": True})
    *chunks, last = [each async for each in stream]
    pieces, (choice,) = [each.choices[0] for each in chunks], whole.choices
    assert "".join(piece.text for piece in pieces) == choice.text == "é🙂 har"
    assert [id for piece in pieces for id in piece.token_ids] == choice.token_ids
    assert served.tokenizer.decode(choice.token_ids) == "é🙂 harbour"
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert last.usage.completion_tokens == len(choice.token_ids) == len(choice.logprobs.top_logprobs)


async def test_several_prompts_and_choices_are_ordered_and_seeded_apart():
    served = Served("a a a", "b", "c c", "d")
    reply = await complete(served, ["one", "<|im_start|>two"], n=2, seed=1)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(["a a a", "b", "c c", "d"]))
    prompts = [tuple(served.tokenizer.encode(text)) for text in ("one", "<|im_start|>two")]
    asked = [(request.prompt, request.params.seed) for request in served.sampler.requests]
    assert asked == [(prompt, seed) for prompt in prompts for seed in (1, 2)]
    assert (
        reply.usage.prompt_tokens == sum(map(len, prompts)) and "token_ids" not in reply.choices[0].to_dict()
    )


async def test_a_salt_parts_the_cache_which_does_not_have_to_keep_it():
    served = Served(*"abcd")
    for salt in (None, "x" * 10_000 + "a", "x" * 10_000 + "b", "x" * 10_000 + "a"):
        await complete(served, extra_body={"cache_salt": salt})
    plain, first, second, again = scopes = [request.tenant for request in served.sampler.requests]
    assert len({plain, first, second}) == 3 and again == first
    assert all(len(scope) < 200 and scope.partition("/")[0] == plain for scope in scopes)


async def test_the_limit_is_clamped_and_stop_ids_can_be_replaced():
    served = Served([5] * 20, [5, 6, 7], context=10)
    cut = await complete(served, [1] * 7, max_tokens=100)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    own = await complete(served, [1], extra_body=IDS | {"ignore_eos": True, "stop_token_ids": [6]})
    assert own.choices[0].token_ids == [5, 6] and served.sampler.requests[1].params.stop_ids == (6,)


async def test_text_gets_the_tokenizers_opening_token_unless_that_is_turned_off():
    tokenizer = make_tokenizer("llama3")
    opening = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{tokenizer.bos_token} $A", None, opening
    )
    sampler = ScriptedSampler(tokenizer, "a", "b")
    served = SimpleNamespace(client=in_process_client(create_app(Pipeline(tokenizer, sampler))))
    await complete(served)
    await complete(served, extra_body={"add_special_tokens": False})
    opened, bare = (request.prompt for request in sampler.requests)
    assert opened == (tokenizer.bos_token_id, *bare)


async def test_one_refused_choice_frees_the_others():
    served = Served([Pause()], OverloadedError("full"))
    with pytest.raises(openai.RateLimitError):
        await complete(served, n=2)
    assert not served.sampler.running


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": prompt} for prompt in ("", [], [[]], [1.5], [-1], [True], [1, "a"], 3, [1] * 10)),
        {"prompt": ["a"] * 129},
        {"prompt": "a" * 10_000},
        {"stop_token_ids": [1] * 257},
        {"echo": True, "logprobs": 0},  # This sampler cannot score a prompt.
        {"prompt_logprobs": 0},
        {"suffix": "x"},
        {"best_of": 2},
        {"max_tokens": 0},
        {"temperature": -1},
        {"logprobs": 21},
        {"min_p": 1.1},
        {"tools": []},
    ],
)
async def test_what_is_not_honoured_is_refused_by_name(fields):
    served = Served(context=10)
    with pytest.raises(openai.BadRequestError) as refusal:
        await complete(served, stream=True, extra_body=fields)
    assert refusal.value.param.removeprefix("top_") in fields and not served.sampler.requests
