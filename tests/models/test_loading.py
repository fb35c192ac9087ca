"""A checkpoint loads whole, or fails with its cause."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from art_hipfire.models.formats.source import ModelError, end_tokens, resolve
from art_hipfire.models.loading import load_network
from art_hipfire.models.tokenizer import load_tokenizer
from tests.support.networks import random_tokens, scorer_of

TOKENS = random_tokens(80)


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    """A checkpoint's copy, with fields of config.json replaced; None removes one."""

    def copy(name, **fields):
        folder = shutil.copytree(checkpoint(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | fields
        config = {key: value for key, value in config.items() if value is not None}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return copy


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_same_logits(folder, original):
    assert torch.equal(
        scorer_of(str(folder), "cpu").logits(TOKENS), scorer_of(original, "cpu").logits(TOKENS)
    )


def refusal(folder, **options):
    with pytest.raises(ModelError) as caught:
        load_network(str(folder), **{"device": "cpu"} | options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("llama", {"model_type": "gpt2"}, "architecture 'gpt2'"),
        ("llama", {"model_type": None}, "architecture"),
        ("llama", {"model_type": ["llama"]}, "architecture"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        (
            "qwen2.5",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
            "sliding",
        ),
        ("llama", {"num_hidden_layers": 10**12}, "num_hidden_layers must be from 1"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be from 1"),
        ("llama", {"num_key_value_heads": 2}, "multiple of num_key_value_heads"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ("qwen3.5-moe", {"num_experts": 10**12}, "num_experts must be from 1"),
        ("llama", {"max_position_embeddings": 0}, "max_position_embeddings"),
        ("llama", {"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ("llama", {"text_config": "none"}, "text_config"),
        ("llama", {"rope_parameters": {"rope_theta": 0.0}}, "RoPE's parameters"),
        ("llama", {"rope_parameters": {"rope_theta": "big"}}, "invalid config.json"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 2.0}}, "partial_rotary_factor"),
        ("llama", {"head_dim": 33}, "33"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2."),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1."),
        ("llama", {"intermediate_size": 128}, "gate_proj"),
        ("qwen2.5", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("qwen2.5", {"model_type": "llama"}, "bias"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(copy_of, name, fields, cause):
    assert cause in refusal(copy_of(name, **fields))


def test_a_missing_tensor_is_named(copy_of):
    name = "model.layers.2.linear_attn.dt_bias"
    edit_weights(folder := copy_of("qwen3.5"), lambda tensors: tensors.pop(name))
    assert name in refusal(folder)


def test_an_unbound_tensor_is_named(copy_of):
    name = "model.layers.0.linear_attn.conv1d.bias"
    edit_weights(folder := copy_of("qwen3.5"), lambda tensors: tensors.update({name: torch.ones(384)}))
    assert name in refusal(folder)


def test_a_tied_checkpoint_may_repeat_its_embedding(copy_of, checkpoint):
    folder = copy_of("qwen2.5")
    edit_weights(folder, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].clone()}))
    assert_same_logits(folder, checkpoint("qwen2.5"))


def test_a_tied_checkpoint_with_a_head_of_its_own_is_refused(copy_of):
    assert "lm_head.weight" in refusal(copy_of("llama", tie_word_embeddings=True))


def test_integer_weights_are_refused(copy_of):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(folder := copy_of("llama"), lambda x: x.update({name: (100 * x[name]).to(torch.int8)}))
    assert name in refusal(folder)


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_shard_is_named(copy_of, damage):
    shard = min(copy_of("qwen3.5-published").glob("*.safetensors"))
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in refusal(shard.parent)


@pytest.mark.parametrize("weight_map", [None, ["a"], {"a": 3}])
def test_a_damaged_shard_index_is_named(copy_of, weight_map):
    index = copy_of("qwen3.5-published") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert index.name in refusal(index.parent)


def test_a_file_that_the_index_does_not_list_is_ignored(copy_of, checkpoint):
    folder = copy_of("qwen3.5-published")
    save_file({"model.language_model.norm.weight": torch.zeros(64)}, folder / "model-old.safetensors")
    assert_same_logits(folder, checkpoint("qwen3.5-published"))


@pytest.mark.parametrize("text", [None, "{", "[]"])
def test_a_folder_needs_a_readable_config(tmp_path, text):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    assert "config.json" in refusal(tmp_path)


def test_a_path_that_is_not_there_is_named(tmp_path):
    assert str(tmp_path / "absent") in refusal(tmp_path / "absent")


@pytest.mark.parametrize("option", [{"device": "tpu"}, {"device": "cuda:99"}, {"dtype": "float16"}])
def test_an_unusable_device_or_dtype_is_named(checkpoint, option):
    assert next(iter(option.values())) in refusal(checkpoint("llama"), **option)


@pytest.mark.parametrize("spelling", ["qwen35", "qwen35_text", "qwen3_5_text"])
def test_other_spellings_of_qwen35_load(copy_of, checkpoint, spelling):
    assert_same_logits(copy_of("qwen3.5-published", model_type=spelling), checkpoint("qwen3.5-published"))


def test_rope_settings_as_older_checkpoints_spell_them_load(copy_of, checkpoint):
    original = checkpoint("llama3-rope-tied")
    with open(f"{original}/config.json") as file:
        rope = json.load(file)["rope_parameters"]
    theta = rope.pop("rope_theta")
    folder = copy_of("llama3-rope-tied", rope_parameters=None, rope_theta=theta, rope_scaling=rope)
    assert_same_logits(folder, original)


def test_weights_do_not_follow_their_file(copy_of):
    folder = copy_of("llama")
    scorer = scorer_of(str(folder), "cpu")
    before = scorer.logits(TOKENS)
    with open(folder / "model.safetensors", "r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert torch.equal(scorer.logits(TOKENS), before)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-published"])
def test_the_configs_end_token_is_found_in_both_layouts(checkpoint, name):
    tokenizer = load_tokenizer(checkpoint(name))
    assert tokenizer.convert_tokens_to_ids("<|endoftext|>") in end_tokens(checkpoint(name))


def test_end_tokens_join_the_config_and_the_generation_config(copy_of):
    folder = copy_of("llama", eos_token_id=5)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 5, 0]}))
    assert sorted(end_tokens(str(folder))) == [0, 5, 7]


@pytest.mark.parametrize("value", ["</s>", 2.5, -1, True, [3, None], {"id": 3}])
def test_an_end_token_that_is_no_id_is_refused(copy_of, value):
    with pytest.raises(ModelError, match="eos_token_id"):
        end_tokens(str(copy_of("llama", eos_token_id=value)))


def test_a_tokenizer_that_needs_its_own_code_asks_no_question(copy_of, monkeypatch):
    folder, asked = copy_of("llama", model_type="own"), []
    wish = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(wish))
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    with suppress(ModelError):
        load_tokenizer(str(folder))
    assert not asked


def test_a_commit_in_the_hubs_cache_is_found_without_a_network(checkpoint, tmp_path, monkeypatch):
    """A cache that transformers filled has the files, but no listing of the commit."""
    commit = "ab" * 20
    snapshot = shutil.copytree(checkpoint("llama"), tmp_path / "models--org--offline/snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve(f"org/offline@{commit}") == snapshot
    with pytest.raises(ModelError, match="the Hub did not give it"):
        resolve(f"org/offline@{'cd' * 20}")
