"""The memory plan describes the tensors that the engine really allocates, and what it borrows."""

import asyncio
from dataclasses import replace

import pytest
import torch

from art_hipfire.engine import EngineSettings, core, worker
from art_hipfire.engine.memory import plan_memory
from art_hipfire.engine.past import DevicePools
from art_hipfire.engine.runner import ModelRunner
from art_hipfire.models.decoder import Network
from tests.support.engines import cold, engine_of, request, sample, together
from tests.support.networks import network_of, random_tokens


def test_the_plan_counts_the_pools_bytes(checkpoint):
    plain, small = (network_of(checkpoint("qwen3.5"), "cpu", x) for x in ("bfloat16", "bfloat16 kv=q8"))
    settings = EngineSettings(slots=1, context=8)
    sizes = plan_memory(small, settings)
    assert sizes.token_bytes == sum(part[0].nbytes for pool in DevicePools(small, sizes).kv for part in pool)
    assert sizes.token_bytes / plan_memory(plain, settings).token_bytes == 34 / 64


@pytest.fixture
def lender(checkpoint, device, monkeypatch):
    """A hybrid model's engine with 2 slots of its own, and 6 on borrowed states."""

    def plan(network, settings):
        own = plan_memory(network, settings)
        return replace(own, slots=6, own_slots=2, states=3, borrowed_states=4, snapshots=7)

    monkeypatch.setattr(core, "plan_memory", plan)
    with engine_of(checkpoint("qwen3.5"), device, spill_gib=0.01, overlap=True) as engine:
        yield engine


def state_slots(engine):
    pools = engine._core._runner.pools
    (count,) = {len(pool) - 1 for pool in pools.states + pools.conv_states}
    return count


CROWD = [request(random_tokens(20 + seed, seed), 12, seed=seed) for seed in range(7)]


async def test_a_crowd_borrows_states_and_a_job_gets_them_back(lender):
    alone = [await cold(lender, asked) for asked in CROWD]
    assert not lender.stats()["borrowings"]
    seen = []

    async def interrupt():
        async for _ in lender.sample(CROWD[0]):
            if not seen:
                seen.append(state_slots(lender))
                seen.append(await lender.run(lambda: (state_slots(lender), lender.stats()["running"])))

    assert await together(lender, *CROWD) == alone
    assert await lender.run(lambda: state_slots(lender)) == 3
    assert (lender.stats()["borrowings"], lender.stats()["preemptions"]) == (1, 0)

    longer = [replace(asked, params=replace(asked.params, max_tokens=40)) for asked in CROWD]
    _, results = await asyncio.gather(interrupt(), asyncio.gather(*(sample(lender, x) for x in longer)))
    assert [result.logprobs[:12] for result in results] == [result.logprobs for result in alone]
    assert results[5] == await cold(lender, longer[5])
    assert seen[0] == 7 and seen[1][0] == 3 and seen[1][1] <= 2
    assert lender.stats()["borrowings"] == 2, "it does not borrow again in the same busy spell"
    assert lender.stats()["preemptions"]


@pytest.mark.parametrize(("room", "slots"), [(3, 2), (5, 4), (6, 5)])
async def test_a_crowd_borrows_what_memory_is_left(lender, room, slots, monkeypatch):
    alone = [await cold(lender, asked) for asked in CROWD]
    resize, run, seen = DevicePools.resize_states, ModelRunner.run, []

    def fail_to_grow(pools, count):
        resize(pools, count)
        if count > room:
            raise torch.OutOfMemoryError

    def noting(runner, chunks, drafts):
        seen.append((state_slots(lender), lender.stats()["running"]))
        return run(runner, chunks, drafts)

    monkeypatch.setattr(DevicePools, "resize_states", fail_to_grow)
    monkeypatch.setattr(ModelRunner, "run", noting)
    assert await together(lender, *CROWD) == alone
    assert max(seen) == (room, slots) and lender.stats()["borrowings"] == (room > 3)


@pytest.mark.parametrize(("room", "borrowings"), [(3, 4), (5, 3), (6, 2)])
async def test_a_step_that_the_loan_leaves_no_room_gets_a_smaller_one(lender, room, borrowings, monkeypatch):
    alone = [await cold(lender, asked) for asked in CROWD]
    run = ModelRunner.run

    def fail_while_borrowing(runner, chunks, drafts):
        if state_slots(lender) > room and max(chunk.end for chunk in chunks) > 28:
            raise torch.OutOfMemoryError
        return run(runner, chunks, drafts)

    monkeypatch.setattr(ModelRunner, "run", fail_while_borrowing)
    assert await together(lender, *CROWD) == alone
    stats = lender.stats()
    assert (stats["borrowings"], stats["borrowed_states"], stats["failed"]) == (borrowings, room - 3, 0)
    assert state_slots(lender) == room


async def test_pools_that_have_no_room_to_shrink_do_so_later(lender, monkeypatch):
    expected = await together(lender, *CROWD)

    def fail(pools, count):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(DevicePools, "resize_states", fail)
        assert await lender.run(lambda: state_slots(lender)) == 7
        assert [x.logprobs for x in await together(lender, *CROWD)] == [x.logprobs for x in expected]
    assert await lender.run(lambda: state_slots(lender)) == 3


async def test_a_loan_outlasts_a_pause_and_not_a_long_rest(lender, monkeypatch):
    await together(lender, *CROWD)
    await asyncio.sleep(0.1)
    assert state_slots(lender) == 7
    monkeypatch.setattr(worker, "_IDLE_LOAN_SECONDS", 0.01)
    await sample(lender, CROWD[0])
    async with asyncio.timeout(5):
        while len(lender._core._runner.pools.states[-1]) > 4:
            await asyncio.sleep(0.01)
    assert (lender.stats()["borrowings"], state_slots(lender)) == (1, 3)


async def test_a_loan_that_cannot_fit_is_not_tried(lender, device, monkeypatch):
    if device == "cpu":
        pytest.skip("only a GPU's free memory is known")
    monkeypatch.setattr(Network, "free_bytes", lambda _: 0)
    assert await together(lender, *CROWD[:4]) == [await cold(lender, asked) for asked in CROWD[:4]]
    assert (lender.stats()["borrowings"], state_slots(lender)) == (0, 3)
