"""The causal convolution and the gated delta rule."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hipfire_kernels.cpu.rows import one_plus_exp_minus
from hipfire_kernels.layout import UNIT_EPS, Runs, Tree

_CHUNK = 64


def delta_gates(x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    b, a = x.chunk(2, -1)
    a = a + bias
    softplus = a.clamp(min=0) + a.abs().neg_().exp_().double().add_(1).log_().float()
    return torch.cat([1 / one_plus_exp_minus(b), -rate * softplus], -1)


def _taps(window: Tensor, weight: Tensor) -> Tensor:
    length = len(window) - len(weight) + 1
    total = window[:length] * weight[0]
    for tap in range(1, len(weight)):
        total = total + window[tap : tap + length] * weight[tap]
    return total


def convolve(x: Tensor, weight: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    for run in runs.host:
        rows = slice(run.start, run.start + run.length)
        window = torch.cat([states[run.source], x[rows]])
        total = _taps(window, weight)
        out[rows] = total.div_(one_plus_exp_minus(total))
        states[run.target] = window[run.length :]


def state_shape(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, ...]:
    return heads, value_dim, key_dim


def recur(qk: Tensor, v: Tensor, gates: Tensor, states: Tensor, runs: Runs, out: Tensor) -> None:
    # Longest first, so the runs still going at any step are a prefix.
    order = sorted(runs.host, key=lambda run: -run.length)
    starts, lengths, _, _, sources, targets = torch.tensor(order).T
    steps, which = (torch.arange(runs.longest)[:, None] < lengths).nonzero().T
    rows, counts = starts[which] + steps, steps.bincount().tolist()
    q, k = (x[:, :, None] for x in _spread(qk[rows].float(), v.shape[1]))
    beta, log_decay = gates[rows][..., None].chunk(2, 1)
    decay = log_decay.contiguous().exp()[..., None]
    state, read = states[sources], []
    for q_t, k_t, v_t, beta_t, decay_t in zip(
        *(x.split(counts) for x in (q, k, v[rows], beta, decay)), strict=True
    ):
        live = state[: len(q_t)].mul_(decay_t)
        live += ((v_t - (live * k_t).sum(-1)) * beta_t)[..., None] * k_t
        read.append((live * q_t).sum(-1))
    out[rows] = (torch.cat(read) * qk.shape[2] ** -0.5).to(out.dtype)
    states[targets] = state


def _spread(qk: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Queries and keys of unit length, one of each for every value head."""
    qk = qk * ((qk * qk).sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    return qk.repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)


def convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, states: Tensor, tree: Tree) -> Tensor:
    def segment(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([state, x])
        return F.silu(_taps(window, weight)), window[len(x) :]

    return _tree_gradients(segment, grad, states[0].float(), tree, x)[0]


def recur_backward(grad: Tensor, qk: Tensor, v: Tensor, gates: Tensor, *, tree: Tree) -> tuple[Tensor, ...]:
    def segment(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outs = []
        for chunk in zip(*(x.split(_CHUNK) for x in inputs), strict=True):
            out, state = _chunk(state, *chunk)
            outs.append(out)
        return torch.cat(outs), state

    return _tree_gradients(segment, grad, torch.zeros(*v.shape[1:], qk.shape[2]), tree, qk, v, gates)


def _chunk(state: Tensor, qk: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule over one chunk, as a triangular system in the written values."""
    q, k = (x.transpose(0, 1) for x in _spread(qk, v.shape[1]))
    beta, log_decay = gates.T[..., None].chunk(2)
    since_start = log_decay.cumsum(1)
    between = (since_start - since_start.mT).tril().exp().tril()
    wanted = beta * (v.transpose(0, 1) - since_start.exp() * (k @ state.mT))
    written = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True
    )
    out = since_start.exp() * (q @ state.mT) + (between * (q @ k.mT)) @ written
    whole = since_start[:, -1:]
    state = whole.exp() * state + (written * (whole - since_start).exp()).mT @ k
    return out.transpose(0, 1) * qk.shape[2] ** -0.5, state


def _tree_gradients(
    segment: Callable[..., tuple[Tensor, Tensor]], grad: Tensor, zero: Tensor, tree: Tree, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Differentiate `segment(state, *rows) -> (out, state)` over the tree by autograd."""
    lengths = [run.length for run in tree.runs.host]
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        states, outs = [zero], []
        for run, *rows in zip(tree.runs.host, *(x.float().split(lengths) for x in leaves), strict=True):
            out, state = segment(states[run.source], *rows)
            outs.append(out)
            states.append(state)
        return torch.autograd.grad(torch.cat(outs), leaves, grad.float())
