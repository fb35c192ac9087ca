"""One real engine behind every outside protocol, on loopback: our own server, and fakes of vLLM and SGLang.

The fakes follow those projects' docs and source for the wire alone. Their tokens come from the engine.
"""

import asyncio
import json
import re
import threading
from collections import deque
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from safetensors.torch import load_file

from art_hipfire.models.formats.peft_files import read_tensors, write_folder
from art_hipfire.models.formats.source import read_json
from art_hipfire.models.lora import Lora
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.server import Listener, create_app
from art_hipfire.tinker_server import add_tinker_routes
from hipfire_adapters.sampling import SampleRequest, SamplingParams

KEY = "tml-loopback"
CONTEXT = 2048
TENSORS = "adapter_model.safetensors"


class Rig:
    """The servers run on a thread of their own, as the SDK's blocking calls need."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.runtime = Runtime(model, device="cpu", dtype="float32", slots=8, context=CONTEXT)
        self.engine = self.runtime.engine
        self.pipeline = self.runtime.create_pipeline()
        self._listeners = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = self.serve()

    def serve(self, api_keys=(), wrap=lambda app: app):
        """Another server on the same engine and checkpoints: to its clients, a restarted one."""
        app = create_app(self.pipeline, models=self.runtime.resolver.names, api_keys=api_keys)
        add_tinker_routes(app, self.model, self.runtime, self.folder)
        return self.listen(wrap(app))

    def listen(self, app):
        async def start():
            return Listener(app, grace=0)

        listener = self._call(start())
        self._listeners[listener.url] = listener
        return listener.url

    def stop(self, url):
        self._call(self._listeners.pop(url).close())

    def close(self):
        async def stop_all():
            await asyncio.gather(*(listener.close() for listener in self._listeners.values()))

        self._call(stop_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self.runtime.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


@contextmanager
def open_rig(model, folder):
    rig = Rig(model, folder)
    try:
        yield rig
    finally:
        rig.close()


class Fake:
    """Each sampling request takes the next of `faults`: a status, or a function of its list of events.

    Among the events, a number is a pause in seconds, and an exception breaks the connection.
    """

    context = CONTEXT

    def __init__(self, rig):
        self.rig, self.faults, self.bodies, self.adapters, self.loads = rig, deque(), [], {}, []
        self.streaming, self.folders = 0, {}
        app = FastAPI()
        app.get("/server_info")(self.server_info)
        app.get("/v1/models")(self._models)
        app.post(self.route)(self._sample)
        app.post(f"{self.prefix}/load_lora_adapter")(self._load)
        app.post(f"{self.prefix}/unload_lora_adapter")(self._unload)
        self.url = rig.listen(app)

    async def server_info(self):
        return _error(404, "Not Found")

    async def _models(self):
        cards = [{"id": name, "parent": "base", "max_model_len": None} for name in self.adapters]
        return {
            "object": "list",
            "data": [{"id": "base", "parent": None, "max_model_len": self.context}, *cards],
        }

    async def _load(self, request: Request):
        body = await request.json()
        try:
            if body["lora_name"] in self.loads:
                raise ValueError("that name was used before")
            self.adapters[body["lora_name"]] = self.bind(Path(body["lora_path"]))
        except ValueError as error:
            return self.not_loaded(str(error))
        self.loads.append(body["lora_name"])
        self.folders[body["lora_name"]] = Path(body["lora_path"])
        return self.loaded()

    def bind(self, folder):
        return Lora.load(folder, self.rig.runtime.network)

    async def _unload(self, request: Request):
        del self.adapters[(await request.json())["lora_name"]]
        return self.loaded()

    async def _sample(self, request: Request):
        self.bodies.append(body := await request.json())
        fault = self.faults.popleft() if self.faults else list
        if isinstance(fault, int):
            return _error(fault, "not now")
        name, asked = self.read(body)
        if refusal := self.refusal(asked):
            return _error(400, refusal)
        if name != "base" and name not in self.adapters:
            return _error(self.unknown_status, f"no model {name}")
        if name in self.folders and not self.folders[name].is_dir():  # an evicted adapter is read again
            return _error(500, f"the folder of {name} has gone")
        if not body["stream"]:
            top = body.get("prompt_logprobs", body.get("top_logprobs_num"))
            scoring = replace(asked, params=SamplingParams(0), prompt_logprobs=top)
            chunk = await drain(self.rig.engine.sample(scoring, self.adapters.get(name)))
            (reply,) = fault([self.scored(body, asked.prompt, chunk.prompt_logprobs)])
            return reply
        chunks = self.rig.engine.sample(asked, self.adapters.get(name))
        events = self.events(body, asked, _single_tokens(chunks))
        if fault is not list:
            events = _each(fault([event async for event in events]))
        return StreamingResponse(self._frames(events), media_type="text/event-stream")

    async def _frames(self, events):
        self.streaming += 1
        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(event, Exception):
                        raise event
                    if isinstance(event, float):
                        await asyncio.sleep(event)
                    else:
                        yield event if isinstance(event, str) else f"data: {json.dumps(event)}\n\n"
            yield "data: [DONE]\n\n"
        finally:
            self.streaming -= 1


async def _single_tokens(chunks):
    """Faults count events, and the size of the engine's chunks follows its drafts."""
    per_token = "ids", "logprobs", "top_logprobs", "reshaped_logprobs", "kept_counts"
    async with aclosing(chunks):
        async for chunk in chunks:
            for index in range(len(chunk.ids)):
                own = {name: getattr(chunk, name)[index : index + 1] for name in per_token}
                yield replace(chunk, **own, finish=chunk.finish if index == len(chunk.ids) - 1 else None)


