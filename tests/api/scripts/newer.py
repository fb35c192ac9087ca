"""A script in the style of ART 0.5.23."""
# isort: skip_file

import asyncio
import os

import art
from art.local import LocalBackend
from art.utils.sft import create_sft_dataset_iterator


async def agent(model, word):
    reply = await model.openai_client().chat.completions.create(
        model=model.get_inference_name(),
        messages=[{"role": "user", "content": f"Spell {word}."}],
        max_tokens=4,
    )
    art.current_trajectory(require=True).reward = len(reply.choices[0].message.content or "")


async def main():
    model = art.TrainableModel(
        name="speller",
        run_name="first-try",
        project="port",
        base_model=os.environ["BASE_MODEL"],
        lora_config=art.LoRAConfig(rank=4, alpha=8, target_modules=["q_proj", "down_proj"]),
    )
    async with LocalBackend(path=".art") as backend:
        await model.register(backend)
        messages = [{"role": "user", "content": "Spell yew."}, {"role": "assistant", "content": "y e w"}]
        for chunk in create_sft_dataset_iterator([art.Trajectory(messages_and_choices=messages)] * 3):
            await model.train_sft(chunk.trajectories, chunk.config)
        for _ in range(await model.get_step(), 3):
            groups = await art.gather_trajectory_groups(
                art.trajectory_group(
                    [art.trajectory(agent(model, word)) for _ in range(4)], return_exceptions=True
                )
                for word in ("oak", "elm")
            )
            result = await backend.train(
                model, groups, learning_rate=1e-3, loss_fn="cispo", kl_penalty_coef=0.01
            )
            await model.log(groups, metrics=result.metrics, step=result.step, split="train")


asyncio.run(main())
