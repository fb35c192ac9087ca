"""A thinking budget, a prefill and vLLM's penalties, through the engine, the trainer and replay."""

import art_hipfire as art
from art_hipfire.cli.replay.resample import replay
from tests.support.errand import new_backend, new_model
from tests.support.serving import tokenizer_of

ASK = {"role": "user", "content": "Say something."}


async def reply(model, messages, max_tokens, **extras):
    completion = await model.openai_client().chat.completions.create(
        model=model.get_inference_name(), messages=messages, max_tokens=max_tokens, extra_body=extras
    )
    return completion.choices[0]


async def test_forced_and_prefilled_tokens_are_not_trained_and_the_gap_is_zero(device, checkpoint, tmp_path):
    async def rollout(reward):
        free = await reply(model, [ASK], 4, seed=reward)
        capped = await reply(model, [ASK], 9, seed=reward, thinking_token_budget=4)
        assert capped.token_ids[:4] == free.token_ids and capped.token_ids[4:6] == closing
        begun = [ASK, {"role": "assistant", "content": "Well,"}]
        await reply(model, begun, 5, continue_final_message=True, repetition_penalty=1.3, min_tokens=5)
        return art.Trajectory(reward=reward)

    async with new_backend(tmp_path, device=device) as backend:
        model = await new_model(backend, checkpoint())
        closing = tokenizer_of("qwen3.5").encode("\n</think>")
        groups = await art.gather_trajectory_groups([art.trajectory_group(map(rollout, (0, 1)))])
        metrics = (await backend.train(model, groups, learning_rate=1e-2)).metrics
        await model.log(groups, "train", step=1)
    assert metrics["parity/logprob_gap_max"] == 0
    assert (metrics["trained/tokens"], metrics["trained/forced_tokens"]) == (2 * (4 + 7 + 5), 2 * 2)
    assert groups[0].trajectories[0]._captured[-1].messages[-1].content.startswith("Well,")
    replayed = await replay(model._folder(), 1, device)
    assert (replayed.turns, replayed.mismatches) == (6, [])
