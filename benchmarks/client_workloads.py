"""Workloads that are driven as a script drives them: by the OpenAI client, a gather and `backend.train`."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import workloads as w
from random_model import ServedModel
from workloads import Figures, RolloutWorkload

import art_hipfire as art
from art_hipfire.cli.gate.script import TOOLS
from art_hipfire.engine.core import COUNTERS
from art_hipfire.models.tokens import common_prefix

_BETWEEN_TURNS = "<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<think>\n"
_NO_THINKING = "\n</think>\n\n"
_batches = itertools.count()


class Batch:
    """One batch of a workload, with texts that no other batch has. The template's tokens count as prompt.

    With `strict`, the shared prompt lists strict tools, and every token is drawn under their grammar. A
    random model does not stop reasoning by itself, so a quarter of the turns have no reasoning and make call
    after call. A reply that is cut off releases no call, so a tool's result comes as a user's message.
    """

    def __init__(
        self, served: ServedModel, workload: RolloutWorkload, strict: bool = False, number: int | None = None
    ) -> None:
        """Batches with the same `number` have the same texts."""
        self._served = served
        self._workload = workload
        self._number = next(_batches) if number is None else number
        tools = list(TOOLS[-workload.tools :]) if strict else None
        self._options = {"tools": tools, "tool_choice": "required"} if strict else {}

        tokenizer = served.runtime.tokenizer
        self._gap = len(tokenizer.encode(_BETWEEN_TURNS))
        self._gap_before_calls = len(tokenizer.encode(_BETWEEN_TURNS + _NO_THINKING))
        first = served.words[0]
        roles = ("system", "user") if workload.shared else ("user",)
        messages = [{"role": role, "content": first} for role in roles]
        text = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
        before, _, after = text.rpartition(f"user\n{first}")
        opening = len(tokenizer.encode(f"{before}user\n"))
        self._own_words = workload.own - len(tokenizer.encode(after)) - (0 if workload.shared else opening)
        self._system = []
        if workload.shared:
            self._system = [{"role": "system", "content": self._text(workload.shared - opening + 1)}]

    def group(self, group: int, tool_seconds: tuple[float, float] | None = None) -> Any:
        """The awaitable of one group. Each tool takes a uniform time within `tool_seconds`."""
        messages = [*self._system, {"role": "user", "content": self._text(self._own_words, group)}]
        members = range(self._workload.members)
        return art.trajectory_group(
            self._rollout(messages, group, member, tool_seconds) for member in members
        )

    def check(self, groups: Sequence[art.TrajectoryGroup]) -> None:
        """Asserts that each prompt and reply has the workload's length, and that histories only grew."""
        workload = self._workload
        for number, group in enumerate(groups):
            assert len(group.trajectories) == workload.members
            for member, trajectory in enumerate(group):
                turns = trajectory.sampled_turns()
                assert [len(turn.ids) for turn in turns] == workload.lengths(number, member)
                assert len(turns[0].prompt_ids) == workload.shared + workload.own
                for turn, later in itertools.pairwise(turns):
                    history = (*turn.prompt_ids, *turn.ids)
                    assert tuple(later.prompt_ids)[: -workload.result] == history, later.history_reason

    async def _rollout(
        self, messages: list[Any], group: int, member: int, tool_seconds: tuple[float, float] | None
    ) -> art.Trajectory:
        model = self._served.model
        trajectory = art.Trajectory(messages_and_choices=list(messages), reward=member % 2)
        for turn, length in enumerate(self._workload.lengths(group, member)):
            calls = bool(self._options) and turn > 0 and (group + member + turn) % 3 == 0
            if turn:
                if tool_seconds:
                    await asyncio.sleep(random.Random(str((group, member, turn))).uniform(*tool_seconds))
                count = self._workload.result - (self._gap_before_calls if calls else self._gap)
                result = {"role": "user", "content": self._text(count, group, member, turn)}
                trajectory.messages_and_choices.append(result)
            reply = await model.openai_client().chat.completions.create(
                model=model.get_inference_name(),
                messages=trajectory.messages(),
                max_tokens=length,
                extra_body={"chat_template_kwargs": {"enable_thinking": False}} if calls else None,
                **self._options,
            )
            trajectory.messages_and_choices.append(reply.choices[0])
        return trajectory

    def _text(self, tokens: int, *seed: int) -> str:
        assert tokens > 0, "the template alone is longer than the workload's prompt"
        return " ".join(random.Random(str((self._number, seed))).choices(self._served.words, k=tokens))


