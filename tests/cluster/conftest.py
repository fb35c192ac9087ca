import os
import subprocess
import sys

import pytest
import torch


@pytest.fixture(scope="module")
def one_thread():
    """As each worker has, so that this process computes the same bits."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def shared_bytecode(tmp_path_factory):
    """Where Python may keep none, each of a dozen workers would compile torch and transformers again."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        # A Ray node dies if its agent takes 15 s to start, which it can while five processes compile Ray.
        subprocess.run([sys.executable, "-c", "import ray.dashboard.agent"], check=True)
        yield
