"""One trainable model on a backend: a step is select, update, save, and only then publish."""

import asyncio
import hashlib
import json
import math
import sys
import warnings
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from openai import AsyncOpenAI

from art_hipfire.common.cancellation import run_in_thread
from art_hipfire.common.garbage import fewer_collections
from art_hipfire.common.locks import LoopLock
from art_hipfire.common.train_settings import TrainResult, TrainSettings, TrainSFTConfig, teacher_name
from art_hipfire.rl import supervised
from art_hipfire.rl.distillation.teacher import LogRatios
from art_hipfire.rl.learner import Learner, Metrics, W
from art_hipfire.rl.report import first_cause, step_report
from art_hipfire.rl.selection import Selection, select
from art_hipfire.rl.sft_ledger import SftLedger, SftStep, steps_in_history
from art_hipfire.rollouts.groups import TrajectoryGroup
from art_hipfire.rollouts.journal import Journal
from art_hipfire.rollouts.service import SeedKeys, Service
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.base_model import Description
from art_hipfire.runs.checksums import verify_adapter
from art_hipfire.runs.fingerprint import differences, software
from art_hipfire.runs.folder import Checkpoint
from art_hipfire.runs.identity import RunIdentity
from art_hipfire.runs.lineage import changes_on_resume
from art_hipfire.runs.retention import References, references_in
from art_hipfire.runs.writer import finite_or_none, link_unchanged, write_state
from hipfire_adapters.sampling import SamplerDeadError

if TYPE_CHECKING:  # It is an optional dependency.
    from anthropic import AsyncAnthropic

_UNUSABLE_STEPS_LIMIT = 3  # the run stops at this many RL steps in a row that had nothing usable


