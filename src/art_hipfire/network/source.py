"""Where a model's files are. Imports no torch."""

import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class ModelError(ValueError):
    """A model or adapter cannot be found, read or run."""


def resolve(model: str, *, weights: bool = True) -> Path:
    """The local folder of a Hub name or a path. Downloads what is missing."""
    folder = Path(model).expanduser()
    if not folder.exists():
        folder = _download(str(model), weights)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{model} is not a model folder: it has no config.json")
    return folder


@cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    try:
        patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the Hub client raises its own, httpx's and the built-in kinds
        raise ModelError(f"{name} is not a local folder, and the Hub did not give it: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return value


def load_tokenizer(model: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    folder = resolve(model, weights=False)
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(f"{model} has no tokenizer.json")
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    return tokenizer


def end_tokens(model: str) -> tuple[int, ...]:
    """The ids that the model's config and generation config say end a turn."""
    folder = resolve(model, weights=False)
    configs = [
        read_json(path)
        for name in ("generation_config", "config")
        if (path := folder / f"{name}.json").exists()
    ]
    ids: list[int] = []
    for config in (*configs, configs[-1].get("text_config") or {}):
        value = config.get("eos_token_id")
        ids += [value] if isinstance(value, int) else value or []
    return tuple(dict.fromkeys(ids))
