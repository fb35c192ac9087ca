"""The viewer's routes. They serve only its own page, and are no public API."""

import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError

from art_hipfire.runs.files import RunError
from art_hipfire.runs.folder import Run
from art_hipfire.server.listening import is_loopback
from art_hipfire.viewer import curves, evaluations, pairs, rollouts, search, tasks
from art_hipfire.viewer.catalog import NotFoundError, RunCatalog

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types with no policy: the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(root: Path, *, host: str = "127.0.0.1", model: str | None = None) -> FastAPI:
    """Build the app for the runs under `root`. `host` is the bound address; `model` replaces a moved base."""
    app = FastAPI(openapi_url=None)
    catalog = RunCatalog(root)
    files = {file.name: file for file in _STATIC.iterdir() if file.suffix in _TYPES}

    def find(run: str) -> Run:
        return catalog.run(run)

    @app.middleware("http")
    async def check_host(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        if _is_allowed_host(request.headers.get("host", ""), host):
            response = await call_next(request)
        else:
            response = _json({"error": "The viewer answers only to its own address, such as localhost."}, 403)
        response.headers.update(_HEADERS)
        return response

    for kind, status in ((NotFoundError, 404), (RunError, 422), (OSError, 422)):
        app.add_exception_handler(kind, lambda _, error, status=status: _json({"error": str(error)}, status))

    @app.exception_handler(RequestValidationError)
    def bad_link(_: Request, error: RequestValidationError) -> Response:
        problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return _json({"error": f"The link is damaged. {problems}."}, 400)

    @app.get("/api/runs")
    def list_runs() -> Response:
        return _json({"root": str(root), "runs": catalog.summaries()})

    @app.get("/api/curves")
    def get_curves(run: Annotated[Run, Depends(find)], only: str = "") -> Response:
        return _json(curves.read_curves(run, only.split()))

    @app.get("/api/step")
    def get_step(run: Annotated[Run, Depends(find)], step: int, split: str | None = None) -> Response:
        logged = curves.read_step_metrics(run, step)
        stored = rollouts.describe_step(run, step, split, logged["metrics"])
        return _json(logged | stored | {"problems": stored["problems"] + logged["problems"]})

    @app.get("/api/group")
    def get_group(run: Annotated[Run, Depends(find)], step: int, split: str, group: int) -> Response:
        return _json(rollouts.describe_group(run, step, split, group))

    @app.get("/api/rollout")
    def get_rollout(
        run: Annotated[Run, Depends(find)], step: int, split: str, group: int, rollout: int
    ) -> Response:
        return _json(rollouts.describe_rollout(run, step, split, group, rollout))

    @app.get("/api/tokens")
    def get_tokens(
        run: Annotated[Run, Depends(find)], step: int, split: str, group: int, rollout: int
    ) -> Response:
        from art_hipfire.viewer import tokens  # The tokenizer libraries load only when they are needed.

        return _json(tokens.read(run, step, rollouts.load_rollout(run, step, split, group, rollout), model))

    @app.get("/api/damage")
    def get_damage(run: Annotated[Run, Depends(find)]) -> Response:
        return _json({"problems": curves.file_problems(run)})

    @app.get("/api/search")
    def get_search(request: Annotated[search.SliceRequest, Query()]) -> Response:
        return _json(search.search(find(request.run), request))

    @app.get("/api/tasks")
    def get_tasks(request: Annotated[tasks.TableRequest, Query()]) -> Response:
        return _json(tasks.task_table(find(request.run), request))

    @app.get("/api/task")
    def get_task(run: Annotated[Run, Depends(find)], task: str) -> Response:
        return _json(tasks.describe_task(run, task))

    @app.get("/api/pairs")
    def get_pairs(
        run: Annotated[Run, Depends(find)], task: str, a: int, a_split: str, b: int, b_split: str
    ) -> Response:
        return _json(pairs.pair_rollouts(run, task, (a, a_split), (b, b_split)))

    @app.get("/api/evaluations")
    def get_evaluations(run: Annotated[Run, Depends(find)]) -> Response:
        return _json(evaluations.list_evaluations(run))

    @app.get("/")
    @app.get("/{name}")
    async def get_file(name: str = "index.html") -> Response:
        if name not in files:
            raise NotFoundError("There is no such page.")
        return Response(files[name].read_bytes(), media_type=_TYPES[files[name].suffix])

    return app


def _is_allowed_host(header: str, bound: str) -> bool:
    """Check a Host header against DNS rebinding.

    Another site can point its own name at this machine and so read the runs, but it cannot own an IP address.
    """
    try:
        name = urlsplit(f"//{header}").hostname or ""
        if is_loopback(name) or is_loopback(bound):
            return is_loopback(name)
        return name in (bound.lower(), socket.gethostname().lower()) or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _json(value: Any, status: int = 200) -> Response:
    # The JSON is escaped to ASCII, since a tool's text may hold a lone surrogate.
    return Response(json.dumps(value, separators=(",", ":")), status, media_type="application/json")
