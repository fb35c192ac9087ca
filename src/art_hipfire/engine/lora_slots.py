"""The LoRA versions that are running, in the layout that the kernels read."""

import torch
from torch import Tensor

from art_hipfire.models.decoder import Network
from art_hipfire.models.layers.weights import Loras
from art_hipfire.models.lora import Lora
from hipfire_kernels import ops
from hipfire_kernels.layout import PackedLora


class LoraSlots:
    """A fixed number of slots, each of which holds one LoRA version.

    On a GPU the slots are slices of stacked buffers, so a new version needs no new CUDA graph.
    """

    def __init__(self, network: Network, count: int) -> None:
        self._network = network
        self._count = count
        self._stacked = ops.uses_triton(network.device)
        self._allocate(ops.lora_rank(1, network.device), with_head=False)

    def grow(self, loras: dict[int, Lora]) -> bool:
        """Enlarge the buffers to the highest rank among `loras`, and to the LM head if any adapts that.

        Returns True if the buffers have moved.
        """
        highest = max((lora.config.rank for lora in loras.values()), default=1)
        rank = max(self._rank, ops.lora_rank(highest, self._network.device)) if self._stacked else self._rank
        with_head = self.with_head or any(lora.adapts(self._network.head) for lora in loras.values())
        moved = (rank, with_head) != (self._rank, self.with_head)
        if moved:
            self._allocate(rank, with_head)
        return moved

    def load(self, loras: dict[int, Lora]) -> None:
        """Write each LoRA to the slot whose index it has in `loras`, unless it is there already."""
        for index, lora in loras.items():
            if self._keys.get(index) != lora.key:
                self._keys.pop(index, None)
                self._write(index, lora)
                self._keys[index] = lora.key

    def view(self, slots: Tensor) -> Loras:
        """Return the factors for a batch in which row i uses slot `slots[i]`."""
        return {
            projection: PackedLora(a, b, projection.sizes, slots)
            for projection, (a, b) in self._factors.items()
        }

    def head_view(self, slots: Tensor) -> Loras:
        """Return the LM head's part of `view`. It exists only if `with_head` is set."""
        head = self._network.head
        return {head: PackedLora(*self._factors[head], head.sizes, slots)}

    def _allocate(self, rank: int, with_head: bool) -> None:
        factors = {}
        for projection in (*self._network.projections, *[self._network.head] * with_head):
            outputs, inputs = projection.weight.shape
            width = rank * len(projection.sizes)
            a = projection.weight.new_zeros(self._count, width, inputs)
            b = projection.weight.new_zeros(self._count, outputs, width)
            factors[projection] = (a, b) if self._stacked else (list(a), list(b))
        self._factors = factors
        self._rank = rank
        self.with_head = with_head
        self._keys: dict[int, int] = {}

    def _write(self, index: int, lora: Lora) -> None:
        packed = lora.pack(self._network, self._rank if self._stacked else None)
        finite = torch.stack(torch._foreach_norm(list(lora.tensors.values()))).isfinite().all().item()
        for projection, (a, b) in self._factors.items():
            factors = packed.get(projection)
            a[index] = factors.a[0] if factors else torch.zeros_like(a[index])
            b[index] = factors.b[0] if factors else torch.zeros_like(b[index])
            # The rows of other LoRAs are multiplied by this `b` too, as zeros. A NaN there would spread to
            # them, so it goes in `a`, which only this LoRA's rows read.
            if not finite:
                a[index].fill_(torch.nan)
                b[index].zero_()
