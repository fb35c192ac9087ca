"""The KV cache and the recurrent states: pools at fixed addresses, updated in place."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from art_hipfire.engine.memory import MemoryPlan, cached_layers
from art_hipfire.models.decoder import Network
from hipfire_kernels import ops
from hipfire_kernels.layout import AttentionOptions, Segments
from hipfire_kernels.q8 import Q8Pool


class DevicePools:
    """The device memory of the page table, each layer's KV pages, and each layer's state slots.

    Page 0 and table row 0 take the writes of padding rows. State slot 0 stays zero.
    """

    def __init__(self, network: Network, plan: MemoryPlan) -> None:
        torch.cuda.empty_cache()  # so that each pool has a block of its own, which `resize_states` can free
        config = network.config
        empty = network.embedding.new_empty
        self.table = torch.zeros(plan.slots + 1, plan.context, dtype=torch.int32, device=network.device)
        self.kv: list[Tensor | Q8Pool] = []
        for layer, attention in enumerate(cached_layers(network)):
            of_mtp_head = layer == len(config.kv_layers)
            pages = 1 + plan.kv_tokens + (plan.draft_pages if of_mtp_head else 0)
            shape = pages, attention.kv_heads, attention.head_dim
            self.kv.append(Q8Pool.empty(*shape, network.device) if config.kv_q8 else empty(2, *shape))
        self.conv_states: list[Tensor] = []
        self.states: list[Tensor] = []
        state_slots = plan.states + 1
        for delta in config.delta_net_layers:
            shape = ops.state_shape(delta.value_heads, delta.key_dim, delta.value_dim, network.embedding)
            ring = delta.conv_kernel_size - 1 + plan.max_drafts  # so that rejected drafts overwrite nothing
            self.conv_states.append(empty(state_slots, ring, delta.channels))
            self.states.append(empty(state_slots, *shape, dtype=torch.float32))
            self.conv_states[-1][0] = 0
            self.states[-1][0] = 0

    def resize_states(self, count: int) -> None:
        """Move the state pools to new memory for slot 0 and `count` more. Slots keep their contents."""
        for layer in range(len(self.states)):
            torch.cuda.empty_cache()  # or a pool could land inside a larger block, and keep all of it
            for pools in (self.conv_states, self.states):
                if len(pools[layer]) == count + 1:  # a growth that ran out of memory stopped before this one
                    continue
                resized = pools[layer].new_empty(count + 1, *pools[layer].shape[1:])
                resized[: len(pools[layer])] = pools[layer][: count + 1]
                pools[layer] = resized
        torch.cuda.empty_cache()

    @contextmanager
    def scratch(self, slot: int) -> Generator[int]:
        """Offer a state slot as scratch space, and restore its contents afterwards."""
        saved = [(pool, pool[slot].clone()) for pool in self.conv_states + self.states]
        try:
            yield slot
        finally:
            for pool, contents in saved:
                pool[slot] = contents


@dataclass(frozen=True)
class PagedPast:
    """How the model's layers reach earlier tokens during one step of the engine."""

    pools: DevicePools
    table: Tensor  # the page of each sequence's token at each position
    segments: Segments
    pages: Tensor  # the page that receives each row's key and value

    def attend(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Cache k and v, if there are any, and attend to each sequence's tokens so far."""
        pool = self.pools.kv[layer]
        if k is not None and v is not None:
            ops.store_kv(k, v, pool, self.pages)
        return ops.paged_attention(q, pool, self.table, self.segments, options)

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """Continue each sequence's causal convolution from its state."""
        return ops.convolve(x, weight, self.pools.conv_states[layer], self.segments)

    def recur(self, layer: int, qk: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        """Continue each sequence's delta rule from its state."""
        return ops.recur(qk, v, gates, self.pools.states[layer], self.segments)
