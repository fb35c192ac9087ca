"""Finding and reading a model's files: in a folder, on the Hub or in a model file. Imports no torch."""

import json
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from art_hipfire.models.formats.model_file import ModelFileContents, read_contents

MTP_PREFIX = "mtp."
# What the decoder itself does not read.
NON_TEXT_PREFIXES = (
    *("model.visual.", "visual.", MTP_PREFIX),
    *("model.vision_tower.", "model.vision_embedder.", "model.embed_vision."),
    *("model.audio_tower.", "model.embed_audio."),
)
SHARD_INDEX_FILE = "model.safetensors.index.json"
_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = "model*.safetensors"
_DOWNLOAD_THREADS = 8


class ModelError(ValueError):
    """A model or adapter cannot be found, read or run."""


def model_file(model: str) -> Path | None:
    """The path of hipfire's model file, if `model` names a file."""
    path = Path(model).expanduser()
    return path if os.path.isfile(path) or (path.suffix == ".mq4" and not os.path.isdir(path)) else None


def is_decoder_tensor(name: str) -> bool:
    """Whether the named tensor belongs to the text model, and not to a vision tower or an MTP head."""
    return not name.startswith(NON_TEXT_PREFIXES)


def is_mtp_tensor(name: str) -> bool:
    """Whether the named tensor belongs to an MTP head."""
    return name.startswith(MTP_PREFIX)


def read_model_file(path: Path, wanted: Callable[[str], bool] = is_decoder_tensor) -> ModelFileContents:
    """The header, metadata and `wanted` tensors' index of a model file. Raises ModelError if damaged."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for a writer.
            raise ValueError("it is not an ordinary file")
        return read_contents(path, wanted)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path} as a hipfire model file: {error}") from error


@contextmanager
def text_files(model: str) -> Generator[Path]:
    """A folder with the model's configs and tokenizer. For a model file, the folder is temporary."""
    path = model_file(model)
    if path is None:
        yield resolve(model, weights=False)
        return
    metadata = read_model_file(path).metadata
    with TemporaryDirectory() as folder:
        for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
            if value := metadata.get(name):
                if not isinstance(value, (dict, str) if name == "tokenizer" else dict):
                    raise ModelError(f"the {name} in {model} is not a JSON object")
                text = value if isinstance(value, str) else json.dumps(value)
                Path(folder, f"{name}.json").write_text(text, encoding="utf-8", errors="replace")
        yield Path(folder)


def split_revision(model: str) -> tuple[str, str | None]:
    """A Hub name and the branch, tag or commit after its `@`, if any. A path is left whole."""
    name, _, revision = str(model).partition("@")
    if not revision or Path(model).expanduser().exists():
        return str(model), None
    return name, revision


def resolve(model: str, *, weights: bool = True) -> Path:
    """The local folder of a path, a Hub name or `name@revision`. Downloads what is missing."""
    folder = Path(model).expanduser()
    if not folder.exists():
        folder = _download(str(model), weights)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{model} is not a model folder: it has no config.json")
    return folder


@cache
def _download(model: str, weights: bool) -> Path:
    """Fetches one commit of a Hub repository, file by file, and returns its folder in the Hub's cache.

    `snapshot_download` is not used: it needs the Hub's tree listing, which some mirrors do not serve.
    """
    from huggingface_hub import hf_hub_download, model_info

    name, revision = split_revision(model)
    patterns = [*_TEXT_FILES, _WEIGHT_FILES] if weights else _TEXT_FILES
    try:
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        commit = folder.name
        try:
            listed = [file.rfilename for file in model_info(name, revision=commit).siblings or []]
        except Exception:
            # Without a network, the files that an earlier download left in the cache will do.
            if any(folder.glob(_WEIGHT_FILES if weights else "tokenizer*")):
                return folder
            raise
        wanted = [file for file in listed if any(fnmatchcase(file, pattern) for pattern in patterns)]
        with ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
            list(pool.map(partial(hf_hub_download, name, revision=commit), wanted))
    except Exception as error:  # The Hub client raises its own types, httpx's and the built-in ones.
        raise ModelError(f"{model} is not a local folder, and the Hub did not give it: {error}") from error
    return folder


def shard_names(folder: Path) -> list[str]:
    """The safetensors files that hold a model's weights. If there is an index, it lists them."""
    index = folder / SHARD_INDEX_FILE
    if not index.exists():
        return ["model.safetensors"]
    weight_map = read_json(index).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ModelError(f"the weight_map in {index} does not map tensors to file names")
    return sorted(set(weight_map.values()))


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Raises ModelError if the file holds anything else."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return value


def end_tokens(model: str) -> tuple[int, ...]:
    """The ids that the model's config and generation config say end a turn."""
    with text_files(model) as folder:
        paths = [folder / "generation_config.json", folder / "config.json"]
        configs = [read_json(path) for path in paths if path.exists()]
    text_config = configs[-1].get("text_config")
    if text_config and isinstance(text_config, dict):
        configs.append(text_config)
    vocab = configs[-1].get("vocab_size")
    ids: list[int] = []
    for config in configs:
        value = config.get("eos_token_id")
        if value is None:
            continue
        listed = value if isinstance(value, list) else [value]
        if not all(type(each) is int and each >= 0 for each in listed):
            raise ModelError(
                f"{model} has the eos_token_id {value!r}, which is neither an id nor a list of ids"
            )
        if isinstance(vocab, int) and any(each >= vocab for each in listed):
            raise ModelError(f"{model} has the eos_token_id {value!r}, but only {vocab} tokens")
        ids += listed
    return tuple(dict.fromkeys(ids))
