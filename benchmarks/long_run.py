"""Trains a small model for many steps, and checks that resident memory stays flat. Needs Linux.

uv run python -m benchmarks.long_run
"""

import argparse
import asyncio
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import art_hipfire as art
from tests.support import errand
from tests.support.checkpoints import build_checkpoint

ALLOWED_MIB = 16  # the allocator alone moves it by several


async def main(steps: int, root: Path) -> bool:
    sizes, updates = [], []

    async def measure(model: art.TrainableModel, result: art.TrainResult) -> None:
        await model.delete_checkpoints()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        sizes.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
        updates.append(result.metrics["trained/updates"])

    await errand.train(str(build_checkpoint("qwen3.5", root / "model")), root, steps, after_step=measure)
    quarters = [median(sizes[steps * i // 4 : steps * (i + 1) // 4]) for i in range(4)]
    print(f"{steps} steps, {sum(updates):.0f} of them with an update")
    print("median resident MiB by quarter:", ", ".join(f"{size:.1f}" for size in quarters))
    return quarters[3] - quarters[1] < ALLOWED_MIB  # the first quarter fills the caches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if asyncio.run(main(parser.parse_args().steps, Path(folder))) else 1)
