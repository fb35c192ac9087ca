"""A model as a script sees it: a client to sample from, and a run to log to."""

import asyncio
import operator
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

import httpx2
from openai import AsyncOpenAI
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator

from art_hipfire.common.train_settings import LoRAConfig, TrainConfig, TrainResult, TrainSFTConfig
from art_hipfire.rollouts import capture, pins
from art_hipfire.rollouts.groups import TrajectoryGroup
from art_hipfire.rollouts.trajectories import Trajectory
from art_hipfire.runs.files import safe_name
from art_hipfire.runs.folder import Checkpoint, Run
from art_hipfire.runs.log_index import LogIndex
from art_hipfire.runs.plain import plain
from art_hipfire.runs.retention import References

# These are imported late or never, so that `import art_hipfire` loads neither pyarrow nor the server.
if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from starlette.types import ASGIApp

    from art_hipfire.rollouts.journal import Journal
    from art_hipfire.rollouts.service import SeedKeys, Service

Config = TypeVar("Config")
Client = TypeVar("Client", AsyncOpenAI, "AsyncAnthropic")


class OpenTraining(Protocol):
    """What a model needs of its `rl.training_run.TrainingRun`, which lies in a higher layer."""

    checkpoint: Checkpoint
    keys: "SeedKeys"
    service: "Service"

    def client(self) -> AsyncOpenAI:
        """The model's in-process client."""
        ...

    def anthropic_client(self) -> "AsyncAnthropic":
        """The same for Messages."""
        ...


class ModelBackend(Protocol):
    """What a model needs of `art_hipfire.backend.Backend`, which lies in a higher layer."""

    async def register(self, model: "Model[Any]") -> None:
        """Opens the model's run."""
        ...

    async def train(
        self, model: "TrainableModel[Any]", trajectory_groups: Iterable[TrajectoryGroup], **settings: Any
    ) -> TrainResult:
        """Makes one RL step."""
        ...

    async def _train_sft(
        self,
        model: "TrainableModel[Any]",
        trajectories: Iterable[Trajectory | Mapping[str, Any]],
        config: TrainSFTConfig,
        verbose: bool,
        log_metrics: bool,
        repeat: bool,
    ) -> TrainResult: ...

    def _training(self, model: "Model[Any]") -> OpenTraining: ...

    def _find_training(self, run: Run) -> OpenTraining | None: ...

    def _find_journal(self, run: Run) -> "Journal | None": ...

    def _references(self) -> Mapping[Run, References]: ...

    def _resolve(self, groups: Iterable[TrajectoryGroup]) -> None: ...


