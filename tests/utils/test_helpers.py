import asyncio

import pytest

from art_hipfire.utils import iterate_dataset, limit_concurrency, retry


def test_each_epoch_has_every_item_once_in_its_own_order():
    batches = list(iterate_dataset(range(7), 3, 2))
    assert [(b.step, b.epoch, b.epoch_step, len(b.items)) for b in batches[2:4]] == [
        (2, 0, 2, 1),
        (3, 1, 0, 3),
    ]
    first, second = ([item for b in batches if b.epoch == epoch for item in b.items] for epoch in (0, 1))
    assert first != second and sorted(first) == sorted(second) == list(range(7))


@pytest.mark.parametrize("step", range(8))
def test_resuming_at_any_step_gives_the_rest(step):
    assert list(iterate_dataset(range(7), 3, 2, step)) == list(iterate_dataset(range(7), 3, 2))[step:]


async def test_retry_backs_off_and_gives_up(monkeypatch):
    pauses, calls = [], []

    async def sleep(seconds):
        pauses.append(seconds)

    @retry(exceptions=(OSError,))
    async def flaky(error, failures):
        calls.append(error)
        if len(calls) <= failures:
            raise error
        return "done"

    monkeypatch.setattr(asyncio, "sleep", sleep)
    assert (await flaky(OSError(), 2), pauses) == ("done", [0.25, 0.5])
    for error, attempts in ((OSError(), 3), (KeyError(), 1)):
        calls.clear()
        with pytest.raises(type(error)):
            await flaky(error, 9)
        assert len(calls) == attempts


def test_retry_takes_plain_functions():
    outcomes, seen = [0, 0, 2], []
    halve = retry(delay=0, on_retry=lambda error, number: seen.append(number))(lambda: 1 / outcomes.pop(0))
    assert (halve(), seen) == (0.5, [1, 2])


def test_limit_concurrency_by_key_and_across_event_loops():
    running, peaks = [], []

    @limit_concurrency(2, derive_key=lambda key: key)
    async def work(key):
        running.append(key)
        await asyncio.sleep(0.001)
        peaks.append((running.count(key), len(running)))
        running.remove(key)

    async def main():
        await asyncio.gather(*(work(key) for key in "ab" * 5))

    asyncio.run(main())
    asyncio.run(main())
    assert max(peaks) == (2, 4)
