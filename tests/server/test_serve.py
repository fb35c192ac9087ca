"""`art-hipfire serve` as a process, and the real engine behind the app."""

import asyncio
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.server import Listener, create_app, session_url
from art_hipfire.server.listening import bind, is_loopback
from tests.support.networks import network_of, random_adapter, reference_of
from tests.support.serving import WAYS, Talk, http_client
from tests.support.taught import CITIES, TOOLS

FUNCTIONS = [tool["function"] for tool in TOOLS]
STORED_CHECKPOINT = Path(__file__).parents[1] / "runs/stored/v2/tests/models/errand/checkpoints/0003"
HELLO = [{"role": "user", "content": "Hello!"}]


@pytest.fixture(scope="module")
def server(taught, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    random_adapter(network_of(taught, "cpu")).save(adapter, taught)
    command = [sys.executable, "-c", "from art_hipfire.cli import app; app()", "serve", taught, "--port", "0"]
    command += [
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--slots",
        "2",
        "--context",
        "4096",
        "--tool-grammar",
    ]
    command += ["--limit", "max_stops=3"]
    command += ["--api-key", "one", "--api-key", "two", "--adapter", f"tuned={adapter}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith(f"Serving {taught}, tuned at http://127.0.0.1:")
            yield SimpleNamespace(process=process, url=ready.split()[-1].removesuffix("/v1"))
        finally:
            process.kill()


@pytest.fixture
async def client(server, request):
    async with http_client(session_url(server.url, request.node.name), "one") as client:
        yield client


async def test_a_limit_is_that_of_its_flag(client, taught):
    messages = [{"role": "user", "content": "Hi."}]
    with pytest.raises(openai.BadRequestError, match="stop"):
        await client.chat.completions.create(model=taught, messages=messages, stop=list("abcd"), max_tokens=1)


@pytest.mark.parametrize(("way", "city"), list(zip(WAYS, CITIES, strict=True)))  # so that none warms the next
async def test_a_named_tool_round_trip_is_enforced_and_warm(client, taught, way, city):
    talk = Talk(client, way, functions=FUNCTIONS, model=taught)
    named = {"type": "function", "name": "get_time"}  # left alone, the model would call get_weather
    first = await talk.ask(f"What is the weather in {city}?", tool_choice=named, temperature=0)
    assert [name for name, _ in first.calls] == ["get_time"]

    # Pushed this hard towards a call, the model makes one unless the grammar forbids it.
    opener = load_tokenizer(taught).convert_tokens_to_ids("<tool_call>")
    limit = {"max_tokens" if way.startswith("chat") else "max_output_tokens": 64}
    pushed = {"temperature": 0, "extra_body": {"logit_bias": {opener: 100}}, **limit}
    second = await talk.answer(first, "noon", tool_choice="none", **pushed)
    assert second.text.startswith("It is") and not second.calls and opener not in second.ids
    assert second.hipfire["history"] == "appended"
    assert second.cached == len(first.prompt_ids) + len(first.ids) - 1


async def test_greedy_calls_equal_those_of_transformers(client, taught):
    tokenizer, reference = load_tokenizer(taught), reference_of(taught)
    greedy = {"do_sample": False, "max_new_tokens": 100, "eos_token_id": tokenizer.eos_token_id}
    for question, count in (("What time is it in Lima?", 1), ("What is the weather in Paris and Oslo?", 2)):
        said = await Talk(client, "chat", functions=FUNCTIONS, model=taught).ask(question, temperature=0)
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], tools=TOOLS, add_generation_prompt=True
        )["input_ids"]
        expected = reference.generate(torch.tensor([prompt]), **greedy)[0].tolist()
        assert said.prompt_ids + said.ids == expected and len(said.calls) == count


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_completions_on_a_chat_prompt_sample_what_chat_did(client, taught):
    reply = await client.chat.completions.create(model=taught, messages=HELLO, temperature=1.5, max_tokens=20)
    seen = (await client.get(f"/sessions/{reply.choices[0].hipfire['session']}", cast_to=object))[
        "observations"
    ]
    fields = {name: seen[0]["params"][name] for name in ("seed", "temperature", "max_tokens")}
    again = await client.completions.create(
        model=taught,
        prompt=reply.prompt_token_ids,
        logprobs=0,
        extra_body={"return_token_ids": True},
        **fields,
    )
    assert again.choices[0].token_ids == seen[0]["ids"]
    assert again.choices[0].logprobs.token_logprobs == seen[0]["logprobs"]
    with pytest.raises(openai.BadRequestError):
        await client.completions.create(model=taught, prompt=[10**6], stream=True)


