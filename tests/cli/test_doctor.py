import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.cli.doctor import needs, reference, report
from art_hipfire.cli.doctor.comparison import compare_logits
from art_hipfire.cli.doctor.outline import Outline
from art_hipfire.engine.memory import EngineSettings, plan_memory, sampling_bytes, sequence_bytes
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats import source
from art_hipfire.models.loading import load_network, read_config
from art_hipfire.models.lora import Lora, LoraSpec
from tests.support.checkpoints import ARCHITECTURES
from tests.support.networks import DTYPES, network_of, reference_of, tokenizer_of

BEFORE_THE_WEIGHTS = ["software", "device", "model", "supported", "drafts", "serve", "train", "template"]
GIB = 1 << 30
WITH_MTP_HEAD = "qwen3.5-published"  # It is sharded, so its index lists the head.
# Qwen3-8B's shapes, in which transformers counts 8,190,735,360 parameters.
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


@pytest.fixture(autouse=True)
def _host_with_room(monkeypatch):
    """What other processes use must not decide a test."""
    host_has(monkeypatch, 8)


def host_has(monkeypatch, gib):
    for module in (needs, report):
        monkeypatch.setattr(module, "free_host_bytes", lambda: int(gib * GIB))


def line(result, label):
    return re.search(rf"^{label} +(.*)", result.stdout, re.MULTILINE)[1]


def without_weights(folder, tmp_path, config=None):
    copy = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    if config:
        (copy / "config.json").write_text(json.dumps(config))
    return str(copy)


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def test_a_model_is_described_and_checked(checkpoint, device):
    result = doctor(checkpoint(), "--device", device, "--slots", "3")
    assert result.exit_code == 0, result.output
    labels = [line.split()[0] for line in result.stdout.splitlines() if not line.startswith("smaller")]
    assert labels == [*BEFORE_THE_WEIGHTS, "memory", *["logprobs"] * 3, "logits"], result.output
    assert "3 slots" in result.output and "2 of them DeltaNet" in result.output
    assert line(result, "logits").startswith("agree with transformers"), result.output


@pytest.mark.slow
def test_it_shows_what_the_smaller_formats_save(quantized):
    folder, options = str(quantized("qwen3.5-moe")[0]), ("--device", "cpu", "--dtype", "float32")
    plain, small = (doctor(folder, *options, *more) for more in ((), ("--weights", "mq4", "--kv", "q8")))
    assert plain.exit_code == small.exit_code == 0, plain.output + small.output
    large, packed = (
        float(re.search(r"7 experts, (\S+) MiB of weights", x.output)[1]) for x in (plain, small)
    )
    assert 4 < large / packed < 32 / 4.25 and "Q8 KV" in small.output and "float32 KV" in plain.output


def test_it_needs_no_model(device):
    result = doctor("--device", device)
    assert result.exit_code == 0 and result.output.count("logprobs  equal") == 3, result.output


def test_a_network_that_depends_on_its_batch_fails(monkeypatch):
    honest = Network.__call__
    monkeypatch.setattr(
        Network, "__call__", lambda self, tokens, *rest: honest(self, tokens, *rest) * (1 + len(tokens) / 999)
    )
    result = doctor("--device", "cpu")
    assert result.exit_code == 1 and "DIFFERENT in a batch" in result.output


def test_a_folder_that_is_no_model_is_named(tmp_path):
    result = doctor(str(tmp_path))
    assert result.exit_code == 2 and "has no config.json" in result.output


def test_logits_that_are_not_finite_are_named(monkeypatch):
    honest = Network.logits
    monkeypatch.setattr(Network, "logits", lambda *arguments: honest(*arguments) / 0)
    result = doctor("--device", "cpu")
    assert result.exit_code == 2 and "are not finite" in result.output


