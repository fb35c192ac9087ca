"""The backend that needs nothing but this process."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_hipfire.backend import OwnWeightsBackend, given_options
from art_hipfire.rl.learner import Learner
from art_hipfire.runs.folder import Run

# The runtime is imported late, so that a script's flags and names are checked before torch takes its seconds.
if TYPE_CHECKING:
    from art_hipfire.runtime.runtime import Runtime


class LocalBackend(OwnWeightsBackend["Runtime"]):
    """Loads each base model once, however many trainable models use it.

    `path` is where runs are kept. `seed` fixes every sample and each new adapter. `slots` is how many
    sequences are sampled at once, and `context` the longest of them. What is omitted is picked to fit.
    `kv="q8"` rounds keys and values to 8 bits, and `weights="mq4"` packs weights into 4. Sampling and
    training see the same rounded values.
    `spill_gib` is the host memory that keeps conversations which the device has no room for.
    `speculate` ("auto", "off", "ngram" or "mtp") picks what drafts tokens ahead, and `draft_depth` fixes how
    many. They change the speed, and no sample.
    With `sampler` ("vllm" or "sglang") and `sampler_url`, that server samples and this process only trains.
    `store` is the URL of a Redis or Valkey server, through which other processes can continue its turns.
    `limits` changes the bounds on requests and on what the server keeps, such as `max_tools`.
    """

    def __init__(
        self,
        *,
        path: str | Path | None = None,
        seed: int = 0,
        device: str | None = None,
        dtype: str | None = None,
        kv: str | None = None,
        weights: str | None = None,
        slots: int | None = None,
        context: int | None = None,
        spill_gib: float | None = None,
        speculate: str | None = None,
        draft_depth: int | None = None,
        sampler: str | None = None,
        sampler_url: str | None = None,
        store: str | None = None,
        limits: Mapping[str, int] | None = None,
        in_process: bool = True,
    ) -> None:
        if not in_process:
            raise ValueError("LocalBackend cannot honour in_process=False: it always runs in this process")
        if (sampler is None) != (sampler_url is None):
            raise ValueError("sampler and sampler_url go together: give both or neither")
        super().__init__(path=path, seed=seed, store=store, limits=limits)
        self._remote = (sampler, sampler_url) if sampler is not None and sampler_url is not None else None
        self._options = given_options(
            device=device,
            dtype=dtype,
            kv=kv,
            weights=weights,
            slots=slots,
            context=context,
            spill_gib=spill_gib,
            speculate=speculate,
            draft_depth=draft_depth,
        )

    async def _open_runtime(self, base_model: str, hints: dict[str, Any]) -> "Runtime":
        from art_hipfire.local.remote import RemoteSamplingRuntime
        from art_hipfire.runtime.runtime import Runtime

        options = hints | self._options
        if self._remote:
            return await RemoteSamplingRuntime.open(base_model, *self._remote, **options)
        return Runtime(base_model, **options)

    def _create_learner(self, runtime: "Runtime", name: str, run: Run) -> Learner[Any]:
        from art_hipfire.local.learner import LocalLearner

        return LocalLearner(runtime, name, run)
