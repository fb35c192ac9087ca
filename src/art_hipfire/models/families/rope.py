"""RoPE's frequencies, from config.json's `rope_parameters`.

transformers' `ROPE_INIT_FUNCTIONS` is not used. It has no entry for the default variant, and its "llama3"
rounds one of Llama 3.2's frequencies differently, so stored runs would no longer replay bit for bit.
"""

import math
from typing import Any

import torch
from torch import Tensor

from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.specs import RopeSpec, require_valid

# transformers' other variants change their frequencies as a sequence grows, which no cached key could follow.
_VARIANTS = ("default", "linear", "llama3", "proportional", "yarn")


def read_rope(text_config: Any, head_dim: int, *, partial: bool) -> RopeSpec:
    """`partial` says whether the family can rotate only a part of each head."""
    parameters = text_config.rope_parameters
    variant = parameters.get("rope_type", "default")
    if variant not in _VARIANTS:
        supported = ", ".join(map(repr, _VARIANTS))
        raise ModelError(f"unsupported RoPE variant {variant!r}: the supported ones are {supported}")
    share = parameters.get("partial_rotary_factor", 1.0)
    if share != 1 and not partial and variant != "proportional":
        # For such a family transformers ignores the factor and vLLM applies it, so neither reading is safe.
        raise ModelError(f"unsupported partial_rotary_factor {share}: only Qwen3.5 rotates part of a head")
    require_valid(0 < share <= 1, f"partial_rotary_factor must be in (0, 1], not {share}")
    for name in ("rope_theta", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"):
        value = parameters.get(name)
        require_valid(
            value is None or 0 < value < math.inf,
            f"RoPE's parameters must be positive numbers, but {name} is {value}",
        )
    dims = head_dim if variant == "proportional" else int(head_dim * share)
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, dims, 2).float() / dims)
    attention_factor = 1.0
    if variant == "linear":
        frequencies /= parameters["factor"]
    elif variant == "llama3":
        frequencies = _llama3_scaled(frequencies, parameters)
    elif variant == "proportional":
        frequencies /= parameters.get("factor", 1.0)
        frequencies[int(share * head_dim // 2) :] = 0
    elif variant == "yarn":
        factor = _yarn_factor(text_config)
        frequencies = _yarn_scaled(frequencies, dims, factor, parameters)
        attention_factor = _yarn_attention_factor(factor, parameters)
    return RopeSpec(tuple(frequencies.tolist()), attention_factor)


def max_positions(text_config: Any) -> int:
    """How many positions RoPE covers. Qwen's recipe for YaRN leaves `max_position_embeddings` as it was."""
    parameters = text_config.rope_parameters
    if parameters.get("rope_type") != "yarn":
        return text_config.max_position_embeddings
    stretched = round(parameters["original_max_position_embeddings"] * _yarn_factor(text_config))
    return max(text_config.max_position_embeddings, stretched)


def _llama3_scaled(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    """Divides the low frequencies by `factor`, keeps the high ones, and blends those in between."""
    turns_in_context = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    kept_share = ((turns_in_context - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept_share)


def _yarn_factor(text_config: Any) -> float:
    """How many times longer the context is than the one that the model was trained on."""
    parameters = text_config.rope_parameters
    trained = parameters["original_max_position_embeddings"]
    return parameters["factor"] or text_config.max_position_embeddings / trained


def _yarn_scaled(frequencies: Tensor, dims: int, factor: float, parameters: dict[str, Any]) -> Tensor:
    """Like `_llama3_scaled`, but the blend is linear in a pair's index, and not in its frequency."""

    def pair_that_makes(turns: float) -> float:
        """The fractional index of the pair that turns so many times within the trained context."""
        inverse_frequency = parameters["original_max_position_embeddings"] / (2 * math.pi * turns)
        return dims / 2 * math.log(inverse_frequency, parameters["rope_theta"])

    first = pair_that_makes(parameters.get("beta_fast") or 32)
    last = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    scaled_share = ((torch.arange(len(frequencies)) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / factor, scaled_share)


def _yarn_attention_factor(factor: float, parameters: dict[str, Any]) -> float:
    """Sharpens attention, which a longer context would spread thinner."""
    if (stated := parameters.get("attention_factor")) is not None:
        return stated
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth
