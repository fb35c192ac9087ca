"""A second reader and writer of hipfire's model file, from its layout alone. Imports nothing of ours."""

import io
import json
import struct
import zlib
from dataclasses import dataclass

import numpy as np

PLAIN = {1: "<f2", 2: "<f4"}
# type: (bits in a code, whether each half of a group has its own float16 scale and minimum)
ROTATED = {13: (4, False), 44: (4, True), 15: (6, False), 47: (6, True)}
CODEBOOK = 20  # rotated too: 8 float16 values, and a 3-bit index into them for each weight


def signs(seed):
    state, out = np.uint32(seed), []
    for _ in range(256):
        state = np.uint32((int(state) * 1103515245 + 12345) & 0x7FFFFFFF)
        out.append(1 if state & 0x10000 else -1)
    return np.array(out)


def _butterflies(groups):
    x = groups.astype(np.float64)
    for stride in 2 ** np.arange(8):
        pairs = x.reshape(-1, 2, stride)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return x.reshape(-1, 256) / 16


def _rotate(flat):
    return (_butterflies(flat.reshape(-1, 256) * signs(42)) * signs(1042)).astype(np.float32)


def _unrotate(rotated):
    return _butterflies(rotated.reshape(-1, 256) * signs(1042)) * signs(42)


def _pack_bits(q, bits):
    return np.packbits(np.unpackbits(q[..., None], 2, bits, "little").reshape(len(q), -1), 1, "little")


def _unpack_bits(body, bits):
    stream = np.unpackbits(body, 1, bitorder="little").reshape(-1, bits)
    return np.packbits(stream, 1, "little").reshape(len(body), -1)


@dataclass
class Stored:
    type: int
    shape: tuple
    data: bytes

    @property
    def group(self):
        return 256 if self.type in (*ROTATED, CODEBOOK) else 32 if self.type == 3 else 0


def encode(array, kind):
    flat = np.asarray(array, np.float32).ravel()
    if kind in PLAIN:
        return Stored(kind, array.shape, flat.astype(PLAIN[kind]).tobytes())
    if kind == 3:
        groups = flat.reshape(-1, 32)
        header = (np.abs(groups).max(1, keepdims=True) / np.float32(127)).astype("<f2")
        body = np.rint(groups / header).clip(-127, 127).astype(np.int8)
    elif kind == CODEBOOK:
        rotated = _rotate(flat)
        header = np.sort(rotated)[:, 16::32].astype("<f2")
        body = _pack_bits(np.abs(rotated[..., None] - header[:, None]).argmin(2).astype(np.uint8), 3)
    else:
        rotated = _rotate(flat)
        bits, halves = ROTATED[kind]
        top = 2**bits - 1
        spans, number = (rotated.reshape(-1, 2, 128), "<f2") if halves else (rotated[:, None], "<f4")
        low = spans.min(2, keepdims=True)
        scale, low = (
            ((spans.max(2, keepdims=True) - low) / np.float32(top)).astype(number),
            low.astype(number),
        )
        q = np.rint((spans - low) / scale).clip(0, top).astype(np.uint8).reshape(-1, 256)
        header = np.concatenate([scale, low], 2).reshape(len(q), -1)
        body = _pack_bits(q, bits)
    return Stored(kind, array.shape, np.hstack([header.view(np.uint8), body.view(np.uint8)]).tobytes())


def decode(stored):
    """The ordinary float32 tensor."""
    if stored.type in PLAIN:
        flat = np.frombuffer(stored.data, PLAIN[stored.type])
    elif stored.type == 16:
        flat = (np.frombuffer(stored.data, "<u2").astype("<u4") << 16).view("<f4")
    elif stored.type == 3:
        blocks = np.frombuffer(stored.data, [("scale", "<f2", (1,)), ("q", "i1", (32,))])
        flat = blocks["q"] * blocks["scale"].astype(np.float64)
    elif stored.type == CODEBOOK:
        blocks = np.frombuffer(stored.data, [("values", "<f2", (8,)), ("q", "u1", (96,))])
        flat = _unrotate(np.take_along_axis(blocks["values"], _unpack_bits(blocks["q"], 3), 1))
    else:
        bits, halves = ROTATED[stored.type]
        header = ("<f2", (2, 2)) if halves else ("<f4", (1, 2))
        blocks = np.frombuffer(stored.data, [("header", *header), ("q", "u1", (32 * bits,))])
        q, header = _unpack_bits(blocks["q"], bits), blocks["header"].astype(np.float64)
        rotated = q.reshape(*header.shape[:2], -1) * header[..., :1] + header[..., 1:]
        flat = _unrotate(rotated)
    return flat.astype(np.float32).reshape(stored.shape)


def read(path):
    """(architecture, metadata, tensors by name)."""
    raw = path.read_bytes()
    magic, version, architecture, count, start, data = struct.unpack("<4s3I2Q", raw[:32])
    assert (magic, version, data % 4096) == (b"HFQM", 1, 0)
    text = raw[start:data].decode(errors="surrogateescape")
    metadata, end = json.JSONDecoder().raw_decode(text)
    index, tensors = io.BytesIO(text[end:].encode(errors="surrogateescape")), {}

    def number(size):
        return int.from_bytes(index.read(size), "little")

    assert number(4) == count
    for _ in range(count):
        name, kind = index.read(number(2)).decode(), number(1)
        shape, group, size = tuple(number(4) for _ in range(number(1))), number(4), number(8)
        tensors[name] = Stored(kind, shape, raw[data : (data := data + size)])
        assert group == tensors[name].group
    assert data == len(raw)
    # A caller that changes a tensor writes a file without checksums, as hipfire does.
    for name, checksum in metadata.pop("tensor_crc32", {}).items():
        assert int(checksum, 16) == zlib.crc32(tensors[name].data)
    return architecture, metadata, tensors


def write(path, architecture, metadata, tensors):
    front = json.dumps(metadata, ensure_ascii=False).encode() + struct.pack("<I", len(tensors))
    for name, x in tensors.items():
        front += struct.pack("<H", len(name)) + name.encode() + bytes([x.type, len(x.shape)])
        front += np.array([*x.shape, x.group], "<u4").tobytes() + struct.pack("<Q", len(x.data))
    data = (32 + len(front)) // 4096 * 4096 + 4096
    header = b"HFQM" + struct.pack("<3I2Q", 1, architecture, len(tensors), 32, data)
    path.write_bytes((header + front).ljust(data, b"\0") + b"".join(x.data for x in tensors.values()))
    return path


def weights(tensors):
    """What an unquantised checkpoint would hold to compute the same, with its experts fused."""
    found, experts = {}, {}
    for name, stored in tensors.items():
        if not name.endswith(".awq_scale.weight"):
            awq = tensors.get(name.removesuffix(".weight") + ".awq_scale.weight")
            value = decode(stored) / decode(awq) if awq else decode(stored)
            if ".experts." in name:
                stem, number, kind, _ = name.rsplit(".", 3)
                experts.setdefault(f"{stem}.{kind}", {})[int(number)] = value
            else:
                found[name] = value
    return found | {name: np.stack([each[i] for i in range(len(each))]) for name, each in experts.items()}
