"""Kills a small run with SIGKILL again and again, and compares its end with an unbroken run's.

uv run python -m benchmarks.kills
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from art_hipfire.runs.folder import Run
from tests.support import errand
from tests.support.checkpoints import build_checkpoint


def main(kills: int, steps: int, seed: int, root: Path) -> bool:
    model, rng = str(build_checkpoint("qwen3.5", root / "model")), random.Random(seed)
    errand.in_process(model, root / "warm", 0)  # the first process pays for the imports
    start = time.monotonic()
    errand.in_process(model, root / "idle", 0)
    opening = time.monotonic() - start
    assert errand.in_process(model, root / "unbroken", steps) == 0
    per_step = (time.monotonic() - start - 2 * opening) / steps
    broken, unbroken = (Run.at(root / name, "tests", "errand") for name in ("broken", "unbroken"))
    mid_save = 0
    for number in range(1, kills + 1):
        # Every other kill is timed by the clock, and the rest by the checkpoints' file operations.
        seconds, writes = rng.uniform(opening / 2, opening + 3 * per_step), rng.randint(1, 24)
        when = {"seconds": round(seconds, 3)} if number % 2 else {"writes": writes}
        if errand.in_process(model, root / "broken", steps, **when) != -signal.SIGKILL:
            print(f"the run ended before kill {number}; give it more --steps")
            return False
        torn = bool(list(broken.folder.glob("checkpoints/.staging-*")))
        mid_save += torn
        print(f"kill {number} at {when}: {len(broken.steps())} checkpoints{', one half written' * torn}")
    assert errand.in_process(model, root / "broken", steps) == 0
    equal = sum(errand.tensors(broken, step) == errand.tensors(unbroken, step) for step in range(steps + 1))
    print(f"{kills} kills, {mid_save} of them mid-save: {equal} of {steps + 1} checkpoints equal bit for bit")
    return equal == steps + 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(**vars(parser.parse_args()), root=Path(folder)) else 1)
