"""What happens to files. Each kind of damage maps a file's bytes to what is left, or to None."""

import codecs
import random
import re
import shlex

from typer.testing import CliRunner

from art_hipfire.cli import app


def cut_short(data, rng):
    return data[: rng.randrange(len(data) - 1)]  # More than the last line end is lost.


def cut_at_a_line(data, rng):
    return data[: data.find(b"\n") + 1]


def zeroed(data, rng):
    size = len(data) // 2
    start = rng.randrange(len(data) - size)
    if not any(data[start : start + size]):  # such as a new optimizer's moments
        start = 0
    return data[:start] + bytes(size) + data[start + size :]


def missing(data, rng):
    return None


def saved_by_an_editor(data, rng):
    return codecs.BOM_UTF8 + data.rstrip(b"\n").replace(b"\n", b"\r\n")


def damage(file, how, seed=0):
    data = how(file.read_bytes(), random.Random(f"{seed} {file.parent.name} {file.name}"))
    file.unlink()
    if data is not None:
        file.write_bytes(data)


def follow(error):
    """Does what the error says."""
    result = CliRunner().invoke(app, shlex.split(re.search(r"`art-hipfire (.*)`", str(error))[1]))
    assert result.exit_code == 0, result.output
