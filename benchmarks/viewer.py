"""Times the viewer on a run of 1,000 steps, in headless Chromium. Needs `chromium` on the PATH.

uv run python -m benchmarks.viewer
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import StoredGroup, read_groups
from tests.viewer import support

ALLOWED_SECONDS = 2.0


def write_run(root: Path, steps: int) -> None:
    """Every step has all the metrics of a real one, with noise, and 16 groups of 8 rollouts."""
    (stored,), rng = Run.find(support.STORED), random.Random(0)
    _, train, val = ({k: v for k, v in row.items() if "/" in k} for row in stored.history())
    (group,) = read_groups(stored.trajectories_file("train", 2))
    with support.writer(root, "long") as writer:
        writer.log_trajectories("train", 1, [StoredGroup(group.members[:2] * 4)] * 16)
        for step in range(1, steps + 1):
            for row in (train, val) if step % 10 == 0 else (train,):
                writer.log(step, {key: value + rng.random() for key, value in row.items()})
            if step > 1:
                shutil.copyfile(*(writer.run.trajectories_file("train", one) for one in (1, step)))


def visit(browser: Any, root: Path) -> dict[str, float]:
    """A new process and a new browser context, so that neither has anything cached."""
    times: dict[str, float] = {}
    command = [str(Path(sys.executable).with_name("art-hipfire")), "view", str(root), "--port", "0"]
    page = browser.new_page(viewport={"width": 1440, "height": 900})

    def lap(name: str, selector: str | None = None) -> None:
        nonlocal start
        if selector:  # polled each frame, since Playwright's own waits back off to half a second
            page.evaluate(
                """selector => new Promise(done => {
                    const look = () => requestAnimationFrame(document.querySelector(selector) ? done : look);
                    look();
                })""",
                selector,
            )
        times[name], start = time.perf_counter() - start, time.perf_counter()

    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            lap("the command prints its address")
            page.goto(url, wait_until="commit")
            lap("the run opens", ".chart:last-child path.line")
            for name, link, shown in (
                ("a step", "[data-item]", "#group-0"),
                ("a group", "#group-15", "#rollout-0"),
                ("a conversation", "#rollout-0", ".whole"),
            ):
                page.dispatch_event(link, "click")
                lap(name, shown)
        finally:
            server.terminate()
            page.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, support.chromium() as browser:
        write_run(Path(folder), flags.steps)
        visits = [visit(browser, Path(folder)) for _ in range(flags.repeats)]
    for name in visits[0]:
        seconds = [times[name] for times in visits]
        print(f"{name}: median {median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    sys.exit(max(times["the run opens"] for times in visits) >= ALLOWED_SECONDS)


if __name__ == "__main__":
    main()
