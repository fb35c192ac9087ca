import json
import subprocess
import sys

import pytest

from benchmarks.gate import FLOORS


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "keys", "kv_heads", "experts", "top"),
    [
        ("qwen3-30b-a3b", (64, 64), (4, 4), 128, 8),
        ("gpt-oss-20b", (16, 64), (8, 8), 32, 4),
        ("gemma-4-26b-a4b", (16, 64), (8, 2), 128, 8),
    ],
)
def test_the_script_runs_on_a_cpu(tmp_path, model, keys, kv_heads, experts, top):
    flags = [model, "--tiny", "--layers", "2", "--json", tmp_path / "figures.json"]
    subprocess.run([sys.executable, FLOORS.with_name("families.py"), *flags], check=True)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["logprob_gap_max"] == 0
    vectors = 64 * 2 * sum(count * heads for count, heads in zip(keys, kv_heads, strict=True))
    assert figures["kv_bytes"] == vectors * 32 * 4
    uniform = experts * (1 - (1 - top / experts) ** 64)
    assert figures["experts_used"] == pytest.approx(uniform, rel=0.1)
