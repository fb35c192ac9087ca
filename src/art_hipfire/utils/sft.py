"""Supervised data from datasets and files, with learning-rate schedules."""

import asyncio
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from art_hipfire.common.progress import ProgressBar
from art_hipfire.common.train_settings import TrainResult, TrainSFTConfig
from art_hipfire.rl.sft_data.files import open_rows
from art_hipfire.rl.sft_data.rows import RowReader, SftExample
from art_hipfire.rl.supervised import cooperatively, placed_rows
from art_hipfire.rollouts.model import TrainableModel
from art_hipfire.rollouts.trajectories import Trajectory

__all__ = [
    "SFTChunk",
    "create_lr_schedule",
    "create_sft_dataset_iterator",
    "get_file_row_count",
    "iterate_file",
    "train_sft_from_file",
]

T = TypeVar("T")
Schedule = Literal["cosine", "linear", "constant"]
_DECAYS = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
}


class SFTChunk(NamedTuple):
    """The arguments of one call to `train_sft`. `step` and `epoch_step` count batches."""

    trajectories: list[Trajectory]
    config: TrainSFTConfig
    step: int
    epoch: int
    epoch_step: int


def create_lr_schedule(
    total_steps: int, peak_lr: float, method: Schedule = "linear", warmup_steps: int = 0, min_lr: float = 0.0
) -> list[float]:
    """Return a learning rate for each step: a linear warmup to the peak, then a decay to `min_lr`."""
    if method not in _DECAYS:
        raise ValueError(f"the schedule must be one of {', '.join(_DECAYS)}, not {method!r}")
    warmup = [(step + 1) / warmup_steps for step in range(min(warmup_steps, total_steps))]
    decay_steps = total_steps - len(warmup)
    decay = [_DECAYS[method](step / max(decay_steps - 1, 1)) for step in range(decay_steps)]
    return [min_lr + (peak_lr - min_lr) * share for share in warmup + decay]


def create_sft_dataset_iterator(
    trajectories: Iterable[Trajectory | Mapping[str, Any]],
    chunk_size: int = 10,
    epochs: int = 1,
    batch_size: int = 2,
    peak_lr: float = 2e-4,
    schedule_type: Schedule = "linear",
    warmup_ratio: float = 0.1,
    shuffle: bool = True,
    seed: int = 42,
    initial_step: int = 0,
    show_progress: bool = True,
) -> Iterator[SFTChunk]:
    """Yield chunks of up to `chunk_size` batches under one schedule, from batch `initial_step` on."""
    _check_positive(chunk_size=chunk_size, epochs=epochs, batch_size=batch_size)
    records = _as_trajectories(trajectories)
    per_epoch = math.ceil(len(records) / batch_size)
    rates = _schedule(per_epoch * epochs, peak_lr, schedule_type, warmup_ratio)
    starts = [(epoch, start) for epoch in range(epochs) for start in range(0, per_epoch, chunk_size)]
    order: list[Trajectory] = []
    with ProgressBar("chunks" if show_progress else None, len(starts)) as bar:
        for epoch, start in starts:
            if start == 0:
                order = _shuffled(records, seed, epoch) if shuffle else records
            offset = epoch * per_epoch
            first = max(start, initial_step - offset)
            end = min(start + chunk_size, per_epoch)
            if first < end:
                config = TrainSFTConfig(
                    learning_rate=rates[offset + first : offset + end], batch_size=batch_size
                )
                yield SFTChunk(
                    order[first * batch_size : end * batch_size], config, offset + first, epoch, first
                )
            bar.advance()


def iterate_file(
    file_path: str | Path, epochs: int = 1, *, seed: int = 42, initial_skip: int = 0
) -> Iterator[Trajectory]:
    """Iterate over a file's rows as trajectories, shuffled for each epoch."""
    records = [example.as_trajectory() for example in _read_examples(open_rows(Path(file_path)))]
    order = [record for epoch in range(epochs) for record in _shuffled(records, seed, epoch)]
    return iter(order[initial_skip:])


def get_file_row_count(file_path: str | Path) -> int:
    """Count a file's rows, and raise `ValueError` for one that cannot be read."""
    return sum(1 for _ in _read_examples(open_rows(Path(file_path))))


async def train_sft_from_file(
    model: TrainableModel[Any],
    file_path: str | Path,
    epochs: int = 1,
    batch_size: int = 2,
    peak_lr: float = 2e-4,
    schedule_type: Schedule = "linear",
    warmup_ratio: float = 0.1,
    initial_step: int = 0,
    final_step: int | None = None,
    *,
    assistant_turns: Literal["all", "last"] = "all",
    chat_template_kwargs: dict[str, Any] | None = None,
    seed: int = 42,
    verbose: bool = True,
    log_metrics: bool = True,
    repeat: bool = False,
) -> TrainResult:
    """Train on batches `initial_step` up to `final_step` of the file's schedule, as one step of the run."""
    _check_positive(epochs=epochs, batch_size=batch_size)
    rows = await asyncio.to_thread(open_rows, Path(file_path))
    examples = [example async for example in cooperatively(_read_examples(rows))]
    records: list[Any] = []
    async for epoch in cooperatively(range(epochs)):
        records += _shuffled(examples, seed, epoch)
    if not records:
        raise ValueError(f"{file_path} has no records")
    rates = _schedule(math.ceil(len(records) / batch_size), peak_lr, schedule_type, warmup_ratio)
    end = len(rates) if final_step is None else min(final_step, len(rates))
    if not 0 <= initial_step < end:
        raise ValueError(f"batches {initial_step} up to {end} leave nothing to train on, of {len(rates)}")
    config = TrainSFTConfig(
        learning_rate=rates[initial_step:end],
        batch_size=batch_size,
        assistant_turns=assistant_turns,
        chat_template_kwargs=chat_template_kwargs or {},
    )
    chosen = records[initial_step * batch_size : end * batch_size]
    return await model.train_sft(chosen, config, verbose=verbose, log_metrics=log_metrics, repeat=repeat)


def _read_examples(rows: Iterable[tuple[str, Any]]) -> Iterator[SftExample]:
    reader = RowReader()
    for place, row in rows:
        yield reader.read(row, place)
    reader.warn_of_unused_fields()


def _as_trajectories(rows: Iterable[Trajectory | Mapping[str, Any]]) -> list[Trajectory]:
    """Convert each row to a trajectory that remembers its index. Trajectories stay as they are."""
    reader = RowReader()
    trajectories = [
        row if isinstance(row, Trajectory) else reader.read(row, place).as_trajectory()
        for place, row in placed_rows(rows)
    ]
    reader.warn_of_unused_fields()
    return trajectories


def _schedule(batches: int, peak: float, method: Schedule, warmup_ratio: float) -> list[float]:
    if not 0 <= warmup_ratio <= 1:
        raise ValueError(f"warmup_ratio must be from 0 to 1, not {warmup_ratio}")
    return create_lr_schedule(batches, peak, method, int(batches * warmup_ratio))


def _shuffled(records: Sequence[T], seed: int, epoch: int) -> list[T]:
    return random.Random(f"{seed}/{epoch}").sample(records, len(records))


def _check_positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")
