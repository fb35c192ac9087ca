"""`echo` and `prompt_logprobs` on /v1/completions, from the engine and through the openai SDK."""

import openai
import pytest
from tokenizers.processors import TemplateProcessing

from art_hipfire.runtime.runtime import Runtime
from art_hipfire.server import create_app, in_process_client
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.sampling import Capabilities
from tests.support.networks import random_adapter
from tests.support.scripted import ScriptedSampler
from tests.support.serving import Served
from tests.support.tokenizer import make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for this API
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def runtime(checkpoint):
    runtime = Runtime(checkpoint("llama"), device="cpu", slots=4, context=64)
    runtime.resolver.fixed["m"] = random_adapter(runtime.network)
    yield runtime
    runtime.close()


@pytest.fixture
def create(runtime):
    return in_process_client(create_app(runtime.create_pipeline())).completions.create


async def test_a_scored_prompt_repeats_the_logprobs_that_it_was_sampled_with(runtime, create):
    (sampled,) = (
        await create(model="m", prompt="The lamp", max_tokens=5, logprobs=2, extra_body=IDS)
    ).choices
    prompt = sampled.prompt_token_ids + sampled.token_ids
    fields = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 2}
    reply = await create(model="m", **fields, extra_body=IDS | {"prompt_logprobs": 1})
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.token_ids) == ("length", [])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 0)
    assert choice.text == runtime.tokenizer.decode(prompt)
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[-5:] == sampled.logprobs.token_logprobs
    assert choice.logprobs.top_logprobs[-5:] == sampled.logprobs.top_logprobs
    assert choice.prompt_logprobs[0] is None
    rows = zip(prompt, choice.prompt_logprobs, choice.logprobs.top_logprobs, strict=True)
    for token, entries, listed in list(rows)[1:]:
        best = max(listed, key=listed.get).removeprefix("token_id:")
        assert entries.keys() == {str(token), best} and entries[best]["rank"] == 1
        assert entries[str(token)]["logprob"] == listed[f"token_id:{token}"]
        assert entries[str(token)]["decoded_token"] == runtime.tokenizer.decode([token])
    (base,) = (await create(model=runtime.base_model, **fields)).choices
    assert base.logprobs.token_logprobs != choice.logprobs.token_logprobs


async def test_an_echo_leads_each_choice_whole_or_streamed_and_changes_no_sample(runtime, create):
    prompts = ["é🙂 harbour", "lamp"]
    fields = {"model": "m", "prompt": prompts, "n": 2, "seed": 3, "max_tokens": 3, "temperature": 0.5}
    fields["logprobs"] = 0
    plain = await create(**fields, extra_body=IDS)
    fields |= {"echo": True, "extra_body": IDS | {"prompt_logprobs": 0}}
    whole = await create(**fields)
    deltas = [chunk.choices[0] async for chunk in await create(**fields, stream=True)]
    for before, choice in zip(plain.choices, whole.choices, strict=True):
        text = prompts[choice.index // 2]
        length = len(choice.prompt_token_ids)
        assert (choice.text, choice.token_ids) == (text + before.text, before.token_ids)
        assert choice.logprobs.token_logprobs[length:] == before.logprobs.token_logprobs
        assert choice.logprobs.text_offset[length:] == [len(text) + x for x in before.logprobs.text_offset]
        own = [delta for delta in deltas if delta.index == choice.index]
        assert (own[0].text, own[0].prompt_logprobs) == (text, choice.prompt_logprobs)
        assert [x for delta in own for x in delta.logprobs.token_logprobs] == choice.logprobs.token_logprobs
    prompt = whole.choices[0].prompt_token_ids
    whole_characters = [runtime.tokenizer.decode(prompt[:i]).rstrip("\ufffd") for i in range(len(prompt))]
    assert whole.choices[0].logprobs.text_offset[: len(prompt)] == list(map(len, whole_characters))


async def test_only_a_prompt_that_is_not_continued_may_fill_the_context(create):
    fields = {"prompt": [7] * 64, "extra_body": {"prompt_logprobs": 0}}
    (choice,) = (await create(model="m", max_tokens=0, **fields)).choices
    assert (choice.text, len(choice.prompt_logprobs)) == ("", 64)
    with pytest.raises(openai.BadRequestError, match="no room"):
        await create(model="m", max_tokens=1, **fields)
    with pytest.raises(openai.NotFoundError):
        await create(model="unknown", prompt="Hi", max_tokens=0, echo=True, stream=True)


async def test_an_echo_without_logprobs_needs_no_scoring_and_leaves_out_the_opening_token():
    tokenizer = make_tokenizer("llama3")
    opening = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{tokenizer.bos_token} $A", None, opening
    )
    client = in_process_client(create_app(Pipeline(tokenizer, ScriptedSampler(tokenizer, " there"))))
    assert (await client.completions.create(model="m", prompt="Hi", echo=True)).choices[0].text == "Hi there"


@pytest.mark.parametrize(("top", "n"), [(-1, 1), (21, 1), (20, 50)])
async def test_too_many_prompt_logprobs_are_refused(top, n):
    served = Served()
    served.sampler.capabilities = Capabilities(2000, prompt_logprobs=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        await served.client.completions.create(
            model="m", prompt=[1] * 1000, n=n, extra_body={"prompt_logprobs": top}
        )
    assert refusal.value.param == "prompt_logprobs" and not served.sampler.requests


async def test_a_chat_prompt_is_scored_as_the_same_ids_are(runtime, create):
    client = in_process_client(create_app(runtime.create_pipeline()))
    extras = {"prompt_logprobs": 1, "return_tokens_as_token_ids": True}
    ask = [{"role": "user", "content": "Hi"}]
    reply = await client.chat.completions.create(model="m", messages=ask, max_tokens=1, extra_body=extras)
    scored = await create(model="m", prompt=reply.prompt_token_ids, max_tokens=0, extra_body=extras)
    assert reply.prompt_logprobs == scored.choices[0].prompt_logprobs
    assert reply.choices[0].logprobs.content[0].token == f"token_id:{reply.choices[0].token_ids[0]}"


async def test_a_completion_follows_structured_outputs_and_can_skip_special_tokens(runtime, create):
    chosen = await create(
        model="m", prompt="A", extra_body={"structured_outputs": {"choice": ["up", "down"]}}
    )
    assert chosen.choices[0].text in ("up", "down") and chosen.choices[0].finish_reason == "stop"
    endless = {"ignore_eos": True, "logit_bias": {runtime.tokenizer.eos_token_id: 100}}
    for skip, text in ((False, runtime.tokenizer.eos_token), (True, "")):
        reply = await create(
            model="m", prompt="A", max_tokens=1, extra_body=endless | {"skip_special_tokens": skip}
        )
        assert reply.choices[0].text == text