def test_a_hub_model_is_sized_without_its_weights(checkpoint, tmp_path, monkeypatch):
    folder = without_weights(checkpoint("qwen3"), tmp_path, QWEN3_8B)
    downloads = []
    monkeypatch.setattr(source, "_download", lambda _, weights: downloads.append(weights) or Path(folder))
    options = ("someone/model", "--device", "cpu", "--dtype", "bfloat16")

    host_has(monkeypatch, 22)
    result = doctor(*options, "--no-load")
    assert result.exit_code == 0, result.output
    assert line(result, "supported") == "yes: Qwen3, with 8,190,735,360 parameters"
    assert "tools: True" in line(result, "template")
    # A token's KV is 36 layers * 2 * 8 heads * 128 * 2 bytes.
    assert re.match(r"fits: .*weights 15.26, a sequence of 32,768 tokens 4.50", line(result, "serve"))
    assert line(result, "train").startswith("does not fit")
    assert re.fullmatch(r"with --weights mq4 --kv q8 it needs \S+ GiB to train", line(result, "smaller"))

    host_has(monkeypatch, 12)
    result = doctor(*options)
    assert result.exit_code == 2 and "the weights take 15.26 GiB, and 12.00 are free" in result.output
    assert downloads and not any(downloads)


@pytest.mark.parametrize(
    ("name", "speculate", "drafts"),
    [
        (WITH_MTP_HEAD, "auto", "from the MTP head, whose 0.00 GiB count among the weights below"),
        (WITH_MTP_HEAD, "ngram", "from n-grams"),
        (WITH_MTP_HEAD, "off", "none"),
        ("qwen3", "auto", "from n-grams, since no MTP head was found"),
        ("qwen3", "mtp", "none, since no MTP head was found"),
    ],
)
def test_the_drafter_is_named_before_the_weights(checkpoint, tmp_path, name, speculate, drafts):
    result = doctor(without_weights(checkpoint(name), tmp_path), "--no-load", "--speculate", speculate)
    assert line(result, "drafts") == drafts, result.output


def test_a_faulty_mtp_head_is_reported_as_a_server_would(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(WITH_MTP_HEAD), tmp_path / "model")
    for shard in folder.glob("*.safetensors"):
        save_file({key: x.clone() for key, x in load_file(shard).items() if key != "mtp.fc.weight"}, shard)
    options = (str(folder), "--device", "cpu", "--no-compare")
    with pytest.warns(UserWarning, match="the MTP head is left out"):
        assert doctor(*options).exit_code == 0
    result = doctor(*options, "--speculate", "mtp")
    assert result.exit_code == 2 and "lacks the tensor mtp.fc.weight" in result.output


def test_an_unsupported_model_is_refused_and_its_template_is_still_described(checkpoint, tmp_path):
    result = doctor(without_weights(checkpoint(), tmp_path, {"model_type": "mamba"}), "--no-load")
    assert result.exit_code == 2 and "unsupported architecture 'mamba'" in result.output
    assert line(result, "supported") == "no" and "tools: True" in line(result, "template")


def test_a_template_without_tools_is_named(checkpoint, tmp_path):
    result = doctor(without_weights(checkpoint("llama"), tmp_path), "--device", "cpu", "--no-load")
    assert result.exit_code == 0 and "tools: False" in line(result, "template"), result.output


def test_bad_options_are_refused_before_the_weights(checkpoint, tmp_path):
    result = doctor(without_weights(checkpoint(), tmp_path), "--context", "9000")
    assert result.exit_code == 2 and "context 9000 exceeds the model's 8192" in result.output
    assert doctor("--no-load").exit_code == 2


def assert_sized_like_the_loaded_model(model, device, dtype, kv=None, weights=None):
    loaded = load_network(model, device=device, dtype=dtype, kv=kv, weights=weights)
    outline = Outline(model, read_config(model).with_kv(kv), loaded.device, loaded.dtype, weights)
    settings = EngineSettings(slots=2, context=100, kv_tokens=200, snapshots=0)

    def figures(network):
        plan = plan_memory(network, settings)
        steps = (sampling_bytes(network, settings), network.training_bytes(network.tree_tokens()))
        # A GPU's free memory moves, and these two fields follow it.
        return replace(plan, graph_rows=0, host_pages=0), network._weight_bytes(), steps, network.describe()

    assert figures(outline) == figures(loaded)
    assert 2 * sequence_bytes(outline, 100) == plan_memory(loaded, settings).pool_bytes
    adapter = Lora.create(loaded, LoraSpec(), seed=0)
    assert outline.adapter_bytes == sum(tensor.nbytes for tensor in adapter.tensors.values())
    return outline


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_forecast_equals_the_loaded_models_figures(checkpoint, name, device):
    outline = assert_sized_like_the_loaded_model(checkpoint(name), device, "bfloat16")
    stored = reference_of(checkpoint(name)).state_dict(keep_vars=True)  # Gemma's layer scalars are buffers
    assert outline.parameters == sum(
        x.numel() for x in {stored[key] for key in stored if "vision" not in key}
    )


