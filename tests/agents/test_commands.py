import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import art_hipfire as art
from art_hipfire.rewards.ruler import _as_attempt
from art_hipfire.rollouts.commands import supervisor
from hipfire_adapters.sampling import SamplerDeadError
from tests.support.policy import trained
from tests.support.scripted import Pause, xml_call
from tests.support.serving import CHAT_TOOLS, thought, until

# `ask` continues the conversation `messages` with a text, or with the result of its last call.
PRELUDE = f"""
import http.client, json, os, sys, time
TOOLS = {CHAT_TOOLS!r}
def post(variable, route, **body):
    _, _, host, path = os.environ[variable].split("/", 3)
    connection = http.client.HTTPConnection(host)
    connection.request("POST", f"/{{path}}{{route}}", json.dumps({{"model": "its-default", **body}}))
    return json.load(connection.getresponse())
def ask(text, messages=(), **fields):
    calls = messages[-1].get("tool_calls") if messages else None
    role = {{"role": "tool", "tool_call_id": calls[0]["id"]}} if calls else {{"role": "user"}}
    messages = [*messages, {{"content": text, **role}}]
    reply = post("OPENAI_BASE_URL", "/chat/completions", messages=messages, **fields)
    return [*messages, reply["choices"][0]["message"]]
"""
# Prints the pids of three sleepers: one in the group, one in a session of its own, and an orphan.
CHILDREN = "sleep 600 & echo $!; setsid sleep 600 & echo $!; (setsid env -i sleep 600 & echo $!)"
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over orphans")


def agent(code):
    return [sys.executable, "-S", "-c", PRELUDE + code]


def alive(pids):
    return [pid for pid in pids.split() if Path("/proc", pid).exists()]


async def test_a_group_of_commands_trains_under_any_model_name(backend, model):
    async def rollout(number):
        code = f"""
ask("then", ask("first {number}", max_tokens=4), max_tokens=4)
post("ANTHROPIC_BASE_URL", "/v1/messages", messages=[dict(role="user", content=input())], max_tokens=4)
open("made", "w").close()
print(os.getcwd())"""
        trajectory = await art.run_command(model, agent(code), input=f"last {number}\n")
        trajectory.reward = number
        return trajectory

    (group,) = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, range(2)))])
    for number, trajectory in enumerate(group):
        assert trained(trajectory) == [f"first {number}", "then", f"last {number}"], trajectory.stderr
        assert (trajectory.exit_code, trajectory.stopped_by) == (0, None)
        assert not Path(trajectory.stdout.strip()).parent.exists()
    metrics = (await backend.train(model, [group], verbose=False)).metrics
    assert (metrics["trained/turns"], metrics["parity/logprob_gap_max"]) == (6, 0)
    await model.log([group])


async def test_no_key_or_login_is_handed_on(model, monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "HF_TOKEN", "ANY_NAME"):
        monkeypatch.setenv(name, "secret")
    command = agent("print(json.dumps([dict(os.environ), os.listdir(os.environ['HOME']), sys.argv[1]]))")
    trajectory = await art.run_command(model, lambda url: [*command, url], env={"MINE": "$HOME {url}"})
    env, home, url = json.loads(trajectory.stdout)
    assert "secret" not in env.values() and home == []
    assert (env["MINE"], env["OPENAI_BASE_URL"], env["PATH"]) == ("$HOME {url}", url, os.environ["PATH"])

    for error, problem, command, options in [
        (ValueError, "OPENAI_API_KEY.* your keys", ["true"], {"env": os.environ}),
        (ValueError, "name", ["true"], {"env": {"A=B": "c"}}),
        (ValueError, "null", ["true", "\0"], {}),
        (ValueError, "timeout", ["true"], {"timeout": 0}),
        (ValueError, "max_requests", ["true"], {"max_requests": 0}),
        (TypeError, "list of arguments", "echo hello", {}),
        (FileNotFoundError, "no-such-agent", ["no-such-agent"], {}),
        (FileNotFoundError, "gone", ["true"], {"cwd": tmp_path / "gone"}),
    ]:
        with pytest.raises(error, match=problem):
            await art.run_command(model, command, **options)


@linux
async def test_a_bad_command_costs_its_own_rollout_and_leaves_no_process(model, sampler, caplog):
    def shell(rest, **options):
        return art.run_command(model, ["sh", "-c", f"{{ {CHILDREN}; }} >&2; {rest}"], **options)

    descriptors = len(os.listdir("/proc/self/fd"))
    *bad, endless, good = await art.gather_trajectories(
        [
            shell("exit 0"),
            shell("kill -SEGV $$"),
            shell("exec sleep 600", timeout=1),
            shell("exec yes", max_output=1 << 20, input="unread" * 100_000),
            art.run_command(model, agent("while True: ask('again')"), max_requests=3),
            art.run_command(model, agent("ask('one'); ask('two')")),
        ]
    )
    assert [(one.exit_code, one.stopped_by) for one in bad] == [
        (0, None),
        (-signal.SIGSEGV, None),
        (-signal.SIGTERM, "timeout"),
        (-signal.SIGTERM, "max_output"),
    ]
    assert all(len(one.stderr.split()) == 3 and not alive(one.stderr) for one in bad)
    assert len(bad[3].stdout + bad[3].stderr) == 1 << 20 and len("".join(bad[3].logs)) < 5000
    assert caplog.text.count("No turn was sampled for sh") == 4
    assert (trained(endless), endless.stopped_by) == (["again"] * 3, "max_requests")
    assert trained(good) == ["one", "two"] and not good.metrics["command_failed"]
    await until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors + 1)  # the port


