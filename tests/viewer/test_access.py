"""What the viewer serves, and to whom."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.runs.trajectories import StoredTrajectory
from art_hipfire.server.listening import bind
from art_hipfire.viewer.app import create_app
from tests.viewer.support import RUN, STORED, WEATHER, reader, store

REPOSITORY = Path(__file__).parents[2]
STATIC = REPOSITORY / "src" / "art_hipfire" / "viewer" / "static"


@pytest.mark.parametrize(
    ("bound", "header", "status"),
    [
        *(("127.0.0.1", name, 200) for name in ("localhost:9000", "LOCALHOST", "127.0.0.1:8600", "[::1]:1")),
        *(("127.0.0.1", name, 403) for name in ("other.test", "localhost.other.test", "192.0.2.1", "[", "")),
        *(("0.0.0.0", name, 200) for name in ("192.0.2.1:8600", "localhost", socket.gethostname())),
        ("0.0.0.0", "other.test", 403),
        ("box.test", "box.test:8600", 200),
    ],
)
def test_it_answers_only_to_its_own_names(bound, header, status):
    """Nothing is bound or dialled: the app is only told these names."""
    client = TestClient(create_app(STORED, host=bound))
    for path in ("/", "/api/runs"):
        response = client.get(path, headers={"host": header})
        assert response.status_code == status
        assert "default-src 'none'" in response.headers["content-security-policy"]


def test_no_name_leaves_the_folder(tmp_path):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    place, _ = (store(root, StoredTrajectory(reward=1)) for root in (inside, outside))
    get = reader(inside)
    assert get("rollout", **place)["reward"] == 1
    for run in (f"../outside/{RUN}", str(outside / RUN), "", "\0"):
        assert "There is no run" in get("rollout", 404, **place | {"run": run})["error"]
    for split in (f"../../../../../outside/{RUN}/trajectories/train", "*", "."):
        assert "no rollouts in the split" in get("rollout", 404, **place | {"split": split})["error"]
    client = TestClient(create_app(inside), "http://localhost")
    assert {client.get(path).status_code for path in ("/..%2Fapp.py", "/%2E%2E", "/app.py", "/docs")} == {404}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"step": 9}, 404, "Step 9 has no rollouts"),
        ({"group": -1}, 404, "no group -1"),
        ({"rollout": 1}, 404, "no rollout 1"),
        ({"step": "last"}, 400, "step: Input should be a valid integer"),
    ],
)
def test_a_bad_link_is_explained(tmp_path, change, status, words):
    assert (
        words in reader(tmp_path)("tokens", status, **store(tmp_path, StoredTrajectory()) | change)["error"]
    )


def test_the_command_refuses_what_it_cannot_do(tmp_path):
    def refusal(*flags):
        result = CliRunner().invoke(app, ["view", *flags], env={"COLUMNS": "400", "NO_COLOR": "1"})
        assert result.exit_code == 2
        return result.output

    assert "does not exist" in refusal(str(tmp_path / "typo"))
    with bind("127.0.0.1", 0) as taken:
        port = str(taken.getsockname()[1])
        assert f"cannot bind 127.0.0.1 port {port}" in refusal("--port", port)
        assert "give --allow-anonymous" in refusal("--port", port, "--host", "0.0.0.0")


@pytest.mark.slow
def test_the_command_shows_tokens_without_torch_and_changes_no_file(trained):
    def files():
        return {path: path.stat().st_mtime_ns for path in trained.rglob("*")}

    script = "import signal, sys; sys.modules.update(torch=None, transformers=None)\n"
    script += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
    script += "from art_hipfire.cli import app; app()"
    command, before = [sys.executable, "-c", script, "view", trained, "--port", "0"], files()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            with urlopen(f"{url}api/tokens?run={WEATHER}&step=1&split=train&group=2&rollout=0") as response:
                first = json.load(response)["turns"][0]
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stderr.read(), server.wait(), files()) == ("", 0, before)
    assert "<tool_call>" in first["sample"]["texts"] and not first["forced_is_guess"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="building the wheel needs uv on the PATH")
def test_the_page_ships_in_the_wheel(tmp_path):
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, REPOSITORY], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {Path(name).name for name in wheel.namelist() if "art_hipfire/viewer/static/" in name}
    assert shipped == {file.name for file in STATIC.iterdir()} > {"index.html"}
