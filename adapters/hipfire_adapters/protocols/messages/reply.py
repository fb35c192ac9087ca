"""Writes a turn as a message, whole or as the events of a stream."""

import json
from collections.abc import Iterator

from hipfire_adapters.common.records import ToolCall
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.pipeline.events import Called, Event, ReasoningDelta, Reply, Started, TextDelta
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.messages.blocks import SIGNATURE
from hipfire_adapters.protocols.messages.request import MessagesRequest


class MessageWriter:
    """Writes the reply to one request. Its blocks are the reasoning, the text and the calls, in order."""

    def __init__(self, request: MessagesRequest, codec: Codec) -> None:
        self._request = request
        self._codec = codec
        self._blocks: list[str] = []  # the types of the blocks that the stream has begun; the last is open
        self._reasoning: list[str] = []

    def whole(self, reply: Reply) -> Json:
        """The finished message."""
        (observation,) = reply.choices
        message = observation.message
        content = [self._thinking_block(message.reasoning)] if message.reasoning else []
        if message.content or not message.calls:  # Callers index the content, so it is never empty.
            content.append({"type": "text", "text": message.content})
        content += (_tool_use_block(call, json.loads(call.arguments)) for call in message.calls)
        return {
            **self._envelope(reply.id),
            "content": content,
            **self._stop_fields(observation),
            "usage": _usage(reply),
            **self._extensions(
                observation.extension(), prompt_token_ids=observation.prompt_ids, token_ids=observation.ids
            ),
        }

    def feed(self, event: Event) -> Iterator[Json]:
        """The stream's events for one event of the turn."""
        match event:
            case Started():
                yield {"type": "message_start", "message": self._empty_message(event)}
            case ReasoningDelta():
                yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
                self._reasoning.append(event.text)
                if not self._request.omit_reasoning:
                    yield self._delta("thinking_delta", thinking=event.text)
            case TextDelta():
                yield from self._enter({"type": "text", "text": ""})
                yield self._delta("text_delta", text=event.text)
            case Called():
                yield from self._enter(_tool_use_block(event.call, {}))
                yield self._delta("input_json_delta", partial_json=event.call.arguments)
            case Reply():
                yield from self._finish(event)

    def _finish(self, reply: Reply) -> Iterator[Json]:
        (observation,) = reply.choices
        if not observation.message.calls:
            yield from self._enter({"type": "text", "text": ""})
        yield from self._close_block()
        yield {
            "type": "message_delta",
            "delta": self._stop_fields(observation),
            "usage": _usage(reply),
            **self._extensions(observation.extension(), token_ids=observation.ids),
        }
        yield {"type": "message_stop"}

    def _enter(self, block: Json) -> Iterator[Json]:
        """Begins a block, unless it continues the text or the reasoning that is open."""
        if block["type"] == "tool_use" or self._blocks[-1:] != [block["type"]]:
            yield from self._close_block()
            yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
            self._blocks.append(block["type"])

    def _close_block(self) -> Iterator[Json]:
        if self._blocks[-1:] == ["thinking"]:
            signature = self._thinking_block("".join(self._reasoning))["signature"]
            yield self._delta("signature_delta", signature=signature)
        if self._blocks:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _thinking_block(self, reasoning: str) -> Json:
        if self._request.omit_reasoning:
            return {"type": "thinking", "thinking": "", "signature": SIGNATURE + reasoning}
        return {"type": "thinking", "thinking": reasoning, "signature": SIGNATURE}

    def _envelope(self, turn_id: str) -> Json:
        model = self._request.turn.model
        return {"id": f"msg_{turn_id}", "type": "message", "role": "assistant", "model": model}

    def _empty_message(self, started: Started) -> Json:
        # The SDK's accumulator keeps only the extension fields of this event, so name the observation now.
        hipfire = {
            "session": started.session,
            "observation": started.observations[0],
            "history": started.history,
            "history_reason": started.history_reason,
        }
        return {
            **self._envelope(started.id),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(started.prompt_ids), "output_tokens": 0},
            **self._extensions(hipfire, prompt_token_ids=started.prompt_ids),
        }

    def _extensions(self, hipfire: Json, **token_ids: tuple[int, ...]) -> Json:
        """The fields beyond Anthropic's. What was left out of the prompt is named even without token ids."""
        request = self._request
        left_out = {"dropped_tools": request.turn.dropped_tools, "ignored_fields": request.ignored}
        notes = {name: list(items) for name, items in left_out.items() if items}
        if request.token_ids:
            return {**{name: list(ids) for name, ids in token_ids.items()}, "hipfire": hipfire | notes}
        return {"hipfire": notes} if notes else {}

    def _stop_fields(self, observation: Observation) -> Json:
        sequence = None
        match observation.finish_reason:
            case "tool_calls":
                reason = "tool_use"
            case "length":
                fills_context = observation.params.max_tokens != self._request.turn.max_tokens
                reason = "model_context_window_exceeded" if fills_context else "max_tokens"
            case "stop":
                sequence = self._stop_sequence(observation)
                reason = "end_turn" if sequence is None else "stop_sequence"
            case _:
                reason = "aborted"  # Anthropic has no such reason, and each of its own would mislead.
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_sequence(self, observation: Observation) -> str | None:
        """The stop sequence that ended the sample, which is the first one after the reasoning."""
        if observation.ids[-1] in observation.params.stop_ids:
            return None
        answer = self._codec.decode(observation.ids[observation.reasoning_tokens :])
        if observation.reasoning_tokens:
            answer = answer.lstrip()
        return min(
            (stop for stop in self._request.turn.stop if stop in answer), key=answer.find, default=None
        )


def _tool_use_block(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(reply: Reply) -> Json:
    """Anthropic's `input_tokens` are only those that did not come from the cache."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
