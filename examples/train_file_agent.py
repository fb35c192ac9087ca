"""Train examples/file_agent.py as it is, in its own process, to put three notes in the right folders."""

import asyncio
import random
import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import art_hipfire as art
from art_hipfire.experiment import Experiment


class Flags(Experiment):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 12
    learning_rate: float = 5e-4
    """the first step's rate, which falls linearly"""
    groups: int = 8
    """folders in each step"""
    group_size: int = 6
    """attempts at each folder"""
    validation: int = 96
    """folders of held-out notes"""
    run_name: str | None = None
    """the run to train, such as a fork; by default it is named after the seed"""


AGENT = [sys.executable, "-S", Path(__file__).resolve().with_name("file_agent.py")]
TOPICS = ["food", "money", "music", "travel"]
WORDINGS = ["Notes on {}.", "This is about {}.", "My plans for {}.", "Ten {} ideas.", "Why {} matters."]
HELD_OUT = [
    "Ask Dad about {}.",
    "A book on {} to borrow.",
    "More {} next year!",
]  # training never meets these

Notes = list[tuple[str, str]]  # the topic and the text of each


def draw_notes(seed: str, number: int, wordings: list[str]) -> Notes:
    """The first topics take turns, so that no batch rewards a habit. Random moves sort one folder in 64."""
    rng = random.Random(f"{seed}/{number}")
    topics = [TOPICS[number % len(TOPICS)], *rng.choices(TOPICS, k=2)]
    return [(topic, rng.choice(wordings).format(topic)) for topic in topics]


async def rollout(model: art.TrainableModel, notes: Notes, temperature: float) -> art.Trajectory:
    with TemporaryDirectory() as folder:
        for topic in TOPICS:
            Path(folder, topic).mkdir()
        for number, (_, text) in enumerate(notes):
            Path(folder, f"{number}.txt").write_text(text)
        command = [*AGENT, ".", "--temperature", str(temperature)]
        trajectory = await art.run_command(model, command, cwd=folder, timeout=60)
        filed = [Path(folder, topic, f"{number}.txt").exists() for number, (topic, _) in enumerate(notes)]
    trajectory.reward = sum(filed)
    trajectory.metrics |= {"success": all(filed), "filed": mean(filed)}
    return trajectory


def report(step: int, split: str, attempts: list[art.Trajectory]) -> str:
    means = {key: mean(attempt.metrics[key] for attempt in attempts) for key in ("success", "filed")}
    return f"step {step}: " + ", ".join(f"{split}/{key} {value:.0%}" for key, value in means.items())


async def validate(model: art.TrainableModel, count: int) -> None:
    rollouts = (rollout(model, draw_notes("val", number, HELD_OUT), 1.0) for number in range(count))
    attempts = await art.gather_trajectories(rollouts, split="val")
    await model.log(attempts, split="val")
    print(report(await model.get_step(), "val", attempts), flush=True)


async def main(flags: Flags) -> None:
    lora = {"rank": 8, "alpha": 32}
    name = flags.run_name or f"files-{flags.seed}"
    model = art.TrainableModel(name=name, project="demo", base_model=flags.model, lora_config=lora)
    async with flags.open_backend() as backend:
        await model.register(backend)
        await validate(model, flags.validation)
        for step in range(await model.get_step(), flags.steps):
            tasks = [draw_notes(f"{flags.seed}/{step}", number, WORDINGS) for number in range(flags.groups)]
            # The model tends to repeat its last move, so it is sampled hot, or a group's attempts would tie.
            groups = await art.gather_trajectory_groups(
                (
                    art.trajectory_group(rollout(model, notes, 2.0) for _ in range(flags.group_size))
                    for notes in tasks
                ),
                split="train",
            )
            rate = flags.learning_rate * (1 - step / flags.steps)
            result = await backend.train(model, groups, learning_rate=rate, verbose=False)
            await model.log(groups, split="train", metrics=result.metrics, step=result.step)
            gap = result.metrics["parity/logprob_gap_max"]
            check = (
                f"parity/logprob_gap_max {gap:g}" if result.metrics["parity/tokens"] else "nothing to train"
            )
            attempts = [trajectory for group in groups for trajectory in group]
            print(f"{report(result.step, 'train', attempts)}, {check}", flush=True)
        await validate(model, flags.validation)


if __name__ == "__main__":
    asyncio.run(main(Flags.parse()))
