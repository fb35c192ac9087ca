"""The sampling fields that scripts written for vLLM send with a conversation."""

import pytest

from hipfire_adapters.errors import TurnError
from tests.support.dialogue import Dialogue, user

ASK = [user("Go.")]


async def refused(request):
    with pytest.raises(TurnError) as caught:
        await request
    return caught.value.code, caught.value.param


async def test_ignore_eos_samples_up_to_the_limit():
    d = Dialogue("smollm2")
    ids = [*d.sampler.spell("a"), d.pipeline.stop_ids[0], *d.sampler.spell("bcd")]
    choice = await d.ask(ASK, ids, ignore_eos=True, max_tokens=4)
    assert (choice["token_ids"], choice["finish_reason"]) == (ids[:4], "length")
    assert d.observation(choice).params.stop_ids == ()


async def test_a_stop_token_ends_the_reply_and_is_no_part_of_its_text():
    d = Dialogue("smollm2")
    ids = d.sampler.spell("abcd")
    choice = await d.ask(ASK, ids, stop_token_ids=[ids[2]])
    assert (choice["token_ids"], choice["message"]["content"]) == (ids[:3], "ab")


@pytest.mark.parametrize(("name", "value"), [("ignore_eos", True), ("stop_token_ids", [5])])
async def test_only_a_grammar_decides_where_its_reply_ends(name, value):
    request = Dialogue().ask(ASK, tool_choice="required", **{name: value})
    assert await refused(request) == ("unsupported", name)
