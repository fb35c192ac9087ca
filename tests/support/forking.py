"""A script for any backend, which depends on all that a fork must carry over."""

import art_hipfire as art
from tests.support.errand import new_model, remarks

LAST = 4
LORA = {"rank": 2}
_LESSON = [{"role": "user", "content": "Say something."}, {"role": "assistant", "content": "Yes."}]


async def script(backend, base_model, learning_rate=1e-2, **fields):
    """SFT, and then RL against the SFT step, on tasks that follow from a position. Step 3 is a tie."""
    model = await new_model(backend, base_model, lora_config=LORA, **fields)
    await model.train_sft([{"messages": _LESSON}], art.TrainSFTConfig(learning_rate=1e-2), verbose=False)
    while (step := await model.get_step()) < LAST:
        task = await model.get_position() or 0
        groups = await remarks(model, [step == 2, 1], text=f"Say {task}.", max_tokens=3)
        settings = {"learning_rate": learning_rate, "kl_penalty_reference_step": 1, "kl_penalty_coef": 0.1}
        result = await backend.train(model, groups, position=task + 7, verbose=False, **settings)
        await model.log(groups, "train", metrics=result.metrics)
    return model._folder()


def outcome(run):
    """Every logged token, logprob and figure, apart from timings and cache hits."""
    loaded = art.load_run(run.folder)
    varying = ("time/", "throughput/", "recorded_at", "sampled/cached_share", "train/duration")
    rows = [
        {key: value for key, value in row.items() if not key.startswith(varying)} for row in loaded.history()
    ]
    turns = [
        (one.step, one.advantage, turn.version, turn.params.seed, turn.prompt_ids, turn.ids, turn.logprobs)
        for one in loaded.trajectories()
        for turn in one.observations
    ]
    assert rows and turns
    return rows, turns
