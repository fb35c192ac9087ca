"""What must hold wherever the tokens come from. Every sampler ends at one engine, so they must also agree."""

import asyncio
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import openai
import pytest
import tinker

from art_hipfire.models.formats.source import end_tokens
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.server import create_app, in_process_client
from hipfire_adapters.history.certificate_policy import POLICY, Policy
from hipfire_adapters.history.prefix_store import PrefixStore
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.samplers import SglangSampler, VllmSampler
from hipfire_adapters.samplers.tinker import TinkerSampler
from hipfire_adapters.sampling import InvalidSampleError, SampleRequest, SamplerError, SamplingParams
from tests.support import taught as lines
from tests.support.remotes import CONTEXT, KEY, FakeSglang, FakeVllm, drain
from tests.support.serving import Talk, until

FUNCTIONS = [tool["function"] for tool in lines.TOOLS]
BOTH = "What is the weather in Paris and Oslo?"
# The defect that the third row of the policy mends: a serial turn was certified as if it hid nothing.
OLD = Policy(POLICY.name, 0, lambda facts: POLICY.decide(replace(facts, parallel_tool_calls=None)))
tokenizer_of = cache(load_tokenizer)


@pytest.fixture(scope="module")
def services(rig):
    with tinker.ServiceClient(base_url=rig.url, api_key=KEY) as service:
        client = service.create_sampling_client(base_model=rig.model).result()
        yield SimpleNamespace(vllm=FakeVllm(rig), sglang=FakeSglang(rig), tinker=client)


@pytest.fixture(params=["engine", "tinker", "vllm", "vllm-on-our-server", "sglang"])
async def source(request, rig, services):
    if request.param == "engine":
        yield Source(rig, rig.engine, "any")
    elif request.param == "tinker":
        yield Source(rig, TinkerSampler(services.tinker, context=CONTEXT), "any")
    else:
        kind = SglangSampler if request.param == "sglang" else VllmSampler
        url = rig.url if request.param == "vllm-on-our-server" else getattr(services, request.param).url
        sampler = await kind.connect(url, context=CONTEXT)
        yield Source(rig, sampler, sampler.models[0])
        await sampler.close()


class Source:
    def __init__(self, rig, sampler, model):
        self.rig, self.sampler, self.model, self.tokenizer = rig, sampler, model, tokenizer_of(rig.model)

    def talk(self, way="chat", session="s", **options):
        self.pipeline = Pipeline(
            self.tokenizer, self.sampler, end_tokens=end_tokens(self.rig.model), **options
        )
        client = in_process_client(create_app(self.pipeline), max_retries=0)
        return Talk(client, way, session, FUNCTIONS, self.model)

    def request(self, **params):
        return SampleRequest(self.model, tuple(range(300, 320)), SamplingParams(**{"max_tokens": 8} | params))


@pytest.mark.parametrize(
    "params", [{"seed": 5}, {"temperature": 0}, {"seed": 1, "top_k": 3, "top_p": 0.9, "top_logprobs": 3}]
)
async def test_ids_and_logprobs_are_the_engines_own(source, rig, params):
    request = source.request(**params)
    got, want = await drain(source.sampler.sample(request)), await drain(rig.engine.sample(request))
    assert replace(got, cached_tokens=0) == replace(want, cached_tokens=0)
    assert (len(got.ids), got.finish) == (8, "length")


async def test_min_p_is_honoured_or_refused(source, rig):
    request = source.request(min_p=1.0)
    if isinstance(source.sampler, TinkerSampler):
        with pytest.raises(InvalidSampleError, match="Tinker has no min_p"):
            await drain(source.sampler.sample(request))
    else:
        greedy = await drain(rig.engine.sample(source.request(temperature=0)))
        assert (await drain(source.sampler.sample(request))).ids == greedy.ids


@pytest.mark.parametrize("params", [{"repetition_penalty": 0.01}, {"min_tokens": 3}])
async def test_repetition_penalty_and_min_tokens_are_honoured_or_refused(source, rig, params):
    plain = await drain(rig.engine.sample(source.request()))
    request = source.request(stop_ids=plain.ids[:1], **params)
    if source.sampler.capabilities.penalties:
        got = await drain(source.sampler.sample(request))
        assert got.ids == (await drain(rig.engine.sample(request))).ids != plain.ids[:1]
    else:
        with pytest.raises(InvalidSampleError, match="cannot apply penalties"):
            await drain(source.sampler.sample(request))


@pytest.mark.parametrize("top", [0, 2])
async def test_prompt_logprobs_are_the_engines_own(source, rig, top):
    request = replace(source.request(max_tokens=0), prompt_logprobs=top)
    if top and isinstance(source.sampler, TinkerSampler):  # Our own Tinker server lists no alternatives.
        with pytest.raises(InvalidSampleError, match="topk_prompt_logprobs is not supported"):
            await drain(source.sampler.sample(request))
        return
    got, want = [(await drain(one.sample(request))).prompt_logprobs for one in (source.sampler, rig.engine)]
    if isinstance(source.sampler, TinkerSampler | SglangSampler):
        want = tuple(token._replace(rank=None) for token in want)
    assert got == want and len(got) == 19


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[None, 5], [-1.0, 7]], "another prompt"), ([[None, 5], [None, 6]], "not a finite number")],
)
async def test_prompt_logprobs_that_do_not_fit_are_an_error(services, rows, message):
    sampler = await SglangSampler.connect(services.sglang.url)
    services.sglang.faults.append(lambda _: [{"meta_info": {"input_token_logprobs": rows}}])
    with pytest.raises(SamplerError, match=message):
        await drain(sampler.sample(SampleRequest("base", (5, 6), SamplingParams(0), prompt_logprobs=0)))
    await sampler.close()


