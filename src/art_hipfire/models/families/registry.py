"""The supported model families. To add one, write a file like qwen3.py and list its `Family` here."""

from art_hipfire.models.families.base import Family
from art_hipfire.models.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from art_hipfire.models.families.gpt_oss import GPT_OSS
from art_hipfire.models.families.llama import LLAMA
from art_hipfire.models.families.qwen2 import QWEN2
from art_hipfire.models.families.qwen3 import QWEN3
from art_hipfire.models.families.qwen3_5 import QWEN3_5
from art_hipfire.models.families.qwen3_5_moe import QWEN3_5_MOE
from art_hipfire.models.families.qwen3_moe import QWEN3_MOE
from art_hipfire.models.formats.source import ModelError

FAMILIES = (QWEN3_5, QWEN3_5_MOE, QWEN3, QWEN3_MOE, QWEN2, LLAMA, GEMMA4, GEMMA4_UNIFIED, GPT_OSS)


def find_family(model_type: object) -> Family:
    """The family for config.json's `model_type`. Raises ModelError if there is none."""
    for family in FAMILIES:
        if model_type == family.model_type or model_type in family.aliases:
            return family
    *others, last = dict.fromkeys(family.name for family in FAMILIES)
    raise ModelError(
        f"unsupported architecture {model_type!r}: the supported ones are {', '.join(others)} and {last}"
    )
