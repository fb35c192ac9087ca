"""`art.evaluate` through a Tinker service."""

from art_hipfire.tinker import TinkerBackend
from tests.support.errand import new_model
from tests.support.evaluation import assert_checkpoints_share_noise, trained
from tests.support.remotes import KEY


async def test_checkpoints_share_their_noise(rig, checkpoint, tmp_path):
    async with TinkerBackend(path=tmp_path, base_url=rig.url, tinker_api_key=KEY) as backend:
        model = await new_model(backend, checkpoint(), lora_config={"rank": 4, "alpha": 32})
        await assert_checkpoints_share_noise(await trained(backend, model))
