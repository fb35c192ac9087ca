"""Qwen3.5's multi-token prediction (MTP) head, which drafts tokens for speculative decoding.

From the final hidden state at position t and the token at t + 1, the head predicts the token at t + 2. It is
one attention layer with keys and values of its own, and it shares the network's embeddings and LM head.
"""

from dataclasses import replace

import torch
from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.families.qwen3_5 import QWEN3_5
from art_hipfire.models.families.qwen3_5_moe import QWEN3_5_MOE
from art_hipfire.models.formats.source import MTP_PREFIX
from art_hipfire.models.layers.layer import Layer
from art_hipfire.models.layers.mixers import Attention, Past, Rope
from art_hipfire.models.layers.weights import RmsNorm, TensorLoader, WeightSource
from hipfire_kernels import ops
from hipfire_kernels.packed import GROUP, QuantizedWeight, StackedWeights, quantize

_TENSOR_NAMES = {
    "embedding_norm": "mtp.pre_fc_norm_embedding",
    "hidden_norm": "mtp.pre_fc_norm_hidden",
    "merge": "mtp.fc",
    "final_norm": "mtp.norm",
}
_LARGE_HEAD_BYTES = 128 << 20  # A smaller LM head is read in about the time of a few kernel launches.


def supports_mtp(config: DecoderConfig) -> bool:
    """Whether `MtpHead` computes the head that this family's checkpoints may have."""
    return config.family in (QWEN3_5, QWEN3_5_MOE) and bool(config.attention_layers)


class MtpHead:
    """The head of `network`, with the `mtp.*` tensors that it gets from `load`. It takes no adapter.

    Each row of the inputs has a token, the hidden state of the position before it, and a position. Only
    differences of positions matter. No method waits for the device, so each can be part of a CUDA graph.
    """

    def __init__(self, network: Network, load: TensorLoader) -> None:
        config = _head_config(network.config)
        source = WeightSource(config, load)
        hidden = config.hidden
        norm = config.layers[0].norm
        self._embedding = network.embedding
        self._embedding_norm = RmsNorm(norm, source, "embedding_norm", hidden)
        self._hidden_norm = RmsNorm(norm, source, "hidden_norm", hidden)
        self._merge = source.get("merge", hidden, 2 * hidden)
        self._layer = Layer(config, load, 0)
        self._norm = RmsNorm(norm, source, "final_norm", hidden)

        assert isinstance(self._layer.mixer, Attention)
        self._attention = self._layer.mixer
        self._attention.index = len(network.config.kv_layers)
        self.spec = self._attention.spec
        self._rope = Rope(self.spec.rope, self._merge.device)
        stacked = self._attention.in_proj
        queries = stacked.sizes[0]
        self._kv_bias = None if stacked.bias is None else stacked.bias[queries:]
        if isinstance(stacked.weight, StackedWeights):
            self._kv_weight = StackedWeights(stacked.weight.parts[1:])
        else:
            self._kv_weight = stacked.weight[queries:]

        self._lm_head = network.head.weight
        self._rounded_lm_head = _rounded_lm_head(network)
        weights = [self._merge, *(projection.weight for projection in self._layer.projections)]
        if self._layer.experts:
            weights += [self._layer.experts.up, self._layer.experts.down]
        if self._rounded_lm_head is not None:
            weights.append(self._rounded_lm_head)
        self.weight_bytes = sum(weight.nbytes for weight in weights)

    def __call__(self, tokens: Tensor, hidden: Tensor, positions: Tensor, past: Past) -> Tensor:
        """The head's normed hidden states, for `draw` and as the `hidden` of a deeper draft.

        Calls `past.attend` once, for the layer that comes after the network's `kv_layers`.
        """
        angles = {self.spec.rope: self._rope.angles(positions)}
        return self._norm(self._layer(self._input(tokens, hidden), angles, past, {}))

    def keys_and_values(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The k and v [rows, kv heads, head_dim] that a call would give to `past`, and no other work."""
        normed = self._layer.mixer_norm(self._input(tokens, hidden), next_weight=self._kv_weight)
        both = ops.linear(normed, self._kv_weight, self._kv_bias)
        k, v = both.unflatten(1, (2, self.spec.kv_heads, -1)).unbind(1)
        return ops.rope(self._attention.key_norm(k), *self._rope.angles(positions)), v

    def logits(self, hidden: Tensor) -> Tensor:
        """The float32 logits of the head's hidden states. They are approximate if the LM head has a copy."""
        return ops.logits(hidden, self._lm_head if self._rounded_lm_head is None else self._rounded_lm_head)

    def draw(self, hidden: Tensor, scales: Tensor, keys: Tensor) -> Tensor:
        """Draft int32 tokens from the head's hidden states. `scales` and `keys` are as in `ops.sample`."""
        logits = self.logits(hidden)
        if self._rounded_lm_head is not None and isinstance(self._lm_head, Tensor):
            return ops.draw_rescored(logits, hidden, self._lm_head, scales, keys)
        return ops.sample(logits, scales, None, keys)[0]

    def _input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        embedded = self._embedding_norm(ops.embed(self._embedding, tokens))
        return ops.linear(torch.cat([embedded, self._hidden_norm(hidden)], 1), self._merge)


def _head_config(config: DecoderConfig) -> DecoderConfig:
    """A model whose only layer is like the network's attention layers, under the head's tensor names."""
    layer = next(layer for layer in config.layers if layer.mixer is config.attention_layers[0])
    names = {role: name.replace("model.", MTP_PREFIX, 1) for role, name in config.family.tensor_names.items()}
    return replace(config, layers=(layer,), family=replace(config.family, tensor_names=names | _TENSOR_NAMES))


def _rounded_lm_head(network: Network) -> QuantizedWeight | None:
    """On a GPU, an MQ4 copy of a large LM head, which a draft would otherwise spend most of its time on.

    The copy's rounding can only get a draft rejected: every token is checked against the network's own head.
    """
    weight = network.head.weight
    if network.device.type != "cuda" or isinstance(weight, QuantizedWeight):
        return None
    if weight.nbytes < _LARGE_HEAD_BYTES or weight.shape[1] % GROUP:
        return None
    return quantize(weight, "mq4", weight.dtype)
