"""The parts of a layer that read other tokens: attention and Gated DeltaNet."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from art_hipfire.models.layers.weights import (
    Loras,
    Projection,
    RmsNorm,
    WeightSource,
)
from art_hipfire.models.specs import (
    AttentionSpec,
    DeltaNetSpec,
    RopeSpec,
)
from hipfire_kernels import ops
from hipfire_kernels.layout import AttentionOptions

RopeAngles = Mapping[RopeSpec, tuple[Tensor, Tensor]]  # The cosines and sines at each token's position.


class Rope:
    """The frequencies of a `RopeSpec`, on a device."""

    def __init__(self, spec: RopeSpec, device: torch.device) -> None:
        self._frequencies = torch.tensor(spec.frequencies, device=device)
        self._factor = spec.attention_factor

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines [tokens, pairs], scaled by the attention factor."""
        radians = positions[:, None] * self._frequencies
        cos, sin = radians.cos(), radians.sin()
        return (cos, sin) if self._factor == 1 else (cos * self._factor, sin * self._factor)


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
            self._unit_weight = torch.ones_like(self.key_norm.weight)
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
            k = own_kv[0].unflatten(1, (spec.kv_heads, -1))
            v = k if spec.key_as_value else own_kv[1].unflatten(1, (spec.kv_heads, -1))
            if spec.value_norm:
                v = ops.rms_norm(v, self._unit_weight, self.key_norm.eps)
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
