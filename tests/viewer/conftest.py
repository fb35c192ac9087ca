import asyncio

import pytest

from tests.viewer import support


@pytest.fixture(scope="session")
def trained(taught, tmp_path_factory):
    """A folder with a real run of one step. `support.train` says what its groups hold."""
    root = tmp_path_factory.mktemp("viewer")
    asyncio.run(support.train(taught, root))
    return root
