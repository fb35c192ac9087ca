"""Qwen3.5's MTP head against a direct formula, and when it is loaded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from art_hipfire.cli.doctor.outline import Outline
from art_hipfire.cli.quantize.writer import write_model_file
from art_hipfire.models import mtp
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.loading import load_network, read_config
from art_hipfire.models.lora import Lora, LoraSpec
from hipfire_kernels.packed import QuantizedWeight
from tests.models.test_fp8 import write_pair
from tests.models.test_mq4 import unpacked
from tests.support.checkpoints import random_head, random_model
from tests.support.networks import random_tokens

DENSE, TIED, MOE = "qwen3.5-published", "qwen3.5-published-tied", "qwen3.5-moe-published"
TOKENS = torch.tensor(random_tokens(21))


class WholeSequence:
    """A `Past` for one sequence in one call, which notes what it was given."""

    def __init__(self):
        self.calls = []

    def attend(self, layer, q, k, v, options):
        self.calls.append((layer, k, v))
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return mixed.transpose(0, 1).contiguous()


def inputs(network):
    hidden = torch.randn(len(TOKENS), network.config.hidden, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(len(TOKENS), device=network.device)
    return TOKENS.to(network.device), hidden.to(network.device, network.dtype), positions


def load(model, device="cpu", dtype="float32", speculate="mtp", **options):
    return load_network(str(model), device=device, dtype=dtype, speculate=speculate, **options)


@torch.no_grad()
def draft_logits(network):
    return network.mtp.logits(network.mtp(*inputs(network), WholeSequence())).cpu()


@torch.no_grad()
@pytest.mark.parametrize("name", [DENSE, TIED, MOE])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.06)])
def test_the_logits_agree_with_the_direct_formula(checkpoint, name, dtype, tolerance, device):
    network = load(checkpoint(name), device, dtype)
    model = random_model(name)
    hidden = inputs(network)[1].float().cpu()
    wanted = model.lm_head(random_head(model)(model.model.embed_tokens(TOKENS)[None], hidden[None]))[0]
    got = draft_logits(network)
    assert got.dtype == torch.float32
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
    # In bfloat16, a token near a tie may go to another expert.
    assert (errors.median() if (name, dtype) == (MOE, "bfloat16") else errors.max()) < tolerance


@torch.no_grad()
@pytest.mark.parametrize("weights", [None, "mq4"])
def test_keys_and_values_are_those_of_a_whole_call(quantized, weights, device):
    network = load(quantized(DENSE)[0], device, weights=weights)
    past = WholeSequence()
    network.mtp(*inputs(network), past)
    ((layer, *wanted),) = past.calls
    assert layer == len(network.config.kv_layers)
    torch.testing.assert_close(network.mtp.keys_and_values(*inputs(network)), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [DENSE, MOE])
def test_a_model_file_carries_the_head(quantized, name, tmp_path):
    folder, file = quantized(name)
    packed = load(folder, weights="mq4")
    assert packed.mtp.weight_bytes < load(folder).mtp.weight_bytes / 4
    assert torch.equal(draft_logits(load(file)), draft_logits(packed))
    # The unpacked checkpoint has fused experts, as Qwen3.6's head does.
    torch.testing.assert_close(
        draft_logits(load(unpacked(file, tmp_path))), draft_logits(packed), atol=1e-3, rtol=0
    )


def test_a_head_in_fp8_gives_the_bits_of_the_same_values_stored_plainly(checkpoint, tmp_path):
    packed, plain = write_pair(Path(checkpoint(MOE)), tmp_path, (40, 24))
    assert torch.equal(draft_logits(load(packed)), draft_logits(load(plain)))


@torch.no_grad()
def test_a_gpu_drafts_with_an_mq4_copy_of_a_large_lm_head(quantized, device, monkeypatch):
    exact = load(quantized(DENSE)[0], device, "bfloat16")
    monkeypatch.setattr(mtp, "_LARGE_HEAD_BYTES", 0)
    network = load(quantized(DENSE)[0], device, "bfloat16")
    assert not isinstance(network.head.weight, QuantizedWeight)
    error = (draft_logits(network) - draft_logits(exact)).norm() / draft_logits(exact).norm()
    copy_bytes = network.mtp.weight_bytes - exact.mtp.weight_bytes
    hidden = exact.mtp(*inputs(exact), WholeSequence())
    scales, keys = torch.full((len(hidden),), 8.0, device=device), torch.arange(len(hidden), device=device)
    drafts, wanted = (x.mtp.draw(hidden, scales, keys) for x in (network, exact))
    assert (drafts == wanted).float().mean() > 0.9
    if device == "cpu":
        assert error == copy_bytes == 0
    else:
        assert 0 < error < 0.13 and copy_bytes == network.head.weight.numel() * 136 // 256


def test_the_head_is_loaded_only_for_an_engine_that_uses_it(checkpoint):
    networks = {mode: load(checkpoint(DENSE), speculate=mode) for mode in ("auto", "mtp", "ngram", "off")}
    assert [mode for mode, network in networks.items() if network.mtp] == ["auto", "mtp"]
    adapters = [Lora.create(networks[mode], LoraSpec(), seed=0).tensors for mode in ("auto", "off")]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)
    # The trainer sizes its trees from this, and their size reaches the gradients' bits.
    assert networks["auto"]._weight_bytes() == networks["off"]._weight_bytes()


@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
def test_a_model_without_a_head_refuses_only_mtp(checkpoint, name):
    assert load(checkpoint(name), speculate="auto").mtp is None
    with pytest.raises(ModelError, match="has no MTP head"):
        load(checkpoint(name))


def test_a_faulty_head_costs_auto_only_its_drafts(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(DENSE), tmp_path / "model")
    shard = folder / json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"]["mtp.fc.weight"]
    save_file({key: x.clone() for key, x in load_file(shard).items() if key != "mtp.fc.weight"}, shard)
    with pytest.warns(UserWarning, match=r"lacks the tensor mtp\.fc\.weight"):
        assert load(folder, speculate="auto").mtp is None
    with pytest.raises(ModelError, match=r"lacks the tensor mtp\.fc\.weight"):
        load(folder)


def test_a_model_file_leaves_a_faulty_head_out(quantized, tmp_path):
    folder = shutil.copytree(quantized(DENSE)[0], tmp_path / "model")
    (shard,) = [path for path in folder.glob("*.safetensors") if "mtp.norm.weight" in load_file(path)]
    save_file({key: x.clone() for key, x in load_file(shard).items()} | {"mtp.stray": torch.ones(1)}, shard)
    with pytest.warns(UserWarning, match=r"MTP head is left out.*mtp\.stray"):
        entries = write_model_file(str(folder), tmp_path / "model.mq4", "cpu")
    assert not any(entry.name.startswith("mtp.") for entry in entries)
    assert load(tmp_path / "model.mq4", speculate="auto").mtp is None


def test_doctor_counts_the_head(quantized, device):
    for model in map(str, quantized(MOE)):
        network = load(model, device)
        outline = Outline(model, read_config(model), network.device, network.dtype, None, mtp=True)
        assert outline.weight_bytes == network._weight_bytes() + network.mtp.weight_bytes
