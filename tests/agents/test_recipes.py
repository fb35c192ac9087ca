"""Each recipe of docs/agents.md trains 32 concurrent rollouts, and every turn lands in its own."""

import os
import re
import subprocess
from contextlib import contextmanager

import pytest

import art_hipfire as art
from art_hipfire.server.listening import bind
from tests.docs.pages import ROOT
from tests.support.prompter import prompt_engine
from tests.support.scripted import xml_call
from tests.support.serving import thought, tokenizer_of

pytestmark = pytest.mark.slow
TOKENIZER = tokenizer_of("qwen3.5")


def town(prompt):
    return int(re.search(r"Town(\d+)", prompt)[1])


def answer(prompt):
    return f"It is {'sunny' if town(prompt) % 2 else 'dark'}."


def only_answer(prompt):
    return thought("hm", answer(prompt))


def call_then_answer(prompt):
    if "<tool_response>" in prompt:
        return only_answer(prompt)
    return thought("hm", xml_call("get_weather", city=f"Town{town(prompt)}"))


def call_then_submit(prompt):
    if "<tool_response>" in prompt:
        return thought("hm", xml_call("submit", answer=answer(prompt)))
    return call_then_answer(prompt)


async def train_32(backend, model, rollout, turns, branches=1):
    groups = await art.gather_trajectory_groups(
        art.trajectory_group(rollout(8 * group + member) for member in range(8)) for group in range(4)
    )
    for number, trajectory in enumerate(member for group in groups for member in group):
        assert [town(TOKENIZER.decode(turn.prompt_ids)) for turn in trajectory.sampled_turns()] == [
            number
        ] * turns
        assert (trajectory.reward, len(trajectory.branches())) == (number % 2, branches)
    metrics = (await backend.train(model, groups, verbose=False)).metrics
    assert (metrics["trained/trajectories"], metrics["trained/turns"]) == (32, 32 * turns)
    assert metrics["parity/tokens"] == metrics["sampled/tokens"] and metrics["parity/logprob_gap_max"] == 0
    assert metrics["history/rebuilt_turns"] == metrics["sampled/outside_requests"] == 0


@pytest.mark.parametrize(
    ("heading", "module", "respond", "turns", "branches"),
    [
        ("pydantic-ai", "pydantic_ai", call_then_answer, 2, 1),
        ("LiteLLM", "litellm", only_answer, 1, 1),
        ("DSPy", "dspy", call_then_submit, 2, 1),
        ("The Anthropic SDK", "anthropic", call_then_answer, 2, 1),
        ("MCP", "mcp", call_then_answer, 2, 1),
    ],
)
async def test_a_framework(
    backend, model, recipe, monkeypatch, tmp_path, heading, module, respond, turns, branches
):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    pytest.importorskip(module, reason="it is in the dependency group `clients`")
    prompt_engine(monkeypatch, TOKENIZER, respond)
    rollout = recipe(model, heading)["rollout"]
    await train_32(backend, model, lambda number: rollout(f"Town{number}"), turns, branches)


TASKSET = """
import verifiers.v1 as vf

__all__ = ["Towns"]


class Weather(vf.Task[vf.TaskData]):
    @vf.reward
    async def sunny(self, trace: vf.Trace) -> float:
        return float("sunny" in trace.last_reply)


class Towns(vf.Taskset[Weather]):
    def load(self):
        return [Weather(vf.TaskData(prompt=f"What is the weather in Town{n}?")) for n in range(32)]
"""


@contextmanager
def verifiers_server(folder):
    """Starts the page's command, and gives its port."""
    (folder / "towns.py").write_text(TASKSET)
    with bind("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    line = re.search(r"uv run --no-project.*\n.*8000", (ROOT / "docs/agents.md").read_text())[0]
    line = line.replace("TASKSET", "towns").replace("8000", str(port))
    env = os.environ | {"PYTHONPATH": str(folder), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        f"exec {line}", shell=True, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any(str(port) in line for line in server.stdout), "it ended before it listened"
            yield port
        finally:
            server.terminate()


@pytest.mark.exhaustive
async def test_a_verifiers_environment_in_its_own_process(backend, model, recipe, monkeypatch, tmp_path):
    prompt_engine(monkeypatch, TOKENIZER, only_answer)
    with verifiers_server(tmp_path) as port:
        await train_32(backend, model, recipe(model, "verifiers", port=port)["rollout"], turns=1)
