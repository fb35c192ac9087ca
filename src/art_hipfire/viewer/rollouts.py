"""A step's groups, a group's rollouts, and one rollout."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import unquote

from art_hipfire.common.numbers import finite_number
from art_hipfire.rl import selection
from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.runs.history import splits_with_rollouts
from art_hipfire.runs.tables import total_reward
from art_hipfire.runs.trajectories import StoredGroup, StoredTrajectory, group_tasks, read_groups, read_member
from art_hipfire.viewer.catalog import NotFoundError
from art_hipfire.viewer.conversation import Json, read_conversations, task_title, turn_details, unlisted_turns
from art_hipfire.viewer.damage import file_problem, note_damage
from art_hipfire.viewer.files import FileStamp, file_stamp, finite_mean

_PREVIEW_CHARS = 400
# The preview of a long rollout keeps this many messages from its start and from its end.
_PREVIEW_HEAD = 4
_PREVIEW_TAIL = 2


@dataclass(frozen=True)
class _SplitContents:
    """The groups in all of a split's files at one step."""

    groups: list[StoredGroup]
    locations: list[tuple[Path, int]]  # for each group, its file and the row of its first member
    problems: list[str]  # one for each file that cannot be read


def describe_step(run: Run, step: int, split: str | None, metrics: Json) -> Json:
    """List a step's groups in one split. The step's logged `metrics` show which files should exist.

    If the step lacks `split`, another split is shown, so that paging through steps never meets an error.
    """
    files = files_by_split(run, step)
    shown = next((name for name in (split, "train", *files) if name in files), None)
    stored = _read_split(files[shown] if shown else [])
    others = [path for name, paths in files.items() if name != shown for path in paths]
    missing = [name for name in splits_with_rollouts(metrics) if name not in files]
    problems = [f"the file of the rollouts logged under {name!r} is missing" for name in missing]
    return {
        "splits": list(files),
        "split": shown,
        "groups": [*map(_overview, stored.groups)],
        "problems": [*stored.problems, *filter(None, map(file_problem, others)), *problems],
    }


def describe_group(run: Run, step: int, split: str, index: int) -> Json:
    """Return a group's shared opening messages, and a preview of each rollout."""
    stored = _split_with_group(run, step, split, index)
    groups = stored.groups
    members = groups[index].members
    conversations = [read_conversations(member)[0] for member in members]
    opening = _shared_opening([messages for messages in conversations if messages])
    return {
        "count": len(groups),
        "problems": stored.problems,
        "task": _only_task(groups[index]),
        "details": groups[index].details,
        "opening": opening,
        "members": [
            outcome(member) | {"metrics": member.metrics, "messages": _preview(messages[len(opening) :])}
            for member, messages in zip(members, conversations, strict=True)
        ],
    }


def describe_rollout(run: Run, step: int, split: str, index: int, member_index: int) -> Json:
    """Return a rollout's conversations, turns and stored fields."""
    member = load_rollout(run, step, split, index, member_index)
    names = ("metrics", "metadata", "logs", "tools", "exception", "teacher_context")
    stored = {name: getattr(member, name) for name in names}
    contents = _split_with_group(run, step, split, index)
    group = contents.groups[index]
    conversations = read_conversations(member)
    return {
        "rewards": [*map(_total_reward, group.members)],  # the group's, which give the order for Next
        "problems": contents.problems,
        "task": group_tasks(group)[member_index],
        "conversations": conversations,
        "unlisted": unlisted_turns(member, conversations),
        "turns": [
            turn_details(turn) | _credit(member, index) for index, turn in enumerate(member.observations)
        ],
        **outcome(member) | stored,
    }


def load_rollout(run: Run, step: int, split: str, index: int, member_index: int) -> StoredTrajectory:
    """Read one rollout in full, with its prompts."""
    stored = _split_with_group(run, step, split, index)
    if not 0 <= member_index < len(stored.groups[index].members):
        raise NotFoundError(f"Group {index} has no rollout {member_index}.")
    path, first_row = stored.locations[index]
    try:
        return _cached_member(path, file_stamp(path), first_row + member_index)
    except RunError as error:
        note_damage(path, error)
        raise


def files_by_split(run: Run, step: int) -> dict[str, list[Path]]:
    """List a step's files of rollouts."""
    files: dict[str, list[Path]] = {}
    for path in run.trajectory_files(step):
        files.setdefault(unquote(path.parent.name), []).append(path)
    return files


