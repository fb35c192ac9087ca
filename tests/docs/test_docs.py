"""Each code block is run, or says what it needs and has its imports and flags checked. Links must hold."""

import ast
import itertools
import json
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

import art_hipfire as art
from tests.docs.commands import check_flags, commands
from tests.docs.pages import DATA, NEEDS, PAGES, ROOT, SHELLS, Block, anchors, blocks, links
from tests.docs.reader import Reader
from tests.support import errand


def check(block):
    assert block.language in ("python", *SHELLS, *DATA), f"{block.place} has no language that is known here"
    assert block.needs in (None, *NEEDS), f"{block.place} may need one of {NEEDS}"
    if block.language == "json":
        json.loads(f"{{{block.code}}}" if block.code.startswith('"') else block.code)
    elif block.needs == "clients":  # tests/agents runs these, where that dependency group is installed.
        ast.parse(block.code)
    elif block.language == "python":
        imports = [x for x in ast.walk(ast.parse(block.code)) if isinstance(x, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), block.place, "exec"), {})
    elif block.language in SHELLS:
        for command in commands(block):
            check_flags(command)


def check_link(page, link):
    url = urlsplit(link)
    if not url.scheme:
        target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
        assert target.exists(), f"{page} links to {link}, which is not there"
        assert not url.fragment or url.fragment in anchors(target), f"{page}: {link} has no such heading"


@pytest.mark.parametrize("page", PAGES)
def test_imports_and_flags_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".art").mkdir()
    for block in blocks(page):
        check(block)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(page):
        check_link(page, link)


def test_the_readme_lists_every_page():
    assert set(PAGES) - {"README.md"} <= set(links("README.md"))


@pytest.fixture
def reader(taught, tmp_path, monkeypatch):
    rewards = itertools.count()
    monkeypatch.chdir(tmp_path)
    with Reader(taught) as reader:
        reader.names["own_rollout"] = lambda model: errand.remark(model, next(rewards))
        yield reader


def follow(reader, page):
    for block in blocks(page):
        if block.runs:
            reader.follow(block)


# What a page takes for granted. After the yield, what its blocks must have done.


def readme(reader, monkeypatch):
    yield
    states = sorted(Path(".art/demo/models/brief/checkpoints").glob("*/state.json"))
    assert json.loads(states[-1].read_text())["version"] > 0


def training(reader, monkeypatch):
    backend = errand.new_backend(".art")
    reader.callback(lambda: reader.wait(backend.close()))
    model = reader.wait(errand.new_model(backend, "MODEL"))
    groups = reader.wait(errand.remarks(model, [0, 1], temperature=2))
    reader.names |= {"backend": backend, "model": model, "groups": groups}
    yield
    assert reader.names["result"].metrics["trained/updates"] == 1


def rollouts(reader, monkeypatch):
    backend = errand.new_backend(".art")
    reader.callback(lambda: reader.wait(backend.close()))
    model = reader.wait(errand.new_model(backend, "MODEL"))
    reader.names |= {"backend": backend, "model": model, "tasks": ["Hello!"] * 3}
    yield
    assert len(reader.names["sampled"]) >= 2 and reader.names["result"].step == 1


def agents(reader, monkeypatch):
    """tests/agents runs the rollouts."""
    reader.names["model"] = art.TrainableModel(name="agent", project="demo", base_model="MODEL")
    yield


def sampling(reader, monkeypatch):
    backend = errand.new_backend(".art")
    reader.callback(lambda: reader.wait(backend.close()))
    reader.names["model"] = reader.wait(errand.new_model(backend, "MODEL"))
    yield
    assert reader.names["reply"].usage.completion_tokens


def own_objective(reader, monkeypatch):
    yield from training(reader, monkeypatch)
    assert [row["trained/updates"] for row in step_metrics(reader)] == [1] * 4


def algorithms(reader, monkeypatch):
    """tests/rl/test_algorithms.py checks what the blocks compute."""
    reader.names |= {"rollout": lambda model, task: reader.names["own_rollout"](model), "tasks": range(2)}
    next(training(reader, monkeypatch))
    yield
    assert [row["trained/updates"] for row in step_metrics(reader)] == [1] * 6


def evaluation(reader, monkeypatch):
    next(training(reader, monkeypatch))
    reader.names["tasks"] = ["a", "b"]
    yield
    assert len(reader.names["evaluation"].pairs()) == 8


