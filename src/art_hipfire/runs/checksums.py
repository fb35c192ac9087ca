"""Checksums of a checkpoint's files. They are kept in its `state.json`, from format version 2 on."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open

from art_hipfire.runs.files import DamageError, load_json, reading

STATE_FILE = "state.json"
_OPTIMIZER_FILE = "optimizer.safetensors"
_ADAPTER_CONFIG_FILE = "adapter_config.json"
_LOCAL_FILES = (_ADAPTER_CONFIG_FILE, "adapter_model.safetensors", _OPTIMIZER_FILE)
TINKER_FILE = "tinker.json"
# After each block, hashing waits for the interpreter, which another thread may hold for 5 ms.
_BLOCK_BYTES = 32 << 20

Checksums = dict[str, str]  # from a file's name to its SHA-256


def checksums_of(folder: Path) -> Checksums:
    """Compute the checksum of each file of a checkpoint, except its `state.json`."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != STATE_FILE)
    with ThreadPoolExecutor() as threads:
        return dict(zip((file.name for file in files), threads.map(_checksum, files), strict=True))


def checkpoint_files(folder: Path, recorded: Checksums | None) -> list[Path]:
    """List the files that hold a checkpoint's weights. `recorded` is None in format version 1."""
    if recorded is not None:
        return [folder / name for name in recorded]
    if (folder / TINKER_FILE).exists():
        return [folder / TINKER_FILE]
    return [folder / name for name in _LOCAL_FILES]


def verify(folder: Path, recorded: Checksums | None, *, optimizer: bool) -> None:
    """Raise `DamageError` for the first bad file. Without checksums, only the structure is checked."""
    for file in checkpoint_files(folder, recorded):
        if file.name == _OPTIMIZER_FILE and not optimizer:
            continue
        if recorded is None:
            _check_structure(file)
        elif _checksum(file) != recorded[file.name]:
            raise DamageError(f"{file} is damaged: its checksum is not the one that was saved with it")


def verify_adapter(folder: Path) -> None:
    """Verify an adapter that a user named by its folder, if the folder is a checkpoint with checksums."""
    if not (folder / STATE_FILE).is_file():
        return
    state = load_json(folder / STATE_FILE)
    if "format_version" in state and "checksums" in state:
        verify(folder, state["checksums"], optimizer=False)


def _checksum(file: Path) -> str:
    """Hash a file. JSON is hashed by its values, so that an editor may change spacing or line ends."""
    if file.suffix != ".json":
        with reading(file), file.open("rb") as stream:
            digest = hashlib.sha256()
            block = memoryview(bytearray(min(file.stat().st_size, _BLOCK_BYTES)))
            while size := stream.readinto(block):
                digest.update(block[:size])
            return digest.hexdigest()
    record = load_json(file)
    if file.name == _ADAPTER_CONFIG_FILE:
        # People point this at their own copy of the base model, and it changes no weight.
        record.pop("base_model_name_or_path", None)
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _check_structure(file: Path) -> None:
    if file.suffix == ".json":
        load_json(file)
        return
    try:
        with reading(file), safe_open(file, "numpy"):
            pass
    except SafetensorError as error:
        raise DamageError(f"{file} is damaged: {error}") from error
