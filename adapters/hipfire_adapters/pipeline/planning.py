"""The stages that turn a request into a prompt and sampling parameters. None of them changes any state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hipfire_adapters.common.digests import digest
from hipfire_adapters.common.records import IncludedStop, Turn
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.dialects.registry import load_dialect
from hipfire_adapters.dialects.renderer import Frame
from hipfire_adapters.errors import TurnError, too_long
from hipfire_adapters.history import splice
from hipfire_adapters.history.prefill import with_prefill
from hipfire_adapters.pipeline.draft import Draft, new_draft
from hipfire_adapters.pipeline.validation import sampling_params, validate
from hipfire_adapters.sampling import Capabilities
from hipfire_adapters.sessions.records import TurnPlan
from hipfire_adapters.sessions.session import ActiveTurn
from hipfire_adapters.sessions.storage import SpliceResult
from hipfire_adapters.sessions.tool_turns import trailing_results
from hipfire_adapters.settings import Settings


class TurnPlanner:
    """Knows one tokenizer and its chat template."""

    def __init__(self, tokenizer: Any, end_tokens: Sequence[int], settings: Settings) -> None:
        """`end_tokens` end a turn, beside the template's own end of turn and the tokenizer's."""
        self.codec = Codec(tokenizer)
        self.dialect = load_dialect(tokenizer, self.codec)
        ends = (*self.dialect.end_ids, tokenizer.eos_token_id, *end_tokens)
        self.stop_ids = tuple(dict.fromkeys(id for id in ends if id is not None))
        template = self.dialect.renderer.stock_source
        self.fingerprint = digest(self.codec.fingerprint, template, self.dialect.name)
        self._settings = settings

    def validate(self, turn: Turn, capabilities: Capabilities) -> tuple[Turn, Frame]:
        """Check and normalise a request, and refuse one that is far too long before anything is rendered."""
        turn, frame = validate(turn, self.dialect, capabilities, self._settings)
        # Reasoning does not count, since a template may drop it.
        texts = [message.content for message in turn.messages]
        texts += (call.arguments for message in turn.messages for call in message.calls)
        self.codec.require_room("".join(texts), capabilities.context)
        return turn, frame

    def render(self, turn: Turn, frame: Frame, capabilities: Capabilities) -> splice.Prompt:
        """The template's own rendering, for a request whose history cannot be spliced."""
        reason = "opted_out" if splice.opted_out(turn) else "template"
        messages = tuple(splice.unfolded(self.dialect, message, turn.tools) for message in turn.messages)
        return splice.stock(self.dialect, messages, frame, reason, capabilities.context)

    def plan(
        self, turn: Turn, frame: Frame, capabilities: Capabilities, session: str | None, spliced: SpliceResult
    ) -> TurnPlan:
        """Add the grammar, the sampling parameters and the digests that identify the request."""
        prompt = with_prefill(self.dialect, spliced.prompt, turn, frame, capabilities.context)
        ids = prompt.ids()
        if len(ids) >= capabilities.context:
            raise too_long(len(ids), capabilities.context)
        room = capabilities.context - len(ids)
        budget = _binding_budget(turn, prompt, room)
        grammar = self.dialect.grammar(
            turn,
            replace(frame, thinking=prompt.thinking),
            tool_grammar=self._settings.tool_grammar,
            sampler_has_grammars=capabilities.grammar,
            budget=budget,
        )
        if grammar and not capabilities.grammar:
            needs = "tool_choice and structured output need" if budget is None else "a thinking budget needs"
            raise TurnError(f"This sampler has no grammars, which {needs}.", code="unsupported")
        params = sampling_params(turn, room, self.stop_ids, grammar)
        # Seeds derive from this digest, so any change to it changes every sample.
        # That is why some fields count only if they are set.
        extras = (params.repetition_penalty, params.min_tokens, turn.skip_special_tokens)
        request = digest(
            (prompt.context, prompt.pieces[-1].digest, grammar, turn.parallel_tool_calls is False),
            (turn.n, turn.max_tokens, turn.stop, turn.seed, turn.logit_bias),
            (
                params.temperature,
                params.top_k,
                params.top_p,
                params.presence_penalty,
                params.frequency_penalty,
                *([params.min_p] if params.min_p else []),
                *([params.stop_ids] if params.stop_ids != self.stop_ids else []),
                *([extras] if extras != (1.0, 0, False) else []),
                *(stop for stop in turn.stop if isinstance(stop, IncludedStop)),
            ),
        )
        _, results = trailing_results(turn.messages)
        answered = [result.call_id for result in results]
        identity = digest(request, answered, turn.model, turn.top_logprobs, turn.fork, turn.parent)
        return TurnPlan(turn, session, prompt, spliced.entry_ids, ids, params, request, identity)

    def draft(self, active: ActiveTurn, frame: Frame, index: int) -> Draft:
        """One choice's sampling request and parser."""
        plan = active.plan
        frame = replace(frame, thinking=plan.prompt.thinking)
        params = replace(plan.params, seed=_seed(active, index))
        return new_draft(self.dialect, plan.turn, frame, plan.ids, params, index)


def _binding_budget(turn: Turn, prompt: splice.Prompt, room: int) -> int | None:
    """The thinking budget, unless the model cannot reason here or meets the token limit first."""
    budget = turn.thinking_budget
    if budget is None or prompt.thinking == "off" or budget >= min(turn.max_tokens or room, room):
        return None
    return budget


def _seed(active: ActiveTurn, index: int) -> int:
    """A choice's seed follows the request's own seed, or else the session's key and the repeat number."""
    requested = active.plan.turn.seed
    if requested is not None and index == 0:
        return requested % 2**63
    root = digest(active.session.key, active.plan.digest, active.repeat) if requested is None else requested
    return int(digest(root, index)[:15], 16)
