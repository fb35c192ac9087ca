"""The LM head over trained rows only, in chunks: no tokens-by-vocabulary tensor outlives its chunk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.models import reshaping
from art_hipfire.models.decoder import Network
from art_hipfire.models.layers.weights import Loras
from art_hipfire.models.masks import GrammarMasks, Mask, stack
from art_hipfire.models.reshaping import Repeats, Reshaping, Truncation
from art_hipfire.train.samples import ReshapedDraw
from hipfire_kernels import ops
from hipfire_kernels.layout import to_device

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}
# Whether `scores` prepares the gradient. That saves one of three products, but rounds differently.
_ANTICIPATES = {"cpu": False, "cuda": True}
_NO_TOKENS = np.empty(0, np.int32)
_PLAIN_DRAW = ReshapedDraw(Reshaping(), _NO_TOKENS, 0, 0, _NO_TOKENS)  # leaves its row as it is


@dataclass(frozen=True)
class HeadTargets:
    """Distinct (distribution, token) pairs, whose logprobs are wanted.

    A distribution is a row of hidden states under one temperature and one mask. Where the tree forks, one row
    has several target tokens, and may have several distributions. A reshaped draw has one of its own.
    """

    rows: Tensor  # [distributions] the row of hidden states
    scales: Tensor  # [distributions] 1 / temperature
    masks: list[Mask | None]  # [distributions]
    draws: list[ReshapedDraw | None]  # [distributions]
    distributions: Tensor  # [targets] ascending
    tokens: Tensor  # [targets]


class TokenScores(NamedTuple):
    """What the head computes, with one value for each token. A gradient has the same form."""

    logprobs: Tensor  # under the distribution that the token was drawn from
    entropy: Tensor  # in nats, of the untruncated distribution
    untruncated_logprobs: Tensor  # after temperature and grammar alone


class _LogprobChunk(NamedTuple):
    distributions: slice
    targets: slice
    logprobs: Tensor  # [the chunk's distributions, vocab]
    target_cells: tuple[Tensor, Tensor]  # the targets' rows and columns in `logprobs`
    draws: list[ReshapedDraw | None]  # for each distribution
    repeats: Repeats | None
    cap_derivative: Tensor | None  # of the model's softcap at each logit, if a gradient needs it


def logprobs(
    network: Network, loras: Loras, masks: GrammarMasks, hidden: Tensor, targets: HeadTargets
) -> Tensor:
    """The targets' untruncated logprobs on the CPU, through the same operations that the sampler uses."""
    chunks = _chunks(network, loras, masks, hidden, targets)
    return torch.cat([chunk.logprobs[chunk.target_cells] for chunk in chunks]).cpu()


def scores(
    network: Network,
    loras: Loras,
    masks: GrammarMasks,
    hidden: Tensor,
    targets: HeadTargets,
    anticipate: bool,
) -> tuple[TokenScores, Tensor | None]:
    """The targets' scores on the CPU, and perhaps their slopes.

    A slope is the gradient of a target's logprob with respect to its row of `hidden`, but for its scale. With
    slopes, `gradient` needs no logits unless the loss uses the entropy. `anticipate` asks for them.
    """
    anticipate = (
        anticipate
        and _ANTICIPATES[hidden.device.type]
        and network.head not in loras
        and not any(targets.draws)
        and len(targets.tokens) <= 1.5 * len(targets.rows)  # a slope takes a product for each target
    )
    parts = []
    slopes = []
    for chunk in _chunks(network, loras, masks, hidden, targets, for_gradient=anticipate):
        parts.append(_chunk_scores(chunk))
        if anticipate:
            most = 2 * len(chunk.logprobs)
            for rows, tokens in zip(*(index.split(most) for index in chunk.target_cells), strict=True):
                slopes.append(_slopes(network, chunk, rows, tokens))
    joined = torch.cat(slopes) if slopes else None
    return TokenScores(*torch.stack([torch.cat(values) for values in zip(*parts, strict=True)]).cpu()), joined


