"""What every runtime offers, wherever its weights are. This module does not import torch."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from art_hipfire.common.cancellation import run_in_thread
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runtime.resolver import L, LoraResolver, LoraSampler
from hipfire_adapters.pipeline.pipeline import Pipeline
from hipfire_adapters.sampling import Capabilities
from hipfire_adapters.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from art_hipfire.train.samples import TurnTokens


class BaseRuntime(Generic[L]):
    """One base model with its LoRAs: in this process, on Ray workers, or on another service."""

    raw_logprobs: ClassVar[bool] = False  # whether `logprobs` ignores a turn's temperature and grammar

    def __init__(
        self, base_model: str, tokenizer: Any, end_tokens: Sequence[int], sampler: LoraSampler[L]
    ) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens
        self.resolver: LoraResolver[L] = LoraResolver(base_model, sampler)
        self.on_disconnect: list[Callable[[], Awaitable[None]]] = []

    @property
    def capabilities(self) -> Capabilities:
        """What a request may ask for, such as the context length."""
        return self.resolver.capabilities

    def create_pipeline(self, settings: Settings | None = None) -> Pipeline:
        """A new pipeline that samples from this runtime. The caller owns it."""
        return Pipeline(self.tokenizer, self.resolver, end_tokens=self.end_tokens, settings=settings)

    async def logprobs(
        self,
        trajectories: "Sequence[Sequence[TurnTokens]]",
        adapter: L | Path | None,
        base_model: str | None = None,
    ) -> "list[Tensor]":
        """The logprobs of each trajectory's sampled tokens, under a LoRA, a PEFT folder or no adapter.

        `base_model` names another base than this runtime's, which is loaded at first use and then kept.
        """
        raise NotImplementedError

    async def describe(self, base_model: str) -> tuple[Any, int]:
        """The tokenizer and the context length of a `base_model` for `logprobs`. No weights are read."""
        from art_hipfire.models.loading import read_config  # This imports torch.

        return await run_in_thread(lambda: (load_tokenizer(base_model), read_config(base_model).context))

    def stats(self) -> dict[str, int]:
        """Counters for /metrics. If `dead` is among them and true, /health fails."""
        return {}

    async def current_counts(self) -> Counter[str]:
        """The counters of `stats` at this moment, in a form in which totals such as tokens never fall."""
        return Counter(self.stats())

    def close(self) -> None:
        """Frees the model's memory, and fails every request that still waits. It needs no event loop."""

    async def disconnect(self) -> None:
        """Gives back what another service holds for this runtime: runs `on_disconnect`, the latest first."""
        async with AsyncExitStack() as stack:  # It runs the remaining callbacks even if one fails.
            for callback in self.on_disconnect:
                stack.push_async_callback(callback)
            self.on_disconnect.clear()
