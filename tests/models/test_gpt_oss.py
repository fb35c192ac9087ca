"""What only gpt-oss has. Both of its layouts are among the architectures that every parity test runs on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tinker.types import LoraConfig
from transformers import GptOssConfig

import art_hipfire as art
from art_hipfire.cli.doctor.comparison import compare_logits
from art_hipfire.cli.doctor.outline import Outline
from art_hipfire.cli.quantize.writer import write_model_file
from art_hipfire.export.merge import write_merged
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.peft_files import PeftAdapter
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.loading import read_config
from art_hipfire.models.lora import Lora
from art_hipfire.tinker_server.model import new_adapter
from hipfire_kernels.mxfp4 import Mxfp4Weight
from hipfire_kernels.packed import QuantizedWeight
from tests.models.test_loading import refusal
from tests.support import errand
from tests.support.checkpoints import build_checkpoint
from tests.support.mxfp4 import QUANTIZATION
from tests.support.networks import (
    network_of,
    random_adapter,
    random_tokens,
    reference_logits,
    reference_of,
    scorer_of,
    tokenizer_of,
)
from tests.train.test_logprob_model import assert_tree_agrees_with_peft

PACKED = "gpt-oss-mxfp4"
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """No attention biases, a tied head, another SwiGLU, and windows on both layers."""
    fields = {"attention_bias": False, "tie_word_embeddings": True}
    if hasattr(GptOssConfig(), "swiglu_alpha"):  # Older releases of transformers ignore both.
        fields |= {"swiglu_alpha": 0.8, "swiglu_limit": 3.0}
    fields["layer_types"] = ["sliding_attention"] * 2
    return str(build_checkpoint(PACKED, tmp_path_factory.mktemp("unusual"), **fields))


def test_the_20b_has_its_published_size_and_keeps_its_experts_in_4_bits(tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    outline = Outline(str(tmp_path), read_config(str(tmp_path)), torch.device("cpu"), torch.bfloat16, None)
    assert outline.parameters == 20_914_757_184
    assert round(outline.weight_bytes / 2**30, 1) == 13.0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"experts_per_token": 2}, "experts_per_token"),
        ({"swiglu_limit": -1.0}, "swiglu_limit"),
        ({"sliding_window": None}, "sliding_window"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(fields, cause):
    with pytest.raises(ModelError, match=cause):
        DecoderConfig.parse({"model_type": "gpt_oss", **fields})


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("_scales", lambda x: None, "lacks the tensor"),
        ("_scales", lambda x: x.fill_(255), "not a number"),
        ("_scales", lambda x: x.float(), "unsupported type"),
        ("_blocks", lambda x: x.flatten(2), "has shape"),
    ],
)
def test_damaged_experts_are_named(checkpoint, suffix, damage, cause, tmp_path):
    folder = shutil.copytree(checkpoint(PACKED), tmp_path / "model")
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    tensors[DOWN + suffix] = damage(tensors[DOWN + suffix])
    save_file({key: x for key, x in tensors.items() if x is not None}, folder / "model.safetensors")
    message = refusal(folder)
    assert DOWN + suffix in message and cause in message


@pytest.mark.slow
def test_less_usual_options_agree_with_peft(unusual, device, tmp_path):
    assert_tree_agrees_with_peft(unusual, device, tmp_path)


@pytest.mark.filterwarnings("ignore:.*tie")
@torch.no_grad()
def test_a_merged_export_keeps_mxfp4_even_if_it_unties_the_head(unusual, tmp_path):
    adapter = random_adapter(network_of(unusual, "cpu"), target_modules=("q_proj", "o_proj", "lm_head"))
    adapter.save(tmp_path / "adapter", unusual)
    merged = shutil.copytree(unusual, tmp_path / "merged")
    write_merged(Path(unusual), PeftAdapter.read(tmp_path / "adapter"), merged, torch.float32)
    assert read_config(str(merged)).mxfp4_experts
    tokens = random_tokens(40)
    ours = scorer_of(unusual, "cpu").logits(tokens, adapter)
    torch.testing.assert_close(reference_logits(reference_of(merged), tokens), ours, rtol=0, atol=1e-4)


def test_an_adapter_on_the_experts_is_refused(checkpoint, tmp_path):
    import peft

    folder = checkpoint("gpt-oss")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    peft.get_peft_model(reference_of(folder), config).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(ModelError, match=r"target_parameters|experts"):
        Lora.load(tmp_path, network_of(folder, "cpu"))


def test_tinkers_train_mlp_warns_that_the_experts_stay_frozen(checkpoint, caplog):
    network = network_of(checkpoint("gpt-oss"), "cpu")
    new_adapter(network, LoraConfig(rank=2, train_mlp=False))
    assert not caplog.text
    adapter = new_adapter(network, LoraConfig(rank=2))
    assert "routed experts frozen" in caplog.text and not any(".mlp." in name for name in adapter.tensors)


def test_a_model_file_is_refused_by_name(checkpoint, tmp_path):
    with pytest.raises(ModelError, match="no architecture id for gpt_oss"):
        write_model_file(checkpoint(PACKED), tmp_path / "model.mq4")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kept_as"), [("gpt-oss", QuantizedWeight), (PACKED, Mxfp4Weight)])
def test_mq4_packs_only_what_is_not_packed_yet(name, kept_as, tmp_path):
    folder = str(build_checkpoint(name, tmp_path, hidden_size=256, intermediate_size=256))
    network = network_of(folder, "cpu", "float32 weights=mq4")
    assert isinstance(network.layers[0].experts.down, kept_as)
    comparison = compare_logits(folder, network, tokenizer_of(folder), mq4=True)
    assert comparison.agrees and comparison.quantization_kl > 1e-3, comparison


@pytest.mark.slow
async def test_a_run_through_harmony_reports_no_gap(checkpoint, device, tmp_path):
    async def rollout(number):
        messages = [{"role": "user", "content": f"{number}: say something."}]
        reply = await model.openai_client().chat.completions.create(
            model=model.get_inference_name(), messages=messages, max_tokens=8
        )
        return art.Trajectory(messages_and_choices=[*messages, reply.choices[0]], reward=number % 2)

    async with errand.new_backend(tmp_path, device=device, context=256) as backend:
        model = await errand.new_model(backend, checkpoint(PACKED))
        for _ in range(2):  # the second step samples with a trained adapter
            groups = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, range(4)))])
            result = await backend.train(model, groups, learning_rate=1e-3, verbose=False)
            assert result.metrics["parity/tokens"] > 10 and result.metrics["parity/logprob_gap_max"] == 0
