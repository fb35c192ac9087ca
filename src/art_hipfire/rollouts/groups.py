"""Groups of attempts at one task, whose rewards training compares."""

import inspect
import itertools
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SerializeAsAny, field_serializer

from art_hipfire.common.numbers import without_arrays
from art_hipfire.rollouts import capture, stalls
from art_hipfire.rollouts.captured_turns import CapturedTurn
from art_hipfire.rollouts.runner import GatherItem, RolloutRunner, current_item, gather_or_cancel
from art_hipfire.rollouts.trajectories import Trajectory


class PydanticException(BaseModel):
    """A rollout's failure, in a form that can be stored."""

    type: str
    message: str
    traceback: str
    over_context: bool = False

    _turns: tuple[CapturedTurn, ...] = PrivateAttr(())  # those before the failure: stored, and never trained

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an exception."""
        failure = cls(
            type=type(error).__name__,
            message=str(error),
            traceback="".join(traceback.format_exception(error)),
            over_context=capture.is_overflow(error),
        )
        failure._turns = capture.turns_before(error)
        return failure

    def _partial_trajectory(self) -> Trajectory:
        """Return the rollout as far as it was sampled."""
        trajectory = Trajectory()
        if self.__pydantic_private__:  # An earlier release's pickle has none.
            trajectory._captured = list(self._turns)
        return trajectory


class TrajectoryGroup(BaseModel):
    """Attempts at one task. Given awaitables, the constructor returns `trajectory_group`'s coroutine."""

    model_config = ConfigDict(extra="forbid")

    trajectories: list[SerializeAsAny[Trajectory]] = Field(default_factory=list)
    exceptions: list[PydanticException] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    metrics: dict[str, float | int | bool] = Field(default_factory=dict)
    logs: list[str] = Field(default_factory=list)

    def __new__(cls, trajectories: Iterable[Any] = (), **fields: Any) -> Any:
        items = list(trajectories)
        if any(inspect.isawaitable(item) for item in items):
            return trajectory_group(items, **fields)
        group = super().__new__(cls)
        group.__dict__["items"] = (
            items  # `__init__` gets the same argument, and cannot read a generator again.
        )
        return group

    def __init__(
        self, trajectories: Iterable[Any] = (), *, exceptions: Iterable[Any] = (), **fields: Any
    ) -> None:
        items = self.__dict__.pop("items", None) or list(trajectories)
        failures = [*exceptions, *(item for item in items if isinstance(item, BaseException))]
        for error in failures:
            if isinstance(error, BaseException) and capture.is_fatal(error):
                raise error
        super().__init__(
            trajectories=[item for item in items if not isinstance(item, BaseException)],
            exceptions=[PydanticException.of(e) if isinstance(e, BaseException) else e for e in failures],
            **{name: value for name, value in fields.items() if value is not None},
        )

    @field_serializer("metrics", "metadata", mode="wrap", when_used="json")
    def _dump_numbers(self, value: Any, dump: Callable[[Any], Any]) -> Any:
        """Assignment converts nothing, so these fields may hold NumPy's or torch's values."""
        return dump(without_arrays(value))

    def __iter__(self) -> Iterator[Trajectory]:  # ty: ignore[incompatible-method-override]
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)

    def log(self, message: str) -> None:
        """Add a line to the logs, which are stored with the group."""
        self.logs.append(message)


def trajectory_group(
    trajectories: Iterable[Awaitable[Trajectory] | Trajectory | BaseException],
    *,
    exceptions: Iterable[BaseException | PydanticException] = (),
    metadata: dict[str, Any] | None = None,
    metrics: dict[str, float] | None = None,
    logs: list[str] | None = None,
    return_exceptions: bool = False,
) -> Coroutine[Any, Any, TrajectoryGroup]:
    """Run a group's rollouts concurrently. Tolerated failures go to the group's `exceptions`."""
    # The list is built now, since a generator over a loop's variable would later see only its last value.
    members = list(trajectories)

    failures: dict[int, PydanticException] = {}

    async def run_member(runner: RolloutRunner, index: int) -> Any:
        result = await runner.run(members[index], (index,), may_fail=return_exceptions)
        # The failure is described at once, since another member may raise the same exception object.
        if isinstance(result, BaseException) and not capture.is_fatal(result):
            failures[index] = PydanticException.of(result)
        return result

    async def run() -> TrajectoryGroup:
        enclosing = current_item.get()
        item = enclosing or GatherItem(RolloutRunner(None, 1))
        runner = item.runner
        runner.bar.grow(len(members) if item.members_counted else len(members) - 1)
        item.members_counted = True
        watchdog = nullcontext() if enclosing else runner.watchdog  # A gather has started its watchdog.
        with watchdog, capture.open_rollout() as group, stalls.waits(_group_clocks(group)):
            jobs = [run_member(runner, index) for index in range(len(members))]
            results = await gather_or_cancel(jobs, members)
        return TrajectoryGroup(
            [result for index, result in enumerate(results) if index not in failures],
            exceptions=[*exceptions, *(failures[index] for index in sorted(failures))],
            metadata=metadata,
            metrics=metrics,
            logs=logs,
        )

    return run()


def _group_clocks(group: capture.Rollout) -> list[stalls.RolloutClock]:
    """List the clocks to pause while a group's members run, since each member has a clock of its own."""
    return [outer.clock for outer in itertools.takewhile(lambda outer: not outer.single, group.lineage())]
