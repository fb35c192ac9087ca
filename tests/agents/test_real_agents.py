"""The real Codex, Claude Code and opencode, by the recipes of docs/agents.md.

They run only where they cannot call out:

unshare -rn sh -c 'ip link set lo up && uv run --no-sync pytest -m exhaustive -k real_agents'
"""

import re
import shutil
import socket
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import art_hipfire as art
from tests.support.errand import new_backend, new_model
from tests.support.prompter import prompt_engine
from tests.support.scripted import ScriptedSampler, json_call, xml_call
from tests.support.serving import thought, tokenizer_of

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
HEADINGS = {"codex": "Codex", "claude": "Claude Code", "opencode": "opencode"}
SHELL_TOOLS = {
    "codex": ("exec_command", "cmd"),
    "claude": ("Bash", "command"),
    "opencode": ("bash", "command"),
}


@pytest.fixture
def program(request):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("this needs a network namespace that has only loopback")
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param


def next_line(program, prompt, write_call, spellings):
    """Reads the note, rewrites it in the next of `spellings`, and says so."""
    tool, argument = SHELL_TOOLS[program]
    if tool not in prompt:
        return "A title"
    results = re.findall(r"<tool_response>(.*?)</tool_response>", prompt.partition("Fix the typo")[2], re.S)
    if not results:
        return write_call(tool, **{argument: "cat note.txt"})
    assert "Helo" in results[0]
    if len(results) == 1:
        return write_call(tool, **{argument: f"echo {next(spellings)} > note.txt"})
    return "Fixed."


def check(trajectory):
    assert (trajectory.exit_code, trajectory.stdout.strip()) == (0, "Fixed."), trajectory.logs
    (branch,) = [branch for branch in trajectory.branches() if branch.tools]
    assert [turn.history for turn in branch.turns] == ["new", "appended", "appended"]
    for before, after in zip(branch.turns, branch.turns[1:], strict=False):
        served = before.prompt_ids + before.ids
        assert after.prompt_ids[: len(served)] == served


@pytest.mark.parametrize("program", HEADINGS, indirect=True)
async def test_with_its_own_prompt_and_tools(program, tmp_path, checkpoint, recipe):
    tokenizer = tokenizer_of("qwen3.5")
    spellings = iter(["Hello", "Hello"])

    def respond(request):
        return thought("hm", next_line(program, tokenizer.decode(request.prompt), xml_call, spellings))

    async with new_backend(tmp_path) as backend:
        model = await new_model(backend, checkpoint())
        model._training().service.pipeline.sampler = ScriptedSampler(
            tokenizer, respond=respond, context=1 << 18
        )
        rollout = recipe(model, "A command-line agent", HEADINGS[program])["rollout"]
        trajectories = await art.gather_trajectories([rollout(), rollout()])
    for trajectory in trajectories:
        check(trajectory)
        assert trajectory.reward == 1
    first, second = (trajectory._opening() for trajectory in trajectories)
    assert first == second, "the two rollouts would be stored as different tasks"


@pytest.mark.parametrize("program", ["codex", "claude"], indirect=True)
async def test_a_group_trains_on_smollm2(program, tmp_path, smollm2, recipe, monkeypatch):
    """The agents' instructions and tools are cut down, to fit this model's context."""
    instructions = Path(tmp_path, "instructions.md")
    instructions.write_text("You fix files.")
    unused = ("multi_agent", "goals", "view_image", "sleep_tool")
    codex_options = [
        f'--config=model_instructions_file="{instructions}"',
        "--config=skills.bundled.enabled=false",
        *(f"--disable={feature}" for feature in unused),
    ]
    claude_options = ["--bare", "--tools", "Bash", "--system-prompt", instructions.read_text()]
    spellings = iter(["Hello", "Hallo"])

    async with new_backend(tmp_path, context=8192, slots=2) as backend:
        model = await new_model(backend, smollm2)
        tokenizer = AutoTokenizer.from_pretrained(smollm2)
        prompt_engine(monkeypatch, tokenizer, lambda prompt: next_line(program, prompt, json_call, spellings))
        names = recipe(model, "A command-line agent", HEADINGS[program])
        if program == "codex":
            whole = names["codex"]
            names["codex"] = lambda url: [*whole(url), *codex_options]
        else:
            names["claude"] += claude_options
        (group,) = await art.gather_trajectory_groups(
            [art.trajectory_group(names["rollout"]() for _ in "ab")]
        )
        for trajectory in group:
            check(trajectory)
        assert sorted(trajectory.reward for trajectory in group) == [0, 1]
        metrics = (await backend.train(model, [group], verbose=False)).metrics
    print(program, [turn.prompt_length for turn in group.trajectories[0].sampled_turns()], metrics)
    assert (metrics["trained/turns"], metrics["trained/updates"]) == (6, 1)
    assert metrics["parity/tokens"] == metrics["sampled/tokens"] and metrics["parity/logprob_gap_max"] == 0
