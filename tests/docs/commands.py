"""The commands of a shell block, and how each is checked without being run."""

import argparse
import re
import runpy
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from unittest.mock import patch

import typer

from art_hipfire.cli import app
from art_hipfire.experiment import Experiment
from tests.docs.pages import ROOT


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]
    program: str  # "art-hipfire", a script's path, or another program
    arguments: list[str]


def commands(block):
    for line in block.code.replace("\\\n", " ").splitlines():
        if block.language == "console" and not line.startswith("$ "):
            continue
        if words := shlex.split(line.removeprefix("$ "), comments=True):
            settings = list(takewhile(re.compile(r"\w+=").match, words))
            words = [word for word in words[len(settings) :] if word != "&"]
            yield Command(dict(setting.split("=", 1) for setting in settings), *_without_uv(words))


def _without_uv(words):
    if words[:2] == ["uv", "run"]:
        words = list(dropwhile(lambda word: word in ("--no-sync", "python"), words[2:]))
        words = words[2:] if words[0] == "--extra" else words
    if words[0] == "-m":
        return words[1].replace(".", "/") + ".py", words[2:]
    return words[0], words[1:]


def run_script(path, arguments):
    """As `python PATH ARGUMENTS` would, less the time to import torch again."""
    with patch("sys.argv", [path, *arguments]), patch("sys.path", [str((ROOT / path).parent), *sys.path]):
        try:
            runpy.run_path(str(ROOT / path), run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"{path} {shlex.join(arguments)} exited with {ending.code}"


class _Parsed(BaseException):
    pass


def _then_stop(parse):
    def stopping(*arguments, **options):
        parse(*arguments, **options)
        raise _Parsed

    return stopping


def check_flags(command):
    """Raises unless our own programs accept the arguments. Nothing runs past their parser."""
    if command.program == "art-hipfire":
        name, *arguments = command.arguments
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    elif command.program.endswith(".py"):
        source = (ROOT / command.program).read_text()
        if "Flags.parse(" in source:
            stop = patch.object(Experiment, "parse", classmethod(_then_stop(Experiment.parse.__func__)))
        elif "parse_args(" in source:
            parser = argparse.ArgumentParser
            stop = patch.object(parser, "parse_args", _then_stop(parser.parse_args))
        else:
            assert not command.arguments or "sys.argv" in source, f"{command.program} takes no arguments"
            return
        with stop, suppress(_Parsed):
            run_script(command.program, command.arguments)
