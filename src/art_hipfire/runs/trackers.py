"""Copies of the logged metrics for Weights & Biases and TensorBoard. Neither is used unless it is named."""

import hashlib
import importlib
import time
from collections.abc import Mapping
from typing import Any, Protocol

from art_hipfire.runs.folder import Run


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class _WandB:
    def __init__(self, run: Run, entity: str | None) -> None:
        about = run.description()
        # The same folder gives the same id, so that a resumed run continues its curves.
        identity = f"{about['project']}/{about['run_name']}/{about['created_at']}"
        self._run = _require("wandb", "wandb").init(
            entity=entity,
            project=about["project"],
            name=about["run_name"],
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            config=about,
            dir=run.folder,
            resume="allow",
            reinit="create_new",
        )
        # W&B drops rows whose own step goes back, as a repeated step's would.
        self._run.define_metric("*", step_metric="training_step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "training_step": step})

    def close(self) -> None:
        self._run.finish()


class _TensorBoard:
    def __init__(self, run: Run, entity: str | None) -> None:
        events = _require("tensorboard.summary.writer.event_file_writer", "tensorboard")
        self._event = _require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        self._writer = events.EventFileWriter(str(run.folder / "tensorboard"))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in metrics.items()]
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary={"value": values}))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def open_tracker(name: str, run: Run, entity: str | None) -> Tracker:
    return {"wandb": _WandB, "tensorboard": _TensorBoard}[name](run, entity)


def _require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"report_metrics names {extra}: install art-hipfire[{extra}]") from error
