"""The trainer's past: a prefix tree, differentiable and without state."""

from dataclasses import dataclass

from torch import Tensor

from hipfire_kernels import ops
from hipfire_kernels.layout import Tree


@dataclass(frozen=True)
class TreePast:
    tree: Tree
    kv_q8: bool

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.kv_q8:
            k, v = ops.round_q8(k), ops.round_q8(v)
        return ops.tree_attention(q, k, v, self.tree)

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        return ops.tree_convolve(x, weight, self.tree)

    def recur(self, layer: int, qk: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        return ops.tree_recur(qk, v, gates, self.tree)
