"""Small real checkpoints with random weights, built and saved by transformers' own classes."""

import json
import os
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from art_hipfire.models.formats.source import ModelError, resolve
from tests.support.mtp_head import ReferenceHead
from tests.support.mxfp4 import save_mxfp4
from tests.support.tokenizer import make_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
_PUBLISHED = {
    **_HYBRID,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_value_head_dim": 32,
}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_LLAMA3_ROPE = {
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        # Short, so that each of the three frequency bands moves the logits of a short prompt.
        "original_max_position_embeddings": 64,
    }
}
_EXPERTS = {
    "intermediate_size": None,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
_QWEN3_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "norm_topk_prob": True,
}
_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,  # low, so that it bends a small model's logits
    "hidden_size_per_layer_input": 0,
}
# As in E2B. A layer that shares keys and values must read the later of the two sliding layers before it.
_GEMMA_SMALL = _GEMMA | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *2 * _GEMMA["layer_types"]],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
# As in 26B-A4B.
_GEMMA_EXPERTS = _GEMMA | {
    "hidden_size": 96,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 48,
}
_GEMMA_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "position_embedding_size": 4,
}
# As in the published models, hidden_size is no multiple of MXFP4's groups of 128.
_GPT_OSS = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_local_experts": 7,
    "num_experts_per_tok": 4,
    "sliding_window": 24,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1.5e5,
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": CONTEXT // 32,
    },
}

# name: (tokenizer family, transformers' model class, its configuration)
_RECIPES = {
    "qwen3.5": ("qwen3.5", "Qwen3_5ForCausalLM", _HYBRID),
    "qwen3.5-published": ("qwen3.5", "Qwen3_5ForCausalLM", _PUBLISHED),
    "qwen3.5-published-tied": ("qwen3.5", "Qwen3_5ForCausalLM", _PUBLISHED | _TIED),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", _ROPE),
    "qwen2.5": ("qwen2.5", "Qwen2ForCausalLM", _ROPE | _TIED | {"hidden_size": 128, "head_dim": None}),
    "llama": (
        "llama3",
        "LlamaForCausalLM",
        {"num_attention_heads": 3, "hidden_size": 96, "num_key_value_heads": 1},
    ),
    "llama3-rope-tied": ("llama3.1", "LlamaForCausalLM", _LLAMA3_ROPE | _TIED),
    "qwen3.5-moe": ("qwen3.5", "Qwen3_5MoeForCausalLM", _HYBRID | _EXPERTS),
    "qwen3.5-moe-published": ("qwen3.5", "Qwen3_5MoeForCausalLM", _PUBLISHED | _EXPERTS),
    "qwen3-moe": ("qwen3", "Qwen3MoeForCausalLM", _ROPE | _QWEN3_EXPERTS),
    "gemma4": ("gemma4", "Gemma4ForCausalLM", _GEMMA_SMALL),
    "gemma4-moe": ("gemma4", "Gemma4ForCausalLM", _GEMMA_EXPERTS),
    "gpt-oss": ("gpt-oss", "GptOssForCausalLM", _GPT_OSS),
    "gpt-oss-mxfp4": ("gpt-oss", "GptOssForCausalLM", _GPT_OSS),
}
ARCHITECTURES = tuple(_RECIPES)


def settings(name):
    """The named architecture's fields of transformers' configuration."""
    return {"tie_word_embeddings": False, **_SHAPE, **_RECIPES[name][2]}


