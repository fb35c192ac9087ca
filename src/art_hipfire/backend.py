"""What all backends share: opening runs, serving their models, and the steps of training.

For each base model, a backend has a runtime, which holds the weights, and a `Service` in front of that.
A subclass says how to open its kind of runtime, and which learner trains on it.
"""

import asyncio
import math
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from art_hipfire import dev
from art_hipfire.common.cancellation import run_in_thread
from art_hipfire.common.locks import LoopLock
from art_hipfire.common.train_settings import LoRAConfig, TrainResult, TrainSettings, TrainSFTConfig
from art_hipfire.rl.distillation.teacher import LogRatios, RegisteredModel
from art_hipfire.rl.learner import Learner
from art_hipfire.rl.speed import sampling_speed, speculation_figures, training_speed
from art_hipfire.rl.training_run import TrainingRun
from art_hipfire.rollouts.groups import TrajectoryGroup
from art_hipfire.rollouts.journal import Journal
from art_hipfire.rollouts.model import Model, TrainableModel
from art_hipfire.rollouts.service import Service
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.base_model import BaseModelRef, Description, locate_base
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.identity import RunIdentity, stored_identity
from art_hipfire.runs.retention import References
from art_hipfire.runs.writer import RunWriter
from art_hipfire.runtime.base import BaseRuntime
from hipfire_adapters.settings import Settings

R = TypeVar("R", bound=BaseRuntime[Any])
_closing: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.
_owners: dict[Path, "Backend[Any]"] = {}  # by folder, the backend of this process that has each run open


@dataclass(frozen=True)
class _OpenRun:
    name: str
    journal: Journal
    training: TrainingRun[Any] | None  # None for a model that only logs


