"""The GPU workloads, as token ids, and the card's ceilings. Our stack and the peer's both run these."""

import random
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

_COMMON = {
    "model_type": "qwen3_5_text",
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# transformers' defaults are the 9B's.
SHAPES: dict[str, dict[str, Any]] = {
    "9b": _COMMON,
    "4b": _COMMON | {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
}
RANK, PROMPT, OWN = 16, 4608, 768
GROUPS, GROUP, TURNS, TURN, RESULT = 2, 8, 3, 128, 48

Ids = tuple[int, ...]


def tokens(count: int, *seed: object) -> Ids:
    rng = random.Random(str(seed))
    return tuple(rng.randrange(248000) for _ in range(count))


def rollouts(count: int = GROUP) -> list[tuple[Ids, Ids]]:
    """(context, trained tokens) of a group: a shared prompt, then own tokens, of which half are trained."""
    return [(tokens(PROMPT) + tokens(OWN // 2, i), tokens(OWN // 2, i, "trained")) for i in range(count)]


def seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """The median wall time after one run that warms up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def machine() -> dict[str, Any]:
    source = torch.empty(1 << 31, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    copy = seconds(lambda: [target.copy_(source) for _ in range(20)]) / 20
    product = seconds(lambda: [square @ square for _ in range(10)]) / 10
    return {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "copy_bytes_per_s": 2 * len(source) / copy,
        "product_flop_per_s": 2 * 8192**3 / product,
    }
