import pytest

from tests.support.errand import new_backend, new_model


@pytest.fixture
async def backend(tmp_path):
    async with new_backend(tmp_path) as backend:
        yield backend


@pytest.fixture
async def model(backend, checkpoint):
    return await new_model(backend, checkpoint())
