"""Sorts captured turns into conversations: the main one, side requests, sub-agents, compacted histories."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from art_hipfire.rollouts.captured_turns import CapturedTurn
from hipfire_adapters.common.records import Message
from hipfire_adapters.history.observation import Observation


@dataclass(frozen=True)
class Branch:
    """Turns of which each was asked for with the one before it in its history."""

    turns: list[Observation]
    messages: list[dict[str, Any]]  # the last request's, and its reply, as Chat Completions has them
    tools: list[str]  # the names of the tools in any of its requests


def find_branches(turns: Sequence[CapturedTurn]) -> list[Branch]:
    """Put each turn in one branch, and order the branches by their first turns.

    Where several requests continue one reply, the branch goes on with the one that has most turns after it.
    """
    # This import is late so that `import art_hipfire` does not load the server's pipeline.
    from hipfire_adapters.protocols.chat import write_message

    parents = _parents(turns)
    lengths = [1] * len(turns)  # of the longest line of turns that begins with each
    successors: dict[int, int] = {}
    for index, parent in reversed(list(enumerate(parents))):
        if parent is not None and lengths[index] + 1 >= lengths[parent]:
            lengths[parent] = lengths[index] + 1
            successors[parent] = index

    branches = []
    for first in sorted(set(range(len(turns))) - set(successors.values())):
        line = [first]
        while line[-1] in successors:
            line.append(successors[line[-1]])
        observations = [turns[index].observation for index in line]
        messages = [write_message(message) for message in turns[line[-1]].messages]
        # The last request may have none, as when an agent asks for a summary of its history.
        tools = dict.fromkeys(tool.name for index in line for tool in turns[index].tools)
        branches.append(Branch(observations, messages, list(tools)))
    return branches


def _parents(turns: Sequence[CapturedTurn]) -> list[int | None]:
    """For each turn, the index of the earlier turn whose reply is the last assistant message of its request.

    Messages are compared and not tokens, so that a history that had to be rendered afresh stays one branch.
    """
    replies: dict[Hashable, int] = {}
    parents = []
    for index, turn in enumerate(turns):
        history = turn.conversation
        echo = next((at for at in reversed(range(turn.length)) if history[at].role == "assistant"), None)
        parents.append(None if echo is None else replies.get(_identity(history, echo, history[echo])))
        replies[_identity(history, turn.length, turn.messages[-1])] = index
    return parents


def _identity(history: Sequence[Message], position: int, reply: Message) -> Hashable:
    """What stays the same when a client sends a reply back. A compacted history moves or drops the reply."""
    if reply.calls:
        return position, reply.calls[0].id
    return position, history[position - 1].content, reply.content.strip()