class Backend(ABC, Generic[R]):
    """Trains and serves the models that register with it. Use it in a `with` block, or `close` it."""

    def __init__(
        self,
        *,
        path: str | Path | None,
        seed: int,
        store: str | None = None,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
        self._path = path
        self._seed = seed
        self._pipeline_settings = Settings(store=store).with_limits(limits or {})
        self._runs: dict[Run, _OpenRun] = {}
        self._counts_at_last_step: dict[Run, Counter[str]] = {}  # of the runtime that samples for each run
        # These three are by base model.
        self._runtimes: dict[str, R] = {}
        self._services: dict[str, Service] = {}
        self._loaded_content: dict[str, dict[str, str]] = {}  # the files' digests when they were loaded
        self._registering = LoopLock()
        self._in_with_block = False
        self._replaced = False

    @abstractmethod
    async def _open_runtime(self, base_model: str, hints: dict[str, Any]) -> R:
        """Loads a base model, or connects to it. `hints` are engine options from `_internal_config`."""

    @abstractmethod
    def _create_learner(self, runtime: R, name: str, run: Run) -> Learner[Any]:
        """The learner that trains the model `name` on `runtime`."""

    @abstractmethod
    def _find_base(self, base_model: str, run: Run, stored: Description) -> BaseModelRef:
        """What the script's `base_model` stands for, in a run whose model.json holds `stored`."""

    async def register(self, model: Model[Any]) -> None:
        """Opens the model's run, and resumes it if it exists."""
        run = self._run_of(model)
        async with self._registering:
            hints, lora = dev.map_internal_config(model._internal_config)
            start = _adapter_start(model, lora) if isinstance(model, TrainableModel) else None
            opened = self._runs.get(run)
            if opened is None:
                self._runs[run] = await self._open_run(model, run, start, hints)
                _owners[run.folder.resolve()] = self
                self._replaced = False
            elif opened.name != model.name or (start is None) != (opened.training is None):
                raise RunError(f"{run.folder} is already open for another model")
            elif isinstance(model, TrainableModel) and start is not None:
                await self._identify(model, run, start, stored_identity(run))
        if model._backend not in (None, self):  # The step that it read was that of an earlier opening.
            model._step_was_read = False
        model._backend = self
        model._run = run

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
        settings = dev.optimizer_defaults(model._internal_config) | dev.map_train_options(settings)
        if unknown := sorted(settings.keys() - TrainSettings.model_fields.keys()):
            known = ", ".join(TrainSettings.model_fields)
            raise TypeError(f"train() cannot honour {', '.join(unknown)}; it takes {known}")
        training = self._training(model)
        groups = list(trajectory_groups)
        start = time.monotonic()
        for group in groups:
            if not isinstance(group, TrajectoryGroup):
                raise TypeError(f"train() takes TrajectoryGroups, not {type(group).__name__}")
        self._resolve(groups)
        checked = TrainSettings(**settings)
        teacher = await self._teacher(model, checked.teacher)
        registered = self._registered()[model.name]
        counts = await registered.runtime.current_counts()
        new_counts = counts - self._counts_at_last_step[registered.run]
        result = await training.rl_step(groups, checked, position, teacher)
        self._counts_at_last_step[registered.run] = counts
        result.metrics.update(sampling_speed(groups) | speculation_figures(new_counts))
        return _announce(result, start, verbose)

    async def close(self) -> None:
        """Frees the device and the runs' locks."""
        await _disconnect(*self._release())

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self._in_with_block = False
        await self.close()

    def __enter__(self) -> Self:
        self._in_with_block = True
        return self

    def __exit__(self, *error: object) -> None:
        self._in_with_block = False
        services, runtimes = self._release()
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # The ports and connections ended with their event loop.
            return
        task = loop.create_task(_disconnect(services, runtimes))
        _closing.add(task)
        task.add_done_callback(_closing.discard)

    async def _train_sft(
        self,
        model: TrainableModel[Any],
        trajectories: Iterable[Trajectory | Mapping[str, Any]],
        config: TrainSFTConfig,
        verbose: bool,
        log_metrics: bool,
        repeat: bool,
    ) -> TrainResult:
        start = time.monotonic()
        defaults = dev.optimizer_defaults(model._internal_config)
        unset = {name: value for name, value in defaults.items() if name not in config.model_fields_set}
        config = config.model_copy(update=unset)
        result, skipped = await self._training(model).sft_step(
            trajectories, config, repeat=repeat, knows_step=model._step_was_read, will_log=log_metrics
        )
        if skipped:
            print(result.report, file=sys.stderr)
            result.metrics["time/train_seconds"] = math.nan
            return result
        result = _announce(result, start, verbose)
        if log_metrics:
            await model.log(split="sft", metrics=result.metrics, step=result.step)
        return result

    def _run_of(self, model: Model[Any]) -> Run:
        return Run.at(model.base_path if self._path is None else self._path, model.project, model._run_name())

    def _training(self, model: Model[Any]) -> TrainingRun[Any]:
        """The model's open training run. Raises if the model is not registered here for training."""
        run = model._run
        training = self._find_training(run) if run and model._backend is self else None
        if training is None:
            cause = " (a newer backend took over from this one)" if self._replaced else ""
            raise RuntimeError(
                f"{model.name} is not open for training{cause}: call `await model.register(backend)`"
            )
        return training

    def _find_training(self, run: Run) -> TrainingRun[Any] | None:
        opened = self._runs.get(run)
        return opened.training if opened else None

    def _find_journal(self, run: Run) -> Journal | None:
        return self._runs[run].journal if run in self._runs else None

    def _references(self) -> dict[Run, References]:
        """The references of each run that is open for training, which no step may have stored yet."""
        return {run: opened.training.references for run, opened in self._runs.items() if opened.training}

    def _registered(self) -> dict[str, RegisteredModel]:
        """The models that are open for training, by name."""
        runtimes = {service: self._runtimes[base_model] for base_model, service in self._services.items()}
        models = {}
        for run, opened in self._runs.items():
            if opened.training:
                service = opened.training.service
                renderer = service.pipeline.dialect.renderer
                models[opened.name] = RegisteredModel(opened.name, run, runtimes[service], renderer)
        return models

    async def _teacher(self, model: TrainableModel[Any], given: Any) -> LogRatios | None:
        """What compares the model's tokens with the teacher `given`. Raises if that cannot teach it."""
        if given is None:
            return None
        # These modules import torch.
        from art_hipfire.rl.distillation.lookup import find_teacher
        from art_hipfire.rl.distillation.reverse_kl import teacher_log_ratios

        owner: Any = self
        if isinstance(given, TrainableModel):
            given._training()  # This raises unless the teacher is open on some backend.
            owner = given._backend
        student = self._registered()[model.name]
        teacher = await find_teacher(given, student, list(owner._registered().values()))
        return partial(teacher_log_ratios, student, teacher)

    def _resolve(self, groups: Iterable[TrajectoryGroup]) -> None:
        """Finds the records of choices that were sampled outside any gather or capture."""
        for group in groups:
            for trajectory in group:
                for service in self._services.values():
                    trajectory._resolve(service.find)

    async def _identify(
        self, model: TrainableModel[Any], run: Run, start: LoRAConfig | Path, stored: Description
    ) -> RunIdentity:
        """The model's identity, once it is known to be the run's. This may read or download the base."""

        def identify() -> RunIdentity:
            identity = RunIdentity(self._find_base(model.base_model, run, stored), start, self._seed)
            identity.check(run, stored)
            return identity

        return await run_in_thread(identify)

    async def _open_run(
        self, model: Model[Any], run: Run, start: LoRAConfig | Path | None, hints: dict[str, Any]
    ) -> _OpenRun:
        if start and any(opened.training and opened.name == model.name for opened in self._runs.values()):
            raise ValueError(f"this backend already serves another run under the name {model.name!r}")
        await self._take_over(run)
        with ExitStack() as undo:
            journal = Journal(RunWriter(run))
            undo.callback(journal.close)
            training = None
            if isinstance(model, TrainableModel) and start is not None:
                training = await self._start_training(model, journal, start, hints)
            journal.start(model._description(), model.report_metrics or (), model.entity)
            undo.pop_all()
        return _OpenRun(model.name, journal, training)

    async def _start_training(
        self, model: TrainableModel[Any], journal: Journal, start: LoRAConfig | Path, hints: dict[str, Any]
    ) -> TrainingRun[Any]:
        run = journal.writer.run
        stored = stored_identity(run)
        identity = await self._identify(model, run, start, stored)
        base = identity.base
        content = await run_in_thread(lambda: base.content(stored))
        if self._loaded_content.get(base.source, content) != content:
            raise RunError(f"{base.source} changed after this backend loaded it; open a new backend")
        runtime = await self._get_runtime(base.source, hints)
        self._loaded_content[base.source] = content
        service = self._services[base.source]
        await service.pipeline.connect()
        for name in (base.name, base.given):
            runtime.resolver.fixed.setdefault(name, None)
        self._counts_at_last_step[run] = await runtime.current_counts()
        learner = self._create_learner(runtime, model.name, run)
        training = TrainingRun(model.name, self._seed, journal, learner, service)
        await training.start(identity, stored, model._description())
        return training

    async def _get_runtime(self, base_model: str, hints: dict[str, Any]) -> R:
        """The base model's runtime. The first call opens it, and puts a service in front of it."""
        if base_model not in self._runtimes:
            runtime = await self._open_runtime(base_model, hints)
            try:
                pipeline = runtime.create_pipeline(self._pipeline_settings)
                self._services[base_model] = Service(pipeline, runtime.resolver.names, runtime.stats)
            except BaseException:
                runtime.close()
                await runtime.disconnect()
                raise
            self._runtimes[base_model] = runtime
        return self._runtimes[base_model]

    async def _take_over(self, run: Run) -> None:
        """Closes an earlier backend that has the run open, as happens when a notebook's cell is run again.

        The whole backend is closed, since it holds the device's memory. A backend that is plainly still in
        use is left alone, and the run's lock then refuses the new one.
        """
        owner = _owners.get(run.folder.resolve())
        if owner is None or owner is self or owner._in_with_block or owner._registering.locked():
            return
        if any(opened.training and opened.training.busy for opened in owner._runs.values()):
            return
        print(f"closing the earlier backend that has {run.folder} open", file=sys.stderr)
        owner._replaced = True
        await owner.close()

    def _release(self) -> tuple[list[Service], list[R]]:
        """The part of closing that needs no event loop. Returns what `_disconnect` must still close."""
        runs = list(self._runs.values())
        services = list(self._services.values())
        runtimes = list(self._runtimes.values())
        for table in (self._runs, self._services, self._runtimes, self._loaded_content):
            table.clear()
        for folder in [folder for folder, owner in _owners.items() if owner is self]:
            del _owners[folder]
        # The stack unwinds even after an error: first the runtimes, and then the runs' locks.
        with ExitStack() as stack:
            for opened in runs:
                stack.callback(opened.journal.close)
            for runtime in runtimes:
                stack.callback(runtime.close)
            for opened in runs:
                if opened.training:
                    opened.training.close()
        return services, runtimes


class OwnWeightsBackend(Backend[R]):
    """A backend whose checkpoints hold the adapter itself, and not just its name on a service."""

    async def export_merged(
        self,
        model: TrainableModel[Any],
        folder: str | Path,
        *,
        step: int | None = None,
        dtype: str | None = None,
    ) -> Path:
        """Writes the base model with a step's adapter merged in, as a new folder that transformers loads.

        The folder also has the tokenizer, the template that training used, the stop tokens and a model card.
        """
        from art_hipfire.export.folder import export_run  # This imports torch.

        run = model._run or self._run_of(model)
        target = Path(folder).expanduser().absolute()
        await run_in_thread(
            lambda: export_run(run, locate_base(run), target, step=step, merged=True, dtype=dtype)
        )
        return target

    def _find_base(self, base_model: str, run: Run, stored: Description) -> BaseModelRef:
        return BaseModelRef.find(base_model, run, stored)


def given_options(**options: Any) -> dict[str, Any]:
    """The options that are not None. The others are left to a model's hints, or to the defaults."""
    return {name: value for name, value in options.items() if value is not None}


def _adapter_start(model: TrainableModel[Any], lora: dict[str, Any]) -> LoRAConfig | Path:
    """What step 0 is made from: the config of a new adapter, or the folder of an existing one."""
    if model.initial_adapter is None:
        return model.lora_config or LoRAConfig(**lora)
    if model.lora_config or lora:
        raise ValueError("initial_adapter has its own rank, alpha and modules: leave out lora_config")
    return Path(model.initial_adapter).expanduser().resolve()


async def _disconnect(services: Iterable[Service], runtimes: Iterable[BaseRuntime[Any]]) -> None:
    """Closes the services and then the runtimes' connections. An error in one does not skip the others."""
    async with AsyncExitStack() as stack:
        for runtime in runtimes:
            stack.push_async_callback(runtime.disconnect)
        for service in services:
            stack.push_async_callback(service.close)


def _announce(result: TrainResult, start: float, verbose: bool) -> TrainResult:
    """Adds the step's duration, and prints its report. A step that trained nothing is always reported."""
    if verbose or not result.metrics["trained/updates"]:
        print(result.report, file=sys.stderr)
    return replace(result, metrics=result.metrics | training_speed(result.metrics, time.monotonic() - start))