class Model(BaseModel, Generic[Config]):
    """A model that is served elsewhere, to compare with or to judge by. `config` is the script's own."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    name: str
    project: str
    config: Config = None  # ty: ignore[invalid-assignment]
    inference_base_url: str | None = None
    inference_api_key: str | None = Field(None, repr=False, exclude=True)  # a model may be in a config
    inference_model_name: str | None = None
    base_path: str | Path = ".art"  # where its run is kept, unless the backend has a path
    report_metrics: list[Literal["wandb", "tensorboard"]] | None = None
    entity: str | None = None  # the W&B team
    trainable: bool = False

    _internal_config: Mapping[str, Any] | None = PrivateAttr(None)
    _backend: ModelBackend | None = PrivateAttr(None)
    _run: Run | None = PrivateAttr(None)
    _logged: LogIndex = PrivateAttr(default_factory=LogIndex)  # what it logged without a backend
    # A client of each SDK, with the URL, the key and the loop that it is for.
    _clients: dict[type, tuple[object, Any]] = PrivateAttr(default_factory=dict)
    _step_was_read: bool = PrivateAttr(False)  # if so, the script may be skipping finished work by itself

    def __init__(self, *, _internal_config: Mapping[str, Any] | None = None, **fields: Any) -> None:
        super().__init__(**fields)
        self._internal_config = _internal_config
        safe_name(self.project, "project")
        safe_name(self._run_name(), "run name")

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Any:
        """A copy has its own config, and shares the backend."""
        shared = {id(part): part for part in (self._backend, self._clients)}
        return super().__deepcopy__(shared | (memo or {}))

    async def register(self, backend: ModelBackend) -> None:
        """Opens the run. A trainable model is loaded, and resumes from its latest checkpoint."""
        await backend.register(self)

    def openai_client(self) -> AsyncOpenAI:
        """A client for `inference_base_url`."""
        return self._remote_client(AsyncOpenAI)

    def anthropic_client(self) -> "AsyncAnthropic":
        """A client for Messages at `inference_base_url`. It needs the `anthropic` extra."""
        from anthropic import AsyncAnthropic

        return self._remote_client(AsyncAnthropic, own_suffix="/v1")

    def _remote_client(self, sdk: type[Client], own_suffix: str = "") -> Client:
        """`own_suffix` is what the SDK itself adds to a base URL."""
        if self.inference_base_url is None:
            raise ValueError(f"{self.name} has no inference_base_url, so there is nowhere to send requests")
        # A client's connections belong to one event loop, so a second asyncio.run needs another client.
        api_key = self.inference_api_key or "unused"
        target = (self.inference_base_url, api_key, _running_loop())
        known_target, client = self._clients.get(sdk, (None, None))
        if client is None or known_target != target or client.is_closed():
            client = sdk(
                base_url=self.inference_base_url.rstrip("/").removesuffix(own_suffix), api_key=api_key
            )
            self._clients = self._clients | {
                sdk: (target, client)
            }  # A copy of the model shares the old dict.
        return client

    def get_inference_name(self, step: int | None = None) -> str:
        """What a request's `model` should be."""
        name = self.inference_model_name or self.name
        return name if step is None else f"{name}@{step}"

    def litellm_completion_params(self, step: int | None = None) -> dict[str, Any]:
        """Keyword arguments for `litellm.acompletion`."""
        return {
            "model": ("hosted_vllm/" if self.trainable else "") + self.get_inference_name(step),
            "base_url": self.inference_base_url,
            "api_key": self.inference_api_key,
            "temperature": 1,
        }

    async def get_step(self) -> int:
        """How many steps have been trained. A resumed script continues from here."""
        self._step_was_read = True
        return self._latest_step()

    async def log(
        self,
        trajectories: Iterable[Trajectory | BaseException] | Iterable[TrajectoryGroup] | None = None,
        split: str = "val",
        *,
        metrics: Mapping[str, float] | None = None,
        step: int | None = None,
    ) -> None:
        """Stores the trajectories, and adds a row of their means and of `metrics` to the history."""
        from art_hipfire.rollouts.journal import as_groups

        safe_name(split, "split")
        if step is not None and not (isinstance(step, int) and step >= 0):
            raise ValueError(f"step must be a whole number from 0, not {step!r}")
        groups = as_groups(trajectories)
        if step is None:
            step = self._latest_step()
        if self._backend:
            self._backend._resolve(groups)
        with self._journal() as journal:
            journal.log(groups, split, step, metrics or {})

    def _latest_step(self) -> int:
        return max(self._folder().steps(), default=0)

    def _run_name(self) -> str:
        return self.name

    def _folder(self) -> Run:
        return self._run or Run.at(self.base_path, self.project, self._run_name())

    def _description(self) -> dict[str, Any]:
        config = plain(self.config)
        return {"name": self.name, "project": self.project, "run_name": self._run_name(), "config": config}

    @contextmanager
    def _journal(self) -> Generator["Journal"]:
        """The backend's journal for this run. Without a backend, one is opened for the block."""
        from art_hipfire.rollouts.journal import Journal
        from art_hipfire.runs.writer import RunWriter

        journal = self._backend._find_journal(self._folder()) if self._backend else None
        if journal:
            yield journal
            return
        with closing(Journal(RunWriter(self._folder(), self._logged))) as journal:
            journal.start(self._description(), self.report_metrics or (), self.entity)
            yield journal


