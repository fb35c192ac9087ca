"""`run_command`: a program in its own process, whose requests to the model become a trajectory."""

import asyncio
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from pydantic import PrivateAttr

from art_hipfire.common.cancellation import run_in_thread
from art_hipfire.common.text import printable
from art_hipfire.rollouts import capture, stalls
from art_hipfire.rollouts.branches import find_branches
from art_hipfire.rollouts.captured_turns import CapturedTurn
from art_hipfire.rollouts.commands.process import CommandProcess, Limit
from art_hipfire.rollouts.model import TrainableModel
from art_hipfire.rollouts.trajectories import Messages, Trajectory
from art_hipfire.runs.plain import plain
from hipfire_adapters.errors import TurnError
from hipfire_adapters.sampling import SamplerDeadError

Arguments = Sequence[str | os.PathLike[str]]

# A list of what may pass, since no list of what is secret could be complete.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "SHELL")
_LOGGED_CHARACTERS = 2000  # from the end of each stream
_RANDOM_NAME = re.compile(r"(tmp|.+[-_])[a-z0-9_]{8}")  # as `tempfile` names a folder
_log = logging.getLogger("art_hipfire")


class CommandTrajectory(Trajectory):
    """The turns that a command asked for, and how it ended."""

    stdout: str = ""
    stderr: str = ""
    exit_code: int = 0  # -N if signal N ended it
    stopped_by: Limit | None = None  # the limit that it passed
    _incidental: list[str] = PrivateAttr(default_factory=list)  # its temporary folders' names, and the date

    def _opening(self) -> Sequence[Any]:
        """Agents tell the model their folder and the date, which are no part of the task."""
        text = json.dumps(plain(super()._opening()))
        for incidental in self._incidental:
            # Claude Code also spells a path with a dash for each underscore.
            text = text.replace(incidental, "").replace(incidental.replace("_", "-"), "")
        return json.loads(text)

    def _final_turn(self) -> CapturedTurn:
        """A side request, such as one for a title, may end last. Unlike the main branch, it has no tools."""
        ends = {branch.turns[-1].id for branch in find_branches(self._captured) if branch.tools}
        with_tools = (turn for turn in reversed(self._captured) if turn.observation.id in ends)
        return next(with_tools, self._captured[-1])

    def _side_conversations(self) -> list[Messages]:
        """Every branch is trained with the reward, so a judge sees them all."""
        conversations: list[Any] = super()._side_conversations()
        if self._captured and not self.messages_and_choices:
            final = self._final_turn().observation.id
            branches = find_branches(self._captured)
            conversations += [branch.messages for branch in branches if branch.turns[-1].id != final]
        return conversations


async def run_command(
    model: TrainableModel[Any],
    command: Arguments | Callable[[str], Arguments],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    input: str = "",
    timeout: float | None = 600,
    max_requests: int = 200,
    max_output: int = 16 << 20,
) -> CommandTrajectory:
    """Run a program whose OpenAI and Anthropic clients reach `model`, and capture its turns. No sandbox.

    `command` is a list of arguments, or a function from the base URL to one. It runs in `cwd`, or else in an
    empty temporary folder, with an empty home folder. Of this process's environment it gets only the search
    paths and the locale, to which `env` adds. It is stopped after `timeout` seconds that it did not spend
    waiting for the model, at the request after `max_requests`, or past `max_output` bytes. A command that
    fails or is stopped still gives a trajectory. When this returns, all of its processes have ended.
    """
    if not isinstance(model, TrainableModel):
        raise TypeError("run_command takes a TrainableModel, since only its turns can be captured")
    stalls.check_timeout(timeout)
    for name, limit in {"max_requests": max_requests, "max_output": max_output}.items():
        if not (isinstance(limit, int) and limit > 0):
            raise ValueError(f"{name} must be a whole number above 0, not {limit!r}")

    enclosing = capture.current()
    process = CommandProcess(max_output)
    requests = itertools.count(1)

    def admit() -> None:
        if next(requests) > max_requests:
            process.stop("max_requests")
        if process.stopped_by:
            raise TurnError(f"This command has passed its {process.stopped_by}.", code="command_stopped")

    scratch = TemporaryDirectory(prefix="art-hipfire-", ignore_cleanup_errors=True)
    try:
        with CommandTrajectory() as trajectory:
            block = capture.current()
            block.is_command = True
            block.default_model = model.name
            block.on_request = admit
            url = model.private_base_url()
            arguments = _arguments(command(url) if callable(command) else command)
            environment = _environment(url, Path(scratch.name), env or {})
            folder = os.fspath(_new_folder(Path(scratch.name), "work") if cwd is None else cwd)
            trajectory._incidental = [*_temporary_names(scratch.name, folder), date.today().isoformat()]
            assert block.rollout
            async with process.running(arguments, folder, environment, input.encode()):
                await _wait(process, block.rollout.clock, timeout)
            _describe(trajectory, process, arguments[0], block.rollout.refusal)
    finally:
        await run_in_thread(scratch.cleanup)
    for sink in enclosing.sinks:
        sink += trajectory._captured
    return trajectory


