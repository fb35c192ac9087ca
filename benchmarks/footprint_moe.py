"""Qwen3.5-35B-A3B's shapes with random weights and a rank-16 adapter: serving on a 24 GB card, and training.

python benchmarks/footprint_moe.py [serve train train_24gb bf16]
"""

import engine_workloads as engine
import gpu
import torch
import workloads as w
from engine_workloads import GIB, Stack, on_24_gb, running
from random_model import random_tensor
from workloads import Figures

from art_hipfire.engine import EngineSettings
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.quantizing_loader import quantizing_loader
from hipfire_kernels.packed import QuantizedWeight

# transformers' defaults are the 35B-A3B's.
SHAPE = w.SHAPES["9b"] | {"model_type": "qwen3_5_moe_text"}


def packed_network() -> Network:
    """MQ4 weights and Q8 KV. The experts' codes are drawn, which is far quicker than quantising them."""
    config = DecoderConfig.parse(SHAPE).with_kv("q8")
    others = quantizing_loader(random_tensor)

    def take(name: str, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor | QuantizedWeight:
        if ".experts." not in name:
            return others(name, size, dtype)
        codes = torch.empty(*size[:2], size[2] // 4, dtype=torch.int16, device="cuda")
        header = torch.tensor([0.0043, -7.5 * 0.0043], dtype=torch.float16, device="cuda")
        return QuantizedWeight(
            codes.random_(-(2**15), 2**15), header.repeat(*size[:2], size[2] // 128), torch.bfloat16
        )

    torch.manual_seed(0)
    return Network(config, take)


async def speeds(stack: Stack, *slots: int) -> Figures:
    figures = {"prefill_tok_s": w.PROMPT / (await engine.prefill(stack))["prefill_s"]}
    for count in slots:
        each = (await engine.decode(stack, count, w.PROMPT, 128))[f"decode_{count}_s"]
        figures[f"decode_{count}_tok_s"] = count / each
    assert stack.engine.stats()["graph_replays"]
    return figures


async def serve() -> Figures:
    """Two slots of 32,768 tokens under the cap. Last, both are filled."""
    with (
        on_24_gb(),
        running(packed_network(), EngineSettings(slots=2, context=32768, training=False)) as stack,
    ):
        plan = stack.engine.plan
        figures = {"weights_and_adapters_gib": (torch.cuda.memory_allocated() - plan.pool_bytes) / GIB}
        figures |= await speeds(stack, 1, 2)
        figures["full_tok_s"] = 2 / (await engine.decode(stack, 2, 32768 - 128, 128))["decode_2_s"]
        assert not stack.engine.stats()["preemptions"]
        return figures | {"kv_tokens": plan.kv_tokens, "peak_gib": torch.cuda.max_memory_reserved() / GIB}


async def train() -> Figures:
    """gpu.py's update and its whole step, with the card to itself."""
    with running(packed_network(), EngineSettings(slots=16, kv_tokens=1 << 17)) as stack:
        figures = await engine.train(stack)
        figures["train_tok_s"] = (w.PROMPT + w.GROUP * w.OWN) / figures["train_s"]
        return figures | await engine.step(stack)


async def train_24gb() -> Figures:
    """An update on two rollouts of a 4,608-token prompt, under the cap."""
    with on_24_gb(), running(packed_network(), EngineSettings(slots=2, context=8192)) as stack:
        runs = [await stack.update(engine.made_up(w.rollouts(2))) for _ in range(2)]
        return {"train_s": runs[-1]["seconds"], "reserved_gib": torch.cuda.max_memory_reserved() / GIB}


async def bf16() -> Figures:
    """The same model unquantised, which takes 65 GiB."""
    torch.manual_seed(0)
    network = Network(DecoderConfig.parse(SHAPE), random_tensor)
    with running(network, EngineSettings(slots=16, kv_tokens=1 << 17)) as stack:
        return await speeds(stack, 1, 2) | await engine.train(stack) | await engine.step(stack)


WORKLOADS = {"serve": serve, "train": train, "train_24gb": train_24gb, "bf16": bf16}

if __name__ == "__main__":
    gpu.run_named(WORKLOADS)
