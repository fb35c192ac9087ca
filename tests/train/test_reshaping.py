"""Samples drawn with truncation, penalties or a bias train on the distribution that they were drawn from."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from art_hipfire.models import reshaping
from art_hipfire.models.reshaping import Reshaping, Truncation
from art_hipfire.train import head
from art_hipfire.train.samples import TurnTokens, chain
from tests.support.engines import as_sample, engine_of, request, together
from tests.support.networks import (
    DTYPES,
    network_of,
    random_adapter,
    random_tokens,
    reference_logits,
    reference_of,
    scorer_of,
    token_grammar,
    without_unused,
)

END = 900
RANGES = (range(10, 60), range(7, 8), range(10, 14), range(10, 14))
GRAMMAR = {"grammar": token_grammar(RANGES), "stop_ids": (END,)}
FAVOURED = ((11, 9.0), (12, 8.0), (13, -3.0))  # so that tokens repeat, and the penalties matter
SETTINGS = [
    {},
    {"top_k": 3},
    {"top_k": 300, "temperature": 1.4},
    {"top_p": 0.6},
    {"min_p": 0.5, "temperature": 0.5},
    {"top_k": 20, "top_p": 0.8, "temperature": 0.7, "presence_penalty": 1.5, "logit_bias": FAVOURED},
    {"frequency_penalty": 0.7, "logit_bias": FAVOURED},
    {"top_p": 0.9, "min_p": 0.1, "presence_penalty": -1.0, "temperature": 1.3, **GRAMMAR},
    {"top_k": 20, "repetition_penalty": 3.0, **GRAMMAR},
    {"repetition_penalty": 1.7, "frequency_penalty": 0.2, "temperature": 0.8, "logit_bias": FAVOURED},
    {
        "repetition_penalty": 0.2,
        "top_k": 30,
        "min_tokens": 3,
        "stop_ids": (END,),
        "logit_bias": ((END, 30.0),),
    },
]
TRUNCATIONS = [
    Truncation(),
    Truncation(top_k=1),
    Truncation(top_k=20, top_p=0.8),
    Truncation(top_k=700),
    Truncation(top_k=1 << 20),
    Truncation(top_p=0.95),
    Truncation(min_p=0.05),
    Truncation(top_k=50, top_p=0.9, min_p=0.3),
]


def warped(logits, top_k, top_p, min_p):
    """One row after transformers' own truncation."""
    warpers = [TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    for warper in warpers:
        logits = warper(None, logits[None])[0]
    return logits


def test_truncation_keeps_what_transformers_keeps_in_any_batch(device, monkeypatch):
    logits = 3 * torch.randn(len(TRUNCATIONS), 9001, generator=torch.Generator().manual_seed(0))
    table = logits.to(device, copy=True)
    counts = reshaping.truncate(table, TRUNCATIONS)
    expected = torch.stack([warped(row.double(), *own) for row, own in zip(logits, TRUNCATIONS, strict=True)])
    assert torch.equal(table.cpu(), expected.float())
    assert counts.tolist() == [0, *expected.isfinite().sum(1).tolist()[1:]]

    monkeypatch.setattr(reshaping, "_SORTED_AT_ONCE", 1)
    one_by_one = logits.to(device, copy=True)
    assert torch.equal(reshaping.truncate(one_by_one, TRUNCATIONS), counts)
    assert torch.equal(one_by_one, table)


def test_of_equal_scores_the_lower_ids_stay(device):
    table = torch.tensor([[0.0, 1, 0, 1, 0, -math.inf]] * 4, device=device)
    limits = [Truncation(top_k=1), Truncation(top_k=4), Truncation(top_p=0.7), Truncation(top_k=6)]
    assert reshaping.truncate(table, limits).tolist() == [1, 4, 3, 5]
    kept = [row.isfinite().nonzero().flatten().tolist() for row in table]
    assert kept == [[1], [0, 1, 2, 3], [0, 1, 3], [0, 1, 2, 3, 4]]


async def rollouts(folder, device, dtype, adapter):
    """Two-turn trajectories from one prompt, as (request, result) pairs. Each of the settings comes twice."""
    with engine_of(folder, device, dtype) as engine:
        first = [request(random_tokens(20), 5, seed=seed, **own) for seed, own in enumerate(SETTINGS * 2)]
        replies = await together(engine, *((asked, adapter) for asked in first))
        second = [
            request(asked.prompt + reply.ids + (3, 4), 5, **own)
            for asked, reply, own in zip(first, replies, SETTINGS[::-1] * 2, strict=True)
        ]
        last_replies = await together(engine, *((asked, adapter) for asked in second))
    return list(zip(zip(first, replies, strict=True), zip(second, last_replies, strict=True), strict=True))


def turns_of(trajectory):
    return [as_sample(*pair) for pair in trajectory]


def loss(index, *scores):
    """Different for each token and for each of its three scores."""
    scores = torch.stack(scores)
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(index))
    return (weights * scores).sum() + scores[0].exp().sum()


