"""One model's weights on a Tinker service."""

import asyncio
import math
import secrets
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any, Self

import tinker
import torch
from torch import Tensor

from art_hipfire.common.train_settings import LoRAConfig
from art_hipfire.models.lora import ALL_LINEAR
from art_hipfire.rl.learner import PreparedBatch, UpdateResult
from art_hipfire.rl.objective import Objective
from art_hipfire.rl.samples import TrainingSample
from art_hipfire.runs.checksums import TINKER_FILE
from art_hipfire.runs.files import RunError, read_json, write_json
from art_hipfire.runs.folder import Checkpoint, Run
from art_hipfire.runs.lineage import tinker_paths_elsewhere
from art_hipfire.runtime.resolver import LoraVersions
from art_hipfire.tinker.datums import as_datum, as_service_loss, linearise
from art_hipfire.tinker.runtime import SamplerWeights, TinkerRuntime
from art_hipfire.train.flat import flatten, unflatten
from art_hipfire.train.optimizer import AdamW
from hipfire_adapters.sampling import SamplerError

_ALPHA = 32
_DELETE_SECONDS = 10  # for each deletion while closing


@dataclass(eq=False)
class TinkerWeights:
    """An adapter with its optimizer state. The `tinker://` paths are set once the service has saved it."""

    version: int
    state: str = ""
    sampler: str = ""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """The paths that a checkpoint names."""
        if not (checkpoint.folder / TINKER_FILE).exists():
            raise RunError(f"{checkpoint.folder} was not trained on Tinker; use its backend, or another name")
        paths = read_json(checkpoint.folder / TINKER_FILE)
        return cls(checkpoint.version, paths["state"], paths["sampler"])


