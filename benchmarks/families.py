"""Decoding and training at the shapes of three mixtures of experts, with random weights and a LoRA.

    python benchmarks/families.py gpt-oss-20b [--only decode step] [--profile] [--json figures.json]

A whole model needs an 80 GB card. With `--layers 2`, a few GiB compile the same kernels.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import engine_workloads as engine
import gpu
import torch
import workloads as w
from engine_workloads import GIB, Stack, on_24_gb, running
from random_model import random_tensor
from workloads import Figures

from art_hipfire.engine import EngineSettings
from art_hipfire.engine.memory import sequence_bytes
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.train.past import TreePast
from hipfire_kernels import ops
from hipfire_kernels.layout import Tree
from hipfire_kernels.mxfp4 import EXPONENT_BIAS, Mxfp4Weight

# The fields of each published config.json that affect speed and memory.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "vocab_size": 151936, "max_position_embeddings": 40960}
    | {"hidden_size": 2048, "num_hidden_layers": 48}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "vocab_size": 201088, "max_position_embeddings": 131072}
    | {"hidden_size": 2880, "num_hidden_layers": 24, "sliding_window": 128}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
    "gemma-4-26b-a4b": {"model_type": "gemma4_text", "vocab_size": 262144, "max_position_embeddings": 262144}
    | {"hidden_size": 2816, "num_hidden_layers": 30, "sliding_window": 1024, "intermediate_size": 2112}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    | {"num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
}
IN_MXFP4 = "gpt-oss-20b"
TINY = {"hidden_size": 64, "vocab_size": 512, "sliding_window": 16, "head_dim": 32, "global_head_dim": 32}
TINY |= {"intermediate_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 8}

SLOTS = 64
CONTEXT = 2048  # a row's mean length while it is timed
REPLY = 64
_WORKING_BYTES = 4 * GIB  # for the adapters, the graphs and a chunk of prompts


def random_network(model: str, layers: int | None, device: str) -> Network:
    """The embeddings outweigh what the layers add, so each token has a route of its own, as in a real model.

    The final norm's weight is small and of either sign. Otherwise a tied head would repeat the last token.
    """
    fields = MODELS[model]
    if device == "cpu":
        fields = {name: TINY.get(name, value) for name, value in fields.items()}
    config = DecoderConfig.parse(fields)
    if layers:  # One of each kind comes first.
        config = replace(config, layers=tuple(islice(cycle(dict.fromkeys(config.layers)), layers)))

    def take(name: str, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor | Mxfp4Weight:
        if model == IN_MXFP4 and len(size) == 3:
            activations = torch.bfloat16 if device == "cuda" else torch.float32
            weight = Mxfp4Weight.empty(size, activations, torch.device(device))
            weight.codes.random_(-(2**15), 2**15)
            weight.scales.fill_(EXPONENT_BIAS - 7)  # for a standard deviation of 0.023
            return weight
        tensor = random_tensor(name, size, dtype, device)
        if len(size) == 2 and size[0] == config.vocab:
            return tensor.normal_()
        is_factor = "norm" in name or name.endswith(("scale", "scalar"))
        return tensor.fill_(1) if is_factor and ".layers." in name else tensor

    torch.manual_seed(0)
    return Network(config, take)


@torch.no_grad()
def experts_used(stack: Stack, rows: list[w.Ids], steps: int) -> torch.Tensor:
    """How many experts of each layer the rows' last `steps` tokens use in a step, on average.

    A graph's routes cannot be read, so the rows run again, which by rule 1 routes them alike.
    """
    network = stack.network
    backend = ops._backend(network.device)
    route = backend.route
    loras = stack.state.adapter.pack(network)
    chosen = []

    def recording(*arguments: Any) -> Any:
        weights, routes = route(*arguments)
        chosen.append(routes.chosen[-steps:].clone())
        return weights, routes

    tree = Tree([len(rows[0])], [-1], network.device)
    with patch.object(backend, "route", recording):
        for tokens in torch.tensor(rows, device=network.device):
            network(tokens, tree.positions, TreePast(tree, network.config), loras)
    by_row = torch.stack(chosen).unflatten(0, (len(rows), -1))  # [rows, layers, steps, top]
    ordered = by_row.permute(1, 2, 0, 3).flatten(2).sort().values
    return (1 + ordered.diff().count_nonzero(2)).float().mean(1)


def step_bytes(network: Network, used: list[float], context: int) -> Figures:
    """What a decode step must read: dense weights, the experts that it uses, and the KV within windows."""
    mixtures = [layer.experts for layer in network.layers if layer.experts]
    dense = [network.head.weight, *(x.weight for x in network.projections), *(x.router for x in mixtures)]
    expert_bytes = [(x.up.nbytes + x.down.nbytes) / x.up.shape[0] for x in mixtures]
    kv_values = sum(
        min(context, spec.window or context) * 2 * spec.kv_heads * spec.head_dim
        for spec in network.config.attention_layers
    )
    return {
        "dense_bytes": sum(weight.nbytes for weight in dense),
        "expert_bytes": sum(count * size for count, size in zip(used, expert_bytes, strict=True)),
        "kv_bytes": SLOTS * kv_values * network.dtype.itemsize,
    }


async def print_profile(stack: Stack, prompts: list[w.Ids]) -> None:
    """A kernel may start before the last one ends, and wait. It is charged only the time after that end."""
    steps = REPLY // 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        await asyncio.gather(*(stack.sample(prompt, steps, seed) for seed, prompt in enumerate(prompts, 1)))
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        print_kernels(json.loads(trace.read_text())["traceEvents"], steps)


def print_kernels(events: list[dict[str, Any]], steps: int) -> None:
    micros, calls = Counter[str](), Counter[str]()
    last_end = 0.0
    for event in sorted((x for x in events if x.get("cat") == "kernel"), key=lambda x: x["ts"] + x["dur"]):
        name = f"{event['name'][:48]} {event['args']['grid']}"
        end = event["ts"] + event["dur"]
        micros[name] += end - max(event["ts"], last_end)
        calls[name] += 1
        last_end = end
    print(f"{'kernel and grid':68} calls/step  us/call  us/step")
    for name, total in micros.most_common(24):
        print(f"{name:68} {calls[name] / steps:10.1f} {total / calls[name]:8.1f} {total / steps:8.0f}")
    print(f"{'all':68} {calls.total() / steps:10.1f} {'':8} {micros.total() / steps:8.0f}", flush=True)


async def decode(network: Network, flags: argparse.Namespace) -> Figures:
    """The rows are shorter than `CONTEXT` if the card cannot hold that many tokens beside the weights."""
    context = REPLY
    if not flags.tiny:
        room = (network.free_bytes() - _WORKING_BYTES) // sequence_bytes(network, SLOTS)
        context = min(CONTEXT, room - REPLY)
    longest = context + REPLY
    settings = EngineSettings(
        slots=SLOTS, context=longest, kv_tokens=SLOTS * longest, chunk=2048, adapters=1, spill_gib=0
    )
    with running(network, replace(settings, training=False, speculate="off")) as stack:
        prompts = [stack.tokens(context - REPLY // 2, "decode", i) for i in range(SLOTS)]
        replies = await engine.decode_together(stack, prompts, REPLY)
        assert not stack.engine.stats()["preemptions"]
        if flags.profile:
            await print_profile(stack, prompts)
    sampled = [tuple(token for _, chunk in reply for token in chunk.ids) for reply in replies]
    rows = [prompt + ids[:-1] for prompt, ids in zip(prompts, sampled, strict=True)]
    used = experts_used(stack, rows, REPLY - 1)
    moved = step_bytes(network, used.tolist(), context)
    seconds = engine.step_seconds(replies)
    return moved | {
        "decode_context": context,
        "experts_used": used.mean().item(),
        "decode_64_s": seconds,
        "decode_64_bytes_per_s": sum(moved.values()) / seconds,
    }


async def step(network: Network, flags: argparse.Namespace, name: str = "step") -> Figures:
    """gpu.py's step, after a short one that warms up. A model with fewer layers has a shorter step too."""
    divisor = 32 if flags.tiny else 4 if flags.layers else 1
    settings = EngineSettings(spill_gib=0, kv_tokens=1 << 15 if divisor > 1 else None)
    with running(network, settings) as stack:
        await engine.step(stack, divisor=max(divisor, 8))
        figures = await engine.step(stack, name, divisor)
        return figures | {
            f"{name}_kv_tokens": stack.engine.plan.kv_tokens,
            f"{name}_reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        }


async def step_24gb(network: Network, flags: argparse.Namespace) -> Figures:
    with on_24_gb():
        return await step(network, flags, "step_24gb")


WORKLOADS = {"decode": decode, "step": step, "step_24gb": step_24gb}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="by default, only gpt-oss has step_24gb")
    parser.add_argument("--layers", type=int, help="keep this many layers")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time in a decode step")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--tiny", action="store_true", help="check this script on a CPU; it measures nothing")
    flags = parser.parse_args()
    if flags.layers is not None and flags.layers < 1:
        parser.error("--layers must be at least 1")
    if flags.tiny and (flags.profile or "step_24gb" in (flags.only or ())):
        parser.error("--profile and step_24gb need a GPU")
    if not flags.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    flags.only = flags.only or [
        "decode",
        "step",
        *["step_24gb"] * (flags.model == IN_MXFP4 and not flags.tiny),
    ]
    return flags


def main() -> None:
    flags = parse_flags()
    figures: dict[str, Any] = {} if flags.tiny else w.machine()
    gpu.release()
    network = random_network(flags.model, flags.layers, "cpu" if flags.tiny else "cuda")
    figures |= {"model": flags.model, "layers": len(network.layers)}
    figures["weights_gib"] = torch.cuda.memory_allocated() / GIB
    failed = []
    for name in flags.only:
        gpu.release()
        try:
            figures |= asyncio.run(WORKLOADS[name](network, flags))
        except Exception:  # One workload that fails does not stop the rest.
            failed.append(name)
            traceback.print_exc()
        if "decode_64_s" in figures and not flags.tiny:
            figures["decode_64_share"] = figures["decode_64_bytes_per_s"] / figures["copy_bytes_per_s"]
        if flags.json:
            flags.json.write_text(json.dumps(figures, indent=2))
    print(json.dumps(figures, indent=2))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
