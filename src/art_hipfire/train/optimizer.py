"""AdamW as a pure function: a step that fails or cannot be saved leaves the old state as it was."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.lora import Lora

_FILE = "optimizer.safetensors"


@dataclass(frozen=True)
class AdamW:
    """The optimizer's settings for one step. The gradient is first clipped to `max_norm`."""

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.1
    max_norm: float = 0.1


@dataclass(frozen=True, eq=False)
class TrainState:
    """An adapter with its optimizer's moments. None of these tensors is ever written to."""

    adapter: Lora
    exp_avg: dict[str, Tensor]  # stored as "mean.NAME"
    exp_avg_sq: dict[str, Tensor]  # stored as "square.NAME"
    updates: int = 0

    @classmethod
    def start(cls, adapter: Lora) -> Self:
        """The state before the adapter's first update."""
        zeros = {name: torch.zeros_like(tensor) for name, tensor in adapter.tensors.items()}
        return cls(adapter, zeros, zeros)

    @classmethod
    def load(cls, folder: Path, adapter: Lora) -> Self:
        """Reads the moments that were saved in `folder` beside `adapter`."""

        def moments(kind: str) -> dict[str, Tensor]:
            return {
                name: stored[f"{kind}.{name}"].to(weight.device, copy=True)
                for name, weight in adapter.tensors.items()
            }

        try:
            stored = load_file(folder / _FILE)
            return cls(adapter, moments("mean"), moments("square"), int(stored["updates"]))
        except (OSError, KeyError, SafetensorError) as error:
            raise ModelError(f"cannot read {folder / _FILE}: {error!r}") from error

    def on_host(self) -> "TrainState":
        """The same state in the host's memory, which any thread may read."""

        def moved(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            # From a GPU, these copies go to pinned memory, at the bus's speed and without a wait for each.
            return {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}

        adapter = Lora(self.adapter.config, moved(self.adapter.tensors), self.adapter.version)
        state = TrainState(adapter, moved(self.exp_avg), moved(self.exp_avg_sq), self.updates)
        device = next(iter(self.adapter.tensors.values())).device
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return state

    def save(self, folder: Path, base_model: str) -> None:
        """Writes a PEFT adapter, and the moments beside it."""
        folder.mkdir(parents=True, exist_ok=True)
        stored = {f"mean.{name}": tensor.cpu() for name, tensor in self.exp_avg.items()}
        # The first state's two moments share their zeros, which safetensors refuses.
        copy = not self.updates
        stored |= {f"square.{name}": tensor.to("cpu", copy=copy) for name, tensor in self.exp_avg_sq.items()}
        stored["updates"] = torch.tensor(self.updates)
        with ThreadPoolExecutor(1, "art-hipfire checkpoint") as thread:
            moments = thread.submit(save_file, stored, folder / _FILE, {"format_version": "1"})
            self.adapter.save(folder, base_model)
            moments.result()

    def step(
        self, gradients: Mapping[str, Tensor], adam: AdamW, version: int
    ) -> tuple["TrainState | None", float]:
        """The next state, or None where it would not be finite, and the gradient's norm before clipping."""
        names = sorted(self.adapter.tensors)  # one order, whether the adapter was created or loaded

        def listed(tensors: Mapping[str, Tensor]) -> list[Tensor]:
            return [tensors[name] for name in names]

        def named(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
            return dict(zip(names, tensors, strict=True))

        grad_norm = _norm(listed(gradients))
        if not math.isfinite(grad_norm):
            return None, grad_norm
        clipped = torch._foreach_mul(listed(gradients), min(1.0, adam.max_norm / (grad_norm + 1e-6)))

        # torch's functional AdamW would round differently on a GPU, so a resumed run would change its bits:
        # it divides by a list of bias corrections, while dividing by one scalar multiplies by the reciprocal.
        beta1, beta2 = adam.betas
        updates = self.updates + 1
        exp_avg = torch._foreach_lerp(listed(self.exp_avg), clipped, 1 - beta1)
        exp_avg_sq = torch._foreach_mul(listed(self.exp_avg_sq), beta2)
        torch._foreach_addcmul_(exp_avg_sq, clipped, clipped, 1 - beta2)
        denominator = torch._foreach_sqrt(exp_avg_sq)
        torch._foreach_div_(denominator, math.sqrt(1 - beta2**updates))
        torch._foreach_add_(denominator, adam.eps)
        weights = torch._foreach_mul(listed(self.adapter.tensors), 1 - adam.learning_rate * adam.weight_decay)
        torch._foreach_addcdiv_(weights, exp_avg, denominator, -adam.learning_rate / (1 - beta1**updates))

        if not math.isfinite(_norm(list(weights))):
            return None, grad_norm
        adapter = Lora(self.adapter.config, named(weights), version)
        return TrainState(adapter, named(exp_avg), named(exp_avg_sq), updates), grad_norm


def _norm(tensors: list[Tensor]) -> float:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors))).item()
