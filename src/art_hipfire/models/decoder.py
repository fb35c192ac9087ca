"""The decoder, which runs the layers that a `DecoderConfig` specifies, for sampling and training alike.

It owns frozen weights and nothing else. All tokens of a batch lie on one flat axis, and the caller's `Past`
knows which earlier tokens each of them can see.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.specs import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, NormSpec, RopeSpec
from hipfire_kernels import ops
from hipfire_kernels.experts import ExpertWeights
from hipfire_kernels.layout import AttentionOptions, PackedLora
from hipfire_kernels.packed import QuantizedWeight, Weight, concatenate

TensorLoader = Callable[[str, tuple[int, ...], torch.dtype | None], Any]
"""Returns the tensor of this name and shape, on the device. A dtype of None means the network's.

A matrix may come as a `QuantizedWeight`.
"""

Loras = Mapping["Projection | LmHead", PackedLora]
RopeAngles = Mapping[RopeSpec, tuple[Tensor, Tensor]]  # The cosines and sines at each token's position.


class Past(Protocol):
    """The three operations that read other tokens. The engine and the trainer each implement them.

    `layer` is an index into `config.kv_layers` for `attend`, and else into `config.delta_net_layers`.
    """

    def attend(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Causal attention. Each tensor is [tokens, heads, head_dim].

        Without k and v, it reads those that an earlier call in this forward pass gave for `layer`.
        """
        ...

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """DeltaNet's causal convolution of x [tokens, channels] with weight [kernel size, channels]."""
        ...

    def recur(self, layer: int, qk: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        """The gated delta rule. `qk` holds the query heads and then the key heads."""
        ...


class DraftHead(Protocol):
    """A head that predicts the token after the next one. `mtp.MtpHead` documents the methods."""

    spec: AttentionSpec
    weight_bytes: int

    def __call__(self, tokens: Tensor, hidden: Tensor, positions: Tensor, past: Past) -> Tensor: ...

    def keys_and_values(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class WeightSource:
    """Fetches weights by their roles, for one layer or for the parts outside the layers."""

    config: DecoderConfig
    load: TensorLoader
    layer: int | None = None

    def name(self, role: str) -> str:
        """The checkpoint's name for the module or parameter that has this role."""
        return self.config.tensor_name(role, self.layer)

    def get(self, role: str, *shape: int, suffix: str = ".weight", dtype: torch.dtype | None = None) -> Any:
        """The role's tensor. Pass an empty `suffix` if the role names a parameter and not a module."""
        return self.load(self.name(role) + suffix, shape, dtype)


class Projection:
    """Linear maps of one input, stacked so that they cost one matrix product."""

    def __init__(self, source: WeightSource, inputs: int, parts: dict[str, int], bias: bool = False) -> None:
        """`parts` has the role and the output size of each linear map."""
        self.names = tuple(source.name(role) for role in parts)
        self.sizes = tuple(parts.values())
        self.weight = concatenate([source.get(role, size, inputs) for role, size in parts.items()])
        self.bias: Tensor | None = None
        if bias:
            self.bias = torch.cat([source.get(role, size, suffix=".bias") for role, size in parts.items()])

    def __call__(self, x: Tensor, loras: Loras, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, loras.get(self), residual)


class LmHead:
    """The map from final hidden states to logits. An adapter on a tied head leaves the embeddings alone."""

    def __init__(self, name: str, weight: Tensor | QuantizedWeight) -> None:
        self.names = (name,)
        self.sizes = (len(weight),)
        self.weight = weight


class RmsNorm:
    """An RMSNorm over the last axis, with its weight in float32."""

    def __init__(self, spec: NormSpec, source: WeightSource, role: str, size: int) -> None:
        self.weight = source.get(role, size, dtype=torch.float32) + spec.weight_offset
        self.eps = spec.eps

    def __call__(self, x: Tensor, gate: Tensor | None = None, next_weight: Weight | None = None) -> Tensor:
        """`next_weight` will multiply the result. If it is MQ4, the kernel can rotate the result for it."""
        return ops.rms_norm(x, self.weight, self.eps, gate, next_weight)


class Attention:
    """An attention mixer. The layer applies `out_proj`, so that the product also adds the residual."""

    def __init__(self, spec: AttentionSpec, source: WeightSource, index: int) -> None:
        hidden = source.config.hidden
        self.spec = spec
        self.index = index
        self.in_proj = Projection(source, hidden, spec.input_projections, spec.qkv_bias)
        self.out_proj = Projection(
            source, spec.heads * spec.head_dim, {"attention_output": hidden}, spec.output_bias
        )
        if spec.qk_norm:
            self.query_norm = RmsNorm(spec.qk_norm, source, "query_norm", spec.head_dim)
        if spec.qk_norm and spec.kv_source is None:
            self.key_norm = RmsNorm(spec.qk_norm, source, "key_norm", spec.head_dim)
        sinks = source.get("sinks", spec.heads, suffix="", dtype=torch.float32) if spec.sinks else None
        self.options = AttentionOptions(spec.window, spec.scale, sinks)

    def __call__(self, x: Tensor, angles: RopeAngles, past: Past, loras: Loras) -> Tensor:
        spec = self.spec
        q, *own_kv = self.in_proj(x, loras).split(self.in_proj.sizes, -1)
        q = q.unflatten(1, (spec.heads, -1))
        gate = None
        if spec.output_gate:
            q, gate = q.chunk(2, -1)
        if spec.qk_norm:
            q = self.query_norm(q)
        cos, sin = angles[spec.rope]
        k = v = None
        if own_kv:
            k, v = (part.unflatten(1, (spec.kv_heads, -1)) for part in own_kv)
            k = ops.rope(self.key_norm(k) if spec.qk_norm else k, cos, sin)
        mixed = past.attend(self.index, ops.rope(q, cos, sin), k, v, self.options)
        if gate is not None:
            mixed = ops.sigmoid_gate(mixed, gate, self.out_proj.weight)
        return mixed.flatten(1)


class DeltaNet:
    """A Gated DeltaNet mixer. The layer applies `out_proj`, so that the product also adds the residual."""

    def __init__(self, spec: DeltaNetSpec, source: WeightSource, index: int) -> None:
        hidden = source.config.hidden
        heads = spec.value_heads
        self.spec = spec
        self.index = index
        self.in_proj = Projection(source, hidden, spec.input_projections)
        self.out_proj = Projection(source, heads * spec.value_dim, {"delta_output": hidden})
        self.norm = RmsNorm(spec.output_norm, source, "delta_norm", spec.value_dim)
        kernel = source.get("delta_convolution", spec.channels, 1, spec.conv_kernel_size, dtype=torch.float32)
        self.conv_weight = kernel[:, 0].T.contiguous()
        self.decay_rate = source.get("delta_log_decay_rate", heads, suffix="", dtype=torch.float32).exp()
        self.decay_bias = source.get("delta_decay_bias", heads, suffix="", dtype=torch.float32)

    def __call__(self, x: Tensor, angles: RopeAngles, past: Past, loras: Loras) -> Tensor:
        heads = self.spec.value_heads
        channels, values = self.in_proj.sizes[:2]
        qkv, output_gate, beta_and_decay = self.in_proj(x, loras).split([channels, values, 2 * heads], -1)
        qk, v = past.convolve(self.index, qkv, self.conv_weight).split([channels - values, values], -1)
        gates = ops.delta_gates(beta_and_decay, self.decay_rate, self.decay_bias)
        qk = qk.unflatten(1, (-1, self.spec.key_dim))
        mixed = past.recur(self.index, qk, v.unflatten(1, (heads, -1)), gates)
        return self.norm(mixed, output_gate.unflatten(1, (heads, -1)), self.out_proj.weight).flatten(1)


def _routed_experts(spec: ExpertsSpec, source: WeightSource) -> ExpertWeights:
    """The routed experts and their router. They are not `Projection`s, so they take no adapter."""
    hidden = source.config.hidden
    router = source.get("router", spec.count, hidden)
    shared_gate = source.get("shared_expert_gate", 1, hidden) if spec.shared else router.new_zeros(1, hidden)
    extras = {}
    if spec.bias:
        extras["router_bias"] = source.get("router", spec.count, suffix=".bias", dtype=torch.float32)
        extras["up_bias"] = source.get("experts_gate_up", spec.count, 2 * spec.intermediate, suffix="_bias")
        extras["down_bias"] = source.get("experts_down", spec.count, hidden, suffix="_bias")
    if spec.scaled:
        extras["scales"] = source.get("expert_scales", spec.count, suffix="", dtype=torch.float32)
    return ExpertWeights(
        router=torch.cat([router, shared_gate]),
        up=source.get("experts_gate_up", spec.count, 2 * spec.intermediate, hidden, suffix=""),
        down=source.get("experts_down", spec.count, hidden, spec.intermediate, suffix=""),
        top=spec.top_k,
        normalize=spec.normalize_top_k,
        activation=spec.activation,
        **extras,
    )


class Mlp:
    """A gated MLP that every token runs through."""

    def __init__(self, spec: MlpSpec, source: WeightSource) -> None:
        hidden = source.config.hidden
        self.up = Projection(source, hidden, spec.input_projections, spec.bias)
        self.down = Projection(source, spec.intermediate, {"mlp_down": hidden}, spec.bias)
        self.activation = spec.activation

    def __call__(self, x: Tensor, loras: Loras, residual: Tensor | None = None) -> Tensor:
        return self.down(ops.glu(self.up(x, loras), self.activation, self.down.weight), loras, residual)


class Layer:
    """One decoder layer. It has an `mlp`, or `experts`, or both, and then the `mlp` is the shared expert."""

    def __init__(self, config: DecoderConfig, load: TensorLoader, number: int) -> None:
        spec = config.layers[number]
        source = WeightSource(config, load, number)
        index = config.past_index(number)
        self.mixer_norm = RmsNorm(spec.norm, source, "mixer_norm", config.hidden)
        self.mixer = (
            Attention(spec.mixer, source, index)
            if isinstance(spec.mixer, AttentionSpec)
            else DeltaNet(spec.mixer, source, index)
        )
        self.mlp_norm = RmsNorm(spec.norm, source, "mlp_norm", config.hidden)
        self.experts = _routed_experts(spec.mlp, source) if isinstance(spec.mlp, ExpertsSpec) else None
        self.mlp = Mlp(spec.dense_mlp, source) if spec.dense_mlp else None
        self.projections = [self.mixer.in_proj, self.mixer.out_proj]
        if self.mlp:
            self.projections += [self.mlp.up, self.mlp.down]

    def __call__(self, x: Tensor, angles: RopeAngles, past: Past, loras: Loras) -> Tensor:
        normed = self.mixer_norm(x, next_weight=self.mixer.in_proj.weight)
        x = self.mixer.out_proj(self.mixer(normed, angles, past, loras), loras, residual=x)
        normed = self.mlp_norm(x, next_weight=self.mlp.up.weight if self.mlp else None)
        if self.experts:
            shared = self.mlp(normed, loras) if self.mlp else None
            return ops.experts(normed, self.experts, shared, residual=x)
        assert self.mlp
        return self.mlp(normed, loras, residual=x)


class Network:
    """A decoder with its weights, which it gets from `load`."""

    def __init__(self, config: DecoderConfig, load: TensorLoader) -> None:
        source = WeightSource(config, load)
        self.config = config
        self.embedding = source.get("embedding", config.vocab, config.hidden)
        self.layers = [Layer(config, load, number) for number in range(len(config.layers))]
        self.norm = RmsNorm(config.layers[-1].norm, source, "final_norm", config.hidden)
        head_weight = self.embedding if config.tied else source.get("head", config.vocab, config.hidden)
        self.head = LmHead(source.name("head"), head_weight)
        # The size formulas below leave this head out, so that loading it changes nothing about training.
        self.mtp: DraftHead | None = None
        self.device = self.embedding.device
        self.dtype = self.embedding.dtype
        self.projections = [projection for layer in self.layers for projection in layer.projections]
        ropes = {attention.rope for attention in config.attention_layers}
        self._frequencies = {rope: torch.tensor(rope.frequencies, device=self.device) for rope in ropes}

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        past: Past,
        loras: Loras,
        run_layer: Callable[..., Tensor] = Layer.__call__,
    ) -> Tensor:
        """The final hidden states [tokens, hidden]. `run_layer` lets the trainer checkpoint each layer."""
        x = ops.embed(self.embedding, tokens)
        angles = {}
        for rope, frequencies in self._frequencies.items():
            radians = positions[:, None] * frequencies
            cos, sin = radians.cos(), radians.sin()
            factor = rope.attention_factor
            angles[rope] = (cos, sin) if factor == 1 else (cos * factor, sin * factor)
        for layer in self.layers:
            x = run_layer(layer, x, angles, past, loras)
        return self.norm(x)

    def logits(self, hidden: Tensor, loras: Loras) -> Tensor:
        """Applies the LM head to final hidden states. Not differentiable."""
        return ops.logits(hidden, self.head.weight, loras.get(self.head))

    def describe(self) -> str:
        """One line about the layers, the weights' size and the KV format."""
        config = self.config
        parts = [f"{len(config.layers)} layers", f"{len(config.delta_net_layers)} of them DeltaNet"]
        if experts := self._expert_specs():
            parts.append(f"{experts[0].count} experts")
        kv = "Q8" if config.kv_q8 else str(self.dtype).removeprefix("torch.")
        return ", ".join([*parts, f"{self._weight_bytes() / 2**20:,.1f} MiB of weights", f"{kv} KV"])

    def activation_bytes(self) -> int:
        """An estimate of what an average layer keeps of one token for its backward pass."""
        widths = sum(sum(projection.weight.shape) for projection in self.projections)
        for experts in self._expert_specs():
            widths += experts.top_k * (2 * experts.intermediate + self.config.hidden)
        return int(1.3 * widths * self.dtype.itemsize / len(self.layers))

    def product_bytes(self) -> int:
        """The part of `activation_bytes` that is slow to recompute, without the layer's input."""
        widths = sum(
            len(layer.mixer.in_proj.weight) + sum(layer.mixer.out_proj.weight.shape) for layer in self.layers
        )
        widths += sum(len(layer.mlp.up.weight) for layer in self.layers if layer.mlp)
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
        return [layer.mlp for layer in self.config.layers if isinstance(layer.mlp, ExpertsSpec)]

    def _weight_bytes(self) -> int:
        """The size of the matrices. A tied head counts once."""
        weights = [self.embedding, *(linear.weight for linear in (self.head, *self.projections))]
        for layer in self.layers:
            if layer.experts:
                weights += [layer.experts.up, layer.experts.down]
        return sum({id(weight): weight.nbytes for weight in weights}.values())

    def _capacity(self) -> int:
        total = torch.cuda.mem_get_info(self.device)[1]
        return int(total * torch.cuda.get_per_process_memory_fraction(self.device))
