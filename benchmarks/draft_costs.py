"""What speculation costs at Qwen3.5-9B's shapes, and what it gains under simulated acceptance.

    python benchmarks/draft_costs.py --json costs.json [--only verify one_slot rollouts]

Random weights cannot draft, so the simulated drafter runs the MTP head for its real cost, and then replaces
each draft with the token that a run without speculation gave, 70% of the time. The script fails if any token
or logprob differs between the runs. `rollouts` also times agent and wide without speculation.
gpu.py's times, whose drafts never match, are to be compared with those.
"""

import argparse
import asyncio
import copy
import sys
import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import client_workloads as client
import numpy as np
import torch
import workloads as w
from engine_workloads import Stack, decode_seconds
from gpu import TINY, Sizes, release
from random_model import ServedModel, random_network, serve
from results import Results
from workloads import Figures

from art_hipfire.common.speculation_settings import MAX_DRAFT_DEPTH
from art_hipfire.engine import EngineSettings
from art_hipfire.engine.sampling import SampledTokens
from art_hipfire.engine.slot import Slot
from art_hipfire.engine.speculation import speculator
from art_hipfire.engine.speculation.drafter import DraftOffer
from art_hipfire.engine.speculation.mtp import MtpDrafter
from art_hipfire.engine.speculation.ngram import NgramDrafter
from art_hipfire.models.decoder import Network

ACCURACY = 0.7
Answers = dict[int, w.Ids]  # by the request's seed


class FreeDrafter(NgramDrafter):
    """Always drafts token 0, at no cost."""

    def offer(self, sequences: list[Any], depth: int) -> DraftOffer:
        return DraftOffer(np.full(len(sequences), depth), np.zeros(len(sequences), int))

    def draft(self, slots: list[Slot], depth: int, sampled: SampledTokens | None) -> torch.Tensor:
        return torch.zeros(len(slots), depth, dtype=torch.int32)


class FreeDeviceDrafter(FreeDrafter):
    """The same on the device, so that steps overlap as they do with an MTP head."""

    runs_model = True

    def draft(self, slots: list[Slot], depth: int, sampled: SampledTokens | None) -> torch.Tensor:
        assert sampled
        return sampled.tokens.new_zeros(len(slots), depth)


