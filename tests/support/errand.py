"""A whole training script, small enough to run many times: two turns and a tool, on random weights."""

import asyncio
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import openai

import art_hipfire as art
from art_hipfire.local import LocalBackend
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_groups
from art_hipfire.utils import iterate_dataset

COLOURS = ["red", "green", "blue"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "paint",
            "parameters": {
                "type": "object",
                "properties": {"colour": {"type": "string", "enum": COLOURS}},
                "required": ["colour"],
                "additionalProperties": False,
            },
            "strict": True,
        },
    }
]
PAINT = {"type": "function", "function": {"name": "paint"}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_unseeded = random.SystemRandom()


def new_backend(path, **options):
    return LocalBackend(**{"path": path, "slots": 8, "context": 1024} | options)


async def new_model(backend, base_model, name="errand", **fields):
    model = art.TrainableModel(name=name, project="tests", base_model=base_model, **fields)
    await model.register(backend)
    return model


async def ask(model, text="Say something.", client=None, name=None, **options):
    """One short turn's choice."""
    options = {"model": name or model.name, "max_tokens": 6, "extra_body": NO_THINKING} | options
    messages = options.pop("messages", [{"role": "user", "content": text}])
    reply = await (client or model.openai_client()).chat.completions.create(messages=messages, **options)
    return reply.choices[0]


async def remark(model, reward, **options):
    """A rollout of one turn, whose reward is given."""
    trajectory = art.Trajectory(messages_and_choices=[{"role": "user", "content": "Say something."}])
    trajectory.messages_and_choices.append(await ask(model, **options))
    trajectory.reward = reward
    return trajectory


async def remarks(model, *rewards, **options):
    """A group of `remark`s for each list of rewards."""
    return await art.gather_trajectory_groups(
        art.trajectory_group(remark(model, reward, **options) for reward in group) for group in rewards
    )


async def rollout(model, colour, delay=0.0):
    trajectory = art.Trajectory(
        messages_and_choices=[{"role": "user", "content": f"Paint it {colour}."}], tools=TOOLS
    )
    options = {"name": model.get_inference_name(), "tools": TOOLS}
    await asyncio.sleep(_unseeded.uniform(0, delay))
    choice = await ask(model, messages=trajectory.messages(), tool_choice=PAINT, max_tokens=96, **options)
    call = choice.message.tool_calls[0]
    await asyncio.sleep(_unseeded.uniform(0, delay))
    trajectory.messages_and_choices += [choice, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    answer = await ask(model, messages=trajectory.messages(), tool_choice="none", max_tokens=3, **options)
    trajectory.messages_and_choices.append(answer)
    trajectory.metrics["success"] = json.loads(call.function.arguments)["colour"] == colour
    trajectory.reward = trajectory.metrics["success"] + len(answer.message.content or "") / 100
    return trajectory


async def train(base_model, path, steps, *, seed=0, name="errand", delay=0.0, after_step=None):
    """Epochs of three steps. Step 2 is a tie, and every third step ends in a validation."""
    async with new_backend(path, seed=seed) as backend:
        model = await new_model(backend, base_model, name)
        for batch in iterate_dataset(COLOURS * 2, 2, steps, await model.get_step()):
            if batch.step >= steps:
                break
            groups = await art.gather_trajectory_groups(
                art.trajectory_group(rollout(model, colour, delay) for _ in range(3))
                for colour in batch.items
            )
            for trajectory in (one for group in groups for one in group if batch.step == 1):
                trajectory.reward = 1.0
            result = await backend.train(model, groups, learning_rate=1e-3, verbose=False)
            await model.log(groups, split="train", metrics=result.metrics, step=result.step)
            if result.step % 3 == 0:
                await model.log(
                    await art.gather_trajectory_groups([art.trajectory_group([rollout(model, "red")])])
                )
            if after_step:
                await after_step(model, result)
    return Run.at(path, "tests", name)


async def notebook_cell(backend, base_model):
    """Waits on each of a backend's locks and uses its port, then gives the step. It adds two steps."""
    model, _ = await asyncio.gather(*(new_model(backend, base_model, name) for name in ("cell", "other")))
    groups = await remarks(model, [0, 1], max_tokens=2)
    await asyncio.gather(*(backend.train(model, groups, verbose=False) for _ in range(2)))
    backend._runtimes[base_model].resolver.versions["cell"].recent.clear()
    await remarks(model, [0, 1], name="cell@0", max_tokens=2)  # both wait for one load from the disk
    async with openai.AsyncOpenAI(base_url=model.inference_base_url, api_key="unused") as client:
        await asyncio.wait_for(ask(model, client=client), 20)
    return await model.get_step()


def tensors(run, step):
    """The bytes of a checkpoint's adapter and optimizer."""
    folder = run.checkpoint_folder(step)
    return [(folder / f"{name}.safetensors").read_bytes() for name in ("adapter_model", "optimizer")]


def turns(run, step, split="train"):
    groups = [group for file in run.trajectory_files(step, split) for group in read_groups(file)]
    return [turn for group in groups for member in group.members for turn in member.observations]


async def train_on_mq4_with_no_gap(folder, device, path, text):
    """Trains two steps on prompts that end in `text`, asserts a gap of 0, and returns the network."""

    async def rollout(number):
        messages = [{"role": "user", "content": f"{number}: {text}"}]
        reply = await ask(model, messages=messages)
        return art.Trajectory(messages_and_choices=[*messages, reply], reward=number % 2)

    async with new_backend(path / "runs", device=device, weights="mq4", context=96) as backend:
        model = await new_model(backend, folder)
        for _ in range(2):  # the second step samples with a trained adapter
            groups = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, range(4)))])
            result = await backend.train(model, groups, learning_rate=1e-3, verbose=False)
            assert result.metrics["parity/tokens"] > 10 and result.metrics["parity/logprob_gap_max"] == 0
        return backend._runtimes[folder].network


def in_process(base_model, path, steps, *, seconds=None, writes=None):
    """Runs `train` in a new process, and gives its exit code.

    That is SIGKILLed after `seconds`, or as it begins its `writes`-th operation on a file of a checkpoint.
    If it raises, so does this, with its traceback.
    """
    context = multiprocessing.get_context("forkserver")  # so that the imports are paid for once
    context.set_forkserver_preload([__name__, "art_hipfire.local.learner", _TOKENIZER, _CONFIG])
    inbox, outbox = context.Pipe(duplex=False)
    process = context.Process(target=_doomed, args=(base_model, Path(path), steps, seconds, writes, outbox))
    with inbox:
        with outbox:
            process.start()
        try:
            raise RuntimeError(f"the training process failed:\n{inbox.recv()}")
        except EOFError:  # it ended with nothing to tell
            pass
        finally:
            process.join()
    return process.exitcode


_TOKENIZER = "transformers.models.auto.tokenization_auto"
_CONFIG = "transformers.models.qwen3_5.configuration_qwen3_5"


def _doomed(base_model, path, steps, seconds, writes, outbox):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(event, arguments):
        nonlocal writes
        if event in ("open", "os.rename", "os.link") and "checkpoints/.staging" in str(arguments[:2]):
            writes -= 1
            if writes == 0:
                die()

    if seconds is not None:
        timer = threading.Timer(seconds, die)
        timer.daemon = True
        timer.start()
    if writes is not None:
        sys.addaudithook(count)
    try:
        asyncio.run(train(base_model, path, steps, delay=0.005))
    except BaseException:
        outbox.send(traceback.format_exc())
        raise
