"""Names what a chart shows."""

from dataclasses import dataclass

__all__ = ["BenchmarkModelKey"]


@dataclass(frozen=True)
class BenchmarkModelKey:
    """One line or bar: a run's name, its label if that differs, and the split to read."""

    name: str
    display_name: str | None = None
    split: str = "val"
