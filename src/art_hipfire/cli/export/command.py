"""`art-hipfire export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from art_hipfire.cli.arguments import RunFolder
from art_hipfire.common.text import printable, printable_lines
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run

if TYPE_CHECKING:
    from art_hipfire.cli.export.check import ExportCheck


def export(
    run: RunFolder,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that is new or empty.")],
    step: Annotated[
        int | None, typer.Option(min=0, help="The step to export.", show_default="latest")
    ] = None,
    merged: Annotated[bool, typer.Option("--merged", help="Write the whole model, not the adapter.")] = False,
    dtype: Annotated[
        str | None, typer.Option(help="Of merged weights: bfloat16 or float32.", show_default="the base's")
    ] = None,
    check: Annotated[bool, typer.Option(help="Reload OUT in transformers and compare logprobs.")] = True,
    device: Annotated[str | None, typer.Option(help="For the check, such as cpu or cuda:1.")] = None,
    model: Annotated[str | None, typer.Option(help="Where the base model is now, if it has moved.")] = None,
) -> None:
    """Write a step's adapter or merged model, with its tokenizer, chat template and a model card."""
    out = out.expanduser().absolute()
    try:
        stored_run = Run.one(run)
        # These import torch, which is slow, so a mistake in RUN is reported first.
        from art_hipfire.export.folder import export_run, find_checkpoint
        from art_hipfire.models.formats.source import model_file
        from art_hipfire.models.loading import pick_device

        pick_device(device)  # Report a mistake in this flag before the work, and not after it.
        step = find_checkpoint(stored_run, step).step
        base_model = _locate_base(stored_run, model)
        checkpoint = export_run(stored_run, base_model, out, step=step, merged=merged, dtype=dtype)
    except (OSError, RunError, ValueError) as error:
        typer.echo(f"error: {printable_lines(error)}", err=True)
        raise typer.Exit(2) from None
    typer.echo(printable(f"Wrote the {'merged model' if merged else 'adapter'} of step {step} to {out}"))
    if not check:
        return
    if model_file(base_model):
        typer.echo("Not checked: transformers cannot load the run's base, which is a hipfire model file.")
        return
    try:
        from art_hipfire.cli.export.check import check_export

        typer.echo(_report(check_export(stored_run, checkpoint, base_model, out, device)))
    except (OSError, RunError, RuntimeError, ValueError) as error:  # torch's OOM error is a RuntimeError.
        typer.echo(f"error: the export is whole, but checking it failed: {printable_lines(error)}", err=True)
        raise typer.Exit(1) from None


def _locate_base(run: Run, given: str | None) -> str:
    """The run's base model, or `given` if it has the same content."""
    from art_hipfire.runs.base_model import BaseModelRef, locate_base

    stored = run.description()
    if given is None:
        try:
            return locate_base(run)
        except RunError as error:
            raise RunError(f"{error}\nIf the base model is elsewhere now, name it with --model.") from error
    base = BaseModelRef.find(given, run, stored)
    if "base_files" in stored:  # Without digests, there is nothing to compare the content with.
        try:
            base.check(run, stored)
        except RunError as error:
            # The message ends with advice on resuming the run, which does not apply to an export.
            reason = str(error).rpartition("; ")[0] or error
            raise RunError(f"{reason}; --model must name a copy of the run's base model") from error
    return base.source


def _report(check: "ExportCheck") -> str:
    scored = (
        f"{check.stored_turns} stored turns" if check.stored_turns else "a sentence (no turns are stored)"
    )
    report = (
        f"Logprob distance from the run's model, on {check.tokens} tokens of {scored}, in {check.dtype}:\n"
        f"  the export in transformers: mean {check.mean_gap:.2g}, max {check.max_gap:.2g}\n"
        f"  the untrained base:         mean {check.base_mean_gap:.2g}"
    )
    if check.quantization:
        report += (
            f"\nThe step was trained with {' '.join(check.quantization)}, which transformers does not apply, "
            "so the first distance includes that rounding."
        )
    if check.used_grammar:
        report += (
            "\nThe run sampled under a grammar, whose forced tokens are not trained: "
            "serve the export with the same tool_choice, strict tools or response_format."
        )
    return report
