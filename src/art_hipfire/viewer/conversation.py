"""Normalises a stored rollout's messages for the page, and links each to the turn that sampled it."""

import json
from typing import Any

from art_hipfire.rl import selection
from art_hipfire.runs.trajectories import StoredTrajectory
from hipfire_adapters.history.observation import Observation

Json = dict[str, Any]

_TITLE_CHARS = 200


def read_conversations(member: StoredTrajectory) -> list[list[Json]]:
    """Return the main conversation, then the additional ones. A sampled message has its `turn` index."""
    stored = [member.messages, *(history["messages"] for history in member.additional_histories)]
    conversations = [[normalize_message(message) for message in messages] for messages in stored]
    replies = [
        message
        for conversation in conversations
        for message in conversation
        if message["role"] == "assistant"
    ]
    # Matching goes from the end, since an example in the prompt may read the same as a sampled turn.
    for index, turn in reversed(list(enumerate(member.observations))):
        for reply in reversed(replies):
            if "turn" not in reply and _matches_turn(reply, turn):
                reply["turn"] = index
                reply["reasoning"] = reply["reasoning"] or turn.message.reasoning
                break
    for conversation in conversations:
        names = {call["id"]: call["name"] for message in conversation for call in message["calls"]}
        for message in conversation:
            message["name"] = message["name"] or (message["answers"] and names.get(message["answers"], ""))
    return conversations


def unlisted_turns(member: StoredTrajectory, conversations: list[list[Json]]) -> list[Json]:
    """Return a message for each sampled turn that is in none of the conversations, such as a sub-agent's."""
    listed = {message.get("turn") for conversation in conversations for message in conversation}
    return [
        normalize_message(sampled_message(turn.to_dict())) | {"turn": index}
        for index, turn in enumerate(member.observations)
        if index not in listed
    ]


def sampled_message(record: Json) -> Json:
    """Return the chat message in a turn's stored record."""
    return record["message"] | {"tool_calls": [{"function": call} for call in record["message"]["calls"]]}


def task_title(messages: list[Any]) -> str:
    """Return the start of the first user message, which the page shows for the task."""
    texts = (message["content"] for message in map(normalize_message, messages) if message["role"] == "user")
    return next(texts, "")[:_TITLE_CHARS]


def turn_details(turn: Observation) -> Json:
    """Return what the page shows about how a turn was sampled."""
    extension = turn.extension()
    return {name: extension[name] for name in ("history", "history_reason", "certificate")} | {
        "model": turn.model,
        "version": turn.version,
        "finish_reason": turn.finish_reason,
        "temperature": turn.params.temperature,
        "prompt_tokens": turn.prompt_length,
        "cached_tokens": turn.cached_tokens,
        "tokens": len(turn.ids),
        "hidden_calls": turn.hidden_calls,
        "flags": [*turn.flags, *selection.flags(turn)],
    }


def _matches_turn(message: Json, turn: Observation) -> bool:
    if turn.message.calls:
        return [call["id"] for call in message["calls"]] == [call.id for call in turn.message.calls]
    return not message["calls"] and message["content"].strip() == turn.message.content.strip()


def normalize_message(message: Any) -> Json:
    """Give any value the fields of a message, since a script may store anything in its list."""
    if not isinstance(message, dict) or "role" not in message:
        message = {"role": "other", "content": message}
    calls = message.get("tool_calls") or []
    return {
        "role": as_text(message["role"]),
        "content": as_text(message.get("content")) or as_text(message.get("refusal")),
        "reasoning": as_text(message.get("reasoning_content") or message.get("reasoning")),
        "calls": [_normalize_call(call) for call in (calls if isinstance(calls, list) else [calls])],
        "answers": as_text(message.get("tool_call_id")),
        "name": as_text(message.get("name")),
    }


def _normalize_call(call: Any) -> Json:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return {"id": "", "name": "", "arguments": as_text(call)}
    return {"id": as_text(call.get("id"))} | {
        key: as_text(function.get(key)) for key in ("name", "arguments")
    }


def as_text(value: Any) -> str:
    """Return any stored value as the page shows it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        return "\n".join(as_text(part.get("text", f"[{part['type']}]")) for part in value)
    return json.dumps(value, ensure_ascii=False)
