"""Comparing an exported folder, as transformers loads it, with the run that it came from."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from art_hipfire.export.model_card import quantization_options
from art_hipfire.models.formats.peft_files import CONFIG_FILE
from art_hipfire.models.formats.source import resolve, shard_names
from art_hipfire.models.loading import (
    load_network,
    pick_device,
    pick_dtype,
    read_config,
    transformers_options,
)
from art_hipfire.models.lora import Lora
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runs.folder import Checkpoint, Run
from art_hipfire.runs.lineage import names_at
from art_hipfire.runs.trajectories import read_groups
from art_hipfire.train.logprob_model import LogprobModel
from art_hipfire.train.samples import TurnTokens
from hipfire_adapters.history.observation import Observation

# Two correct programs differ in bfloat16, which blurs the check. A small model can afford float32.
_SMALL_MODEL_BYTES = 4 << 30
_MAX_TURNS = 8
_SHORT_TURN_TOKENS = 2048  # A longer turn is scored only if there is no other.
_FALLBACK_TURN = (
    "Name a primary colour, and say where it is seen.\n",
    "Blue, which is the colour of a clear sky.",
)


@dataclass(frozen=True)
class ExportCheck:
    """Each gap is a mean or a maximum over tokens of the absolute difference from our logprob."""

    stored_turns: int  # 0 if the run has none, in which case a fixed sentence was scored.
    tokens: int
    dtype: str
    mean_gap: float
    max_gap: float
    base_mean_gap: float  # The gap of the base without the adapter: how much training changed.
    used_grammar: bool  # Some stored turn was sampled under a grammar.
    quantization: list[str]  # The options under which our side rounds numbers and transformers does not.


def check_export(
    run: Run, checkpoint: Checkpoint, base_model: str, folder: Path, device: str | None = None
) -> ExportCheck:
    """Scores a few turns here and in transformers, at temperature 1 and without a grammar.

    The two models are loaded one after the other, so this needs the memory of one.
    """
    torch_device = pick_device(device)
    software = run.state(checkpoint.step)["software"]  # A run may be resumed in other number formats.
    formats = {name: software.get(name) for name in ("dtype", "kv", "weights")}
    base_folder = resolve(base_model)
    if sum((base_folder / name).stat().st_size for name in shard_names(base_folder)) <= _SMALL_MODEL_BYTES:
        formats["dtype"] = "float32"
    dtype = pick_dtype(formats["dtype"], torch_device)
    tokenizer = load_tokenizer(base_model)
    turns = _stored_turns(run, checkpoint.step)
    stored = _pick_samples(turns)
    question, answer = (tuple(tokenizer.encode(text)) for text in _FALLBACK_TURN)
    samples = stored or [TurnTokens(question, answer)]

    ours, base = _our_logprobs(samples, checkpoint, base_model, formats, device)
    gc.collect()
    torch.cuda.empty_cache()
    model = _load_in_transformers(folder, base_model, dtype, torch_device)
    theirs = torch.cat([_transformers_logprobs(model, sample) for sample in samples])
    gaps = (theirs - ours).abs()
    return ExportCheck(
        stored_turns=len(stored),
        tokens=len(gaps),
        dtype=str(dtype).removeprefix("torch."),
        mean_gap=gaps.mean().item(),
        max_gap=gaps.max().item(),
        base_mean_gap=(base - ours).abs().mean().item(),
        used_grammar=any(turn.params.grammar for turn in turns),
        quantization=quantization_options(run, checkpoint.step),
    )


def _stored_turns(run: Run, step: int) -> list[Observation]:
    """The turns of the run's own model, from the nearest step that has any."""
    description = run.description()
    for logged in sorted(run.logged_steps(), key=lambda other: (abs(other - step), other)):
        turns = [
            turn
            for file in run.trajectory_files(logged)
            for group in read_groups(file)
            for member in group.members
            for turn in member.observations
            if turn.ids and turn.model.partition("@")[0] in names_at(description, logged)
        ]
        if turns:
            return turns
    return []


def _pick_samples(turns: list[Observation]) -> list[TurnTokens]:
    """A few distinct short turns, or the shortest turn if none is short."""
    short = [turn for turn in turns if _length(turn) <= _SHORT_TURN_TOKENS] or sorted(turns, key=_length)[:1]
    distinct = dict.fromkeys(TurnTokens(tuple(turn.prompt_ids), tuple(turn.ids)) for turn in short)
    return list(distinct)[:_MAX_TURNS]


def _length(turn: Observation) -> int:
    return len(turn.prompt_ids) + len(turn.ids)


def _our_logprobs(
    samples: list[TurnTokens],
    checkpoint: Checkpoint,
    base_model: str,
    formats: dict[str, Any],
    device: str | None,
) -> tuple[Tensor, Tensor]:
    """The logprobs with the adapter, and those without it. `formats` has options of `load_network`."""
    network = load_network(base_model, device=device, **formats)
    # No id is masked, so that both sides normalise over every logit.
    logprob_model = LogprobModel(network, GrammarMasks(None, network.config.vocab, ban_unused=False))
    batch = logprob_model.prepare([[sample] for sample in samples])
    adapter = Lora.load(checkpoint.folder, network)
    return torch.cat(logprob_model.logprobs(batch, adapter)), torch.cat(logprob_model.logprobs(batch, None))


def _load_in_transformers(folder: Path, base_model: str, dtype: torch.dtype, device: torch.device) -> Any:
    is_adapter = (folder / CONFIG_FILE).exists()
    weights = resolve(base_model) if is_adapter else folder
    options = transformers_options(read_config(str(weights)))
    model: Any = AutoModelForCausalLM.from_pretrained(weights, dtype=dtype, device_map=device, **options)
    if is_adapter:
        # A wrapped base's adapter has each tensor under two names, and transformers would list half of them
        # as unexpected. A tensor that does fail to load shows in the comparison.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            model.load_adapter(str(folder))
        finally:
            logging.set_verbosity(verbosity)
    return model


@torch.no_grad()
def _transformers_logprobs(model: Any, sample: TurnTokens) -> Tensor:
    tokens = torch.tensor([sample.prompt + sample.ids[:-1]], device=model.device)
    logits = model(tokens, use_cache=False, logits_to_keep=len(sample.ids)).logits[0]
    logprobs = logits.float().log_softmax(-1).cpu()
    return logprobs[range(len(sample.ids)), list(sample.ids)]
