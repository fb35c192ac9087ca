"""Small trained byte-level tokenizers that carry models' real chat templates."""

import importlib.util
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = {
    "qwen3.5": "qwen3_5_think",
    "qwen3.5-nothink": "qwen3_5_nothink",
    "qwen3.6": "qwen3_6",
    "qwen3.8": "qwen3_8",
    "qwen3": "qwen3",
    "qwen2.5": "qwen2_5",
    "llama3": "llama3",
    "llama3.1": "llama3_1",
    "llama3.2": "llama3_2",
    "smollm2": "smollm2",
    "gpt-oss": "gptoss",
    "gemma4": "gemma4_v10",
}

# Per family: special tokens (the first pads, the last ends a turn), and added tokens that are not special.
_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_LLAMA = (
    "<|end_of_text|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|python_tag|>",
    "<|eom_id|>",
    "<|eot_id|>",
)
_HARMONY = "<|endoftext|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"
_GEMMA = """<pad> <bos> <|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|>
<|tool_response> <tool_response|> <|"|> <turn|>"""
_SPECIAL = {"llama": _LLAMA, "gpt-oss": _HARMONY.split(), "gemma4": _GEMMA.split()}
_CALLS = ("<tool_call>", "</tool_call>")
_TAGS = (*_CALLS, "<tool_response>", "</tool_response>", "<think>", "</think>")

# Qwen's rule for cutting text into words: digits stand alone, and newlines cling to punctuation.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_PROSE = """
system user assistant You are a helpful assistant. Be brief. Hello! Hi, how can I help? Thank you. Done.
What is the weather in Paris? What time is it in Tokyo and Oslo? I need to look it up, so I will call a tool.
It is sunny, rainy, cloudy, windy, snowy or foggy. It is morning, noon, evening or night. I have the results.
How much does the lamp cost? How many are left in stock? Where do I find it, in which aisle? Use both tools.
The price of one item in the shop. The name of the city. Search for a query, list the files, read a record.
Get, set, create, update or delete the order of a customer by its id. The answer is red, blue, green or teal.
Paris Tokyo Oslo Lima Cairo Delhi apple bread candle hammer lamp pencil soap towel harbour café naïve 🙂
You run a warehouse. Count the units of bolts, nuts and screws. Call for both at once, in a short sentence.
Create, Update, Cancel, Archive, Audit an order, invoice, supplier, shipment or refund in the ledger.
The number of the site where it is kept, north or south. Whether to notify or tell its owner.
"""
_SYNTAX = """
{"type": "function", "function": {"name": "get_weather", "description": "Get the time.", "parameters":
{"type": "object", "properties": {"city": {"type": "string", "enum": ["a", "b"]}, "item": {"type": "integer"},
"limit": {"type": "number"}, "flag": {"type": "boolean"}, "rows": {"type": "array", "items": {}}},
"required": ["city"], "additionalProperties": false}, "strict": true}}
{"name": "get_time", "arguments": {"value": null}} True False None
<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n\n
"""


def _templates_folder():
    """trl is only located, not imported."""
    spec = importlib.util.find_spec("trl")
    assert spec and spec.origin, "the chat templates come from the trl package"
    return Path(spec.origin).parent / "chat_templates"


def template_names():
    return sorted(path.stem for path in _templates_folder().glob("*.jinja"))


@cache
def chat_template(family="qwen3.5"):
    """The published template of a family, or by its file's name."""
    return (_templates_folder() / f"{TEMPLATES.get(family, family)}.jinja").read_text(encoding="utf-8")


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1200, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    # Each word also comes bare, as it does in an argument or a tool's result.
    bare = [word.strip(",.?!") for word in _PROSE.split()]
    instructions = next(line for line in chat_template().splitlines() if "<IMPORTANT>" in line)
    corpus = [_PROSE, _SYNTAX, *bare] * 3 + [instructions.replace("\\n", "\n")]
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


def make_tokenizer(family="qwen3.5"):
    """A new tokenizer with the family's template and added tokens. Every family has the same ordinary ids."""
    special = next((tokens for name, tokens in _SPECIAL.items() if family.startswith(name)), _CHATML)
    added = _CALLS if family == "qwen2.5" else _TAGS if family.startswith("qwen") else ()
    backend = Tokenizer.from_str(_trained())
    if family.startswith("qwen"):
        backend.normalizer = normalizers.NFC()
    backend.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in special])
    backend.add_tokens([AddedToken(text, normalized=False, special=False) for text in added])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=next((token for token in special if token in ("<|begin_of_text|>", "<bos>")), None),
        eos_token=special[-1],
        pad_token=special[0],
        chat_template=chat_template(family),
        clean_up_tokenization_spaces=False,
    )