def step_metrics(reader):
    run = reader.names["model"]._folder()
    return [run.state(step)["metrics"] for step in run.steps()[1:]]


def turns(reader, monkeypatch):
    yield
    assert reader.names["answer"].hipfire["history"] == "appended"


def after_training(reader, monkeypatch):
    follow(reader, "docs/api.md")
    yield


def export(reader, monkeypatch):
    reader.wait(errand.train("MODEL", ".art", steps=1))
    yield
    assert reader.names["reply"].endswith("<|im_end|>")  # the base's own config names another end token


def samplers(reader, monkeypatch):
    import tinker

    reader.serve("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setenv("TINKER_BASE_URL", f"http://127.0.0.1:{reader.port}")
    monkeypatch.setenv("TINKER_API_KEY", "tml-local")
    connect = tinker.ServiceClient  # The page leaves its client open, whose heartbeats would go on.
    monkeypatch.setattr(tinker, "ServiceClient", lambda: reader.enter_context(connect()))
    yield
    assert reader.names["observation"].ids


def pipeline(reader, monkeypatch):
    from tests.api.test_langgraph import agent

    backend = errand.new_backend(".art", context=4096)
    reader.callback(lambda: reader.wait(backend.close()))
    reader.serve("Qwen/Qwen3.5-9B")
    model = art.TrainableModel(name="piped", project="demo", base_model="MODEL")
    asked = (errand.remark(model, 0, text=text, temperature=2) for text in ("Hello!", "Hi"))
    reader.names |= {"art": art, "model": model, "backend": backend, "config": None}
    reader.names |= {
        "scenarios": range(8),
        "held_out": [0],
        "groups": (art.trajectory_group(asked) for _ in "a"),
    }
    reader.names |= {"build_graph": agent, "score": len, "scenario": SimpleNamespace(question="Hello!")}
    yield
    assert reader.wait(model.get_step()) == 1 and len(reader.names["group"]) == 8
    assert all("ruler_score" in member.metrics for member in reader.names["groups"][0])


GIVEN = {
    "README.md": readme,
    "docs/distillation.md": training,
    "docs/agents.md": agents,
    "docs/algorithms.md": algorithms,
    "docs/evaluation.md": evaluation,
    "docs/export.md": export,
    "docs/objective.md": own_objective,
    "docs/pipeline.md": pipeline,
    "docs/rollouts.md": rollouts,
    "docs/runs.md": after_training,
    "docs/samplers.md": samplers,
    "docs/sampling.md": sampling,
    "docs/training.md": training,
    "docs/turns.md": turns,
    "docs/viewer.md": after_training,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(block.runs for block in blocks(page))])
def test_a_reader_can_follow_it(page, reader, monkeypatch):
    with contextmanager(GIVEN[page])(reader, monkeypatch) if page in GIVEN else nullcontext():
        follow(reader, page)


@pytest.mark.parametrize(
    ("language", "code", "needs", "problem"),
    [
        ("", "uv run pytest", None, "no language"),
        ("sh", "uv run pytest", "luck", "may need"),
        ("json", '"a": }', None, "Expecting value"),
        ("python", "from art_hipfire import Nothing", "gpu", "Nothing"),
        ("sh", "uv run art-hipfire serve MODEL --slotz 2", "gpu", "--slotz"),
        ("sh", "uv run examples/shop.py --steps many", "time", "exited with 2"),
        ("sh", "uv run -m benchmarks.fuzz --target none", "time", "exited with 2"),
        ("console", "$ uv run examples/gone.py", "time", "gone.py"),
        ("sh", "make install", None, "nothing runs"),
        ("sh", "uv run benchmarks/divergence.py", None, "small size"),
        ("python", "connect('http://127.0.0.1:9')", None, "needs: service"),
        ("python", "undefined()", None, "undefined"),
    ],
)
def test_control_a_wrong_or_untested_block_fails(reader, language, code, needs, problem):
    block = Block("page:1", language, code, needs)
    with pytest.raises(Exception, match=problem):
        check(block)
        assert block.runs
        reader.follow(block)


@pytest.mark.parametrize("link", ["gone.md", "#gone", "docs/api.md#gone"])
def test_control_a_broken_link_fails(link):
    with pytest.raises(AssertionError, match="gone"):
        check_link("README.md", link)
