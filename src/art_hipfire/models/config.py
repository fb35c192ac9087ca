"""A model's configuration, read from its config.json by the model's family."""

import json
from dataclasses import dataclass, replace
from typing import Any

from art_hipfire.models.families.base import Family
from art_hipfire.models.families.registry import find_family
from art_hipfire.models.families.rope import max_positions
from art_hipfire.models.formats import fp8, mxfp4
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.specs import (
    AttentionSpec,
    DeltaNetSpec,
    EndsSpec,
    LayerSpec,
    require_size,
    require_valid,
)
from hipfire_kernels.packed import Q8_GROUP

# These fields change the arithmetic in transformers, vLLM or SGLang, and most families do not read them.
# Each has the values that mean what the decoder computes. Null counts as absent.
FIXED_FIELDS: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
    "logit_scale": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attn_output_gate": (False,),
}

_SIZE_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "shared_expert_intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "num_experts", "moe_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "num_local_experts",  # transformers' other name for num_experts
    *("global_head_dim", "num_global_key_value_heads"),
)


@dataclass(frozen=True)
class DecoderConfig:
    """Everything about a decoder except its weights."""

    family: Family
    vocab: int
    context: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    ends: EndsSpec
    tied: bool  # The LM head is the embedding matrix.
    wrapped: bool  # The text model lies inside a multimodal wrapper, as in the published Qwen3.5.
    fp8_block: fp8.Block | None = None  # Set if the checkpoint stores matrices in FP8.
    mxfp4_experts: bool = False
    kv_q8: bool = False  # Keys and values are rounded to Q8, in the cache and in training alike.

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "DecoderConfig":
        """Reads the contents of config.json. Raises ModelError if the decoder would compute it wrongly."""
        family = find_family(raw.get("model_type"))
        mxfp4_experts = family.interleaved_experts and mxfp4.is_stated(raw)
        fp8_block = None if mxfp4_experts else fp8.read_block(raw)
        for fields in (raw, raw.get("text_config")):
            if isinstance(fields, dict):
                _check_fixed_fields(family, fields)
        try:
            text_config = _text_config(family, raw)
            config = cls(
                family=family,
                vocab=text_config.vocab_size,
                hidden=text_config.hidden_size,
                layers=family.read_layers(text_config),
                ends=family.read_ends(text_config),
                context=_context(text_config),
                tied=bool(raw.get("tie_word_embeddings", text_config.tie_word_embeddings)),
                wrapped=bool(raw.get("text_config")),
                fp8_block=fp8_block,
                mxfp4_experts=mxfp4_experts,
            )
        except (ArithmeticError, AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise ModelError(f"invalid config.json: {error!r}") from error
        require_valid(config.context > 0, "max_position_embeddings must be positive")
        return config

    @property
    def attention_layers(self) -> tuple[AttentionSpec, ...]:
        """The attention mixers, in order."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec))

    @property
    def kv_layers(self) -> tuple[AttentionSpec, ...]:
        """The mixers that keep keys and values of their own, in order."""
        return tuple(attention for attention in self.attention_layers if attention.kv_source is None)

    @property
    def shared_kv_layers(self) -> frozenset[int]:
        """The indices of the `kv_layers` whose keys and values later layers read too."""
        sources = {attention.kv_source for attention in self.attention_layers}
        return frozenset(self.past_index(number) for number in sources if number is not None)

    @property
    def delta_net_layers(self) -> tuple[DeltaNetSpec, ...]:
        """The mixers that keep a recurrent state, in order."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec))

    def past_index(self, number: int) -> int:
        """The index in `kv_layers`, or in `delta_net_layers`, of what this layer reads of earlier tokens."""
        mixer = self.layers[number].mixer
        if isinstance(mixer, DeltaNetSpec):
            return len(replace(self, layers=self.layers[:number]).delta_net_layers)
        owner = number if mixer.kv_source is None else mixer.kv_source
        return len(replace(self, layers=self.layers[:owner]).kv_layers)

    def tensor_name(self, role: str, layer: int | None = None) -> str:
        """The checkpoint's name for the module or parameter that has this role in this layer."""
        return self.family.tensor_names[role].format(layer=layer)

    def keys_as_values(self) -> dict[str, str]:
        """Maps each key projection that also gives the values to the name of the absent value projection."""
        return {
            self.tensor_name("key", number): self.tensor_name("value", number)
            for number, layer in enumerate(self.layers)
            if isinstance(layer.mixer, AttentionSpec) and layer.mixer.key_as_value
        }

    def unused_modules(self) -> set[str]:
        """The key and value modules of layers that share another's. A checkpoint may store them anyway."""
        return {
            self.tensor_name(role, number)
            for number, layer in enumerate(self.layers)
            if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source is not None
            for role in ("key", "value", "key_norm")
        }

    def with_kv(self, kv: str | None) -> "DecoderConfig":
        """A copy whose keys and values are "q8", or in the network's dtype for "auto" and None."""
        if kv not in (None, "auto", "q8"):
            raise ModelError(f"unsupported kv {kv!r}: use 'q8', or 'auto' for the network's dtype")
        for attention in self.attention_layers:
            if kv == "q8" and attention.head_dim % Q8_GROUP:
                raise ModelError(
                    f"kv 'q8' needs a head size that is a multiple of {Q8_GROUP}, not {attention.head_dim}"
                )
        return replace(self, kv_q8=kv == "q8")


def _check_fixed_fields(family: Family, fields: dict[str, Any]) -> None:
    for name, supported in {**FIXED_FIELDS, **family.fixed_fields}.items():
        value = fields.get(name)
        if value is not None and value not in supported and name not in family.read_fields:
            values = " or ".join(map(json.dumps, supported)) or "null"
            raise ModelError(f"unsupported {name} {json.dumps(value)} in config.json: it must be {values}")


def _text_config(family: Family, raw: dict[str, Any]) -> Any:
    """transformers' configuration of the text model, which fills in defaults and reads older spellings."""
    from transformers import AutoConfig

    section = raw.get("text_config") or raw
    require_valid(isinstance(section, dict), "text_config is not an object")
    fields = {key: value for key, value in section.items() if key != "model_type"}
    for name in _SIZE_FIELDS:
        size = fields.get(name)
        if isinstance(size, int):
            require_size(name, size)
    try:
        return AutoConfig.for_model(family.model_type, **fields)
    except Exception as error:  # transformers' validators raise several unrelated types.
        raise ModelError(f"invalid config.json: {error}") from error


def _context(text_config: Any) -> int:
    """Dual chunk attention, as in Qwen2.5-1M, equals ordinary attention only within its first chunk."""
    if chunks := getattr(text_config, "dual_chunk_attention_config", None):
        return min(max_positions(text_config), chunks["chunk_size"] - chunks["local_size"])
    return max_positions(text_config)
