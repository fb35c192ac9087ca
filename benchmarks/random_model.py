"""Random weights that are made on the device, and a `LocalBackend` that serves them as it would any model."""

import json
import tempfile
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import vocabulary
import workloads as w

import art_hipfire as art
from art_hipfire.common.speculation_settings import DEFAULT_SPECULATE, Speculate
from art_hipfire.local import LocalBackend
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.models.mtp import MtpHead, supports_mtp
from art_hipfire.runtime.runtime import Runtime
from art_hipfire.train.optimizer import TrainState
from hipfire_adapters.history.certificate_policy import Policy
from hipfire_adapters.history.observation import Certificate
from hipfire_adapters.pipeline.pipeline import Pipeline

# A real reply ends its turn, so the next prompt continues its tokens. These replies are cut off at the
# workload's lengths, and the built-in policy would have them tokenised afresh.
_CERTIFY_ALL = Policy("benchmark", 1, lambda facts: Certificate(True, facts.reasoning_closed, None))


def random_tensor(
    name: str, size: tuple[int, ...], dtype: torch.dtype | None, device: str = "cuda"
) -> torch.Tensor:
    default = torch.bfloat16 if device == "cuda" else torch.float32
    tensor = torch.empty(size, dtype=dtype or default, device=device)
    if name.endswith("A_log"):
        return tensor.uniform_(-5, 1)
    if name == "mtp.norm.weight":
        return tensor.fill_(100)
    return tensor.normal_(float(name.endswith("linear_attn.norm.weight")), 0.5 if "conv1d" in name else 0.02)


def random_network(shape: str, device: str = "cuda", *, mtp: bool = True) -> Network:
    """With an LM head of its own, the model never ends a turn, so `max_tokens` sets each reply's length.

    The first channel of the residual stream is a positive constant, which counts against the end tokens.
    Unlike `ignore_eos` this holds under a grammar, and unlike a logit bias it costs the sampler nothing.
    With `mtp`, a Qwen3.5 has an MTP head, as the published checkpoints do. Its logits are so large that
    the noise which it shares with the real draw decides nothing, so its drafts never match.
    """

    def take(name: str, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
        tensor = random_tensor(name, size, dtype, device)
        if name.endswith("embed_tokens.weight"):
            tensor[:, 0] = 4
        elif name.endswith((".o_proj.weight", ".out_proj.weight", ".down_proj.weight")):
            tensor[0] = 0
        elif name.endswith("lm_head.weight"):
            tensor[vocabulary.end_ids(len(tensor)), 0] = -1024
        return tensor

    torch.manual_seed(0)
    config = DecoderConfig.parse(w.SHAPES[shape])
    load = partial(random_tensor, device=device) if config.tied else take
    network = Network(config, load)
    if mtp and supports_mtp(config):
        network.mtp = MtpHead(network, load)
    return network


def random_state(network: Network, rank: int = w.RANK) -> TrainState:
    adapter = Lora.create(network, LoraSpec(rank, 2 * rank), 0)
    for name, tensor in adapter.tensors.items():
        if "lora_B" in name:
            tensor.normal_(0, 0.01)
    return TrainState.start(adapter)


@dataclass(frozen=True)
class ServedModel:
    """A registered model, with the words that its tokenizer spells in one token."""

    model: art.TrainableModel[Any]
    backend: LocalBackend
    words: list[str]

    @property
    def runtime(self) -> Runtime:
        (runtime,) = self.backend._runtimes.values()
        return runtime

    async def empty_cache(self) -> None:
        """Drops every cached prompt, as a new version of the adapter does."""
        engine = self.runtime.engine
        await engine.run(lambda: [engine._forget(lora.key) for lora in list(engine._known_loras)])


@asynccontextmanager
async def serve(
    network: Network, shape: str, speculate: Speculate = DEFAULT_SPECULATE
) -> AsyncGenerator[ServedModel]:
    """A `LocalBackend` with default settings, which is handed `network` in place of reading a checkpoint."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ends = vocabulary.end_ids(network.config.vocab)
        (folder / "config.json").write_text(json.dumps(w.SHAPES[shape] | {"eos_token_id": ends[0]}))
        words = vocabulary.write_tokenizer(folder, network.config.vocab)
        random_state(network).adapter.save(folder / "adapter", name)
        model = art.TrainableModel(
            name="random", project="benchmark", base_model=name, initial_adapter=str(folder / "adapter")
        )
        async with LocalBackend(path=folder / "runs", speculate=speculate) as backend:
            with (
                patch("art_hipfire.runtime.runtime.load_network", lambda *_, **__: network),
                patch("art_hipfire.runtime.base.Pipeline", partial(Pipeline, policy=_CERTIFY_ALL)),
            ):
                await model.register(backend)
            yield ServedModel(model, backend, words)
