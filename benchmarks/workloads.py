"""The GPU workloads, their floors, and the card's ceilings. Our stack and the peers all run these."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    "tiny": _COMMON
    | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 2048, "head_dim": 32}
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"num_attention_heads": 2, "num_key_value_heads": 1}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
RANK, PROMPT, OWN = 16, 4608, 768
GROUPS, GROUP, TURNS, TURN, RESULT = 2, 8, 3, 128, 48

# The 9B's sizes, for the floors.
LAYER_WEIGHTS = 6.92e9
HEAD_WEIGHTS = 1.02e9
STATE_BYTES = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)  # the recurrence's and the convolution's
TOKEN_BYTES = 8 * 2 * 4 * 256 * 2  # one token's keys and values
# A step of 64 rows that share 16,384 tokens, and have 256 of their own on average.
SHARED_DECODE_BYTES = 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) + 64 * STATE_BYTES + (16384 + 64 * 256) * TOKEN_BYTES

Ids = tuple[int, ...]
Figures = dict[str, float]


@dataclass(frozen=True)
class RolloutWorkload:
    """A batch of RL rollouts. The sizes are in tokens, and the replies' lengths are log-normal."""

    groups: int
    shared: int  # the start of every prompt
    own: int  # the rest of a group's prompt
    turns: int
    median: int
    sigma: float
    result: int  # what is added between two replies
    members: int = GROUP
    tools: int = 31  # how many the shared prompt lists, in a run under their grammar

    def lengths(self, group: int, member: int) -> list[int]:
        """The length of each of a rollout's replies."""
        rngs = (random.Random(str((group, member, turn))) for turn in range(self.turns))
        return [
            max(16, min(2048, int(rng.lognormvariate(math.log(self.median), self.sigma)))) for rng in rngs
        ]

    @property
    def all_lengths(self) -> list[list[int]]:
        return [self.lengths(group, member) for group in range(self.groups) for member in range(self.members)]

    @property
    def sampled_tokens(self) -> int:
        return sum(map(sum, self.all_lengths))

    @property
    def prompt_tokens(self) -> int:
        """The distinct tokens that are not sampled."""
        return self.shared + self.groups * (self.own + self.members * (self.turns - 1) * self.result)

    def warm_up(self) -> "RolloutWorkload":
        """The same prompts, with few and short replies."""
        return replace(self, groups=2, median=16, sigma=0.3)

    def sampling_floor(self, card: Figures) -> float:
        """The least seconds in which a card with these ceilings samples the batch.

        The longest rollout reads the weights for each of its tokens. Each sampled token reads its recurrent
        state and the KV that is its rollout's alone. Each distinct prompt token goes through the layers once.
        """
        moved = max(map(sum, self.all_lengths)) * 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS)
        for lengths in self.all_lengths:
            unshared = 0
            for length in lengths:
                moved += length * (STATE_BYTES + (unshared + length / 2) * TOKEN_BYTES)
                unshared += length + self.result
        prefill = 2 * LAYER_WEIGHTS * self.prompt_tokens
        return moved / card["copy_bytes_per_s"] + prefill / card["product_flop_per_s"]

    def update_floor(self, card: Figures) -> float:
        """The same for an update: two passes through the layers for each distinct token, and the LM head."""
        distinct = self.prompt_tokens + self.sampled_tokens
        return (
            4 * (LAYER_WEIGHTS * distinct + HEAD_WEIGHTS * self.sampled_tokens) / card["product_flop_per_s"]
        )


AGENT = RolloutWorkload(groups=16, shared=4096, own=512, turns=4, median=192, sigma=0.9, result=256)
WIDE = RolloutWorkload(groups=64, shared=0, own=256, turns=1, median=384, sigma=0.7, result=0)


def tokens(count: int, *seed: object, below: int = 248000) -> Ids:
    rng = random.Random(str(seed))
    return tuple(rng.randrange(below) for _ in range(count))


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