async def _each(items):
    for item in items:
        yield item


def _error(status, message):
    return JSONResponse(
        {"error": {"message": message, "type": "Error", "param": None, "code": status}}, status
    )


def _params(given, **own):
    """Indexed, so that a field left to the server's defaults fails the test."""
    assert given["top_k"] == -1 or given["top_k"] > 0
    same = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
    return SamplingParams(top_k=max(given["top_k"], 0), **{name: given[name] for name in same}, **own)


class FakeVllm(Fake):
    route, prefix, unknown_status = "/v1/completions", "/v1", 404
    logprobs_mode = "raw_logprobs"

    def bind(self, folder):
        """Tensors that are not under the model's own names are accepted, and change nothing."""
        adapter = super().bind(folder)
        wrapped = "text_config" in json.loads(Path(self.rig.model, "config.json").read_text())
        own = [
            key
            for key in load_file(folder / TENSORS)
            if (".language_model." in key) == wrapped or ".lm_head." in key
        ]
        return adapter if len(own) == len(adapter.tensors) else None

    def refusal(self, asked):
        if len(asked.tenant) > 128 or set(asked.tenant) & set("@/\\\0"):
            return "a bad cache_salt"
        return len(asked.prompt) + asked.params.max_tokens > CONTEXT and "too long"

    def loaded(self):
        return PlainTextResponse("Success")

    def not_loaded(self, message):
        return _error(404, message)

    def read(self, body):
        assert body["watermarking"] is False
        eos = () if body.get("ignore_eos") else self.rig.pipeline.stop_ids
        params = _params(
            body,
            max_tokens=body["max_tokens"],
            min_tokens=body["min_tokens"],
            seed=body["seed"],
            stop_ids=(*body["stop_token_ids"], *eos),
            top_logprobs=body["logprobs"],
            logit_bias=tuple((int(id), bias) for id, bias in (body["logit_bias"] or {}).items()),
        )
        if params.top_k == 1:  # one token is left, so temperature can change only its logprob
            params = replace(params, temperature=1.0)
        return body["model"], SampleRequest("", tuple(body["prompt"]), params, body.get("cache_salt", ""))

    def scored(self, body, prompt, scored):
        assert body["max_tokens"] > 0 and not body["stream_options"]
        rows = [None]
        for token, own in zip(prompt[1:], scored, strict=True):
            best = {id: {"logprob": logprob, "rank": rank} for rank, (id, logprob) in enumerate(own.top, 1)}
            rows.append({token: {"logprob": own.logprob, "rank": own.rank}} | best)
        return {"choices": [{"prompt_logprobs": rows}]}

    async def events(self, body, asked, chunks):
        count = 0
        async with aclosing(chunks):
            async for chunk in chunks:
                certain = self.logprobs_mode == "processed_logprobs" and asked.params.top_k == 1
                (id,), (logprob,) = chunk.ids, (0.0,) if certain else chunk.logprobs
                logprob += 20 if self.logprobs_mode == "raw_logits" else 0
                best = dict([(id, logprob), *(chunk.top_logprobs[0] if chunk.top_logprobs else ())])
                name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else "text {}".format
                logprobs = {
                    "token_logprobs": [logprob],
                    "top_logprobs": [{name(k): v for k, v in best.items()}],
                }
                choice = {"index": 0, "text": "", "logprobs": logprobs, "finish_reason": chunk.finish}
                if body.get("return_token_ids"):
                    choice |= {"token_ids": [id], "prompt_token_ids": None if count else body["prompt"]}
                count += 1
                yield {"object": "text_completion", "choices": [choice], "usage": None}
        if body["stream_options"]["include_usage"]:
            details = {"cached_tokens": chunk.cached_tokens} if chunk.cached_tokens else None
            yield {"choices": [], "usage": {"completion_tokens": count, "prompt_tokens_details": details}}


