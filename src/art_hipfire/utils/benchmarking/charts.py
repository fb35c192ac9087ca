"""Charts of a metric's means, from the table that `load_trajectories` gives."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from art_hipfire.utils.benchmarking.types import BenchmarkModelKey

__all__ = ["percentage_comparison_bar_chart", "training_progress_chart"]

ChartedModels = Sequence[str | BenchmarkModelKey] | None


def training_progress_chart(
    df: pl.DataFrame,
    metric_name: str,
    models: ChartedModels = None,
    title: str | None = None,
    x_label: str | None = None,
    y_label: str | None = None,
    perfect_score: float | None = None,
    legend_loc: Any = "lower right",
) -> Figure:
    """A line over the steps for each model. One that was logged at a single step is a dashed level."""
    curves = _curves(df, metric_name, models)
    figure, axes = _new_chart(title or metric_name, y_label, perfect_score)
    for number, (label, means) in enumerate(curves):
        style: dict[str, Any] = {"label": label, "color": f"C{number}"}
        if len(means) == 1:
            axes.axhline(*means.values(), linestyle="--", **style)
        else:
            axes.plot(list(means), list(means.values()), marker=".", **style)
    axes.set_xlabel("Step" if x_label is None else x_label)
    axes.legend(loc=legend_loc)
    return figure


def percentage_comparison_bar_chart(
    df: pl.DataFrame,
    metric_name: str,
    models: ChartedModels = None,
    title: str | None = None,
    y_label: str | None = None,
    perfect_score: float | None = None,
) -> Figure:
    """A bar for each model's last step, labelled with its first too. Means from 0 to 1 are percentages."""
    curves = _curves(df, metric_name, models)
    figure, axes = _new_chart(title or metric_name, y_label, perfect_score)
    ends = [list(means.values()) for _, means in curves]
    form = ".0%" if all(0 <= mean <= 1 for means in ends for mean in means) else ".3g"
    bars = axes.bar(
        range(len(ends)), [means[-1] for means in ends], tick_label=[label for label, _ in curves]
    )
    texts = [f"{means[-1]:{form}}" + (f", from {means[0]:{form}}" if means[1:] else "") for means in ends]
    axes.bar_label(bars, texts)
    return figure


def _new_chart(title: str, y_label: str | None, perfect_score: float | None) -> tuple[Figure, Axes]:
    figure, axes = pyplot.subplots(layout="constrained")
    axes.set(title=title, ylabel=y_label or "")
    if perfect_score is not None:
        axes.axhline(perfect_score, color="grey", linewidth=1)
    return figure, axes


def _curves(df: pl.DataFrame, metric_name: str, models: ChartedModels) -> list[tuple[str, dict[int, float]]]:
    """Each model's label, and its mean at each step. A bare name stands for the split "val"."""
    column = metric_name if metric_name in df.columns else f"metric_{metric_name}"
    if column not in df.columns:
        raise ValueError(f"no trajectory has the metric {metric_name!r}")
    curves = []
    for model in models or df["model"].unique(maintain_order=True):
        key = BenchmarkModelKey(model) if isinstance(model, str) else model
        rows = df.filter(model=key.name, split=key.split).drop_nulls(column)
        if rows.is_empty():
            raise ValueError(f"{key.name} has no {metric_name!r} in the split {key.split!r}")
        means = rows.group_by("step").agg(pl.col(column).mean()).sort("step")
        curves.append((key.display_name or key.name, dict(means.iter_rows())))
    return curves
