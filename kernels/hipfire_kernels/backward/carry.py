"""What passes between the trees of one batch: KV and states forward, and their gradients back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hipfire_kernels.layout import Tree


@dataclass
class Carry:
    """What a run of tokens leaves to later tokens in one operation: its keys, its values or its last state.

    Autograd does not see it, because the trees that read it finish their backward passes one by one.
    """

    value: Tensor | None = None
    grad: Tensor | None = None  # float32

    def add_gradient(self, grad: Tensor) -> None:
        """Add the part of one tree that read the value."""
        self.grad = grad.to(torch.float32, copy=True) if self.grad is None else self.grad.add_(grad)


class Carries(NamedTuple):
    """One operation's `Carry` for each of a tree's inherited segments, and for each of its exports."""

    inherited: Sequence[Carry] = ()
    exported: Sequence[Carry] = ()

    def inherited_values(self) -> list[Tensor]:
        """Return what earlier trees left."""
        return [carry.value for carry in self.inherited if carry.value is not None]

    def extend_rows(self, x: Tensor, tree: Tree) -> Tensor:
        """Export rows of keys or values x, and return x followed by the inherited rows."""
        for carry, rows in zip(self.exported, tree.export_rows, strict=True):
            if carry.value is None:
                carry.value = x.index_select(0, rows)
        return torch.cat([x, *self.inherited_values()])

    def extend_rows_backward(self, grad: Tensor, tree: Tree) -> Tensor:
        """Hand back the gradients of the inherited rows, and return that of x. May overwrite `grad`."""
        dx, *parts = grad.split([len(tree.positions), *(segment.length for segment in tree.inherited)])
        for carry, part in zip(self.inherited, parts, strict=True):
            carry.add_gradient(part)
        for carry, rows in zip(self.exported, tree.export_rows, strict=True):
            if carry.grad is not None:
                dx.index_add_(0, rows, carry.grad.to(dx.dtype))  # no row repeats, so the order is fixed
        return dx

    def initial_states(self, like: Tensor, shape: Sequence[int], tree: Tree) -> Tensor:
        """Return the tree's state slots, which are zeros but for the inherited ones."""
        states = like.new_zeros(tree.slots, *shape)
        if self.inherited:
            torch.stack(self.inherited_values(), out=states[-len(self.inherited) :])
        return states

    def export_states(self, states: Tensor, tree: Tree) -> None:
        """Keep the states at the ends of the exports."""
        for carry, slot in zip(self.exported, tree.export_slots, strict=True):
            if carry.value is None:
                carry.value = states[slot].clone()

    def final_state_gradients(self, like: Tensor, shape: Sequence[int], tree: Tree) -> Tensor:
        """Return, for each slot, the gradient that later trees gave its state."""
        dstates = like.new_zeros(tree.slots, *shape, dtype=torch.float32)
        for carry, slot in zip(self.exported, tree.export_slots, strict=True):
            if carry.grad is not None:
                dstates[slot] = carry.grad
        return dstates

    def hand_back_state_gradients(self, dstates: Tensor, tree: Tree) -> None:
        """Add the gradients of the inherited states to their carries."""
        for carry, segment in zip(self.inherited, tree.inherited, strict=True):
            carry.add_gradient(dstates[segment.target])


NO_CARRIES = Carries()
