import pytest

from benchmarks.soak import soak


@pytest.mark.slow
async def test_a_short_soak_ends_clean(tmp_path):
    found = await soak(requests=300, clients=32, update_every=100, path=str(tmp_path))
    assert found["faults"] == []
    assert len(found["acts"]) == 10 and found["updates"] and found["repeats_compared"]
    assert found["engine"]["aborted"] and found["statuses"]["499"]