@pytest.mark.parametrize("dtype", DTYPES)
async def test_the_gap_is_zero(checkpoint, device, dtype, monkeypatch):
    folder = checkpoint("qwen3.5")
    adapter = random_adapter(network_of(folder, device, dtype))
    trajectories = await rollouts(folder, device, dtype, adapter)
    assert trajectories[-1][0][1].ids[3:] == (END,)  # It comes as soon as min_tokens lets it.
    trajectories.append(trajectories[5])
    monkeypatch.setitem(head._CHUNK_LOGITS, device, 1)
    scorer = scorer_of(folder, device, dtype)
    batch = scorer.prepare([chain(turns_of(trajectory)) for trajectory in trajectories])
    assert batch.packed_tokens < batch.flat_tokens / 2

    gradients, scores, _ = scorer.gradients(batch, adapter, loss)
    for trajectory, own, plain in zip(trajectories, scores, scorer.logprobs(batch, adapter), strict=True):
        results = [result for _, result in trajectory]
        assert own.logprobs.tolist() == [x for one in results for x in one.reshaped_logprobs or one.logprobs]
        assert own.untruncated_logprobs.tolist() == [x for one in results for x in one.logprobs]
        assert torch.equal(plain, own.untruncated_logprobs)
    torch.testing.assert_close(scorer.gradients(batch, adapter, loss)[0], gradients, rtol=0, atol=0)


def flat_scores(model, folder, asked, turn, on_policy, seen):
    """A turn's scores, one token at a time."""
    params = asked.params
    table = without_unused(reference_logits(model, turn.prompt + turn.ids), folder)[len(turn.prompt) - 1 :]
    scores = []
    for offset, token in enumerate(turn.ids):
        logits = table[offset]
        if params.grammar:
            allowed = torch.tensor([*RANGES, [END]][offset])
            logits = logits.masked_fill(~torch.isin(torch.arange(len(logits)), allowed), -torch.inf)
        untruncated = (logits / params.temperature).log_softmax(0)
        entropy = -(untruncated.exp() * untruncated.nan_to_num(neginf=0)).sum()

        counts = torch.tensor(turn.ids[:offset], dtype=torch.int64).bincount(minlength=len(logits))
        shifts = -params.presence_penalty * (counts > 0) - params.frequency_penalty * counts
        biases = torch.zeros_like(logits)
        for biased, bias in params.logit_bias:
            biases[biased] += bias
        if offset < params.min_tokens:
            biases[END] = -torch.inf
        repetition = RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        context = torch.tensor(turn.prompt + turn.ids[:offset]).unique()  # A repeat would double a gradient.
        penalized = repetition(context[None], (logits + biases)[None])[0]
        shifted = (penalized + shifts) / params.temperature
        kept = warped(shifted.detach(), params.top_k, params.top_p, params.min_p).isfinite()
        seen["outside"] += not kept[token]
        if not on_policy and turn.kept_counts and turn.kept_counts[offset]:
            others = [other for other in shifted.argsort(descending=True).tolist() if other != token]
            kept = torch.zeros_like(kept)
            kept[others[: turn.kept_counts[offset] - 1]] = True
        kept[token] = True
        drawn = shifted.masked_fill(~kept, -torch.inf).log_softmax(0)[token]
        if not turn.kept_counts:
            drawn = drawn + (untruncated[token] - drawn).detach()
        scores.append(torch.stack([drawn, entropy, untruncated[token]]))
    return torch.stack(scores, 1)


