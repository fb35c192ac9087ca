"""Gemma 4's options. Its two published forms are among the architectures that every parity test runs on."""

import asyncio
import json
import logging
import re
import shutil
from pathlib import Path
from unittest.mock import AsyncMock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import art_hipfire as art
from art_hipfire.cli.doctor.comparison import compare_logits
from art_hipfire.cli.quantize.writer import write_model_file
from art_hipfire.export.merge import write_merged
from art_hipfire.local import LocalBackend
from art_hipfire.local.remote_adapters import RemoteAdapters
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.peft_files import PeftAdapter
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.loading import load_network
from art_hipfire.models.lora import Lora
from art_hipfire.train import activations, head
from art_hipfire.train.logprob_model import LogprobModel
from art_hipfire.train.optimizer import TrainState
from hipfire_adapters.samplers import SglangSampler, VllmSampler
from hipfire_kernels.packed import QuantizedWeight
from tests.cli.test_export import distances, invoke, train
from tests.engine.test_invariance import Size, assert_invariant
from tests.models.test_decoder import TOKENS, assert_logits_agree
from tests.models.test_lora import assert_peft_agrees
from tests.support import errand
from tests.support.checkpoints import build_checkpoint, random_model
from tests.support.networks import (
    network_of,
    random_adapter,
    reference_logits,
    reference_of,
    scorer_of,
    tokenizer_of,
)
from tests.support.tokenizer import make_tokenizer
from tests.train.test_logprob_model import (
    assert_gradients_agree,
    assert_tree_agrees_with_peft,
    forest,
    tree_backward,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(unexpected adapter keys|tie_word_embeddings|save_embedding)"
)

EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 1e5}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """All options at once, with the values that no published size has."""
    fields = EXPERTS | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "attention_bias": True,
        "use_double_wide_mlp": False,
        "tie_word_embeddings": False,
        "rms_norm_eps": 0.05,
        "rope_parameters": {"sliding_attention": LINEAR_ROPE, "full_attention": DEFAULT_ROPE},
    }
    return str(build_checkpoint("gemma4", tmp_path_factory.mktemp("everything"), **fields))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_activation": "gelu"}, "unsupported hidden_activation"),
        ({"use_bidirectional_attention": "all"}, "unsupported use_bidirectional_attention"),
        ({"attn_logit_softcapping": 50.0}, "unsupported attn_logit_softcapping"),
        ({"vocab_size_per_layer_input": 100}, "unsupported vocab_size_per_layer_input"),
        ({"per_layer_config": {"5": {"head_dim": 512}}}, "unsupported per_layer_config.*layer 11"),
        ({"num_hidden_layers": 6, "per_layer_config": {"5": {"rms_norm_eps": 0.1}}}, "set rms_norm_eps"),
        ({"num_hidden_layers": 6, "per_layer_config": {"5": {"skip": ["mlp"]}}}, "set skip"),
        ({"num_hidden_layers": 6, "per_layer_config": {"5": {"head_dim": 10**10}}}, "head_dim must be"),
        ({"num_kv_shared_layers": 30}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 25}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers"),
        ({"enable_moe_block": True}, "moe_intermediate_size"),
        (EXPERTS | {"top_k_experts": 5}, "top_k_experts"),
        ({"final_logit_softcapping": 0.0}, "final_logit_softcapping"),
        ({"hidden_size_per_layer_input": -1}, "hidden_size_per_layer_input"),
        ({"sliding_window": 0}, "sliding_window"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(fields, cause, wrapped):
    raw = (
        {"model_type": "gemma4", "text_config": fields}
        if wrapped
        else {"model_type": "gemma4_text", **fields}
    )
    with pytest.raises(ModelError, match=cause):
        DecoderConfig.parse(raw)


@pytest.mark.slow
def test_all_options_together_agree_with_peft(everything, device, tmp_path):
    assert_tree_agrees_with_peft(everything, device, tmp_path)


def test_a_model_with_no_option_agrees(device, tmp_path):
    fields = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": None}
    assert_logits_agree(str(build_checkpoint("gemma4", tmp_path, **fields)), TOKENS[:70], device)


@pytest.fixture(scope="module")
def unified(tmp_path_factory):
    """12B's layout, in which 16 query heads share one global KV head."""
    dense = random_model("gemma4-moe", enable_moe_block=False, num_attention_heads=16)
    config = transformers.Gemma4UnifiedConfig(
        text_config=dense.config.to_dict() | {"model_type": "gemma4_unified_text"},
        vision_config={"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        audio_config={},
    )
    wrapper = transformers.Gemma4UnifiedForConditionalGeneration(config)
    wrapper.model.language_model.load_state_dict(dense.model.state_dict())
    folder = tmp_path_factory.mktemp("unified")
    wrapper.save_pretrained(folder)
    assert "model.vision_embedder.pos_embedding" in load_file(folder / "model.safetensors")
    tokenizer = make_tokenizer("gemma4")
    tokenizer.add_tokens(["<audio|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_12b_agrees_with_peft(unified, device, tmp_path):
    assert_tree_agrees_with_peft(unified, device, tmp_path)


async def test_12b_never_samples_the_end_of_audio_here_or_from_an_export(unified, tmp_path):
    audio = tokenizer_of(unified).convert_tokens_to_ids("<audio|>")
    model = art.TrainableModel(name="m", project="p", base_model=unified)
    async with LocalBackend(path=tmp_path / "runs") as backend:
        await model.register(backend)

        async def favoured(token):
            messages = [{"role": "user", "content": "Hi"}]
            reply = await model.openai_client().chat.completions.create(
                model="m", messages=messages, max_tokens=1, logit_bias={str(token): 100}
            )
            return reply.choices[0].message.content

        assert await favoured(audio - 2) == '<|"|>'
        assert await favoured(audio) != "<audio|>"
        await backend.export_merged(model, tmp_path / "merged")
    assert audio in json.loads((tmp_path / "merged/generation_config.json").read_text())["suppress_tokens"]


@pytest.mark.parametrize("fields", [EXPERTS, {"hidden_size_per_layer_input": 8}])
def test_the_12b_type_is_refused_with_options_that_transformers_would_ignore(fields):
    with pytest.raises(ModelError, match=f"unsupported {next(iter(fields))}"):
        DecoderConfig.parse({"model_type": "gemma4_unified", "text_config": fields})


def test_recomputation_changes_no_bit(everything, device, monkeypatch):
    network = network_of(everything, device)
    episodes, adapter = forest(tokenizer_of(everything).eos_token_id)[3:6], random_adapter(network)
    results = []
    for per_token in (0, 2 * network.product_bytes(), 5 * network.product_bytes(), 1 << 30):
        monkeypatch.setattr(activations, "_budget", lambda _, tree, n=per_token: n * len(tree.positions))
        results.append(tree_backward(scorer_of(everything, device), episodes, adapter))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


def test_the_softcap_is_in_the_slopes_that_the_head_prepares(checkpoint, device, monkeypatch):
    folder = checkpoint("gemma4-moe")
    scorer, adapter = scorer_of(folder, device), random_adapter(network_of(folder, device))
    batch = scorer.prepare(forest(tokenizer_of(folder).eos_token_id)[-1:])
    gradients = []
    for anticipates in (True, False):
        monkeypatch.setitem(head._ANTICIPATES, device, anticipates)
        gradients.append(scorer.gradients(batch, adapter, lambda _, logprobs, *__: logprobs.sum())[0])
    assert_gradients_agree(*gradients)


@torch.no_grad()
def test_stored_keys_and_values_of_a_layer_that_shares_are_left_out(checkpoint, tmp_path):
    """The published small models have them. A stray tensor of any other layer is still refused."""
    folder = shutil.copytree(checkpoint("gemma4"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{name}.weight"] = torch.ones(3)
    save_file(tensors, folder / "model.safetensors")
    assert (
        scorer_of(str(folder), "cpu")
        .logits(TOKENS[:9])
        .equal(scorer_of(checkpoint("gemma4"), "cpu").logits(TOKENS[:9]))
    )
    save_file(tensors | {"model.layers.2.self_attn.k_proj.bias": torch.ones(3)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"1 tensors .* model.layers.2.self_attn.k_proj.bias"):
        load_network(str(folder), device="cpu")


def test_so_are_their_adapters(checkpoint, tmp_path):
    network = network_of(checkpoint("gemma4"), "cpu")
    adapter = random_adapter(network)
    own = adapter.tensors
    idle = {key.replace(".2.", ".4."): x.clone() for key, x in own.items() if ".2.self_attn.k_proj" in key}
    assert len(idle) == 2
    Lora(adapter.config, own | idle).save(tmp_path, "base")
    assert Lora.load(tmp_path, network).tensors.keys() == own.keys()


def test_we_load_pefts_default_adapter_for_the_published_class(checkpoint, tmp_path):
    folder = checkpoint("gemma4-moe")
    torch.manual_seed(0)
    peft_model = peft.get_peft_model(reference_of(folder), peft.LoraConfig(r=4, init_lora_weights=False))
    peft_model.save_pretrained(tmp_path)
    assert_peft_agrees(folder, Lora.load(tmp_path, network_of(folder, "cpu")), peft_model, "cpu")


@torch.no_grad()
def test_transformers_loads_an_adapter_and_a_merged_export(checkpoint, tmp_path):
    folder, tokens = checkpoint("gemma4-moe"), TOKENS[:40]
    adapter = random_adapter(network_of(folder, "cpu"), target_modules=("all-linear", "lm_head"))
    adapter.save(tmp_path / "adapter", folder)
    adapted = reference_of(folder)
    adapted.load_adapter(str(tmp_path / "adapter"))
    merged = shutil.copytree(folder, tmp_path / "merged")
    write_merged(Path(folder), PeftAdapter(8, 16, adapter.tensors), merged, torch.float32)
    assert not json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    ours = scorer_of(folder, "cpu").logits(tokens, adapter)
    for model in (adapted, reference_of(merged)):
        torch.testing.assert_close(reference_logits(model, tokens), ours, rtol=0, atol=1e-4)


def assert_values_follow_keys(tensors, layer):
    """vLLM and SGLang hold a key projection that also gives the values twice, and adapt each by its name."""
    for factor in ("lora_A", "lora_B"):
        k, v = (tensors[f"model.layers.{layer}.self_attn.{x}_proj.{factor}.weight"] for x in "kv")
        assert k.any() and k.equal(v)


@pytest.mark.parametrize("targets", [None, ("k_proj",)], ids=["all", "keys"])
def test_a_saved_adapter_adapts_the_values_that_keys_give(everything, targets, tmp_path):
    network = network_of(everything, "cpu")
    adapter = random_adapter(network, size=0.1, target_modules=targets)
    TrainState.start(adapter).save(tmp_path, everything)
    stored = PeftAdapter.read(tmp_path).tensors
    assert_values_follow_keys(stored, layer=2)
    assert len(stored) == len(adapter.tensors) + 2
    assert_peft_agrees(everything, adapter, reference_of(everything, adapter_folder=tmp_path), "cpu")
    loaded = TrainState.load(tmp_path, Lora.load(tmp_path, network))
    torch.testing.assert_close(loaded.adapter.tensors, adapter.tensors, rtol=0, atol=0)
    assert loaded.exp_avg.keys() == adapter.tensors.keys()


async def test_so_do_a_runs_checkpoints_and_its_exports(checkpoint, tmp_path, monkeypatch):
    warnings = []
    handler = logging.Handler(logging.WARNING)
    monkeypatch.setattr(handler, "emit", lambda record: warnings.append(record.getMessage()))
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [handler])
    folder = checkpoint("gemma4-moe")
    run = await train(folder, tmp_path / "runs")
    exported, base = distances(await asyncio.to_thread(invoke, run.folder, tmp_path / "out"))
    assert exported < 1e-4 and base > 1e-2 and "UNEXPECTED" not in "".join(warnings)
    merged = await asyncio.to_thread(invoke, run.folder, tmp_path / "merged", "--merged", "--dtype=float32")
    assert distances(merged)[0] < 1e-4
    assert_values_follow_keys(PeftAdapter.read(run.checkpoint_folder(1)).tensors, layer=1)
    stored = PeftAdapter.read(tmp_path / "out")
    assert_values_follow_keys(stored.tensors, layer=1)
    network = network_of(folder, "cpu")
    trained = Lora.load(run.checkpoint_folder(1), network)
    torch.testing.assert_close(Lora.load(tmp_path / "out", network).tensors, trained.tensors, rtol=0, atol=0)
    stored.tensors["model.layers.1.self_attn.v_proj.lora_B.weight"].neg_()
    stored.write(tmp_path / "other", folder, wrapped=True, target_modules=stored.kinds)
    with pytest.raises(ModelError, match=r"no projection takes model.layers.1.self_attn.v_proj"):
        Lora.load(tmp_path / "other", network)


@pytest.mark.parametrize("service", [VllmSampler, SglangSampler])
async def test_so_does_the_copy_that_a_service_reads(everything, service, tmp_path):
    """PEFT's own adapters have no factors for those values."""
    own = PeftAdapter(8, 16, random_adapter(network_of(everything, "cpu")).tensors)
    own.write(tmp_path / "adapter", everything, wrapped=False, target_modules=own.kinds)
    remote = AsyncMock(service)
    await RemoteAdapters(remote, everything, ".copy-").load("tuned", tmp_path / "adapter")
    tensors = PeftAdapter.read(remote.load_adapter.call_args.args[1]).tensors
    assert_values_follow_keys(tensors, layer=2)
    # SGLang also needs factors for the keys and values of a layer that shares another's.
    shared = [x for name, x in tensors.items() if re.search(r"layers\.4\.self_attn\.[kv]_proj", name)]
    assert len(shared) == (4 if service is SglangSampler else 0) and not any(x.any() for x in shared)


def test_doctor_compares_logits_after_a_bos(checkpoint, monkeypatch):
    folder = checkpoint("gemma4")
    network = network_of(folder, "cpu")
    tokenizer = tokenizer_of(folder)
    texts = []
    logits = LogprobModel.logits
    monkeypatch.setattr(LogprobModel, "logits", lambda self, ids: texts.append(ids) or logits(self, ids))
    assert compare_logits(folder, network, tokenizer, mq4=False).agrees
    assert texts[0][0] == tokenizer.bos_token_id != texts[0][1]
    assert network.describe().startswith("5 layers, 3 with a sliding window")


def test_a_model_file_is_refused_by_name(checkpoint, tmp_path):
    with pytest.raises(ModelError, match=r"no architecture id for gemma4.*--weights mq4"):
        write_model_file(checkpoint("gemma4"), tmp_path / "model.mq4")


@pytest.mark.slow
@pytest.mark.exhaustive
async def test_all_options_together_keep_rule_1_with_q8_kv_and_spilling(everything, device):
    await assert_invariant(everything, device, "bfloat16 kv=q8", seeds=(0, 1), size=Size(spilled=3))


@pytest.mark.slow
async def test_a_run_on_mq4_weights_reports_no_gap(device, tmp_path):
    fields = EXPERTS | {"hidden_size": 256, "hidden_size_per_layer_input": 256, "attention_k_eq_v": True}
    folder = str(build_checkpoint("gemma4", tmp_path / "model", **fields))

    network = await errand.train_on_mq4_with_no_gap(
        folder, device, tmp_path, "say something, and take your time over it."
    )
    assert isinstance(network.per_layer_embeddings.table, QuantizedWeight)
    assert network.layers[0].experts.up.rotated
    assert compare_logits(folder, network, tokenizer_of(folder), mq4=True).agrees
