"""The copies of an adapter that vLLM and SGLang are given."""

from contextlib import AsyncExitStack

import openai
import pytest
from safetensors.torch import load_file, save_file

from art_hipfire.cli.remote import open_remote_runtime
from art_hipfire.local import LocalBackend
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.lora import Lora
from tests.support.errand import ask, new_model, remarks
from tests.support.networks import random_adapter, random_tokens, scorer_of
from tests.support.remotes import TENSORS, FakeSglang, FakeVllm, open_rig

FAKES = {"vllm": FakeVllm, "sglang": FakeSglang}


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    with open_rig(checkpoint("qwen3.5-published"), tmp_path_factory.mktemp("server")) as rig:
        yield rig


def backend_on(kind, fake, path):
    return LocalBackend(path=path, dtype="float32", sampler=kind, sampler_url=fake.url)


@pytest.mark.parametrize("kind", FAKES)
async def test_a_default_adapter_of_a_published_qwen_trains(published, kind, tmp_path):
    async with backend_on(kind, FAKES[kind](published), tmp_path) as backend:
        model = await new_model(backend, published.model)
        for _ in range(2):
            result = await backend.train(model, await remarks(model, [0, 1]), learning_rate=1e-2)
            assert result.metrics["parity/logprob_gap_max"] == 0 < result.metrics["parity/tokens"]
        kinds = {key.split(".")[-3] for key in load_file(f"{result.checkpoint_path}/{TENSORS}")}
    assert {"in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "up_proj"} <= kinds
    assert ("in_proj_a" in kinds) == (kind == "vllm")
    assert not list(tmp_path.rglob(".staging-*"))


async def test_a_loaded_version_outlives_its_checkpoint(rig, tmp_path):
    async with backend_on("vllm", FakeVllm(rig), tmp_path) as backend:
        model = await new_model(backend, rig.model)
        before = await ask(model, name="errand@0", seed=1, logprobs=True)
        await backend.train(model, await remarks(model, [0, 1]))
        await model.delete_checkpoints()
        assert not list(tmp_path.rglob("checkpoints/0000"))
        assert (await ask(model, name="errand@0", seed=1, logprobs=True)).logprobs == before.logprobs


async def serve(stack, kind, fake, folder):
    """The adapter that the service ends up with under `serve --adapter`."""
    runtime = await open_remote_runtime(fake.rig.model, kind, fake.url, None, {"tuned": folder})
    stack.push_async_callback(runtime.disconnect)
    (adapter,) = fake.adapters.values()
    return adapter


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("vllm", ("all-linear", "lm_head")),
        ("sglang", ("in_proj_qkv", "k_proj", "up_proj", "lm_head")),
        ("sglang", ("in_proj_z", "q_proj", "layers.1.mlp.gate_proj")),
    ],
)
async def test_an_adapter_with_the_text_models_names_alone_is_applied(published, kind, targets, tmp_path):
    adapter = random_adapter(published.runtime.network, target_modules=targets)
    adapter.save(tmp_path / "adapter", published.model)
    file = tmp_path / "adapter" / TENSORS
    save_file({key: x.clone() for key, x in load_file(file).items() if "language_model" not in key}, file)
    async with AsyncExitStack() as stack:
        served = await serve(stack, kind, FAKES[kind](published), tmp_path / "adapter")
    scorer, tokens = scorer_of(published.model, "cpu"), random_tokens(9)
    assert scorer.logits(tokens, served).equal(scorer.logits(tokens, adapter))
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


async def test_a_service_that_ignores_the_lm_head_is_found_out(published, tmp_path):
    class Ignoring(FakeVllm):
        """As vLLM 0.35 is without --enable-lora-embedding-modules."""

        def bind(self, folder):
            adapter = super().bind(folder)
            return Lora(adapter.config, {k: x for k, x in adapter.tensors.items() if "lm_head" not in k})

    fake = Ignoring(published)
    adapter = random_adapter(published.runtime.network, target_modules=("up_proj", "lm_head"))
    adapter.save(tmp_path / "adapter", published.model)
    async with AsyncExitStack() as stack:
        with pytest.raises(ModelError, match=r"ignores an adapter on lm_head.*--enable-lora-embedding"):
            await serve(stack, "vllm", fake, tmp_path / "adapter")
    assert not fake.adapters and [path.name for path in tmp_path.iterdir()] == ["adapter"]


async def test_what_sglang_cannot_adapt_is_refused_before_any_rollout(published, tmp_path):
    fake = FakeSglang(published)
    random_adapter(published.runtime.network).save(tmp_path / "adapter", published.model)
    async with backend_on("sglang", fake, tmp_path / "runs") as backend:
        with pytest.raises(ModelError, match="SGLang cannot apply an adapter to in_proj_b"):
            await new_model(backend, published.model, lora_config={"target_modules": ["in_proj_b"]})
    async with AsyncExitStack() as stack:
        with pytest.raises(ModelError, match=r"in_proj_a or in_proj_b.*export --merged"):
            await serve(stack, "sglang", fake, tmp_path / "adapter")
    assert not fake.loads and not list(tmp_path.glob(".served-*"))


async def test_so_is_a_tied_lm_head(published, checkpoint, tmp_path):
    lora = {"target_modules": ["all-linear", "lm_head"]}
    async with backend_on("sglang", FakeSglang(published), tmp_path) as backend:
        with pytest.raises(ModelError, match=r"SGLang cannot apply an adapter to lm_head\."):
            await new_model(backend, checkpoint("qwen3.5-published-tied"), lora_config=lora)


@pytest.mark.slow
async def test_a_run_begun_elsewhere_says_why_sglang_cannot_sample_it(published, tmp_path):
    async with LocalBackend(path=tmp_path, slots=1, context=64) as backend:
        await new_model(backend, published.model)
    async with backend_on("sglang", FakeSglang(published), tmp_path) as backend:
        with pytest.warns(UserWarning, match="resuming"):
            model = await new_model(backend, published.model)
        with pytest.raises(openai.APIStatusError, match="cannot apply an adapter to in_proj_a"):
            await ask(model, client=model.openai_client().with_options(max_retries=0))
