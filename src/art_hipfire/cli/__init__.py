"""The `art-hipfire` command. Each command imports torch only once it runs, so that `--help` is quick."""

import logging

import typer

from art_hipfire.cli.doctor.command import doctor
from art_hipfire.cli.export.command import export
from art_hipfire.cli.fork import fork
from art_hipfire.cli.gate.command import gate
from art_hipfire.cli.quantize.command import quantize
from art_hipfire.cli.replay.command import replay
from art_hipfire.cli.rewind import rewind
from art_hipfire.cli.serve import serve
from art_hipfire.cli.view import view
from art_hipfire.common.text import printable_lines

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class _PrintableFormatter(logging.Formatter):
    """Escapes terminal controls, since a logged traceback may quote a request or a sample."""

    def format(self, record: logging.LogRecord) -> str:
        """The record's lines, with control characters spelled as escapes."""
        return printable_lines(super().format(record))


@app.callback()
def main() -> None:
    """Serve, inspect, replay, fork and export tool-using agents."""
    # No command sets up a handler, so the handler of last resort prints all logs.
    if logging.lastResort:
        logging.lastResort.setFormatter(_PrintableFormatter())


app.command()(serve)
app.command()(view)
app.command()(gate)
app.command()(replay)
app.command()(fork)
app.command()(rewind)
app.command()(export)
app.command()(quantize)
app.command()(doctor)
