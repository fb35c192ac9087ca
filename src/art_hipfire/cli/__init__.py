"""The `art-hipfire` command. Each command imports torch only once it runs, so that `--help` is quick."""

import typer

from art_hipfire.cli.doctor import doctor
from art_hipfire.cli.gate import gate
from art_hipfire.cli.quantize import quantize
from art_hipfire.cli.replay import replay
from art_hipfire.cli.serve import serve
from art_hipfire.cli.view import view

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Serve, inspect and replay tool-using agents."""


app.command()(serve)
app.command()(view)
app.command()(gate)
app.command()(replay)
app.command()(quantize)
app.command()(doctor)
