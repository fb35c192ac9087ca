"""vLLM 0.26 on gpu.py's agent and wide: the same shapes, adapter rank, prompt lengths and reply lengths.

    python benchmarks/vllm_peer.py --json vllm.json [--kv-gib 48 --wait]

It needs an environment with vLLM, and nothing of art-hipfire. vLLM is handed token ids and returns ids with
their logprobs, so it pays for no chat template, tokenizer or HTTP, as gpu.py does.
"""

import argparse
import asyncio
import itertools
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import workloads as w
from results import Results
from safetensors.torch import save_file
from workloads import Figures, RolloutWorkload

WORKLOADS = {"agent": w.AGENT, "wide": w.WIDE}
ENVIRONMENT = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
# Half as many sizes as vLLM's own, which shortens its start. Its own end at 512 tokens, which leaves most
# steps that hold a tool's result outside any graph.
GRAPH_SIZES = [
    1,
    2,
    4,
    8,
    *range(16, 128, 16),
    *range(128, 256, 32),
    *range(256, 513, 64),
    768,
    1024,
    1536,
    2048,
]
# The inputs and outputs of the 9B's projections.
_MLP = {"mlp.gate_proj": (4096, 12288), "mlp.up_proj": (4096, 12288), "mlp.down_proj": (12288, 4096)}
_ATTENTION = {"q_proj": 8192, "k_proj": 1024, "v_proj": 1024, "o_proj": 4096}
_DELTA_NET = {"in_proj_qkv": 8192, "in_proj_z": 4096, "in_proj_b": 32, "in_proj_a": 32, "out_proj": 4096}


def write_model(folder: Path) -> None:
    """The 9B's config as published, and a PEFT adapter on every projection. vLLM makes up the weights."""
    text = w.SHAPES["9b"] | {"dtype": "bfloat16", "mamba_ssm_dtype": "float32", "eos_token_id": 248044}
    text["rope_parameters"] = text["rope_parameters"] | {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    }
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": {
            "model_type": "qwen3_5",
            "depth": 1,
            "out_hidden_size": 4096,
            "deepstack_visual_indexes": [],
        },
    }
    (folder / "config.json").write_text(json.dumps(config))

    tensors = {}
    for layer in range(32):
        mixer, sizes = ("self_attn", _ATTENTION) if layer % 4 == 3 else ("linear_attn", _DELTA_NET)
        modules = _MLP | {f"{mixer}.{name}": (4096, outputs) for name, outputs in sizes.items()}
        for module, (inputs, outputs) in modules.items():
            name = f"base_model.model.model.language_model.layers.{layer}.{module}"
            for half, shape in (("A", (w.RANK, inputs)), ("B", (outputs, w.RANK))):
                tensors[f"{name}.lora_{half}.weight"] = torch.empty(shape, dtype=torch.bfloat16).normal_(
                    0, 0.01
                )
    targets = sorted({name.split(".")[-3] for name in tensors})
    adapter = {
        "peft_type": "LORA",
        "r": w.RANK,
        "lora_alpha": 2 * w.RANK,
        "bias": "none",
        "target_modules": targets,
    }
    (folder / "adapter").mkdir()
    (folder / "adapter/adapter_config.json").write_text(json.dumps(adapter))
    save_file(tensors, folder / "adapter/adapter_model.safetensors")


def engine_settings(kv_gib: float | None) -> dict[str, Any]:
    settings = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": 32768,
        "enable_lora": True,
        "max_lora_rank": w.RANK,
        "enable_prefix_caching": True,  # off by default for hybrid models
        "max_num_seqs": w.WIDE.groups * w.WIDE.members,  # so that no rollout waits
        "max_num_batched_tokens": 8192,
        "gdn_prefill_backend": "triton",
        "disable_log_stats": True,
        # Every request has the adapter, so graphs without one would never run.
        "compilation_config": {"cudagraph_capture_sizes": GRAPH_SIZES, "cudagraph_specialize_lora": False},
    }
    if kv_gib:
        # The share then sizes nothing, but vLLM refuses to start unless that much is free.
        settings |= {"kv_cache_memory_bytes": int(kv_gib * 2**30), "gpu_memory_utilization": 0.25}
    return settings


