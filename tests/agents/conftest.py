import ast

import pytest

from tests.docs.pages import ROOT, blocks
from tests.support.errand import new_backend, new_model
from tests.support.scripted import ScriptedSampler
from tests.support.serving import thought, tokenizer_of

PAGE = "docs/agents.md"


@pytest.fixture
async def backend(tmp_path):
    async with new_backend(tmp_path, context=4096, slots=32) as backend:
        yield backend


@pytest.fixture
async def model(backend, checkpoint):
    return await new_model(backend, checkpoint())


@pytest.fixture
def sampler(model):
    """Takes the place of the model's weights."""
    scripted = ScriptedSampler(tokenizer_of("qwen3.5"), respond=lambda _: thought("hm", "Yes."), chunk=64)
    model._training().service.pipeline.sampler = scripted
    return scripted


@pytest.fixture
def recipe():
    """`recipe(model, *headings)` runs the page's opening and those sections, and gives their names."""

    def run(model, *headings, port=8000):
        lines = (ROOT / PAGE).read_text().splitlines()
        names = {"model": model, "__name__": "recipe"}
        for block in blocks(PAGE):
            above = lines[: int(block.place.partition(":")[2])]
            heading = next(line for line in reversed(above) if line.startswith("#"))
            if block.language == "python" and (heading == lines[0] or heading.lstrip("# ") in headings):
                code = block.code.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
                exec(compile(ast.parse(code), block.place, "exec"), names)
        return names

    return run
