"""The operations that a model is built from. Each picks the backend for its device.

Those that training needs are differentiable. Base weights are frozen, so gradients reach only activations and
LoRA factors.
"""

import os
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hipfire_kernels import cpu
from hipfire_kernels.backend import KernelBackend
from hipfire_kernels.backward.carry import NO_CARRIES, Carries
from hipfire_kernels.backward.functions import (
    KernelFunction,
    StraightThrough,
    differentiable,
    differentiable_cheap,
)
from hipfire_kernels.experts import ExpertWeights
from hipfire_kernels.layout import PLAIN_ATTENTION, Activation, AttentionOptions, PackedLora, Segments, Tree
from hipfire_kernels.packed import QuantizedWeight, StackedWeights, Weight, unrotate
from hipfire_kernels.q8 import Q8Pool, rounded
from hipfire_kernels.short_step import SpanLimits

_DEQUANTIZED_WEIGHTS = 1 << 27  # the most that a backward pass dequantises at once


def uses_triton(device: torch.device) -> bool:
    """Whether `device` runs the Triton kernels. Under Triton's interpreter, a CPU does too."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _backend(device: torch.device) -> KernelBackend:
    """Set up and return the backend of `device`. ty checks both packages against the protocol here."""
    if uses_triton(device):
        from hipfire_kernels import gpu  # imported late, because Triton exists only on Linux

        return gpu
    cpu.limit_onednn_caches()
    return cpu


def warmup_rows(device: torch.device) -> list[int]:
    """Return row counts that between them reach every compiled variant of `linear`."""
    return _backend(device).warmup_rows()


def lora_rank(rank: int, device: torch.device) -> int:
    """Return the rank to which a LoRA is padded with zeros on `device`."""
    return _backend(device).lora_rank(rank)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    lora: PackedLora | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute x @ weight.T + bias + each row's LoRA update + residual. Differentiable for one adapter."""
    if isinstance(weight, StackedWeights):
        return _stacked_linear(x, weight, bias, lora, residual)
    backend = _backend(x.device)
    if not torch.is_grad_enabled():
        return backend.linear(x, weight, bias, lora, residual)
    with torch.no_grad():
        finish, shrunk = backend.start_linear(x, weight, bias, lora, residual)
    sizes = lora.sizes if lora else ()  # `backward` must hold no tensor that checkpointing would drop

    def backward(grad: Tensor, x: Tensor, *optional: Tensor | None) -> Any:
        residual, a, b, shrunk = optional
        dresidual = None if residual is None else grad
        if a is None or b is None:
            return input_gradient(grad, weight), dresidual, None, None, None
        dx, da, db = lora_gradients(grad, x, weight, PackedLora(a, b, sizes), shrunk)
        return dx, dresidual, da, db, None

    # The empty proxy saves the inputs before the product is computed. Gradient checkpointing stops
    # recomputing once all inputs are saved, so it skips the last product of each layer.
    factors = (lora.a, lora.b) if lora else (None, None)
    proxy = KernelFunction.apply(
        lambda x, *_: x.new_empty(()).expand(len(x), len(weight)), backward, x, residual, *factors, shrunk
    )
    return StraightThrough.apply(proxy, finish)


def _stacked_linear(
    x: Tensor, weight: StackedWeights, bias: Tensor | None, lora: PackedLora | None, residual: Tensor | None
) -> Tensor:
    outputs = []
    start = 0
    for i, part in enumerate(weight.parts):
        columns = slice(start, start + len(part))
        start += len(part)
        part_residual = None if residual is None else residual[:, columns]
        outputs.append(
            linear(x, part, None if bias is None else bias[columns], lora and lora.part(i), part_residual)
        )
    return torch.cat(outputs, 1)


def input_gradient(grad: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """Compute grad @ weight, which is the gradient of x in x @ weight.T."""
    if isinstance(weight, Tensor):
        return grad @ weight
    backend = _backend(grad.device)
    step = _DEQUANTIZED_WEIGHTS // weight.shape[1]
    parts = [
        grad[:, start : start + step] @ backend.dequantize(weight[start : start + step], grad.dtype)
        for start in range(0, len(weight), step)
    ]
    dx = parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)
    return unrotate(dx, weight.awq) if weight.rotated else dx


