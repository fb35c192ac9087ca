"""Sampling a stored step's turns again, to see that the run on disk is the run that happened."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from art_hipfire.models.lora import Lora
from art_hipfire.runs.base_model import locate_base
from art_hipfire.runs.files import RunError
from art_hipfire.runs.fingerprint import differences, software
from art_hipfire.runs.folder import Run
from art_hipfire.runs.lineage import names_at
from art_hipfire.runs.trajectories import StoredGroup, read_groups, read_software
from art_hipfire.runtime.runtime import Runtime
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.sampling import InvalidSampleError, SampleRequest

_MAX_CONCURRENT_TURNS = 256


@dataclass(frozen=True)
class Replay:
    """The outcome of replaying one step."""

    turns: int
    tokens: int
    foreign: int  # turns of other models, which this run cannot sample
    mismatches: list[str]  # a line for each turn that differs
    changes: list[str]  # differences in the software or the device, which may explain the mismatches


async def replay(run: Run, step: int, device: str | None = None, base_model: str | None = None) -> Replay:
    """Samples a step's stored turns again. It takes no lock, so the run may still be training."""
    description = run.description()
    if "base_model" not in description:
        raise RunError(f"{run.folder} is not a trainable model's run, so it has no weights to replay")
    if description["software"].get("device") == "tinker":
        raise RunError(f"{run.folder} was trained on Tinker, so its weights are not here to replay")
    by_setup, foreign = _stored_turns(run, step, description)
    if not by_setup:
        raise RunError(f"{run.folder} has no stored turns of step {step}; `model.log` stores them")
    model = base_model or locate_base(run)
    mismatches: list[str] = []
    changes: list[str] = []
    for setup, turns in by_setup.items():
        new_mismatches, new_changes = await _replay_turns(run, turns, json.loads(setup), model, device)
        mismatches += new_mismatches
        changes += [change for change in new_changes if change not in changes]
    replayed = [turn for turns in by_setup.values() for turn in turns.values()]
    return Replay(len(replayed), sum(len(turn.ids) for turn in replayed), foreign, mismatches, changes)


def _stored_turns(
    run: Run, step: int, description: Mapping[str, Any]
) -> tuple[dict[str, dict[str, Observation]], int]:
    """The run's own turns by the setup (as JSON) that sampled them, and the count of other models' turns.

    A step's splits may come from either side of a resume, and so from different setups.
    """
    by_setup: dict[str, dict[str, Observation]] = {}
    base_names = description.get("base_names", [description["base_model"]])
    names = names_at(description, step)
    foreign = 0
    group_counts: Counter[str] = Counter()  # A split's groups are numbered through all of its files.
    for file in run.trajectory_files(step):
        setup = json.dumps(read_software(file))
        split = file.parent.name
        groups = read_groups(file)
        for label, turn in _labelled_turns(split, groups, group_counts[split]):
            if turn.model.partition("@")[0] in names or turn.model in base_names:
                by_setup.setdefault(setup, {})[label] = turn
            else:
                foreign += 1
        group_counts[split] += len(groups)
    return by_setup, foreign


async def _replay_turns(
    run: Run, turns: dict[str, Observation], setup: dict[str, str] | None, model: str, device: str | None
) -> tuple[list[str], list[str]]:
    """Loads the model as `setup` says. Returns the mismatches, and how today's setup differs from that."""
    versions = {turn.version for turn in turns.values() if turn.version is not None}
    checkpoints = {version: run.checkpoint_of(version) for version in versions}
    if setup is None:  # An older trajectory file does not record its setup.
        record = run.state(checkpoints[max(versions)].step) if versions else run.description()
        setup = dict(record["software"])
    runtime = Runtime(
        model,
        device=device,
        dtype=setup.get("dtype"),
        kv=setup.get("kv"),
        weights=setup.get("weights"),
        ban_unused=setup.get("unused_ids") == "banned",
        context=max(turn.prompt_length + len(turn.ids) for turn in turns.values()),
        training=False,
    )

    def load_loras() -> dict[int | None, Lora]:
        return {
            version: Lora.load(checkpoint.folder, runtime.network, version)
            for version, checkpoint in checkpoints.items()
        }

    with closing(runtime):
        loras = await runtime.engine.run(load_loras)
        limit = asyncio.Semaphore(_MAX_CONCURRENT_TURNS)

        async def check(turn: Observation) -> str | None:
            async with limit:
                return await _mismatch(runtime, turn, loras.get(turn.version))

        faults = await asyncio.gather(*map(check, turns.values()))
    mismatches = [f"{label}: {fault}" for label, fault in zip(turns, faults, strict=True) if fault]
    return mismatches, differences(setup, software() | runtime.setup)


def _labelled_turns(
    split: str, groups: list[StoredGroup], first_group: int
) -> Iterator[tuple[str, Observation]]:
    for index, group in enumerate(groups, start=first_group):
        for place, member in enumerate(group.members):
            for number, turn in enumerate(member.observations):
                if turn.ids or turn.finish_reason != "aborted":
                    yield f"{split} group {index} member {place} turn {number}", turn


async def _mismatch(runtime: Runtime, turn: Observation, adapter: Lora | None) -> str | None:
    """How the turn differs when it is sampled again, or None if it does not."""
    ids: list[int] = []
    logprobs: list[float] = []
    reshaped_logprobs: tuple[float, ...] = ()
    kept_counts: tuple[int, ...] = ()
    request = SampleRequest(turn.model, turn.prompt_ids, replace(turn.params, max_tokens=len(turn.ids)))
    try:
        async for chunk in runtime.engine.sample(request, adapter):
            ids += chunk.ids
            logprobs += chunk.logprobs
            reshaped_logprobs += chunk.reshaped_logprobs
            kept_counts += chunk.kept_counts
    except InvalidSampleError as error:
        return str(error)
    same_lengths = len(ids) == len(turn.ids) == len(turn.logprobs)
    if not same_lengths and ids == list(turn.ids[: len(ids)]):
        return (
            f"{len(turn.ids)} ids and {len(turn.logprobs)} logprobs are stored, and {len(ids)} were sampled"
        )
    for at, (was, now) in enumerate(zip(turn.ids, ids, strict=False)):
        if was != now:
            return f"token {at} is stored as {was} and was sampled as {now}"
    for at, (was, now) in enumerate(zip(turn.logprobs, logprobs, strict=True)):
        if was != now:
            return f"logprob {at} is stored as {was!r} and was sampled as {now!r}"
    # Older runs do not hold these, and nor do the turns of other samplers.
    if turn.kept_counts and (reshaped_logprobs, kept_counts) != (turn.reshaped_logprobs, turn.kept_counts):
        return "the stored reshaped_logprobs or kept_counts are not those that were sampled"
    return None if _has_valid_end(turn) else "the stored tokens stop before the turn did"


def _has_valid_end(turn: Observation) -> bool:
    """Only a stop string or an abort ends a turn short of both its stop token and its limit."""
    if turn.finish_reason == "length":
        return len(turn.ids) == turn.params.max_tokens
    return turn.ids[-1] in turn.params.stop_ids or not turn.certificate.complete
