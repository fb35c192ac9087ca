"""Log-probabilities of sampled tokens, and their gradients, over prefix trees."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from art_hipfire._progress import compiling
from art_hipfire.network.decoder import Layer, Loras, Network
from art_hipfire.network.lora import Adapter
from art_hipfire.network.masks import Mask, Masks
from art_hipfire.network.tokens import Tokens
from art_hipfire.train import head
from art_hipfire.train.past import TreePast
from art_hipfire.train.tree import group, leaves, pack
from hipfire_kernels.layout import Tree

_KEPT_BYTES = {"cpu": 4 << 30, "cuda": 7 << 30}  # the most activations that are kept instead of recomputed


@dataclass(frozen=True)
class Sample:
    """One sampled turn, or one supervised target."""

    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    temperature: float = 1.0
    grammar: str | None = None
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Turn:
    tokens: Tokens  # the prompt, and the sampled ids up to the last free one, which is only a target
    scale: float
    choices: list[tuple[int, int, Mask | None]]  # (position that predicts it, token, mask) of each free token


@dataclass(frozen=True)
class _Part:
    """The episodes that share one forward pass."""

    tokens: Tensor
    tree: Tree
    terms: head.Terms
    picks: dict[int, Tensor]  # episode -> the term of each of its free tokens


@dataclass(frozen=True)
class Batch:
    free: list[Tensor]  # for each episode, a bool for each token: False where the grammar forced it
    sequences: list[int]  # token sequences in each episode; 1 if its history is append-only
    flat_tokens: int  # what those sequences hold in all
    packed_tokens: int  # what is computed
    parts: list[_Part]


class Scorer:
    def __init__(self, network: Network, masks: Masks, *, tree_tokens: int | None = None) -> None:
        self._network, self._masks = network, masks
        self._tree_tokens = tree_tokens or network.tree_tokens()
        # Each fork holds recurrent states, which take as much memory as a dozen tokens however short it is.
        self._tree_episodes = max(64, self._tree_tokens // 64) if network.config.delta else math.inf

    def prepare(self, episodes: Sequence[Sequence[Sample]]) -> Batch:
        """Replay the masks and pack the trees. An episode is one trajectory's turns."""
        episodes = [list(episode) for episode in episodes]
        interned: dict[bytes, Mask] = {}
        replayed = {x: self._replay(x, interned) for x in dict.fromkeys(x for e in episodes for x in e)}
        pairs = [[replayed[sample] for sample in episode] for episode in episodes]
        turns = [[turn for turn, _ in episode if turn.choices] for episode in pairs]
        groups = group([[turn.tokens for turn in x] for x in turns], self._tree_tokens, self._tree_episodes)
        parts = [self._part({i: turns[i] for i in members}) for members in groups]
        paths = [leaves([np.array(x.prompt + x.ids, np.int32) for x in episode]) for episode in episodes]
        return Batch(
            free=[
                torch.tensor([x for _, free in episode for x in free], dtype=torch.bool) for episode in pairs
            ],
            sequences=[len(episode) for episode in paths],
            flat_tokens=sum(len(path) for episode in paths for path in episode),
            packed_tokens=sum(len(part.tokens) for part in parts),
            parts=parts,
        )

    def prepare_targets(self, data: Sequence[tuple[Tokens, np.ndarray]]) -> Batch:
        """Each episode is checked tokens, and any targets at each of them: [tokens] or [tokens, k]."""
        turns = [
            _Turn(tokens, 1.0, [(at[0], int(target), None) for at, target in np.ndenumerate(targets)])
            for tokens, targets in data
        ]
        groups = group([[turn.tokens] for turn in turns], self._tree_tokens, self._tree_episodes)
        parts = [self._part({i: [turns[i]] for i in members}) for members in groups]
        free = [torch.ones(len(turn.choices), dtype=torch.bool) for turn in turns]
        flat, packed = sum(len(turn.tokens) for turn in turns), sum(len(part.tokens) for part in parts)
        return Batch(free, [1] * len(turns), flat, packed, parts)

    @compiling()
    @torch.no_grad()
    def logprobs(self, batch: Batch, adapter: Adapter | None) -> list[Tensor]:
        """For each episode, the log-probability of each of its tokens; 0.0 where it was forced."""
        out = [torch.zeros(len(free)) for free in batch.free]
        loras = adapter.pack(self._network) if adapter else {}
        for part in batch.parts:
            values = head.logprobs(self._network, self._hidden(part.tokens, part.tree, loras), part.terms)
            for episode, picks in part.picks.items():
                out[episode][batch.free[episode]] = values[picks]
        return out

    @compiling()
    @torch.enable_grad()
    def backward(self, batch: Batch, adapter: Adapter, loss: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """Add the gradient of the sum of `loss(episode, its logprobs)` to the adapter's `.grad`s.

        Returns the logprobs. An episode without a free token is not passed to `loss`.
        """
        out = [torch.zeros(len(free)) for free in batch.free]
        for part in batch.parts:
            hidden = self._hidden(part.tokens, part.tree, adapter.pack(self._network), self._run_layer(part))
            with torch.no_grad():
                values = head.logprobs(self._network, hidden, part.terms)
            weights = torch.zeros_like(values)
            for episode, picks in part.picks.items():
                out[episode][batch.free[episode]] = values[picks]
                leaf = out[episode].clone().requires_grad_()
                if (value := loss(episode, leaf)).requires_grad:
                    (grad,) = torch.autograd.grad(value, leaf)
                    weights.index_add_(0, picks, grad[batch.free[episode]])
            with torch.no_grad():
                dhidden = head.gradient(self._network, hidden, part.terms, weights)
            hidden.backward(dhidden)
        return out

    @torch.no_grad()
    def logits(self, tokens: Sequence[int], adapter: Adapter | None = None) -> Tensor:
        """[tokens, vocab] for one sequence, on the device."""
        device = self._network.device
        loras = adapter.pack(self._network) if adapter else {}
        hidden = self._hidden(torch.tensor(tokens, device=device), Tree([len(tokens)], [-1], device), loras)
        return self._network.logits(hidden)

    def _hidden(
        self, tokens: Tensor, tree: Tree, loras: Loras, run_layer: Callable[..., Tensor] = Layer.__call__
    ) -> Tensor:
        past = TreePast(tree, self._network.config.kv_q8)
        return self._network(tokens, tree.positions, past, loras, run_layer)

    def _run_layer(self, part: _Part) -> Callable[..., Tensor]:
        """Checkpoint all but the last layers, as many as fit the budget."""
        network = self._network
        budget = _KEPT_BYTES[network.device.type]
        if network.device.type == "cuda":
            budget = min(budget, (network.free_bytes() - network.training_bytes(len(part.tokens))))
        kept = max(budget, 0) // (network.activation_bytes() * len(part.tokens))
        recomputed = network.layers[: -kept or None]

        def run(layer: Layer, *inputs: Any) -> Tensor:
            if layer in recomputed:
                return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            return layer(*inputs)

        return run

    def _replay(self, sample: Sample, interned: dict[bytes, Mask]) -> tuple[_Turn, list[bool]]:
        tokens = np.array(sample.prompt + sample.ids, np.int64)
        self._check(sample, tokens)
        walk = self._masks.start(sample.grammar, sample.stop_ids) if sample.grammar else None
        choices, free = [], []
        for position, token in enumerate(sample.ids, len(sample.prompt) - 1):
            mask = walk.choices() if walk else None
            if isinstance(mask, int):
                allowed = mask == token
            else:
                allowed = mask is None or bool(mask[token // 32] >> token % 32 & 1)
                choices.append(
                    (position, token, None if mask is None else interned.setdefault(mask.tobytes(), mask))
                )
            if not allowed:
                raise ValueError(
                    f"token {token} at position {position + 1} is not one that its grammar allows"
                )
            free.append(not isinstance(mask, int))
            if walk:
                walk.take(token)
        needed = choices[-1][0] + 1 if choices else 0
        return _Turn(tokens[:needed].astype(np.int32), 1 / (sample.temperature or 1.0), choices), free

    def _check(self, sample: Sample, tokens: np.ndarray) -> None:
        config = self._network.config
        if not sample.prompt:
            raise ValueError("a sample needs a prompt of at least one token")
        if tokens.min() < 0 or tokens.max() >= config.vocab:
            raise ValueError(f"a sample has a token id outside 0 to {config.vocab - 1}")
        if len(tokens) > config.context:
            raise ValueError(
                f"a sample of {len(tokens)} tokens exceeds the model's context of {config.context}"
            )
        if not 0 <= sample.temperature < math.inf:
            raise ValueError(f"a sample has the temperature {sample.temperature}")

    def _part(self, episodes: dict[int, list[_Turn]]) -> _Part:
        turns = [(episode, turn) for episode, its in episodes.items() for turn in its]
        packed = pack([turn.tokens for _, turn in turns])
        distributions: dict[tuple[int, float, int], int] = {}
        masks: list[Mask | None] = []
        keys: dict[int, list[tuple[int, int]]] = {episode: [] for episode in episodes}
        for (episode, turn), rows in zip(turns, packed.rows, strict=True):
            for position, token, mask in turn.choices:
                index = distributions.setdefault((int(rows[position]), turn.scale, id(mask)), len(masks))
                if index == len(masks):
                    masks.append(mask)
                keys[episode].append((index, token))
        terms = {key: i for i, key in enumerate(sorted({key for its in keys.values() for key in its}))}
        rows, scales, _ = zip(*distributions, strict=True)
        device = self._network.device
        return _Part(
            torch.from_numpy(packed.tokens).to(device),
            Tree(packed.lengths, packed.parents, device),
            head.Terms(
                torch.tensor(rows), torch.tensor(scales), masks, *torch.tensor(list(terms)).T.contiguous()
            ),
            {episode: torch.tensor([terms[key] for key in its]) for episode, its in keys.items()},
        )
