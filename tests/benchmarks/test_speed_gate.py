import json

import pytest

from benchmarks.gate import FLOORS, REGRESSION, UNSUITABLE, judge

CARDS = json.loads(FLOORS.read_text())


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize(
    ("key", "factor", "code"),
    [
        ("decode_1_share", 0.96, 0),
        ("decode_1_share", 0.94, REGRESSION),
        ("decode_1_share", float("nan"), REGRESSION),
        ("train_peak_gib", 1.04, 0),
        ("train_peak_gib", 1.06, REGRESSION),
        ("copy_bytes_per_s", 0.8, UNSUITABLE),
    ],
)
def test_one_figure_decides(name, key, factor, code):
    result = {"card": name} | {k: v for bounds in CARDS[name].values() for k, v in bounds.items()}
    result[key] *= factor
    verdict, lines = judge(result, CARDS)
    assert verdict == code and (key in lines[-1]) == bool(code)


@pytest.mark.parametrize("name", CARDS)
def test_any_gap_a_missing_figure_or_another_card_does_not_pass(name):
    result = {"card": name} | {k: v for bounds in CARDS[name].values() for k, v in bounds.items()}
    assert judge(result | {"logprob_gap_max": 1e-9}, CARDS)[0] == REGRESSION
    assert judge(result | {"card": "another"}, CARDS)[0] == UNSUITABLE
    del result["step_ratio"]
    assert judge(result, CARDS)[0] == REGRESSION