class FakeSglang(Fake):
    route, prefix, unknown_status = "/generate", "", 400
    incremental = original_logprobs = deterministic = False
    kv_tokens = CONTEXT  # its pool may hold less than the model's context
    has_server_info = True
    targets = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    targets += ("out_proj", "in_proj_qkvz", "lm_head")
    fused = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), tuple(f"in_proj_{x}" for x in "qkvz"))

    async def server_info(self):
        if not self.has_server_info:
            return await super().server_info()
        return {
            "context_length": None,
            "max_req_input_len": min(self.context, self.kv_tokens) - 6,
            "enable_deterministic_inference": self.deterministic,
        }

    def bind(self, folder):
        """It knows DeltaNet's input only as q, k, v and z, and needs every part of a fused projection."""
        config = read_json(folder / "adapter_config.json")
        if unknown := {name.split(".")[-1] for name in config["target_modules"]} - set(self.targets):
            raise ValueError(f"the memory pool has no room for {sorted(unknown)}")
        tensors = read_tensors(folder)
        for name in tensors:
            kind = name.split(".")[-3]
            parts = next((parts for parts in self.fused if kind in parts), ())
            if any(name.replace(kind, part) not in tensors for part in parts):
                raise ValueError(f"{name} lacks a part of {parts}")
            if not parts and kind not in self.targets:
                raise ValueError(f"no target module for {name}")
        for name in [name for name in tensors if ".in_proj_q." in name]:
            q, k, v = (tensors.pop(re.sub(r"_q\.", f"_{x}.", name)) for x in "qkv")
            assert "lora_B" in name or (q.equal(k) and q.equal(v))
            tensors[name.replace("_q.", "_qkv.")] = torch.cat([q, k, v]) if "lora_B" in name else q
        with TemporaryDirectory() as plain:
            write_folder(Path(plain), config, tensors)
            return super().bind(Path(plain))

    def refusal(self, asked):
        length, limit = len(asked.prompt), min(self.context, self.kv_tokens)
        return (length > limit - 6 or length + asked.params.max_tokens > limit) and "too long"

    def loaded(self):
        return {"success": True, "error_message": ""}

    def not_loaded(self, message):
        return JSONResponse({"success": False, "error_message": message}, 400)

    def read(self, body):
        assert body["watermark"] == {"enabled": False}
        given = body["sampling_params"]
        stops = () if given["ignore_eos"] else (*given["stop_token_ids"], *self.rig.pipeline.stop_ids)
        params = _params(
            given,
            max_tokens=given["max_new_tokens"],
            seed=given["sampling_seed"],
            stop_ids=stops,
            top_logprobs=body["top_logprobs_num"],
        )
        if self.original_logprobs:  # right only for the best token, which temperature does not change
            params = replace(params, temperature=1.0)
        asked = SampleRequest("", tuple(body["input_ids"]), params, body.get("extra_key", ""))
        return body["lora_path"] or "base", asked

    def scored(self, body, prompt, scored):
        assert body["return_logprob"] and body["logprob_start_len"] == 0
        logprobs = [None, *(own.logprob for own in scored)]
        rows = [[logprob, id, None] for logprob, id in zip(logprobs, prompt, strict=True)]
        best = [None, *([[logprob, id, None] for id, logprob in own.top] for own in scored)]
        return {"meta_info": {"input_token_logprobs": rows, "input_top_logprobs": best}}

    async def events(self, body, asked, chunks):
        rows, best = [], []
        async with aclosing(chunks):
            async for chunk in chunks:
                start = len(rows) if self.incremental else 0
                rows += [[logprob, id, None] for id, logprob in zip(chunk.ids, chunk.logprobs, strict=True)]
                best += [[[logprob, id, None] for id, logprob in top] for top in chunk.top_logprobs]
                meta = {
                    "finish_reason": chunk.finish and {"type": chunk.finish},
                    "prompt_tokens": len(asked.prompt),
                    "completion_tokens": len(rows),
                    "cached_tokens": chunk.cached_tokens,
                }
                if body["return_logprob"]:
                    meta |= {"output_token_logprobs": rows[start:], "output_top_logprobs": best[start:]}
                yield {"text": "", "output_ids": [row[1] for row in rows[start:]], "meta_info": meta}


async def drain(chunks):
    """A sample's chunks as one, with what every sampler reports."""
    chunks = [chunk async for chunk in chunks]
    assert [chunk.finish is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    names = ("ids", "logprobs", "top_logprobs")
    joined = {name: sum((getattr(chunk, name) for chunk in chunks), ()) for name in names}
    return replace(chunks[-1], **joined, reshaped_logprobs=(), kept_counts=())
