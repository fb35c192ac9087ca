"""MQ4 at Qwen3.5-9B's shapes, with random weights and a rank-16 adapter: its speed, and a step in 16 GB.

python benchmarks/footprint_mq4.py [speed capped]
"""

from contextlib import closing

import engine_workloads as engine
import gpu
import torch
import workloads as w
from engine_workloads import GIB, Stack
from random_model import random_network, random_tensor
from workloads import Figures

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.mtp import MtpHead
from art_hipfire.models.quantizing_loader import quantizing_loader


def packed_network(kv: str | None = None, *, mtp: bool) -> Network:
    torch.manual_seed(0)
    load = quantizing_loader(random_tensor)
    network = Network(DecoderConfig.parse(w.SHAPES["9b"]).with_kv(kv), load)
    if mtp:
        network.mtp = MtpHead(network, load)
    return network


async def times(network: Network) -> Figures:
    figures = {"weights_gib": torch.cuda.memory_allocated() / GIB}
    stack = Stack(network)
    with closing(stack.engine):
        for slots in (1, 16):
            figures |= await engine.decode(stack, slots, 512)
        return figures | await engine.prefill(stack)


async def speed() -> Figures:
    """Against our own bfloat16. Neither has an MTP head."""
    plain = await times(random_network("9b", mtp=False))
    gpu.release()
    packed = await times(packed_network(mtp=False))
    figures = {f"{kind}_{key}": x[key] for kind, x in (("bf16", plain), ("mq4", packed)) for key in x}
    timed = ("decode_1", "decode_16", "prefill")
    return figures | {f"mq4_{name}_speedup": plain[f"{name}_s"] / packed[f"{name}_s"] for name in timed}


async def capped() -> Figures:
    """gpu.py's step with Q8 KV too, from the load on. 1 GiB of the 16 GB is left for CUDA itself."""
    torch.cuda.set_per_process_memory_fraction((16e9 - GIB) / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    try:
        stack = Stack(packed_network("q8", mtp=True))
        with closing(stack.engine):
            await stack.update(engine.made_up(w.rollouts(2)))  # compiles the backward kernels
            plan = stack.engine.plan
            return await engine.step(stack, "mq4_step_16gb") | {
                "slots": plan.slots,
                "kv_tokens": plan.kv_tokens,
            }
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


WORKLOADS = {"speed": speed, "capped": capped}

if __name__ == "__main__":
    gpu.run_named(WORKLOADS)
