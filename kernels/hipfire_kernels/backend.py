"""The interface that the `cpu` and `gpu` packages both implement.

Every forward function must be batch invariant: a row gets the same bits whichever rows it is computed with.
`ops` describes the arithmetic and the shapes. The docstrings here add what a backend has to know.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from hipfire_kernels.layout import (
    PLAIN_ATTENTION,
    Activation,
    AttentionOptions,
    ExpertRoutes,
    PackedLora,
    Segments,
    Tree,
)
from hipfire_kernels.packed import ExpertWeight, QuantizedWeight, Weight
from hipfire_kernels.q8 import Q8Pool


class KernelBackend(Protocol):
    """The kernels of one device type. A package implements this protocol with its top-level functions."""

    def linear(
        self,
        x: Tensor,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None,
        lora: PackedLora | None,
        residual: Tensor | None,
    ) -> Tensor:
        """Compute x @ weight.T + each row's LoRA update + bias + residual."""

    def start_linear(
        self,
        x: Tensor,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None,
        lora: PackedLora | None,
        residual: Tensor | None,
    ) -> tuple[Callable[[], Tensor], Tensor | None]:
        """Do `linear` up to its main product.

        Returns a function that does the rest, and x @ a.T if the backend keeps that for `lora_backward`.
        """

    def lora_backward(
        self, grad: Tensor, x: Tensor, lora: PackedLora, shrunk: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of x @ a.T and of b, for one adapter. `shrunk` is what `start_linear` kept.

        Only the diagonal blocks of b's gradient need be computed.
        """

    def logits(self, x: Tensor, weight: Tensor | QuantizedWeight, lora: PackedLora | None = None) -> Tensor:
        """Compute x @ weight.T + each row's LoRA update, as float32."""

    def lora_rank(self, rank: int) -> int:
        """Return the rank to which `linear` needs a LoRA of this rank padded."""

    def warmup_rows(self) -> list[int]:
        """Return row counts that between them reach every compiled variant of `linear`."""

    def rotate(self, x: Tensor, awq: Tensor | None) -> Tensor:
        """Divide x by the AWQ scales, and apply MQ4's Hadamard rotation to each group of inputs."""

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """Return `weight.values()` in `dtype`."""

    def route(self, logits: Tensor, top: int, bias: Tensor | None = None) -> tuple[Tensor, ExpertRoutes]:
        """Choose each row's `top` experts by their logits + `bias`.

        The weights [rows, top + 1] end with the shared expert's gate.
        """

    def grouped_linear(
        self,
        x: Tensor,
        weight: ExpertWeight,
        routes: ExpertRoutes,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
        transposed: bool = False,
    ) -> Tensor:
        """Multiply each (row, expert) pair's input by the expert's weight and scale, and add its bias.

        MQ4's inputs come rotated.
        """

    def combine(self, routed: Tensor, weights: Tensor, shared: Tensor, residual: Tensor) -> Tensor:
        """Add the weighted outputs of the shared and the routed experts, in order, to the residual."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, next_weight: Weight | None = None
    ) -> Tensor:
        """Apply RMSNorm and then an optional SiLU gate. `next_weight` is a hint that changes no bit."""

    def rms_norm_add(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor, factor: Tensor | None
    ) -> Tensor:
        """Apply RMSNorm, add the residual, and multiply by an optional factor."""

    def rms_norm_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradients of x and of the gate."""

    def glu(self, x: Tensor, activation: Activation, next_weight: Weight | None = None) -> Tensor:
        """Apply a gated linear unit to rows [gate | up]."""

    def glu_backward(self, grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """Return the gradient of x."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor, next_weight: Weight | None = None) -> Tensor:
        """Compute x * sigmoid(gate)."""

    def sigmoid_gate_backward(self, grad: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of x and of the gate."""

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply the rotary embedding. With `sin` negated, this is its own backward pass."""

    def store_kv(self, k: Tensor, v: Tensor, pool: Tensor, pages: Tensor) -> None:
        """Write each row's key and value to its page of the pool."""

    def store_q8(self, k: Tensor, v: Tensor, pool: Q8Pool, pages: Tensor) -> None:
        """Quantise each row's key and value into its page of the pool."""

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        segments: Segments,
        options: AttentionOptions = PLAIN_ATTENTION,
        for_backward: bool = False,
    ) -> tuple[Tensor, ...]:
        """Attend causally, where `table[sequence, position]` is a token's row of k and v.

        Returns the output. With `for_backward`, the `saved` tensors of `attention_backward` follow it.
        """

    def attention_q8(
        self,
        q: Tensor,
        pool: Q8Pool,
        table: Tensor,
        segments: Segments,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        """Attend causally over a quantised pool."""

    def attention_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *saved: Tensor,
        tree: Tree,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> tuple[Tensor, ...]:
        """Return the gradients of q, k and v."""

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, segments: Segments, out: Tensor) -> None:
        """Write the segments' rows of the causal convolution to `out`, and update their `states`."""

    def convolve_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, states: Tensor, dstates: Tensor, tree: Tree
    ) -> Tensor:
        """Return the gradient of x, given the `states` that the forward pass left.

        `dstates` comes with the gradients of the exported states, and gets those of the inherited ones.
        """

    def delta_gates(self, x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
        """Compute the delta rule's write strengths and log decays."""

    def state_shape(self, heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
        """Return the shape of one float32 state slot of `recur`, for activations of `dtype`."""

    def recur_chunk(self) -> int:
        """Return n, such that a state slot also serves every position back to the last multiple of n."""

    def recur(
        self, qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, segments: Segments, out: Tensor
    ) -> None:
        """Write the segments' rows of the gated delta rule to `out`, and update their `states`."""

    def recur_backward(
        self,
        grad: Tensor,
        qk: Tensor,
        v: Tensor,
        gates: Tensor,
        inherited: list[Tensor],
        dstates: Tensor,
        tree: Tree,
    ) -> tuple[Tensor, ...]:
        """Return the gradients of qk, v and the gates, given the inherited state slots.

        `dstates` [slots, heads, value dim, key dim] is used as in `convolve_backward`.
        """

    def softcap(self, logits: Tensor, cap: float) -> Tensor:
        """Replace float32 logits with cap * tanh(logits / cap), in place."""

    def log_softmax(self, logits: Tensor, scales: Tensor, masks: Tensor | None) -> Tensor:
        """Scale and mask the logits, possibly in place, and return their log-probabilities."""

    def entropy(self, logprobs: Tensor) -> Tensor:
        """Return the entropy of each row of log-probabilities."""

    def logprob_gradient(
        self,
        logprobs: Tensor,
        rows: Tensor,
        tokens: Tensor,
        dtype: torch.dtype,
        factors: Tensor | None = None,
    ) -> Tensor:
        """Return onehot(token) - exp(logprobs[row]) for each row and token, times any factors[row]."""

    def keep_largest(self, scores: Tensor, thresholds: Tensor, ties: Tensor) -> None:
        """Keep each row's scores above its threshold and the first `ties` at it. Ban the others, in place."""

    def draw(self, scores: Tensor, keys: Tensor) -> Tensor:
        """Sample a token for each row, with noise that depends only on the row's key and the token."""

    def draw_rescored(
        self, logits: Tensor, x: Tensor, weight: Tensor, scales: Tensor, keys: Tensor
    ) -> Tensor:
        """Return int32 tokens that are mostly a draw's from x @ weight.T, which `logits` approximates."""

    def sample(
        self,
        logits: Tensor,
        scales: Tensor,
        masks: Tensor | None,
        keys: Tensor,
        tokens: Tensor,
        logprobs: Tensor,
    ) -> None:
        """Write what `draw` takes from `log_softmax` to `tokens` and `logprobs`, with the same bits."""