@pytest.mark.parametrize("case", ["on policy", "off policy", "another sampler"])
async def test_loss_and_gradient_agree_with_flat_autograd(checkpoint, device, case, tmp_path):
    folder = checkpoint("llama")
    network = network_of(folder, device)
    adapter = random_adapter(network)
    sampler = adapter if case == "on policy" else random_adapter(network, seed=2)
    trajectories = (await rollouts(folder, device, "float32", sampler))[: len(SETTINGS)]
    episodes = [turns_of(trajectory) for trajectory in trajectories]
    if case == "another sampler":
        episodes = [[replace(turn, kept_counts=()) for turn in turns] for turns in episodes]

    adapter.save(tmp_path, folder)
    model = reference_of(folder, adapter_folder=tmp_path)
    seen = Counter()
    expected = []
    for trajectory, turns in zip(trajectories, episodes, strict=True):
        pairs = zip(trajectory, turns, strict=True)
        own = [
            flat_scores(model, folder, asked, turn, sampler is adapter, seen) for (asked, _), turn in pairs
        ]
        expected.append(torch.cat(own, 1))
    expected_loss = sum(loss(index, *scores) for index, scores in enumerate(expected))
    expected_loss.backward()
    assert bool(seen["outside"]) == (case != "on policy")

    scorer = scorer_of(folder, device)
    gradients, scores, total = scorer.gradients(scorer.prepare(episodes), adapter, loss)
    torch.testing.assert_close([torch.stack(own) for own in scores], expected, rtol=0, atol=1e-4)
    assert total == pytest.approx(expected_loss.item(), abs=1e-3)
    exact = {name.replace(".default", ""): x.grad for name, x in model.base_model.model.named_parameters()}
    for name, gradient in gradients.items():
        assert (gradient.cpu() - exact[name]).norm() < 1e-3 * exact[name].norm(), name


def test_bias_and_penalties_add_up_and_follow_the_temperature(device):
    table = torch.zeros(3, 4, device=device)
    both = Reshaping(Truncation(), 1.0, 0.25, ((3, 5.0), (1, 2.0)), temperature=0.5)
    outputs = [np.array(ids, np.int32) for ids in ([1, 2, 1], [1, 2, 1], [])]
    reshaping.penalize(table, [both, Reshaping(), both], outputs)
    assert table.tolist() == [[0, 1, -2.5, 10], [0, 0, 0, 0], [0, 4, 0, 10]]


def test_a_bias_for_an_id_outside_the_vocabulary_is_refused(checkpoint):
    turn = TurnTokens((1,), (2,), reshaping=Reshaping(logit_bias=((1 << 20, 1.0),)))
    with pytest.raises(ValueError, match="logit_bias has a token id outside"):
        scorer_of(checkpoint("llama"), "cpu").prepare([[turn]])


@pytest.mark.parametrize("top_k", [1, 20])
def test_top_k_of_a_large_vocabulary_is_that_of_a_full_sort(top_k, device):
    """The largest scores are scattered, in one block, in the last short block, or mostly banned."""
    scores = torch.randn(4, 20011, generator=torch.Generator().manual_seed(0)).mul(8).round()
    scores[1, 300:330] += 100
    scores[2, -9:] += 100
    scores[3, 3:] = -torch.inf
    ranks = scores.sort(descending=True, stable=True).indices.argsort()
    wanted = scores.masked_fill(ranks >= top_k, -torch.inf)
    scores = scores.to(device)
    reshaping.truncate(scores, [Truncation(top_k)] * 4)
    assert torch.equal(scores.cpu(), wanted)
