"""LoRA adapters: their tensors, and the packed form that the kernels take."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats.checkpoint import plain_name
from art_hipfire.models.formats.peft_files import TENSORS_FILE, PeftAdapter, copied_factors
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.layers.weights import LmHead, Loras, Projection
from hipfire_kernels import ops
from hipfire_kernels.layout import PackedLora

ALL_LINEAR = "all-linear"  # Among `target_modules`, it selects every projection in the layers.
_MAX_RANK = 128
_MLP_KINDS = ("gate_proj", "up_proj", "down_proj")
_KEYS = itertools.count(1)


@dataclass(frozen=True)
class LoraSpec:
    """An adapter's hyperparameters, with the meanings that they have in PEFT."""

    rank: int = 8
    alpha: float = 16
    target_modules: tuple[str, ...] | None = None  # None selects every projection, but not the LM head.
    base: DecoderConfig | None = field(default=None, repr=False)  # `Lora.create` and `Lora.load` set this.

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or not 1 <= self.rank <= _MAX_RANK:
            raise ModelError(f"the LoRA rank must be from 1 to {_MAX_RANK}, not {self.rank!r}")
        if not isinstance(self.alpha, int | float) or not 0 < self.alpha < math.inf:
            raise ModelError(f"the LoRA alpha must be a positive number, not {self.alpha!r}")