class Peer:
    """vLLM's engine, in a process of its own as under `vllm serve`."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        from vllm import AsyncEngineArgs
        from vllm.lora.request import LoRARequest
        from vllm.v1.engine.async_llm import AsyncLLM

        self.engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder), **settings))
        self._adapter = LoRARequest("random", 1, str(folder / "adapter"))
        self._requests = itertools.count()

    async def sample(self, prompt: w.Ids, length: int) -> tuple[w.Ids, int]:
        """The reply, and how many of the prompt's tokens were computed."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        # There is no seed, which would put the request on vLLM's slower sampler.
        params = SamplingParams(
            max_tokens=length,
            temperature=1,
            ignore_eos=True,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        request = str(next(self._requests))
        outputs = self.engine.generate(
            {"prompt_token_ids": list(prompt)}, params, request, lora_request=self._adapter
        )
        last = [output async for output in outputs][-1]
        (reply,) = last.outputs
        assert len(reply.token_ids) == len(reply.logprobs) == length
        return tuple(reply.token_ids), len(prompt) - (last.num_cached_tokens or 0)

    async def rollouts(self, name: str, workload: RolloutWorkload) -> Figures:
        """Samples a batch with prompts that no other batch has."""
        batch = next(self._requests)
        shared = w.tokens(workload.shared, batch)
        prompts = [shared + w.tokens(workload.own, batch, group) for group in range(workload.groups)]
        members = range(workload.members)
        results = [
            [w.tokens(workload.result, turn, member) for turn in range(workload.turns)] for member in members
        ]

        async def rollout(group: int, member: int) -> int:
            prompt = prompts[group]
            prefilled = 0
            for length, result in zip(workload.lengths(group, member), results[member], strict=True):
                reply, computed = await self.sample(prompt, length)
                prompt += reply + result
                prefilled += computed
            return prefilled

        await self.engine.reset_prefix_cache()
        start = time.perf_counter()
        counts = await asyncio.gather(
            *itertools.starmap(rollout, itertools.product(range(workload.groups), members))
        )
        return {
            f"{name}_sampling_s": time.perf_counter() - start,
            f"{name}_sampled_tokens": workload.sampled_tokens,
            f"{name}_prefilled_tokens": sum(counts),
        }


async def measure(flags: argparse.Namespace, folder: Path) -> Results:
    settings = engine_settings(flags.kv_gib)
    start = time.perf_counter()
    write_model(folder)
    peer = Peer(folder, settings)
    try:
        # vLLM compiles some kernels only when a batch of a new size arrives.
        for name in flags.only:
            workload = WORKLOADS[name]
            await peer.rollouts("warm-up", replace(workload.warm_up(), groups=workload.groups))
        fixed = {"card": torch.cuda.get_device_name(), "vllm_version": version("vllm"), "settings": settings}
        results = Results(flags.json, fixed | {"start_s": time.perf_counter() - start})
        if flags.wait:
            print("ready: waiting for a line on stdin", flush=True)
            await asyncio.to_thread(sys.stdin.readline)
        for name in flags.only * flags.repeats:
            with results.surviving(name):
                results.add(await peer.rollouts(name, WORKLOADS[name]))
    finally:
        peer.engine.shutdown()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="a figure is the median of this many runs")
    parser.add_argument("--kv-gib", type=float, help="the cache's size; by default, what is free")
    parser.add_argument("--wait", action="store_true", help="once warm, time nothing until a line on stdin")
    flags = parser.parse_args()
    os.environ.update(ENVIRONMENT | dict(os.environ))
    with tempfile.TemporaryDirectory() as folder:
        results = asyncio.run(measure(flags, Path(folder)))
    results.fixed |= w.machine()
    results.save()
    sys.exit(bool(results.failed))


if __name__ == "__main__":
    main()