async def rollouts(
    served: ServedModel, name: str, workload: RolloutWorkload, strict: bool = False, number: int | None = None
) -> tuple[Figures, list[art.TrajectoryGroup]]:
    """Samples a batch from an empty cache. Returns its figures, with the engine's, and its groups."""
    await served.empty_cache()
    batch = Batch(served, workload, strict, number)
    before = served.runtime.stats()
    start = time.perf_counter()
    groups = await art.gather_trajectory_groups(map(batch.group, range(workload.groups)), pbar_desc=None)
    seconds = time.perf_counter() - start
    counts = {key: value - before.get(key, 0) for key, value in served.runtime.stats().items()}
    print(f"{name} sampled in {seconds:.2f} s", flush=True)

    batch.check(groups)
    turns = [trajectory.sampled_turns() for group in groups for trajectory in group]
    distinct = _distinct_tokens([(*own[-1].prompt_ids, *own[-1].ids) for own in turns])
    prefilled = counts["prompt_tokens"] - counts["cached_tokens"]
    assert counts["sampled_tokens"] == workload.sampled_tokens, counts
    # Two prompts may share the template's opening, and two replies their first tokens.
    assert 0.97 <= distinct / (workload.prompt_tokens + workload.sampled_tokens) <= 1, distinct
    assert prefilled >= 0.97 * workload.prompt_tokens, f"only {prefilled} prompt tokens were computed"
    figures = {
        "sampling_s": seconds,
        "sampled_tokens": workload.sampled_tokens,
        "forced_tokens": sum(turn.logprobs.count(0.0) for own in turns for turn in own),
        "prefilled_tokens": prefilled,
        "distinct_tokens": distinct,
    }
    figures |= {f"engine/{key}": value for key, value in counts.items() if key in COUNTERS}
    return {f"{name}_{key}": value for key, value in figures.items()}, groups


async def update(served: ServedModel, name: str, groups: list[art.TrajectoryGroup]) -> Figures:
    """All of `backend.train`, from the groups to the checkpoint."""
    start = time.perf_counter()
    metrics = (await served.backend.train(served.model, groups, verbose=False)).metrics
    seconds = time.perf_counter() - start
    assert metrics["trained/updates"] == 1, metrics
    assert metrics["trained/tokens"] + metrics["trained/forced_tokens"] == metrics["sampled/tokens"], metrics
    assert metrics["parity/tokens"] >= metrics["trained/tokens"], metrics
    return {
        f"{name}_update_s": seconds,
        f"{name}_update_tokens": metrics["prefix_tree/tokens"],
        f"{name}_gap": metrics["parity/logprob_gap_max"],
    }


async def stories(served: ServedModel, groups: int, length: int) -> Figures:
    """Groups with four turns of up to `length` tokens, for a model so small that the host is the limit."""
    model = served.model
    tokens = 0

    async def rollout(task: int, member: int) -> art.Trajectory:
        nonlocal tokens
        question = {"role": "user", "content": f"Tell a very long story about town {task}."}
        trajectory = art.Trajectory(messages_and_choices=[question], reward=member)
        for turn in range(4):
            reply = await model.openai_client().chat.completions.create(
                model=model.get_inference_name(), messages=trajectory.messages(), max_tokens=length
            )
            tokens += reply.usage.completion_tokens
            go_on = {"role": "user", "content": f"Go on with the story, part {turn}."}
            trajectory.messages_and_choices += [reply.choices[0], go_on]
        return trajectory

    await served.empty_cache()
    start = time.perf_counter()
    await art.gather_trajectory_groups(
        (art.trajectory_group(rollout(task, member) for member in range(w.GROUP)) for task in range(groups)),
        pbar_desc=None,
    )
    return {"small_model_tok_s": tokens / (time.perf_counter() - start), "small_model_tokens": tokens}


def _distinct_tokens(sequences: list[w.Ids]) -> int:
    """The size of the sequences' prefix tree."""
    pairs = itertools.pairwise(np.array(ids, np.int32) for ids in [(), *sorted(sequences)])
    return sum(len(later) - int(common_prefix(earlier, later)) for earlier, later in pairs)