def lora_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | QuantizedWeight, lora: PackedLora, shrunk: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x and of one adapter's packed factors in x @ weight.T + x @ a.T @ b.T.

    `shrunk` is x @ a.T, if the forward pass kept it. Of b's gradient, only the diagonal blocks are valid.
    """
    dshrunk, db = _backend(x.device).lora_backward(grad, x, lora, shrunk)
    if uses_triton(x.device) and isinstance(weight, Tensor):
        # `addmm_` also reads dx. A GPU hides that read within the base product, but not within the adapter's.
        dx = (dshrunk @ lora.a[0]).addmm_(grad, weight)
    else:
        dx = input_gradient(grad, weight).addmm_(dshrunk, lora.a[0])
    return dx, (dshrunk.T @ x)[None], db[None]


def embed(table: Tensor | QuantizedWeight, tokens: Tensor) -> Tensor:
    """Look up rows of a plain or Q8 embedding table."""
    if isinstance(table, Tensor):
        return table.index_select(0, tokens)
    return _backend(tokens.device).dequantize(table[tokens], table.dtype)


def logits(x: Tensor, weight: Tensor | QuantizedWeight, lora: PackedLora | None = None) -> Tensor:
    """Compute x @ weight.T + each row's LoRA update, as float32. Not differentiable."""
    return _backend(x.device).logits(x, weight, lora)


def experts(
    x: Tensor,
    mixture: ExpertWeights,
    shared: Tensor | None = None,
    residual: Tensor | None = None,
    router_input: Tensor | None = None,
) -> Tensor:
    """Compute residual + sigmoid(the router's last logit) * shared + the outputs of each row's top experts.

    The top experts are weighted by the softmax of their logits, or of all logits unless `mixture.normalize`.
    A tie goes to the expert with the lower index. The router reads x, unless it has a `router_input`.
    """
    backend = _backend(x.device)
    return differentiable(
        partial(mixture.forward, backend),
        partial(mixture.backward, backend),
        x,
        shared,
        residual,
        router_input,
    )


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None, next_weight: Weight | None = None
) -> Tensor:
    """Normalise the last axis of x [rows, (heads,) dim], scale by `weight`, and multiply by silu(gate).

    `next_weight` is the weight that will multiply the result's flattened rows. If it is MQ4, a GPU can fuse
    its input rotation into this kernel. The hint changes speed but no bit.
    """
    backend = _backend(x.device)
    return differentiable_cheap(
        lambda x, gate: backend.rms_norm(x, weight, eps, gate, next_weight),
        lambda grad, x, gate: backend.rms_norm_backward(grad, x, weight, eps, gate),
        x,
        gate,
    )


