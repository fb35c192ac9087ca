"""Times the viewer on a run of 1,000 steps of 128 rollouts, in headless Chromium.

Needs Linux, and `chromium` on the PATH.

uv run python -m benchmarks.viewer
"""

import argparse
import json
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory, read_groups
from hipfire_adapters.common.records import Message, ToolCall
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.protocols.chat import write_message
from tests.viewer import support

GROUPS = 16
GROUP_SIZE = 8
DISTINCT_STEPS = 20  # Later steps copy these, which the viewer cannot tell: it reads and caches by file.
RARE = "Zürich"  # in one rollout of step 1, which a search reaches last
# Each search's fields, and whether it matches every rollout, one or none.
SEARCHES = {
    "a word in every last turn": ("q=finally", "all"),
    "a word in one rollout": (f"q={RARE}", "one"),
    "a word that is only a JSON key": ("q=function", "none"),
    "a tool, a finish reason and a reward": ("tool=lookup&finish=stop&min=0", "all"),
}
ALLOWED_SECONDS = {"the run opens": 2.0, "first results": 2.0, "all results": 10.0}

Laps = dict[str, tuple[float, float, float]]  # wall seconds, the server's CPU seconds, and its peak MiB


class Rollouts:
    """Makes up rollouts of three turns, with about 3,000 characters of text and 300 sampled tokens."""

    def __init__(self, example: Observation) -> None:
        self._example = example
        self._rng = random.Random(0)
        self._words = ["".join(self._rng.choices(string.ascii_lowercase, k=5)) for _ in range(5000)]
        self._system = Message("system", self._text(100))

    def group(self, last_word: str) -> StoredGroup:
        """Return attempts at a new task. The first one's answer ends in `last_word`."""
        task = Message("user", self._text(30))
        return StoredGroup([self._rollout(task, "" if index else last_word) for index in range(GROUP_SIZE)])

    def _rollout(self, task: Message, last_word: str) -> StoredTrajectory:
        messages = [self._system, task]
        turns = []
        for number in range(3):
            if number < 2:
                arguments = json.dumps({"query": self._text(8)})
                call = ToolCall(f"call_{self._rng.randbytes(12).hex()}", "lookup", arguments)
                reply = Message("assistant", reasoning=self._text(50), calls=(call,))
                result = json.dumps({"rows": self._text(80)})
                messages += [reply, Message("tool", result, call_id=call.id)]
            else:
                reply = Message("assistant", f"{self._text(40)} finally {last_word}", self._text(50))
                messages.append(reply)
            turn = replace(
                self._example,
                ids=tuple(self._rng.choices(range(1000), k=100)),
                logprobs=tuple(-self._rng.random() for _ in range(100)),
                message=reply,
                finish_reason="tool_calls" if reply.calls else "stop",
            )
            turns.append(turn)
        return StoredTrajectory(
            reward=self._rng.random(), messages=[*map(write_message, messages)], observations=tuple(turns)
        )

    def _text(self, words: int) -> str:
        return " ".join(self._rng.choices(self._words, k=words))


def write_run(root: Path, steps: int) -> None:
    """Every step has all the metrics of a real one, with noise."""
    (stored,) = Run.find(support.STORED)
    rng = random.Random(0)
    _, train, val = ({k: v for k, v in row.items() if "/" in k} for row in stored.history())
    del val["val/exception_rate"]  # That would say that the validation's rollouts are stored.
    rollouts = Rollouts(read_groups(stored.trajectories_file("train", 2))[0].members[1].observations[0])
    with support.writer(root, "long") as writer:
        for step in range(1, steps + 1):
            for row in (train, val) if step % 10 == 0 else (train,):
                writer.log(step, {key: value + rng.random() for key, value in row.items()})
            if step <= DISTINCT_STEPS + 1:
                groups = [rollouts.group(RARE if (step, index) == (1, 0) else "") for index in range(GROUPS)]
                writer.log_trajectories("train", step, groups)
            else:
                source = 2 + step % DISTINCT_STEPS
                shutil.copyfile(*(writer.run.trajectories_file("train", one) for one in (source, step)))


