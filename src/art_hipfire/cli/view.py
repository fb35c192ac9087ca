"""`art-hipfire view`."""

from pathlib import Path
from typing import Annotated

import typer

from art_hipfire.common.text import printable


def view(
    path: Annotated[
        Path | None,
        typer.Argument(
            exists=True,
            file_okay=False,
            help="A backend's path, a project's folder or one run.",
            show_default=".art",
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8600,
    host: Annotated[str, typer.Option(help="The address to bind.")] = "127.0.0.1",
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Bind beyond loopback, where anyone can read the runs.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="Whose tokenizer to use where a run's base model has moved.")
    ] = None,
) -> None:
    """Show the runs under PATH in a browser: curves, search, tasks, conversations and tokens."""
    import asyncio

    from art_hipfire.server.listening import Listener, bind, is_loopback
    from art_hipfire.viewer.app import create_app

    if not (is_loopback(host) or allow_anonymous):
        reason = f"other machines can reach {host!r}: give --allow-anonymous to let anyone read the runs"
        raise typer.BadParameter(reason, param_hint="--host")
    try:
        sock = bind(host, port)
    except OSError as error:
        raise typer.BadParameter(f"cannot bind {host} port {port}: {error.strerror}") from None
    root = (path or Path(".art")).resolve()

    async def run() -> None:
        async with Listener(create_app(root, host=host, model=model), sock, grace=1) as listener:
            typer.echo(f"Showing {printable(root)} at {listener.url}/")
            await asyncio.Event().wait()

    try:
        asyncio.run(run())
    except KeyboardInterrupt:
        raise typer.Exit(0) from None
