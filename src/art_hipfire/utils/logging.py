"""Status lines for a notebook, each printed with the time and a label."""

import time
from functools import partial

from art_hipfire.common.text import printable_lines

__all__ = ["dim", "err", "info", "ok", "step", "warn"]


def _print_line(label: str, msg: object) -> None:
    print(f"{time.strftime('%X')} {label:7} {printable_lines(msg)}")


info = partial(_print_line, "info")
step = partial(_print_line, "step")
ok = partial(_print_line, "ok")
warn = partial(_print_line, "warning")
err = partial(_print_line, "error")
dim = partial(_print_line, "")
