import asyncio
import json
from collections import Counter

import openai
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import art_hipfire as art
from art_hipfire.rewards import ruler, ruler_score_group
from art_hipfire.server import Listener, in_process_client
from tests.support.errand import NO_THINKING, ask, new_backend, new_model, remark

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a number."}]


class Judge:
    """A server that scores an attempt by the number that it ends on, after any `replies` it was given."""

    def __init__(self, *replies):
        self.replies, self.requests, self.keys, self.app = list(replies), [], [], FastAPI()
        self.app.post("/v1/chat/completions")(self.complete)
        self.client = in_process_client(self.app, max_retries=0)

    async def complete(self, request: Request):
        self.requests.append(await request.json())
        self.keys.append(request.headers["authorization"])
        reply = self.replies.pop(0) if self.replies else self.fair()
        if reply is None:  # says nothing until the client leaves
            await request.receive()
        if not isinstance(reply, str | tuple):
            return reply
        text, finish = (reply, "stop") if isinstance(reply, str) else reply
        return {"choices": [{"finish_reason": finish, "message": {"role": "assistant", "content": text}}]}

    def case(self):
        return json.loads(self.requests[-1]["messages"][1]["content"])

    def said(self):
        return {number: one["messages"][-1]["content"] for number, one in self.case()["attempts"].items()}

    def fair(self):
        backwards = reversed(self.said().items())
        return json.dumps({n: {"explanation": f"said {text}", "score": float(text)} for n, text in backwards})


def attempt(number, **fields):
    messages = [*QUESTION, {"role": "assistant", "content": str(number)}]
    return art.Trajectory(messages_and_choices=messages, **fields)


def group_of(*numbers):
    return art.TrajectoryGroup(map(attempt, numbers))


def second(score):
    return f'{{"1": {{"explanation": "", "score": 1}}, "2": {{"explanation": "", "score": {score}}}}}'


async def test_scores_go_back_to_their_trajectories_and_nothing_else_is_lost():
    class Tagged(art.Trajectory):
        tag: str

    members = [Tagged(**dict(attempt(n, reward=7, metrics={"m": n})), tag=str(n)) for n in (0.3, 1, 0, 0.6)]
    group = art.TrajectoryGroup([*members, ValueError("lost")], metadata={"task": 1})
    scored = await ruler_score_group(group, "judge", client=Judge().client)
    assert [(t.reward, t.tag) for t in scored] == [(0.3, "0.3"), (1, "1"), (0, "0"), (0.6, "0.6")]
    assert scored.trajectories[0].metrics == {"m": 0.3, "independent_reward": 7, "ruler_score": 0.3}
    assert scored.trajectories[0].logs == ["RULER explanation: said 0.3"]
    assert (scored.metadata, scored.exceptions) == (group.metadata, group.exceptions)
    assert [(t.reward, list(t.metrics), t.logs) for t in group] == [(7, ["m"], [])] * 4


async def test_every_member_is_shown_first_about_equally_often_and_repeatably():
    judge, firsts = Judge(), Counter()
    for trial in range(60):
        numbers = [(trial + 100 * place) / 1000 for place in range(3)]
        await ruler_score_group(group_of(*numbers), "judge", client=judge.client)
        firsts[numbers.index(float(judge.said()["1"]))] += 1
    assert min(firsts[place] for place in range(3)) >= 10
    await ruler_score_group(group_of(*numbers), "judge", client=judge.client)
    assert judge.requests[-1] == judge.requests[-2]


async def test_the_judge_sees_shared_parts_once_and_equal_attempts_once():
    def calling(call_id, reasoning, number, **fields):
        call = {"id": call_id, "type": "function", "function": {"name": "roll", "arguments": "{}"}}
        turn = {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call_id, "content": number}
        return art.Trajectory(messages_and_choices=[*QUESTION, turn, result], tools=tools, **fields)

    judge, tools = Judge(), [{"type": "function", "function": {"name": "roll"}}]
    aside = art.History(messages_and_choices=[{"role": "user", "content": 'Dé "}] 2'}])
    members = [calling("a", "SECRET", "0.5"), calling("b", "hm", "0.5", metadata={"answer": "SECRET"})]
    group = art.TrajectoryGroup([*members, calling("c", "", "1", additional_histories=[aside])])
    scored = await ruler_score_group(group, "judge", rubric="High {numbers} win.", client=judge.client)
    assert [t.reward for t in scored] == [0.5, 0.5, 1]
    assert judge.case()["shared"] == {"tools": tools, "messages": QUESTION}
    asides = {
        one["messages"][-1]["content"]: one.get("side_conversations")
        for one in judge.case()["attempts"].values()
    }
    assert asides == {"0.5": None, "1": [aside.messages()]} and len(judge.said()) == 2
    assert "SECRET" not in str(judge.requests) and "High {numbers} win." in str(judge.requests)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        *[(second(bad), "attempt 2 needs") for bad in ("1.5", "-0.1", "NaN", "null", "true", '"0.5"')],
        ('{"1": 1, "2": 0}', "attempt 1 needs"),
        ('{"1": {"explanation": "", "score": 1}}', "exactly the attempts 1, 2"),
        (second(0).replace('"2"', '"3"'), "exactly the attempts 1, 2"),
        (second(0).replace('"2"', '"1"'), "repeats a key"),
        ("[]", "exactly the attempts"),
        ("Both are fine.", "not JSON"),
        ((second(0), "length"), "token limit"),
        ({"choices": []}, "no choices"),
    ],
)
async def test_an_unusable_reply_is_asked_for_again_and_never_becomes_a_reward(reply, cause):
    scored = await ruler_score_group(group_of(0.2, 0.4), "judge", client=Judge(reply, reply).client)
    assert [t.reward for t in scored] == [0.2, 0.4]
    with pytest.raises(ValueError, match=cause):
        await ruler_score_group(group_of(0.2, 0.4), "judge", client=Judge(*[reply] * 3).client)


