"""Through the public client, speculation changes neither a reply nor a trained adapter."""

import pytest

import art_hipfire as art
from tests.support.errand import NO_THINKING, ask, new_backend, new_model, tensors
from tests.support.taught import CITIES, TOOLS

QUESTION = [{"role": "user", "content": "What is the weather in Paris and Oslo?"}]


async def streamed(model, **options):
    """What a client sees of a stream and what is recorded of it, whatever the sizes of its chunks."""
    text, logprobs = "", []
    with art.Trajectory() as trajectory:
        chunks = await model.openai_client().chat.completions.create(
            model=model.name, stream=True, stream_options={"include_usage": True}, logprobs=True, **options
        )
        async for chunk in chunks:
            for choice in chunk.choices:
                text += choice.delta.content or ""
                logprobs += choice.logprobs.content if choice.logprobs else []
                finish = choice.finish_reason
    (turn,) = trajectory.sampled_turns()
    return text, finish, chunk.usage.completion_tokens, logprobs, turn.ids, turn.logprobs


async def whole(model, **options):
    with art.Trajectory() as trajectory:
        reply = await model.openai_client().chat.completions.create(
            model=model.name, logprobs=True, **options
        )
    (choice,), (turn,) = reply.choices, trajectory.sampled_turns()
    seen = choice.message.content or "", choice.finish_reason, reply.usage.completion_tokens
    return *seen, choice.logprobs.content, turn.ids, turn.logprobs


async def test_stop_strings_and_limits_cut_a_run_of_accepted_drafts_where_they_cut_plain_tokens(
    taught, tmp_path, device
):
    """The first reply is finished, so the n-gram drafter offers the later ones all of its tokens."""
    common = {
        "messages": QUESTION,
        "temperature": 0.3,
        "seed": 0,
        "top_logprobs": 2,
        "extra_body": NO_THINKING,
    }
    cases = [{"max_tokens": 60, "tools": TOOLS}, {"max_tokens": 60}, {"max_tokens": 13}]
    cases += [
        {"max_tokens": 60, "stop": stop} for stop in ("city", "ris\n</", ["Oslo", "never"], "Paris, France")
    ]
    cases += [{"max_tokens": 30, "extra_body": {"thinking_token_budget": budget}} for budget in (6, 3)]
    found = {}
    for speculate, depth in (("off", None), ("ngram", 7)):
        async with new_backend(tmp_path, device=device, speculate=speculate, draft_depth=depth) as backend:
            model = await new_model(backend, taught)
            found[speculate] = [
                await read(model, **common | case) for case in cases for read in (whole, streamed)
            ]
            counts = backend._runtimes[taught].stats()
    assert found["ngram"] == found["off"]
    assert counts["accepted_drafts"] > counts["sampled_tokens"] / 2
    lengths = [len(ids) for *_, ids, _ in found["off"][::2]]
    assert lengths[2] == 13 and lengths[3] < lengths[4] < lengths[5] < lengths[6] == lengths[1]


@pytest.mark.parametrize("drafter", ["ngram", pytest.param("mtp", marks=pytest.mark.slow)])
async def test_a_run_trains_the_same_adapter_with_and_without_drafts(
    checkpoint, taught, tmp_path, drafter, device
):
    async def attempt(model, member):
        with art.Trajectory(reward=member) as trajectory:
            await ask(model, f"What time is it in {CITIES[member]}?", max_tokens=30, temperature=1.5)
        return trajectory

    base_model = taught if drafter == "ngram" else checkpoint("qwen3.5-published")
    trained, rows = {}, {}
    for speculate, depth in (("off", None), (drafter, 3)):
        async with new_backend(tmp_path, device=device, speculate=speculate, draft_depth=depth) as backend:
            model = await new_model(backend, base_model, speculate)
            for _ in range(2):
                group = art.trajectory_group(attempt(model, member) for member in range(4))
                groups = await art.gather_trajectory_groups([group])
                result = await backend.train(model, groups, learning_rate=1e-3, verbose=False)
                assert result.metrics["trained/updates"] and result.metrics["parity/logprob_gap_max"] == 0
            trained[speculate], rows[speculate] = tensors(model._run, 2), result.metrics
    assert trained[drafter] == trained["off"]
    assert 0 < rows[drafter]["throughput/draft_acceptance"] < 1
    assert "throughput/draft_acceptance" not in rows["off"]
