"""The helpers that ART's notebooks import, called as those notebooks call them."""

import json

import pydantic
import pytest
from fastapi import FastAPI, Request

import art_hipfire as art
from art_hipfire.mcp import generate_scenarios
from art_hipfire.mcp.generate_scenarios import preview_scenarios
from art_hipfire.server import Listener
from art_hipfire.utils.litellm import convert_litellm_choice_to_openai
from art_hipfire.utils.logging import warn
from art_hipfire.utils.strip_logprobs import strip_logprobs
from tests.support.errand import ask, new_backend, new_model


class LitellmChoice(pydantic.BaseModel):
    """LiteLLM moves a choice's unknown fields into one of its own."""

    index: int
    finish_reason: str
    message: dict
    logprobs: dict
    provider_specific_fields: dict


async def test_converted_and_stripped_choices_still_train(tmp_path, checkpoint):
    async def rollout(reward):
        choice = await ask(model)
        moved = LitellmChoice(**choice.model_dump(), provider_specific_fields={"hipfire": choice.hipfire})
        converted = convert_litellm_choice_to_openai(moved)
        assert converted.message.content == choice.message.content
        trajectory = art.Trajectory(messages_and_choices=[converted], reward=reward, scenario=object())
        traced = strip_logprobs({"outputs": (trajectory, choice), "logprobs": 1})
        assert list(traced) == ["outputs"] and traced["outputs"][1].logprobs is None
        assert traced["outputs"][0].messages_and_choices[0].logprobs is None
        assert converted.logprobs.content[0].logprob == choice.logprobs.content[0].logprob
        return trajectory

    async with new_backend(tmp_path) as backend:
        model = await new_model(backend, checkpoint("llama"))
        groups = await art.gather_trajectory_groups([art.TrajectoryGroup(map(rollout, (0, 1)))])
        with pytest.warns(UserWarning, match="logprob_calculation_chunk_size has no effect"):
            result = await model.train(groups, _config={"logprob_calculation_chunk_size": 8})
    assert (result.metrics["trained/turns"], result.metrics["parity/logprob_gap_max"]) == (2, 0)


async def test_scenarios_come_from_openrouter_or_another_server(monkeypatch, capsys):
    app, requests = FastAPI(), []
    tasks = [{"task": "Is it\x1b raining?", "difficulty": 1}, {"task": "Plan a trip.", "difficulty": 4}]

    @app.post("/v1/chat/completions")
    async def write(request: Request):
        requests.append((await request.json(), request.headers["authorization"]))
        return {"choices": [{"message": {"role": "assistant", "content": json.dumps({"scenarios": tasks})}}]}

    tools = [{"name": "forecast", "description": "Weather.", "parameters": {}}]
    async with Listener(app) as on:
        monkeypatch.setenv("OPENROUTER_API_BASE", f"{on.url}/v1")
        monkeypatch.setenv("OPENROUTER_API_KEY", "for-openrouter")
        made = await generate_scenarios(tools, [], 2, False, generator_model="openai/o4-mini")
        with pytest.raises(ValueError, match="wrote 2 scenarios, not 3"):
            await generate_scenarios(
                tools, None, 3, generator_model="mine", generator_base_url=f"{on.url}/v1"
            )
    sent = [(body["model"], key) for body, key in requests]
    assert sent == [("openai/o4-mini", "Bearer for-openrouter"), ("mine", "Bearer unused")]
    assert json.loads(requests[0][0]["messages"][1]["content"])["tools"] == tools
    assert [{"task": one.task, "difficulty": one.difficulty} for one in made.scenarios] == tasks
    preview_scenarios(tasks, n=1)
    warn("Few tasks.")
    preview, line = capsys.readouterr().out.splitlines()
    assert preview == r"[1] Is it\x1b raining?" and line.endswith("warning Few tasks.")


@pytest.mark.slow
async def test_logged_runs_load_as_a_table_and_chart(tmp_path):
    from art_hipfire.utils.benchmarking.charts import percentage_comparison_bar_chart, training_progress_chart
    from art_hipfire.utils.benchmarking.load_trajectories import load_trajectories
    from art_hipfire.utils.benchmarking.types import BenchmarkModelKey

    for name, split, step, wins in [
        ("ours", "val", 0, [0, False]),
        ("ours", "train", 1, [0]),
        ("ours", "val", 2, [True, 0.5]),
        ("theirs", "val", 0, [1, 0]),
    ]:
        messages = [{"role": "user", "content": "Play."}]
        members = [art.Trajectory(messages_and_choices=messages, metrics={"win": win}) for win in wins]
        model = art.Model(name=name, project="p", base_path=tmp_path)
        await model.log([art.TrajectoryGroup([*members, ValueError()])], split, step=step)
    df = await load_trajectories(project_name="p", models=["ours", "theirs"], art_path=tmp_path)
    assert df["metric_win"].to_list() == [0, 0, 0, 1, 0.5, 1, 0] and df["group_number"].n_unique() == 4
    keys = [BenchmarkModelKey("ours", "Trained", "val"), "theirs"]
    figure = training_progress_chart(df, "win", models=keys, title="Wins", y_label="Rate")
    lines = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert lines == {"Trained": [0, 0.75], "theirs": [0.5, 0.5]}
    figure = percentage_comparison_bar_chart(df, "win", models=keys)
    assert [text.get_text() for text in figure.axes[0].texts] == ["75%, from 0%", "50%"]
    with pytest.raises(ValueError, match="theirs has no 'win' in the split 'train'"):
        training_progress_chart(df, "win", [BenchmarkModelKey("theirs", split="train")])
    with pytest.raises(FileNotFoundError, match="no run"):
        await load_trajectories("q", art_path=tmp_path)
