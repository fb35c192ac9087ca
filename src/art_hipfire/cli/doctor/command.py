"""`art-hipfire doctor`."""

import asyncio
from typing import Annotated

import typer

from art_hipfire.cli.serve import Kv, Weights
from art_hipfire.common.speculation_settings import DEFAULT_SPECULATE, Speculate
from art_hipfire.common.text import printable_lines
from art_hipfire.runs.fingerprint import software
from hipfire_adapters.sampling import SamplerError


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="As for serve; else a small random one.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32 or bfloat16.")] = None,
    kv: Kv = None,
    weights: Weights = None,
    slots: Annotated[int | None, typer.Option(min=1, help="Sequences sampled at once.")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="The longest sequence, in tokens.")] = None,
    speculate: Annotated[Speculate, typer.Option(help="What drafts tokens ahead.")] = DEFAULT_SPECULATE,
    load: Annotated[bool, typer.Option(help="Fetch the weights and run the checks that need them.")] = True,
    compare: Annotated[bool, typer.Option(help="Compare the logits with transformers'.")] = True,
) -> None:
    """Show whether a model is supported, calls tools and fits in memory. Then check its logprobs."""
    if not model and not load:
        raise typer.BadParameter("--no-load needs a MODEL")
    # These imports are here because torch is slow to import, and --help should be fast.
    from art_hipfire.cli.doctor import report
    from art_hipfire.engine import EngineSettings

    report.show("software", ", ".join(f"{name} {version}" for name, version in software().items()))
    options = report.LoadOptions(device, dtype, kv, weights)
    settings = EngineSettings(slots=slots, context=context, speculate=speculate)
    try:
        if model:
            healthy = asyncio.run(report.examine_model(model, options, settings, load=load, compare=compare))
        else:
            healthy = asyncio.run(report.examine_random_model(options, settings))
    except (ValueError, SamplerError) as error:
        typer.echo(f"error: {printable_lines(error)}", err=True)
        raise typer.Exit(2) from None
    if not healthy:
        raise typer.Exit(1)
