"""Packed weights and hipfire's model file, against a second implementation of the format."""

import json
import random
import struct
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

from art_hipfire.models.formats import quantized_blocks
from art_hipfire.models.formats.source import ModelError, end_tokens
from art_hipfire.models.loading import load_network
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.train.logprob_model import LogprobModel, TurnTokens
from hipfire_kernels import ops
from hipfire_kernels.packed import QuantizedWeight, StackedWeights, quantize, signs
from tests.engine.test_invariance import Size, assert_invariant
from tests.support import hipfire_file as second
from tests.support.checkpoints import random_head, random_model
from tests.support.networks import random_adapter, random_tokens

MODELS = ["qwen3.5-published", "qwen3.5-moe-published", "qwen3.5-moe", "qwen2.5"]
LAYER = "model.language_model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj.weight"


def scored(model, device="cpu", dtype="float32", **options):
    """A sample's logprobs under an adapter, and their gradient."""
    network = load_network(str(model), device=device, dtype=dtype, **options)
    scorer, adapter = (
        LogprobModel(network, GrammarMasks(None, network.config.vocab)),
        random_adapter(network, target_modules=("all-linear", "lm_head")).trainable(),
    )
    batch = scorer.prepare([[TurnTokens(random_tokens(9), random_tokens(14, 1))]])
    ((logprobs, *_),) = scorer.backward(batch, adapter, lambda _, logprobs, *__: logprobs.sum())
    return logprobs, torch.cat([x.grad.flatten() for x in adapter.tensors.values()]).cpu()


def unpacked(file, folder):
    _, metadata, tensors = second.read(file)
    (folder / "config.json").write_text(json.dumps(metadata["config"]))
    save_file(second.weights(tensors), folder / "model.safetensors")
    return folder


def errors(got, wanted):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)])


@pytest.mark.parametrize(
    ("seed", "start", "plus"), [(42, "++++-++-++----+-", 133), (1042, "+----++-++--++-+", 125)]
)
def test_sign_vectors(seed, start, plus):
    text = "".join("+" if sign > 0 else "-" for sign in second.signs(seed))
    assert text.startswith(start) and text.count("+") == plus
    assert signs(seed).tolist() == second.signs(seed).tolist()


@pytest.mark.parametrize("name", MODELS[:2])
def test_the_file_has_the_bytes_that_the_layout_gives(quantized, name):
    folder, file = quantized(name)
    source = {key: x for shard in folder.glob("*.safetensors") for key, x in load_file(shard).items()}
    if "moe" in name:  # The head's experts are published one by one, and the decoder's fused.
        source = {key: x for key, x in source.items() if not key.startswith("mtp.")}
        model = random_model(name, hidden_size=256, moe_intermediate_size=256)
        source |= random_head(model).published_tensors(fused=True)
    architecture, metadata, tensors = second.read(file)
    assert architecture == (6 if "moe" in name else 5)
    assert metadata["tokenizer"] == (folder / "tokenizer.json").read_text()
    assert second.weights(tensors).keys() == {key for key in source if "visual" not in key}
    for key, stored in tensors.items():
        stem, expert, kind, _ = ["", "", *key.rsplit(".", 3)][-4:]
        original = (
            (source[f"{stem}.{kind}"][int(expert)] if ".experts." in key else source[key]).float().numpy()
        )
        if original.ndim != 2 or original.shape[1] % 32:
            assert np.array_equal(second.decode(stored), original), key
        else:
            q8 = original.shape[1] % 256 or key.endswith(("embed_tokens.weight", "gate.weight"))
            assert stored == second.encode(original, 3 if q8 else 44), key
            assert np.linalg.norm(second.decode(stored) - original) < 0.13 * np.linalg.norm(original)


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_and_gradients_are_those_of_the_unpacked_weights(quantized, name, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "_DEQUANTIZED_WEIGHTS", 1 << 17)  # A backward pass then has several parts.
    folder, file = quantized(name)
    assert errors(scored(file), scored(unpacked(file, tmp_path))).max() < 1e-4
    assert all(map(torch.equal, scored(file), scored(folder, weights="mq4")))


def test_in_bfloat16_they_are_about_as_near_as_plain_weights_come(quantized, tmp_path, device):
    file = quantized("qwen3")[1]
    exact = scored(unpacked(file, tmp_path))
    packed, plain = (errors(scored(model, device, "bfloat16"), exact) for model in (file, tmp_path))
    assert (packed < 2.5 * plain).all() and packed.max() < 0.05


def with_every_type_and_awq_scales(file):
    architecture, metadata, tensors = second.read(file)
    rng = np.random.default_rng(0)
    for key, stored in list(tensors.items()):
        value = second.decode(stored)
        if stored.type == 44:
            seed = 0 if ".layers.1." in key else rng  # one layer shares its scales
            awq = np.random.default_rng(seed).uniform(0.5, 2, value.shape[1]).astype(np.float16)
            kind = 3 if "in_proj_a" in key and ".layers.1." not in key else 44 if "down_proj" in key else 13
            tensors[key] = second.encode(value * awq, kind)
            tensors[key.removesuffix("weight") + "awq_scale.weight"] = second.encode(awq, 1)
        elif stored.type != 3:
            tensors[key] = second.encode(value, 44 if "conv1d" in key else 1)
    return architecture, metadata, tensors