def rms_norm_add(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, factor: Tensor | None = None
) -> Tensor:
    """Compute (rms_norm(x) + residual) * factor, where `factor` is one float32 value."""
    backend = _backend(x.device)

    def backward(grad: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if factor is not None:
            grad = grad * factor.squeeze()
        return backend.rms_norm_backward(grad, x, weight, eps, None)[0], grad

    return differentiable(
        lambda x, residual: backend.rms_norm_add(x, weight, eps, residual, factor), backward, x, residual
    )


def glu(x: Tensor, activation: Activation, next_weight: Weight | None = None) -> Tensor:
    """Apply a gated linear unit to rows [gate | up]. `next_weight` is as for `rms_norm`."""
    backend = _backend(x.device)
    return differentiable_cheap(
        lambda x: backend.glu(x, activation, next_weight),
        lambda grad, x: (backend.glu_backward(grad, x, activation),),
        x,
    )


def sigmoid_gate(x: Tensor, gate: Tensor, next_weight: Weight | None = None) -> Tensor:
    """Compute x * sigmoid(gate), both [rows, heads, dim]. `next_weight` is as for `rms_norm`."""
    backend = _backend(x.device)
    return differentiable_cheap(
        partial(backend.sigmoid_gate, next_weight=next_weight), backend.sigmoid_gate_backward, x, gate
    )


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first 2 * half dims of x [rows, heads, dim], given cos and sin [rows, half]."""
    backend = _backend(x.device)
    return differentiable_cheap(
        lambda x: backend.rope(x, cos, sin), lambda grad, _: (backend.rope(grad, cos, -sin),), x
    )


def delta_gates(x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    """Map rows [b | a] to the delta rule's write strengths and log decays, in float32.

    The result's rows are [sigmoid(b) | -rate * softplus(a + bias)].
    """

    def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
        b, a = x.float().chunk(2, -1)
        slopes = torch.cat([b.sigmoid() * (-b).sigmoid(), -rate * (a + bias).sigmoid()], -1)
        return ((grad * slopes).to(x.dtype),)

    return differentiable(lambda x: _backend(x.device).delta_gates(x, rate, bias), backward, x)


def store_kv(k: Tensor, v: Tensor, pool: Tensor | Q8Pool, pages: Tensor) -> None:
    """Write k and v [rows, kv heads, dim] to `pages` of `pool` [2, pages, kv heads, dim]."""
    backend = _backend(k.device)
    if isinstance(pool, Q8Pool):
        backend.store_q8(k, v, pool, pages)
    else:
        backend.store_kv(k, v, pool, pages)


def paged_attention(
    q: Tensor, pool: Tensor | Q8Pool, table: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend causally, where `table[segment.sequence, position]` is the page of `pool` that holds a token."""
    backend = _backend(q.device)
    if isinstance(pool, Q8Pool):
        return backend.attention_q8(q, pool, table, segments, options)
    return backend.attention(q, pool[0], pool[1], table, segments, options)[0]


def span_limits(layers: Iterable[tuple[int, int, int | None]], like: Tensor) -> SpanLimits:
    """Return the limits of a `ShortStep`, which only Triton runs.

    Each attention layer is given as its query heads to a KV head, its head size and its window.
    """
    from hipfire_kernels import gpu

    return gpu.span_limits(layers, like)


def round_q8(x: Tensor) -> Tensor:
    """Round keys or values as a Q8 pool does. The gradient passes straight through."""
    return StraightThrough.apply(x, lambda: rounded(x))


def with_inherited(x: Tensor, tree: Tree, carries: Carries) -> Tensor:
    """Return a tree's keys or values x, followed by those that it inherits. Fills in its exports."""
    if not carries.inherited and not carries.exported:
        return x
    return differentiable_cheap(
        lambda x: carries.extend_rows(x, tree), lambda grad, _: (carries.extend_rows_backward(grad, tree),), x
    )


def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, options: AttentionOptions = PLAIN_ATTENTION
) -> Tensor:
    """Let each row of a prefix tree attend to itself and to its ancestors, inherited ones included."""
    backend = _backend(q.device)
    return differentiable(
        lambda q, k, v: backend.attention(q, k, v, tree.table, tree.segments, options, for_backward=True),
        lambda grad, *saved: backend.attention_backward(grad, *saved, tree=tree, options=options),
        q,
        k.contiguous(),
        v.contiguous(),
    )


def convolve(x: Tensor, weight: Tensor, states: Tensor, segments: Segments) -> Tensor:
    """Compute silu of a causal depthwise convolution with weight [taps, channels].

    Updates `states` [slots, ring, channels], which hold the input at position p in row p % ring. A ring needs
    taps - 1 rows. With n more, the next segment may start up to n positions before the last one's end.
    """
    out = x.new_empty(x.shape)
    _backend(x.device).convolve(x, weight, states, segments, out)
    return out


def tree_convolve(x: Tensor, weight: Tensor, tree: Tree, carries: Carries = NO_CARRIES) -> Tensor:
    """Compute `convolve` over a prefix tree, differentiably."""
    backend = _backend(x.device)
    shape = len(weight) - 1, x.shape[1]

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        out = x.new_empty(x.shape)
        states = carries.initial_states(x, shape, tree)
        for level in tree.levels:
            backend.convolve(x, weight, states, level.segments, out)
        carries.export_states(states, tree)
        return out, states

    def backward(grad: Tensor, x: Tensor, states: Tensor) -> tuple[Tensor]:
        dstates = carries.final_state_gradients(x, shape, tree)
        dx = backend.convolve_backward(grad, x, weight, states, dstates, tree)
        carries.hand_back_state_gradients(dstates, tree)
        return (dx,)

    return differentiable_cheap(forward, backward, x)


def state_shape(heads: int, key_dim: int, value_dim: int, like: Tensor) -> tuple[int, ...]:
    """Return the shape of one float32 state slot of `recur`, for inputs of the dtype and device of `like`.

    Each backend has its own layout within a slot.
    """
    return _backend(like.device).state_shape(heads, key_dim, value_dim, like.dtype)


