"""Hold what gpu.py measured against the floors that are committed for its card.

    python benchmarks/gate.py ours.json

Exits with 0 if every figure is within 5% of its floor or better and no limit is passed, with 1 on a
regression, a missing figure or a failed workload, with 2 if the file is no result, and with 3 if the machine
is unsuitable: a card without floors, or one that falls short of its own ceilings.
"""

import argparse
import json
import math
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOLERANCE = 0.05
CEILING_TOLERANCE = 0.10  # a card's product rate moves with its temperature
REGRESSION, UNSUITABLE = 1, 3
FLOORS = Path(__file__).with_name("floors.json")


def judge(result: dict[str, Any], cards: dict[str, Any]) -> tuple[int, list[str]]:
    """The exit code, and a line for each finding."""
    if (card := cards.get(result["card"])) is None:
        return UNSUITABLE, [f"no floors for {result['card']}; there are some for {', '.join(cards)}"]
    # A slow card under the peer would flatter every ratio.
    peers = (("the peer's", result.get("peer")), ("vLLM's", result.get("vllm")))
    for whose, figures in (("the", result), *(peer for peer in peers if peer[1])):
        if slow := _misses(figures, card["ceilings"], operator.ge, 1 - CEILING_TOLERANCE):
            return UNSUITABLE, [f"{whose} card is throttled or shared:", *slow]
    misses = [
        *_misses(result, card["at_least"], operator.ge, 1 - TOLERANCE),
        *_misses(result, card["at_most"], operator.le, 1 + TOLERANCE),
        *_misses(result, card["limits"], operator.le, 1),
        *(f"the workload {name} failed" for name in result.get("failed", ())),
    ]
    count = len(card["at_least"] | card["at_most"] | card["limits"])
    return (REGRESSION, misses) if misses else (0, [f"{count} figures hold"])


def _misses(
    result: dict[str, Any], bounds: dict[str, float], holds: Callable[[float, float], bool], factor: float
) -> list[str]:
    misses = []
    for key, bound in bounds.items():
        if not _is_number(result.get(key)):
            misses.append(f"{key} is missing")
        elif not 0 <= result[key] < math.inf:
            misses.append(f"{key} is {result[key]}, which no run can measure")
        elif not holds(result[key], bound * factor):
            misses.append(f"{key} is {result[key]:.4g} against {bound:.4g}")
    return misses


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def describes_a_card(figures: object) -> bool:
    """Whether this has what every benchmark records first: the card's name and its ceilings."""
    return (
        isinstance(figures, dict)
        and isinstance(figures.get("card"), str)
        and all(_is_number(figures.get(key)) for key in ("copy_bytes_per_s", "product_flop_per_s"))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("result", type=Path)
    try:
        measured = json.loads(parser.parse_args().result.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the result: {error}")
    if not describes_a_card(measured):
        parser.error("this is not a result of gpu.py on a GPU")
    for peer in ("peer", "vllm"):
        if measured.get(peer) and not describes_a_card(measured[peer]):
            parser.error(f'"{peer}" is not a result: it lacks the card or its ceilings')
    code, lines = judge(measured, json.loads(FLOORS.read_text()))
    print(*lines, sep="\n")
    sys.exit(code)
