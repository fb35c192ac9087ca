"""Which tokens are drawn, and what their logprobs mean."""

import hashlib
import math
from collections import Counter

import pytest
import torch

from art_hipfire.engine.sampling import noise_key
from art_hipfire.engine.sequence import Sequence
from hipfire_adapters.sampling import InvalidSampleError
from tests.support.checkpoints import random_model
from tests.support.engines import as_sample, engine_of, request, sample, together
from tests.support.networks import (
    random_tokens,
    reference_logprobs,
    reference_of,
    scorer_of,
    token_grammar,
    tokenizer_of,
)
from tests.support.tokenizer import make_tokenizer

END = 900
# After each of these prompts, the first few ids have these logits, and all others very low ones.
STEPS, SHARES, RARE = (500,), (501,), (502,)
LOGITS = {
    STEPS: [2.0, 1.0, 0.0],
    SHARES: [math.log(share) for share in (0.5, 0.25, 0.15, 0.1)],
    RARE: [math.log(0.999), math.log(0.001)],
}


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """A checkpoint whose layers add nothing, so that the last token picks a column of the head.

    Any token that LOGITS does not name is followed by the logits of SHARES.
    """
    model, folder = random_model("llama", rms_norm_eps=1e-30), tmp_path_factory.mktemp("known")
    embedding, head = model.model.embed_tokens.weight.data.zero_(), model.lm_head.weight.data.fill_(-60)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.model.norm.weight.data.fill_(model.config.hidden_size**-0.5)
    embedding[:, list(LOGITS).index(SHARES)] = 1
    for column, ((token,), logits) in enumerate(LOGITS.items()):
        embedding[token] = torch.eye(model.config.hidden_size)[column]
        head[: len(logits), column] = torch.tensor(logits)
    model.save_pretrained(folder)
    make_tokenizer("llama3").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def engine(known, device):
    with engine_of(known, device, slots=64) as engine:
        yield engine


def trainer_logprobs(folder, device, asked, result):
    scorer = scorer_of(folder, device)
    return tuple(scorer.logprobs(scorer.prepare([[as_sample(asked, result)]]), None)[0].tolist())


async def test_temperature_applies_to_both_sides_in_a_mixed_batch(engine, known, device):
    expected = {0.5: -0.1429, 1.0: -0.4076, 0.0: -0.4076, 2.0: -0.6803}
    requests = [request(STEPS, 1, temperature=temperature, top_k=1) for temperature in expected]
    for asked, result in zip(requests, await together(engine, *requests), strict=True):
        assert result.ids == (0,)
        assert result.logprobs[0] == pytest.approx(expected[asked.params.temperature], abs=1e-4)
        assert trainer_logprobs(known, device, asked, result) == result.logprobs


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"top_k": 2}, [0.5, 0.25]),
        ({"top_k": 1 << 20}, [0.5, 0.25, 0.15, 0.1]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15]),
        ({"top_p": 0.0}, [0.5]),
        ({"top_k": 3, "top_p": 0.8}, [0.5, 0.25]),
        ({"min_p": 0.25}, [0.5, 0.25, 0.15]),
        ({"min_p": 0.2, "temperature": 0.5}, [0.25, 0.0625]),
        ({"logit_bias": ((0, -100.0), (3, math.log(4)))}, [0.0, 0.25, 0.15, 0.4]),
    ],
    ids=str,
)
async def test_draws_follow_the_reshaped_distribution_and_logprobs_do_not(engine, params, weights):
    results = await together(engine, *(request(SHARES, 30, seed=seed, **params) for seed in range(50)))
    counts = Counter(token for result in results for token in result.ids)
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    for token, weight in enumerate(weights):
        share = weight / sum(weights)
        assert abs(counts[token] - 1500 * share) <= 4 * math.sqrt(1500 * share * (1 - share))
    table = (torch.tensor(LOGITS[SHARES]) / params.get("temperature", 1)).log_softmax(0)
    assert results[0].logprobs == pytest.approx(table[list(results[0].ids)].tolist(), abs=1e-5)
    if params.keys() - {"temperature"}:
        shares = [math.log(weights[token] / sum(weights)) for token in results[0].ids]
        assert results[0].reshaped_logprobs == pytest.approx(shares, abs=1e-5)


