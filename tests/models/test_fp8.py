"""Checkpoints in FP8 with block scales, against the same values stored plainly and against transformers."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from art_hipfire.cli.doctor.reference import NoReferenceError, Reference
from art_hipfire.cli.export.check import _load_in_transformers
from art_hipfire.cli.quantize.writer import write_model_file
from art_hipfire.export.merge import write_merged
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.peft_files import PeftAdapter
from art_hipfire.models.formats.source import ModelError
from tests.cli.test_doctor import doctor, host_has
from tests.models.test_loading import refusal
from tests.support.networks import (
    DTYPES,
    network_of,
    random_adapter,
    random_tokens,
    reference_logits,
    reference_of,
    scorer_of,
)

TOKENS = random_tokens(20)
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WEIGHT = "model.layers.0.self_attn.q_proj.weight"


def to_fp8(weight, rows, columns):
    """(codes, scales, the values that they stand for), a block at a time."""
    starts = range(0, weight.shape[-2], rows), range(0, weight.shape[-1], columns)
    codes, values = torch.empty_like(weight, dtype=torch.float8_e4m3fn), weight.float().clone()
    scales = torch.empty(*weight.shape[:-2], *map(len, starts))
    for top, left in product(*starts):
        block = (..., slice(top, top + rows), slice(left, left + columns))
        scale = values[block].abs().amax((-2, -1), keepdim=True) / 448
        scales[..., top // rows, left // columns] = scale[..., 0, 0]
        codes[block] = (values[block] / scale).to(codes.dtype)
        values[block] = codes[block].float() * scale
    return codes, scales, values


def save_shards(folder, *shards):
    weight_map = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"model-{number}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_pair(source, root, block):
    """The checkpoint in FP8, with the scales in another shard than their weights, and its plain twin."""
    no_weights = shutil.ignore_patterns("*.safetensors*")
    packed, plain = (shutil.copytree(source, root / name, ignore=no_weights) for name in ("fp8", "plain"))
    values = {key: x for shard in source.glob("*.safetensors") for key, x in load_file(shard).items()}
    codes, scales = {}, {}
    for key in [key for key in values if key.endswith(("_proj.weight", "_proj"))]:
        codes[key], scales[f"{key}_scale_inv"], values[key] = to_fp8(values[key], *block)
    save_shards(packed, codes, {key: x for key, x in values.items() if key not in codes} | scales)
    save_shards(plain, values)
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = FP8 | {"weight_block_size": block}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


@pytest.fixture(scope="module")
def pairs(checkpoint, tmp_path_factory):
    """Experts one by one, in whole blocks. Then fused experts, a wrapper, an MTP head and short blocks."""
    blocks = {"qwen3-moe": (16, 16), "qwen3.5-moe-published": (40, 24)}
    return {
        name: write_pair(Path(checkpoint(name)), tmp_path_factory.mktemp("fp8"), block)
        for name, block in blocks.items()
    }


both_layouts = pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5-moe-published"])


def logits(model, device="cpu", dtype="float32", adapter=None):
    return scorer_of(str(model), device, dtype).logits(TOKENS, adapter).cpu()


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_gives_the_bits_of_the_same_values_stored_plainly(pairs, name, dtype, device):
    packed, plain = pairs[name]
    assert torch.equal(logits(packed, device, dtype), logits(plain, device, dtype))


@torch.no_grad()
def test_transformers_reads_the_same_model_under_our_adapter(pairs, tmp_path):
    packed = str(pairs["qwen3-moe"][0])
    adapter = random_adapter(network_of(packed, "cpu"))
    adapter.save(tmp_path, packed)
    theirs = reference_logits(
        _load_in_transformers(tmp_path, packed, torch.float32, torch.device("cpu")), TOKENS
    )
    torch.testing.assert_close(logits(packed, adapter=adapter), theirs, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_doctor_compares_it_with_transformers_under_mq4(pairs, monkeypatch):
    host_has(monkeypatch, 8)
    result = doctor(str(pairs["qwen3-moe"][0]), "--device", "cpu", "--dtype", "float32", "--weights", "mq4")
    assert result.exit_code == 0 and "agree with transformers" in result.output, result.output


@pytest.mark.parametrize(
    ("name", "block", "reason"),
    [("qwen3.5-moe-published", (16, 16), "_proj_scale_inv"), ("qwen3-moe", (32, 32), "short block")],
)
def test_scales_that_transformers_misreads_give_doctor_no_reference(
    checkpoint, name, block, reason, tmp_path
):
    packed = str(write_pair(Path(checkpoint(name)), tmp_path, block)[0])
    with pytest.raises(NoReferenceError, match=reason):
        Reference(packed, network_of(packed, "cpu"))


def test_a_model_file_holds_what_mq4_loads(pairs, tmp_path):
    packed, plain = pairs["qwen3.5-moe-published"]
    write_model_file(str(packed), tmp_path / "model.mq4", "cpu")
    expected = logits(plain, dtype="float32 weights=mq4")
    assert torch.equal(logits(packed, dtype="float32 weights=mq4"), expected)
    assert torch.equal(logits(tmp_path / "model.mq4"), expected)


@both_layouts
@torch.no_grad()
def test_a_merged_export_is_an_ordinary_checkpoint(pairs, name, tmp_path):
    packed = pairs[name][0]
    adapter = random_adapter(network_of(str(packed), "cpu"))
    adapter.save(tmp_path, str(packed))
    for dtype in (None, torch.float32):
        (merged := tmp_path / str(dtype)).mkdir()
        write_merged(packed, PeftAdapter.read(tmp_path), merged, dtype)
        tensors = {key: x for shard in merged.glob("*.safetensors") for key, x in load_file(shard).items()}
        index = json.loads((merged / "model.safetensors.index.json").read_text())
        assert index["weight_map"].keys() == tensors.keys() and not any("scale" in key for key in tensors)
        assert {x.dtype for key, x in tensors.items() if "_proj.w" in key} == {dtype or torch.bfloat16}
        assert "quantization_config" not in (merged / "config.json").read_text()
    theirs = reference_logits(reference_of(merged), TOKENS)
    torch.testing.assert_close(theirs, logits(packed, adapter=adapter), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        (None, "lacks"),
        (torch.ones(4, 8), "has shape [4, 8]"),
        (torch.full((8, 4), torch.nan), "not a finite"),
        (torch.ones(8, 4, dtype=torch.uint8), "floating-point"),
    ],
)
def test_damaged_scales_are_named(pairs, scales, cause, tmp_path):
    folder = shutil.copytree(pairs["qwen3-moe"][0], tmp_path / "model")
    tensors = load_file(folder / "model-1.safetensors") | {f"{WEIGHT}_scale_inv": scales}
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, folder / "model-1.safetensors")
    message = refusal(folder)
    assert f"{WEIGHT}_scale_inv" in message and cause in message


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_method": "awq"}, 'quant_method "awq"'),
        ({"quant_method": "mxfp4"}, 'quant_method "mxfp4"'),
        ({"load_in_4bit": True}, "quant_method null"),
        ("fp8", "quant_method null"),
        (FP8 | {"fmt": "e5m2"}, 'fmt "e5m2"'),
        (FP8 | {"activation_scheme": "static"}, 'activation_scheme "static"'),
        (FP8 | {"weight_block_size": None}, "weight_block_size null"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
    ],
)
def test_other_quantisations_are_refused_by_name(stated, cause):
    with pytest.raises(ModelError, match=f"unsupported quantization_config with {cause}"):
        DecoderConfig.parse({"model_type": "qwen3", "quantization_config": stated})
