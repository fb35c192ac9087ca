"""Clients that look up a model's backend at each request, so that they can be built before it has one."""

from collections.abc import Callable
from typing import Protocol

from starlette.types import ASGIApp, Receive, Scope, Send

from art_hipfire.rollouts.service import SeedKeys, Service
from art_hipfire.server.wire import error_reply
from hipfire_adapters.errors import TurnError


class _ServedModel(Protocol):
    keys: SeedKeys
    service: Service


def late_app(find: Callable[[], _ServedModel], *, any_name: bool = False) -> ASGIApp:
    """The app for such a client. `find` raises `RuntimeError` while the model is not served."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            model = find()
        except RuntimeError as error:
            refusal = TurnError(str(error), status=503, code="sampler_dead")
            return await error_reply(refusal, scope["path"])(scope, receive, send)
        await model.service.serve_in_process(lambda: model.keys, scope, receive, send, any_name)

    return app