async def test_the_flags_take_effect(client, taught):
    async def ask(client=client, model=taught, messages=HELLO):
        return await client.chat.completions.create(
            model=model, messages=messages, tools=TOOLS, temperature=0
        )

    assert [model.id for model in (await client.models.list()).data] == [taught, "tuned"]
    base, tuned, again = await ask(), await ask(model="tuned"), await ask()
    assert base.choices[0].logprobs == again.choices[0].logprobs != tuned.choices[0].logprobs
    other = await ask(client.with_options(api_key="two"))
    assert (
        again.usage.prompt_tokens_details.cached_tokens > other.usage.prompt_tokens_details.cached_tokens == 0
    )
    session = await client.get(f"/sessions/{base.choices[0].hipfire['session']}", cast_to=object)
    assert session["observations"][0]["params"]["grammar"]
    with pytest.raises(openai.AuthenticationError):
        await ask(client.with_options(api_key="three"))
    with pytest.raises(openai.NotFoundError, match="tuned"):
        await ask(model="other")
    with pytest.raises(openai.BadRequestError, match=r"4,?096"):
        await ask(messages=[{"role": "user", "content": "1" * 4096}])
    assert "hipfire_engine_slots 2.0" in await client.get(str(client.base_url.join("/metrics")), cast_to=str)


async def test_a_signal_lets_running_requests_finish(server, client, taught):
    """Last of those that use `server`, which it stops."""
    endless = dict.fromkeys(map(str, load_tokenizer(taught).all_special_ids), -100)
    fields = {"model": taught, "messages": HELLO, "logit_bias": endless, "max_tokens": 100}
    stream = await client.chat.completions.create(**fields, stream=True)
    server.process.send_signal(signal.SIGTERM)
    chunks = [chunk.choices[0] async for chunk in stream]
    assert chunks[-1].finish_reason == "length"
    assert sum(len(chunk.model_extra.get("token_ids", ())) for chunk in chunks) == 100
    assert await asyncio.to_thread(server.process.wait, 60) == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--host", "0.0.0.0"], "--allow-anonymous"),
        (["--api-key", ""], "API key"),
        (["--adapter", "a=missing"], "neither a folder"),
        (["--adapter", "a=.", "--adapter", "a=."], "two models"),
        (["--slots", "0"], "--slots"),
        (["--limit", "max_tools"], "not NAME=NUMBER"),
        (["--limit", "max_tools=0"], "whole number from 1"),
        (["--limit", "store=1"], "no limit 'store'"),
        (["--port", "0"], "config.json"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(tmp_path, arguments, said):
    result = CliRunner().invoke(app, ["serve", str(tmp_path), *arguments], env={"COLUMNS": "300"})
    assert result.exit_code in (1, 2) and said in result.output


@pytest.mark.parametrize("more", [[], ["--workers", "1"], ["--sampler", "vllm", "--sampler-url", "unused"]])
def test_a_checkpoint_with_a_wrong_checksum_is_refused_before_anything_starts(tmp_path, more):
    folder = shutil.copytree(STORED_CHECKPOINT, tmp_path / "checkpoint")
    command = ["serve", str(tmp_path), "--port", "0", "--adapter", f"tuned={folder}"]
    # While the checkpoint is whole, the command gets as far as the model, which is missing.
    assert "config.json" in CliRunner().invoke(app, command).output

    weights = folder / "adapter_model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-1] ^= 1
    weights.write_bytes(data)
    result = CliRunner().invoke(app, [*command, *more], env={"COLUMNS": "400"})
    assert result.exit_code == 2 and f"{weights} is damaged: its checksum" in result.output


@pytest.mark.parametrize("consent", [["--allow-anonymous"], ["--api-key", "one"]])
def test_a_key_or_the_flag_allows_any_host(tmp_path, monkeypatch, consent):
    asked = []
    monkeypatch.setattr(
        "art_hipfire.server.listening.bind", lambda host, port: asked.append(host) or bind("127.0.0.1", 0)
    )
    CliRunner().invoke(app, ["serve", str(tmp_path), "--host", "0.0.0.0", *consent])
    assert asked == ["0.0.0.0"]


def test_only_loopback_counts_as_loopback():
    hosts = ["127.0.0.1", "127.1.2.3", "::1", "localhost", "", "::", "192.0.2.1", "localhost.example"]
    assert [host for host in hosts if is_loopback(host)] == hosts[:4]


def test_a_busy_port_is_reported_before_the_model_loads(tmp_path):
    with bind("127.0.0.1", 0) as taken:
        result = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 2 and "cannot bind" in result.output


@pytest.mark.slow
async def test_five_turns_on_smollm2_all_end_well(smollm2):
    battery = {
        "What is the capital of France?": "Paris",
        "And the capital of Italy?": "Rome",
        "What is the largest planet? Answer in one sentence.": "Jupiter",
        "What colour is grass? Answer in one sentence.": "grass",
        "What is 2 + 2?": "4",
    }
    with closing(
        Runtime(smollm2, device="cpu", dtype="float32", slots=1, context=1024, training=False)
    ) as runtime:
        pipeline = runtime.create_pipeline()
        async with Listener(create_app(pipeline)) as on, http_client(f"{on.url}/v1") as client:
            talk = Talk(client, "chat", model=smollm2)
            for turn, (question, answer) in enumerate(battery.items()):
                said = await talk.ask(question, temperature=0, max_tokens=100)
                runs = [tuple(said.ids[at : at + 6]) for at in range(len(said.ids) - 5)]
                assert answer in said.text and len(set(runs)) == len(runs)
                assert pipeline.observations(said.hipfire["session"])[-1].finish_reason == "stop"
                assert said.hipfire["history"] == ("appended" if turn else "new")
