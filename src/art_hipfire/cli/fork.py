"""`art-hipfire fork`."""

from typing import Annotated

import typer

from art_hipfire.cli.arguments import RunFolder
from art_hipfire.cli.rewind import warn_of_missing_references
from art_hipfire.common.text import printable, printable_lines
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run


def fork(
    run: RunFolder,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new run's name.")],
    step: Annotated[
        int | None, typer.Option(min=0, help="The step to go on from. The latest if omitted.")
    ] = None,
) -> None:
    """Start a new run beside RUN, with its weights, optimizer, position and history up to a step."""
    from art_hipfire.runs.fork import fork_run  # This imports pyarrow.

    try:
        parent = Run.one(run)
        made = fork_run(parent, name, step)
        step = made.steps()[-1]
        warn_of_missing_references(made, step)
    except (RunError, ValueError) as error:
        typer.echo(f"error: {printable_lines(error)}", err=True)
        raise typer.Exit(2) from None
    typer.echo(printable(f"{made.folder} is a fork of {parent.folder} at step {step}."))
    typer.echo(printable(f"To train it, give the script's TrainableModel run_name={name!r}."))
    typer.echo("The examples take that name as --run-name.")
