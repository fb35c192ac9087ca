"""What a family consists of, and readers for the fields of config.json that families have in common.

A `text_config` is transformers' configuration of the text model, which has every default filled in.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from art_hipfire.models.families.rope import max_positions, read_rope
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.specs import AttentionSpec, EndsSpec, LayerSpec, MlpSpec, NormSpec, require_size


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """How to read the checkpoints of one architecture.

    Attributes:
        name: The family's name in messages.
        model_type: transformers' name for the text model's configuration.
        aliases: The other values of `model_type` that config.json may have.
        read_layers: Builds the layers from a `text_config`, or raises ModelError.
        read_ends: Reads what happens outside the layers from a `text_config`.
        tensor_names: For each role, the name of a module, or of a parameter that belongs to no module of its
            own. `{layer}` stands for the layer's number.
        hipfire_id: The architecture id in the header of hipfire's model file, or None if it has none.
        fixed_fields: Fields that would change the arithmetic and that `read_layers` does not read, each
            with the values that mean what the decoder computes. They extend `config.FIXED_FIELDS`.
        read_fields: The fields of `config.FIXED_FIELDS` that this family does read.
        lookalike_modules: A regular expression for the modules of the multimodal wrapper that PEFT would
            take for the text model's, because their names end alike.
        interleaved_experts: The experts lie as in `formats/interleaved_experts.py`, and may be in MXFP4.
        suppressed_tokens: Tokens that the model may rank high but must never sample.
    """

    name: str
    model_type: str
    aliases: tuple[str, ...] = ()
    read_layers: Callable[[Any], tuple[LayerSpec, ...]]
    read_ends: Callable[[Any], EndsSpec] = lambda _: EndsSpec()
    tensor_names: Mapping[str, str]
    hipfire_id: int | None
    fixed_fields: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    read_fields: tuple[str, ...] = ()
    lookalike_modules: str | None = None
    interleaved_experts: bool = False
    suppressed_tokens: tuple[str, ...] = ()


def read_layer_types(text_config: Any, supported: tuple[str, ...] = ("full_attention",)) -> list[str]:
    """transformers' name for each layer's mixer. Raises ModelError for one that is not `supported`."""
    types = getattr(text_config, "layer_types", None) or ["full_attention"] * text_config.num_hidden_layers
    if unknown := set(types).difference(supported):
        raise ModelError(f"unsupported layer type {min(unknown)!r}")
    return types


def layer_type_config(text_config: Any, layer_type: str, varying: tuple[str, ...]) -> Any:
    """The config of one type of layer. Its `per_layer_config` may set only the sizes in `varying`."""
    try:
        own = text_config.per_layer_config[layer_type]
    except ValueError as error:
        raise ModelError(f"unsupported per_layer_config: {error}") from error
    others = set(text_config.per_layer_attributes or ()).difference(varying)
    if others or getattr(own, "skip", None):
        raise ModelError(f"unsupported per_layer_config: it cannot set {min(others, default='skip')}")
    for name in varying:
        require_size(name, getattr(own, name))
    return own


def refuse_sliding_window(text_config: Any) -> None:
    """Raises ModelError if the config has a window that is shorter than the context."""
    window = getattr(text_config, "sliding_window", None)
    if window and window < max_positions(text_config):
        raise ModelError(f"unsupported sliding_window {window}: attention reads the whole context")


def read_attention(
    text_config: Any,
    *,
    qkv_bias: bool,
    output_bias: bool,
    qk_norm: NormSpec | None = None,
    output_gate: bool = False,
    partial_rope: bool = False,
) -> AttentionSpec:
    """Attention with the config's heads and RoPE. `partial_rope` allows a `partial_rotary_factor`."""
    heads = text_config.num_attention_heads
    head_dim = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
    return AttentionSpec(
        heads=heads,
        kv_heads=text_config.num_key_value_heads,
        head_dim=head_dim,
        rope=read_rope(text_config, head_dim, partial=partial_rope),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
        output_gate=output_gate,
    )


def read_mlp(text_config: Any, intermediate: int, *, bias: bool = False) -> MlpSpec:
    """An MLP of this width. Raises ModelError unless the config's activation makes it a SwiGLU."""
    if text_config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"unsupported activation {text_config.hidden_act!r} in hidden_act")
    return MlpSpec(intermediate, bias)
