"""Text to tokens and back, where only a template can write a control token."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

from tokenizers import Tokenizer

from hipfire_adapters.common.digests import digest, digest_ids
from hipfire_adapters.common.memo import Memo
from hipfire_adapters.common.records import IncludedStop
from hipfire_adapters.errors import TurnError, too_long

# No valid text holds a lone surrogate, so these can carry marks through a template or a parser.
SURROGATE = re.compile("[\ud800-\udfff]")
_GUARD = "\ud800"

_NO_TOKEN = 2**31 - 1  # No vocabulary has this id, so it has no bytes.
_WINDOW = 16_384  # `require_room` tokenises this many characters at a time.
_TOKEN_BYTES = 36  # The memory of one cached token: an int, and a pointer to it.
_LONG_TEXT = 1024  # A run of this many characters, such as a system prompt, is cached by itself.


@dataclass(frozen=True, slots=True)
class Piece:
    """A run of prompt tokens, with their digest."""

    ids: tuple[int, ...]
    digest: str

    @staticmethod
    def of(ids: tuple[int, ...]) -> "Piece":
        """The piece that has these tokens."""
        return Piece(ids, digest_ids(ids))


def join_pieces(pieces: Iterable[Piece]) -> tuple[int, ...]:
    """The tokens of several pieces."""
    joined: list[int] = []
    for piece in pieces:
        joined += piece.ids
    return tuple(joined)


class Codec:
    """Encodes and decodes with one tokenizer.

    A client's text goes through `guard` before a template sees it. That puts a mark inside each control
    token which the text spells, and `encode` then writes the token's characters in place of its id.
    """

    def __init__(self, tokenizer: Any) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise TypeError(f"{type(tokenizer).__name__} is not backed by the tokenizers library")
        self._tokenizer = tokenizer
        # The same model without the added tokens: whatever this encodes stays text.
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer

        added = backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in sorted(added.items())}
        self.special = frozenset(id for id, token in added.items() if token.special)
        self._added = _any_of(self.added)
        self._control = _any_of(t.content for t in added.values() if t.special or t.content[0] in "<[")
        byte_level = "ByteLevel" in str(backend.decoder)
        # Whether the text between two added tokens is encoded the same way wherever it stands.
        reads_neighbours = any(token.lstrip or token.rstrip or token.single_word for token in added.values())
        self.piecewise = byte_level and not reads_neighbours
        self._reads_neighbours = reads_neighbours
        self._bytes = _TokenBytes(backend, byte_level)
        self._bytes.update({id: text.encode() for text, id in self.added.items()})
        self._pieces: Memo[Piece] = Memo(lambda piece: _TOKEN_BYTES * len(piece.ids))
        self._segments: Memo[list[int]] = Memo(lambda ids: _TOKEN_BYTES * len(ids))

    def allow_sentencepiece(self) -> None:
        """Treat a SentencePiece vocabulary as `piecewise` too, unless it puts a space before a text."""
        self.piecewise = not self._reads_neighbours and self.decode(self._spell("a b")) == "a b"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary, and of the rules that cut text into tokens."""
        return digest(self._plain.to_str(), self.added)

    def guard(self, value: Any) -> Any:
        """Mark the control tokens in a client's JSON value, so that `encode` spells them out as text."""
        if isinstance(value, str):
            require_text(value)
            return self._control.sub(lambda match: match[0][0] + _GUARD + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self.guard_name(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return value

    def guard_name(self, name: str) -> str:
        """`guard` for a key or a name, which a template may complete to a token with `<` and `>`."""
        # A plain word is left as it is, because templates look keys up by name.
        before = "<" if name.startswith("|") else ""
        return self.guard(f"{before}{name}>")[len(before) : -1]

    def encode(self, text: str) -> tuple[int, ...]:
        """The ids of a template's output. Guarded control tokens are spelled out."""
        if not self.piecewise and _GUARD not in text:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))
        ids: list[int] = []
        for position, part in enumerate(self._added.split(text)):
            if position % 2:
                ids.append(self.added[part])
            elif len(part) >= _LONG_TEXT:
                ids += self._segments.get(part, lambda part=part: self._spell(part))
            elif part:
                ids += self._spell(part)
        return tuple(ids)

    def encode_document(self, text: str) -> tuple[int, ...]:
        """The ids of a text that no template wrote, with whatever the tokenizer adds, such as a BOS."""
        return tuple(self._tokenizer.encode(text))

    def piece(self, text: str) -> Piece:
        """Encode a text through a cache."""
        return self._pieces.get(text, lambda: Piece.of(self.encode(text)))

    def require_room(self, text: str, context: int, param: str = "messages") -> None:
        """Refuse text that is far too long, without tokenising much more of it than would fit."""
        if len(text) > 8 * context:
            counts = (len(self.encode(text[at : at + _WINDOW])) for at in range(0, len(text), _WINDOW))
            if any(total > 2 * context for total in accumulate(counts)):  # Each cut may add a token or two.
                raise too_long(None, context, param)

    def _spell(self, text: str) -> list[int]:
        # Unlike `encode`, this finds no offsets, and lets the engine's thread run meanwhile.
        return self._plain.encode_batch_fast([unguard(text)], add_special_tokens=False)[0].ids

    def join(self, ids: Iterable[int]) -> bytes:
        """The bytes of some tokens."""
        return b"".join(map(self._bytes.__getitem__, ids))

    def bytes(self, id: int) -> bytes:
        """A token's bytes. They are empty for an id that has a logit but no token."""
        return self._bytes[id]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some tokens, with U+FFFD in place of bytes that are not UTF-8."""
        return self.join(ids).decode(errors="replace")


class _TokenBytes(dict[int, bytes]):
    """Each token's bytes, which are worked out at its first lookup."""

    def __init__(self, backend: Tokenizer, byte_level: bool) -> None:
        self._backend = backend
        self._byte_level = byte_level

    def __missing__(self, id: int) -> bytes:
        self[id] = _token_bytes(self._backend.id_to_token(id) or "", self._byte_level)
        return self[id]


