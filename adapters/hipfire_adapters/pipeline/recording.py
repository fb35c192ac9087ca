"""The record stage: a parsed sample becomes an observation, a certificate and a prefix entry."""

import logging

from hipfire_adapters.common.records import Message, ToolCall
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.parser import Parsed
from hipfire_adapters.history import splice
from hipfire_adapters.history.certificate_policy import (
    CERTIFICATION_FAILED,
    CertificationError,
    ChoiceFacts,
    Policy,
)
from hipfire_adapters.history.observation import FinishReason, Observation
from hipfire_adapters.history.prefix_store import PrefixEntry
from hipfire_adapters.pipeline.draft import Draft
from hipfire_adapters.schemas.values import write_json
from hipfire_adapters.sessions.records import ChoiceRecord
from hipfire_adapters.sessions.session import ActiveTurn

_log = logging.getLogger("hipfire_adapters")


def observation_id(turn_id: str, index: int) -> str:
    """The id of one choice's observation, which is known before the choice is sampled."""
    return f"obs_{turn_id}_{index}"


def record_choice(
    dialect: Dialect, policy: Policy, active: ActiveTurn, draft: Draft, parsed: Parsed, aborted: bool
) -> ChoiceRecord:
    """The record of a finished choice. Its calls get their IDs at the commit."""
    plan = active.plan
    turn = plan.turn
    visible = parsed.calls[:1] if turn.parallel_tool_calls is False else parsed.calls
    calls = tuple(ToolCall("", call.name, write_json(call.arguments)) for call in visible)
    finish_reason = _finish_reason(draft, bool(calls), aborted)
    facts = ChoiceFacts(
        opted_out=splice.opted_out(turn),
        finished=finish_reason in ("stop", "tool_calls"),
        parallel_tool_calls=turn.parallel_tool_calls,
        has_tools=bool(turn.tools),
        has_calls=bool(parsed.calls),
        lossy=parsed.lossy,
        end_of_turn=dialect.ends_turn(draft.ids, bool(calls)),
        reasoning_closed=parsed.reasoning_closed,
    )
    try:
        certificate = policy.decide(facts)
    except CertificationError:
        _log.exception("A turn could not be certified, so the next prompt will render it afresh.")
        certificate = None
    observation = Observation(
        id=observation_id(active.id, draft.index),
        turn=active.id,
        index=draft.index,
        session=active.session.id,
        model=turn.model,
        prompt_ids=plan.ids,
        ids=tuple(draft.ids),
        logprobs=tuple(draft.logprobs),
        params=draft.request.params,
        version=draft.version,
        finish_reason=finish_reason,
        message=Message("assistant", parsed.content, parsed.reasoning, calls),
        certificate=certificate or CERTIFICATION_FAILED,
        history=plan.prompt.history,
        history_reason=plan.prompt.reason,
        parallel_tool_calls=turn.parallel_tool_calls,
        hidden_calls=len(parsed.calls) - len(visible),
        flags=parsed.flags,
        cached_tokens=draft.cached_tokens,
        reasoning_tokens=parsed.reasoning_tokens,
        top_logprobs=tuple(draft.top_logprobs),
        reshaped_logprobs=tuple(draft.reshaped_logprobs),
        kept_counts=tuple(draft.kept_counts),
    )
    entry = None
    if certificate and plan.prompt.spliced:
        entry = _prefix_entry(dialect, plan.prompt, observation, observation.message.after(turn.prefill))
    return ChoiceRecord(observation, plan.prompt.pieces, entry)


def _finish_reason(draft: Draft, has_calls: bool, aborted: bool) -> FinishReason:
    if aborted:
        return "aborted"
    if draft.finish == "length":
        return "length"
    return "tool_calls" if has_calls else "stop"


def _prefix_entry(
    dialect: Dialect, prompt: splice.Prompt, observation: Observation, message: Message
) -> PrefixEntry:
    opening = prompt.pieces[-1].ids
    certificate = observation.certificate
    ids = opening + observation.ids
    if not dialect.ends_turn(observation.ids, bool(message.calls)):
        ids += dialect.end_ids[:1]
    return PrefixEntry(
        id=observation.id,
        session=observation.session,
        parent=prompt.parent,
        context=prompt.context,
        ids=ids,
        text=dialect.codec.decode(ids),
        reasoning=message.reasoning.strip(),
        reasoning_length=len(opening) + observation.reasoning_tokens if certificate.reasoning else 0,
        action=splice.meaning(message),
        objection=None if certificate.complete else certificate.reason or "uncertified",
    )
