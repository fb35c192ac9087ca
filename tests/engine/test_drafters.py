"""The engine's own drafters: what they draft, and that they too change no bit."""

import gc
import time
import weakref
from dataclasses import replace

import pytest
import torch

from art_hipfire.engine.speculation.draft_tokens import DraftTokens
from art_hipfire.engine.speculation.mtp import MtpDrafter
from art_hipfire.engine.speculation.ngram import NgramDrafter
from tests.engine.test_speculation import abandon, assert_same_bits
from tests.models.test_mtp import DENSE, MOE, WholeSequence
from tests.support.engines import engine_of, request, sample, together
from tests.support.networks import network_of, random_adapter, random_tokens, reference_of

HOT = 8.0  # At this temperature the noise decides most draws, so even a random head is often right.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        (DENSE, "bfloat16 speculate=mtp", {}),
        (MOE, "bfloat16 speculate=mtp kv=q8", {}),
        ("qwen3.5", "bfloat16", {}),
    ],
    ids=["mtp", "mtp-moe-q8", "ngram"],
)
async def test_they_change_no_bit(checkpoint, name, dtype, settings, device):
    assert await assert_same_bits(checkpoint(name), device, dtype, (0, 1), {}, **settings) > 0


@pytest.mark.parametrize("overlap", [False, True])
async def test_the_head_drafts_from_the_whole_sequence(checkpoint, overlap, device, monkeypatch):
    """Through cut prefills and rejections, each pass has the logits of one call on the whole sequence."""
    folder, dtype = checkpoint(DENSE), "float32 speculate=mtp"
    head = network_of(folder, device, dtype).mtp
    draft, read, logits = MtpDrafter.draft, DraftTokens.read, head.logits
    passes, drafted_from, steps = [], {}, []

    def noting_passes(self, slots, depth, sampled):
        tokens = draft(self, slots, depth, sampled)
        drafted_from.update(
            {x.sequence: [own[row] for own in passes[-depth:]] for row, x in enumerate(slots)}
        )
        return tokens

    def noting_drafts(self, chunks):
        found = read(self, chunks)
        for sequence, drafts in found.items():
            steps.append((sequence.tokens.tolist(), drafts, drafted_from[sequence][: len(drafts)]))
        return found

    def noting_logits(hidden):
        result = logits(hidden)
        passes.append(result.clone())
        return result

    monkeypatch.setattr(MtpDrafter, "draft", noting_passes)
    monkeypatch.setattr(DraftTokens, "read", noting_drafts)
    monkeypatch.setattr(head, "logits", noting_logits)
    requests = [request(random_tokens(n, n), 20, seed=n, temperature=t) for n, t in ((27, HOT), (1, 0.7))]
    settings = {"speculate": "mtp", "draft_depth": 3, "chunk": 13, "graphs": False, "overlap": overlap}
    with engine_of(folder, device, dtype, **settings) as engine:
        await together(engine, *requests)
        counts = engine.stats()
    assert 0 < counts["accepted_drafts"] < counts["drafted_tokens"]

    assert sum(len(own) for *_, own in steps) == counts["drafted_tokens"]
    decoder = reference_of(folder).model
    for tokens, drafts, own in steps:
        with torch.no_grad():
            hidden = decoder(torch.tensor([tokens[:-1]])).last_hidden_state[0].to(device)
            for depth, got in enumerate(own):
                inputs = torch.tensor(tokens[1:] + drafts[:depth], device=device)
                last = head(inputs, hidden, torch.arange(len(inputs), device=device), WholeSequence())[-1:]
                torch.testing.assert_close(got, logits(last)[0], atol=2e-3, rtol=0)
                hidden = torch.cat([hidden, last])


async def test_the_head_races_with_the_noise_of_the_draw(checkpoint, device):
    """With noise of its own, a draft would be right once in a thousand."""
    settings = {"speculate": "auto", "draft_depth": 2}
    with engine_of(checkpoint(DENSE), device, "float32 speculate=mtp", **settings) as engine:
        await sample(engine, request(random_tokens(9), 40, seed=1, temperature=100 * HOT))
        counts = engine.stats()
    assert counts["accepted_drafts"] > 0.5 * counts["drafted_tokens"] > 0


async def test_passes_that_run_out_of_memory_fail_no_request(checkpoint, device, monkeypatch):
    folder, dtype, asked = checkpoint(DENSE), "float32 speculate=mtp", request(random_tokens(9), 12, seed=1)
    failures = []

    def fail(*_, **__):
        failures.append(1)
        raise torch.OutOfMemoryError("no room for the head's logits")

    with engine_of(folder, device, dtype, speculate="mtp", draft_depth=2) as engine:
        expected = await sample(engine, asked)
        monkeypatch.setattr(MtpDrafter, "draft", fail)
        assert (await sample(engine, asked)).ids == expected.ids
    assert failures == [1]


async def test_ngram_drafts_from_an_earlier_rollout_of_the_same_tenant_only(checkpoint, device):
    asked = request(random_tokens(9), 40, seed=1, temperature=HOT, tenant="a")
    with engine_of(checkpoint("llama"), device, speculate="ngram", draft_depth=4) as engine:
        first = await sample(engine, asked)
        assert await sample(engine, replace(asked, tenant="b")) == first
        assert engine.stats()["accepted_drafts"] == 0
        assert await sample(engine, asked) == first
        assert engine.stats()["accepted_drafts"] >= 28


@pytest.mark.parametrize("drafter", ["ngram", "mtp"])
async def test_a_drafter_keeps_no_adapter_alive(checkpoint, drafter):
    folder, dtype = checkpoint(DENSE), "float32 speculate=mtp"
    adapter = random_adapter(network_of(folder, "cpu", dtype))
    asked, alive = request([5, 6] * 4, 12, seed=1), weakref.ref(adapter)
    with engine_of(folder, "cpu", dtype, speculate=drafter, draft_depth=3) as engine:
        await sample(engine, asked, adapter)
        await abandon(engine, asked, adapter, 4)
        await sample(engine, request([7], 2))
        assert engine.stats()["drafted_tokens"]
        del adapter
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("drafter", ["ngram", "mtp"])
async def test_closing_frees_the_pools_without_a_collection(checkpoint, drafter):
    gc.disable()
    try:
        settings = {"speculate": drafter, "draft_depth": 3}
        with engine_of(checkpoint(DENSE), "cpu", "float32 speculate=mtp", **settings) as engine:
            await sample(engine, request([5, 6] * 4, 6, seed=1))
            held = [weakref.ref(x) for x in (engine._core._runner.pools, engine._core._speculator.drafter)]
        assert [alive() for alive in held] == [None, None]
    finally:
        gc.enable()


async def test_one_slow_offer_does_not_stop_drafting(checkpoint, monkeypatch):
    """Fruitless offers are spaced by 50 times what they cost."""
    offer, offers = NgramDrafter.offer, []

    def slow_at_first(self, sequences, depth):
        offers.append(depth)
        time.sleep(0.5 * (len(offers) == 1))
        return offer(self, sequences, 0)

    monkeypatch.setattr(NgramDrafter, "offer", slow_at_first)
    with engine_of(checkpoint("llama"), "cpu", speculate="ngram") as engine:
        await sample(engine, request(random_tokens(9), 30))
    assert len(offers) > 1


async def test_mtp_without_a_head_is_refused(checkpoint):
    with pytest.raises(ValueError, match="MTP head"), engine_of(checkpoint("llama"), "cpu", speculate="mtp"):
        pass
