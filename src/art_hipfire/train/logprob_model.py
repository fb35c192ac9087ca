"""Log-probabilities of sampled tokens, and their gradients, over prefix trees."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.common.progress import compiling
from art_hipfire.models.decoder import Network
from art_hipfire.models.layers.layer import Layer
from art_hipfire.models.layers.weights import Loras
from art_hipfire.models.lora import Lora
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokens import Tokens
from art_hipfire.train import activations, head
from art_hipfire.train.head import TokenScores
from art_hipfire.train.microbatch import Microbatch, TrainedSequence, build_microbatch
from art_hipfire.train.past import RunCarries, TreePast
from art_hipfire.train.pieces import PieceLimits, TokenRun, cut_into_pieces
from art_hipfire.train.samples import MaskReplayer, ScoredSequence, Targets, TurnTokens
from art_hipfire.train.tree import leaves
from hipfire_kernels.backward.carry import Carry
from hipfire_kernels.layout import Tree

# From a trajectory's index in the batch and the fields of its `TokenScores` to its loss, a scalar.
TrajectoryLoss = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PackedBatch:
    """Trajectories that are packed for `LogprobModel`. One batch can be run under any number of adapters."""

    free: list[Tensor]  # for each trajectory, a bool for each token: False where the grammar forced it
    sequences: list[int]  # token sequences in each trajectory; 1 if its history is append-only
    flat_tokens: int  # in all those sequences
    packed_tokens: int  # that are computed, with shared prefixes counted once
    microbatches: list[Microbatch]  # the roots; the others are their children


@dataclass
class _BackwardPass:
    """What the microbatches of one backward pass share. Scores lie on one axis, for all trajectories."""

    adapter: Lora
    loras: Loras
    loss: TrajectoryLoss
    scores: Tensor  # [fields of `TokenScores`, tokens]
    grads: Tensor  # of the loss with respect to `scores`
    starts: list[int]  # of each trajectory's tokens, and the end of the last
    uses_entropy: bool = False  # as far as is known

    def differentiate_loss(self, trajectory: int) -> None:
        """Fills in a trajectory's `grads`, once all its scores are known."""
        own = slice(*self.starts[trajectory : trajectory + 2])
        leaf = self.scores[:, own].clone(memory_format=torch.contiguous_format).requires_grad_()
        loss = self.loss(trajectory, *leaf)
        if loss.requires_grad:
            self.grads[:, own] = torch.autograd.grad(loss, leaf)[0]


