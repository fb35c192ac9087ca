"""The lines that `art-hipfire doctor` prints, in two stages: before the weights are fetched, and after."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import typer

from art_hipfire.cli.doctor import checkup
from art_hipfire.cli.doctor.comparison import compare_logits
from art_hipfire.cli.doctor.needs import (
    describe_needs,
    estimate_needs,
    free_device_bytes,
    free_host_bytes,
    gib,
)
from art_hipfire.cli.doctor.outline import Outline
from art_hipfire.cli.doctor.reference import NoReferenceError, reference_bytes
from art_hipfire.common.speculation_settings import MTP_MODES, Speculate
from art_hipfire.common.text import printable_lines
from art_hipfire.engine import Engine, EngineSettings, release_cached_memory
from art_hipfire.engine.memory import plan_memory
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats.source import ModelError, end_tokens, model_file, text_files
from art_hipfire.models.loading import (
    check_gpu_head_sizes,
    load_network,
    pick_device,
    pick_dtype,
    read_config,
)
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.quantizing_loader import wants_mq4
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runtime.runtime import describe_device
from art_hipfire.train.logprob_model import LogprobModel
from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.dialects.registry import load_dialect


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load_network`."""

    device: str | None
    dtype: str | None
    kv: str | None
    weights: str | None


def show(label: str, text: str) -> None:
    """Prints one finding."""
    typer.echo(f"{label:<10}{printable_lines(text)}")


async def examine_random_model(options: LoadOptions, settings: EngineSettings) -> bool:
    """Prints the findings, and returns whether the logprobs were exact."""
    network = checkup.small_network(**vars(options))
    _show_network("random weights", network)
    return await _check_invariance(network, None, settings)


async def examine_model(
    model: str, options: LoadOptions, settings: EngineSettings, *, load: bool, compare: bool
) -> bool:
    """Prints the findings, and returns whether every check passed. Raises ModelError if it cannot load."""
    outline = _show_support(model, options, settings.speculate)
    show("drafts", _describe_drafts(outline, settings.speculate))
    free = free_device_bytes(outline)
    _show_needs(model, outline, settings, free)
    tokenizer = _show_template(model)
    end_tokens(model)  # A server would refuse to start on bad ones.
    if outline.weight_bytes > free:
        raise ModelError(f"the weights take {gib(outline.weight_bytes)} GiB, and {gib(free)} are free")
    if not load:
        return True
    network = load_network(model, **vars(options), speculate=settings.speculate)
    exact = await _check_invariance(network, tokenizer, settings)
    if not compare:
        return exact
    release_cached_memory(network.device)
    return _check_logits(model, network, tokenizer, outline, wants_mq4(options.weights)) and exact


def _show_support(model: str, options: LoadOptions, speculate: Speculate) -> Outline:
    device = pick_device(options.device)
    dtype = pick_dtype(options.dtype, device)
    with text_files(model):  # A model that cannot be found is not called unsupported.
        pass
    try:
        config = read_config(model)
        if device.type == "cuda":
            check_gpu_head_sizes(config)
    except ModelError:
        show("supported", "no")
        with suppress(ValueError):  # The template still counts in front of another sampler.
            _show_template(model)
        raise
    outline = Outline(
        model, config.with_kv(options.kv), device, dtype, options.weights, mtp=speculate in MTP_MODES
    )
    _show_network(model, outline)
    show("supported", f"yes: {config.family.name}, with {outline.parameters:,} parameters")
    return outline


def _describe_drafts(outline: Outline, speculate: Speculate) -> str:
    if outline.mtp:
        return f"from the MTP head, whose {gib(outline.mtp.weight_bytes)} GiB count among the weights below"
    drafter = "none" if speculate in ("off", "mtp") else "from n-grams"
    return f"{drafter}, since no MTP head was found" if speculate in MTP_MODES else drafter


def _show_network(name: str, network: Network) -> None:
    show("device", ", ".join(describe_device(network).values()))
    show("model", f"{name}: {network.describe()}")


def _show_needs(model: str, outline: Outline, settings: EngineSettings, free: int) -> None:
    uses = {"serve": replace(settings, training=False), "train": replace(settings, training=True)}
    too_large = {}
    for use, own_settings in uses.items():
        fits, line = describe_needs(outline, own_settings, free)
        show(use, line)
        if not fits:
            too_large[use] = own_settings
    if not too_large:
        return
    config = outline.config
    with suppress(ModelError):  # Not every head size allows Q8.
        config = config.with_kv("q8")
    smaller = Outline(model, config, outline.device, outline.dtype, "mq4", mtp=outline.mtp is not None)
    flags = ["--weights mq4"] * (smaller.weight_bytes < outline.weight_bytes)
    flags += ["--kv q8"] * (config.kv_q8 != outline.config.kv_q8)
    if flags:
        totals = (f"{gib(estimate_needs(smaller, own).total)} GiB to {use}" for use, own in too_large.items())
        show("smaller", f"with {' '.join(flags)} it needs {' and '.join(totals)}")


def _show_template(model: str) -> Any:
    """Returns the tokenizer."""
    tokenizer = load_tokenizer(model)
    dialect = load_dialect(tokenizer, Codec(tokenizer))
    show(
        "template",
        f"dialect: {dialect.name}, tools: {dialect.has_tools}, reasoning: {dialect.reasons}, "
        f"splicing: {dialect.splices}",
    )
    return tokenizer


async def _check_invariance(network: Network, tokenizer: Any, settings: EngineSettings) -> bool:
    pools = plan_memory(network, settings)
    show(
        "memory",
        f"{pools.slots} slots, a context of {pools.context}, {pools.kv_tokens} tokens of KV and "
        f"{pools.snapshots} snapshots take up to {pools.pool_bytes / 2**30:.1f} GiB beside the weights",
    )
    masks = GrammarMasks(tokenizer, network.config.vocab)
    small = replace(settings, slots=8, context=256, chunk=checkup.CHUNK)
    with closing(Engine(network, masks, small)) as engine:
        checks = await checkup.check_invariance(network, engine, LogprobModel(network, masks))
    for way, equal in checks.items():
        show("logprobs", f"{'equal' if equal else 'DIFFERENT'} {way}")
    return all(checks.values())


def _check_logits(model: str, network: Network, tokenizer: Any, outline: Outline, mq4: bool) -> bool:
    """Returns False only if the comparison was made and failed."""
    needed = reference_bytes(outline)
    free = free_host_bytes()
    if model_file(model):
        reason = "transformers cannot read a model file; check its source with --weights mq4"
    elif needed > free:
        reason = f"transformers needs {gib(needed)} GiB of the host's memory, and {gib(free)} are free"
    else:
        try:
            comparison = compare_logits(model, network, tokenizer, mq4=mq4)
        except NoReferenceError as error:
            reason = f"transformers failed with {error}"
        else:
            show("logits", comparison.describe())
            return comparison.agrees
    show("logits", f"not compared: {reason}")
    return True