async def test_noise_is_independent_across_seeds_and_positions(engine):
    results = await together(engine, *(request(SHARES, 40, seed=seed) for seed in range(40)))
    drawn = torch.tensor([result.ids for result in results])
    chance = 0.5**2 + 0.25**2 + 0.15**2 + 0.1**2
    neighbours = {
        "next seed": (drawn[1:], drawn[:-1]),
        "next position": (drawn[:, 1:], drawn[:, :-1]),
        "seed + position": (drawn[1:, :-1], drawn[:-1, 1:]),
    }
    for name, (first, second) in neighbours.items():
        assert (first == second).float().mean().item() == pytest.approx(chance, abs=0.05), name


async def test_penalties_count_sampled_tokens_only(engine):
    prompt = (0, 0, 0, *SHARES)
    present = await sample(engine, request(prompt, 6, temperature=0, presence_penalty=2.0))
    assert present.ids == (0, 1, 2, 3, 0, 0)
    frequent = await sample(engine, request(prompt, 6, temperature=0, frequency_penalty=2.0))
    assert frequent.ids == (0, 1, 2, 3, 0, 1)
    assert frequent.logprobs == pytest.approx([LOGITS[SHARES][token] for token in frequent.ids], abs=1e-5)


async def test_a_grammar_renormalises_and_a_forced_token_costs_nothing(engine, known, device):
    grammar = token_grammar([range(1, 2), range(2, 4)])
    asked = request(RARE, grammar=grammar, stop_ids=(END,), top_logprobs=3, temperature=0)
    result = await sample(engine, asked)
    assert (result.ids, result.finish) == ((1, 2, END), "stop")
    assert result.logprobs == (0.0, pytest.approx(math.log(0.6), abs=1e-5), 0.0)
    assert [[token for token, _ in top] for top in result.top] == [[1], [2, 3], [END]]
    assert all(math.isfinite(value) for top in result.top for _, value in top)
    assert trainer_logprobs(known, device, asked, result) == result.logprobs


async def test_a_bias_cannot_lift_a_token_that_the_grammar_bans(engine):
    params = {"grammar": token_grammar([range(2, 4)]), "stop_ids": (END,), "logit_bias": ((0, 100.0),)}
    assert (await sample(engine, request(SHARES, temperature=0, **params))).ids == (2, END)


@pytest.mark.parametrize(("limit", "finish"), [(1, "length"), (3, "length"), (4, "stop")])
async def test_the_limit_cuts_a_forced_stretch(engine, limit, finish):
    grammar = token_grammar([range(token, token + 1) for token in (7, 8, 9)])
    result = await sample(engine, request(SHARES, limit, grammar=grammar, stop_ids=(END, 3)))
    assert (result.ids, result.finish) == ((7, 8, 9, END)[:limit], finish)


