"""Teach a small model, by reward alone, to pick the right tool and to report what it returned."""

import asyncio
import json
import random
from dataclasses import dataclass
from statistics import mean

from openai.types.chat import ChatCompletionMessage

import art_hipfire as art
from art_hipfire.experiment import Experiment


class Flags(Experiment):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 16
    learning_rate: float = 7e-4
    """the first step's rate, which falls linearly"""
    group_size: int = 10
    """attempts at each question"""
    run_name: str | None = None
    """the run to train, such as a fork; by default it is named after the seed"""
    thinking_budget: int | None = None
    """tokens of reasoning in a turn, which gpt-oss cannot turn off; by default it is off"""


SYSTEM = "You work in a shop. Call one tool, then reply with its result and nothing else."
ITEMS = ["apples", "bags", "books", "cards", "flowers", "keys", "maps", "shirts"]
ABOUT = {"get_price": "How much it costs", "get_count": "How many are left", "get_location": "Where it is"}
RESULTS = {"get_price": "{} dollars", "get_count": "{} left", "get_location": "aisle {}"}
PHRASINGS = {
    "get_price": ["How much do {} cost?", "What is the price of {}?", "What do you charge for {}?"],
    "get_count": ["How many {} are left?", "Are {} in stock?", "Have you got any {}?"],
    "get_location": ["Where are the {}?", "Which aisle has {}?", "Where do you keep {}?"],
}
SCHEMA = {"type": "object", "properties": {"item": {"enum": ITEMS}}, "required": ["item"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": SCHEMA}}
    for name, about in ABOUT.items()
]


@dataclass(frozen=True)
class Task:
    question: str
    tool: str
    item: str
    result: str  # drawn afresh each time, so the only way to know it is to read it


def tasks(tool: str, rng: random.Random, *, held_out: bool) -> list[Task]:
    """A third of the questions are held out: training never puts that phrasing with that item."""
    return [
        Task(phrasing.format(item), tool, item, RESULTS[tool].format(rng.randrange(10, 100)))
        for row, phrasing in enumerate(PHRASINGS[tool])
        for column, item in enumerate(ITEMS)
        if ((row + column) % 3 == 0) == held_out
    ]


def reply_credit(reply: str, result: str) -> float:
    """From 0 to 2, by how much of the reply is right from its start.

    Credit for likeness anywhere in the reply would also pay for a stray tag before the result. Once every
    attempt has such a habit, the groups tie and nothing can remove it.
    """
    right = max(length for length in range(len(result) + 1) if reply.startswith(result[:length]))
    return 2 * (right / max(len(reply), len(result)))


async def rollout(model: art.TrainableModel, task: Task, call_temperature: float = 1.0) -> art.Trajectory:
    opening = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.question}]
    trajectory = art.Trajectory(messages_and_choices=opening, tools=TOOLS)
    history = trajectory.messages_and_choices
    thinking = model.config or {"chat_template_kwargs": {"enable_thinking": False}}
    reply_tokens = 10
    if model.config:
        reply_tokens += model.config["thinking_token_budget"] + 10  # with the markers around the reasoning

    async def speak(**options: object) -> ChatCompletionMessage:
        completion = await model.openai_client().chat.completions.create(
            model=model.get_inference_name(),
            messages=trajectory.messages(),
            tools=TOOLS,
            extra_body=thinking,
            **options,
        )
        history.append(completion.choices[0])
        return completion.choices[0].message

    message = await speak(tool_choice="required", parallel_tool_calls=False, temperature=call_temperature)
    (call,) = message.tool_calls
    tool = call.function.name == task.tool
    item = json.loads(call.function.arguments)["item"] == task.item
    reply = ""
    if tool and item:  # a wrong call ends the episode
        history.append({"role": "tool", "tool_call_id": call.id, "content": task.result})
        reply = (await speak(tool_choice="none", max_tokens=reply_tokens)).content or ""

    # Partial credit ranks the attempts of a group even while none of them succeeds.
    trajectory.reward = tool + item + reply_credit(reply, task.result)
    trajectory.metrics = {"success": reply == task.result, "tool": tool, "item": item}
    return trajectory


async def attempt(
    model: art.TrainableModel, rng: random.Random, group_size: int
) -> list[art.TrajectoryGroup]:
    """A group of attempts at each of two questions for each tool."""
    batch = [task for tool in ABOUT for task in rng.sample(tasks(tool, rng, held_out=False), 2)]
    # A group that always makes the same wrong call teaches nothing, so calls are sampled hot.
    # The grammar keeps them well formed.
    groups = (art.trajectory_group(rollout(model, task, 2.0) for _ in range(group_size)) for task in batch)
    return await art.gather_trajectory_groups(groups, split="train")


async def validate(model: art.TrainableModel, checkpoints: tuple = ("latest",)) -> art.Evaluation:
    rng = random.Random("validation")
    unseen = [task for tool in ABOUT for task in tasks(tool, rng, held_out=True)]
    return await art.evaluate(model, rollout, unseen, checkpoints=checkpoints, samples=4, split="val")


def show(title: str, trajectory: art.Trajectory) -> None:
    print(f"\n{title} (reward {trajectory.reward:.1f} of 4)")
    for message in trajectory.messages()[1:]:
        calls = ["{name}({arguments})".format_map(call["function"]) for call in message.get("tool_calls", [])]
        print(f"  {message['role']:>9}: {' '.join(calls) or message['content']!r}")


async def main(flags: Flags) -> None:
    lora = {"rank": 8, "alpha": 32}
    name = flags.run_name or f"shop-{flags.seed}"
    config = None if flags.thinking_budget is None else {"thinking_token_budget": flags.thinking_budget}
    model = art.TrainableModel(
        name=name, project="demo", base_model=flags.model, lora_config=lora, config=config
    )
    async with flags.open_backend() as backend:
        await model.register(backend)
        for step in range(await model.get_step(), flags.steps):
            groups = await attempt(model, random.Random(f"{flags.seed}/{step}"), flags.group_size)
            rate = flags.learning_rate * (1 - step / flags.steps)
            result = await backend.train(model, groups, learning_rate=rate, verbose=False)
            await model.log(groups, split="train", metrics=result.metrics, step=result.step)
            await model.delete_checkpoints("train/reward", keep=[0])  # step 0 is evaluated at the end
            success = mean(trajectory.metrics["success"] for group in groups for trajectory in group)
            check = f"parity/logprob_gap_max {result.metrics['parity/logprob_gap_max']:g}"
            if not result.metrics["parity/tokens"]:
                check = "nothing to train"
            print(f"step {result.step}: train/success {success:.0%}, {check}")
        evaluation = await validate(model, (0, "latest"))

    # The first attempt that it got wrong, if there was one, and the same attempt after training.
    before, after = min(evaluation.pairs(), key=lambda pair: pair[0].metrics["success"])
    show("Before", before)
    show("After", after)


if __name__ == "__main__":
    asyncio.run(main(Flags.parse()))
