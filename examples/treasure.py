"""A treasure hunt of three moves. SFT teaches how to move, and rewards teach how to read the clues."""

import asyncio
import json
import random
from statistics import mean

import art_hipfire as art
from art_hipfire.experiment import Experiment
from art_hipfire.utils.sft import create_lr_schedule


class Flags(Experiment):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 11
    learning_rate: float = 4e-4
    groups: int = 8
    """trails in each step"""
    group_size: int = 4
    """games on each trail"""
    sft_updates: int = 21
    """the length of the warm start, which is step 1"""
    sft_learning_rate: float = 1.5e-3
    validation: int = 48
    """held-out games"""
    discount: float | None = None
    """reward each move when it is made, with this discount on later moves; else only the end is rewarded"""
    run_name: str | None = None
    """the run to train, such as a fork; by default it is named after the seed"""


SYSTEM = "You hunt for treasure. Follow each clue."
PARAMETERS = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": PARAMETERS}}]
NO_THINKING = {"enable_thinking": False}
MOVES = 3
WAYS = ["the river", "the forest", "the tower", "the cave"]
CLUES = ["Tracks lead to {}.", "An arrow points to {}.", "A bell rings in {}.", "Smoke rises from {}."]
HELD_OUT = ["A crow flies to {}.", "Gold glints near {}.", "Your map shows {}."]  # training never meets these


class Game:
    """Each clue names the next place, and a wrong move loses. Random play wins one game in 64."""

    def __init__(self, seed: str, number: int, clues: list[str]) -> None:
        rng = random.Random(f"{seed}/{number}")
        # The first places take turns, so that no batch rewards a habit.
        self._trail = [WAYS[number % len(WAYS)], *rng.choices(WAYS, k=MOVES - 1)]
        self._clues = [rng.choice(clues).format(way) for way in self._trail]
        self.found, self.lost = 0, False

    @property
    def over(self) -> bool:
        return self.lost or self.found == MOVES

    def look(self) -> str:
        return "You are lost." if self.lost else "Treasure!" if self.over else self._clues[self.found]

    def go(self, way: str) -> str:
        self.lost = way != self._trail[self.found]
        self.found += not self.lost
        return self.look()


def opening(scene: str) -> art.Messages:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": scene}]


def demonstrations(number: int) -> list[art.Trajectory]:
    """A walk with no clues, which ends once in each move. So it shows the moves, and not how to choose."""

    def move(way: str, name: str) -> dict[str, object]:
        function = {"name": "go", "arguments": json.dumps({"to": way})}
        return {"role": "assistant", "tool_calls": [{"id": name, "type": "function", "function": function}]}

    rng, scenes = random.Random(number), ["It is too dark to see.", "Fog hides everything.", "All is quiet."]
    past = opening(rng.choice(scenes))
    for name in map(str, range(number % MOVES)):
        past += [
            move(rng.choice(WAYS), name),
            {"role": "tool", "tool_call_id": name, "content": rng.choice(scenes)},
        ]
    return [art.Trajectory(messages_and_choices=[*past, move(way, "last")], tools=TOOLS) for way in WAYS]


async def rollout(model: art.TrainableModel, game: Game, by_turn: bool = False) -> art.Trajectory:
    trajectory, legal = art.Trajectory(messages_and_choices=opening(game.look()), tools=TOOLS), True
    while legal and not game.over:
        completion = await model.openai_client().chat.completions.create(
            model=model.get_inference_name(),
            messages=trajectory.messages(),
            tools=TOOLS,
            tool_choice="auto",  # no grammar: a well-formed call is the model's own doing
            max_tokens=40,
            extra_body={"chat_template_kwargs": NO_THINKING},
        )
        trajectory.messages_and_choices.append(choice := completion.choices[0])
        calls = choice.message.tool_calls or []
        moves = [(call.function.name, json.loads(call.function.arguments).get("to")) for call in calls]
        if legal := moves in [[("go", way)] for way in WAYS]:
            result = {"role": "tool", "tool_call_id": calls[0].id, "content": game.go(moves[0][1])}
            trajectory.messages_and_choices.append(result)
            if by_turn and not game.lost:
                trajectory.reward_turn(1)
    trajectory.reward = (0 if by_turn else game.found) - 0.5 * (not legal)
    trajectory.metrics = {"success": game.found == MOVES, "found": game.found, "legal": legal}
    return trajectory


def report(step: int, split: str, games: list[art.Trajectory]) -> None:
    means = (f"{split}/{key} {mean(game.metrics[key] for game in games):.2f}" for key in games[0].metrics)
    print(f"step {step}: {', '.join(means)}", flush=True)


async def validate(model: art.TrainableModel, flags: Flags) -> None:
    games = await art.gather_trajectories(
        (rollout(model, Game("val", n, HELD_OUT)) for n in range(flags.validation)), split="val"
    )
    await model.log(games, split="val")
    report(await model.get_step(), "val", games)


async def warm_start(model: art.TrainableModel, flags: Flags) -> None:
    config = art.TrainSFTConfig(
        learning_rate=create_lr_schedule(
            flags.sft_updates, flags.sft_learning_rate, warmup_steps=2, min_lr=1e-4
        ),
        batch_size=len(WAYS),
        assistant_turns="last",
        chat_template_kwargs=NO_THINKING,
    )
    await model.train_sft([walk for n in range(flags.sft_updates) for walk in demonstrations(n)], config)


async def main(flags: Flags) -> None:
    name = flags.run_name or f"treasure-{flags.seed}"
    model = art.TrainableModel(name=name, project="demo", base_model=flags.model)
    by_turn = flags.discount is not None
    settings = {"learning_rate": flags.learning_rate, "discount": flags.discount if by_turn else 1.0}
    async with flags.open_backend() as backend:
        await model.register(backend)
        await warm_start(model, flags)  # a resumed run has done this step, and skips it
        for step in range(await model.get_step(), flags.steps):
            if step == 1:
                await validate(model, flags)
            groups = await art.gather_trajectory_groups(
                art.trajectory_group(
                    rollout(model, Game(f"{flags.seed}/{step}", n, CLUES), by_turn)
                    for _ in range(flags.group_size)
                )
                for n in range(flags.groups)
            )
            result = await backend.train(model, groups, verbose=False, **settings)
            await model.log(groups, split="train", metrics=result.metrics, step=result.step)
            report(result.step, "train", [game for group in groups for game in group])
        await validate(model, flags)


if __name__ == "__main__":
    asyncio.run(main(Flags.parse()))