def gradient(
    network: Network,
    loras: Loras,
    masks: GrammarMasks,
    hidden: Tensor,
    targets: HeadTargets,
    grads: TokenScores,
    slopes: Tensor | None,
) -> list[tuple[Tensor, Tensor]]:
    """Pairs `hidden`, and the factors of any adapter on the head, with their gradients.

    `grads` is the loss's gradient with respect to `scores`, which also gave the `slopes`.
    """
    scaled = torch.stack(grads) * targets.scales[targets.distributions]
    uses_entropy = bool(grads.entropy.any())
    if slopes is not None and not uses_entropy:
        by_target = TokenScores(*to_device(scaled, hidden.device)[..., None])
        row_grads = slopes.mul_(by_target.logprobs + by_target.untruncated_logprobs)
        rows = to_device(targets.rows[targets.distributions], hidden.device)
        return [(hidden, _sum_by_row(hidden, rows, row_grads))]
    totals = torch.zeros(len(grads), len(targets.rows)).index_add_(1, targets.distributions, scaled)
    scaled, totals, rows = (to_device(x, hidden.device) for x in (scaled, totals, targets.rows))
    row_grads = []
    lora = loras.get(network.head)
    factors = cast(list[Tensor], [lora.a, lora.b] if lora else [])
    factor_grads = [torch.zeros_like(factor, dtype=torch.float32) for factor in factors]
    for chunk in _chunks(network, loras, masks, hidden, targets, for_gradient=True):
        by_target = TokenScores(*scaled[:, chunk.targets])
        by_distribution = TokenScores(*totals[:, chunk.distributions, None])
        logits_grad = _logits_gradient(chunk, by_target, by_distribution, uses_entropy)
        if chunk.cap_derivative is not None:
            logits_grad.mul_(chunk.cap_derivative)
        logits_grad = logits_grad.to(hidden.dtype)
        if lora:
            inputs = hidden[rows[chunk.distributions]]
            row_grad, *parts = ops.lora_gradients(logits_grad, inputs, network.head.weight, lora)
            for total, part in zip(factor_grads, parts, strict=True):
                total.add_(part)
        else:
            row_grad = ops.input_gradient(logits_grad, network.head.weight)
        row_grads.append(row_grad)
    return [
        (hidden, _sum_by_row(hidden, rows, torch.cat(row_grads))),
        *zip(factors, factor_grads, strict=True),
    ]


def _slopes(network: Network, chunk: _LogprobChunk, rows: Tensor, tokens: Tensor) -> Tensor:
    logits_grad = ops.logprob_gradient(chunk.logprobs, rows, tokens, network.dtype, chunk.cap_derivative)
    return ops.input_gradient(logits_grad, network.head.weight)


def _sum_by_row(hidden: Tensor, rows: Tensor, grads: Tensor) -> Tensor:
    # Unlike index_add_, index_put_ sorts its indices on a GPU, and so adds in a fixed order.
    return torch.zeros_like(hidden).index_put_((rows,), grads, accumulate=True)


def _chunk_scores(chunk: _LogprobChunk) -> TokenScores:
    rows, _ = chunk.target_cells
    untruncated = drawn = chunk.logprobs[chunk.target_cells]
    # A sampler that does not report on its draws gives untruncated logprobs only. The value here is then
    # untruncated too, so that the ratio is 1 on policy. The gradient is still the reshaped distribution's.
    reported = [draw is not None and draw.kept_count is not None for draw in chunk.draws]
    if any(reported):
        reshaped = _reshaped_logprobs(chunk)[chunk.target_cells]
        drawn = reshaped.where(torch.tensor(reported).to(rows.device, non_blocking=True)[rows], untruncated)
    return TokenScores(drawn, ops.entropy(chunk.logprobs)[rows], untruncated)