async def test_plain_conversations_fenced_json_and_an_empty_group():
    judge = Judge(f"```json\n{second(1)}\n```")
    for expected in ([1, 1], [0.9, 0.1]):
        scores = await ruler([attempt(0.9).messages(), attempt(0.1).messages()], "j", client=judge.client)
        assert [(s.trajectory_id, s.score) for s in scores] == list(zip("12", expected, strict=True))
    assert len(await ruler_score_group(group_of(), "judge", client=judge.client)) == 0
    assert len(judge.requests) == 2


async def test_swallowing_drops_a_failed_group_but_no_cancellation_or_wrong_argument(caplog):
    def score(judge, params=None):
        return ruler_score_group(group_of(0, 1), "j", params, client=judge.client, swallow_exceptions=True)

    assert await score(Judge(JSONResponse({"error": {"message": "busy"}}, 500))) is None
    assert "busy" in caplog.text
    for params, name in (
        ({"caching": True}, "caching"),
        ({"n": 2}, "honour n"),
        ({"api_key": "k"}, "api_key"),
    ):
        with pytest.raises(TypeError, match=name):
            await score(Judge(), params)
    with pytest.raises(ValueError, match="no address for the judge 'acme/large'"):
        await ruler_score_group(group_of(0, 1), "acme/large", swallow_exceptions=True)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(score(Judge(None)), 0.05)


async def test_each_way_to_name_a_judge_reaches_it_with_the_right_key(monkeypatch):
    judge = Judge()
    async with Listener(judge.app) as listener:
        url = f"{listener.url}/v1"
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
        for provider in ("OPENROUTER", "WANDB"):
            monkeypatch.setenv(f"{provider}_API_BASE", url)
            monkeypatch.setenv(f"{provider}_API_KEY", f"for-{provider.lower()}")
        served = art.Model(name="big", project="p", inference_base_url=url, inference_api_key="own")
        for name, params, sent, key in [
            ("openai/o3", None, "o3", "for-openai"),
            ("hosted_vllm/Qwen/Q", {"api_base": url, "temperature": 0}, "Qwen/Q", "unused"),
            ("Qwen/Q", {"base_url": url, "api_key": "given"}, "Qwen/Q", "given"),
            (served, None, "big", "own"),
            ("openrouter/openai/o3", None, "openai/o3", "for-openrouter"),
            ("wandb/Qwen/Q", {"api_key": "given"}, "Qwen/Q", "given"),
            ("wandb/Qwen/Q", {"api_base": url}, "wandb/Qwen/Q", "unused"),
        ]:
            assert [t.reward for t in await ruler_score_group(group_of(1, 0), name, params)] == [1, 0]
            assert (judge.requests[-1]["model"], judge.keys[-1]) == (sent, f"Bearer {key}")
        await served.openai_client().close()
        monkeypatch.delenv("WANDB_API_KEY")
        with pytest.raises(ValueError, match="set WANDB_API_KEY"):
            await ruler_score_group(group_of(1, 0), "wandb/Qwen/Q", swallow_exceptions=True)
    assert judge.requests[1]["temperature"] == 0


async def test_our_engine_judges_and_its_verdicts_are_not_trained_on(tmp_path, checkpoint):
    async def captured(model):
        await ask(model)
        return art.Trajectory()

    async with new_backend(tmp_path, context=4096) as backend:
        model, params = await new_model(backend, checkpoint("llama")), {"extra_body": NO_THINKING}
        groups = await art.gather_trajectory_groups(
            [art.trajectory_group([remark(model, 0), remark(model, 0), captured(model)])],
            after_each=lambda group: ruler_score_group(group, model, params),
        )
        for index, trajectory in enumerate(groups[0]):
            # The weights are random, so only the grammar makes a score valid, and the scores may tie.
            assert 0 <= trajectory.reward == trajectory.metrics["ruler_score"] <= 1
            trajectory.reward += 2 * index
        metrics = (await backend.train(model, groups)).metrics
        assert (metrics["sampled/turns"], metrics["trained/updates"]) == (3, 1)

        client = model.openai_client()
        next(iter(backend._runtimes.values())).engine.close()
        with pytest.raises(openai.APIError) as caught:
            await ruler_score_group(groups[0], model.name, client=client, swallow_exceptions=True)
        assert caught.value.code == "sampler_dead"