class TrainingRun(Generic[W]):
    """Makes a run's steps with any learner, one at a time. Call `start` before anything else."""

    checkpoint: Checkpoint  # the latest
    keys: SeedKeys  # from which the seeds of the current step's requests derive
    _sft_ledger: SftLedger

    def __init__(self, name: str, seed: int, journal: Journal, learner: Learner[W], service: Service) -> None:
        self.learner = learner
        self.service = service
        self.references = References()  # Each checkpoint records these too.
        self._name = name
        self._seed = seed
        self._journal = journal
        self._writer = journal.writer
        self._step_lock = LoopLock()
        self._client: AsyncOpenAI | None = None
        self._anthropic_client: AsyncAnthropic | None = None
        self._published: W | None = None
        self._unusable_steps: int | None = None  # in a row; None until the run's first RL step

    @property
    def busy(self) -> bool:
        """Whether a step is in progress."""
        return self._step_lock.locked()

    @property
    def _weights(self) -> W:
        if self._published is None:
            raise SamplerDeadError("the backend was closed")
        return self._published

    async def start(self, identity: RunIdentity, stored: Description, description: dict[str, Any]) -> None:
        """Resumes from the latest checkpoint, or makes the first. `stored` is what model.json holds."""
        run = self._writer.run
        self._writer.software = self._software()
        record = await run_in_thread(lambda: identity.record(run, stored))
        if checkpoint := self._writer.resume():
            await self._resume(checkpoint)
            record |= changes_on_resume(stored, description, checkpoint.step)
            if not record.items() <= stored.items():  # for example, the base has moved
                self._writer.describe({**stored, **record})
            return
        self._sft_ledger = SftLedger([], 0)
        if isinstance(identity.start, Path):
            verify_adapter(identity.start)
        weights = await self.learner.create(identity.start, identity.seed)
        self._writer.describe(description | record | {"software": self._software()})
        with self._writer.new_checkpoint(0) as folder:
            await self.learner.save(weights, folder)
            write_state(folder, 0, 0, None, {"software": self._software()})
        self._publish(weights, run.checkpoint(0))

    def client(self) -> AsyncOpenAI:
        """An OpenAI client that reaches the model within this process."""
        if self._client is None or self._client.is_closed():
            self._client = self.service.client(lambda: self.keys)
        return self._client

    def anthropic_client(self) -> "AsyncAnthropic":
        """An Anthropic client that reaches the model within this process."""
        from art_hipfire.server.anthropic_client import in_process_anthropic_client

        if self._anthropic_client is None or self._anthropic_client.is_closed():
            self._anthropic_client = in_process_anthropic_client(
                self.service.in_process_app(lambda: self.keys)
            )
        return self._anthropic_client

    def close(self) -> None:
        """Lets go of the adapter and the optimizer's state, even if a client still refers to this object."""
        self._published = None

    def note_references(self, settings: TrainSettings, kl_lag: int | None = None) -> None:
        """Has `delete_checkpoints` spare what the settings name, until later settings name something else."""
        if settings.teacher is not None:
            self.references["teacher"] = teacher_name(settings.teacher)
        if settings.kl_penalty_reference_step is not None:
            self.references["kl_step"] = settings.kl_penalty_reference_step
        if kl_lag:
            self.references["kl_lag"] = kl_lag

    async def rl_step(
        self,
        groups: Sequence[TrajectoryGroup],
        settings: TrainSettings,
        position: Any,
        teacher: LogRatios | None,
    ) -> TrainResult:
        """Trains on the groups and saves a checkpoint, with `position`. Even an empty step advances.

        `teacher` stands for `settings.teacher`.
        """
        try:
            json.dumps(position, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise TypeError(f"position must be a JSON value: {error}") from None
        if teacher is None and any(trajectory.teacher_context for group in groups for trajectory in group):
            warnings.warn("teacher_context has no effect in a step without a teacher", stacklevel=3)
        async with self._next_step() as step:
            self.note_references(settings)
            selection = select(groups, self._name, self.checkpoint.version, settings)
            weights, metrics = await self._rl_updates(selection, settings, step, teacher)
            metrics["trained/learning_rate"] = settings.learning_rate
            metrics["sampled/outside_requests"] = self.service.take_outside_requests(self._name)
            unusable_steps = self._count_unusable(groups, selection, step, metrics)
            sft_steps = self._sft_ledger.steps
            return await self._commit(
                weights, metrics, groups, settings.model_dump(), position, sft_steps, unusable_steps
            )

    async def sft_step(
        self,
        trajectories: Iterable[Trajectory | Mapping[str, Any]],
        config: TrainSFTConfig,
        *,
        repeat: bool,
        knows_step: bool,
        will_log: bool,
    ) -> tuple[TrainResult, bool]:
        """The step's result, and whether the run had that step already, so that nothing was trained.

        `knows_step` says whether the script has asked how far the run has come. With `will_log`, a resume
        logs the step's metrics if the caller was stopped before it could.
        """
        async with self._next_step() as step:
            data = await supervised.read(trajectories)
            settings = config.model_dump()
            digest = hashlib.sha256(json.dumps([data.digest, settings], sort_keys=True).encode()).hexdigest()
            if not repeat:
                earlier = self._sft_ledger.claim(digest, len(data.examples), self.checkpoint.step, knows_step)
                if earlier:
                    return self._earlier_result(earlier, digest), True
            weights, metrics = await self._sft_updates(data, config, step)
            groups = [] if will_log else None
            sft_steps = [
                *self._sft_ledger.steps,
                SftStep(step=step, digest=digest, metrics=finite_or_none(metrics)),
            ]
            result = await self._commit(
                weights, metrics, groups, settings, None, sft_steps, self._unusable_steps
            )
            return result, False

    async def _rl_updates(
        self, selection: Selection, settings: TrainSettings, step: int, teacher: LogRatios | None
    ) -> tuple[W, Metrics]:
        # These modules import torch, which `import art_hipfire` should not wait for.
        from art_hipfire.rl.samples import TrainingSample
        from art_hipfire.rl.updates import rl_updates

        weights = self._weights
        reference = None
        may_need_reference = settings.kl_penalty_coef or callable(settings.loss_fn)
        if may_need_reference and settings.kl_penalty_reference_step is not None:
            reference = await self.learner.adapter_at(settings.kl_penalty_reference_step)
        samples = [
            TrainingSample.from_observations(chosen.turns, chosen.advantages, group=index)
            for index, group in enumerate(selection.groups)
            for chosen in group
        ]
        if teacher and samples:
            contexts = [chosen.trajectory.teacher_context for group in selection.groups for chosen in group]
            pairs = zip(samples, await teacher([sample.turns for sample in samples], contexts), strict=True)
            samples = [replace(sample, teacher_log_ratios=log_ratios) for sample, log_ratios in pairs]
        if settings.normalize_batch is None and selection.has_given_advantages:
            settings = settings.model_copy(update={"normalize_batch": False})
        weights, metrics = await rl_updates(
            self.learner,
            weights,
            samples,
            settings,
            version=self.checkpoint.version,
            next_version=step,
            reference=reference,
        )
        return weights, selection.metrics | metrics

    async def _sft_updates(
        self, data: supervised.TrainingData, config: TrainSFTConfig, step: int
    ) -> tuple[W, Metrics]:
        from art_hipfire.rl.updates import sft_updates

        weights = self._weights
        learning_rates = supervised.learning_rates(config, len(data.examples))
        renderer = supervised.SftRenderer(self.service.pipeline, self.learner.context, config)
        await renderer.check(data.examples)  # so that a bad example is found before the first update
        batches = renderer.batches(data.examples)
        weights, metrics = await sft_updates(self.learner, weights, batches, learning_rates, config, step)
        return weights, metrics | {"trained/trajectories": len(data.examples)}

    async def _resume(self, checkpoint: Checkpoint) -> None:
        state = self._writer.run.state(checkpoint.step)
        if changes := differences(state["software"], self._software()):
            folder = self._writer.run.folder
            warnings.warn(f"resuming {folder} may not be exact: {'; '.join(changes)}", stacklevel=5)
        sft_steps = state.get("sft_steps")
        if sft_steps is None:  # a checkpoint of an earlier release does not list them
            sft_steps = steps_in_history(self._writer.run.history(damaged=[]), checkpoint.step)
        self._sft_ledger = SftLedger(sft_steps, checkpoint.step)
        self.references = references_in(state)
        self._unusable_steps = state.get("unusable_steps", 0 if checkpoint.step else None)
        self._publish(await self.learner.load(checkpoint), checkpoint)

    @asynccontextmanager
    async def _next_step(self) -> AsyncGenerator[int]:
        """Gives the next step's number to one caller at a time, and reports an interrupted step."""
        async with self._step_lock:
            step = self.checkpoint.step + 1
            try:
                with fewer_collections():
                    yield step
            except (asyncio.CancelledError, KeyboardInterrupt):
                run = self._writer.run
                kept = max(run.steps(), default=0)
                print(
                    f"step {step} was interrupted. The run is kept up to step {kept}, "
                    f"and resumes from {run.checkpoint_folder(kept)}",
                    file=sys.stderr,
                )
                raise

    def _count_unusable(
        self, groups: Sequence[TrajectoryGroup], selection: Selection, step: int, metrics: Metrics
    ) -> int | None:
        """How many RL steps in a row, with this one, had nothing usable. Raises if the run should stop."""
        if selection.usable:
            return 0
        if not any(group.trajectories or group.exceptions for group in groups):
            return self._unusable_steps  # the script itself chose to give nothing
        if self._unusable_steps is None:
            which = "the run's first RL step"
        elif self._unusable_steps + 1 >= _UNUSABLE_STEPS_LIMIT:
            which = f"{self._unusable_steps + 1} steps in a row"
        else:
            return self._unusable_steps + 1
        raise RuntimeError(
            f"{which} had no usable turn, so training stops and the run stays at step {step - 1}.\n"
            f"{step_report(step, metrics)}\n"
            f"The first cause: {first_cause(groups, self._name, metrics)}"
        )

    def _earlier_result(self, earlier: SftStep, digest: str) -> TrainResult:
        step = earlier["step"]
        metrics = {key: math.nan if value is None else value for key, value in earlier["metrics"].items()}
        data = "this data with these settings" if earlier["digest"] == digest else "as many examples"
        report = f"step {step} already trained on {data}, so train_sft skips this call (repeat=True trains)"
        return TrainResult(step, metrics, str(self._writer.run.checkpoint_folder(step)), report)

    async def _commit(
        self,
        weights: W,
        metrics: Metrics,
        groups: Sequence[TrajectoryGroup] | None,
        settings: dict[str, Any],
        position: Any,
        sft_steps: list[SftStep],
        unusable_steps: int | None,
    ) -> TrainResult:
        """Writes the next checkpoint whole, and only then lets sampling see its weights.

        The `groups` and metrics are kept for a resume to log, unless `groups` is None.
        """
        last = self.checkpoint
        changed = weights is not self._weights
        step = last.step + 1
        version = step if changed else last.version
        # This copy is what a resume would read, whatever the script does with its own object.
        position = last.position if position is None else json.loads(json.dumps(position))
        report = step_report(step, metrics)
        details = {
            "report": report,
            "settings": settings,
            "metrics": finite_or_none(metrics),
            "software": self._software(),
            "sft_steps": sft_steps,
            "references": self.references.copy(),
            "unusable_steps": unusable_steps,
        }
        with self._writer.new_checkpoint(step) as folder:
            if changed or not self._writer.run.is_intact(last.step):
                await self.learner.save(weights, folder)
            else:
                link_unchanged(last, folder)
            # Hashing and syncing do not need the interpreter, so the rollouts are written meanwhile.
            # Leaving the block waits for the thread, so a cancelled caller may then remove the folder.
            with ThreadPoolExecutor(1, "art-hipfire checkpoint") as thread:
                written = thread.submit(write_state, folder, step, version, position, details)
                if groups is not None:
                    self._journal.keep_spare(groups, step, metrics)
                await asyncio.wrap_future(written)
        self._sft_ledger.steps = sft_steps
        self._unusable_steps = unusable_steps
        self._publish(weights, Checkpoint(self._writer.run.checkpoint_folder(step), step, version, position))
        floats = {key: float(value) for key, value in metrics.items()}
        return TrainResult(step, floats, str(self.checkpoint.folder), report)

    def _publish(self, weights: W, checkpoint: Checkpoint) -> None:
        self._published = weights
        self.checkpoint = checkpoint
        self.keys = SeedKeys(self._name, self._seed, checkpoint.step)
        self.learner.publish(weights, checkpoint.step)

    def _software(self) -> dict[str, str]:
        # The context counts too, because it may be sized from free memory and it cuts long turns short.
        return software() | self.learner.setup | {"context": str(self.learner.context)}