def _arguments(command: Any) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise TypeError(f"command must be a list of arguments, such as ['sh', '-c', ...], not {command!r}")
    arguments = list(map(os.fsdecode, command))
    if any("\0" in argument for argument in arguments):
        raise ValueError("an argument cannot hold a null character")
    return arguments


def _new_folder(scratch: Path, name: str) -> str:
    (scratch / name).mkdir()
    return str(scratch / name)


def _temporary_names(*folders: str) -> list[str]:
    """Return the random names of the temporary folders that these are, or lie in."""
    root = Path(gettempdir()).resolve()
    paths = [Path(folder).resolve() for folder in folders]
    names = [name for path in paths if path.is_relative_to(root) for name in path.relative_to(root).parts[:1]]
    return [name for name in names if _RANDOM_NAME.fullmatch(name)]


def _environment(url: str, scratch: Path, given: Mapping[str, str]) -> dict[str, str]:
    """The home folder is empty because agents keep their logins and their providers' keys there."""
    routing = {
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "unused",
    }
    if taken := sorted(routing.keys() & given.keys()):
        raise ValueError(
            f"env cannot hold {', '.join(taken)}, which run_command sets. Name only the variables that the "
            "command needs: all of os.environ would hand it your keys."
        )
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    folders = {"HOME": _new_folder(scratch, "home"), "TMPDIR": _new_folder(scratch, "tmp")}
    return inherited | folders | {name: os.fsdecode(value) for name, value in given.items()} | routing


async def _wait(process: CommandProcess, clock: stalls.RolloutClock, timeout: float | None) -> None:
    """Wait for the command's end. The rollout's clock stands still while a request waits for the model."""
    start = clock.seconds
    while timeout is not None and not process.exited.done():
        left = start + timeout - clock.seconds
        if left <= 0:
            process.stop("timeout")
            break
        await asyncio.wait([process.exited], timeout=max(left, timeout / 20))
    await asyncio.wait([process.exited])


def _describe(
    trajectory: CommandTrajectory, process: CommandProcess, program: str, refusal: str | None
) -> None:
    """Fill in the trajectory. `refusal` is the error code of the latest request, which a program swallows."""
    if refusal == "sampler_dead":
        raise SamplerDeadError(f"the sampler stopped while {program} was running")
    trajectory.stdout = process.output[1].decode(errors="replace")
    trajectory.stderr = process.output[2].decode(errors="replace")
    trajectory.exit_code = process.exit_code
    trajectory.stopped_by = process.stopped_by
    trajectory.metrics["command_failed"] = process.exit_code != 0
    trajectory.metrics["command_stopped"] = process.stopped_by is not None

    ending = f"passed its {process.stopped_by}" if process.stopped_by else f"exited with {process.exit_code}"
    if refusal and not process.stopped_by:
        ending += f" after the error {refusal}"
    trajectory.log(f"{program} {ending}")
    for name, text in {"stdout": trajectory.stdout, "stderr": trajectory.stderr}.items():
        if text:
            trajectory.log(f"{name}: {text[-_LOGGED_CHARACTERS:]}")
    if not trajectory._captured:
        last_words = (trajectory.stderr or trajectory.stdout)[-300:].strip()
        _log.warning("%s", printable(f"No turn was sampled for {program}, which {ending}: {last_words!r}"))
