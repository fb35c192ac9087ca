"""The kernels of a Gated DeltaNet layer: the causal convolution and the gated delta rule."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hipfire_kernels.cpu.rows import reciprocal_sigmoid
from hipfire_kernels.layout import L2_NORM_EPS, Segments, Tree

_CHUNK = 64


def delta_gates(x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    """Compute the delta rule's write strengths and log decays."""
    b, a = x.chunk(2, -1)
    a = a + bias
    softplus = a.clamp(min=0) + a.abs().neg_().exp_().double().add_(1).log_().float()
    return torch.cat([1 / reciprocal_sigmoid(b), -rate * softplus], -1)


def _convolve_window(window: Tensor, weight: Tensor) -> Tensor:
    length = len(window) - len(weight) + 1
    total = window[:length] * weight[0]
    for tap in range(1, len(weight)):
        total = total + window[tap : tap + length] * weight[tap]
    return total


def _history(state: Tensor, position: int, weight: Tensor) -> Tensor:
    """Return, in order, the inputs in the ring `state` that the convolution at `position` reads."""
    return state[torch.arange(position - len(weight) + 1, position) % len(state)]


def convolve(x: Tensor, weight: Tensor, states: Tensor, segments: Segments, out: Tensor) -> None:
    """Write the segments' rows of the causal convolution to `out`, and update their `states`."""
    ring = states.shape[1]
    for segment in segments.host:
        rows = slice(segment.start, segment.start + segment.length)
        window = torch.cat([_history(states[segment.source], segment.position, weight), x[rows]])
        total = _convolve_window(window, weight)
        out[rows] = total.div_(reciprocal_sigmoid(total))
        kept = window[-ring:]
        end = segment.position + segment.length
        states[segment.target, torch.arange(end - len(kept), end) % ring] = kept


def state_shape(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Return the shape of one state slot, which holds a matrix for each head."""
    return heads, value_dim, key_dim


def recur_chunk() -> int:
    """Return 1, since a slot holds the state after the last token and no other."""
    return 1


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, segments: Segments, out: Tensor) -> None:
    """Run the delta rule one token at a time for all segments together, and update their `states`."""
    # Sort longest first, so that the segments that are still active at any token are a prefix.
    order = sorted(segments.host, key=lambda segment: -segment.length)
    starts, lengths, _, _, sources, targets = torch.tensor(order).T
    steps, segment_ids = (torch.arange(segments.longest)[:, None] < lengths).nonzero().T
    rows = starts[segment_ids] + steps
    counts = steps.bincount().tolist()
    q, k = (x[:, :, None] for x in _normalized_qk(qk[rows].float(), v.shape[1]))
    beta, log_decay = gates[rows][..., None].chunk(2, 1)
    decay = log_decay.contiguous().exp()[..., None]
    state = states[sources]
    outputs = []
    for q_t, k_t, v_t, beta_t, decay_t in zip(
        *(x.split(counts) for x in (q, k, v[rows], beta, decay)), strict=True
    ):
        active = state[: len(q_t)].mul_(decay_t)
        active += ((v_t - (active * k_t).sum(-1)) * beta_t)[..., None] * k_t
        outputs.append((active * q_t).sum(-1))
    out[rows] = (torch.cat(outputs) * qk.shape[2] ** -0.5).to(out.dtype)
    states[targets] = state


def _normalized_qk(qk: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Return queries and keys of unit length, repeated so that each value head has its own."""
    qk = qk * ((qk * qk).sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
    return qk.repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)


def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, states: Tensor, dstates: Tensor, tree: Tree
) -> Tensor:
    """Return the gradient of x."""

    def forward(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([state, x])
        return F.silu(_convolve_window(window, weight)), window[len(x) :]

    inherited = [
        _history(states[segment.target], segment.position + segment.length, weight)
        for segment in tree.inherited
    ]
    return _tree_gradients(forward, grad, inherited, dstates, tree, x)[0]


def recur_backward(
    grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor, inherited: list[Tensor], dstates: Tensor, tree: Tree
) -> tuple[Tensor, ...]:
    """Return the gradients of qk, v and the gates, by autograd through the chunked delta rule."""

    def forward(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outs = []
        for chunk in zip(*(x.split(_CHUNK) for x in inputs), strict=True):
            out, state = _delta_rule_chunk(state, *chunk)
            outs.append(out)
        return torch.cat(outs), state

    return _tree_gradients(forward, grad, inherited, dstates, tree, qk, v, gates)


def _delta_rule_chunk(state: Tensor, qk: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Run the delta rule over one chunk, by solving a triangular system for the written values."""
    q, k = (x.transpose(0, 1) for x in _normalized_qk(qk, v.shape[1]))
    beta, log_decay = gates.T[..., None].chunk(2)
    log_decay_sum = log_decay.cumsum(1)
    pair_decay = (log_decay_sum - log_decay_sum.mT).tril().exp().tril()
    rhs = beta * (v.transpose(0, 1) - log_decay_sum.exp() * (k @ state.mT))
    written = torch.linalg.solve_triangular(
        beta * pair_decay * (k @ k.mT), rhs, upper=False, unitriangular=True
    )
    out = log_decay_sum.exp() * (q @ state.mT) + (pair_decay * (q @ k.mT)) @ written
    total_log_decay = log_decay_sum[:, -1:]
    state = total_log_decay.exp() * state + (written * (total_log_decay - log_decay_sum).exp()).mT @ k
    return out.transpose(0, 1) * qk.shape[2] ** -0.5, state


def _tree_gradients(
    forward: Callable[..., tuple[Tensor, Tensor]],
    grad: Tensor,
    inherited: list[Tensor],
    dstates: Tensor,
    tree: Tree,
    *inputs: Tensor,
) -> tuple[Tensor, ...]:
    """Differentiate `forward(state, *rows) -> (out, state)` over the tree's segments by autograd."""
    lengths = [segment.length for segment in tree.segments.host]
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        initial = [state.detach().float().requires_grad_() for state in inherited]
        states = {0: torch.zeros_like(dstates[0])}
        states |= {segment.target: state for segment, state in zip(tree.inherited, initial, strict=True)}
        outs = []
        for segment, *rows in zip(
            tree.segments.host, *(x.float().split(lengths) for x in leaves), strict=True
        ):
            out, states[segment.target] = forward(states[segment.source], *rows)
            outs.append(out)
        grads = torch.autograd.grad(
            [torch.cat(outs), *(states[slot] for slot in tree.export_slots)],
            leaves + initial,
            [grad.float(), *(dstates[slot] for slot in tree.export_slots)],
            materialize_grads=True,
        )
    for segment, dstate in zip(tree.inherited, grads[len(leaves) :], strict=True):
        dstates[segment.target] = dstate
    return grads[: len(leaves)]