class TrainableModel(Model[Config], Generic[Config]):
    """A LoRA adapter on `base_model`: a new one, or the PEFT adapter in the folder `initial_adapter`."""

    base_model: str
    run_name: str = ""  # the folder's name; `name` if omitted
    lora_config: LoRAConfig | None = None
    initial_adapter: str | Path | None = None
    trainable: bool = True

    def __init__(self, **fields: Any) -> None:
        for field in ("inference_base_url", "inference_model_name"):
            if fields.get(field) is not None:
                raise ValueError(f"a trainable model is served by its backend, so it takes no {field}")
        super().__init__(**fields | {"run_name": fields.get("run_name") or fields.get("name", "")})

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not name or "@" in name:
            raise ValueError("a name cannot be empty or hold @, which parts it from a step")
        return name

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            # The port opens only if someone asks for it, and the URL depends on the rollout that asks.
            if name in _SERVED and self._backend:
                return _SERVED[name](self)
            return super().__getattribute__(name)

    def openai_client(self) -> AsyncOpenAI:
        """A client whose requests stay in this process, and join the rollout that makes them."""
        if self._backend:
            return self._training().client()
        from art_hipfire.server import in_process_client

        return in_process_client(self._late_app())

    def anthropic_client(self) -> "AsyncAnthropic":
        """The same as `openai_client`, for Anthropic's Messages. It needs the `anthropic` extra."""
        if self._backend:
            return self._training().anthropic_client()
        from art_hipfire.server.anthropic_client import in_process_anthropic_client

        return in_process_anthropic_client(self._late_app())

    def http_client(self) -> httpx2.AsyncClient:
        """An HTTP client for an SDK. This model answers it in process, whatever host and model it names."""
        from art_hipfire.server.transport import InProcessTransport

        transport = InProcessTransport(self._late_app(any_name=True))
        return httpx2.AsyncClient(transport=transport, trust_env=False, timeout=None)

    def shared_base_url(self) -> str:
        """One URL for all rollouts. A request from another process must have `session_headers()`."""
        training = self._training()
        return training.service.shared_url(lambda: training.keys)

    def session_headers(self, *, private: bool = False) -> dict[str, str]:
        """The headers that put a request in the current rollout, whichever process sends it.

        With `private`, you vouch that they go with this rollout's work alone, and sharing is not checked.
        """
        capture.current().private_url |= private
        training = self._training()
        return training.service.session_headers(lambda: training.keys)

    def get_inference_name(self, step: int | None = None) -> str:
        """`name@step`, which keeps to that step's weights. The bare name follows the latest.

        Inside `evaluate`, the bare name follows the evaluated checkpoint, and is what this gives by default.
        """
        pin = pins.find(capture.current().rollout)
        if step is None and pin and pin.model == self.name and pin.service is self._training().service:
            return self.name
        return f"{self.name}@{self._training().checkpoint.step if step is None else step}"

    def private_base_url(self) -> str:
        """`inference_base_url`, for a program that works for this rollout alone. Sharing is not checked."""
        capture.current().private_url = True
        return self._url()

    async def get_position(self) -> Any:
        """The last `position` that was given to `backend.train`, or None."""
        self._step_was_read = True
        return self._training().checkpoint.position

    async def delete_checkpoints(
        self, best_checkpoint_metric: str = "val/reward", *, keep: Iterable[int] = ()
    ) -> None:
        """Keeps the latest checkpoint, the best by the metric, teachers, KL references and `keep`."""
        kept = set(map(operator.index, keep)) | pins.held_steps(self._folder())
        references = self._backend._references() if self._backend else {}
        with self._journal() as journal:
            journal.writer.delete_checkpoints(best_checkpoint_metric, kept, references)

    async def train(
        self,
        trajectory_groups: Iterable[TrajectoryGroup],
        config: TrainConfig | None = None,
        _config: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> TrainResult:
        """The older form of `backend.train`, which also logs the step."""
        config = config or TrainConfig()
        groups = list(trajectory_groups)
        options = dict(_config or {})
        if options.pop("ppo", False):
            options["loss_fn"] = "ppo"
        given = {
            "learning_rate": config.learning_rate,
            "kl_penalty_coef": config.kl_penalty_coef or config.beta,
        }
        result = await self._registered().train(self, groups, verbose=verbose, **given | options)
        await self.log(groups, "train", metrics=result.metrics, step=result.step)
        return result

    async def train_sft(
        self,
        trajectories: Iterable[Trajectory | Mapping[str, Any]],
        config: TrainSFTConfig | None = None,
        *,
        verbose: bool = True,
        log_metrics: bool = True,
        repeat: bool = False,
    ) -> TrainResult:
        """Imitates the assistant messages, with an update for each batch. The whole call is one step.

        `trajectories` may also be a dataset's rows. When a script is run again, a call that the run has
        already trained on is skipped, and gives that step's result. With `repeat`, the call always trains.
        """
        backend = self._registered()
        config = config or TrainSFTConfig()
        return await backend._train_sft(self, trajectories, config, verbose, log_metrics, repeat)

    def _latest_step(self) -> int:
        training = self._open_training()
        return training.checkpoint.step if training else super()._latest_step()

    def _run_name(self) -> str:
        return self.run_name

    def _registered(self) -> ModelBackend:
        if self._backend is None:
            raise RuntimeError(f"{self.name} has no backend yet: call `await model.register(backend)`")
        return self._backend

    def _training(self) -> OpenTraining:
        return self._registered()._training(self)

    def _open_training(self) -> OpenTraining | None:
        return self._backend._find_training(self._folder()) if self._backend else None

    def _late_app(self, *, any_name: bool = False) -> "ASGIApp":
        from art_hipfire.rollouts.late_clients import late_app

        return late_app(self._training, any_name=any_name)

    def _url(self) -> str:
        training = self._training()
        return training.service.url(lambda: training.keys)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


# The fields that a registered trainable model computes each time they are read.
_SERVED = {
    "inference_base_url": TrainableModel._url,
    "inference_api_key": lambda model: "unused",
    "inference_model_name": lambda model: model.name,
}
