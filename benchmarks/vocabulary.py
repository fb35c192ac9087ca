"""A tokenizer of Qwen3.5's size, with its template and its added tokens, that is made up in seconds.

A grammar's mask costs more or less with the number, lengths and scripts of the tokens, so these imitate a
multilingual vocabulary. There are no merges: a word is one token if it is listed, and else a token a byte.
"""

import importlib.util
import json
import random
import string
from collections.abc import Iterator
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from art_hipfire.cli.gate.script import TOOLS

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|reserved_{i}|>" for i in range(24)))
_TAGS = tuple(f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/"))
_AFTER_ORDINARY = 276  # the added tokens, and then logits that have no token
_SYLLABLES = [
    onset + vowel + coda
    for onset in ("", *"bcdfghjklmnprstvwz", "ch", "pr", "sh", "st", "th", "tr")
    for vowel in ("a", "e", "i", "o", "u", "ea", "ou")
    for coda in ("", "", "", *"lmnrst")
]
# Cyrillic, Arabic, Thai, Hangul and Han: the code points, the longest token and the share of the vocabulary.
_SCRIPTS = (
    (range(0x430, 0x450), 8, 0.08),
    (range(0x627, 0x63B), 6, 0.04),
    (range(0xE01, 0xE2F), 6, 0.03),
    (range(0xAC00, 0xB000), 3, 0.03),
    (range(0x4E00, 0x6000), 4, 0.22),
)


def end_ids(logits: int) -> list[int]:
    """The ids of <|endoftext|> and <|im_end|> in a model with that many logits."""
    return [logits - _AFTER_ORDINARY, logits - _AFTER_ORDINARY + 2]


def write_tokenizer(folder: Path, logits: int) -> list[str]:
    """Writes the tokenizer's files. Returns words that are one token each, with or without a space before."""
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "the chat template comes from the trl package"
    template = (Path(trl.origin).parent / "chat_templates/qwen3_5_think.jinja").read_text()
    rng = random.Random(0)
    words = list(dict.fromkeys(_word(rng) for _ in range(logits // 16)))

    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), spell])
    calls = [f"<function={tool['function']['name']}>\n" for tool in TOOLS]
    known = [template.replace("\\n", "\n"), json.dumps(TOOLS), *calls, "True\nFalse\nuser\nassistant\n"]
    known += [f"{word} {word}" for word in words]
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    tokens |= {token: None for token, _ in split.pre_tokenize_str("\n".join(known))}
    others = _other_tokens(rng)
    while len(tokens) < logits - _AFTER_ORDINARY:
        tokens[spell.pre_tokenize_str(next(others))[0][0]] = None
    assert len(tokens) == logits - _AFTER_ORDINARY, f"{logits} logits are too few"

    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in _SPECIAL])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _TAGS])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(template)
    return words


def _word(rng: random.Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=rng.choice((1, 2, 2, 2, 3))))


def _other_tokens(rng: random.Random) -> Iterator[str]:
    """Runs of whitespace, and then Latin words, other scripts and punctuation without end."""
    yield from (space * count for space in " \t\n" for count in range(2, 17))
    kinds = ["latin", "punctuation", *_SCRIPTS]
    shares = [0.57, 0.03, *(share for _, _, share in _SCRIPTS)]
    while True:
        (kind,) = rng.choices(kinds, shares)
        if kind == "latin":
            word = _word(rng)
            yield rng.choice("     ._(") * (rng.random() < 0.7) + rng.choice((word, word, word.title()))
        elif kind == "punctuation":
            marks = "".join(rng.choices(string.punctuation, k=rng.randint(1, 4)))
            yield rng.choice(("", " ")) + marks + rng.choice(("", "", "\n", "\n\n"))
        else:
            letters, longest, _ = kind
            yield " " * (rng.random() < 0.3) + "".join(
                map(chr, rng.choices(letters, k=rng.randint(1, longest)))
            )