@linux
@pytest.mark.slow
async def test_cancelling_kills_even_what_ignores_sigterm(model, tmp_path):
    pids = tmp_path / "pids"
    command = ["sh", "-c", f"trap '' TERM; {{ {CHILDREN}; echo $$; }} > new; mv new pids; sleep 600"]
    task = asyncio.create_task(art.run_command(model, command, cwd=tmp_path))
    await until(pids.exists)
    assert len(alive(pids.read_text())) == 4
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not alive(pids.read_text())


@linux
async def test_the_death_of_the_script_ends_the_command(tmp_path):
    script = f"""
import json, socket, subprocess, sys, time
near, far = socket.socketpair()
subprocess.Popen([sys.executable, "-IS", {supervisor.__file__!r}, str(far.fileno())], pass_fds=[far.fileno()])
line = "{{ {CHILDREN}; }} > pids; echo $(cat pids) $$; sleep 600"
near.sendall(json.dumps(dict(args=["sh", "-c", line])).encode() + b"\\n")
time.sleep(600)"""
    with subprocess.Popen(
        [sys.executable, "-S", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as parent:
        pids = parent.stdout.readline()
        running = alive(pids)
        parent.kill()
    assert len(running) == 4
    await until(lambda: not alive(pids))


async def test_waiting_for_the_model_is_not_timed_and_a_dead_one_raises(model, sampler):
    pause = Pause()
    sampler.say([pause, thought("hm", "Late.")], [SamplerDeadError("gone")])
    task = asyncio.create_task(art.run_command(model, agent("ask('slow')"), timeout=1.5))
    await pause.reached.wait()
    await asyncio.sleep(1.6)
    pause.resume.set()
    assert ((await task).stopped_by, trained(await task)) == (None, ["slow"])
    with pytest.raises(SamplerDeadError):
        await art.gather_trajectories([art.run_command(model, agent("ask('dead')"))], max_exceptions=1)


async def test_branches_and_the_choice_among_them(model, sampler, recipe):
    call = thought("hm", xml_call("stock", sku="a"))
    sampler.say(call, *[thought("hm", "Yes.")] * 3, call)
    code = """
main = ask("task", tools=TOOLS)
ask("title")
ask("sub 2", ask("sub 1"))
main = ask("result 1", main, tools=TOOLS, parallel_tool_calls=False)
main = ask("result 2", main, tools=TOOLS)
ask("aside", main)
main = ask("summarise", ask("more", main, tools=TOOLS))
ask("go on", [dict(role="user", content="summary"), main[-1]], tools=TOOLS)
ask("late title")"""

    async def rollout(choose):
        trajectory = await art.run_command(model, agent(code))
        choose(trajectory)
        return trajectory

    (trajectory,) = await art.gather_trajectories([rollout(lambda _: None)])
    assert [(len(branch.turns), branch.messages[-2]["content"]) for branch in trajectory.branches()] == [
        (5, "summarise"),
        (1, "title"),
        (2, "sub 2"),
        (1, "aside"),
        (1, "go on"),
        (1, "late title"),
    ]
    judged = _as_attempt(trajectory)
    assert judged["messages"][-2]["content"] == "go on" and judged["tools"]
    sides = [messages[-2]["content"] for messages in judged["side_conversations"]]
    assert sides == ["summarise", "title", "sub 2", "aside", "late title"]

    trajectory.turn_rewards = [1, 2, 3, 4, 5]
    recipe(model, "Side requests, sub-agents and compaction")["drop_side_requests"](trajectory)
    assert trained(trajectory) == ["task", "result 1", "result 2", "more", "summarise", "go on"]
    assert (trajectory.turn_rewards, trajectory.metrics["dropped_turns"]) == ([1, 5], 5)

    (emptied,) = await art.gather_trajectories([rollout(lambda trajectory: trajectory.keep_branches([]))])
    assert emptied.sampled_turns() == []
    with pytest.raises(ValueError, match="another trajectory"):
        emptied.keep_branches(trajectory.branches())


async def test_several_commands_make_one_trajectory(model, sampler):
    async def rollout():
        await art.run_command(model, agent("ask('plan')"))
        with art.no_capture():
            await art.run_command(model, agent("ask('judge')"))
        acting = asyncio.create_task(art.run_command(model, agent("ask('act')")))
        with art.no_capture():  # The command was started outside this block.
            await acting
        return art.Trajectory()

    (trajectory,) = await art.gather_trajectories([rollout()])
    assert trained(trajectory) == ["plan", "act"]