def _split_with_group(run: Run, step: int, split: str, index: int) -> _SplitContents:
    """Read a split, and raise unless it has a group at `index`."""
    files = files_by_split(run, step).get(split)
    if files is None:
        raise NotFoundError(f"Step {step} has no rollouts in the split {split!r}.")
    stored = _read_split(files)
    if 0 <= index < len(stored.groups):
        return stored
    if stored.problems:
        raise RunError(stored.problems[0])
    raise NotFoundError(f"Step {step} has no group {index} in the split {split!r}.")


def _read_split(files: list[Path]) -> _SplitContents:
    return _cached_split(tuple((path, file_stamp(path)) for path in files))


@lru_cache(2)
def _cached_split(files: tuple[tuple[Path, FileStamp], ...]) -> _SplitContents:
    stored = _SplitContents([], [], [])
    for path, _ in files:
        try:
            groups = read_groups(path, prompts=False)
        except RunError as error:
            stored.problems.append(note_damage(path, error))
            continue
        row = 0
        for group in groups:
            stored.groups.append(group)
            stored.locations.append((path, row))
            row += len(group.members)
    return stored


@lru_cache(1)
def _cached_member(path: Path, _: FileStamp, row: int) -> StoredTrajectory:
    return read_member(path, row)


def _overview(group: StoredGroup) -> Json:
    titles = dict.fromkeys(filter(None, (task_title(member.messages) for member in group.members)))
    names = dict.fromkeys(name for member in group.members for name in member.metrics)
    means = {name: finite_mean(member.metrics.get(name) for member in group.members) for name in names}
    own = {name: finite_number(value) for name, value in group.details.get("metrics", {}).items()}
    return {
        "title": next(iter(titles), ""),
        "titles": len(titles),
        "metrics": means | own,
        "members": [*map(outcome, group.members)],
    }


def _only_task(group: StoredGroup) -> str | None:
    tasks = set(group_tasks(group))
    return tasks.pop() if len(tasks) == 1 else None


def outcome(member: StoredTrajectory) -> Json:
    """Return what a list of rollouts shows of each."""
    turns = member.observations
    failure = member.exception
    return {
        "reward": _total_reward(member),
        "advantage": finite_number(member.advantage),
        "skipped": selection.SKIPS.get(member.skipped or "", member.skipped),
        "failure": f"{failure['type']}: {failure['message']}"[:_PREVIEW_CHARS] if failure else None,
        "turn_count": len(turns),
        "tokens": sum(len(turn.ids) for turn in turns),
        "rebuilt": sum(turn.history == "rebuilt" for turn in turns),
        "hidden_calls": sum(turn.hidden_calls for turn in turns),
        "flags": sorted({flag for turn in turns for flag in (*turn.flags, *selection.flags(turn))}),
    }


def _total_reward(member: StoredTrajectory) -> float | None:
    return total_reward(member.reward, member.turn_rewards)


def _credit(member: StoredTrajectory, index: int) -> Json:
    """Return a turn's own reward and its tokens' mean advantage, where the rollout's turns have their own."""
    credit = {}
    if member.turn_rewards:
        credit["reward"] = member.turn_rewards[index]
    if member.turn_advantages:
        advantage = member.turn_advantages[index]
        credit["advantage"] = fmean(advantage or [0]) if isinstance(advantage, list) else advantage
    return credit


def _shared_opening(conversations: list[list[Json]]) -> list[Json]:
    """Return the messages that every rollout begins with, up to the first sampled turn."""
    shared = []
    for first, *others in zip(*conversations, strict=False):
        if "turn" in first or any(other != first for other in others):
            break
        shared.append(first)
    return shared


def _preview(messages: list[Json]) -> list[Json]:
    left_out = len(messages) - _PREVIEW_HEAD - _PREVIEW_TAIL
    if left_out > 1:
        messages = [*messages[:_PREVIEW_HEAD], {"left_out": left_out}, *messages[-_PREVIEW_TAIL:]]
    return _clipped(messages)


def _clipped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clipped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_clipped(item) for item in value]
    return value[:_PREVIEW_CHARS] + "…" if isinstance(value, str) and len(value) > _PREVIEW_CHARS else value
