"""`art-hipfire gate` on a DeltaNet model through the real engine, and that each of its checks can fail."""

import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.cli.gate.command import repeats, verdicts
from art_hipfire.cli.gate.trial import GateReply, Trial, run_trial


@pytest.mark.slow
def test_the_gate_passes(taught, device):
    result = CliRunner().invoke(app, ["gate", taught, "--device", device])
    assert result.exit_code == 0, result.output
    assert result.output.count("pass  ") == 10
    work = re.findall(r"\((\d+) computed, (\d+) new", result.output)
    # A GPU has already run the token that ended the last turn, unless drafts kept its steps from overlapping.
    saved = [int(new) - int(computed) for computed, new in work]
    assert len(saved) == 2 and set(saved) <= {0, int(device == "cuda")}
    assert "31 schemas" in result.output and "2 of 2 calls after 4," in result.output


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gate_passes_with_q8_kv(taught, device):
    result = CliRunner().invoke(app, ["gate", taught, "--device", device, "--kv", "q8"])
    assert result.exit_code == 0 and result.output.count("pass  ") == 10, result.output
    assert "Q8 KV" in result.output


@pytest.mark.slow
def test_an_engine_without_snapshots_fails_on_the_work_ratio(taught):
    failed = [text for ok, text in verdicts(run_trial(taught, 256, device="cpu", snapshots=0)) if not ok]
    assert len(failed) == 2 and all("work ratio" in text for text in failed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["--max-tokens", "2"], "try a higher --max-tokens"), (["--dtype", "int3"], "unsupported dtype")],
)
def test_a_gate_that_cannot_finish_says_why(taught, arguments, said):
    result = CliRunner().invoke(app, ["gate", taught, *arguments])
    assert result.exit_code == 1 and said in result.output


CALL = ("call_hf_1", "stock", "{}")
ONE = GateReply((CALL,), "tool_calls", "new", (1,) * 1000, (2,) * 10, 0)
TWO = replace(ONE, calls=(CALL, CALL))
WARM = GateReply((), "stop", "appended", ONE.prompt_ids + ONE.ids + (3,) * 99, (4,), 1007)  # 102 for 100
GOOD = Trial((ONE, TWO), (WARM, WARM), 204, 2, ("aborted",) * 2, ("stale_tool_call",) * 2, (ONE, TWO))


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"asked": (ONE, ONE)}, "1 of 2 calls"),
        ({"answered": ()}, "needs a call"),
        ({"answered": (WARM, replace(WARM, cached_tokens=1006))}, "work ratio 1.030"),
        ({"answered": (replace(WARM, history="rebuilt"), WARM)}, "rebuilt"),
        ({"answered": (WARM, replace(WARM, finish_reason="length"))}, "length"),
        ({"computed": 1000}, "the engine ran 1000"),
        ({"running": 1}, "1 slots busy"),
        ({"aborted": ("aborted", "length")}, "aborted, length"),
        ({"resent": ("stale_tool_call", None)}, "sent again"),
        ({"afterwards": (ONE, replace(TWO, ids=(9,)))}, "other tokens"),
        ({"leak": "a page is lost"}, "a page is lost"),
    ],
)
def test_each_fault_fails_its_own_check(fault, said):
    assert all(ok for ok, _ in verdicts(GOOD))
    (failed,) = [text for ok, text in verdicts(replace(GOOD, **fault)) if not ok]
    assert said in failed


def test_a_repeat_may_differ_in_nothing_but_the_cache():
    assert repeats(GOOD, replace(GOOD, asked=(replace(ONE, cached_tokens=5), TWO)))[0]
    assert not repeats(GOOD, replace(GOOD, asked=(replace(ONE, calls=(("call_hf_2", *CALL[1:]),)), TWO)))[0]
