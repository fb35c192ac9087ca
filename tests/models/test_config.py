"""A field of config.json that changes the arithmetic is honoured or refused."""

import inspect
import re

import pytest
import transformers

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.source import ModelError

# Another value for each field that transformers' text models read.
OTHER_VALUES = {
    "attention_bias": True,
    "decoder_sparse_step": 2,
    "head_dim": 96,
    "hidden_act": "gelu",
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "layer_types": ["sliding_attention"] * 4,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 512,
    "mlp_bias": True,
    "mlp_only_layers": [1],
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "num_attention_heads": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 8,
    "num_key_value_heads": 1,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 77.0},
    "shared_expert_intermediate_size": 64,
    "vocab_size": 512,
}
# These change no logit of a text. A window applies only to the layers that `layer_types` gives one.
NO_ARITHMETIC = {"attention_dropout", "initializer_range", "pad_token_id", "router_aux_loss_coef"}
NO_ARITHMETIC |= {"sliding_window", "output_router_logits", "use_cache", "return_dict"}
OTHER_CLASSES = re.compile("Vision|Conditional|Classification|Question|Output|^Qwen3_5(Moe)?Model$")


def fields_read(model_class):
    """The fields of the config that the text model's classes mention."""
    source = inspect.getsource(inspect.getmodule(model_class))
    classes = re.findall(r"^class (\w+)(.*?)(?=^\S)", source, re.DOTALL | re.MULTILINE)
    text = "".join(body for name, body in classes if not OTHER_CLASSES.search(name))
    return set(re.findall(r'config(?:\.|, ")([a-z]\w+)', text))


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe"])
def test_no_field_that_transformers_reads_is_ignored(name):
    model_class = getattr(transformers, f"{name}ForCausalLM")
    raw = {"model_type": model_class.config_class.model_type, "num_hidden_layers": 4}
    if name == "Qwen3Moe":
        raw["mlp_only_layers"] = [0]  # Only a dense layer reads intermediate_size.
    usual = DecoderConfig.parse(raw)
    fields = fields_read(model_class) - NO_ARITHMETIC
    assert {"hidden_act", "rms_norm_eps"} <= fields <= OTHER_VALUES.keys()
    for field in fields:
        try:
            assert DecoderConfig.parse(raw | {field: OTHER_VALUES[field]}) != usual, field
        except ModelError as error:
            assert "unsupported" in str(error), field


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "quantization_config", {"quant_method": "fp8"}),
        ("qwen3_5_moe", "output_gate_type", "sigmoid"),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("qwen3_5_moe", "decoder_sparse_step", 2),
        ("qwen3_moe", "attn_output_gate", True),
        ("qwen3", "attn_output_gate", True),
        ("qwen3", "is_causal", False),
        ("qwen3", "per_layer_config", {"0": {"rms_norm_eps": 0.1}}),
        ("qwen2", "partial_rotary_factor", 0.5),
        ("llama", "sliding_window", 128),
        ("llama", "logit_scale", 0.5),
        ("llama", "final_logit_softcapping", 30.0),
    ],
)
def test_a_field_that_the_decoder_cannot_follow_is_refused_by_name(model_type, field, value, wrapped):
    fields = {"text_config": {field: value}} if wrapped else {field: value}
    with pytest.raises(ModelError, match=f"unsupported {field}"):
        DecoderConfig.parse({"model_type": model_type, **fields})


def test_fields_that_spell_out_what_the_decoder_does_change_nothing():
    fields = {"output_gate_type": "swish", "hidden_act": "swish", "attn_output_gate": True}
    fields |= {"mlp_only_layers": [], "norm_topk_prob": True, "sliding_window": None, "is_causal": True}
    assert DecoderConfig.parse({"model_type": "qwen3_5_moe", **fields}) == DecoderConfig.parse(
        {"model_type": "qwen3_5_moe"}
    )


def test_dual_chunk_attention_limits_the_context_to_its_first_chunk():
    chunks = {"chunk_size": 4096, "local_size": 512}
    assert DecoderConfig.parse({"model_type": "qwen2", "dual_chunk_attention_config": chunks}).context == 3584
