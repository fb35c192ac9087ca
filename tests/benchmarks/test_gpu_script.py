import json
import subprocess
import sys

import pytest

from benchmarks import workloads
from benchmarks.gate import FLOORS


@pytest.mark.parametrize(
    ("workload", "sampled", "longest", "sampling", "update"),
    [(workloads.AGENT, 145_854, 2957, 21.7, 9.6), (workloads.WIDE, 240_638, 2048, 16.2, 10.1)],
)
def test_the_workloads_keep_their_sizes_and_floors(workload, sampled, longest, sampling, update):
    h100 = {"copy_bytes_per_s": 3.02e12, "product_flop_per_s": 801e12}
    assert (workload.sampled_tokens, max(map(sum, workload.all_lengths))) == (sampled, longest)
    assert round(workload.sampling_floor(h100), 1) == sampling
    assert round(workload.update_floor(h100), 1) == update


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--json", "absent/ours.json"], "not a folder"),
        (["--json", "a", "--peer", "absent.json"], "absent.json"),
        (["--json", "a", "--vllm", FLOORS], "floors.json lacks the card"),
    ],
)
def test_a_bad_path_is_refused_before_anything_runs(tmp_path, flags, said):
    command = [sys.executable, FLOORS.with_name("gpu.py"), "--tiny", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and said in done.stderr


@pytest.mark.slow
def test_the_script_runs_on_a_cpu(tmp_path):
    """Its own assertions hold each prompt and reply to the workload's length."""
    flags = ["--tiny", "--repeats", "1", "--steps", "1", "--json", tmp_path / "ours.json"]
    only = ["--only", "agent", "wide", "strict", "pipeline", "decode_64_shared"]
    subprocess.run([sys.executable, FLOORS.with_name("gpu.py"), *flags, *only], check=True)
    result = json.loads((tmp_path / "ours.json").read_text())
    assert result["agent_gap"] == result["wide_gap"] == 0
    assert result["strict_forced_tokens"] > result["agent_forced_tokens"] == 0
    assert result["strict_drawn_ratio"] > result["strict_ratio"] > 0
    assert result["agent_engine/preemptions"] == 0 and "agent_engine/free_pages" not in result
    assert result["pipeline_tok_s"] > 0 and result["decode_64_shared_s"] > 0
