"""`art-hipfire replay`."""

import asyncio
from typing import Annotated

import typer

from art_hipfire.cli.arguments import RunFolder
from art_hipfire.common.text import printable, printable_lines
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run

_SHOWN = 10


def replay(
    run: RunFolder,
    step: Annotated[int, typer.Option(min=0, help="The step under which the turns were logged.")],
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.")] = None,
    model: Annotated[str | None, typer.Option(help="Where the base model is now, if it has moved.")] = None,
) -> None:
    """Sample a step's turns again and compare tokens and logprobs. Exits with 1 if any differ."""
    try:
        found = Run.one(run)
        from art_hipfire.cli.replay.resample import replay as sample_again

        result = asyncio.run(sample_again(found, step, device, model))
    except (RunError, ValueError) as error:
        typer.echo(f"error: {printable_lines(error)}", err=True)
        raise typer.Exit(2) from None
    for line in result.mismatches[:_SHOWN]:
        typer.echo(printable(line))
    if result.foreign:
        typer.echo(f"{result.foreign} turns of other models were not replayed")
    if result.mismatches:
        if result.changes:
            typer.echo(f"this may be why: {printable('; '.join(result.changes))}")
        typer.echo(f"step {step}: {len(result.mismatches)} of {result.turns} turns differ")
        raise typer.Exit(1)
    typer.echo(f"step {step}: all {result.turns} turns ({result.tokens} tokens) and their logprobs are equal")
