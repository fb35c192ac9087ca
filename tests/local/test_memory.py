"""A short form of benchmarks/long_run.py, which counts objects since so few steps show nothing in bytes."""

import gc
from collections import Counter

import pytest

from tests.support import errand


@pytest.mark.slow
async def test_steps_leave_nothing_behind(checkpoint, tmp_path):
    counts = {}

    async def count(model, result):
        if result.step in (9, 15):  # by then, as many old adapters are kept as ever will be
            gc.collect()
            kinds = (type(thing) for thing in gc.get_objects())
            ours = ("art_hipfire", "hipfire_", "torch")
            counts[result.step] = Counter(
                kind.__name__ for kind in kinds if str(kind.__module__).startswith(ours)
            )

    await errand.train(checkpoint(), tmp_path, 15, after_step=count)
    assert counts[9]["Lora"] > 0 < counts[9]["Observation"]
    # The cache's nodes vary with what was sampled; a leak would add one object for each step or rollout.
    grown = {name for name, more in (counts[15] - counts[9]).items() if more >= 6}
    # Parts of two bounded memos: the template's, and the CPU's verdict on each tile height and weight shape.
    # `StepFiles` holds the names of one step's files, so that `log` need not read them.
    # A `_Source` is a finished sequence in the n-gram index, which is bounded too.
    assert grown <= {"Message", "RenderedGap", "Size", "StepFiles", "_Source"}
