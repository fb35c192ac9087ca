"""The quickstart's shape on SmolLM2-135M, beside transformers and PEFT, and the adapters alone.

    python benchmarks/cpu.py [--json FILE] [--only decode step adapters]

Run it on an idle machine.
"""

import argparse
import asyncio
import importlib
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM

import art_hipfire as art
from art_hipfire.common.train_settings import TrainSettings
from art_hipfire.engine import Engine, EngineSettings
from art_hipfire.local import LocalBackend
from art_hipfire.models.loading import load_network
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.rl import selection
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.sampling import SampleRequest, SamplingParams

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
shop = importlib.import_module("examples.shop")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, CONTEXT, NEW, ROUNDS = 32, 128, 21, 5
Figures = dict[str, Any]


def peer_model(dtype: str, adapter: bool = True) -> Any:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    return (peft.get_peft_model(model, config, autocast_adapter_dtype=False) if adapter else model).eval()


def generate(model: Any, prompts: Sequence[Sequence[int]], count: int) -> float:
    """The median time of a decode step."""
    width, times = max(map(len, prompts)), []
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    options = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "min_new_tokens": count}
    model.generate(
        input_ids=ids, attention_mask=mask.long(), logits_processor=[clock], pad_token_id=0, **options
    )
    return median_gap(times)


def median_gap(times: list[float]) -> float:
    return torch.tensor(times, dtype=torch.float64).diff().median().item()


async def decode() -> Figures:
    """32 rows with distinct contexts, at temperature 1, with an adapter and without."""
    rng, network = random.Random(0), load_network(MODEL, device="cpu")
    prompts = [tuple(rng.choices(range(1000, 40000), k=CONTEXT)) for _ in range(ROWS)]
    figures = {}
    plain = EngineSettings(speculate="off")  # so that a step gives each row one token, as the peer's does

    async def ours(adapter: Lora | None) -> float:
        async def arrivals(prompt: tuple[int, ...], count: int) -> list[float]:
            request = SampleRequest("", prompt, SamplingParams(count))
            return [time.perf_counter() async for _ in engine.sample(request, adapter)]

        # Closed before the peer runs, so that their threads do not compete.
        with closing(Engine(network, GrammarMasks(None, network.config.vocab), plain)) as engine:
            await asyncio.gather(*(arrivals(prompt, 1) for prompt in prompts))  # so that they start together
            return median_gap((await asyncio.gather(*(arrivals(prompt, NEW) for prompt in prompts)))[0])

    for name, adapter in (("decode", Lora.create(network, LoraSpec(), 0)), ("base_decode", None)):
        models = {x: peer_model(x, bool(adapter)) for x in ("bfloat16", "float32")}
        peers = {x: generate(model, prompts, NEW) for x, model in models.items()}
        best = min(peers, key=peers.__getitem__)
        # In turns, because a shared host's speed drifts.
        rounds = [(await ours(adapter), generate(models[best], prompts, NEW)) for _ in range(ROUNDS)]
        each, peers[best] = map(statistics.median, zip(*rounds, strict=True))
        figures |= {f"{name}_s": each, f"peer_{name}_s": peers, f"{name}_ratio": min(peers.values()) / each}
    return figures


async def our_step(warm: int = 4) -> tuple[float, list[list[Observation]], list[Sequence[Observation]]]:
    """The time of the quickstart's fifth step, the turns of all its rollouts, and of those it trained on."""
    model = art.TrainableModel(
        name="step", project="cpu", base_model=MODEL, lora_config={"rank": 8, "alpha": 32}
    )
    with tempfile.TemporaryDirectory() as path:
        async with LocalBackend(path=path, device="cpu") as backend:
            await model.register(backend)
            for step in range(warm + 1):
                start = time.perf_counter()
                groups = await shop.attempt(model, random.Random(step), shop.Flags().group_size)
                await backend.train(model, groups, learning_rate=shop.Flags().learning_rate, verbose=False)
            seconds = time.perf_counter() - start
    chosen = selection.select(groups, model.name, warm, TrainSettings()).groups
    trained = [member.turns for group in chosen for member in group]
    return seconds, [[x for x in rollout._turns() if x] for group in groups for rollout in group], trained


def peer_step(dtype: str, rollouts: list[list[Observation]], trained: list[Sequence[Observation]]) -> float:
    """The same prompts and as many tokens by `generate`, without a grammar; then one update."""
    model = peer_model(dtype)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
    start = time.perf_counter()
    for turn in range(2):
        if turns := [rollout[turn] for rollout in rollouts if len(rollout) > turn]:
            generate(model, [x.prompt_ids for x in turns], max(len(x.ids) for x in turns))
    for turns in trained:
        ids = torch.tensor(turns[-1].prompt_ids + turns[-1].ids)
        at = torch.cat([torch.arange(len(x.ids)) + len(x.prompt_ids) for x in turns])
        logits = model(input_ids=ids[None], logits_to_keep=at - 1, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits.float(), ids[at]).backward()
    optimizer.step()
    return time.perf_counter() - start


async def step() -> Figures:
    ours, rollouts, trained = await our_step()
    dtype = str(load_network(MODEL, device="cpu").dtype).removeprefix("torch.")  # the faster one on this CPU
    peer_step(dtype, rollouts[:4], trained[:2])  # warms up
    peer = peer_step(dtype, rollouts, trained)
    counts = {"rollouts": len(rollouts), "trained_rollouts": len(trained), "dtype": dtype}
    return counts | {"step_s": ours, "peer_step_s": peer, "step_ratio": peer / ours}


async def adapters() -> Figures:
    return await importlib.import_module("adapters").measure()


if __name__ == "__main__":
    parts = {"decode": decode, "step": step, "adapters": adapters}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    result = {"threads": torch.get_num_threads(), "torch": torch.__version__}
    for name in flags.only:
        result |= asyncio.run(parts[name]())
    print(text := json.dumps(result, indent=2))
    if flags.json:
        flags.json.write_text(text + "\n")