async def test_a_sample_ends_in_its_stop_token(source, rig):
    free = await drain(rig.engine.sample(source.request(seed=3)))
    stops = (free.ids[2], *rig.pipeline.stop_ids)
    got = await drain(source.sampler.sample(source.request(seed=3, stop_ids=stops)))
    end = min(at for at, id in enumerate(free.ids) if id in stops)
    assert (got.ids, got.finish) == (free.ids[: end + 1], "stop")


async def test_what_a_sampler_does_not_declare_is_refused_and_the_rest_is_honoured(source, rig):
    can = source.sampler.capabilities
    cases = [({"temperature": 0.5}, can.tempered_logprobs), ({"logit_bias": ((7, 50.0),)}, can.penalties)]
    for params, declared in cases:
        request = source.request(**params)
        if declared:
            got, want = await drain(source.sampler.sample(request)), await drain(rig.engine.sample(request))
            assert (got.ids, got.logprobs) == (want.ids, want.logprobs)
        else:
            with pytest.raises(InvalidSampleError):
                await drain(source.sampler.sample(request))
    ask = source.talk().ask("What time is it in Lima?", tool_choice="required", temperature=0)
    if can.grammar:
        assert (await ask).calls
    else:
        with pytest.raises(openai.BadRequestError, match="no grammars"):
            await ask


async def test_a_parallel_turn_is_spliced_whole_and_stays_warm(source):
    talk = source.talk("responses-stream")
    first = await talk.ask(BOTH, temperature=0)
    assert first.calls == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Oslo"})]
    assert first.hipfire["certificate"]["complete"]
    second = await talk.answer(first, "sunny", "foggy", temperature=0)
    assert (second.text, second.hipfire["history"]) == ("It is sunny and foggy.", "appended")
    served = first.prompt_ids + first.ids
    assert second.prompt_ids[: len(served)] == served
    assert second.cached >= len(served) - 1


async def test_serial_projection_trains_on_the_hidden_call_and_never_shows_it(source):
    talk = source.talk()
    first = await talk.ask(BOTH, temperature=0, parallel_tool_calls=False)
    assert first.calls == [("get_weather", {"city": "Paris"})]
    assert first.hipfire["certificate"] == {
        "complete": False,
        "reasoning": True,
        "reason": "serial_tool_projection",
    }
    (seen,) = source.pipeline.observations("s")
    assert (seen.hidden_calls, len(seen.logprobs)) == (1, len(seen.ids))
    assert "\nOslo\n" in source.tokenizer.decode(seen.ids)
    second = await talk.answer(first, "sunny", max_tokens=1, parallel_tool_calls=False)
    added = source.tokenizer.decode(second.prompt_ids[len(first.prompt_ids) :])
    assert (added.count("<tool_call>"), "Oslo" in added, first.reasoning in added) == (1, False, True)


async def test_an_old_policys_certificate_is_not_read(source):
    """Read under its own policy, the entry does splice the hidden call: so the case is a real one."""
    store = PrefixStore(100_000)
    writer = source.talk(session=None, store=store, policy=OLD)
    first = await writer.ask(BOTH, temperature=0, parallel_tool_calls=False)
    assert first.hipfire["certificate"]["complete"]
    writer.history[-1]["tool_calls"][0]["id"] = "imported"  # a new server has issued no IDs
    for reader, leaks in ((POLICY, False), (OLD, True)):
        talk = source.talk(session=None, store=store, policy=reader)
        talk.history = list(writer.history)
        second = await talk.answer(replace(first, call_ids=["imported"]), "sunny", max_tokens=1)
        assert ("Oslo" in source.tokenizer.decode(second.prompt_ids[len(first.prompt_ids) :])) == leaks


async def test_a_cut_turn_releases_no_call(source):
    said = await source.talk().ask(BOTH, temperature=0, max_tokens=25)
    assert (said.calls, len(said.ids), said.hipfire["certificate"]["reason"]) == ([], 25, "unfinished")


async def test_cancelling_frees_the_slot_at_the_far_end(source, rig):
    before = rig.engine.stats()
    task = asyncio.create_task(drain(source.sampler.sample(source.request(max_tokens=CONTEXT - 30))))
    await until(lambda: rig.engine.stats()["steps"] > before["steps"] + 20)
    task.cancel()
    await until(lambda: not rig.engine.stats()["running"])
    assert rig.engine.stats()["aborted"] == before["aborted"] + 1
    rig.engine.check_idle()
