"""The CPU time of a whole turn around the model: `uv run -m benchmarks.turns`.

Rollouts in a gather ask through the in-process OpenAI client, and the sampler answers at once. The event loop
shares its interpreter with the engine's thread, so a GPU may wait for all of this time.
"""

import argparse
import asyncio
import cProfile
import gc
import pstats
import random
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import art_hipfire as art
from art_hipfire.cli.gate.script import TOOLS
from art_hipfire.rollouts.service import SeedKeys, Service
from benchmarks.adapters import CALL, load_tokenizer
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.sampling import Capabilities, SampleChunk, SampleRequest

GROUP = 8
WORDS = "the crate was counted twice and sealed again then moved to a north aisle by one night shift".split()  # noqa: SIM905


@dataclass(frozen=True)
class TurnWorkload:
    """Lengths are in words, each of which is a token."""

    rollouts: int
    turns: int
    system: int
    question: int
    reply: int
    result: int
    tools: bool = False


WORKLOADS = {
    "short": TurnWorkload(256, 4, system=0, question=10, reply=124, result=10),
    "agent": TurnWorkload(128, 4, system=4096, question=512, reply=276, result=256),
    "tools": TurnWorkload(128, 4, system=256, question=512, reply=250, result=256, tools=True),
    **{f"{turns}-turns": TurnWorkload(8, turns, 0, 10, 10, 10) for turns in (50, 200)},
}


def words(count: int, *seed: object) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


class InstantSampler:
    """Gives one of a few prepared replies, in one chunk if the request allows that."""

    capabilities = Capabilities(context=262_144)

    def __init__(self, tokenizer: Any, workload: TurnWorkload) -> None:
        action = CALL if workload.tools else "Done"
        texts = [f"{words(workload.reply, n)}\n</think>\n\n{action}<|im_end|>" for n in range(61)]
        self._replies = [tuple(tokenizer.encode(text)) for text in texts]
        self.prompt_tokens = 0
        self.sampled_tokens = 0

    async def sample(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        ids = self._replies[request.params.seed % len(self._replies)]
        self.prompt_tokens += len(request.prompt)
        self.sampled_tokens += len(ids)
        size = 1 if request.stream else len(ids)
        for at in range(0, len(ids), size):
            finish = "stop" if at + size == len(ids) else None
            yield SampleChunk(ids[at : at + size], (-0.6931471824645996,) * size, finish=finish)


async def measure(tokenizer: Any, workload: TurnWorkload, profile: cProfile.Profile | None) -> str:
    sampler = InstantSampler(tokenizer, workload)
    service = Service(Pipeline(tokenizer, sampler), lambda: ["m"], dict)
    keys = SeedKeys("m", 0, 0)
    client = service.client(lambda: keys)
    system = [{"role": "system", "content": words(workload.system)}] if workload.system else []
    fields: dict[str, Any] = {"tools": list(TOOLS)} if workload.tools else {}

    async def rollout(question: str, results: list[str]) -> art.Trajectory:
        trajectory = art.Trajectory(messages_and_choices=[*system, {"role": "user", "content": question}])
        for result in results:
            reply = await client.chat.completions.create(model="m", messages=trajectory.messages(), **fields)
            calls = reply.choices[0].message.tool_calls
            sender = {"role": "tool", "tool_call_id": calls[0].id} if calls else {"role": "user"}
            trajectory.messages_and_choices += [reply.choices[0], sender | {"content": result}]
        return trajectory

    await art.gather_trajectories([rollout("Warm up.", ["a", "b"])], pbar_desc=None)
    sampler.prompt_tokens = sampler.sampled_tokens = 0
    rollouts = [
        rollout(
            words(workload.question, n // GROUP),
            [words(workload.result, n, t) for t in range(workload.turns)],
        )
        for n in range(workload.rollouts)
    ]
    pauses: list[float] = []

    def time_collection(phase: str, _: object) -> None:
        pauses.append(time.process_time() - (pauses.pop() if phase == "stop" else 0))

    gc.collect()
    gc.callbacks.append(time_collection)
    start = time.process_time()
    if profile:
        profile.enable()
    await art.gather_trajectories(rollouts, pbar_desc=None)
    if profile:
        profile.disable()
    seconds = time.process_time() - start
    gc.callbacks.remove(time_collection)
    await service.close()
    turns = workload.rollouts * workload.turns
    return (
        f"{1000 * seconds / turns:.2f} ms a turn, {1000 * sum(pauses) / turns:.2f} of it collecting garbage "
        f"(longest pause {1000 * max(pauses, default=0):.0f} ms); "
        f"{sampler.prompt_tokens // turns} prompt tokens and {sampler.sampled_tokens // turns} sampled"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--profile", type=int, metavar="LINES", help="print where the time goes")
    options = parser.parse_args()
    tokenizer = load_tokenizer()
    for name in options.only:
        profile = cProfile.Profile() if options.profile else None
        print(f"{name}: {asyncio.run(measure(tokenizer, WORKLOADS[name], profile))}", flush=True)
        if profile:
            pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(options.profile)


if __name__ == "__main__":
    main()
