"""Hold what gpu.py measured against its card's thresholds in floors.json.

    python benchmarks/gate.py ours.json

Exits with 0 if every figure is within 5% of its threshold or better and no limit is passed, with 1 on a
regression, a missing figure or a failed workload, with 2 if the file is no result, and with 3 if the machine
is unsuitable: a card without thresholds, a slow one, or a peer on another kind of card.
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
        return UNSUITABLE, [f"no thresholds for {result['card']}; there are some for {', '.join(cards)}"]
    failures = [f"the workload {name} failed" for name in result.get("failed", ())]
    if unsuitable := _unsuitable(result, card["ceilings"]):
        # A slow card excuses a time, but no gap and no failure.
        gaps = {key: bound for key, bound in card["limits"].items() if "_gap" in key and key in result}
        wrong = _misses(result, gaps, operator.le, 1) + failures
        return REGRESSION if wrong else UNSUITABLE, wrong + unsuitable
    misses = [
        *_misses(result, card["at_least"], operator.ge, 1 - TOLERANCE),
        *_misses(result, card["at_most"], operator.le, 1 + TOLERANCE),
        *_misses(result, card["limits"], operator.le, 1),
        *failures,
    ]
    count = len(card["at_least"] | card["at_most"] | card["limits"])
    return (REGRESSION, misses) if misses else (0, [f"{count} figures hold"])


def _unsuitable(result: dict[str, Any], ceilings: dict[str, float]) -> list[str]:
    """Why the times say nothing about the code. A slower card under a peer would flatter every ratio."""
    runs = {"the": result, "the peer's": result.get("peer"), "vLLM's": result.get("vllm")}
    for whose, figures in runs.items():
        if not figures:
            continue
        if figures["card"] != result["card"]:
            return [f"{whose} card is {figures['card']}, not {result['card']}"]
        if slow := _misses(figures, ceilings, operator.ge, 1 - CEILING_TOLERANCE):
            return [f"{whose} card is throttled or shared:", *slow]
    return []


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
        parser.error(
            "this is not a result from a GPU: it needs card, copy_bytes_per_s and product_flop_per_s"
        )
    if not isinstance(measured.get("failed", []), list):
        parser.error('this is not a result of gpu.py: "failed" must be a list')
    for peer in ("peer", "vllm"):
        if measured.get(peer) and not describes_a_card(measured[peer]):
            parser.error(f'"{peer}" is not a result: it lacks the card or its ceilings')
    code, lines = judge(measured, json.loads(FLOORS.read_text()))
    print(*lines, sep="\n")
    sys.exit(code)