async def test_a_stop_token_ends_the_turn_and_is_part_of_it(engine):
    result = await sample(engine, request((3, 2), 200, stop_ids=(2, 3)))
    assert result.finish == "stop"
    assert result.ids[-1] in (2, 3) and not {2, 3} & set(result.ids[:-1])


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (request(()), "empty"),
        (request((1 << 20,)), "token ids"),
        (request((-1,)), "token ids"),
        (request((1,), stop_ids=(1 << 20,)), "token ids"),
        (request((1,), logit_bias=((1 << 20, 1.0),)), "token ids"),
        (request((1,), logit_bias=((1, math.inf),)), "finite"),
        (request((1,), 0), "max_tokens"),
        (request((1,), temperature=-1), "temperature"),
        (request((1,), temperature=math.nan), "temperature"),
        (request((1,), top_p=math.nan), "top_p"),
        (request((1,), min_p=1.5), "min_p"),
        (request((1,), top_k=-1), "top_k"),
        (request((1,), top_logprobs=21), "top_logprobs"),
        (request((1,), grammar="start: (", stop_ids=(END,)), "grammar"),
        (request((1,), grammar='{"grammars": 3}', stop_ids=(END,)), "grammar"),
        (request((1,), grammar="start: A\nA: /abc/ & /.?/", stop_ids=(END,)), "contradict each other"),
        (request((1,), grammar='start: "a"'), "stop token"),
        (request((1,), top_k=2.0), "integers"),
        (request((1,), top_logprobs=2.0), "integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_and_harms_no_other(engine, asked, cause):
    refused, served = await together(engine, asked, request(SHARES), return_exceptions=True)
    assert isinstance(refused, InvalidSampleError) and cause in str(refused)
    assert served.finish == "length"


@pytest.mark.parametrize(
    "params",
    [
        {"seed": -1},
        {"seed": 1 << 70},
        {"temperature": 1e-6},
        {"temperature": 1e6},
        {"temperature": 1e-6, "frequency_penalty": 2.0, "top_p": 0.5},
        {"logit_bias": ((1, 1e300),)},
    ],
    ids=str,
)
async def test_extreme_settings_give_finite_logprobs_or_a_refusal(engine, params):
    (result,) = await together(engine, request(SHARES, **params), return_exceptions=True)
    assert isinstance(result, InvalidSampleError) or all(
        map(math.isfinite, result.logprobs + result.reshaped_logprobs)
    )
    assert (await sample(engine, request(SHARES))).finish == "length"


@pytest.mark.parametrize("name", ["qwen3.5", "qwen2.5"])
async def test_samples_have_the_logprobs_that_transformers_gives(checkpoint, name, device):
    """The checkpoints' generation_config.json asks for a temperature and truncation, which must not apply."""
    folder, prompt = checkpoint(name), random_tokens(40)
    with engine_of(folder, device) as engine:
        greedy, drawn = await together(
            engine, request(prompt, 20, temperature=0), request(prompt, 20, top_logprobs=4)
        )
    model = reference_of(folder).requires_grad_(False)
    best = reference_logprobs(model, folder, prompt + greedy.ids)[39:-1].argmax(-1)
    assert best.tolist() == list(greedy.ids)
    table = reference_logprobs(model, folder, prompt + drawn.ids)[39:-1]
    expected = table[range(20), drawn.ids]
    assert drawn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert [[token for token, _ in top] for top in drawn.top] == table.topk(4).indices.tolist()
    assert ((table > expected[:, None]).sum(-1) >= 20).any()


async def test_ids_without_a_token_are_never_drawn_and_the_trainer_agrees(checkpoint, device):
    folder = checkpoint("qwen3.5")
    tokens = len(tokenizer_of(folder))
    asked = [
        request((1, 2), 100, temperature=5.0, top_logprobs=20),
        request((1, 2), 5, logit_bias=((tokens, 100.0),)),
        request((1, 2), 5, temperature=0, logit_bias=((tokens, 100.0),)),
    ]
    with engine_of(folder, device) as engine:
        results = await together(engine, *asked)
    for one, result in zip(asked, results, strict=True):
        assert max(result.ids) < tokens
        assert trainer_logprobs(folder, device, one, result) == result.logprobs
    assert max(token for top in results[0].top for token, _ in top) < tokens


async def test_a_grammar_over_text_holds_on_a_model_with_more_logits_than_tokens(checkpoint, device):
    folder = checkpoint("qwen3.5")
    tokenizer = tokenizer_of(folder)
    params = {"grammar": 'start: "café " /[a-z🙂]{2,4}/', "stop_ids": (tokenizer.eos_token_id,)}
    with engine_of(folder, device) as engine:
        results = await together(engine, *(request((1, 2), 30, seed=seed, **params) for seed in range(16)))
    for result in results:
        assert result.finish == "stop" and max(result.ids) < len(tokenizer)
        word, letters = tokenizer.decode(result.ids[:-1]).split(" ")
        assert word == "café" and 2 <= len(letters) <= 4


async def test_a_grammar_that_ends_on_a_logit_without_a_token_is_refused(checkpoint, device):
    with engine_of(checkpoint("qwen3.5"), device) as engine:
        spare = len(tokenizer_of(checkpoint("qwen3.5")))
        with pytest.raises(InvalidSampleError, match=f"{spare} is out of range"):
            await sample(engine, request((1,), grammar='start: "a"', stop_ids=(spare,)))
        assert not engine.stats()["dead"]


async def test_a_bias_may_be_an_integer_of_any_size(engine):
    assert (await sample(engine, request(SHARES, 2, logit_bias=((4, 10**30),)))).ids == (4, 4)


@pytest.mark.parametrize("seed", [0, -7, 2**70])
def test_a_noise_key_is_the_hash_of_its_seed_and_position_in_any_order(seed):
    """A resumed run must draw what it would have. Drafts ask ahead, and forced tokens skip positions."""
    sequence = Sequence(request((1, 2, 3), 200, seed=seed), None, 512, print)
    for position in (3, 4, 18, 19, 20, 120, 5, 119, 135, 136, 203):
        digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=8).digest()
        assert noise_key(sequence, position) == int.from_bytes(digest) >> 1
