"""Train a stock openai-agents agent, over the Responses API, to answer with parallel SQL queries."""

import asyncio
import json
import random
import sqlite3
from contextlib import closing
from itertools import permutations
from statistics import mean

import agents

import art_hipfire as art
from art_hipfire.experiment import Experiment
from art_hipfire.utils.sft import create_lr_schedule


class Flags(Experiment):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 7
    learning_rate: float = 4e-4
    groups: int = 4
    """questions in each step"""
    group_size: int = 6
    """attempts at each question"""
    sft_updates: int = 20
    """the length of the warm start, which is step 1"""
    sft_learning_rate: float = 1.5e-3
    validation: int = 32
    """held-out questions"""
    run_name: str | None = None
    """the run to train, such as a fork; by default it is named after the seed"""


# Migrations have left three tables of one shape. Nothing but the reward says which is kept up to date.
TABLES, CURRENT = ["items", "goods", "products"], "goods"
INSTRUCTIONS = f"Tables {', '.join(TABLES)} have id, price, stock. Query each id, then list the answers."
NO_THINKING = {"enable_thinking": False}
IDS = range(1, 10)
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


class Task:
    """A question about two ids, with its own data, so that answers cannot be memorised."""

    def __init__(self, seed: str, *, held_out: bool = False) -> None:
        rng = random.Random(seed)
        self.ids = rng.choice([pair for pair in permutations(IDS, 2) if (sum(pair) % 4 == 0) == held_out])
        self.column = rng.choice(["price", "stock"])
        self.question = "What is the {} of {} and {}?".format(self.column, *self.ids)
        values = iter(rng.sample(range(10, 100), 2 * len(TABLES) * len(IDS)))  # all differ: no lucky hits
        self._rows = {
            table: {id: {"id": id, "price": next(values), "stock": next(values)} for id in IDS}
            for table in TABLES
        }

    def answers(self, table: str = CURRENT) -> list[str]:
        return [str(self._rows[table][id][self.column]) for id in self.ids]

    def database(self) -> sqlite3.Connection:
        """The model's SQL may only read, and only for a moment."""
        database = sqlite3.connect(":memory:")
        for table, rows in self._rows.items():
            database.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, price INTEGER, stock INTEGER)")
            database.executemany(f"INSERT INTO {table} VALUES (:id, :price, :stock)", rows.values())
        database.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY
        )
        database.set_progress_handler(lambda: True, 100_000)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        return database


@agents.function_tool
async def sql(context: agents.RunContextWrapper[sqlite3.Connection], query: str) -> str:
    try:
        rows = context.context.execute(query).fetchmany(4)
    except (sqlite3.Error, ValueError) as error:
        return f"Error: {error}"
    return "\n".join(", ".join(map(str, row)) for row in rows) or "No rows."


def demonstration(task: Task, table: str) -> art.Trajectory:
    """The form of an episode, on a table that may well be stale."""
    calls, results = [], []
    for id, answer in zip(task.ids, task.answers(table), strict=True):
        arguments = json.dumps({"query": f"SELECT {task.column} FROM {table} WHERE id = {id}"})
        calls.append({"id": str(id), "type": "function", "function": {"name": "sql", "arguments": arguments}})
        results.append({"role": "tool", "tool_call_id": str(id), "content": answer})
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": task.question},
        {"role": "assistant", "tool_calls": calls},
        *results,
        {"role": "assistant", "content": ", ".join(task.answers(table))},
    ]
    function = {"name": sql.name, "description": sql.description, "parameters": sql.params_json_schema}
    tools = [{"type": "function", "function": function | {"strict": True}}]
    return art.Trajectory(messages_and_choices=messages, tools=tools)


async def rollout(model: art.TrainableModel, task: Task) -> art.Trajectory:
    agent = agents.Agent(
        name="analyst",
        instructions=INSTRUCTIONS,
        tools=[sql],
        model=agents.OpenAIResponsesModel(model.get_inference_name(), model.openai_client()),
        model_settings=agents.ModelSettings(
            tool_choice="required",  # the SDK lifts this after the first turn
            parallel_tool_calls=True,
            max_tokens=110,
            extra_body={"chat_template_kwargs": NO_THINKING},
        ),
    )
    # The block captures every turn that the agent samples, token for token.
    with art.Trajectory() as trajectory, closing(task.database()) as database:
        try:
            run = await agents.Runner.run(agent, task.question, context=database, max_turns=2)
            reply, items = run.final_output, run.new_items
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # it did not finish in time
            reply, items = None, []
    results = [item.output for item in items if isinstance(item, agents.ToolCallOutputItem)]
    fetched, success = (
        mean(answer in results for answer in task.answers()),
        reply == ", ".join(task.answers()),
    )
    trajectory.reward = fetched + success
    trajectory.metrics = {"success": success, "fetched": fetched, "calls": len(results)}
    return trajectory


def report(step: int, split: str, runs: list[art.Trajectory]) -> None:
    means = (f"{split}/{key} {mean(run.metrics[key] for run in runs):.2f}" for key in runs[0].metrics)
    print(f"step {step}: {', '.join(means)}", flush=True)


async def validate(model: art.TrainableModel, flags: Flags) -> None:
    runs = await art.gather_trajectories(
        (rollout(model, Task(f"val/{n}", held_out=True)) for n in range(flags.validation)), split="val"
    )
    await model.log(runs, split="val")
    report(await model.get_step(), "val", runs)


async def warm_start(model: art.TrainableModel, flags: Flags) -> None:
    """Each batch shows each table once, so none is taught as the right one."""
    shown = [
        demonstration(Task(f"{flags.seed}/sft/{n}/{table}"), table)
        for n in range(flags.sft_updates)
        for table in TABLES
    ]
    rates = create_lr_schedule(flags.sft_updates, flags.sft_learning_rate, warmup_steps=2, min_lr=1e-4)
    await model.train_sft(
        shown,
        art.TrainSFTConfig(learning_rate=rates, batch_size=len(TABLES), chat_template_kwargs=NO_THINKING),
    )


async def main(flags: Flags) -> None:
    agents.set_tracing_disabled(True)  # or the SDK would send each run to OpenAI
    name = flags.run_name or f"sql-{flags.seed}"
    model = art.TrainableModel(name=name, project="demo", base_model=flags.model)
    async with flags.open_backend() as backend:
        await model.register(backend)
        await warm_start(model, flags)  # a resumed run has done this step, and skips it
        for step in range(await model.get_step(), flags.steps):
            if step == 1:
                await validate(model, flags)
            tasks = [Task(f"{flags.seed}/{step}/{n}") for n in range(flags.groups)]
            groups = await art.gather_trajectory_groups(
                art.trajectory_group(rollout(model, task) for _ in range(flags.group_size)) for task in tasks
            )
            result = await backend.train(model, groups, learning_rate=flags.learning_rate, verbose=False)
            await model.log(groups, split="train", metrics=result.metrics, step=result.step)
            report(result.step, "train", [run for group in groups for run in group])
        await validate(model, flags)


if __name__ == "__main__":
    asyncio.run(main(Flags.parse()))
