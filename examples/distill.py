"""A small model learns the shop's task from a larger one, with no reward: on-policy distillation.

The teacher is made first, by a short SFT on right demonstrations. The student never sees those. It makes its
own attempts, and the teacher gives the logprob of each token in them.
"""

import asyncio
import json
import random
import sys
from pathlib import Path
from statistics import mean

import art_hipfire as art
from art_hipfire.backend import Backend
from art_hipfire.utils.sft import create_lr_schedule

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples import shop


class Flags(shop.Flags):
    teacher_model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """the teacher's base model, which must have the student's tokenizer"""
    sft_updates: int = 16
    """the length of the teacher's training"""
    run_name: str | None = None
    """the student's run, such as a fork; by default it is named after the seed"""


LORA = {"rank": 8, "alpha": 32}


def demonstration(task: shop.Task) -> art.Trajectory:
    function = {"name": task.tool, "arguments": json.dumps({"item": task.item})}
    messages = [
        {"role": "system", "content": shop.SYSTEM},
        {"role": "user", "content": task.question},
        {"role": "assistant", "tool_calls": [{"id": "call", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "call", "content": task.result},
        {"role": "assistant", "content": task.result},
    ]
    return art.Trajectory(messages_and_choices=messages, tools=shop.TOOLS)


async def train_teacher(teacher: art.TrainableModel, updates: int) -> art.TrainResult:
    """Each update shows two questions for each tool. No held-out question is among them."""
    rng = random.Random("teacher")
    tasks = [
        task
        for _ in range(updates)
        for tool in shop.ABOUT
        for task in rng.sample(shop.tasks(tool, rng, held_out=False), 2)
    ]
    config = art.TrainSFTConfig(
        learning_rate=create_lr_schedule(updates, 1e-3, warmup_steps=min(2, updates - 1), min_lr=1e-4),
        batch_size=2 * len(shop.ABOUT),
        chat_template_kwargs={"enable_thinking": False},
    )
    return await teacher.train_sft(map(demonstration, tasks), config)


async def train_step(
    backend: Backend, model: art.TrainableModel, teacher: art.TrainableModel | str | None, flags: Flags
) -> dict[str, float]:
    """One step of the student. Without a teacher, it is a step of examples/shop.py, by reward alone."""
    step = await model.get_step()
    groups = await shop.attempt(model, random.Random(f"{flags.seed}/{step}"), flags.group_size)
    attempts = [trajectory for group in groups for trajectory in group]
    if teacher:
        for trajectory in attempts:
            trajectory.reward = 0  # otherwise the reward's advantage would be added to the teacher's
    rate = flags.learning_rate * (1 - step / flags.steps)
    result = await backend.train(model, groups, teacher=teacher, learning_rate=rate, verbose=False)
    await model.log(groups, split="train", metrics=result.metrics, step=result.step)
    return result.metrics | {"train/success": mean(one.metrics["success"] for one in attempts)}


async def main(flags: Flags) -> None:
    shared = {"project": "demo", "lora_config": LORA}
    teacher = art.TrainableModel(name=f"teacher-{flags.seed}", base_model=flags.teacher_model, **shared)
    name = flags.run_name or f"student-{flags.seed}"
    student = art.TrainableModel(name=name, base_model=flags.model, **shared)
    async with flags.open_backend() as backend:
        await teacher.register(backend)
        await train_teacher(teacher, flags.sft_updates)  # a resumed run has done this, and skips it
        print("The teacher:")
        await shop.validate(teacher)

        await student.register(backend)
        print("The student:")
        await shop.validate(student)
        for step in range(await student.get_step(), flags.steps):
            metrics = await train_step(backend, student, teacher, flags)
            await student.delete_checkpoints()
            success = metrics["train/success"]
            print(f"step {step + 1}: train/success {success:.0%}, KL {metrics['loss/kl_teacher']:.3f}")
        await shop.validate(student)


if __name__ == "__main__":
    asyncio.run(main(Flags.parse()))
