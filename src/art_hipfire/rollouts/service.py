"""The HTTP app as a training script reaches it: each request joins the session of its rollout."""

import hashlib
import json
import secrets
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from openai import AsyncOpenAI
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from art_hipfire.rollouts import capture, helper_tasks, pins, shared_clients
from art_hipfire.rollouts.loopback import LoopbackPort
from art_hipfire.rollouts.request_queue import RequestQueue
from art_hipfire.rollouts.rollout_urls import (
    NO_ROLLOUT_TOKEN,
    SENDER_HEADER,
    SHARED_TOKEN,
    RolloutUrls,
    Sender,
    is_token,
)
from art_hipfire.server import create_app, in_process_client, session_url
from art_hipfire.server.connections import descriptor_limit
from art_hipfire.server.sessions import SESSION_HEADER
from art_hipfire.server.wire import Json, error_reply, read_json
from hipfire_adapters.common.records import Turn
from hipfire_adapters.errors import TurnError
from hipfire_adapters.history.observation import Observation
from hipfire_adapters.pipeline.events import Reply
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.protocols import chat

_SAMPLING_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions")
_KEYS = "art_hipfire.keys"  # Under this ASGI scope key, an in-process client passes its model's keys.
_DEFAULT_MODEL = "art_hipfire.default_model"  # Under this one, the model that answers to unknown names.
_QUEUED_SEQUENCES = 1024  # The sampler gets this many beyond its slots. The engine would refuse 4,097.


class SeedKeys:
    """Makes the keys from which one model's rollouts get their seeds, at one step.

    A key depends on the run's seed, the step, the rollout's place in its gather, its opening request, and a
    count. The count separates rollouts that agree in all the rest, as when a step samples a task again. It is
    kept for each opening request, so a validation that a resumed script skips moves no training seed.
    """

    def __init__(self, name: str, seed: int, step: int) -> None:
        self.name = name
        self._seed = seed
        self._step = step
        self._used: Counter[bytes] = Counter()

    def take(self, place: capture.Place, opening: bytes) -> tuple[str, str]:
        """A new rollout's session id and key. Only the id depends on the model's name."""
        digest = hashlib.sha256(json.dumps([self._seed, self._step, place]).encode() + opening).digest()
        self._used[digest] += 1
        key = f"{digest.hex()}/{self._used[digest]}"
        return "rollout-" + hashlib.sha256(f"{self.name}/{key}".encode()).hexdigest()[:24], key


@dataclass(frozen=True)
class _RawRequest:
    """What the service must know of a request before its route has checked it."""

    body: Json

    @property
    def model(self) -> str:
        return str(self.body.get("model")).partition("@")[0]

    @property
    def sequences(self) -> int:
        choices = self.body.get("n")
        return choices if isinstance(choices, int) and choices > 0 else 1

    @property
    def opening(self) -> bytes:
        """The prompt alone. The model's name, streaming and other options must not change a seed."""
        keys = ("messages", "system" if "system" in self.body else "instructions", "input")
        return json.dumps([self.body.get(key) for key in keys]).encode()

    @property
    def length(self) -> int | None:
        """The number of its messages: 0 if they hold no reply, and None if it continues a stored response."""
        if self.body.get("previous_response_id"):
            return None
        items = self.body.get("messages") or self.body.get("input")
        if not isinstance(items, list):
            return 0
        roles = (item.get("role") for item in items if isinstance(item, dict))
        return 0 if all(role in ("system", "developer", "user") for role in roles) else len(items)

    @property
    def names_session(self) -> bool:
        extension = self.body.get("hipfire")
        return isinstance(extension, dict) and extension.get("session") is not None


