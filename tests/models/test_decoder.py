"""Logits against transformers, for every architecture."""

import pytest
import torch

from tests.support.checkpoints import ARCHITECTURES, build_checkpoint
from tests.support.networks import random_tokens, reference_logits, reference_of, scorer_of, tokenizer_of

# Past two attention tiles and four of transformers' DeltaNet chunks, and a multiple of neither.
TOKENS = random_tokens(277)


@torch.no_grad()
def assert_logits_agree(folder, tokens, device, more=(), atol=1e-4):
    """bfloat16 is also judged on `more` sequences: the tail of one alone is a single token's luck."""
    reference, rounded = reference_of(folder), reference_of(folder, "bfloat16")
    exact = reference_logits(reference, tokens)
    ours = scorer_of(folder, device).logits(tokens).cpu()
    torch.testing.assert_close(ours, exact, rtol=0, atol=atol)

    scorer, sequences = scorer_of(folder, device, "bfloat16"), [tokens, *more]
    truth = torch.cat([exact, *(reference_logits(reference, x) for x in more)])
    their_error = (torch.cat([reference_logits(rounded, x) for x in sequences]) - truth).abs()
    our_error = (torch.cat([scorer.logits(x).cpu().float() for x in sequences]) - truth).abs()
    assert our_error.mean() > 10 * (ours - exact).abs().mean(), "bfloat16 was not used"
    assert our_error.mean() <= 1.5 * their_error.mean()
    assert our_error.norm() <= 1.5 * their_error.norm()
    # The tail, but not the maximum: that is one ill-conditioned token's luck, and varies twofold either way.
    ours, theirs = (x.flatten().kthvalue(int(0.999 * x.numel())).values for x in (our_error, their_error))
    if more:  # One short sequence's tail lies in a single token's row, as its maximum does.
        assert ours <= 1.5 * theirs


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_agree_with_transformers(checkpoint, name, device):
    more = [random_tokens(len(TOKENS), seed) for seed in range(1, 8)]
    assert_logits_agree(checkpoint(name), TOKENS, device, more)


def test_pretrained_logits_agree_with_transformers(smollm2, device):
    messages = [{"role": "user", "content": "Name three rivers in Europe, and say which is the longest."}]
    tokens = tokenizer_of(smollm2).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    # These logits reach 41, and transformers' own float32 is up to 8e-5 from its float64.
    assert_logits_agree(smollm2, tokens, device, atol=4e-4)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.01, "tie_word_embeddings": True}),
        ("qwen3.5", {"rms_norm_eps": 0.01, "linear_conv_kernel_dim": 3, "linear_num_value_heads": 2}),
        ("qwen3.5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 6}),
    ],
    ids=["llama-biases", "qwen3-biases", "qwen3.5-short-convolution", "qwen3.5-wide-state"],
)
def test_less_usual_configurations_agree_too(name, fields, device, tmp_path):
    assert_logits_agree(str(build_checkpoint(name, tmp_path, **fields)), TOKENS[:70], device)


@pytest.mark.parametrize("count", [1, 2, 4])
@torch.no_grad()
def test_sequences_shorter_than_the_convolution_agree(checkpoint, count, device):
    folder, tokens = checkpoint("qwen3.5"), TOKENS[:count]
    exact = reference_logits(reference_of(folder), tokens)
    torch.testing.assert_close(scorer_of(folder, device).logits(tokens).cpu(), exact, rtol=0, atol=1e-4)


@torch.no_grad()
def test_far_positions_agree(checkpoint, device):
    folder, tokens = checkpoint("qwen3.5"), random_tokens(2100)
    exact = reference_logits(reference_of(folder), tokens)
    torch.testing.assert_close(scorer_of(folder, device).logits(tokens).cpu(), exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
def test_later_tokens_change_no_bit(checkpoint, name, dtype, device):
    scorer = scorer_of(checkpoint(name), device, dtype)
    whole = scorer.logits(TOKENS)
    for count in (1, 2, 3, 5, 16, 17, 33, 64, 127, 129, 256):
        assert torch.equal(scorer.logits(TOKENS[:count]), whole[:count]), count
