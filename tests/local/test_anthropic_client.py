"""A rollout on Anthropic's Messages, from `model.anthropic_client()` to the update."""

import art_hipfire as art
from tests.support import errand
from tests.support.serving import MESSAGES_WAYS, Talk


async def test_a_rollout_of_several_turns_trains_as_one_sequence_whole_or_streamed(backend, model):
    async def rollout(way):
        talk = Talk(model.anthropic_client(), way, None, [errand.TOOLS[0]["function"]], model.name)
        options = {"system": "Be brief.", "thinking": {"type": "disabled"}}
        call = await talk.ask("Paint it.", tool_choice={"type": "tool", "name": "paint"}, **options)
        await talk.answer(call, *["done"] * len(call.calls), max_tokens=3, **options)
        return art.Trajectory(reward=len(way))

    (group,) = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, MESSAGES_WAYS))])
    roles = [message["role"] for message in group.trajectories[0].messages()]
    assert roles[:4] == ["system", "user", "assistant", "tool"]
    metrics = (await backend.train(model, [group])).metrics
    assert (metrics["trained/turns"], metrics["trained/sequences"]) == (4, 2)
    assert metrics["history/rebuilt_turns"] == metrics["parity/logprob_gap_max"] == 0


async def test_a_model_that_is_served_elsewhere_has_a_client_of_each_sdk():
    model = art.Model(name="other", project="tests", inference_base_url="http://127.0.0.1:1/v1")
    client = model.anthropic_client()
    assert str(model.openai_client().base_url).rstrip("/") == "http://127.0.0.1:1/v1"
    assert str(client.base_url).rstrip("/") == "http://127.0.0.1:1" and model.anthropic_client() is client
