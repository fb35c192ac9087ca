"""Admission, aborts and failures: every waiter gets an answer, and nothing leaks."""

import asyncio
import gc
import math
import os
import threading
from contextlib import aclosing
from functools import partial

import numpy as np
import pytest
import torch

from art_hipfire.engine import EngineSettings, openmp
from hipfire_adapters.sampling import InvalidSampleError, OverloadedError, SamplerDeadError, SamplerError
from hipfire_kernels import ops
from tests.support.engines import cold, engine_of, paused, request, sample, together
from tests.support.networks import network_of, random_adapter, random_tokens

PROMPT = random_tokens(120)


@pytest.fixture
def folder(checkpoint):
    return checkpoint("qwen3.5")


async def test_fifty_cancellations_leave_both_slots_free(folder, device):
    async def cancel_after(chunks, asked):
        async with aclosing(engine.sample(asked)) as stream:
            for _ in range(chunks):
                await anext(stream)

    async def cancel_between_steps(steps, asked):
        task, target = asyncio.create_task(sample(engine, asked)), engine.stats()["steps"] + steps
        await asyncio.sleep(0)
        while engine.stats()["steps"] < target and not task.done():
            await engine.run(lambda: None)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    with engine_of(folder, device, slots=2, chunk=16, kv_tokens=600, snapshots=3) as engine:
        for turn in range(10):
            prompt = PROMPT[: 10 * turn] + random_tokens(100, turn)
            await asyncio.gather(
                cancel_between_steps(2, request(prompt, 400)),  # in prefill
                cancel_between_steps(3, request(prompt, 400, seed=1)),  # waiting for its sibling's prefill
                cancel_between_steps(0, request(prompt, 400, seed=2)),  # in the queue
                cancel_after(3, request(prompt, 400, seed=3)),  # in decode
                cancel_after(2, request(prompt, 2)),  # at the final chunk
            )
            engine.check_idle()
        assert engine.stats()["aborted"] >= 35
        requests = [request(prompt, seed=seed) for seed in range(2)]
        assert await together(engine, *requests) == [await cold(engine, asked) for asked in requests]


async def test_an_abort_stops_the_work_and_keeps_what_was_computed(folder, device):
    with engine_of(folder, device, slots=1, context=8192) as engine:
        async with aclosing(engine.sample(request(PROMPT, 8000))) as stream:
            await anext(stream)
        assert (await sample(engine, request(PROMPT))).cached == 119
        assert engine.stats()["sampled_tokens"] < 4000


async def test_requests_beyond_the_slots_queue_and_beyond_the_queue_are_refused(folder, device):
    with engine_of(folder, device, slots=2, queue=3) as engine:
        requests = [request(PROMPT[:20], seed=seed) for seed in range(7)]
        results = await together(engine, *requests, return_exceptions=True)
        assert [type(result) for result in results[5:]] == [OverloadedError] * 2
        assert results[:5] == [await cold(engine, asked) for asked in requests[:5]]
        assert (await sample(engine, requests[6])).finish == "length"


async def test_a_tenant_with_a_full_queue_neither_shuts_out_nor_holds_up_another(folder, device):
    async def note(tenant):
        await sample(engine, request(PROMPT[:5], tenant=tenant))
        order.append(tenant)

    order, loud = [], [f"loud/salt {number}" for number in range(7)]
    with engine_of(folder, device, slots=1, queue=5) as engine:
        async with paused(engine):
            tasks = [asyncio.create_task(note(tenant)) for tenant in (*loud, "quiet", "quiet")]
        results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [isinstance(result, OverloadedError) for result in results] == [False] * 6 + [True, False, False]
    assert order == [loud[0], "quiet", loud[1], "quiet", *loud[2:6]]


async def test_sequences_decode_together_and_a_freed_slot_is_refilled_at_once(folder, device):
    with engine_of(folder, device, slots=4, snapshots=0, overlap=False) as engine:
        await together(engine, *(request((seed,), 40 if seed == 0 else 10) for seed in range(13)))
        assert engine.stats()["steps"] == 40


async def test_a_long_prompt_does_not_stall_a_decoding_row(folder, device):
    with engine_of(folder, device, chunk=8) as engine:
        async with paused(engine):
            long = asyncio.create_task(sample(engine, request(random_tokens(400), 1)))
            short = asyncio.create_task(sample(engine, request((1,), 10)))
        await short
        assert not long.done()
        await long


async def test_sequences_that_outgrow_the_pool_together_are_preempted_and_all_finish(folder, device):
    requests = [request(random_tokens(10, seed), 50, seed=seed) for seed in range(4)]
    with engine_of(folder, device, context=64, kv_tokens=64) as engine:
        results = await together(engine, *requests)
        assert engine.stats()["preemptions"] >= 3
        assert results == [await cold(engine, asked) for asked in requests]


