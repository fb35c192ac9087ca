"""The manual's pages, as their code blocks, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/*.md")
    for path in ROOT.glob(pattern)
)
SHELLS, DATA = ("bash", "sh", "console"), ("text", "json", "mermaid")
NEEDS = ("gpu", "time", "service", "clients")


@dataclass(frozen=True)
class Block:
    place: str  # page:line
    language: str
    code: str
    needs: str | None  # from a comment on the line above, which excuses it from being run

    @property
    def runs(self):
        return self.language not in DATA and self.needs is None


def _tokens(text):
    return MarkdownIt().enable("table").parse(text)


def blocks(page):
    text = (ROOT / page).read_text()
    lines = ["", *text.splitlines()]
    for token in _tokens(text):
        if token.type in ("fence", "code_block"):
            mark = re.fullmatch(r"\s*<!-- needs: (.*?) -->", lines[token.map[0]])
            yield Block(f"{page}:{token.map[0] + 1}", token.info.strip(), token.content, mark and mark[1])


def links(page):
    for token in _tokens((ROOT / page).read_text()):
        for part in [token, *(token.children or ())]:
            if part.type in ("link_open", "image"):
                yield part.attrs.get("href") or part.attrs["src"]
            elif part.type.startswith("html"):
                yield from re.findall(r'(?:href|src)="([^"]*)"', part.content)


def anchors(path):
    """As GitHub makes them from headings."""
    tokens, seen = _tokens(path.read_text()), Counter()
    for opening, inline in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(part.content for part in inline.children)
            name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1
