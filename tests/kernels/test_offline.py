"""Every kernel compiles for AMD and NVIDIA cards that are not there, and fits their shared memory."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hipfire_kernels import ops
from tests.support.engines import engine_of, request, together
from tests.support.networks import random_tokens

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
SHARED_KIB = {"gfx1100": 64, "gfx942": 64, "sm_86": 99, "sm_90": 227}
# gfx942 has the shared memory of gfx1100, which CI compiles for.
TARGETS = [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "gfx942")) for name in SHARED_KIB]


def kernels():
    """The jitted functions that the source launches, or at least never calls from another."""
    texts = {file.stem: file.read_text() for file in (ROOT / "kernels").rglob("gpu/*.py")}
    return {
        f"{module}.{name}"
        for module, text in texts.items()
        for name in re.findall(r"@triton\.jit(?:\([^)]*\))?\ndef (\w+)", text)
        if re.search(rf"\b{name}\[", text)
        or not re.search(rf"(?<!def )\b{name}\(", text if name.startswith("_") else "".join(texts.values()))
    }


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_fits(target):
    command = [sys.executable, "-m", "tests.kernels.offline", target]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = re.findall(r"^(\S+) +(\d+) bytes of shared memory$", done.stdout, re.MULTILINE)
    assert {name for name, _ in compiled} == kernels(), "offline.py must reach every kernel"
    assert [(name, size) for name, size in compiled if int(size) > SHARED_KIB[target] << 10] == []


def test_do_not_specialize_names_only_parameters():
    """Triton ignores any other name, and would then compile one binary for decoding and one for prefill."""
    named = 0
    for file in (ROOT / "kernels").rglob("gpu/*.py"):
        for function in ast.walk(ast.parse(file.read_text())):
            for decorator in getattr(function, "decorator_list", ()):
                for option in getattr(decorator, "keywords", ()):
                    if option.arg.startswith("do_not_specialize"):
                        parameters = {parameter.arg for parameter in function.args.args}
                        assert set(ast.literal_eval(option.value)) <= parameters, function.name
                        named += 1
    assert named


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [96, 160])
def test_every_tile_adds_an_experts_bias_after_the_sum(inputs):
    """Triton moves the bias into a product that takes one round, so a row's bits would follow its batch."""
    from tests.kernels.offline import compiling, empty, floats, gpu

    for rows in (16, 64, 300):
        with compiling("sm_90") as compiled:
            _, routes = gpu.route(floats(rows, 8), 4)
            gpu.grouped_linear(empty(rows, inputs), empty(7, 320, inputs), routes, bias=empty(7, 320))
        assert "math.fma" in compiled[-1].asm["ttir"], rows


@pytest.mark.slow
async def test_the_warm_up_compiles_the_kernels_of_a_plain_draw(checkpoint, monkeypatch):
    """A CPU's engine runs, and each of its draws is also compiled as a GPU would launch it."""
    from tests.kernels.offline import compiling, gpu

    sample = ops.sample

    def also_for_a_gpu(logits, scales, masks, keys, out=None):
        tokens, logprobs = sample(logits, scales, masks, keys, out)
        gpu.sample(logits, scales, masks, keys, tokens, logprobs)
        return tokens, logprobs

    monkeypatch.setattr(ops, "sample", also_for_a_gpu)
    with compiling("sm_90") as compiled, engine_of(checkpoint("llama"), "cpu") as engine:
        runner = engine._core._runner
        await engine.run(lambda: runner._warm_up_draw(torch.ones(3, runner._network.config.hidden)))
        warmed = list(compiled)
        await together(engine, *(request(random_tokens(n), n) for n in range(1, 18)))
    assert warmed and compiled == warmed