async def test_more_adapters_than_places_take_turns(folder, device):
    adapters = [random_adapter(network_of(folder, device), seed, seed) for seed in range(4)]
    pairs = [(request(PROMPT[:20]), adapter) for adapter in adapters * 2]
    with engine_of(folder, device, adapters=1) as engine:
        assert await together(engine, *pairs) == [await cold(engine, *pair) for pair in pairs]


async def test_a_reply_is_clamped_to_the_room_left_and_a_full_prompt_is_refused(folder, device):
    with engine_of(folder, device, context=128) as engine:
        assert engine.capabilities.context == 128
        clamped, refused = await together(
            engine, request(PROMPT, 32), request(random_tokens(128), 32), return_exceptions=True
        )
    assert (len(clamped.ids), clamped.finish) == (8, "length")
    assert isinstance(refused, InvalidSampleError) and "128" in str(refused)


@pytest.mark.parametrize("name", ["qwen3.5", "llama"])
async def test_non_finite_logits_fail_one_request_and_poison_no_page(checkpoint, name, device):
    folder = checkpoint(name)
    broken = random_adapter(network_of(folder, device), size=math.nan)
    sound = random_adapter(network_of(folder, device))
    pairs = [(request(random_tokens(9 + seed, seed)), (None, sound)[seed % 2]) for seed in range(4)]
    with engine_of(folder, device, slots=3, context=64, kv_tokens=100, adapters=2) as engine:
        expected = [await cold(engine, *pair) for pair in pairs]
        failure, *others = await together(
            engine, (request(PROMPT[:50]), broken), *pairs, return_exceptions=True
        )
        assert type(failure) is SamplerError and "not finite" in str(failure)
        assert others == expected
        assert [await cold(engine, *pair) for pair in pairs] == expected


def fail_once(monkeypatch, error):
    """The next step raises `error` between two layers, when some states have been written and others not."""
    attend, errors = ops.paged_attention, [error]

    def failing(*arguments):
        if errors:
            raise errors.pop()
        return attend(*arguments)

    monkeypatch.setattr(ops, "paged_attention", failing)