@pytest.mark.parametrize("name", ["qwen3.5-published-tied", "qwen3.5-moe"])
def test_the_forecast_knows_the_smaller_formats(quantized, name):
    folder, file = map(str, quantized(name))
    assert_sized_like_the_loaded_model(folder, "cpu", "float32", kv="q8", weights="mq4")
    assert_sized_like_the_loaded_model(file, "cpu", "float32")


def test_on_a_gpu_the_plan_leaves_out_the_weights_that_are_not_there_yet(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    outline = Outline(str(tmp_path), read_config(str(tmp_path)), torch.device("cpu"), torch.bfloat16, None)
    outline.device = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (39 * GIB, 40 * GIB))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert needs.free_device_bytes(outline) == 39 * GIB
    settings = EngineSettings(training=False)
    used = (
        outline.weight_bytes + plan_memory(outline, settings).pool_bytes + sampling_bytes(outline, settings)
    )
    assert 35 * GIB < used <= 39 * GIB


def halve_a_norm(network):
    network.layers[1].mlp_norm.weight[::4] *= 0.5


def change_the_rope_base(network):
    """The smaller change moves the logits about as far as bfloat16's bound, which differs between CPUs."""
    for rope in network._ropes.values():
        rope._frequencies **= 0.8 if network.dtype == torch.float32 else 0.3


@pytest.mark.parametrize("weights", [None, "mq4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_comparison_passes_a_right_network_and_fails_a_wrong_one(quantized, dtype, weights):
    folder = str(quantized("qwen3.5-moe")[0])

    def compare(fault):
        network = load_network(folder, device="cpu", dtype=dtype, kv="q8", weights=weights)
        fault(network)
        return compare_logits(folder, network, tokenizer_of(folder), mq4=bool(weights))

    right = compare(lambda _: None)
    assert right.agrees and right.bound < 0.1, right
    assert right.quantization_kl > 1e-3 if weights else right.quantization_kl is None
    for fault in (halve_a_norm, change_the_rope_base):
        assert not compare(fault).agrees, fault


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_family_agrees(checkpoint, name, dtype):
    folder = checkpoint(name)
    comparison = compare_logits(folder, network_of(folder, "cpu", dtype), tokenizer_of(folder), mq4=False)
    assert comparison.agrees, comparison


def test_logits_that_are_consistent_but_wrong_fail(checkpoint, monkeypatch):
    def load_wrongly(*arguments, **options):
        network = load_network(*arguments, **options)
        change_the_rope_base(network)
        return network

    monkeypatch.setattr(report, "load_network", load_wrongly)
    result = doctor(checkpoint("qwen3"), "--device", "cpu")
    assert result.exit_code == 1 and result.output.count("logprobs  equal") == 3
    assert line(result, "logits").startswith("DIFFERENT from transformers")
    assert doctor(checkpoint("qwen3"), "--device", "cpu", "--no-compare").exit_code == 0


def test_a_comparison_that_cannot_be_made_says_why_and_does_not_fail(checkpoint, monkeypatch):
    def refuse(*_, **__):
        raise ImportError("no such kernel")

    monkeypatch.setattr(reference.AutoModelForCausalLM, "from_pretrained", refuse)
    for gib, reason in ((8, "failed with ImportError: no such kernel"), (0.5, "and 0.50 are free")):
        host_has(monkeypatch, gib)
        result = doctor(checkpoint("qwen3"), "--device", "cpu")
        assert result.exit_code == 0 and re.fullmatch(f"not compared: .*{reason}", line(result, "logits"))
