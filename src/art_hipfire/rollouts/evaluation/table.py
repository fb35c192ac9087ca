"""An evaluation as text."""

import math
from collections.abc import Iterator, Sequence

from art_hipfire.common.text import printable
from art_hipfire.rollouts.evaluation.summaries import FAILURE_RATE
from art_hipfire.runs.evaluations import CheckpointResult, Estimate, StoredEvaluation


def format_table(evaluation: StoredEvaluation) -> str:
    """Return a block of rows for each metric: one for each checkpoint, and one for each comparison."""
    checkpoints = evaluation.checkpoints
    samples = evaluation.samples
    names = dict.fromkeys(name for checkpoint in checkpoints for name in checkpoint.metrics)
    if not any(checkpoint.failures for checkpoint in checkpoints):
        del names[FAILURE_RATE]
    rows = [row for name in names for row in _metric_rows(evaluation, name)]
    heading = ["", "", "mean"]
    if any(len(row) > 4 for row in rows):
        heading += [f"pass@{samples}", f"pass^{samples}"]
    tasks = _counted(len(evaluation.tasks), "task")
    title = f"{printable(evaluation.split)}: {tasks}, {_counted(samples, 'sample')} of each, 95% intervals"
    failures = failure_lines(evaluation) or ["No rollout failed."]
    return "\n".join([title, *_aligned([[*heading, ""], *rows]), *failures])


def failure_lines(evaluation: StoredEvaluation) -> list[str]:
    """Return a line for each checkpoint that has failed rollouts, and one if the means leave any out."""
    failed = [checkpoint for checkpoint in evaluation.checkpoints if checkpoint.failures]
    lines = list(map(_failure_line, failed))
    if any("reward" not in one.metrics or one.metrics["reward"].rollouts < one.rollouts for one in failed):
        lines.append(
            "The means leave them out, which flatters a checkpoint that fails on hard tasks. "
            'To count them, give failure_scores={"reward": ...}.'
        )
    return lines


def _metric_rows(evaluation: StoredEvaluation, name: str) -> Iterator[list[str]]:
    """Yield rows of cells. The last cell is a remark, which belongs to no column."""
    samples = evaluation.samples
    decimals = _decimals(evaluation, name)
    for index, checkpoint in enumerate(evaluation.checkpoints):
        start = ["" if index else name, checkpoint.label]
        summary = checkpoint.metrics.get(name)
        if summary is None:
            yield [*start, "no rollout has it"]
            continue
        cells = [_format_estimate(summary.mean, decimals)]
        if summary.pass_at and samples > 1:
            cells += [_format_estimate(by_k[samples], 2) for by_k in (summary.pass_at, summary.pass_all)]
        is_partial = summary.rollouts < checkpoint.rollouts
        remark = f"mean of {summary.rollouts} of {checkpoint.rollouts} rollouts" if is_partial else ""
        yield [*start, *cells, remark]
    for comparison in evaluation.comparisons:
        if name in comparison.metrics:
            difference = comparison.metrics[name]
            label = "change" if len(evaluation.comparisons) == 1 else f"change to {comparison.after}"
            tasks = _counted(difference.tasks, "task")
            remark = f"{len(difference.better)} up and {len(difference.worse)} down of {tasks}"
            if difference.half_failed_pairs and difference.mean.low is not None:
                remark += f"; widened for {_counted(difference.half_failed_pairs, 'failed rollout')}"
            yield ["", label, _format_estimate(difference.mean, decimals, sign="+"), remark]


def _decimals(evaluation: StoredEvaluation, name: str) -> int:
    """Return how many decimals give two digits to the width of a metric's narrowest interval."""
    results = (*evaluation.checkpoints, *evaluation.comparisons)
    means = [result.metrics[name].mean for result in results if name in result.metrics]
    widths = [mean.high - mean.low for mean in means if mean.low is not None and mean.high is not None]
    narrowest = min((width for width in widths if 0 < width < math.inf), default=0.1)
    return min(12, max(0, 1 - math.floor(math.log10(narrowest))))


def _format_estimate(estimate: Estimate, decimals: int, sign: str = "") -> str:
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:{sign}.6g}"
    value, low, high = (f"{x:{sign}.{decimals}f}" for x in (estimate.value, estimate.low, estimate.high))
    return f"{value} [{low}, {high}]"


def _failure_line(checkpoint: CheckpointResult) -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in checkpoint.failures.items())
    failed = sum(checkpoint.failures.values())
    return printable(f"{checkpoint.label}: {failed} of {checkpoint.rollouts} rollouts failed ({kinds}).")


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    escaped = [list(map(printable, row)) for row in rows]  # A metric's name may come from model output.
    widths: dict[int, int] = {}
    for *cells, _ in escaped:
        for column, cell in enumerate(cells):
            widths[column] = max(widths.get(column, 0), len(cell))
    for *cells, remark in escaped:
        yield "  ".join([*(cell.ljust(widths[column]) for column, cell in enumerate(cells)), remark]).rstrip()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")
