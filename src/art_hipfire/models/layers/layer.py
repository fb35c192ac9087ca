"""A decoder layer that normalises the input of each branch, with its MLP or its experts."""

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.layers.mixers import Attention, DeltaNet, Past, RopeAngles
from art_hipfire.models.layers.weights import (
    Loras,
    Projection,
    RmsNorm,
    TensorLoader,
    WeightSource,
)
from art_hipfire.models.specs import (
    AttentionSpec,
    ExpertsSpec,
    MlpSpec,
)
from hipfire_kernels import ops
from hipfire_kernels.experts import ExpertWeights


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

    extra_width = 0  # How many more values of a token a subclass keeps for the backward pass.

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
        self.experts = _routed_experts(spec.routed_experts, source) if spec.routed_experts else None
        self.mlp = Mlp(spec.dense_mlp, source) if spec.dense_mlp else None
        self.projections = [self.mixer.in_proj, self.mixer.out_proj]
        if self.mlp:
            self.projections += [self.mlp.up, self.mlp.down]

    def __call__(
        self, x: Tensor, angles: RopeAngles, past: Past, loras: Loras, embedding: Tensor | None = None
    ) -> Tensor:
        """`embedding` is this layer's part of the per-layer embeddings, in a model that has them."""
        normed = self.mixer_norm(x, next_weight=self.mixer.in_proj.weight)
        x = self.mixer.out_proj(self.mixer(normed, angles, past, loras), loras, residual=x)
        normed = self.mlp_norm(x, next_weight=self.mlp.up.weight if self.mlp else None)
        if self.experts:
            shared = self.mlp(normed, loras) if self.mlp else None
            return ops.experts(normed, self.experts, shared, residual=x)
        assert self.mlp
        return self.mlp(normed, loras, residual=x)
