"""RoPE's variants, against transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.formats.source import ModelError
from tests.engine.test_invariance import Size, assert_invariant
from tests.support.networks import (
    network_of,
    random_adapter,
    random_tokens,
    reference_logits,
    reference_of,
    scorer_of,
    tokenizer_of,
)
from tests.train.test_logprob_model import assert_gradients_agree, flat_backward, forest, tree_backward

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SHORT_YARN = YARN | {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}


def fields(rope):
    """A published Qwen3's spelling."""
    return {"head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6, "rope_scaling": dict(rope)}


def parse(rope):
    return DecoderConfig.parse({"model_type": "qwen3", **fields(rope)})


def with_rope(source, folder, rope):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["rope_parameters"] |= rope
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    "rope",
    [
        LINEAR,
        PROPORTIONAL,
        {"rope_type": "proportional"},
        YARN,
        {"type": "yarn", "factor": 4.0},
        YARN | {"factor": None},
        YARN | {"factor": 0.5},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"mscale": 0.7},
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
        SHORT_YARN,
    ],
    ids=str,
)
def test_frequencies_and_attention_factor_are_transformers(rope):
    theirs = AutoConfig.for_model("qwen3", **fields(rope))
    frequencies, factor = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs)
    ours = parse(rope).attention_layers[0].rope
    torch.testing.assert_close(torch.tensor(ours.frequencies), frequencies, rtol=1e-6, atol=0)
    assert ours.attention_factor == pytest.approx(factor)


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        ("qwen3", SHORT_YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}),
        ("qwen3.5-published", SHORT_YARN),
        ("qwen2.5", LINEAR),
        ("llama", PROPORTIONAL),
        ("qwen3.5", PROPORTIONAL),
    ],
    ids=lambda x: x if isinstance(x, str) else x["rope_type"],
)
@torch.no_grad()
def test_logits_agree_with_transformers(checkpoint, name, rope, device, tmp_path):
    folder, tokens = with_rope(checkpoint(name), tmp_path / "model", rope), random_tokens(100)
    ours = scorer_of(folder, device).logits(tokens)
    torch.testing.assert_close(ours.cpu(), reference_logits(reference_of(folder), tokens), rtol=0, atol=1e-4)
    assert (ours - scorer_of(checkpoint(name), device).logits(tokens)).abs().max() > 0.05


@pytest.mark.slow
async def test_yarn_keeps_gradients_and_rule_1(checkpoint, device, tmp_path):
    folder = with_rope(checkpoint("qwen3"), tmp_path / "model", SHORT_YARN)
    episodes = forest(tokenizer_of(folder).eos_token_id)
    adapter = random_adapter(network_of(folder, device))
    adapter.save(tmp_path, folder)
    _, exact = flat_backward(reference_of(folder, adapter_folder=tmp_path), episodes)
    assert_gradients_agree(tree_backward(scorer_of(folder, device), episodes, adapter)[1], exact)
    await assert_invariant(folder, device, "bfloat16", seeds=(0,), size=Size(prompt=60, reply=7))


@pytest.mark.parametrize(
    ("rope", "context"),
    [(YARN, 131072), (SHORT_YARN, 40960), (YARN | {"factor": None}, 40960), (LINEAR, 40960)],
)
def test_yarn_stretches_the_context(rope, context):
    assert parse(rope).context == context


@pytest.mark.parametrize(
    ("rope", "cause"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, "variant 'dynamic'"),
        (YARN | {"rope_type": "longrope", "short_factor": [1] * 64, "long_factor": [2] * 64}, "'longrope'"),
        ({"rope_type": "linear"}, "factor"),
        (LINEAR | {"factor": 0.0}, "factor is 0"),
        (YARN | {"factor": -4.0}, "factor is -4"),
        (YARN | {"factor": "four"}, "invalid config.json"),
        (YARN | {"beta_slow": -1.0}, "beta_slow is -1"),
        (YARN | {"attention_factor": 0.0}, "RoPE's parameters"),
        (YARN | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_other_variants_and_bad_parameters_are_refused(rope, cause):
    with pytest.raises(ModelError, match=cause):
        parse(rope)
