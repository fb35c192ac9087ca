"""`art-hipfire serve`."""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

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
) -> None:
    """Serve MODEL over OpenAI's Chat Completions, Responses and Completions APIs, and Tinker's."""
    from art_hipfire.server import create_app

    loading = {"device": device, "dtype": dtype, "kv": kv, "weights": weights}
    _check_sampler(sampler, sampler_url, **loading, slots=slots, spill_gib=spill_gib, tinker=tinker or None)
    keys, adapters = api_key or [], _adapters(adapter or [], model, sampler == "tinker")
    # The port is claimed first, so that a busy one does not cost a weight load.
    with _bind(host, port, keys, allow_anonymous) as sock:
        if sampler:
            return asyncio.run(
                _relay(sock, keys, tool_grammar, model, sampler, sampler_url, context, adapters)
            )
        sizes = {"slots": slots, "context": context, "spill_gib": spill_gib, "training": tinker is not False}
        hosted = _load(model, adapters, sizes, tool_grammar, **loading)
        with closing(hosted):
            app = create_app(hosted.pipeline, models=hosted.names, stats=hosted.engine.stats, api_keys=keys)
            if tinker is not False:
                from art_hipfire.tinker.server import add_tinker_routes

                add_tinker_routes(app, model, hosted, path.expanduser() / ".tinker")
            asyncio.run(_run(app, sock, hosted.names()))


def _check_sampler(sampler: str | None, url: str | None, **embedded: object) -> None:
    if sampler != "tinker" and (sampler is None) != (url is None):
        raise typer.BadParameter("--sampler and --sampler-url go together")
    if sampler and (given := [name for name, value in embedded.items() if value is not None]):
        flag = "--" + given[0].replace("_", "-")
        raise typer.BadParameter(f"it needs the weights, which stay on {sampler}", param_hint=flag)


async def _relay(
    sock: socket.socket, keys: list[str], tool_grammar: bool | None, model: str, *remote: Any
) -> None:
    from art_hipfire.cli.remote import open_remote
    from art_hipfire.server import create_app
    from hipfire_adapters.sampling import SamplerError
    from hipfire_adapters.settings import Settings

    async with AsyncExitStack() as stack:
        try:
            turns = Settings() if tool_grammar is None else Settings(tool_grammar=tool_grammar)
            pipeline, names = await open_remote(stack, turns, model, *remote)
        except (OSError, ValueError, SamplerError) as error:
            typer.echo(f"Cannot serve {model}: {error}", err=True)
            raise typer.Exit(1) from None
        stats = getattr(pipeline.sampler, "stats", dict)
        await _run(create_app(pipeline, models=lambda: names, stats=stats, api_keys=keys), sock, names)


def _adapters(specs: list[str], model: str, on_tinker: bool = False) -> dict[str, Any]:
    adapters: dict[str, Any] = {}
    for spec in specs:
        name, folder = spec.split("=", 1) if "=" in spec and not Path(spec).is_dir() else (spec, spec)
        if on_tinker and not (name and folder.startswith("tinker://")):
            raise typer.BadParameter(f"{spec!r} is not NAME=tinker://PATH", param_hint="--adapter")
        if not (on_tinker or (name and folder and Path(folder).is_dir())):
            raise typer.BadParameter(f"{spec!r} is neither a folder nor NAME=FOLDER", param_hint="--adapter")
        if name == model or name in adapters:
            raise typer.BadParameter(f"two models would be named {name!r}", param_hint="--adapter")
        adapters[name] = folder if on_tinker else Path(folder)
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


def _load(
    model: str,
    adapters: dict[str, Path],
    sizes: dict[str, Any],
    tool_grammar: bool | None,
    **loading: Any,
) -> Any:
    from art_hipfire.engine import EngineSettings
    from art_hipfire.server.hosting import HostedModel
    from hipfire_adapters.settings import Settings

    try:
        engine = EngineSettings(**sizes)
        turns = Settings() if tool_grammar is None else Settings(tool_grammar=tool_grammar)
        return HostedModel(model, adapters=adapters, engine=engine, turns=turns, **loading)
    except (OSError, ValueError) as error:
        typer.echo(f"Cannot serve {model}: {error}", err=True)
        raise typer.Exit(1) from None


async def _run(app: Any, sock: socket.socket, names: list[str]) -> None:
    """The first signal lets running requests finish; the second ends the process at once."""
    from art_hipfire.server import Listener

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stopping.set)

    for number in signals:
        signal.signal(number, stop)
    async with Listener(app, sock, _GRACE_SECONDS) as listener:
        typer.echo(f"Serving {', '.join(names)} at {listener.url}/v1")
        await stopping.wait()
        typer.echo(f"Stopping: running requests have {_GRACE_SECONDS} s. Signal again to stop now.")