@pytest.mark.parametrize("name", MODELS[:2])
def test_a_file_with_every_type_and_awq_scales(quantized, name, tmp_path):
    architecture, metadata, tensors = with_every_type_and_awq_scales(quantized(name)[1])
    file = second.write(tmp_path / "other.mq4", architecture, metadata, tensors)
    wanted = scored(unpacked(file, tmp_path))
    second.write(file, architecture, metadata, {"model.visual.x": second.Stored(99, (3,), b"abc")} | tensors)
    layers = load_network(str(file), device="cpu").layers
    assert [type(layer.mlp.up.weight) for layer in layers[:2]] == [StackedWeights, QuantizedWeight]
    assert errors(scored(file), wanted).max() < 2e-4


def test_three_and_six_bit_tensors_are_unpacked_and_the_others_stay_packed(
    quantized, tmp_path, device, monkeypatch
):
    monkeypatch.setattr(quantized_blocks, "_CHUNK", 3 << 13)  # A tensor is then read in several parts.
    architecture, metadata, tensors = second.read(quantized(MODELS[1])[1])
    for key, stored in list(tensors.items()):
        if key.endswith(("lm_head.weight", "0.linear_attn.in_proj_qkv.weight")) or f"{LAYER}.mlp.exp" in key:
            tensors[key] = second.encode(second.decode(stored), 15 if "down_proj" in key else 47)
        elif ".layers.2.mlp.experts." in key:  # graded, as in hipfire's .mq4p
            value = second.decode(stored)
            tensors[key] = second.encode(value, (15, 13, 20)[int(key.split(".")[-3]) % 3])
            assert np.linalg.norm(second.decode(tensors[key]) - value) < 0.3 * np.linalg.norm(value)
    tensors["lm_head.awq_scale.weight"] = second.encode(np.linspace(0.5, 2, 256), 1)
    file = second.write(tmp_path / "other.mq4", architecture, metadata, tensors)
    assert errors(scored(file, device), scored(unpacked(file, tmp_path))).max() < 2e-4
    layers = load_network(str(file), device="cpu").layers
    assert [type(layer.experts.up) for layer in layers[:3]] == [torch.Tensor, QuantizedWeight, torch.Tensor]

    head = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = second.Stored(47, head.shape, b"\xff\xff" + head.data[2:])
    with pytest.raises(ModelError, match=r"lm_head\.weight has a scale that is not"):
        load_network(str(second.write(file, architecture, metadata, tensors)), device="cpu")


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
async def test_nothing_but_the_tokens_changes_a_bit(quantized, dtype, device):
    size = Size(prompt=400) if device == "cuda" else Size(prompt=40, reply=7, result=3, waves=3)
    await assert_invariant(str(quantized("qwen3.5-published-tied")[1]), device, dtype, (0,), size)


@pytest.mark.slow
async def test_nor_with_every_type_and_awq_scales(quantized, device, tmp_path):
    """Projections then cannot share a product, and each expert scales its input in its own way."""
    file = second.write(tmp_path / "other.mq4", *with_every_type_and_awq_scales(quantized(MODELS[1])[1]))
    await assert_invariant(str(file), device, "bfloat16", (0,), Size(prompt=40, reply=7, result=3, waves=3))


