"""Writing a run's step as a folder that transformers, vLLM and other servers load."""

import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path

import torch

from art_hipfire.export.merge import write_json, write_merged
from art_hipfire.export.model_card import model_card
from art_hipfire.models.formats.peft_files import CONFIG_FILE, PeftAdapter
from art_hipfire.models.formats.source import (
    ModelError,
    end_tokens,
    model_file,
    read_json,
    resolve,
    split_revision,
    text_files,
)
from art_hipfire.models.loading import pick_dtype, read_config
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.models.masks import banned_ids
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.runs.files import RunError, staged
from art_hipfire.runs.folder import Checkpoint, Run
from hipfire_adapters.dialects.served_template import served_template
from hipfire_adapters.pipeline.planning import TurnPlanner
from hipfire_adapters.settings import Settings

_TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
)
_MODEL_FILES = ("*.json", "*.txt", "*.model", "LICENSE*", "NOTICE*")
# These files would override the template that is exported, or describe other weights.
_NOT_COPIED = ("chat_template.json", "*.index.json", "adapter_config.json")


def find_checkpoint(run: Run, step: int | None) -> Checkpoint:
    """The step's checkpoint, or the latest. Raises RunError unless the run holds weights to export."""
    description = run.description()
    steps = run.steps()
    if "base_model" not in description or not steps:
        raise RunError(f"{run.folder} is not a trainable model's run, so it has no weights to export")
    if description["software"].get("device") == "tinker":
        raise RunError(f"{run.folder} was trained on Tinker, so its weights are not here to export")
    if step is not None and step not in steps:
        kept = ", ".join(map(str, steps[-20:]))
        raise RunError(f"{run.folder} has no checkpoint of step {step}; its latest are of steps {kept}")
    return run.checkpoint(steps[-1] if step is None else step)


def export_run(
    run: Run,
    base_model: str,
    target: Path,
    *,
    step: int | None = None,
    merged: bool = False,
    dtype: str | None = None,
) -> Checkpoint:
    """Writes the step's adapter, or the merged model, as the new folder `target`, whole or not at all.

    `base_model` is where the run's base is loaded from. `dtype` is the merged weights', and defaults to the
    base's. This takes no lock, so the run may still be training.
    """
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise FileExistsError(f"{target} already exists and is not an empty folder")
    if dtype and not merged:
        raise ValueError("only a merged model takes a dtype: an adapter is stored in float32")
    if merged and model_file(base_model):
        raise ModelError(f"cannot merge into the packed weights of {base_model}: serve it with the adapter")
    # Here "auto" means the base's dtype, and not the one that suits this machine.
    merged_dtype = pick_dtype(dtype, torch.device("cpu")) if dtype and dtype != "auto" else None
    checkpoint = find_checkpoint(run, step)
    base = read_config(base_model)
    adapter = PeftAdapter.read(checkpoint.folder, base.keys_as_values())
    base_name, revision = _base_reference(base_model)
    with _new_folder(target) as stage:
        with text_files(base_model) as source:
            _copy_files(source, stage, _MODEL_FILES if merged else _TOKENIZER_FILES)
        _write_chat_format(base_model, stage)
        if merged:
            write_merged(resolve(base_model), adapter, stage, merged_dtype)
        else:
            targets = tuple(read_json(checkpoint.folder / CONFIG_FILE)["target_modules"])
            spec = LoraSpec(adapter.rank, adapter.alpha, targets, base)
            Lora(spec, adapter.tensors).save(stage, base_name, revision)
        if merged_dtype:
            _declare_dtype(stage / "config.json", merged_dtype)
        card = model_card(run, checkpoint.step, adapter, base_name, revision, merged=merged)
        (stage / "README.md").write_text(card, encoding="utf-8")
    return checkpoint


@contextmanager
def _new_folder(target: Path) -> Generator[Path]:
    """A folder to write in, whose files appear in `target` once all of them are whole.

    An existing `target` is filled and not replaced: it may be a mount point, a link or the working directory.
    """
    destination = target / ".export" if target.exists() else target
    with staged(destination) as stage:
        stage.mkdir()
        yield stage
    if destination != target:
        for file in list(destination.iterdir()):
            file.rename(target / file.name)
        destination.rmdir()


def _base_reference(base_model: str) -> tuple[str, str | None]:
    """How another program finds the base: an absolute path, or a Hub name and its commit."""
    path = Path(base_model).expanduser()
    if path.exists():
        return str(path.absolute()), None
    return split_revision(base_model)


def _copy_files(source: Path, folder: Path, patterns: Iterable[str]) -> None:
    for file in source.iterdir():
        if file.is_file() and any(map(file.match, patterns)) and not any(map(file.match, _NOT_COPIED)):
            shutil.copyfile(file, folder / file.name)


def _write_chat_format(base_model: str, folder: Path) -> None:
    """Writes the template, tokenizer settings and stop tokens under which the run sampled and trained."""
    tokenizer = load_tokenizer(base_model)
    planner = TurnPlanner(tokenizer, end_tokens(base_model), Settings())
    template = served_template(tokenizer)

    config_file = folder / "tokenizer_config.json"
    config = read_json(config_file) if config_file.exists() else {}
    # A model's own tokenizer class may rebuild the pre-tokenizer. This one takes tokenizer.json as it is.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config |= {name: token for name, token in tokenizer.special_tokens_map.items() if name not in config}
    config.pop("chat_template", None)
    if template:
        # transformers reads the file, and some converters read only the config.
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
        config["chat_template"] = template
    write_json(config_file, config)

    # The base's sampling defaults, such as top_k or a repetition penalty, are left out: training used none.
    base = read_config(base_model)
    generation = {
        "suppress_tokens": sorted(banned_ids(tokenizer, base.vocab, base.family.suppressed_tokens)) or None,
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": list(planner.stop_ids),
    }
    stated = {name: value for name, value in generation.items() if value is not None}
    write_json(folder / "generation_config.json", stated)


def _declare_dtype(path: Path, dtype: torch.dtype) -> None:
    """Sets the dtype in config.json, from which loaders choose the dtype to run in."""
    config = read_json(path)
    for part in (config, config.get("text_config") or {}):
        part.pop("torch_dtype", None)
        part["dtype"] = str(dtype).removeprefix("torch.")
    write_json(path, config)
