"""Gemma 4: sliding and global attention, with a norm at both ends of every branch."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from art_hipfire.models.families import qwen3
from art_hipfire.models.families.base import Family, layer_type_config, read_layer_types
from art_hipfire.models.families.rope import read_rope
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.specs import (
    AttentionSpec,
    EndsSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    SandwichLayerSpec,
    require_valid,
)
from hipfire_kernels.layout import GELU_TANH

TENSOR_NAMES = qwen3.TENSOR_NAMES | {
    "mixer_output_norm": "model.layers.{layer}.post_attention_layernorm",
    "mlp_norm": "model.layers.{layer}.pre_feedforward_layernorm",
    "mlp_output_norm": "model.layers.{layer}.post_feedforward_layernorm",
    "layer_scalar": "model.layers.{layer}.layer_scalar",
    "dense_output_norm": "model.layers.{layer}.post_feedforward_layernorm_1",
    "experts_norm": "model.layers.{layer}.pre_feedforward_layernorm_2",
    "experts_output_norm": "model.layers.{layer}.post_feedforward_layernorm_2",
    "router": "model.layers.{layer}.router.proj",
    "router_scale": "model.layers.{layer}.router.scale",
    "expert_scales": "model.layers.{layer}.router.per_expert_scale",
    "experts_gate_up": "model.layers.{layer}.experts.gate_up_proj",
    "experts_down": "model.layers.{layer}.experts.down_proj",
    "per_layer_embedding": "model.embed_tokens_per_layer",
    "per_layer_embedding_projection": "model.per_layer_model_projection",
    "per_layer_embedding_norm": "model.per_layer_projection_norm",
    "per_layer_gate": "model.layers.{layer}.per_layer_input_gate",
    "per_layer_output": "model.layers.{layer}.per_layer_projection",
    "per_layer_output_norm": "model.layers.{layer}.post_per_layer_input_norm",
}


def read_layers(text_config: Any) -> tuple[SandwichLayerSpec, ...]:
    """The last `num_kv_shared_layers` read the keys and values of the last other layer of their type."""
    types = read_layer_types(text_config, ("sliding_attention", "full_attention"))
    owners = types[: max(len(types) - text_config.num_kv_shared_layers, 0)]
    require_valid(
        text_config.num_kv_shared_layers >= 0 and set(owners) == set(types),
        "num_kv_shared_layers must leave a layer of each type with keys and values of its own",
    )
    mixers = {kind: _read_attention(text_config, kind) for kind in set(types)}
    sources = {kind: number for number, kind in enumerate(owners)}
    norm = NormSpec(text_config.rms_norm_eps)
    mlp = MlpSpec(text_config.intermediate_size, activation=GELU_TANH)
    wide = replace(mlp, intermediate=2 * mlp.intermediate) if text_config.use_double_wide_mlp else mlp
    experts = _read_experts(text_config) if getattr(text_config, "enable_moe_block", False) else None
    parts = [(mixers[kind], mlp) for kind in owners]
    parts += [(replace(mixers[kind], kv_source=sources[kind]), wide) for kind in types[len(owners) :]]
    return tuple(SandwichLayerSpec(mixer, own_mlp, norm, experts) for mixer, own_mlp in parts)


def _read_attention(text_config: Any, layer_type: str) -> AttentionSpec:
    own = layer_type_config(text_config, layer_type, varying=("head_dim", "num_key_value_heads"))
    rope = SimpleNamespace(
        rope_parameters=text_config.rope_parameters[layer_type],
        max_position_embeddings=text_config.max_position_embeddings,
    )
    sliding = layer_type == "sliding_attention"
    return AttentionSpec(
        heads=text_config.num_attention_heads,
        kv_heads=own.num_key_value_heads,
        head_dim=own.head_dim,
        rope=read_rope(rope, own.head_dim, partial=False),
        qkv_bias=text_config.attention_bias,
        output_bias=text_config.attention_bias,
        qk_norm=NormSpec(own.rms_norm_eps),
        value_norm=True,
        key_as_value=text_config.attention_k_eq_v and not sliding,
        window=text_config.sliding_window if sliding else None,
        scale=1.0,
    )


def _read_experts(text_config: Any) -> ExpertsSpec:
    sizes = (text_config.num_experts, text_config.top_k_experts, text_config.moe_intermediate_size)
    require_valid(
        None not in sizes and 1 <= sizes[1] <= sizes[0],
        "enable_moe_block needs moe_intermediate_size, num_experts, and top_k_experts from 1 to num_experts",
    )
    return ExpertsSpec(*sizes, activation=GELU_TANH, scaled=True)


def read_ends(text_config: Any) -> EndsSpec:
    """Raises ModelError unless any per-layer embeddings cover the vocabulary."""
    size = getattr(text_config, "hidden_size_per_layer_input", None) or 0
    if size and text_config.vocab_size_per_layer_input != text_config.vocab_size:
        raise ModelError("unsupported vocab_size_per_layer_input: it must equal vocab_size")
    return EndsSpec(text_config.hidden_size**0.5, size, text_config.final_logit_softcapping)


GEMMA4 = Family(
    name="Gemma 4",
    model_type="gemma4_text",
    aliases=("gemma4",),
    read_layers=read_layers,
    read_ends=read_ends,
    tensor_names=TENSOR_NAMES,
    hipfire_id=None,
    fixed_fields={"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": ("vision",)},
    read_fields=("final_logit_softcapping", "per_layer_config"),
    lookalike_modules=r".*\b(vision|audio)_tower\..*",
)
# 12B has the same decoder under another name. Its configuration has no experts and no per-layer embeddings.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    aliases=("gemma4_unified",),
    fixed_fields={**GEMMA4.fixed_fields, "enable_moe_block": (False,), "hidden_size_per_layer_input": (0,)},
    lookalike_modules=None,
    suppressed_tokens=("<image|>", "<audio|>"),  # as in its generation_config.json
)