def recur_chunk(device: torch.device) -> int:
    """Return n, such that a segment may start anywhere from the last multiple of n to the last one's end."""
    return _backend(device).recur_chunk()


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, segments: Segments) -> Tensor:
    """Run the gated delta rule, and update `states` [slots, *state_shape].

    qk [rows, 2 * key heads, key dim] holds the queries and keys, which are normalised to unit length here. v
    is [rows, heads, value dim], and `gates` come from `delta_gates`.
    """
    out = v.new_empty(v.shape)
    _backend(v.device).recur(qk, v, gates, states, segments, out)
    return out


def tree_recur(qk: Tensor, v: Tensor, gates: Tensor, tree: Tree, carries: Carries = NO_CARRIES) -> Tensor:
    """Compute `recur` over a prefix tree, differentiably."""
    backend = _backend(v.device)

    def forward(qk: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        out = v.new_empty(v.shape)
        states = carries.initial_states(gates, state_shape(v.shape[1], qk.shape[2], v.shape[2], v), tree)
        for level in tree.levels:
            backend.recur(qk, v, gates, states, level.segments, out)
        carries.export_states(states, tree)
        return out

    def backward(grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, ...]:
        dstates = carries.final_state_gradients(v, (*v.shape[1:], qk.shape[2]), tree)
        grads = backend.recur_backward(grad, qk, v, gates, carries.inherited_values(), dstates, tree)
        carries.hand_back_state_gradients(dstates, tree)
        return grads

    return differentiable(forward, backward, qk, v, gates)


def softcap(logits: Tensor, cap: float) -> Tensor:
    """Replace float32 logits [rows, vocab] with cap * tanh(logits / cap), in place. Not differentiable."""
    return _backend(logits.device).softcap(logits, cap)


def softcap_derivative(capped: Tensor, cap: float) -> Tensor:
    """Return the derivative of `softcap` at each logit, given its result."""
    return torch.addcmul(capped.new_ones(()), capped, capped, value=-1 / cap**2)


def log_softmax(logits: Tensor, scales: Tensor, masks: Tensor | None = None) -> Tensor:
    """Return the log-probabilities of logits [rows, vocab] * scales [rows]. Not differentiable.

    A token whose bit in masks [rows, words] is clear gets minus infinity. May overwrite `logits`.
    """
    return _backend(logits.device).log_softmax(logits, scales, masks)


def entropy(logprobs: Tensor) -> Tensor:
    """Return the entropy in nats of each row of log-probabilities [rows, vocab]. Not differentiable."""
    return _backend(logprobs.device).entropy(logprobs)


def logprob_gradient(
    logprobs: Tensor, rows: Tensor, tokens: Tensor, dtype: torch.dtype, factors: Tensor | None = None
) -> Tensor:
    """Return the gradient of each logprobs[row, token] with respect to the row's logits: onehot - p.

    `factors`, which are contiguous and have the shape of `logprobs`, multiply the gradient.
    """
    return _backend(logprobs.device).logprob_gradient(logprobs, rows, tokens, dtype, factors)


def keep_largest(scores: Tensor, thresholds: Tensor, ties: Tensor) -> None:
    """Keep each row's scores above its threshold, and the first `ties` [rows] that equal it.

    All others become minus infinity, in place.
    """
    _backend(scores.device).keep_largest(scores, thresholds, ties)


def draw(scores: Tensor, keys: Tensor) -> Tensor:
    """Sample each row of log-probabilities, with noise that depends only on its int64 key and the token.

    A negative key selects greedy decoding, which takes the first maximum.
    """
    return _backend(scores.device).draw(scores, keys)


def draw_rescored(logits: Tensor, x: Tensor, weight: Tensor, scales: Tensor, keys: Tensor) -> Tensor:
    """Return int32 tokens that are mostly those that `sample` would take from x @ weight.T.

    `logits` approximates that product, and a GPU computes it only for `RESCORED_TOKENS` likely candidates.
    """
    return _backend(logits.device).draw_rescored(logits, x, weight, scales, keys)


def sample(
    logits: Tensor, scales: Tensor, masks: Tensor | None, keys: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the int32 tokens that `draw` takes from `log_softmax`, and their log-probabilities.

    Both are views of `out` [2, rows] int32, so that one copy can fetch them. May overwrite `logits`.
    """
    tokens, bits = (logits.new_empty((2, len(logits)), dtype=torch.int32) if out is None else out).unbind()
    logprobs = bits.view(torch.float32)
    _backend(logits.device).sample(logits, scales, masks, keys, tokens, logprobs)
    return tokens, logprobs