def test_the_file_carries_the_tokenizer_and_template(quantized):
    folder, file = map(str, quantized())
    ours, theirs = load_tokenizer(file), load_tokenizer(folder)
    chat = [{"role": "user", "content": "Größe <think> 12"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert (ours.eos_token_id, end_tokens(file)) == (theirs.eos_token_id, end_tokens(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokenizer": None}, "has no tokenizer"),
        ({"tokenizer": "{}"}, "cannot read the tokenizer"),
        ({"generation_config": "x"}, r"generation_config in .*odd\.mq4 is not a JSON object"),
        ({"tokenizer_config": {"chat_template": "\n{% if"}}, r"chat template of .*odd\.mq4 fails at line"),
    ],
)
def test_odd_text_in_a_file_is_refused(quantized, tmp_path, fields, message):
    architecture, metadata, _ = second.read(quantized()[1])
    with pytest.raises(ModelError, match=message):
        load_tokenizer(str(second.write(tmp_path / "odd.mq4", architecture, metadata | fields, {})))


def test_other_widths_fall_back_to_q8_and_then_to_none(checkpoint):
    layer = load_network(checkpoint("llama"), device="cpu", weights="mq4").layers[0]
    assert isinstance(layer.mlp.up.weight, QuantizedWeight) and not layer.mlp.up.weight.rotated  # 96 inputs
    assert isinstance(layer.mlp.down.weight, torch.Tensor)  # 112
    with pytest.raises(ModelError, match="unsupported weights 'int4'"):
        load_network(checkpoint("llama"), weights="int4")


@pytest.mark.parametrize("kind", ["mq4", "q8"])
def test_a_row_of_zeros_stays_zero(kind):
    assert not quantize(torch.zeros(1, 256), kind, torch.float32).dense().any()


def _with(name, **fields):
    return lambda tensors: tensors | {name: replace(tensors[name], **fields)}


TENSOR_FAULTS = {
    "unknown type 7": _with(DOWN, type=7),
    "does not fit type 44": _with(DOWN, shape=(256, 256)),
    r"has shape \[512, 256\]": _with(DOWN, shape=(512, 256)),
    "not a finite float16": _with(DOWN, data=b"\xff" * (512 * 136)),
    "value that is not finite": _with(f"{LAYER}.input_layernorm.weight", data=b"\xff" * 512),
    "lacks the tensor": lambda tensors: {key: x for key, x in tensors.items() if key != DOWN},
    "does not use": lambda tensors: tensors | {"model.extra.awq_scale.weight": tensors[DOWN]},
    "not a positive": lambda tensors: (
        tensors | {f"{LAYER}.mlp.down_proj.awq_scale.weight": second.encode(np.zeros(512), 1)}
    ),
}
BYTE_FAULTS = {
    "does not start with HFQM": lambda raw: b"GGUF" + raw[4:],
    "version is 2": lambda raw: raw[:4] + b"\2" + raw[5:],
    "architecture is 6": lambda raw: raw[:8] + b"\6" + raw[9:],
    "counts 4294967295 tensors": lambda raw: raw[:12] + b"\xff" * 4 + raw[16:],
    "inconsistent": lambda raw: raw[:24] + struct.pack("<Q", 1 << 60) + raw[32:],
    "not JSON": lambda raw: raw[:32] + b"[" * 2000 + raw[2032:],
    "truncated": lambda raw: raw[:-1],
    "truncated: it has 9 bytes": lambda raw: raw[:9],
    "after its last tensor": lambda raw: raw + b"\0",
}


@pytest.mark.parametrize("message", [*TENSOR_FAULTS, *BYTE_FAULTS, "No such file"])
def test_a_bad_file_is_refused_with_its_fault(quantized, tmp_path, message):
    good, bad = quantized()[1], tmp_path / "bad.mq4"
    if message in BYTE_FAULTS:
        bad.write_bytes(BYTE_FAULTS[message](good.read_bytes()))
    elif message in TENSOR_FAULTS:
        architecture, metadata, tensors = second.read(good)
        second.write(bad, architecture, metadata, TENSOR_FAULTS[message](tensors))
    with pytest.raises(ModelError, match=message):
        load_network(str(bad), device="cpu")


@pytest.mark.parametrize("seed", range(4))
def test_zeros_anywhere_in_a_file_that_we_wrote_are_found(quantized, tmp_path, seed):
    raw = bytearray(quantized()[1].read_bytes())
    size = 64 << 10
    start = [len(raw) - size, 2000, *random.Random(0).sample(range(len(raw) - size), 2)][seed]
    raw[start : start + size] = bytes(size)
    (tmp_path / "zeroed.mq4").write_bytes(raw)
    with pytest.raises(ModelError, match=r"zeroed\.mq4 (is damaged: the checksum|as a hipfire model file)"):
        load_network(str(tmp_path / "zeroed.mq4"), device="cpu", speculate="mtp")


@pytest.mark.parametrize(("name", "expected"), [("qwen3", 1), ("qwen2.5", 7), ("llama3-rope-tied", 0)])
def test_the_header_has_hipfires_architecture_id(quantized, tmp_path, name, expected):
    file = quantized(name)[1]
    architecture, metadata, tensors = second.read(file)
    assert architecture == expected
    # The first release wrote 0 for each of these, and no checksums.
    released = second.write(tmp_path / "released.mq4", 0, metadata, tensors)
    assert all(map(torch.equal, scored(released), scored(file)))
    wrong = second.write(tmp_path / "wrong.mq4", 7 if expected == 1 else 1, metadata, tensors)
    with pytest.raises(ModelError, match=f"its config is that of {expected}"):
        load_network(str(wrong), device="cpu")


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_damaged_file_loads_or_is_refused_quickly(quantized, tmp_path, count):
    architecture, metadata, tensors = second.read(quantized()[1])
    file = second.write(tmp_path / "fuzzed.mq4", architecture, {"config": metadata["config"]}, tensors)
    good, rng, refused = file.read_bytes(), random.Random(count), 0
    index_end = good.index(b"lm_head.weight") + 40
    for _ in range(count):
        raw = bytearray(good)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(rng.choice((32, index_end, index_end, index_end)))
            raw[at] = rng.choice((0, 255, ord("9"), raw[at] ^ 1 << rng.randrange(8)))
        file.write_bytes(raw[: rng.randrange(len(raw))] if rng.random() < 0.1 else raw)
        start = time.process_time()
        try:
            load_network(str(file), device="cpu")
        except ModelError:
            refused += 1
        assert time.process_time() - start < 10
    assert refused > count / 2
