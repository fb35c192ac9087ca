"""Clients that look up a model's backend at each request, so that they can be built before it has one."""

import re
from collections.abc import Callable
from typing import Protocol

from starlette.types import ASGIApp, Receive, Scope, Send

from art_hipfire.rollouts.service import SeedKeys, Service
from art_hipfire.server.sessions import split_session
from art_hipfire.server.wire import error_reply
from hipfire_adapters.errors import TurnError

# Providers put these routes under paths of their own, such as /api/v1 or /openai/deployments/NAME.
_ROUTE = re.compile(r"/(chat/completions|completions|responses|messages|messages/count_tokens)$")


class _RoutedModel(Protocol):
    keys: SeedKeys
    service: Service


def late_app(find: Callable[[], _RoutedModel], *, any_name: bool = False) -> ASGIApp:
    """The app for such a client. `find` raises `RuntimeError` while the model is not served.

    With `any_name`, the client may have been set up for any provider's base URL and model.
    """

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        route = _ROUTE.search(scope["path"])
        if any_name and route and split_session(scope["path"])[0] is None:
            scope = {**scope, "path": f"/v1{route[0]}"}
        try:
            model = find()
        except RuntimeError as error:
            refusal = TurnError(str(error), status=503, code="sampler_dead")
            return await error_reply(refusal, scope["path"])(scope, receive, send)
        await model.service.serve_in_process(lambda: model.keys, scope, receive, send, any_name)

    return app
