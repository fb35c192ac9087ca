"""Hold what gpu.py measured against the floors that are committed for its card.

    python benchmarks/gate.py ours.json

Exits with 0 if every figure is within 5% of its floor or better, with 1 on a regression, and with 3 if the
machine is unsuitable: a card without floors, or one that falls short of its own ceilings.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

TOLERANCE = 0.05
CEILING_TOLERANCE = 0.10  # a card's product rate moves with its temperature
REGRESSION, UNSUITABLE = 1, 3
FLOORS = Path(__file__).with_name("floors.json")


def judge(result: dict[str, Any], cards: dict[str, Any]) -> tuple[int, list[str]]:
    """The exit code, and a line for each finding."""
    if (card := cards.get(result.get("card"))) is None:
        return UNSUITABLE, [f"no floors for {result.get('card')}; there are some for {', '.join(cards)}"]
    if slow := _misses(result, card["ceilings"], 1 - CEILING_TOLERANCE):
        return UNSUITABLE, ["the card is throttled or shared:", *slow]
    misses = _misses(result, card["at_least"], 1 - TOLERANCE) + _misses(
        result, card["at_most"], 1 + TOLERANCE
    )
    return (
        (REGRESSION, misses) if misses else (0, [f"{len(card['at_least'] | card['at_most'])} figures hold"])
    )


def _misses(result: dict[str, Any], bounds: dict[str, float], factor: float) -> list[str]:
    """A figure that is missing or NaN is a miss."""
    misses = []
    for key, bound in bounds.items():
        value = result.get(key, float("nan"))
        if not (value >= bound * factor if factor < 1 else value <= bound * factor):
            misses.append(f"{key} is {value:.4g} against {bound:.4g}")
    return misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("result", type=Path)
    try:
        measured = json.loads(parser.parse_args().result.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the result: {error}")
    code, lines = judge(measured, json.loads(FLOORS.read_text()))
    print(*lines, sep="\n")
    sys.exit(code)
