"""hipfire's model file: a header, JSON, an index, and the tensors' bytes in its order. Imports no torch."""

import io
import json
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

# The magic, the version, the architecture id, the tensor count, and the offsets of the metadata and the data.
_HEADER = struct.Struct("<4sIIIQQ")
_MAGIC = b"HFQM"
_VERSION = 1
_ALIGNMENT = 4096
_MAX_METADATA_BYTES = 1 << 28
_MAX_AXES = 8
_CHECKSUMS_KEY = "tensor_crc32"  # `art-hipfire quantize` adds this to the metadata, and hipfire does not.


class TensorType(IntEnum):
    """hipfire's codes for the tensor formats that can be read here."""

    F16 = 1
    F32 = 2
    Q8 = 3
    MQ4_F32 = 13  # A block has one scale and one minimum, in float32.
    MQ6_F32 = 15  # Like MQ4_F32, with 6 bits a value.
    BF16 = 16
    MQ3_CODEBOOK = 20  # Rotated like MQ4. A block has 8 values in float16, and 3-bit indices into them.
    MQ4 = 44  # Each half of a block has its own scale and minimum, in float16.
    MQ6 = 47  # Like MQ4, with 6 bits a value.

    @property
    def block(self) -> tuple[int, int]:
        """The number of values in a block, and the number of bytes that hold them."""
        return _BLOCKS[self]

    def size(self, shape: tuple[int, ...]) -> int:
        """The number of bytes of a tensor, whose last block is padded."""
        block_values, block_bytes = self.block
        return (math.prod(shape) + block_values - 1) // block_values * block_bytes


_BLOCKS = {
    TensorType.F16: (1, 2),
    TensorType.BF16: (1, 2),
    TensorType.F32: (1, 4),
    TensorType.Q8: (32, 34),
    TensorType.MQ4_F32: (256, 136),
    TensorType.MQ4: (256, 136),
    TensorType.MQ6_F32: (256, 200),
    TensorType.MQ6: (256, 200),
    TensorType.MQ3_CODEBOOK: (256, 112),
}


@dataclass(frozen=True)
class TensorEntry:
    """One tensor in the file's index."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    offset: int = 0
    checksum: int | None = None  # The CRC-32 of the tensor's bytes, if the file records one.

    def encode(self) -> bytes:
        """The entry's bytes in the index."""
        name = self.name.encode()
        axes = len(self.shape)
        block_values = self.type.block[0]
        group = block_values if block_values > 1 else 0
        size = self.type.size(self.shape)
        return struct.pack(
            f"<H{len(name)}sBB{axes}IIQ", len(name), name, self.type, axes, *self.shape, group, size
        )


@dataclass(frozen=True)
class ModelFileContents:
    """Everything in a model file except the tensors' bytes."""

    architecture: int
    metadata: dict[str, Any]  # Has "config", "tokenizer" (as a string) and "tokenizer_config".
    entries: Sequence[TensorEntry]

    def encode(self) -> bytes:
        """Everything before the first tensor. Its length depends on no entry's type or checksum value."""
        checksums = {e.name: f"{e.checksum:08x}" for e in self.entries if e.checksum is not None}
        metadata = json.dumps(self.metadata | {_CHECKSUMS_KEY: checksums}).encode()
        index = struct.pack("<I", len(self.entries)) + b"".join(entry.encode() for entry in self.entries)
        end = _HEADER.size + len(metadata) + len(index)
        data_offset = end + -end % _ALIGNMENT
        header = _HEADER.pack(
            _MAGIC, _VERSION, self.architecture, len(self.entries), _HEADER.size, data_offset
        )
        return (header + metadata + index).ljust(data_offset, b"\0")


