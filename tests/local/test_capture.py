"""Which turns belong to a trajectory, and which seeds they get."""

import asyncio
from types import SimpleNamespace

import openai
import pytest

import art_hipfire as art
from tests.support import errand
from tests.support.errand import ask, new_backend, new_model, remark, remarks


def ids(trajectory):
    return [turn and turn.id for turn in trajectory._turns()]


def of(*choices):
    return [choice.hipfire["observation"] for choice in choices]


def tokens(groups):
    return [tuple(turn.ids for turn in trajectory._turns()) for group in groups for trajectory in group]


async def test_a_block_captures_its_own_turns_and_those_of_its_tasks(model):
    with art.Trajectory() as outer:
        first = await ask(model, "One")
        with art.no_capture():
            await ask(model, "A judge's question")
        inner = await art.trajectory(ask(model, "A helper's question"))
        last = await asyncio.create_task(ask(model, "Two", tools=errand.TOOLS, tool_choice="none"))
    await ask(model, "After")
    assert ids(outer) == of(first, last) and len(ids(inner)) == 1
    assert [message["content"] or "" for message in outer.messages()] == ["Two", last.message.content or ""]
    assert outer._tools()[0]["function"]["parameters"] == errand.TOOLS[0]["function"]["parameters"]


async def test_choices_are_trained_once_and_dicts_are_context(backend, model):
    async def rollout(reward):
        kept, echoed, aside = [await ask(model, text) for text in ("One", "Two", "Three")]
        trajectory = art.Trajectory(
            messages_and_choices=[kept, echoed.message.model_dump()],
            additional_histories=[art.History(messages_and_choices=[kept, aside])],
            reward=reward,
        )
        return trajectory.model_copy(deep=True) if reward else art.Trajectory(**trajectory.model_dump())

    async def only_dicts():
        return art.Trajectory(messages_and_choices=[(await ask(model)).message.model_dump()], reward=9)

    group = await art.trajectory_group([rollout(0), rollout(1), only_dicts()])
    metrics = (await backend.train(model, [group])).metrics
    assert (metrics["trained/turns"], metrics["trained/sequences"]) == (4, 4)
    assert (metrics["skipped/trajectories_no_turns"], metrics["parity/logprob_gap_max"]) == (1, 0)


async def test_a_group_from_one_request_and_rollouts_outside_any_gather(backend, model):
    async def best_of_n():
        reply = await model.openai_client().chat.completions.create(
            model=model.name, messages=[{"role": "user", "content": "Hi"}], n=4, max_tokens=3
        )
        return art.TrajectoryGroup(
            art.Trajectory(messages_and_choices=[c], reward=c.index) for c in reply.choices
        )

    groups = await art.gather_trajectory_groups([best_of_n()])
    groups.append(art.TrajectoryGroup(await asyncio.gather(remark(model, 0), remark(model, 1))))
    assert (await backend.train(model, groups)).metrics["trained/turns"] == 6


async def test_streams_and_the_responses_api_are_captured(backend, model):
    client = model.openai_client()

    async def streamed():
        messages = [{"role": "user", "content": "Hi"}]
        async with client.chat.completions.stream(
            model=model.name, messages=messages, max_tokens=3
        ) as stream:
            await stream.until_done()
            return art.Trajectory(messages_and_choices=stream.current_completion_snapshot.choices, reward=1)

    async def responses():
        await client.responses.create(model=model.name, input="Hi", max_output_tokens=16)
        return art.Trajectory(reward=0)

    metrics = (await backend.train(model, [await art.trajectory_group([streamed(), responses()])])).metrics
    assert (metrics["trained/turns"], metrics["parity/logprob_gap_max"]) == (2, 0)


async def test_a_client_with_only_a_url_is_captured(backend, model):
    async def rollout(reward):
        url = model.inference_base_url
        assert url.startswith("http://127.0.0.1:")
        async with openai.AsyncOpenAI(base_url=url, api_key=model.inference_api_key) as client:
            await ask(model, client=client)
        return art.Trajectory(reward=reward)

    groups = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, (0, 1)))])
    async with openai.AsyncOpenAI(base_url=model.inference_base_url, api_key="unused") as shared:
        groups += await remarks(model, [0, 1], client=shared)
    assert (await backend.train(model, groups)).metrics["trained/turns"] == 4


