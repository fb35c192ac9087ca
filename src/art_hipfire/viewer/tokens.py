"""A rollout token by token: what each turn's prompt added, and what was sampled after it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.tokens import common_prefix
from art_hipfire.rl import selection
from art_hipfire.runs.folder import Run
from art_hipfire.runs.lineage import names_at
from art_hipfire.runs.trajectories import StoredTrajectory
from art_hipfire.viewer.damage import read_description
from art_hipfire.viewer.vocabulary import Vocabulary, load
from hipfire_adapters.dialects.registry import DIALECTS
from hipfire_adapters.history.observation import Observation

Json = dict[str, Any]


def read(run: Run, step: int, member: StoredTrajectory, fallback: str | None) -> Json:
    """The token view of one rollout. `fallback` names a model whose tokenizer to try after the run's own.

    Without a tokenizer, every `texts` is None and `problem` says why. A turn's `trained` is None if
    the run does not tell.
    """
    description, damage = read_description(run)
    vocabulary, problem = _find_vocabulary(run, description, fallback, member.observations)
    trained = member.advantage is not None and not member.skipped
    # Only a training step gives an advantage or a reason, and the rollout may have been logged before one.
    unknown = member.advantage is None and not (member.skipped or member.exception)
    turns = []
    previous: tuple[int, ...] = ()  # The last turn's prompt and sample.
    for turn in member.observations:
        kept = common_prefix(np.array(previous, np.int32), np.array(turn.prompt_ids, np.int32))
        added = turn.prompt_ids[kept:]
        forced = vocabulary.forced(turn) if vocabulary else None
        texts = vocabulary.spell(turn.ids) if vocabulary else None
        left_out = selection.unusable(turn, _own_name(description, step, turn))
        turns.append(
            {
                "kept": kept,
                "dropped": len(previous) - kept,
                "context": {"ids": added, "texts": vocabulary.spell(added) if vocabulary else None},
                "sample": {"ids": turn.ids, "texts": texts, "logprobs": turn.logprobs},
                "forced": forced or [bool(turn.params.grammar) and not value for value in turn.logprobs],
                "forced_is_guess": forced is None and bool(turn.params.grammar),
                "hidden": _hidden_calls(turn, texts, member.tools) if texts and turn.hidden_calls else [],
                "trained": None if unknown and not left_out else trained and not left_out,
                "left_out": selection.SKIPS.get(left_out or "") if trained else None,
            }
        )
        previous = turn.prompt_ids + turn.ids
    return {"turns": turns, "problem": problem, "problems": [damage] if damage else []}


def _own_name(description: Json, step: int, turn: Observation) -> str:
    """The run's name to judge a turn by. A fork's early turns have its parent's, and a lost name fits any."""
    sampler = turn.model.partition("@")[0]
    return (
        sampler
        if "name" not in description or sampler in names_at(description, step)
        else description["name"]
    )


def _find_vocabulary(
    run: Run, description: Json, fallback: str | None, turns: Sequence[Observation]
) -> tuple[Vocabulary | None, str | None]:
    """The first vocabulary that fits the turns, or else what was wrong with each one."""
    commit = description.get("base_commit") or description.get("software", {}).get("revision")
    base = (description.get("base_model"), commit)
    relative = description.get("base_relative_path")
    if relative and (run.folder / relative).exists():  # The base may have moved along with the run.
        base = (str((run.folder / relative).resolve()), None)
    problems = []
    for model, revision in (base, (fallback, None)):
        if not model:
            continue
        try:
            vocabulary = load(model, revision)
        except ModelError as error:
            problems.append(str(error))
            continue
        if all(map(vocabulary.fits, turns)):
            return vocabulary, None
        problems.append(f"the tokenizer of {model} is not the one that these turns were sampled with")
    return None, "; ".join(problems) or "the run names no base model"


def _hidden_calls(turn: Observation, texts: list[str], tools: Any) -> list[tuple[int, int]]:
    """The ranges of tokens that spell the calls which serial projection hid from the client."""
    offsets = np.array([0, *accumulate(map(len, texts))])  # Where each token begins in the text.
    # A call in the reasoning is only a draft, unless the parser recovered it.
    start = 0 if "recovered_call" in turn.flags else int(offsets[turn.reasoning_tokens])
    # A run does not store its dialect, so each dialect looks for its own calls.
    calls = [call for dialect in DIALECTS for call in dialect.call_spans("".join(texts), start)]
    if len(calls) > turn.hidden_calls + 1:  # Some are to tools that were not offered, and so count as text.
        calls = [call for call in calls if call.name in _tool_names(tools)] or calls
    return [
        (int(offsets.searchsorted(call.start, "right")) - 1, int(offsets.searchsorted(call.end)))
        for call in calls[-turn.hidden_calls :]
    ]


def _tool_names(tools: Any) -> list[Any]:
    """The names of stored tools. Chat Completions nests a name under `function`, and Responses does not."""
    return [tool.get("function", tool).get("name") for tool in tools or () if isinstance(tool, dict)]
