"""Qwen3 MoE's options. Its published form is among the architectures that every parity test runs on."""

import shutil
from pathlib import Path

import pytest
import torch

from art_hipfire.cli.quantize.writer import write_model_file
from art_hipfire.export.merge import write_merged
from art_hipfire.local.remote_adapters import sglang_layout
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.peft_files import PeftAdapter
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.lora import Lora
from art_hipfire.models.specs import MlpSpec
from art_hipfire.train import activations
from hipfire_kernels.packed import QuantizedWeight
from tests.engine.test_invariance import Size, assert_invariant
from tests.models.test_lora import assert_peft_agrees
from tests.support import errand
from tests.support.checkpoints import build_checkpoint
from tests.support.networks import (
    network_of,
    random_adapter,
    random_tokens,
    reference_logits,
    reference_of,
    scorer_of,
    tokenizer_of,
)
from tests.train.test_logprob_model import (
    assert_tree_agrees_with_peft,
    forest,
    tree_backward,
)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A dense layer between two with experts, whose probabilities are not normalised."""
    fields = {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}
    return str(build_checkpoint("qwen3-moe", tmp_path_factory.mktemp("mixed"), **fields))


def test_two_fields_say_which_layers_are_dense():
    fields = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    layers = DecoderConfig.parse({"model_type": "qwen3_moe", **fields}).layers
    assert [number for number, layer in enumerate(layers) if isinstance(layer.mlp, MlpSpec)] == [0, 2, 3, 4]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_sliding_window": True}, "unsupported sliding_window"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"num_local_experts": 10**12}, "num_local_experts"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(fields, cause):
    with pytest.raises(ModelError, match=cause):
        DecoderConfig.parse({"model_type": "qwen3_moe", **fields})


def test_dense_layers_and_unnormalised_routing_agree_with_peft(mixed, device, tmp_path):
    assert_tree_agrees_with_peft(mixed, device, tmp_path)


def test_recomputation_changes_no_bit(mixed, device, monkeypatch):
    network = network_of(mixed, device)
    episodes, adapter = forest(tokenizer_of(mixed).eos_token_id)[3:6], random_adapter(network)
    results = []
    for per_token in (0, 3 * network.product_bytes(), 3 * network.activation_bytes()):
        monkeypatch.setattr(activations, "_budget", lambda _, tree, n=per_token: n * len(tree.positions))
        results.append(tree_backward(scorer_of(mixed, device), episodes, adapter))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


def test_peft_does_not_take_a_dense_layers_target_for_the_experts(mixed, tmp_path):
    network = network_of(mixed, "cpu")
    random_adapter(network, size=0.1, target_modules=("up_proj",)).save(tmp_path, mixed)
    adapter = Lora.load(tmp_path, network)
    adapter.save(tmp_path, mixed)
    peft_model = reference_of(mixed, adapter_folder=tmp_path)
    assert sum("lora_" in key for key in peft_model.state_dict()) == len(adapter.tensors) == 2
    assert_peft_agrees(mixed, adapter, peft_model, "cpu")


def test_sglang_gets_no_adapter_for_a_layer_of_experts(mixed):
    network = network_of(mixed, "cpu")
    tensors = sglang_layout(random_adapter(network, target_modules=("up_proj",)).tensors, network.config)
    modules = {name.rsplit(".", 2)[0] for name in tensors}
    assert modules == {"model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"}


@torch.no_grad()
def test_transformers_loads_a_merged_export(mixed, tmp_path):
    adapter, tokens = random_adapter(network_of(mixed, "cpu")), random_tokens(20)
    adapter.save(tmp_path / "adapter", mixed)
    merged = shutil.copytree(mixed, tmp_path / "merged")
    write_merged(Path(mixed), PeftAdapter.read(tmp_path / "adapter"), merged, None)
    ours = scorer_of(mixed, "cpu").logits(tokens, adapter)
    torch.testing.assert_close(reference_logits(reference_of(merged), tokens), ours, rtol=0, atol=1e-4)


def test_a_model_file_is_refused_by_name(mixed, tmp_path):
    with pytest.raises(ModelError, match=r"no architecture id for qwen3_moe.*--weights mq4"):
        write_model_file(mixed, tmp_path / "model.mq4")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
async def test_unnormalised_routing_keeps_rule_1(mixed, device):
    await assert_invariant(mixed, device, "bfloat16", seeds=(0,), size=Size(prompt=60, reply=7))


@pytest.mark.slow
async def test_a_run_on_mq4_experts_reports_no_gap(device, tmp_path):
    fields = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2}
    folder = str(build_checkpoint("qwen3-moe", tmp_path / "model", **fields))

    network = await errand.train_on_mq4_with_no_gap(folder, device, tmp_path, "say something.")
    layers = network.layers
    assert all(isinstance(layer.experts.up, QuantizedWeight) for layer in layers)