class Visit:
    """A page on a viewer's process, and the times of what it has done."""

    def __init__(self, page: Any, pid: int, laps: Laps) -> None:
        self.page = page
        self._process = Path("/proc", str(pid))
        self._laps = laps
        self.restart_clock()

    def restart_clock(self) -> None:
        """Start the next lap."""
        self._start = (time.perf_counter(), self._cpu_seconds())

    def lap(self, name: str, selector: str | None = None) -> None:
        """Wait for an element, and note the time since the clock was last restarted."""
        if selector:  # polled each frame, since Playwright's own waits back off to half a second
            self.page.evaluate(
                """selector => new Promise(done => {
                    const look = () => requestAnimationFrame(document.querySelector(selector) ? done : look);
                    look();
                })""",
                selector,
            )
        peak = int((self._process / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
        self._laps[name] = (time.perf_counter() - self._start[0], self._cpu_seconds() - self._start[1], peak)

    def _cpu_seconds(self) -> float:
        user, system = (self._process / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def opened(browser: Any, root: Path, laps: Laps) -> Generator[Visit]:
    """Open the run in a new process and a new browser context, so that neither has anything cached."""
    command = [str(Path(sys.executable).with_name("art-hipfire")), "view", str(root), "--port", "0"]
    with (
        browser.new_page(viewport={"width": 1440, "height": 900}) as page,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            visit = Visit(page, server.pid, laps)
            url = server.stdout.readline().split()[-1]
            visit.lap("the command prints its address")
            visit.restart_clock()
            page.goto(url, wait_until="commit")
            visit.lap("the run opens", ".chart:last-child path.line")
            yield visit
        finally:
            server.terminate()


def measure(browser: Any, root: Path, steps: int) -> Laps:
    """Run each search, and then walk from the run to a conversation and to a task."""
    laps: Laps = {}
    rollouts = steps * GROUPS * GROUP_SIZE
    with opened(browser, root, laps) as visit:
        page = visit.page
        home = page.evaluate("location.hash")

        def go(fields: str) -> None:
            page.evaluate("hash => (location.hash = hash)", f"{home}&tab=settings")
            page.wait_for_selector("text=run_name")
            visit.restart_clock()
            page.evaluate("hash => (location.hash = hash)", f"{home}&{fields}")

        for name, (fields, share) in SEARCHES.items():
            go(f"tab=search&{fields}")
            visit.lap(f"{name}: first results", "#results")
            visit.lap(f"{name}: all results", "#results[aria-busy=false]")
            expected = f"{ {'all': rollouts, 'one': 1, 'none': 0}[share]:,} of {rollouts:,} rollouts match"
            shown = page.inner_text("#results h3")
            if shown != expected:
                raise SystemExit(f"{name}: the page says {shown!r}, and should say {expected!r}")
        go("tab=tasks")
        visit.lap("the table of tasks", ".trend")
        for name, link, shown in (
            ("a task", "[data-item]", ".pair"),
            ("a conversation", ".pair h2 a", ".whole"),
            ("a group", "[data-key=u]", "#rollout-0"),
            ("a step", "[data-key=u]", "#group-0"),
        ):
            visit.restart_clock()
            page.dispatch_event(link, "click")
            visit.lap(name, shown)
    return laps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="Keep the run here, and use it again the next time.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = flags.folder or Path(scratch)
        if not Run.find(root):
            write_run(root, flags.steps)
        with support.chromium() as browser:
            visits = [measure(browser, root, flags.steps) for _ in range(flags.repeats)]
    too_slow = False
    for name in visits[0]:
        wall, cpu, peak = zip(*(laps[name] for laps in visits), strict=True)
        print(
            f"{name}: median {median(wall):.2f} s, slowest {max(wall):.2f} s; "
            f"the server's CPU time {median(cpu):.2f} s, and its peak memory so far {max(peak):.0f} MiB"
        )
        too_slow |= max(wall) >= ALLOWED_SECONDS.get(name.rpartition(": ")[2], float("inf"))
    sys.exit(too_slow)


if __name__ == "__main__":
    main()
