"""A benchmark's JSON file. It is written anew with each figure, in case the run is cut off."""

import json
import statistics
import traceback
from collections import defaultdict
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import workloads as w
from workloads import Figures


class Results:
    """Keeps each run's value under "runs". A figure is their median, and a gap is their largest."""

    def __init__(self, path: Path, fixed: dict[str, Any]) -> None:
        """`fixed` is what does not come in runs: the card, its ceilings and the peers' results."""
        self._path = path
        self._runs: dict[str, list[float]] = defaultdict(list)
        self.fixed = fixed
        self.failed: list[str] = []
        self.save()

    def add(self, figures: Figures) -> None:
        print(json.dumps(figures), flush=True)
        for key, value in figures.items():
            self._runs[key].append(value)
        self.save()

    @contextmanager
    def surviving(self, workload: str) -> Generator[None]:
        """Prints and notes an error, so that the other workloads still run."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failed.append(workload)
            self.save()

    def save(self) -> dict[str, Any]:
        figures = {key: (max if "_gap" in key else statistics.median)(x) for key, x in self._runs.items()}
        whole = self.fixed | figures
        whole |= shares(whole) | ratios(whole) | {"failed": self.failed, "runs": self._runs}
        self._path.write_text(json.dumps(whole, indent=2) + "\n")
        return whole


def shares(result: dict[str, Any]) -> Figures:
    """Each floor on this card, and the floor over the time."""
    if "copy_bytes_per_s" not in result:
        return {}
    floors = {}
    for name, workload in (("agent", w.AGENT), ("wide", w.WIDE)):
        floors[f"{name}_sampling"] = workload.sampling_floor(result)
        floors[f"{name}_update"] = workload.update_floor(result)
    floors["decode_64_shared"] = w.SHARED_DECODE_BYTES / result["copy_bytes_per_s"]
    for name in ("decode_1", "decode_64"):
        if f"{name}_bytes" in result:
            floors[name] = result[f"{name}_bytes"] / result["copy_bytes_per_s"]
    figures = {}
    for name, floor in floors.items():
        if f"{name}_s" in result:
            figures[f"{name}_floor_s"] = floor
            figures[f"{name}_share"] = floor / result[f"{name}_s"]
    return figures


def ratios(result: dict[str, Any]) -> Figures:
    """The peers' times over ours, and the time a token under the grammar over the plain one."""
    figures = {}
    for peer, suffix in (("peer", "ratio"), ("vllm", "vllm_ratio")):
        for name in ("prefill", "train", "step", "agent_sampling", "wide_sampling"):
            if f"{name}_s" in result.keys() & result.get(peer, {}).keys():
                figures[f"{name}_{suffix}"] = result[peer][f"{name}_s"] / result[f"{name}_s"]
    if {"strict_sampling_s", "agent_sampling_s"} <= result.keys():
        ratio = result["strict_sampling_s"] / result["agent_sampling_s"]
        drawn = 1 - result["strict_forced_tokens"] / result["strict_sampled_tokens"]
        # A forced token takes no step of its own, so the second figure gives no credit for those.
        figures |= {"strict_ratio": ratio, "strict_drawn_ratio": ratio / drawn}
    return figures