async def test_a_foreign_choice_is_counted_and_never_retokenised(backend, model):
    groups = await remarks(model, [0, 1, 2])
    message = openai.types.chat.ChatCompletionMessage(role="assistant", content="From elsewhere")
    foreign = openai.types.chat.chat_completion.Choice(index=0, finish_reason="stop", message=message)
    groups[0].trajectories[0].messages_and_choices[-1] = foreign
    metrics = (await backend.train(model, groups)).metrics
    assert (metrics["skipped/turns_unrecorded"], metrics["trained/turns"]) == (1, 2)


async def test_a_failed_attempt_leaves_no_turns(model):
    choices = []

    @art.retry(delay=0)
    async def rollout():
        choices.append(await ask(model))
        if len(choices) < 3:
            raise OSError("the sandbox went away")
        return art.Trajectory()

    (trajectory,) = await art.gather_trajectories([rollout()])
    assert ids(trajectory) == of(choices[-1])
    assert len({tuple(choice.token_ids) for choice in choices}) == 3


async def test_members_groups_steps_and_repeats_all_differ(backend, model):
    drawn = tokens(await remarks(model, [0] * 4, [0] * 4)) + tokens(await remarks(model, [0] * 4))
    await backend.train(model, [])
    drawn += tokens(await remarks(model, [0] * 4))
    assert len(set(drawn)) == 16


async def test_sessions_end_with_their_rollouts(backend, model):
    (group,) = await remarks(model, [0, 1])
    service = backend._services[model.base_model]
    for trajectory in group:
        (turn,) = trajectory._turns()
        assert service.find(turn.session, turn.id) is None


async def test_a_choice_that_is_added_after_its_block_has_its_record(model):
    with art.Trajectory() as trajectory:
        choice = await ask(model)
    trajectory.messages_and_choices.append(choice)
    assert ids(trajectory) == of(choice)


async def test_a_choice_as_litellm_rebuilds_it_is_trained(backend, model):
    async def rollout(reward):
        choice = await ask(model)
        rebuilt = SimpleNamespace(
            message=choice.message, finish_reason="length", provider_specific_fields=choice.model_extra
        )
        return art.Trajectory(messages_and_choices=[rebuilt], reward=reward)

    result = await backend.train(model, [await art.trajectory_group(map(rollout, (0, 1)))])
    assert (result.metrics["trained/turns"], result.metrics["skipped/turns_unrecorded"]) == (2, 0)


async def test_a_blocking_attempt_that_is_repeated_is_not_captured(model):
    choices, loop = [], asyncio.get_running_loop()

    @art.retry(delay=0)
    def flaky():
        choices.append(asyncio.run_coroutine_threadsafe(ask(model), loop).result())
        assert len(choices) == 2

    with art.Trajectory() as trajectory:
        await asyncio.to_thread(flaky)
    assert ids(trajectory) == of(choices[1])


@pytest.mark.parametrize("url", ["read once", "read for each conversation", "private", "private headers"])
async def test_a_program_with_several_conversations_beside_a_rollout_in_process(model, url):
    both = asyncio.Barrier(2)

    def converse(url, headers):
        with openai.OpenAI(base_url=url, api_key="unused", default_headers=headers) as client:
            client.responses.create(model=model.name, input="Hi.", max_output_tokens=1)

    async def outside():
        headers = None
        if url == "private headers":
            first, headers = model.shared_base_url(), model.session_headers(private=True)
        else:
            first = model.private_base_url() if url == "private" else model.inference_base_url
        for base_url in (first, model.inference_base_url if url == "read for each conversation" else first):
            await asyncio.get_running_loop().run_in_executor(None, converse, base_url, headers)
        await both.wait()

    async def inside():
        await ask(model, max_tokens=1)
        await both.wait()

    gather = art.gather_trajectories([art.trajectory(outside()), art.trajectory(inside())])
    if url == "read once":
        with pytest.raises(art.CaptureError, match="private_base_url"):
            await gather
    else:
        assert [len(trajectory.sampled_turns()) for trajectory in await gather] == [2, 1]


async def test_a_backend_takes_other_limits(checkpoint, tmp_path):
    async with new_backend(tmp_path, limits={"max_stops": 17}) as backend:
        model = await new_model(backend, checkpoint("qwen3"))
        stops = [f"stop {number}" for number in range(18)]
        assert (await ask(model, stop=stops[:17], max_tokens=1)).finish_reason
        with pytest.raises(openai.BadRequestError, match="stop"):
            await ask(model, stop=stops)
