"""Runs to look at, a viewer on a free port, and a browser."""

import asyncio
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from fastapi.testclient import TestClient

import art_hipfire as art
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory
from art_hipfire.runs.writer import RunWriter
from art_hipfire.server.listening import Listener
from art_hipfire.viewer.app import create_app
from hipfire_adapters.common.records import Message
from hipfire_adapters.history.observation import Certificate, Observation
from hipfire_adapters.sampling import SamplingParams

STORED = Path(__file__).parents[1] / "runs" / "stored" / "v1"
RUN, WEATHER, ERRAND = (f"tests/models/{name}" for name in ("run", "weather", "errand"))
QUESTION = "What is the weather in Paris and Oslo?"
# Each task's two rewards at steps 1, 2 and 3. A task is named after its kind.
COURSES = {
    "learned": [(0, 1), (0, 4), (4, 4)],
    "lost": [(4, 3.996), (4, 0), (1, 0)],
    "never": [(0, 0), (1, 3), (3, 3)],
    "always": [(4, 4), (4, 4), (4, 4)],
    "mixed": [(4, 0), (0, 0), (0, 4)],
}
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


async def train(base_model, path):
    """Group 0 makes parallel calls, 1 serial ones, and 2 calls under a grammar. 3 is tied, and one fails."""
    from tests.support import errand, taught

    async def rollout(reward, **options):
        trajectory = art.Trajectory(
            messages_and_choices=[{"role": "user", "content": QUESTION}], reward=reward
        )
        trajectory.tools, results = taught.TOOLS, iter(["sunny", "foggy"])
        options = {"max_tokens": 120, "temperature": 0.2, "extra_body": {}, "tools": taught.TOOLS} | options
        for _ in range(3):
            choice = await errand.ask(model, messages=trajectory.messages(), **options)
            options.pop("tool_choice", None)
            trajectory.messages_and_choices.append(choice)
            if not (calls := choice.message.tool_calls):
                break
            trajectory.messages_and_choices += [
                {"role": "tool", "tool_call_id": call.id, "content": next(results, "windy")} for call in calls
            ]
        return trajectory

    async def failure():
        await rollout(1)
        raise ValueError("no forecast")

    async with errand.new_backend(path, context=2048) as backend:
        model = await errand.new_model(backend, base_model, "weather", lora_config={"rank": 2})
        kinds = ({}, {"parallel_tool_calls": False}, {"tool_choice": "required"})
        groups = await art.gather_trajectory_groups(
            [
                *(art.trajectory_group([rollout(0, **kind), rollout(1, **kind)]) for kind in kinds),
                art.trajectory_group(
                    [rollout(1), rollout(1), failure()], metadata={"day": 3}, return_exceptions=True
                ),
            ]
        )
        result = await backend.train(model, groups, learning_rate=1e-5, verbose=False)
        await model.log(groups, split="train", metrics=result.metrics, step=result.step)
        await model.log([await rollout(0.5, temperature=0)], split="val")


@contextmanager
def writer(root, name="run", project="tests", **about):
    """Writes a run without a model."""
    found = RunWriter(Run.at(root, project, name))
    try:
        if not found.run.description_file.exists():
            found.describe({"name": name, "run_name": name, "project": project} | about)
        yield found
    finally:
        found.close()


@contextmanager
def serving(root, sock=None, **options):
    """The viewer's URL. It runs on a thread, since Playwright has this one's event loop."""
    loop = asyncio.new_event_loop()

    async def start():
        return Listener(create_app(root, **options), sock, grace=1)

    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        listener = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield listener.url
        finally:
            asyncio.run_coroutine_threadsafe(listener.close(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--no-first-run", *_OFFLINE]
        )
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def watched_page(browser, width=1280, height=800):
    """A page on which any script error, or request beyond the viewer, fails the test."""
    page, faults = browser.new_page(viewport={"width": width, "height": height}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda sent: urlsplit(sent.url).hostname == "127.0.0.1" or faults.append(sent.url))
    try:
        yield page
    finally:
        page.close()
        assert faults == []


def turn(ids=(1,), prompt=(0,), content="", **fields):
    """An observation for a run that is written without a model."""
    usual = {
        "logprobs": (-1.0,) * len(ids),
        "params": SamplingParams(max_tokens=64),
        "message": Message("assistant", content),
        "certificate": Certificate(complete=True, reasoning=False),
        "history": "new",
        "finish_reason": "stop",
        "version": 0,
        "model": "run",
    }
    names = {"id": "obs", "turn": "turn", "index": 0, "session": "session"}
    return Observation(prompt_ids=tuple(prompt), ids=tuple(ids), **names | usual | fields)


def attempt(task, reward, **fields):
    """A rollout of the task with this id, for a run that is written without a model."""
    messages = [{"role": "user", "content": f"Do {task}."}]
    return StoredTrajectory(reward=reward, messages=messages, metadata={"task_id": task}, **fields)


def write_courses(root):
    """Writes a run of the tasks in `COURSES`."""
    with writer(root) as run:
        for index in range(3):
            groups = [
                StoredGroup(
                    [attempt(task, reward, metrics={"missed": 4 - reward}) for reward in course[index]]
                )
                for task, course in COURSES.items()
            ]
            run.log_trajectories("train", index + 1, groups)
            run.log(index + 1, {"train/reward": index, "train/missed": 4 - index, "train/exception_rate": 0})


def reader(root, **options):
    """`get(route, status, **query)` gives the JSON of the viewer's answer, with no socket between."""
    client = TestClient(create_app(root, **options), "http://localhost")

    def get(route, status=200, **query):
        response = client.get(f"/api/{route}", params=query)
        assert response.status_code == status, response.text
        return response.json()

    return get


def store(root, *members, **about):
    """Writes a run of one group, and gives the query for its first rollout."""
    with writer(root, **about) as run:
        run.log_trajectories("train", 1, [StoredGroup(list(members))])
    return {"run": RUN, "step": 1, "split": "train", "group": 0, "rollout": 0}