class SimulatedDrafter(MtpDrafter):
    """Its drafts reach the engine only when the head's passes have ended, as real ones do."""

    def __init__(self, answers: Answers, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._answers = answers
        self._rng = np.random.default_rng(0)

    def draft(self, slots: list[Slot], depth: int, sampled: SampledTokens | None) -> torch.Tensor:
        """Only the device knows where the drafts start, so it picks them from a stretch of the answer."""
        super().draft(slots, depth, sampled)
        stretches = np.zeros((len(slots), MAX_DRAFT_DEPTH + depth), np.int32)
        for stretch, slot in zip(stretches, slots, strict=True):
            sequence = slot.sequence
            start = sequence.length + 1 - sequence.prompt_length
            right = self._answers.get(sequence.params.seed, ())[start : start + len(stretch)]
            stretch[: len(right)] = right
        stretches ^= self._rng.random(stretches.shape) >= ACCURACY
        on_device = self._runner.launcher.upload(stretches.ravel()).view(stretches.shape)
        return on_device.unfold(1, depth, 1).take_along_dim(self._accepted[..., None], 1)[:, 0]

    def _count_accepted(self, *arguments: Any) -> torch.Tensor:
        self._accepted = super()._count_accepted(*arguments)
        return self._accepted


def simulating(answers: Answers) -> Any:
    return patch.object(
        speculator, "new_drafter", lambda net, _, *rest: SimulatedDrafter(answers, net, *rest)
    )


@contextmanager
def running(network: Network, **settings: Any) -> Generator[Stack]:
    torch.manual_seed(0)  # for the adapter
    stack = Stack(network, EngineSettings(**settings))
    try:
        yield stack
    finally:
        stack.engine.close()
        release()


async def verify(plain: Network, _: Network, sizes: Sizes, repeats: int, results: Results) -> None:
    """A step of 4 tokens a row against a plain one. No draft is right, so each step gives one token."""
    context, count = 2048 // sizes.divisor, max(64 // sizes.divisor, 12)
    variants = [
        ("plain", FreeDrafter, {"speculate": "off"}),
        ("verify", FreeDrafter, {"draft_depth": 3}),
        ("verify_on_device", FreeDeviceDrafter, {"draft_depth": 3}),
    ]
    for name, drafter, settings in variants:
        with patch.object(speculator, "NgramDrafter", drafter), running(plain, **settings) as stack:
            for rows in (16, 8, 4, 1):
                await decode_seconds(stack, rows, context, count)  # captures the graphs
                for _ in range(repeats):
                    results.add({f"{name}_{rows}_s": await decode_seconds(stack, rows, context, count)})


async def one_slot(plain: Network, with_head: Network, sizes: Sizes, repeats: int, results: Results) -> None:
    prompt = w.tokens(512 // sizes.divisor, below=plain.config.vocab // 2)
    count = max(1024 // sizes.divisor, 40)  # The luck of the drafts moves a run of 256 tokens by 7%.

    async def decode(stack: Stack, name: str) -> tuple[Any, ...]:
        """The first run warms up."""
        for repeat in range(1 + repeats):
            before = stack.engine.stats()
            started = time.perf_counter()
            chunks = [chunk for _, chunk in await stack.sample(prompt, count, seed=1)]
            seconds = time.perf_counter() - started
            if repeat:
                results.add({f"{name}_s": seconds / count} | _drafts(name, stack.engine.stats(), before))
        return tuple(x for chunk in chunks for x in zip(chunk.ids, chunk.logprobs, strict=True))

    with running(plain, speculate="off") as stack:
        expected = await decode(stack, "one_slot_off")
    with simulating({1: tuple(token for token, _ in expected)}), running(with_head) as stack:
        assert await decode(stack, "one_slot_simulated") == expected


async def rollouts(plain: Network, with_head: Network, sizes: Sizes, repeats: int, results: Results) -> None:
    async def sample(served: ServedModel, name: str) -> list[tuple[Any, ...]]:
        """Returns the seed, the ids and the logprobs of every turn."""
        # The warm-up passes through all sizes of batch, so that their graphs are captured.
        short = replace(sizes.agent, turns=2, median=min(32, sizes.agent.median))
        _, groups = await client.rollouts(served, "warm-up", short, number=0)
        for repeat in range(repeats):
            figures, timed = await client.rollouts(served, name, sizes.agent, number=1 + repeat)
            results.add(figures)
            groups += timed
        turns = (turn for group in groups for trajectory in group for turn in trajectory.sampled_turns())
        return [(turn.params.seed, tuple(turn.ids), tuple(turn.logprobs)) for turn in turns]

    torch.manual_seed(0)  # for the adapter
    async with serve(plain, sizes.shape, speculate="off") as served:
        expected = await sample(served, "agent_off")
        for _ in range(repeats):
            results.add((await client.rollouts(served, "wide_off", sizes.wide))[0])
    release()
    torch.manual_seed(0)
    with simulating({seed: ids for seed, ids, _ in expected}):
        async with serve(with_head, sizes.shape) as served:
            assert await sample(served, "agent_simulated") == expected


def _drafts(name: str, after: dict[str, int], before: dict[str, int]) -> Figures:
    return {
        f"{name}_{key}": after[key] - before[key] for key in ("steps", "drafted_tokens", "accepted_drafts")
    }


WORKLOADS = {workload.__name__: workload for workload in (verify, one_slot, rollouts)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="a figure is the median of this many runs")
    parser.add_argument("--tiny", action="store_true", help="check this script on a CPU; it measures nothing")
    flags = parser.parse_args()
    sizes = TINY if flags.tiny else Sizes()
    results = Results(flags.json, {"card": "none"} if flags.tiny else w.machine())
    with_head = random_network(sizes.shape, sizes.device)
    plain = copy.copy(with_head)  # It shares the weights.
    plain.mtp = None
    for name in flags.only:
        with results.surviving(name):
            asyncio.run(WORKLOADS[name](plain, with_head, sizes, flags.repeats, results))
    sys.exit(bool(results.failed))


if __name__ == "__main__":
    main()
