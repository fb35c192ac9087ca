"""The routes."""

import time
from collections.abc import Callable, Iterable, Sequence

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from art_hipfire.server import completions
from art_hipfire.server.admission import MAX_BODY_BYTES, Admission, check_keys
from art_hipfire.server.metrics import Metrics, Stats
from art_hipfire.server.wire import EventStream, Json, json_reply, list_reply, read_json
from hipfire_adapters import chat, responses
from hipfire_adapters.errors import TurnError
from hipfire_adapters.turn import Pipeline


def create_app(
    pipeline: Pipeline,
    *,
    models: Callable[[], Iterable[str]] = tuple,
    stats: Stats = dict,
    api_keys: Sequence[str] = (),
    heartbeat: float = 10.0,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """`models` gives the names to list, and `stats` the sampler's counters, where `dead` fails /health.

    Each of `api_keys` is a tenant. Without any, and in process, every request is the tenant "".
    """
    check_keys(api_keys)
    stored = responses.Responses(pipeline)
    metrics = Metrics(engine=stats, turns=pipeline.stats, responses=stored.stats)
    pipeline.listen(metrics.turn)
    # The schema pages would load their scripts from another site, and describe none of the bodies.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Admission, api_keys=api_keys, max_body_bytes=max_body_bytes, metrics=metrics)
    _add_sampling(app, pipeline, heartbeat)
    _add_responses(app, stored, heartbeat)
    _add_sessions(app, pipeline)
    _add_models(app, models)
    _add_monitoring(app, stats, metrics)
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.scope['path']}: {error.detail}"
    refusal = TurnError(message, status=error.status_code, code="unknown_route")
    return json_reply(refusal.body(), refusal.status, dict(error.headers or {}))


def _add_sampling(app: FastAPI, pipeline: Pipeline, heartbeat: float) -> None:
    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        asked = chat.parse(read_json(request.state.body), request.state.caller)
        if asked.stream:
            return EventStream(chat.stream(pipeline, asked), heartbeat)
        return json_reply(await chat.complete(pipeline, asked))

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        asked = completions.parse(read_json(request.state.body), request.state.caller)
        if asked.stream:
            return EventStream(completions.stream(pipeline, asked), heartbeat)
        return json_reply(await completions.complete(pipeline, asked))


def _add_responses(app: FastAPI, stored: responses.Responses, heartbeat: float) -> None:
    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        asked = responses.parse(read_json(request.state.body), request.state.caller)
        if asked.stream:
            return EventStream(stored.stream(asked), heartbeat, named=True)
        return json_reply(await stored.complete(asked))

    @app.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> Response:
        for name, value in request.query_params.items():
            if (name, value) != ("stream", "false"):
                message = f"{name} is not supported: a stored response comes whole, as it was created."
                raise TurnError(message, code="unsupported", param=name)
        return json_reply(await stored.get(response_id, request.state.caller.tenant))

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(request: Request, response_id: str) -> Response:
        return json_reply(await stored.cancel(response_id, request.state.caller.tenant))


def _add_sessions(app: FastAPI, pipeline: Pipeline) -> None:
    @app.get("/v1/sessions/{session:path}")
    async def get_session(request: Request, session: str) -> Response:
        observations = pipeline.each_observation(session, tenant=request.state.caller.tenant)
        records = (observation.to_dict() for observation in observations)
        return list_reply({"id": session, "object": "session"}, "observations", records)

    @app.post("/v1/sessions/{session:path}/abort")
    async def abort_session(request: Request, session: str) -> Response:
        aborted = await pipeline.abort_everywhere(session, tenant=request.state.caller.tenant)
        return json_reply({"id": session, "object": "session", "aborted": aborted})


def _add_models(app: FastAPI, models: Callable[[], Iterable[str]]) -> None:
    created = int(time.time())

    def describe(name: str) -> Json:
        return {"id": name, "object": "model", "created": created, "owned_by": "art-hipfire"}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_reply({"object": "list", "data": [describe(name) for name in models()]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if name not in models():
            raise TurnError(f"No model is named {name!r}.", status=404, code="model_not_found")
        return json_reply(describe(name))


def _add_monitoring(app: FastAPI, stats: Stats, metrics: Metrics) -> None:
    @app.get("/health")
    async def health() -> Response:
        if stats().get("dead"):
            raise TurnError("The sampler has stopped for good.", status=503, code="sampler_dead")
        return json_reply({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
