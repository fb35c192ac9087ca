"""Follows a page as its reader would, in an empty folder, with a small model and for a few steps."""

import ast
import asyncio
import inspect
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import httpx2
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.server.listening import bind
from tests.docs.commands import Command, commands, run_script
from tests.docs.pages import ROOT

_WARM_START = [
    "--steps",
    "2",
    "--validation",
    "1",
    "--groups",
    "1",
    "--group-size",
    "2",
    "--sft-updates",
    "1",
]
# Added to a script's flags; the later of two wins.
SMALLER = {
    "examples/shop.py": ["--steps", "1", "--group-size", "2"],
    "examples/sql_agent.py": _WARM_START,
    "examples/treasure.py": _WARM_START,
    "examples/train_file_agent.py": _WARM_START[:-2],
    "benchmarks/fuzz.py": ["--cases", "2"],
}
# A folder of the same name comes before the Hub.
MODELS = (
    "MODEL",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen3.5-4B",
    "Qwen/Qwen3.5-9B",
)


class _FillRollouts(ast.NodeTransformer):
    """`...` in a function stands for the reader's own rollout."""

    def visit_Expr(self, node):
        if isinstance(node.value, ast.Constant) and node.value.value is ...:
            return ast.parse("return await own_rollout(model)").body[0]
        return node


class Reader(ExitStack):
    """A page's Python blocks share `names`, and its servers run until it ends."""

    def __init__(self, model):
        super().__init__()
        for name in map(Path, MODELS):
            name.parent.mkdir(exist_ok=True)
            name.symlink_to(model)
        with bind("127.0.0.1", 0) as free:
            self.port = free.getsockname()[1]
        self.names = {"__name__": "__main__"}
        self.wait = self.enter_context(asyncio.Runner()).run

    def follow(self, block):
        code = block.code.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")
        others = set(re.findall(r"\w+://[\w.:-]+", code)) - {f"http://127.0.0.1:{self.port}"}
        assert not others, f"{block.place} reaches {others}: mark it with <!-- needs: service -->"
        if block.language == "python":
            return self._execute(block.place, code.replace("max_steps=500", "max_steps=1"))
        for command in commands(replace(block, code=code)):
            with patch.dict(os.environ, command.environment):
                self.run(command)

    def run(self, command):
        program, arguments = command.program, command.arguments
        if program == "art-hipfire" and arguments[0] in ("serve", "view"):
            self._start(arguments)
        elif program == "art-hipfire":
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
        elif program.endswith(".py"):
            assert program in SMALLER, f"give {program} a small size here, or mark its block"
            run_script(program, [*arguments, *SMALLER[program]])
        else:
            line = " ".join([program, *arguments])
            in_ci = f"uv run {line}" in (ROOT / ".ci/run").read_text().splitlines()
            assert in_ci or line == ".ci/run", f"nothing runs `{line}`: mark its block"

    def serve(self, model):
        self.run(Command({}, "art-hipfire", ["serve", model]))

    def _execute(self, place, code):
        tree = ast.fix_missing_locations(_FillRollouts().visit(ast.parse(code)))
        with patch("sys.argv", [place]):
            result = eval(compile(tree, place, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), self.names)
        if inspect.iscoroutine(result):
            self.wait(result)

    def _start(self, arguments):
        command = [sys.executable, "-c", "from art_hipfire.cli import app; app()", *arguments]
        options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
        process = self.enter_context(subprocess.Popen([*command, "--port", str(self.port)], **options))
        self.callback(process.kill)
        assert any(f"127.0.0.1:{self.port}" in line for line in process.stdout), "it ended before it listened"
        route = "/health" if arguments[0] == "serve" else "/"
        httpx2.get(f"http://127.0.0.1:{self.port}{route}", timeout=60, trust_env=False).raise_for_status()
