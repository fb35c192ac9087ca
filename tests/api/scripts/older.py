"""A script in the style of ART's first API."""
# isort: skip_file

import asyncio
import os

import art
import openai
from art.local import LocalBackend
from art.utils import iterate_dataset, limit_concurrency
from pydantic import BaseModel


class Settings(BaseModel):
    learning_rate: float = 1e-3


class Guess(art.Trajectory):
    word: str = ""


@art.retry(exceptions=(openai.LengthFinishReasonError,))
@limit_concurrency(4)
async def rollout(model: art.Model[Settings], word: str) -> Guess:
    trajectory = Guess(
        messages_and_choices=[{"role": "user", "content": f"Spell {word}."}],
        metadata={"step": await model.get_step()},
        reward=0,
        word=word,
    )
    client = openai.AsyncOpenAI(base_url=model.inference_base_url, api_key=model.inference_api_key)
    for _ in range(2):
        async with trajectory.track_duration("model"):
            reply = await client.chat.completions.create(
                model=model.name, messages=trajectory.messages(), max_completion_tokens=4
            )
        trajectory.messages_and_choices += [reply.choices[0], {"role": "user", "content": "Again."}]
        trajectory.reward += len(reply.choices[0].message.content or "")
    await client.close()
    trajectory.log("spelled")
    trajectory.metrics["long"] = trajectory.reward > 20
    return trajectory.finish()


async def main():
    model = art.TrainableModel(
        name="speller", project="port", base_model=os.environ["BASE_MODEL"], config=Settings()
    )
    model._internal_config = art.dev.InternalModelConfig(init_args=art.dev.InitArgs(max_seq_length=512))
    with LocalBackend(in_process=True) as backend:
        await model.register(backend)
        for batch in iterate_dataset(
            ["oak", "elm", "fir"], groups_per_step=2, initial_step=await model.get_step()
        ):
            groups = await art.gather_trajectory_groups(
                (art.TrajectoryGroup(rollout(model, word) for _ in range(4)) for word in batch.items),
                pbar_desc="gather",
                max_exceptions=0.1,
            )
            await model.log(await art.gather_trajectories([rollout(model, "ash")], pbar_desc="val"))
            await model.delete_checkpoints()
            await model.train(
                groups,
                config=art.TrainConfig(learning_rate=model.config.learning_rate),
                _config=art.dev.TrainConfig(scale_rewards=False, ppo=True),
            )


asyncio.run(main())
