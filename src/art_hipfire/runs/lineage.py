"""What a run inherits when it is forked or renamed: the names in its stored turns, and weights on Tinker."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from filelock import FileLock, Timeout

from art_hipfire.runs.checksums import TINKER_FILE
from art_hipfire.runs.files import RunError, read_json, writing
from art_hipfire.runs.folder import Run

_SCAN_WAIT_SECONDS = 2


def family(description: Mapping[str, Any]) -> str | None:
    """Return what a run has in common with all of its forks and theirs: the time when the first began."""
    return description.get("forked_from", {}).get("family", description.get("created_at"))


def names_at(description: Mapping[str, Any], step: int) -> set[str]:
    """Return the names under which the run's own model may have sampled the turns logged under a step."""
    former = description.get("former_names", {})
    return {description["name"], *(name for name, last_step in former.items() if step <= last_step)}


def changes_on_resume(stored: Mapping[str, Any], given: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Return the fields of model.json that change when the script which `given` describes resumes a run."""
    changes = {}
    if given["name"] != stored["name"]:
        changes["name"] = given["name"]
        changes["former_names"] = stored.get("former_names", {}) | {stored["name"]: step}
    if stored.get("forked_from", {}).get("step") == step:  # A fork has the config that it first trains with.
        changes["config"] = given["config"]
    return changes


@contextmanager
def fork_lock(run: Run, timeout: float = -1) -> Generator[None]:
    """Hold the lock under which forks are made beside this run. By default, wait for it without limit."""
    lock = FileLock(run.folder.parent / ".fork.lock")
    with writing(run.folder.parent):
        try:
            lock.acquire(timeout)
        except Timeout:
            raise RunError(f"a fork is being made in {run.folder.parent}") from None
    try:
        yield
    finally:
        lock.release()


def tinker_paths_elsewhere(run: Run) -> set[str]:
    """Return the service's paths that the run's relatives name, or steps that a rewind has set aside."""
    own_family = family(run.description())
    files = []
    with fork_lock(run, _SCAN_WAIT_SECONDS):  # An unfinished fork names paths too, but cannot be found.
        for other in Run.find(run.folder.parent):
            with suppress(RunError):  # A run whose description is damaged may be a relative.
                if family(other.description()) != own_family:
                    continue
            if other != run:
                files += other.folder.glob(f"checkpoints/[0-9]*/{TINKER_FILE}")
                # Its rollouts may still sample from these, and it deletes them itself afterwards.
                files += other.deleted_folder.glob("*.json")
            files += other.folder.glob(f"discarded/*/checkpoints/[0-9]*/{TINKER_FILE}")
            if other.rewind_file.exists():  # Its checkpoints are moving between the two places.
                raise RunError(f"{other.folder} is being rewound")
    return {path for paths in map(read_json, files) for path in (paths["state"], paths["sampler"])}
