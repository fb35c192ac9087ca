"""The quickstart on two Ray workers, of which one is killed while it samples. They may share one GPU.

    python -m benchmarks.lost_worker --json lost.json [--kill-at 4] [the flags of examples/shop.py]

Fails unless the worker is replaced, every step has a gap of 0, and Ray listens on loopback alone.
"""

import argparse
import asyncio
import ipaddress
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

import art_hipfire as art
from art_hipfire.cluster.worker_pool import WorkerHandle
from art_hipfire.runs.folder import Run
from examples import shop


async def describe(worker: WorkerHandle) -> dict[str, Any]:
    """The worker's process, device and pools."""

    def inside(actor: Any) -> dict[str, Any]:
        plan = actor.runtime.engine.plan
        return {"pid": os.getpid(), "device": actor.runtime.setup["processor"], "plan": str(plan)}

    return await worker.actor.__ray_call__.remote(inside)


def listening_addresses() -> list[str]:
    """Where this process and its descendants accept connections."""
    family = {process.pid for process in [psutil.Process(), *psutil.Process().children(recursive=True)]}
    sockets = [x for x in psutil.net_connections() if x.pid in family and x.status == psutil.CONN_LISTEN]
    return sorted({socket.laddr.ip.removeprefix("::ffff:") for socket in sockets})


async def main(flags: shop.Flags, kill_at: int, path: Path) -> None:
    result: dict[str, Any] = {}
    start = time.perf_counter()
    quickstart_attempt = shop.attempt

    def note(**figures: Any) -> None:
        print(json.dumps(figures), flush=True)
        result.update(figures)
        path.write_text(json.dumps(result, indent=2) + "\n")

    async def attempt(model: art.TrainableModel[Any], *arguments: Any) -> list[art.TrajectoryGroup]:
        (runtime,) = model._backend._runtimes.values()
        pool = runtime.pool
        step = await model.get_step() + 1
        if step == 1:
            note(
                first_step_at_s=time.perf_counter() - start, workers=[await describe(x) for x in pool.members]
            )
        if step == kill_at + 1:
            await pool.live_workers(patience=runtime.patience)  # as the update did, if there was one
            note(counts=dict(pool.counts), workers_after=[await describe(x) for x in pool.members])
            note(killed_to_next_step_s=time.perf_counter() - start - result["killed_at_s"])
            note(listening=listening_addresses())
        gather = asyncio.create_task(quickstart_attempt(model, *arguments))
        if step == kill_at:
            while not pool.members[0].load and not gather.done():
                await asyncio.sleep(0.001)
            os.kill(result["workers"][0]["pid"], signal.SIGKILL)
            note(killed_at_s=time.perf_counter() - start)
        return await gather

    with patch.object(shop, "attempt", attempt):
        await shop.main(flags)
    (run,) = Run.find(flags.path)
    rows = run.history()
    gaps = [row["parity/logprob_gap_max"] for row in rows if row.get("parity/tokens")]
    successes = [row["val/success"] for row in rows if "val/success" in row]
    note(total_s=time.perf_counter() - start, steps=run.steps()[-1], gaps=gaps, val_success=successes)

    assert result["counts"]["workers_lost"] == 1 and result["counts"]["resent_turns"]
    assert len(result["workers_after"]) == len(result["workers"]), "the worker was not replaced"
    assert result["steps"] == flags.steps and gaps and not any(gaps)
    assert result["listening"] and all(ipaddress.ip_address(ip).is_loopback for ip in result["listening"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--kill-at", type=int, default=4, help="the step in whose rollouts the worker dies")
    own, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        quickstart = shop.Flags.parse(["--backend", "ray", "--workers", "2", *others, "--path", folder])
        if not 1 <= own.kill_at < quickstart.steps:
            parser.error("--kill-at must be a step before the last")
        asyncio.run(main(quickstart, own.kill_at, own.json))
