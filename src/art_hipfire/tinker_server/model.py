"""One LoRA model in training. Call these functions only on the engine's thread, which owns the device."""

import logging
import math
import secrets
from dataclasses import dataclass, field

import torch
from tinker import types
from torch import Tensor

from art_hipfire.models.decoder import Network
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.tinker_server.data import Datum
from art_hipfire.tinker_server.losses import DatumLoss
from art_hipfire.train.logprob_model import LogprobModel
from art_hipfire.train.optimizer import AdamW, TrainState

_ALPHA = 32  # Tinker's at every rank, so that its learning rates carry over
_log = logging.getLogger(__name__)


def new_adapter(network: Network, config: types.LoraConfig) -> Lora:
    """An adapter on any of three parts: the MLPs' projections, all other projections, and the LM head."""
    modules = {
        name.rpartition(".")[2]
        for projection in network.projections
        for name in projection.names
        if (config.train_mlp if ".mlp." in name else config.train_attn)
    }
    if config.train_mlp and any(layer.experts for layer in network.layers):
        _log.warning("train_mlp leaves this model's routed experts frozen: it adapts only dense MLPs.")
    if config.train_unembed:
        modules.update(network.head.names)
    seed = secrets.randbits(63) if config.seed is None else config.seed % 2**63
    return Lora.create(network, LoraSpec(config.rank, _ALPHA, tuple(sorted(modules))), seed)


@dataclass
class LoraModel:
    """What one `TrainingClient` trains. A request that fails changes nothing."""

    state: TrainState
    metadata: dict[str, str]
    _gradients: dict[str, Tensor] = field(default_factory=dict)  # summed since the last optimizer step

    def forward_backward(
        self, logprob_model: LogprobModel, data: list[Datum], loss: DatumLoss, *, forward_only: bool
    ) -> tuple[list[Tensor], float]:
        """Each datum's logprobs and the summed loss. Unless `forward_only`, the gradient is accumulated."""

        def datum_loss(index: int, logprobs: Tensor, *_: Tensor) -> Tensor:
            return loss(logprobs.view(data[index].targets.shape), data[index].inputs)

        batch = logprob_model.prepare_targets([(datum.tokens, datum.targets) for datum in data])
        if forward_only:
            flat = logprob_model.logprobs(batch, self.state.adapter)
            total = sum(datum_loss(index, logprobs).item() for index, logprobs in enumerate(flat))
        else:
            gradients, scores, total = logprob_model.gradients(batch, self.state.adapter, datum_loss)
            flat = [own.logprobs for own in scores]
            self._accumulate(gradients, total)
        return [logprobs.view(datum.targets.shape) for logprobs, datum in zip(flat, data, strict=True)], total

    def optim_step(self, params: types.AdamParams) -> dict[str, float]:
        """Applies the accumulated gradient, and returns the step's metrics."""
        numbers = params.model_dump()
        if (
            not all(0 <= value < math.inf for value in numbers.values())
            or max(params.beta1, params.beta2) >= 1
        ):
            raise ValueError(f"Adam's settings must be finite and not negative, its betas below 1: {numbers}")
        if not self._gradients:
            _log.warning("optim_step changed nothing: no forward_backward has succeeded since the last one.")
            return {"updated": 0.0}
        adam = AdamW(
            params.learning_rate,
            betas=(params.beta1, params.beta2),
            eps=params.eps,
            weight_decay=params.weight_decay,
            max_norm=params.grad_clip_norm or math.inf,
        )
        updated, grad_norm = self.state.step(self._gradients, adam, self.state.updates + 1)
        self._gradients = {}  # a gradient that is too large would otherwise fail every later step too
        if updated is None:
            raise ValueError("The update was not finite. The weights are as they were; the gradient is gone.")
        self.state = updated
        return {"updated": 1.0, "grad_norm": grad_norm, "unclipped_grad_l2:mean": grad_norm}

    def _accumulate(self, gradients: dict[str, Tensor], loss: float) -> None:
        finite = torch.stack([gradient.isfinite().all() for gradient in gradients.values()])
        if not (math.isfinite(loss) and finite.all()):
            raise ValueError("The loss or its gradient is not finite, so it was not accumulated.")
        for name, earlier in self._gradients.items():
            gradients[name] += earlier
        self._gradients = gradients
