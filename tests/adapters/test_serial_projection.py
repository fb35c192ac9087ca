"""The model samples two calls and the client sees one, through the real SDK."""

from dataclasses import replace

import pytest

from art_hipfire.server import create_app, in_process_client
from hipfire_adapters.history.certificate_policy import (
    POLICY,
    CertificationError,
    ChoiceFacts,
    Policy,
    decide,
)
from hipfire_adapters.history.observation import Certificate
from hipfire_adapters.history.prefix_store import PrefixStore
from tests.support.dialogue import (
    CHANNELLED,
    FAMILIES,
    LATER_QWENS,
    TOOLS,
    Dialogue,
    answered,
    calls_of,
    extends,
    history,
    join,
    user,
)

ASK = [user("Count K2, then wipe 77.")]
SERIAL = {"parallel_tool_calls": False}
# A policy that knows nothing of serial projection, and so certifies turns with a hidden call.
OLDER = Policy(
    POLICY.name, POLICY.version - 1, lambda facts: decide(replace(facts, parallel_tool_calls=None))
)

streamed_or_whole = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Client:
    def __init__(self, d, stream):
        self.d, self.stream = d, stream
        self.sdk = in_process_client(create_app(d.pipeline, models=lambda: ["m"]))

    async def send(self, messages, *samples, **body):
        """The choices, and the usage."""
        self.d.sampler.say(*samples)
        body = {"model": "m", "messages": messages, "tools": TOOLS, "n": len(samples)} | body
        if not self.stream:
            reply = (await self.sdk.chat.completions.create(**body)).to_dict()
            return reply["choices"], reply["usage"]
        chunks = await self.sdk.chat.completions.create(
            **body, stream=True, stream_options={"include_usage": True}
        )
        chunks = [chunk.to_dict() async for chunk in chunks]
        return join(chunks), chunks[-1]["usage"]

    async def ask(self, messages, sample=None, **body):
        return (await self.send(messages, sample or self.d.think() + self.d.answer(), **body))[0][0]


def two_calls(d):
    """Its reasoning is cut into tokens as no tokenizer would cut it, so only a splice can repeat them."""
    return [*d.sampler.bytewise(d.think("harbour")), d.call("stock", sku="K2") + "\n" + d.call("wipe", id=77)]


@streamed_or_whole
@pytest.mark.parametrize("family", [*FAMILIES, *LATER_QWENS])
async def test_a_hidden_call_is_observed_and_never_shown_again(family, stream):
    d = Dialogue(family)
    client, thinks = Client(d, stream), bool(d.think())
    (first,), usage = await client.send(ASK, two_calls(d), **SERIAL)
    assert calls_of(first) == [("stock", {"sku": "K2"})] and first["finish_reason"] == "tool_calls"
    expected = {"complete": False, "reasoning": thinks, "reason": "serial_tool_projection"}
    assert first["hipfire"]["certificate"] == expected

    seen = d.observation(first)
    assert d.call("wipe", id=77) in d.tokenizer.decode(seen.ids) and seen.hidden_calls == 1
    assert first["token_ids"] == list(seen.ids) and usage["completion_tokens"] == len(seen.ids)
    assert [entry["logprob"] for entry in first["logprobs"]["content"]] == list(seen.logprobs)
    assert d.sampler.requests[0].diverges_after == (tuple(d.tokenizer.encode("</think>")) if thinks else ())

    second = await client.ask([*ASK, *answered(first["message"])], **SERIAL)
    assert history(second) == ("rebuilt", "serial_tool_projection")
    assert d.call("stock", sku="K2") + "<|im_end|>" in d.prompt(second)
    assert d.call("wipe", id=77) not in d.prompt(second)
    kept = first["prompt_token_ids"] + d.sampler.bytewise(d.think("harbour").rstrip())
    assert second["prompt_token_ids"][: len(kept)] == kept

    third = await client.ask([*ASK, *answered(first["message"]), second["message"], user("More.")], **SERIAL)
    assert extends(third, second) and d.call("wipe", id=77) not in d.prompt(third)


