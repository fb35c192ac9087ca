"""What each layer of a decoder computes. A family builds these from config.json, and the decoder runs them.

A spec names a weight by its role, such as "query". The family's table gives each role's name in a checkpoint.
"""

import math
from dataclasses import dataclass

from art_hipfire.models.formats.source import ModelError
from hipfire_kernels.layout import SILU, Activation

# The limit is far beyond any model, and small enough that a damaged config fails quickly.
_MAX_SIZE = 1 << 18


def require_valid(condition: bool, rule: str) -> None:
    """Raises ModelError, which states `rule`, unless config.json meets the condition."""
    if not condition:
        raise ModelError(f"invalid config.json: {rule}")


def require_size(name: str, size: int) -> None:
    """Raises ModelError unless config.json's field of this name is a plausible size."""
    require_valid(0 < size <= _MAX_SIZE, f"{name} must be from 1 to {_MAX_SIZE:,}, not {size}")


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm that scales by `weight + weight_offset`."""

    eps: float
    weight_offset: float = 0.0

    def __post_init__(self) -> None:
        require_valid(0 < self.eps < math.inf, "rms_norm_eps must be a positive number")


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position embeddings on the first dimensions of each head."""

    frequencies: tuple[float, ...]  # One for each pair of rotated dimensions. A pair with 0 stays as it is.
    attention_factor: float = 1.0  # Multiplies the rotated dimensions of queries and of keys.


@dataclass(frozen=True)
class AttentionSpec:
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormSpec | None = None  # Normalises each head's query and key before RoPE.
    output_gate: bool = False  # The query projection also gives a sigmoid gate for each head's output.
    window: int | None = None  # A query sees only so many of the latest tokens, its own included.
    sinks: bool = False  # Each head has a learned logit, which takes a share of the softmax and has no value.
    scale: float | None = None  # Multiplies the scores. None means 1 / sqrt(head_dim).
    kv_source: int | None = None  # The number of an earlier layer, whose keys and values this one reads.
    value_norm: bool = False  # `qk_norm` also applies to each head's value, with no weight.
    key_as_value: bool = False  # The key projection also gives the values, before its norm and RoPE.

    def __post_init__(self) -> None:
        rotated = 2 * len(self.rope.frequencies)
        require_valid(
            self.heads % self.kv_heads == 0, "num_attention_heads must be a multiple of num_key_value_heads"
        )
        require_valid(
            0 < rotated <= self.head_dim, f"RoPE cannot rotate {rotated} of a head's {self.head_dim} dims"
        )
        require_valid(
            all(0 <= frequency < math.inf for frequency in self.rope.frequencies)
            and 0 < self.rope.attention_factor < math.inf,
            "RoPE's parameters must be positive numbers",
        )
        require_valid(self.window is None or 0 < self.window < 2**30, "sliding_window must be positive")
        require_valid(self.scale is None or 0 < self.scale < math.inf, "attention's scale must be positive")

    @property
    def input_projections(self) -> dict[str, int]:
        """The role and the output size of each linear map that reads the mixer's input."""
        query = self.heads * self.head_dim * (2 if self.output_gate else 1)
        if self.kv_source is not None:
            return {"query": query}
        roles = ("key",) if self.key_as_value else ("key", "value")
        return {"query": query} | dict.fromkeys(roles, self.kv_heads * self.head_dim)


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet: a short causal convolution, and then a recurrent state for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    output_norm: NormSpec

    def __post_init__(self) -> None:
        require_valid(
            self.value_heads % self.key_heads == 0,
            "linear_num_value_heads must be a multiple of linear_num_key_heads",
        )

    @property
    def channels(self) -> int:
        """The width of the convolution, which covers the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def input_projections(self) -> dict[str, int]:
        """The role and the output size of each linear map that reads the mixer's input."""
        return {
            "delta_qkv": self.channels,
            "delta_output_gate": self.value_heads * self.value_dim,
            "delta_beta": self.value_heads,
            "delta_decay": self.value_heads,
        }


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP."""

    intermediate: int
    bias: bool = False
    activation: Activation = SILU

    @property
    def input_projections(self) -> dict[str, int]:
        """The role and the output size of each linear map that reads the MLP's input."""
        return {"mlp_gate": self.intermediate, "mlp_up": self.intermediate}


@dataclass(frozen=True)
class ExpertsSpec:
    """`count` routed gated MLPs, of which a token uses `top_k`."""

    count: int
    top_k: int
    intermediate: int
    shared: MlpSpec | None = None  # A gated expert that every token uses.
    normalize_top_k: bool = True  # The softmax is over a token's own experts, and not over all of them.
    activation: Activation = SILU
    bias: bool = False  # The router and both products of each expert have biases.
    scaled: bool = False  # Each expert has a learned factor for its output.

    def __post_init__(self) -> None:
        require_valid(
            1 <= self.top_k <= self.count,
            f"num_experts_per_tok must be from 1 to {self.count}, not {self.top_k}",
        )


@dataclass(frozen=True)
class LayerSpec:
    """One layer: `x += mixer(norm(x))`, and then `x += mlp(norm(x))`."""

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | ExpertsSpec
    norm: NormSpec

    @property
    def dense_mlp(self) -> MlpSpec | None:
        """The MLP that every token runs through. In a layer with experts, it is the shared expert, if any."""
        return self.mlp.shared if isinstance(self.mlp, ExpertsSpec) else self.mlp

    @property
    def routed_experts(self) -> ExpertsSpec | None:
        """The layer's experts, if it has any."""
        return self.mlp if isinstance(self.mlp, ExpertsSpec) else None


@dataclass(frozen=True)
class SandwichLayerSpec(LayerSpec):
    """A layer that normalises both ends of each branch, as in `x += norm(mixer(norm(x)))`.

    A learned scalar multiplies its output.
    """

    mlp: MlpSpec
    experts: ExpertsSpec | None = None  # These run beside the MLP, between norms of their own.

    @property
    def routed_experts(self) -> ExpertsSpec | None:
        """The layer's experts, if it has any."""
        return self.experts


@dataclass(frozen=True)
class EndsSpec:
    """What a decoder does before its first layer and after its last, beyond a lookup and a product."""

    embedding_scale: float = 1.0
    # If not 0, each token also has an embedding of this size for each layer, which gates a third branch.
    per_layer_embedding: int = 0
    logit_softcap: float | None = None  # Logits become `cap * tanh(logit / cap)`.

    def __post_init__(self) -> None:
        if self.per_layer_embedding:
            require_size("hidden_size_per_layer_input", self.per_layer_embedding)
        require_valid(
            self.logit_softcap is None or 0 < self.logit_softcap < math.inf,
            "final_logit_softcapping must be a positive number",
        )
