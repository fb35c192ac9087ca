"""One base model on a Tinker service, and the sampler that maps model names to its weights."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import NamedTuple, Self

import tinker

from art_hipfire.network.source import end_tokens, load_tokenizer
from art_hipfire.runs.files import RunError
from art_hipfire.service import Service
from art_hipfire.tinker.connection import Connection
from hipfire_adapters.samplers.tinker import TinkerSampler, capabilities
from hipfire_adapters.sampling import SampleChunk, SampleRequest, UnknownModelError
from hipfire_adapters.settings import Settings
from hipfire_adapters.turn import Pipeline

_KEPT_CLIENTS = 16


class Snapshot(NamedTuple):
    path: str | None = None  # None is the base model
    version: int | None = None


class TinkerHost:
    """A `Sampler` of the base model's name, of each of `fixed`, and of `name[@step]` for each of `models`."""

    def __init__(self, connection: Connection, base_model: str, context: int, turns: Settings | None) -> None:
        self.connection, self.base_model = connection, base_model
        self.capabilities = capabilities(context)
        self.fixed = {base_model: Snapshot()}
        self.models: dict[str, Callable[[int | None], Snapshot]] = {}
        self._clients: OrderedDict[str | None, tinker.SamplingClient] = OrderedDict()
        self._connecting = asyncio.Lock()
        pipeline = Pipeline(
            load_tokenizer(base_model), self, end_tokens=end_tokens(base_model), settings=turns
        )
        self.service = Service(pipeline, self.names, self.stats)
        self.service.on_close.append(connection.close)

    @classmethod
    async def open(
        cls, connection: Connection, base_model: str, context: int | None, turns: Settings | None = None
    ) -> Self:
        try:
            return cls(connection, base_model, await connection.open(base_model, context), turns)
        except BaseException:
            await connection.close()
            raise

    def names(self) -> list[str]:
        return [*self.models, *self.fixed]

    def stats(self) -> dict[str, int]:
        return {"dead": self.connection.dead is not None}

    async def sample(self, request: SampleRequest) -> AsyncGenerator[SampleChunk, None]:
        snapshot, context = self._find(request.model), self.capabilities.context
        sampler = TinkerSampler(await self.client(snapshot.path), context=context, timeout=None)

        async def whole() -> list[SampleChunk]:
            return [chunk async for chunk in sampler.sample(request)]

        for chunk in await self.connection.wait(whole()):
            yield replace(chunk, version=snapshot.version)

    async def client(self, path: str | None) -> tinker.SamplingClient:
        async with self._connecting:  # a group's members all ask at once
            self.connection.check()
            if path not in self._clients:
                asked = self.connection.client.create_sampling_client(path, self.base_model)
                self._clients[path] = await self.connection.wait(asked)
            self._clients.move_to_end(path)
            while len(self._clients) > _KEPT_CLIENTS:
                self._clients.popitem(last=False)
            return self._clients[path]

    def _find(self, model: str) -> Snapshot:
        name, pinned, step = model.partition("@")
        if name in self.models and (not pinned or (step.isdecimal() and len(step) < 20)):
            try:
                return self.models[name](int(step) if pinned else None)
            except RunError as error:
                raise UnknownModelError(f"{model} cannot be served: {error}") from error
        if model in self.fixed:
            return self.fixed[model]
        raise UnknownModelError(f"there is no model {model!r}; there are {', '.join(self.names())}")