def failure_of(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        allocate()
    return caught.value


@pytest.mark.parametrize("library", ["torch", "numpy"])
async def test_running_out_of_memory_fails_the_largest_request_only(folder, device, library, monkeypatch):
    allocate = {"torch": partial(torch.empty, device=device), "numpy": np.empty}[library]
    small, large = request(PROMPT[:20], 60), request(random_tokens(300, 1))
    with engine_of(folder, device, graphs=False) as engine:
        expected = await cold(engine, small)
        fail_once(monkeypatch, failure_of(lambda: allocate(2**56)))
        served, failure = await together(engine, small, large, return_exceptions=True)
        assert served == expected
        assert type(failure) is SamplerError and "out of memory" in str(failure)


@pytest.mark.parametrize("overlap", [False, True])
async def test_running_out_of_memory_for_top_logprobs_fails_that_request_only(
    folder, device, overlap, monkeypatch
):
    def fail(*_):
        raise torch.OutOfMemoryError("no room to sort")

    plain = request(PROMPT[:20], 12)
    with engine_of(folder, device, overlap=overlap) as engine:
        expected = await cold(engine, plain)
        monkeypatch.setattr(torch.Tensor, "topk", fail)
        failure, served = await together(
            engine, request(PROMPT[:20], top_logprobs=2), plain, return_exceptions=True
        )
        assert served == expected
        assert type(failure) is SamplerError and "out of memory" in str(failure)


async def test_no_graph_outlives_the_adapter_buffers_that_it_reads(folder, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room to pack")

    with engine_of(folder, "cpu") as engine:
        runner = engine._core._runner
        runner._lora_slots._stacked = True
        runner.launcher._graphs = {1: "captured before the buffers grew"}
        monkeypatch.setattr(runner._lora_slots, "_write", fail)
        with pytest.raises(SamplerError, match="out of memory"):
            await sample(engine, request(PROMPT), random_adapter(network_of(folder, "cpu"), 1))
        assert not runner.launcher._graphs


async def test_a_dead_engine_fails_every_waiter_and_every_later_call(folder, device, monkeypatch):
    with engine_of(folder, device, slots=2) as engine:
        fail_once(monkeypatch, RuntimeError("the device fell off"))
        failures = await together(engine, *[request(PROMPT)] * 5, return_exceptions=True)
        failures += await asyncio.gather(
            sample(engine, request(PROMPT)), engine.run(lambda: None), return_exceptions=True
        )
        assert all(isinstance(x, SamplerDeadError) and "the device fell off" in str(x) for x in failures)
        assert engine.stats()["dead"]


async def test_closing_fails_what_runs_and_what_waits(folder, device):
    with engine_of(folder, device, slots=1, context=8192) as engine:
        async with paused(engine):
            tasks = [asyncio.create_task(sample(engine, request(PROMPT, 8000))) for _ in range(3)]
        engine.close()
        failures = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(failure) for failure in failures] == [SamplerDeadError] * 3


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_stream_gets_every_delivered_token_before_the_engine_dies(folder, device, overlap):
    with engine_of(folder, device, overlap=overlap, speculate="off") as engine:
        step, delivered = engine._core.step, []

        def dying_step():
            step()
            (sequence,) = engine._core.scheduler.running
            delivered[:] = sequence.tokens[len(PROMPT) : sequence.length - sequence.placeholders].tolist()
            if len(delivered) == 5:
                raise RuntimeError("the device fell off")

        engine._core.step = dying_step
        streamed = []
        with pytest.raises(SamplerDeadError, match="the device fell off"):
            async for chunk in engine.sample(request(PROMPT, 30)):
                streamed += chunk.ids
    assert streamed == delivered


@pytest.mark.skipif(not openmp._pause_function(), reason="needs GNU OpenMP")
@pytest.mark.parametrize("work", ["request", "job"])
async def test_the_callers_openmp_threads_end_before_the_worker_computes(folder, work):
    def threads():
        return set(os.listdir("/proc/self/task"))

    own = torch.get_num_threads()
    with engine_of(folder, "cpu") as engine:
        before = threads()
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        started = threads() - before
        torch.set_num_threads(own)
        await (sample(engine, request(PROMPT, 2)) if work == "request" else engine.run(lambda: None))
        await asyncio.sleep(0.1)
        assert started - threads()


async def test_a_job_runs_on_the_worker_with_gradients_and_its_error_is_its_own(folder, device):
    with engine_of(folder, device) as engine:
        running = asyncio.create_task(sample(engine, request(PROMPT, 30)))
        thread, gradients = await engine.run(lambda: (threading.current_thread(), torch.is_grad_enabled()))
        assert gradients and thread is not threading.current_thread()
        with pytest.raises(ZeroDivisionError):
            await engine.run(lambda: 1 / 0)
        assert await running == await cold(engine, request(PROMPT, 30))


def test_one_engine_serves_one_event_loop_after_another(folder, device):
    async def leave_running():
        await anext(engine.sample(request(PROMPT, 390)))

    with engine_of(folder, device, slots=1) as engine:
        first = asyncio.run(sample(engine, request(PROMPT)))
        asyncio.run(leave_running())
        assert asyncio.run(sample(engine, request(PROMPT))) == first


async def test_control_the_idle_check_fails_while_a_sequence_runs(folder, device):
    with engine_of(folder, device, context=8192) as engine:
        async with aclosing(engine.sample(request(PROMPT, 8000))) as stream:
            await anext(stream)
            with pytest.raises(AssertionError, match="running"):
                engine.check_idle()


@pytest.mark.parametrize("setting", [{"slots": 0}, {"chunk": -1}, {"context": 1.5}, {"queue": -1}], ids=str)
def test_a_senseless_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        EngineSettings(**setting)


@pytest.mark.parametrize("settings", [{"context": 8193}, {"context": 512, "kv_tokens": 511}], ids=str)
def test_a_context_that_cannot_be_held_is_refused(folder, settings):
    with pytest.raises(ValueError, match="context"), engine_of(folder, "cpu", **settings):
        pass


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA graphs")
async def test_a_cuda_capture_survives_an_earlier_engine_becoming_garbage(folder, monkeypatch):
    with engine_of(folder, "cuda") as engine:
        expected = await sample(engine, request(PROMPT))
        graphs = list(engine._core._runner.launcher._graphs.captured.values())
    rope = ops.rope

    def littering(*arguments):
        if graphs and torch.cuda.is_current_stream_capturing():
            cycle = [graphs.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(100_000)]  # enough to start the collector
        return rope(*arguments)

    monkeypatch.setattr(ops, "rope", littering)
    with engine_of(folder, "cuda") as engine:
        assert await sample(engine, request(PROMPT)) == expected
    assert not graphs and gc.isenabled()


async def test_a_stream_gets_its_tokens_before_a_job_runs(folder, device):
    def unsent():
        return [sequence.take_output(last=False).ids for sequence in engine._core.scheduler.running]

    with engine_of(folder, device) as engine:
        async with aclosing(engine.sample(request(PROMPT[:5], 400))) as chunks:
            await anext(chunks)
            assert await engine.run(unsent) == [()]
