"""One trainable model on a backend: a step is select, update, save, and only then publish."""

import asyncio
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from art_hipfire import episodes, supervised
from art_hipfire.journal import Journal
from art_hipfire.learner import Learner, Metrics, W
from art_hipfire.runs.files import RunError, read_json
from art_hipfire.runs.fingerprint import differences, software
from art_hipfire.runs.folder import Checkpoint, Run
from art_hipfire.runs.writer import carry_over, finite, seal
from art_hipfire.service import Keys
from art_hipfire.settings import LoRAConfig, TrainResult, TrainSettings, TrainSFTConfig
from art_hipfire.trajectories import Trajectory, TrajectoryGroup

# What a step that trained nothing still reports.
_ALWAYS = {
    "parity/logprob_gap_max": 0.0,
    "parity/tokens": 0.0,
    "prefix_tree/compression_ratio": 1.0,
    "trained/tokens": 0.0,
    "trained/updates": 0.0,
}


@dataclass(frozen=True)
class Identity:
    """What must stay the same for a script to be continuing a run, and not overwriting another."""

    base_model: str
    start: LoRAConfig | Path
    seed: int

    def record(self) -> dict[str, Any]:
        return {
            "base_model": self.base_model,
            "seed": self.seed,
            "lora_config": self.start.model_dump() if isinstance(self.start, LoRAConfig) else None,
            "initial_adapter": str(self.start) if isinstance(self.start, Path) else None,
        }

    def check(self, run: Run) -> None:
        if not (run.steps() or run.description_file.exists()):
            return
        stored = run.description()
        if not run.steps() and "base_model" not in stored:  # `log` came before `register`
            return
        for key, value in self.record().items():
            if stored.get(key) != value:
                raise RunError(
                    f"{run.folder} was started with {key}={stored.get(key)!r}, not {value!r}; "
                    "give the same to resume it, or another run name or path to start anew"
                )


class Training(Generic[W]):
    checkpoint: Checkpoint
    keys: Keys

    def __init__(self, name: str, seed: int, journal: Journal, learner: Learner[W]) -> None:
        self.learner = learner
        self.recent = 1  # how many of the latest checkpoints a resume would need
        self._name, self._seed, self._journal, self._writer = name, seed, journal, journal.writer
        self._turn = asyncio.Lock()
        self._warned = False

    async def start(self, identity: Identity, description: dict[str, Any]) -> None:
        """Resumes from the latest checkpoint, or makes the first."""
        run, self._writer.software = self._writer.run, self._software()
        if steps := run.steps():
            checkpoint = run.checkpoint(steps[-1])
            then = read_json(checkpoint.folder / "state.json")["software"]
            if changes := differences(then, self._software()):
                warnings.warn(f"resuming {run.folder} may not be exact: {'; '.join(changes)}", stacklevel=4)
            self._publish(await self.learner.load(checkpoint), checkpoint)
            return
        weights = await self.learner.create(identity.start, identity.seed)
        self._writer.describe(description | identity.record() | {"software": self._software()})
        with self._writer.new_checkpoint(0) as folder:
            await self.learner.save(weights, folder)
            seal(folder, 0, 0, None, {"software": self._software()})
        self._publish(weights, run.checkpoint(0))

    async def reinforce(
        self, groups: Sequence[TrajectoryGroup], settings: TrainSettings, position: Any
    ) -> TrainResult:
        try:
            json.dumps(position, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise TypeError(f"position must be a JSON value: {error}") from None
        async with self._turn:
            step, version = self.checkpoint.step + 1, self.checkpoint.version
            selection = episodes.select(groups, self._name, version, settings.scale_rewards)
            if selection.metrics["trained/reshaped_turns"] and not self._warned:
                self._warned = True
                warnings.warn(
                    "training on turns sampled with top_k, top_p, a penalty or logit_bias: "
                    "their logprobs are those before that, so the gradient is biased",
                    stacklevel=3,
                )
            weights, metrics = await self.learner.reinforce(self._weights, selection.groups, settings, step)
            metrics = (
                _ALWAYS | selection.metrics | metrics | {"trained/learning_rate": settings.learning_rate}
            )
            self._journal.keep_spare(groups, step, metrics)
            return await self._commit(weights, metrics, settings.model_dump(), position)

    async def imitate(self, trajectories: Sequence[Trajectory], config: TrainSFTConfig) -> TrainResult:
        async with self._turn:
            step = self.checkpoint.step + 1
            weights, metrics = await supervised.fit(self.learner, self._weights, trajectories, config, step)
            return await self._commit(weights, metrics, config.model_dump(), None)

    async def _commit(
        self, weights: W, metrics: Metrics, settings: dict[str, Any], position: Any
    ) -> TrainResult:
        last, changed = self.checkpoint, weights is not self._weights
        step = last.step + 1
        report = episodes.report(step, metrics)
        details = {
            "report": report,
            "settings": settings,
            "metrics": finite(metrics),
            "software": self._software(),
        }
        with self._writer.new_checkpoint(step) as folder:
            if changed:
                await self.learner.save(weights, folder)
            else:
                carry_over(last, folder)
            seal(
                folder,
                step,
                step if changed else last.version,
                last.position if position is None else position,
                details,
            )
        self._publish(weights, self._writer.run.checkpoint(step))
        return TrainResult(
            step, {k: float(v) for k, v in metrics.items()}, str(self.checkpoint.folder), report
        )

    def _publish(self, weights: W, checkpoint: Checkpoint) -> None:
        self._weights, self.checkpoint = weights, checkpoint
        self.keys = Keys(self._name, self._seed, checkpoint.step)
        self.learner.publish(weights, checkpoint.step)

    def _software(self) -> dict[str, str]:
        # The context is here since it may be sized from free memory, and it ends long turns.
        return software() | self.learner.setup | {"context": str(self.learner.context)}
