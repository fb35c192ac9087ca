"""Work in flight starts no full garbage collection, and the program keeps its own settings."""

import asyncio
import gc

import pytest

from art_hipfire.common.garbage import fewer_collections
from tests.support.serving import Served


@pytest.fixture(autouse=True)
def default_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(700, 10, 10)
    yield
    gc.set_threshold(*before)


async def test_requests_in_flight_do_not_reach_the_oldest_generation():
    served = Served(*["Hi"] * 65)

    def ask(number):
        messages = [{"role": "user", "content": str(number)}]
        return served.client.chat.completions.create(model="m", messages=messages)

    await ask(0)
    gc.collect(1)
    before = gc.get_stats()[1]["collections"]
    await asyncio.gather(*map(ask, range(1, 65)))
    assert gc.get_stats()[1]["collections"] == before
    assert gc.get_threshold() == (700, 10, 10)


def test_the_threshold_returns_with_the_last_block_in_any_order():
    first, second = fewer_collections(), fewer_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold() == (50_000, 10, 10)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == (700, 10, 10)


@pytest.mark.parametrize("own", [0, 1_000_000])
def test_a_programs_own_threshold_stays(own):
    gc.set_threshold(own)
    with fewer_collections():
        assert gc.get_threshold()[0] == own
        gc.set_threshold(900)
    assert gc.get_threshold()[0] == 900