def _logits_gradient(
    chunk: _LogprobChunk, by_target: TokenScores, by_distribution: TokenScores, uses_entropy: bool
) -> Tensor:
    """Overwrites the chunk. A logprob has the gradient onehot - p, and the entropy -p (log p + entropy)."""
    reshaped = _reshaped_logprobs(chunk) if any(chunk.draws) else None
    factors = -by_distribution.untruncated_logprobs
    if reshaped is None:
        factors = factors - by_distribution.logprobs
    if uses_entropy:
        centred = (chunk.logprobs + ops.entropy(chunk.logprobs)[:, None]).nan_to_num_(neginf=0.0)
        factors = centred.mul_(-by_distribution.entropy).add_(factors)
    logits_grad = chunk.logprobs.exp_().mul_(factors)
    if reshaped is None:
        logits_grad[chunk.target_cells] += by_target.logprobs + by_target.untruncated_logprobs
        return logits_grad
    logits_grad[chunk.target_cells] += by_target.untruncated_logprobs
    reshaped_grad = reshaped.exp_().mul_(-by_distribution.logprobs)
    reshaped_grad[chunk.target_cells] += by_target.logprobs
    if chunk.repeats:  # The penalty scaled these logits, and so it scales their gradient.
        reshaped_grad.view(-1)[chunk.repeats.cells] *= chunk.repeats.slopes
    return logits_grad.add_(reshaped_grad)


def _reshaped_logprobs(chunk: _LogprobChunk) -> Tensor:
    """The chunk's logprobs after each row's bias, penalties and truncation.

    A row keeps as many tokens as the sampler kept: the drawn one, and the likeliest others. On policy, that
    is the sampler's own set. Off policy, the drawn token stays in it, and its logprob is continuous in the
    weights. Where the count is unknown, the drawn token joins those that pass the limits now.
    """
    draws = [draw or _PLAIN_DRAW for draw in chunk.draws]
    table = chunk.logprobs.clone()
    reshaping.penalize(
        table, [draw.reshaping for draw in draws], [draw.output for draw in draws], chunk.repeats
    )
    rows, _ = chunk.target_cells
    counted = torch.tensor([bool(draw.kept_count) for draw in draws]).to(table.device, non_blocking=True)
    drawn = table[chunk.target_cells]
    table[chunk.target_cells] = drawn.masked_fill(counted[rows], torch.finfo(table.dtype).max)
    truncations = [
        Truncation(top_k=draw.kept_count) if draw.kept_count else draw.reshaping.truncation for draw in draws
    ]
    reshaping.truncate(table, truncations)
    table[chunk.target_cells] = drawn
    return reshaping.renormalise(table)


def _find_repeats(logits: Tensor, draws: list[ReshapedDraw | None]) -> Repeats | None:
    if not any(draws):
        return None
    filled = [draw or _PLAIN_DRAW for draw in draws]
    return reshaping.find_repeats(logits, [own.reshaping for own in filled], [own.context for own in filled])


def _chunks(
    network: Network,
    loras: Loras,
    masks: GrammarMasks,
    hidden: Tensor,
    targets: HeadTargets,
    for_gradient: bool = False,
) -> Iterator[_LogprobChunk]:
    device = hidden.device
    cap = network.config.ends.logit_softcap
    copies = 1 + any(targets.draws) + bool(cap)  # reshaping takes a copy, and so does a softcap's derivative
    chunk_logits = _CHUNK_LOGITS[device.type] // copies
    size = max(32, chunk_logits // network.config.vocab // 128 * 128)
    rows, scales, distributions, tokens = (
        to_device(x, device) for x in (targets.rows, targets.scales, targets.distributions, targets.tokens)
    )
    for start in range(0, len(rows), size):
        check_cancelled()
        chunk = slice(start, start + size)
        in_chunk = slice(*np.searchsorted(targets.distributions.numpy(), [chunk.start, chunk.stop]))
        logits = network.logits(hidden[rows[chunk]], loras)
        cap_derivative = ops.softcap_derivative(logits, cap) if cap and for_gradient else None
        logits = masks.ban(logits)
        repeats = _find_repeats(logits, targets.draws[chunk])
        table = ops.log_softmax(logits, scales[chunk], stack(targets.masks[chunk], device))
        cells = (distributions[in_chunk] - start, tokens[in_chunk])
        yield _LogprobChunk(chunk, in_chunk, table, cells, targets.draws[chunk], repeats, cap_derivative)
