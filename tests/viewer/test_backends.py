"""The search, task and evaluation pages, on a run that each backend trained and evaluated."""

import asyncio
import shutil

import pytest
from playwright.sync_api import expect

import art_hipfire as art
from tests.support import errand
from tests.support.evaluation import trained
from tests.viewer.support import chromium, serving, watched_page

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="the page's tests need chromium on the PATH"),
]
expect.set_options(timeout=30_000)


async def study(backend, base_model):
    """Trains one large step, and evaluates the checkpoints before and after it."""

    async def rollout(model, colour):
        choice = await errand.ask(model, f"Paint it {colour}.")
        return art.Trajectory(reward=len(choice.message.content or ""))

    async with backend:
        model = await errand.new_model(backend, base_model, lora_config={"rank": 2})
        groups = await errand.remarks(model, [0, 1, 2])
        result = await backend.train(model, groups, learning_rate=0.1, verbose=False)
        await model.log(groups, split="train", metrics=result.metrics, step=result.step)
        return await art.evaluate(
            model, rollout, errand.COLOURS, checkpoints=[0, 1], samples=2, verbose=False
        )


def locally(base_model, path):
    return asyncio.run(study(errand.new_backend(path), base_model))


def on_ray(base_model, path):
    from art_hipfire.cluster import ClusterBackend

    backend = ClusterBackend(path=path, workers=1, slots=8, context=1024, device="cpu", dtype="float32")
    return asyncio.run(study(backend, base_model))


def on_tinker(base_model, path):
    from art_hipfire.tinker import TinkerBackend
    from tests.support.remotes import KEY, open_rig

    with open_rig(base_model, path.with_name("service")) as rig:
        return asyncio.run(study(TinkerBackend(path=path, base_url=rig.url, tinker_api_key=KEY), rig.model))


def first_difference(before, after):
    """The ids at which two trajectories' samples part, or None."""
    first, second = ([id for turn in one.sampled_turns() for id in turn.ids] for one in (before, after))
    return next(((a, b) for a, b in zip(first, second, strict=False) if a != b), None)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("train", [locally, on_tinker, pytest.param(on_ray, marks=pytest.mark.exhaustive)])
def test_a_backends_run_is_searched_and_its_evaluation_followed_to_a_token(train, checkpoint, tmp_path):
    evaluation = train(checkpoint(), tmp_path / "runs")
    with serving(tmp_path / "runs") as url, chromium() as browser, watched_page(browser) as page:
        page.goto(url)
        expect(page.locator('[data-metric="evaluation"] path.bounds')).to_have_count(1)

        page.get_by_role("link", name="Search").click()
        page.get_by_label("Text").fill("paint it green")
        page.get_by_label("Outcome").select_option("Finished")
        expect(page.locator("#results h3")).to_have_text("4 of 15 rollouts match")

        page.get_by_role("link", name="Evaluations").click()
        reward = page.locator(".evaluation tbody tr").first
        expect(reward.locator("b").first).to_have_text("reward")
        means = [one.metrics["reward"].mean for one in (*evaluation.checkpoints, *evaluation.comparisons)]
        for cell, mean in zip(reward.locator(".estimate").all(), means, strict=True):
            shown = [cell.locator("b").inner_text(), *cell.locator("span").inner_text().split(" to ")]
            assert [*map(float, shown)] == pytest.approx(
                [mean.value, mean.low, mean.high], rel=0.05, abs=1e-9
            )

        page.get_by_role("link", name="Tasks").click()
        page.get_by_label("Split").select_option("eval")
        page.get_by_role("link", name="Paint it red.").click()
        expect(page.locator("tbody .badge")).to_have_text(["same", "same"])
        expect(page.locator(".pair .parting")).to_have_count(2)
        ids = []
        for token in page.locator(".pair .parting").all():
            token.hover()
            ids.append(int(page.locator("#tip .tip-row", has_text="id").locator("b").inner_text()))
        red = [evaluation.rollouts(step)[0][0] for step in (0, 1)]
        assert tuple(ids) == first_difference(*red)


def test_failures_that_a_later_checkpoint_adds_are_shown_beside_its_change(checkpoint, tmp_path):
    async def rollout(model, colour):
        choice = await errand.ask(model, f"Paint it {colour}.")
        trajectory = art.Trajectory(messages_and_choices=[choice], metadata={"task_id": colour})
        if colour == "red" and trajectory.sampled_turns()[0].version:
            raise OSError("out of paint")
        return trajectory

    async def evaluate():
        async with errand.new_backend(tmp_path) as backend:
            model = await trained(backend, await errand.new_model(backend, checkpoint()))
            await art.evaluate(model, rollout, errand.COLOURS, checkpoints=[0, 1], samples=1)

    asyncio.run(evaluate())
    with serving(tmp_path) as url, chromium() as browser, watched_page(browser) as page:
        page.goto(url)
        page.get_by_role("link", name="Evaluations").click()
        expect(page.locator(".evaluation")).to_contain_text("The means leave out rollouts that raised.")
        failing = page.locator(".panel", has_text="1 task failed more often")
        expect(failing.locator("a.task")).to_have_attribute("title", "red")