@dataclass(frozen=True, eq=False)
class Lora:
    """One version of an adapter. The engine caches by `key`, so never change one that it has seen."""

    config: LoraSpec
    tensors: dict[str, Tensor]  # In float32: "MODULE.lora_A.weight" [rank, in] and lora_B [out, rank].
    version: int = 0
    key: int = field(default_factory=_KEYS.__next__, init=False)  # Unlike id(), a key is never reused.

    @classmethod
    def create(cls, network: Network, config: LoraSpec, seed: int) -> "Lora":
        """An adapter that changes nothing yet. The same seed gives the same tensors on any device."""
        modules = list(_modules(network))
        targets = (ALL_LINEAR,) if config.target_modules is None else config.target_modules
        if ALL_LINEAR in targets:
            targets = (*projection_kinds(network), *(target for target in targets if target != ALL_LINEAR))
        for target in targets:
            if not any(_matches(name, target) for name, _, _ in modules):
                known = sorted({name.rpartition(".")[2] for name, _, _ in modules})
                raise ModelError(f"no projection is called {target!r}; this model has {', '.join(known)}")
        generator = torch.Generator().manual_seed(seed)
        tensors = {}
        for name, inputs, outputs in modules:
            if any(_matches(name, target) for target in targets):
                a = (2 * torch.rand(config.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)
                tensors[f"{name}.lora_A.weight"] = a.to(network.device)
                tensors[f"{name}.lora_B.weight"] = torch.zeros(outputs, config.rank, device=network.device)
        if not tensors:
            raise ModelError("target_modules is empty, so there is nothing to train")
        if config.target_modules:  # PEFT does not read ALL_LINEAR inside a list.
            config = replace(config, target_modules=targets)
        return cls(replace(config, base=network.config), tensors)

    @classmethod
    def load(cls, folder: str | Path, network: Network, version: int = 0) -> "Lora":
        """Reads a PEFT folder. Raises ModelError unless each of its text model's tensors fits `network`."""
        stored = PeftAdapter.read(Path(folder), network.config.keys_as_values())
        config = LoraSpec(stored.rank, stored.alpha, base=network.config)
        path = Path(folder) / TENSORS_FILE
        rank = config.rank
        # Older releases of transformers had these modules and never ran them, so PEFT adapted them in vain.
        unused = network.config.unused_modules()
        unbound = {key: x for key, x in stored.tensors.items() if key.rsplit(".", 2)[0] not in unused}
        _drop_saved_head(unbound, network, path)
        tensors = {}
        for name, inputs, outputs in _modules(network):
            shapes = {f"{name}.lora_A.weight": (rank, inputs), f"{name}.lora_B.weight": (outputs, rank)}
            if not shapes.keys() & unbound:
                continue
            for key, shape in shapes.items():
                if key not in unbound or unbound[key].shape != shape:
                    raise ModelError(f"{path} does not fit this model: {key} should have shape {list(shape)}")
                if not unbound[key].isfinite().all():
                    raise ModelError(f"{path}: {key} is not finite")
                tensors[key] = unbound.pop(key).to(network.device, torch.float32)
        if unbound or not tensors:
            raise ModelError(
                f"{path} does not fit this model: no projection takes {min(unbound, default='nothing')}"
            )
        return cls(replace(config, target_modules=_targets(tensors, network)), tensors, version)

    def save(self, folder: str | Path, base_model: str, revision: str | None = None) -> None:
        """Writes a folder that PEFT and vLLM both apply as we do. It names `base_model` as its base."""
        base = self.config.base
        assert base is not None
        adapter = PeftAdapter(self.config.rank, self.config.alpha, self.tensors)
        targets = self.config.target_modules or adapter.kinds
        if len({layer.routed_experts is None for layer in base.layers}) > 1:
            # Only some layers have experts. PEFT would take a bare "up_proj" to mean the experts too.
            targets = [f"mlp.{target}" if target in _MLP_KINDS else target for target in targets]
        tensors = self.tensors | copied_factors(self.tensors, base.keys_as_values())
        replace(adapter, tensors=tensors).write(
            Path(folder),
            base_model,
            wrapped=base.wrapped,
            target_modules=targets,
            exclude_modules=base.family.lookalike_modules if base.wrapped else None,
            revision=revision,
        )

    def trainable(self) -> "Lora":
        """A copy whose tensors require gradients."""
        tensors = {key: x.detach().clone().requires_grad_() for key, x in self.tensors.items()}
        return Lora(self.config, tensors, self.version)

    def adapts(self, linear: Projection | LmHead) -> bool:
        """Whether this adapter has factors for any part of `linear`."""
        return any(f"{name}.lora_A.weight" in self.tensors for name in linear.names)

    def pack(self, network: Network, rank: int | None = None) -> Loras:
        """The adapter of each adapted projection in the kernels' layout, padded to `rank`."""
        rank = rank or ops.lora_rank(self.config.rank, network.device)
        linears = (*network.projections, network.head)
        return {linear: self._pack(linear, rank) for linear in linears if self.adapts(linear)}

    def pack_trainable(self, network: Network) -> Loras:
        """Like `pack`, with factors that are leaves of autograd. Any number of passes can use them."""
        with torch.no_grad():
            loras = self.pack(network)
        return {
            linear: replace(packed, a=a.detach().requires_grad_(), b=b.detach().requires_grad_())
            for linear, packed in loras.items()
            for a, b in [_factors(packed)]
        }

    @torch.no_grad()
    def collect_gradients(self, loras: Loras) -> None:
        """Adds the gradients of what `pack_trainable` gave to the `.grad`s of `tensors`, and clears them."""
        rank = self.config.rank
        for linear, packed in loras.items():
            a, b = _factors(packed)
            if a.grad is None or b.grad is None:
                continue
            downs = a.grad[0].chunk(len(linear.names))
            ups = b.grad[0].split(linear.sizes)
            for part, (name, down, up) in enumerate(zip(linear.names, downs, ups, strict=True)):
                if f"{name}.lora_A.weight" in self.tensors:
                    _grad(self.tensors[f"{name}.lora_A.weight"]).add_(down[:rank])
                    own = up.narrow(1, part * len(down), rank)
                    _grad(self.tensors[f"{name}.lora_B.weight"]).add_(own, alpha=self.config.alpha / rank)
            a.grad = None
            b.grad = None

    def _pack(self, projection: Projection | LmHead, rank: int) -> PackedLora:
        """Stacks the parts' A matrices, and puts their scaled B matrices on a block diagonal."""
        weight = projection.weight
        downs = []
        ups = []
        for name, size in zip(projection.names, projection.sizes, strict=True):
            # A part without an adapter has rank 0, so the padding makes it all zeros.
            a = self.tensors.get(f"{name}.lora_A.weight", weight.new_zeros(0, weight.shape[1]).float())
            b = self.tensors.get(f"{name}.lora_B.weight", weight.new_zeros(size, 0).float())
            padding = rank - len(a)
            downs.append(F.pad(a, (0, 0, 0, padding)) if padding > 0 else a)
            ups.append(F.pad(b, (0, padding)) if padding > 0 else b)
        up = torch.block_diag(*ups) * (self.config.alpha / self.config.rank)
        like = weight.new_zeros(0)
        return PackedLora(torch.cat(downs).to(like)[None], up.to(like)[None], projection.sizes)


def projection_kinds(network: Network) -> list[str]:
    """The `target_modules` that select every projection in the layers, such as "q_proj"."""
    return sorted(
        {name.rpartition(".")[2] for projection in network.projections for name in projection.names}
    )


def _factors(packed: PackedLora) -> tuple[Tensor, Tensor]:
    return cast(tuple[Tensor, Tensor], (packed.a, packed.b))


def _grad(tensor: Tensor) -> Tensor:
    """The tensor's `.grad`, which starts as zeros."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad


def _drop_saved_head(tensors: dict[str, Tensor], network: Network, path: Path) -> None:
    """PEFT saves the LM head's own weight beside an adapter on it. That must be the weight we have."""
    key = f"{network.head.names[0]}.base_layer.weight"
    saved = tensors.pop(key, None)
    own = network.head.weight
    if saved is None:
        return
    # The two may have been loaded in different types, so both are rounded to the coarsest.
    if not isinstance(own, Tensor) or not saved.bfloat16().equal(own.cpu().bfloat16()):
        raise ModelError(
            f"{path}: {key} is not this model's LM head as it was loaded. If that weight was not trained, "
            "save the adapter with save_embedding_layers=False."
        )


def _modules(network: Network) -> Iterator[tuple[str, int, int]]:
    """(name, inputs, outputs) of every linear map that can take an adapter."""
    for projection in (*network.projections, network.head):
        for name, size in zip(projection.names, projection.sizes, strict=True):
            yield name, projection.weight.shape[1], size


def _matches(name: str, target: str) -> bool:
    """As in PEFT, a target selects each module whose dotted name ends with it."""
    return f".{name}".endswith(f".{plain_name(target)}")


def _targets(tensors: dict[str, Tensor], network: Network) -> tuple[str, ...] | None:
    """The shortest `target_modules` that selects exactly these tensors."""
    modules = {name for name, _, _ in _modules(network)}
    adapted = {name for name in modules if f"{name}.lora_A.weight" in tensors}
    if adapted == modules.difference(network.head.names):
        return None
    kinds = {name.rpartition(".")[2] for name in adapted}
    if adapted == {name for name in modules if name.rpartition(".")[2] in kinds}:
        return tuple(sorted(kinds))
    return tuple(sorted(name.removeprefix("model.") for name in adapted))
