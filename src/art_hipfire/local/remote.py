"""Training in this process and sampling on vLLM or SGLang, which loads each LoRA from its checkpoint."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from art_hipfire.common.locks import LoopLock
from art_hipfire.common.train_settings import LoRAConfig
from art_hipfire.local.remote_adapters import RemoteAdapters
from art_hipfire.models.formats.source import ModelError, model_file
from art_hipfire.models.lora import ALL_LINEAR, Lora, projection_kinds
from art_hipfire.runs.files import RunError
from art_hipfire.runtime.resolver import LoraSampler
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.train.optimizer import TrainState
from hipfire_adapters import samplers
from hipfire_adapters.sampling import SampleChunk, SampleRequest, SamplerError, UnknownModelError

_KEPT_VERSIONS = 6
_UNLOAD_SECONDS = 30
_log = logging.getLogger(__name__)


class RemoteSamplingRuntime(Runtime):
    """A `Runtime` whose engine only trains. Its requests go to the service `remote`."""

    def __init__(self, base_model: str, remote: samplers.HttpSampler, **options: Any) -> None:
        self._remote = remote
        # If this process is killed, the next one to open the run removes folders with this prefix.
        self._adapters = RemoteAdapters(remote, base_model, prefix=".staging-")
        # The engine samples nothing, so it gets the smallest pools.
        super().__init__(
            base_model, **options, slots=1, kv_tokens=256, snapshots=0, graphs=False, speculate="off"
        )
        self.setup["sampler"] = remote.service
        self.on_disconnect.append(self._uploader.close)

    @classmethod
    async def open(
        cls, base_model: str, sampler: str, url: str, context: int | None = None, **options: Any
    ) -> Self:
        """Connects to the `sampler` ("vllm" or "sglang") at `url`, and then loads the weights."""
        if unused := sorted(options.keys() - {"device", "dtype"}):
            raise ValueError(f"{', '.join(unused)} cannot be honoured: set that on the {sampler} server")
        if model_file(base_model):
            raise ValueError(
                f"{sampler} cannot read the model file {base_model}, so it would sample other weights than "
                "are trained; give the model that it serves, or use the embedded sampler"
            )
        remote = await samplers.connect(sampler, url, context)
        try:
            return cls(base_model, remote, **options)
        except BaseException:
            await remote.close()
            raise

    async def create(self, start: LoRAConfig | Path, seed: int) -> TrainState:
        """By default, a new adapter covers every projection that the service can apply one to."""
        if isinstance(start, LoRAConfig):
            kinds = self._adapters.adaptable(projection_kinds(self.network))
            targets = start.target_modules or [ALL_LINEAR]
            targets = [kind for target in targets for kind in (kinds if target == ALL_LINEAR else [target])]
            start = start.model_copy(update={"target_modules": targets})
        state = await super().create(start, seed)
        self._adapters.check_adaptable(name.rsplit(".", 2)[0] for name in state.adapter.tensors)
        return state

    def _sampler(self) -> LoraSampler[Lora]:
        context = self.network.config.context
        self._uploader = _UploadingSampler(self._remote, self._adapters, context, self._folder)
        return self._uploader

    def _folder(self, name: str, version: int) -> Path:
        return self.resolver.versions[name].run.checkpoint_of(version).folder


@dataclass
class _Upload:
    name: str  # the model's name on the service
    requests: int = 0  # how many are running


class _UploadingSampler:
    """Loads a LoRA into the service when it is first asked for, and unloads the least recently used."""

    def __init__(
        self,
        remote: samplers.HttpSampler,
        adapters: RemoteAdapters,
        context: int,
        find_folder: Callable[[str, int], Path],
    ) -> None:
        self.capabilities = replace(remote.capabilities, context=min(remote.capabilities.context, context))
        self._remote = remote
        self._adapters = adapters
        self._find_folder = find_folder
        self._uploads: OrderedDict[tuple[str, int], _Upload] = OrderedDict()  # by run name and version
        self._uploading = LoopLock()

    async def sample(self, request: SampleRequest, lora: Lora | None) -> AsyncGenerator[SampleChunk, None]:
        version = lora.version if lora else None
        if version is None:
            upload = _Upload(self._remote.models[0])
        else:
            upload = await self._get(request.model.partition("@")[0], version)
        upload.requests += 1
        try:
            async with aclosing(self._remote.sample(replace(request, model=upload.name))) as chunks:
                async for chunk in chunks:
                    yield replace(chunk, version=version)
        finally:
            upload.requests -= 1

    async def close(self) -> None:
        uploads = list(self._uploads.values())
        self._uploads.clear()
        await asyncio.gather(*map(self._unload, uploads))
        await self._remote.close()

    async def _get(self, name: str, version: int) -> _Upload:
        key = (name, version)
        if key not in self._uploads:
            async with self._uploading:  # A group's rollouts all ask for a new version at once.
                if key not in self._uploads:
                    await self._make_room()
                    self._uploads[key] = await self._upload(name, version)
        self._uploads.move_to_end(key)
        return self._uploads[key]

    async def _upload(self, name: str, version: int) -> _Upload:
        try:
            folder = self._find_folder(name, version)
        except RunError as error:
            raise UnknownModelError(f"{name}@{version} cannot be served: {error}") from error
        # The service caches prefixes by name, so no run may ever have used this name before.
        upload = _Upload(f"{name}-{version:04d}-{secrets.token_hex(4)}")
        try:
            await self._adapters.load(upload.name, folder)
        except ModelError as error:
            raise SamplerError(f"{name}@{version} cannot be served: {error}") from error
        return upload

    async def _make_room(self) -> None:
        while len(self._uploads) >= _KEPT_VERSIONS:
            idle = [key for key, upload in self._uploads.items() if not upload.requests]
            if not idle:
                return
            await self._unload(self._uploads.pop(idle[0]))

    async def _unload(self, upload: _Upload) -> None:
        try:
            await asyncio.wait_for(self._adapters.unload(upload.name), _UNLOAD_SECONDS)
        except (SamplerError, TimeoutError) as error:
            _log.warning("The adapter %s may still be loaded: %r", upload.name, error)
