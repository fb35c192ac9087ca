"""Runs the cases*.py files beside this one: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
HERE = Path(__file__).parent


@pytest.mark.slow
def test_kernels_agree_with_their_torch_forms():
    # A fresh process, because Triton reads this variable when a kernel is defined.
    env = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n0",
        "--tb=short",
        *map(str, sorted(HERE.glob("cases*.py"))),
    ]
    done = subprocess.run(command, env=env, cwd=HERE.parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
