"""Builds one response from a turn's events. A reply that is not streamed is the last event's response."""

import time
from collections.abc import Iterator
from typing import Any

from hipfire_adapters.common.records import ToolCall
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.pipeline.events import Event, ReasoningDelta, Reply, Started, TextDelta, Tokens
from hipfire_adapters.protocols.fields import Json
from hipfire_adapters.protocols.logprobs import logprob_entries
from hipfire_adapters.protocols.responses.items import encode_reasoning
from hipfire_adapters.protocols.responses.request import ResponsesRequest

_STATUS = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "aborted": "cancelled"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


def response_of(item_id: str) -> str:
    """The id of the response that an output item belongs to."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


class ResponseBuilder:
    """A response while it is being generated. Each method that changes it returns the events that say so.

    The events come as a list, so that the response is up to date before any of them is sent.
    """

    def __init__(self, request: ResponsesRequest, started: Started, codec: Codec) -> None:
        self.id = f"resp_{started.id}"
        self.status = "in_progress"
        self.observation: Observation | None = None
        self.items: list[Json] = []
        self._turn_id = started.id
        self._codec = codec
        self._tools = request.tools
        self._wants_logprobs = request.logprobs
        self._wants_encrypted_reasoning = request.encrypted_reasoning
        self._wants_token_ids = request.token_ids
        self._fields: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **request.echo,
        }
        notices = {"dropped_tools": list(request.turn.dropped_tools), "ignored": list(request.ignored)}
        self._notices = {name: notice for name, notice in notices.items() if notice}
        self._set_extension({"session": started.session})
        self._sequence = 0
        self._open_type: str | None = None  # the type of the item that is receiving text
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def body(self) -> Json:
        """The response so far, with the items that are done."""
        return {**self._fields, "status": self.status, "output": list(self.items)}

    def start(self) -> list[Json]:
        """The events that open the stream."""
        return [self._event(name, response=self.body()) for name in ("created", "in_progress")]

    def feed(self, event: Event) -> list[Json]:
        """Applies one of the turn's events. Tool calls are added at the end, from the `Reply`."""
        match event:
            case Tokens() if self._wants_logprobs:
                self._logprobs += logprob_entries(self._codec, event)
            case ReasoningDelta():
                return list(self._append_text("reasoning", event.text))
            case TextDelta():
                return list(self._append_text("message", event.text))
            case Reply():
                return list(self._finish(event))
        return []

    def fail(self, error: TurnError) -> list[Json]:
        """Ends the response as failed."""
        self.status = "failed"
        self._fields["error"] = {"code": "server_error", "message": error.message}
        closing = list(self._close_item("incomplete"))
        # The SDK raises on an event with an `error` key, so no loop over the events can miss the failure.
        details = {"code": error.code, "message": error.message, "param": error.param, **error.body()}
        return [
            *closing,
            {**self._event("error", **details), "type": "error"},
            self._event("failed", response=self.body()),
        ]

    def _set_extension(self, fields: Json) -> None:
        """What the server left out is said even to a client that wants no other extension."""
        extension = (fields if self._wants_token_ids else {}) | self._notices
        if extension:
            self._fields["hipfire"] = extension

    def _event(self, event_type: str, **fields: Any) -> Json:
        self._sequence += 1
        return {"type": f"response.{event_type}", "sequence_number": self._sequence - 1, **fields}

    def _item_id(self, item_type: str) -> str:
        return f"{_ID_PREFIXES[item_type]}_{self._turn_id}_{len(self.items)}"

    def _item_event(self, name: str, item: Json) -> Json:
        return self._event(f"output_item.{name}", output_index=len(self.items), item=item)

    def _part_event(self, name: str, item_type: str, **fields: Any) -> Json:
        place = {"item_id": self._item_id(item_type), "output_index": len(self.items), "content_index": 0}
        return self._event(name, **place, **fields)

    def _text_item(self, item_type: str, status: str, content: list[Json]) -> Json:
        rest = {"role": "assistant"} if item_type == "message" else {"summary": []}
        return {
            "id": self._item_id(item_type),
            "type": item_type,
            "status": status,
            "content": content,
            **rest,
        }

    def _begin_item(self, item_type: str) -> Iterator[Json]:
        yield from self._close_item("completed")
        self._open_type = item_type
        self._text = []
        yield self._item_event("added", self._text_item(item_type, "in_progress", []))
        yield self._part_event("content_part.added", item_type, part=_part(item_type, "", []))

    def _append_text(self, item_type: str, text: str) -> Iterator[Json]:
        if self._open_type != item_type:
            yield from self._begin_item(item_type)
        self._text.append(text)
        delta = self._part_event(f"{_PART_TYPES[item_type]}.delta", item_type, delta=text)
        if item_type == "message":
            delta["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        yield delta

    def _close_item(self, status: str) -> Iterator[Json]:
        item_type = self._open_type
        if item_type is None:
            return
        self._open_type = None
        part = _part(item_type, "".join(self._text), self._logprobs)
        item = self._text_item(item_type, status, [part])
        if item_type == "reasoning" and self._wants_encrypted_reasoning:
            item["encrypted_content"] = encode_reasoning(part["text"])
        done = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._part_event(f"{_PART_TYPES[item_type]}.done", item_type, **done)
        yield self._part_event("content_part.done", item_type, part=part)
        yield self._item_event("done", item)
        self.items.append(item)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        item = self._tools.call_item(call)
        item |= {"id": self._item_id(item["type"]), "status": "completed"}
        text = _CALL_TEXTS[item["type"]]
        place = {"item_id": item["id"], "output_index": len(self.items)}
        yield self._item_event("added", {**item, "status": "in_progress", text: ""})
        yield self._event(f"{item['type']}_{text}.delta", **place, delta=item[text])
        yield self._event(f"{item['type']}_{text}.done", **place, name=item["name"], **{text: item[text]})
        yield self._item_event("done", item)
        self.items.append(item)

    def _finish(self, reply: Reply) -> Iterator[Json]:
        (choice,) = reply.choices
        self.observation = choice
        self.status = _STATUS[choice.finish_reason]
        ending = "completed" if self.status == "completed" else "incomplete"
        cut_in_reasoning = ending == "incomplete" and self._open_type == "reasoning"
        # Add an empty message: agent loops end on one, and a history needs an item to show this turn.
        if not (self._open_type == "message" or choice.message.calls or cut_in_reasoning):
            yield from self._begin_item("message")
        yield from self._close_item(ending)
        for call in choice.message.calls:
            yield from self._add_call(call)
        self._fields |= _outcome(reply, self._wants_token_ids)
        self._set_extension(choice.extension())
        yield self._event(ending, response=self.body())


def _part(item_type: str, text: str, logprobs: list[Json]) -> Json:
    rest = {"annotations": [], "logprobs": logprobs} if item_type == "message" else {}
    return {"type": _PART_TYPES[item_type], "text": text, **rest}


def _outcome(reply: Reply, token_ids: bool) -> Json:
    choice = reply.choices[0]
    usage = reply.usage
    fields: Json = {
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": 0,  # The SDK requires this field. Writes are not counted here.
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
    }
    if choice.finish_reason == "length":
        fields["incomplete_details"] = {"reason": "max_output_tokens"}
    elif choice.finish_reason != "aborted":
        fields["completed_at"] = int(time.time())
    if token_ids:
        fields |= {"prompt_token_ids": choice.prompt_ids, "token_ids": choice.ids}
    return fields
