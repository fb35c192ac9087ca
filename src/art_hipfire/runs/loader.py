"""`art.load_run`. It is apart from what it returns, so that `import art_hipfire` does not load pyarrow."""

from pathlib import Path
from typing import TYPE_CHECKING

from art_hipfire.runs.folder import Run

if TYPE_CHECKING:
    from art_hipfire.runs.snapshot import RunSnapshot


def load_run(path: str | Path) -> "RunSnapshot":
    """Open a run for reading, also while another process trains it. No lock is taken and nothing is written.

    `path` is a run's folder, or a folder with one run in it.
    """
    from art_hipfire.runs.snapshot import RunSnapshot

    return RunSnapshot(Run(Run.one(path).folder.absolute()))
