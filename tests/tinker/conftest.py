import pytest
import tinker

from tests.support.remotes import KEY, open_rig


@pytest.fixture(scope="package")
def rig(checkpoint, tmp_path_factory):
    with open_rig(checkpoint(), tmp_path_factory.mktemp("tinker")) as rig:
        yield rig


@pytest.fixture(scope="module")
def service(rig):
    with tinker.ServiceClient(base_url=rig.url, api_key=KEY) as service:
        yield service
