"""Reading rewards and metrics, which a script may set to anything."""

import math
from typing import Any


def finite_number(value: Any) -> float | None:
    """Return the value as a float, or None if it is missing, not a number or not finite."""
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def without_arrays(value: Any) -> Any:
    """Replace NumPy's and torch's numbers and arrays by Python's, also inside lists, tuples and dicts."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return list(map(without_arrays, value)) if isinstance(value, list | tuple) else value