def new_model(name, tokenizer, **overrides):
    """An fp32 transformers model of the named architecture, as transformers initialises it."""
    model_class = getattr(transformers, _RECIPES[name][1])
    fields = {
        # As in the published models, some logits have no token, and the config names another end token.
        "vocab_size": (len(tokenizer) // 64 + 2) * 64,
        "eos_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        **settings(name),
        **overrides,
    }
    if name.startswith("gemma4"):
        fields = {
            "vocab_size_per_layer_input": fields["vocab_size"],
            "pad_token_id": tokenizer.pad_token_id,
        } | fields
    fields = deepcopy({key: value for key, value in fields.items() if value is not None})
    return model_class(model_class.config_class(**fields)).eval()


@torch.no_grad()
def _randomise(model):
    """Fresh models have unit norms, zero biases and decays that forget at once, all of which hide faults."""
    is_gemma = isinstance(model, transformers.Gemma4ForCausalLM)
    is_gpt_oss = isinstance(model, transformers.GptOssForCausalLM)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in (*model.named_parameters(), *scalars):
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            weight.uniform_(0.5, 1.5)
        elif is_gemma and "k_norm" in name:  # Gemma's keys hold the scale that others apply to the scores.
            weight.add_(0.3 * torch.randn_like(weight)).mul_(len(weight) ** -0.5)
        elif is_gpt_oss and weight.ndim == 3:  # Some of the SwiGLU's inputs must reach its clamps.
            weight.normal_(0.0, weight.shape[1] ** -0.5).mul_(4 if "gate_up" in name else 1 / 8)
        elif name.endswith("A_log"):
            weight.copy_(torch.linspace(0.02, 2.0, len(weight)).log())
        elif name.endswith("dt_bias"):
            weight.normal_(-1.0, 1.0)
        elif "norm" in name:
            weight.add_(0.3 * torch.randn_like(weight))
        elif name.endswith("bias") or "conv1d" in name:
            weight.normal_(0.0, 0.5)
        else:
            weight.normal_(0.0, weight.shape[-1] ** -0.5)
        # Exact in bf16, so that runs in either dtype have the same weights.
        weight.copy_(weight.bfloat16())


def random_model(name, seed=0, **overrides):
    """The transformers model that `build_checkpoint` saves for the same arguments."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = new_model(name, make_tokenizer(_RECIPES[name][0]), **overrides)
        _randomise(model)
    return model


def random_head(model):
    """The MTP head that `build_checkpoint` saves with a model in the published layout."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        head = ReferenceHead(model).eval()
        _randomise(head)
    return head


def save_published(model, head, folder):
    """Qwen3.5 as on the Hub: bf16 shards, the text model under a wrapper, an MTP head and a vision tower."""
    tied = model.config.tie_word_embeddings
    tensors = {
        name.replace("model.", "model.language_model.", 1): weight.to(
            torch.float32 if name.endswith("A_log") else torch.bfloat16
        )
        for name, weight in model.state_dict().items()
        if not (tied and name == "lm_head.weight")
    }
    tensors |= {name: weight.bfloat16() for name, weight in head.published_tensors(fused=False).items()}
    tensors["model.visual.blocks.0.attn.qkv.weight"] = torch.ones(3, 5, dtype=torch.bfloat16)
    shard_of = {
        name: f"model.safetensors-{index % 3 + 1:05d}-of-00003.safetensors"
        for index, name in enumerate(sorted(tensors))
    }
    for shard in set(shard_of.values()):
        part = {name: weight for name, weight in tensors.items() if shard_of[name] == shard}
        save_file(part, folder / shard, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    family = type(model).__name__.removesuffix("ForCausalLM")
    wrapper = getattr(transformers, f"{family}Config")
    config = wrapper(text_config=model.config.to_dict(), tie_word_embeddings=tied)
    config.architectures = [f"{family}ForConditionalGeneration"]
    config.save_pretrained(folder)


def save_wrapped_gemma(model, folder):
    """Gemma 4 as on the Hub: beside a vision tower, and with the global layers' sizes in two fields."""
    config = transformers.Gemma4Config(
        text_config=deepcopy(model.config),
        vision_config=dict(_GEMMA_VISION),
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    wrapper = transformers.Gemma4ForConditionalGeneration(config)
    wrapper.model.language_model.load_state_dict(model.model.state_dict())
    wrapper.lm_head.load_state_dict(model.lm_head.state_dict())
    wrapper.bfloat16().save_pretrained(folder)
    raw = json.loads((folder / "config.json").read_text())
    del raw["text_config"]["per_layer_config"]
    last = model.config.per_layer_config[-1]
    raw["text_config"] |= {
        "global_head_dim": last.head_dim,
        "num_global_key_value_heads": last.num_key_value_heads,
    }
    (folder / "config.json").write_text(json.dumps(raw))


def build_checkpoint(name, folder, seed=0, **overrides):
    """Save one of ARCHITECTURES with its tokenizer. `overrides` are fields of transformers' configuration."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model = random_model(name, seed, **overrides)
    if "published" in name:
        save_published(model, random_head(model), folder)
    elif name == "gemma4-moe":
        save_wrapped_gemma(model, folder)
    elif name.endswith("mxfp4"):
        save_mxfp4(model, folder)
    else:
        # Sampling defaults that the engine must not pick up.
        model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.9)
        model.save_pretrained(folder)
    make_tokenizer(_RECIPES[name][0]).save_pretrained(folder)
    return folder


def smollm2_folder():
    """The pretrained model's local folder. Skips the test on a machine that is offline and lacks it."""
    try:
        return resolve(SMOLLM2)
    except ModelError:
        if os.environ.get("HF_HUB_OFFLINE") == "1":
            pytest.skip(f"{SMOLLM2} is not cached, and HF_HUB_OFFLINE=1")
        raise
