"""The backend over Tinker's SDK."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_hipfire.backend import Backend
from art_hipfire.rl.learner import Learner
from art_hipfire.runs.base_model import BaseModelRef, Description
from art_hipfire.runs.folder import Run

# The runtime is imported late, so that a script's flags and names are checked before the SDK takes seconds.
if TYPE_CHECKING:
    from art_hipfire.tinker.runtime import TinkerRuntime


class TinkerBackend(Backend["TinkerRuntime"]):
    """Samples and trains on a Tinker service.

    Runs are kept under `path`, as with `LocalBackend`; their checkpoints name weights on the service.
    `base_url` and `tinker_api_key` default to TINKER_BASE_URL and TINKER_API_KEY, and the former then to the
    hosted service. `context` caps the service's own limit. `timeout` bounds any one call, in seconds.
    `limits` is as on `LocalBackend`.
    """

    def __init__(
        self,
        *,
        path: str | Path | None = None,
        seed: int = 0,
        base_url: str | None = None,
        tinker_api_key: str | None = None,
        context: int | None = None,
        timeout: float = 1800,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(path=path, seed=seed, limits=limits)
        self._base_url = base_url
        self._api_key = tinker_api_key
        self._context = context
        self._timeout = timeout

    async def _get_runtime(self, base_model: str, hints: dict[str, Any]) -> "TinkerRuntime":
        if unused := sorted(hints.keys() - {"context"}):
            raise ValueError(f"_internal_config sets {', '.join(unused)}, which Tinker decides for itself")
        return await super()._get_runtime(base_model, hints)

    async def _open_runtime(self, base_model: str, hints: dict[str, Any]) -> "TinkerRuntime":
        from art_hipfire.tinker.connection import TinkerConnection
        from art_hipfire.tinker.runtime import TinkerRuntime

        connection = TinkerConnection(self._base_url, self._api_key, self._timeout)
        return await TinkerRuntime.open(connection, base_model, self._context or hints.get("context"))

    def _create_learner(self, runtime: "TinkerRuntime", name: str, run: Run) -> Learner[Any]:
        from art_hipfire.tinker.learner import TinkerLearner

        return TinkerLearner(runtime, name, run)

    def _find_base(self, base_model: str, run: Run, stored: Description) -> BaseModelRef:
        return BaseModelRef.on_service(base_model)
