"""`art-hipfire serve`. Whatever is slow to import is imported where it is used, to keep --help fast."""

import asyncio
import signal
import socket
from collections.abc import Generator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from art_hipfire.common.speculation_settings import DEFAULT_SPECULATE, MAX_DRAFT_DEPTH, Speculate
from art_hipfire.common.text import printable_lines
from hipfire_adapters.sampling import SamplerError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from art_hipfire.runtime.base import BaseRuntime
    from hipfire_adapters.pipeline.pipeline import Pipeline
    from hipfire_adapters.settings import Settings

_GRACE_SECONDS = 30

Model = Annotated[str, typer.Argument(help="A Hub name, a local folder or a .mq4 file.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, the GPU if there is one.")]
Dtype = Annotated[str | None, typer.Option(help="float32 or bfloat16. By default, what suits the device.")]
Kv = Annotated[Literal["auto", "q8"] | None, typer.Option(help="q8 keeps keys and values in 8 bits.")]
Weights = Annotated[Literal["auto", "mq4"] | None, typer.Option(help="mq4 packs weights into 4 bits.")]


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to bind.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="HIPFIRE_API_KEY", help="Require a key. Repeat it: each key is a tenant."),
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Bind beyond loopback without a key.")
    ] = False,
    device: Device = None,
    dtype: Dtype = None,
    kv: Kv = None,
    weights: Weights = None,
    slots: Annotated[int | None, typer.Option(min=1, help="Sequences that run at once.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens in a prompt and its reply.")] = None,
    spill_gib: Annotated[
        float | None, typer.Option(min=0, help="Host memory for idle conversations. Up to 8 with a GPU.")
    ] = None,
    speculate: Annotated[
        Speculate | None,
        typer.Option(
            help=f"What drafts tokens ahead, which changes no reply. By default, {DEFAULT_SPECULATE}."
        ),
    ] = None,
    draft_depth: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_DRAFT_DEPTH, help="Tokens drafted in a step. By default, as many as pay."
        ),
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]FOLDER", help="Also serve a PEFT adapter, as model NAME. Repeatable."),
    ] = None,
    tool_grammar: Annotated[
        bool | None, typer.Option(help="Constrain calls under tool_choice auto too (HIPFIRE_TOOL_GRAMMAR).")
    ] = None,
    tinker: Annotated[
        bool | None,
        typer.Option(help="Also speak Tinker's protocol, and leave memory for training. On by default."),
    ] = None,
    path: Annotated[Path, typer.Option(help="Tinker checkpoints are kept under PATH/.tinker.")] = Path(
        ".art"
    ),
    sampler: Annotated[
        Literal["vllm", "sglang", "tinker"] | None,
        typer.Option(help="Sample on that service, and load only MODEL's tokenizer and template."),
    ] = None,
    sampler_url: Annotated[str | None, typer.Option(help="Where that service is.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Sample on this many Ray workers, here or at RAY_ADDRESS.")
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            envvar="HIPFIRE_STORE", help="Share turns with other servers, through this redis:// URL."
        ),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=NUMBER", help="Change a limit, as in max_tools=1024. Repeatable."),
    ] = None,
) -> None:
    """Serve MODEL over OpenAI's Chat Completions, Responses and Completions APIs, and Tinker's."""
    from art_hipfire.server import create_app
    from hipfire_adapters.settings import Settings

    embedded = {
        "device": device,
        "dtype": dtype,
        "kv": kv,
        "weights": weights,
        "slots": slots,
        "spill_gib": spill_gib,
        "speculate": speculate,
        "draft_depth": draft_depth,
    }
    _check_sampler(sampler, sampler_url, **embedded, tinker=tinker or None, workers=workers)
    embedded["speculate"] = speculate or DEFAULT_SPECULATE
    if workers and tinker:
        raise typer.BadParameter("Tinker's protocol is served without --workers only", param_hint="--tinker")
    with _refusing(model):
        if tool_grammar is None:
            settings = Settings(store=store)
        else:
            settings = Settings(store=store, tool_grammar=tool_grammar)
        settings = settings.with_limits(dict(map(_parse_limit, limit or [])))
    keys = api_key or []
    adapters = _parse_adapters(adapter or [], model, on_tinker=sampler == "tinker")
    speaks_tinker = tinker is not False and not (sampler or workers)

    with ExitStack() as stack:
        # The port is claimed first, so that a busy one does not cost a weight load.
        sock = stack.enter_context(_bind(host, port, keys, allow_anonymous))
        runner = stack.enter_context(asyncio.Runner())
        runtime: Any
        with _refusing(model):
            if sampler:
                runtime = runner.run(_open_remote(model, settings, sampler, sampler_url, context, adapters))
            elif workers:
                options = embedded | {"workers": workers, "context": context}
                runtime = runner.run(_open_cluster(model, settings, adapters, options))
            else:
                runtime = _load(model, adapters, embedded | {"context": context, "training": speaks_tinker})
            stack.callback(lambda: runner.run(runtime.disconnect()))
            stack.callback(runtime.close)
            pipeline = runtime.create_pipeline(settings)
        app = create_app(pipeline, models=runtime.resolver.names, stats=runtime.stats, api_keys=keys)
        if speaks_tinker:
            from art_hipfire.tinker_server import add_tinker_routes

            add_tinker_routes(app, model, runtime, path.expanduser() / ".tinker")
        runner.run(_serve_until_signal(app, pipeline, sock, runtime.resolver.names()))


