"""What all backends share: runs on disk, and the steps of training. A subclass supplies the learner."""

import asyncio
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from art_hipfire import dev
from art_hipfire.journal import Journal
from art_hipfire.learner import Learner
from art_hipfire.model import Model, TrainableModel
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.writer import RunWriter
from art_hipfire.settings import LoRAConfig, TrainResult, TrainSettings, TrainSFTConfig
from art_hipfire.training import Identity, Training
from art_hipfire.trajectories import Trajectory, TrajectoryGroup

_closing: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


@dataclass(frozen=True)
class _Open:
    name: str
    journal: Journal
    training: Training[Any] | None


class Backend(ABC):
    def __init__(self, *, path: str | Path | None, seed: int) -> None:
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
        self._path, self._seed = path, seed
        self._open: dict[Run, _Open] = {}
        self._registering = asyncio.Lock()

    @abstractmethod
    async def _learner(self, name: str, base_model: str, run: Run, hints: dict[str, Any]) -> Learner[Any]:
        """`hints` are engine options from the model's `_internal_config`."""

    @abstractmethod
    def _release(self) -> None:
        """Frees what the learners hold, and fails whoever still waits for them."""

    async def register(self, model: Model[Any]) -> None:
        """Opens the model's run, and resumes it if it exists."""
        run = Run.at(model.base_path if self._path is None else self._path, model.project, model._run_name())
        async with self._registering:
            hints, lora = dev.map_internal_config(model._internal_config)
            identity = self._identity(model, lora) if isinstance(model, TrainableModel) else None
            if run not in self._open:
                self._open[run] = await self._open_run(model, run, identity, hints)
            elif self._open[run].name != model.name or (identity is None) != (
                self._open[run].training is None
            ):
                raise RunError(f"{run.folder} is already open for another model")
            elif identity:
                identity.check(run)
        model._backend, model._run = self, run

    async def train(
        self,
        model: TrainableModel[Any],
        trajectory_groups: Iterable[TrajectoryGroup],
        *,
        position: Any = None,
        verbose: bool = True,
        **settings: Any,
    ) -> TrainResult:
        """One step on the groups' recorded turns. `settings` are the fields of `TrainSettings`.

        The step advances even if nothing was trainable. `position`, any JSON value, is saved with the
        checkpoint and comes back from `model.get_position()`.
        """
        settings = dev.without_inert(settings)
        if unknown := sorted(settings.keys() - TrainSettings.model_fields.keys()):
            known = ", ".join(TrainSettings.model_fields)
            raise TypeError(f"train() cannot honour {', '.join(unknown)}; it takes {known}")
        training, groups, start = self._training(model), list(trajectory_groups), time.monotonic()
        for group in groups:
            if not isinstance(group, TrajectoryGroup):
                raise TypeError(f"train() takes TrajectoryGroups, not {type(group).__name__}")
        self._resolve(groups)
        return _announce(
            await training.reinforce(groups, TrainSettings(**settings), position), start, verbose
        )

    async def close(self) -> None:
        """Frees the device and the runs' locks."""
        await _close_ports(self._shut())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        trainings = self._shut()
        try:
            task = asyncio.get_running_loop().create_task(_close_ports(trainings))
        except RuntimeError:  # the ports went with their loop
            return
        _closing.add(task)
        task.add_done_callback(_closing.discard)

    async def _train_sft(
        self,
        model: TrainableModel[Any],
        trajectories: list[Trajectory],
        config: TrainSFTConfig,
        verbose: bool,
    ) -> TrainResult:
        start = time.monotonic()
        return _announce(await self._training(model).imitate(trajectories, config), start, verbose)

    def _training(self, model: Model[Any]) -> Training[Any]:
        found = self._open.get(model._run) if model._run and model._backend is self else None
        if found is None or found.training is None:
            raise RuntimeError(f"{model.name} is not open for training: call `await model.register(backend)`")
        return found.training

    def _resolve(self, groups: Iterable[TrajectoryGroup]) -> None:
        """Finds the records of choices that were sampled outside any gather or capture."""
        services = {entry.training.learner.service for entry in self._open.values() if entry.training}
        for trajectory in (trajectory for group in groups for trajectory in group):
            for service in services:
                trajectory._resolve(service.find)

    def _identity(self, model: TrainableModel[Any], lora: dict[str, Any]) -> Identity:
        start: LoRAConfig | Path = model.lora_config or LoRAConfig(**lora)
        if model.initial_adapter is not None:
            if model.lora_config or lora:
                raise ValueError("initial_adapter has its own rank, alpha and modules: leave out lora_config")
            start = Path(model.initial_adapter).expanduser().resolve()
        folder = Path(model.base_model).expanduser()  # absolute, so that a replay finds it from anywhere
        return Identity(str(folder.resolve()) if folder.exists() else model.base_model, start, self._seed)

    async def _open_run(
        self, model: Model[Any], run: Run, identity: Identity | None, hints: dict[str, Any]
    ) -> _Open:
        if identity and any(entry.training and entry.name == model.name for entry in self._open.values()):
            raise ValueError(f"this backend already serves another run under the name {model.name!r}")
        with ExitStack() as undo:
            journal, training = Journal(RunWriter(run)), None
            undo.callback(journal.close)
            if identity:
                identity.check(run)
                learner = await self._learner(model.name, identity.base_model, run, hints)
                training = Training(model.name, self._seed, journal, learner)
                await training.start(identity, model._description())
            journal.start(model._description(), model.report_metrics or (), model.entity)
            undo.pop_all()
        return _Open(model.name, journal, training)

    def _shut(self) -> list[Training[Any]]:
        entries, self._open = list(self._open.values()), {}
        with ExitStack() as stack:
            for entry in entries:
                stack.callback(entry.journal.close)
            self._release()
        return [entry.training for entry in entries if entry.training]


async def _close_ports(trainings: list[Training[Any]]) -> None:
    for training in trainings:
        await training.learner.service.close()


def _announce(result: TrainResult, start: float, verbose: bool) -> TrainResult:
    if verbose or not result.metrics["trained/updates"]:
        print(result.report, file=sys.stderr)
    return replace(result, metrics=result.metrics | {"time/train_seconds": time.monotonic() - start})
