"""The backend over Ray."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_hipfire.backend import OwnWeightsBackend, given_options
from art_hipfire.rl.learner import Learner
from art_hipfire.runs.folder import Run

# The runtime is imported late, so that a script's flags and names are checked before torch takes its seconds.
if TYPE_CHECKING:
    from art_hipfire.cluster.runtime import ClusterRuntime


def require_ray() -> None:
    """Says which extra to install if Ray is missing."""
    if find_spec("ray") is None:
        raise ModuleNotFoundError("workers need Ray: install art-hipfire[ray]", name="ray")


class ClusterBackend(OwnWeightsBackend["ClusterRuntime"]):
    """Samples and trains on Ray workers, each with its own copy of the weights.

    Runs are kept under `path` on this machine, in the same form as `LocalBackend`'s.
    `workers` defaults to one for each free GPU, or to two without any. `address` is that of a Ray cluster, by
    default RAY_ADDRESS; without one, Ray is started here. `threads` are each worker's on a CPU. `timeout` is
    how many seconds a worker may take to start, or stay silent. The rest is as on `LocalBackend`, per worker.
    """

    def __init__(
        self,
        *,
        path: str | Path | None = None,
        seed: int = 0,
        workers: int | None = None,
        address: str | None = None,
        threads: int = 1,
        timeout: float = 900,
        store: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        kv: str | None = None,
        weights: str | None = None,
        slots: int | None = None,
        context: int | None = None,
        spill_gib: float | None = None,
        speculate: str | None = None,
        draft_depth: int | None = None,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        require_ray()
        for name, count in {"workers": 1 if workers is None else workers, "threads": threads}.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be an integer of at least 1, not {count!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        super().__init__(path=path, seed=seed, store=store, limits=limits)
        self._options = given_options(
            workers=workers,
            address=address,
            threads=threads,
            timeout=timeout,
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

    async def _open_runtime(self, base_model: str, hints: dict[str, Any]) -> "ClusterRuntime":
        from art_hipfire.cluster.runtime import ClusterRuntime

        return await ClusterRuntime.open(base_model, self._pipeline_settings, **hints | self._options)

    def _create_learner(self, runtime: "ClusterRuntime", name: str, run: Run) -> Learner[Any]:
        from art_hipfire.cluster.learner import ClusterLearner

        return ClusterLearner(runtime, name, run)