def read_contents(path: Path, wanted: Callable[[str], bool]) -> ModelFileContents:
    """Reads and checks the header, the metadata and the index. Raises ValueError or OSError.

    Tensors whose names are not `wanted` are left out, and may be of any type.
    """
    length = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if not header.startswith(_MAGIC):
            raise ValueError("it does not start with HFQM")
        _require_length(length, _HEADER.size)
        _, version, architecture, count, start, data = _HEADER.unpack(header)
        if version != _VERSION:
            raise ValueError(f"its version is {version}, and only {_VERSION} is known")
        if not _HEADER.size <= start < data <= start + _MAX_METADATA_BYTES or data % _ALIGNMENT:
            raise ValueError(f"its metadata offset {start} and data offset {data} are inconsistent")
        _require_length(length, data)
        file.seek(start)
        metadata, index = _split_metadata(file.read(data - start))
    try:
        entries, end = _read_index(index, count, data, wanted)
    except (struct.error, UnicodeDecodeError):
        raise ValueError("its index is damaged") from None
    _require_length(length, end)
    if length > end:
        raise ValueError(f"it has {length - end:,} bytes after its last tensor")
    checksums = metadata.pop(_CHECKSUMS_KEY, {})
    return ModelFileContents(architecture, metadata, _with_checksums(entries, checksums))


def _with_checksums(entries: list[TensorEntry], checksums: Any) -> list[TensorEntry]:
    try:
        values = {name: int(text, 16) for name, text in checksums.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"the {_CHECKSUMS_KEY} in its metadata is damaged") from None
    return [replace(entry, checksum=values.get(entry.name)) for entry in entries]


def _require_length(length: int, needed: int) -> None:
    if length < needed:
        raise ValueError(f"it is truncated: it has {length:,} bytes and needs at least {needed:,}")


def _split_metadata(raw: bytes) -> tuple[dict[str, Any], bytes]:
    """The JSON metadata, and the bytes that follow it."""
    try:
        # The JSON has no length field. In Latin-1, the character at which it ends is also the byte.
        _, end = json.JSONDecoder().raw_decode(raw.decode("latin-1"))
        metadata = json.loads(raw[:end])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its metadata is not JSON: {error}") from None
    if not isinstance(metadata, dict) or not isinstance(metadata.get("config"), dict):
        raise ValueError("its metadata has no config")
    return metadata, raw[end:]


def _read_index(
    raw: bytes, count: int, offset: int, wanted: Callable[[str], bool]
) -> tuple[list[TensorEntry], int]:
    """The entries, and the offset at which their data ends."""
    stream = io.BytesIO(raw)
    entries = {}

    def read(fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", stream.read(struct.calcsize(f"<{fields}")))

    (listed,) = read("I")
    if listed != count:
        raise ValueError(f"its header counts {count} tensors, and its index {listed}")
    for _ in range(count):
        (name_length,) = read("H")
        name = read(f"{name_length}s")[0].decode()
        code, axes = read("BB")
        shape = read(f"{axes}I")
        group, size = read("IQ")
        if name in entries:
            raise ValueError(f"it lists {name!r} twice")
        if wanted(name):
            entries[name] = TensorEntry(name, _checked_type(name, code, shape, group, size), shape, offset)
        offset += size
    return list(entries.values()), offset


def _checked_type(name: str, code: int, shape: tuple[int, ...], group: int, size: int) -> TensorType:
    if code not in list(TensorType):
        known = ", ".join(str(each.value) for each in TensorType)
        raise ValueError(f"{name!r} has the unknown type {code}; the known ones are {known}")
    if len(shape) > _MAX_AXES:
        raise ValueError(f"{name!r} has {len(shape)} axes, and a tensor may have {_MAX_AXES}")
    kind = TensorType(code)
    values = kind.block[0]
    # MQ4 and MQ6 have a scale for each half of a block, so their group size may be stated either way.
    group_sizes = (values, values // 2) if kind in (TensorType.MQ4, TensorType.MQ6) else (values,)
    if values > 1 and group not in group_sizes:
        raise ValueError(f"{name!r} has a group size of {group}, and type {code} has {values}")
    if size != kind.size(shape) or not size:
        raise ValueError(
            f"{name!r} has {size:,} bytes, which does not fit type {code} and shape {list(shape)}"
        )
    return kind
