"""Qwen3 MoE: Qwen3's layers, with routed experts in place of some or all of the MLPs."""

from dataclasses import replace
from typing import Any

from art_hipfire.models.families import qwen3
from art_hipfire.models.families.base import Family, refuse_sliding_window
from art_hipfire.models.specs import ExpertsSpec, LayerSpec, require_valid

TENSOR_NAMES = qwen3.TENSOR_NAMES | {
    "router": "model.layers.{layer}.mlp.gate",
    "experts_gate_up": "model.layers.{layer}.mlp.experts.gate_up_proj",
    "experts_down": "model.layers.{layer}.mlp.experts.down_proj",
}


def read_layers(text_config: Any) -> tuple[LayerSpec, ...]:
    """Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it."""
    refuse_sliding_window(text_config)  # Unlike Qwen3's, this family's window applies to every layer.
    step = text_config.decoder_sparse_step
    require_valid(step > 0, f"decoder_sparse_step must be positive, not {step}")
    experts = ExpertsSpec(
        count=text_config.num_experts,
        top_k=text_config.num_experts_per_tok,
        intermediate=text_config.moe_intermediate_size,
        normalize_top_k=text_config.norm_topk_prob,
    )
    return tuple(
        layer if (number + 1) % step or number in text_config.mlp_only_layers else replace(layer, mlp=experts)
        for number, layer in enumerate(qwen3.read_layers(text_config))
    )


QWEN3_MOE = Family(
    name="Qwen3 MoE",
    model_type="qwen3_moe",
    read_layers=read_layers,
    tensor_names=TENSOR_NAMES,
    hipfire_id=None,
)
