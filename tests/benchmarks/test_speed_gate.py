import json
import subprocess
import sys

import pytest

from benchmarks.gate import FLOORS, REGRESSION, UNSUITABLE, judge

CARDS = json.loads(FLOORS.read_text())
SLOW_CARD = {"card": next(iter(CARDS)), "copy_bytes_per_s": 1e12, "product_flop_per_s": 1e15}


def at_the_floors(name):
    return {"card": name} | {k: v for bounds in CARDS[name].values() for k, v in bounds.items()}


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize(
    ("key", "factor", "code"),
    [
        ("decode_1_share", 0.96, 0),
        ("decode_1_share", 0.94, REGRESSION),
        ("decode_1_share", float("nan"), REGRESSION),
        ("wide_sampling_share", 0.94, REGRESSION),
        ("strict_ratio", 1.06, REGRESSION),
        ("step_4b_24gb_reserved_gib", 1.04, 0),
        ("step_4b_24gb_reserved_gib", 1.06, REGRESSION),
        ("work_ratio", 1.001, REGRESSION),
        ("warm_start_s", 1.001, REGRESSION),
        ("copy_bytes_per_s", 0.8, UNSUITABLE),
    ],
)
def test_one_figure_decides(name, key, factor, code):
    result = at_the_floors(name)
    result[key] *= factor
    verdict, lines = judge(result, CARDS)
    assert verdict == code and (key in lines[-1]) == bool(code)


@pytest.mark.parametrize("name", CARDS)
def test_any_gap_a_missing_figure_or_another_card_does_not_pass(name):
    result = at_the_floors(name)
    for gap in ("logprob_gap_max", "agent_gap", "wide_gap"):
        assert judge(result | {gap: 1e-9}, CARDS)[0] == REGRESSION
    assert judge(result | {"card": "another"}, CARDS)[0] == UNSUITABLE
    del result["agent_sampling_share"]
    assert judge(result, CARDS)[0] == REGRESSION


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        ({}, 0, "figures hold"),
        ({"step_4b_24gb_gap": None}, 1, "step_4b_24gb_gap is missing"),
        ({"agent_gap": False}, 1, "agent_gap is missing"),
        ({"agent_gap": float("nan")}, 1, "agent_gap is nan"),
        ({"agent_gap": -1}, 1, "agent_gap is -1, which no run"),
        ({"small_model_tok_s": float("inf")}, 1, "small_model_tok_s is inf, which no run"),
        ({"failed": ["long"]}, 1, "long failed"),
        ({"card": None}, 2, "not a result"),
        ({"copy_bytes_per_s": "x"}, 2, "not a result"),
        ({"vllm": {"a": 1}}, 2, "not a result"),
        ({"peer": [1]}, 2, "not a result"),
        ({"peer": SLOW_CARD}, 3, "the peer's card"),
        ({"vllm": SLOW_CARD}, 3, "vLLM's card"),
        ({"vllm": SLOW_CARD | {"card": "another"}}, 3, "vLLM's card is another"),
        (SLOW_CARD | {"agent_gap": 0.5}, 1, "agent_gap is 0.5"),
        (SLOW_CARD | {"failed": ["long"]}, 1, "long failed"),
        ({"failed": None}, 2, "must be a list"),
    ],
)
def test_the_command_exits_with_each_code(tmp_path, change, code, said):
    (path := tmp_path / "ours.json").write_text(json.dumps(at_the_floors(next(iter(CARDS))) | change))
    command = [sys.executable, FLOORS.with_name("gate.py"), path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == code and said in done.stdout + done.stderr