class TinkerLearner:
    """The `Learner` of `TinkerBackend`. A batch's packing is each sample's list of `FlatSequence`s."""

    _client: tinker.TrainingClient

    def __init__(self, runtime: TinkerRuntime, name: str, run: Run) -> None:
        self.context = runtime.capabilities.context
        self.setup = {"device": "tinker", "tinker": installed_version("tinker")}
        self._runtime = runtime
        self._name = name
        self._run = run
        self._wait = runtime.connection.wait
        self._versions = LoraVersions(run, _read_sampler_weights)
        self._client_weights: TinkerWeights | None = None  # what the client holds; None after a failed update
        runtime.on_disconnect.append(self._close)

    async def create(self, start: LoRAConfig | Path, seed: int) -> TinkerWeights:
        """Has the service make a new adapter. It can cover all projections, the LM head, or both."""
        if isinstance(start, Path):
            raise ValueError("TinkerBackend cannot honour initial_adapter")
        targets = set(start.target_modules or [ALL_LINEAR])
        if not targets <= {ALL_LINEAR, "lm_head"}:
            raise ValueError(f"TinkerBackend's target_modules may hold only {ALL_LINEAR!r} and 'lm_head'")
        if "alpha" in start.model_fields_set and start.alpha != _ALPHA:
            warnings.warn(f"Tinker's LoRA alpha is always {_ALPHA}, not {start.alpha:g}", stacklevel=2)
        create = self._runtime.connection.client.create_lora_training_client
        layers = ALL_LINEAR in targets
        head = "lm_head" in targets
        self._client = await self._wait(
            create(
                self._runtime.base_model,
                start.rank,
                seed,
                train_mlp=layers,
                train_attn=layers,
                train_unembed=head,
            )
        )
        self._client_weights = TinkerWeights(0)
        return self._client_weights

    async def load(self, checkpoint: Checkpoint) -> TinkerWeights:
        """Opens a training client on the state that the checkpoint names."""
        weights = TinkerWeights.read(checkpoint)
        await self._restore(weights)
        return weights

    async def save(self, weights: TinkerWeights, folder: Path) -> None:
        """Saves the weights on the service and their paths in `folder`, and deletes orphaned weights."""
        await self._restore(weights)  # a step that made no update may follow one that failed
        name = f"step-{weights.version:04d}-{secrets.token_hex(4)}"  # a failed step may have taken its number
        saving_state = self._client.save_state(name)
        saving_sampler = self._client.save_weights_for_sampler(name)
        state = await self._wait(saving_state)
        sampler = await self._wait(saving_sampler)
        weights.state = state.path
        weights.sampler = sampler.path
        write_json(folder / TINKER_FILE, {"state": weights.state, "sampler": weights.sampler})
        # Rollouts may be a few updates behind, also when their checkpoints are deleted.
        in_use = {recent.path for recent in self._versions.recent.values()}
        with suppress(SamplerError, RunError):  # the next save tries again
            await self._delete_orphans(in_use, self._wait)

    def publish(self, weights: TinkerWeights, step: int) -> None:
        """Serves the adapter as `name` and `name@step`."""
        self._versions.publish(SamplerWeights(weights.sampler, weights.version), step)
        self._runtime.resolver.versions[self._name] = self._versions

    async def adapter_at(self, step: int) -> SamplerWeights:
        """The path of a step's sampler weights."""
        return await self._versions.at(step)

    async def prepare(self, samples: Sequence[TrainingSample]) -> PreparedBatch:
        """Flattens the samples. The service takes each sequence whole, and forces no token."""
        self._runtime.connection.check()
        if any(turn.reshaping for sample in samples for turn in sample.turns):
            raise ValueError(
                "TinkerBackend cannot train on turns that were sampled with top_k or top_p, since the "
                "service computes untruncated logprobs only. Leave both out of training rollouts."
            )
        packing = [flatten(sample.turns) for sample in samples]
        lengths = [len(sequence.tokens) for sequences in packing for sequence in sequences]
        return PreparedBatch(list(samples), len(lengths), sum(lengths), None, packing)

    async def logprobs(
        self, batch: PreparedBatch, weights: TinkerWeights | SamplerWeights | None
    ) -> list[Tensor]:
        """Each sample's logprobs, always from the service's sampler, so that two sets of weights compare.

        The service's trainer rounds differently, and cannot run the base model or an earlier step.
        """
        client = await self._sampling_client(weights)
        prompts = [
            tinker.ModelInput.from_ints(list(sequence.tokens))
            for sequences in batch.packing
            for sequence in sequences
        ]
        found = await self._wait(asyncio.gather(*map(client.compute_logprobs, prompts)))
        return unflatten(batch.packing, (torch.tensor(values[1:]) for values in found))

    async def update(
        self,
        batch: PreparedBatch,
        weights: TinkerWeights,
        objective: Objective,
        optimizer: AdamW,
        version: int,
    ) -> UpdateResult[TinkerWeights]:
        """One `forward_backward` and one `optim_step`. A loss that the service lacks is computed here."""
        if objective.entropy_coef:
            raise ValueError("TinkerBackend cannot honour entropy_coef, since the service gives no entropy")
        await self._restore(weights)
        loss = as_service_loss(objective, batch.samples)
        value = None
        if loss is None:
            # The SDK's forward_backward_custom does the same, but its client is lost if the loss raises.
            data = _data(batch, [{"weights": sample.weights} for sample in batch.samples])
            logprobs = _logprobs(batch, await self._wait(self._client.forward(data, "cross_entropy")))
            value, loss = linearise(objective, batch.samples, logprobs)
            if loss is None:
                return UpdateResult(weights, logprobs, value, None)
        self._client_weights = None
        output = await self._wait(
            self._client.forward_backward(_data(batch, loss.inputs), loss.name, loss.config)
        )
        grad_norm = await self._optim_step(optimizer)
        self._client_weights = TinkerWeights(version)
        value = output.metrics["loss:sum"] if value is None else value
        return UpdateResult(self._client_weights, _logprobs(batch, output), value, grad_norm)

    async def _optim_step(self, optimizer: AdamW) -> float | None:
        """Applies the gradient, and returns its norm if the service reports one."""
        params = tinker.AdamParams(
            learning_rate=optimizer.learning_rate,
            beta1=optimizer.betas[0],
            beta2=optimizer.betas[1],
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            grad_clip_norm=optimizer.max_norm if math.isfinite(optimizer.max_norm) else 0,  # 0 does not clip
        )
        metrics = (await self._wait(self._client.optim_step(params))).metrics or {}
        return metrics.get("unclipped_grad_l2:mean", metrics.get("grad_norm"))

    async def _sampling_client(self, weights: TinkerWeights | SamplerWeights | None) -> tinker.SamplingClient:
        if not isinstance(weights, TinkerWeights):
            return await self._runtime.client(weights.path if weights else None)
        if weights.sampler:
            return await self._runtime.client(weights.sampler)
        # Between two updates of one step, only the training client has the weights.
        return await self._wait(self._client.save_weights_and_get_sampling_client())

    async def _restore(self, weights: TinkerWeights) -> None:
        """Makes the client hold `weights`. A client changes in place, so a failed step needs a new one."""
        if self._client_weights is not weights:
            load = self._runtime.connection.client.create_training_client_from_state_with_optimizer
            self._client = await self._wait(load(weights.state))
            self._client_weights = weights

    def _paths_in_checkpoints(self) -> set[str]:
        kept = [TinkerWeights.read(self._run.checkpoint(step)) for step in self._run.steps()]
        own = {path for weights in kept for path in (weights.state, weights.sampler)}
        return own | tinker_paths_elsewhere(self._run)

    async def _delete_orphans(self, in_use: Set[str | None], wait: Callable[[Any], Awaitable[Any]]) -> None:
        """Deletes what the service still holds for checkpoints that `delete_checkpoints` has removed.

        Weights stay if a fork, a parent or a step that was set aside still names them.
        Raises RunError if a checkpoint is damaged, since that one may name any of the paths.
        """
        records = sorted(self._run.deleted_folder.glob("*.json"))
        kept = self._paths_in_checkpoints() if records else set()
        for record in records:
            paths = read_json(record)
            orphans = {paths["state"], paths["sampler"]} - kept
            for path in orphans - in_use:
                await wait(self._delete(path))
            if orphans.isdisjoint(in_use):
                record.unlink(missing_ok=True)

    async def _delete(self, path: str) -> None:
        with suppress(tinker.NotFoundError):
            await self._runtime.connection.rest.delete_checkpoint_from_tinker_path(path)

    async def _close(self) -> None:
        try:
            await self._delete_orphans(set(), partial(asyncio.wait_for, timeout=_DELETE_SECONDS))
        except (TimeoutError, RunError, tinker.TinkerError) as error:
            warnings.warn(
                f"weights of deleted checkpoints remain on the service until the run is resumed: {error!r}",
                stacklevel=2,
            )


async def _read_sampler_weights(checkpoint: Checkpoint) -> SamplerWeights:
    weights = TinkerWeights.read(checkpoint)
    return SamplerWeights(weights.sampler, weights.version)


def _logprobs(batch: PreparedBatch, output: tinker.ForwardBackwardOutput) -> list[Tensor]:
    return unflatten(
        batch.packing, (torch.tensor(datum["logprobs"].data) for datum in output.loss_fn_outputs)
    )


def _data(batch: PreparedBatch, inputs: Sequence[Mapping[str, Tensor]]) -> list[tinker.Datum]:
    """A datum for each sequence, given each sample's `loss_fn_inputs`."""
    pairs = zip(batch.packing, inputs, strict=True)
    return [as_datum(sequence, own_inputs) for sequences, own_inputs in pairs for sequence in sequences]
