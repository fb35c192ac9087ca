"""The options of training, which are checked when they are given, and the result of a step."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator

NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
RatioLevel = Literal["token", "sequence", "average", "geometric_average"]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


class OptimizerSettings(_StrictModel):
    """AdamW's options beside the learning rate, which RL and SFT share."""

    adam_beta1: float = Field(0.9, ge=0, lt=1)
    adam_beta2: float = Field(0.99, ge=0, lt=1)
    adam_epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    max_grad_norm: Positive | None = 0.1  # None does not clip


class TrainSettings(OptimizerSettings):
    """The keyword arguments of `backend.train`."""

    learning_rate: NonNegative = 5e-6
    loss_fn: Literal["cispo", "ppo", "importance_sampling"] | Callable[..., Any] = "cispo"
    aggregation: Literal["trajectory", "token"] | Annotated[Positive, Field(strict=True)] = "trajectory"
    entropy_coef: float = 0.0
    epsilon: NonNegative | None = None
    epsilon_high: NonNegative | None = None
    importance_sampling_level: RatioLevel = "token"
    advantage_fn: Callable[..., Any] | None = None
    scale_rewards: bool = True
    discount: float = Field(1.0, ge=0, le=1)
    normalize_batch: bool | None = None  # None normalises unless the step has advantages of the user's own
    keep_tied: bool = False
    kl_penalty_coef: NonNegative = 0.0
    kl_penalty_reference_step: int | None = Field(None, ge=0)  # None is the base model
    teacher: Any = None  # a name, a folder or a `Model`, which lies in a higher layer
    teacher_coef: NonNegative = 1.0
    updates: int = Field(1, ge=1)

    def model_post_init(self, context: object, /) -> None:
        """Refuses options that the chosen loss or advantage function would ignore."""
        ratio_options = (self.epsilon, self.epsilon_high, self.importance_sampling_level)
        if callable(self.loss_fn) and ratio_options != (None, None, "token"):
            raise ValueError(
                "epsilon, epsilon_high and importance_sampling_level belong to the built-in losses: "
                "in your own loss_fn, pass them to art.ppo_loss or art.cispo_loss"
            )
        if self.teacher is None and self.teacher_coef not in (0, 1):
            raise ValueError("teacher_coef needs a teacher")
        if self.advantage_fn and self.discount != 1:
            raise ValueError("advantage_fn replaces the built-in advantages, so it takes no discount")
        if self.loss_fn == "importance_sampling" and (self.epsilon, self.epsilon_high) != (None, None):
            raise ValueError("importance_sampling does not clip, so it takes no epsilon or epsilon_high")

    @property
    def bounds(self) -> tuple[float, float]:
        """Where the importance ratio is clipped."""
        if not isinstance(self.loss_fn, str) or self.loss_fn == "importance_sampling":
            return 0.0, math.inf
        return clip_bounds(self.loss_fn, self.epsilon, self.epsilon_high)

    @property
    def keeps_tied(self) -> bool:
        """Whether trajectories whose advantage is 0 are trained on too."""
        return self.keep_tied or self.teacher is not None

    @field_validator("loss_fn", "advantage_fn")
    @classmethod
    def _refuse_async(cls, value: Any) -> Any:
        if inspect.iscoroutinefunction(value):
            raise ValueError("it must be a plain function, not an async one")
        return value

    @field_serializer("loss_fn", "advantage_fn")
    def _name_function(self, value: Any) -> str | None:
        """A checkpoint records a function by its name."""
        return function_name(value) if callable(value) else value

    @field_validator("teacher")
    @classmethod
    def _check_teacher(cls, value: Any) -> Any:
        if not (value is None or isinstance(value, str | Path) or hasattr(value, "inference_model_name")):
            raise ValueError(f"it must be a name, a folder or an art.Model, not {type(value).__name__}")
        if isinstance(value, str) and value.startswith(("http://", "https://")):
            raise ValueError("give an endpoint as an art.Model, with its name and inference_base_url")
        if value == "":
            raise ValueError("it must not be empty")
        return value

    @field_serializer("teacher")
    def _name_teacher(self, value: Any) -> str | None:
        return None if value is None else teacher_name(value)


def clip_bounds(loss: str, epsilon: float | None, epsilon_high: float | None) -> tuple[float, float]:
    """The lowest and the highest importance ratio that "cispo" or "ppo" leaves unclipped."""
    low = {"cispo": 1.0, "ppo": 0.2}[loss] if epsilon is None else epsilon
    high = {"cispo": 4.0, "ppo": low}[loss] if epsilon_high is None else epsilon_high
    return 1 - low, 1 + high


def function_name(function: Callable[..., Any]) -> str:
    """A name for messages and records, which is the same in every process."""
    if isinstance(function, functools.partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def teacher_name(teacher: Any) -> str:
    """A name for messages and records. It leaves out an endpoint's URL and key."""
    return str(teacher) if isinstance(teacher, str | Path) else teacher.inference_model_name or teacher.name


class TrainConfig(_StrictModel):
    """The options of the older `model.train`."""

    learning_rate: NonNegative = 5e-6
    kl_penalty_coef: NonNegative = 0.0
    beta: NonNegative = 0.0  # the first name of kl_penalty_coef


class TrainSFTConfig(OptimizerSettings):
    """The options of `model.train_sft`. A list of learning rates has one for each batch."""

    learning_rate: NonNegative | list[NonNegative] = 5e-5
    batch_size: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    assistant_turns: Literal["all", "last"] = "all"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)  # as the rollouts will send them


class LoRAConfig(_StrictModel):
    """The adapter's shape. Without `target_modules`, it adapts every projection."""

    rank: int = Field(8, ge=1)
    alpha: float = Field(16, gt=0)
    target_modules: list[str] | None = Field(None, min_length=1)


@dataclass(frozen=True)
class TrainResult:
    """What `backend.train` and `model.train_sft` return."""

    step: int
    metrics: dict[str, float]
    checkpoint_path: str
    report: str  # one line: what was trained on, what was left out and why
