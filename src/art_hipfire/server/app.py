"""The HTTP routes. The wire formats are in `hipfire_adapters.protocols`.

FastAPI keeps every route function in a cache that lasts as long as the process. A route therefore finds what
it serves in `app.state`: a closure would keep the pipeline, and so the model's weights, alive for good.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from art_hipfire.server.admission import MAX_BODY_BYTES, Admission, check_keys
from art_hipfire.server.client import build_completion, direct_completions
from art_hipfire.server.metrics import Metrics, Stats
from art_hipfire.server.wire import EventStream, Json, error_body, json_reply, list_reply, read_json
from hipfire_adapters.errors import TurnError
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols import chat, completions, messages, responses

_router = APIRouter()


@dataclass(frozen=True)
class _AppState:
    """What one app's routes answer from."""

    pipeline: Pipeline
    responses: responses.Responses
    messages: messages.MessagesApi
    models: Callable[[], Iterable[str]]
    stats: Stats
    metrics: Metrics
    heartbeat: float
    created: int


def create_app(
    pipeline: Pipeline,
    *,
    models: Callable[[], Iterable[str]] = tuple,
    stats: Stats = dict,
    api_keys: Sequence[str] = (),
    heartbeat: float = 10.0,
    max_body_bytes: int = MAX_BODY_BYTES,
    middleware: Callable[[ASGIApp], ASGIApp] | None = None,
) -> FastAPI:
    """Builds the app, with OpenAI's and Anthropic's routes, over `pipeline`.

    `models` gives the names to list. `stats` gives the sampler's counters, of which `dead` fails /health.
    Each of `api_keys` is a tenant. Without keys, and in process, every request belongs to the tenant "".
    `heartbeat` is the longest silence of a stream, in seconds.
    `middleware` wraps the routes, so it sees only admitted requests, and it sees the routes' exceptions.
    """
    check_keys(api_keys)
    responses_api = responses.Responses(pipeline)
    messages_api = messages.MessagesApi(pipeline)
    metrics = Metrics(
        engine=stats, turns=pipeline.stats, responses=responses_api.stats, messages=messages_api.stats
    )
    pipeline.listen(metrics.record_turn)
    # The schema pages would load their scripts from another site, and describe none of the bodies.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    if middleware:
        app.add_middleware(middleware)
    app.add_middleware(Admission, api_keys=api_keys, max_body_bytes=max_body_bytes, metrics=metrics)
    app.state.served = _AppState(
        pipeline, responses_api, messages_api, models, stats, metrics, heartbeat, int(time.time())
    )
    app.router.routes.extend(_router.routes)
    return app


def _state(request: Request) -> _AppState:
    return request.app.state.served


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.scope['path']}: {error.detail}"
    refusal = TurnError(message, status=error.status_code, code="unknown_route")
    return json_reply(error_body(refusal, request.scope["path"]), refusal.status, dict(error.headers or {}))


async def create_chat_completion(request: Request) -> Response:
    """Chat Completions, whole or streamed."""
    state = _state(request)
    request.scope["route"] = _CHAT_ROUTE  # for the metrics; only a recent Starlette sets this
    # A training script's middleware has read the body already, and knows the rollout's earlier messages.
    parse = getattr(request.state, "parse_chat", None) or partial(chat.parse, read_json(request.state.body))
    parsed = parse(request.state.caller)
    if parsed.stream:
        return EventStream(chat.stream(state.pipeline, parsed), state.heartbeat)
    direct = direct_completions.get()
    if direct is None or parsed.tokens_as_ids or parsed.prompt_logprobs is not None:
        return json_reply(await chat.complete(state.pipeline, parsed))
    direct.append(build_completion(state.pipeline.codec, parsed, await state.pipeline.complete(parsed.turn)))
    return Response()


# Every turn of a rollout comes this way, so it skips FastAPI's search for the function's dependencies.
_CHAT_ROUTE = Route("/v1/chat/completions", create_chat_completion, methods=["POST"])
_router.routes.append(_CHAT_ROUTE)


@_router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    """Completions, whole or streamed."""
    state = _state(request)
    parsed = completions.parse(read_json(request.state.body), request.state.caller)
    if parsed.stream:
        return EventStream(completions.stream(state.pipeline, parsed), state.heartbeat)
    return json_reply(await completions.complete(state.pipeline, parsed))


@_router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    """Responses, whole or streamed."""
    state = _state(request)
    parsed = responses.parse(read_json(request.state.body), request.state.caller)
    if parsed.stream:
        return EventStream(state.responses.stream(parsed), state.heartbeat, named=True)
    return json_reply(await state.responses.complete(parsed))


@_router.get("/v1/responses/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    """A stored response."""
    for name, value in request.query_params.items():
        if (name, value) != ("stream", "false"):
            message = f"{name} is not supported: a stored response comes whole, as it was created."
            raise TurnError(message, code="unsupported", param=name)
    return json_reply(await _state(request).responses.get(response_id, request.state.caller.tenant))


@_router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(request: Request, response_id: str) -> Response:
    """Cancels a stored response that is still being generated."""
    return json_reply(await _state(request).responses.cancel(response_id, request.state.caller.tenant))


@_router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    """Anthropic's Messages, whole or streamed."""
    state = _state(request)
    parsed = messages.parse(read_json(request.state.body), request.state.caller)
    if parsed.stream:
        return EventStream(state.messages.stream(parsed), state.heartbeat, named=True)
    return json_reply(await state.messages.complete(parsed))


@_router.post("/v1/messages/count_tokens")
async def count_message_tokens(request: Request) -> Response:
    """The length of a Messages request's prompt."""
    parsed = messages.parse_count(read_json(request.state.body), request.state.caller)
    return json_reply(await _state(request).messages.count_tokens(parsed))


@_router.get("/v1/sessions/{session:path}")
async def get_session(request: Request, session: str) -> Response:
    """A session's observations, in the order of their commits."""
    observations = _state(request).pipeline.each_observation(session, tenant=request.state.caller.tenant)
    records = (observation.to_dict() for observation in observations)
    return list_reply({"id": session, "object": "session"}, "observations", records)


@_router.post("/v1/sessions/{session:path}/abort")
async def abort_session(request: Request, session: str) -> Response:
    """Ends a session's running turns, and abandons its pending tool calls."""
    aborted = await _state(request).pipeline.abort_everywhere(session, tenant=request.state.caller.tenant)
    return json_reply({"id": session, "object": "session", "aborted": aborted})


@_router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The models that a request can name."""
    state = _state(request)
    return json_reply({"object": "list", "data": [_model_card(name, state) for name in state.models()]})


@_router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """One of the models that a request can name."""
    state = _state(request)
    if name not in state.models():
        raise TurnError(f"No model is named {name!r}.", status=404, code="model_not_found")
    return json_reply(_model_card(name, state))


def _model_card(name: str, state: _AppState) -> Json:
    card = {"id": name, "object": "model", "created": state.created, "owned_by": "art-hipfire"}
    return card | {"max_model_len": state.pipeline.sampler.capabilities.context}  # vLLM's field


@_router.get("/health")
async def health(request: Request) -> Response:
    """503 once the sampler is dead, and otherwise 200."""
    if _state(request).stats().get("dead"):
        raise TurnError("The sampler has stopped for good.", status=503, code="sampler_dead")
    return json_reply({"status": "ok"})


@_router.get("/metrics")
async def scrape(request: Request) -> Response:
    """The metrics, in Prometheus's text format."""
    return Response(generate_latest(_state(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)