class LogprobModel:
    """The network's forward and backward pass. Call it only on the thread that owns the device."""

    def __init__(self, network: Network, masks: GrammarMasks, *, tree_tokens: int | None = None) -> None:
        self._network = network
        self._masks = masks
        tokens = tree_tokens or network.tree_tokens()
        # Each fork holds recurrent states, however short it is.
        trajectories = max(64, tokens // 64) if network.config.delta_net_layers else math.inf
        self._limits = PieceLimits(tokens, min(tokens, activations.kept_tokens(network)), trajectories)

    def prepare(self, trajectories: Sequence[Sequence[TurnTokens]]) -> PackedBatch:
        """Replays the grammars' masks and packs the trees. Each trajectory is given as its turns."""
        replayer = MaskReplayer(self._network.config, self._masks, chain.from_iterable(trajectories))
        sequences = [replayer.sequences(turns) for turns in trajectories]
        return self._batch(sequences, [sum(len(turn.ids) for turn in turns) for turns in trajectories])

    def prepare_targets(self, data: Sequence[tuple[Tokens, np.ndarray]]) -> PackedBatch:
        """Packs pairs of valid input tokens and any target ids, of the shape [tokens] or [tokens, k]."""
        sequences = []
        for tokens, target_ids in data:
            targets = Targets.plain(np.indices(target_ids.shape)[0].ravel(), target_ids.ravel())
            if banned := self._masks.banned.intersection(targets.tokens.tolist()):
                raise ValueError(f"the target id {min(banned)} has no token in the tokenizer, and no logprob")
            sequences.append([ScoredSequence([tokens], len(tokens), [targets])])
        return self._batch(sequences, [target_ids.size for _, target_ids in data])

    @compiling()
    @torch.no_grad()
    def logprobs(self, batch: PackedBatch, adapter: Lora | None) -> list[Tensor]:
        """For each trajectory, the untruncated logprob of each of its tokens; 0.0 where it was forced."""
        counts = [len(free) for free in batch.free]
        logprobs = torch.zeros(sum(counts))
        loras = adapter.pack(self._network) if adapter else {}
        pending = [(microbatch, {}) for microbatch in batch.microbatches]
        while pending:
            microbatch, above = pending.pop()
            carries = _with_exports(above, microbatch)
            hidden = self._hidden(microbatch.tokens, self._past(microbatch, carries), loras)
            if len(microbatch.outputs):
                values = head.logprobs(self._network, loras, self._masks, hidden, microbatch.targets)
                logprobs[microbatch.outputs] = values[microbatch.target_indices]
            pending += [(child, carries) for child in microbatch.children]
        return [own.clone() for own in logprobs.split(counts)]

    def gradients(
        self, batch: PackedBatch, adapter: Lora, loss: TrajectoryLoss
    ) -> tuple[dict[str, Tensor], list[TokenScores], float]:
        """The gradient of the trajectories' summed loss, their scores, and that sum."""
        trainable = adapter.trainable()
        scores = self.backward(batch, trainable, loss)
        gradients = {
            name: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            for name, tensor in trainable.tensors.items()
        }
        total = sum((loss(index, *own).item() for index, own in enumerate(scores)), 0.0)
        return gradients, scores, total

    @compiling()
    @torch.enable_grad()
    def backward(self, batch: PackedBatch, adapter: Lora, loss: TrajectoryLoss) -> list[TokenScores]:
        """Adds the gradient of the trajectories' summed loss to the adapter's `.grad`s.

        Returns the scores, with 0.0 for a forced token. A trajectory of only those is not passed to `loss`.
        """
        starts = [0, *accumulate(len(free) for free in batch.free)]
        scores, grads = torch.zeros(2, len(TokenScores._fields), starts[-1])
        state = _BackwardPass(adapter, adapter.pack_trainable(self._network), loss, scores, grads, starts)
        for microbatch in batch.microbatches:
            self._backward(microbatch, {}, state)
        return [TokenScores(*scores[:, start:end].clone()) for start, end in pairwise(starts)]

    @torch.no_grad()
    def logits(self, tokens: Sequence[int], adapter: Lora | None = None) -> Tensor:
        """[tokens, vocab] for one sequence, on the device."""
        device = self._network.device
        loras = adapter.pack(self._network) if adapter else {}
        past = TreePast(Tree([len(tokens)], [-1], device), self._network.config)
        return self._network.logits(self._hidden(torch.tensor(tokens, device=device), past, loras), loras)

    def _backward(
        self, microbatch: Microbatch, carries: dict[TokenRun, RunCarries], state: _BackwardPass
    ) -> None:
        """Passes through a microbatch and all below it. While those run, it keeps only its carries."""
        carries = _with_exports(carries, microbatch)
        past = self._past(microbatch, carries)
        tokens = microbatch.tokens
        slopes = None
        if microbatch.children:
            with torch.no_grad(), past.one_pass():
                slopes = self._score(microbatch, self._hidden(tokens, past, state.loras), state)
            for child in microbatch.children:
                self._backward(child, carries, state)
        with past.one_pass():
            run_layer = activations.layer_runner(self._network, past.tree, state.loras)
            hidden = self._hidden(tokens, past, state.loras, run_layer)
            if not microbatch.children:
                slopes = self._score(microbatch, hidden, state)
            for trajectory in microbatch.trajectories:
                state.differentiate_loss(trajectory)
            # `hidden` needs no gradient if only the head has an adapter.
            pairs = [
                pair
                for pair in self._head_gradient(microbatch, hidden, slopes, state)
                if pair[0].requires_grad
            ]
            del slopes
            torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
        state.adapter.collect_gradients(state.loras)

    # The head stays out of autograd's graph, which would keep a tensor of tokens by vocabulary.
    @torch.no_grad()
    def _score(self, microbatch: Microbatch, hidden: Tensor, state: _BackwardPass) -> Tensor | None:
        """Records the scores of a microbatch's targets, and returns any slopes for `_head_gradient`."""
        if not len(microbatch.outputs):
            return None
        values, slopes = head.scores(
            self._network, state.loras, self._masks, hidden, microbatch.targets, not state.uses_entropy
        )
        state.scores[:, microbatch.outputs] = torch.stack(values)[:, microbatch.target_indices]
        return slopes

    @torch.no_grad()
    def _head_gradient(
        self, microbatch: Microbatch, hidden: Tensor, slopes: Tensor | None, state: _BackwardPass
    ) -> list[tuple[Tensor, Tensor]]:
        if not len(microbatch.outputs):
            return [(hidden, torch.zeros_like(hidden))]
        totals = torch.zeros(len(state.grads), len(microbatch.targets.tokens))
        grads = TokenScores(
            *totals.index_add_(1, microbatch.target_indices, state.grads[:, microbatch.outputs])
        )
        state.uses_entropy |= bool(grads.entropy.any())
        return head.gradient(
            self._network, state.loras, self._masks, hidden, microbatch.targets, grads, slopes
        )

    def _past(self, microbatch: Microbatch, carries: dict[TokenRun, RunCarries]) -> TreePast:
        inherited = [carries[run] for run in microbatch.inherited]
        exported = [carries[run] for run in microbatch.exported]
        return TreePast(microbatch.tree, self._network.config, inherited, exported)

    def _hidden(
        self, tokens: Tensor, past: TreePast, loras: Loras, run_layer: Callable[..., Tensor] = operator.call
    ) -> Tensor:
        job_context = copy_context()  # on a GPU, autograd calls hooks from a thread of its own

        def run_unless_cancelled(layer: Layer, *inputs: Any) -> Tensor:
            check_cancelled()
            output = run_layer(layer, *inputs)
            if output.requires_grad:  # the backward pass stops between two layers too
                output.register_hook(lambda _: job_context.run(check_cancelled))
            return output

        return self._network(tokens, past.tree.positions, past, loras, run_unless_cancelled)

    def _batch(self, trajectories: list[list[ScoredSequence]], token_counts: list[int]) -> PackedBatch:
        free = [torch.zeros(count, dtype=torch.bool) for count in token_counts]
        starts = [0, *accumulate(token_counts)]
        trained = []
        owners = []
        for index, own in enumerate(trajectories):
            for sequence in own:
                targets = Targets.join(sequence.targets)
                if len(targets.tokens):
                    free[index][targets.output_indices] = True
                    # The network need not run the tokens after the one that predicts the last target.
                    inputs = sequence.tokens()[: targets.positions[-1] + 1]
                    trained.append(TrainedSequence(inputs, targets.after(starts[index])))
                    owners.append(index)
        pieces = cut_into_pieces([sequence.inputs for sequence in trained], owners, self._limits)
        microbatches = [build_microbatch(piece, trained, self._network.device) for piece in pieces]
        distinct = [leaves([sequence.tokens() for sequence in own]) for own in trajectories]
        return PackedBatch(
            free=free,
            sequences=[len(own) for own in distinct],
            flat_tokens=sum(len(tokens) for own in distinct for tokens in own),
            packed_tokens=sum(microbatch.total_tokens() for microbatch in microbatches),
            microbatches=microbatches,
        )


def _with_exports(carries: dict[TokenRun, RunCarries], microbatch: Microbatch) -> dict[TokenRun, RunCarries]:
    """The carries of the microbatches above, and empty ones for this one to fill."""
    return carries | {run: defaultdict(Carry) for run in microbatch.exported}
