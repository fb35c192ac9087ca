"""A reply that is not streamed leaves the engine in one chunk, and loses nothing by that."""

import asyncio

from tests.support.errand import ask
from tests.support.serving import until


async def test_an_aborted_turn_keeps_the_tokens_that_the_engine_held(backend, model):
    engine = backend._runtimes[model.base_model].engine
    fields = {"seed": 0, "extra_body": {"ignore_eos": True, "hipfire": {"session": "s"}}}
    turn = asyncio.create_task(ask(model, max_tokens=900, **fields))
    await until(lambda: engine.stats()["steps"] > 10)
    await model.openai_client().post("/sessions/s/abort", cast_to=object)
    aborted = await turn
    count = len(aborted.token_ids)
    assert aborted.finish_reason == "aborted" and 5 < count < 900
    await until(lambda: engine.stats()["aborted"])
    assert engine.stats()["sampled_tokens"] >= count

    whole = await ask(model, max_tokens=count, **fields)
    streamed = await ask(model, max_tokens=count, stop="a stop string makes it stream", **fields)
    for other in (whole, streamed):
        assert (other.token_ids, other.logprobs) == (aborted.token_ids, aborted.logprobs)
    engine.check_idle()
