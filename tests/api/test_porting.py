"""Scripts that are written for ART run once their imports are changed."""

import re
from pathlib import Path

import pytest

from art_hipfire.runs.folder import Run


@pytest.mark.parametrize(
    ("script", "folder", "steps"), [("older", "speller", [1, 2]), ("newer", "first-try", [2, 3])]
)
def test_only_the_imports_change(checkpoint, tmp_path, monkeypatch, script, folder, steps):
    source = (Path(__file__).parent / "scripts" / f"{script}.py").read_text()
    source = re.sub(r"(?m)^import art$", "import art_hipfire as art", source)
    source = re.sub(r"(?m)^from art\.", "from art_hipfire.", source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BASE_MODEL", checkpoint("qwen2.5"))
    exec(compile(source, script, "exec"), {"__name__": "__main__"})
    rows = [row for row in Run.at(".art", "port", folder).history() if "train/reward" in row]
    assert [row["step"] for row in rows] == steps
    for row in rows:
        assert row["trained/updates"] == 1 and row["parity/tokens"] > 0
        assert (
            row["parity/logprob_gap_max"] == row["history/rebuilt_turns"] == row["train/exception_rate"] == 0
        )
