import pytest

from benchmarks import fuzz


@pytest.mark.parametrize("cases", [15, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", fuzz.TARGETS)
async def test_the_fuzzer_finds_nothing(target, cases, monkeypatch):
    monkeypatch.setattr(fuzz, "SLOW_SECONDS", 60)  # process time counts other tests' threads too
    outcomes, finds = await fuzz.run(target, 0, cases, seconds=600)
    assert not finds and sum(outcomes.values()) == cases and len(outcomes) > 1
