"""The `art-hipfire` command. Each command imports torch only once it runs, so that `--help` is quick."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Serve, inspect and replay tool-using agents."""
