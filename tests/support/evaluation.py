"""What `art.evaluate` must do on every backend."""

import art_hipfire as art
from tests.support.errand import ask, remarks


async def say(model, task, name=None):
    """Two turns. The reward differs whenever the sampled tokens do."""
    trajectory = art.Trajectory(messages_and_choices=[{"role": "user", "content": f"Say {task}."}])
    for _ in range(2):
        choice = await ask(model, messages=trajectory.messages(), name=name, max_tokens=3)
        trajectory.messages_and_choices += [choice, {"role": "user", "content": "Again."}]
        trajectory.reward += sum(choice.token_ids)
    return trajectory


async def trained(backend, model):
    """Makes one step that is large enough to change what the model samples."""
    await backend.train(model, await remarks(model, [0, 1], max_tokens=2), learning_rate=0.1, verbose=False)
    return model


def tokens(evaluation, checkpoint):
    """The sampled ids and logprobs, by task, sample and turn."""
    return [
        [[(turn.ids, turn.logprobs) for turn in trajectory.sampled_turns()] for trajectory in task]
        for task in evaluation.rollouts(checkpoint)
    ]


def versions(evaluation, checkpoint):
    return {
        turn.version
        for task in evaluation.rollouts(checkpoint)
        for one in task
        for turn in one.sampled_turns()
    }


async def assert_checkpoints_share_noise(model):
    """`model` has made one step."""
    evaluation = await art.evaluate(model, say, ["a", "b"], checkpoints=[1, "latest", 0, "base"], samples=2)
    assert tokens(evaluation, 1) == tokens(evaluation, "step 1 (2)") != tokens(evaluation, 0)
    assert tokens(evaluation, 0) == tokens(evaluation, "base")  # A new adapter adds nothing.
    assert [versions(evaluation, step) for step in (0, 1)] == [{0}, {1}]
    itself, earlier, _ = (comparison.metrics["reward"] for comparison in evaluation.comparisons)
    assert (itself.mean.value, itself.mean.low, itself.mean.high, itself.better, itself.worse) == (
        0,
        0,
        0,
        [],
        [],
    )
    assert earlier.better or earlier.worse
    first_seeds = [
        [one.sampled_turns()[0].params.seed for task in evaluation.rollouts(step) for one in task]
        for step in (0, 1)
    ]
    assert first_seeds[0] == first_seeds[1] and len(set(first_seeds[0])) == 4
    return evaluation
