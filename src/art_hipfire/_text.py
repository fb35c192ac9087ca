"""Text at the edges: files as editors really save them, and output that a terminal will not obey."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

_UNDECODED = re.compile("[\udc80-\udcff]")
# Controls, line separators, the marks that reorder text, and surrogates, which cannot be encoded.
_OBEYED = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line in which whatever would move the cursor, recolour or reorder is spelled as an escape."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines of a UTF-8 or UTF-16 file, counted from 1, without byte order marks or line ends."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    number = 0
    with path.open(encoding="utf-16" if wide else "utf-8", errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, start=1):
                if _UNDECODED.search(line):
                    raise ValueError(f"{path}:{number}: the text is not UTF-8; save the file as UTF-8")
                # Files that were joined end to end have a mark at each seam.
                yield number, line.removeprefix("\ufeff").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}:{number + 1}: the UTF-16 text is damaged here or below") from error
