"""How layers see earlier tokens in training: through a prefix tree, differentiably and with no cache."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from art_hipfire.models.config import DecoderConfig
from hipfire_kernels import ops
from hipfire_kernels.backward.carry import Carries, Carry
from hipfire_kernels.layout import AttentionOptions, Tree

# All that one run of tokens leaves to later trees, by what it is and by layer.
RunCarries = defaultdict[tuple[str, int], Carry]


@dataclass(frozen=True)
class TreePast:
    """A `Past` in which each token sees its ancestors, in the tree and in the runs that it inherits."""

    tree: Tree
    config: DecoderConfig
    inherited: Sequence[RunCarries] = ()
    exported: Sequence[RunCarries] = ()
    _shared_kv: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @contextmanager
    def one_pass(self) -> Generator[None]:
        """Drops the keys and values that layers shared, after a forward pass and any backward pass.

        Their graph may refer to this object, in a cycle that the garbage collector cannot see.
        """
        try:
            yield
        finally:
            self._shared_kv.clear()

    def attend(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Causal attention. With `kv_q8`, keys and values are rounded as the sampler's cache rounds them."""
        if k is None or v is None:
            return ops.tree_attention(q, *self._shared_kv[layer], self.tree, options)
        if self.config.kv_q8:
            k = ops.round_q8(k)
            v = ops.round_q8(v)
        k = ops.with_inherited(k, self.tree, self._carries("keys", layer))
        v = ops.with_inherited(v, self.tree, self._carries("values", layer))
        if layer in self.config.shared_kv_layers:
            # A copy is never recomputed, so a reader's backward pass needs nothing else of this layer.
            k, v = k.clone(), v.clone()
            self._shared_kv.setdefault(layer, (k, v))  # unless this is the layer's recomputation
        return ops.tree_attention(q, k, v, self.tree, options)

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """DeltaNet's causal convolution."""
        return ops.tree_convolve(x, weight, self.tree, self._carries("window", layer))

    def recur(self, layer: int, qk: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        """DeltaNet's recurrence, whose state is copied at each fork."""
        return ops.tree_recur(qk, v, gates, self.tree, self._carries("state", layer))

    def _carries(self, name: str, layer: int) -> Carries:
        return Carries(
            [run[name, layer] for run in self.inherited], [run[name, layer] for run in self.exported]
        )