@streamed_or_whole
@pytest.mark.parametrize(
    ("family", "closer", "written"),
    [
        ("gpt-oss", "<|end|>", 'json<|message|>{"sku": "K2"}<|call|><|start|>functions.stock'),
        ("gemma4", "<channel|>", '{sku:<|"|>K2<|"|>}<tool_call|><|tool_response>response:stock'),
    ],
    ids=CHANNELLED,
)
async def test_a_hidden_call_is_never_shown_again_after_a_channel_of_reasoning(
    family, closer, written, stream
):
    d = Dialogue(family)
    client = Client(d, stream)
    body = SERIAL | {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    sample = d.sampler.bytewise(
        d.think("harbour") + d.calls(d.call("stock", sku="K2"), d.call("wipe", id=77))
    )
    first = await client.ask(ASK, sample, **body)
    assert calls_of(first) == [("stock", {"sku": "K2"})] and first["finish_reason"] == "tool_calls"
    expected = {"complete": False, "reasoning": True, "reason": "serial_tool_projection"}
    assert first["hipfire"]["certificate"] == expected
    assert first["token_ids"] == sample and d.observation(first).hidden_calls == 1
    closer_id = d.tokenizer.convert_tokens_to_ids(closer)
    assert d.sampler.requests[0].diverges_after == (closer_id,)

    messages = [*ASK, *answered(first["message"])]
    # After a result, Gemma's prompt has opened the thought.
    second = await client.ask(messages, d.think().removeprefix("<|channel>thought\n") + d.answer(), **body)
    assert history(second) == ("rebuilt", "serial_tool_projection")
    assert written in d.prompt(second) and "77" not in d.prompt(second).removeprefix(d.prompt(first))
    kept = first["prompt_token_ids"] + sample[: sample.index(closer_id) + 1]
    assert second["prompt_token_ids"][: len(kept)] == kept

    third = await client.ask([*messages, second["message"], user("More.")], **body)
    assert extends(third, second)


@streamed_or_whole
async def test_certification_changes_nothing_else(stream):
    def broken(facts):
        raise CertificationError("no verdict")

    replies = []
    for policy in (POLICY, OLDER, Policy("broken", 1, broken)):
        d = Dialogue(policy=policy)
        (choice,), usage = await Client(d, stream).send(ASK, two_calls(d), **SERIAL)
        replies.append((choice["hipfire"].pop("certificate")["reason"], choice, usage))
    assert [reason for reason, *_ in replies] == ["serial_tool_projection", None, "certification_failed"]
    assert replies[0][1:] == replies[1][1:] == replies[2][1:]


async def test_a_bug_in_certification_is_raised_and_frees_the_claim():
    verdicts = [decide, lambda facts: facts.no_such_fact, decide]
    d = Dialogue(policy=Policy("buggy", 1, lambda facts: verdicts.pop(0)(facts)))
    first = await d.ask(ASK, d.think() + d.call("ping"))
    messages = [*ASK, *answered(first["message"])]
    with pytest.raises(AttributeError, match="no_such_fact"):
        await d.ask(messages)
    assert extends(await d.ask(messages), first)


@pytest.mark.parametrize("error", [OSError, KeyError])
async def test_only_an_io_error_of_a_callers_store_becomes_a_missing_certificate(error):
    class BrokenStore(PrefixStore):
        def put(self, scope, entry):
            raise error

    d = Dialogue(store=BrokenStore(1000))
    if error is OSError:
        assert (await d.ask(ASK))["hipfire"]["certificate"]["reason"] == "certification_failed"
    else:
        with pytest.raises(KeyError):
            await d.ask(ASK)
    assert d.pipeline.stats()["running_turns"] == 0


@streamed_or_whole
async def test_siblings_are_judged_one_by_one(stream):
    d = Dialogue()
    client, one_call = Client(d, stream), d.think("Just one.") + d.call("stock", sku="K2")
    (hiding, honest, cut), _ = await client.send(
        ASK, two_calls(d), one_call, "zz" * 300, max_tokens=99, **SERIAL
    )
    assert [d.observation(choice).hidden_calls for choice in (hiding, honest, cut)] == [1, 0, 0]
    assert cut["hipfire"]["certificate"] == {"complete": False, "reasoning": False, "reason": "unfinished"}
    assert not extends(await client.ask([*ASK, *answered(hiding["message"])], **SERIAL), hiding)
    after = await client.ask([*ASK, *answered(honest["message"])], **SERIAL)
    assert extends(after, honest) and history(after) == ("appended", None)


@streamed_or_whole
@pytest.mark.parametrize("flag", [{"parallel_tool_calls": True}, {"parallel_tool_calls": None}, {}], ids=str)
async def test_true_null_and_omitted_stay_certified(flag, stream):
    d = Dialogue()
    client = Client(d, stream)
    first = await client.ask(ASK, two_calls(d), **flag)
    assert len(calls_of(first)) == 2 and first["hipfire"]["certificate"]["complete"]
    assert d.observation(first).parallel_tool_calls is flag.get("parallel_tool_calls")
    assert extends(await client.ask([*ASK, *answered(first["message"])], **flag), first)


@streamed_or_whole
@pytest.mark.parametrize(("tools", "complete"), [(None, True), ([], True), (TOOLS, False)])
async def test_a_serial_text_turn_is_certified_only_without_tools(tools, complete, stream):
    choice = await Client(Dialogue(), stream).ask(ASK, tools=tools, **SERIAL)
    assert choice["hipfire"]["certificate"]["complete"] is complete


@streamed_or_whole
async def test_an_older_policys_entries_stay_stored_and_are_never_returned(stream):
    store = PrefixStore(100_000)
    old, new = (Client(Dialogue(store=store, policy=policy), stream) for policy in (OLDER, POLICY))
    first = await old.ask(ASK, two_calls(old.d), **SERIAL)
    messages, fork = [*ASK, *answered(first["message"])], {"extra_body": {"hipfire": {"fork": True}}}
    hidden = old.d.call("wipe", id=77)
    assert hidden not in new.d.prompt(await new.ask(messages, **SERIAL, **fork))
    assert hidden in old.d.prompt(await old.ask(messages, **SERIAL, **fork))


FINE = ChoiceFacts(
    opted_out=False,
    finished=True,
    parallel_tool_calls=None,
    has_tools=True,
    has_calls=True,
    lossy=False,
    end_of_turn=True,
    reasoning_closed=True,
)
ROWS = [
    ({"opted_out": True}, "opted_out"),
    ({"finished": False}, "unfinished"),
    ({"parallel_tool_calls": False}, "serial_tool_projection"),
    ({"lossy": True}, "lossy_parse"),
    ({"end_of_turn": False}, "no_end_of_turn"),
    ({}, None),
]


@pytest.mark.parametrize("row", range(len(ROWS)))
def test_the_first_matching_row_of_the_policy_applies(row):
    facts = replace(FINE, **{key: value for change, _ in ROWS[row:] for key, value in change.items()})
    assert decide(facts) == Certificate(complete=ROWS[row][1] is None, reasoning=row > 0, reason=ROWS[row][1])


@pytest.mark.parametrize(("tools", "calls"), [(False, False), (False, True), (True, False)])
def test_serial_projection_needs_tools_or_calls(tools, calls):
    facts = replace(FINE, parallel_tool_calls=False, has_tools=tools, has_calls=calls)
    assert decide(facts).complete is not (tools or calls)
