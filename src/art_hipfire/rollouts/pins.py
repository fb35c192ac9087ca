"""Ties an evaluation's rollout to one checkpoint and to its own noise, whatever client the rollout uses."""

import secrets
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from art_hipfire.rollouts.capture import Place, Rollout
from art_hipfire.runs.folder import Run

_pins: WeakKeyDictionary[Rollout, "Pin"] = WeakKeyDictionary()
_held: list[tuple[Run, Iterable[int]]] = []


@dataclass(eq=False)
class Pin:
    """What one evaluated rollout, and each rollout inside it, is to sample from."""

    service: object  # the `Service` that has the evaluated model, if any
    model: str
    served_name: str | None  # the name of the evaluated weights on that service
    seed: int  # the same for this task and sample under every checkpoint
    place: Place  # the evaluated rollout's own, which is left out of its seeds
    token: str = field(default_factory=lambda: secrets.token_hex(8))  # keeps its sessions' ids unique
    reached: bool = False  # whether a request has gone to the evaluated weights
    other_step: str | None = None  # a `name@step` of other weights that a request asked for

    def route(self, service: object, name: str) -> str:
        """Return the name that answers a request for `name`. One that gives a step keeps to that step."""
        if service is not self.service or self.served_name is None:
            return name
        if name in (self.model, self.served_name):
            self.reached = True
            return self.served_name
        if name.partition("@")[0] == self.model:
            self.other_step = name
        return name


def attach(rollout: Rollout, pin: Pin) -> None:
    """Pin a running rollout."""
    _pins[rollout] = pin


def find(rollout: Rollout | None) -> Pin | None:
    """Return the pin of this rollout or of the nearest one around it."""
    if rollout is None or not _pins:
        return None
    return next((_pins[outer] for outer in rollout.lineage() if outer in _pins), None)


@contextmanager
def holding(run: Run, steps: Iterable[int]) -> Generator[None]:
    """List these steps in `held_steps` during the block."""
    entry = (run, list(steps))
    _held.append(entry)
    try:
        yield
    finally:
        _held.remove(entry)


def held_steps(run: Run) -> set[int]:
    """Return the steps that are being evaluated, whose checkpoints must not be deleted."""
    return {step for held_run, steps in _held if held_run == run for step in steps}
