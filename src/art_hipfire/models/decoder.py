"""The decoder, which runs the layers that a `DecoderConfig` specifies, for sampling and training alike.

It owns frozen weights and nothing else. All tokens of a batch lie on one flat axis, and the caller's `Past`
knows which earlier tokens each of them can see.
"""

import operator
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.layers.layer import Layer
from art_hipfire.models.layers.mixers import Past, Rope
from art_hipfire.models.layers.sandwich import PerLayerEmbeddings, SandwichLayer
from art_hipfire.models.layers.weights import (
    LmHead,
    Loras,
    RmsNorm,
    TensorLoader,
    WeightSource,
    scaled_embedding,
)
from art_hipfire.models.specs import (
    AttentionSpec,
    ExpertsSpec,
    SandwichLayerSpec,
)
from hipfire_kernels import ops


class DraftHead(Protocol):
    """A head that predicts the token after the next one. `mtp.MtpHead` documents the methods."""

    spec: AttentionSpec
    weight_bytes: int

    def __call__(self, tokens: Tensor, hidden: Tensor, positions: Tensor, past: Past) -> Tensor: ...

    def keys_and_values(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]: ...

    def draw(self, hidden: Tensor, scales: Tensor, keys: Tensor) -> Tensor: ...


class Network:
    """A decoder with its weights, which it gets from `load`."""

    def __init__(self, config: DecoderConfig, load: TensorLoader) -> None:
        source = WeightSource(config, load)
        self.config = config
        self.embedding = source.get("embedding", config.vocab, config.hidden)
        self.per_layer_embeddings = PerLayerEmbeddings(source) if config.ends.per_layer_embedding else None
        self.layers: list[Layer] = [
            (SandwichLayer if isinstance(spec, SandwichLayerSpec) else Layer)(config, load, number)
            for number, spec in enumerate(config.layers)
        ]
        self.norm = RmsNorm(config.layers[-1].norm, source, "final_norm", config.hidden)
        head_weight = self.embedding if config.tied else source.get("head", config.vocab, config.hidden)
        self.head = LmHead(source.name("head"), head_weight)
        # The size formulas below leave this head out, so that loading it changes nothing about training.
        self.mtp: DraftHead | None = None
        self.device = self.embedding.device
        self.dtype = self.embedding.dtype
        self.projections = [projection for layer in self.layers for projection in layer.projections]
        ropes = {attention.rope for attention in config.attention_layers}
        self._ropes = {spec: Rope(spec, self.device) for spec in ropes}

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        past: Past,
        loras: Loras,
        run_layer: Callable[..., Tensor] = operator.call,
    ) -> Tensor:
        """The final hidden states [tokens, hidden]. `run_layer` lets the trainer checkpoint each layer."""
        x = scaled_embedding(self.embedding, tokens, self.config.ends.embedding_scale)
        angles = {spec: rope.angles(positions) for spec, rope in self._ropes.items()}
        own_inputs = self.per_layer_embeddings(tokens, x) if self.per_layer_embeddings else None
        for number, layer in enumerate(self.layers):
            x = run_layer(
                layer, x, angles, past, loras, None if own_inputs is None else own_inputs[:, number]
            )
        return self.norm(x)

    def logits(self, hidden: Tensor, loras: Loras) -> Tensor:
        """Applies the LM head to final hidden states. Not differentiable."""
        logits = ops.logits(hidden, self.head.weight, loras.get(self.head))
        cap = self.config.ends.logit_softcap
        return logits if cap is None else ops.softcap(logits, cap)

    def describe(self) -> str:
        """One line about the layers, the weights' size and the KV format."""
        config = self.config
        parts = [f"{len(config.layers)} layers"]
        if config.delta_net_layers:
            parts.append(f"{len(config.delta_net_layers)} of them DeltaNet")
        if windowed := sum(attention.window is not None for attention in config.attention_layers):
            parts.append(f"{windowed} with a sliding window")
        if experts := self._expert_specs():
            parts.append(f"{experts[0].count} experts")
        kv = "Q8" if config.kv_q8 else str(self.dtype).removeprefix("torch.")
        return ", ".join([*parts, f"{self._weight_bytes() / 2**20:,.1f} MiB of weights", f"{kv} KV"])

    def activation_bytes(self) -> int:
        """An estimate of what an average layer keeps of one token for its backward pass."""
        widths = sum(sum(projection.weight.shape) for projection in self.projections)
        widths += sum(layer.extra_width for layer in self.layers)
        for experts in self._expert_specs():
            widths += experts.top_k * (2 * experts.intermediate + self.config.hidden)
        return int(1.3 * widths * self.dtype.itemsize / len(self.layers))

    def product_bytes(self) -> int:
        """The part of `activation_bytes` that is slow to recompute, without the layer's input."""
        widths = sum(
            len(layer.mixer.in_proj.weight) + sum(layer.mixer.out_proj.weight.shape) for layer in self.layers
        )
        widths += sum(len(layer.mlp.up.weight) for layer in self.layers if layer.mlp)
        widths += sum(layer.extra_width for layer in self.layers)
        for experts in self._expert_specs():
            widths += experts.top_k * 2 * experts.intermediate + self.config.hidden
        return int(1.12 * widths * self.dtype.itemsize / len(self.layers))

    def training_bytes(self, tokens: int) -> int:
        """An estimate of what a backward pass over `tokens` reserves if it recomputes every layer."""
        layer_inputs = len(self.layers) * self.config.hidden * self.dtype.itemsize
        head_chunks = 2 << 30
        return tokens * (layer_inputs + 3 * self.activation_bytes()) + head_chunks

    def tree_tokens(self) -> int:
        """The most tokens to train at once.

        This depends on the GPU's size and not on its free memory, so that gradients are reproducible.
        """
        if self.device.type == "cpu":
            return 4096
        room = self.room_bytes()
        return next((n for n in (32768, 16384, 8192) if self.training_bytes(n) <= 0.6 * room), 4096)

    def room_bytes(self) -> int:
        """The memory of the network's GPU, as far as this process may use it, less the weights."""
        return self._capacity() - self._weight_bytes()

    def free_bytes(self) -> int:
        """What this process may still allocate on the network's GPU."""
        free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return min(free, self._capacity()) - torch.cuda.memory_allocated(self.device)

    def _expert_specs(self) -> list[ExpertsSpec]:
        return [layer.routed_experts for layer in self.config.layers if layer.routed_experts]

    def _weight_bytes(self) -> int:
        """The size of the matrices. A tied head counts once."""
        weights = [self.embedding, *(linear.weight for linear in (self.head, *self.projections))]
        for layer in self.layers:
            if layer.experts:
                weights += [layer.experts.up, layer.experts.down]
        if self.per_layer_embeddings:
            weights += [self.per_layer_embeddings.table, self.per_layer_embeddings.projection]
        for layer in self.layers:
            if isinstance(layer, SandwichLayer) and layer.embedding_branch:
                weights += [layer.embedding_branch.gate, layer.embedding_branch.output]
        return sum({id(weight): weight.nbytes for weight in weights}.values())

    def _capacity(self) -> int:
        total = torch.cuda.mem_get_info(self.device)[1]
        return int(total * torch.cuda.get_per_process_memory_fraction(self.device))
