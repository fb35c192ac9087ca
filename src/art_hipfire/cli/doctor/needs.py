"""The memory that a model needs to serve and to train, and the memory that this machine has."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from art_hipfire.cli.doctor.outline import Outline
from art_hipfire.engine.memory import (
    EngineSettings,
    plan_memory,
    sampling_bytes,
    sequence_bytes,
    wanted_context,
)

_ADAPTER_COPIES = 4  # the weights, their gradient and AdamW's two moments
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Needs:
    """Bytes on the device. The engine and the trainer turn any more into slots, cache and speed."""

    weights: int
    sequence: int  # the KV and the recurrent state of one sequence as long as the context
    step: int
    adapter: int  # with its gradient and optimizer; 0 for serving

    @property
    def total(self) -> int:
        """The sum of the parts."""
        return self.weights + self.sequence + self.step + self.adapter


def estimate_needs(outline: Outline, settings: EngineSettings) -> Needs:
    """What it takes to serve, or with `settings.training` to serve and train in turns."""
    step = sampling_bytes(outline, settings)
    if settings.training:
        step = max(step, outline.training_bytes(outline.tree_tokens()))
    return Needs(
        weights=outline.weight_bytes,
        sequence=sequence_bytes(outline, wanted_context(outline, settings)),
        step=step,
        adapter=_ADAPTER_COPIES * outline.adapter_bytes if settings.training else 0,
    )


def describe_needs(outline: Outline, settings: EngineSettings, free: int) -> tuple[bool, str]:
    """Whether the model fits in `free` bytes, and a line with the figures."""
    needs = estimate_needs(outline, settings)
    parts = [
        f"weights {gib(needs.weights)}",
        f"a sequence of {wanted_context(outline, settings):,} tokens {gib(needs.sequence)}",
        f"a step {gib(needs.step)}",
    ]
    if settings.training:
        parts.append(f"the adapter {gib(needs.adapter)}")
    figures = f"needs {gib(needs.total)} of {gib(free)} GiB free ({', '.join(parts)})"
    if needs.total > free:
        return False, f"does not fit: {figures}"
    try:
        plan = plan_memory(outline, settings)
    except ValueError as error:
        return False, f"does not fit: {figures}, and {error}"
    return True, f"fits: {figures}, and gets {plan.slots} slots and a context of {plan.context:,}"


def free_device_bytes(outline: Outline) -> int:
    """What this process may still allocate on the outline's device, before the weights."""
    if outline.device.type == "cpu":
        return free_host_bytes()
    return outline.free_bytes() + outline.weight_bytes


def free_host_bytes() -> int:
    """The host's available memory. psutil does not see a container's limit, so that is read too."""
    available = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return available if limit == "max" else min(available, int(limit) - psutil.Process().memory_info().rss)


def gib(size: int) -> str:
    """A size in GiB, without the unit."""
    return f"{size / 2**30:,.2f}"
