"""Connects to a judge: a `Model`, a name on a given client, or a name and options in LiteLLM's form."""

import inspect
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from openai import AsyncOpenAI
from openai.resources.chat import AsyncCompletions
from openai.types.chat import ChatCompletion

from art_hipfire.rollouts.model import Model

AskJudge = Callable[..., Awaitable[ChatCompletion]]

# From LiteLLM's name for an option to that of `AsyncOpenAI`.
_CLIENT_OPTIONS = {
    "api_base": "base_url",
    "base_url": "base_url",
    "api_key": "api_key",
    "max_retries": "max_retries",
    "num_retries": "max_retries",
}
# OpenAI-compatible providers, by LiteLLM's prefix. PREFIX_API_KEY holds the key of each.
_PROVIDER_URLS = {
    "cerebras": "https://api.cerebras.ai/v1",
    "deepinfra": "https://api.deepinfra.com/v1/openai",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "together_ai": "https://api.together.ai/v1",
    "wandb": "https://api.inference.wandb.ai/v1",
    "xai": "https://api.x.ai/v1",
}
_RESERVED_FIELDS = {"self", "model", "messages", "response_format", "stream", "n"}


@asynccontextmanager
async def open_judge(
    judge: str | Model[Any], client: AsyncOpenAI | None, params: Mapping[str, Any] | None
) -> AsyncGenerator[AskJudge]:
    """Yield `chat.completions.create`, with the judge's name and options filled in."""
    params = params or {}
    connection = {_CLIENT_OPTIONS[key]: value for key, value in params.items() if key in _CLIENT_OPTIONS}
    options = {key: value for key, value in params.items() if key not in _CLIENT_OPTIONS}
    known = inspect.signature(AsyncCompletions.create).parameters.keys() - _RESERVED_FIELDS
    unknown = sorted(options.keys() - known)
    if unknown:
        raise TypeError(
            f"the judge cannot honour {', '.join(unknown)}; a server's own fields go in extra_body"
        )
    if isinstance(judge, Model):
        model = judge
        judge = model.get_inference_name()
        client = client or model.openai_client()
    if client and connection:
        raise TypeError(f"the judge has its own client, so it cannot honour {', '.join(connection)}")
    async with AsyncExitStack() as stack:
        if client is None:
            judge, connection = _route(judge, connection)
            client = await stack.enter_async_context(AsyncOpenAI(**connection))
        yield partial(client.chat.completions.create, model=judge, **options)


def _route(name: str, connection: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Turn LiteLLM's `provider/model` into the name that the server knows, and the client's options."""
    provider, slash, model = name.partition("/")
    if provider == "openai" or not slash:
        return model or name, connection
    if provider in _PROVIDER_URLS and not connection.get("base_url"):
        variable = provider.upper()
        api_key = connection.get("api_key") or os.environ.get(f"{variable}_API_KEY")
        if not api_key:
            raise ValueError(f"there is no key for {name!r}: set {variable}_API_KEY, or pass api_key")
        base_url = os.environ.get(f"{variable}_API_BASE") or _PROVIDER_URLS[provider]
        return model, connection | {"base_url": base_url, "api_key": api_key}
    if not connection.get("base_url"):
        raise ValueError(
            f"there is no address for the judge {name!r}: pass client=AsyncOpenAI(base_url=...) "
            "with the name that its server knows, or pass an art.Model. "
            f"These prefixes have an address: openai, {', '.join(_PROVIDER_URLS)}"
        )
    # OPENAI_API_KEY is not for another provider's server to see.
    connection = connection | {"api_key": connection.get("api_key") or "unused"}
    return model if provider == "hosted_vllm" else name, connection