class Service:
    """Serves one pipeline to a script, in process and on loopback, and records each turn in its rollout."""

    def __init__(
        self, pipeline: Pipeline, models: Callable[[], Sequence[str]], stats: Callable[[], dict[str, int]]
    ) -> None:
        def slots() -> int:
            return stats().get("slots", 0)

        self.pipeline = pipeline
        self._models = models
        self._app = create_app(pipeline, models=models, stats=stats, middleware=self._middleware)
        self._port = LoopbackPort(self._app, slots)
        self._urls = RolloutUrls()
        self._parsers = weakref.WeakKeyDictionary[capture.Rollout, chat.ConversationParser]()
        self._pinned_keys = weakref.WeakKeyDictionary[pins.Pin, SeedKeys]()
        self._client_keys: list[Callable[[], SeedKeys]] = []
        self._url_keys: dict[str, Callable[[], SeedKeys]] = {}  # of the models whose URL was read, by name
        # A remote sampler takes a file descriptor for each sequence.
        self._queue = RequestQueue(
            lambda: slots() + min(_QUEUED_SEQUENCES, descriptor_limit(raise_first=True) // 8)
        )
        self._outside: Counter[str] = Counter()  # requests that belonged to no rollout, by model name
        # Two runs with one name and seed may share a store, so their session ids must differ.
        # That changes no token, since seeds come from the key.
        self._suffix = f"-{secrets.token_hex(4)}" if pipeline.settings.store else ""
        pipeline.listen(self._record)

    def client(self, keys: Callable[[], SeedKeys]) -> AsyncOpenAI:
        """An OpenAI client of `in_process_app`."""
        return in_process_client(self.in_process_app(keys))

    def in_process_app(self, keys: Callable[[], SeedKeys]) -> ASGIApp:
        """The app for one model's clients. It refers to the service weakly, since they may outlive it."""
        reference = weakref.ref(self)
        position = len(self._client_keys)
        self._client_keys.append(keys)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            service = reference()
            if service:
                await service.serve_in_process(service._client_keys[position], scope, receive, send)
            else:
                closed = TurnError("This client's backend was closed.", status=503, code="sampler_dead")
                await error_reply(closed, scope["path"])(scope, receive, send)

        return app

    async def serve_in_process(
        self, keys: Callable[[], SeedKeys], scope: Scope, receive: Receive, send: Send, any_name: bool = False
    ) -> None:
        """Answers a request of one model's client. With `any_name`, an unknown model means that one."""
        await self._app({**scope, _KEYS: keys, _DEFAULT_MODEL: any_name and keys().name}, receive, send)

    def url(self, keys: Callable[[], SeedKeys]) -> str:
        """A base URL on loopback. If it is read within a rollout, its requests join that rollout."""
        root = self._open_port(keys)
        token = self._urls.token()
        return f"{root}/v1" if token is None else session_url(root, token)

    def shared_url(self, keys: Callable[[], SeedKeys]) -> str:
        """A base URL on loopback, each of whose requests joins the rollout that sends it."""
        return session_url(self._open_port(keys), SHARED_TOKEN)

    def session_headers(self, keys: Callable[[], SeedKeys]) -> dict[str, str]:
        """The headers that do for a request on any URL what `url` would do."""
        self._open_port(keys)
        return {SESSION_HEADER: self._urls.token() or NO_ROLLOUT_TOKEN}

    def take_outside_requests(self, name: str) -> int:
        """How many of a model's answered requests belonged to no rollout, since the last call."""
        return self._outside.pop(name, 0)

    def find(self, session: str, turn_id: str) -> Observation | None:
        """The record of a choice that was sampled outside any rollout, while the server still has it."""
        try:
            return next(
                (turn for turn in self.pipeline.each_observation(session) if turn.id == turn_id), None
            )
        except TurnError:
            return None

    async def close(self) -> None:
        """Closes the port and the pipeline."""
        await self._port.close()
        await self.pipeline.close()

    def _open_port(self, keys: Callable[[], SeedKeys]) -> str:
        self._url_keys[keys().name] = keys
        return self._port.url()

    def _middleware(self, app: ASGIApp) -> ASGIApp:
        return partial(self._serve, app)

    async def _serve(self, routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs a sampling request in its rollout's context and session, once the queue lets it through."""
        if scope["method"] != "POST" or scope["path"] not in _SAMPLING_ROUTES:
            return await routes(scope, receive, send)
        request = _RawRequest(read_json(scope["state"]["body"]))
        context, has_own_session = self._attribute(scope, request)
        context.on_request()
        default_model = context.default_model or scope.get(_DEFAULT_MODEL)
        if default_model and request.model not in self._models():
            request = _for_model(default_model, request, scope)
        keys = partial(self._keys, scope, request)
        pin = pins.find(context.rollout)
        if pin and isinstance(request.body.get("model"), str):
            request = _for_model(pin.route(self, request.body["model"]), request, scope)
        if context.rollout:
            parser = self._parsers.setdefault(context.rollout, chat.ConversationParser())
            scope["state"]["parse_chat"] = partial(parser, request.body)
        for block in context.lineage():
            block.asked = True
        leave_queue = await self._queue.enter(context, request.sequences)

        async def send_reply(message: Message) -> None:
            # A stream that has begun has its slot. It must not hold up others while its reader is busy.
            leave_queue()
            with context.waiting(-1):
                await send(message)

        try:
            with capture.using(context), context.waiting():
                if not has_own_session:
                    session = self._join(context.rollout, keys(), request)
                    scope["state"]["caller"] = replace(scope["state"]["caller"], session=session)
                _note_refusal(context, None)
                await routes(scope, receive, send_reply)
        except TurnError as error:
            _note_refusal(context, error.code)
            raise
        finally:
            leave_queue()

    def _attribute(self, scope: Scope, request: _RawRequest) -> tuple[capture.CaptureBlock, bool]:
        """A request's context, and whether the request has chosen a session of its own."""
        named = scope["state"]["caller"].session
        token = named if named and is_token(named) else None
        if _KEYS not in scope:
            context = self._urls.find(token, Headers(scope=scope).get(SENDER_HEADER, ""), request.length)
            return context, token is None and bool(named or request.names_session)
        if token:
            sender = Sender()
            return self._urls.find(token, sender.token, request.length), False
        shared_clients.note_request(capture.current(), helper_tasks.current(), request.length)
        return capture.current(), False

    def _keys(self, scope: Scope, request: _RawRequest) -> SeedKeys:
        keys = scope.get(_KEYS) or self._url_keys.get(request.model) or next(iter(self._url_keys.values()))
        return keys()

    def _join(self, rollout: capture.Rollout | None, keys: SeedKeys, request: _RawRequest) -> str | None:
        """The rollout's session on this service, which its first request opens."""
        if rollout is None or rollout.closed:
            return None
        if self not in rollout.sessions:
            place = rollout.place
            if pin := pins.find(
                rollout
            ):  # An evaluation has its own keys, so that it moves no training seed.
                keys = self._pinned_keys.setdefault(pin, SeedKeys(pin.token, pin.seed, 0))
                place = place[len(pin.place) :]
            session, key = keys.take(place, request.opening)
            session += self._suffix
            self.pipeline.open_session(session, key=key)
            rollout.sessions[self] = session
            rollout.on_close.append(partial(self.pipeline.release, session))
        return rollout.sessions[self]

    def _record(self, turn: Turn, reply: Reply) -> None:
        context = capture.current()
        in_rollout = context.sinks and context.rollout and not context.rollout.closed
        if not (in_rollout or context.uncaptured):
            self._outside[turn.model.partition("@")[0]] += 1
        for observation in reply.choices:
            context.record(turn, observation)


def _for_model(name: str, request: _RawRequest, scope: Scope) -> _RawRequest:
    """The request with `name` as its model. The routes then read that body too."""
    if request.body.get("model") == name:
        return request
    renamed = _RawRequest(request.body | {"model": name})
    scope["state"]["body"] = to_json(renamed.body)
    return renamed


def _note_refusal(context: capture.CaptureBlock, code: str | None) -> None:
    """Keeps the error code of the rollout's latest request, or None if that was not refused."""
    if context.rollout:
        context.rollout.refusal = code
