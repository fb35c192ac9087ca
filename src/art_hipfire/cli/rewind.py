"""`art-hipfire rewind`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from art_hipfire.cli.arguments import RunFolder
from art_hipfire.common.text import printable, printable_lines
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.retention import missing_references


def rewind(
    run: RunFolder,
    step: Annotated[int | None, typer.Option(min=0, help="The step to go back to.")] = None,
    restore: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Bring back the steps in this folder of the run's discarded/."),
    ] = None,
) -> None:
    """Set aside everything after a step, so that the run resumes from there. Nothing is deleted."""
    if (step is None) == (restore is None):
        raise typer.BadParameter("give either --step or --restore")
    from art_hipfire.runs.rewind import restore_run, rewind_run  # This imports pyarrow.

    try:
        found = Run.one(run)
        if restore is not None:
            target = restore_run(found, restore.name)
        elif step is not None:
            target = rewind_run(found, step)
            warn_of_missing_references(found, step)
    except RunError as error:
        typer.echo(f"error: {printable_lines(error)}", err=True)
        raise typer.Exit(2) from None
    typer.echo(printable(f"{found.folder} is at step {found.steps()[-1]}."))
    if target:
        command = shlex.join(["art-hipfire", "rewind", str(found.folder), "--restore", target.name])
        which = "The steps that it had in their place" if restore else "The later steps"
        typer.echo(printable(f"{which} are in {target}. To get them back, run `{command}`."))
    elif restore is None:
        typer.echo("It has nothing later to set aside.")


def warn_of_missing_references(run: Run, step: int) -> None:
    """Say which deleted steps the script will ask for if it goes on from `step` as it was."""
    from art_hipfire.runs.rewind import describe_steps

    missing = missing_references(run, step)
    if missing:
        typer.echo(
            f"warning: step {step} was trained with a KL reference or a teacher whose checkpoints have been "
            f"deleted ({describe_steps(missing)}), so the script must name another.",
            err=True,
        )
