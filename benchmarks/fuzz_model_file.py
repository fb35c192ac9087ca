"""The fuzzer's target for hipfire's model file."""

import copy
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from art_hipfire.cli.quantize.writer import write_model_file
from art_hipfire.engine import EngineSettings
from art_hipfire.engine.memory import plan_memory
from art_hipfire.models.formats.source import ModelError, end_tokens
from art_hipfire.models.loading import load_network
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.train.logprob_model import LogprobModel
from art_hipfire.train.samples import TurnTokens
from benchmarks.fuzz import ODD, mutate
from tests.support import hipfire_file
from tests.support.checkpoints import build_checkpoint

MODELS = {
    "qwen3.5-published": {"hidden_size": 256},
    "qwen3.5-moe": {},
    "llama3-rope-tied": {"intermediate_size": 256},
}
NUMBERS = [0, -1, 1, 2, 3, 0.5, 7.0, 10**5, 10**9, 2**32, float("nan"), float("inf")]


@cache
def sound(name: str) -> tuple[int, dict[str, Any], dict[str, hipfire_file.Stored]]:
    with tempfile.TemporaryDirectory() as root:
        folder, file = build_checkpoint(name, Path(root, "model"), **MODELS[name]), Path(root, "model.mq4")
        write_model_file(str(folder), file)
        return hipfire_file.read(file)


def damage_bytes(file: Path, last_name: str, rng: Random) -> None:
    raw = bytearray(file.read_bytes())
    end = raw.rindex(last_name.encode()) + len(last_name) + 22  # of the index
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(rng.choice((32, end, end, len(raw))))
        raw[at] = rng.choice((0, 255, ord("9"), raw[at] ^ 1 << rng.randrange(8)))
    file.write_bytes(raw[: rng.randrange(len(raw))] if rng.random() < 0.1 else raw)


def damage_tensor(tensors: dict[str, hipfire_file.Stored], rng: Random) -> None:
    """The index stays consistent, so that the fault gets past it."""
    name, other = rng.choices(list(tensors), k=2)
    stored, values = tensors[name], hipfire_file.decode(tensors[name])
    kinds = [1, 2, *([3, 13, 44] if values.size % 256 == 0 else [])]
    shape = rng.choice([stored.shape[::-1], (values.size,), (*stored.shape, *[1] * rng.choice([1, 100]))])
    scales = hipfire_file.encode(abs(values.reshape(-1, values.shape[-1])[0]) + 1, 1)
    tensors |= rng.choice(
        [
            {name: tensors[other]},
            {name: replace(stored, shape=shape)},
            {name: hipfire_file.encode(values, rng.choice(kinds))},
            {name.removesuffix(".weight") + ".awq_scale.weight": rng.choice([scales, scales, stored])},
        ]
    )


def case(rng: Random) -> str:
    """A damaged file is refused with a ModelError, or else its model runs."""
    architecture, whole, tensors = sound(rng.choice(list(MODELS)))
    part = rng.choice(["bytes", "bytes", "tensor", "tensor", "config", "config", "config", "metadata"])
    kept = whole if part == "metadata" else {"config": whole["config"]}
    metadata, tensors = copy.deepcopy(kept), dict(tensors)
    if part == "tensor":
        damage_tensor(tensors, rng)
    elif part != "bytes":
        mutate(metadata, rng, rng.choice([NUMBERS, [odd for odd in ODD if odd != "\ud800"]]))
    with tempfile.TemporaryDirectory() as root:
        file = hipfire_file.write(Path(root, "model.mq4"), architecture, metadata, tensors)
        if part == "bytes":
            damage_bytes(file, list(tensors)[-1], rng)
        try:
            network = load_network(
                str(file), device="cpu", speculate="mtp" if "mtp.fc.weight" in tensors else "off"
            )
            ends = end_tokens(str(file))
            if part == "metadata":
                load_tokenizer(str(file))
        except ModelError:
            return "refused"
    assert all(type(token) is int and 0 <= token < network.config.vocab for token in ends), ends
    if plan_memory(network, EngineSettings()).context < 3:
        return "loaded"
    logprob_model = LogprobModel(network, GrammarMasks(None, network.config.vocab))
    (logprobs,) = logprob_model.logprobs(logprob_model.prepare([[TurnTokens((1, 2), (3,))]]), None)
    # A changed byte may make a weight huge, which no reader can tell.
    assert part == "bytes" or logprobs.isfinite().all(), "its logits are not finite"
    return "ran"
