"""gpt-oss: attention with sinks, a window on some layers, and experts with biases and a clamped SwiGLU."""

import math
from dataclasses import replace
from typing import Any

from art_hipfire.models.families import llama
from art_hipfire.models.families.base import Family, read_attention, read_layer_types
from art_hipfire.models.specs import ExpertsSpec, LayerSpec, NormSpec, require_valid
from hipfire_kernels.layout import Activation

TENSOR_NAMES = llama.TENSOR_NAMES | {
    "sinks": "model.layers.{layer}.self_attn.sinks",
    "router": "model.layers.{layer}.mlp.router",
    "experts_gate_up": "model.layers.{layer}.mlp.experts.gate_up_proj",
    "experts_down": "model.layers.{layer}.mlp.experts.down_proj",
}
FIXED_FIELDS = {"hidden_act": ("silu", "swish"), "norm_topk_prob": (True,)}


def read_layers(text_config: Any) -> tuple[LayerSpec, ...]:
    """Every layer has the same experts. `layer_types` says which layers have the window."""
    types = read_layer_types(text_config, ("full_attention", "sliding_attention"))
    bias = text_config.attention_bias
    attention = replace(read_attention(text_config, qkv_bias=bias, output_bias=bias), sinks=True)
    mixers = {"full_attention": attention}
    if "sliding_attention" in types:
        window = text_config.sliding_window
        require_valid(window is not None, "layers of sliding_attention need a sliding_window")
        mixers["sliding_attention"] = replace(attention, window=window)
    experts = _read_experts(text_config)
    return tuple(LayerSpec(mixers[kind], experts, NormSpec(text_config.rms_norm_eps)) for kind in types)


def _read_experts(text_config: Any) -> ExpertsSpec:
    top_k = text_config.num_experts_per_tok
    # The published configs give this number under both names, and transformers reads only the first.
    require_valid(
        getattr(text_config, "experts_per_token", top_k) == top_k,
        "experts_per_token must equal num_experts_per_tok",
    )
    # Older releases of transformers have these two in the model's code, and not in its configuration.
    alpha = getattr(text_config, "swiglu_alpha", 1.702)
    limit = getattr(text_config, "swiglu_limit", 7.0)
    require_valid(
        0 < alpha < math.inf and limit > 0, "swiglu_alpha and swiglu_limit must be positive numbers"
    )
    return ExpertsSpec(
        count=text_config.num_local_experts,
        top_k=top_k,
        intermediate=text_config.intermediate_size,
        activation=Activation("clamped_silu", alpha=alpha, limit=limit),
        bias=True,
    )


GPT_OSS = Family(
    name="gpt-oss",
    model_type="gpt_oss",
    read_layers=read_layers,
    tensor_names=TENSOR_NAMES,
    hipfire_id=None,
    fixed_fields=FIXED_FIELDS,
    interleaved_experts=True,
)