class StopStrings:
    """Passes text on until a stop string appears. Holds back whatever may begin one."""

    def __init__(self, stop: Sequence[str], spellings: Mapping[int, str] | None = None) -> None:
        """`spellings` has the text of each mark by its code point, because a stop string may spell a tag."""
        self._stop = stop
        self._spellings = spellings or {}
        self.held = ""
        self.stopped = False

    def feed(self, text: str) -> str:
        """Take more text, and give the part that is now known to belong to the reply."""
        if not self._stop:
            return text
        if self.stopped:
            return ""
        text = self.held + text
        spelled = text.translate(self._spellings)
        found = [
            spelled.find(stop) + (len(stop) if isinstance(stop, IncludedStop) else 0)
            for stop in self._stop
            if stop in spelled
        ]
        self.stopped = bool(found)
        free = min(found) if found else len(spelled) - overlap(spelled, self._stop)
        cut = free
        if len(spelled) > len(text):  # Find the cut in the marked text, where a mark cannot be split.
            cut = bisect_right(
                range(1, len(text) + 1), free, key=lambda n: len(text[:n].translate(self._spellings))
            )
        self.held = "" if found else text[cut:]
        return text[:cut]


class Detokenizer:
    """Decodes tokens as they come. Holds back half a character, and whatever may begin a stop string."""

    def __init__(
        self, codec: Codec, stop: Sequence[str] = (), marks: Mapping[int, str] | None = None
    ) -> None:
        """A token in `marks` comes out as its mark, which tells it from the same text spelled out."""
        self._codec = codec
        self._marks = marks or {}
        self._stops = StopStrings(stop, {ord(mark): codec.decode([id]) for id, mark in self._marks.items()})
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared."""
        return self._stops.stopped

    @property
    def holding(self) -> bool:
        """Whether any bytes or text are being held back."""
        return bool(self._stops.held or self._utf8.getstate()[0])

    def feed(self, *ids: int) -> str:
        """Take tokens, and give the text that they complete."""
        text = ""
        for marked, run in groupby(ids, self._marks.__contains__):
            if marked:
                text += self._utf8.decode(b"", final=True) + "".join(self._marks[id] for id in run)
            else:
                text += self._utf8.decode(self._codec.join(run))
        return self._stops.feed(text)

    def finish(self) -> str:
        """Give whatever was held back, at the end of the sample."""
        return "" if self.stopped else self._stops.held + self._utf8.decode(b"", final=True)


def silenced(ids: tuple[int, ...], silent: frozenset[int]) -> tuple[int, ...]:
    """As many tokens, of which those in `silent` now decode to nothing."""
    return tuple(_NO_TOKEN if id in silent else id for id in ids) if silent else ids


def overlap(text: str, tags: Iterable[str]) -> int:
    """The length of the longest end of `text` that begins one of `tags`."""
    longest = 0
    for tag in tags:
        at = text.find(tag[0], max(0, len(text) - len(tag) + 1))
        while at >= 0 and not tag.startswith(text[at:]):
            at = text.find(tag[0], at + 1)
        if at >= 0:
            longest = max(longest, len(text) - at)
    return longest


def unguard(text: str) -> str:
    """The text without the marks that `Codec.guard` put in."""
    return text.replace(_GUARD, "")


def require_text(text: str) -> None:
    """Raise TurnError if the text has a lone surrogate, which could pass for a mark."""
    if not text.isascii() and SURROGATE.search(text):
        raise TurnError("The request holds a lone surrogate, which is not text.")


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of the tokens, and matches nothing if there are none."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and the others from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_alphabet()


def _token_bytes(token: str, byte_level: bool) -> bytes:
    """The bytes of a token of a byte-level or a SentencePiece vocabulary."""
    if byte_level:
        return bytes(_ALPHABET[char] for char in token) if set(token) <= _ALPHABET.keys() else token.encode()
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()