def _check_sampler(sampler: str | None, url: str | None, **embedded: object) -> None:
    """`embedded` are the flags that only make sense when this server holds the weights."""
    if sampler != "tinker" and (sampler is None) != (url is None):
        raise typer.BadParameter("--sampler and --sampler-url go together")
    given = [name for name, value in embedded.items() if value is not None]
    if sampler and given:
        flag = "--" + given[0].replace("_", "-")
        raise typer.BadParameter(f"it needs the weights, which stay on {sampler}", param_hint=flag)


@contextmanager
def _refusing(model: str) -> Generator[None]:
    """Turns an error that the user can fix into one line and exit status 1."""
    try:
        yield
    except (OSError, ValueError, SamplerError, ModuleNotFoundError) as error:
        typer.echo(f"Cannot serve {model}: {printable_lines(error)}", err=True)
        raise typer.Exit(1) from None


def _load(model: str, adapters: dict[str, Path], options: dict[str, Any]) -> Any:
    """Runs outside the event loop, where Ctrl-C would have to wait until the weights are loaded."""
    from art_hipfire.runtime.runtime import Runtime

    return Runtime(model, lora_folders=adapters, **options)


async def _open_remote(
    model: str,
    settings: "Settings",
    sampler: str,
    url: str | None,
    context: int | None,
    adapters: dict[str, Path | str],
) -> "BaseRuntime[Any]":
    from art_hipfire.cli.remote import open_remote_runtime

    if settings.tool_grammar:
        raise ValueError(f"{sampler} has no grammars, so the tool grammar must be off")
    return await open_remote_runtime(model, sampler, url, context, adapters)


async def _open_cluster(
    model: str, settings: "Settings", adapters: dict[str, Path], options: dict[str, Any]
) -> "BaseRuntime[Any]":
    from art_hipfire.cluster.backend import require_ray

    require_ray()
    from art_hipfire.cluster.runtime import ClusterRuntime
    from art_hipfire.cluster.weights import ADAPTER

    runtime = await ClusterRuntime.open(model, settings, training=False, **options)
    try:
        for name, folder in adapters.items():
            runtime.resolver.fixed[name] = await runtime.load(name, 0, folder, ADAPTER)
    except BaseException:
        runtime.close()
        raise
    return runtime


def _parse_limit(spec: str) -> tuple[str, int]:
    name, _, number = spec.partition("=")
    if not number.isdecimal():
        raise typer.BadParameter(f"{spec!r} is not NAME=NUMBER", param_hint="--limit")
    return name, int(number)


def _parse_adapters(specs: list[str], model: str, *, on_tinker: bool) -> dict[str, Any]:
    """By name, each --adapter's folder, or on Tinker its path. A run's checkpoint must pass its checksums."""
    from art_hipfire.runs.checksums import verify_adapter
    from art_hipfire.runs.files import RunError

    def refusal(reason: str) -> typer.BadParameter:
        return typer.BadParameter(reason, param_hint="--adapter")

    adapters: dict[str, Any] = {}
    for spec in specs:
        name = location = spec
        if "=" in spec and not Path(spec).is_dir():
            name, location = spec.split("=", 1)
        if on_tinker and not (name and location.startswith("tinker://")):
            raise refusal(f"{spec!r} is not NAME=tinker://PATH")
        if not on_tinker and not (name and location and Path(location).is_dir()):
            raise refusal(f"{spec!r} is neither a folder nor NAME=FOLDER")
        if name == model or name in adapters:
            raise refusal(f"two models would be named {name!r}")
        if on_tinker:
            adapters[name] = location
            continue
        try:
            verify_adapter(Path(location))
        except RunError as error:
            raise refusal(str(error)) from None
        adapters[name] = Path(location)
    return adapters


def _bind(host: str, port: int, keys: list[str], anonymous: bool) -> socket.socket:
    from art_hipfire.server.admission import check_keys
    from art_hipfire.server.listening import bind, is_loopback

    try:
        check_keys(keys)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--api-key") from None
    if not (keys or anonymous or is_loopback(host)):
        reason = f"other machines can reach {host!r}: give --api-key, or --allow-anonymous to let anyone in"
        raise typer.BadParameter(reason, param_hint="--host")
    try:
        return bind(host, port)
    except OSError as error:
        raise typer.BadParameter(f"cannot bind {host} port {port}: {error.strerror}") from None


async def _serve_until_signal(
    app: "FastAPI", pipeline: "Pipeline", sock: socket.socket, names: list[str]
) -> None:
    """The first signal lets running requests finish; the second ends the process at once."""
    from art_hipfire.server import Listener

    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stopping.set)

    with _refusing(names[0]):
        await pipeline.connect()
    for number in signals:
        signal.signal(number, stop)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(pipeline.close)
        listener = await stack.enter_async_context(Listener(app, sock, _GRACE_SECONDS))
        typer.echo(f"Serving {', '.join(names)} at {listener.url}/v1")
        await stopping.wait()
        typer.echo(f"Stopping: running requests have {_GRACE_SECONDS} s. Signal again to stop now.")
