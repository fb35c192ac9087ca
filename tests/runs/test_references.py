"""`delete_checkpoints` spares each step that a run is known to need as a teacher or a KL reference."""

import pytest

from art_hipfire.pipeline_trainer import PipelineTrainer
from tests.support.errand import new_backend, new_model


@pytest.fixture
async def model(checkpoint, tmp_path):
    """It has the steps 0 to 4."""
    async with new_backend(tmp_path) as backend:
        model = await new_model(backend, checkpoint("qwen3"))
        for _ in range(4):
            await backend.train(model, [])
        yield model


async def left_by_pruning(model, **options):
    await model.delete_checkpoints(**options)
    return model._folder().steps()


async def test_a_pipeline_needs_its_references_before_its_first_step(model):
    async def prune(model, step, config):
        await model.delete_checkpoints()

    backend = model._backend
    trainer = PipelineTrainer(
        model, backend, None, [], None, prune, teacher="errand@1", kl_penalty_step_lag=1
    )
    assert await left_by_pruning(model, keep=[0]) == [0, 1, 3, 4]
    await trainer.train()
    assert model._folder().steps() == [1, 3, 4]
    await backend.train(model, [])
    await backend.close()
    assert await left_by_pruning(model) == [1, 4, 5]


async def test_references_outlast_a_resume_and_steps_that_do_not_use_them(model):
    backend = model._backend
    folder = model._folder().checkpoint_folder(1)
    await backend.train(model, [], teacher=folder, kl_penalty_coef=0.1, kl_penalty_reference_step=2)
    await backend.close()
    await model.register(backend)
    await backend.train(model, [])
    assert await left_by_pruning(model) == [1, 2, 6]
    await backend.train(model, [], kl_penalty_coef=0.1, kl_penalty_reference_step=6)
    assert await left_by_pruning(model) == [1, 6, 7]


async def test_a_step_that_teaches_another_run_is_kept(model):
    backend = model._backend
    first, second = [await new_model(backend, model.base_model, name) for name in ("first", "second")]
    await backend.train(first, [], teacher="errand@1")
    await backend.train(second, [], teacher=str(model._folder().checkpoint_folder(3)))
    await backend.close()
    assert await left_by_pruning(model) == [1, 3, 4]
    assert await left_by_pruning(first) == [1]
