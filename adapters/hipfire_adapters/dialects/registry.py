"""The known chat formats, and the choice of one for a tokenizer."""

from typing import Any

from hipfire_adapters.dialects.codec import Codec
from hipfire_adapters.dialects.dialect import Dialect
from hipfire_adapters.dialects.gemma.dialect import GemmaDialect
from hipfire_adapters.dialects.harmony import HarmonyDialect
from hipfire_adapters.dialects.llama import LlamaDialect
from hipfire_adapters.dialects.qwen.dialect import QwenDialect
from hipfire_adapters.dialects.renderer import ChatRenderer

# The first dialect that recognises a template is used. The last one, without tools, takes any template.
DIALECTS: tuple[type[Dialect], ...] = (QwenDialect, LlamaDialect, HarmonyDialect, GemmaDialect, Dialect)

# Templates borrow reasoning tags from other formats, so every template is probed for all of them.
THINK_TAGS = tuple(dict.fromkeys(pair for dialect in DIALECTS for pair in dialect.think_tags))


def load_dialect(tokenizer: Any, codec: Codec) -> Dialect:
    """The dialect of a tokenizer's chat template."""
    renderer = ChatRenderer(tokenizer, codec, THINK_TAGS)
    return next(filter(None, (dialect.detect(renderer) for dialect in DIALECTS)))
