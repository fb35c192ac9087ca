"""A fork shares its parent's weights on the service, which go with the last checkpoint to name them."""

import json

import torch

from art_hipfire.runs.fork import fork_run
from art_hipfire.runs.rewind import restore_run, rewind_run
from tests.support.errand import new_model, remarks
from tests.support.forking import LAST, outcome, script
from tests.tinker.test_backends import on_tinker, tensors


def copies_on_the_service(rig, run, step):
    """Returns a function that counts the step's state and sampler weights."""
    name = json.loads((run.checkpoint_folder(step) / "tinker.json").read_text())["sampler"].rpartition("/")[2]
    return lambda: len(list(rig.folder.glob(f"*/*/*/{name}")))


async def test_a_fork_equals_its_parent_though_that_has_deleted_the_step(rig, tmp_path):
    async with on_tinker(rig, tmp_path) as backend:
        parent = await script(backend, rig.model)
        copies = copies_on_the_service(rig, parent, 2)
        fork = fork_run(parent, "fork", 2)
        model = await new_model(backend, rig.model, lora_config={"rank": 2})
        await model.delete_checkpoints()
    assert 2 not in parent.steps() and copies() == 2
    async with on_tinker(rig, tmp_path) as backend:
        await script(backend, rig.model, name="fork")
        forked = await new_model(backend, rig.model, "fork", lora_config={"rank": 2})
        await forked.delete_checkpoints()
    assert outcome(fork) == outcome(parent)
    for name in ("adapter_model", "optimizer"):
        torch.testing.assert_close(
            *(tensors(rig, one, LAST, name) for one in (model, forked)), rtol=0, atol=0
        )
    assert copies() == 0


async def test_a_step_that_was_set_aside_keeps_the_weights_that_it_shares(rig, tmp_path):
    async with on_tinker(rig, tmp_path) as backend:
        model = await new_model(backend, rig.model)
        await backend.train(model, [], verbose=False)  # Step 1 names the weights of step 0.
    run = model._folder()
    copies = copies_on_the_service(rig, run, 1)
    discarded = rewind_run(run, 0)
    async with on_tinker(rig, tmp_path) as backend:
        await model.register(backend)
        await backend.train(model, await remarks(model, [0, 1], max_tokens=2), verbose=False)
        await model.delete_checkpoints()
    assert run.steps() == [1] and copies() == 2
    restore_run(run, discarded.name)
    async with on_tinker(rig, tmp_path) as backend:
        await model.register(backend)
        assert (await backend.train(model, await remarks(model, [0, 1], max_tokens=2))).step == 2


async def test_a_fork_leaves_the_weights_that_its_parents_rollouts_may_still_use(rig, tmp_path):
    async def step_and_prune(model):
        groups = await remarks(model, [0, 1], max_tokens=2)
        await model._backend.train(model, groups, verbose=False)
        await model.delete_checkpoints()

    async with on_tinker(rig, tmp_path) as backend:
        parent = await new_model(backend, rig.model)
        copies = copies_on_the_service(rig, parent._folder(), 0)
        fork_run(parent._folder(), "fork")
        await step_and_prune(parent)
        async with on_tinker(rig, tmp_path) as other:
            await step_and_prune(await new_model(other, rig.model, "fork"))
        assert await remarks(parent, [0], name="errand@0", max_tokens=2) and copies() == 2
    assert copies() == 0
