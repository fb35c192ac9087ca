"""Distillation beside RL alone on the shop task, at equal rollouts: the curves of docs/distillation.md.

One teacher is trained for all seeds. Every run has a process of its own, and they share the device. The same
command resumes the runs in --path. The JSON has whatever was measured within --seconds.
"""

import asyncio
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import art_hipfire as art
from art_hipfire.local import LocalBackend
from art_hipfire.runs.folder import Run

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples import distill, shop

PROJECT = "distillation"
METRICS = ("val/success", "train/success", "loss/kl_teacher", "parity/logprob_gap_max", "time/train_seconds")


class Flags(distill.Flags):
    context: int | None = 1024
    seeds: list[int] = [0, 1, 2]  # noqa: RUF012
    validate_every: int = 4
    jobs: int = 7
    """processes at once"""
    seconds: float = 86400
    """stop after this long"""
    out: str = "distillation.json"


def open_backend(flags: Flags) -> LocalBackend:
    options = flags.model_dump(include={"path", "seed", "device", "dtype", "slots", "context"})
    return LocalBackend(**options, spill_gib=0)


async def validate(model: art.TrainableModel) -> None:
    success = (await shop.validate(model)).checkpoints[0].metrics["success"].mean.value
    print(f"{model.name} step {await model.get_step()}: val/success {success:.3f}", flush=True)


async def train(name: str, flags: Flags) -> None:
    base_model = flags.teacher_model if name == "teacher" else flags.model
    model = art.TrainableModel(name=name, project=PROJECT, base_model=base_model, lora_config=distill.LORA)
    teacher = Run.at(flags.path, PROJECT, "teacher").checkpoint_folder(1)
    async with open_backend(flags) as backend:
        await model.register(backend)
        if name == "teacher":
            await distill.train_teacher(model, flags.sft_updates)
        distils = name.startswith("distill")
        for step in range(await model.get_step(), 0 if name == "teacher" else flags.steps):
            if step % flags.validate_every == 0:
                await validate(model)
            while distils and not teacher.exists():
                await asyncio.sleep(0.2)
            metrics = await distill.train_step(backend, model, str(teacher) if distils else None, flags)
            shown = ", ".join(f"{key} {metrics[key]:.3g}" for key in METRICS if key in metrics)
            print(f"{name} step {step + 1}: {shown}", flush=True)
        await validate(model)


def run(name: str, flags: Flags) -> None:
    asyncio.run(train(name, flags))


def curves(path: str) -> dict[str, dict[str, dict[int, float]]]:
    """By run and metric, the value at each step."""
    histories = {run.folder.name: run.history(damaged=[]) for run in Run.find(path)}
    return {
        name: {key: {row["step"]: row[key] for row in rows if key in row} for key in METRICS}
        for name, rows in sorted(histories.items())
        if name == "teacher" or name.startswith(("distill-", "reward-"))
    }


def main(flags: Flags) -> int:
    if flags.run_name:
        raise SystemExit("This script trains several runs, so it takes no --run-name.")
    start = time.monotonic()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // flags.jobs)))
    seeds = {f"{method}-{seed}": seed for seed in flags.seeds for method in ("distill", "reward")}
    with multiprocessing.get_context("spawn").Pool(flags.jobs, maxtasksperchild=1) as pool:
        jobs = {
            name: pool.apply_async(run, (name, flags.model_copy(update={"seed": seed})))
            for name, seed in ({"teacher": 0} | seeds).items()
        }
        unfinished = {}
        for name, job in jobs.items():
            try:
                job.get(max(0, start + flags.seconds - time.monotonic()))
            except Exception as error:
                unfinished[name] = f"{error!r} {error.__cause__ or ''}"
                if name == "teacher":  # its students would wait for ever
                    break
    found = curves(flags.path)
    result = {"flags": flags.model_dump(), "seconds": time.monotonic() - start, "unfinished": unfinished}
    Path(flags.out).write_text(json.dumps(result | {"curves": found}, indent=1) + "\n")
    for name, own in found.items():
        print(name, "val/success:", *(f"{step}: {value:.2f} " for step, value in own["val/success"].items()))
    for name, reason in unfinished.items():
        print(f"{name} did not finish: {reason}")
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main(Flags.parse()))
