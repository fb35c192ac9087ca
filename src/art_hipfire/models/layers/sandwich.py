"""Gemma's layer, which normalises both ends of each branch, and its per-layer embeddings."""

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.layers.layer import Layer
from art_hipfire.models.layers.mixers import Past, RopeAngles
from art_hipfire.models.layers.weights import Loras, RmsNorm, TensorLoader, WeightSource, scaled_embedding
from art_hipfire.models.specs import NormSpec, SandwichLayerSpec
from hipfire_kernels import ops


class PerLayerEmbeddings:
    """A token's small input for each layer: a row of a second table, plus its embedding projected."""

    def __init__(self, source: WeightSource) -> None:
        config = source.config
        self.size = config.ends.per_layer_embedding
        width = len(config.layers) * self.size
        self.table = source.get("per_layer_embedding", config.vocab, width)
        self.projection = source.get("per_layer_embedding_projection", width, config.hidden)
        # The model divides the projection by sqrt(hidden) before the norm, where that only rescales eps.
        norm = NormSpec(config.layers[0].norm.eps * config.hidden)
        self.norm = RmsNorm(norm, source, "per_layer_embedding_norm", self.size)
        self.factor = self.norm.weight.new_full((1,), 0.5**0.5)

    @torch.no_grad()
    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Returns [tokens, layers, size]. No adapter comes before this, so it needs no gradient."""
        shape = (len(tokens), -1, self.size)
        rows = scaled_embedding(self.table, tokens, self.size**0.5)
        return self.norm.add(ops.linear(embedded, self.projection).view(shape), rows.view(shape), self.factor)


class EmbeddingBranch:
    """A layer's third branch: a small gated MLP whose `up` is the token's per-layer embedding.

    Its matrices are not `Projection`s, so they take no adapter.
    """

    def __init__(self, spec: SandwichLayerSpec, source: WeightSource) -> None:
        hidden = source.config.hidden
        size = source.config.ends.per_layer_embedding
        self.gate = source.get("per_layer_gate", size, hidden)
        self.output = source.get("per_layer_output", hidden, size)
        self.norm = RmsNorm(spec.norm, source, "per_layer_output_norm", hidden)
        self.activation = spec.mlp.activation

    def __call__(self, x: Tensor, embedding: Tensor, factor: Tensor) -> Tensor:
        """Returns (x + the branch's output) * factor."""
        gated = ops.glu(torch.cat([ops.linear(x, self.gate), embedding], 1), self.activation, self.output)
        return self.norm.add(ops.linear(gated, self.output), x, factor)


class SandwichLayer(Layer):
    """The layer of a `SandwichLayerSpec`. Each branch's last norm also adds the residual."""

    def __init__(self, config: DecoderConfig, load: TensorLoader, number: int) -> None:
        super().__init__(config, load, number)
        spec = config.layers[number]
        assert isinstance(spec, SandwichLayerSpec)
        source = WeightSource(config, load, number)
        hidden = config.hidden
        self.mixer_output_norm = RmsNorm(spec.norm, source, "mixer_output_norm", hidden)
        self.mlp_output_norm = RmsNorm(spec.norm, source, "mlp_output_norm", hidden)
        self.scalar = source.get("layer_scalar", 1, suffix="", dtype=torch.float32)
        self.extra_width = 2 * hidden
        if self.experts:
            self.dense_output_norm = RmsNorm(spec.norm, source, "dense_output_norm", hidden)
            self.experts_norm = RmsNorm(spec.norm, source, "experts_norm", hidden)
            self.experts_output_norm = RmsNorm(spec.norm, source, "experts_output_norm", hidden)
            router_scale = source.get("router_scale", hidden, suffix="", dtype=torch.float32)
            self.router_norm_weight = router_scale * hidden**-0.5
            self.extra_width += 2 * hidden
        self.embedding_branch = None
        if size := config.ends.per_layer_embedding:
            self.embedding_branch = EmbeddingBranch(spec, source)
            self.extra_width += 2 * hidden + 4 * size

    def __call__(
        self, x: Tensor, angles: RopeAngles, past: Past, loras: Loras, embedding: Tensor | None = None
    ) -> Tensor:
        assert self.mlp
        normed = self.mixer_norm(x, next_weight=self.mixer.in_proj.weight)
        mixed = self.mixer.out_proj(self.mixer(normed, angles, past, loras), loras)
        x = self.mixer_output_norm.add(mixed, x)
        update = self.mlp(self.mlp_norm(x, next_weight=self.mlp.up.weight), loras)
        if self.experts:
            router_input = ops.rms_norm(x, self.router_norm_weight, self.experts_norm.eps)
            routed = ops.experts(self.experts_norm(x), self.experts, router_input=router_input)
            update = self.experts_output_norm.add(routed, self.dense_output_norm(update))
        if self.embedding_branch is None:
            return self.mlp_output_norm.add(update, x, self.scalar)
        assert embedding is not None
        return self.embedding_branch(self.mlp_output_norm.add(update, x), embedding, self.scalar)
